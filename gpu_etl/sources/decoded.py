"""A cache, in scratch space, of the columns that a fit has decoded. Later passes may use it, but never need it."""

import shutil
import threading
from collections.abc import Hashable, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import NamedTuple, Protocol

import numpy as np
import pyarrow as pa

from gpu_etl.core.diagnostics import Diagnostics
from gpu_etl.core.errors import DataError
from gpu_etl.engines import host_engine
from gpu_etl.engines.base import Engine, Frame
from gpu_etl.engines.cpu import buffers, number_slots
from gpu_etl.sources.partition import Batch, ReadType, Restart
from gpu_etl.storage.files import InputFile
from gpu_etl.storage.location import Location
from gpu_etl.storage.scratch import Scratch

DISK_SHARE = 4  # the cache takes at most 1 / DISK_SHARE of the free space, which the output needs too
NARROWED_ROWS = 1 << 14  # fewer are not worth narrowing
_NARROW = [np.iinfo(kind) for kind in (np.uint8, np.int16, np.int32, np.uint32)]


class Decodable(Protocol):
    """What the cache needs of a partition."""

    @property
    def input(self) -> InputFile: ...

    @property
    def cache_key(self) -> Hashable:
        """A key that is equal for partitions that give the same single batch, and None if there may be several."""

    def columns_to_cache(self, frame: Frame) -> Iterable[str]:
        """Name the columns that would take longer to decode again than to write and read back."""

    def own_batches(
        self, engine: Engine, columns: Mapping[str, ReadType], diagnostics: Diagnostics
    ) -> Iterator[Batch]: ...


class _Entry(NamedTuple):
    """The cached columns of one partition."""

    file: Location
    types: Mapping[str, tuple[ReadType, pa.DataType]]  # how each was read, and its Arrow type before narrowing
    diagnostics: Diagnostics  # what decoding them counted


class Decoded:
    """A cache of decoded columns in a local folder, which the threads of one process share.

    It stores partitions as they come until its budget is spent, and evicts none to make room.
    """

    def __init__(self, scratch: Scratch, budget: int) -> None:
        self._scratch = scratch
        self._entries: dict[Hashable, _Entry] = {}
        self._lock = threading.Lock()
        self._room = min(budget, shutil.disk_usage(scratch.made().path).free // DISK_SHARE)
        self._is_closed = False
        self._has_met_fault = False

    def close(self) -> None:
        """Keep no more, and remove each file once it is read, which is mostly before it has reached the disk."""
        self._room = 0
        self._is_closed = True

    def batches(
        self, partition: Decodable, engine: Engine, columns: Mapping[str, ReadType], diagnostics: Diagnostics
    ) -> Iterator[Batch]:
        """Read a partition, taking the columns that are cached from the cache, and decoding the others."""
        cache_key = partition.cache_key if columns else None
        if cache_key is None:
            yield from partition.own_batches(engine, columns, diagnostics)
            return

        entry = self._entries.get(cache_key)
        cached = _read(entry, columns) if entry else {}
        if entry:
            is_used_up = self._is_closed and len(cached) == len(entry.types)
            if is_used_up and self._entries.pop(cache_key, None) is not None:
                with suppress(OSError):
                    entry.file.remove()
            if len(cached) == len(columns):
                partition.input.check_unchanged()
                diagnostics.update(entry.diagnostics)
                yield Batch(cached, len(next(iter(cached.values()))))
                return

        missing = {name: kind for name, kind in columns.items() if name not in cached}
        found = Diagnostics()
        for frame, rows in partition.own_batches(engine, missing, found):
            diagnostics.update(found)
            if self._room > 0 and rows and not cached:
                self._store(
                    cache_key, {name: frame[name] for name in partition.columns_to_cache(frame)}, columns, found
                )
            yield Batch(frame | cached, rows)

    def decode_ahead(self, partition: Decodable, columns: Mapping[str, ReadType]) -> None:
        """Decode columns that a pass is about to read, if there is room to keep them.

        The first fault ends this for the whole job, and is left for that pass to report.
        """
        if self._room <= 0 or self._has_met_fault:
            return
        try:
            list(self.batches(partition, host_engine(), columns, Diagnostics()))
        except (DataError, Restart):
            self._has_met_fault = True  # finding the line of each further one would read the file again

    def _store(self, key: Hashable, frame: Frame, columns: Mapping[str, ReadType], diagnostics: Diagnostics) -> None:
        """Write a partition's columns to the cache, if there is room."""
        batch = pa.record_batch({name: _narrow(array) for name, array in frame.items()})
        with self._lock:
            self._room -= batch.get_total_buffer_size()
            if not frame or self._room < 0:
                return
        try:
            file = self._scratch.new_file("decoded")
            with pa.output_stream(file.path, None, 1 << 18) as sink, pa.ipc.new_stream(sink, batch.schema) as stream:
                stream.write_batch(batch)
        except OSError:  # the job's own files need the space more
            self.close()
            self._scratch.clear()
            return
        self._entries[key] = _Entry(file, {name: (columns[name], frame[name].type) for name in frame}, diagnostics)


def _read(entry: _Entry, columns: Mapping[str, ReadType]) -> Frame:
    """Read those of the columns that an entry has. If its file is gone, give none, so that the input is read again."""
    wanted = {name: kind for name, (read, kind) in entry.types.items() if _can_stand_in(read, columns.get(name))}
    if not wanted:
        return {}
    with suppress(OSError, pa.ArrowInvalid, StopIteration):
        with pa.OSFile(entry.file.path) as file:
            batch = pa.ipc.open_stream(file).read_next_batch()
        stored = dict(zip(entry.types, batch.columns, strict=True))
        return {name: _as_type(stored[name], kind) for name, kind in wanted.items()}
    return {}


def _can_stand_in(read: ReadType, wanted: ReadType | None) -> bool:
    """Tell whether a column that was cached as `read` can stand in for one that is `wanted`.

    A declared type allows conversions that a fitted one refuses, so it cannot stand in for that.
    """
    return wanted == read or (wanted == ReadType(read.dtype, "fitted") and read.origin != "declared")


def _narrow(array: pa.Array) -> pa.Array:
    """Cast integers to the narrowest type that holds them.

    A uint64 is judged by its bits, which the unchecked cast back restores.
    """
    if len(array) < NARROWED_ROWS or array.type not in (pa.int32(), pa.int64(), pa.uint64()):
        return array
    low, high = number_slots.bounds(buffers.narrow_words(array), buffers.validity(array), 0, 0, 0)
    fitting = next((own for own in _NARROW if own.min <= low and high <= own.max), None)
    return _as_type(array, pa.from_numpy_dtype(fitting.dtype)) if fitting else array


def _as_type(array: pa.Array, kind: pa.DataType) -> pa.Array:
    return array if array.type == kind else array.cast(kind, safe=False)
