"""A small sample of the rows that a workflow has absorbed, by which they are found again among new ones.

The sample is the smallest row hashes, repeats included. It does not depend on the order of the rows or on their
partitions, and the samples of two datasets hold the same rows wherever both have them.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gpu_etl.engines import host_engine
from gpu_etl.engines.base import Engine, Integers
from gpu_etl.stats.base import BatchOrigin, Totals
from gpu_etl.stats.chance import EVIDENCE
from gpu_etl.stats.content import Content, DigestAccumulator

SAMPLE_ROWS = 512
LEAST_DISTINCT = 0.8  # the share of the rows that occur once. Where it is lower, rows recur by chance
LEAST_CONTAINED = 50  # sampled rows that must all recur, to show that the absorbed rows are all there
LEAST_RUN = 10  # sampled rows on each side of the end of an overlap
_HASH = "hash "
_POSITION = "position "
_LOWEST = -(2**63)
_HIGHEST = 2**63 - 1


@dataclass(frozen=True)
class SampledContent(Content):
    """Digests of each file, and `hash h` for the number of sampled rows that have the hash h."""

    def accumulator(self, engine: Engine) -> DigestAccumulator:
        return _Sampler(engine, self)

    def merge(self, a: Totals, b: Totals) -> Totals:
        return with_sample(super().merge(a, b), sample_of(a) + sample_of(b))


@dataclass(frozen=True)
class Positions(Content):
    """Where sampled rows lie: the total `position h` for each row hash h up to `highest` that occurs once."""

    needs_rows = True

    highest: int = _LOWEST

    def accumulator(self, engine: Engine) -> DigestAccumulator:
        return _Locator(engine, self)


def sample_of(totals: Totals) -> Counter[int]:
    """Give the number of sampled rows by their hash. A workflow that an earlier release saved has none."""
    return Counter({int(name.removeprefix(_HASH)): int(n) for name, n in totals.items() if name.startswith(_HASH)})


def with_sample(totals: Totals, rows: Counter[int]) -> Totals:
    """Replace the sample in some totals by that of these rows."""
    sample = Counter(sorted(rows.elements())[:SAMPLE_ROWS])
    others = {name: number for name, number in totals.items() if not name.startswith(_HASH)}
    return others | {f"{_HASH}{row_hash}": count for row_hash, count in sample.items()}


class Comparison(NamedTuple):
    """The distinct hashes of two samples, up to the `highest` that both cover in full."""

    absorbed: set[int]
    given: set[int]
    highest: int

    @classmethod
    def of(cls, absorbed: Counter[int], given: Counter[int]) -> "Comparison | None":
        """Compare two samples, or give None if either has so many equal rows that a recurring one says nothing."""
        samples = absorbed, given
        if not all(map(_is_mostly_distinct, samples)):
            return None
        highest = min(max(sample) - 1 if sample.total() == SAMPLE_ROWS else _HIGHEST for sample in samples)
        single = {row_hash for row_hash, count in given.items() if row_hash <= highest and count == 1}
        repeated = given.keys() - single
        return cls({row_hash for row_hash in absorbed if row_hash <= highest} - repeated, single, highest)

    @property
    def has_all_absorbed(self) -> bool:
        """Whether every absorbed row of the sample recurs, and they are enough to go by."""
        return len(self.absorbed) >= LEAST_CONTAINED and self.absorbed <= self.given

    @property
    def has_some_absorbed(self) -> bool:
        """Whether enough of the given rows are absorbed ones, and enough are not, to look for an overlap."""
        return min(len(self.given & self.absorbed), len(self.given - self.absorbed)) >= LEAST_RUN

    def overlaps_at_an_end(self, positions: Totals) -> bool:
        """Tell whether the absorbed rows stand together at the start or the end, by the totals of `Positions`.

        Rows that recur all through the data are no overlap: a table with a row a day for each user has those too.
        """
        row_ids = {row_hash: positions[f"{_POSITION}{row_hash}"] for row_hash in self.given}
        is_absorbed = [row_hash in self.absorbed for row_hash in sorted(row_ids, key=row_ids.__getitem__)]
        return _starts_with_run(is_absorbed) or _starts_with_run(is_absorbed[::-1])


def _is_mostly_distinct(sample: Counter[int]) -> bool:
    return bool(sample) and list(sample.values()).count(1) >= LEAST_DISTINCT * sample.total()


def _starts_with_run(is_absorbed: Sequence[bool]) -> bool:
    """Tell whether absorbed rows lead, for longer than chance would have them, and few of the others are absorbed."""
    run = is_absorbed.index(False)
    absorbed = sum(is_absorbed)
    rows = len(is_absorbed)
    if run < LEAST_RUN or absorbed - run > (1 - LEAST_DISTINCT) * (rows - run):
        return False
    return math.log(math.comb(rows, run)) - math.log(math.comb(absorbed, run)) >= EVIDENCE


def _on_host(engine: Engine, words: Integers) -> np.ndarray:
    return host_engine().words(engine.to_arrow(engine.from_words(words, "int64")))


class _Sampler(DigestAccumulator):
    """The accumulator of SampledContent. Beside the digests, it keeps the smallest hashes that it has seen."""

    def __init__(self, engine: Engine, statistic: Content) -> None:
        super().__init__(engine, statistic)
        self._smallest = np.empty(0, np.int64)

    def add_hashes(self, hashes: Integers, origin: BatchOrigin) -> None:
        candidates = self._candidates(hashes)
        super().add_hashes(hashes, origin)
        merged = np.sort(np.concatenate([self._smallest, candidates]))
        self._smallest = merged[:SAMPLE_ROWS]
        changes = Counter(candidates.tolist())
        changes.subtract(merged[SAMPLE_ROWS:].tolist())
        for row_hash, change in changes.items():
            name = f"{_HASH}{row_hash}"
            count = self.totals.pop(name, 0) + change
            if count:
                self.totals[name] = count

    def _candidates(self, hashes: Integers) -> np.ndarray:
        """Give the hashes that may enter the sample. Once it is full, that takes one comparison a row."""
        if len(self._smallest) == SAMPLE_ROWS:
            found = self._below(hashes, int(self._smallest[-1]))
        else:
            # Hashes are uniform, so unless rows repeat, twice as many as are needed lie below this.
            guess = min(_HIGHEST, _LOWEST + 2**64 * 2 * SAMPLE_ROWS // max(1, len(hashes)))
            found = self._below(hashes, guess)
            if len(found) < SAMPLE_ROWS:
                found = hashes
        if len(found) > SAMPLE_ROWS:  # no more than these leave the device
            order = self.engine.sort_order([self.engine.from_words(found, "int64")], descending=[False])
            found = found[self.engine.words(order[:SAMPLE_ROWS])]
        return _on_host(self.engine, found)

    def _below(self, hashes: Integers, limit: int) -> Integers:
        return hashes[self.engine.arrays.flatnonzero(hashes < limit)]


class _Locator(DigestAccumulator):
    """The accumulator of Positions."""

    def __init__(self, engine: Engine, statistic: Positions) -> None:
        super().__init__(engine, statistic)
        self._highest = statistic.highest

    def add_hashes(self, hashes: Integers, origin: BatchOrigin) -> None:
        on_host = _on_host(self.engine, hashes)
        for row in np.flatnonzero(on_host <= self._highest).tolist():
            self.totals[f"{_POSITION}{on_host[row]}"] = origin.position + row
