"""A histogram that needs no range beforehand, and comes out the same however the values are shared out.

A value's key is its float64's bits, in numeric order. A bin is a key without its lowest `shift` bits, and `shift` is
the least that leaves no more than MOST_BINS in use. So bins are narrow near zero, and wide in a long tail.
"""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

MOST_BINS = 256
MAGNITUDE = 2**63 - 1
_CODEC = pa.Codec("lz4_raw")
Integers = NDArray[np.int64]


def keys_of(bits: Any) -> Any:
    """From int64 arrays of floats' bits to their keys, and back."""
    return bits ^ ((bits >> 63) & MAGNITUDE)


def _none() -> Integers:
    return np.empty(0, np.int64)


@dataclass(eq=False)
class Histogram:
    shift: int = 0
    bins: Integers = field(default_factory=_none)  # rising
    counts: Integers = field(default_factory=_none)

    @classmethod
    def of(cls, shift: int, bins: Integers, counts: Integers) -> "Histogram":
        """From any number of bins, in any order, and with repeats."""
        order = np.argsort(bins, kind="stable")
        bins, more = bins[order], 0
        if len(bins) > MOST_BINS:  # neighbours stay apart until the highest bit in which they differ goes
            gaps = (bins[1:] ^ bins[:-1]).view(np.uint64)
            more = int(np.partition(gaps, -MOST_BINS)[-MOST_BINS]).bit_length()
        return cls(shift, bins, counts[order]).coarsened(shift + more)

    def coarsened(self, shift: int) -> "Histogram":
        bins = self.bins >> (shift - self.shift)
        starts = np.flatnonzero(np.concatenate([[True], bins[1:] != bins[:-1]])[: len(bins)])
        return Histogram(shift, bins[starts], np.add.reduceat(self.counts, starts))

    @classmethod
    def total(cls, parts: Sequence["Histogram"]) -> "Histogram":
        shift = max(own.shift for own in parts)
        bins = np.concatenate([own.bins >> (shift - own.shift) for own in parts])
        return cls.of(shift, bins, np.concatenate([own.counts for own in parts]))

    def edges(self) -> tuple[list[float], list[float]]:
        """The lowest and the highest finite value that each bin can hold."""
        most = int(np.float64(sys.float_info.max).view(np.int64))
        ends = self.bins << self.shift, (self.bins << self.shift) + ((1 << self.shift) - 1)
        low, high = (keys_of(np.clip(keys, -most - 1, most)).view(np.float64).tolist() for keys in ends)
        return low, high

    def __getstate__(self) -> tuple[int, int, bytes]:
        """Small, since a job's client holds those of every task."""
        numbers = np.concatenate([self.bins[:1], self.bins[1:] - self.bins[:-1], self.counts])
        return self.shift, numbers.nbytes, _CODEC.compress(numbers, asbytes=True)

    def __setstate__(self, state: tuple[int, int, bytes]) -> None:
        steps, self.counts = np.frombuffer(_CODEC.decompress(state[2], state[1], asbytes=True), np.int64).reshape(2, -1)
        self.shift, self.bins = state[0], np.cumsum(steps)
