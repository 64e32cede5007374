"""Reading one field of text, `data[start:stop]`. Each parser returns whether it fits, and an int64 word."""

from typing import Any

from numba import int64, uint64

from gpu_etl.engines.jit import scalar

SPACE, PLUS, MINUS, DOT, ZERO = b" +-.0"
LOWER = 0x20  # or-ed into a letter, gives its lower case
_E, _X, _A = b"exa"
_TRUE, _FALSE, _INF, _INFINITY, _NAN = (int.from_bytes(w) for w in (b"true", b"false", b"inf", b"infinity", b"nan"))
_UINT64_TENTH = (2**64 - 1) // 10
_INT64_MAX = 2**63 - 1


@scalar
def trim(data: Any, start: int, stop: int) -> tuple[int, int]:
    """Move the ends of a field past any spaces."""
    while start < stop and data[start] == SPACE:
        start += 1
    while start < stop and data[stop - 1] == SPACE:
        stop -= 1
    return start, stop


@scalar
def _digits_end(data: Any, start: int, stop: int) -> int:
    """Give the offset after the digits that begin at `start`."""
    while start < stop and ZERO <= data[start] <= ZERO + 9:
        start += 1
    return start


@scalar
def after_sign(data: Any, start: int, stop: int) -> int:
    """Give the offset after any + or - at `start`."""
    return start + 1 if start < stop and (data[start] == PLUS or data[start] == MINUS) else start


@scalar
def _lower_word(data: Any, start: int, stop: int) -> int:
    """Pack up to eight letters into one number, in lower case. Any more give 0."""
    word = 0
    if stop - start <= 8:
        for at in range(start, stop):
            word = word << 8 | int64(data[at]) | LOWER
    return word


@scalar
def _decimal(data: Any, start: int, stop: int) -> tuple[bool, int]:
    """Read digits as a uint64. Gives whether they fit, and the number."""
    size = uint64(0)
    for at in range(start, stop):
        digit = uint64(data[at] - ZERO)
        if size > uint64(_UINT64_TENTH) or (size == uint64(_UINT64_TENTH) and digit > uint64(5)):
            return False, size
        size = size * uint64(10) + digit
    return True, size


@scalar
def parse_integer(data: Any, start: int, stop: int, signed: bool, guessed: bool) -> tuple[bool, int]:
    """Read an int64, or the bits of a uint64. A `guessed` type takes no plus, leading zero or point."""
    first = after_sign(data, start, stop)
    end = _digits_end(data, first, stop)
    if end == first or (guessed and (end < stop or data[start] == PLUS or (data[first] == ZERO and end > first + 1))):
        return False, 0
    for at in range(end, stop):  # pandas writes 260 as 260.0 in a column that has nulls
        if data[at] != (DOT if at == end else ZERO):
            return False, 0
    fits, size = _decimal(data, first, end)
    if data[start] == MINUS:
        return fits and size <= (uint64(_INT64_MAX) + uint64(1) if signed else uint64(0)), int64(uint64(0) - size)
    return fits and (not signed or size <= uint64(_INT64_MAX)), int64(size)


@scalar
def parse_hex(data: Any, start: int, stop: int) -> tuple[bool, int]:
    """Read up to 16 hex digits, after any 0x."""
    if stop - start > 2 and data[start] == ZERO and data[start + 1] | LOWER == _X:
        start += 2
    word = 0
    for at in range(start, stop):
        digit = int64(data[at]) - ZERO
        letter = (int64(data[at]) | LOWER) - _A
        if not (0 <= digit <= 9 or 0 <= letter <= 5):
            return False, 0
        word = word << 4 | (digit if digit <= 9 else letter + 10)
    return 0 < stop - start <= 16, word


@scalar
def parse_bool(data: Any, start: int, stop: int, guessed: bool) -> tuple[bool, int]:
    """Read true or false, in any case. Unless the type is `guessed`, 1 and 0 count too."""
    if stop - start == 1 and not guessed:
        return ZERO <= data[start] <= ZERO + 1, int64(data[start]) - ZERO
    word = _lower_word(data, start, stop)
    return (word == _TRUE) | (word == _FALSE), int64(word == _TRUE)


@scalar
def is_float(data: Any, start: int, stop: int, guessed: bool) -> bool:
    """Tell whether a field is a float. A `guessed` type refuses what may be an id, such as 007 or 287130e0."""
    first = after_sign(data, start, stop)
    whole_end = _digits_end(data, first, stop)
    has_point = whole_end < stop and data[whole_end] == DOT
    end = _digits_end(data, whole_end + 1, stop) if has_point else whole_end
    if end - first == int64(has_point):
        word = _lower_word(data, first, stop)
        return (word == _INF) | (word == _INFINITY) | (word == _NAN)
    if guessed and data[first] == ZERO and whole_end > first + 1:
        return False
    if end == stop:
        if has_point or not guessed:
            return True
        fits, size = _decimal(data, first, end)
        return fits and size <= uint64(2**53) and data[start] != PLUS  # a larger id would be rounded
    exponent = after_sign(data, end + 1, stop)
    if data[end] | LOWER != _E or exponent == stop or _digits_end(data, exponent, stop) != stop:
        return False
    looks_like_hex = not has_point and first == start and exponent == end + 1 and stop - start >= 6
    return not (guessed and looks_like_hex)
