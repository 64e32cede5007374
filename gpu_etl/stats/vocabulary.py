"""Distinct values, counted and numbered."""

from collections.abc import Sequence
from dataclasses import dataclass

from gpu_etl.engines.base import Column, Engine, Frame, frame_rows, take_frame
from gpu_etl.engines.steps import Cast, Step
from gpu_etl.stats.base import KeyedStatistic, Totals


@dataclass(frozen=True)
class Vocabulary(KeyedStatistic):
    """Its table has `value`, `id` and `count`, by falling count and then rising value."""

    kind = "vocabulary"

    first_id: int
    min_count: int = 0
    max_values: int | None = None

    def steps(self) -> list[Step]:
        return [Cast(self.dtype)] if len(self.columns) > 1 else []

    def accumulator(self, engine: Engine) -> "_Counts":
        return _Counts(engine, self)

    def combine_rows(self, engine: Engine, frames: Sequence[Frame]) -> Frame:
        if len(frames) == 1:
            return frames[0]
        counter = engine.counter(self.dtype)
        for frame in sorted(frames, key=frame_rows, reverse=True):
            counter.add(frame["value"], frame["count"])
        return dict(zip(("value", "count"), counter.result(), strict=True))

    def merge_rows(self, engine: Engine, frames: Sequence[Frame]) -> tuple[Frame, Totals]:
        merged = self.combine_rows(engine, frames)
        # What misses the cut within its shard misses it overall.
        kept = self.order(engine, merged)[: engine.count_at_least(merged["count"], self.min_count)][: self.max_values]
        return take_frame(engine, merged, kept), {"distinct": frame_rows(merged)}

    def order(self, engine: Engine, merged: Frame) -> Column:
        return engine.sort_order([merged["count"], merged["value"]], descending=[True, False])

    @property
    def most_rows(self) -> int | None:
        return self.max_values

    def finish_rows(self, engine: Engine, merged: Frame, first_row: int) -> Frame:
        ids = engine.sequence(self.first_id + first_row, frame_rows(merged))
        return {"value": merged["value"], "id": ids, "count": merged["count"]}


class _Counts:
    def __init__(self, engine: Engine, statistic: Vocabulary) -> None:
        self._engine, self._dtype = engine, statistic.dtype
        self._counter = engine.counter(self._dtype)
        self.totals: Totals = {"values": 0, "nulls": 0}

    @property
    def nbytes(self) -> int:
        return self._counter.nbytes

    def add(self, column: Column) -> None:
        values, nulls = self._engine.count_nulls(column)
        self._counter.add(column)
        self.totals["values"] += values
        self.totals["nulls"] += nulls

    def flush(self) -> list[Frame]:
        counter, self._counter = self._counter, self._engine.counter(self._dtype)
        return [{"value": values, "count": counts} for values, counts in counter.parts()]
