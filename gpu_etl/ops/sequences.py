"""Operators on all the rows that share a key, wherever in the dataset they lie."""

import re
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, replace
from typing import Annotated, Any

from gpu_etl.core.dtypes import FLOATS, NUMBERS, TIMESTAMP
from gpu_etl.core.errors import OptionError, WorkflowError
from gpu_etl.core.names import expand_keys, suggest
from gpu_etl.core.schema import ColumnSchema, Tags
from gpu_etl.core.validation import checked_by
from gpu_etl.engines.host.groups import AGGREGATES, OF_NUMBERS, Aggregate, Lag, Sessions
from gpu_etl.engines.steps import Cast, Finite, Round, Step
from gpu_etl.engines.times import PER_SECOND
from gpu_etl.ops.base import (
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
)
from gpu_etl.ops.constants import Float32
from gpu_etl.ops.dates import Unit, refuse_spelt_dates, seconds_check
from gpu_etl.ops.row_work import Grouping, Windowing

_SECONDS = {"s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}


def _aggregates(value: Any) -> Any:
    if isinstance(value, Mapping):
        return expand_keys({str(name): _aggregates(some) for name, some in value.items()})
    names = [getattr(one, "__name__", one) for one in (value if isinstance(value, list | tuple) else [value])]
    for name in names:
        if name not in AGGREGATES:
            raise WorkflowError(f"'{name}' is not an aggregate. {suggest(str(name), AGGREGATES)}")
    return tuple(names)


def _sources(op: Operator, inputs: Inputs, keys: Further, sort: Further) -> tuple[tuple[str, ...], int]:
    found = [require_single(op, inputs.further(option or ())) for option in (keys, sort)]
    if not found[0]:
        raise WorkflowError(f"{type(op).__name__} needs at least one column to group by.")
    inputs.use_as_keys(found[0])
    return tuple(column.name for column in flatten(found)), len(found[0])


def _rounding(dtype: str, on_nonfinite: Any) -> tuple[str, list[Step]]:
    return "float64", [Round(dtype), Finite(on_nonfinite)]


def _require_amounts(op: Operator, column: ColumnSchema) -> None:
    if require_single(op, [column])[0].dtype == "string":
        raise WorkflowError(
            f"{type(op).__name__} needs numbers or times, but column {column.name} is text. "
            "Declare its type in `dtypes`."
        )


@dataclass(frozen=True)
class Groupby(Operator):
    """A row for each key, by rising key, with `<column>_<aggregate>`. Rows with a null key are dropped and counted.

    >>> import gpu_etl as ge, pyarrow as pa
    >>> graph = ["user", "item"] >> Groupby("user", sort_cols="ts", aggs=["list", "count"])
    >>> ge.Workflow(graph).transform(pa.table({"user": [2, 1, 2], "item": [7, 8, 9], "ts": [5, 0, 1]})).to_pydict()
    {'user': [1, 2], 'item_list': [[8], [9, 7]], 'item_count': [1, 2]}
    """

    takes_fractions = True

    groupby_cols: Further
    sort_cols: Further | None = None
    aggs: Annotated[Any, checked_by(_aggregates)] = ("list",)
    name_sep: str = "_"
    ascending: bool = True
    _: KW_ONLY
    on_nonfinite: OnNonfinite = "error"

    def outputs(self, inputs: Inputs, results: Results) -> list[Output]:
        work = Grouping("Groupby", *_sources(self, inputs, self.groupby_cols, self.sort_cols))
        keys, columns = work.sources[: work.keys], flatten(inputs)
        outputs = [Output(c, c.name, rows=work, gives=Aggregate("first", c.name)) for c in columns if c.name in keys]
        if isinstance(self.aggs, Mapping):
            wanted = list(zip(inputs.further(tuple(self.aggs)), self.aggs.values(), strict=True))
        else:
            wanted = [(column, self.aggs) for column in columns if column.name not in keys]
        return outputs + [self._aggregate(inputs, column, how, work) for column, some in wanted for how in some]

    def _aggregate(self, inputs: Inputs, column: ColumnSchema, how: str, work: Grouping) -> Output:
        name, rounding = f"{column.name}{self.name_sep}{how}", ("", list[Step]())
        if column.is_list and how not in ("first", "last", "count"):
            raise WorkflowError(
                f"Groupby cannot take the {how} of {column.name}, a list. It has first, last and count."
            )
        if how in OF_NUMBERS:
            is_whole = how == "sum" and require_numbers(self, [column])[0].dtype not in FLOATS
            schema = new_column(require_numbers(self, [column])[0], name, "int64" if is_whole else "float32")
            rounding = rounding if is_whole else _rounding("float32", self.on_nonfinite)
        elif how in ("count", "nunique"):
            schema = new_column(column, name, "int32")
        else:
            schema = replace(column, name=name)
            if how == "list":
                schema = replace(schema, is_list=True).with_tags(Tags.LIST)
        text_order = inputs.text_order(column.name) if how in ("min", "max") else None
        gives, is_count = Aggregate(how, column.name, self.ascending, text_order), how in ("count", "nunique")
        return Output(schema, column.name, rows=work, gives=gives, last_steps=rounding, is_always_whole=is_count)


def _shifts(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


@dataclass(frozen=True)
class DifferenceLag(Operator):
    """Each value less the one `shift` rows earlier among the rows with its key, or else null. Rows stay in order.

    >>> import gpu_etl as ge, pyarrow as pa
    >>> ge.Workflow(["ts"] >> DifferenceLag("user")).transform(pa.table({"user": [1, 2, 1], "ts": [3, 4, 9]}))[0][2]
    <pyarrow.FloatScalar: 6.0>
    """

    takes_fractions = True

    partition_cols: Further
    shift: Annotated[tuple[int, ...], checked_by(_shifts)] = (1,)
    _: KW_ONLY
    sort_cols: Further | None = None
    out_dtype: Float32 = "float32"
    on_nonfinite: OnNonfinite = "error"

    def check(self) -> None:
        if not self.shift or max(map(abs, self.shift)) >= 2**31:
            raise OptionError("shift takes one or more whole numbers, below 2^31 in size.", ("shift",))

    def outputs(self, inputs: Inputs, results: Results) -> list[Output]:
        work = Windowing("DifferenceLag", *_sources(self, inputs, self.partition_cols, self.sort_cols))
        outputs, rounding = [], _rounding(self.out_dtype, self.on_nonfinite)
        for column in (column for column in flatten(inputs) if column.name not in work.sources[: work.keys]):
            _require_amounts(self, column)
            for shift in self.shift:
                schema = new_column(column, f"{column.name}_difference_lag_{shift}", self.out_dtype, Tags.CONTINUOUS)
                outputs.append(Output(schema, column.name, rows=work, gives=Lag(shift), last_steps=rounding))
        return outputs


def _gap(value: Any) -> Any:
    value = f"{value.total_seconds()}s" if hasattr(value, "total_seconds") else value
    is_number = isinstance(value, int | float) and 0 <= value < 2**63
    if not (is_number or (isinstance(value, str) and _seconds(value) is not None)):
        raise WorkflowError(f"expected a number or a time such as 90s, 30m, 2h or 1d, but got {value!r:.80}.")
    return value


def _seconds(text: str) -> float | None:
    match = re.fullmatch(r"(\d{1,18}(?:\.\d*)?) ?([a-z]+)", text.strip().lower())
    return float(match[1]) * _SECONDS[match[2]] if match and match[2] in _SECONDS else None


@dataclass(frozen=True)
class Sessionize(Operator):
    """Add a column that numbers sessions. A key's rows, by `time`, start a new one after a pause of more than `gap`.

    >>> import gpu_etl as ge, pyarrow as pa
    >>> graph = ["user", "ts"] >> Sessionize("user", "ts", "30m")
    >>> ge.Workflow(graph).transform(pa.table({"user": [1, 1, 1, 2], "ts": [0, 9000, 60, 0]})).to_pydict()["session"]
    [0, 1, 0, 2]
    """

    takes_fractions = True
    cast_advice = "Text is read as ISO 8601. Give any other spelling in the read option `time_format`"

    key: Further
    time: Further
    gap: Annotated[int | float | str, checked_by(_gap)]
    _: KW_ONLY
    name: str = "session"
    unit: Unit | None = None

    def outputs(self, inputs: Inputs, results: Results) -> list[Output]:
        work, times = Windowing("Sessionize", *_sources(self, inputs, self.key, self.time)), inputs.further(self.time)
        if len(times) != 1:
            raise WorkflowError("Sessionize takes one column of times.")
        [time] = times
        casts, check = [Cast(TIMESTAMP)] if time.dtype == "string" else [], None
        if time.dtype in NUMBERS and self.unit is None:
            refuse_spelt_dates(self, inputs, time)
            # A gap that is a number is in the column's own unit, whatever that is.
            check = seconds_check(self, time) if isinstance(self.gap, str) else None
        schema, gives = ColumnSchema(self.name, "int64", tags=frozenset([Tags.SESSION_ID])), Sessions(self._gap(time))
        sessions = Output(schema, time.name, casts, check, rows=work, gives=gives, is_always_whole=True)
        return [*passed_on(flatten(inputs)), sessions]

    def _gap(self, time: ColumnSchema) -> float:
        if not isinstance(self.gap, str):
            return self.gap
        return (_seconds(self.gap) or 0) * (PER_SECOND[self.unit or "s"] if time.dtype in NUMBERS else 1)
