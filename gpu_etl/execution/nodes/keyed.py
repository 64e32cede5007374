"""The nodes that work on groups: an Exchange by range of keys, Windows and an Aggregate above it, and a Restore.

Each map task writes sorted runs. The first key of each block serves as a sample, from which the key ranges are chosen.
One task then takes each range through all the nodes above the exchange.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from gpu_etl.core.diagnostics import Diagnostics
from gpu_etl.core.names import counted
from gpu_etl.engines.base import Column, Engine, SortKey, frame_rows
from gpu_etl.engines.keyed.events import EventFunction
from gpu_etl.engines.keyed.windows import Sessions
from gpu_etl.engines.portable import has_nulls, rows_where
from gpu_etl.execution import passes
from gpu_etl.execution.context import Execution
from gpu_etl.execution.nodes import row_order
from gpu_etl.execution.nodes.columns import ROW_BITS
from gpu_etl.execution.nodes.ranges import RANGE_BITS, RangeResult, RangeWork, SortedFunctions, WayBack, work_on_range
from gpu_etl.execution.nodes.stored import as_partitions
from gpu_etl.execution.nodes.union import is_of_events
from gpu_etl.execution.reading import ComputedRows, compute_run
from gpu_etl.execution.tasks import Context, Run
from gpu_etl.plan import physical
from gpu_etl.plan.expressions import WORD_BYTES
from gpu_etl.plan.projection import Projection
from gpu_etl.shuffle.blocks import MapOutput
from gpu_etl.shuffle.partitioning import ROW_ID, ByRange
from gpu_etl.shuffle.reader import KeyRange, choose_bounds, cut_ranges
from gpu_etl.shuffle.writer import ShuffleWriter, SpillPolicy, Streams, written_to
from gpu_etl.sources.partition import Partition, record_rows

BLOCK_BYTES = 1 << 16
MOST_BLOCKS = 1024  # of one run
LEAST_RUN_BYTES = 1 << 22  # small runs are sorted in the cache, but each range reads from every run
MANY_RUNS = 64
LEAST_RANGE_BYTES = 1 << 24
MANY_RANGES = 1024
RESULT_COPIES = 2  # a result is held once more while it is gathered or sent


@dataclass(frozen=True)
class KeyRanges:
    """Rows that have been exchanged, and the work that is waiting to be done on each range of them."""

    exchange: physical.Exchange
    partitions: Sequence[Partition]  # that the rows came from
    policy: SpillPolicy
    runs: Sequence[MapOutput]
    ranges: Sequence[KeyRange]
    growth: int = 1  # how many times their own size some rows take, with their results
    waiting: tuple[physical.OverGroups, ...] = ()


@dataclass(frozen=True)
class _Sorting:
    """What the map tasks share."""

    label: str
    columns: Projection
    key: str
    returns_rows: bool
    partitioner: ByRange
    policy: SpillPolicy
    run_bytes: int


class _SortedRuns(NamedTuple):
    streams: Streams
    rows: list[int]
    diagnostics: Diagnostics


@dataclass(frozen=True)
class _NullKeys:
    label: str
    position = ()

    @property
    def topic(self) -> "_NullKeys":
        return self

    def message(self, count: int) -> str:
        return f"{self.label} dropped {counted(count, 'row')} with a null key."


def run_exchange(node: physical.Exchange, partitions: Sequence[Partition], execution: Execution) -> KeyRanges:
    """Write the rows as sorted runs, and choose the ranges of keys that tasks will take from them."""
    runner = execution.runner
    keys = [SortKey(node.key)]
    budget = runner.resources.sorting_budget
    policy = execution.spill_policy(partitions, node.label)
    run_bytes = min(budget, max(LEAST_RUN_BYTES, passes.total_bytes(partitions) // MANY_RUNS))
    partitioner = ByRange(keys, max(run_bytes // MOST_BLOCKS, min(BLOCK_BYTES, run_bytes // 8)))
    runs = passes.long_runs(partitions, runner)
    sorting = _Sorting(
        node.label, node.columns, node.key, node.returns_rows, partitioner, policy.shared_by(len(runs)), run_bytes
    )
    tasks = execution.map_runs(write_sorted_runs, (sorting,), runs, "sort", durable=policy.is_durable)
    record_rows(partitions, [rows for task in tasks for rows in task.rows])
    execution.add_diagnostics(*(task.diagnostics for task in tasks))

    written = written_to("rows", (task.streams for task in tasks))
    if not written:
        return KeyRanges(node, partitions, policy, [], [])
    indexes = [own.summary for own in written]
    nbytes = sum(index.nbytes for index in indexes)
    growth = 1 + RESULT_COPIES * node.result_bytes * sum(rows for task in tasks for rows in task.rows) // max(1, nbytes)
    range_bytes = min(budget // growth, max(LEAST_RANGE_BYTES, nbytes // MANY_RANGES))
    # The ranges' results are checkpointed by number, so a run that resumes has to cut at the same keys.
    bounds = runner.checkpointed("bounds", lambda: choose_bounds(indexes, keys, range_bytes))
    outputs = [own.output for own in written]
    return KeyRanges(node, partitions, policy, outputs, cut_ranges(indexes, keys, bounds), growth)


def write_sorted_runs(context: Context, sorting: _Sorting, run: Run) -> _SortedRuns:
    """Compute the exchange's columns for some partitions, and write the rows that have a key as sorted runs."""
    engine = context.engine
    diagnostics = Diagnostics()
    writer = ShuffleWriter(sorting.policy, {"rows": sorting.partitioner}, sorting.run_bytes, engine, diagnostics)

    def send(batch: ComputedRows) -> None:
        frame = dict(batch.frame)
        if sorting.returns_rows:
            frame[ROW_ID] = row_order.row_ids(engine, batch.number, batch.start, batch.rows)
        if has_nulls(engine, frame[sorting.key]):
            frame = rows_where(engine, frame, engine.validity(frame[sorting.key]))
        if not sorting.returns_rows:
            diagnostics.add(_NullKeys(sorting.label), batch.rows - frame_rows(frame))
        writer.add("rows", frame)

    rows = compute_run(context, run, sorting.columns, diagnostics, send, writer.flush)
    return _SortedRuns(writer.finish(), rows, diagnostics)


def run_window(node: physical.Window, rows: KeyRanges, execution: Execution) -> KeyRanges:
    """Add a window to the waiting work. It runs in the tasks of the Aggregate or the Restore above it."""
    return replace(rows, waiting=(*rows.waiting, node))


def run_aggregate(node: physical.Aggregate, rows: KeyRanges, execution: Execution) -> list[Partition]:
    """Run the waiting windows and the aggregate on each range. Each range's groups become a partition."""
    results = _work_on_ranges(replace(rows, waiting=(*rows.waiting, node)), None, execution)
    groups = [result.groups for result in results]
    return as_partitions(groups, [0] * len(groups), f"{node.label}'s result", execution.runner.scratch)


def run_restore(node: physical.Restore, rows: KeyRanges, execution: Execution) -> list[Partition]:
    """Run the waiting windows on each range, and attach their results to the partitions that the rows came from."""
    back = _plan_way_back(rows)
    results = _work_on_ranges(rows, back, execution)
    attachments: dict[Hashable, row_order.Attachment] = {}
    for number, window in enumerate(rows.waiting):
        functions = {name: window.functions[name].function for name in window.schema}
        numbered = [name for name, own in functions.items() if isinstance(own, Sessions)]
        earlier = {name: [0, *accumulate(result.sessions.get(name, 0) for result in results)] for name in numbered}
        finishing = {name: partial(_number_sessions, counts) for name, counts in earlier.items()}
        lists = [name for name, own in functions.items() if isinstance(own, EventFunction) and own.gives_lists]
        attachments[number] = row_order.Attachment(list(window.schema), finishing=finishing, list_columns=lists)
    streams = [result.streams for result in results]
    inboxes = row_order.deliver(list(attachments), streams, back.segments.total, rows.policy, execution)
    read_before = rows.exchange.columns.reads
    return row_order.attach(rows.partitions, attachments, inboxes, read_before, execution.runner.scratch, back.segments)


def _plan_way_back(rows: KeyRanges) -> WayBack:
    """Choose the partitions that get results, and cut them into segments whose results fit a batch."""
    exchange = rows.exchange
    wanted = [n for n, own in enumerate(rows.partitions) if exchange.returns_events or not is_of_events(own)]
    wanted_ids = None
    if len(wanted) < len(rows.partitions):
        wanted_ids = range(wanted[0] << ROW_BITS, (wanted[-1] + 1) << ROW_BITS) if wanted else range(0)
    counts = [0] * len(rows.partitions)
    for number in wanted:
        counts[number] = rows.partitions[number].rows or 0
    most_rows = exchange.columns.batch_bytes // (RESULT_COPIES * (exchange.result_bytes + WORD_BYTES))
    return WayBack(row_order.Segments.of(counts, most_rows), wanted_ids)


def _number_sessions(earlier: Sequence[int], engine: Engine, sessions: Column) -> Column:
    """Give sessions their final numbers, from their range's number and their own in it, and the counts before each."""
    is_present = engine.validity(sessions)
    words = engine.arrays.where(is_present, engine.words(sessions), 0)
    counts_before = engine.arrays.asarray(np.array(earlier, np.int64))
    numbers = counts_before[words >> RANGE_BITS] + (words & ((1 << RANGE_BITS) - 1))
    return engine.from_words(numbers, "int64", is_present)


def _work_on_ranges(rows: KeyRanges, back: WayBack | None, execution: Execution) -> list[RangeResult]:
    """Run a task for each range, which takes it through all the waiting nodes."""
    exchange = rows.exchange
    runner = execution.runner
    work = RangeWork(
        exchange.label,
        rows.runs,
        exchange.key,
        exchange.key_members,
        [SortedFunctions.of(node) for node in rows.waiting],
        back,
        rows.policy.shared_by(len(rows.ranges)),
        runner.resources.sorting_budget,
        rows.growth,
        runner.resources.largest_group,
    )
    ranges = {number: (number, own) for number, own in enumerate(rows.ranges)}
    title = f"group {execution.view.name}"
    results = runner.map(work_on_range, (work,), ranges, title, len(ranges), durable=rows.policy.is_durable)
    execution.add_diagnostics(*(result.diagnostics for result in results))
    return results
