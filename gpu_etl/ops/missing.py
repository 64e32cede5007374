"""Filling in nulls."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Annotated, cast

from gpu_etl.core.dtypes import FLOATS, NUMBERS, value_range
from gpu_etl.core.errors import WorkflowError
from gpu_etl.core.schema import ColumnSchema
from gpu_etl.engines.base import Column, Engine
from gpu_etl.engines.steps import Fill, Finite, Step, dtype_after
from gpu_etl.ops.base import WHOLE_OPTIONS, Inputs, OnNonfinite, Operator, Output, Results, flatten, require_numbers
from gpu_etl.ops.constants import finite, room_for
from gpu_etl.stats.base import Statistic
from gpu_etl.stats.quantiles import Quantiles

_Fill = tuple[ColumnSchema, list[Step], Statistic | None]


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
        return _filled(self, [(column, self._steps(column), None) for column in flatten(inputs)])

    def _steps(self, column: ColumnSchema) -> list[Step]:
        value, refusal = self.fill_val, f"FillMissing cannot put {self.fill_val!r} into column {column.name}"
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
        fills: list[_Fill] = []
        for column in require_numbers(self, flatten(inputs)):
            middles = Quantiles((column.name,), column.dtype, 2, self.on_nonfinite)
            totals = fitted.totals if (fitted := results(middles)) else {}
            lower, upper = totals.get("middle", 0), totals.get("cut 1", 0)
            median = float((lower + upper) / 2) if inputs.fitted_dtype(column.name) in FLOATS else int(lower)
            fills.append((column, [Fill(median)], middles))
        return _filled(self, fills)


def _filled(op: FillMissing | FillMedian, fills: Sequence[_Fill]) -> list[Output]:
    """A column's steps end with its Fill."""
    drop_nonfinite: list[Step] = [Finite("null")] if op.on_nonfinite == "null" else []
    filled, flags = [], []
    for column, steps, statistic in fills:
        schema, value = replace(column, dtype=dtype_after(column.dtype, steps)), cast(Fill, steps[-1]).value
        if column.table_size and not (schema == column and 0 <= int(value) < column.table_size):
            schema = replace(schema, table_size=None)
        filled.append(Output(schema, column.name, drop_nonfinite + steps, statistic=statistic))
        flag = ColumnSchema(f"{column.name}_filled", "bool", is_list=column.is_list, tags=column.tags & {"target"})
        flags.append(Output(flag, column.name, drop_nonfinite, compute=_is_null))
    return filled + flags if op.add_binary_cols else filled


def _is_null(engine: Engine, column: Column) -> Column:
    return engine.is_null(column)
