"""One schema for files that each store their own."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import pyarrow as pa

from gpu_etl.core import dtypes
from gpu_etl.core.errors import DataError
from gpu_etl.core.names import MAX_COLUMNS, repeated
from gpu_etl.core.schema import ColumnSchema, Schema, type_label
from gpu_etl.engines.arrow_types import column_schema
from gpu_etl.sources.read_options import ReadOptions
from gpu_etl.storage.files import InputFile


def stored_schema(file: InputFile, stored: pa.Schema) -> Schema:
    if len(stored) > MAX_COLUMNS:
        raise DataError(f"{file.name} has more than {MAX_COLUMNS:,} columns.")
    if name := repeated(stored.names):
        raise DataError(f"{file.name} has two columns named '{name}'. Rename one.")
    columns = [column_schema(field.name, field.type) for field in stored]
    return Schema(column for column in columns if not column.name.startswith("__index_level_"))


def refuse_unreadable(file: InputFile, stored: Schema, names: Iterable[str]) -> None:
    for name in names:
        if not dtypes.is_supported(stored[name].dtype) and stored[name].dtype != dtypes.NULL:
            raise DataError(f"Column {name} of {file.name} is {stored[name].dtype}, which gpu-etl cannot read.")


def unified(
    files: Sequence[tuple[InputFile, Schema, bool]], options: ReadOptions
) -> tuple[list[ColumnSchema], dict[str, str]]:
    """From each file, its schema and whether it has rows. Also what is wrong with each column that cannot be read."""
    columns, holders, problems = dict[str, ColumnSchema](), dict[str, InputFile](), dict[str, str]()
    firsts: dict[int, tuple[InputFile, Schema]] = {}
    for file, schema, _ in files:
        firsts.setdefault(id(schema), (file, schema))  # files may share one
    for file, column in ((file, column) for file, schema in firsts.values() for column in schema):
        known = columns.setdefault(name := column.name, column)
        if known is column or type_label(known) == dtypes.NULL:
            columns[name], holders[name] = column, file
        elif type_label(column) != dtypes.NULL and known != column:
            common, both = dtypes.common_type(known.dtype, column.dtype), {known.dtype, column.dtype}
            # pandas stores an integer column as floats in the files where it has nulls.
            if both & set(dtypes.FLOATS) and both & set(dtypes.INTEGERS):
                common = "float64"
            if known.is_list != column.is_list or not (common or name in options.dtypes):
                problems[name] = (
                    f"Column {name} is {type_label(known)} in {holders[name].name} but {type_label(column)} in "
                    f"{file.name}. Declare one type for it in `dtypes`, or correct the files."
                )
            columns[name] = replace(known, dtype=common or known.dtype)
    for file, schema, has_rows in files:
        for name in columns.keys() - {*schema.column_names, *dict(file.labels)} if has_rows else ():
            problems.setdefault(name, f"{file.name} has no column {name}, which {holders[name].name} has.")
    return [replace(c, dtype="int64") if c.dtype == dtypes.NULL else c for c in columns.values()], problems
