"""Matching a table as of a time. Its rows are the events of the data's rows.

A small table is held, and searched by each batch. Any other meets the rows in an exchange by key.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from gpu_etl.core.dtypes import FLOATS, NUMBERS, TIMESTAMP, is_time
from gpu_etl.core.errors import OptionError
from gpu_etl.core.names import internal_name
from gpu_etl.core.schema import ColumnSchema
from gpu_etl.engines.base import Column, Engine
from gpu_etl.engines.keyed.clocks import LONGEST_SPAN, Span, require_seconds
from gpu_etl.engines.keyed.events import clipped
from gpu_etl.engines.keyed.keys import key_unless_null
from gpu_etl.engines.keyed.recent import AsOf
from gpu_etl.execution import passes
from gpu_etl.execution.checkpoints import digest_of
from gpu_etl.execution.prepare import held_as_of
from gpu_etl.execution.prepare.matching import (
    KEY,
    MATCHES,
    TABLE_NAME,
    TIME,
    TO_COMMON_TYPE,
    TO_TIMES,
    JoinTimes,
    Matched,
    Pairing,
)
from gpu_etl.execution.prepare.rows import Grouped, StepRows, Windowed, call
from gpu_etl.execution.runner import Runner
from gpu_etl.ops.dates import describe_times, refuse_other_unit
from gpu_etl.ops.durations import Clock
from gpu_etl.ops.row_work import OverTime
from gpu_etl.plan.columns import Bound
from gpu_etl.plan.expressions import Call
from gpu_etl.plan.view import EventSource, View
from gpu_etl.sources.source import Source
from gpu_etl.stats.table import Table

_EVENT = ColumnSchema(internal_name("event"), "int64")  # the number of a row's match in a held table
_FOUND = ColumnSchema(internal_name("found"), "bool")  # true in the table's rows


def pair_times(
    source: Source,
    in_data: ColumnSchema,
    table: Source,
    in_table: ColumnSchema,
    tolerance: int | float | str | None,
    unit: str | None,
) -> JoinTimes:
    """Choose the clock by which two columns of times are compared, and refuse two that plainly count otherwise."""
    dtypes = [TIMESTAMP if own.dtype == "string" else own.dtype for own in (in_data, in_table)]
    described = f"{in_data.name} is {in_data.dtype} in the data, but {in_table.name} is {in_table.dtype} in the table"
    if all(map(is_time, dtypes)):
        return JoinTimes(in_data.name, in_table.name, max(map(Clock, dtypes), key=lambda own: own.per_second), False)
    if not all(dtype in NUMBERS and dtype != "bool" for dtype in dtypes):
        advice = "Read both as times. The read option `time_format` takes '%s' for seconds since 1970"
        raise OptionError(f"join's `time`: {described}. {advice}.", ("time",))

    numbers = {
        in_data.name: source.first_numbers(in_data.name),
        f"{in_table.name} of the table": table.first_numbers(in_table.name),
    }
    own_unit, other_unit = map(describe_times, numbers.values())
    if own_unit and other_unit and own_unit != other_unit:
        raise OptionError(
            f"join's `time`: {in_data.name} holds {own_unit}, but the table's {in_table.name} holds {other_unit}.\n"
            "Store both in one unit; or read both as times with `time_format`, which takes '%s' for seconds.",
            ("time",),
        )
    needs_unit = isinstance(tolerance, str)
    if needs_unit:
        for name, first_numbers in numbers.items():
            refuse_other_unit("The join", name, first_numbers, unit)
    dtype = "float64" if any(dtype in FLOATS for dtype in dtypes) else "int64"
    return JoinTimes(in_data.name, in_table.name, Clock(dtype, unit), needs_unit and unit is None)


def check_table_types(table: Source, runner: Runner, pairing: Pairing) -> None:
    """Read the columns of a table whose types were guessed. A pass over the rows could not start again for them."""
    view = View(table, TABLE_NAME)

    def check_types(attempt: Runner) -> None:
        passes.measure(view, attempt, passes.guessed({name: table.read_type(name) for name in pairing.table_columns}))

    passes.restarting(
        table, runner.root.within("table", digest_of((table.identity, pairing.table_columns))), check_types
    )


def match(rows: StepRows, pairing: Pairing, tolerance: int | float | str | None) -> Matched:
    """Give each row the values of its key's latest row in the table."""
    times = pairing.times
    assert times is not None
    view = View(pairing.table, TABLE_NAME)
    table = StepRows.of(view, passes.partitions_of(view, rows.runner), rows.runner.within("table"), rows.label)
    values = {own.name: replace(own, name=_value_name(own)) for own in pairing.added}
    table = table.add(
        [
            *_comparable(table, pairing, [key.in_table for key in pairing.keys], times.in_table),
            *(Bound(own, table.read(name)) for name, own in values.items()),
        ]
    )
    rows = rows.add(_comparable(rows, pairing, [key.in_data for key in pairing.keys], times.in_data))

    span = None if tolerance is None else times.clock.span(tolerance)
    value_bytes = {_value_name(own): pairing.table.estimate_bytes(own.name) for own in pairing.added}
    if held := held_as_of.hold(table, value_bytes, rows):
        matched = _search_held(rows, pairing, held, span)
    else:
        matched = _exchange(rows, pairing, table, span, value_bytes)
    return Matched(matched, lambda kept: kept)


def _search_held(rows: StepRows, pairing: Pairing, table: Table, span: Span | None) -> StepRows:
    """Add MATCHES and the table's columns, by searching the table for each batch."""
    find = held_as_of.FindEvents(table, span)
    rows = rows.add([Bound(_EVENT, call(find, rows.read(KEY), rows.read(TIME)))])
    events = rows.read(_EVENT.name)
    added = [Bound(MATCHES, Call(events, partial(held_as_of.count_matches, table)))]
    for column in pairing.added:
        added.append(Bound(column, Call(events, partial(held_as_of.fetch_values, table, _value_name(column)))))
    return rows.add(added)


def _exchange(
    rows: StepRows, pairing: Pairing, table: StepRows, span: Span | None, value_bytes: Mapping[str, int]
) -> StepRows:
    """Add MATCHES and the table's columns, by a window whose events are the table."""
    table = table.with_constants([_FOUND], True)
    # The data's rows lack the table's values, and so are no events themselves.
    rows = rows.among(None, [EventSource(table.source, TABLE_NAME, is_earlier=False)])

    members = {key.in_data: rows.read(_key_name(place)) for place, key in enumerate(pairing.keys)}
    grouped = Grouped(members, rows.read(KEY), {TIME: rows.read(TIME)})
    results = [Windowed(_FOUND, AsOf(span, 1), table.read(_FOUND.name))]
    for column in pairing.added:
        name = _value_name(column)
        results.append(Windowed(column, AsOf(span, value_bytes[name], column.is_list), table.read(name)))
    rows = rows.over_events(OverTime, grouped, results)
    return rows.add([Bound(MATCHES, Call(rows.read(_FOUND.name), _count_found))])


def _value_name(column: ColumnSchema) -> str:
    return internal_name(f"value {column.name}")


def _key_name(place: int) -> str:
    return internal_name(f"key {place}")


def _comparable(side: StepRows, pairing: Pairing, keys: list[str], time: str) -> list[Bound]:
    """Give one side's key and time, under the names and in the types that the other side has too."""
    times = pairing.times
    assert times is not None
    columns = [
        Bound(ColumnSchema(_key_name(place), key.dtype), side.column(name).cast(key.dtype, TO_COMMON_TYPE).expression)
        for place, (name, key) in enumerate(zip(keys, pairing.keys, strict=True))
    ]
    key_dtype = columns[0].schema.dtype if len(columns) == 1 else "string"
    columns.append(Bound(ColumnSchema(KEY, key_dtype), call(key_unless_null, *(own.expression for own in columns))))
    column = side.column(time)
    if times.clock.dtype in NUMBERS:
        numbers = column.cast(times.clock.dtype, TO_COMMON_TYPE).expression
        checked = Call(numbers, partial(_pass_seconds, time)) if times.are_taken_for_seconds else numbers
        return [*columns, Bound(ColumnSchema(TIME, times.clock.dtype), checked)]
    if column.schema.dtype == "string":
        column = column.cast(TIMESTAMP, TO_TIMES)
    factor = int(times.clock.per_second / Clock(column.schema.dtype).per_second)
    return [*columns, Bound(ColumnSchema(TIME, "int64"), Call(column.expression, partial(_count_ticks, factor)))]


def _pass_seconds(name: str, engine: Engine, numbers: Column) -> Column:
    require_seconds(engine, numbers, name)
    return numbers


def _count_ticks(factor: int, engine: Engine, times: Column) -> Column:
    """Give times as counts of a finer unit. One that lies beyond that unit's range stays beyond all within it."""
    most = (LONGEST_SPAN - 1) // factor
    return engine.from_words(
        clipped(engine, engine.words(times), -most, most) * factor, "int64", engine.validity(times)
    )


def _count_found(engine: Engine, found: Column) -> Column:
    return engine.from_words(engine.validity(found).astype("int64"), "int64")
