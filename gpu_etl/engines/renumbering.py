"""Arithmetic on ids, for the trainers that number them their own way. The host does it, for either engine."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa

from gpu_etl.engines.arrow_types import elements, with_elements
from gpu_etl.engines.base import Column, Engine
from gpu_etl.engines.cpu import buffers
from gpu_etl.engines.cpu.buffers import Array


def renumbered(engine: Engine, column: Column, change: Callable[[Array], Array], least: int = 0) -> Column:
    """Give new int64 ids. `change` gets each id less `least`; an id below `least` becomes null."""
    array = engine.to_arrow(column)
    ids = buffers.words(elements(array).fill_null(0))
    valid = (ids >= least) & elements(array).is_valid().to_numpy(zero_copy_only=False)
    changed = buffers.to_array(change(np.where(valid, ids - least, 0)), pa.int64(), valid)
    return engine.from_arrow(with_elements(array, changed))


def partition_size(count: int, partitions: int) -> int:
    """Give the ids in each of so many ranges, which together hold `count`."""
    return max(1, -(-count // partitions))


def spread_in_turn(ranks: Array, count: int, partitions: int) -> Array:
    """Deal the ranks 0 to `count` - 1 like cards into consecutive ranges of `partition_size`, the last maybe short.

    >>> spread_in_turn(np.arange(8), 8, 3).tolist()
    [0, 3, 6, 1, 4, 7, 2, 5]
    """
    size = partition_size(count, partitions)
    full, short = divmod(max(1, count), size)
    early = short * (full + 1)  # the ranks that are handed out while the short range still has room
    rounds, hands = np.divmod(np.where(ranks < early, ranks, ranks - early), np.where(ranks < early, full + 1, full))
    return hands * size + rounds + np.where(ranks < early, 0, short)
