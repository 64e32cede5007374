"""Adding new data to a fitted workflow. No id ever moves."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from gpu_etl.errors import WorkflowError
from gpu_etl.graph import in_order
from gpu_etl.io.partition import Partition
from gpu_etl.names import abbreviate, counted
from gpu_etl.plan.binding import Plan
from gpu_etl.plan.fitted import WHOLE_GRAPH, FittedGraph
from gpu_etl.plan.stages import Gathering, StatisticKey
from gpu_etl.runtime import passes
from gpu_etl.runtime.fit import absorbing, run_pass
from gpu_etl.runtime.passes import DerivedSource, View
from gpu_etl.runtime.reporting import reporter, warn
from gpu_etl.runtime.runner import Runner
from gpu_etl.runtime.tables import TableStore, shipped
from gpu_etl.stats.base import Fitted
from gpu_etl.stats.content import appended, files_of, find_among
from gpu_etl.stats.vocabulary import Vocabulary

UPDATES = "none", "vocabulary", "all"


def to_update(fitted: FittedGraph, view: View, mode: str) -> tuple[Plan, list[Gathering]]:
    """It refuses what cannot be updated."""
    fitted.apply(given := view.given())
    plan, absent = fitted.plan_on(given)
    items = [i for i in plan.needed() if mode == "all" or (mode != "none" and isinstance(i.statistic, Vocabulary))]
    vocabularies = {item.key for item in items if isinstance(item.statistic, Vocabulary)}
    items = [item for item in items if mode == "all" or item.sources.isdisjoint(absent)]
    for node in in_order(fitted.graph) if vocabularies else ():
        if node.op and node.op.fixes_table_sizes:
            raise WorkflowError(
                f"This workflow's {type(node.op).__name__} numbers ids by the sizes of their tables, so a new value "
                "would move the ids of others. Fit afresh; or update a workflow that does not renumber."
            )
    for item in items:
        about, instead = (
            f"{item.operator} of {abbreviate(item.key.columns)}",
            "Update the vocabulary alone, or fit afresh.",
        )
        if lacking := sorted(item.sources & absent):
            raise WorkflowError(f"{about} cannot be updated from data that has no column '{lacking[0]}'.")
        if item.statistic.continuing(plan.results[item.key]) is None:
            raise WorkflowError(f"{about} cannot be updated: exact medians and quantiles take all the data. {instead}")
        if mode == "all" and (moving := sorted(item.needs - vocabularies)):
            earlier = plan.gatherings[moving[0]].operator
            raise WorkflowError(f"{about} was fitted on what {earlier} gave, which the update would change. {instead}")
    return plan, items


def update(fitted: FittedGraph, view: View, runner: Runner, mode: str, store: TableStore | None = None) -> FittedGraph:
    view = shipped(replace(view, transforms=(*view.transforms, fitted)), runner)
    fitted, view = view.transforms[-1], replace(view, transforms=view.transforms[:-1])
    return passes.restarting(view.source, runner.within("update"), lambda own: _update(fitted, view, own, mode, store))


def _update(fitted: FittedGraph, view: View, runner: Runner, mode: str, store: TableStore | None) -> FittedGraph:
    plan, items = to_update(fitted, view, mode)
    if not items:
        return fitted
    key = next((key for key in fitted.results if key.node == WHOLE_GRAPH), None)
    present = view.columns().keys() & (key.columns if key else plan.inputs)
    digests, known = absorbing(plan, present), fitted.results[key].totals if key else {}
    found = run_pass([digests], view, runner.within("digests"), None)[digests.key].totals
    old = find_among(known, found)[0]
    if old and len(old) == len(files_of(found)):
        reporter().notify(f"The workflow has already absorbed the rows of {view.name}, so nothing is updated.")
    if not (new := [number for number in files_of(found) if number not in old]):
        return fitted
    if old:
        names = abbreviate(file.name for file in map(view.source.files.__getitem__, old))
        reporter().notify(f"The workflow has already absorbed {names}, which the update skips.")
        view = replace(view, source=_SomeFiles(view, new))
    results, waiting = dict(plan.results), {item.key for item in items}
    while todo := replace(fitted, results=results).plan_on(view.given())[0].passes(again=waiting):
        results |= _continued(todo[0], results, view, runner.within(len(waiting)), store)
        waiting -= {item.key for item in todo[0]}
    supplied = plan.results.keys() - fitted.results.keys() - {item.key for item in items}
    results = {name: result for name, result in results.items() if name not in supplied}
    return replace(fitted, results=results | {key or digests.key: Fitted(appended(known, found, new))})


def _continued(
    items: Sequence[Gathering],
    results: Mapping[StatisticKey, Fitted],
    view: View,
    runner: Runner,
    store: TableStore | None,
) -> dict[StatisticKey, Fitted]:
    going = [replace(item, statistic=item.statistic.continuing(results[item.key]) or item.statistic) for item in items]
    tables = {number: table for number, item in enumerate(items) if (table := results[item.key].table)}
    found, left_out = run_pass(going, view, runner, store, earlier=tables), dict[str, int]()
    for number, item in enumerate(items):
        new = found[item.key]
        found[item.key] = replace(new, totals=item.statistic.merge(results[item.key].totals, new.totals))
        if isinstance(item.statistic, Vocabulary) and new.table:
            name, added = " + ".join(item.key.columns), new.table.rows - tables[number].rows
            reporter().note(f"The vocabulary of {name} gains {counted(added, 'value')}.")
            left_out |= {name: rest} if (rest := int(new.totals["distinct"]) - added) else {}
    if left_out:
        counts = abbreviate(f"{rest:,} in {name}" for name, rest in left_out.items())
        warn(f"Some new values stay unknown, being below freq_threshold or beyond max_size: {counts}.")
    return found


class _SomeFiles(DerivedSource):
    def __init__(self, whole: View, files: Collection[int]) -> None:
        super().__init__(whole.source)
        self._view, self._kept = whole, set(files)

    def derive(self, runner: Runner) -> list[Partition]:
        return [
            partition for partition in passes.partitions_of(self._view, runner) if partition.file_index in self._kept
        ]
