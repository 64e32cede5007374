"""Fitting an operator's constants to a column's type."""

import math
from typing import Annotated

from gpu_etl.core.dtypes import FLOATS, parse_dtype
from gpu_etl.core.errors import WorkflowError
from gpu_etl.core.validation import checked_by, one_of
from gpu_etl.engines.steps import Cast, Step


def _require_finite(value: object) -> object:
    if isinstance(value, int | float) and not (abs(value) < 2**1023 and math.isfinite(value)):
        raise WorkflowError(f"expected a finite number, but got {value}.")
    return value


finite = checked_by(_require_finite)
Number = Annotated[int | float, finite]
# A float type, named for what None stands for.
Float32 = Annotated[str, one_of(*FLOATS), checked_by(lambda spec: parse_dtype(spec or "float32"))]
Float64 = Annotated[str, one_of(*FLOATS), checked_by(lambda spec: parse_dtype(spec or "float64"))]


def room_for(dtype: str, *constants: float | None) -> list[Step]:
    """Give the cast that a fractional constant forces on an integer column, or else no step."""
    fractional = any(constant is not None and constant != int(constant) for constant in constants)
    return [Cast("float64")] if fractional and dtype not in FLOATS else []
