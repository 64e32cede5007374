"""The three ways to cut rows into blocks: by the hash of a column, by ranges of sorted keys, and by row id."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Protocol

from gpu_etl.engines.base import Column, Engine, Frame, SortKey, frame_rows, sort_order_of
from gpu_etl.shuffle.blocks import Blocks, as_one_block, frame_bytes

HASHED = "value"  # the column that ByHash goes by
ROW_ID = "row id"  # the column that ByRowId goes by


class Partitioner(Protocol):
    def partition(self, engine: Engine, frame: Frame) -> Blocks:
        """Cut a frame into blocks. It may empty the given dict as it goes, so that no row is held twice."""


def _reorder(engine: Engine, frame: Frame, order: Column) -> Frame:
    """Give the rows in this order. Each column is removed from `frame` as it is copied, so that it can be freed."""
    return {name: engine.take(frame.pop(name), order) for name in list(frame)}


@dataclass(frozen=True)
class ByHash:
    """A block for each hash of the column `value`, modulo a power of two. Each map output may have its own number."""

    blocks: int

    def partition(self, engine: Engine, frame: Frame) -> Blocks:
        if self.blocks == 1:
            return as_one_block(frame)
        order, edges = engine.hash_order(frame[HASHED], self.blocks)
        bounds = list(pairwise(edges))
        return _reorder(engine, frame, order), [bounds[block_of(n, self.blocks)] for n in range(self.blocks)]


def block_of(remainder: int, blocks: int) -> int:
    """Give the number of the block that holds the hashes with this remainder, modulo `blocks`.

    It is the remainder with its bits reversed, which makes the blocks of any coarser shard neighbours. So the same
    function also gives a block's remainder.

    >>> [block_of(remainder, 8) for remainder in range(8)]
    [0, 4, 2, 6, 1, 5, 3, 7]
    """
    return int(f"{remainder + blocks:b}"[:0:-1] or "0", 2)


@dataclass(frozen=True)
class ByRange:
    """A sorted run, in blocks of about `block_bytes`. The first keys of all runs' blocks show where to cut ranges."""

    keys: Sequence[SortKey]
    block_bytes: int

    def partition(self, engine: Engine, frame: Frame) -> Blocks:
        return self.cut(_reorder(engine, frame, sort_order_of(engine, frame, self.keys)))

    def cut(self, frame: Frame) -> Blocks:
        """Cut a frame that is sorted already."""
        rows = frame_rows(frame)
        step = max(1, rows * self.block_bytes // max(1, frame_bytes(frame)))
        return frame, [(start, min(start + step, rows)) for start in range(0, rows or 1, step)]


@dataclass(frozen=True)
class ByRowId:
    """A block for each 2 ** `shift` row ids from `first` on. A row id is a row's place in the wanted order, as uint64.

    The ids need not be dense, and rows keep their order within a block.
    """

    blocks: int
    shift: int
    first: int = 0

    def partition(self, engine: Engine, frame: Frame) -> Blocks:
        if self.blocks == 1:
            return as_one_block(frame)
        numbers = (engine.words(frame[ROW_ID]) - self.first).view("uint64") >> self.shift
        order, edges = engine.bucket_order(numbers.view("int64"), self.blocks)
        return _reorder(engine, frame, order), list(pairwise(edges))
