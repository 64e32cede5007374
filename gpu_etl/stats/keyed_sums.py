"""Group statistics: each key's row count, and exact sums and extremes of some columns, optionally by fold."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from gpu_etl.engines import host_engine
from gpu_etl.engines.base import (
    Column,
    Compute,
    Engine,
    Frame,
    SortKey,
    concat_frames,
    sort_order_of,
    take_frame,
)
from gpu_etl.engines.host.group_statistics import GroupStatistics, Summary, summarize, without_null_key
from gpu_etl.engines.keyed.keys import key_of
from gpu_etl.engines.keyed.sums import folds_of, no_sums
from gpu_etl.engines.steps import Finite, Step
from gpu_etl.stats.base import BatchOrigin, Fitted, KeyedStatistic, MergedRows, Totals, together
from gpu_etl.stats.table import Table, held_table

_SUM_ROW_BYTES = 48  # with the copy that sending it makes
_DIGITS_OF_A_SUM = 4
_WORKING_FACTOR = 8  # exact statistics are worked out in Python's integers


@dataclass(frozen=True)
class KeyedSums(KeyedStatistic):
    """Counts and sums by key. The first `keys` columns make the key, and null is a key like any other."""

    kind = "sums"
    sort_keys = SortKey("value"), SortKey("slot")

    keys: int
    measures: frozenset[int]
    on_nonfinite: Literal["error", "null"]
    folds: int = 1
    seed: int | None = None
    first_position: int = 0  # the rows of earlier fits, which the folds of new rows count on from

    @property
    def needs_rows(self) -> bool:  # type: ignore[override]
        return self.folds > 1

    @property
    def growth_bytes(self) -> int:
        """A row with a key of its own gives a count, and several digits for each measure of each column."""
        summed_columns = len(self.columns) - self.keys
        return _SUM_ROW_BYTES * (1 + summed_columns * len(self.measures) * _DIGITS_OF_A_SUM)

    def steps(self, column: str) -> list[Step]:
        return [Finite(self.on_nonfinite)] if column in self.columns[self.keys :] else []

    @property
    def joint(self) -> Compute:
        return together

    def continuing(self, earlier: Fitted) -> "KeyedSums":
        return replace(self, first_position=int(earlier.totals["rows"]))

    def accumulator(self, engine: Engine) -> "_Sums":
        return _Sums(self, engine)

    def combine_rows(self, engine: Engine, frames: Sequence[Frame]) -> Frame:
        """Combine partial sums. A lone frame is left as it is: it has few rows to lose, and is combined when merged."""
        return engine.combine_sums(frames) if len(frames) > 1 else frames[0]

    def merge_rows(self, engine: Engine, frames: Sequence[Frame]) -> MergedRows:
        merged = engine.combine_sums(frames)
        return MergedRows(take_frame(engine, merged, self.order(engine, merged)), {})


class _Sums:
    """The accumulator of KeyedSums."""

    def __init__(self, statistic: KeyedSums, engine: Engine) -> None:
        self._statistic = statistic
        self._engine = engine
        self._summer = engine.summer(statistic.dtype, statistic.measures, statistic.folds)
        self.totals: Totals = {"rows": 0, "values": 0, "nulls": 0}

    @property
    def nbytes(self) -> int:
        return self._summer.nbytes

    def add(self, columns: Sequence[Column], origin: BatchOrigin) -> None:
        statistic = self._statistic
        engine = self._engine
        columns = [engine.decoded(column) for column in columns]
        key = key_of(engine, *columns[: statistic.keys])
        summed = columns[statistic.keys :]
        rows = len(key)
        folds = None
        if statistic.folds > 1:
            folds = folds_of(engine, statistic.seed, statistic.folds, statistic.first_position + origin.position, rows)
        nulls = sum(engine.count_nulls(column)[1] for column in summed)
        present = rows * (len(summed) or 1) - nulls
        self._summer.add(key, summed, folds)
        self.totals = statistic.merge(self.totals, {"rows": rows, "values": present, "nulls": nulls})

    def flush(self) -> list[Frame]:
        return self._summer.flush() or [no_sums(self._statistic.dtype)]


@dataclass(frozen=True)
class FittedSums:
    """A fitted table of sums, which each process turns into a column for each statistic."""

    table: Table | None
    folds: int

    def statistics(self) -> GroupStatistics:
        """Give the group statistics of the whole table, which are worked out once in each process."""
        table = self.used
        return table.derived("statistics", lambda: GroupStatistics(table.whole(), self.folds))

    def prepared(
        self, engine: Engine, name: Hashable, values: Callable[[], Column]
    ) -> tuple[Callable[[Column], Column], Column]:
        """Give the function from keys to their row ids, and the column of one statistic, which those ids index."""
        table = self.used
        return table.key_numbers(engine, "keys", lambda: self.statistics().keys), table.column(engine, name, values)

    @property
    def memory_bytes(self) -> int:
        """Estimate the peak while the statistics are worked out."""
        return _WORKING_FACTOR * self.used.nbytes

    def sample(self, one_in: int) -> GroupStatistics:
        """Give the statistics of one key in so many, chosen by hash, and those of the null key."""
        if one_in == 1:
            return self.statistics()
        engine = host_engine()
        parts = [
            take_frame(engine, frame, engine.arrays.flatnonzero(engine.hashes(frame["value"]) % one_in == 0))
            for frame in map(without_null_key, self.used.frames())
        ]
        shard = with_null_key(held_table(concat_frames(engine, parts)), self.null_key_rows())
        return replace(self, table=shard).statistics()

    def null_key_rows(self) -> Frame:
        """Give the table's rows for the null key, which every shard of it needs."""
        return self._summary().null_key

    def overall(self) -> GroupStatistics:
        """Give the statistics of all rows, as those of one key."""
        return GroupStatistics(self._summary().all_keys, self.folds)

    def _summary(self) -> Summary:
        return self.used.derived("summary", lambda: summarize(self.used.frames()))

    @property
    def used(self) -> Table:
        """The table, which must have been fitted by now."""
        assert self.table is not None, "the plan runs no column before its statistics are fitted"
        return self.table


def with_null_key(shard: Table, null_key_rows: Frame) -> Table:
    """Make a table of sums, in its order, from the rows of one shard and those of the null key."""

    def build() -> Table:
        engine = host_engine()
        rows = concat_frames(engine, [shard.whole(), null_key_rows])
        return held_table(take_frame(engine, rows, sort_order_of(engine, rows, KeyedSums.sort_keys)))

    return shard.derived("with the null key", build)
