"""Work on columns that is written once, over integer arrays, and runs on either engine's device."""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction

import numpy as np
import pyarrow as pa

from gpu_etl.core.dtypes import FLOATS, integer_range
from gpu_etl.engines.arrow_types import arrow_type
from gpu_etl.engines.base import Column, Engine, Integers

SIGN = -(2**63)
NULL_HASH = 2**32 - 1  # cuDF's


def by_element(engine: Engine, column: Column, compute: Callable[[Column], Column]) -> Column:
    elements, edges = engine.unlisted(column)
    return compute(elements) if edges is None else engine.listed(compute(elements), edges, engine.validity(column))


def ordered_words(engine: Engine, column: Column, dtype: str) -> Integers:
    """Words that compare as the numbers do."""
    words = engine.words(column)
    if dtype in FLOATS:  # negating the magnitude also makes -0.0 equal 0.0
        return engine.arrays.where(words < 0, (words ^ SIGN) * -1, words)
    return words ^ SIGN if dtype == "uint64" else words


def number_of(word: int, dtype: str) -> int | Fraction:
    """The reverse of `ordered_words`."""
    if dtype in FLOATS:
        return Fraction(math.copysign(float(np.int64(abs(word)).view(np.float64)), word))
    return word - SIGN if dtype == "uint64" else word


def extremes(engine: Engine, column: Column, dtype: str) -> list[int | Fraction]:
    """The lowest and the highest of finite numbers; or nothing, if all are null."""
    elements = engine.unlisted(column)[0]
    words = ordered_words(engine, elements, dtype)[engine.validity(elements)]
    return [number_of(word, dtype) for word in _range(engine, words)]


def length_extremes(engine: Engine, lists: Column) -> list[int]:
    edges: Integers = engine.unlisted(lists)[1]
    return _range(engine, (edges[1:] - edges[:-1])[engine.validity(lists)])


def _range(engine: Engine, words: Integers) -> list[int]:
    return [int(engine.arrays.amin(words)), int(engine.arrays.amax(words))] if len(words) else []


def buckets(engine: Engine, column: Column, dtype: str, edges: Sequence[float]) -> Column:
    """How many of the rising edges lie at or below each value."""
    if dtype in FLOATS:  # an edge of 0.1 is meant to take in the float32 that is written 0.1
        with np.errstate(over="ignore"):
            held = pa.array(np.array(edges, np.float64).astype(dtype))
    else:
        low, high = integer_range(dtype)
        whole = [max(low, math.ceil(edge)) for edge in edges if edge <= high]
        held = pa.array(whole, pa.uint64() if dtype == "uint64" else pa.int64())
    bounds = ordered_words(engine, engine.from_arrow(held), dtype)

    def found(values: Column) -> Column:
        places = engine.arrays.searchsorted(bounds, ordered_words(engine, values, dtype), side="right")
        return engine.from_words(places, "int32", engine.validity(values))

    return by_element(engine, column, found)


def hash_buckets(engine: Engine, columns: Sequence[Column], count: int) -> Column:
    """As cuDF hashes a row: the columns' hashes are folded from the left with Boost's hash_combine."""
    first, *others = (engine.arrays.where(engine.validity(c), engine.hashes(c), NULL_HASH) for c in columns)
    for hashes in others:
        first = (first ^ (hashes + 0x9E3779B9 + (first << 6) + (first >> 2))) & NULL_HASH
    return engine.from_words(first % count, "int32")


def complete_rows(engine: Engine, columns: Sequence[Column]) -> Column:
    valid = engine.validity(columns[0])
    for column in columns[1:]:
        valid = valid & engine.validity(column)
    return engine.from_words(engine.arrays.flatnonzero(valid), "int64")


def rows_below(engine: Engine, column: Column, limit: int) -> Column:
    return engine.from_words(engine.arrays.flatnonzero(engine.words(column) < limit), "int64")


def sliced_lists(engine: Engine, lists: Column, start: int, stop: int | None) -> Column:
    """Python's `[start:stop]` of each list."""
    xp, (elements, edges) = engine.arrays, _parts(engine, lists)
    lengths = edges[1:] - edges[:-1]

    def place(index: int) -> Integers:
        if index < 0:
            return xp.where(lengths < -index, 0, lengths + index)
        return xp.where(lengths < index, lengths, index)

    first, last = place(start), lengths if stop is None else place(stop)
    new = xp.concatenate([xp.zeros(1, "int64"), xp.cumsum(xp.where(last < first, 0, last - first))])
    places = xp.arange(int(new[-1]), dtype="int64")
    wanted = places + (edges[:-1] + first - new[:-1])[xp.searchsorted(new, places, side="right") - 1]
    return engine.listed(engine.take(elements, engine.from_words(wanted, "int64")), new, engine.validity(lists))


def padded_lists(engine: Engine, lists: Column, dtype: str, length: int, value: object, on_left: bool) -> Column:
    """No list is longer than `length`. A null one becomes all padding."""
    xp, (elements, edges), rows = engine.arrays, _parts(engine, lists), len(lists)
    lengths, new = edges[1:] - edges[:-1], xp.arange(rows + 1, dtype="int64") * length
    places = xp.arange(rows * length, dtype="int64")
    row = xp.searchsorted(new, places, side="right") - 1
    index = places - new[row] + (lengths[row] - length if on_left else 0)
    wanted = xp.where((index >= 0) & (index < lengths[row]), edges[row] + index, len(elements))
    pool = engine.concat([elements, engine.from_arrow(pa.array([value], arrow_type(dtype)))])
    return engine.listed(engine.take(pool, engine.from_words(wanted, "int64")), new, xp.full(rows, True, "bool"))


def _parts(engine: Engine, lists: Column) -> tuple[Column, Integers]:
    return engine.unlisted(lists)
