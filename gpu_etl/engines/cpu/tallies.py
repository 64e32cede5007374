"""Counting values into a few bins."""

import numpy as np
import pyarrow as pa

from gpu_etl.engines.cpu import buffers
from gpu_etl.engines.cpu.buffers import Array
from gpu_etl.engines.histogram import MAGNITUDE, Histogram
from gpu_etl.engines.jit import kernel

_BITS = 12
_ROOM = 1 << (_BITS - 2)  # of the table: above MOST_BINS, and low enough that probes seldom collide


@kernel
def _count_bins(numbers: Array, valid: Array, start: int, shift: int, bins: Array, counts: Array) -> int:
    """Returns the row at which the table was full, or the end."""
    used = 0
    for row in range(start, len(numbers)):
        if len(valid) and not valid[row]:
            continue
        word = np.float64(np.float64(numbers[row]) + 0.0).view(np.int64)  # the sum makes -0.0 into 0.0
        key = (word ^ ((word >> 63) & MAGNITUDE)) >> shift
        slot = np.uint64(key) * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(64 - _BITS)
        while counts[slot] and bins[slot] != key:
            slot = (slot + np.uint64(1)) & np.uint64((1 << _BITS) - 1)
        if not counts[slot]:
            if used == _ROOM:
                return row
            bins[slot], used = key, used + 1
        counts[slot] += 1
    return len(numbers)


def histogram(column: pa.Array) -> Histogram:
    numbers, valid = buffers.values(column), buffers.validity(column)
    numbers = numbers if numbers.dtype in (np.int32, np.int64, np.float32) else buffers.widened(numbers, np.float64)
    found, row = Histogram(), 0
    while row < len(numbers):
        bins, counts = np.empty(1 << _BITS, np.int64), np.zeros(1 << _BITS, np.int64)
        row = _count_bins(numbers, valid, row, found.shift, bins, counts)
        used = np.flatnonzero(counts != 0)
        found += Histogram(found.shift, bins[used], counts[used])
    return found


@kernel
def _count_ranks(ids: Array, valid: Array, unknown: int, first: int, counts: Array) -> None:
    """Four tallies in turn, so that a run of one id does not wait on one counter."""
    last = counts.shape[1] - 1
    for row in range(len(ids)):
        if not len(valid) or valid[row]:
            own = np.int64(ids[row])
            counts[row & 3, min(max(own - first + 2, np.int64(own >= unknown)), last)] += 1


def count_ranks(ids: pa.Array, unknown: int, first: int, ranks: int) -> list[int]:
    counts = np.zeros((4, ranks + 3), np.int64)
    _count_ranks(buffers.narrow_words(ids), buffers.validity(ids), unknown, first, counts)
    return counts.sum(axis=0)[1:].tolist()
