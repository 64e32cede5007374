"""Operators that fill in nulls."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Annotated, NamedTuple, cast

from gpu_etl.core.dtypes import FLOATS, NUMBERS, value_range
from gpu_etl.core.errors import WorkflowError
from gpu_etl.core.schema import ColumnSchema
from gpu_etl.engines.base import Column, Engine
from gpu_etl.engines.steps import Fill, Finite, Step, dtype_after
from gpu_etl.ops.base import WHOLE_OPTIONS, Inputs, OnNonfinite, Operator, Output, Results, flatten, require_numbers
from gpu_etl.ops.constants import finite, room_for
from gpu_etl.stats.base import Statistic
from gpu_etl.stats.quantiles import Quantiles


class _ColumnFill(NamedTuple):
    """How one column is filled."""

    column: ColumnSchema
    steps: list[Step]  # the last is the Fill
    statistic: Statistic | None = None


@dataclass(frozen=True)
class FillMissing(Operator):
    """Replace nulls with `fill_val`. `add_binary_cols` adds `<column>_filled`, true where the input was null.

    >>> import gpu_etl as ge, pyarrow as pa
    >>> ge.Workflow(["n"] >> FillMissing()).transform(pa.table({"n": [5, None]})).to_pydict()
    {'n': [5, 0]}
    """

    cast_advice = WHOLE_OPTIONS
    takes_fractions = True

    fill_val: Annotated[int | float | str, finite] = 0
    add_binary_cols: bool = False
    _: KW_ONLY
    on_nonfinite: OnNonfinite = "error"

    def outputs(self, inputs: Inputs, results: Results) -> list[Output]:
        return _describe_fills(self, [_ColumnFill(column, self._steps(column)) for column in flatten(inputs)])

    def _steps(self, column: ColumnSchema) -> list[Step]:
        """List the steps that fill this column, or refuse a value that it cannot hold."""
        value = self.fill_val
        refusal = f"FillMissing cannot put {value!r} into column {column.name}"
        if column.dtype == "string":
            if not isinstance(value, str):
                raise WorkflowError(f'{refusal}, which holds text. Give it text, such as fill_val="missing".')
            return [Fill(value)]
        if column.dtype not in NUMBERS:
            raise WorkflowError(f"{refusal}, which is {column.dtype}. It fills numbers, booleans and text.")
        if isinstance(value, str):
            raise WorkflowError(f"{refusal}, which is {column.dtype}. Give a number, or declare the column a string.")
        widening = room_for(column.dtype, value)
        low, high = value_range(dtype_after(column.dtype, widening))
        if not low <= value <= high:
            raise WorkflowError(f"{refusal}: {column.dtype} holds {low} to {high}. Choose a value in that range.")
        return [*widening, Fill(value)]


@dataclass(frozen=True)
class FillMedian(Operator):
    """Replace nulls with the exact median of the fitted data. Integers keep their type, by the lower middle value.

    >>> import gpu_etl as ge, pyarrow as pa
    >>> ge.Workflow(["n"] >> FillMedian()).fit_transform(pa.table({"n": [1, None, 4, 9, 20]})).to_pydict()
    {'n': [1, 4, 4, 9, 20]}
    """

    takes_fractions = True

    add_binary_cols: bool = False
    _: KW_ONLY
    on_nonfinite: OnNonfinite = "error"

    def outputs(self, inputs: Inputs, results: Results) -> list[Output]:
        fills = []
        for column in require_numbers(self, flatten(inputs)):
            middles = Quantiles((column.name,), column.dtype, 2, self.on_nonfinite)
            fitted = results(middles)
            totals = fitted.totals if fitted else {}
            lower = totals.get("middle", 0)
            upper = totals.get("cut 1", 0)
            median = float((lower + upper) / 2) if inputs.fitted_dtype(column.name) in FLOATS else int(lower)
            fills.append(_ColumnFill(column, [Fill(median)], middles))
        return _describe_fills(self, fills)


def _describe_fills(op: FillMissing | FillMedian, fills: Sequence[_ColumnFill]) -> list[Output]:
    """Describe the filled columns, and after them their `_filled` flags if the operator asks for those."""
    drop_nonfinite: list[Step] = [Finite("null")] if op.on_nonfinite == "null" else []
    filled = []
    flags = []
    for column, steps, statistic in fills:
        schema = replace(column, dtype=dtype_after(column.dtype, steps))
        value = cast(Fill, steps[-1]).value
        # Ids keep their table size only if the fill value is an id in that table.
        if column.table_size and not (schema == column and 0 <= int(value) < column.table_size):
            schema = replace(schema, table_size=None)
        filled.append(Output(schema, column.name, drop_nonfinite + steps, statistic=statistic))
        flag = ColumnSchema(f"{column.name}_filled", "bool", is_list=column.is_list, tags=column.tags & {"target"})
        flags.append(Output(flag, column.name, drop_nonfinite, compute=_is_null))
    return filled + flags if op.add_binary_cols else filled


def _is_null(engine: Engine, column: Column) -> Column:
    return engine.is_null(column)
