"""Operators that change a column's type."""

from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from typing import Annotated

from gpu_etl.core.dtypes import FLOATS, INTEGERS, SIGNED, can_cast, in_memory, integer_range, is_time, parse_dtype
from gpu_etl.core.errors import OptionError, WorkflowError
from gpu_etl.core.schema import ColumnSchema
from gpu_etl.core.validation import DType, checked_by, one_of
from gpu_etl.engines import steps
from gpu_etl.engines.host import OnHost, text_and_times
from gpu_etl.ops.base import Inputs, Operator, Output, Results, flatten, require_single
from gpu_etl.sources.read_options import TimeFormat
from gpu_etl.stats.extremes import Extremes


def cast_steps(column: ColumnSchema, dtype: str) -> tuple[ColumnSchema, list[steps.Step]]:
    """Give a column's schema in another type, and the steps that take it there. There are none if it has that type."""
    if in_memory(dtype) == column.dtype:
        return column, []
    if not can_cast(column.dtype, dtype):
        raise WorkflowError(f"Column {column.name} is {column.dtype}, which cannot be turned into {dtype}.")
    table_size = column.table_size if "int" in dtype else None
    return replace(column, dtype=in_memory(dtype), table_size=table_size), [steps.Cast(dtype)]


def parsing_by(pattern: str, column: ColumnSchema, dtype: str) -> OnHost:
    """Make the computation that reads a column as times of this type, by an operator's `format`."""
    if column.dtype not in ("string", *INTEGERS, *FLOATS):
        raise WorkflowError(f"`format` reads text and whole numbers, but column {column.name} is {column.dtype}.")
    return OnHost("times from their `format`", partial(text_and_times.parse_times, column.name, pattern, dtype))


@dataclass(frozen=True)
class Cast(Operator):
    """Change the type. A value that this would damage fails the job. Nulls stay null.

    Text becomes a time as ISO 8601. `format` gives another spelling, of text or of whole numbers.

    >>> import gpu_etl as ge, pyarrow as pa
    >>> ge.Workflow(["x"] >> Cast("int8")).transform(pa.table({"x": ["7", None]})).to_pydict()
    {'x': [7, None]}
    """

    dtype: DType
    _: KW_ONLY
    format: TimeFormat | None = None

    @property
    def takes_fractions(self) -> bool:  # type: ignore[override]
        return self.dtype in FLOATS

    @property
    def cast_advice(self) -> str:  # type: ignore[override]
        if is_time(self.dtype):
            return "Choose a type that holds it. For text that is not ISO 8601, give its `format`"
        return Operator.cast_advice

    def check(self) -> None:
        if self.format and not is_time(self.dtype):
            raise OptionError(f"format is for dates and timestamps, and not for {self.dtype}.", ("format",))

    def outputs(self, inputs: Inputs, results: Results) -> list[Output]:
        outputs = []
        for column in flatten(inputs):
            if self.format:
                schema = replace(column, dtype=self.dtype, table_size=None)
                outputs.append(Output(schema, column.name, compute=parsing_by(self.format, column, self.dtype)))
            else:
                schema, casts = cast_steps(column, self.dtype)
                outputs.append(Output(schema, column.name, casts))
        return outputs


@dataclass(frozen=True)
class ReduceDtypeSize(Operator):
    """Give integers the narrowest of int8 to int64 that holds the fitted range, and floats `float_dtype`.

    >>> import gpu_etl as ge, pyarrow as pa
    >>> ge.Workflow(["n"] >> ReduceDtypeSize()).fit(pa.table({"n": [0, 300]})).output_schema
    Schema(n: int16)
    """

    cast_advice = "Put a Clip before it, fit it on data that has this value, or use a Cast"

    float_dtype: Annotated[str, one_of(*FLOATS), checked_by(parse_dtype)] = "float32"

    def outputs(self, inputs: Inputs, results: Results) -> list[Output]:
        outputs = []
        for column in flatten(inputs):
            dtype = self.float_dtype if column.dtype in FLOATS else column.dtype
            extremes = Extremes((column.name,), column.dtype) if column.dtype in INTEGERS else None
            fitted = results(extremes) if extremes else None
            if fitted and fitted.totals["values"]:
                dtype = _narrowest_signed(int(fitted.totals["min"]), int(fitted.totals["max"])) or dtype
            schema, casts = cast_steps(column, dtype)
            outputs.append(Output(schema, column.name, casts, statistic=extremes))
        return outputs


def _narrowest_signed(low: int, high: int) -> str | None:
    """Find the narrowest signed integer type that holds this range, if any does."""
    for dtype in SIGNED:
        least, most = integer_range(dtype)
        if least <= low and high <= most:
            return dtype
    return None


@dataclass(frozen=True)
class Split(Operator):
    """Cut text into a list at each `sep`. Null stays null, and "" gives an empty list.

    >>> import gpu_etl as ge, pyarrow as pa
    >>> ge.Workflow(["genres"] >> Split("|")).transform(pa.table({"genres": ["Drama|War"]})).to_pydict()
    {'genres': [['Drama', 'War']]}
    """

    sep: str = "|"

    def check(self) -> None:
        if not self.sep:
            raise OptionError("sep is empty.", ("sep",))

    def outputs(self, inputs: Inputs, results: Results) -> list[Output]:
        compute = OnHost("Split", partial(text_and_times.split_text, self.sep))
        outputs = []
        for column in require_single(self, flatten(inputs)):
            if column.dtype != "string":
                raise WorkflowError(
                    f"Split needs text, but column {column.name} is {column.dtype}. Declare it a string in `dtypes`."
                )
            outputs.append(Output(replace(column, is_list=True), column.name, compute=compute))
        return outputs
