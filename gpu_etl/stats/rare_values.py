"""The counts of the values that have not yet met a vocabulary's threshold, which later updates add to."""

from collections.abc import Sequence
from dataclasses import dataclass

from gpu_etl.engines.base import Column, Engine, Frame, IdRule, SortKey, concat_frames, frame_rows, take_frame
from gpu_etl.stats.base import TableLayout

AGE = "age"


@dataclass(frozen=True)
class RareValues(TableLayout):
    """A table of `value`, `count` and `age`, which is the number of updates since the value was last seen.

    Past the limit, those that have not been seen for longest go first, so that old ones never shut out new ones.
    """

    sort_keys = SortKey(AGE), SortKey("count", descending=True), SortKey("value")

    limit: int

    @property
    def most_rows(self) -> int:
        return self.limit

    def best_of(self, engine: Engine, rare: Frame) -> Frame:
        """Put a shard's rows in order, and drop those that cannot be within the limit."""
        return take_frame(engine, rare, self.order(engine, rare)[: self.limit])


def with_ages(engine: Engine, values: Column, counts: Column, earlier: Sequence[Frame]) -> Frame:
    """Make the table's rows from total counts, and its earlier rows. A value whose count has not risen grows older."""
    xp = engine.arrays
    ages = xp.zeros(len(values), "int64")
    if any(map(frame_rows, earlier)):
        before = concat_frames(engine, earlier)
        rows = frame_rows(before)
        lookup = engine.build_lookup([(before["value"], engine.sequence(0, rows))], rows)
        # A value that was not there is sent to row 0, and told apart by `is_known`.
        found = engine.words(lookup.probe(values, IdRule(rows, rows, 1, "int64")))
        is_known = found < rows
        found = xp.where(is_known, found, 0)
        is_unseen = is_known & (engine.words(before["count"])[found] == engine.words(counts))
        ages = xp.where(is_unseen, engine.words(before[AGE])[found] + 1, 0)
    return {"value": values, "count": counts, AGE: engine.from_words(ages, "int64")}
