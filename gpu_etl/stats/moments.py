"""Mean and standard deviation, from exact sums."""

import math
from dataclasses import dataclass
from fractions import Fraction
from typing import Literal

from gpu_etl.engines.base import Column, Engine, Frame
from gpu_etl.engines.steps import Finite, Step
from gpu_etl.stats.base import BatchOrigin, Statistic, Totals


@dataclass(frozen=True)
class Moments(Statistic):
    """The exact sum and sum of squares of a column, with its counts of values and nulls."""

    kind = "moments"

    on_nonfinite: Literal["error", "null"] = "error"

    def steps(self, column: str) -> list[Step]:
        return [Finite(self.on_nonfinite)]

    def accumulator(self, engine: Engine) -> "_Sums":
        return _Sums(engine, self)


class _Sums:
    """The accumulator of Moments."""

    nbytes = 0

    def __init__(self, engine: Engine, statistic: Moments) -> None:
        self._engine = engine
        self._statistic = statistic
        self.totals: Totals = {"values": 0, "nulls": 0, "sum": Fraction(0), "sum_of_squares": Fraction(0)}

    def add(self, column: Column, origin: BatchOrigin) -> None:
        values, nulls = self._engine.count_nulls(column)
        total, squares = self._engine.exact_sums(column, self._statistic.dtype)
        partial: Totals = {"values": values, "nulls": nulls, "sum": total, "sum_of_squares": squares}
        self.totals = self._statistic.merge(self.totals, partial)

    def flush(self) -> list[Frame]:
        return []


def exact_mean(totals: Totals) -> Fraction:
    """Give the mean as a fraction. With no values, it counts as 0."""
    return Fraction(totals["sum"]) / totals["values"] if totals.get("values") else Fraction(0)


def mean_and_std(totals: Totals) -> tuple[float, float]:
    """Give the mean and the std, each rounded once. With no spread, the std counts as 1."""
    count = totals.get("values", 0)
    mean = exact_mean(totals)
    variance = (totals["sum_of_squares"] - mean * totals["sum"]) / (count - 1) if count > 1 else Fraction(0)
    return float(mean), _square_root(variance) or 1.0


def _square_root(value: Fraction) -> float:
    """Give the correctly rounded square root. The integer root has bits to spare, and its last marks a remainder."""
    shift = max(0, 66 + (value.denominator.bit_length() - value.numerator.bit_length()) // 2)
    scaled, remainder = divmod(value.numerator << 2 * shift, value.denominator)
    root = math.isqrt(scaled)
    try:
        return (root | bool(remainder or root * root != scaled)) / (1 << shift)
    except OverflowError:
        return math.inf
