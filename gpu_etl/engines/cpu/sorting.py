"""Stable sorting by several columns: a radix sort on each, from the last column to the first."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numba import uint64

from gpu_etl.engines.cpu import buffers, hashes, slots
from gpu_etl.engines.cpu.buffers import Array
from gpu_etl.engines.jit import kernel

DIGIT_BITS = 11
DIGITS = 1 << DIGIT_BITS
_SIGN = np.uint64(1 << 63)


def sort_order(columns: Sequence[pa.Array], descending: Sequence[bool]) -> Array:
    order = None
    for column, reverse in reversed(list(zip(columns, descending, strict=True))):
        for words in _ordered_words(column):
            order = radix_order(~words if reverse else words, order)
    assert order is not None
    return order


def radix_order(words: Array, order: Array | None = None) -> Array:
    """`order` (by default the rows as they come), sorted stably by these uint64 words."""
    keys, order = (words.copy(), np.arange(len(words))) if order is None else (words[order], order)
    if len(keys) == 0:
        return order
    keys -= keys.min()
    spare_keys, spare_order = buffers.allocate(len(keys), np.uint64), buffers.allocate(len(keys), np.int64)
    for shift in range(0, int(keys.max()).bit_length(), DIGIT_BITS):
        _radix_pass(keys, order, shift, np.zeros(DIGITS, np.int64), spare_keys, spare_order)
        keys, order, spare_keys, spare_order = spare_keys, spare_order, keys, order
    return order


def _ordered_words(array: pa.Array) -> list[Array]:
    """uint64 words that sort as the values do, the least significant first."""
    if buffers.is_text(array):
        offsets, data = buffers.text(array)
        lengths = np.diff(offsets).view(np.uint64)
        if lengths.max(initial=0) > 8:
            return [buffers.values(pc.rank(array, tiebreaker="dense"))]
        words = np.empty(len(array), np.int64)
        slots.string_words(offsets, data, words)
        return [lengths, words.view(np.uint64).byteswap()]
    bits = hashes.key_words(array).view(np.uint64)
    if pa.types.is_floating(array.type):
        return [np.where(bits & _SIGN, ~bits, bits | _SIGN)]
    return [bits if array.type == pa.uint64() else bits ^ _SIGN]


@kernel
def _radix_pass(keys: Array, order: Array, shift: int, places: Array, out_keys: Array, out_order: Array) -> None:
    for i in range(len(keys)):
        places[keys[i] >> uint64(shift) & uint64(DIGITS - 1)] += 1
    total = 0
    for k in range(DIGITS):
        places[k], total = total, total + places[k]
    for i in range(len(keys)):
        digit = keys[i] >> uint64(shift) & uint64(DIGITS - 1)
        out_keys[places[digit]], out_order[places[digit]] = keys[i], order[i]
        places[digit] += 1
