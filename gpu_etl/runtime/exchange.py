"""The exchange, which joins one stage to the next.

Each producer packs named bundles into a parcel. A bundle is a frame cut into buckets, and each consumer takes a run of
buckets from every producer's bundle. So the tasks number producers plus consumers, never their product.

A bundle stays in memory, in either engine's columns, while it fits the producer's allowance. Otherwise it goes into the
parcel's file in scratch space: an Arrow stream for each bucket, and then where each starts, as 64-bit numbers.
"""

import struct
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

import pyarrow as pa

from gpu_etl.engines import engine_of, host_engine, moved
from gpu_etl.engines.base import Column, Engine, Frame, frame_rows, slice_frame, take_frame
from gpu_etl.io.location import Location, at_once
from gpu_etl.io.scratch import Scratch

# A frame, and where each bucket's rows start and stop in it. It is no class, so that dask-cuda can spill it.
Bucketed = tuple[Frame, Sequence[tuple[int, int]]]


@dataclass(frozen=True)
class Stored:
    file: Location
    start: int
    index: int
    buckets: int

    def read(self, first: int, stop: int) -> list[Frame]:
        if stop - first == self.buckets:
            low, high = self.start, self.index
        else:
            edges = self.file.read(self.index + 8 * first, self.index + 8 * stop + 8)
            low, high = struct.unpack("<2q", edges[:8] + edges[-8:])
        source = pa.BufferReader(self.file.read(low, high)) if low < high else None
        batches = [_next_stream(source) for _ in range(first, stop)]
        return [dict(zip(batch.column_names, batch.columns, strict=True)) for batch in batches]


Bundle = Bucketed | Stored
Parcel = Mapping[Hashable, Bundle]


def _next_stream(source: pa.BufferReader) -> pa.RecordBatch:
    [batch] = pa.ipc.open_stream(source)
    return batch


def frame_bytes(frame: Frame) -> int:
    """What it counts as. In a hash table, no row takes less than two words."""
    return max(16 * frame_rows(frame), sum(engine_of(column).nbytes(column) for column in frame.values()))


def _place(bucket: int, buckets: int) -> int:
    """Hash buckets lie with their numbers' bits reversed, so that those of one coarser shard are neighbours."""
    return int(f"{bucket + buckets:b}"[:0:-1] or "0", 2)


def hash_order(engine: Engine, column: Column, buckets: int) -> tuple[Column, list[tuple[int, int]]]:
    """The row numbers by rising bucket, and each place's range of them. `buckets` is a power of two."""
    order, edges = engine.hash_order(column, buckets)
    ranges = list(pairwise(edges))
    return order, [ranges[_place(place, buckets)] for place in range(buckets)]


def by_hash(engine: Engine, frame: Frame, buckets: int) -> Bucketed:
    """By its column `value`."""
    if buckets == 1:
        return whole(frame)
    order, ranges = hash_order(engine, frame["value"], buckets)
    return take_frame(engine, frame, order), ranges


def whole(frame: Frame) -> Bucketed:
    return frame, [(0, frame_rows(frame))]


def in_blocks(frame: Frame, rows: int) -> Bucketed:
    total = frame_rows(frame)
    return frame, [(start, min(start + rows, total)) for start in range(0, total or 1, rows)]


def slices(bucketed: Bucketed) -> Iterator[Frame]:
    """On the host."""
    frame = moved(bucketed[0], host_engine())
    return (slice_frame(frame, *bounds) for bounds in bucketed[1])


class Outbox:
    """One producer's parcels. With no scratch space they all stay in memory, for Dask to spill."""

    def __init__(self, scratch: Scratch | None, allowance: int) -> None:
        self._scratch, self._allowance = scratch, allowance
        self.parcels: list[Parcel] = []

    def send(self, bundles: Iterable[tuple[Hashable, Bucketed]], size: int) -> None:
        """If it fails, nothing has been sent."""
        if self._scratch is None or 0 < size <= self._allowance:
            self.parcels.append(dict(bundles))
            self._allowance -= size
        else:
            self.parcels.append(store(self._scratch, ((name, slices(bucketed)) for name, bucketed in bundles)))


def store(scratch: Scratch, bundles: Iterable[tuple[Hashable, Iterable[Frame]]]) -> dict[Hashable, Stored]:
    """A parcel's file, from each bundle's buckets as host frames. It holds only one of them at a time."""
    location, parcel = scratch.new_file("parcel"), {}
    try:
        with location.open("wb") as file:
            for name, buckets in bundles:
                edges = [file.tell()]
                for frame in buckets:
                    batch = pa.record_batch(frame)
                    with pa.ipc.new_stream(file, batch.schema) as stream:
                        stream.write_batch(batch)
                    edges.append(file.tell())
                file.write(struct.pack(f"<{len(edges)}q", *edges))
                parcel[name] = Stored(location, edges[0], edges[-1], len(edges) - 1)
    except BaseException:
        location.remove()
        raise
    return parcel


def named(produced: Iterable[Iterable[Parcel]], name: Hashable) -> list[Bundle]:
    """From every producer's parcels."""
    return [parcel[name] for parcels in produced for parcel in parcels if name in parcel]


def read(runs: Sequence[tuple[Bundle, int, int]]) -> list[list[Frame]]:
    """For each bundle, its buckets from one place up to another."""

    def read_run(run: tuple[Bundle, int, int]) -> list[Frame]:
        bundle, first, stop = run
        if isinstance(bundle, Stored):
            return bundle.read(first, stop)
        return [slice_frame(bundle[0], *bounds) for bounds in bundle[1][first:stop]]

    stored = [bundle for bundle, _, _ in runs if isinstance(bundle, Stored)]
    return at_once(read_run, runs, stored[0].file) if stored else list(map(read_run, runs))


def receive(engine: Engine, bundles: Sequence[Bundle], shard: int, shards: int) -> list[Frame]:
    """The rows whose hash mod `shards` is `shard`. Each producer chose its own number of buckets."""
    frames, fine = [], []
    for bundle in bundles:
        buckets = bundle.buckets if isinstance(bundle, Stored) else len(bundle[1])
        first = _place(shard, shards) * buckets // shards
        if buckets >= shards:
            fine.append((bundle, first, first + buckets // shards))
        else:
            coarse = moved(read([(bundle, first, first + 1)])[0][0], engine)
            order, edges = engine.hash_order(coarse["value"], shards)
            frames.append(take_frame(engine, coarse, order[edges[shard] : edges[shard + 1]]))
    return frames + [moved(frame, engine) for run in read(fine) for frame in run]
