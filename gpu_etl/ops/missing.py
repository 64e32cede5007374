"""Filling in nulls."""

from dataclasses import KW_ONLY, dataclass, replace
from typing import Annotated

from gpu_etl.dtypes import NUMBERS, value_range
from gpu_etl.engines.base import Column, Engine
from gpu_etl.engines.steps import Fill, Finite, Step, dtype_after
from gpu_etl.errors import WorkflowError
from gpu_etl.ops.base import Inputs, OnNonfinite, Operator, Output, Results, flatten
from gpu_etl.ops.constants import finite, room_for
from gpu_etl.schema import ColumnSchema


@dataclass(frozen=True)
class FillMissing(Operator):
    """Replace nulls with `fill_val`. `add_binary_cols` adds `<column>_filled`, true where the input was null.

    >>> import gpu_etl as ge, pyarrow as pa
    >>> ge.Workflow(["n"] >> FillMissing()).transform(pa.table({"n": [5, None]})).to_pydict()
    {'n': [5, 0]}
    """

    fill_val: Annotated[int | float | str, finite] = 0
    add_binary_cols: bool = False
    _: KW_ONLY
    on_nonfinite: OnNonfinite = "error"

    def outputs(self, inputs: Inputs, results: Results) -> list[Output]:
        drop_nonfinite: list[Step] = [Finite("null")] if self.on_nonfinite == "null" else []
        filled, flags = [], []
        for column in flatten(inputs):
            steps = drop_nonfinite + self._steps(column)
            schema = replace(column, dtype=dtype_after(column.dtype, steps))
            if column.table_size and not (schema == column and 0 <= int(self.fill_val) < column.table_size):
                schema = replace(schema, table_size=None)
            filled.append(Output(schema, column.name, steps))
            flag = ColumnSchema(f"{column.name}_filled", "bool", is_list=column.is_list, tags=column.tags & {"target"})
            flags.append(Output(flag, column.name, drop_nonfinite, compute=_is_null))
        return filled + flags if self.add_binary_cols else filled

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
        cast = room_for(column.dtype, value)
        low, high = value_range(dtype_after(column.dtype, cast))
        if not low <= value <= high:
            raise WorkflowError(f"{refusal}: {column.dtype} holds {low} to {high}. Choose a value in that range.")
        return [*cast, Fill(value)]


def _is_null(engine: Engine, column: Column) -> Column:
    return engine.is_null(column)
