"""Distinct values, counted and numbered."""

from collections.abc import Sequence
from dataclasses import dataclass

from gpu_etl.engines.base import Column, Engine, Frame, concat_frames, frame_rows, take_frame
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
        distinct = frame_rows(merged)
        # What misses the cut within its shard misses it overall.
        return self._best(engine, merged) if self._kept(engine, merged) < distinct else merged, {"distinct": distinct}

    def finish_rows(self, engine: Engine, shards: Sequence[Frame]) -> Frame:
        best = self._best(engine, concat_frames(engine, shards))
        return {"value": best["value"], "id": engine.sequence(self.first_id, frame_rows(best)), "count": best["count"]}

    def _kept(self, engine: Engine, counts: Frame) -> int:
        frequent = engine.count_at_least(counts["count"], self.min_count)
        return frequent if self.max_values is None else min(frequent, self.max_values)

    def _best(self, engine: Engine, counts: Frame) -> Frame:
        order = engine.sort_order([counts["count"], counts["value"]], descending=[True, False])
        return take_frame(engine, counts, order[: self._kept(engine, counts)])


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
