"""Arithmetic on each value: Clip, LogOp, Normalize and NormalizeMinMax."""

import math
from dataclasses import KW_ONLY, dataclass
from fractions import Fraction
from typing import Any

from gpu_etl.core.dtypes import INTEGERS, value_range
from gpu_etl.core.errors import DataError, OptionError, WorkflowError
from gpu_etl.core.schema import ColumnSchema, Tags
from gpu_etl.engines.steps import Clamp, Finite, Log, Round, Scale, Step, dtype_after
from gpu_etl.ops.base import ElementwiseOp, OnNonfinite
from gpu_etl.ops.constants import Float64, Number, room_for
from gpu_etl.stats.base import Fitted, Statistic
from gpu_etl.stats.extremes import Extremes
from gpu_etl.stats.moments import Moments, exact_mean, mean_and_std


@dataclass(frozen=True)
class Clip(ElementwiseOp):
    """Limit values to a range, bounds included. Nulls stay null.

    >>> import gpu_etl as ge, pyarrow as pa
    >>> ge.Workflow(["n"] >> Clip(min_value=0)).transform(pa.table({"n": [-2, None, 7]})).to_pydict()
    {'n': [0, None, 7]}
    """

    min_value: Number | None = None
    max_value: Number | None = None
    _: KW_ONLY
    on_nonfinite: OnNonfinite = "error"

    def check(self) -> None:
        if self.min_value is None and self.max_value is None:
            raise OptionError("give min_value, max_value or both.")
        if self.min_value is not None and self.max_value is not None and self.min_value > self.max_value:
            raise OptionError(f"min_value ({self.min_value}) is above max_value ({self.max_value}).")

    def steps(self, column: ColumnSchema, fitted: Fitted | None) -> list[Step]:
        cast = room_for(column.dtype, self.min_value, self.max_value)
        least, most = value_range(dtype_after(column.dtype, cast))
        low = None if self.min_value is None else max(self.min_value, least)
        high = None if self.max_value is None else min(self.max_value, most)
        if (low is not None and low > most) or (high is not None and high < least):
            raise WorkflowError(
                f"Clip's bounds lie outside what column {column.name} can hold: {column.dtype} goes from {least} to "
                f"{most}. Change them, or declare a wider type in `dtypes`."
            )
        # An infinity may yet be clipped by a later operator, so the plan raises that error at the end of the chain.
        steps: list[Step] = [*cast, Clamp(low, high)]
        if self.on_nonfinite == "null":
            steps.append(Finite("null"))
        return steps

    def explain(self, value: Any, result: float) -> tuple[str, str]:
        return "which has no bound on its side", f"Give it a {'max' if result > 0 else 'min'}_value"


@dataclass(frozen=True, kw_only=True)
class LogOp(ElementwiseOp):
    """ln(x + offset), as float32. Nulls stay null.

    >>> import gpu_etl as ge, pyarrow as pa
    >>> ge.Workflow(["n"] >> LogOp(offset=3)).transform(pa.table({"n": [-2, None]})).to_pydict()
    {'n': [0.0, None]}
    """

    tags = (Tags.CONTINUOUS,)

    offset: Number = 1
    on_nonfinite: OnNonfinite = "error"

    def steps(self, column: ColumnSchema, fitted: Fitted | None) -> list[Step]:
        return [Log(self.offset), Round("float32"), Finite(self.on_nonfinite)]

    def explain(self, value: Any, result: float) -> tuple[str, str]:
        floor = 0 if self.offset > 0 else 1 - self.offset
        clip = "a Clip with a max_value" if result > 0 else f"Clip(min_value={floor})"
        return f"and ln({value} + {self.offset}) is not finite", f"Put {clip} before it"


@dataclass(frozen=True)
class Normalize(ElementwiseOp):
    """(x - mean) / std, with the sample standard deviation of the fitted data. Nulls stay null.

    >>> import gpu_etl as ge, pyarrow as pa
    >>> ge.Workflow(["t"] >> Normalize()).fit_transform(pa.table({"t": [1700000001, 1700000002, 1700000003]}))["t"][0]
    <pyarrow.DoubleScalar: -1.0>
    """

    tags = (Tags.CONTINUOUS,)

    out_dtype: Float64 = "float64"
    _: KW_ONLY
    on_nonfinite: OnNonfinite = "error"

    def statistic(self, column: ColumnSchema) -> Statistic:
        return Moments((column.name,), column.dtype, self.on_nonfinite)

    def steps(self, column: ColumnSchema, fitted: Fitted | None) -> list[Step]:
        totals = fitted.totals if fitted else {}
        mean = exact_mean(totals)
        _, std = mean_and_std(totals)
        if math.isinf(std):
            raise DataError(f"The spread of column {column.name} overflows float64. Put a Clip before Normalize.")
        return [_scale_step(column, mean, std), Round(self.out_dtype), Finite(self.on_nonfinite)]

    def explain(self, value: Any, result: float) -> tuple[str, str]:
        reason, advice = super().explain(value, result)
        return f"which overflows {self.out_dtype} once it is scaled" if math.isfinite(value) else reason, advice


@dataclass(frozen=True)
class NormalizeMinMax(Normalize):
    """(x - min) / (max - min), by the fitted range, which new values may leave. A constant column gives 0.5.

    >>> import gpu_etl as ge, pyarrow as pa
    >>> ge.Workflow(["n"] >> NormalizeMinMax()).fit_transform(pa.table({"n": [10, 15, None, 30]})).to_pydict()
    {'n': [0.0, 0.25, None, 1.0]}
    """

    def statistic(self, column: ColumnSchema) -> Statistic:
        return Extremes((column.name,), column.dtype, self.on_nonfinite)

    def steps(self, column: ColumnSchema, fitted: Fitted | None) -> list[Step]:
        totals = fitted.totals if fitted else {}
        low, high = totals.get("min", 0), totals.get("max", 1)
        spread = float(high - low) if column.dtype in INTEGERS else float(high) - float(low)
        if math.isinf(spread):
            raise DataError(f"The range of column {column.name} overflows float64. Put a Clip before NormalizeMinMax.")
        if low == high:
            return [Scale(0, 1), Finite(self.on_nonfinite), Clamp(0.5, 0.5), Round(self.out_dtype)]
        return [_scale_step(column, low, spread), Round(self.out_dtype), Finite(self.on_nonfinite)]


def _scale_step(column: ColumnSchema, center: int | Fraction, spread: float) -> Scale:
    """Make the step that gives (x - center) / spread. From 2^52 on, float64 has no room for a center's fraction."""
    origin = round(center) if column.dtype in INTEGERS and abs(Fraction(center)) >= 2**52 else 0
    return Scale(float(center - origin), spread, origin)
