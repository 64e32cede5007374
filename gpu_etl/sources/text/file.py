"""One file of delimited text, read as blocks of whole rows.

A position is a byte offset into the file's text, after any inflation and recoding.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import pyarrow as pa

from gpu_etl.core.errors import DataError
from gpu_etl.core.sizes import format_size
from gpu_etl.engines.cpu.text import count_lines, scan_rows
from gpu_etl.engines.text_layout import Dialect
from gpu_etl.sources.partition import ReadType, Restart
from gpu_etl.sources.text.compression import inflated
from gpu_etl.sources.text.number_marks import PLAIN, Marks
from gpu_etl.sources.text.recoding import MAX_ROW_BYTES, Recoding
from gpu_etl.sources.text.row_checks import TAIL_BYTES, check_ending
from gpu_etl.storage.files import InputFile
from gpu_etl.storage.location import STREAMING_BYTES

_WALK_BYTES = 1 << 22
_READ_BYTES = 1 << 20  # small reads stay in the processor's cache, and reuse their memory


class Unsplittable(Restart):
    """A cut at a newline fell inside a quoted field."""


class Block(NamedTuple):
    """Whole rows of a file, and the position of the first."""

    position: int
    data: Any  # ends with a newline
    rows: int


class RowsAndLines(NamedTuple):
    """The length of some text. The counts differ by headers, blank lines and quoted newlines."""

    rows: int
    lines: int


@dataclass(frozen=True)
class TextFile:
    """A text file, with everything that is needed to read its rows."""

    input: InputFile
    codec: str | None
    dialect: Dialect
    names: tuple[str, ...]
    data_start: int  # past any byte-order mark and header
    header_lines: int
    recoding: Recoding
    header: bytes = b""  # the line itself, if it has several names
    marks: Marks = PLAIN
    trusts_quotes: bool = False  # the user has said what they mean
    trusts_ending: bool = False  # the user has said what to do with the last rows
    is_json: bool = False
    lists: frozenset[str] = frozenset()
    checked: tuple[tuple[str, ReadType], ...] | None = None  # if bad rows are set aside: the types that decide

    def blocks(self, size: int) -> Iterator[Block]:
        """Read from the start, in blocks of about `size` bytes. Quoted newlines are safe."""
        position = self.data_start
        carry = b""  # the start of a row that the last block left unfinished
        tail = b""  # the last bytes read, for the check of the file's ending
        with inflated(self.input, self.codec, min(size, STREAMING_BYTES)) as raw:
            stream = self.recoding.stream(self.input, raw)
            stream.read(position)
            ahead = stream.read(1)
            while ahead:
                buffer, stop = _read_after(carry + ahead, stream, max(size - 1, len(carry)))
                tail = (tail + buffer[max(len(carry), stop - TAIL_BYTES) : stop])[-TAIL_BYTES:]
                ahead = stream.read(1)
                if not ahead:
                    self._check_ending(tail)
                    if not tail.endswith(b"\n"):
                        buffer[stop] = ord("\n")
                        stop += 1
                data = buffer[:stop]
                rows, cut = scan_rows(data, self.dialect)
                if cut:
                    yield Block(position, data[:cut], rows)
                position += cut
                carry = bytes(data[cut:])
                if len(carry) > MAX_ROW_BYTES:
                    raise self._endless_row(position)
        if carry:  # a quote never closed, which the parser will report
            yield Block(position, carry, 0)

    def read_range(self, start: int, stop: int) -> tuple[int, Any]:
        """Read the lines that start in this range of a plain file. Gives the first one's position, and the text."""
        with self.input.location.open() as file:
            start, stop = self._next_line(file, start), self._next_line(file, stop)
            if start < stop == self.input.size:
                file.seek(max(self.data_start, stop - TAIL_BYTES))
                self._check_ending(file.read(TAIL_BYTES))
            data = memoryview(pa.allocate_buffer(stop - start + 1)).cast("B")
            file.seek(start)
            if stop > start and file.readinto(data[:-1]) != stop - start:
                raise DataError(f"{self.input.name} was cut short while it was being read. Start again.")
        data[-1] = ord("\n")
        return start, data[:-1] if stop == start or data[-2] == ord("\n") else data

    def _check_ending(self, tail: bytes) -> None:
        """Refuse a last row that is cut short or is a total, unless the user has said what to do with it."""
        if not (self.is_json or self.trusts_ending):
            check_ending(self.input.name, tail, self.dialect, len(self.names))

    def _next_line(self, file: Any, position: int) -> int:
        """Give the position of the first line that starts at or after this position."""
        if position <= self.data_start or position >= self.input.size:
            return position
        at = file.seek(position - 1)
        while (data := file.read(1 << 12)) and b"\n" not in data:
            at += len(data)
            if at - position > MAX_ROW_BYTES:
                raise self._endless_row(position)
        return at + data.find(b"\n") + 1

    def before(self, position: int) -> RowsAndLines:
        """Count the rows and lines before the row that starts here. It reads them all: keep it for messages."""
        rows = 0
        lines = self.header_lines
        if position <= self.data_start:
            return RowsAndLines(rows, lines)
        for block in self.blocks(_WALK_BYTES):
            part = block.data[: position - block.position]
            whole_rows, cut = scan_rows(part, self.dialect)
            rows += whole_rows
            lines += count_lines(part)
            if block.position + len(part) == position:
                if cut < len(part) and self.checked is None:
                    raise Unsplittable
                break
        return RowsAndLines(rows, lines)

    def _endless_row(self, position: int) -> DataError:
        return DataError(
            f"{self.input.name} has a row of more than {format_size(MAX_ROW_BYTES)}, near byte {position:,}. "
            "A quote may be unclosed: if quotes mean nothing in this file, set `quote` to null."
        )


def _read_after(prefix: bytes, stream: Any, most: int) -> tuple[memoryview, int]:
    """Put a prefix and up to so many bytes of a stream into a new buffer, which has one byte to spare.

    Returns the buffer, and the number of bytes filled.
    """
    end = len(prefix) + most
    buffer = memoryview(pa.allocate_buffer(end + 1)).cast("B")
    filled = len(prefix)
    buffer[:filled] = prefix
    while filled < end and (more := stream.read(min(_READ_BYTES, end - filled))):
        buffer[filled : filled + len(more)] = more
        filled += len(more)
    return buffer, filled
