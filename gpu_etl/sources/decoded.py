"""Columns that a fit has decoded, kept in scratch space for the job's later passes. It only saves time."""

import shutil
import threading
from collections.abc import Hashable, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import NamedTuple, Protocol

import numpy as np
import pyarrow as pa

from gpu_etl.core.diagnostics import Diagnostics
from gpu_etl.engines.base import Engine, Frame
from gpu_etl.engines.cpu import buffers, number_slots
from gpu_etl.sources.partition import Batch, ReadType
from gpu_etl.storage.files import InputFile
from gpu_etl.storage.location import Location
from gpu_etl.storage.scratch import Scratch

DISK_SHARE = 4  # it takes up to one part in so many of the free space, which the output needs too
NARROWED_ROWS = 1 << 14  # fewer are not worth narrowing
_NARROW = [np.iinfo(kind) for kind in (np.uint8, np.int16, np.int32, np.uint32)]


class Decodable(Protocol):
    @property
    def input(self) -> InputFile: ...

    @property
    def piece(self) -> Hashable:
        """Equal for two partitions that give the same one batch. None if it may give several."""

    def costly(self, frame: Frame) -> Iterable[str]:
        """The columns that would take longer to decode again than to write and read back."""

    def own_batches(
        self, engine: Engine, columns: Mapping[str, ReadType], diagnostics: Diagnostics
    ) -> Iterator[Batch]: ...


class _Kept(NamedTuple):
    file: Location
    types: Mapping[str, tuple[ReadType, pa.DataType]]
    diagnostics: Diagnostics


class Decoded:
    """For the threads of one process, and a local folder. It keeps what comes until its budget is spent."""

    def __init__(self, scratch: Scratch, budget: int) -> None:
        self._scratch, self._kept, self._lock = scratch, dict[Hashable, _Kept](), threading.Lock()
        self._room = min(budget, shutil.disk_usage(scratch.made().path).free // DISK_SHARE)
        self._is_closed = False

    def close(self) -> None:
        """Keep no more, and remove each file once it is read, which is mostly before it has reached the disk."""
        self._room, self._is_closed = 0, True

    def batches(
        self, partition: Decodable, engine: Engine, columns: Mapping[str, ReadType], diagnostics: Diagnostics
    ) -> Iterator[Batch]:
        if not columns or (piece := partition.piece) is None:
            yield from partition.own_batches(engine, columns, diagnostics)
            return
        known = _read(kept, columns) if (kept := self._kept.get(piece)) else {}
        if kept and self._is_closed and len(known) == len(kept.types) and self._kept.pop(piece, None):
            with suppress(OSError):
                kept.file.remove()
        if kept and len(known) == len(columns):
            partition.input.check_unchanged()
            diagnostics.update(kept.diagnostics)
            yield Batch(known, len(next(iter(known.values()))))
            return
        missing, found = {name: kind for name, kind in columns.items() if name not in known}, Diagnostics()
        for frame, rows in partition.own_batches(engine, missing, found):
            diagnostics.update(found)
            if self._room > 0 and rows and not known:
                self._keep(piece, {name: frame[name] for name in partition.costly(frame)}, columns, found)
            yield Batch(frame | known, rows)

    def _keep(self, piece: Hashable, frame: Frame, columns: Mapping[str, ReadType], diagnostics: Diagnostics) -> None:
        batch = pa.record_batch({name: _narrowed(array) for name, array in frame.items()})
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
        self._kept[piece] = _Kept(file, {name: (columns[name], frame[name].type) for name in frame}, diagnostics)


def _read(kept: _Kept, columns: Mapping[str, ReadType]) -> Frame:
    """Those of the columns that it has. If its file is gone, the input is simply read again."""
    wanted = {name: kind for name, (read, kind) in kept.types.items() if _serves(read, columns.get(name))}
    if not wanted:
        return {}
    with suppress(OSError, pa.ArrowInvalid, StopIteration):
        with pa.OSFile(kept.file.path) as file:
            batch = pa.ipc.open_stream(file).read_next_batch()
        stored = dict(zip(kept.types, batch.columns, strict=True))
        return {name: _as_type(stored[name], kind) for name, kind in wanted.items()}
    return {}


def _serves(read: ReadType, wanted: ReadType | None) -> bool:
    """A declared type allows conversions that a fitted one refuses."""
    return wanted == read or (wanted == ReadType(read.dtype, "fitted") and read.origin != "declared")


def _narrowed(array: pa.Array) -> pa.Array:
    """A uint64 goes by its bits, which the unchecked cast back restores."""
    if len(array) < NARROWED_ROWS or array.type not in (pa.int32(), pa.int64(), pa.uint64()):
        return array
    low, high = number_slots.bounds(buffers.narrow_words(array), buffers.validity(array), 0, 0, 0)
    fitting = next((own for own in _NARROW if own.min <= low and high <= own.max), None)
    return _as_type(array, pa.from_numpy_dtype(fitting.dtype)) if fitting else array


def _as_type(array: pa.Array, kind: pa.DataType) -> pa.Array:
    return array if array.type == kind else array.cast(kind, safe=False)
