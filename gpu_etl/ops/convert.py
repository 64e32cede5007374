"""Operators that change a column's type."""

from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from typing import Annotated

from gpu_etl.dtypes import FLOATS, INTEGERS, SIGNED, TIMESTAMP, can_cast, in_memory, integer_range, parse_dtype
from gpu_etl.engines import steps
from gpu_etl.engines.host import OnHost, text_and_times
from gpu_etl.errors import OptionError, WorkflowError
from gpu_etl.names import suggest
from gpu_etl.ops.base import Inputs, Operator, Output, Results, flatten, new_column, require_single
from gpu_etl.schema import ColumnSchema
from gpu_etl.stats.extremes import Extremes
from gpu_etl.validation import DType, Words, checked_by, one_of

Unit = Annotated[str, one_of(*text_and_times.PER_SECOND)]


def cast_steps(column: ColumnSchema, dtype: str) -> tuple[ColumnSchema, list[steps.Step]]:
    if in_memory(dtype) == column.dtype:
        return column, []
    if not can_cast(column.dtype, dtype):
        raise WorkflowError(f"Column {column.name} is {column.dtype}, which cannot be turned into {dtype}.")
    table_size = column.table_size if "int" in dtype else None
    return replace(column, dtype=in_memory(dtype), table_size=table_size), [steps.Cast(dtype)]


@dataclass(frozen=True)
class Cast(Operator):
    """Change the type. A value that this would damage fails the job. Nulls stay null.

    >>> import gpu_etl as ge, pyarrow as pa
    >>> ge.Workflow(["x"] >> Cast("int8")).transform(pa.table({"x": ["7", None]})).to_pydict()
    {'x': [7, None]}
    """

    dtype: DType

    def outputs(self, inputs: Inputs, results: Results) -> list[Output]:
        casts = [cast_steps(column, self.dtype) for column in flatten(inputs)]
        return [Output(schema, schema.name, own) for schema, own in casts]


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
            if extremes and (fitted := results(extremes)) and fitted.totals["values"]:
                low, high = fitted.totals["min"], fitted.totals["max"]
                fitting = (t for t in SIGNED if integer_range(t)[0] <= low and high <= integer_range(t)[1])
                dtype = next(fitting, dtype)
            schema, own = cast_steps(column, dtype)
            outputs.append(Output(schema, column.name, own, statistic=extremes))
        return outputs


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
        compute, outputs = OnHost("Split", partial(text_and_times.split_text, self.sep)), []
        for column in require_single(self, flatten(inputs)):
            if column.dtype != "string":
                raise WorkflowError(
                    f"Split needs text, but column {column.name} is {column.dtype}. Declare it a string in `dtypes`."
                )
            outputs.append(Output(replace(column, is_list=True), column.name, compute=compute))
        return outputs


@dataclass(frozen=True)
class DateParts(Operator):
    """Give `<column>_<part>` as int32, from times, ISO text, or numbers of `unit`s since 1970. Nulls stay null.

    >>> import gpu_etl as ge, pyarrow as pa
    >>> ge.Workflow(["ts"] >> DateParts(["weekday", "hour"])).transform(pa.table({"ts": [7200]})).to_pydict()
    {'ts_weekday': [3], 'ts_hour': [2]}
    """

    parts: Words = ("year", "month", "day", "weekday", "hour")
    _: KW_ONLY
    unit: Unit = "s"
    timezone: str | None = None

    def check(self) -> None:
        for part in self.parts or [""]:
            if part not in text_and_times.PARTS:
                raise OptionError(f"'{part}' is not a part. {suggest(part, text_and_times.PARTS)}", ("parts",))
        if self.timezone is not None:
            text_and_times.check_zone(self.timezone)

    def outputs(self, inputs: Inputs, results: Results) -> list[Output]:
        outputs = []
        for column in flatten(inputs):
            if column.dtype == "bool":
                raise WorkflowError(f"DateParts needs times, but column {column.name} is bool.")
            parsing = [steps.Cast(TIMESTAMP)] if column.dtype == "string" else []
            local = OnHost("DateParts", partial(text_and_times.local_times, column.name, self.unit, self.timezone))
            for part in self.parts:
                schema = replace(new_column(column, f"{column.name}_{part}", "int32"), is_list=column.is_list)
                taken = OnHost("DateParts", partial(text_and_times.time_part, part))
                outputs.append(Output(schema, column.name, parsing, local, then=[taken]))
        return outputs
