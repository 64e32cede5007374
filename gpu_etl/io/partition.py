"""A partition: a run of one file's rows that a task reads by itself."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from gpu_etl.dtypes import HEX, SIGNED, can_cast, in_memory
from gpu_etl.engines.base import Column, Engine, Frame
from gpu_etl.engines.steps import Cast, StepFault
from gpu_etl.errors import DataError
from gpu_etl.findings import Findings


class ReadType(NamedTuple):
    """The type to read a column as. Only a guessed one may widen."""

    dtype: str
    origin: Literal["stored", "guessed", "declared", "fitted"]


class Batch(NamedTuple):
    frame: Frame
    rows: int


class Span(NamedTuple):
    """From row `start` of a partition on, rows have the keys from (`file`, `row`) on."""

    start: int
    file: int
    row: int
    is_first: bool  # whether a partition of the plan begins here


class Restart(Exception):
    """A task found that the source is not as it seemed. `Source.learn` takes this, and the work starts over."""


@dataclass(kw_only=True)
class Partition(ABC):
    """Row i has the key (`file_index`, `first_row` + i). For text, rows are known once a pass has counted them."""

    file_index: int
    weight: int  # about its share of the work, in bytes
    rows: int | None = None
    first_row: int | None = None
    # A Dask Delayed that must be computed first. The task that reads the partition finds the result here instead.
    dependency: Any = None

    @abstractmethod
    def batches(self, engine: Engine, columns: Mapping[str, ReadType], findings: Findings) -> Iterator[Batch]:
        """Usually one batch; several where the storage cannot be cut finely enough."""

    @abstractmethod
    def place(self, row: int) -> str:
        """Where a row of this partition is, for a message."""

    def coded_batches(self, engine: Engine, columns: Mapping[str, ReadType], findings: Findings) -> Iterator[Batch]:
        """As `batches`, but strings may come coded."""
        return self.batches(engine, columns, findings)

    def spans(self, start: int, stop: int) -> list[Span]:
        """Of these rows."""
        return [Span(start, self.file_index, (self.first_row or 0) + start, start == 0)]

    def random_order(self, engine: Engine, seed: int, start: int, stop: int) -> Column:
        """Of the batch that has these rows."""
        return engine.random_order(seed, self.file_index, (self.first_row or 0) + start, stop - start)

    def counts(self, rows: int) -> list[int]:
        """From all the rows that it gave, those of each partition of the plan that it stands for."""
        return [rows]

    def check_rows(self, rows: int) -> None:
        if self.rows not in (None, rows):
            raise DataError(f"The input changed between two passes, near {self.place(0)}. Start again.")

    def convert(self, engine: Engine, column: Column, name: str, stored: str, wanted: ReadType, start: int) -> Column:
        """A stored column as the wanted type. `start` is its first row within the partition."""
        if stored == in_memory(wanted.dtype):
            return column
        column = engine.decoded(column)
        # Numbers have lost any leading zeros, so they would miss a vocabulary that was fitted on text.
        if (not can_cast(stored, wanted.dtype) or wanted == ("string", "fitted")) and engine.count_nulls(column)[0]:
            raise DataError(
                f"Column {name} is {stored} ({self.place(start)}), but its {wanted.origin} type is {wanted.dtype}. "
                "Store it as that type, or declare the type in `dtypes`."
            )
        if wanted == (HEX, "fitted") and stored in SIGNED and engine.count_nulls(column)[0]:
            raise DataError(
                f"Column {name} is {stored} ({self.place(start)}), but was fitted as hex, where 10 means sixteen. "
                f"Give it as text; or, if these are the converted numbers, say so with dtypes={{'{name}': 'hex'}}."
            )
        try:
            return engine.apply_steps(column, stored, [Cast(wanted.dtype)])[0]
        except StepFault as fault:
            raise misfit_error(name, wanted, repr(fault.value), self.place(start + fault.row)) from None


def record_rows(partitions: Sequence[Partition], counts: Sequence[int]) -> None:
    """Give each partition its row keys."""
    next_row: dict[int, int] = {}
    for partition, rows in zip(partitions, counts, strict=True):
        partition.first_row, partition.rows = next_row.get(partition.file_index, 0), rows
        next_row[partition.file_index] = partition.first_row + rows


def misfit_error(name: str, wanted: ReadType, value: str, place: str) -> DataError:
    if wanted.dtype == "string":
        return DataError(f"Column {name} holds {value} ({place}), which is not UTF-8. Set `encoding`, or correct it.")
    fix = {
        "fitted": "Correct the value, or fit again with a wider type in `dtypes`.",
        "stored": "Correct the value, or declare a type in `dtypes`.",
    }.get(wanted.origin, "Correct the value, list it in `null_values`, or declare another type.")
    return DataError(
        f"Column {name} holds {value} ({place}), which is not its {wanted.origin} type, {wanted.dtype}.\n{fix}"
    )
