"""Work on groups, keys and expressions, on the GPU engine against the CPU's."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpu_etl.core.dtypes import NUMBERS as NUMBER_TYPES
from gpu_etl.core.errors import RowFault
from gpu_etl.core.schema import ColumnSchema
from gpu_etl.engines.base import Column, Engine, ItemDraws
from gpu_etl.engines.formulas.evaluation import Formula
from gpu_etl.engines.keyed import keys, sums
from gpu_etl.engines.keyed.aggregates import AGGREGATES, OF_NUMBERS, Aggregate
from gpu_etl.engines.keyed.choosing import HeldOutPart, IsAtEnd
from gpu_etl.engines.keyed.clocks import Past
from gpu_etl.engines.keyed.events import EventFunction, HeldEvents
from gpu_etl.engines.keyed.groups import Groups
from gpu_etl.engines.keyed.large_groups import aggregate_slices
from gpu_etl.engines.keyed.recent import AsOf, Elapsed, Lag, LastValues
from gpu_etl.engines.keyed.rolling import ROLLING_AGGREGATES, RollingAggregate
from gpu_etl.engines.keyed.windows import Sessions
from gpu_etl.engines.portable import take_rows
from gpu_etl.tools.selftest.checks import Check
from gpu_etl.tools.selftest.comparing import Computation, compare, to_host
from gpu_etl.tools.selftest.samples import FLAT

MOST_ROWS = 1_500_000  # each check sorts many times, and these rows make more groups than a launch has threads
ROWS_IN_A_GROUP = 4
FOLDS = 3
TIMES = 30  # and about as many rows in each group that has a past

_NUMBERS = "bool", "int32", "int64", "uint64", "float32", "float64"
_ARITHMETIC = [
    "x + y * 1.0 - 2",
    "x / y",
    "x // (y * 0.5)",
    "x % (y * 0.25)",
    "x % 7 * -3 // 2",
    "x * y",
    "abs(x * 1.0) + sqrt(y) + floor(x / 3) + ceil(y / 3) + round(x / 2)",
]
_ANY_KIND = ["x == y or x is None", "x != y and not isnull(y)", "coalesce(x, y)", "x if y == x else None"]
_ORDERED = ["x < y", "x >= y", "min(x, y)", "max(y, x)"]


def checks(rows: int) -> list[Check]:
    """List a check for each kind of keyed work, on columns of up to so many rows."""
    ordered = *_NUMBERS, "times"
    cases: dict[str, list[tuple[str, Computation]]] = {
        "aggregates": [(kind, _aggregate) for kind in (*ordered, "short strings")],
        "aggregates of a hot key": [(kind, _aggregate_in_slices) for kind in ("int64", "float64")],
        "lags and sessions": [(kind, _look_along_groups) for kind in ordered],
        "each key's past": [(kind, _look_at_past) for kind in (*ordered, "short strings")],
        "drawing items": [("int64", _draw_items)],
        "keys of several columns": [(kind, _join_keys) for kind in FLAT],
        "sums by key": [(kind, _sum_by_key) for kind in (*_NUMBERS, "times", "colliding strings")],
        "random numbers": [(kind, _draw) for kind in ("int64", "short strings")],
        "expressions": [
            *((kind, partial(_evaluate, [*_ARITHMETIC, *_ANY_KIND, *_ORDERED])) for kind in _NUMBERS),
            ("times", partial(_evaluate, ["x - y", *_ANY_KIND, *_ORDERED])),
            ("long strings", partial(_evaluate, _ANY_KIND)),
            ("lists of numbers", partial(_evaluate, ["len(x)", "coalesce(x, y)"])),
        ],
    }
    return [Check("gpu", name, partial(compare, own, min(rows, MOST_ROWS))) for name, own in cases.items()]


def _draw_numbers(engine: Engine, seed: int, rows: int, count: int) -> Column:
    """Make a column of random integers below `count`."""
    return engine.from_words(sums.folds_of(engine, seed, count, 0, rows), "int64")


def _shuffled(engine: Engine, column: Column) -> Column:
    return engine.take(column, engine.random_order(1, 0, 0, len(column)))


def _groups(engine: Engine, column: Column) -> Groups:
    """Put a column's rows in small random groups, each sorted by another column of its kind."""
    key = _draw_numbers(engine, 0, len(column), 1 + len(column) // ROWS_IN_A_GROUP)
    return Groups(engine, key, [_shuffled(engine, column)])


def _result_or_fault(engine: Engine, compute: Any, *arguments: Any) -> Any:
    """Give a computation's column on the host, or the row that it refuses."""
    try:
        return to_host(engine, compute(*arguments))
    except RowFault as fault:
        return [fault.row]


def _aggregate(engine: Engine, column: Column, described: ColumnSchema) -> Any:
    groups = _groups(engine, column)
    names = [name for name in AGGREGATES if described.dtype in NUMBER_TYPES or name not in OF_NUMBERS]
    return [_result_or_fault(engine, Aggregate(name, "x", ascending=False), groups, column) for name in names]


def _aggregate_in_slices(engine: Engine, column: Column, described: ColumnSchema) -> Any:
    rising = take_rows(engine, column, Groups(engine, _draw_numbers(engine, 0, len(column), 1), [column]).order)
    half = len(column) // 2
    in_order = partial(iter, [column[:half], column[half:]])
    by_value = partial(iter, [rising[:half], rising[half:]])
    functions = [Aggregate(name, "x") for name in AGGREGATES if name != "list"]
    return [_result_or_fault(engine, aggregate_slices, engine, function, in_order, by_value) for function in functions]


def _look_along_groups(engine: Engine, column: Column, described: ColumnSchema) -> Any:
    groups = _groups(engine, column)
    events = HeldEvents(groups, {"x": column}, "", None)
    functions = Lag(1), Lag(-2), IsAtEnd(is_first=False), HeldOutPart([1, 1])
    return to_host(engine, Sessions(3)(groups, column), *(function(events, "x") for function in functions))


def _look_at_past(engine: Engine, column: Column, described: ColumnSchema) -> Any:
    """Apply each function of a key's past, to groups of random times of which most are events."""
    rows = len(column)
    frame = {"x": column, "time": _draw_numbers(engine, 1, rows, TIMES)}
    groups = Groups(engine, _draw_numbers(engine, 0, rows, 1 + rows // TIMES), [frame["time"]])
    events = HeldEvents(groups, frame, "time", engine.words(_draw_numbers(engine, 2, rows, 4)) > 0)
    functions: list[EventFunction] = [LastValues(3, Past(1), False, 8), AsOf(2, 8)]
    if described.dtype != "string":
        names = [name for name in ROLLING_AGGREGATES if described.dtype in NUMBER_TYPES or name not in OF_NUMBERS]
        functions += [RollingAggregate(name, "x", past) for name in names for past in (Past(), Past(1, 9))]
    results = [_result_or_fault(engine, function, events, "x") for function in functions]
    return [*results, to_host(engine, Elapsed(Past(), 1)(events, "time"))]


def _draw_items(engine: Engine, column: Column, described: ColumnSchema) -> Any:
    """Draw from items of rising weights, without the second and the fourth."""
    xp = engine.arrays
    rows = len(column)
    edges, gaps, removed = (xp.asarray(np.array(own)) for own in ([0, 1, 3, 6, 10, 15, 21], [1, 4], [0, 2, 6]))
    states = engine.seeded_words(0, column).view("int64")
    draws = ItemDraws(states, xp.zeros(rows, "int64"), xp.full(rows, 2, "int64"), edges, gaps, removed)
    return to_host(engine, engine.from_words(engine.draw_items(draws, 3), "int64"))


def _join_keys(engine: Engine, column: Column, described: ColumnSchema) -> Any:
    members = column, _shuffled(engine, column)
    joined = [join(engine, *members) for join in (keys.joined, keys.joined_unless_null, keys.key_unless_null)]
    return to_host(engine, keys.key_of(engine, column), *joined)


def _sum_by_key(engine: Engine, column: Column, described: ColumnSchema) -> Any:
    """Sum a column by keys of its own kind, in two batches. If it has no numbers, only its keys' rows are counted."""
    key = keys.key_of(engine, _shuffled(engine, column))
    summed = [column] if described.dtype in NUMBER_TYPES else []
    summer = engine.summer(described.dtype, {sums.SUM, sums.SQUARES, sums.LOWEST, sums.HIGHEST}, FOLDS)
    half = len(column) // 2
    for start, stop in (0, half), (half, len(column)):
        folds = sums.folds_of(engine, None, FOLDS, start, stop - start)
        summer.add(key[start:stop], [own[start:stop] for own in summed], folds)
    values, slots, amounts = to_host(engine, *engine.combine_sums(summer.flush()).values())
    order = pc.sort_indices(
        pa.table([values, slots], ["value", "slot"]), [("value", "ascending"), ("slot", "ascending")]
    )
    return [own.take(order) for own in (values, slots, amounts)]


def _draw(engine: Engine, column: Column, described: ColumnSchema) -> Any:
    draws = engine.seeded_words(2**64 - 1, column), engine.random_words(7, 3, 2**40, len(column))
    return to_host(engine, *(engine.from_words(words.view("int64"), "uint64") for words in draws))


def _evaluate(texts: Sequence[str], engine: Engine, column: Column, described: ColumnSchema) -> Any:
    other = _shuffled(engine, column)

    def evaluate(text: str) -> Column:
        return Formula(text, ["x", "y"], "Expression", "null")(engine, column, other).column

    return [_result_or_fault(engine, evaluate, text) for text in texts]
