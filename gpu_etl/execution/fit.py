"""Fitting: as many passes as the statistics that depend on each other take."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial

from gpu_etl.core.dtypes import in_memory
from gpu_etl.core.names import abbreviate
from gpu_etl.core.reporting import warn
from gpu_etl.core.schema import Schema
from gpu_etl.execution import baseline, match_rates, passes
from gpu_etl.execution.executor import execute, with_restarts
from gpu_etl.execution.runner import Runner
from gpu_etl.execution.sinks.statistics import Gathered, StatisticsSink
from gpu_etl.execution.tables import TableStore, broadcast_joined_tables, broadcast_results
from gpu_etl.ops.graph import Node
from gpu_etl.plan.application import aggregation
from gpu_etl.plan.binding import Plan
from gpu_etl.plan.columns import Bound, rows_of
from gpu_etl.plan.fitted import WHOLE_GRAPH, FittedGraph, with_fitted_types
from gpu_etl.plan.leaks import refuse_copied_targets, refuse_label_statistics, refuse_padding_as_data
from gpu_etl.plan.recipes import code_digests
from gpu_etl.plan.reuse import NOTHING_KEPT, Kept
from gpu_etl.plan.stages import Aggregation, Rows, StatisticKey, source_reads
from gpu_etl.plan.trials import Types
from gpu_etl.plan.view import View
from gpu_etl.sources.partition import ReadType, record_rows
from gpu_etl.stats.base import Fitted
from gpu_etl.stats.row_sample import SampledContent
from gpu_etl.stats.table import Table


def plan_fit(
    graph: Node, view: View, results: Mapping[StatisticKey, Fitted], types: Types, kept: Kept = NOTHING_KEPT
) -> Plan:
    """Bind a graph to a view with the statistics found so far, and refuse what could not be fitted on it."""
    view.expect(graph)
    plan = Plan(graph, with_fitted_types(view.given(), kept.dtypes), {**kept.results, **results}, types)
    refuse_padding_as_data(plan)
    refuse_label_statistics(plan)
    if not view.transforms:
        refuse_copied_targets(plan, view.source.copied_columns)
    view.source.check(name for name in _all_reads(plan) if name in view.source.schema)
    return plan


def fit(
    graph: Node,
    view: View,
    runner: Runner,
    store: TableStore | None = None,
    *,
    profiled: bool = True,
    kept: Kept = NOTHING_KEPT,
) -> FittedGraph:
    """Fit a graph's statistics, but for those that are kept.

    With `profiled`, the same passes also profile the data. A job leaves that out, since it profiles as it writes.
    """
    graph_for_workers = broadcast_joined_tables(graph, runner)
    kept_for_workers = replace(kept, results=broadcast_results(kept.results, runner))
    attempt = partial(_fit, graph_for_workers, kept_for_workers, store, profiled)
    fitted = with_restarts(view, runner.within("fit"), attempt)
    results = {**kept.results, **fitted.results}
    return replace(fitted, graph=graph, results=results, kept_fits=kept.fits, code=code_digests(graph))


def _fit(graph: Node, kept: Kept, store: TableStore | None, profiled: bool, view: View, runner: Runner) -> FittedGraph:
    """Make one attempt at a fit: bind the graph, gather what is ready, and bind it again until nothing is left."""
    results: dict[StatisticKey, Fitted] = {}
    types = Types()
    plan = plan_fit(graph, view, results, types, kept)

    def gather(aggregations: Sequence[Aggregation], own: Runner, also_read: Mapping[str, ReadType]) -> None:
        wanted = baseline.with_profiles(aggregations, plan, kept.unchanged) if profiled else aggregations
        results.update(run_pass(wanted, view, own, store, also_read))

    # The first pass reads every column in use, so that the fitted types hold for the guessed ones.
    guessed = passes.guessed(_all_reads(plan))
    first = _first_pass(plan, kept)
    if first or guessed:
        gather(first, runner.within(0, bool(guessed)), guessed)
    plan = plan_fit(graph, view, results, types, kept)
    while waiting := plan.passes():
        for aggregations in waiting:
            keys = [item.key for item in aggregations]
            gather(plan.prepare_pass(keys, results), runner.within(len(results)), {})
        plan = plan_fit(graph, view, results, types, kept)

    uncounted = [item for item in match_rates.countable(plan) if item.key not in results]
    for key, totals in match_rates.count_matches(uncounted, view, runner.within("joins")).items():
        results[key] = Fitted(totals)
    profile = {**kept.profile, **baseline.taken_from(results, plan)}
    return FittedGraph(graph, plan.input_schema, results, types, profile=profile)


def _first_pass(plan: Plan, kept: Kept) -> list[Aggregation]:
    """Give the digests of the data, and whatever else can be gathered from the same rows with nothing fitted."""
    statistics = [item for item in plan.needed() if item.key not in kept.results]
    if not statistics:
        return []
    outputs = [] if kept.results else plan.outputs.values()  # beside a kept fit, only the new statistics' are read
    takers: list[Bound | Aggregation] = [*outputs, *statistics]
    used = plan.rows.sources.union(*(taker.sources for taker in takers))
    digests = absorbing(plan, used, plan.input_schema)
    others = [*next(iter(plan.passes()), []), *match_rates.countable(plan)]
    return [digests, *(item for item in others if item.stages == digests.stages)]


def absorbing(plan: Plan, names: Collection[str], fitted: Schema) -> Aggregation:
    """Give the aggregation of the digests by which an update knows these columns' rows again."""
    columns = {name: plan.inputs[name] for name in sorted(names)}
    content = SampledContent.of([column.schema for column in columns.values()])
    content = content.as_fitted(lambda name: in_memory(fitted[name].dtype))
    key = StatisticKey(WHOLE_GRAPH, content.kind, content.columns)
    return aggregation(key, content, list(columns.values()), Rows(rows_of(columns).stages), None)


def _all_reads(plan: Plan) -> dict[str, ReadType]:
    """Give the source's columns that the outputs and the remaining statistics take."""
    found = source_reads(plan.stages, (column.expression for column in plan.outputs.values()))
    for item in (item for items in plan.passes() for item in items):
        found |= source_reads(item.stages, item.inputs)
    return found


def run_pass(
    aggregations: Sequence[Aggregation],
    view: View,
    runner: Runner,
    store: TableStore | None,
    also_read: Mapping[str, ReadType] | None = None,
    earlier: Mapping[int, Table] | None = None,
) -> dict[StatisticKey, Fitted]:
    """Gather statistics that are all of the same rows, in one pass.

    `also_read` has columns whose guessed types are to be checked, and `earlier` the tables that an update continues.
    """
    has_stages = bool(aggregations and aggregations[0].stages)
    sink = StatisticsSink(aggregations, store, {} if has_stages else also_read or {}, earlier or {})
    projection = sink.projection
    read_next = {} if has_stages else sink.columns_to_read(projection)
    partitions = passes.partitions_of(view, runner, read_next)
    outcome = execute(projection, sink, view, runner)
    if not has_stages:
        record_rows(partitions, outcome.rows)
    if earlier is None:
        warn(*_empty_columns(aggregations, outcome))
    return outcome.results(aggregations, runner)


def _empty_columns(aggregations: Sequence[Aggregation], outcome: Gathered) -> list[str]:
    """Give a warning for each operator that found nothing but nulls in some columns."""
    empty: dict[str, list[str]] = {}
    for item, totals in zip(aggregations, outcome.totals, strict=True):
        if totals.get("values") == 0:
            empty.setdefault(item.operator, []).extend(item.statistic.columns)
    return [
        f"{operator} found only nulls in {abbreviate(names)}, and learnt nothing there."
        for operator, names in empty.items()
    ]
