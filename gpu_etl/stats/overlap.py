"""Telling from counts by key whether some rows overlap with the fitted rows, or are a fresh draw.

Fresh rows bring keys that the fit never saw, about as often as the fit saw a key only once (Good and Turing). They
bring known keys other targets, and have more rows of some keys than the fit had, and fewer of others. A sample of the
fitted rows shows nothing new and never has more rows of a key. Data that contains the fitted rows never has fewer.
Where no key is rare, those signs are too faint, and `dispersion.py` looks at the noise in the counts instead.
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from gpu_etl.stats.chance import SHORTFALL, is_far_below
from gpu_etl.stats.dispersion import LEAST_KEYS, KeyCounts, is_sample

LEAST_SHARE = 0.005  # of the keys. A sign that is expected of fewer is too easily missing from very regular data
LEAST_SIGHTINGS = 5  # for a sign to count as shown
FULL_STRENGTH = 0.75  # of what is expected, from which a sign leaves little room for fitted rows
_EXACT_ROWS = 60  # beyond these, the normal distribution stands in for the binomial


class _Sign(NamedTuple):
    """How often a sign of fresh rows was seen, and how often a fresh draw would show it."""

    observed: float = 0
    expected: float = 0

    def is_missing(self, keys: int) -> bool:
        """Tell whether the sign was expected often enough among so many keys, and was seen far less often."""
        return self.expected >= LEAST_SHARE * keys and is_far_below(self.observed, self.expected)

    def is_shown(self, strength: float) -> bool:
        """Tell whether the sign was seen at least `strength` times as often as expected, and not just a few times."""
        return self.observed >= max(LEAST_SIGHTINGS, strength * self.expected)


def overlaps(pairs: Sequence[tuple[KeyCounts, KeyCounts]]) -> bool:
    """Tell whether some sign of fresh rows is missing. A pair has the fitted and the given counts of the same keys."""
    if any(is_sample(*pair) or _repeats_a_class(*pair) for pair in pairs):
        return True
    keys = sum(int(np.count_nonzero(given.rows)) for _, given in pairs)
    unseen_keys = _total(_unseen_keys(*pair) for pair in pairs)
    other_targets = _total(_other_targets(*pair) for pair in pairs)
    more_rows, fewer_rows = map(_total, zip(*(_other_counts(*pair) for pair in pairs), strict=True))
    # Regular data, such as a row a day for each user, has the fit's counts. Its targets still show that it is fresh.
    if other_targets.is_shown(FULL_STRENGTH):
        return False
    if any(sign.is_missing(keys) for sign in (other_targets, more_rows, fewer_rows)):
        return True
    # Held-out rows are often cut down to the known keys, and are fresh all the same.
    has_targets = pairs[0][1].sums is not None
    is_fresh = (other_targets if has_targets else more_rows).is_shown(1 / SHORTFALL)
    return unseen_keys.is_missing(keys) and not is_fresh


def _repeats_a_class(fitted: KeyCounts, given: KeyCounts) -> bool:
    """Tell whether every key has just its fitted positives, or negatives, as when the other class is sampled down.

    A count that most keys share, such as one positive for each user, says nothing. Nor does a class that is all there
    is to each key, as when the target is an attribute of the key.
    """
    if not (_is_binary(fitted) and _is_binary(given)):
        return False
    before = _by_class(fitted).reshape(2, -1)
    now = _by_class(given).reshape(2, -1)
    is_mixed = np.all(before > 0, axis=0)
    for own_before, own_now in zip(before, now, strict=True):
        if np.array_equal(own_before, own_now):
            keys_by_count = np.unique(own_before[is_mixed], return_counts=True)[1]
            if keys_by_count.sum() - keys_by_count.max(initial=0) >= LEAST_KEYS:
                return True
    return False


def _total(signs: Iterable[_Sign]) -> _Sign:
    return _Sign(*map(sum, zip(*signs, strict=True)))


def _unseen_keys(fitted: KeyCounts, given: KeyCounts) -> _Sign:
    """Count the rows whose keys the fit did not have."""
    single_share = np.count_nonzero(fitted.rows == 1) / fitted.rows.sum()
    return _Sign(int(given.rows[fitted.rows == 0].sum()), float(single_share * given.rows.sum()))


def _other_targets(fitted: KeyCounts, given: KeyCounts) -> _Sign:
    """Count the targets that a known key did not have in the fit."""
    if fitted.sums is None or given.sums is None:
        return _Sign()
    if not (_is_binary(fitted) and _is_binary(given)):
        # As many rows with another sum are other rows. Unless it was 0, at least half of all fresh sums differ.
        is_level = fitted.rows == given.rows
        changed = int(np.count_nonzero(is_level & (fitted.sums != given.sums)))
        return _Sign(changed, int(np.count_nonzero(is_level & (fitted.sums != 0))) / 2)
    before = _by_class(fitted)
    now = _by_class(given)
    key_rows = np.tile(fitted.rows, 2)
    # A class that a key had once, among enough other rows, would have been new to it without that row.
    single_share = np.count_nonzero((before == 1) & (key_rows > _least_rows(fitted))) / fitted.rows.sum()
    is_known = key_rows > 0
    return _Sign(int(now[is_known & (before == 0)].sum()), float(single_share * now[is_known].sum()))


def _other_counts(fitted: KeyCounts, given: KeyCounts) -> tuple[_Sign, _Sign]:
    """Count the keys with more rows than in the fit, and those with fewer.

    If the rows are fresh, each of a key's rows on both sides is a fitted one by the same chance. Rare keys may have
    been taken out of the fit, so only keys with `least` fitted rows count, and the chances are conditional on that.
    """
    before = fitted.rows
    now = given.rows
    changed = 0  # keys with as many rows but another sum of targets, which count as both more and fewer
    least = _least_rows(fitted)
    if _is_binary(fitted) and _is_binary(given):
        before = _by_class(fitted)
        now = _by_class(given)
    else:
        changed = int(_other_targets(fitted, given).observed)
    share = float(before.sum() / (before.sum() + now.sum()))
    before, now = before[before >= least], now[before >= least]
    expected_more = expected_fewer = 0.0
    totals, keys = np.unique(before + now, return_counts=True)
    for rows, count in zip(totals.tolist(), keys.tolist(), strict=True):
        possible = _chance_of_at_least(least, rows, share)
        if possible > 0:
            expected_more += count * (1 - _chance_of_at_least(max(least, (rows + 1) // 2), rows, share) / possible)
            expected_fewer += count * _chance_of_at_least(max(least, rows // 2 + 1), rows, share) / possible
    more = _Sign(int(np.count_nonzero(now > before)) + changed, expected_more)
    fewer = _Sign(int(np.count_nonzero(now < before)) + changed, expected_fewer)
    return more, fewer


def _least_rows(fitted: KeyCounts) -> int:
    """Estimate how many rows a key needed to be in the fit.

    A threshold shows as a cliff at the low end of the counts, with only the odd key, such as null, below it.
    """
    rows = fitted.rows[fitted.rows > 0]
    low = int(np.quantile(rows, 0.02, method="lower"))
    is_cliff = 10 * np.count_nonzero(rows < low) < np.count_nonzero(rows == low)
    return low if is_cliff else 1


def _is_binary(counts: KeyCounts) -> bool:
    """Tell whether every key's sum could be that of targets that are 0 or 1."""
    sums = counts.sums
    return sums is not None and bool(np.all((sums >= 0) & (sums <= counts.rows) & (sums == np.floor(sums))))


def _by_class(counts: KeyCounts) -> np.ndarray:
    """Count the positive and the negative rows of each key as two keys."""
    assert counts.sums is not None
    positive = counts.sums.astype(np.int64)
    return np.concatenate([positive, counts.rows - positive])


def _chance_of_at_least(least: int, rows: int, share: float) -> float:
    """Give the upper tail of the binomial distribution."""
    if rows <= _EXACT_ROWS:
        return sum(math.comb(rows, n) * share**n * (1 - share) ** (rows - n) for n in range(least, rows + 1))
    spread = math.sqrt(2 * rows * share * (1 - share))
    return math.erfc((least - 0.5 - rows * share) / spread) / 2
