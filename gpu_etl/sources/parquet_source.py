"""Parquet files as a source. Partitions are runs of row groups."""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import compress
from typing import Any, NamedTuple

import pyarrow as pa

from gpu_etl.core import dtypes
from gpu_etl.core.diagnostics import Diagnostics
from gpu_etl.core.errors import DataError
from gpu_etl.core.schema import Schema
from gpu_etl.engines.arrow_types import arrow_type
from gpu_etl.engines.base import Engine, Frame, frame_rows
from gpu_etl.engines.cpu.parquet import LegacyCalendar, open_parquet
from gpu_etl.engines.fields import StoredFields
from gpu_etl.engines.formulas.syntax import columns_in
from gpu_etl.sources.folder_columns import FilePartition
from gpu_etl.sources.partition import Batch, Partition, ReadType
from gpu_etl.sources.pruning import Bounds, may_match
from gpu_etl.sources.read_options import ReadOptions
from gpu_etl.sources.stored_columns import StoredSource, readable_field, stored_fields, unified
from gpu_etl.storage.files import InputFile
from gpu_etl.storage.location import at_once
from gpu_etl.storage.manifest import schema_beside
from gpu_etl.storage.stored_times import stored_dtype

OVERSIZE = 2  # a row group of more than this many partitions is read in batches
FEW_ROWS = 1 << 15  # a partition with fewer has all its columns cached


class Footer(NamedTuple):
    metadata: Any  # Arrow's FileMetaData
    fields: StoredFields
    stored: pa.Schema  # with the fields' ids, which equal schemas need not share


class RowGroup(NamedTuple):
    number: int
    first_row: int  # in its file
    rows: int
    estimated_bytes: int  # in memory


class ParquetSource(StoredSource):
    """Parquet files, read as one table. Opening them reads only their footers."""

    format = "parquet"

    def __init__(self, files: Sequence[InputFile], options: ReadOptions) -> None:
        self.files = files
        written = {column.name: column for column in schema_beside(files)}
        own_times = {name: own.dtype for name, own in written.items() if stored_dtype(own.dtype) != own.dtype}
        options = replace(options, dtypes=own_times | options.dtypes) if own_times else options
        found = at_once(partial(_read_contents, options), files, files[0].location)
        self._groups = [contents.row_groups for contents in found]
        schemas = [(file, own.fields.schema, own.has_rows) for file, own in zip(files, found, strict=True)]
        columns, problems = unified(schemas, options)
        fields = list(dict.fromkeys(contents.fields for contents in found))
        super().__init__(Schema(columns), options, fields, problems)
        self.describe(written)

    def cut(self, part_size: int) -> list[Partition]:
        pairs = zip(self.files, self._groups, strict=True)
        return [partition for file, groups in pairs for partition in cut_file(file, groups, part_size)]


def cut_file(file: InputFile, groups: Sequence[RowGroup], part_size: int) -> list["ParquetPartition"]:
    """Put a file's wanted row groups together, in runs of neighbours that have about `part_size` bytes."""
    partitions: list[ParquetPartition] = []
    for number, first_row, rows, size in groups:
        last = partitions[-1] if partitions else None
        if last is None or last.row_groups[-1] != number - 1 or last.estimated_bytes + size > part_size:
            batch_rows = max(1, rows * part_size // size) if size > OVERSIZE * part_size else None
            no_rows = range(first_row, first_row)
            last = ParquetPartition(
                file, [], batch_rows, no_rows, file_index=file.index, estimated_bytes=0, first_row=first_row
            )
            partitions.append(last)
        last.row_groups.append(number)
        last.estimated_bytes += size
        last.stored_rows = range(last.stored_rows.start, first_row + rows)
        last.rows = len(last.stored_rows)
    return partitions


@dataclass
class ParquetPartition(FilePartition):
    """A run of one file's row groups."""

    file: InputFile
    row_groups: list[int]
    batch_rows: int | None  # set for a row group that is too large to read at once
    stored_rows: range  # the numbers of its rows in the file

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
        return name in read_footer(self.file).fields.schema

    def own_batches(self, engine: Engine, columns: Mapping[str, ReadType], diagnostics: Diagnostics) -> Iterator[Batch]:
        """Have the engine decode the row groups, and convert each column to its wanted type."""
        rows = len(self.stored_rows)
        if not rows:
            return
        self.file.check_unchanged()
        metadata, fields, _ = read_footer(self.file)
        stored_dtypes = {name: readable_field(self.file, fields, name).taken_dtype for name in columns}
        step = self.batch_rows or rows
        if not columns:
            yield from (Batch({}, min(step, rows - first)) for first in range(0, rows, step))
            return
        path = self.file.location.path if self.file.location.is_local else None
        start = 0
        with _open_stream(self.file) as file:
            for frame in engine.read_parquet(file, path, metadata, self.row_groups, list(columns), step):
                typed = {
                    name: self.convert(engine, frame[name], name, stored_dtypes[name], wanted, start)
                    for name, wanted in columns.items()
                }
                yield Batch(typed, frame_rows(frame))
                start += frame_rows(frame)

    def locate(self, row: int) -> str:
        return f"{self.file.name}, row {self.stored_rows.start + row + 1:,}"


@contextmanager
def _open_stream(file: InputFile) -> Iterator[Any]:
    """Open a Parquet file as a stream, and report any failure to read it as a DataError."""
    with pa.OSFile(file.location.path) if file.location.is_local else file.location.open() as stream:
        try:
            yield stream
        except LegacyCalendar as found:
            raise DataError(
                f"Column {found.column} of {file.name} has times from before {found.first_safe}, which Spark wrote in "
                "its legacy calendar. They would be read days or minutes off.\nHave Spark write the file again, with "
                "spark.sql.parquet.datetimeRebaseModeInWrite and int96RebaseModeInWrite set to CORRECTED."
            ) from None
        except (pa.ArrowException, OSError) as error:
            if isinstance(error, MemoryError):
                raise
            raise DataError(f"{file.name} is not readable Parquet; it may be damaged or cut short ({error}).") from None


@lru_cache(maxsize=32)
def read_footer(file: InputFile) -> Footer:
    """Read a file's footer. Files with equal columns share one StoredFields."""
    with _open_stream(file) as stream:
        parquet = open_parquet(stream)
        stored = parquet.schema_arrow
        return Footer(parquet.metadata, stored_fields(file, stored), stored)


class _Contents(NamedTuple):
    fields: StoredFields
    has_rows: bool
    row_groups: list[RowGroup]


def _read_contents(options: ReadOptions, file: InputFile) -> _Contents:
    metadata, fields, _ = read_footer(file)
    stored_names = {name: name for name in filtered_columns(options)}
    return _Contents(fields, metadata.num_rows > 0, wanted_row_groups(file, options, stored_names))


def filtered_columns(options: ReadOptions) -> list[str]:
    """Name the columns of the `filter` whose stored values tell what it will find. A declared type may change them."""
    return [name for name in columns_in(options.filter) if name not in options.dtypes] if options.filter else []


def wanted_row_groups(file: InputFile, options: ReadOptions, stored_names: Mapping[str, str]) -> list[RowGroup]:
    """List a file's row groups, without those that cannot match the `filter`. `stored_names` has its columns' names."""
    metadata, fields, _ = read_footer(file)
    if not metadata.num_rows:
        return []
    # An encoded size can be a thousandth of the size in memory, so the types' widths set a floor.
    row_bytes = sum(dtypes.width(column.dtype) for column in fields.schema)
    groups = []
    first_row = 0
    for number in range(metadata.num_row_groups):
        group = metadata.row_group(number)
        groups.append(
            RowGroup(number, first_row, group.num_rows, max(group.total_byte_size, group.num_rows * row_bytes))
        )
        first_row += group.num_rows
    if not options.filter:
        return groups
    found = {name: _bounds_of(metadata, fields, stored) for name, stored in stored_names.items()}
    bounds = {name: own for name, own in found.items() if own}
    return list(compress(groups, may_match(options.filter, bounds, len(groups))))


def _bounds_of(metadata: Any, fields: StoredFields, name: str) -> Bounds | None:
    """Give each row group's lowest and highest value of a column, or None if the footer cannot tell them."""
    field = fields.find(name)
    if (
        field is None
        or field.type.num_fields
        or any(hop.is_key for hop in field.path)
        or pa.types.is_decimal(field.type)
    ):
        return None
    if field.schema.dtype == "float32":  # another file may make it float64, which compares in another way
        return None
    [column] = fields.parquet_columns([name])
    found = [metadata.row_group(number).column(column).statistics for number in range(metadata.num_row_groups)]
    known = [own if own is not None and own.has_min_max else None for own in found]
    kind = arrow_type(field.schema.dtype) if dtypes.is_supported(field.schema.dtype) else None
    if kind is None or metadata.schema.column(column).physical_type in ("INT96", "FIXED_LEN_BYTE_ARRAY"):
        return None
    # Times are taken as their stored counts, since Python's have no nanoseconds.
    ends = ("min_raw", "max_raw") if dtypes.is_time(field.schema.dtype) else ("min", "max")
    try:
        return Bounds.of(*(pa.array([own and getattr(own, end) for own in known], kind) for end in ends))
    except (pa.ArrowException, UnicodeError):
        return None
