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

    def measure(self, engine: Engine, column: Column) -> Totals:
        """Give the totals of one batch."""
        ends = portable.extremes(engine, column, self.dtype)
        values, nulls = engine.count_nulls(column)
        return _as_totals(values, nulls, ends)


@dataclass(frozen=True)
class Lengths(Extremes):
    """The lowest and the highest length of a column's lists."""

    kind = "lengths"

    def steps(self, column: str) -> list[Step]:
        return []

    def measure(self, engine: Engine, column: Column) -> Totals:
        lists = int(engine.arrays.count_nonzero(engine.validity(column)))
        return _as_totals(lists, len(column) - lists, portable.length_extremes(engine, column))


def _as_totals(values: int, nulls: int, ends: Sequence[int | Fraction]) -> Totals:
    """Name a batch's counts, and its lowest and highest value. `ends` is empty if it has no value."""
    totals: Totals = {"values": values, "nulls": nulls}
    if ends:
        totals["min"], totals["max"] = ends
    return totals


class _Range:
    """The accumulator of Extremes and Lengths."""

    nbytes = 0

    def __init__(self, engine: Engine, statistic: Extremes) -> None:
        self._engine = engine
        self._statistic = statistic
        self.totals: Totals = {"values": 0, "nulls": 0}

    def add(self, column: Column, origin: BatchOrigin) -> None:
        partial = self._statistic.measure(self._engine, column)
        self.totals = self._statistic.merge(self.totals, partial)

    def flush(self) -> list[Frame]:
        return []
