"""The kernels that cut delimited text into rows and fields. `plain_rows.py` has their fast path."""

from numba import int64, uint8, uint64

from gpu_etl.engines.cpu import plain_rows
from gpu_etl.engines.cpu.buffers import Array
from gpu_etl.engines.cpu.intrinsics import equal_bits, load_word, lowest_bit, stack_words, zeros_in
from gpu_etl.engines.jit import inlined, kernel, scalar
from gpu_etl.engines.scalars import fields, parsing
from gpu_etl.engines.scalars.fields import LF, SLOT, blank_line_end

_FEW_ROWS = 8  # where the fast path finds fewer, it rests for a while
_RESTING_ROWS = 64


@kernel
def count_newlines(data: Array) -> int:
    total = 0
    for start in range(0, len(data), 192):  # a count that fits a byte lets the compiler fill its vectors
        block = data[start : start + 192]
        count = uint8(0)
        for i in range(len(block)):
            count = uint8(count + uint8(block[i] == LF))
        total += count
    return total


@scalar
def _skip_plain_bytes(data: Array, at: int, quote: int) -> int:
    """Go on to the next newline or quote, 64 bytes at a time. Near the end of the data it stops short."""
    while at + 64 <= len(data):
        marks = equal_bits(data, at, LF) | equal_bits(data, at, quote)
        if marks:
            return at + lowest_bit(marks)
        at += 64
    return at


@kernel
def scan_rows(data: Array, separator: int, quote: int, filler: int, most: int) -> tuple[int, int]:
    """Count whole rows, up to `most`. Returns the count, and where the next row starts."""
    n = len(data)
    at = 0
    rows = 0
    boundary = 0
    while at < n:
        if blank_line_end(data, at, filler) > at:
            at = boundary = blank_line_end(data, at, filler)
            continue
        if rows == most:
            break
        at = _skip_plain_bytes(data, at, quote)
        while at < n and data[uint64(at)] != LF:
            if data[uint64(at)] == quote and (at == boundary or data[at - 1] == separator):
                at = fields.closing_quote(data, at, n, quote)[0]
            at += 1
        if at < n:
            at = boundary = at + 1
            rows += 1
    return rows, boundary


@kernel
def next_row_of_full_lines(data: Array, at: int, separator: int, quote: int, width: int) -> tuple[int, int]:
    """Find the next row that spans lines, most of which have `width` fields if quotes are ignored. Gives its edges."""
    n = len(data)
    while at < n:
        start = at
        quoted_until = -1
        lines = full_lines = separators = 0
        while at < n:
            byte = data[uint64(at)]
            if byte == quote and at > quoted_until and (at == start or data[at - 1] == separator):
                quoted_until = fields.closing_quote(data, at, n, quote)[0]
            separators += byte == separator
            at += 1
            if byte == LF:
                lines = lines + 1
                full_lines = full_lines + (separators == width - 1)
                separators = 0
                if at > quoted_until:
                    break
        if full_lines > 1 and 2 * full_lines > lines:
            return start, at
    return n, n


@scalar
def _read(
    data: Array, span: int, rules: Array, field: int, null_edges: Array, null_bytes: Array, parse_errors: Array
) -> tuple[int, int]:
    """Convert a field as `fields.read_field` does, and keep its span if it is its slot's first parse error."""
    state, word = fields.read_field(data, span, rules, field, null_edges, null_bytes)
    if state == fields.PARSE_ERROR and parse_errors[rules[field, SLOT]] < 0:
        parse_errors[rules[field, SLOT]] = word
    return state, word


@inlined
def _plain_field(data: Array, at: int, separator: int, rules: Array, field: int) -> tuple[int, int, int]:
    """Read an empty field, a plain integer or eight hex digits. Gives its state, its word and its end.

    For any other field the end is -1, and the caller takes the general path.
    """
    byte = data[uint64(at)]
    word = 0
    fits = False
    if (byte == separator) | (byte == LF):
        return fields.NULL, 0, at
    if rules[field, fields.SHORTCUT] == fields.HEX and at + 8 < len(data):
        fits, word = plain_rows.eight_hex_digits(load_word(data, at))
        at += 8
    elif rules[field, fields.SHORTCUT] == fields.SIGNED:
        first = at = at + (byte == parsing.MINUS)
        while uint64(data[uint64(at)]) - uint64(parsing.ZERO) <= uint64(9):
            word = word * 10 + (data[uint64(at)] - parsing.ZERO)
            at = at + 1
        word = -word if byte == parsing.MINUS else word
        fits = (0 < at - first <= 18) & ((data[uint64(first)] != parsing.ZERO) | (at == first + 1))
        fits &= rules[field, fields.LOW] <= word <= rules[field, fields.HIGH]
    return fields.PRESENT, word, at if fits & ((data[uint64(at)] == separator) | (data[uint64(at)] == LF)) else -1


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
    parse_errors: Array,
    edges: Array,
) -> tuple[int, int, int, int, int]:
    """Fill `words[slot, row]` and `states[slot, row]`, and leave each slot's first error in `parse_errors` as a span.

    `data` ends with a newline, which stops every scan but a quoted field's.
    Returns rows, short rows, the offset of the first short row, a Flaw or 0, and its offset.
    """
    n = len(data)
    width = len(rules)
    at = row = short_rows = next_try = 0
    first_short = -1
    done = stack_words()
    while at < n:
        if row >= next_try and at >= plain_rows.MARGIN:
            rows = plain_rows.find_rows(data, at, (separator, quote, filler), width, edges)
            for field in range(width if rows else 0):
                if rules[field, fields.KIND] == fields.SKIP:
                    continue
                slot = rules[field, SLOT]
                own_words = words[slot, row : row + rows]
                own_states = states[slot, row : row + rows]
                plain_rows.shortcuts(data, edges, field, rules, own_words, own_states, done)
                for first in range(0, rows, 64):
                    left = zeros_in(done, first, rows)
                    while left:
                        k = first + lowest_bit(left)
                        left = left & left - uint64(1)
                        start, stop = plain_rows.field_edges(data, edges, k * width + field, field == width - 1)
                        span = start << 32 | (stop - start) << 1
                        own_states[k], own_words[k] = _read(
                            data, span, rules, field, null_edges, null_bytes, parse_errors
                        )
            at = edges[rows * width] + 1
            row = row + rows
            next_try = row + _RESTING_ROWS if rows < _FEW_ROWS else row
            continue
        if blank_line_end(data, at, filler) > at:
            at = blank_line_end(data, at, filler)
            continue
        row_start = at
        field = 0
        ended = False
        while not ended:
            if field == width and fields.trailing_spaces_end(data, at, separator) > at:
                at = fields.trailing_spaces_end(data, at, separator)
                break
            if field == width:
                return row, short_rows, first_short, fields.TOO_MANY_FIELDS, row_start
            state, word, end = _plain_field(data, at, separator, rules, uint64(field))
            if end < 0:
                flaw, span, end = fields.find_field(data, at, n, separator, quote)
                if flaw:
                    return row, short_rows, first_short, flaw, at
                state, word = _read(data, span, rules, field, null_edges, null_bytes, parse_errors)
            place = uint64(rules[uint64(field), SLOT]), uint64(row)
            words[place], states[place] = word, state
            at = end + 1
            field = field + 1
            ended = data[uint64(end)] == LF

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
        if states[i] == fields.PARSE_ERROR:
            return i
    return -1


@kernel
def gather_spans(data: Array, spans: Array, quote: int, offsets: Array, out: Array) -> None:
    """Copy the text of each span end to end into `out`, with quotes undoubled, and fill in their `offsets`."""
    offsets[0] = 0
    for i in range(len(spans)):
        offsets[i + 1] = fields.copy_span(data, spans[i], quote, out, offsets[i])
