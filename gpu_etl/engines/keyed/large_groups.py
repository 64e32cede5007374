"""Aggregates of one group that is too large to hold, and comes in slices.

They give exactly what `Aggregate` gives for the whole group.
"""

from collections.abc import Callable, Iterable, Iterator

import numpy as np

from gpu_etl.core.dtypes import FLOATS, INTEGERS, integer_range
from gpu_etl.engines.base import Column, Engine, Reals
from gpu_etl.engines.keyed.aggregates import LARGE_INTEGER, Aggregate, real_column
from gpu_etl.engines.keyed.groups import Groups, changes
from gpu_etl.engines.portable import complete_rows, differences, reals, value_at

# Gives the group's values, one slice after another. It may be called more than once.
Slices = Callable[[], Iterator[Column]]


def aggregate_slices(engine: Engine, function: Aggregate, in_order: Slices, by_value: Slices) -> Column:
    """Give any aggregate but a list, as one row. `by_value` gives the values sorted by themselves, with nulls last."""
    dtype = engine.dtype_of(next(in_order()))
    if function.label in ("first", "last", "min", "max"):
        return _of_parts(engine, function, [_of_parts(engine, function, [values]) for values in in_order()])
    if function.label == "sum" and dtype not in FLOATS:
        return _integer_sum(engine, function, in_order(), dtype)

    xp = engine.arrays
    count = sum(len(complete_rows(engine, [values])) for values in in_order())
    if function.label == "count":
        return engine.from_words(xp.full(1, count, "int64"), "int32")
    if function.label == "nunique":
        return engine.from_words(xp.full(1, _count_distinct(engine, by_value()), "int64"), "int32")
    if function.label == "median":
        middle_ranks = max(0, count - 1) // 2, count // 2
        return _of_parts(engine, function, [_at_rank(by_value(), rank) for rank in middle_ranks])

    def present() -> Iterator[Column]:
        return (_without_nulls(engine, values) for values in in_order())

    with np.errstate(all="ignore"):
        if function.label in ("sum", "mean"):
            total = _rounded_sum(engine, present(), dtype)
            return real_column(
                engine, total if function.label == "sum" else total / count, xp.full(1, count > 0, "bool")
            )
        variance = _variance(engine, present, count, dtype)
        result = xp.sqrt(variance) if function.label == "std" else variance
        return real_column(engine, result, xp.full(1, count > 1, "bool"))


def _of_parts(engine: Engine, function: Aggregate, parts: list[Column]) -> Column:
    """Aggregate some columns as one whole group."""
    values = engine.concat(parts)
    return function(Groups.single(engine, len(values)), values)


def _integer_sum(engine: Engine, function: Aggregate, slices: Iterable[Column], dtype: str) -> Column:
    """Sum integers exactly. Only the total has to fit int64: a slice's own sum depends on where the group was cut."""
    total = 0
    count = 0
    for values in slices:
        slice_sum, _ = engine.exact_sums(values, dtype)
        total += int(slice_sum)
        present, _ = engine.count_nulls(values)
        count += present
    lowest, highest = integer_range("int64")
    if not lowest <= total <= highest:
        raise function.overflow_fault(0)
    xp = engine.arrays
    return engine.from_words(xp.full(1, total, "int64"), "int64", xp.full(1, count > 0, "bool"))


def _without_nulls(engine: Engine, values: Column) -> Column:
    return engine.take(values, complete_rows(engine, [values]))


def _sum_from_left(engine: Engine, parts: Iterable[Reals]) -> Reals:
    """Add strictly from the left, as a whole group is added. The result is an array of one value."""
    xp = engine.arrays
    total = xp.zeros(1, "float64")
    for numbers in parts:
        edges = xp.arange(2, dtype="int64") * (1 + len(numbers))
        total = engine.reduce_segments(xp.concatenate([total, numbers]), edges, "sum")
    return total


def _rounded_sum(engine: Engine, parts: Iterable[Column], dtype: str) -> Reals:
    """Sum values that are not null as float64. Integers are added exactly, and only the result is rounded."""
    if dtype in FLOATS:
        return _sum_from_left(engine, (reals(engine, values) for values in parts))
    exact = sum(engine.exact_sums(values, dtype)[0] for values in parts)
    return engine.arrays.full(1, float(exact), "float64")


def _variance(engine: Engine, present: Slices, count: int, dtype: str) -> Reals:
    """Give the sample variance of so many values, none of which is null."""
    origin = None  # the last value, from which large integers are measured
    for values in present():
        if len(values):
            origin = value_at(engine, values, len(values) - 1)
    is_large = origin is not None and dtype in INTEGERS and abs(float(origin.as_py())) >= LARGE_INTEGER

    def numbers() -> Iterator[Reals]:
        for values in present():
            if is_large:
                yield differences(engine, values, engine.repeat(origin, len(values)))
            else:
                yield reals(engine, values)

    mean = _sum_from_left(engine, numbers()) / count
    deviations = (part - mean for part in numbers())
    return _sum_from_left(engine, (part * part for part in deviations)) / (count - 1)


def _count_distinct(engine: Engine, rising: Iterable[Column]) -> int:
    """Count the distinct values in sorted slices."""
    count = 0
    last: list[Column] = []  # the highest value so far, once there is one
    for values in rising:
        present = engine.concat([*last, _without_nulls(engine, values)])
        count += int(engine.arrays.count_nonzero(changes(engine, present))) - len(last)
        last = [present[-1:]] if len(present) else []
    return count


def _at_rank(rising: Iterable[Column], rank: int) -> Column:
    """Take the one value that has this many before it."""
    for values in rising:
        if rank < len(values):
            return values[rank : rank + 1]
        rank -= len(values)
    raise IndexError(rank)
