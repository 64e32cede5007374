"""One schema for files that each store their own."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import pyarrow as pa

from gpu_etl.core import dtypes
from gpu_etl.core.errors import DataError
from gpu_etl.core.names import MAX_COLUMNS, repeated
from gpu_etl.core.schema import ColumnSchema, Schema, type_label
from gpu_etl.engines.arrow_types import column_schema
from gpu_etl.sources.read_options import ReadOptions
from gpu_etl.storage.files import InputFile


class UnifiedColumns(NamedTuple):
    """The columns of several files together."""

    columns: list[ColumnSchema]
    problems: dict[str, str]  # the error message for each column that cannot be read from every file


def stored_schema(file: InputFile, stored: pa.Schema) -> Schema:
    """Convert a file's Arrow schema to ours, without pandas' unnamed index columns."""
    if len(stored) > MAX_COLUMNS:
        raise DataError(f"{file.name} has more than {MAX_COLUMNS:,} columns.")
    if name := repeated(stored.names):
        raise DataError(f"{file.name} has two columns named '{name}'. Rename one.")
    columns = [column_schema(field.name, field.type) for field in stored]
    return Schema(column for column in columns if not column.name.startswith("__index_level_"))


def refuse_unreadable(file: InputFile, stored: Schema, names: Iterable[str]) -> None:
    """Raise if any of these columns has a type that is not supported."""
    for name in names:
        if not dtypes.is_supported(stored[name].dtype) and stored[name].dtype != dtypes.NULL:
            raise DataError(f"Column {name} of {file.name} is {stored[name].dtype}, which gpu-etl cannot read.")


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
