"""The large part of a fitted statistic, which may be larger than memory."""

import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from gpu_etl.engines import host_engine
from gpu_etl.engines.base import Column, Engine, Frame, IdRule, Lookup, frame_rows, slice_frame

BATCH_ROWS = 1 << 18


class Chunk(Protocol):
    """A run of a table's rows."""

    @property
    def rows(self) -> int: ...

    @property
    def text_bytes(self) -> int:
        """About what its values take, if they are strings; else 0."""

    def frames(self, rows: int) -> Iterator[Frame]:
        """Host frames of up to this many rows: at least one, so that the types are known."""


@dataclass(frozen=True)
class HeldChunk:
    frame: Frame
    text_bytes: int

    @property
    def rows(self) -> int:
        return frame_rows(self.frame)

    def frames(self, rows: int) -> Iterator[Frame]:
        return (slice_frame(self.frame, start, start + rows) for start in range(0, self.rows or 1, rows))


class Table:
    """`keeper` is whatever has to live for the chunks' files to stay."""

    def __init__(self, chunks: Sequence[Chunk], keeper: object = None) -> None:
        self.chunks, self.keeper = chunks, keeper
        self.rows = sum(chunk.rows for chunk in chunks)
        self._lookups: dict[str, Lookup] = {}
        self._lock = threading.Lock()

    def frames(self) -> Iterator[Frame]:
        return (frame for chunk in self.chunks for frame in chunk.frames(BATCH_ROWS))

    @property
    def nbytes(self) -> int:
        return lookup_bytes(self.rows, sum(chunk.text_bytes for chunk in self.chunks))

    def lookup(self, engine: Engine) -> Lookup:
        """From `value` to `id`. It is built once in each process, and shared by its threads."""
        with self._lock:
            if engine.name not in self._lookups:
                batches = ((engine.from_arrow(f["value"]), engine.from_arrow(f["id"])) for f in self.frames())
                self._lookups[engine.name] = engine.build_lookup(batches, self.rows)
            return self._lookups[engine.name]

    def __reduce__(self) -> tuple[Any, ...]:
        return Table, (self.chunks,)


def lookup_bytes(rows: int, text_bytes: int) -> int:
    """About what a table takes in memory, as a look-up or as columns. Small look-ups are sparse."""
    slots = max(rows * 3 // 2, min(8 * rows, 1 << 16))
    return 24 * slots + 2 * text_bytes if text_bytes else 16 * slots


@dataclass(frozen=True)
class Probe:
    """A column's ids. If the table does not fit in memory, the runtime finds them another way."""

    label = "look up"

    table: Table | None
    rule: IdRule
    is_plain: bool = False  # every fitted value has an id of its own, and they start after three reserved ones

    def __call__(self, engine: Engine, column: Column) -> Column:
        assert self.table is not None, "the plan runs no column before its statistics are fitted"
        return self.table.lookup(engine).probe(column, self.rule)


def lookup_of(frames: Sequence[Frame]) -> Lookup:
    """On the host."""
    return host_engine().build_lookup([(f["value"], f["id"]) for f in frames], sum(map(frame_rows, frames)))
