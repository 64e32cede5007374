"""Delimited text to columns. Integers, hex and booleans are parsed in the kernel; floats and times by Arrow."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpu_etl import dtypes
from gpu_etl.engines.arrow_types import arrow_type, first_refused, normalize
from gpu_etl.engines.cpu import buffers, tokenizer
from gpu_etl.engines.cpu.buffers import Array
from gpu_etl.engines.scalars import parsing
from gpu_etl.engines.text_layout import (
    NUMBER_NULLS,
    Dialect,
    Flaw,
    Misfit,
    ParsedText,
    TextColumn,
    TextFault,
    TextLayout,
)

_KINDS = {"string": parsing.TEXT, "hex": parsing.HEX, "bool": parsing.BOOL, "uint64": parsing.UNSIGNED}
_ZONED = r"[T ].*(Z|[+-]\d\d(:?\d\d)?)$"


def count_lines(block: Any) -> int:
    return tokenizer.count_newlines(buffers.byte_view(block))


def scan_rows(block: Any, dialect: Dialect, most: int = -1) -> tuple[int, int]:
    """The number of whole rows in a block that starts with one, up to `most`, and where the next row starts."""
    return tokenizer.scan_rows(buffers.byte_view(block), *_marks(dialect), dialect.skips_blank_lines, most)


def parse_text(block: Any, layout: TextLayout) -> ParsedText:
    data, marks, columns = buffers.byte_view(block), _marks(layout.dialect), layout.columns
    # The last slot takes the skipped fields. An odd number of cache lines keeps the slots in different cache sets.
    slots, stride = len(columns) + 1, (count_lines(block) // 64 + 1 | 1) * 64 + 8
    words = buffers.allocate(slots * stride, np.int64).reshape(slots, stride)
    valid = buffers.allocate(slots * stride, np.uint8).reshape(slots, stride)
    spans = np.full(slots, -1, np.int64)
    rules = _rules(columns, layout.dialect.fields)
    rows, short_rows, first_short, flaw, offset = tokenizer.parse_rows(data, *marks, *rules, words, valid, spans)
    if flaw:
        raise TextFault(Flaw(flaw), offset)

    frame, misfits = {}, []
    for slot, column in enumerate(columns):
        span = int(spans[slot])
        if span < 0:
            array, row = _column(data, words[slot, :rows], valid[slot, :rows], column.dtype, marks[1])
            if array is not None:
                frame[column.name] = array
                continue
            span = int(words[slot, row])
        start = span >> 32
        shown = bytes(data[start : start + min((span & 0xFFFFFFFF) >> 1, 200)])
        misfits.append(Misfit(column, start, shown.decode(errors="backslashreplace")))
    return ParsedText(frame, rows, short_rows, first_short, tuple(misfits))


def convert_strings(array: pa.Array, dtype: str) -> tuple[pa.Array | None, int]:
    """A string column read as a text file's would be; or None, and the first row that does not fit."""
    offsets, data = buffers.text(array)
    is_null = pc.is_in(array, pa.array(["", None, *NUMBER_NULLS], array.type))
    valid, words = 1 - buffers.values(is_null), buffers.allocate(len(array), np.int64)
    misfit = tokenizer.parse_strings(offsets, data, valid, _rules([TextColumn("", 0, dtype)], 1)[0], words)
    return (None, misfit) if misfit >= 0 else _column(data, words, valid, dtype, -1)


def _marks(dialect: Dialect) -> tuple[int, int]:
    return ord(dialect.separator), ord(dialect.quote) if dialect.quote else -1


def _kind(dtype: str) -> int:
    other = parsing.SIGNED if dtype in dtypes.INTEGERS else parsing.FLOAT if dtype in dtypes.FLOATS else parsing.TIME
    return _KINDS.get(dtype, other)


def _rules(columns: Sequence[TextColumn], fields: int) -> tuple[Array, Array, Array]:
    """The kernel's rule for each field, and the edges and bytes of the null words that the rules point to."""
    rules = np.zeros((fields, 8), np.int64)
    rules[:, tokenizer.SLOT] = len(columns)
    spellings = [word.encode() for word in NUMBER_NULLS]
    for slot, column in enumerate(columns):
        kind = _kind(column.dtype)
        shortcut, nulls = kind, (0, 0 if kind == parsing.TEXT else len(NUMBER_NULLS))
        if column.null_values is not None:  # such a word may be a number, which a fast path would take for a value
            shortcut, nulls = parsing.SKIP, (len(spellings), len(spellings) + len(column.null_values))
            spellings += [word.encode() for word in column.null_values]
        bounds = dtypes.integer_range(column.dtype if kind == parsing.SIGNED else "int64")
        rules[column.field] = kind, shortcut, slot, column.guessed, *bounds, *nulls
    return rules, np.cumsum([0, *map(len, spellings)], dtype=np.int64), buffers.byte_view(b"".join(spellings))


def _column(data: Array, words: Array, valid: Array, dtype: str, quote: int) -> tuple[pa.Array | None, int]:
    """The column that the kernel's words stand for; or None, and the first row that Arrow refuses."""
    kind = arrow_type(dtype)
    if _kind(dtype) > parsing.FLOAT:
        return buffers.to_array(words, kind, valid), -1
    offsets = buffers.allocate(len(words) + 1, np.int64)
    out = buffers.allocate(int(((words & 0xFFFFFFFF) >> 1).sum()), np.uint8)
    tokenizer.gather_spans(data, words, quote, offsets, out)
    strings = buffers.to_text(offsets, out, valid)
    cast_to = kind
    if dtype == "string":
        strings = strings.view(pa.large_binary())  # so that the cast checks for UTF-8
    elif pa.types.is_timestamp(kind):
        strings, cast_to = _in_utc(strings), pa.timestamp(kind.unit, "UTC")
    try:
        return normalize(strings.cast(cast_to).cast(kind)), -1
    except pa.ArrowInvalid:
        return None, first_refused(strings, cast_to)


def _in_utc(times: pa.Array) -> pa.Array:
    """Mark each ISO time that has no offset as UTC, since Arrow will not read both forms into one type."""
    times = times.view(pa.large_binary())
    zoned, date_only = pc.match_substring_regex(times, _ZONED), pc.equal(pc.binary_length(times), 10)
    suffix = pc.if_else(zoned, b"", pc.if_else(date_only, b"T00Z", b"Z")).cast(times.type)
    return pc.binary_join_element_wise(times, suffix, pa.scalar(b"", times.type)).view(pa.large_string())
