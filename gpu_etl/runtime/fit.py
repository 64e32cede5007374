"""Fitting. A pass is one task graph of three stages, joined by the exchange:

scan (runs of partitions, all statistics at once) > merge (one shard of each keyed statistic) > finish (whole tables)
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import TypeVar

from gpu_etl.engines import host_engine, moved
from gpu_etl.engines.base import Engine, Frame
from gpu_etl.findings import Findings
from gpu_etl.graph import Node, input_names
from gpu_etl.io.partition import Partition, ReadType, RowFault
from gpu_etl.io.scratch import Scratch
from gpu_etl.names import abbreviate
from gpu_etl.plan.binding import Gathering, Plan, StatisticKey
from gpu_etl.plan.expressions import Evaluator, reads
from gpu_etl.plan.fitted import FittedGraph
from gpu_etl.runtime import exchange, passes
from gpu_etl.runtime.exchange import Bucketed, Outbox, Parcel
from gpu_etl.runtime.passes import View
from gpu_etl.runtime.pieces import Piece, Reading, on_device_or_host
from gpu_etl.runtime.reporting import report, warn
from gpu_etl.runtime.runner import Context, Runner
from gpu_etl.runtime.tables import keep_table, shipped
from gpu_etl.schema import Schema
from gpu_etl.stats.base import Accumulator, Fitted, KeyedStatistic, Table, Totals

T = TypeVar("T")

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
    tables: dict[int, Table] = field(default_factory=dict)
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
    reports: list[_Report] = runner.run(graph, summaries + finishes, f"fit {view.name}", weight)

    tables = {number: table for answer in reports for number, table in answer.tables.items()}
    view.source.record_rows([rows for answer in reports for rows in answer.rows])
    totals = [Totals() for _ in gatherings]
    for answer in reports:
        for number, more in answer.totals.items():
            totals[number] = gatherings[number].statistic.merge(totals[number], more)
    report(*(answer.findings for answer in reports))
    warn(*_empty_columns(gatherings, totals))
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


class _Scan:
    def __init__(self, context: Context, settings: _Pass) -> None:
        self._context, self._settings, self.report = context, settings, _Report()
        self.outbox = Outbox(settings.scratch, settings.allowance)
        self.accumulators: list[Accumulator] = [
            item.statistic.accumulator(context.engine) for item in settings.gatherings
        ]
        pairs = zip(settings.gatherings, self.accumulators, strict=True)
        self._drained: dict[int, list[Frame]] = {}  # kept until they are sent, since a flush may fail and be retried
        self._inputs = [(expression, accumulator) for item, accumulator in pairs for expression in item.inputs]

    def read(self, partition: Partition) -> None:
        engine, channel = self._context.engine, self._context.channel
        reached = [0] * len(self._inputs)  # so that rows that come again are not counted twice

        def count(piece: Piece) -> None:
            if sum(accumulator.nbytes for accumulator in self.accumulators) > self._settings.budget:
                self.flush()
            evaluator = Evaluator(engine, piece.frame)
            try:
                for number, (expression, accumulator) in enumerate(self._inputs):
                    if reached[number] < piece.stop:
                        accumulator.add(evaluator.column(expression))
                        reached[number] = piece.stop
            except RowFault as fault:
                raise piece.locate(fault, partition) from None

        reading = Reading(engine, partition, self._settings.columns, self.report.findings, channel.advance)
        self.report.rows.append(reading.run(count, relieve=partial(self.flush, host_engine())))

    def flush(self, engine: Engine | None = None) -> None:
        parcel = {}
        for number, accumulator in enumerate(self.accumulators):
            self._drained.setdefault(number, []).extend(accumulator.flush())
            if frames := self._drained[number]:
                work = partial(self._sharded, number, frames)
                parcel[number] = on_device_or_host(engine or self._context.engine, self.report.findings, work)
        self.outbox.send(parcel.items())
        self._drained = {}

    def _sharded(self, number: int, frames: Sequence[Frame], engine: Engine) -> Bucketed:
        combined = self._settings.keyed(number).combine_rows(engine, [moved(frame, engine) for frame in frames])
        return exchange.by_hash(engine, combined, "value", self._settings.shards)


def _scan(context: Context, settings: _Pass, partitions: Sequence[Partition]) -> _Result:
    scan = _Scan(context, settings)
    for partition in partitions:
        scan.read(partition)
    scan.flush()
    scan.report.totals = {number: accumulator.totals for number, accumulator in enumerate(scan.accumulators)}
    return scan.report, scan.outbox.parcels


def _merge(context: Context, settings: _Pass, shard: int, *scans: _Result) -> _Result:
    result, merged = _Report(), {}
    for number, fetch in exchange.receive(_parcels(scans), shard):
        frame, result.totals[number] = _on_rows(context, result, settings.keyed(number).merge_rows, fetch)
        merged[number] = exchange.in_bucket(frame, number % settings.finishers)
    outbox = Outbox(settings.scratch, settings.allowance)
    outbox.send(merged.items())
    return result, outbox.parcels


def _finish(context: Context, settings: _Pass, finisher: int, *merges: _Result) -> _Report:
    result = _Report()
    for number, fetch in exchange.receive(_parcels(merges), finisher):
        frame = _on_rows(context, result, settings.keyed(number).finish_rows, fetch)
        result.tables[number] = keep_table(frame, settings.scratch if settings.tables_in_scratch else None)
    return result


def _on_rows(
    context: Context,
    result: _Report,
    step: Callable[[Engine, Sequence[Frame]], T],
    fetch: Callable[[Engine], Sequence[Frame]],
) -> T:
    context.channel.check()
    return on_device_or_host(context.engine, result.findings, lambda engine: step(engine, fetch(engine)))


def _parcels(results: Sequence[_Result]) -> list[Parcel]:
    return list(chain.from_iterable(parcels for _, parcels in results))


def _report_of(context: Context, result: _Result) -> _Report:
    return result[0]
