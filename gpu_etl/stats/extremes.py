"""The lowest and the highest value, or length of a list."""

from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Literal

from gpu_etl.engines import portable
from gpu_etl.engines.base import Column, Engine, Frame
from gpu_etl.engines.steps import Finite, Step
from gpu_etl.stats.base import BatchOrigin, Statistic, Totals


@dataclass(frozen=True)
class Extremes(Statistic):
    """The lowest and the highest value. The totals have `min` and `max` once a value has been seen."""

    kind = "extremes"

    on_nonfinite: Literal["error", "null"] = "error"

    def steps(self, column: str) -> list[Step]:
        return [Finite(self.on_nonfinite)]

    def accumulator(self, engine: Engine) -> "_Range":
        return _Range(engine, self)

    def merge(self, a: Totals, b: Totals) -> Totals:
        ends = [side[name] for side in (a, b) for name in ("min", "max") if name in side]
        return super().merge(a, b) | ({"min": min(ends), "max": max(ends)} if ends else {})

    def of(self, engine: Engine, column: Column) -> tuple[Sequence[int | Fraction], tuple[int, int]]:
        """Measure one batch. Gives its lowest and highest value, if it has any, and its counts of values and nulls."""
        return portable.extremes(engine, column, self.dtype), engine.count_nulls(column)


@dataclass(frozen=True)
class Lengths(Extremes):
    """The lowest and the highest length of a column's lists."""

    kind = "lengths"

    def steps(self, column: str) -> list[Step]:
        return []

    def of(self, engine: Engine, column: Column) -> tuple[Sequence[int | Fraction], tuple[int, int]]:
        lists = int(engine.arrays.count_nonzero(engine.validity(column)))
        return portable.length_extremes(engine, column), (lists, len(column) - lists)


class _Range:
    """The accumulator of Extremes and Lengths."""

    nbytes = 0

    def __init__(self, engine: Engine, statistic: Extremes) -> None:
        self._engine = engine
        self._statistic = statistic
        self.totals: Totals = {"values": 0, "nulls": 0}

    def add(self, column: Column, origin: BatchOrigin) -> None:
        ends, counts = self._statistic.of(self._engine, column)
        partial = dict(zip(("values", "nulls", "min", "max"), (*counts, *ends), strict=False))
        self.totals = self._statistic.merge(self.totals, partial)

    def flush(self) -> list[Frame]:
        return []
