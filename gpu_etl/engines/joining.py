"""The parts of a join on one engine: indexes from a key to a table's rows, and copies of the rows that match several.

It is written once, over integer arrays, as `portable.py` is. Null is a key like any other.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple, Protocol

from gpu_etl.engines.base import Column, Engine, IdRule, Integers

# What building an index takes for each of the table's rows, at its peak and beside the text of the keys.
UNIQUE_INDEX_BYTES = 48
REPEATED_INDEX_BYTES = 128


class KeyIndex(Protocol):
    """Finds a table's rows by key."""

    def count(self, key: Column) -> Integers:
        """Count the table's rows that have each key."""

    def find(self, key: Column, copy: Integers | None) -> Integers:
        """Give the row of each key, or the row after the table's last if there is none.

        Where a key has several rows, `copy` says which: 0 is the first in the table's order.
        """


class UniqueIndex:
    """The KeyIndex of a table in which no key repeats. It is built from the batches of the table's key column."""

    def __init__(self, engine: Engine, batches: Iterable[Column], rows: int) -> None:
        self._engine = engine
        self._rows = rows
        self._null_row = rows
        self._lookup = engine.build_lookup(self._number_keys(batches), rows)

    def _number_keys(self, batches: Iterable[Column]) -> Iterator[tuple[Column, Column]]:
        """Pair the keys with their rows, and note the row of the null key, which a look-up cannot hold."""
        engine = self._engine
        start = 0
        for key in batches:
            if engine.count_nulls(key)[1]:
                is_valid = engine.validity(key)
                self._null_row = start + int(engine.arrays.flatnonzero(~is_valid)[0])
                offsets = engine.arrays.flatnonzero(is_valid)
                yield engine.take(key, engine.from_words(offsets, "int64")), engine.from_words(offsets + start, "int64")
            else:
                yield key, engine.sequence(start, len(key))
            start += len(key)

    def count(self, key: Column) -> Integers:
        return (self.find(key, None) < self._rows).astype("int64")

    def find(self, key: Column, copy: Integers | None) -> Integers:
        return self._engine.words(self._lookup.probe(key, IdRule(self._null_row, self._rows, 1, "int64")))


class RepeatedIndex:
    """The KeyIndex of any table. It numbers the distinct keys, and sorts the rows by those numbers."""

    def __init__(self, engine: Engine, key: Column, dtype: str) -> None:
        xp = engine.arrays
        self._engine = engine
        distinct = _distinct_values(engine, key, dtype)
        keys = len(distinct)
        self._lookup = engine.build_lookup([(distinct, engine.sequence(0, keys))], keys)
        self._rule = IdRule(null=keys, unknown=keys + 1, buckets=1, dtype="int64")

        numbers = self._lookup.probe(key, self._rule)
        order = engine.words(engine.sort_order([numbers], [False]))
        edges = xp.searchsorted(engine.words(numbers)[order], xp.arange(keys + 3, dtype="int64"))
        self._counts = edges[1:] - edges[:-1]
        # A key with no rows starts at the end of the order, where the row after the table's last is.
        self._starts = xp.where(self._counts > 0, edges[:-1], len(key))
        self._order = xp.concatenate([order, xp.full(1, len(key), "int64")])

    def _number(self, key: Column) -> Integers:
        return self._engine.words(self._lookup.probe(key, self._rule))

    def count(self, key: Column) -> Integers:
        return self._counts[self._number(key)]

    def find(self, key: Column, copy: Integers | None) -> Integers:
        starts = self._starts[self._number(key)]
        return self._order[starts if copy is None else starts + copy]


def _distinct_values(engine: Engine, column: Column, dtype: str) -> Column:
    counter = engine.counter(dtype)
    counter.add(column)
    return counter.result()[0]


class Copies(NamedTuple):
    """Some neighbouring rows of a batch whose rows are repeated."""

    rows: Column  # the row of the batch that each is a copy of
    numbers: Column  # which copy of that row it is, from 0


def repeat_rows(engine: Engine, counts: Column, most_rows: int) -> Iterator[Copies]:
    """Give each row of a batch as often as `counts` says, in parts of `most_rows`. There is at least one part."""
    xp = engine.arrays
    kept = xp.flatnonzero(engine.words(counts))
    # The copies of the nth kept row lie between edges n and n + 1, and no two edges are equal.
    edges = xp.concatenate([xp.zeros(1, "int64"), xp.cumsum(engine.words(counts)[kept])])
    total = int(edges[-1])
    for start in range(0, total or 1, most_rows):
        length = min(most_rows, total - start)
        first = _count_up_to(engine, edges, start)
        stop = _count_up_to(engine, edges, start + length - 1)
        begins_row = xp.zeros(length, "int64")
        begins_row[edges[first:stop] - start] = 1
        owners = xp.cumsum(begins_row) + (first - 1)
        numbers = xp.arange(length, dtype="int64") + start - edges[owners]
        yield Copies(engine.from_words(kept[owners], "int64"), engine.from_words(numbers, "int64"))


def _count_up_to(engine: Engine, rising: Integers, highest: int) -> int:
    """Count the numbers that are not above `highest`."""
    return int(engine.arrays.searchsorted(rising, engine.arrays.full(1, highest, "int64"), side="right")[0])
