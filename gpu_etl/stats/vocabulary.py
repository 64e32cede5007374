"""Distinct values, counted and numbered."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from typing import ClassVar

from gpu_etl.engines import host_engine
from gpu_etl.engines.base import Column, Compute, Engine, Frame, IdRule, SortKey, concat_frames, frame_rows, take_frame
from gpu_etl.engines.keyed.keys import joined_unless_null
from gpu_etl.engines.portable import rows_below, rows_where
from gpu_etl.engines.steps import Cast, Step
from gpu_etl.stats.base import BatchOrigin, Fitted, KeyedStatistic, MergedRows, Totals
from gpu_etl.stats.rare_values import AGE, RareValues, with_ages
from gpu_etl.stats.table import Table, held_table

_NEW = 2**62  # stands in for the id of a value that has none yet, and sorts after every real one


@dataclass(frozen=True)
class ValueCounts(KeyedStatistic):
    """A statistic that counts each distinct value. Its partial rows have `value` and `count`."""

    takes_dictionaries = True

    def accumulator(self, engine: Engine) -> "_Counts":
        return _Counts(engine, self.dtype)

    def combine_rows(self, engine: Engine, frames: Sequence[Frame]) -> Frame:
        if len(frames) == 1:
            return frames[0]
        counter = engine.counter(self.dtype)
        for frame in sorted(frames, key=frame_rows, reverse=True):
            counter.add(frame["value"], frame["count"])
        return dict(zip(("value", "count"), counter.result(), strict=True))


@dataclass(frozen=True)
class Vocabulary(ValueCounts):
    """Numbers the distinct values. Its table has `value`, `id` and `count`, by falling count and then rising value."""

    kind = "vocabulary"
    sort_keys: ClassVar[tuple[SortKey, ...]] = SortKey("count", descending=True), SortKey("value")

    first_id: int
    min_count: int = 0
    max_values: int | None = None
    is_combo: bool = False
    given: Fitted | None = field(default=None, compare=False)
    max_rare: int = field(default=0, compare=False)  # it changes no id of this fit

    def steps(self, column: str) -> list[Step]:
        return [Cast(self.dtype)] if len(self.columns) > 1 and not self.is_combo else []

    @property
    def joint(self) -> Compute | None:
        return joined_unless_null if self.is_combo else None

    @property
    def supplied(self) -> Fitted | None:
        return self.given

    @property
    def is_complete(self) -> bool:
        """Whether every value of the fitted data is in the table."""
        return self.min_count <= 1 and self.max_values is None and self.given is None

    @property
    def remainder(self) -> RareValues | None:
        return RareValues(self.max_rare) if self.min_count > 1 and self.max_rare else None

    def empty_table(self) -> Table:
        """Make a table with the right columns and no rows."""
        values, counts = host_engine().counter(self.dtype).result()
        return held_table({"value": values, "id": counts, "count": counts})

    def continuing(self, earlier: Fitted) -> "_Grown":
        assert earlier.table is not None
        most = None if self.max_values is None else max(self.max_values, earlier.table.rows)
        options = {option.name: getattr(self, option.name) for option in fields(Vocabulary)}
        return replace(_Grown(**options), max_values=most, given=None)

    def merge_rows(self, engine: Engine, frames: Sequence[Frame]) -> MergedRows:
        merged = self.combine_rows(engine, frames)
        # What misses the cut within its shard misses it overall.
        order = self.order(engine, merged)
        frequent = engine.count_at_least(merged["count"], self.min_count)
        kept = order[:frequent][: self.max_values]
        rare = None
        if self.remainder:
            commonest = take_frame(engine, merged, order[frequent:][: self.max_rare])
            rare = with_ages(engine, commonest["value"], commonest["count"], earlier=[])
        return MergedRows(take_frame(engine, merged, kept), {"distinct": frame_rows(merged)}, rare)

    @property
    def most_rows(self) -> int | None:
        return self.max_values

    def finish_rows(self, engine: Engine, merged: Frame, first_row: int) -> Frame:
        ids = engine.sequence(self.first_id + first_row, frame_rows(merged))
        return {"value": merged["value"], "id": ids, "count": merged["count"]}


@dataclass(frozen=True)
class _Grown(Vocabulary):
    """A vocabulary that is being updated. The earlier rows come with their `id`, and keep it; new values follow."""

    sort_keys = SortKey("id"), *Vocabulary.sort_keys

    def merge_rows(self, engine: Engine, frames: Sequence[Frame]) -> MergedRows:
        """Merge one shard's new counts with its earlier rows: those of the table have `id`, and the rare ones `age`.

        Every known value is kept, and the new ones that meet the threshold follow. `distinct` counts the values of
        the new data that have no id yet.
        """
        known = [frame for frame in frames if "id" in frame]
        merged = dict(self.combine_rows(engine, frames))
        ids = concat_frames(engine, known)
        lookup = engine.build_lookup([(ids["value"], ids["id"])], frame_rows(ids))
        merged["id"] = lookup.probe(merged["value"], IdRule(_NEW, _NEW, 1, "int64"))
        is_known = engine.words(merged["id"]) < _NEW
        # Take back the one that `as_partial` added to each earlier count.
        merged["count"] = engine.from_words(engine.words(merged["count"]) - is_known.astype("int64"), "int64")
        old_counts = engine.take(merged["count"], rows_below(engine, merged["id"], _NEW))
        frequent = engine.count_at_least(merged["count"], self.min_count)
        frequent_new = frequent - engine.count_at_least(old_counts, self.min_count)
        kept = self.order(engine, merged)[: len(old_counts) + frequent_new][: self.max_values]
        new_values = frame_rows(merged) - len(old_counts)
        if self.remainder is None:
            return MergedRows(take_frame(engine, merged, kept), {"distinct": new_values})
        below = rows_where(engine, merged, ~is_known & (engine.words(merged["count"]) < self.min_count))
        rare = with_ages(engine, below["value"], below["count"], [frame for frame in frames if AGE in frame])
        new_values -= engine.count_at_least(rare[AGE], 1)  # these come from the earlier rare values alone
        rows = take_frame(engine, merged, kept)
        return MergedRows(rows, {"distinct": new_values}, self.remainder.best_of(engine, rare))

    def as_partial(self, earlier: Frame) -> Frame:
        """Add one to each earlier count, since a supplied vocabulary has counts of 0, which a counter cannot hold.

        The earlier rare values, which are told by their ages, go as they are.
        """
        if AGE in earlier:
            return earlier
        return {**earlier, "count": host_engine().from_words(host_engine().words(earlier["count"]) + 1, "int64")}


class _Counts:
    """The accumulator of ValueCounts."""

    def __init__(self, engine: Engine, dtype: str) -> None:
        self._engine = engine
        self._dtype = dtype
        self._counter = engine.counter(self._dtype)
        self.totals: Totals = {"values": 0, "nulls": 0}

    @property
    def nbytes(self) -> int:
        return self._counter.nbytes

    def add(self, column: Column, origin: BatchOrigin) -> None:
        values, nulls = self._engine.count_nulls(column)
        self._counter.add(column)
        self.totals["values"] += values
        self.totals["nulls"] += nulls

    def flush(self) -> list[Frame]:
        counter = self._counter
        self._counter = self._engine.counter(self._dtype)
        return [{"value": values, "count": counts} for values, counts in counter.parts()]
