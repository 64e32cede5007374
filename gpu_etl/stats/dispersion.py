"""Telling a sample of the fitted rows from a fresh draw, where every key is too common to go missing or be new.

A key's count and mean target differ between two independent draws by a known amount of noise, however much signal the
key has. Drift and bursts only add to it. A sample shares its noise with the fit, so it differs by less: for a share f
of the fitted rows, by (1 - f) / (1 + f) of that variance, or by 1 / (1 + f) if it is drawn with replacement.

Fresh rows can follow the fit closely in one respect. A split within each user does in its counts, and a fixed number
of negatives for each click does in its targets. So only rows that do in both, and as closely as a sample, are taken
for one.
"""

import math
from typing import NamedTuple

import numpy as np

LEAST_KEYS = 50
LEAST_KEY_ROWS = 8  # fitted ones. A threshold on rare keys distorts the noise of smaller counts
STANDARD_ERRORS = 3  # for each of two independent tests, which fresh rows both fail about once in 100,000 tries
LEAST_SHORTFALL = 0.1  # of the variance. With very many keys, a slight flaw in the model would count as evidence
_TOO_CLOSE = 0.5  # of a sample's variance. Rows that differ by less are regular by design


class KeyCounts(NamedTuple):
    """The rows of each key, and the sum of their targets if they have any."""

    rows: np.ndarray
    sums: np.ndarray | None
    variances: np.ndarray | None = None  # estimates for the targets within each key, or NaN


class _Dispersion(NamedTuple):
    """The variance between two sets of rows, as a share of that between independent draws."""

    ratio: float
    standard_error: float

    def suits_a_sample(self, expected: float) -> bool:
        """Tell whether the ratio is clearly below that of fresh rows, and not far below a sample's `expected` one."""
        shortfall = max(LEAST_SHORTFALL, STANDARD_ERRORS * self.standard_error)
        return _TOO_CLOSE * expected <= self.ratio <= 1 - shortfall


def is_sample(fitted: KeyCounts, given: KeyCounts) -> bool:
    """Tell whether the given counts and targets both lie as close to the fitted ones as those of a sample would."""
    if fitted.sums is None or fitted.variances is None or given.sums is None:
        return False
    if given.rows[fitted.rows == 0].any():
        return False
    is_common = fitted.rows >= LEAST_KEY_ROWS
    has_means = is_common & (given.rows > 0) & np.isfinite(fitted.variances)
    if np.count_nonzero(has_means) < LEAST_KEYS:
        return False

    share = float(given.rows[is_common].sum() / fitted.rows[is_common].sum())
    has_repeats = bool(np.any(given.rows > fitted.rows))
    expected = (1 if has_repeats else 1 - share) / (1 + share)

    before = fitted.rows[is_common]
    now = given.rows[is_common]
    count_noise = (now - share * before) ** 2 / (before + now)
    counts = _compare(count_noise, np.full(len(before), share))

    before = fitted.rows[has_means]
    now = given.rows[has_means]
    differences = given.sums[has_means] / now - fitted.sums[has_means] / before
    targets = _compare(differences**2 / (1 / now + 1 / before), fitted.variances[has_means])
    return counts.suits_a_sample(expected) and targets.suits_a_sample(expected)


def _compare(observed: np.ndarray, independent: np.ndarray) -> _Dispersion:
    """Compare each key's squared difference with what independent draws give on average.

    The error is taken from the keys themselves, so it holds for skewed targets and for unequal variances too.
    """
    scale = float(independent.mean())
    if not 0 < scale < math.inf:
        return _Dispersion(math.inf, 0)
    error = float(np.std((observed - independent) / scale)) / math.sqrt(len(observed))
    return _Dispersion(float(observed.mean()) / scale, error)
