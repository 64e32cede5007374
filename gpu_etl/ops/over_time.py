"""Features from each key's past. A row sees only events from before its own time, so its label cannot leak."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Annotated, Any, NamedTuple

from gpu_etl.core.dtypes import FLOATS, NUMBERS, TIMESTAMP
from gpu_etl.core.errors import OptionError, WorkflowError
from gpu_etl.core.names import suggest
from gpu_etl.core.schema import LABEL_TAGS, ColumnSchema, Tags
from gpu_etl.core.validation import Positive, as_list, checked_by, one_of
from gpu_etl.engines.formulas.evaluation import Formula
from gpu_etl.engines.formulas.syntax import columns_in
from gpu_etl.engines.keyed.clocks import Past
from gpu_etl.engines.keyed.recent import Elapsed, LastValues
from gpu_etl.engines.keyed.rolling import ROLLING_AGGREGATES, RollingAggregate
from gpu_etl.engines.portable import empty_where_null, zero_filled
from gpu_etl.engines.steps import Cast
from gpu_etl.ops.base import (
    NO_LAST_STEPS,
    Further,
    Inputs,
    OnNonfinite,
    Operator,
    Output,
    Results,
    flatten,
    new_column,
    require_numbers,
    require_single,
    round_to,
)
from gpu_etl.ops.dates import TIME_TEXT_ADVICE, Unit, refuse_other_unit
from gpu_etl.ops.durations import Clock, Duration, parse_plain_duration
from gpu_etl.ops.row_work import Condition, OverTime
from gpu_etl.ops.rows import require_condition
from gpu_etl.ops.sequences import find_sort_columns

ALL_TIME = "all"
LONGEST_HISTORY = 100_000


class _Timing(NamedTuple):
    """What an operator's outputs share: their work on whole rows, and how their time column counts time."""

    work: OverTime
    clock: Clock
    past: Past  # with no limit to its reach

    @property
    def keys(self) -> tuple[str, ...]:
        return self.work.sources[: self.work.keys]

    def values_among(self, columns: Sequence[ColumnSchema]) -> list[ColumnSchema]:
        """Leave the key's columns out of an operator's input, unless there are no others."""
        return [column for column in columns if column.name not in self.keys] or list(columns)


@dataclass(frozen=True)
class TimeOperator(Operator):
    """What the operators on each key's past share."""

    takes_fractions = True
    cast_advice = TIME_TEXT_ADVICE

    key: Further
    _: KW_ONLY
    where: str | None = None
    delay: Duration = 0
    unit: Unit | None = None

    def check(self) -> None:
        if self.where is not None:
            columns_in(self.where)

    def _timing(self, inputs: Inputs, time: Further, needs_unit: bool, goes_by_order: bool = False) -> _Timing:
        """Find the key, the time and the columns of `where`. `needs_unit` says that seconds come into the result."""
        label = type(self).__name__
        names, key_count = find_sort_columns(self, inputs, self.key, time)
        if len(names) != key_count + 1:
            raise WorkflowError(f"{label} takes one column of times.")
        [column] = inputs.further(time)
        if column.dtype == "bool":
            raise WorkflowError(f"{label} needs times, but column {column.name} is bool.")
        is_text = column.dtype == "string"
        clock = Clock(TIMESTAMP if is_text else column.dtype, self.unit)

        taken_for_seconds = None
        if column.dtype in NUMBERS and (needs_unit or isinstance(self.delay, str)):
            refuse_other_unit(label, column.name, inputs.first_numbers(column.name), self.unit)
            taken_for_seconds = None if self.unit else column.name
        steps = [Cast(TIMESTAMP)] if is_text else []
        work = OverTime(label, names, key_count, goes_by_order, steps, self._condition(inputs))
        return _Timing(work, clock, Past(clock.span(self.delay), None, taken_for_seconds))

    def _condition(self, inputs: Inputs) -> Condition | None:
        if self.where is None:
            return None
        owner = f"{type(self).__name__}'s `where`"
        names = require_condition(owner, self.where, inputs.further(tuple(columns_in(self.where))))
        return Condition(names, Formula(self.where, names, owner, "error"))


def _as_feature(column: ColumnSchema) -> ColumnSchema:
    """Take off the tags that would make the past of a label, or of a weight, pass for one."""
    return replace(column, tags=column.tags - LABEL_TAGS - {Tags.BINARY, Tags.MULTI_CLASS, Tags.WEIGHT})


def _parse_windows(value: Any) -> Any:
    return tuple(window if window == ALL_TIME else parse_plain_duration(window) for window in as_list(value))


def _parse_aggregates(value: Any) -> Any:
    names = tuple(getattr(one, "__name__", one) for one in as_list(value))
    for name in names:
        if name not in ROLLING_AGGREGATES:
            raise WorkflowError(
                f"'{name}' is not one of Rolling's aggregates. {suggest(str(name), ROLLING_AGGREGATES)}"
            )
    return names


@dataclass(frozen=True)
class Rolling(TimeOperator):
    """Give `<key>_<column>_<agg>_<window>`: an aggregate of the key's events in a window that ends before each row.

    >>> import gpu_etl as ge, pyarrow as pa
    >>> graph = ["click"] >> Rolling("user", "ts", "1m", ["count", "sum"])
    >>> ge.Workflow(graph).transform(pa.table({"user": [1, 1, 1], "ts": [0, 60, 61], "click": [1, 0, 1]})).to_pydict()
    {'user_click_count_1m': [0, 1, 1], 'user_click_sum_1m': [0, 1, 0]}
    """

    time: Further
    windows: Annotated[Any, checked_by(_parse_windows)]
    aggs: Annotated[Any, checked_by(_parse_aggregates)] = ("count",)
    _: KW_ONLY
    on_nonfinite: OnNonfinite = "error"

    def check(self) -> None:
        super().check()
        for option in ("windows", "aggs"):
            if not getattr(self, option):
                raise OptionError(f"{option} is empty. Give at least one.", (option,))
        if any(Clock("float64").length(window) == 0 for window in self.windows if window != ALL_TIME):
            raise OptionError(f"a window of 0 holds no event. For all of the past, write '{ALL_TIME}'.", ("windows",))

    def outputs(self, inputs: Inputs, results: Results) -> list[Output]:
        needs_unit = any(isinstance(window, str) and window != ALL_TIME for window in self.windows)
        timing = self._timing(inputs, self.time, needs_unit)
        columns = require_single(self, timing.values_among(flatten(inputs)))
        return [
            self._aggregate(timing, column, how, window)
            for column in columns
            for how in self.aggs
            for window in self.windows
        ]

    def _aggregate(self, timing: _Timing, column: ColumnSchema, how: str, window: int | float | str) -> Output:
        """Describe one aggregate of one column over one window, in the type that Groupby gives it."""
        rounding = NO_LAST_STEPS
        if how == "count":
            dtype = "int32"
        elif how in ("min", "max"):
            if column.dtype == "string":
                raise WorkflowError(f"Rolling takes the {how} of numbers and times, but column {column.name} is text.")
            dtype = column.dtype
        else:
            require_numbers(self, [column])
            dtype = "int64" if how == "sum" and column.dtype not in FLOATS else "float32"
        if dtype in FLOATS:
            rounding = round_to(dtype, self.on_nonfinite)

        name = "_".join([*timing.keys, column.name, how, str(window)])
        schema = _as_feature(new_column(column, name, dtype, *([Tags.CONTINUOUS] if dtype in NUMBERS else [])))
        reach = None if window == ALL_TIME else timing.clock.span(self.delay, window)
        function = RollingAggregate(how, column.name, replace(timing.past, reach=reach))
        is_count = how == "count"
        for_null_keys = [zero_filled] if how in ("count", "sum") else []  # their rows are in no group
        return Output(
            schema,
            column.name,
            rows=timing.work,
            gives=function,
            then=for_null_keys,
            last_steps=rounding,
            is_always_whole=is_count,
        )


@dataclass(frozen=True)
class History(TimeOperator):
    """Give `<column>_history`: the values of the key's last `length` events before each row, oldest first.

    With `ties="order"`, a row also sees the events of its own time that come before it in the input.

    >>> import gpu_etl as ge, pyarrow as pa
    >>> events = pa.table({"user": [1, 1, 2, 1], "ts": [0, 5, 6, 9], "item": [7, 8, 7, 9]})
    >>> ge.Workflow(["item"] >> History("user", "ts", 2)).transform(events).to_pydict()
    {'item_history': [[], [7], [], [7, 8]]}
    """

    time: Further
    length: Positive
    _: KW_ONLY
    ties: Annotated[str, one_of("skip", "order")] = "skip"

    def check(self) -> None:
        super().check()
        if self.length > LONGEST_HISTORY:
            raise OptionError(f"length is {self.length:,}, and the most is {LONGEST_HISTORY:,}.", ("length",))
        if self.ties == "order" and Clock("float64").length(self.delay):
            raise OptionError("ties='order' takes events of a row's own time, which `delay` leaves out.", ("ties",))

    def outputs(self, inputs: Inputs, results: Results) -> list[Output]:
        takes_ties = self.ties == "order"
        timing = self._timing(inputs, self.time, needs_unit=False, goes_by_order=takes_ties)
        outputs = []
        for column in require_single(self, timing.values_among(flatten(inputs))):
            schema = _as_feature(replace(column, name=f"{column.name}_history", is_list=True)).with_tags(Tags.LIST)
            function = LastValues(self.length, timing.past, takes_ties, inputs.estimate_bytes(column.name))
            outputs.append(Output(schema, column.name, rows=timing.work, gives=function, then=[empty_where_null]))
        return outputs


@dataclass(frozen=True)
class TimeSince(TimeOperator):
    """Give `<key>_<column>_since`: the seconds since the key's last event before each row. Its input is the time.

    >>> import gpu_etl as ge, pyarrow as pa
    >>> ge.Workflow(["ts"] >> TimeSince("user")).transform(pa.table({"user": [1, 2, 1], "ts": [3, 4, 9]})).to_pydict()
    {'user_ts_since': [None, None, 6.0]}
    """

    def outputs(self, inputs: Inputs, results: Results) -> list[Output]:
        keys = [column.name for column in inputs.further(self.key)]
        times = [column for column in flatten(inputs) if column.name not in keys]
        timing = self._timing(inputs, tuple(column.name for column in times), needs_unit=True)
        [time] = times
        schema = ColumnSchema("_".join([*keys, time.name, "since"]), "float64", tags=frozenset([Tags.CONTINUOUS]))
        function = Elapsed(timing.past, int(timing.clock.per_second) if time.dtype in NUMBERS else 1)
        return [Output(schema, time.name, timing.work.time_steps, rows=timing.work, gives=function)]
