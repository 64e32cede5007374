"""Joining to a shard that no task can hold, because the table has very many rows for one of its keys.

The host goes through the shard a piece at a time, and counts each key's rows as it passes them.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping

from gpu_etl.engines import host_engine
from gpu_etl.engines.base import Column, IdRule, Integers, Lookup
from gpu_etl.stats.table import KeyBatch, ResultBatch, ShardLookup, Table

KEY_COLUMN = "key"  # of a table that is joined


class _KeyCounts:
    """How many of the rows so far have each key. Null is a key like any other."""

    def __init__(self, dtype: str) -> None:
        self._counter = host_engine().counter(dtype)
        self._nulls = 0
        self._lookup: Lookup | None = None

    def add(self, piece: Table) -> None:
        key = piece.whole()[KEY_COLUMN]
        self._counter.add(key)
        self._nulls += host_engine().count_nulls(key)[1]
        self._lookup = None

    def of(self, key: Column) -> Integers:
        engine = host_engine()
        if self._lookup is None:
            values, counts = self._counter.result()
            self._lookup = engine.build_lookup([(values, counts)], len(values))
        return engine.words(self._lookup.probe(key, IdRule(null=self._nulls, unknown=0, buckets=1, dtype="int64")))


def count_in_pieces(
    dtype: str, lookups: Mapping[str, ShardLookup], pieces: Iterable[Table], keys: Callable[[], Iterable[KeyBatch]]
) -> Iterator[ResultBatch]:
    """Count the rows that each key has in all the pieces. It is a PiecewiseJoin, given the keys' type."""
    counts = _KeyCounts(dtype)
    for piece in pieces:
        counts.add(piece)
    for ids, [key] in keys():
        yield ResultBatch(ids, dict.fromkeys(lookups, host_engine().from_words(counts.of(key), "int64")))


def fetch_in_pieces(
    dtype: str, lookups: Mapping[str, ShardLookup], pieces: Iterable[Table], keys: Callable[[], Iterable[KeyBatch]]
) -> Iterator[ResultBatch]:
    """Answer a key's nth copy from the piece that has its nth row. It is a PiecewiseJoin, given the keys' type."""
    engine = host_engine()
    passed = _KeyCounts(dtype)
    for piece in pieces:
        here = _KeyCounts(dtype)
        here.add(piece)
        functions = {name: lookup(piece) for name, lookup in lookups.items()}
        for ids, [key, copy] in keys():
            copy_here = engine.words(copy) - passed.of(key)
            answered = engine.arrays.flatnonzero((copy_here >= 0) & (copy_here < here.of(key)))
            rows = engine.from_words(answered, "int64")
            arguments = engine.take(key, rows), engine.from_words(copy_here[answered], "int64")
            columns = {name: function(engine, *arguments) for name, function in functions.items()}
            yield ResultBatch(engine.take(ids, rows), columns)
        passed.add(piece)
