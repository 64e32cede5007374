"""What every statistic is made of."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import ClassVar, Protocol

from gpu_etl.engines.base import Column, Engine, Frame
from gpu_etl.engines.steps import Step
from gpu_etl.stats.table import Table

# Exact numbers by name. Every statistic has "values" and "nulls".
Totals = dict[str, int | Fraction]


@dataclass(frozen=True)
class Fitted:
    totals: Totals
    table: Table | None = None


class Accumulator(Protocol):
    """The partial result of one task, which may cover many partitions."""

    totals: Totals

    @property
    def nbytes(self) -> int: ...

    def add(self, column: Column) -> None:
        """If it fails to allocate, it has changed nothing."""

    def flush(self) -> Sequence[Frame]:
        """Hand over the keyed rows gathered so far."""


@dataclass(frozen=True)
class Statistic(ABC):
    """A statistic of the values of one or more columns, taken together."""

    kind: ClassVar[str]  # its name in a saved workflow

    columns: tuple[str, ...]
    dtype: str

    def steps(self) -> list[Step]:
        """What each column goes through before it is counted."""
        return []

    @abstractmethod
    def accumulator(self, engine: Engine) -> Accumulator: ...

    def merge(self, a: Totals, b: Totals) -> Totals:
        """Must be exactly associative and commutative."""
        return {name: a.get(name, 0) + b.get(name, 0) for name in a | b}


@dataclass(frozen=True)
class KeyedStatistic(Statistic):
    """A statistic with a row for each distinct `value`. The rows go through the exchange, sharded by that column."""

    @abstractmethod
    def combine_rows(self, engine: Engine, frames: Sequence[Frame]) -> Frame:
        """Partial rows as one partial frame, with a row for each value."""

    @abstractmethod
    def merge_rows(self, engine: Engine, frames: Sequence[Frame]) -> tuple[Frame, Totals]:
        """From all the partial rows of one shard, those that may reach the table, in its order."""

    @abstractmethod
    def order(self, engine: Engine, merged: Frame) -> Column:
        """The row numbers in the table's order. The sort is stable, and rows with different values never tie."""

    @property
    def most_rows(self) -> int | None:
        """Where the table is cut off."""
        return None

    @abstractmethod
    def finish_rows(self, engine: Engine, merged: Frame, first_row: int) -> Frame:
        """A run of the table, from merged rows that are in its order."""
