"""Arithmetic on ids, for the trainers that number them their own way. It runs on either engine."""

from collections.abc import Callable
from typing import Any

from gpu_etl.engines.base import Column, Engine, Integers
from gpu_etl.engines.portable import by_element


def renumbered(engine: Engine, column: Column, change: Callable[[Integers], Integers], least: int = 0) -> Column:
    """Give new int64 ids. `change` gets each id less `least`; an id below `least` becomes null."""

    def renumber(ids: Column) -> Column:
        words = engine.words(ids)
        valid = engine.validity(ids) & (words >= least)
        return engine.from_words(change(engine.arrays.where(valid, words - least, 0)), "int64", valid)

    return by_element(engine, column, renumber)


def partition_size(count: int, partitions: int) -> int:
    """Give the ids in each of so many ranges, which together hold `count`."""
    return max(1, -(-count // partitions))


def spread_in_turn(xp: Any, ranks: Integers, count: int, partitions: int) -> Integers:
    """Deal the ranks 0 to `count` - 1 like cards into consecutive ranges of `partition_size`, the last maybe short.

    `xp` is the library of the ranks' array.

    >>> import numpy as np
    >>> spread_in_turn(np, np.arange(8), 8, 3).tolist()
    [0, 3, 6, 1, 4, 7, 2, 5]
    """
    size = partition_size(count, partitions)
    full, short = divmod(max(1, count), size)
    early = short * (full + 1)  # the ranks that are handed out while the short range still has room
    late = ranks - early
    early_ids = ranks % (full + 1) * size + ranks // (full + 1)
    late_ids = late % full * size + late // full + short
    return xp.where(ranks < early, early_ids, late_ids)
