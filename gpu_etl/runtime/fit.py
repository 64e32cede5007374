"""Fitting. A pass is one task graph of three stages, joined by the exchange:

scan (runs of partitions, all statistics at once) > merge (one shard of each keyed statistic) > finish (whole tables)
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain

from gpu_etl.findings import Findings
from gpu_etl.graph import Node, input_names
from gpu_etl.io.partition import Partition, ReadType
from gpu_etl.io.scratch import Scratch
from gpu_etl.names import abbreviate
from gpu_etl.plan.binding import Gathering, Plan, StatisticKey
from gpu_etl.plan.expressions import Evaluator, reads
from gpu_etl.plan.fitted import FittedGraph
from gpu_etl.runtime import exchange, passes
from gpu_etl.runtime.exchange import Outbox, Parcel
from gpu_etl.runtime.passes import View
from gpu_etl.runtime.reporting import warn
from gpu_etl.runtime.runner import Context, Runner
from gpu_etl.runtime.tables import keep_table, shipped
from gpu_etl.schema import Schema
from gpu_etl.stats.base import Accumulator, Fitted, KeyedStatistic, Table, Totals

# Longer scans leave less to merge; shorter ones cost less when a worker is lost.
SCAN_BYTES = 4_000_000_000


@dataclass(frozen=True)
class _Pass:
    gatherings: Sequence[Gathering]
    columns: Mapping[str, ReadType]
    shards: int
    finishers: int
    budget: int
    allowance: int
    scratch: Scratch | None
    tables_in_scratch: bool

    def keyed(self, number: int) -> KeyedStatistic:
        statistic = self.gatherings[number].statistic
        assert isinstance(statistic, KeyedStatistic)
        return statistic


@dataclass
class _Report:
    """The small part of a task's result, which goes to the client. Statistics are known by their numbers."""

    totals: dict[int, Totals] = field(default_factory=dict)
    rows: list[int] = field(default_factory=list)
    findings: Findings = field(default_factory=Findings)


_Result = tuple[_Report, list[Parcel]]


def plan_fit(graph: Node, view: View, results: Mapping[StatisticKey, Fitted]) -> Plan:
    plan = Plan(graph, view.columns(), results, "" if view.transforms else view.source.missing_hint)
    view.source.check(_all_reads(plan))
    return plan


def fit(graph: Node, view: View, runner: Runner) -> FittedGraph:
    return passes.restarting(view.source, lambda: _fit(graph, shipped(view, runner), runner))


def _fit(graph: Node, view: View, runner: Runner) -> FittedGraph:
    results: dict[StatisticKey, Fitted] = {}
    plan = plan_fit(graph, view, results)
    # The first pass also reads the guessed columns that no statistic uses, so that the fitted types hold for them.
    unsettled = passes.guessed(_all_reads(plan))
    while (waiting := plan.passes()) or unsettled:
        results |= _run_pass(waiting[0] if waiting else [], unsettled, view, runner)
        plan, unsettled = plan_fit(graph, view, results), {}
    columns = view.columns()
    return FittedGraph(graph, Schema(columns[name].schema for name in input_names(graph)), results)


def _all_reads(plan: Plan) -> dict[str, ReadType]:
    gathered = [expression for items in plan.passes() for item in items for expression in item.inputs]
    return reads([*gathered, *(column.expression for column in plan.outputs.values())])


def _run_pass(
    gatherings: Sequence[Gathering], also_read: Mapping[str, ReadType], view: View, runner: Runner
) -> dict[StatisticKey, Fitted]:
    partitions, resources = passes.partitions_of(view, runner), runner.resources
    runs, weight = passes.runs(partitions, runner, SCAN_BYTES, 1) or [[]], passes.total_weight(partitions)
    keyed = sum(isinstance(item.statistic, KeyedStatistic) for item in gatherings)
    shards = resources.shards(weight) if keyed else 0
    settings = _Pass(
        gatherings,
        {**also_read, **reads(expression for item in gatherings for expression in item.inputs)},
        shards=shards,
        finishers=min(keyed, 4 * resources.threads),
        budget=resources.counting_budget,
        allowance=resources.exchange_allowance(max(len(runs), shards)),
        scratch=runner.scratch,
        tables_in_scratch=not runner.in_process,
    )
    graph = runner.graph()
    shared = runner.share(graph, settings)
    scans = [graph.add(_scan, shared, graph.reading(run)) for run in runs]
    merges = [graph.add(_merge, shared, shard, *scans) for shard in range(shards)]
    finishes = [graph.add(_finish, shared, number, *merges) for number in range(settings.finishers)]
    summaries = [graph.add(_report_of, task) for task in scans + merges]
    answers = runner.run(graph, summaries + finishes, f"fit {view.name}", weight)

    reports: list[_Report] = answers[: len(summaries)]
    tables = {number: table for finished in answers[len(summaries) :] for number, table in finished.items()}
    view.source.record_rows([rows for report in reports for rows in report.rows])
    findings, totals = Findings(), [Totals() for _ in gatherings]
    for report in reports:
        findings.update(report.findings)
        for number, partial in report.totals.items():
            totals[number] = gatherings[number].statistic.merge(totals[number], partial)
    warn(*findings.messages(), *_empty_columns(gatherings, totals))
    return {item.key: Fitted(totals[number], tables.get(number)) for number, item in enumerate(gatherings)}


def _empty_columns(gatherings: Sequence[Gathering], totals: Sequence[Totals]) -> list[str]:
    empty: dict[str, list[str]] = {}
    for item, total in zip(gatherings, totals, strict=True):
        if not total["values"]:
            empty.setdefault(item.operator, []).extend(item.statistic.columns)
    return [
        f"{operator} found only nulls in {abbreviate(names)}, and learnt nothing there."
        for operator, names in empty.items()
    ]


def _scan(context: Context, settings: _Pass, partitions: Sequence[Partition]) -> _Result:
    engine, report = context.engine, _Report()
    outbox = Outbox(engine, settings.scratch, settings.allowance)
    accumulators: list[Accumulator] = [item.statistic.accumulator(engine) for item in settings.gatherings]

    def flush() -> None:
        frames = ((number, accumulator.flush()) for number, accumulator in enumerate(accumulators))
        outbox.send((n, exchange.by_hash(engine, frame, "value", settings.shards)) for n, frame in frames if frame)

    for partition in partitions:
        report.rows.append(0)
        for start, batch in passes.read(context, partition, settings.columns, report.findings):
            if sum(accumulator.nbytes for accumulator in accumulators) > settings.budget:
                flush()
            evaluator = Evaluator(engine, batch.frame)
            with passes.faults_at(partition, start):
                for item, accumulator in zip(settings.gatherings, accumulators, strict=True):
                    for expression in item.inputs:
                        accumulator.add(evaluator.column(expression))
            report.rows[-1] += batch.rows
    flush()
    report.totals = {number: accumulator.totals for number, accumulator in enumerate(accumulators)}
    return report, outbox.parcels


def _merge(context: Context, settings: _Pass, shard: int, *scans: _Result) -> _Result:
    engine, report, merged = context.engine, _Report(), {}
    for number, frames in exchange.receive(engine, _parcels(scans), shard):
        context.channel.check()
        frame, report.totals[number] = settings.keyed(number).merge_rows(engine, frames)
        merged[number] = exchange.in_bucket(frame, number % settings.finishers)
    outbox = Outbox(engine, settings.scratch, settings.allowance)
    outbox.send(merged.items())
    return report, outbox.parcels


def _finish(context: Context, settings: _Pass, finisher: int, *merges: _Result) -> dict[int, Table]:
    engine, tables = context.engine, {}
    for number, frames in exchange.receive(engine, _parcels(merges), finisher):
        context.channel.check()
        frame = settings.keyed(number).finish_rows(engine, frames)
        tables[number] = keep_table(engine, frame, settings.scratch if settings.tables_in_scratch else None)
    return tables


def _parcels(results: Sequence[_Result]) -> list[Parcel]:
    return list(chain.from_iterable(parcels for _, parcels in results))


def _report_of(context: Context, result: _Result) -> _Report:
    return result[0]
