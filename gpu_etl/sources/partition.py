"""A partition: a run of one file's rows that a task reads by itself."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from gpu_etl.core.diagnostics import Diagnostics
from gpu_etl.core.dtypes import HEX, SIGNED, can_cast, in_memory, is_time
from gpu_etl.core.errors import DataError
from gpu_etl.engines import times
from gpu_etl.engines.arrow_types import elements, row_of_element, with_elements
from gpu_etl.engines.base import Column, Engine, Frame
from gpu_etl.engines.host import on_host
from gpu_etl.engines.steps import Cast, StepFault


class ReadType(NamedTuple):
    """The type to read a column as. Only a guessed one may widen."""

    dtype: str
    origin: Literal["stored", "guessed", "declared", "fitted"]
    time_format: str | None = None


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


class Widen(Restart):
    """For each column whose guessed type was too narrow: a wider one, and the value that showed it."""

    def __init__(self, columns: dict[str, tuple[str, str]]) -> None:
        super().__init__(columns)
        self.columns = columns


@dataclass(kw_only=True)
class Partition(ABC):
    """Row i has the key (`file_index`, `first_row` + i). For text, rows are known once a pass has counted them."""

    file_index: int
    estimated_bytes: int  # about its share of the work, in bytes
    rows: int | None = None
    first_row: int | None = None
    # A Dask Delayed that must be computed first. The task that reads the partition finds the result here instead.
    dependency: Any = None

    @abstractmethod
    def batches(self, engine: Engine, columns: Mapping[str, ReadType], diagnostics: Diagnostics) -> Iterator[Batch]:
        """Usually one batch; several where the storage cannot be cut finely enough."""

    @abstractmethod
    def place(self, row: int) -> str:
        """Where a row of this partition is, for a message."""

    def dictionary_batches(
        self, engine: Engine, columns: Mapping[str, ReadType], diagnostics: Diagnostics
    ) -> Iterator[Batch]:
        """As `batches`, but strings may come coded."""
        return self.batches(engine, columns, diagnostics)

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
        if wanted.time_format and not is_time(stored):
            return self._parse_times(engine, column, name, wanted, start)
        # Numbers have lost any leading zeros, so they would miss a vocabulary that was fitted on text.
        is_refused = not can_cast(stored, wanted.dtype) or wanted == ReadType("string", "fitted")
        if is_refused and engine.count_nulls(column)[0]:
            raise DataError(
                f"Column {name} is {stored} ({self.place(start)}), but its {wanted.origin} type is {wanted.dtype}. "
                "Store it as that type, or declare the type in `dtypes`."
            )
        if wanted == ReadType(HEX, "fitted") and stored in SIGNED and engine.count_nulls(column)[0]:
            raise DataError(
                f"Column {name} is {stored} ({self.place(start)}), but was fitted as hex, where 10 means sixteen. "
                f"Give it as text; or, if these are the converted numbers, say so with dtypes={{'{name}': 'hex'}}."
            )
        try:
            return engine.apply_steps(column, stored, [Cast(wanted.dtype)])[0]
        except StepFault as fault:
            raise unfit_value_error(name, wanted, repr(fault.value), self.place(start + fault.row)) from None

    def _parse_times(self, engine: Engine, column: Column, name: str, wanted: ReadType, start: int) -> Column:
        [array] = on_host(engine, "times from their `time_format`", column)
        values = elements(array)
        parsed, element = times.from_pattern(values, str(wanted.time_format), wanted.dtype)
        if parsed is None:
            place = self.place(start + row_of_element(array, element))
            raise unfit_value_error(name, wanted, repr(values[element].as_py()), place)
        return engine.from_arrow(with_elements(array, parsed))


def record_rows(partitions: Sequence[Partition], counts: Sequence[int]) -> None:
    """Give each partition its row keys."""
    next_row: dict[int, int] = {}
    for partition, rows in zip(partitions, counts, strict=True):
        partition.first_row, partition.rows = next_row.get(partition.file_index, 0), rows
        next_row[partition.file_index] = partition.first_row + rows


def unfit_value_error(name: str, wanted: ReadType, value: str, place: str, encoding: str = "utf-8") -> DataError:
    holds = f"Column {name} holds {value} ({place})"
    if wanted.dtype == "string":
        return DataError(f"{holds}, which is not {encoding.upper()}. Set `encoding`, such as to cp1252, or correct it.")
    if wanted.time_format:
        return DataError(f"{holds}, which does not fit its `time_format`, {wanted.time_format}.\nCorrect one of them.")
    if is_time(wanted.dtype):
        fix = "Times are read as ISO 8601. Give any other spelling in `time_format`, or correct the value."
    elif wanted.origin == "fitted":
        fix = "Correct the value, or fit again with a wider type in `dtypes`."
    elif wanted.origin == "stored":
        fix = "Correct the value, or declare a type in `dtypes`."
    else:
        fix = "Correct the value, list it in `null_values`, or declare another type."
    return DataError(f"{holds}, which is not its {wanted.origin} type, {wanted.dtype}.\n{fix}")
