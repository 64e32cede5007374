"""Telling from counts by key whether some rows overlap with the fitted rows, or are a fresh draw.

Fresh rows bring keys that the fit never saw, about as often as the fit saw a key only once (Good and Turing). They have
more rows of some keys than the fit had, and fewer of others. A sample of the fitted rows has no new key and never more
rows of one, and data that contains the fitted rows never has fewer.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gpu_etl.stats.chance import is_far_below

LEAST_SHARE = 0.005  # of the keys. A sign that is expected of fewer is too easily missing from very regular data
_EXACT_ROWS = 60  # beyond these, the normal distribution stands in for the binomial


class KeyCounts(NamedTuple):
    """The rows of each key, and the sum of their targets if they have any."""

    rows: np.ndarray
    sums: np.ndarray | None


class _Sign(NamedTuple):
    """How often a sign of fresh rows was seen, and how often a fresh draw would show it."""

    observed: float
    expected: float


def overlaps(pairs: Sequence[tuple[KeyCounts, KeyCounts]]) -> bool:
    """Tell whether some sign of fresh rows is missing. A pair has the fitted and the given counts of the same keys."""
    keys = sum(np.count_nonzero(given.rows) for _, given in pairs)
    for signs in zip(*(_signs(fitted, given) for fitted, given in pairs), strict=True):
        observed = sum(sign.observed for sign in signs)
        expected = sum(sign.expected for sign in signs)
        if expected >= LEAST_SHARE * keys and is_far_below(observed, expected):
            return True
    return False


def _signs(fitted: KeyCounts, given: KeyCounts) -> list[_Sign]:
    """Measure three signs: rows of unseen keys, keys with more rows than in the fit, and keys with fewer."""
    before, now, changed = fitted.rows, given.rows, 0
    if _is_binary(fitted) and _is_binary(given):
        before, now = _by_class(fitted), _by_class(given)
    elif fitted.sums is not None and given.sums is not None:
        # As many rows as in the fit, with another sum, are not the same rows.
        changed = int(np.count_nonzero((before == now) & (fitted.sums != given.sums)))
    fitted_rows, given_rows = int(before.sum()), int(now.sum())
    share = given_rows / (fitted_rows + given_rows)
    single_share = np.count_nonzero(before == 1) / fitted_rows
    return [
        _Sign(int(now[before == 0].sum()) + changed, float(single_share * given_rows)),
        _Sign(int(np.count_nonzero(now > before)) + changed, _expected_majorities(before + now, share)),
        _Sign(int(np.count_nonzero(now < before)) + changed, _expected_majorities(before + now, 1 - share)),
    ]


def _is_binary(counts: KeyCounts) -> bool:
    sums = counts.sums
    return sums is not None and bool(np.all((sums >= 0) & (sums <= counts.rows) & (sums == np.floor(sums))))


def _by_class(counts: KeyCounts) -> np.ndarray:
    """Count the positive and the negative rows of each key as two keys."""
    assert counts.sums is not None
    positive = counts.sums.astype(np.int64)
    return np.concatenate([positive, counts.rows - positive])


def _expected_majorities(totals: np.ndarray, share: float) -> float:
    """Give the number of keys in which one side has most rows, if each row falls to it with the chance `share`."""
    sizes, keys = np.unique(totals, return_counts=True)
    return sum(int(count) * _majority_chance(int(rows), share) for rows, count in zip(sizes, keys, strict=True))


def _majority_chance(rows: int, share: float) -> float:
    least = rows // 2 + 1
    if rows <= _EXACT_ROWS:
        return sum(math.comb(rows, n) * share**n * (1 - share) ** (rows - n) for n in range(least, rows + 1))
    spread = math.sqrt(2 * rows * share * (1 - share))
    return math.erfc((least - 0.5 - rows * share) / spread) / 2
