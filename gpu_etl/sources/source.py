"""A source: rows with one schema, cut into partitions."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import pyarrow as pa
import pyarrow.compute as pc

from gpu_etl.core.diagnostics import Diagnostics
from gpu_etl.core.dtypes import NUMBERS, value_bytes
from gpu_etl.core.errors import DataError, OptionError
from gpu_etl.core.names import suggest
from gpu_etl.core.schema import ColumnSchema, Schema, described
from gpu_etl.engines import host_engine
from gpu_etl.engines.arrow_types import arrow_type, elements
from gpu_etl.engines.base import Column
from gpu_etl.engines.host.text_order import TextOrder
from gpu_etl.sources.folder_columns import folder_columns
from gpu_etl.sources.partition import Partition, ReadType, Restart
from gpu_etl.sources.read_options import ReadOptions
from gpu_etl.sources.text.float_keys import GUESSED_FLOAT
from gpu_etl.sources.text.number_marks import misordered_numbers, stray_word
from gpu_etl.storage.files import InputFile

SAMPLE_BYTES = 1 << 20
SAMPLE_ROWS = 2000


class TableVersion(NamedTuple):
    """Which version of which Delta or Iceberg table a source is."""

    format: str
    table: str
    version: int | None
    is_latest: bool  # the user has named no version
    columns: str  # its schema, which Iceberg changes without a new version


class Source(ABC):
    """Rows with one schema. A subclass finds the schema, and cuts the rows into partitions."""

    format: str
    files: Sequence[InputFile] = ()
    warnings: Sequence[str] = ()  # about how it was opened
    table_version: TableVersion | None = None
    missing_hint = ""  # what to say, in place of a suggestion, about a column that is not there
    map_fields: frozenset[str] = frozenset()  # the first fields of JSON objects that have too many to be columns

    # Columns that were guessed to be floats and are used as keys. A pass checks that no two of their spellings merge.
    float_keys: frozenset[str] = frozenset()
    checked_keys: frozenset[str] = frozenset()
    stray_words: Mapping[str, str] = {}  # for each column of numbers that is read as text, the value that made it so

    # What the operators on events have to know of rows that are not their own timeline.
    null_in_negatives: frozenset[str] = frozenset()  # the columns that added negatives have no values in
    order_problem: str | None = None  # why the rows cannot be placed in the timeline's order, and what to do
    copied_columns: frozenset[str] = frozenset()  # those whose values a step has repeated, for the copies of a row

    def __init__(self, found: Schema, options: ReadOptions) -> None:
        """Add the folders' columns, refuse options that name no column, and apply the declared types."""
        self.options = options
        self.stored_names = frozenset(found.column_names)  # as opposed to those that only folders have
        found = Schema(
            [
                *found,
                *(column for column in folder_columns(file.labels for file in self.files) if column.name not in found),
            ]
        )
        for option in ("time_format", "dtypes", "null_values"):
            by_column = getattr(options, option)
            if not isinstance(by_column, dict):
                continue
            for name in by_column:
                if name not in found:
                    hint = self.missing_hint or suggest(name, found.column_names)
                    raise OptionError(f"{option} names '{name}', which is not a column. {hint}", (option, name))
        self.schema = Schema(replace(column, dtype=options.dtypes.get(column.name, column.dtype)) for column in found)
        # The partitions last cut, with the row counts that passes have found, and the settings that they suit.
        self.partitions: list[Partition] = []
        self.partitioned_for: object = None
        self.part_size = 0

    @property
    def timeline(self) -> "Source":
        """All the rows that these were taken from, as they were before any split, sample or negatives."""
        return self

    @property
    def identity(self) -> Hashable:
        """What tells these rows from any others that one operation reads. For files, it is the same in every run."""
        paths = tuple(file.location.path for file in self.files)
        return (paths, repr(self.options.identity())) if paths else id(self)

    def spelling(self, name: str) -> str:
        """Give the source's own spelling of the column that a workflow means by this name."""
        return name

    def expecting(self, schema: Schema) -> Self:
        """Give a source of the same files in which, under quarantine, a row is bad unless it has these types."""
        return self

    def describe(self, columns: Mapping[str, ColumnSchema]) -> None:
        """Add what the user says about these columns, such as their tags, to the schema."""
        self.schema = Schema(described(self.schema, columns))

    def read_type(self, name: str) -> ReadType:
        """Give the type to read a column as, and where that type comes from."""
        origin: Any = "declared" if name in self.options.dtypes else "stored"
        return ReadType(self.schema[name].dtype, origin, self.options.time_format.get(name))

    def expect_names(self, names: Collection[str]) -> None:
        """Take note of the columns that the user asks for by name, which may show whether text has a header."""
        return None

    def use_as_key(self, name: str, read_as: ReadType) -> None:
        """Take note that a column's values are ids."""
        if read_as.dtype != "float64" or read_as.origin == "declared":
            return
        if self.read_type(name) == GUESSED_FLOAT:
            self.float_keys |= {name}
        elif name in self.float_keys:  # the check has made it text, and the fitted type would undo that
            raise DataError(
                f"Column {name} holds {self.stray_words[name]}, which its fitted type, float64, would merge.\n"
                "Fit again with it declared a string in `dtypes`; or declare it float64 if they are one key."
            )

    def text_order(self, name: str, read_as: ReadType) -> TextOrder:
        """Give the way to sort a column of text. It refuses one of numbers, unless the user has declared it text."""
        if read_as.origin in ("guessed", "stored"):
            texts = self.first_values(name)
            word = stray_word(texts)
            evidence = self.stray_words.get(name)
            if not evidence:
                evidence = f"'{word:.40}'" if word else misordered_numbers(texts)
            if evidence:
                raise DataError(
                    f"Column {name} looks like numbers, but holds {evidence}, and would be put in order as text.\n"
                    "Declare its type in `dtypes`, and list any word that means null in `null_values`; or declare it "
                    "a string if that is what it is."
                )
        return TextOrder(name, is_declared=read_as.origin == "declared")

    @cached_property
    def _first_values(self) -> dict[tuple[str, ReadType], Column]:
        return {}

    def first_values(self, name: str) -> Column:
        """Give the first values of a column, on the host. There are none if they cannot be read as it stands."""
        kind = self.read_type(name)
        known = self._first_values
        if (name, kind) not in known:
            known[name, kind] = self._read_first_values(name, kind)
        return known[name, kind]

    def _read_first_values(self, name: str, kind: ReadType) -> Column:
        with suppress(DataError, Restart, StopIteration):  # the job itself will say what is wrong
            if partition := self.sample():
                batch = next(partition.batches(host_engine(), {name: kind}, Diagnostics()))
                return pa.concat_arrays([batch.frame[name][:SAMPLE_ROWS]])  # a copy, which lets go of the batch
        return pa.array([], arrow_type(kind.dtype, self.schema[name].is_list))

    def estimate_bytes(self, name: str) -> int:
        """Estimate the size of one row of a column, from its first values."""
        first = self.first_values(name)
        return max(value_bytes(self.schema[name].dtype), first.nbytes // max(1, len(first)))

    def first_numbers(self, name: str) -> list[float]:
        """Give the distinct numbers among a column's first values."""
        values = elements(self.first_values(name))
        return pc.unique(values.drop_null()).to_pylist() if self.schema[name].dtype in NUMBERS else []

    @abstractmethod
    def cut(self, part_size: int) -> list[Partition]:
        """Cut the rows into partitions of about `part_size` bytes in memory."""

    @abstractmethod
    def check(self, names: Iterable[str]) -> None:
        """Refuse columns that cannot be read from every file."""

    def stream(self, part_size: int) -> Iterator[Partition]:
        """Give partitions to read one after another in this process, with no scratch space."""
        return iter(self.cut(part_size))

    def sample(self) -> Partition | None:
        """Give a small partition of the first rows, or None if there are none."""
        return next(self.stream(SAMPLE_BYTES), None)

    def learn(self, restart: Restart) -> list[str]:
        """Take in what a task found, and return the warnings that it deserves."""
        raise restart
