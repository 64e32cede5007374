"""The plan that `--dry-run` prints. It takes headers and a sample, and starts no cluster."""

from itertools import groupby
from typing import Any

from gpu_etl.config.workflow_file import WorkflowFile
from gpu_etl.job.inputs import Inputs
from gpu_etl.names import abbreviate
from gpu_etl.plan.expressions import describe
from gpu_etl.runtime.clusters import planned
from gpu_etl.runtime.passes import part_size_of, total_weight
from gpu_etl.runtime.projection import with_dtypes


def describe_plan(file: WorkflowFile, inputs: Inputs) -> dict[str, Any]:
    resources, where = planned(file.cluster)
    described = {}
    for name, view in inputs.views.items():
        source, part_size = view.source, part_size_of(view.source, resources)
        partitions = source.cut(part_size)
        pieces = (
            max(len(partitions), -(-total_weight(partitions) // part_size))
            if source.format == "text"
            else len(partitions)
        )
        size = sum(f.size for f in source.files)
        described[name] = {"format": source.format, "files": len(source.files), "bytes": size, "partitions": pieces}
    passes = [
        [
            {"statistic": kind, "columns": abbreviate(" + ".join(item.key.columns) for item in items)}
            for kind, items in groupby(gatherings, lambda item: item.key.kind)
        ]
        for gatherings in inputs.plan.passes()
    ]
    columns = with_dtypes(inputs.plan.outputs, file.output.dtypes).values()
    alike = groupby(columns, lambda c: (describe(c.expression), c.schema.dtype, sorted(c.schema.tags)))
    return {
        "inputs": described,
        "fit_on": list(file.fit_on),
        "passes": passes,
        "columns": [
            {"columns": abbreviate(c.schema.name for c in group), "dtype": dtype, "tags": tags, "work": work}
            for (work, dtype, tags), group in alike
        ],
        "files": file.output.files,
        "shuffle": str(file.output.shuffle),
        "cluster": where,
    }
