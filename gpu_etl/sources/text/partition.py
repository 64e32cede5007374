"""Partitions of text: ranges of a plain file, and chunks of one that has to be read from its start."""

import re
from collections.abc import Hashable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import pyarrow as pa

from gpu_etl.core.diagnostics import Diagnostics
from gpu_etl.core.dtypes import NUMBERS
from gpu_etl.core.errors import DataError
from gpu_etl.core.names import counted
from gpu_etl.core.prefetch import prefetched
from gpu_etl.engines.base import Engine
from gpu_etl.engines.cpu.text import count_lines, scan_rows
from gpu_etl.engines.text_layout import Flaw, ParseError, TextFault, TextLayout
from gpu_etl.sources.folder_columns import FilePartition
from gpu_etl.sources.partition import Batch, ReadType, Widen, unfit_value_error
from gpu_etl.sources.read_options import ReadOptions
from gpu_etl.sources.text.bad_rows import BadRow, without_bad_rows
from gpu_etl.sources.text.blocks import can_widen, flaw_in_words, guess_types, has_unclear_mark, layout_of, parse_block
from gpu_etl.sources.text.file import TextFile, Unsplittable
from gpu_etl.sources.text.number_marks import unclear_mark
from gpu_etl.storage.files import InputFile
from gpu_etl.storage.location import Location
from gpu_etl.storage.scratch import Scratch

_NO_QUOTES = "Correct the row or, if quotes mean nothing in this file, set `quote` to null."
_QUARANTINE = "`on_bad_rows: quarantine` sets such rows aside."
_ADVICE = {
    Flaw.TOO_MANY_FIELDS: "Correct the row, or the read options `names`, `sep`, `decimal`, `skip_rows` and `ragged`.",
    Flaw.NOT_JSON: "Correct the line.",
    Flaw.TEXT_AFTER_QUOTE: f"{_NO_QUOTES} If a backslash escapes them, set `escape` to it.",
    Flaw.SWALLOWED_ROWS: "Set `quote` to null if quotes mean nothing in this file, or to '\"' if this is one value.",
    Flaw.HEADER_AGAIN: "Remove that line, or give the files that were joined as they were.",
}


@dataclass(frozen=True)
class ShortRows:
    """A diagnostic that counts rows with too few fields. `offset` is where the first starts."""

    file: TextFile
    offset: int
    topic = "short rows"

    @property
    def position(self) -> tuple[int, int]:
        return self.file.input.index, self.offset

    def message(self, count: int) -> str:
        return (
            f"{counted(count, 'row')} had fewer than {self.file.dialect.fields} fields, and the rest were read as "
            f"null. The first is {self.file.input.name}, line {self.file.before(self.offset).lines + 1:,}."
        )


@dataclass(frozen=True)
class _EmptyRows:
    """A diagnostic that counts the skipped rows of nothing but separators."""

    name: str
    index: int
    topic = "empty rows"

    @property
    def position(self) -> tuple[int]:
        return (self.index,)

    def message(self, count: int) -> str:
        return (
            f"Skipped {counted(count, 'row')} of nothing but separators, the first in {self.name}. "
            "`keep_empty_rows: true` reads them as nulls."
        )


@dataclass
class TextPartition(FilePartition):
    """The lines that start between two positions of a plain file."""

    file: TextFile
    options: ReadOptions
    start: int
    stop: int

    def load(self) -> tuple[int, Any]:
        """Read the partition. Gives the position of its first row, and its text."""
        self.file.input.check_unchanged()
        return self.file.read_range(self.start, self.stop)

    @property
    def input(self) -> InputFile:
        return self.file.input

    def has(self, name: str) -> bool:
        return name in self.file.names

    @property
    def cache_key(self) -> Hashable:
        return self.file, repr(self.options.identity()), self.start, self.stop

    @property
    def _is_cut(self) -> bool:
        """Whether it ends at a newline that may lie inside a row."""
        return type(self) is TextPartition and self.stop < self.file.input.size

    def without_bad_rows(self, data: Any) -> tuple[Any, list[BadRow]]:
        """Give the text without its bad rows, and those rows. There are none except under quarantine."""
        if self.file.checked is None:
            return data, []
        return without_bad_rows(data, self.file, self.layout(dict(self.file.checked)), self._is_cut)

    def clean(self) -> tuple[int, Any]:
        """Read as `load` does, without the rows that are set aside."""
        position, data = self.load()
        return position, self.without_bad_rows(data)[0]

    def own_batches(self, engine: Engine, columns: Mapping[str, ReadType], diagnostics: Diagnostics) -> Iterator[Batch]:
        yield self._parse(engine, columns, diagnostics)

    def _parse(self, engine: Engine, columns: Mapping[str, ReadType], diagnostics: Diagnostics) -> Batch:
        """Parse the partition as one batch, and count its short and empty rows."""
        position, data = self.clean()
        layout = self.layout(columns)
        try:
            parsed = parse_block(engine, data, self.file, layout)
        except TextFault as fault:
            raise self.malformed(fault, position, data) from None
        if parsed.parse_errors:
            raise self._explain_parse_errors(
                sorted(parsed.parse_errors, key=lambda parse_error: parse_error.offset), columns, position, data
            )
        diagnostics.add(ShortRows(self.file, position + parsed.first_short_offset), parsed.short_rows)
        separator = self.file.dialect.separator.encode()
        if self.file.dialect.filler == separator[0] and parsed.rows < (parsed.lines or count_lines(data)):
            empty = re.compile(rb"(?m)^ *%b[%b ]*\r?$" % (re.escape(separator), re.escape(separator)))
            diagnostics.add(_EmptyRows(self.file.input.name, self.file_index), sum(1 for _ in empty.finditer(data)))
        return Batch(parsed.frame, parsed.rows)

    def _explain_parse_errors(
        self, parse_errors: list[ParseError], columns: Mapping[str, ReadType], position: int, data: Any
    ) -> Exception:
        """Give the exception for values that did not parse: a DataError, or Widen if wider guesses would take them."""
        lines = self.file.before(position).lines

        def place(parse_error: ParseError) -> str:
            return f"{self.file.input.name}, line {lines + count_lines(data[: parse_error.offset]) + 1:,}"

        for parse_error in parse_errors:
            if has_unclear_mark(self.file, parse_error):
                return unclear_mark(parse_error.column.name, parse_error.text, place(parse_error))
        for parse_error in parse_errors:
            if can_widen(parse_error.column):
                continue
            name = parse_error.column.name
            if self.file.is_json and (name in self.file.lists or parse_error.text[:1] in "[{"):
                kind = f"a list of {columns[name].dtype}" if name in self.file.lists else "one value"
                return DataError(
                    f"Column {name} holds {parse_error.text} ({place(parse_error)}), and not {kind}.\n{_QUARANTINE}"
                )
            error = unfit_value_error(
                name, columns[name], f"'{parse_error.text}'", place(parse_error), self.file.recoding.encoding
            )
            has_marks = parse_error.column.dtype in NUMBERS and re.fullmatch(r"-?\d+([,.' ]\d+)+", parse_error.text)
            advice = " For other marks, set `decimal` and `thousands`." if has_marks else ""
            return DataError(f"{error}{advice} {_QUARANTINE}")
        narrow = tuple(parse_error.column for parse_error in parse_errors)
        wider = self.guessed(TextLayout(self.file.dialect, narrow), position, data)
        widenings = {}
        for parse_error in parse_errors:
            name = parse_error.column.name
            widenings[name] = (wider[name], f"'{parse_error.text}' ({place(parse_error)})")
        return Widen(widenings)

    def guessed(self, layout: TextLayout, position: int, data: Any) -> dict[str, str]:
        """Give, for each column of the layout, the narrowest type from its own on that takes all of this text."""
        try:
            return guess_types(data, self.file, layout)
        except TextFault as fault:  # a JSON value is checked only once it is read
            raise self.malformed(fault, position, data) from None

    def layout(self, columns: Mapping[str, ReadType]) -> TextLayout:
        return layout_of(self.file, self.options, columns)

    def malformed(self, fault: TextFault, position: int, data: Any) -> Exception:
        """Give the exception for a malformed row: a DataError, or Unsplittable if the cut may be to blame."""
        if fault.flaw == Flaw.UNCLOSED_QUOTE and self._is_cut:
            return Unsplittable()
        line = self.file.before(position).lines + count_lines(data[: fault.offset]) + 1
        text = bytes(data[fault.offset : fault.offset + 120]).decode(errors="replace").partition("\n")[0].rstrip()
        return DataError(
            f"{self.file.input.name}, line {line:,}: {flaw_in_words(fault.flaw, self.file)} ({text!r}).\n"
            f"{_ADVICE.get(fault.flaw, _NO_QUOTES)} {_QUARANTINE}"
        )

    def locate(self, row: int) -> str:
        position, data = self.clean()
        rows, lines = self.file.before(position)
        line = lines + count_lines(data[: scan_rows(data, self.file.dialect, row)[1]]) + 1
        if self.options.on_bad_rows == "quarantine":
            return f"{self.file.input.name}, line {line:,}"
        number = rows + row + 1
        return f"{self.file.input.name}, row {number:,}" + (f", line {line:,}" if line != number else "")


@dataclass
class HeldText(TextPartition):
    """A block that has already been read."""

    data: Any = field(repr=False)

    def load(self) -> tuple[int, Any]:
        return self.start, self.data


class TextChunk(NamedTuple):
    """A block of text that has been written to scratch space: its file there, and its extent in the input."""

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
        data = memoryview(pa.allocate_buffer(self.stop - self.start)).cast("B")
        with self.chunk.open() as file:
            if file.readinto(data) != len(data):
                raise DataError(f"{self.chunk}, which holds a part of {self.file.input.name}, has been cut short.")
        return self.start, data


@dataclass
class WholeText(TextPartition):
    """A file that can only be read from its start. A large one is staged, so that many tasks can share it."""

    part_size: int

    @property
    def cache_key(self) -> None:
        return None

    def held(self) -> Iterator[HeldText]:
        """Read the file from its start, and yield each block as a partition in memory."""
        self.file.input.check_unchanged()
        first_row = 0
        for start, data, rows in self.file.blocks(self.part_size):
            keys = {"file_index": self.file_index, "estimated_bytes": len(data), **self._counted(rows, first_row)}
            yield HeldText(self.file, self.options, start, start + len(data), data, **keys)
            first_row += rows

    def _counted(self, rows: int, first_row: int) -> dict[str, Any]:
        """Give a block's row counts as Partition's arguments, or none if some of its rows may yet be set aside."""
        return {"rows": rows, "first_row": first_row} if self.file.checked is None else {}

    def stage(self, scratch: Scratch, to_decode: Mapping[str, ReadType]) -> Iterator[TextChunk]:
        """Write each block to scratch space, while another thread inflates the next. It holds up to three blocks.

        With columns `to_decode`, a third thread parses and caches those of a fourth block, the one before.
        """
        own_columns = {name: kind for name, kind in to_decode.items() if self.has(name)}
        # A quarantine's own pass comes next, and what is cached before it would not be found after it.
        cache = self.decoded if own_columns and self.file.checked is None else None
        decoding = None  # of the block before
        with ThreadPoolExecutor(1, "gpu-etl-decode") as third_thread:
            for held in prefetched(self.held(), 1, "gpu-etl-inflate"):
                with (location := scratch.new_file("text")).open("wb") as file:
                    file.write(held.data)
                if decoding:
                    decoding.result()
                if cache:
                    decoding = third_thread.submit(cache.decode_ahead, held, own_columns)
                yield TextChunk(location, held.start, held.stop, held.rows or 0, held.first_row or 0)
        if decoding:
            decoding.result()

    def staged(self, chunk: TextChunk, scratch: Scratch) -> StagedText:
        """Make the partition that reads a chunk back from scratch space."""
        location, start, stop, rows, first_row = chunk
        keys = {"file_index": self.file_index, "estimated_bytes": stop - start, **self._counted(rows, first_row)}
        return StagedText(self.file, self.options, start, stop, location, scratch, **keys)

    def own_batches(self, engine: Engine, columns: Mapping[str, ReadType], diagnostics: Diagnostics) -> Iterator[Batch]:
        for held in self.held():
            yield from held.own_batches(engine, columns, diagnostics)

    def locate(self, row: int) -> str:
        for held in self.held():
            rows = scan_rows(held.clean()[1], self.file.dialect)[0]
            if row < rows:
                return held.locate(row)
            row -= rows
        return self.file.input.name
