"""Work on columns that is written once, over NumPy's or CuPy's arrays, and runs on either engine."""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

import numpy as np
import pyarrow as pa

from gpu_etl.core.dtypes import FLOATS, integer_range, timestamp_parts
from gpu_etl.engines.arrow_types import arrow_type
from gpu_etl.engines.base import Column, Engine, Frame, Integers, Reals, take_frame
from gpu_etl.engines.times import PER_SECOND, SECONDS_A_DAY

SIGN = -(2**63)
LOW_HALF = 2**32 - 1  # masks the low 32 bits of a word
NULL_HASH = 2**32 - 1  # the hash that cuDF gives a null


def take_rows(engine: Engine, column: Column, rows: Integers) -> Column:
    """Gather the values at the row ids in an array."""
    return engine.take(column, engine.from_words(rows, "int64"))


def marked_rows(engine: Engine, mask: Integers) -> Column:
    """Give the ids of the rows in which a mask is true."""
    return engine.from_words(engine.arrays.flatnonzero(mask), "int64")


def rows_where(engine: Engine, frame: Frame, mask: Integers) -> Frame:
    """Keep the rows of a frame in which a mask is true."""
    return take_frame(engine, frame, marked_rows(engine, mask))


def first_marked(engine: Engine, mask: Integers) -> int | None:
    """Give the first row in which a mask is true, if there is one."""
    rows = engine.arrays.flatnonzero(mask)
    return int(rows[0]) if len(rows) else None


def value_at(engine: Engine, column: Column, row: int) -> Any:
    """Bring one value to the host, as an Arrow scalar."""
    return engine.to_arrow(column[row : row + 1])[0]


def is_list(engine: Engine, column: Column) -> bool:
    return engine.unlisted(column)[1] is not None


def has_nulls(engine: Engine, column: Column) -> bool:
    """Tell whether any value of a column without lists is null."""
    return engine.count_nulls(column)[1] > 0


def filled_like(engine: Engine, column: Column, value: object, rows: int) -> Column:
    """Make a column of another's type, with one value or None in every row."""
    kind = arrow_type(engine.dtype_of(column), is_list(engine, column))
    return engine.repeat(pa.scalar(value, kind), rows)


def null_unless(engine: Engine, column: Column, mask: Integers) -> Column:
    """Make a column null wherever a mask is false."""
    return engine.choose(mask, column, filled_like(engine, column, None, engine.length(column)))


def zero_filled(engine: Engine, column: Column) -> Column:
    """Put zero, false or the empty string in the place of each null."""
    if not has_nulls(engine, column):
        return column
    zero = {"string": "", "bool": False}.get(engine.dtype_of(column), 0)
    return engine.choose(engine.validity(column), column, filled_like(engine, column, zero, len(column)))


def empty_where_null(engine: Engine, lists: Column) -> Column:
    """Put an empty list in the place of each null one, under which there must be no elements."""
    return engine.listed(*_parts(engine, lists), engine.arrays.full(len(lists), True, "bool"))


def reals(engine: Engine, column: Column) -> Reals:
    """Give a column of numbers as float64. What lies under a null is arbitrary."""
    dtype = engine.dtype_of(column)
    words = engine.words(column)
    if dtype in FLOATS:
        return words.view("float64")
    return (words.view("uint64") if dtype == "uint64" else words).astype("float64")


def differences(engine: Engine, later: Column, earlier: Column) -> Reals:
    """Subtract two columns of one type. Integers are subtracted exactly and then rounded, and times give seconds."""
    xp = engine.arrays
    dtype = engine.dtype_of(later)
    if dtype in FLOATS:
        with np.errstate(all="ignore"):
            return reals(engine, later) - reals(engine, earlier)
    first = ordered_words(engine, later, dtype)
    second = ordered_words(engine, earlier, dtype)
    sizes = (xp.maximum(first, second) - xp.minimum(first, second)).view("uint64").astype("float64")
    spans = xp.where(first < second, -sizes, sizes)
    if timestamp := timestamp_parts(dtype):
        return spans / PER_SECOND[timestamp.unit]
    return spans * SECONDS_A_DAY if dtype == "date" else spans


def inverted_order(engine: Engine, order: Integers) -> Integers:
    """Give each row's offset in an order that has every row once."""
    offsets = engine.arrays.empty(len(order), "int64")
    offsets[order] = engine.arrays.arange(len(order), dtype="int64")
    return offsets


def running_totals(engine: Engine, values: Integers) -> Integers:
    """Give the sum of the values before each offset, and last the sum of them all."""
    xp = engine.arrays
    return xp.concatenate([xp.zeros(1, "int64"), xp.cumsum(values)])


def is_true(engine: Engine, column: Column) -> Integers:
    """Mark the rows of a boolean column that are neither false nor null."""
    return engine.validity(column) & (engine.words(column) != 0)


def null_rows(engine: Engine, dtype: str, is_list: bool, rows: int) -> Column:
    """Make a column that has only nulls."""
    return engine.repeat(pa.scalar(None, arrow_type(dtype, is_list)), rows)


def by_element(engine: Engine, column: Column, compute: Callable[[Column], Column]) -> Column:
    """Apply a function to a column, or to the elements of its lists."""
    elements, edges = engine.unlisted(column)
    return compute(elements) if edges is None else engine.listed(compute(elements), edges, engine.validity(column))


def ordered_words(engine: Engine, column: Column, dtype: str) -> Integers:
    """Give a column of numbers as int64 words that compare as the numbers do."""
    words = engine.words(column)
    if dtype in FLOATS:  # negating the magnitude also makes -0.0 equal 0.0
        return engine.arrays.where(words < 0, (words ^ SIGN) * -1, words)
    return words ^ SIGN if dtype == "uint64" else words


def from_ordered_words(engine: Engine, words: Integers, dtype: str, valid: Integers) -> Column:
    """Undo `ordered_words`. Floats come back as float64."""
    words = engine.arrays.where(valid, words, 0)
    if dtype in FLOATS:
        return engine.from_reals(engine.arrays.where(words < 0, (words * -1) ^ SIGN, words).view("float64"), valid)
    return engine.from_words(words ^ SIGN if dtype == "uint64" else words, dtype, valid)


def number_of(word: int, dtype: str) -> int | Fraction:
    """Give the exact number that one of `ordered_words` stands for."""
    if dtype in FLOATS:
        return Fraction(math.copysign(float(np.int64(abs(word)).view(np.float64)), word))
    return word - SIGN if dtype == "uint64" else word


def extremes(engine: Engine, column: Column, dtype: str) -> list[int | Fraction]:
    """Give the lowest and the highest of finite numbers; or nothing, if all are null."""
    elements = engine.unlisted(column)[0]
    words = ordered_words(engine, elements, dtype)[engine.validity(elements)]
    return [number_of(word, dtype) for word in _range(engine, words)]


def length_extremes(engine: Engine, lists: Column) -> list[int]:
    """Give the lengths of the shortest and the longest list; or nothing, if all are null."""
    edges: Integers = engine.unlisted(lists)[1]
    return _range(engine, (edges[1:] - edges[:-1])[engine.validity(lists)])


def _range(engine: Engine, words: Integers) -> list[int]:
    return [int(engine.arrays.amin(words)), int(engine.arrays.amax(words))] if len(words) else []


def buckets(engine: Engine, column: Column, dtype: str, edges: Sequence[float]) -> Column:
    """Give each value's bucket: how many of the rising edges lie at or below it."""
    if dtype in FLOATS:  # an edge of 0.1 is meant to take in the float32 that is written 0.1
        with np.errstate(over="ignore"):
            held = pa.array(np.array(edges, np.float64).astype(dtype))
    else:
        low, high = integer_range(dtype)
        whole = [max(low, math.ceil(edge)) for edge in edges if edge <= high]
        held = pa.array(whole, pa.uint64() if dtype == "uint64" else pa.int64())
    bounds = ordered_words(engine, engine.from_arrow(held), dtype)

    def found(values: Column) -> Column:
        indices = engine.arrays.searchsorted(bounds, ordered_words(engine, values, dtype), side="right")
        return engine.from_words(indices, "int32", engine.validity(values))

    return by_element(engine, column, found)


def hash_buckets(engine: Engine, columns: Sequence[Column], count: int) -> Column:
    """Give each row's hash mod `count`. As in cuDF, columns are folded from the left with Boost's hash_combine."""
    first, *others = (engine.arrays.where(engine.validity(c), engine.hashes(c), NULL_HASH) for c in columns)
    for hashes in others:
        first = (first ^ (hashes + 0x9E3779B9 + (first << 6) + (first >> 2))) & LOW_HALF
    return engine.from_words(first % count, "int32")


def complete_rows(engine: Engine, columns: Sequence[Column]) -> Column:
    """Give the ids of the rows in which none of these columns is null."""
    valid = engine.validity(columns[0])
    for column in columns[1:]:
        valid = valid & engine.validity(column)
    return marked_rows(engine, valid)


def rows_below(engine: Engine, column: Column, limit: int) -> Column:
    """Give the ids of the rows whose integer is below the limit."""
    return marked_rows(engine, engine.words(column) < limit)


def sliced_lists(engine: Engine, lists: Column, start: int, stop: int | None) -> Column:
    """Take Python's `[start:stop]` of each list."""
    xp = engine.arrays
    elements, edges = _parts(engine, lists)
    lengths = edges[1:] - edges[:-1]

    def offset_in_list(index: int) -> Integers:
        if index < 0:
            return xp.where(lengths < -index, 0, lengths + index)
        return xp.where(lengths < index, lengths, index)

    first = offset_in_list(start)
    last = lengths if stop is None else offset_in_list(stop)
    new_lengths = xp.where(last < first, 0, last - first)
    return lists_of_runs(engine, elements, edges[:-1] + first, new_lengths, engine.validity(lists))


def lists_of_runs(engine: Engine, elements: Column, starts: Integers, lengths: Integers, valid: Integers) -> Column:
    """Make each row a list of so many of the elements, from its start. A null row must have a length of 0."""
    edges = running_totals(engine, lengths)
    return engine.listed(engine.take_runs(elements, starts, edges), edges, valid)


def ids_in_runs(engine: Engine, starts: Integers, edges: Integers) -> Integers:
    """Give the row ids that `Engine.take_runs` takes: each is its own offset, moved as far as its run is."""
    runs = engine.list_rows(edges)
    return engine.arrays.arange(runs.size, dtype="int64") + (starts - edges[:-1])[runs]


def take_runs_by_id(engine: Engine, column: Column, starts: Integers, edges: Integers) -> Column:
    """Implement `Engine.take_runs` for any engine and any column."""
    return take_rows(engine, column, ids_in_runs(engine, starts, edges))


def padded_lists(engine: Engine, lists: Column, dtype: str, length: int, value: object, on_left: bool) -> Column:
    """Pad lists, of which none is longer than `length`, to that length. A null one becomes all padding."""
    xp = engine.arrays
    elements, edges = _parts(engine, lists)
    rows = engine.length(lists)
    lengths = edges[1:] - edges[:-1]
    new_edges = xp.arange(rows + 1, dtype="int64") * length
    offsets = xp.arange(rows * length, dtype="int64")
    row = offsets // max(1, length)
    index = offsets - new_edges[row] + (lengths[row] - length if on_left else 0)
    # The padding value goes after the elements, so that one take fetches both.
    wanted = xp.where((index >= 0) & (index < lengths[row]), edges[row] + index, engine.length(elements))
    pool = engine.concat([elements, engine.from_arrow(pa.array([value], arrow_type(dtype)))])
    return engine.listed(take_rows(engine, pool, wanted), new_edges, xp.full(rows, True, "bool"))


def _parts(engine: Engine, lists: Column) -> tuple[Column, Integers]:
    """Give the elements and the offsets of a column that is known to hold lists."""
    return engine.unlisted(lists)
