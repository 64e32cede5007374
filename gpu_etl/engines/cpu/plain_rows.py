"""The tokenizer's fast path, for rows that have all their fields and no quote.

It finds a block of rows' separators 64 bytes at a time, and then converts one column after another, with no branch
that depends on the data. `edges[row * width + field]` is the offset of the separator or newline before that field.
"""

from numba import int64, uint64

from gpu_etl.engines.cpu.buffers import Array
from gpu_etl.engines.cpu.intrinsics import (
    equal_bits,
    load_word,
    lowest_bit,
    prefetch,
    set_bits,
    stack_words,
    wide_vectors,
)
from gpu_etl.engines.jit import scalar
from gpu_etl.engines.scalars import fields, parsing
from gpu_etl.engines.scalars.fields import CR, HIGH, LF, LOW, SHORTCUT, blank_line_end

MARGIN = 16  # bytes that are loaded from before a field's end, so the first rows do not go this way
SPARE_EDGES = 128
_ONES = 0x0101010101010101


@scalar
def find_rows(data: Array, start: int, marks: tuple[int, int, int], width: int, edges: Array) -> int:
    """Fill `edges` for the plain rows from `start`, as far as it has room, and return how many there are.

    `marks` are the separator, the quote and the dialect's filler.
    """
    separator, quote, filler = marks
    most = (len(edges) - SPARE_EDGES) // width
    at = start
    found = 1
    rows = 0
    line_start = start
    edges[0] = start - 1
    while rows < most and found <= (rows + 1) * width and at + 64 < len(data):
        quotes = equal_bits(data, at, quote) if quote >= 0 else uint64(0)
        before_quote = ~quotes & quotes - uint64(1)
        newlines = equal_bits(data, at, LF) & before_quote
        ends = equal_bits(data, at, separator) & before_quote | newlines
        count = set_bits(ends)
        left = ends
        for first in range(found, found + max(count, 1), 12):  # mostly once, however many there are
            for k in range(12):
                edges[uint64(first + k)], left = at + lowest_bit(left), left & left - uint64(1)
        found += count
        while newlines and rows < most:
            end = at + lowest_bit(newlines)
            newlines = newlines & newlines - uint64(1)
            last = (rows + 1) * width
            if last >= found or edges[last] != end or blank_line_end(data, line_start, filler) > line_start:
                return rows
            rows = rows + 1
            line_start = end + 1
        if quotes:
            break
        at += 64
    return rows


@scalar
def eight_hex_digits(text: int) -> tuple[bool, int]:
    """Check and convert eight bytes at once. Adding to a byte below 128 sets its top bit from a chosen value up."""
    ones = uint64(_ONES)
    top = ones * uint64(0x80)
    lower = text | ones * uint64(0x20)
    digits = (text + ones * uint64(0x80 - 0x30)) & ~(text + ones * uint64(0x80 - 0x3A))
    letters = (lower + ones * uint64(0x80 - 0x61)) & ~(lower + ones * uint64(0x80 - 0x67)) & top
    x = (text & ones * uint64(0x0F)) + (letters >> uint64(7)) * uint64(9)
    x = (x << uint64(4) | x >> uint64(8)) & uint64(0x00FF00FF00FF00FF)
    x = (x << uint64(8) | x >> uint64(16)) & uint64(0x0000FFFF0000FFFF)
    x = (x << uint64(16) | x >> uint64(32)) & uint64(0xFFFFFFFF)
    return (digits | letters) & ~text & top == top, int64(x)


@scalar
def _last_digits(text: int, count: int) -> tuple[bool, int]:
    """Check and convert the last `count` of eight bytes: all of them if it is more, and none if it is below 1."""
    ones = uint64(_ONES)
    half = uint64(4 * min(max(count, 0), 8))
    x = (text ^ ones * uint64(0x30)) & ~(~uint64(0) >> half >> half)
    are_digits = (x + ones * uint64(0x80 - 10) | x) & ones * uint64(0x80) == 0
    x = (x * uint64(10) + (x >> uint64(8))) & uint64(0x00FF00FF00FF00FF)
    x = (x * uint64(100) + (x >> uint64(16))) & uint64(0x0000FFFF0000FFFF)
    return are_digits, int64((x & uint64(0xFFFF)) * uint64(10_000) + (x >> uint64(32)))


@scalar
def shortcuts(data: Array, edges: Array, field: int, rules: Array, words: Array, states: Array, done: Array) -> None:
    """Settle a column's empty fields, plain integers and hex, in `words` and `states`. `done` is 0 for the rest."""
    wide_vectors()
    rows = len(words)
    width = len(rules)
    kind = rules[field, SHORTCUT]
    lengths = stack_words()
    heads = stack_words()
    tails = stack_words()
    earlier = stack_words()
    for row in range(rows):
        start, stop = field_edges(data, edges, row * width + field, field == width - 1)
        lengths[row], tails[row] = stop - start, load_word(data, stop - 8)
        if kind == fields.SIGNED:
            heads[row], earlier[row] = data[uint64(start)] | data[uint64(start + 1)] << 8, load_word(data, stop - 16)
        prefetch(words, rows + row)  # which also keeps this loop from becoming gathers
    low, high = rules[field, LOW], rules[field, HIGH]
    if kind == fields.HEX:
        for row in range(rows):
            fits, word = eight_hex_digits(uint64(tails[row]))
            done[row], words[row] = fits & (lengths[row] == 8), word if lengths[row] else 0
    elif kind == fields.SIGNED:
        for row in range(rows):
            negative = int64(heads[row] & 255 == parsing.MINUS)
            count = lengths[row] - negative
            first = heads[row] >> 8 * negative & 255
            fits, word = _last_digits(uint64(tails[row]), count)
            also, upper = _last_digits(uint64(earlier[row]), count - 8)
            word += upper * 100_000_000
            word = -word if negative else word
            fits &= also & (count > 0) & (count <= 16) & ((first != parsing.ZERO) | (count == 1))
            done[row], words[row] = fits & (low <= word) & (word <= high), word
    else:
        for row in range(rows):
            done[row], words[row] = 0, 0
    for row in range(rows):
        states[row] = fields.PRESENT if lengths[row] else fields.NULL
        done[row] |= lengths[row] == 0


@scalar
def field_edges(data: Array, edges: Array, number: int, is_last: bool) -> tuple[int, int]:
    """Give where the field of this number in `edges` starts and stops. A row's last one loses any carriage return."""
    start, stop = edges[uint64(number)] + 1, int64(edges[uint64(number + 1)])
    return start, stop - 1 if is_last and stop > start and data[uint64(stop - 1)] == CR else stop
