"""One schema for files that each store their own."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import pyarrow as pa

from gpu_etl.core import dtypes
from gpu_etl.core.diagnostics import Diagnostics
from gpu_etl.core.errors import DataError
from gpu_etl.core.names import MAX_COLUMNS, repeated
from gpu_etl.core.schema import ColumnSchema, Schema, type_label
from gpu_etl.engines import host_engine
from gpu_etl.engines.fields import EXACT_DIGITS, Field, StoredFields, fields_of
from gpu_etl.sources.partition import ReadType, Restart, Widen
from gpu_etl.sources.read_options import ReadOptions
from gpu_etl.sources.source import Source
from gpu_etl.storage.files import InputFile


class UnifiedColumns(NamedTuple):
    """The columns of several files together."""

    columns: list[ColumnSchema]
    problems: dict[str, str]  # the error message for each column that cannot be read from every file


class StoredSource(Source):
    """A source whose data stores its own types. Its columns are the flat `StoredFields` of its files or frames.

    A decimal that float64 may not hold exactly counts as guessed. So it widens, as a column of text does.
    `problems` has the error for each column that is already known to be unreadable.
    """

    def __init__(
        self,
        found: Schema,
        options: ReadOptions,
        fields: Sequence[StoredFields],
        problems: Mapping[str, str] | None = None,
    ) -> None:
        self._fields = fields
        self._problems = problems or {}
        named = [*options.dtypes, *options.time_format]
        super().__init__(Schema([*found, *self._map_columns(found, named)]), options)

    def check(self, names: Iterable[str]) -> None:
        for name in names:
            if name in self._problems:
                raise DataError(self._problems[name])

    def widen_by_sample(self) -> None:
        """Settle the types of whole decimals by their first values, so that both sides of a join start out alike."""
        floats_or_integers = (column.name for column in self.schema if column.dtype in ("float64", "int64"))
        names = [name for name in floats_or_integers if any(own.is_wide_integer for own in self._find(name))]
        partition = self.sample() if names else None
        if partition is None:
            return
        batches = partition.batches(host_engine(), {name: self.read_type(name) for name in names}, Diagnostics())
        try:
            next(batches, None)
        except Widen as restart:
            self.learn(restart)
            self.widen_by_sample()

    def _map_columns(self, known: Schema, names: Iterable[str]) -> list[ColumnSchema]:
        """Describe those of these names that are keys of maps."""
        found = (self._fields[0].find(name) for name in names if name not in known and self._fields)
        return [field.schema for field in found if field]

    def expect_names(self, names: Collection[str]) -> None:
        if added := self._map_columns(self.schema, names):
            self.schema = Schema([*self.schema, *added])

    def read_type(self, name: str) -> ReadType:
        kind = super().read_type(name)
        is_inexact = any(field.decimal_digits > EXACT_DIGITS for field in self._find(name))
        return kind._replace(origin="guessed") if is_inexact and kind.origin == "stored" else kind

    def use_as_key(self, name: str, read_as: ReadType) -> None:
        """Take note of a key, unless it is a whole decimal: those are checked whenever they are read."""
        if not any(field.is_wide_integer for field in self._find(name)):
            super().use_as_key(name, read_as)

    def _find(self, name: str) -> list[Field]:
        """Find a column in each of the stored schemas that has it."""
        return [field for fields in self._fields if (field := fields.find(name))]

    def learn(self, restart: Restart) -> list[str]:
        """Widen the decimals that a pass has found too narrow. Text is the widest type, and stays."""
        if not isinstance(restart, Widen):
            raise restart
        wider = {}
        for name, (dtype, evidence) in restart.columns.items():
            if name in self.schema and self.read_type(name).origin == "guessed":
                self.stray_words = {name: evidence, **self.stray_words}
                if self.schema[name].dtype != "string":
                    wider[name] = dtype
        self.schema = Schema(replace(column, dtype=wider.get(column.name, column.dtype)) for column in self.schema)
        return []


def stored_fields(file: InputFile, stored: pa.Schema) -> StoredFields:
    """Give the fields of a file's Arrow schema, or refuse one that has too many or repeats a name."""
    if len(stored) > MAX_COLUMNS:
        raise DataError(f"{file.name} has more than {MAX_COLUMNS:,} columns.")
    if name := repeated(stored.names):
        raise DataError(f"{file.name} has two columns named '{name}'. Rename one.")
    return fields_of(stored)


def readable_field(file: InputFile, fields: StoredFields, name: str) -> Field:
    """Find a column in a file, or raise if it is not there or has a type that is not supported."""
    field = fields.find(name)
    if field is None:
        raise DataError(f"{file.name} has no column {name}.")
    dtype = field.schema.dtype
    if not dtypes.is_supported(dtype) and dtype != dtypes.NULL:
        raise DataError(f"Column {name} of {file.name} is {dtype}, which gpu-etl cannot read.")
    return field


def unified(files: Sequence[tuple[InputFile, Schema, bool]], options: ReadOptions) -> UnifiedColumns:
    """Merge the files' schemas. Each file comes with its schema, and with whether it has any rows."""
    columns: dict[str, ColumnSchema] = {}
    holders: dict[str, InputFile] = {}  # the file that gave each column its first type
    problems: dict[str, str] = {}
    firsts: dict[int, tuple[InputFile, Schema]] = {}
    for file, schema, _ in files:
        firsts.setdefault(id(schema), (file, schema))  # files may share one

    for file, schema in firsts.values():
        for column in schema:
            name = column.name
            if name.startswith("__index_level_"):  # pandas' unnamed index
                continue
            known = columns.setdefault(name, column)
            if known is column or type_label(known) == dtypes.NULL:
                columns[name] = column
                holders[name] = file
            elif type_label(column) != dtypes.NULL and known != column:
                common = _common_stored_type(known.dtype, column.dtype)
                if known.is_list != column.is_list or not (common or name in options.dtypes):
                    problems[name] = (
                        f"Column {name} is {type_label(known)} in {holders[name].name} but {type_label(column)} in "
                        f"{file.name}. Declare one type for it in `dtypes`, or correct the files."
                    )
                columns[name] = replace(known, dtype=common or known.dtype)

    for file, schema, has_rows in files:
        if has_rows:
            for name in columns.keys() - {*schema.column_names, *dict(file.labels)}:
                problems.setdefault(name, f"{file.name} has no column {name}, which {holders[name].name} has.")
    typed = [replace(column, dtype="int64") if column.dtype == dtypes.NULL else column for column in columns.values()]
    return UnifiedColumns(typed, problems)


def _common_stored_type(first: str, second: str) -> str | None:
    """Give the type to read a column as when two files store it differently, or None if there is no such type."""
    both = {first, second}
    # pandas stores an integer column as floats in the files where it has nulls.
    if both & set(dtypes.FLOATS) and both & set(dtypes.INTEGERS):
        return "float64"
    return dtypes.common_type(first, second)
