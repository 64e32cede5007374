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
from gpu_etl.engines.fields import WIDE_INTEGER
from gpu_etl.engines.host import on_host
from gpu_etl.engines.portable import first_marked, reals
from gpu_etl.engines.steps import Cast, StepFault


class ReadType(NamedTuple):
    """The type to read a column as. Only a guessed one may widen."""

    dtype: str
    origin: Literal["stored", "guessed", "declared", "fitted"]
    time_format: str | None = None


class Batch(NamedTuple):
    """Some neighbouring rows of a partition. `rows` is their number, which a frame of no columns cannot tell."""

    frame: Frame
    rows: int


class Span(NamedTuple):
    """A run of consecutive row keys: the row at offset `start` of a partition is row `row` of file `file`."""

    start: int
    file: int
    row: int
    is_first: bool  # whether a partition of the plan begins here


class Restart(Exception):
    """A task found that the source is not as it seemed. `Source.learn` takes this, and the work starts over."""


class Widen(Restart):
    """Some guessed types were too narrow. `columns` has, for each, a wider type and the value that showed it."""

    def __init__(self, columns: dict[str, tuple[str, str]]) -> None:
        super().__init__(columns)
        self.columns = columns


@dataclass(kw_only=True)
class Partition(ABC):
    """A run of one file's rows that a task reads by itself.

    Its row i has the key (`file_index`, `first_row` + i). For text, `rows` and `first_row` are None until a pass has
    counted the rows.
    """

    file_index: int
    estimated_bytes: int  # its share of the work
    rows: int | None = None
    first_row: int | None = None
    # A Dask Delayed that must be computed first. The task that reads the partition finds the result here instead.
    dependency: Any = None

    @abstractmethod
    def batches(self, engine: Engine, columns: Mapping[str, ReadType], diagnostics: Diagnostics) -> Iterator[Batch]:
        """Read these columns: usually as one batch, but as several where the storage cannot be cut finely enough."""

    @abstractmethod
    def locate(self, row: int) -> str:
        """Say where a row of this partition is in the input, for a message."""

    def dictionary_batches(
        self, engine: Engine, columns: Mapping[str, ReadType], diagnostics: Diagnostics
    ) -> Iterator[Batch]:
        """Read as `batches` does, but leave strings dictionary-encoded where they are stored so."""
        return self.batches(engine, columns, diagnostics)

    def spans(self, start: int, stop: int) -> list[Span]:
        """Give the row keys of the rows from offset `start` to `stop`."""
        return [Span(start, self.file_index, (self.first_row or 0) + start, start == 0)]

    def random_order(self, engine: Engine, seed: int, start: int, stop: int) -> Column:
        """Give a seeded permutation of the batch that has the rows from offset `start` to `stop`."""
        return engine.random_order(seed, self.file_index, (self.first_row or 0) + start, stop - start)

    def counts(self, rows: int) -> list[int]:
        """Split the number of rows that were read among the plan's partitions that this one stands for."""
        return [rows]

    def check_rows(self, rows: int) -> None:
        """Raise if a pass read another number of rows than an earlier pass did."""
        if self.rows not in (None, rows):
            raise DataError(f"The input changed between two passes, near {self.locate(0)}. Start again.")

    def convert(self, engine: Engine, column: Column, name: str, stored: str, wanted: ReadType, start: int) -> Column:
        """Convert a stored column to the wanted type. `start` is the offset of its first row, for messages."""
        if stored == WIDE_INTEGER:
            return self._convert_wide_integers(engine, column, name, wanted, start)
        if stored == in_memory(wanted.dtype):
            return column
        column = engine.decoded(column)
        if wanted.time_format and not is_time(stored):
            return self._parse_times(engine, column, name, wanted, start)
        # Numbers have lost any leading zeros, so they would miss a vocabulary that was fitted on text.
        is_refused = not can_cast(stored, wanted.dtype) or wanted == ReadType("string", "fitted")
        if is_refused and engine.count_nulls(column)[0]:
            raise DataError(
                f"Column {name} is {stored} ({self.locate(start)}), but its {wanted.origin} type is {wanted.dtype}. "
                "Store it as that type, or declare the type in `dtypes`."
            )
        if wanted == ReadType(HEX, "fitted") and stored in SIGNED and engine.count_nulls(column)[0]:
            raise DataError(
                f"Column {name} is {stored} ({self.locate(start)}), but was fitted as hex, where 10 means sixteen. "
                f"Give it as text; or, if these are the converted numbers, say so with dtypes={{'{name}': 'hex'}}."
            )
        try:
            return engine.apply_steps(column, stored, [Cast(wanted.dtype)])[0]
        except StepFault as fault:
            raise unfit_value_error(name, wanted, repr(fault.value), self.locate(start + fault.row)) from None

    def _convert_wide_integers(self, engine: Engine, texts: Column, name: str, wanted: ReadType, start: int) -> Column:
        """Convert whole decimals. A guessed type that would change one widens, from float64 to int64 to text."""
        try:
            converted = self.convert(engine, texts, name, "string", wanted, start)
        except DataError:
            if wanted.origin == "guessed":
                raise Widen({name: ("string", "integers beyond int64")}) from None
            raise
        if wanted.dtype == "float64" and wanted.origin != "declared":
            numbers = engine.unlisted(converted)[0]
            if first_marked(engine, engine.validity(numbers) & (abs(reals(engine, numbers)) >= 2**53)) is not None:
                if wanted.origin == "guessed":
                    raise Widen({name: ("int64", "integers above 2^53")})
                raise DataError(
                    f"Column {name} has integers above 2^53 ({self.locate(start)} or later), which its fitted type, "
                    "float64, would change.\nFit again with it declared int64 in `dtypes`; or declare it float64."
                )
        return converted

    def _parse_times(self, engine: Engine, column: Column, name: str, wanted: ReadType, start: int) -> Column:
        """Parse a column as times, by the wanted type's `time_format`."""
        [array] = on_host(engine, "times from their `time_format`", column)
        values = elements(array)
        parsed, element = times.from_pattern(values, str(wanted.time_format), wanted.dtype)
        if parsed is None:
            place = self.locate(start + row_of_element(array, element))
            raise unfit_value_error(name, wanted, repr(values[element].as_py()), place)
        return engine.from_arrow(with_elements(array, parsed))


def record_rows(partitions: Sequence[Partition], counts: Sequence[int]) -> None:
    """Store the row counts that a pass found on the partitions, with the first row of each in its file."""
    next_row: dict[int, int] = {}
    for partition, rows in zip(partitions, counts, strict=True):
        partition.first_row = next_row.get(partition.file_index, 0)
        partition.rows = rows
        next_row[partition.file_index] = partition.first_row + rows


def unfit_value_error(name: str, wanted: ReadType, value: str, place: str, encoding: str = "utf-8") -> DataError:
    """Make the error for a value that is not of its column's type, with advice that suits the type's origin."""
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
