"""Element-wise work as data. An engine runs a column's whole chain of steps in one pass.

Every step leaves a null as it is, except `Fill`. On a list column, steps apply to the elements.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from gpu_etl.core.dtypes import NUMBERS, in_memory


@dataclass(frozen=True)
class Fill:
    """Replace nulls with a value that the column's type holds."""

    value: int | float | str


@dataclass(frozen=True)
class Clamp:
    """Limit to inclusive bounds that the column's type holds."""

    low: int | float | None
    high: int | float | None


@dataclass(frozen=True)
class Log:
    """ln(x + offset), in float64."""

    offset: float


@dataclass(frozen=True)
class Scale:
    """(x - origin - center) / spread, in float64.

    `origin` is for integers that are too large for float64 to hold. It is subtracted before they are rounded.
    """

    center: float
    spread: float
    origin: int = 0


@dataclass(frozen=True)
class Round:
    """Round a float to `dtype`. Overflow gives infinity, for a later `Finite` to deal with."""

    dtype: str


@dataclass(frozen=True)
class Cast:
    """Change type. It is a fault to change an integer, drop a fraction or overflow."""

    dtype: str


@dataclass(frozen=True)
class Finite:
    """On an infinity or NaN: raise a fault, make it null and count it, or only count it."""

    action: Literal["error", "null", "count"]


Step = Fill | Clamp | Log | Scale | Round | Cast | Finite
_GIVE_FLOATS = Log, Scale
_NAME_A_TYPE = Round, Cast


def dtype_after(dtype: str, steps: Iterable[Step]) -> str:
    """Give the type that a column has after these steps."""
    for step in steps:
        if isinstance(step, _GIVE_FLOATS):
            dtype = "float64"
        elif isinstance(step, _NAME_A_TYPE):
            dtype = in_memory(step.dtype)
    return dtype


def number_steps(dtype: str, steps: Sequence[Step]) -> Sequence[Step]:
    """Give the leading steps that go from numbers to numbers, which one kernel can run."""
    if dtype not in NUMBERS:
        return []
    for index, step in enumerate(steps):
        if isinstance(step, Cast) and in_memory(step.dtype) not in NUMBERS:
            return steps[:index]
    return steps


class StepFault(Exception):
    """Step number `step` refused row `row`, which entered the chain as `value`."""

    def __init__(self, step: int, row: int, value: Any) -> None:
        super().__init__(step, row, value)
        self.step = step
        self.row = row
        self.value = value
