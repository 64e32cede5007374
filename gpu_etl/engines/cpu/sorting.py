"""Stable sorting by several columns: a radix sort on each, from the last column to the first."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpu_etl.engines.cpu import buffers, hashes, string_slots
from gpu_etl.engines.cpu.buffers import Array

_SIGN = np.uint64(1 << 63)


def sort_order(columns: Sequence[pa.Array], descending: Sequence[bool]) -> Array:
    order = None
    for column, reverse in reversed(list(zip(columns, descending, strict=True))):
        for words in _ordered_words(column):
            order = radix_order(~words if reverse else words, order)
    assert order is not None
    return order


def radix_order(words: Array, order: Array | None = None) -> Array:
    """`order` (by default the rows as they come), sorted stably by these uint64 words.

    A digit is as wide as leaves room for a row's place beside it. Sorting such words is stable, and NumPy does it with
    vector instructions.
    """
    if len(words) == 0:
        return np.arange(0)
    places, place_bits = np.arange(len(words), dtype=np.uint64), len(words).bit_length()
    lowest = words.min()
    for shift in range(0, int(words.max() - lowest).bit_length(), 64 - place_bits):
        packed = words - lowest if order is None else words.take(order)
        if order is not None:
            packed -= lowest
        if shift:
            packed >>= shift
        packed <<= place_bits
        packed |= places
        packed.sort()
        packed &= (1 << place_bits) - 1
        order = packed.view(np.int64) if order is None else order.take(packed.view(np.int64))
    return places.view(np.int64) if order is None else order


def _ordered_words(array: pa.Array) -> list[Array]:
    """uint64 words that sort as the values do, the least significant first."""
    if buffers.is_text(array):
        offsets, data = buffers.text(array)
        lengths = np.diff(offsets).view(np.uint64)
        if lengths.max(initial=0) > 8:
            return [buffers.values(pc.rank(array, tiebreaker="dense"))]
        words = np.empty(len(array), np.int64)
        string_slots.string_words(offsets, data, words)
        return [lengths, words.view(np.uint64).byteswap()]
    bits = hashes.key_words(array).view(np.uint64)
    if pa.types.is_floating(array.type):
        return [np.where(bits & _SIGN, ~bits, bits | _SIGN)]
    return [bits if array.type == pa.uint64() else bits ^ _SIGN]
