"""Stable sorting by several columns: a radix sort on each, from the last column to the first."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from llvmlite.binding import get_host_cpu_name
from numba import int64, uint64

from gpu_etl.engines.cpu import buffers, hashes, number_slots, string_slots
from gpu_etl.engines.cpu.buffers import Array
from gpu_etl.engines.cpu.intrinsics import bit_length, prefetch, wide_vectors
from gpu_etl.engines.histogram import keys_of
from gpu_etl.engines.jit import kernel, scalar
from gpu_etl.engines.portable import SIGN

_COUNTED = 1 << 17  # the widest range for a counting sort, beyond which it misses the cache too often
# NumPy's vector sort beats `_sort` on Intel's processors, but on AMD's Zen 4 it takes several times as long.
IS_ZEN = get_host_cpu_name().startswith("znver")
_RADIX_BITS = 11
_FEW = 32  # a run of up to so many words is sorted by insertion
_UNSORTED = buffers.frozen(np.empty(0, np.int64))


def sort_order(columns: Sequence[pa.Array], descending: Sequence[bool]) -> Array:
    """Give the row ids in stable sorted order. The columns hold no nulls."""
    order = None
    for column, reverse in reversed(list(zip(columns, descending, strict=True))):
        for words in _ordered_words(column):
            order = radix_order(words, order, reverse)
    assert order is not None
    return order


def radix_order(words: Array, order: Array | None = None, reverse: bool = False) -> Array:
    """Sort the row ids in `order` (by default all, as they come) stably by these int64 or uint64 words.

    Words of a small range are counted. Otherwise a digit is as wide as leaves room for a row's offset beside it, in the
    lowest `place_bits` bits, which makes any sort of such words stable.
    """
    sign = SIGN if words.dtype == np.uint64 else 0
    words = buffers.frozen(words.view(np.int64))
    rows = len(words)
    order = _UNSORTED if order is None else buffers.frozen(order)
    low, high = number_slots.bounds(words, buffers.byte_view(None), sign, 2**63 - 1, -(2**63))
    # `(word ^ flip) - lowest` counts up from 0 in the wanted order.
    flip = -reverse ^ sign
    lowest = ~high if reverse else low
    place_bits = rows.bit_length()
    if 0 < high - low < min(4 * rows, _COUNTED):
        out = buffers.allocate(rows, np.int64)
        _by_counting(words, order, flip, lowest, buffers.zeros(high - low + 2, np.int64), out)
        return out
    for shift in range(0, max(0, high - low).bit_length(), 64 - place_bits):
        packed = buffers.allocate(rows, np.uint64)
        _pack(words, order, flip, lowest, shift, place_bits, packed)
        if IS_ZEN:
            ends = np.empty(1 << _RADIX_BITS, np.int64)
            pending = np.empty(2 * (rows // _FEW + 1), np.int64)
            _sort(packed, place_bits, buffers.allocate(rows, np.uint64), ends, pending)
        else:
            packed.sort()
        _unpack(packed.view(np.int64), place_bits, order)
        order = buffers.frozen(packed.view(np.int64))
    return order if len(order) else np.arange(rows)


@scalar
def _row(words: Array, order: Array, place: int) -> int:
    """Give the row id at this offset of `order`, and prefetch a later row's word. An empty `order` is the identity."""
    if len(order) == 0:
        return uint64(place)
    prefetch(words, order[uint64(min(place + number_slots.AHEAD, len(order) - 1))])
    return uint64(order[place])


@kernel
def _pack(words: Array, order: Array, flip: int, lowest: int, shift: int, place_bits: int, out: Array) -> None:
    """Fill `out` with each row's digit from bit `shift` up, above its offset in `order` in the low `place_bits`."""
    for i in range(len(out)):
        digits = uint64((words[_row(words, order, i)] ^ flip) - lowest) >> uint64(shift)
        out[i] = digits << uint64(place_bits) | uint64(i)


@kernel
def _sort(words: Array, place_bits: int, spare: Array, ends: Array, pending: Array) -> None:
    """Radix-sort packed words in place, from the highest digit down, so that all passes but the first stay in cache.

    The offsets in their low `place_bits` start in order, and so need no sorting.

    `pending` is a stack of the runs that are left. They do not overlap, and each is longer than _FEW.
    """
    pending[0], pending[1], depth = 0, len(words), 2
    while depth:
        depth -= 2
        start, stop = pending[depth], pending[depth + 1]
        run = words[start:stop]
        buckets = _distribute(run, place_bits, spare[: len(run)], ends)
        first = settled = 0
        for bucket in range(buckets):
            if ends[bucket] - first > _FEW:
                _insert(run[settled:first])
                pending[depth], pending[depth + 1] = start + first, start + ends[bucket]
                depth = depth + 2
                settled = ends[bucket]
            first = ends[bucket]
        _insert(run[settled:first])


@scalar
def _distribute(run: Array, place_bits: int, spare: Array, ends: Array) -> int:
    """Order a run stably by the highest digit that varies, leaving each bucket's end in `ends`.

    Returns how many buckets are left to sort, which may be 0.
    """
    wide_vectors()
    low, high = ~uint64(0), uint64(0)
    for i in range(len(run)):
        low, high, spare[i] = min(low, run[i]), max(high, run[i]), run[i]
    low = low >> uint64(place_bits) << uint64(place_bits)
    top = bit_length(high - low)
    if top <= place_bits:
        return 0
    shift = uint64(max(place_bits, top - min(_RADIX_BITS, bit_length(uint64(len(run))))))
    buckets = int64(high - low >> shift) + 1
    total = 0
    ends[:buckets] = 0
    for i in range(len(run)):
        ends[spare[i] - low >> shift] += 1
    for bucket in range(buckets):
        ends[bucket], total = total, total + ends[bucket]
    for i in range(len(run)):
        word = spare[i]
        at = ends[word - low >> shift]
        run[uint64(at)], ends[word - low >> shift] = word, at + 1
    return buckets if shift > uint64(place_bits) else 0


@scalar
def _insert(run: Array) -> None:
    """Sort a short or nearly sorted run in place, by insertion."""
    for i in range(1, len(run)):
        word = run[uint64(i)]
        at = uint64(i)
        while at and run[at - uint64(1)] > word:
            run[at] = run[at - uint64(1)]
            at -= uint64(1)
        run[at] = word


@kernel
def _unpack(packed: Array, place_bits: int, order: Array) -> None:
    """Replace each packed word by the row id that its low bits point to in `order`."""
    for i in range(len(packed)):
        place = packed[i] & (1 << place_bits) - 1
        packed[i] = order[uint64(place)] if len(order) else place


@kernel
def _by_counting(words: Array, order: Array, flip: int, lowest: int, starts: Array, out: Array) -> None:
    """Counting-sort the row ids into `out`. `starts` begins as zeros, one more than there are possible digits."""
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
    """Give arrays of words that together sort as the values do, the least significant first."""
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
