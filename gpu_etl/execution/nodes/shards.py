"""The reduce side of the Join node: one task builds a shard of a table, and looks that shard's keys up in it."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from gpu_etl.clusters.resources import release_freed
from gpu_etl.core.diagnostics import Diagnostics
from gpu_etl.engines import host_engine, moved
from gpu_etl.engines.base import Compute, Engine, Frame, concat_frames, frame_rows
from gpu_etl.engines.fallback import on_device_or_host
from gpu_etl.execution.nodes.row_order import Segments, to_partitions
from gpu_etl.execution.tasks import Context
from gpu_etl.plan.expressions import Call, Evaluator, Read
from gpu_etl.shuffle.blocks import MapOutput
from gpu_etl.shuffle.partitioning import HASHED, ROW_ID
from gpu_etl.shuffle.reader import read_shard
from gpu_etl.shuffle.writer import ShuffleWriter, SpillPolicy, Streams
from gpu_etl.sources.partition import ReadType
from gpu_etl.stats.table import HeldChunk, KeyBatch, PiecewiseJoin, ShardLookup, Table, held_table


class RequestWork(NamedTuple):
    """Look-ups that take the same arguments, and the map outputs that hold those."""

    keys: Sequence[MapOutput]
    arguments: int
    lookups: Mapping[str, ShardLookup]  # by the column that each gives
    in_pieces: PiecewiseJoin | None
    result_bytes: int  # for each key


class TableWork(NamedTuple):
    """What the tasks of one table's shards share."""

    outputs: Sequence[MapOutput]
    shard_rows: Sequence[int]
    most_rows: int  # that a task can hold
    requests: Mapping[int, RequestWork]  # by their numbers, which name their streams

    @property
    def shards(self) -> int:
        return len(self.shard_rows)


class Probing(NamedTuple):
    """What all the tasks share."""

    tables: Sequence[TableWork]
    segments: Segments
    policy: SpillPolicy
    budget: int  # of the results that a task computes at a time, and of those that it buffers


class Probed(NamedTuple):
    streams: Streams  # by the number of the request
    diagnostics: Diagnostics


def argument_name(place: int) -> str:
    """Name one of a request's arguments, as a column of its exchange."""
    return f"argument {place}"


def probe_shard(context: Context, probing: Probing, table: int, shard: int) -> Probed:
    """Apply the look-ups of one table to all the keys that hash to one of its shards."""
    task = _ShardTask(context, probing, probing.tables[table], shard)
    task.run()
    context.channel.advance(task.rows, 1)
    return Probed(task.writer.finish(), task.diagnostics)


class _ShardTask:
    """Looks up one shard's keys: in the whole shard if a task can hold it, and else in one piece of it at a time."""

    def __init__(self, context: Context, probing: Probing, work: TableWork, shard: int) -> None:
        self._context = context
        self._probing = probing
        self._work = work
        self._shard = shard
        self.rows = 0
        self.diagnostics = Diagnostics()
        partitioners = dict.fromkeys(work.requests, to_partitions(probing.segments.total))
        self.writer = ShuffleWriter(probing.policy, partitioners, probing.budget, context.engine, self.diagnostics)

    def run(self) -> None:
        is_too_large = self._work.shard_rows[self._shard] > self._work.most_rows
        whole = None
        for stream, request in self._work.requests.items():
            if is_too_large and request.in_pieces:
                for results in request.in_pieces(request.lookups, self._pieces(), partial(self._keys, request)):
                    self._send(stream, {ROW_ID: results.ids, **results.columns})
            else:
                whole = whole or held_table(concat_frames(host_engine(), self._table_frames()))
                self._probe(stream, request, whole)

    def _probe(self, stream: Hashable, request: RequestWork, shard: Table) -> None:
        functions = {name: lookup(shard) for name, lookup in request.lookups.items()}
        for keys in self._keys(request):
            results = on_device_or_host(self._context.engine, self.diagnostics, partial(_apply, functions, keys))
            self._send(stream, {ROW_ID: keys.ids, **results})

    def _send(self, stream: Hashable, results: Frame) -> None:
        self.rows += frame_rows(results)
        self.writer.add(stream, results | {ROW_ID: self._probing.segments.renumber(host_engine(), results[ROW_ID])})
        release_freed()

    def _read(self, output: MapOutput) -> Frame:
        self._context.channel.check()
        [frame] = read_shard(host_engine(), [output], self._shard, self._work.shards)
        return frame

    def _table_frames(self) -> list[Frame]:
        """Read all the shard's rows, in the table's order."""
        return read_shard(host_engine(), self._work.outputs, self._shard, self._work.shards)

    def _pieces(self) -> Iterator[Table]:
        """Yield the shard's rows in the table's order, as many at a time as a task can hold."""
        most_rows = self._work.most_rows
        waiting: list[Frame] = []
        rows = 0
        for output in self._work.outputs:
            for frame in HeldChunk(self._read(output), 0).frames(most_rows):
                if rows + frame_rows(frame) > most_rows:
                    yield held_table(concat_frames(host_engine(), waiting))
                    waiting = []
                    rows = 0
                waiting.append(frame)
                rows += frame_rows(frame)
        yield held_table(concat_frames(host_engine(), waiting))

    def _keys(self, request: RequestWork) -> Iterator[KeyBatch]:
        """Yield a request's keys for this shard on the host, in batches whose results fit the budget."""
        batch_rows = max(1, self._probing.budget // request.result_bytes)
        for output in request.keys:
            for frame in filter(frame_rows, HeldChunk(self._read(output), 0).frames(batch_rows)):
                arguments = [frame.get(argument_name(place), frame[HASHED]) for place in range(request.arguments)]
                yield KeyBatch(frame[ROW_ID], arguments)


def _apply(functions: Mapping[str, Compute], keys: KeyBatch, engine: Engine) -> Frame:
    """Apply look-ups to a batch of keys. As expressions, they share what they have in common."""
    frame = moved({argument_name(place): column for place, column in enumerate(keys.arguments)}, engine)
    key, *others = (Read(name, ReadType("", "stored")) for name in frame)
    calls = {name: Call(key, function, tuple(others)) for name, function in functions.items()}
    return Evaluator(engine, frame).frame(calls, Diagnostics())
