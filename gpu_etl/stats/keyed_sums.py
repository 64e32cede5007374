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
    frame_rows,
    sort_order_of,
    take_frame,
)
from gpu_etl.engines.host import keyed_sums, on_host
from gpu_etl.engines.host.keyed_sums import Figures
from gpu_etl.engines.host.summing import Summer
from gpu_etl.engines.host.tuples import key_of
from gpu_etl.engines.steps import Finite, Step
from gpu_etl.stats.base import Fitted, KeyedStatistic, Place, Totals
from gpu_etl.stats.table import Table, held_table

COMBINE_ROWS = 1 << 23
MOST_CELLS = 1 << 23  # of keys times folds, before they are turned into rows
STEP_ROWS = 1 << 18  # whose digits stay in the cache
ROW_BYTES = 24
_WORKING_FACTOR = 8  # exact figures are worked out in Python's integers


@dataclass(frozen=True)
class KeyedSums(KeyedStatistic):
    """Counts and sums by key. The first `keys` columns make the key, and null is a key like any other."""

    kind = "sums"
    on_host = True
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

    def steps(self, column: str) -> list[Step]:
        return [Finite(self.on_nonfinite)] if column in self.columns[self.keys :] else []

    @property
    def joint(self) -> Compute:
        return _to_host

    def continuing(self, earlier: Fitted) -> "KeyedSums":
        return replace(self, first_position=int(earlier.totals["rows"]))

    def accumulator(self, engine: Engine) -> "_Sums":
        return _Sums(self)

    def combine_rows(self, engine: Engine, frames: Sequence[Frame]) -> Frame:
        """Combine partial sums. A lone frame is left as it is: it has few rows to lose, and is combined when merged."""
        return keyed_sums.combined(frames) if len(frames) > 1 else frames[0]

    def merge_rows(self, engine: Engine, frames: Sequence[Frame]) -> tuple[Frame, Totals]:
        merged = keyed_sums.combined(frames)
        return take_frame(engine, merged, self.order(engine, merged)), {}

    def finish_rows(self, engine: Engine, merged: Frame, first_row: int) -> Frame:
        return merged


def _to_host(engine: Engine, *columns: Column) -> list[Column]:
    return on_host(engine, "sums by key", *columns)


class _Sums:
    """The accumulator of KeyedSums. It sums into a Summer's cells, and turns those into rows when they are many."""

    def __init__(self, statistic: KeyedSums) -> None:
        self._statistic = statistic
        self._parts: list[Frame] = []
        self._summer: Summer | None = None
        self.totals: Totals = {"rows": 0, "values": 0, "nulls": 0}

    @property
    def nbytes(self) -> int:
        """The memory that it holds, with the room that it takes to combine the parts."""
        summed = sum(column.nbytes for part in self._parts for column in part.values())
        if not self._summer:
            return 4 * summed
        return 4 * summed + self._summer.nbytes + 2 * ROW_BYTES * self._summer.most_rows

    def add(self, columns: Sequence[Column], place: Place) -> None:
        statistic = self._statistic
        rows = len(columns[0])
        key = key_of(*columns[: statistic.keys])
        summed = columns[statistic.keys :]
        step = min(STEP_ROWS, MOST_CELLS // statistic.folds)
        for start in range(0, rows, step):
            keys, *values = (column.slice(start, step) for column in (key, *summed))
            position = statistic.first_position + place.position + start
            folds = keyed_sums.folds_of(statistic.seed, statistic.folds, position, len(keys))
            self._summer = self._summer or Summer(key.type, len(summed), statistic.measures, statistic.folds)
            self._summer.add(keys, values, folds)
            if self._summer.cells > MOST_CELLS:
                self._sum()
        nulls = sum(column.null_count for column in summed)
        present = rows * (len(summed) or 1) - nulls
        self.totals = statistic.merge(self.totals, {"rows": rows, "values": present, "nulls": nulls})

    def _sum(self) -> None:
        """Turn the Summer's cells into a part, and combine the parts once the later ones outgrow the first."""
        if self._summer:
            self._parts.append(self._summer.rows())
            self._summer = None
        if self._parts and sum(map(frame_rows, self._parts[1:])) > max(frame_rows(self._parts[0]), COMBINE_ROWS):
            self._parts = [keyed_sums.combined(self._parts)]

    def flush(self) -> list[Frame]:
        self._sum()
        parts, self._parts = self._parts, []
        return parts or [keyed_sums.no_sums(self._statistic.dtype)]


@dataclass(frozen=True)
class KeyFigures:
    """A fitted table of sums, which each process turns into a column for each figure."""

    table: Table | None
    folds: int

    def figures(self) -> Figures:
        """Give the group statistics of the whole table, which are worked out once in each process."""
        table = self.used
        return table.derived("figures", lambda: Figures(table.whole(), self.folds))

    def prepared(
        self, engine: Engine, name: Hashable, values: Callable[[], Column]
    ) -> tuple[Callable[[Column], Column], Column]:
        """Give the function from keys to their row ids, and the column of one statistic, which those ids index."""
        table = self.used
        return table.key_numbers(engine, "keys", lambda: self.figures().keys), table.column(engine, name, values)

    @property
    def memory_bytes(self) -> int:
        """Estimate the peak while the figures are worked out."""
        return _WORKING_FACTOR * self.used.nbytes

    def sample(self, one_in: int) -> Figures:
        """Give the figures of one key in so many, chosen by hash, and those of the null key."""
        if one_in == 1:
            return self.figures()
        engine = host_engine()
        parts = [
            take_frame(engine, frame, engine.arrays.flatnonzero(engine.hashes(frame["value"]) % one_in == 0))
            for frame in map(keyed_sums.without_null_key, self.used.frames())
        ]
        shard = with_null_key(held_table(concat_frames(engine, parts)), self.null_key_rows())
        return replace(self, table=shard).figures()

    def null_key_rows(self) -> Frame:
        """Give the table's rows for the null key, which every shard of it needs."""
        return self._summary().null_key

    def overall(self) -> Figures:
        """Give the figures of all rows, as those of one key."""
        return Figures(self._summary().all_keys, self.folds)

    def _summary(self) -> keyed_sums.Summary:
        return self.used.derived("summary", lambda: keyed_sums.summarize(self.used.frames()))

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
