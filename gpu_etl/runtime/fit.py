"""Fitting. A pass over the data is a scan, and then a merge of the statistics that have a row for each value."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from gpu_etl.findings import Findings
from gpu_etl.graph import Node, input_names
from gpu_etl.io.partition import ReadType
from gpu_etl.names import abbreviate
from gpu_etl.plan.binding import Gathering, Plan, StatisticKey
from gpu_etl.plan.expressions import reads
from gpu_etl.plan.fitted import FittedGraph
from gpu_etl.runtime import lookups, passes
from gpu_etl.runtime.merge import merge
from gpu_etl.runtime.passes import View
from gpu_etl.runtime.reporting import report, warn
from gpu_etl.runtime.runner import Runner
from gpu_etl.runtime.scan import ScanSettings, scan
from gpu_etl.runtime.stage import Run
from gpu_etl.runtime.tables import TableStore, shipped
from gpu_etl.schema import Schema
from gpu_etl.stats.base import Fitted, KeyedStatistic, Totals
from gpu_etl.stats.table import Chunk, Table


@dataclass(frozen=True)
class _Outcome:
    """Of one pass. Once it is recorded, the pass's scratch files can go."""

    rows: list[int]
    totals: list[Totals]
    chunks: dict[int, list[Chunk]]
    findings: Findings


def plan_fit(graph: Node, view: View, results: Mapping[StatisticKey, Fitted]) -> Plan:
    plan = Plan(graph, view.columns(), results, "" if view.transforms else view.source.missing_hint)
    view.source.check(_all_reads(plan))
    return plan


def fit(graph: Node, view: View, runner: Runner, store: TableStore | None = None) -> FittedGraph:
    view = shipped(view, runner)
    return passes.restarting(view.source, runner.within("fit"), lambda attempt: _fit(graph, view, attempt, store))


def _fit(graph: Node, view: View, runner: Runner, store: TableStore | None) -> FittedGraph:
    results: dict[StatisticKey, Fitted] = {}
    plan = plan_fit(graph, view, results)
    # The first pass also reads the guessed columns that no statistic uses, so that the fitted types hold for them.
    unsettled = passes.guessed(_all_reads(plan))
    while (waiting := plan.passes()) or unsettled:
        gatherings = waiting[0] if waiting else []
        results |= _run_pass(gatherings, unsettled, view, runner.within(len(results), bool(unsettled)), store)
        plan, unsettled = plan_fit(graph, view, results), {}
    columns = view.columns()
    return FittedGraph(graph, Schema(columns[name].schema for name in input_names(graph)), results)


def _all_reads(plan: Plan) -> dict[str, ReadType]:
    gathered = [expression for items in plan.passes() for item in items for expression in item.inputs]
    return reads([*gathered, *(column.expression for column in plan.outputs.values())])


def _run_pass(
    gatherings: Sequence[Gathering],
    also_read: Mapping[str, ReadType],
    view: View,
    runner: Runner,
    store: TableStore | None,
) -> dict[StatisticKey, Fitted]:
    passes.partitions_of(view, runner)
    runner = runner.within(view.source.part_size)
    outcome = runner.remembered("outcome", lambda: _gather(gatherings, also_read, view, runner, store))
    runner.clear()
    view.source.record_rows(outcome.rows)
    report(outcome.findings)
    warn(*_empty_columns(gatherings, outcome.totals))
    tables = {number: Table(chunks, runner.root.scratch) for number, chunks in outcome.chunks.items()}
    return {item.key: Fitted(outcome.totals[n], tables.get(n)) for n, item in enumerate(gatherings)}


def _gather(
    gatherings: Sequence[Gathering],
    also_read: Mapping[str, ReadType],
    view: View,
    runner: Runner,
    store: TableStore | None,
) -> _Outcome:
    inputs = [expression for item in gatherings for expression in item.inputs]
    partitions, rewritten, _ = lookups.within_memory(inputs, view, view.source.partitions, runner)
    gatherings = [replace(item, inputs=tuple(rewritten[e] for e in item.inputs)) for item in gatherings]
    resources, weight = runner.resources, passes.total_weight(partitions)
    runs = passes.long_runs(partitions, runner) or [Run(0, [])]
    # A pass that is not small is worth resuming, and so leaves nothing in memory.
    is_small = len(runs) <= resources.threads and weight <= resources.process_memory // 4
    hold = runner.scratch is None or runner.remembered("small", lambda: is_small)
    settings = ScanSettings(
        gatherings,
        {**also_read, **reads(rewritten.values())},
        weight,
        resources.counting_budget,
        resources.shard_bytes(),
        resources.exchange_allowance(len(runs)) if hold else 0,
        runner.scratch,
    )
    work = {run.key: (run,) for run in runs}
    parcels, scans = runner.produce(scan, (settings,), work, f"fit {view.name}", weight, hold=hold)
    keyed = {n: item.statistic for n, item in enumerate(gatherings) if isinstance(item.statistic, KeyedStatistic)}
    sizes = {number: sum(scanned.sent[number] for scanned in scans) for number in keyed}
    merges = merge(keyed, sizes, parcels, runner, store, view.name, hold) if keyed else []

    rows = [rows for scanned in scans for rows in scanned.rows]
    outcome = _Outcome(rows, [Totals() for _ in gatherings], {number: [] for number in keyed}, Findings())
    for number, more in [*(t for s in scans for t in s.totals.items()), *(t for m in merges for t in m.totals)]:
        outcome.totals[number] = gatherings[number].statistic.merge(outcome.totals[number], more)
    for number, chunk in (pair for merged in merges for pair in merged.chunks):
        outcome.chunks[number].append(chunk)
    for findings in [*(s.findings for s in scans), *(m.findings for m in merges)]:
        outcome.findings.update(findings)
    return outcome


def _empty_columns(gatherings: Sequence[Gathering], totals: Sequence[Totals]) -> list[str]:
    empty: dict[str, list[str]] = {}
    for item, total in zip(gatherings, totals, strict=True):
        if not total["values"]:
            empty.setdefault(item.operator, []).extend(item.statistic.columns)
    return [
        f"{operator} found only nulls in {abbreviate(names)}, and learnt nothing there."
        for operator, names in empty.items()
    ]
