"""Stable sorting by several columns: a radix sort on each, from the last column to the first."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numba import uint64

from gpu_etl.engines.cpu import buffers, hashes, number_slots, string_slots
from gpu_etl.engines.cpu.buffers import Array
from gpu_etl.engines.cpu.intrinsics import prefetch
from gpu_etl.engines.histogram import keys_of
from gpu_etl.engines.jit import kernel, scalar

_SIGN = -(2**63)
_COUNTED = 1 << 17  # counting a wider range misses the cache too often
_UNSORTED = buffers.frozen(np.empty(0, np.int64))


def sort_order(columns: Sequence[pa.Array], descending: Sequence[bool]) -> Array:
    order = None
    for column, reverse in reversed(list(zip(columns, descending, strict=True))):
        for words in _ordered_words(column):
            order = radix_order(words, order, reverse)
    assert order is not None
    return order


def radix_order(words: Array, order: Array | None = None, reverse: bool = False) -> Array:
    """`order` (by default the rows as they come), sorted stably by these int64 or uint64 words.

    Words of a small range are counted. Otherwise a digit is as wide as leaves room for a row's place beside it. Sorting
    such words is stable, and NumPy does it with vector instructions.
    """
    sign, words = _SIGN if words.dtype == np.uint64 else 0, buffers.frozen(words.view(np.int64))
    rows, order = len(words), _UNSORTED if order is None else buffers.frozen(order)
    low, high = number_slots.bounds(words, buffers.byte_view(None), sign, 2**63 - 1, -(2**63))
    flip, lowest, place_bits = -reverse ^ sign, ~high if reverse else low, rows.bit_length()
    if 0 < high - low < min(4 * rows, _COUNTED):
        out = buffers.allocate(rows, np.int64)
        _by_counting(words, order, flip, lowest, buffers.zeros(high - low + 2, np.int64), out)
        return out
    for shift in range(0, max(0, high - low).bit_length(), 64 - place_bits):
        _pack(words, order, flip, lowest, shift, place_bits, packed := buffers.allocate(rows, np.uint64))
        packed.sort()
        _unpack(packed.view(np.int64), place_bits, order)
        order = buffers.frozen(packed.view(np.int64))
    return order if len(order) else np.arange(rows)


@scalar
def _row(words: Array, order: Array, place: int) -> int:
    """An empty `order` is the rows as they come."""
    if len(order) == 0:
        return uint64(place)
    prefetch(words, order[uint64(min(place + number_slots.AHEAD, len(order) - 1))])
    return uint64(order[place])


@kernel
def _pack(words: Array, order: Array, flip: int, lowest: int, shift: int, place_bits: int, out: Array) -> None:
    for i in range(len(out)):
        digits = uint64((words[_row(words, order, i)] ^ flip) - lowest) >> uint64(shift)
        out[i] = digits << uint64(place_bits) | uint64(i)


@kernel
def _unpack(packed: Array, place_bits: int, order: Array) -> None:
    for i in range(len(packed)):
        place = packed[i] & (1 << place_bits) - 1
        packed[i] = order[uint64(place)] if len(order) else place


@kernel
def _by_counting(words: Array, order: Array, flip: int, lowest: int, starts: Array, out: Array) -> None:
    for i in range(len(out)):
        starts[uint64((words[i] ^ flip) - lowest + 1)] += 1
    for digit in range(1, len(starts)):
        starts[digit] += starts[digit - 1]
    for i in range(len(out)):
        row = _row(words, order, i)
        digit = uint64((words[row] ^ flip) - lowest)
        out[uint64(starts[digit])] = row
        starts[digit] += 1


def _ordered_words(array: pa.Array) -> list[Array]:
    """Words that sort as the values do, the least significant first."""
    if buffers.is_text(array):
        offsets, data = buffers.text(array)
        lengths = np.diff(offsets)
        if lengths.max(initial=0) > 8:
            return [buffers.words(pc.rank(array, tiebreaker="dense"))]
        words = np.empty(len(array), np.int64)
        string_slots.string_words(offsets, data, words)
        return [lengths, words.view(np.uint64).byteswap()]
    bits = hashes.key_words(array)
    if pa.types.is_floating(array.type):
        return [keys_of(bits)]
    return [bits.view(np.uint64) if array.type == pa.uint64() else bits]
