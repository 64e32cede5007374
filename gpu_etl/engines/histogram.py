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
    """Turn the int64 bits of floats into keys that sort as the floats do. It is its own inverse."""
    return bits ^ ((bits >> 63) & MAGNITUDE)


def _none() -> Integers:
    return np.empty(0, np.int64)


@dataclass(eq=False)
class Histogram:
    """The count of each bin that is in use. A bin is a key shifted right by `shift`."""

    shift: int = 0
    bins: Integers = field(default_factory=_none)  # rising
    counts: Integers = field(default_factory=_none)

    @classmethod
    def of(cls, shift: int, bins: Integers, counts: Integers) -> "Histogram":
        """Make a histogram from any number of bins, in any order and with repeats, coarsening them as needed."""
        order = np.argsort(bins, kind="stable")
        bins = bins[order]
        more = 0  # further bits to drop
        if len(bins) > MOST_BINS:  # neighbours stay apart until the highest bit in which they differ goes
            gaps = (bins[1:] ^ bins[:-1]).view(np.uint64)
            more = int(np.partition(gaps, -MOST_BINS)[-MOST_BINS]).bit_length()
        return cls(shift, bins, counts[order]).coarsened(shift + more)

    def coarsened(self, shift: int) -> "Histogram":
        """Merge the bins that become one at this shift, which is no less than the present one."""
        bins = self.bins >> (shift - self.shift)
        starts = np.flatnonzero(np.concatenate([[True], bins[1:] != bins[:-1]])[: len(bins)])
        return Histogram(shift, bins[starts], np.add.reduceat(self.counts, starts))

    @classmethod
    def total(cls, parts: Sequence["Histogram"]) -> "Histogram":
        """Add histograms up."""
        shift = max(own.shift for own in parts)
        bins = np.concatenate([own.bins >> (shift - own.shift) for own in parts])
        return cls.of(shift, bins, np.concatenate([own.counts for own in parts]))

    def edges(self) -> tuple[list[float], list[float]]:
        """Give the lowest and the highest finite value that each bin can hold."""
        most = int(np.float64(sys.float_info.max).view(np.int64))
        ends = self.bins << self.shift, (self.bins << self.shift) + ((1 << self.shift) - 1)
        low, high = (keys_of(np.clip(keys, -most - 1, most)).view(np.float64).tolist() for keys in ends)
        return low, high

    def __getstate__(self) -> tuple[int, int, bytes]:
        """Pickle as compressed differences, since a job's client holds the histograms of every task."""
        numbers = np.concatenate([self.bins[:1], self.bins[1:] - self.bins[:-1], self.counts])
        return self.shift, numbers.nbytes, _CODEC.compress(numbers, asbytes=True)

    def __setstate__(self, state: tuple[int, int, bytes]) -> None:
        self.shift, nbytes, compressed = state
        numbers = np.frombuffer(_CODEC.decompress(compressed, nbytes, asbytes=True), np.int64)
        steps, self.counts = numbers.reshape(2, -1)
        self.bins = np.cumsum(steps)
