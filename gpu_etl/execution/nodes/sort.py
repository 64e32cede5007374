"""The Sort node, which puts a whole output in a new order: the full shuffle, and the orders that trainers want.

Each computed row gets a new id of 64 bits, and goes through an exchange by that id. Each run of blocks that fits a task
then stands as a partition, which sorts its rows. They keep their input order until that stable sort, so it breaks ties.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from gpu_etl.clusters.resources import power_of_two, release_freed
from gpu_etl.core import dtypes
from gpu_etl.core.diagnostics import Diagnostics
from gpu_etl.core.schema import Schema
from gpu_etl.engines import host_engine, moved
from gpu_etl.engines.base import Engine, Integers, concat_frames, take_frame
from gpu_etl.execution import passes
from gpu_etl.execution.context import Execution
from gpu_etl.execution.reading import ComputedRows, compute_run
from gpu_etl.execution.tasks import Context, Run
from gpu_etl.plan import physical
from gpu_etl.plan.expressions import estimate_extra_bytes
from gpu_etl.plan.projection import Projection
from gpu_etl.shuffle.blocks import BlockRange, SpilledBlocks, read_blocks
from gpu_etl.shuffle.partitioning import ROW_ID, ByRowId
from gpu_etl.shuffle.writer import ShuffleWriter, SpillPolicy, Streams, Written, written_to
from gpu_etl.sources.partition import Batch, Partition, ReadType, record_rows
from gpu_etl.storage.location import Location
from gpu_etl.storage.scratch import Scratch

LEAST_BLOCK_BYTES = 1 << 22  # over all map outputs. Below it, more blocks for the threads' sake would not pay
ID_BYTES = 8
_LAST_ID = 2**64 - 1


def row_bytes(schema: Schema) -> int:
    """Estimate the size of a row, without the text of its strings and the elements of its lists."""
    return sum(dtypes.width(column.dtype) for column in schema)


@dataclass(frozen=True)
class _Numbering:
    """How rows get their new ids."""

    seed: int | None
    grouping: physical.RowGrouping | None
    starts: Sequence[int]  # of each partition among all the rows, and their end

    def new_ids(self, engine: Engine, batch: ComputedRows) -> Integers:
        """Give uint64 ids that are spread evenly over their range."""
        xp = engine.arrays
        if self.seed is None:
            positions = xp.arange(batch.rows, dtype="int64") + (self.starts[batch.number] + batch.start)
            ids = positions.view("uint64") * np.uint64(_LAST_ID // self.starts[-1])
        else:
            first_row = (batch.partition.first_row or 0) + batch.start
            ids = engine.random_words(self.seed, batch.partition.file_index, first_row, batch.rows)
        if self.grouping is None:
            return ids
        share = _LAST_ID // self.grouping.groups
        within_group = xp.minimum(ids // np.uint64(self.grouping.groups), np.uint64(share - 1))
        return self.grouping.of(engine, batch.frame).view("uint64") * np.uint64(share) + within_group


class _Shuffled(NamedTuple):
    streams: Streams
    diagnostics: Diagnostics


def run_sort(node: physical.Sort, partitions: Sequence[Partition], execution: Execution) -> list[Partition]:
    """Send each computed row to the block of its new id, and give the blocks as partitions that sort their rows."""
    runner = execution.runner
    schema = node.columns.schema
    resources = runner.resources
    passes.counted(partitions, runner, execution.view.name)
    starts = [0, *accumulate(partition.rows or 0 for partition in partitions)]
    nbytes = starts[-1] * (row_bytes(schema) + ID_BYTES + estimate_extra_bytes(node.columns.computed))
    if any(column.is_list or column.dtype == "string" for column in schema):
        nbytes += 2 * passes.total_bytes(partitions)
    spare = runner.checkpointed("blocks", lambda: min(4 * resources.threads, nbytes // LEAST_BLOCK_BYTES))
    needed = max(nbytes / resources.sorting_budget, spare) * (node.grouping.skew if node.grouping else 1)
    blocks = runner.shard_count("all blocks", power_of_two(needed))

    execution = execution.within(blocks)
    policy = execution.spill_to_disk("Reordering all rows")
    partitioner = ByRowId(blocks, shift=65 - blocks.bit_length())  # an id's top log2(blocks) bits are its block
    shared = node.columns, _Numbering(node.seed, node.grouping, starts), partitioner, policy, resources.sorting_budget
    tasks = execution.map_runs(shuffle_rows, shared, passes.long_runs(partitions, execution.runner), "shuffle")
    execution.add_diagnostics(*(task.diagnostics for task in tasks))

    written = written_to("rows", (task.streams for task in tasks))
    width = max(1, sum(own.summary.nbytes for own in written) // max(1, starts[-1]))
    most_rows = min(resources.sorting_budget // width, starts[-1] // max(1, spare))
    assert policy.scratch is not None
    return _as_partitions(written, most_rows, width, max(1, resources.part_size // width), policy.scratch)


def shuffle_rows(
    context: Context,
    columns: Projection,
    numbering: _Numbering,
    partitioner: ByRowId,
    policy: SpillPolicy,
    budget: int,
    run: Run,
) -> _Shuffled:
    """Compute the output for some partitions, and send each row to the block of its new id."""
    engine = context.engine
    diagnostics = Diagnostics()
    writer = ShuffleWriter(policy, {"rows": partitioner}, budget, engine, diagnostics)

    def send(batch: ComputedRows) -> None:
        batch.frame[ROW_ID] = engine.from_words(numbering.new_ids(engine, batch).view("int64"), "uint64")
        writer.add("rows", batch.frame)
        release_freed()

    compute_run(context, run, columns, diagnostics, send, writer.flush)
    return _Shuffled(writer.finish(), diagnostics)


def _as_partitions(
    written: Sequence[Written], most_rows: int, width: int, batch_rows: int, scratch: Scratch
) -> list[Partition]:
    """Put neighbouring blocks together, into partitions of up to `most_rows`."""
    outputs = [own.output for own in written if isinstance(own.output, SpilledBlocks)]
    listing = scratch.new_file("outputs")
    listing.write(json.dumps([[own.file.name, own.start, own.index, own.count] for own in outputs]).encode())
    counts = sum((own.summary.rows.to_numpy() for own in written), np.zeros(1, np.int64)).tolist()
    runs = list(_coalesce(counts, most_rows))
    sizes = [sum(counts[run.start : run.stop]) for run in runs]
    partitions: list[Partition] = [
        _SortedPartition(listing, run, batch_rows, file_index=0, estimated_bytes=rows * width)
        for run, rows in zip(runs, sizes, strict=True)
    ]
    record_rows(partitions, sizes)
    return partitions


def _coalesce(counts: Sequence[int], most: int) -> Iterator[range]:
    """Yield runs of neighbouring blocks that have up to `most` rows, given each block's count."""
    start, rows = 0, 0
    for block, count in enumerate(counts):
        if rows and rows + count > most:
            yield range(start, block)
            start = block
            rows = 0
        rows += count
    if rows:
        yield range(start, len(counts))


@dataclass
class _SortedPartition(Partition):
    """Some neighbouring blocks of every map output, whose rows are read together and sorted by their new ids."""

    listing: Location  # of the map outputs, which would otherwise go with every task
    blocks: range
    batch_rows: int

    def batches(self, engine: Engine, columns: Mapping[str, ReadType], diagnostics: Diagnostics) -> Iterator[Batch]:
        outputs = [SpilledBlocks(self.listing.parent / name, *place) for name, *place in self.listing.read_json()]
        ranges = [BlockRange(output, self.blocks.start, self.blocks.stop) for output in outputs]
        frame = moved(concat_frames(host_engine(), [block for run in read_blocks(ranges) for block in run]), engine)
        order = engine.sort_order([frame.pop(ROW_ID)], [False])
        for start in range(0, len(order), self.batch_rows):
            rows = order[start : start + self.batch_rows]
            yield Batch(take_frame(engine, frame, rows), len(rows))

    def locate(self, row: int) -> str:
        return f"row {(self.first_row or 0) + row + 1:,} of the output"
