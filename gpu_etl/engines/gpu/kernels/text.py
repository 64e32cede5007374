"""Delimited text to columns, a thread for each line, with the field parser that the CPU uses.

cuDF's CSV reader is not used even for strings: it cannot report a row with too many or too few fields.
A line is taken to be a row. Where that is wrong, the first such line ends inside a quote, and is noticed.
"""

from typing import Any, NamedTuple

import cupy as cp
import numpy as np

from gpu_etl.core.dtypes import in_memory
from gpu_etl.engines import field_rules
from gpu_etl.engines.gpu.columns import Array, FlatColumn, from_words, nothing, upload
from gpu_etl.engines.gpu.kernels import NeedsHost
from gpu_etl.engines.gpu.kernels.launch import Kernel, cuda
from gpu_etl.engines.jit import scalar
from gpu_etl.engines.scalars import fields
from gpu_etl.engines.text_layout import TextColumn, TextLayout

CHUNK = 512  # bytes that one thread searches for line starts
# The columns of `marks`, which has a row for each slot and a last one for the block. Threads only ever write 1 there.
HAS_NULLS, FOR_HOST = range(2)


class DeviceText(NamedTuple):
    """What the device has parsed of a block of text."""

    columns: dict[str, FlatColumn]  # lacks those left to the host: times, hard floats, and any with a parse error
    rows: int
    short_rows: int
    first_short_offset: int


def parse_block(block: Any, layout: TextLayout) -> DeviceText:
    """Parse a host buffer of whole rows. Raises NeedsHost for a malformed row, or a newline in quotes."""
    data = upload(np.frombuffer(block, np.uint8))
    dialect = layout.dialect
    starts = _row_starts(data, dialect.filler)
    rows = len(starts)
    slots = len(layout.columns) + 1
    words = cp.empty((slots, rows), "int64")
    valid = cp.empty((slots, rows), "uint8")
    marks = cp.zeros((slots + 1, 2), "int64")
    short = cp.asarray(np.array([0, len(data)], np.int64))
    rules = map(cp.asarray, field_rules.encode(layout.columns, dialect.fields))
    separator, quote = field_rules.marks(dialect)
    _parse_lines(data, starts, separator, quote, *rules, words, valid, marks, short)
    found, (short_rows, first_short) = cp.asnumpy(marks), cp.asnumpy(short).tolist()
    if found[slots, FOR_HOST]:
        raise NeedsHost
    columns = {}
    for slot, column in enumerate(layout.columns):
        if field_rules.kind_of(column.dtype) != fields.TIME and not found[slot, FOR_HOST]:
            # Copies, since a view would keep every column's memory alive.
            present = cp.copy(valid[slot]) if found[slot, HAS_NULLS] else nothing("uint8")
            if column.dtype == "string":
                columns[column.name] = _gather(data, words[slot], present, quote)
            else:
                columns[column.name] = from_words(cp.copy(words[slot]), in_memory(column.dtype), present)
    return DeviceText(columns, rows, short_rows, first_short if short_rows else -1)


def convert_strings(column: FlatColumn, dtype: str) -> FlatColumn:
    """Convert strings as a text file's fields would be. Raises NeedsHost for times, or a value that it cannot read."""
    if field_rules.kind_of(dtype) == fields.TIME or len(column.values) >= 2**31:  # a span has 31 bits
        raise NeedsHost
    words = cp.empty(len(column), "int64")
    states = cp.empty(len(column), "uint8")
    rules = map(cp.asarray, field_rules.encode([TextColumn("", 0, dtype)], 1))
    _parse_strings(column.offsets, column.values, column.valid, *rules, words, states)
    if int(cp.count_nonzero(states > fields.PRESENT)):
        raise NeedsHost
    return from_words(words, in_memory(dtype), states)


def _running_totals(sizes: Array) -> tuple[Array, int]:
    """Add up sizes that follow a 0. Gives where each part starts and the last ends, and their total."""
    edges = cp.cumsum(sizes)
    return edges, int(edges[-1])


def _row_starts(data: Array, filler: int) -> Array:
    """Find the offset of each line that is not blank, in one pass that counts them and one that writes them."""
    counts = cp.zeros(-(-len(data) // CHUNK) + 1, "int64")
    _find_rows(data, filler, counts, nothing("int64"))
    edges, rows = _running_totals(counts)
    starts = cp.empty(rows, "int64")
    _find_rows(data, filler, edges, starts)
    return starts


def _gather(data: Array, spans: Array, valid: Array, quote: int) -> FlatColumn:
    """Copy spans of the text into a string column, in one pass that measures them and one that copies them."""
    lengths = cp.zeros(len(spans) + 1, "int64")
    _copy_spans(data, spans, quote, lengths, nothing("uint8"))
    offsets, size = _running_totals(lengths)
    out = cp.empty(size, "uint8")
    _copy_spans(data, spans, quote, offsets, out)
    return FlatColumn("string", out, offsets, valid=valid)


@scalar
def _parse_line(
    data: Array,
    start: int,
    end: int,
    row: int,
    separator: int,
    quote: int,
    rules: Array,
    null_edges: Array,
    null_bytes: Array,
    words: Array,
    valid: Array,
    marks: Array,
) -> bool:
    """Parse one line into `words[slot, row]` and `valid[slot, row]`, and return whether it has too few fields.

    Nulls, and whatever the host has to look at, are flagged in `marks`.
    """
    at = start
    ended = False
    short = False
    for field in range(len(rules)):
        state = fields.NULL
        word = 0
        slot = rules[field, fields.SLOT]
        short = ended
        if not ended:
            flaw, span, at = fields.find_field(data, at, end, separator, quote)
            if flaw:
                break
            state, word = fields.read_field(data, span, rules, field, null_edges, null_bytes)
            ended = data[at] == fields.LF
            at = at + 1
        words[slot, row], valid[slot, row] = word, state
        if state == fields.NULL:
            marks[slot, HAS_NULLS] = 1
        elif state != fields.PRESENT or (rules[field, fields.KIND] == fields.TEXT and not fields.is_utf8(data, word)):
            marks[slot, FOR_HOST] = 1
    if not ended and fields.trailing_spaces_end(data, at, separator) == at:
        marks[len(marks) - 1, FOR_HOST] = 1
    return short


@Kernel
def _find_rows(data: Array, filler: int, edges: Array, starts: Array) -> None:
    """Write each row's offset to `starts`, from `edges[chunk]` on for each chunk of text.

    If `starts` is empty, only count each chunk's rows, into `edges[chunk + 1]`.
    """
    for chunk in range(cuda.grid(1), len(edges) - 1, cuda.gridsize(1)):
        count = 0
        for at in range(chunk * CHUNK, min((chunk + 1) * CHUNK, len(data))):
            if (at == 0 or data[at - 1] == fields.LF) and fields.blank_line_end(data, at, filler) == at:
                if len(starts):
                    starts[edges[chunk] + count] = at
                count += 1
        if len(starts) == 0:
            edges[chunk + 1] = count


@Kernel
def _parse_lines(
    data: Array,
    starts: Array,
    separator: int,
    quote: int,
    rules: Array,
    null_edges: Array,
    null_bytes: Array,
    words: Array,
    valid: Array,
    marks: Array,
    short: Array,
) -> None:
    """Parse the line at each of `starts`. `short` gets the number of short rows, and the offset of the first."""
    for row in range(cuda.grid(1), len(starts), cuda.gridsize(1)):
        start = starts[row]
        end = starts[row + 1] if row + 1 < len(starts) else len(data)
        if _parse_line(data, start, end, row, separator, quote, rules, null_edges, null_bytes, words, valid, marks):
            cuda.atomic.add(short, 0, 1)
            cuda.atomic.min(short, 1, start)


@Kernel
def _parse_strings(
    offsets: Array,
    data: Array,
    valid: Array,
    rules: Array,
    null_edges: Array,
    null_bytes: Array,
    words: Array,
    states: Array,
) -> None:
    """Convert each string by the first rule, into its word and its state. `valid` is empty if there are no nulls."""
    for row in range(cuda.grid(1), len(words), cuda.gridsize(1)):
        span = offsets[row] << 32 | (offsets[row + 1] - offsets[row]) << 1 if len(valid) == 0 or valid[row] else 0
        states[row], words[row] = fields.read_field(data, span, rules, 0, null_edges, null_bytes)


@Kernel
def _copy_spans(data: Array, spans: Array, quote: int, offsets: Array, out: Array) -> None:
    """Copy each span's text to its offset in `out`. If `out` is empty, only measure it, into `offsets[row + 1]`."""
    for row in range(cuda.grid(1), len(spans), cuda.gridsize(1)):
        if len(out):
            fields.copy_span(data, spans[row], quote, out, offsets[row])
        else:
            offsets[row + 1] = fields.copy_span(data, spans[row], quote, out, 0)
