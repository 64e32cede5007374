"""The exchange, which joins one stage to the next.

Each producer packs named frames, whose rows are grouped by bucket, into a parcel. Each consumer takes one bucket
from every parcel. So the tasks number producers plus consumers, never their product.
A frame may be in either engine's columns.

A parcel stays in memory, as a Dask result, while it fits the producer's allowance. Otherwise it is one file in
scratch space: Arrow streams, a JSON index of them, and the index's length in eight bytes.
"""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial

import pyarrow as pa

from gpu_etl.engines import engine_of, host_engine, moved
from gpu_etl.engines.base import Engine, Frame, frame_rows, slice_frame, take_frame
from gpu_etl.io.location import Location
from gpu_etl.io.scratch import Scratch

# A frame, and where each bucket's rows start and stop in it.
Bucketed = tuple[Frame, Mapping[int, tuple[int, int]]]
Parcel = dict[int, Bucketed] | Location


def by_hash(engine: Engine, frame: Frame, key: str, buckets: int) -> Bucketed:
    if buckets == 1:
        return in_bucket(frame, 0)
    order, edges = engine.hash_order(frame[key], buckets)
    # Bucket 0 is never left out, so that some consumer meets even an empty frame.
    ranges = {n: (edges[n], edges[n + 1]) for n in range(buckets) if n == 0 or edges[n] < edges[n + 1]}
    return take_frame(engine, frame, order), ranges


def in_bucket(frame: Frame, bucket: int) -> Bucketed:
    return frame, {bucket: (0, frame_rows(frame))}


class Outbox:
    """One producer's parcels. With no scratch space they all stay in memory, for Dask to spill."""

    def __init__(self, scratch: Scratch | None, allowance: int) -> None:
        self._scratch, self._allowance = scratch, allowance
        self.parcels: list[Parcel] = []

    def send(self, frames: Iterable[tuple[int, Bucketed]]) -> None:
        parcel = dict(frames)
        size = sum(engine_of(column).nbytes(column) for frame, _ in parcel.values() for column in frame.values())
        if self._scratch is None or size <= self._allowance:
            self._allowance -= size
            self.parcels.append(parcel)
        else:
            self.parcels.append(write_parcel(self._scratch, parcel))


def write_parcel(scratch: Scratch, parcel: Mapping[int, Bucketed]) -> Location:
    location, index = scratch.new_file("parcel"), defaultdict(list)
    with location.open("wb") as file:
        for name, (frame, ranges) in parcel.items():
            table = pa.table(moved(frame, host_engine()))
            for bucket, (start, stop) in ranges.items():
                offset = file.tell()
                with pa.ipc.new_stream(file, table.schema) as stream:
                    stream.write_table(table[start:stop])
                index[bucket].append((name, offset, file.tell() - offset))
        footer = json.dumps(index).encode()
        file.write(footer + len(footer).to_bytes(8, "little"))
    return location


def receive(parcels: Iterable[Parcel], bucket: int) -> Iterator[tuple[int, Callable[[Engine], Sequence[Frame]]]]:
    """For each name in turn, a function that fetches the bucket's rows from every parcel for an engine."""
    pieces: dict[int, list[Callable[[], Frame]]] = defaultdict(list)
    for parcel in parcels:
        if isinstance(parcel, Location):
            for name, offset, length in _index(parcel).get(str(bucket), ()):
                pieces[name].append(partial(_read, parcel, offset, length))
        else:
            for name, (frame, ranges) in parcel.items():
                if bucket in ranges:
                    pieces[name].append(partial(slice_frame, frame, *ranges[bucket]))
    for name in sorted(pieces):
        yield name, partial(_fetch, pieces[name])


def _fetch(pieces: Sequence[Callable[[], Frame]], engine: Engine) -> list[Frame]:
    return [moved(piece(), engine) for piece in pieces]


def _index(location: Location) -> dict[str, list[list[int]]]:
    with location.open() as file:
        end = file.seek(-8, 2)
        length = int.from_bytes(file.read(8), "little")
        file.seek(end - length)
        return json.loads(file.read(length))


def _read(location: Location, offset: int, length: int) -> Frame:
    with location.open() as file:
        file.seek(offset)
        table = pa.ipc.open_stream(file.read(length)).read_all()
    return {name: host_engine().from_arrow(table[name]) for name in table.column_names}
