"""Counting values into bins."""

import numpy as np
import pyarrow as pa
from numba import int64, uint64

from gpu_etl.engines.cpu import buffers, number_slots
from gpu_etl.engines.cpu.buffers import Array
from gpu_etl.engines.cpu.intrinsics import BLOCK, GOLDEN, prefetch, stack_words, wide_vectors
from gpu_etl.engines.histogram import MAGNITUDE, MOST_BINS, Histogram
from gpu_etl.engines.jit import inlined, kernel, scalar

_SLOT_BITS = 11  # room for MOST_BINS and a block, with few collisions


@kernel
def _count_bins(numbers: Array, valid: Array, slots: Array, bins: Array, counts: Array) -> tuple[int, int]:
    """Count numbers into `bins` and `counts`, in no order. `slots` is a hash table that starts as zeros.

    Returns the least shift that leaves at most MOST_BINS, and how many bins there are.
    """
    wide_vectors()
    keys = stack_words()
    shift = 0
    used = 0
    for start in range(0, len(numbers), BLOCK):
        block = numbers[start : start + BLOCK]
        for i in range(len(block)):
            word = np.float64(np.float64(block[i]) + 0.0).view(np.int64)  # the sum makes -0.0 into 0.0
            keys[i] = (word ^ ((word >> 63) & MAGNITUDE)) >> shift
        used += _tally(slots, keys[: len(block)], valid[start : start + BLOCK])
        if used > MOST_BINS:
            number_slots.list_slots(slots, 0, bins, counts)
            more, used = _coarsen(slots, bins[:used], counts[:used])
            shift += more
    return shift, number_slots.list_slots(slots, 0, bins, counts)


@inlined
def _tally(slots: Array, keys: Array, amounts: Array) -> int:
    """Add keys to the table, by their amounts or else 1 each, and return how many were new.

    Nearly all are in their home slots, so here a branch costs little.
    """
    new = 0
    one = uint64(1)
    for i in range(len(keys)):
        key = keys[i]
        amount = int64(amounts[i]) if len(amounts) else 1
        at = uint64(key) * uint64(GOLDEN) >> uint64(64 - _SLOT_BITS) << one
        if slots[at] != key or slots[at + one] == 0:
            at = number_slots.find(slots, at, key)
            slots[at], new = key, new + ((slots[at + one] == 0) & (amount != 0))
        slots[at + one] += amount
    return new


@scalar
def _coarsen(slots: Array, bins: Array, counts: Array) -> tuple[int, int]:
    """Put the bins back with as few bits less as leave MOST_BINS. Returns those bits, and how many bins there are."""
    keys, too_few, enough, tried = stack_words(), 0, 63, 1  # after the first time, one bit is likely to do
    while True:
        slots[:], used = 0, 0
        for start in range(0, len(bins), BLOCK):
            block = bins[start : start + BLOCK]
            for i in range(len(block)):
                keys[i] = block[i] >> tried
            used += _tally(slots, keys[: len(block)], counts[start : start + BLOCK])
        too_few, enough = (tried, enough) if used > MOST_BINS else (too_few, tried)
        if tried == enough == too_few + 1:
            return tried, used
        tried = (too_few + enough + 1) // 2


def histogram(column: pa.Array) -> Histogram:
    """Make the histogram of a column of fixed width."""
    numbers = buffers.values(column)
    valid = buffers.validity(column)
    numbers = numbers if numbers.dtype in (np.int32, np.int64, np.float32) else buffers.widened(numbers, np.float64)
    bins, counts = np.empty((2, MOST_BINS + BLOCK + 1), np.int64)
    shift, used = _count_bins(numbers, valid, buffers.zeros(2 << _SLOT_BITS, np.int64), bins, counts)
    order = bins[:used].argsort()
    return Histogram(shift, bins[order], counts[order])


@kernel
def _count_ranks(ids: Array, valid: Array, unknown: int, first: int, counts: Array) -> None:
    """Count ids by class: null or below `unknown`, unknown, each rank from `first`, and the rest.

    Each class has eight counters in `counts`, used in turn, so that a run of one id does not wait on one of them.
    """
    wide_vectors()
    places = stack_words()
    last = len(counts) // 8 - 1
    for start in range(0, len(ids), BLOCK):
        block = ids[start : start + BLOCK]
        present = valid[start : start + BLOCK]
        for i in range(len(block)):
            places[i] = 8 * min(max(block[i] - first + 2, np.int64(block[i] >= unknown)), last) + (i & 7)
        for i in range(len(present)):
            places[i] = places[i] if present[i] else 0
        for i in range(len(block)):
            counts[np.uint64(places[i])] += 1


def count_ranks(ids: pa.Array, unknown: int, first: int, ranks: int) -> list[int]:
    """Count the ids from `unknown` to below `first`; then each of the `ranks` ids from there; then any higher."""
    counts = np.zeros(8 * (ranks + 3), np.int64)
    _count_ranks(buffers.narrow_words(ids), buffers.validity(ids), unknown, first, counts)
    return counts.reshape(-1, 8).sum(axis=1)[1:].tolist()


@kernel
def _add_to_cells(cells: Array, amounts: Array, totals: Array) -> None:
    """Add each row's amount to the total of its cell. If `amounts` is empty, each is 1."""
    for row in range(len(cells)):
        prefetch(totals, cells[min(row + number_slots.AHEAD, len(cells) - 1)])
        totals[np.uint64(cells[row])] += amounts[row] if len(amounts) else 1


def add_to_cells(totals: Array, cells: Array, amounts: Array | None) -> None:
    """Add amounts to the totals of their cells, as `np.add.at` does. With no amounts, each is 1."""
    _add_to_cells(buffers.frozen(cells), buffers.frozen(cells[:0] if amounts is None else amounts), totals)
