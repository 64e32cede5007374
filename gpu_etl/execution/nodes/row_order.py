"""The one way back to input order: results go through an exchange by row id, and each partition fetches its own.

A row's id has its partition's number in the high bits, and its row in that partition in the low ones. Where a
partition's results may be too many to hold, they go to segments of it, which are numbered as partitions would be.
"""

from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from gpu_etl.clusters.resources import power_of_two
from gpu_etl.core.diagnostics import Diagnostics
from gpu_etl.engines import host_engine, moved
from gpu_etl.engines.arrow_types import arrow_type
from gpu_etl.engines.base import Column, Compute, Engine, Frame, Integers, concat_frames, take_frame
from gpu_etl.execution.context import Execution
from gpu_etl.execution.nodes.columns import ROW_BITS
from gpu_etl.execution.nodes.wrapper import Wrapper
from gpu_etl.execution.tasks import Context
from gpu_etl.plan.expressions import Evaluator, Expression, reads
from gpu_etl.shuffle.blocks import BlockRange, MapOutput, read_blocks
from gpu_etl.shuffle.partitioning import ROW_ID, ByRowId
from gpu_etl.shuffle.writer import ShuffleWriter, SpillPolicy, Streams, written_to
from gpu_etl.sources.partition import Batch, Partition, ReadType
from gpu_etl.storage.scratch import Scratch

MOST_BLOCKS = 256  # of one map output. With more partitions, results take a second hop
OUTPUTS_AT_ONCE = 32


def row_ids(engine: Engine, partition_number: int, start: int, count: int) -> Column:
    """Give the ids of some neighbouring rows of a partition."""
    return engine.sequence((partition_number << ROW_BITS) + start, count)


def to_partitions(count: int) -> ByRowId:
    """Give the partitioner for results that go back to this many partitions."""
    in_a_block = power_of_two(count / MOST_BLOCKS)
    return ByRowId(-(-count // in_a_block), ROW_BITS + in_a_block.bit_length() - 1)


class Segments(NamedTuple):
    """Each partition's rows, cut into runs of 2 ** `bits`. A partition fetches the results of one run at a time."""

    edges: Sequence[int]  # the number of each partition's first segment, and then the number of them all
    bits: int

    @classmethod
    def of(cls, rows: Sequence[int], most_rows: int) -> "Segments":
        """Cut partitions that have so many rows. Even an empty one has a segment."""
        bits = max(1, most_rows).bit_length() - 1
        counts = (max(1, -(-own >> bits)) for own in rows)
        return cls([0, *accumulate(counts)], bits)

    @property
    def total(self) -> int:
        return self.edges[-1]

    def renumber(self, engine: Engine, ids: Column) -> Column:
        """Turn ids by partition into ids by segment."""
        if self.total == len(self.edges) - 1:
            return ids
        words = engine.words(ids)
        rows = words & ((1 << ROW_BITS) - 1)
        segments = engine.arrays.asarray(np.array(self.edges, np.int64))[words >> ROW_BITS] + (rows >> self.bits)
        return engine.from_words((segments << ROW_BITS) + (rows & ((1 << self.bits) - 1)), "int64")


class Inbox(NamedTuple):
    """Where the results of one partition, or of one segment, lie: in the same block of each of some map outputs."""

    outputs: Sequence[MapOutput]
    block: int

    def read(self, engine: Engine, columns: Mapping[str, ReadType], list_columns: Collection[str] = ()) -> "RowResults":
        """Bring these columns of the results onto an engine, and find each row's among them."""
        xp = engine.arrays
        runs = read_blocks([BlockRange(output, self.block, self.block + 1) for output in self.outputs])
        nulls = {name: pa.nulls(1, arrow_type(kind.dtype, name in list_columns)) for name, kind in columns.items()}
        null_row = nulls | {ROW_ID: host_engine().sequence(0, 1)}
        frame = moved(concat_frames(host_engine(), [null_row, *(block for [block] in runs)]), engine)
        rows = engine.words(frame.pop(ROW_ID)) & ((1 << ROW_BITS) - 1)
        offsets = xp.zeros(int(xp.amax(rows)) + 1, "int64")
        offsets[rows[1:]] = xp.arange(len(rows), dtype="int64")[1:]
        return RowResults(engine, frame, offsets)


class RowResults(NamedTuple):
    """One inbox's results. A row that has none gets the frame's first row, which is all null."""

    engine: Engine
    frame: Frame
    offsets: Integers  # of each row's result in the frame, up to the last row that has one

    def of_rows(self, start: int, stop: int) -> Frame:
        """Give the results of the rows from `start` up to `stop`."""
        xp = self.engine.arrays
        known = self.offsets[start:stop]
        offsets = xp.concatenate([known, xp.zeros(stop - start - len(known), "int64")])
        return take_frame(self.engine, self.frame, self.engine.from_words(offsets, "int64"))


def deliver(
    streams: Sequence[Hashable], tasks: Sequence[Streams], partitions: int, policy: SpillPolicy, execution: Execution
) -> dict[Hashable, list[Inbox]]:
    """Give each stream's inbox for each partition, from what tasks have written with `to_partitions`."""
    partitioner = to_partitions(partitions)
    outputs = _outputs_by_stream(streams, tasks)
    in_a_block = 1 << (partitioner.shift - ROW_BITS)
    if in_a_block == 1:
        return {stream: [Inbox(outputs[stream], number) for number in range(partitions)] for stream in streams}
    runner = execution.runner
    work = {block: (block,) for block in range(partitioner.blocks)}
    shared = outputs, in_a_block, policy.shared_by(len(work)), runner.resources.sorting_budget
    title = f"return results to {execution.view.name}"
    split = runner.map(split_block, shared, work, title, len(work), durable=policy.is_durable)
    by_block = [_outputs_by_stream(streams, [own]) for own in split]
    return {
        stream: [Inbox(by_block[number // in_a_block][stream], number % in_a_block) for number in range(partitions)]
        for stream in streams
    }


def _outputs_by_stream(streams: Sequence[Hashable], tasks: Sequence[Streams]) -> dict[Hashable, list[MapOutput]]:
    return {stream: [written.output for written in written_to(stream, tasks)] for stream in streams}


def split_block(
    context: Context,
    outputs: Mapping[Hashable, Sequence[MapOutput]],
    partitions: int,
    policy: SpillPolicy,
    budget: int,
    block: int,
) -> Streams:
    """Cut one block of every map output, which holds the results of several partitions, into a block for each."""
    partitioner = ByRowId(partitions, ROW_BITS, first=(block * partitions) << ROW_BITS)
    writer = ShuffleWriter(policy, dict.fromkeys(outputs, partitioner), budget)
    for stream, own in outputs.items():
        for start in range(0, len(own), OUTPUTS_AT_ONCE):
            ranges = [BlockRange(output, block, block + 1) for output in own[start : start + OUTPUTS_AT_ONCE]]
            for [frame] in read_blocks(ranges):
                writer.add(stream, frame)
            context.channel.check()
    context.channel.advance(0, 1)
    return writer.finish()


@dataclass(frozen=True)
class Attachment:
    """The columns that one stream of results adds to the partitions."""

    columns: Sequence[str]
    # If the results are for the elements of lists, and are numbered as those are: the expression that gives the lists.
    lists: Expression | None = None
    finishing: Mapping[str, Compute] = field(default_factory=dict)  # what a column still needs
    list_columns: Collection[str] = ()  # those in which each result is a list


def attach(
    partitions: Sequence[Partition],
    attachments: Mapping[Hashable, Attachment],
    inboxes: Mapping[Hashable, Sequence[Inbox]],
    read_before: Mapping[str, ReadType],
    scratch: Scratch | None,
    segments: Segments | None = None,
) -> list[Partition]:
    """Give the partitions with their results as further columns. `read_before` has the columns that were sent.

    There is an inbox for each of the `segments`, or else for each partition.
    """
    any_column = dict(list(read_before.items())[:1])
    edges, bits = segments or Segments(range(len(partitions) + 1), ROW_BITS)
    attached: list[Partition] = []
    for number, partition in enumerate(partitions):
        own = slice(edges[number], edges[number + 1])
        results = [(attachment, inboxes[stream][own]) for stream, attachment in attachments.items()]
        attached.append(_WithResults.around(partition, results, 1 << bits, any_column, scratch))
    return attached


@dataclass
class _WithResults(Wrapper):
    """Adds the columns of results that have come back for a partition. It has an inbox for each of its segments."""

    results: Sequence[tuple[Attachment, Sequence[Inbox]]]
    segment_rows: int
    any_column: Mapping[str, ReadType]  # to read if no other is wanted, so that the batches stay the same
    scratch: Scratch | None  # holding it keeps the files on disk

    def batches(self, engine: Engine, columns: Mapping[str, ReadType], diagnostics: Diagnostics) -> Iterator[Batch]:
        wanted = [(own, inboxes) for own, inboxes in self.results if not columns.keys().isdisjoint(own.columns)]
        readers = [_ResultReader(engine, own, inboxes, self.segment_rows, columns) for own, inboxes in wanted]
        added = {name for attachment, _ in wanted for name in attachment.columns}
        stored = {name: kind for name, kind in columns.items() if name not in added}
        stored |= reads(attachment.lists for attachment, _ in wanted if attachment.lists)
        for frame, rows in self.inner.batches(engine, stored or self.any_column, diagnostics):
            results = {name: own for reader in readers for name, own in reader.next_batch(frame, rows).items()}
            yield Batch(frame | results, rows)


class _ResultReader:
    """Gives one attachment's wanted columns for a partition's batches, in turn."""

    def __init__(
        self,
        engine: Engine,
        attachment: Attachment,
        inboxes: Sequence[Inbox],
        segment_rows: int,
        wanted: Mapping[str, ReadType],
    ) -> None:
        self._engine = engine
        self._attachment = attachment
        self._segment_rows = segment_rows
        columns = {name: wanted[name] for name in attachment.columns if name in wanted}
        self._segments = (inbox.read(engine, columns, attachment.list_columns) for inbox in inboxes)
        self._results = next(self._segments)
        self._position = 0  # in the present segment

    def next_batch(self, batch: Frame, rows: int) -> Frame:
        """Give the results for the partition's next batch."""
        engine = self._engine
        if self._attachment.lists is None:
            return self._take(rows)
        lists = Evaluator(engine, batch).column(self._attachment.lists)
        elements, edges = engine.unlisted(lists)
        results = self._take(len(elements))
        return {name: engine.listed(column, edges, engine.validity(lists)) for name, column in results.items()}

    def _take(self, count: int) -> Frame:
        """Give the next so many results, finished."""
        parts = []
        while count > self._segment_rows - self._position:
            parts.append(self._results.of_rows(self._position, self._segment_rows))
            count -= self._segment_rows - self._position
            del self._results  # so that two segments are never held at once
            self._results = next(self._segments)
            self._position = 0
        parts.append(self._results.of_rows(self._position, self._position + count))
        self._position += count
        frame = concat_frames(self._engine, parts)
        for name, finish in self._attachment.finishing.items():
            if name in frame:
                frame[name] = finish(self._engine, frame[name])
        return frame
