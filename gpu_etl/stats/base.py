"""The interface of a statistic: tasks accumulate partial results, which are merged and then finished."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import ClassVar, NamedTuple, Protocol, Self

from gpu_etl.engines.base import Column, Compute, Engine, Frame, SortKey, sort_order_of
from gpu_etl.engines.steps import Step
from gpu_etl.stats.table import Matching, Table

# Exact numbers by name, such as "values" and "nulls". docs/formats.md lists those of each kind of statistic.
Totals = dict[str, int | Fraction]


@dataclass(frozen=True)
class Fitted:
    """The result of a statistic: its exact totals, and a table if it has a row for each key."""

    totals: Totals
    table: Table | None = None


class MergedRows(NamedTuple):
    """One shard of a keyed statistic. Each frame is in its table's order."""

    rows: Frame  # those that may reach the table
    totals: Totals
    remainder: Frame | None = None  # those that may reach the statistic's `remainder`, if it has one


class BatchOrigin(NamedTuple):
    """Where a batch lies in the input. It is filled in only for a statistic that `needs_rows`."""

    # For each run of consecutive rows: its offset in the batch, its file, and its first row in that file.
    runs: Sequence[tuple[int, int, int]] = ((0, 0, 0),)
    position: int = 0  # of the batch's first row, among all the rows


class Accumulator(Protocol):
    """The partial result of one task, which may cover many partitions."""

    totals: Totals

    @property
    def nbytes(self) -> int:
        """The memory that it holds, which `flush` frees."""

    def add(self, column: Column, origin: BatchOrigin) -> None:
        """Add one batch. If that fails to allocate, it has changed nothing, and can be tried again."""

    def flush(self) -> Sequence[Frame]:
        """Hand over the keyed rows gathered so far."""


def together(engine: Engine, *columns: Column) -> tuple[Column, ...]:
    """Pass columns on unchanged, dictionary-encoded or not: the `joint` of an accumulator that takes several."""
    return columns


@dataclass(frozen=True)
class Statistic(ABC):
    """A statistic of one or more columns.

    The values of all its columns are pooled, unless it has a `joint` computation that combines them row by row.
    """

    kind: ClassVar[str]  # its name in a saved workflow
    needs_rows: ClassVar[bool] = False  # whether its accumulator must know where each batch lies
    takes_dictionaries: ClassVar[bool] = False  # whether its accumulator takes dictionary-encoded strings

    columns: tuple[str, ...]
    dtype: str

    @property
    def growth_bytes(self) -> int:
        """What its accumulator may grow by for each row, where that is far more than the row itself."""
        return 0

    def steps(self, column: str) -> list[Step]:
        """Give the steps that a column goes through before it is accumulated."""
        return []

    @property
    def joint(self) -> Compute | None:
        """The function from all the columns to the one thing that the accumulator takes, if there is one."""
        return None

    @property
    def matching(self) -> Matching | None:
        """The join whose key its columns are, if `joint` takes the number of each row's matches before them."""
        return None

    @property
    def supplied(self) -> Fitted | None:
        """The result, where the user has given it."""
        return None

    def continuing(self, earlier: Fitted) -> Self | None:
        """Give the statistic that adds new data to an earlier result, or None if that cannot be done."""
        return self

    def concluded(self, gathered: Fitted) -> Fitted:
        """Turn the merged result of a pass into what the workflow keeps."""
        return gathered

    @abstractmethod
    def accumulator(self, engine: Engine) -> Accumulator:
        """Make an empty accumulator for one task."""

    def merge(self, a: Totals, b: Totals) -> Totals:
        """Merge two partial totals, by default by adding them. It must be exactly associative and commutative."""
        return {name: a.get(name, 0) + b.get(name, 0) for name in a | b}


class TableLayout:
    """How a fitted table is made from merged rows: their order, how many are kept, and any columns that are added."""

    sort_keys: ClassVar[tuple[SortKey, ...]]  # the table's order, in which no two rows tie

    def order(self, engine: Engine, merged: Frame) -> Column:
        """Give the row numbers in the table's order."""
        return sort_order_of(engine, merged, self.sort_keys)

    @property
    def most_rows(self) -> int | None:
        """The most rows that the table keeps, or None if it keeps all."""
        return None

    def finish_rows(self, engine: Engine, merged: Frame, first_row: int) -> Frame:
        """Make the table's rows from `first_row` on, from merged rows that are in its order."""
        return merged


@dataclass(frozen=True)
class KeyedStatistic(Statistic, TableLayout):
    """A statistic with a row for each distinct `value`. The rows go through the exchange, sharded by that column."""

    @property
    def remainder(self) -> TableLayout | None:
        """The layout of a second table, if it keeps one of the rows that missed the first. Only an update reads it."""
        return None

    def as_partial(self, earlier: Frame) -> Frame:
        """Turn host rows of the earlier tables into partial rows, to be merged with those of the new data."""
        return earlier

    @abstractmethod
    def combine_rows(self, engine: Engine, frames: Sequence[Frame]) -> Frame:
        """Combine partial frames into one, with about a row for each value."""

    @abstractmethod
    def merge_rows(self, engine: Engine, frames: Sequence[Frame]) -> MergedRows:
        """Merge all the partial rows of one shard."""
