"""The population stability index (PSI) of a column, against the fitted data."""

import math
from collections.abc import Sequence

from gpu_etl.engines.histogram import Histogram
from gpu_etl.stats.profile import Profile

GROUP_SHARE = 0.1
LEAST_COUNT = 20  # a rarer value may be among the commonest by chance
Pair = tuple[int, int]  # a bin's count in the fitted data, and in the other


def psi(fitted: Profile, other: Profile) -> float | None:
    """Nulls are left out, since they have a figure of their own."""
    if fitted.ids and other.ids:
        groups = _of_categories(
            list(zip(fitted.ids[1:-1], other.ids[1:-1], strict=True)), sum(fitted.ids), sum(other.ids)
        )
    elif fitted.numbers and other.numbers:
        groups = _of_numbers(fitted.numbers, other.numbers)
    elif fitted.words and other.words:
        pairs = [(count, other.words.get(word, 0)) for word, count in sorted(fitted.words.items(), key=_falling)]
        groups = _of_categories(pairs, sum(fitted.words.values()), sum(other.words.values()))
    else:
        return None
    totals, groups = _total(groups), [group for group in groups if any(group)]
    if not all(totals):
        return None
    # Half a value more in each group keeps an empty one finite.
    shares = [
        [(count + 0.5) / (total + len(groups) / 2) for count, total in zip(g, totals, strict=True)] for g in groups
    ]
    return sum((new - old) * math.log(new / old) for old, new in shares)


def _falling(item: tuple[str, int]) -> tuple[int, str]:
    return -item[1], item[0]


def _total(pairs: Sequence[Pair]) -> Pair:
    return sum(old for old, _ in pairs), sum(new for _, new in pairs)


def _deciles(pairs: Sequence[Pair], total: int) -> list[Pair]:
    groups, least = list[list[Pair]](), total * GROUP_SHARE
    for pair in pairs:
        if not groups or pair[0] >= least or _total(groups[-1])[0] >= least:
            groups.append([])
        groups[-1].append(pair)
    return list(map(_total, groups))


def _of_categories(top: Sequence[Pair], old: int, new: int) -> list[Pair]:
    common = [pair for pair in top if pair[0] >= LEAST_COUNT]
    return [*_deciles(common, old), (old - _total(common)[0], new - _total(common)[1])]


def _of_numbers(fitted: Histogram, other: Histogram) -> list[Pair]:
    """What lies below the fitted range is a group of its own, and so is what lies above."""
    both = (own.coarsened(max(fitted.shift, other.shift)) for own in (fitted, other))
    old, new = (dict(zip(own.bins.tolist(), own.counts.tolist(), strict=True)) for own in both)
    if not old:
        return []
    low, high = min(old), max(old)
    inside = [(old.get(key, 0), new.get(key, 0)) for key in sorted(old | new) if low <= key <= high]
    below, above = sum(n for key, n in new.items() if key < low), sum(n for key, n in new.items() if key > high)
    return [(0, below), *_deciles(inside, sum(old.values())), (0, above)]
