"""Finding each key's last rows, for a split.

Map tasks keep each key's last few rows, and send them through an exchange by the key's hash. Each shard's task then
says which rows are held out, and that goes back by row id.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from gpu_etl.clusters.resources import power_of_two
from gpu_etl.core.diagnostics import Diagnostics
from gpu_etl.engines.base import Engine, Frame, Integers, concat_frames, take_frame
from gpu_etl.engines.fallback import on_device_or_host
from gpu_etl.engines.host.text_order import TextOrder
from gpu_etl.engines.keyed.groups import Groups
from gpu_etl.engines.portable import rows_where, zero_filled
from gpu_etl.execution import passes
from gpu_etl.execution.context import Execution
from gpu_etl.execution.nodes import row_order
from gpu_etl.execution.reading import ComputedRows, compute_run
from gpu_etl.execution.splits.rules import SplitOptions, sort_keys
from gpu_etl.execution.tasks import Context, Run
from gpu_etl.plan.expressions import Read
from gpu_etl.plan.projection import Projection
from gpu_etl.shuffle.blocks import Blocks, MapOutput
from gpu_etl.shuffle.partitioning import HASHED, ROW_ID, ByHash, ByRowId
from gpu_etl.shuffle.reader import read_shard
from gpu_etl.shuffle.writer import ShuffleWriter, SpillPolicy, Streams, written_to
from gpu_etl.sources.partition import Partition, ReadType
from gpu_etl.storage.scratch import Scratch

ROW_BYTES = 48  # of a key, an order and a row id, with room for short strings
_PART = {"part": ReadType("int64", "stored")}


@dataclass(frozen=True)
class HeldOut:
    """The rule of a split that reads what the shards found."""

    inboxes: Mapping[tuple[int, int | None], row_order.Inbox]  # by each partition's file and first row
    scratch: Scratch | None  # holding it keeps their files on disk
    columns: Sequence[str] = ()

    def parts_of(self, engine: Engine, partition: Partition, start: int, rows: int, frame: Frame) -> Integers:
        results = self.inboxes[partition.file_index, partition.first_row].read(engine, _PART)
        return engine.words(zero_filled(engine, results.of_rows(start, start + rows)["part"]))


@dataclass(frozen=True)
class _Search:
    """What all the tasks share."""

    options: SplitOptions
    columns: Projection
    text_order: TextOrder | None
    shards: int
    back: ByRowId
    policy: SpillPolicy
    budget: int

    @property
    def held(self) -> int:
        """How many rows of each key are held out."""
        return sum((self.options.last or {}).values())


class _Sent(NamedTuple):
    streams: Streams
    diagnostics: Diagnostics


class _LastRows(NamedTuple):
    frame: Frame
    following: Integers  # for each row, how many of its key's come after it
    sizes: Integers  # and how many rows its key has


@dataclass(frozen=True)
class _Combiner:
    """Partitions by hash only the last few rows of each key."""

    keep: int
    shards: int

    def partition(self, engine: Engine, frame: Frame) -> Blocks:
        return ByHash(self.shards).partition(engine, _last_rows(engine, frame, self.keep).frame)


def find(
    options: SplitOptions,
    columns: Mapping[str, ReadType],
    text_order: TextOrder | None,
    partitions: Sequence[Partition],
    execution: Execution,
) -> HeldOut:
    """Find the rows to hold out. The partitions must have their rows counted."""
    rows = sum(partition.rows or 0 for partition in partitions)
    budget = execution.runner.resources.largest_shard
    shards = execution.runner.shard_count("shards", power_of_two(rows * ROW_BYTES / budget))
    execution = execution.within(shards)
    runner = execution.runner
    policy = execution.spill_to_disk("This split")
    projection = Projection({name: Read(name, kind) for name, kind in columns.items()})
    search = _Search(options, projection, text_order, shards, row_order.to_partitions(len(partitions)), policy, budget)
    tasks = execution.map_runs(send_last_rows, (search,), passes.long_runs(partitions, runner), "find last rows of")
    outputs = [written.output for written in written_to("rows", (task.streams for task in tasks))]
    work = {shard: (shard,) for shard in range(shards) if outputs}
    found = runner.map(hold_out, (search, outputs), work, f"hold out from {execution.view.name}", shards)
    execution.add_diagnostics(*(task.diagnostics for task in (*tasks, *found)))
    inboxes = row_order.deliver(["parts"], [task.streams for task in found], len(partitions), policy, execution)[
        "parts"
    ]
    by_place = {(own.file_index, own.first_row): inbox for own, inbox in zip(partitions, inboxes, strict=True)}
    return HeldOut(by_place, runner.scratch)


def _last_rows(engine: Engine, frame: Frame, keep: int) -> _LastRows:
    """Take each key's last `keep` rows. The frame's columns give the order: the key, any time, and the row id."""
    key, *sort_columns = frame.values()
    groups = Groups(engine, key, sort_columns)
    following = groups.edges[1:][groups.numbers] - 1 - engine.arrays.arange(len(key), dtype="int64")
    is_kept = following < keep
    kept = take_frame(engine, frame, engine.from_words(groups.order[is_kept], "int64"))
    return _LastRows(kept, following[is_kept], groups.sizes[groups.numbers[is_kept]])


def send_last_rows(context: Context, search: _Search, run: Run) -> _Sent:
    """Send the last few rows that each key has in some partitions to that key's shard."""
    engine = context.engine
    options = search.options
    diagnostics = Diagnostics()
    combiner = _Combiner(search.held + 1, search.shards)  # one more row shows that the key has one to spare
    writer = ShuffleWriter(search.policy, {"rows": combiner}, search.budget, engine, diagnostics)

    def send(batch: ComputedRows) -> None:
        frame = {HASHED: batch.frame[str(options.key)]}
        if options.column:
            frame["order"] = sort_keys(engine, batch.frame, options.column, search.text_order)
        frame[ROW_ID] = row_order.row_ids(engine, batch.number, batch.start, batch.rows)
        writer.add("rows", rows_where(engine, frame, engine.validity(frame[HASHED])))

    # What reading finds in the rows is reported by the passes that write them.
    compute_run(context, run, search.columns, Diagnostics(), send, writer.flush)
    return _Sent(writer.finish(), diagnostics)


def hold_out(context: Context, search: _Search, outputs: Sequence[MapOutput], shard: int) -> _Sent:
    """Send the part of each held-out row of one shard's keys back to that row."""
    counts = list((search.options.last or {}).values())

    def find_parts(engine: Engine) -> Frame:
        rows = concat_frames(engine, read_shard(engine, outputs, shard, search.shards))
        last = _last_rows(engine, rows, search.held)
        # A key's very last rows go to the last part, those before them to the part before it, and so on.
        parts = sum((last.following < edge).astype("int64") for edge in accumulate(reversed(counts)))
        held_out = {ROW_ID: last.frame[ROW_ID], "part": engine.from_words(parts, "int64")}
        return rows_where(engine, held_out, last.sizes > search.held)

    diagnostics = Diagnostics()
    found = on_device_or_host(context.engine, diagnostics, find_parts)
    context.channel.advance(len(found[ROW_ID]), 1)
    writer = ShuffleWriter(search.policy, {"parts": search.back}, 0, context.engine, diagnostics)
    writer.add("parts", found)
    return _Sent(writer.finish(), diagnostics)
