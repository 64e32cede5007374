"""Partitions of text: ranges of a plain file, and chunks of one that has to be read from its start."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import pyarrow as pa

from gpu_etl.engines import host_engine
from gpu_etl.engines.base import Engine
from gpu_etl.engines.cpu.text import count_lines, scan_rows
from gpu_etl.engines.text_layout import Flaw, Misfit, TextColumn, TextFault, TextLayout
from gpu_etl.errors import DataError
from gpu_etl.findings import Findings
from gpu_etl.io.location import Location
from gpu_etl.io.partition import Batch, Partition, ReadType, Restart, misfit_error
from gpu_etl.io.read_options import ReadOptions
from gpu_etl.io.scratch import Scratch
from gpu_etl.io.text_file import TextFile, Unsplittable
from gpu_etl.names import counted

# A column's type is the first of these that takes all its values. Widening only ever passes over a type that some
# value has refused, so neither the sample nor the partitioning can change where it ends.
GUESSES = ("int64", "uint64", "float64", "bool", "string")
CHUNK_CODEC = "lz4"
_NO_QUOTES = "Correct the row or, if quotes mean nothing in this file, set `quote` to null."


class Widen(Restart):
    """For each column whose guessed type was too narrow: a wider one, and the value that showed it."""

    def __init__(self, columns: dict[str, tuple[str, str]]) -> None:
        super().__init__(columns)
        self.columns = columns


@dataclass(frozen=True)
class ShortRows:
    file: TextFile
    offset: int
    topic = "short rows"

    @property
    def position(self) -> tuple[int, int]:
        return self.file.input.index, self.offset

    def message(self, count: int) -> str:
        return (
            f"{counted(count, 'row')} had fewer than {self.file.dialect.fields} fields, and the rest were read as "
            f"null. The first is {self.file.input.name}, line {self.file.before(self.offset)[1] + 1:,}."
        )


@dataclass
class TextPartition(Partition):
    """The lines that start between two positions of a plain file."""

    file: TextFile
    options: ReadOptions
    start: int
    stop: int

    def load(self) -> tuple[int, Any]:
        """The position of the first row, and the text."""
        self.file.input.check_unchanged()
        return self.file.read_range(self.start, self.stop)

    def batches(self, engine: Engine, columns: Mapping[str, ReadType], findings: Findings) -> Iterator[Batch]:
        yield self._parse(engine, columns, findings)

    def _parse(self, engine: Engine, columns: Mapping[str, ReadType], findings: Findings) -> Batch:
        position, data = self.load()
        layout = self.layout(columns)
        try:
            parsed = engine.parse_text(data, layout)
        except TextFault as fault:
            raise self.malformed(fault, position, data) from None
        if parsed.misfits:
            lines = self.file.before(position)[1]

            def place(misfit: Misfit) -> str:
                return f"{self.file.input.name}, line {lines + count_lines(data[: misfit.offset]) + 1:,}"

            misfits = {misfit.column.name: misfit for misfit in sorted(parsed.misfits, key=lambda m: m.offset)}
            for name, misfit in misfits.items():
                if not _can_widen(misfit.column):
                    raise misfit_error(name, columns[name], f"'{misfit.text}'", place(misfit))
            wider = guess_types(data, replace(layout, columns=tuple(m.column for m in misfits.values())))
            raise Widen({name: (wider[name], f"'{m.text}' ({place(m)})") for name, m in misfits.items()})
        findings.add(ShortRows(self.file, position + parsed.first_short_offset), parsed.short_rows)
        return Batch(parsed.frame, parsed.rows)

    def layout(self, columns: Mapping[str, ReadType]) -> TextLayout:
        fields = {name: number for number, name in enumerate(self.file.names)}
        wanted = tuple(
            TextColumn(name, fields[name], dtype, origin == "guessed", self.options.nulls_of(name))
            for name, (dtype, origin) in columns.items()
        )
        return TextLayout(self.file.dialect, wanted)

    def malformed(self, fault: TextFault, position: int, data: Any) -> Exception:
        if fault.flaw == Flaw.UNCLOSED_QUOTE and type(self) is TextPartition and self.stop < self.file.input.size:
            return Unsplittable()
        line = self.file.before(position)[1] + count_lines(data[: fault.offset]) + 1
        dialect = self.file.dialect
        problem = {
            Flaw.TOO_MANY_FIELDS: f"the row has more than {counted(dialect.fields, 'field')}, split at "
            f"{dialect.separator!r}.\nCorrect the row, or the read options `names` and `sep`.",
            Flaw.UNCLOSED_QUOTE: f"a quote opens here and never closes.\n{_NO_QUOTES}",
            Flaw.TEXT_AFTER_QUOTE: f"a quoted field goes on after its closing quote.\n{_NO_QUOTES}",
        }
        return DataError(f"{self.file.input.name}, line {line:,}: {problem[fault.flaw]}")

    def place(self, row: int) -> str:
        position, data = self.load()
        rows, lines = self.file.before(position)
        line = lines + count_lines(data[: scan_rows(data, self.file.dialect, row)[1]]) + 1
        number = rows + row + 1
        return f"{self.file.input.name}, row {number:,}" + (f", line {line:,}" if line != number else "")


@dataclass
class HeldText(TextPartition):
    """A block that has already been read."""

    data: Any = field(repr=False)

    def load(self) -> tuple[int, Any]:
        return self.start, self.data


class TextChunk(NamedTuple):
    location: Location
    start: int
    stop: int
    rows: int
    first_row: int


@dataclass
class StagedText(TextPartition):
    """A block kept in scratch space."""

    chunk: Location
    scratch: Scratch  # holding it keeps the chunk on disk

    def load(self) -> tuple[int, Any]:
        return self.start, memoryview(pa.decompress(self.chunk.read(), self.stop - self.start, CHUNK_CODEC)).cast("B")


@dataclass
class WholeText(TextPartition):
    """A file that can only be read from its start. A large one is staged, so that many tasks can share it."""

    part_size: int

    def held(self) -> Iterator[HeldText]:
        self.file.input.check_unchanged()
        first_row = 0
        for start, data, rows in self.file.blocks(self.part_size):
            keys = {"file_index": self.file_index, "weight": len(data), "rows": rows, "first_row": first_row}
            yield HeldText(self.file, self.options, start, start + len(data), data, **keys)
            first_row += rows

    def stage(self, scratch: Scratch) -> Iterator[TextChunk]:
        for held in self.held():
            with (location := scratch.new_file("text")).open("wb") as file:
                file.write(memoryview(pa.compress(held.data, CHUNK_CODEC)))
            yield TextChunk(location, held.start, held.stop, held.rows or 0, held.first_row or 0)

    def staged(self, chunk: TextChunk, scratch: Scratch) -> StagedText:
        location, start, stop, rows, first_row = chunk
        keys = {"file_index": self.file_index, "weight": stop - start, "rows": rows, "first_row": first_row}
        return StagedText(self.file, self.options, start, stop, location, scratch, **keys)

    def batches(self, engine: Engine, columns: Mapping[str, ReadType], findings: Findings) -> Iterator[Batch]:
        for held in self.held():
            yield from held.batches(engine, columns, findings)

    def place(self, row: int) -> str:
        held = next(held for held in self.held() if row < (held.first_row or 0) + (held.rows or 0))
        return held.place(row - (held.first_row or 0))


def guess_types(data: Any, layout: TextLayout) -> dict[str, str]:
    """Widen each column's type until it takes every value in the block."""
    types = {column.name: column.dtype for column in layout.columns}
    while layout.columns:
        narrow = [m.column for m in host_engine().parse_text(data, layout).misfits if _can_widen(m.column)]
        wider = [replace(column, dtype=GUESSES[GUESSES.index(column.dtype) + 1]) for column in narrow]
        types |= {column.name: column.dtype for column in wider}
        layout = replace(layout, columns=tuple(filter(_can_widen, wider)))
    return types


def _can_widen(column: TextColumn) -> bool:
    return column.guessed and column.dtype != GUESSES[-1]
