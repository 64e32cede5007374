"""The population stability index (PSI) of a column, against the fitted data."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from gpu_etl.engines.histogram import Histogram
from gpu_etl.stats.profile import Profile

GROUP_SHARE = 0.1
LEAST_COUNT = 20  # a rarer value may be among the commonest by chance


class _Counts(NamedTuple):
    """How many values fall into one bin, or one group of bins."""

    fitted: int
    other: int


def psi(fitted: Profile, other: Profile) -> float | None:
    """Compute the PSI, or None if the profiles cannot be compared. Nulls are left out: they have their own figure."""
    groups = [group for group in _group_values(fitted, other) if group.fitted or group.other]
    total = _add_up(groups)
    if not total.fitted or not total.other:
        return None
    terms = []
    for group in groups:
        # Half a value more in each group keeps an empty one finite.
        old_share = (group.fitted + 0.5) / (total.fitted + len(groups) / 2)
        new_share = (group.other + 0.5) / (total.other + len(groups) / 2)
        terms.append((new_share - old_share) * math.log(new_share / old_share))
    return sum(terms)


def _group_values(fitted: Profile, other: Profile) -> list[_Counts]:
    """Count both profiles' values in the same groups, by the first of ids, numbers and words that both have."""
    if fitted.ids and other.ids:
        top = [_Counts(*pair) for pair in zip(fitted.ids[1:-1], other.ids[1:-1], strict=True)]
        return _group_categories(top, _Counts(sum(fitted.ids), sum(other.ids)))
    if fitted.numbers and other.numbers:
        return _group_numbers(fitted.numbers, other.numbers)
    if fitted.words and other.words:
        words = sorted(fitted.words.items(), key=_by_falling_count)
        top = [_Counts(count, other.words.get(word, 0)) for word, count in words]
        return _group_categories(top, _Counts(sum(fitted.words.values()), sum(other.words.values())))
    return []


def _by_falling_count(item: tuple[str, int]) -> tuple[int, str]:
    word, count = item
    return -count, word


def _add_up(bins: Sequence[_Counts]) -> _Counts:
    return _Counts(sum(counts.fitted for counts in bins), sum(counts.other for counts in bins))


def _merge_into_deciles(bins: Sequence[_Counts], fitted_total: int) -> list[_Counts]:
    """Merge neighbouring bins into groups of about a tenth of the fitted values. A larger bin stands alone."""
    full = fitted_total * GROUP_SHARE
    groups: list[list[_Counts]] = []
    for counts in bins:
        if not groups or counts.fitted >= full or _add_up(groups[-1]).fitted >= full:
            groups.append([])
        groups[-1].append(counts)
    return [_add_up(group) for group in groups]


def _group_categories(top: Sequence[_Counts], total: _Counts) -> list[_Counts]:
    """Group the common values into deciles, and put all the others into one last group."""
    common = [counts for counts in top if counts.fitted >= LEAST_COUNT]
    in_common = _add_up(common)
    rest = _Counts(total.fitted - in_common.fitted, total.other - in_common.other)
    return [*_merge_into_deciles(common, total.fitted), rest]


def _group_numbers(fitted: Histogram, other: Histogram) -> list[_Counts]:
    """Group the fitted range into deciles. What lies below it is a group of its own, and so is what lies above."""
    shift = max(fitted.shift, other.shift)
    old = _count_by_bin(fitted.coarsened(shift))
    new = _count_by_bin(other.coarsened(shift))
    if not old:
        return []
    low, high = min(old), max(old)
    inside = [_Counts(old.get(key, 0), new.get(key, 0)) for key in sorted(old | new) if low <= key <= high]
    below = sum(count for key, count in new.items() if key < low)
    above = sum(count for key, count in new.items() if key > high)
    return [_Counts(0, below), *_merge_into_deciles(inside, sum(old.values())), _Counts(0, above)]


def _count_by_bin(histogram: Histogram) -> dict[int, int]:
    return dict(zip(histogram.bins.tolist(), histogram.counts.tolist(), strict=True))
