"""Parquet files as a source. Partitions are runs of row groups."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import pyarrow as pa

from gpu_etl import dtypes
from gpu_etl.engines.arrow_types import column_schema
from gpu_etl.engines.base import Engine, frame_rows
from gpu_etl.engines.cpu.parquet import open_parquet
from gpu_etl.errors import DataError
from gpu_etl.findings import Findings
from gpu_etl.io.files import InputFile
from gpu_etl.io.manifest import schema_beside
from gpu_etl.io.partition import Batch, Partition, ReadType
from gpu_etl.io.read_options import ReadOptions
from gpu_etl.io.source import Source
from gpu_etl.names import repeated
from gpu_etl.schema import ColumnSchema, Schema, type_label

OVERSIZE = 2  # a row group of more than this many partitions is read in batches


class ParquetSource(Source):
    format = "parquet"

    def __init__(self, files: Sequence[InputFile], options: ReadOptions) -> None:
        self.files = files
        self._groups: list[list[tuple[int, int]]] = []  # rows and bytes of each row group of each file
        self._problems: dict[str, str] = {}
        columns: dict[str, ColumnSchema] = {}
        holders: dict[str, InputFile] = {}
        stored = []
        for file in files:
            metadata, schema = _footer(file)
            self._groups.append(_row_groups(metadata, schema))
            stored.append(set(schema.column_names))
            for column in schema:
                self._unify(columns, holders, column, file, options)
        filled = [(file, names) for file, names, groups in zip(files, stored, self._groups, strict=True) if groups]
        for file, names in filled:
            for name in columns.keys() - names:
                self._problems.setdefault(name, f"{file.name} has no column {name}, which {holders[name].name} has.")
        written = schema_beside(files)
        settled = (replace(c, dtype="int64") if c.dtype == dtypes.NULL else c for c in columns.values())
        described = (replace(written[c.name], dtype=c.dtype) if c.name in written else c for c in settled)
        super().__init__(Schema(described), options)

    def _unify(
        self,
        columns: dict[str, ColumnSchema],
        holders: dict[str, InputFile],
        column: ColumnSchema,
        file: InputFile,
        options: ReadOptions,
    ) -> None:
        name = column.name
        known = columns.setdefault(name, column)
        if known is column or type_label(known) == dtypes.NULL:
            columns[name], holders[name] = column, file
        elif type_label(column) != dtypes.NULL and known != column:
            common = dtypes.common_type(known.dtype, column.dtype)
            # pandas stores an integer column as floats in the files where it has nulls.
            if {known.dtype, column.dtype} & set(dtypes.FLOATS) and {known.dtype, column.dtype} & set(dtypes.INTEGERS):
                common = "float64"
            if known.is_list != column.is_list or not (common or name in options.dtypes):
                self._problems[name] = (
                    f"Column {name} is {type_label(known)} in {holders[name].name} but {type_label(column)} in "
                    f"{file.name}. Declare one type for it in `dtypes`, or correct the files."
                )
            columns[name] = replace(known, dtype=common or known.dtype)

    def check(self, names: Iterable[str]) -> None:
        for name in names:
            if name in self._problems:
                raise DataError(self._problems[name])

    def cut(self, part_size: int) -> list[Partition]:
        partitions: list[Partition] = []
        for file, groups in zip(self.files, self._groups, strict=True):
            last, first_row = None, 0
            for index, (rows, size) in enumerate(groups):
                if last is None or last.weight + size > part_size:
                    batch_rows = max(1, rows * part_size // size) if size > OVERSIZE * part_size else None
                    last = ParquetPartition(file, [], batch_rows, file_index=file.index, weight=0, first_row=first_row)
                    partitions.append(last)
                last.row_groups.append(index)
                last.weight, last.rows, first_row = last.weight + size, (last.rows or 0) + rows, first_row + rows
        return partitions


@dataclass
class ParquetPartition(Partition):
    file: InputFile
    row_groups: list[int]
    batch_rows: int | None

    def batches(self, engine: Engine, columns: Mapping[str, ReadType], findings: Findings) -> Iterator[Batch]:
        if not self.rows:
            return
        self.file.check_unchanged()
        (metadata, stored), start = _footer(self.file), 0
        for name in columns:
            if not dtypes.is_supported(stored[name].dtype) and stored[name].dtype != dtypes.NULL:
                raise DataError(
                    f"Column {name} of {self.file.name} is {stored[name].dtype}, which gpu-etl cannot read."
                )
        path = self.file.location.path if self.file.location.is_local else None
        with _opened(self.file) as file:
            for frame in engine.read_parquet(
                file, path, metadata, self.row_groups, list(columns), self.batch_rows or self.rows
            ):
                typed = {n: self.convert(engine, frame[n], n, stored[n].dtype, t, start) for n, t in columns.items()}
                yield Batch(typed, frame_rows(frame))
                start += frame_rows(frame)

    def place(self, row: int) -> str:
        return f"{self.file.name}, row {(self.first_row or 0) + row + 1:,}"


@contextmanager
def _opened(file: InputFile) -> Iterator[Any]:
    with pa.OSFile(file.location.path) if file.location.is_local else file.location.open() as stream:
        try:
            yield stream
        except (pa.ArrowException, OSError) as error:
            if isinstance(error, MemoryError):
                raise
            raise DataError(f"{file.name} is not readable Parquet; it may be damaged or cut short ({error}).") from None


@lru_cache(maxsize=32)
def _footer(file: InputFile) -> tuple[Any, Schema]:
    with _opened(file) as stream:
        parquet = open_parquet(stream)
        stored = parquet.schema_arrow
    if name := repeated(stored.names):
        raise DataError(f"{file.name} has two columns named '{name}'. Rename one.")
    columns = [column_schema(field.name, field.type) for field in stored]
    return parquet.metadata, Schema(column for column in columns if not column.name.startswith("__index_level_"))


def _row_groups(metadata: Any, schema: Schema) -> list[tuple[int, int]]:
    """Encoded sizes can be a thousandth of what the values take in memory, so the types count too."""
    row_bytes = sum(dtypes.width(column.dtype) for column in schema)
    groups = [metadata.row_group(index) for index in range(metadata.num_row_groups if metadata.num_rows else 0)]
    return [(group.num_rows, max(group.total_byte_size, group.num_rows * row_bytes)) for group in groups]
