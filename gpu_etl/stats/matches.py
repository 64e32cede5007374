"""How many rows find their key in a joined table."""

from dataclasses import dataclass

from gpu_etl.engines.base import Column, Compute, Engine, Frame
from gpu_etl.engines.portable import hash_buckets
from gpu_etl.stats.base import BatchOrigin, Statistic, Totals
from gpu_etl.stats.table import Matching

MISSED_KEYS = "missed keys"
_MISSED_KEY_BITS = 48  # the size of the bit set


@dataclass(frozen=True)
class Matches(Statistic):
    """Counts the `rows`, those `matched`, and those `added` by keys that the table repeats.

    `missed keys` is a bit set of the hashes of the keys with no match, which tells a few such keys from many.
    """

    kind = "matches"

    join: Matching

    @property
    def matching(self) -> Matching:
        return self.join

    @property
    def joint(self) -> Compute:
        return self._count

    def _count(self, engine: Engine, matches: Column, *keys: Column) -> Totals:
        """Give the totals of one batch of keys."""
        counts = engine.words(matches)
        hashes = engine.words(hash_buckets(engine, keys, _MISSED_KEY_BITS))[counts == 0]
        missed_hashes = engine.to_arrow(engine.from_words(hashes, "int8")).unique().to_pylist()
        missed = sum(1 << bit for bit in missed_hashes)
        matched = len(counts) - len(hashes)
        return {"rows": len(counts), "matched": matched, "added": int(counts.sum()) - matched, MISSED_KEYS: missed}

    def accumulator(self, engine: Engine) -> "_Counts":
        return _Counts(self)

    def merge(self, a: Totals, b: Totals) -> Totals:
        return super().merge(a, b) | {MISSED_KEYS: int(a.get(MISSED_KEYS, 0)) | int(b.get(MISSED_KEYS, 0))}


def match_rate(totals: Totals) -> float | None:
    """Give the share of the rows that matched, or None if there were no rows."""
    return float(totals["matched"] / totals["rows"]) if totals["rows"] else None


class _Counts:
    """The accumulator of Matches. It is handed totals, and only merges them."""

    nbytes = 0

    def __init__(self, statistic: Matches) -> None:
        self._statistic = statistic
        self.totals: Totals = {"rows": 0, "matched": 0, "added": 0}

    def add(self, counted: Totals, origin: BatchOrigin) -> None:
        self.totals = self._statistic.merge(self.totals, counted)

    def flush(self) -> list[Frame]:
        return []
