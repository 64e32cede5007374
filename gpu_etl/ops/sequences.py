"""Operators on all the rows that share a key, wherever in the dataset they lie."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, replace
from typing import Annotated, Any, NamedTuple

from gpu_etl.core.dtypes import FLOATS, NUMBERS, TIMESTAMP
from gpu_etl.core.errors import OptionError, WorkflowError
from gpu_etl.core.names import expand_keys, suggest
from gpu_etl.core.schema import ColumnSchema, Tags
from gpu_etl.core.validation import as_list, checked_by
from gpu_etl.engines.keyed.aggregates import AGGREGATES, OF_NUMBERS, Aggregate
from gpu_etl.engines.keyed.recent import Lag
from gpu_etl.engines.keyed.windows import Sessions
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
    passed_on,
    require_numbers,
    require_single,
    round_to,
)
from gpu_etl.ops.constants import Float32
from gpu_etl.ops.dates import TIME_TEXT_ADVICE, Unit, refuse_spelt_dates, seconds_check
from gpu_etl.ops.durations import Clock, parse_duration
from gpu_etl.ops.row_work import Grouping, OverEvents, Windowing


def _parse_aggregates(value: Any) -> Any:
    """Check `aggs`: one aggregate, a list of them, or a mapping by column. A function stands for its name."""
    if isinstance(value, Mapping):
        return expand_keys({str(name): _parse_aggregates(some) for name, some in value.items()})
    names = [getattr(one, "__name__", one) for one in as_list(value)]
    for name in names:
        if name not in AGGREGATES:
            raise WorkflowError(f"'{name}' is not an aggregate. {suggest(str(name), AGGREGATES)}")
    return tuple(names)


class SortColumns(NamedTuple):
    """The columns that rows are sorted by: the key's, and then those that order each key's rows."""

    names: tuple[str, ...]
    key_count: int


def find_sort_columns(op: Operator, inputs: Inputs, keys: Further, order: Further) -> SortColumns:
    """Find the columns that an operator's options name as its key and its order."""
    key_columns = require_single(op, inputs.further(keys or ()))
    order_columns = require_single(op, inputs.further(order or ()))
    if not key_columns:
        raise WorkflowError(f"{type(op).__name__} needs at least one column to group by.")
    inputs.use_as_keys(key_columns)
    names = tuple(column.name for column in key_columns + order_columns)
    return SortColumns(names, len(key_columns))


def _require_amounts(op: Operator, column: ColumnSchema) -> None:
    """Refuse a column whose values cannot be subtracted."""
    require_single(op, [column])
    if column.dtype == "string":
        raise WorkflowError(
            f"{type(op).__name__} needs numbers or times, but column {column.name} is text. "
            "Declare its type in `dtypes`."
        )


@dataclass(frozen=True)
class Groupby(Operator):
    """Give a row for each key, by rising key, with `<column>_<aggregate>`. Null keys' rows are dropped and counted.

    >>> import gpu_etl as ge, pyarrow as pa
    >>> graph = ["user", "item"] >> Groupby("user", sort_cols="ts", aggs=["list", "count"])
    >>> ge.Workflow(graph).transform(pa.table({"user": [2, 1, 2], "item": [7, 8, 9], "ts": [5, 0, 1]})).to_pydict()
    {'user': [1, 2], 'item_list': [[8], [9, 7]], 'item_count': [1, 2]}
    """

    takes_fractions = True

    groupby_cols: Further
    sort_cols: Further | None = None
    aggs: Annotated[Any, checked_by(_parse_aggregates)] = ("list",)
    name_sep: str = "_"
    ascending: bool = True
    _: KW_ONLY
    on_nonfinite: OnNonfinite = "error"

    def outputs(self, inputs: Inputs, results: Results) -> list[Output]:
        """Describe the input columns that are keys, and then each aggregate of each column."""
        work = Grouping("Groupby", *find_sort_columns(self, inputs, self.groupby_cols, self.sort_cols))
        keys = work.sources[: work.keys]
        columns = flatten(inputs)
        outputs = []
        for column in columns:
            if column.name in keys:
                outputs.append(Output(column, column.name, rows=work, gives=Aggregate("first", column.name)))
        if isinstance(self.aggs, Mapping):
            wanted = list(zip(inputs.further(tuple(self.aggs)), self.aggs.values(), strict=True))
        else:
            wanted = [(column, self.aggs) for column in columns if column.name not in keys]
        for column, aggregates in wanted:
            outputs += [self._aggregate(inputs, column, how, work) for how in aggregates]
        return outputs

    def _aggregate(self, inputs: Inputs, column: ColumnSchema, how: str, work: Grouping) -> Output:
        """Describe one aggregate of one column."""
        if column.is_list and how not in ("first", "last", "count"):
            raise WorkflowError(
                f"Groupby cannot take the {how} of {column.name}, a list. It has first, last and count."
            )
        name = f"{column.name}{self.name_sep}{how}"
        is_count = how in ("count", "nunique")
        rounding = NO_LAST_STEPS
        if how in OF_NUMBERS:
            require_numbers(self, [column])
            if how == "sum" and column.dtype not in FLOATS:
                schema = new_column(column, name, "int64")
            else:
                schema = new_column(column, name, "float32")
                rounding = round_to("float32", self.on_nonfinite)
        elif is_count:
            schema = new_column(column, name, "int32")
        elif how == "list":
            schema = replace(column, name=name, is_list=True).with_tags(Tags.LIST)
        else:
            schema = replace(column, name=name)
        text_order = inputs.text_order(column.name) if how in ("min", "max") else None
        aggregate = Aggregate(how, column.name, self.ascending, text_order)
        return Output(schema, column.name, rows=work, gives=aggregate, last_steps=rounding, is_always_whole=is_count)


@dataclass(frozen=True)
class DifferenceLag(Operator):
    """Subtract from each value the one `shift` rows earlier with the same key, or give null. Rows stay in order.

    >>> import gpu_etl as ge, pyarrow as pa
    >>> ge.Workflow(["ts"] >> DifferenceLag("user")).transform(pa.table({"user": [1, 2, 1], "ts": [3, 4, 9]}))[0][2]
    <pyarrow.FloatScalar: 6.0>
    """

    takes_fractions = True

    partition_cols: Further
    shift: Annotated[tuple[int, ...], checked_by(as_list)] = (1,)
    _: KW_ONLY
    sort_cols: Further | None = None
    out_dtype: Float32 = "float32"
    on_nonfinite: OnNonfinite = "error"

    def check(self) -> None:
        if not self.shift or max(map(abs, self.shift)) >= 2**31:
            raise OptionError("shift takes one or more whole numbers, below 2^31 in size.", ("shift",))

    def outputs(self, inputs: Inputs, results: Results) -> list[Output]:
        """Describe a difference for each shift of each input column that is not a key."""
        work = OverEvents("DifferenceLag", *find_sort_columns(self, inputs, self.partition_cols, self.sort_cols))
        keys = work.sources[: work.keys]
        rounding = round_to(self.out_dtype, self.on_nonfinite)
        outputs = []
        for column in flatten(inputs):
            if column.name in keys:
                continue
            _require_amounts(self, column)
            for shift in self.shift:
                schema = new_column(column, f"{column.name}_difference_lag_{shift}", self.out_dtype, Tags.CONTINUOUS)
                outputs.append(Output(schema, column.name, rows=work, gives=Lag(shift), last_steps=rounding))
        return outputs


@dataclass(frozen=True)
class Sessionize(Operator):
    """Add a column that numbers sessions. A key's rows, by `time`, start a new one after a pause of more than `gap`.

    >>> import gpu_etl as ge, pyarrow as pa
    >>> graph = ["user", "ts"] >> Sessionize("user", "ts", "30m")
    >>> ge.Workflow(graph).transform(pa.table({"user": [1, 1, 1, 2], "ts": [0, 9000, 60, 0]})).to_pydict()["session"]
    [0, 1, 0, 2]
    """

    takes_fractions = True
    cast_advice = TIME_TEXT_ADVICE

    key: Further
    time: Further
    gap: Annotated[int | float | str, checked_by(parse_duration)]
    _: KW_ONLY
    name: str = "session"
    unit: Unit | None = None

    def outputs(self, inputs: Inputs, results: Results) -> list[Output]:
        """Pass the input columns on, and add the number of each row's session."""
        work = Windowing("Sessionize", *find_sort_columns(self, inputs, self.key, self.time))
        times = inputs.further(self.time)
        if len(times) != 1:
            raise WorkflowError("Sessionize takes one column of times.")
        [time] = times
        casts = [Cast(TIMESTAMP)] if time.dtype == "string" else []
        check = None
        if time.dtype in NUMBERS and self.unit is None:
            refuse_spelt_dates("Sessionize", time.name, inputs.first_numbers(time.name))
            # A gap that is a number is in the column's own unit, whatever that is.
            check = seconds_check(self, time) if isinstance(self.gap, str) else None
        schema = ColumnSchema(self.name, "int64", tags=frozenset([Tags.SESSION_ID]))
        numbering = Sessions(self._convert_gap(time))
        sessions = Output(schema, time.name, casts, check, rows=work, gives=numbering, is_always_whole=True)
        return [*passed_on(flatten(inputs)), sessions]

    def _convert_gap(self, time: ColumnSchema) -> float:
        """Give the gap in the unit of a column of numbers, or in seconds for a column of times."""
        if not isinstance(self.gap, str):
            return self.gap
        return float(Clock("float64", self.unit if time.dtype in NUMBERS else None).length(self.gap))
