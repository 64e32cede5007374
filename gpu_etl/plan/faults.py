"""Turning an engine's fault or count into a message that names the operator, the column and the value."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from gpu_etl.core.errors import RowFault
from gpu_etl.core.names import counted
from gpu_etl.engines.steps import Cast, Step, StepFault
from gpu_etl.engines.trace import value_after
from gpu_etl.ops.base import Operator


class Conversion(NamedTuple):
    """The wording of the error for a cast that fails."""

    complaint: str  # it starts the message, and the column follows it
    advice: str


PLAIN_CAST = Conversion("A cast would damage", "Choose a type that holds it")


@dataclass(frozen=True, eq=False)
class Blame:
    """One operator's work on one column. With no operator, it is a conversion."""

    column: str
    op: Operator | None = None
    fitting: bool = False
    conversion: Conversion = PLAIN_CAST

    @property
    def operator(self) -> str:
        return type(self.op).__name__ if self.op else ""


@dataclass(frozen=True)
class NonFinite:
    """The diagnostic that counts a column's non-finite values."""

    column: str
    operator: str
    position = ()

    @property
    def topic(self) -> "NonFinite":
        return self

    def message(self, count: int) -> str:
        if self.operator:
            return f"{self.operator} made {counted(count, 'non-finite value')} null in column {self.column}."
        return (
            f"Column {self.column} passes on {counted(count, 'infinite value')} from the input. "
            'Put a Clip on it, or FillMissing(on_nonfinite="null").'
        )


def explain_fault(fault: StepFault, dtype: str, steps: Sequence[Step], blames: Sequence[Blame]) -> RowFault:
    """Word a fault in a chain of steps, whose input has the type `dtype`, for the operator that is to blame."""
    step = steps[fault.step]
    blame = blames[fault.step]
    value = _shown(value_after(fault.value, dtype, steps[: blames.index(blame)]))
    if isinstance(step, Cast):
        words = Conversion(f"{blame.operator} would damage", blame.op.cast_advice) if blame.op else blame.conversion
        before = f"{words.complaint} column {blame.column}: it holds {value!r}"
        return RowFault(fault.row, before, f", which {step.dtype} cannot hold as it is.\n{words.advice}.")
    assert blame.op is not None
    result = value_after(fault.value, dtype, steps[: fault.step])
    reason, advice = blame.op.explain(value, result)
    what = "cannot be fitted to" if blame.fitting else f"would write {'NaN' if math.isnan(result) else result} to"
    before = f"{blame.operator} {what} column {blame.column}: it holds {value}"
    option = ', or set on_nonfinite="null"' if hasattr(blame.op, "on_nonfinite") else ""
    return RowFault(fault.row, before, f", {reason}.\n{advice}{option}.")


def _shown(value: Any) -> Any:
    """Give a whole float as an integer, so that a message says 3 and not 3.0."""
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 1e15 else value
