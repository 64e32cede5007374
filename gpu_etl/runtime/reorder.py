"""Sorting a whole output by a 64-bit key, in bounded memory: the full shuffle, and the orders that trainers want.

Transformed rows are dealt into buckets by their key's top bits. Each run of buckets that fits a task then stands as a
partition, which gathers its rows and sorts them. Rows keep their input order until that stable sort, so it breaks ties.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Protocol

import numpy as np
import pyarrow as pa

from gpu_etl import dtypes
from gpu_etl.engines import host_engine, moved
from gpu_etl.engines.base import Engine, Frame, concat_frames, frame_rows, take_frame
from gpu_etl.engines.cpu import buffers, hashes, sorting
from gpu_etl.engines.cpu.buffers import Array
from gpu_etl.errors import ClusterError
from gpu_etl.findings import Findings
from gpu_etl.io.location import Location
from gpu_etl.io.partition import Batch, Partition, ReadType
from gpu_etl.io.scratch import Scratch
from gpu_etl.plan.expressions import Read
from gpu_etl.runtime import exchange, passes
from gpu_etl.runtime.exchange import Bucketed, Stored
from gpu_etl.runtime.pieces import Piece, Reading
from gpu_etl.runtime.projection import Projection
from gpu_etl.runtime.resources import power_of_two, release_freed
from gpu_etl.runtime.runner import Runner
from gpu_etl.runtime.stage import Context, Run
from gpu_etl.schema import Schema

KEY = "\0key"
LEAST_BUCKET_BYTES = 1 << 22  # below it, more buckets for the threads' sake would not pay


class Grouping(Protocol):
    """Rows come out by rising group."""

    @property
    def groups(self) -> int: ...

    @property
    def skew(self) -> int:
        """How many times its fair share a run of groups may hold."""

    def of(self, frame: Frame) -> Array:
        """Each row's, from host columns."""


@dataclass(frozen=True)
class _Dealing:
    projection: Projection
    seed: int | None  # None: input order
    grouping: Grouping | None
    starts: Sequence[int]  # of each partition among all the rows, and their end
    buckets: int
    budget: int
    scratch: Scratch

    def keys(self, frame: Frame, number: int, partition: Partition, piece: Piece) -> Array:
        """Spread evenly over 64 bits."""
        rows = piece.stop - piece.start
        if self.seed is None:
            places = np.arange(rows, dtype=np.uint64) + np.uint64(self.starts[number] + piece.start)
            keys = places * np.uint64((2**64 - 1) // self.starts[-1])
        else:
            keys = hashes.random_words(self.seed, partition.file_index, (partition.first_row or 0) + piece.start, rows)
        if self.grouping is None:
            return keys
        share = np.uint64((2**64 - 1) // self.grouping.groups)
        return self.grouping.of(frame).astype(np.uint64) * share + np.minimum(
            keys // np.uint64(self.grouping.groups), share - 1
        )


@dataclass
class _Sorted(Partition):
    index: Location  # lists the lots, which would otherwise go with every task
    buckets: range
    batch_rows: int

    def batches(self, engine: Engine, columns: Mapping[str, ReadType], findings: Findings) -> Iterator[Batch]:
        lots = [Stored(self.index.parent / name, *place) for name, *place in self.index.read_json()]
        runs = exchange.read([(lot, self.buckets.start, self.buckets.stop) for lot in lots])
        frame, runs = concat_frames(host_engine(), [bucket for run in runs for bucket in run]), []
        order = pa.array(sorting.radix_order(buffers.values(frame.pop(KEY))))
        for start in range(0, len(order), self.batch_rows):
            rows = order[start : start + self.batch_rows]
            yield Batch(moved(take_frame(host_engine(), frame, rows), engine), len(rows))

    def place(self, row: int) -> str:
        return f"row {(self.first_row or 0) + row + 1:,} of the output"


def row_bytes(schema: Schema) -> int:
    """About."""
    return sum(dtypes.width(column.dtype) for column in schema)


def reordered(
    projection: Projection,
    partitions: Sequence[Partition],
    seed: int | None,
    grouping: Grouping | None,
    runner: Runner,
    name: str,
) -> tuple[Projection, list[Partition], Findings]:
    """The partitions must have their rows counted. What is left for the new projection to do is to pass columns on."""
    if runner.scratch is None:
        raise ClusterError(
            "Reordering all rows takes scratch space that all workers see. Name it with ge.cluster(work_dir=...)."
        )
    resources, schema, weight = runner.resources, projection.schema, passes.total_weight(partitions)
    starts = [0, *accumulate(partition.rows or 0 for partition in partitions)]
    has_long_values = any(column.is_list or column.dtype == "string" for column in schema)
    size = starts[-1] * (row_bytes(schema) + 8) + 2 * weight * has_long_values
    spare = runner.remembered("buckets", lambda: min(4 * resources.threads, size // LEAST_BUCKET_BYTES))
    buckets = power_of_two(max(size / resources.sorting_budget, spare) * (grouping.skew if grouping else 1))
    runner = runner.within("reorder", buckets := runner.shard_count("all buckets", buckets))
    assert runner.scratch is not None
    dealing = _Dealing(projection, seed, grouping, starts, buckets, resources.sorting_budget, runner.scratch)
    work = {run.key: (run,) for run in passes.long_runs(partitions, runner)}
    results = runner.map(_deal_rows, (dealing,), work, f"shuffle {name}", weight)

    lots = [[lot.file.name, lot.start, lot.index, lot.buckets] for some, _, _ in results for lot in some]
    (index := runner.scratch.new_file("lots")).write(json.dumps(lots).encode())
    counts, findings = np.zeros(buckets, np.int64), Findings()
    for _, more, found in results:
        counts += more.to_numpy()
        findings.update(found)
    width = max(1, size // max(1, starts[-1]))
    most = min(resources.sorting_budget // width, starts[-1] // max(1, spare))
    sorted_partitions: list[Partition] = []
    for run in _coalesced(counts.tolist(), most):
        rows, first = int(counts[run.start : run.stop].sum()), int(counts[: run.start].sum())
        keys = {"file_index": 0, "weight": rows * width, "rows": rows, "first_row": first}
        sorted_partitions.append(_Sorted(index, run, max(1, resources.part_size // width), **keys))
    passed_on = {column.name: Read(column.name, ReadType(column.dtype, "stored")) for column in schema}
    return (
        Projection(schema, {name: read.type for name, read in passed_on.items()}, passed_on),
        sorted_partitions,
        findings,
    )


def _coalesced(counts: Sequence[int], most: int) -> Iterator[range]:
    start, rows = 0, 0
    for bucket, count in enumerate(counts):
        if rows and rows + count > most:
            yield range(start, bucket)
            start, rows = bucket, 0
        rows += count
    if rows:
        yield range(start, len(counts))


def _bucketed(frame: Frame, buckets: int) -> Bucketed:
    """It empties the frame as it goes, so that the rows are never held twice."""
    bucket = (buffers.values(frame[KEY]) >> np.uint64(32)) * np.uint64(buckets) >> np.uint64(32)
    order, sizes = pa.array(sorting.radix_order(bucket)), np.bincount(bucket.view(np.int64), minlength=buckets)
    return {name: host_engine().take(frame.pop(name), order) for name in list(frame)}, list(
        pairwise([0, *np.cumsum(sizes).tolist()])
    )


def _deal_rows(context: Context, dealing: _Dealing, run: Run) -> tuple[list[Stored], pa.Array, Findings]:
    lots, waiting, findings = list[Stored](), list[Bucketed](), Findings()
    counts, projection = np.zeros(dealing.buckets, np.int64), dealing.projection

    def flush() -> None:
        if waiting:
            buckets = (
                concat_frames(host_engine(), parts) for parts in zip(*map(exchange.slices, waiting), strict=True)
            )
            lots.append(exchange.store(dealing.scratch, [(0, buckets)])[0])
            counts[:] += sum(np.diff(ranges)[:, 0] for _, ranges in waiting)
            waiting.clear()

    for number, partition in enumerate(run.partitions, run.first):

        def deal(piece: Piece, number: int = number, partition: Partition = partition) -> None:
            if sum(exchange.frame_bytes(frame) for frame, _ in waiting) > dealing.budget:
                flush()
            release_freed()
            found = Findings()
            with piece.locating(partition):
                frame = moved(projection.compute(context.engine, piece.frame, found), host_engine())
            if frame_rows(frame):
                frame[KEY] = pa.array(dealing.keys(frame, number, partition, piece))
                waiting.append(_bucketed(frame, dealing.buckets))
            findings.update(found)

        Reading(context.engine, partition, projection.reads, findings, context.channel.advance).run(deal)
    flush()
    return lots, pa.array(counts), findings
