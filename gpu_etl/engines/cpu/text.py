"""Delimited text to columns. Numbers are parsed in the kernel; times, and the rare hard float, by Arrow."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from gpu_etl.engines import field_rules, times
from gpu_etl.engines.arrow_types import arrow_type, first_refused, normalize
from gpu_etl.engines.cpu import buffers, plain_rows, tokenizer
from gpu_etl.engines.cpu.buffers import Array
from gpu_etl.engines.cpu.intrinsics import BLOCK
from gpu_etl.engines.scalars import fields
from gpu_etl.engines.text_layout import Dialect, Flaw, ParsedText, ParseError, TextColumn, TextFault, TextLayout

_EDGES = 6000  # with their text, about what the first-level cache holds


def count_lines(block: Any) -> int:
    return tokenizer.count_newlines(buffers.byte_view(block))


def scan_rows(block: Any, dialect: Dialect, most: int = -1) -> tuple[int, int]:
    """Count the whole rows in a block that starts with one, up to `most`. Gives that, and where the next starts."""
    return tokenizer.scan_rows(buffers.byte_view(block), *field_rules.marks(dialect), dialect.filler, most)


def rows_over_several_lines(block: Any, dialect: Dialect) -> Iterator[tuple[int, int]]:
    """Give the edges of each row that has newlines in quotes, and that would be several whole rows without quotes."""
    data = buffers.byte_view(block)
    stop = 0
    while True:
        start, stop = tokenizer.next_row_of_full_lines(data, stop, *field_rules.marks(dialect), dialect.fields)
        if start == stop:
            return
        yield start, stop


def parse_text(block: Any, layout: TextLayout) -> ParsedText:
    """Parse a block of whole rows that ends with a newline. Raises TextFault for a malformed row."""
    data = buffers.byte_view(block)
    marks = field_rules.marks(layout.dialect)
    columns = layout.columns
    lines = count_lines(block)
    slots = len(columns) + 1  # the last takes the skipped fields
    # An odd number of cache lines keeps the slots in different cache sets.
    stride = (lines // 64 + 1 | 1) * 64 + 8
    words = buffers.allocate(slots * stride, np.int64).reshape(slots, stride)
    states = buffers.allocate(slots * stride, np.uint8).reshape(slots, stride)
    error_spans = np.full(slots, -1, np.int64)  # of each slot's first parse error
    rules = field_rules.encode(columns, layout.dialect.fields)
    width = len(rules.by_field)
    fast_rows = min(lines + 1, BLOCK, 64 * max(1, _EDGES // 64 // width))  # that the fast path takes at a time
    edges = np.empty(fast_rows * width + plain_rows.SPARE_EDGES, np.int32)
    rows, short_rows, first_short, flaw, offset = tokenizer.parse_rows(
        data, *marks, layout.dialect.filler, *rules, words, states, error_spans, edges
    )
    if flaw:
        raise TextFault(Flaw(flaw), offset)

    frame = {}
    parse_errors = []
    for slot, column in enumerate(columns):
        span = int(error_spans[slot])
        if span < 0:
            array, row = _build_column(data, words[slot, :rows], states[slot, :rows], column.dtype, marks[1])
            if array is not None:
                frame[column.name] = array
                continue
            span = int(words[slot, row])
        start = span >> 32
        shown = bytes(data[start : start + min((span & 0xFFFFFFFF) >> 1, 200)])
        parse_errors.append(ParseError(column, start, shown.decode(errors="backslashreplace")))
    return ParsedText(frame, rows, short_rows, first_short, tuple(parse_errors), lines)


def convert_strings(array: pa.Array, dtype: str, guessed: bool = False) -> tuple[pa.Array | None, int]:
    """Convert strings as a text file's fields would be. If one does not fit, give None and its row."""
    offsets, data = buffers.text(array)
    states = np.array(buffers.validity(array)) if array.null_count else np.ones(len(array), np.uint8)
    words = buffers.allocate(len(array), np.int64)
    rules = field_rules.encode([TextColumn("", 0, dtype, guessed)], 1)
    bad_row = tokenizer.parse_strings(offsets, data, *rules, words, states)
    if bad_row >= 0:
        return None, bad_row
    return _build_column(data, words, states, dtype, -1)


def _gather_strings(data: Array, spans: Array, valid: Array | None, quote: int) -> pa.Array:
    """Copy these spans of the text into a string column."""
    offsets = buffers.allocate(len(spans) + 1, np.int64)
    out = buffers.allocate(int(((spans & 0xFFFFFFFF) >> 1).sum()), np.uint8)
    tokenizer.gather_spans(data, spans, quote, offsets, out)
    return buffers.to_text(offsets, out, valid)


def _build_column(data: Array, words: Array, states: Array, dtype: str, quote: int) -> tuple[pa.Array | None, int]:
    """Make the column that the kernel's words stand for. If Arrow refuses a value, give None and its row."""
    kind = arrow_type(dtype)
    if pa.types.is_floating(kind):
        numbers = words.astype(f"i{kind.byte_width}").view(dtype)
        hard = np.flatnonzero(states == fields.HARD_FLOAT)
        if len(hard):
            numbers[hard] = buffers.values(_gather_strings(data, words[hard], None, quote).cast(kind))
        return buffers.to_array(numbers, kind, states), -1
    if field_rules.kind_of(dtype) > fields.TIME:  # its words are values, where those of text and times are spans
        return buffers.to_array(words, kind, states), -1
    strings = _gather_strings(data, words, states, quote)
    if dtype == "string":
        strings = strings.view(pa.large_binary())  # so that the cast checks for UTF-8

    def convert(part: pa.Array) -> pa.Array:
        return times.from_iso(part, kind) if pa.types.is_timestamp(kind) else part.cast(kind)

    try:
        return normalize(convert(strings)), -1
    except pa.ArrowInvalid:
        return None, first_refused(strings, convert)
