"""The kernels that cut delimited text into rows and fields.

A quote has a meaning only at the start of a field, and is doubled inside one. `quote` is -1 where there is none.
A span is a field's place in the block: start << 32 | length << 1 | whether it holds doubled quotes.
"""

from numba import int64, uint8, uint64

from gpu_etl.engines.cpu.buffers import Array
from gpu_etl.engines.cpu.intrinsics import load_word
from gpu_etl.engines.jit import kernel, scalar
from gpu_etl.engines.scalars import parsing
from gpu_etl.engines.text_layout import Flaw

LF, CR = b"\n\r"
# The columns of `rules`, which has a row for each field of the file. SHORTCUT is the kind to try a fast path for.
KIND, SHORTCUT, SLOT, GUESSED, LOW, HIGH, FIRST_NULL, PAST_NULL = range(8)
_TOO_MANY, _UNCLOSED, _AFTER_QUOTE = (int(flaw) for flaw in Flaw)
_ONES = 0x0101010101010101


@kernel
def count_newlines(data: Array) -> int:
    total = 0
    for start in range(0, len(data), 192):  # a count that fits a byte lets the compiler fill its vectors
        block, count = data[start : start + 192], uint8(0)
        for i in range(len(block)):
            count = uint8(count + uint8(block[i] == LF))
        total += count
    return total


@scalar
def _blank_line_end(data: Array, at: int) -> int:
    """Where the next line starts if the one at `at` is blank, else `at`."""
    if data[at] == LF:
        return at + 1
    return at + 2 if data[at] == CR and at + 1 < len(data) and data[at + 1] == LF else at


@scalar
def _closing_quote(data: Array, opening: int, quote: int) -> tuple[int, int]:
    """Its place (or the end of the data), and whether doubled quotes come before it."""
    at, doubled = opening + 1, 0
    while at < len(data):
        if data[at] == quote:
            if at + 1 == len(data) or data[at + 1] != quote:
                break
            at, doubled = at + 1, 1
        at += 1
    return at, doubled


@kernel
def scan_rows(data: Array, separator: int, quote: int, skip_blank: bool, most: int) -> tuple[int, int]:
    """Count whole rows, up to `most`. Returns the count, and where the next row starts."""
    n, at, rows, boundary = len(data), 0, 0, 0
    while at < n:
        if skip_blank and _blank_line_end(data, at) > at:
            at = boundary = _blank_line_end(data, at)
            continue
        if rows == most:
            break
        while at < n and data[uint64(at)] != LF:
            if data[uint64(at)] == quote and (at == boundary or data[at - 1] == separator):
                at = _closing_quote(data, at, quote)[0]
            at += 1
        if at < n:
            at = boundary = at + 1
            rows += 1
    return rows, boundary


@scalar
def _eight_hex_digits(text: int) -> tuple[bool, int]:
    """Check and convert eight bytes at once. Adding to a byte below 128 sets its top bit from a chosen value up."""
    ones = uint64(_ONES)
    top, lower = ones * uint64(0x80), text | ones * uint64(0x20)
    digits = (text + ones * uint64(0x80 - 0x30)) & ~(text + ones * uint64(0x80 - 0x3A))
    letters = (lower + ones * uint64(0x80 - 0x61)) & ~(lower + ones * uint64(0x80 - 0x67)) & top
    x = (text & ones * uint64(0x0F)) + (letters >> uint64(7)) * uint64(9)
    x = (x << uint64(4) | x >> uint64(8)) & uint64(0x00FF00FF00FF00FF)
    x = (x << uint64(8) | x >> uint64(16)) & uint64(0x0000FFFF0000FFFF)
    x = (x << uint64(16) | x >> uint64(32)) & uint64(0xFFFFFFFF)
    return (digits | letters) & ~text & top == top, int64(x)


@scalar
def _is_listed(data: Array, start: int, stop: int, edges: Array, spellings: Array, first: int, past: int) -> bool:
    for word in range(first, past):
        if edges[word + 1] - edges[word] == stop - start:
            k = 0
            while start + k < stop and data[start + k] == spellings[edges[word] + k]:
                k += 1
            if start + k == stop:
                return True
    return False


@scalar
def _read_field(data: Array, start: int, stop: int, rules: Array, field: int) -> tuple[bool, int]:
    """Parse a field that is not null. Text that a library will convert gives its span."""
    kind = rules[field, KIND]
    fits, word = parsing.parse_field(data, start, stop, kind, rules[field, GUESSED] != 0)
    if kind <= parsing.FLOAT:
        return fits, start << 32 | (stop - start) << 1
    return fits and rules[field, LOW] <= word <= rules[field, HIGH], word


@kernel
def parse_rows(
    data: Array,
    separator: int,
    quote: int,
    rules: Array,
    null_edges: Array,
    null_bytes: Array,
    words: Array,
    valid: Array,
    misfits: Array,
) -> tuple[int, int, int, int, int]:
    """Fill `words[slot, row]` and `valid[slot, row]`, and leave each slot's first misfit in `misfits` as a span.

    `data` ends with a newline, which stops every scan but a quoted field's.
    Returns rows, short rows, the offset of the first short row, a Flaw or 0, and its offset.
    """
    n, fields = len(data), len(rules)
    at = row = short_rows = 0
    first_short = -1
    while at < n:
        if fields > 1 and _blank_line_end(data, at) > at:
            at = _blank_line_end(data, at)
            continue
        row_start, field, ended = at, 0, False
        while not ended:
            if field == fields:
                return row, short_rows, first_short, _TOO_MANY, row_start
            shortcut, slot = rules[uint64(field), SHORTCUT], uint64(rules[uint64(field), SLOT])
            start, word, present, done = at, 0, True, False
            byte = data[uint64(at)]
            if (byte == separator) | (byte == LF):
                present, done = False, True
            elif shortcut == parsing.HEX and at + 8 < n:
                done, word = _eight_hex_digits(load_word(data, at))
                at += 8
            elif shortcut == parsing.SIGNED:
                negative = byte == parsing.MINUS
                first = at = at + negative
                while uint64(data[uint64(at)]) - uint64(parsing.ZERO) <= uint64(9):
                    word = word * 10 + (data[uint64(at)] - parsing.ZERO)
                    at += 1
                word = -word if negative else word
                done = (0 < at - first <= 18) & ((data[uint64(first)] != parsing.ZERO) | (at == first + 1))
                done &= rules[uint64(field), LOW] <= word <= rules[uint64(field), HIGH]

            if not (done and ((data[uint64(at)] == separator) | (data[uint64(at)] == LF))):
                at, doubled = start, 0
                if byte == quote:
                    stop, doubled = _closing_quote(data, start, quote)
                    if stop == n:
                        return row, short_rows, first_short, _UNCLOSED, start
                    at = stop + 2 if data[stop + 1] == CR and data[stop + 2] == LF else stop + 1
                    if data[at] != separator and data[at] != LF:
                        return row, short_rows, first_short, _AFTER_QUOTE, start
                    start += 1
                else:
                    while data[uint64(at)] != separator and data[uint64(at)] != LF:
                        at += 1
                    stop = at - 1 if data[at] == LF and data[at - 1] == CR else at
                if rules[field, KIND] != parsing.SKIP:
                    if rules[field, KIND] != parsing.TEXT:
                        start, stop = parsing.trim(data, start, stop)
                    present = start < stop and not _is_listed(
                        data, start, stop, null_edges, null_bytes, rules[field, FIRST_NULL], rules[field, PAST_NULL]
                    )
                    word = 0
                    if present:
                        fits, word = _read_field(data, start, stop, rules, field)
                        word |= doubled
                        if not fits and misfits[slot] < 0:
                            misfits[slot] = start << 32 | (stop - start) << 1

            words[slot, uint64(row)], valid[slot, uint64(row)] = word, present
            ended = data[uint64(at)] == LF
            at, field = at + 1, field + 1

        if field < fields:
            short_rows += 1
            first_short = row_start if first_short < 0 else first_short
            for missing in range(field, fields):
                words[rules[missing, SLOT], row], valid[rules[missing, SLOT], row] = 0, 0
        row += 1
    return row, short_rows, first_short, 0, 0


@kernel
def parse_strings(offsets: Array, data: Array, valid: Array, rules: Array, words: Array) -> int:
    """Parse a string column by the first row of `rules`. Returns the first row that does not fit, or -1."""
    for i in range(len(words)):
        words[i] = 0
        if valid[i]:
            start, stop = parsing.trim(data, offsets[i], offsets[i + 1])
            fits, words[i] = _read_field(data, start, stop, rules, int64(0))
            if not fits:
                return i
    return -1


@kernel
def gather_spans(data: Array, spans: Array, quote: int, offsets: Array, out: Array) -> None:
    end = offsets[0] = 0
    for i in range(len(spans)):
        at = spans[i] >> 32
        stop = at + ((spans[i] & 0xFFFFFFFF) >> 1)
        while at < stop:
            out[uint64(end)] = data[uint64(at)]
            at += 2 if spans[i] & 1 and data[uint64(at)] == quote else 1
            end += 1
        offsets[i + 1] = end
