"""What every statistic is made of."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, ClassVar, Protocol

from gpu_etl.engines.base import Column, Engine, Frame, Lookup
from gpu_etl.engines.steps import Step

# Exact numbers by name. Every statistic has "values" and "nulls".
Totals = dict[str, int | Fraction]


class Table:
    """The large part of a fitted statistic: host (Arrow) columns, or a picklable function that fetches them."""

    def __init__(self, rows: int, columns: Frame | Callable[[], Frame]) -> None:
        self.rows = rows
        self._columns = columns
        self._lookups: dict[str, Lookup] = {}
        self._lock = threading.Lock()

    @property
    def in_memory(self) -> bool:
        return not callable(self._columns)

    def columns(self) -> Frame:
        return self._columns() if callable(self._columns) else self._columns

    def lookup(self, engine: Engine) -> Lookup:
        """From `value` to `id`. It is built once in each process, and shared by its threads."""
        with self._lock:
            if engine.name not in self._lookups:
                columns = self.columns()
                values, ids = engine.from_arrow(columns["value"]), engine.from_arrow(columns["id"])
                self._lookups[engine.name] = engine.build_lookup(values, ids)
            return self._lookups[engine.name]

    def __reduce__(self) -> tuple[Any, ...]:
        return Table, (self.rows, self._columns)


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
        """Merge all the partial rows of one shard."""

    @abstractmethod
    def finish_rows(self, engine: Engine, shards: Sequence[Frame]) -> Frame:
        """The fitted table, from the merged shards."""
