"""Aggregates of one group that is too large to hold, and comes in slices.

They give exactly what `Aggregate` gives for the whole group.
"""

from collections.abc import Callable, Iterable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpu_etl.engines import host_engine
from gpu_etl.engines.cpu import buffers
from gpu_etl.engines.host.groups import LARGE_INTEGER, Aggregate, Groups, changes, differences, reals

# Gives the group's values, one slice after another. It may be called more than once.
Slices = Callable[[], Iterator[pa.Array]]


def one_group(rows: int) -> Groups:
    """Give the groups of rows that have one key, and are in order already."""
    return Groups(pa.repeat(0, rows), [])


def aggregate_slices(function: Aggregate, in_order: Slices, by_value: Slices) -> pa.Array:
    """Give any aggregate but a list, as one row. `by_value` gives the values sorted by themselves, with nulls last."""
    if function.label in ("first", "last", "min", "max"):
        return _whole(function, [_whole(function, [values]) for values in in_order()])
    count, kind = 0, pa.null()
    for values in in_order():
        count, kind = count + len(values) - values.null_count, values.type
    if function.label == "count":
        return pa.array([count], pa.int32())
    if function.label == "nunique":
        return pa.array([_count_distinct(by_value())], pa.int32())
    if function.label == "median":
        return _whole(function, [_at_rank(by_value(), rank) for rank in (max(0, count - 1) // 2, count // 2)])
    if function.label == "sum" and not pa.types.is_floating(kind):
        return _whole(function, [_whole(function, [values]) for values in in_order()])
    with np.errstate(all="ignore"):
        if function.label in ("sum", "mean"):
            total = (
                _sum_from_left(map(_as_floats, in_order())) if pa.types.is_floating(kind) else _exact_sum(in_order())
            )
            return reals(np.array([total]) / (1 if function.label == "sum" else count), np.array([count > 0]))
        variance = np.array([_variance(in_order, count)])
        return reals(np.sqrt(variance) if function.label == "std" else variance, np.array([count > 1]))


def _whole(function: Aggregate, parts: list[pa.Array]) -> pa.Array:
    values = host_engine().concat(parts)
    return function(one_group(len(values)), values)


def _as_floats(values: pa.Array) -> np.ndarray:
    return np.where(buffers.present(values), buffers.values(values), 0).astype(np.float64)


def _sum_from_left(parts: Iterable[np.ndarray]) -> np.float64:
    """Add strictly from the left, as a whole group is added."""
    total = np.float64(0)
    for numbers in parts:
        total = np.cumsum(np.append(total, numbers))[-1]
    return total


def _exact_sum(parts: Iterable[pa.Array]) -> np.float64:
    as_decimals = (values.cast(pa.int8()) if values.type == pa.bool_() else values for values in parts)
    return np.float64(sum(int(pc.sum(values.cast(pa.decimal128(38))).as_py() or 0) for values in as_decimals))


def _variance(slices: Slices, count: int) -> np.float64:
    origin = None  # the last value, from which large integers are measured
    for values in slices():
        origin = values.drop_null()[-1] if values.null_count < len(values) else origin
    is_large = origin is not None and pa.types.is_integer(origin.type) and abs(float(origin.as_py())) >= LARGE_INTEGER

    def numbers(values: pa.Array) -> np.ndarray:
        values = values.drop_null()
        return differences(values, pa.repeat(origin, len(values))) if is_large else _as_floats(values)

    mean = _sum_from_left(map(numbers, slices())) / count
    return _sum_from_left(np.square(numbers(values) - mean) for values in slices()) / (count - 1)


def _count_distinct(rising: Iterable[pa.Array]) -> int:
    count, last = 0, list[pa.Array]()
    for values in rising:
        present = host_engine().concat([*last, values.drop_null()])
        count += int(changes(present).sum()) - len(last)
        last = [present[-1:]] if len(present) else []
    return count


def _at_rank(rising: Iterable[pa.Array], rank: int) -> pa.Array:
    for values in rising:
        if rank < len(values):
            return values[rank : rank + 1]
        rank -= len(values)
    raise IndexError(rank)
