"""Matching a table as of a time. Its rows are the events of the data's rows, and meet them in an exchange by key."""

from dataclasses import replace
from functools import partial

from gpu_etl.core.dtypes import FLOATS, NUMBERS, TIMESTAMP, is_time
from gpu_etl.core.errors import OptionError
from gpu_etl.core.names import internal_name
from gpu_etl.core.schema import ColumnSchema
from gpu_etl.engines.base import Column, Engine
from gpu_etl.engines.keyed.clocks import LONGEST_SPAN, require_seconds
from gpu_etl.engines.keyed.events import clipped
from gpu_etl.engines.keyed.keys import key_unless_null
from gpu_etl.engines.keyed.recent import AsOf
from gpu_etl.execution import passes
from gpu_etl.execution.checkpoints import digest_of
from gpu_etl.execution.prepare.matching import MATCHES, TABLE_NAME, JoinTimes, Matched, Pairing
from gpu_etl.execution.prepare.rows import Grouped, StepRows, Windowed, call
from gpu_etl.execution.runner import Runner
from gpu_etl.ops.dates import describe_times, refuse_other_unit
from gpu_etl.ops.durations import Clock
from gpu_etl.ops.row_work import OverTime
from gpu_etl.plan.columns import Bound
from gpu_etl.plan.expressions import Call
from gpu_etl.plan.view import EventSource, View
from gpu_etl.sources.source import Source

_TIME = internal_name("time")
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
    values = {own.name: replace(own, name=internal_name(f"value {own.name}")) for own in pairing.added}
    table = table.add(
        [
            *_comparable(table, pairing, [key.in_table for key in pairing.keys], times.in_table),
            *(Bound(own, table.read(name)) for name, own in values.items()),
        ]
    ).with_constants([_FOUND], True)
    rows = rows.add(_comparable(rows, pairing, [key.in_data for key in pairing.keys], times.in_data))
    # The data's rows lack the table's values, and so are no events themselves.
    rows = rows.among(None, [EventSource(table.source, TABLE_NAME, is_earlier=False)])

    span = None if tolerance is None else times.clock.span(tolerance)
    members = {key.in_data: rows.read(_key_name(place)) for place, key in enumerate(pairing.keys)}
    grouped = Grouped(members, call(key_unless_null, *members.values()), {_TIME: rows.read(_TIME)})
    results = [Windowed(_FOUND, AsOf(span, 1), table.read(_FOUND.name))]
    for column in pairing.added:
        function = AsOf(span, pairing.table.estimate_bytes(column.name), column.is_list)
        results.append(Windowed(column, function, table.read(values[column.name].name)))
    rows = rows.over_events(OverTime, grouped, results)
    return Matched(rows.add([Bound(MATCHES, Call(rows.read(_FOUND.name), _count_found))]), lambda kept: kept)


def _key_name(place: int) -> str:
    return internal_name(f"key {place}")


def _comparable(side: StepRows, pairing: Pairing, keys: list[str], time: str) -> list[Bound]:
    """Give one side's key and time, under the names and in the types that the other side has too."""
    times = pairing.times
    assert times is not None
    columns = [
        Bound(ColumnSchema(_key_name(place), key.dtype), side.column(name).cast(key.dtype).expression)
        for place, (name, key) in enumerate(zip(keys, pairing.keys, strict=True))
    ]
    column = side.column(time)
    if times.clock.dtype in NUMBERS:
        numbers = column.cast(times.clock.dtype).expression
        checked = Call(numbers, partial(_pass_seconds, time)) if times.are_taken_for_seconds else numbers
        return [*columns, Bound(ColumnSchema(_TIME, times.clock.dtype), checked)]
    if column.schema.dtype == "string":
        column = column.cast(TIMESTAMP)
    factor = int(times.clock.per_second / Clock(column.schema.dtype).per_second)
    return [*columns, Bound(ColumnSchema(_TIME, "int64"), Call(column.expression, partial(_count_ticks, factor)))]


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
