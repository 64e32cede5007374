"""A table of the user's, of any size. It is read once, and what is too much to hold goes to temporary files."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from gpu_etl.core.schema import Schema
from gpu_etl.engines import host_engine
from gpu_etl.engines.base import Frame, concat_frames, frame_rows
from gpu_etl.engines.host.rows import value_bytes
from gpu_etl.shuffle.blocks import frame_bytes
from gpu_etl.sources.frames import frame_kind
from gpu_etl.sources.read_options import ReadOptions
from gpu_etl.sources.repeats import without_duplicates
from gpu_etl.sources.whole import parse_given, read_frames, schema_of_frame
from gpu_etl.stats.table import Chunk, HeldChunk, Table
from gpu_etl.storage.failures import storage_errors
from gpu_etl.storage.scratch import Scratch
from gpu_etl.storage.table_file import TableFile, write_chunk

T = TypeVar("T")

CHUNK_BYTES = 32_000_000
HELD_BYTES = 64_000_000  # a larger table goes to files, unless the user has it in memory already


class GivenTable(Table):
    """A table with the user's own columns, which remembers what passes over it have found.

    `read_again` makes the same table from the user's files. Only a table in temporary files has it.
    """

    def __init__(
        self,
        chunks: Sequence[Chunk],
        keeper: object = None,
        facts: dict[Hashable, Any] | None = None,
        read_again: "Callable[[], GivenTable] | None" = None,
    ) -> None:
        super().__init__(chunks, keeper)
        self._facts = facts or {}
        self.read_again = read_again

    def fact(self, name: Hashable, find: Callable[[], T]) -> T:
        """Give something small that `find` learns from the rows. Unlike what is `derived`, it goes with each copy."""
        if name not in self._facts:
            with storage_errors():
                self._facts[name] = find()
        return self._facts[name]

    @property
    def schema(self) -> Schema:
        return self.fact("schema", lambda: schema_of_frame(next(self.chunks[0].frames(1))))

    @property
    def column_bytes(self) -> dict[str, int]:
        """The size of each column's values, which is the same however the table is cut or stored."""
        return self.fact("column bytes", self._measure_columns)

    def _measure_columns(self) -> dict[str, int]:
        sizes = dict.fromkeys(self.schema.column_names, 0)
        for frame in self.frames():
            for name, column in frame.items():
                sizes[name] += value_bytes(column)
        return sizes

    @property
    def nbytes(self) -> int:
        return sum(self.column_bytes.values())

    def in_files(self, scratch: Scratch) -> "GivenTable":
        return self.moved_to([_write(chunk, self.schema, scratch) for chunk in self.chunks], scratch)

    def moved_to(self, chunks: Sequence[Chunk], keeper: object = None) -> "GivenTable":
        return GivenTable(chunks, keeper, self._facts)

    def __reduce__(self) -> tuple[Any, ...]:
        return GivenTable, (self.chunks, None, self._facts, self.read_again)


def read_table(given: Any, names: Sequence[str] | None, keys: Sequence[str], drop_duplicates: bool) -> GivenTable:
    """Read these columns of whatever `read_whole` takes, in bounded memory. No guessed type merges two `keys`."""
    data, options = parse_given(given)
    return _read(data, options, names, keys, drop_duplicates)


def _read(
    data: Any, options: ReadOptions, names: Sequence[str] | None, keys: Sequence[str], drop_duplicates: bool
) -> GivenTable:
    is_in_memory = frame_kind(data) not in (None, "dask")
    keep = partial(table_of, may_spill=not is_in_memory)
    table = read_frames(data, options, keep, names, keys=keys)
    if drop_duplicates:
        with storage_errors():
            table = keep(without_duplicates(table))
    if table.keeper and not (frame_kind(data) or hasattr(data, "to_ddf")):
        table.read_again = partial(_read, data, options, names, keys, drop_duplicates)
    return table


def table_of(frames: Iterable[Frame], may_spill: bool) -> GivenTable:
    """Make a table of host frames, of which there is at least one."""
    chunks: list[Chunk] = []
    nbytes = 0
    scratch = Scratch.temporary(None)
    for frame in _in_chunks(frames):
        chunks.append(HeldChunk(frame, 0))
        nbytes += frame_bytes(frame)
        if may_spill and nbytes > HELD_BYTES:
            schema = schema_of_frame(frame)
            chunks = [own if isinstance(own, TableFile) else _write(own, schema, scratch) for own in chunks]
    return GivenTable(chunks, scratch if isinstance(chunks[0], TableFile) else None)


def _in_chunks(frames: Iterable[Frame]) -> Iterator[Frame]:
    """Put small frames together, and cut large ones, so that each has about CHUNK_BYTES."""
    waiting: list[Frame] = []
    nbytes = 0
    for frame in frames:
        step = max(1, frame_rows(frame) * CHUNK_BYTES // max(1, frame_bytes(frame)))
        for part in HeldChunk(frame, 0).frames(step):
            if waiting and nbytes + frame_bytes(part) > CHUNK_BYTES:
                yield concat_frames(host_engine(), waiting)
                waiting = []
                nbytes = 0
            waiting.append(part)
            nbytes += frame_bytes(part)
    yield concat_frames(host_engine(), waiting)


def _write(chunk: Chunk, schema: Schema, scratch: Scratch) -> TableFile:
    """Write a chunk to a file that gives the same types back."""
    dtypes = {column.name: column.dtype for column in schema}
    return replace(write_chunk(chunk, scratch.made()), dtypes=dtypes)
