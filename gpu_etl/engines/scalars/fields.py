"""Finding one field of delimited text, and converting it by its column's rule.

A quote has a meaning only at the start of a field, and is doubled inside one. `quote` is -1 where there is none.
A span is a field's extent in the block: start << 32 | length << 1 | whether it holds doubled quotes.
"""

from typing import Any

from numba import int64, uint64

from gpu_etl.engines.jit import scalar
from gpu_etl.engines.scalars import decimals, parsing
from gpu_etl.engines.text_layout import NOTHING_IS_BLANK, Flaw

LF, CR = b"\n\r"
TOO_MANY_FIELDS, UNCLOSED_QUOTE, TEXT_AFTER_QUOTE, *_ = (int(flaw) for flaw in Flaw)
# The word of a TEXT or a TIME is its span, and that of a float its bits.
SKIP, TEXT, TIME, FLOAT32, FLOAT64, SIGNED, UNSIGNED, HEX, BOOL = range(9)
# The columns of `rules`, which has a row for each field of the file. SHORTCUT is the kind to try a fast path for.
KIND, SHORTCUT, SLOT, GUESSED, LOW, HIGH, FIRST_NULL, PAST_NULL = range(8)
# What became of a field. A HARD_FLOAT needs a slower parser. Its word is its span, and so is a PARSE_ERROR's.
NULL, PRESENT, HARD_FLOAT, PARSE_ERROR = range(4)


@scalar
def blank_line_end(data: Any, at: int, filler: int) -> int:
    """Give where the next line starts if the one at `at` is blank, and else `at`."""
    end = at
    while end < len(data) and (data[end] == filler or data[end] == parsing.SPACE or data[end] == CR):
        end += 1
    return end + 1 if filler != NOTHING_IS_BLANK and end < len(data) and data[end] == LF else at


@scalar
def trailing_spaces_end(data: Any, at: int, separator: int) -> int:
    """Give where the next line starts if the separator is a space and only spaces are left, and else `at`."""
    return blank_line_end(data, at, separator) if separator == parsing.SPACE else at


@scalar
def closing_quote(data: Any, opening: int, end: int, quote: int) -> tuple[int, int]:
    """Give the offset of the quote that closes this one (or `end`), and whether doubled quotes come before it."""
    at = opening + 1
    doubled = 0
    while at < end:
        if data[at] == quote:
            if at + 1 == end or data[at + 1] != quote:
                break
            at = at + 1
            doubled = 1
        at += 1
    return at, doubled


@scalar
def find_field(data: Any, start: int, end: int, separator: int, quote: int) -> tuple[int, int, int]:
    """Find the field at `start`. Gives a Flaw or 0, its span, and the offset of the separator or newline after it.

    `data[end - 1]` must be a newline, which is what stops the search.
    """
    if data[start] == quote:
        stop, doubled = closing_quote(data, start, end, quote)
        if stop == end:
            return UNCLOSED_QUOTE, 0, start
        at = stop + 2 if data[stop + 1] == CR and data[stop + 2] == LF else stop + 1
        flaw = 0 if data[at] == separator or data[at] == LF else TEXT_AFTER_QUOTE
        return flaw, (start + 1) << 32 | (stop - start - 1) << 1 | doubled, at
    at = start
    while data[uint64(at)] != separator and data[uint64(at)] != LF:
        at += 1
    stop = at - 1 if at > start and data[at] == LF and data[at - 1] == CR else at
    return 0, start << 32 | (stop - start) << 1, at


@scalar
def span_edges(span: int) -> tuple[int, int]:
    """Give the offsets at which a span starts and stops."""
    return span >> 32, (span >> 32) + ((span & 0xFFFFFFFF) >> 1)


@scalar
def copy_span(data: Any, span: int, quote: int, out: Any, end: int) -> int:
    """Put a field's text into `out` from `end`, and return the new end. With an empty `out` it only measures."""
    at, stop = span_edges(span)
    while at < stop:
        if len(out):
            out[uint64(end)] = data[uint64(at)]
        at += 2 if span & 1 and data[uint64(at)] == quote else 1
        end += 1
    return end


@scalar
def _is_listed(data: Any, start: int, stop: int, edges: Any, spellings: Any, first: int, past: int) -> bool:
    """Tell whether `data[start:stop]` is one of the words from `first` to below `past`. `edges` are their offsets."""
    for word in range(first, past):
        if edges[word + 1] - edges[word] == stop - start:
            k = 0
            while start + k < stop and data[start + k] == spellings[edges[word] + k]:
                k += 1
            if start + k == stop:
                return True
    return False


@scalar
def read_field(data: Any, span: int, rules: Any, field: int, null_edges: Any, null_bytes: Any) -> tuple[int, int]:
    """Convert a field by its rule. Gives NULL, PRESENT, HARD_FLOAT or PARSE_ERROR, and its word."""
    kind = rules[field, KIND]
    guessed = rules[field, GUESSED] != 0
    start, stop = span_edges(span)
    if kind > TEXT:
        start, stop = parsing.trim(data, start, stop)
        span = start << 32 | (stop - start) << 1 | span & 1
    if kind == SKIP or start == stop:
        return NULL, 0
    if _is_listed(data, start, stop, null_edges, null_bytes, rules[field, FIRST_NULL], rules[field, PAST_NULL]):
        return NULL, 0
    if kind <= TIME:
        return PRESENT, span
    if kind <= FLOAT64:
        if not parsing.is_float(data, start, stop, guessed):
            return PARSE_ERROR, span
        outcome, word = decimals.float_bits(data, start, stop, kind == FLOAT32)
        if outcome == decimals.NOT_A_NUMBER:
            return NULL, 0
        if outcome == decimals.UNDECIDED:
            return HARD_FLOAT, span
        fits = outcome == decimals.EXACT
    elif kind == HEX:
        fits, word = parsing.parse_hex(data, start, stop)
    elif kind == BOOL:
        fits, word = parsing.parse_bool(data, start, stop, guessed)
    else:
        fits, word = parsing.parse_integer(data, start, stop, kind == SIGNED, guessed)
    return (PRESENT, word) if fits and rules[field, LOW] <= word <= rules[field, HIGH] else (PARSE_ERROR, span)


@scalar
def is_utf8(data: Any, span: int) -> bool:
    """Tell whether a span's bytes are valid UTF-8."""
    at, stop = span_edges(span)
    while at < stop:
        lead = int64(data[at])
        at += 1
        if lead < 0x80:
            continue
        more = 1 if lead < 0xE0 else 2 if lead < 0xF0 else 3
        if not 0xC2 <= lead <= 0xF4 or at + more > stop:
            return False
        # The second byte's bounds rule out overlong forms, surrogates, and anything past U+10FFFF.
        low = 0xA0 if lead == 0xE0 else 0x90 if lead == 0xF0 else 0x80
        high = 0x9F if lead == 0xED else 0x8F if lead == 0xF4 else 0xBF
        for _ in range(more):
            if not low <= data[at] <= high:
                return False
            at = at + 1
            low = 0x80
            high = 0xBF
    return True
