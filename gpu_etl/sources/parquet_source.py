"""Parquet files as a source. Partitions are runs of row groups."""

from collections import deque
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import pyarrow as pa

from gpu_etl.core import dtypes
from gpu_etl.core.diagnostics import Diagnostics
from gpu_etl.core.errors import DataError
from gpu_etl.core.schema import Schema, described
from gpu_etl.engines.base import Engine, Frame, frame_rows
from gpu_etl.engines.cpu.parquet import open_parquet
from gpu_etl.sources.folder_columns import FilePartition
from gpu_etl.sources.partition import Batch, Partition, ReadType
from gpu_etl.sources.read_options import ReadOptions
from gpu_etl.sources.source import Source
from gpu_etl.sources.stored_columns import refuse_unreadable, stored_schema, unified
from gpu_etl.storage.files import InputFile
from gpu_etl.storage.location import at_once
from gpu_etl.storage.manifest import schema_beside

OVERSIZE = 2  # a row group of more than this many partitions is read in batches
FEW_ROWS = 1 << 15
_SCHEMAS = deque[tuple[pa.Schema, Schema]](maxlen=4)


class _Footer(NamedTuple):
    metadata: Any  # Arrow's FileMetaData
    schema: Schema


class _RowGroup(NamedTuple):
    rows: int
    estimated_bytes: int  # in memory


class _Contents(NamedTuple):
    schema: Schema
    row_groups: list[_RowGroup]


class ParquetSource(Source):
    """Parquet files, read as one table. Opening them reads only their footers."""

    format = "parquet"

    def __init__(self, files: Sequence[InputFile], options: ReadOptions) -> None:
        self.files = files
        found = at_once(_read_contents, files, files[0].location)
        self._groups = [groups for _, groups in found]
        schemas = [(file, schema, bool(groups)) for file, (schema, groups) in zip(files, found, strict=True)]
        columns, self._problems = unified(schemas, options)
        written = schema_beside(files)
        super().__init__(Schema(described(columns, {column.name: column for column in written})), options)

    def check(self, names: Iterable[str]) -> None:
        for name in names:
            if name in self._problems:
                raise DataError(self._problems[name])

    def cut(self, part_size: int) -> list[Partition]:
        partitions: list[Partition] = []
        for file, groups in zip(self.files, self._groups, strict=True):
            last = None
            first_row = 0
            for index, (rows, size) in enumerate(groups):
                if last is None or last.estimated_bytes + size > part_size:
                    batch_rows = max(1, rows * part_size // size) if size > OVERSIZE * part_size else None
                    last = ParquetPartition(
                        file, [], batch_rows, file_index=file.index, estimated_bytes=0, first_row=first_row
                    )
                    partitions.append(last)
                last.row_groups.append(index)
                last.estimated_bytes += size
                last.rows = (last.rows or 0) + rows
                first_row += rows
        return partitions


@dataclass
class ParquetPartition(FilePartition):
    """A run of one file's row groups."""

    file: InputFile
    row_groups: list[int]
    batch_rows: int | None  # set for a row group that is too large to read at once

    @property
    def input(self) -> InputFile:
        return self.file

    @property
    def cache_key(self) -> Hashable:
        return None if self.batch_rows else (self.file, *self.row_groups)

    def columns_to_cache(self, frame: Frame) -> Iterable[str]:
        """Name the columns worth caching. Long runs of numbers without nulls decode as fast as they are read back."""
        if frame_rows(frame) < FEW_ROWS or not self.file.location.is_local:
            return frame
        return [name for name, array in frame.items() if array.null_count or not pa.types.is_primitive(array.type)]

    def has(self, name: str) -> bool:
        return name in _read_footer(self.file).schema

    def own_batches(self, engine: Engine, columns: Mapping[str, ReadType], diagnostics: Diagnostics) -> Iterator[Batch]:
        if not self.rows:
            return
        self.file.check_unchanged()
        metadata, stored = _read_footer(self.file)
        refuse_unreadable(self.file, stored, columns)
        if not columns:
            step = self.batch_rows or self.rows
            yield from (Batch({}, min(step, self.rows - first)) for first in range(0, self.rows, step))
            return
        path = self.file.location.path if self.file.location.is_local else None
        start = 0
        with _open_stream(self.file) as file:
            for frame in engine.read_parquet(
                file, path, metadata, self.row_groups, list(columns), self.batch_rows or self.rows
            ):
                typed = {
                    name: self.convert(engine, frame[name], name, stored[name].dtype, wanted, start)
                    for name, wanted in columns.items()
                }
                yield Batch(typed, frame_rows(frame))
                start += frame_rows(frame)

    def locate(self, row: int) -> str:
        return f"{self.file.name}, row {(self.first_row or 0) + row + 1:,}"


@contextmanager
def _open_stream(file: InputFile) -> Iterator[Any]:
    """Open a Parquet file as a stream, and report any failure to read it as a DataError."""
    with pa.OSFile(file.location.path) if file.location.is_local else file.location.open() as stream:
        try:
            yield stream
        except (pa.ArrowException, OSError) as error:
            if isinstance(error, MemoryError):
                raise
            raise DataError(f"{file.name} is not readable Parquet; it may be damaged or cut short ({error}).") from None


@lru_cache(maxsize=32)
def _read_footer(file: InputFile) -> _Footer:
    """Read a file's footer. Files with equal columns share one Schema object."""
    with _open_stream(file) as stream:
        parquet = open_parquet(stream)
        stored = parquet.schema_arrow
    for known, schema in list(_SCHEMAS):  # most files have the columns of the one before
        if known.equals(stored):
            return _Footer(parquet.metadata, schema)
    schema = stored_schema(file, stored)
    _SCHEMAS.appendleft((stored, schema))
    return _Footer(parquet.metadata, schema)


def _read_contents(file: InputFile) -> _Contents:
    """Give a file's schema, and the size of each row group."""
    metadata, schema = _read_footer(file)
    if not metadata.num_rows:
        return _Contents(schema, [])
    # An encoded size can be a thousandth of the size in memory, so the types' widths set a floor.
    row_bytes = sum(dtypes.width(column.dtype) for column in schema)
    groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
    sizes = [_RowGroup(group.num_rows, max(group.total_byte_size, group.num_rows * row_bytes)) for group in groups]
    return _Contents(schema, sizes)
