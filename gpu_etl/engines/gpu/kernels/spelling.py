"""Writing values as text: integers in decimal, and several key columns as one string.

Each takes two launches: one measures every row's text, and the other writes it where the lengths before it end.
"""

from collections.abc import Sequence

import cupy as cp
from numba import int64, uint64

from gpu_etl.engines.base import Engine
from gpu_etl.engines.gpu.columns import Array, FlatColumn, edges_of, nothing
from gpu_etl.engines.gpu.kernels import fused
from gpu_etl.engines.gpu.kernels.launch import Kernel, cuda
from gpu_etl.engines.jit import scalar
from gpu_etl.engines.portable import SIGN, ordered_words
from gpu_etl.engines.scalars.arithmetic import magnitude

PLUS, MINUS, ZERO, LETTER_A = b"+-0a"
HEX_DIGITS = 16
ESCAPE = 1  # in a key's text, the bytes 0 and 1 are written as this byte and then themselves plus one


def spell_integers(column: FlatColumn) -> FlatColumn:
    """Write integers in decimal."""
    words = fused.words(column)
    is_unsigned = int(column.dtype == "uint64")
    lengths = cp.empty(len(column), "int64")
    _measure_integers(words, is_unsigned, column.valid, lengths)
    offsets = edges_of(lengths)
    text = cp.empty(int(offsets[-1]), "uint8")
    _write_integers(words, is_unsigned, offsets, text)
    return FlatColumn("string", text, offsets, valid=column.valid)


def joined_keys(engine: Engine, members: Sequence[FlatColumn]) -> FlatColumn:
    """Implement `Engine.joined_keys`, in the spelling that docs/formats.md gives."""
    rows = len(members[0])
    layouts = [_member_layout(engine, member) for member in members]
    lengths = cp.full(rows, len(members) - 1, "int64")  # a zero byte lies between each two members
    for _, offsets, data, valid in layouts:
        _measure_member(offsets, data, valid, lengths)
    key_offsets = edges_of(lengths)
    text = cp.zeros(int(key_offsets[-1]), "uint8")
    cursors = cp.copy(key_offsets[:-1])
    for layout in layouts:
        _write_member(*layout, cursors, text)
    return FlatColumn("string", text, key_offsets)


def _member_layout(engine: Engine, member: FlatColumn) -> tuple[Array, Array, Array, Array]:
    """Give a member's words, offsets, bytes and validity. Text has no words, and anything else no offsets or bytes."""
    if member.is_text:
        return nothing("int64"), member.offsets, member.values, member.valid
    rising_as_unsigned = ordered_words(engine, member, member.dtype) ^ SIGN
    return rising_as_unsigned, nothing("int64"), nothing("uint8"), member.valid


@scalar
def _decimal_length(word: int, is_unsigned: int) -> int:
    """Count an integer's digits, and its minus sign if it has one."""
    length = 2 if word < 0 and not is_unsigned else 1
    rest = magnitude(word, is_unsigned)
    while rest >= uint64(10):
        rest //= uint64(10)
        length += 1
    return length


@scalar
def _write_decimal(word: int, is_unsigned: int, text: Array, start: int, stop: int) -> None:
    """Fill `text[start:stop]`, which is of the integer's length or empty, from its last digit back."""
    rest = magnitude(word, is_unsigned)
    for at in range(stop - 1, start - 1, -1):
        text[at] = ZERO + int64(rest % uint64(10))
        rest //= uint64(10)
    if start < stop and word < 0 and not is_unsigned:
        text[start] = MINUS


@Kernel
def _measure_integers(words: Array, is_unsigned: int, valid: Array, lengths: Array) -> None:
    """Give each integer's length as text, and 0 for a null. `valid` is empty if there are no nulls."""
    for row in range(cuda.grid(1), len(lengths), cuda.gridsize(1)):
        lengths[row] = _decimal_length(words[row], is_unsigned) if len(valid) == 0 or valid[row] else 0


@Kernel
def _write_integers(words: Array, is_unsigned: int, offsets: Array, text: Array) -> None:
    for row in range(cuda.grid(1), len(words), cuda.gridsize(1)):
        _write_decimal(words[row], is_unsigned, text, offsets[row], offsets[row + 1])


@scalar
def _escaped_length(data: Array, start: int, stop: int) -> int:
    length = 0
    for at in range(start, stop):
        length += 2 if data[at] <= ESCAPE else 1
    return length


@scalar
def _write_escaped(data: Array, start: int, stop: int, text: Array, cursor: int) -> int:
    """Copy `data[start:stop]`, escaped, into `text` at the cursor. Returns where it ended."""
    for at in range(start, stop):
        if data[at] <= ESCAPE:
            text[cursor] = ESCAPE
            text[cursor + 1] = data[at] + 1
            cursor += 2
        else:
            text[cursor] = data[at]
            cursor += 1
    return cursor


@scalar
def _write_hex(word: int, text: Array, cursor: int) -> int:
    """Write all the hex digits of a word into `text` at the cursor. Returns where it ended."""
    for place in range(HEX_DIGITS):
        digit = (word >> (4 * (HEX_DIGITS - 1 - place))) & 15
        text[cursor + place] = ZERO + digit if digit < 10 else LETTER_A + digit - 10
    return cursor + HEX_DIGITS


@Kernel
def _measure_member(offsets: Array, data: Array, valid: Array, lengths: Array) -> None:
    """Add one member's length to each row's. `offsets` is empty unless it is text, and `valid` if it has no nulls."""
    for row in range(cuda.grid(1), len(lengths), cuda.gridsize(1)):
        if len(valid) == 0 or valid[row]:
            lengths[row] += 1 + (_escaped_length(data, offsets[row], offsets[row + 1]) if len(offsets) else HEX_DIGITS)


@Kernel
def _write_member(words: Array, offsets: Array, data: Array, valid: Array, cursors: Array, text: Array) -> None:
    """Write one member at each row's cursor, and move that past it and past the zero byte that follows."""
    for row in range(cuda.grid(1), len(cursors), cuda.gridsize(1)):
        cursor = cursors[row]
        if len(valid) == 0 or valid[row]:
            text[cursor] = PLUS
            if len(offsets):
                cursor = _write_escaped(data, offsets[row], offsets[row + 1], text, cursor + 1)
            else:
                cursor = _write_hex(words[row], text, cursor + 1)
        cursors[row] = cursor + 1
