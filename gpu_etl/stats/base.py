"""What every statistic is made of."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import ClassVar, NamedTuple, Protocol, Self

from gpu_etl.engines.base import Column, Compute, Engine, Frame, SortKey, sort_order_of
from gpu_etl.engines.steps import Step
from gpu_etl.stats.table import Table

# Exact numbers by name. Every statistic has "values" and "nulls".
Totals = dict[str, int | Fraction]


@dataclass(frozen=True)
class Fitted:
    totals: Totals
    table: Table | None = None


class Place(NamedTuple):
    """Of a batch. Rows in files, and `position`, are known only to a statistic that `needs_rows`."""

    runs: Sequence[tuple[int, int, int]] = ((0, 0, 0),)  # where each starts in the batch, its file, and its row there
    position: int = 0  # among all the rows


class Accumulator(Protocol):
    """The partial result of one task, which may cover many partitions."""

    totals: Totals

    @property
    def nbytes(self) -> int: ...

    def add(self, column: Column, place: Place) -> None:
        """If it fails to allocate, it has changed nothing."""

    def flush(self) -> Sequence[Frame]:
        """Hand over the keyed rows gathered so far."""


def together(engine: Engine, *columns: Column) -> tuple[Column, ...]:
    """For an accumulator that takes several columns as they are, coded or not."""
    return columns


@dataclass(frozen=True)
class Statistic(ABC):
    """A statistic of the values of one or more columns: of them all alike, unless it has a `joint` computation."""

    kind: ClassVar[str]  # its name in a saved workflow
    needs_rows: ClassVar[bool] = False
    takes_dictionaries: ClassVar[bool] = False

    columns: tuple[str, ...]
    dtype: str

    def steps(self, column: str) -> list[Step]:
        """What a column goes through before it is counted."""
        return []

    @property
    def joint(self) -> Compute | None:
        """From all the columns to the one thing that the accumulator takes."""
        return None

    @property
    def supplied(self) -> Fitted | None:
        """The result, where the user has given it."""
        return None

    def continuing(self, earlier: Fitted) -> Self | None:
        """The statistic that adds new data to an earlier result, or None if none can."""
        return self

    def concluded(self, gathered: Fitted) -> Fitted:
        """What is kept."""
        return gathered

    @abstractmethod
    def accumulator(self, engine: Engine) -> Accumulator: ...

    def merge(self, a: Totals, b: Totals) -> Totals:
        """Must be exactly associative and commutative."""
        return {name: a.get(name, 0) + b.get(name, 0) for name in a | b}


@dataclass(frozen=True)
class KeyedStatistic(Statistic):
    """A statistic with a row for each distinct `value`. The rows go through the exchange, sharded by that column."""

    on_host: ClassVar[bool] = False
    sort_keys: ClassVar[tuple[SortKey, ...]]  # the table's order, in which no two rows tie

    def as_partial(self, earlier: Frame) -> Frame:
        """Host rows of the table that it continues."""
        return earlier

    @abstractmethod
    def combine_rows(self, engine: Engine, frames: Sequence[Frame]) -> Frame:
        """Partial rows as one partial frame, with about a row for each value."""

    @abstractmethod
    def merge_rows(self, engine: Engine, frames: Sequence[Frame]) -> tuple[Frame, Totals]:
        """From all the partial rows of one shard, those that may reach the table, in its order."""

    def order(self, engine: Engine, merged: Frame) -> Column:
        """Give the row numbers in the table's order."""
        return sort_order_of(engine, merged, self.sort_keys)

    @property
    def most_rows(self) -> int | None:
        """Where the table is cut off."""
        return None

    @abstractmethod
    def finish_rows(self, engine: Engine, merged: Frame, first_row: int) -> Frame:
        """A run of the table, from merged rows that are in its order."""
