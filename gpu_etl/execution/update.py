"""Adding new data to a fitted workflow. No id ever moves."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from gpu_etl.core.errors import WorkflowError
from gpu_etl.core.names import abbreviate, counted
from gpu_etl.core.reporting import reporter, warn
from gpu_etl.core.schema import Schema
from gpu_etl.execution import passes
from gpu_etl.execution.absorbed import NewRows, find_new_rows, only_rows, refuse_absorbed_rows, with_absorbed
from gpu_etl.execution.fit import absorbing, run_pass
from gpu_etl.execution.runner import Runner
from gpu_etl.execution.tables import TableStore, broadcast_results, broadcast_tables
from gpu_etl.ops.graph import Node, in_order
from gpu_etl.plan.binding import Plan
from gpu_etl.plan.columns import Given
from gpu_etl.plan.fitted import WHOLE_GRAPH, FittedGraph
from gpu_etl.plan.leaks import refuse_label_statistics
from gpu_etl.plan.stages import Aggregation, StatisticKey
from gpu_etl.plan.view import View
from gpu_etl.stats.base import Fitted, KeyedStatistic, Totals
from gpu_etl.stats.content import Content, files_of
from gpu_etl.stats.table import Table
from gpu_etl.stats.vocabulary import Vocabulary

BEYOND_VOCABULARIES = "content in all"
UPDATES = "none", "vocabulary", "all"


def _is_updated(item: Aggregation, mode: str) -> bool:
    return mode == "all" or (mode == "vocabulary" and isinstance(item.statistic, Vocabulary))


def _plan_on(fitted: FittedGraph, given: Given, mode: str) -> tuple[Plan, frozenset[str]]:
    """Bind the workflow to new data. A table that is added to keeps its types, so its columns are read as fitted."""
    tables = [item for item in fitted.plan().needed() if isinstance(item.statistic, KeyedStatistic)]
    return fitted.plan_on(given, {name for item in tables if _is_updated(item, mode) for name in item.sources})


def to_update(fitted: FittedGraph, view: View, mode: str) -> tuple[Plan, list[Aggregation]]:
    """Bind the workflow to new data, and list the statistics to update. It refuses any that cannot be."""
    given = view.given()
    fitted.apply(given)
    plan, absent = _plan_on(fitted, given, mode)
    items = [i for i in plan.needed() if _is_updated(i, mode)]
    if mode == "all":
        refuse_label_statistics(plan)
    vocabularies = {item.key for item in items if isinstance(item.statistic, Vocabulary)}
    # These gave every fitted value an id. Under any other, a value's earlier rows lie with the unknown ones.
    complete = {i.key for i in items if isinstance(i.statistic, Vocabulary) and i.statistic.is_complete}
    items = [item for item in items if mode == "all" or item.sources.isdisjoint(absent)]
    for node in in_order(fitted.graph):
        if vocabularies and node.op and node.op.fixes_table_sizes:
            raise WorkflowError(
                f"This workflow's {type(node.op).__name__} numbers ids by the sizes of their tables, so a new value "
                "would move the ids of others. Fit afresh; or update a workflow that does not renumber."
            )
    for item in items:
        about = f"{item.operator} of {abbreviate(item.key.columns)}"
        instead = "Update the vocabulary alone, or fit afresh."
        if lacking := sorted(item.sources & absent):
            raise WorkflowError(f"{about} cannot be updated from data that has no column '{lacking[0]}'.")
        if item.statistic.continuing(plan.results[item.key]) is None:
            raise WorkflowError(f"{about} cannot be updated: exact medians and quantiles take all the data. {instead}")
        # A vocabulary that `reuse` kept has not seen the values that a later statistic was fitted on.
        settled = {key for key in complete if fitted.record_of(key) == fitted.record_of(item.key)}
        if mode == "all" and (moving := sorted(item.needs - settled)):
            earlier = plan.aggregations[moving[0]].operator
            raise WorkflowError(f"{about} was fitted on what {earlier} gave, which the update would change. {instead}")
    return plan, items


def update(fitted: FittedGraph, view: View, runner: Runner, mode: str, store: TableStore | None = None) -> FittedGraph:
    """Give the workflow with a view's new rows added to the statistics that `mode` names."""
    view = broadcast_tables(view.through(fitted), runner)
    fitted = view.transforms[-1]
    view = replace(view, transforms=view.transforms[:-1])
    return passes.restarting(view.source, runner.within("update"), lambda own: _update(fitted, view, own, mode, store))


def _update(fitted: FittedGraph, view: View, runner: Runner, mode: str, store: TableStore | None) -> FittedGraph:
    """Make one attempt at an update: find the rows that are new, and add them to each statistic."""
    plan, items = to_update(fitted, view, mode)
    results = dict(plan.results)
    is_changed = False
    # Statistics that `reuse` kept have absorbed other data than the rest, and each fit has its own record of that.
    # The oldest go first, since a statistic may depend on older ones, and never on newer.
    for node in sorted({fitted.record_of(item.key) for item in items}):
        own = [item for item in items if fitted.record_of(item.key) == node]
        updated = _update_record(replace(fitted, results=results), node, own, view, runner.within(node), mode, store)
        if updated is not None:
            results = updated
            is_changed = True
    if not is_changed:
        return fitted
    # A supplied vocabulary that has not changed stays with its operator.
    supplied = {key for key in plan.results.keys() - fitted.results.keys() if results[key] is plan.results[key]}
    return replace(fitted, results={key: result for key, result in results.items() if key not in supplied})


def _update_record(
    fitted: FittedGraph,
    node: int,
    items: Sequence[Aggregation],
    view: View,
    runner: Runner,
    mode: str,
    store: TableStore | None,
) -> dict[StatisticKey, Fitted] | None:
    """Update the statistics whose record lies under one node. Gives all the results, or None if no row is new."""
    fitted, digests = _plan_record(fitted, node, view.given(), mode)
    found = digest_rows(digests, view, runner.within("digests"))

    # Data may have reached the vocabularies and not the other statistics, so each kind has its own record of it.
    vocabularies_key = record_key(fitted, node) or digests.key._replace(node=node)
    others_key = vocabularies_key._replace(kind=BEYOND_VOCABULARIES)
    results = dict(fitted.results)
    results.setdefault(vocabularies_key, Fitted({}))
    results.setdefault(others_key, results[vocabularies_key])
    is_changed = False
    new_by_record: dict[object, dict[int, NewRows]] = {}  # the two records are mostly the same
    for are_vocabularies, key in (True, vocabularies_key), (False, others_key):
        waiting = {item.key for item in items if isinstance(item.statistic, Vocabulary) == are_vocabularies}
        if not waiting:
            continue
        known = results[key].totals
        record = frozenset(known.items())
        if record not in new_by_record:
            new_by_record[record] = find_new_rows(known, found, digests, view, runner.within("grown", are_vocabularies))
        new = new_by_record[record]
        if not new:
            continue
        new_view = view
        added = found
        if sum(len(own.rows) for own in new.values()) < sum(file.rows for file in files_of(found).values()):
            new_view = only_rows(view, new)
            added = digest_rows(digests, new_view, runner.within("added", are_vocabularies))
        if not are_vocabularies:  # a row that comes again moves no id
            refuse_absorbed_rows(known, added, digests, new_view, runner.within("overlap"))
        while todo := _plan_on(replace(fitted, results=results), new_view.given(), mode)[0].passes(again=waiting):
            results = _continued(todo[0], results, new_view, runner.within(are_vocabularies, len(waiting)), store)
            waiting -= {item.key for item in todo[0]}
        results[key] = Fitted(with_absorbed(known, new, added))
        is_changed = True
    return results if is_changed else None


def record_key(fitted: FittedGraph, node: int) -> StatisticKey | None:
    """Give the key of the digests under a record's node. A workflow that was saved in format 1 has none."""
    return next((key for key in fitted.results if key.node == node and key.kind == Content.kind), None)


def plan_digests(schema: Schema, names: Sequence[str], given: Given, in_use: Mapping[str, str]) -> Aggregation | None:
    """Plan the digests that an earlier fit took, of those of its columns that the data has in the same types.

    `in_use` has the types in which the present workflow reads its inputs, whatever they are guessed to be.
    """
    usable = []
    for name in names:
        found = given.find(name)
        if found and in_use.get(name, found.schema.dtype) == schema[name].dtype:
            usable.append(name)
    if not usable:
        return None
    columns = FittedGraph(Node("columns", (), tuple((name,) for name in usable)), schema.select_by_name(usable))
    return absorbing(columns.plan_on(given)[0], usable, schema)


def _plan_record(fitted: FittedGraph, node: int, given: Given, mode: str) -> tuple[FittedGraph, Aggregation]:
    """Plan the digests of new data for one record. A kept fit's starts anew if its columns are no longer all there."""
    saved_key = record_key(fitted, node)
    schema = fitted.schema_of_record(node)
    names = saved_key.columns if saved_key else schema.column_names
    if node == WHOLE_GRAPH:
        return fitted, absorbing(_plan_on(fitted, given, mode)[0], list(filter(given.find, names)), schema)
    in_use = {column.name: column.dtype for column in fitted.schema()}
    digests = plan_digests(schema, names, given, in_use)
    assert digests is not None, "a kept statistic's own columns keep their types"
    if saved_key and (lost := sorted(set(names) - set(digests.key.columns))):
        warn(
            f"The rows of the reused fit were known by {abbreviate(lost)} too, which this data lacks or has in another "
            "type. If any of those rows come again, they count as new."
        )
        fitted = replace(fitted, results={key: own for key, own in fitted.results.items() if key.node != node})
    return fitted, digests


def digest_rows(digests: Aggregation, view: View, runner: Runner) -> Totals:
    """Take the pass that digests each of a view's files."""
    return run_pass([digests], view, runner, None)[digests.key].totals


def _continued(
    items: Sequence[Aggregation],
    results: Mapping[StatisticKey, Fitted],
    view: View,
    runner: Runner,
    store: TableStore | None,
) -> dict[StatisticKey, Fitted]:
    """Gather some statistics from new rows, in one pass. Gives all the results, with those brought up to date."""
    going = [replace(item, statistic=item.statistic.continuing(results[item.key]) or item.statistic) for item in items]
    tables = {number: table for number, item in enumerate(items) if (table := results[item.key].table)}
    remainder_keys = results.keys() & {item.key.remainder for item in items}
    remainders = broadcast_results({key: results[key] for key in remainder_keys}, runner)
    earlier = dict(tables)
    for number, item in enumerate(items):
        remainder = remainders.get(item.key.remainder)
        if remainder and remainder.table and isinstance(item.statistic, KeyedStatistic) and item.statistic.remainder:
            earlier[number] = Table([*tables[number].chunks, *remainder.table.chunks])
    found = run_pass(going, view, runner, store, earlier=earlier)
    left_out = dict[str, int]()
    for number, item in enumerate(items):
        new = found[item.key]
        found[item.key] = replace(new, totals=item.statistic.merge(results[item.key].totals, new.totals))
        if isinstance(item.statistic, Vocabulary) and new.table:
            name = " + ".join(item.key.columns)
            added = new.table.rows - tables[number].rows
            reporter().note(f"The vocabulary of {name} gains {counted(added, 'value')}.")
            rest = int(new.totals["distinct"]) - added
            if rest:
                left_out[name] = rest
    if left_out:
        counts = abbreviate(f"{rest:,} in {name}" for name, rest in left_out.items())
        warn(f"Some new values stay unknown, being below freq_threshold or beyond max_size: {counts}.")
    return {key: result for key, result in results.items() if key not in remainders} | found
