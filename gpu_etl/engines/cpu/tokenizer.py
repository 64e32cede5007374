"""The kernels that cut delimited text into rows and fields, with fast paths for plain integers and hex."""

from numba import int64, uint8, uint64

from gpu_etl.engines.cpu.buffers import Array
from gpu_etl.engines.cpu.intrinsics import load_word
from gpu_etl.engines.jit import kernel, scalar
from gpu_etl.engines.scalars import fields, parsing
from gpu_etl.engines.scalars.fields import HIGH, LF, LOW, SHORTCUT, SLOT, blank_line_end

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


@kernel
def scan_rows(data: Array, separator: int, quote: int, filler: int, most: int) -> tuple[int, int]:
    """Count whole rows, up to `most`. Returns the count, and where the next row starts."""
    n, at, rows, boundary = len(data), 0, 0, 0
    while at < n:
        if blank_line_end(data, at, filler) > at:
            at = boundary = blank_line_end(data, at, filler)
            continue
        if rows == most:
            break
        while at < n and data[uint64(at)] != LF:
            if data[uint64(at)] == quote and (at == boundary or data[at - 1] == separator):
                at = fields.closing_quote(data, at, n, quote)[0]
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


@kernel
def parse_rows(
    data: Array,
    separator: int,
    quote: int,
    filler: int,
    rules: Array,
    null_edges: Array,
    null_bytes: Array,
    words: Array,
    states: Array,
    misfits: Array,
) -> tuple[int, int, int, int, int]:
    """Fill `words[slot, row]` and `states[slot, row]`, and leave each slot's first misfit in `misfits` as a span.

    `data` ends with a newline, which stops every scan but a quoted field's.
    Returns rows, short rows, the offset of the first short row, a Flaw or 0, and its offset.
    """
    n, width = len(data), len(rules)
    at = row = short_rows = 0
    first_short = -1
    while at < n:
        if blank_line_end(data, at, filler) > at:
            at = blank_line_end(data, at, filler)
            continue
        row_start, field, ended = at, 0, False
        while not ended:
            if field == width:
                return row, short_rows, first_short, fields.TOO_MANY_FIELDS, row_start
            shortcut, slot = rules[uint64(field), SHORTCUT], uint64(rules[uint64(field), SLOT])
            start, word, state, done = at, 0, fields.PRESENT, False
            byte = data[uint64(at)]
            if (byte == separator) | (byte == LF):
                state, done = fields.NULL, True
            elif shortcut == fields.HEX and at + 8 < n:
                done, word = _eight_hex_digits(load_word(data, at))
                at += 8
            elif shortcut == fields.SIGNED:
                negative = byte == parsing.MINUS
                first = at = at + negative
                while uint64(data[uint64(at)]) - uint64(parsing.ZERO) <= uint64(9):
                    word = word * 10 + (data[uint64(at)] - parsing.ZERO)
                    at += 1
                word = -word if negative else word
                done = (0 < at - first <= 18) & ((data[uint64(first)] != parsing.ZERO) | (at == first + 1))
                done &= rules[uint64(field), LOW] <= word <= rules[uint64(field), HIGH]

            if not (done and ((data[uint64(at)] == separator) | (data[uint64(at)] == LF))):
                flaw, span, at = fields.find_field(data, start, n, separator, quote)
                if flaw:
                    return row, short_rows, first_short, flaw, start
                state, word = fields.read_field(data, span, rules, field, null_edges, null_bytes)
                if state == fields.MISFIT and misfits[slot] < 0:
                    misfits[slot] = word

            words[slot, uint64(row)], states[slot, uint64(row)] = word, state
            ended = data[uint64(at)] == LF
            at, field = at + 1, field + 1

        if field < width:
            short_rows += 1
            first_short = row_start if first_short < 0 else first_short
            for missing in range(field, width):
                words[rules[missing, SLOT], row], states[rules[missing, SLOT], row] = 0, 0
        row += 1
    return row, short_rows, first_short, 0, 0


@kernel
def parse_strings(
    offsets: Array, data: Array, rules: Array, null_edges: Array, null_bytes: Array, words: Array, states: Array
) -> int:
    """Parse the strings whose state is PRESENT by the first rule. Returns the first row that does not fit, or -1."""
    for i in range(len(words)):
        span = offsets[i] << 32 | (offsets[i + 1] - offsets[i]) << 1 if states[i] else 0
        states[i], words[i] = fields.read_field(data, span, rules, int64(0), null_edges, null_bytes)
        if states[i] == fields.MISFIT:
            return i
    return -1


@kernel
def gather_spans(data: Array, spans: Array, quote: int, offsets: Array, out: Array) -> None:
    offsets[0] = 0
    for i in range(len(spans)):
        offsets[i + 1] = fields.copy_span(data, spans[i], quote, out, offsets[i])
