"""Finding each key's last rows, for a split.

Map tasks keep each key's last few rows, and send them through an exchange by the key's hash. Each shard's task then
says which rows are held out, and that goes back by row id.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpu_etl.clusters.resources import power_of_two
from gpu_etl.core.diagnostics import Diagnostics
from gpu_etl.core.errors import RowFault
from gpu_etl.engines import host_engine
from gpu_etl.engines.base import Engine, Frame, concat_frames, take_frame
from gpu_etl.engines.cpu.buffers import Array
from gpu_etl.engines.host.groups import changes
from gpu_etl.engines.host.text_order import TextOrder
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

    def parts_of(self, partition: Partition, start: int, rows: int, frame: Frame) -> Array:
        results = self.inboxes[partition.file_index, partition.first_row].read(_PART)
        return results.of_rows(start, start + rows)["part"].fill_null(0).to_numpy()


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


class _LastRows(NamedTuple):
    frame: Frame
    following: Array  # for each row, how many of its key's come after it
    sizes: Array  # and how many rows its key has


@dataclass(frozen=True)
class _Combiner:
    """Partitions by hash only the last few rows of each key."""

    keep: int
    shards: int

    def partition(self, engine: Engine, frame: Frame) -> Blocks:
        return ByHash(self.shards).partition(engine, _last_rows(frame, self.keep).frame)


def find(
    options: SplitOptions,
    columns: Mapping[str, ReadType],
    text_order: TextOrder | None,
    partitions: Sequence[Partition],
    execution: Execution,
) -> HeldOut:
    """Find the rows to hold out. The partitions must have their rows counted."""
    rows, budget = sum(partition.rows or 0 for partition in partitions), execution.runner.resources.largest_shard
    shards = execution.runner.shard_count("shards", power_of_two(rows * ROW_BYTES / budget))
    execution = execution.within(shards)
    runner, policy = execution.runner, execution.spill_to_disk("This split")
    projection = Projection({name: Read(name, kind) for name, kind in columns.items()})
    search = _Search(options, projection, text_order, shards, row_order.to_partitions(len(partitions)), policy, budget)
    tasks = execution.map_runs(send_last_rows, (search,), passes.long_runs(partitions, runner), "find last rows of")
    outputs = [written.output for written in written_to("rows", tasks)]
    work = {shard: (shard,) for shard in range(shards) if outputs}
    found = runner.map(hold_out, (search, outputs), work, f"hold out from {execution.view.name}", shards)
    inboxes = row_order.deliver(["parts"], found, len(partitions), policy, execution)["parts"]
    by_place = {(own.file_index, own.first_row): inbox for own, inbox in zip(partitions, inboxes, strict=True)}
    return HeldOut(by_place, runner.scratch)


def _last_rows(frame: Frame, keep: int) -> _LastRows:
    """Take each key's last `keep` rows. The frame's columns give the order: the key, any time, and the row id."""
    order = pc.sort_indices(pa.table(frame), [(name, "descending") for name in frame])
    starts = np.flatnonzero(changes(frame[HASHED].take(order)))
    sizes = np.diff(starts, append=len(order))
    following = np.arange(len(order)) - np.repeat(starts, sizes)
    kept = following < keep
    return _LastRows(
        take_frame(host_engine(), frame, order.filter(kept)), following[kept], np.repeat(sizes, sizes)[kept]
    )


def send_last_rows(context: Context, search: _Search, run: Run) -> Streams:
    combiner = _Combiner(search.held + 1, search.shards)  # one more row shows that the key has one to spare
    writer, options = ShuffleWriter(search.policy, {"rows": combiner}, search.budget), search.options

    def send(batch: ComputedRows) -> None:
        keys = batch.frame[str(options.key)]
        try:
            order = {"order": sort_keys(batch.frame, options.column, search.text_order)} if options.column else {}
        except RowFault as fault:
            raise fault.at(batch.partition.place(batch.start + fault.row)) from None
        frame = {HASHED: keys, **order, ROW_ID: row_order.row_ids(batch.number, batch.start, batch.rows)}
        writer.add("rows", {name: column.filter(keys.is_valid()) for name, column in frame.items()})

    compute_run(replace(context, engine=host_engine()), run, search.columns, Diagnostics(), send)
    return writer.finish()


def hold_out(context: Context, search: _Search, outputs: Sequence[MapOutput], shard: int) -> Streams:
    """Give the part of each held-out row of one shard's keys."""
    engine, counts = host_engine(), list((search.options.last or {}).values())
    last = _last_rows(concat_frames(engine, read_shard(engine, outputs, shard, search.shards)), search.held)
    has_enough = last.sizes > search.held
    parts = len(counts) - np.searchsorted(np.cumsum(counts[::-1]), last.following[has_enough], side="right")
    writer = ShuffleWriter(search.policy, {"parts": search.back})
    writer.add("parts", {ROW_ID: last.frame[ROW_ID].filter(has_enough), "part": pa.array(parts)})
    context.channel.advance(len(parts), 1)
    return writer.finish()
