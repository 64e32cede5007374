"""Rows that are sorted into groups."""

from collections.abc import Sequence
from typing import Any

from gpu_etl.core.caching import unlocked_property
from gpu_etl.engines.base import Column, Engine, Integers
from gpu_etl.engines.portable import has_nulls, take_rows, zero_filled


def order_with_nulls_last(engine: Engine, columns: Sequence[Column], descending: bool = False) -> Integers:
    """Give the row ids in stable sorted order. The first column rises, whichever way the others go."""
    keys = []
    directions = []
    for number, column in enumerate(columns):
        if has_nulls(engine, column):
            keys.append(engine.is_null(column))
            directions.append(False)
        keys.append(zero_filled(engine, column))
        directions.append(descending and number > 0)
    return engine.words(engine.sort_order(keys, directions))


def changes(engine: Engine, column: Column) -> Integers:
    """Mark the first row, and each that differs from the one before it. A null differs from everything."""
    is_same = engine.are_equal(column[1:], column[:-1])
    if has_nulls(engine, column):
        valid = engine.validity(column)
        is_same = is_same & valid[1:] & valid[:-1]
    first = engine.arrays.full(min(1, len(column)), True, "bool")
    return engine.arrays.concatenate([first, ~is_same])


class Groups:
    """Rows in order of their key, which is never null; then of the `sort` columns; and then as they came.

    `order` has the rows' ids in that order. Group g is the part of it between `edges[g]` and `edges[g + 1]`.
    """

    def __init__(self, engine: Engine, key: Column, sort: Sequence[Column]) -> None:
        xp = engine.arrays
        self.engine = engine
        self._columns = [key, *sort]
        self.order = order_with_nulls_last(engine, self._columns)
        self.is_first = changes(engine, take_rows(engine, key, self.order))
        self.starts = xp.flatnonzero(self.is_first)
        self.edges = xp.concatenate([self.starts, xp.full(1, len(key), "int64")])
        self._last_sorted: tuple[Column, Column] | None = None

    @classmethod
    def single(cls, engine: Engine, rows: int) -> "Groups":
        """Give the one group of rows that have one key, and are in order already."""
        return cls(engine, engine.from_words(engine.arrays.zeros(rows, "int64"), "int64"), [])

    def in_order(self, column: Column) -> Column:
        """Give a column's values in the groups' order. The last is kept, since functions often share a column."""
        if self._last_sorted is None or self._last_sorted[0] is not column:
            self._last_sorted = column, take_rows(self.engine, column, self.order)
        return self._last_sorted[1]

    @unlocked_property
    def numbers(self) -> Integers:
        """The number of each sorted row's group."""
        return self.engine.list_rows(self.edges)

    @unlocked_property
    def falling_order(self) -> Integers:
        """The rows' ids as in `order`, but with each group sorted from its highest values down."""
        return order_with_nulls_last(self.engine, self._columns, descending=True)

    @property
    def sizes(self) -> Integers:
        return self.edges[1:] - self.edges[:-1]

    def count(self, mask: Integers) -> Integers:
        """Count, in each group, the sorted rows that a mask marks."""
        return self.sums(mask.astype("int64"))

    def sums(self, values: Any) -> Any:
        """Add up each group's int64 or float64 values, which are in the groups' order, from its first to its last."""
        return self.engine.reduce_segments(values, self.edges, "sum")

    def maxima(self, words: Integers) -> Integers:
        """Give the highest of each group's int64 values, which are in the groups' order."""
        return self.engine.reduce_segments(words, self.edges, "max")
