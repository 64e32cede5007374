"""The plan that `--dry-run` prints. It takes headers and a sample, and starts no cluster."""

from dataclasses import astuple
from itertools import groupby
from typing import Any

from gpu_etl.clusters.cluster import planned
from gpu_etl.config.workflow_file import WorkflowFile
from gpu_etl.core.names import abbreviate
from gpu_etl.job.forecast import Extent, extent_of, forecast
from gpu_etl.job.inputs import Inputs
from gpu_etl.job.lease import WORK_FOLDER
from gpu_etl.plan.expressions import describe
from gpu_etl.plan.projection import with_dtypes


def describe_plan(file: WorkflowFile, inputs: Inputs) -> dict[str, Any]:
    """Describe what the job would read, fit and write, and what that would cost, as JSON for `--dry-run`."""
    resources, where = planned(file.cluster)
    extents = {name: extent_of(view, resources) for name, view in inputs.opened.items()}
    described = {
        name: {
            "format": view.source.format,
            "files": len(view.source.files),
            "bytes": sum(found.size for found in view.source.files),
            "partitions": extents[name].partitions,
        }
        for name, view in inputs.opened.items()
    }
    fitted_inputs = extents if file.split else file.fit_on
    figures = [astuple(extents[name]) for name in fitted_inputs]
    fitted = Extent(*map(sum, zip(*figures, strict=True)))
    expected = forecast(file, inputs, list(extents.values()), fitted, resources)
    passes = [
        [
            {"statistic": kind, "columns": abbreviate(" + ".join(item.key.columns) for item in items)}
            for kind, items in groupby(aggregations, lambda item: item.key.kind)
        ]
        for aggregations in inputs.passes
    ]
    columns = with_dtypes(inputs.plan.outputs, file.output.dtypes).values()
    alike = groupby(columns, lambda c: (describe(c.expression), c.schema.dtype, sorted(c.schema.tags)))
    return {
        "inputs": described,
        "prepare": [{"step": entry.kind.name, "only": entry.only and list(entry.only)} for entry in file.steps],
        "fit_on": list(file.fit_on),
        "passes": passes,
        "columns": [
            {"columns": abbreviate(c.schema.name for c in group), "dtype": dtype, "tags": tags, "work": work}
            for (work, dtype, tags), group in alike
        ],
        "split": file.split and file.split.parts,
        "format": file.output.format,
        "files": file.output.files,
        "shuffle": str(file.output.shuffle),
        "cluster": where,
        "nodes": [{"node": node.describe(), **cost._asdict()} for node, cost in expected.nodes],
        "tasks": expected.total.tasks,
        "scratch_bytes": expected.total.scratch_bytes,
        "work_dir": str(file.work_dir or file.out / WORK_FOLDER),
    }
