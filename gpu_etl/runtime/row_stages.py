"""Running a plan's stages, from the source's partitions to those that its expressions are computed on."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from gpu_etl.findings import Findings
from gpu_etl.io.partition import Partition, ReadType
from gpu_etl.ops.row_work import Folding, Grouping, Selecting
from gpu_etl.plan.stages import Stage, wanted_columns
from gpu_etl.runtime import lookups, passes
from gpu_etl.runtime.folding import folded
from gpu_etl.runtime.keyed import keyed, pinned
from gpu_etl.runtime.passes import View
from gpu_etl.runtime.runner import Runner
from gpu_etl.runtime.selected import selected


def prepared(
    stages: Sequence[Stage], final: Mapping[str, ReadType], view: View, runner: Runner
) -> tuple[Sequence[Partition], Findings]:
    """`final` has the columns that will be read from them."""
    partitions: Sequence[Partition] = passes.partitions_of(view, runner)
    findings, wanted = Findings(), wanted_columns(stages, final)
    for number, stage in enumerate(stages):
        inner, work = runner.within("stage", number), stage.work
        if isinstance(work, Selecting):
            partitions, changes, _ = lookups.within_memory(stage.inputs.values(), view, partitions, inner)
            light = replace(stage, inputs={name: changes[given] for name, given in stage.inputs.items()}, before=())
            partitions = [selected(partition, [light]) for partition in partitions]
            continue
        if not isinstance(work, Grouping) and any(partition.dependency is not None for partition in partitions):
            partitions = pinned(partitions, wanted[number], inner.within("copy"), work.label)
        if isinstance(work, Folding):
            partitions = folded(stage, wanted[number + 1], partitions, view, inner)
        else:
            # Even where only its rows are counted, a Groupby has to give some column.
            products = wanted[number + 1].keys() & stage.products.keys() or list(stage.products)[:1]
            partitions = keyed(stage, sorted(products), partitions, view, inner, findings)
    return partitions, findings
