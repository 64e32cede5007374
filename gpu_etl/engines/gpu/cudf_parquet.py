"""Parquet decoded and encoded on the card, by libcudf.

What it would read or write with another meaning goes to the host, with a note.
"""

import io
import mmap
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, BinaryIO, cast

import pyarrow as pa
import pyarrow.parquet as pq
import pylibcudf as plc

from gpu_etl.core import dtypes
from gpu_etl.core.names import abbreviate
from gpu_etl.core.schema import ColumnSchema, Schema
from gpu_etl.engines import host_engine
from gpu_etl.engines.arrow_types import column_schema
from gpu_etl.engines.base import Frame, ParquetWriter, frame_rows
from gpu_etl.engines.gpu import cudf_frames, host_parquet
from gpu_etl.engines.gpu.columns import from_arrow
from gpu_etl.engines.notes import note

_PLAIN = (*dtypes.NUMBERS, "string")
_NOT_PLAIN = pa.float16(), pa.binary(), pa.large_binary(), pa.binary_view()
_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000)  # Python names it from 3.13


def read_parquet(
    file: Any, path: str | None, metadata: Any, row_groups: Sequence[int], names: Sequence[str], batch_rows: int
) -> Iterator[Frame]:
    """Implement `Engine.read_parquet`: cuDF reads plain numbers and strings, and the host reads the rest."""
    stored = metadata.schema.to_arrow_schema()
    top_level = set(stored.names)
    plain = [name for name in names if name in top_level and _is_plain(stored.field(name).type)]
    other = [name for name in names if name not in plain]
    if other:
        note(f"The host reads {abbreviate(other)} from Parquet: cuDF has its own meaning for their types.")
    on_host = host_parquet.read_parquet(file, path, metadata, row_groups, other, batch_rows)
    held: Any = path or _Fetched(file, metadata, row_groups, plain)  # SourceInfo keeps only a pointer to the bytes
    source = plc.io.SourceInfo([held])
    first = sum(metadata.row_group(group).num_rows for group in range(row_groups[0]))
    total = sum(metadata.row_group(group).num_rows for group in row_groups)
    for start in range(0, total, batch_rows):
        rows = min(batch_rows, total - start)
        frame = next(on_host) if other else {}
        try:
            frame |= _read(source, stored, plain, first + start, rows) if plain else {}
        except (RuntimeError, ValueError, TypeError) as error:  # if the file is damaged, the host will say so
            note(f"The host reads Parquet that cuDF could not: {str(error).splitlines()[0]}")
            batches = host_parquet.read_parquet(file, path, metadata, row_groups, names, batch_rows)
            yield from islice(batches, start // batch_rows, None)
            return
        yield {name: frame[name] for name in names}


def _is_plain(kind: pa.DataType) -> bool:
    """Tell whether cuDF reads a column of this type just as pyarrow does."""
    inner = kind
    while hasattr(inner, "value_type"):  # of a list or a dictionary
        inner = inner.value_type
    return inner not in _NOT_PLAIN and not pa.types.is_decimal(inner) and column_schema("", kind).dtype in _PLAIN


def _read(source: plc.io.SourceInfo, stored: pa.Schema, names: list[str], first: int, rows: int) -> Frame:
    """Read a range of rows with libcudf. Raises ValueError if what comes back is not what the footer promised."""
    builder = plc.io.parquet.ParquetReaderOptions.builder(source)
    options = builder.use_pandas_metadata(False).use_arrow_schema(False).ignore_missing_columns(False).build()
    options.set_column_names(names)
    options.set_skip_rows(first)
    options.set_num_rows(rows)
    table = plc.io.parquet.read_parquet(options)
    found = dict(zip(table.column_names(include_children=False), table.columns, strict=True))
    frame: Frame = {}
    for name in names:
        promised = column_schema(name, stored.field(name).type)
        column = found.get(name)
        if column is None or not _is_as_promised(column, promised, rows):
            raise ValueError(f"column {name} came back with another type or length.")
        frame[name] = cudf_frames.from_libcudf(column, promised.dtype)
    return frame


def _is_as_promised(column: plc.Column, promised: ColumnSchema, rows: int) -> bool:
    has_type = cudf_frames.dtype_of(column) == promised.dtype and cudf_frames.is_list(column) == promised.is_list
    return has_type and column.size() == rows


class _Fetched(io.BytesIO):
    """A remote file at its full length, of which only the wanted column chunks and the tail are fetched.

    The pages that are never touched take no memory. pylibcudf reads a BytesIO through `getbuffer` alone.
    """

    def __init__(self, file: Any, metadata: Any, row_groups: Sequence[int], names: Sequence[str]) -> None:
        """Copy the footer and the wanted columns' chunks to their own offsets, in memory as long as the file."""
        size = file.seek(0, io.SEEK_END)
        self._pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _NO_RESERVE)
        prefixes = tuple(f"{name}." for name in names)
        ranges = [(0, 4)]
        tail = 4
        for number in range(metadata.num_row_groups):
            group = metadata.row_group(number)
            for chunk in map(group.column, range(group.num_columns)):
                start = min(filter(None, [chunk.dictionary_page_offset, chunk.data_page_offset]), default=0)
                tail = max(tail, start + chunk.total_compressed_size)
                if number in row_groups and f"{chunk.path_in_schema}.".startswith(prefixes):
                    ranges.append((start, start + chunk.total_compressed_size))
        for start, stop in [*ranges, (tail, size)]:  # the tail has the page indexes and the footer
            file.seek(start)
            self._pages[start:stop] = file.read(stop - start)

    def getbuffer(self) -> memoryview:
        return memoryview(self._pages)


def parquet_writer(file: BinaryIO, schema: Schema) -> ParquetWriter:
    """Choose a writer: cuDF's, unless the schema has times."""
    times = [column.name for column in schema if column.dtype not in (*_PLAIN, dtypes.HEX)]
    return _TimesWriter(file, schema, times) if times else _DeviceWriter(file, schema)


class _TimesWriter(host_parquet.HostWriter):
    """Writes a file that has times on the host, and says why."""

    def __init__(self, file: BinaryIO, schema: Schema, times: Sequence[str]) -> None:
        super().__init__(file, schema)
        self._times = times

    def write(self, frame: Frame) -> None:
        note(f"The host writes the Parquet: cuDF would change the time type of {abbreviate(self._times)}.")
        super().write(frame)


class _Sink(io.RawIOBase):
    """A file for libcudf to write to. libcudf drops a Python file's exceptions, so this keeps one for `check`."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.size = 0
        self._error: Exception | None = None

    def write(self, data: Any) -> int:
        try:
            self._file.write(data)
        except Exception as error:
            self._error = self._error or error
        self.size += len(data)
        return len(data)

    def tell(self) -> int:
        return self.size

    def flush(self) -> None:
        """libcudf may call this after the file is closed."""

    def check(self) -> None:
        if self._error:
            raise self._error


class _DeviceWriter:
    """Writes Parquet with libcudf. A write that fails to allocate has written nothing, and can be tried again."""

    def __init__(self, file: BinaryIO, schema: Schema) -> None:
        self._file = file
        self._schema = schema
        self._sink = _Sink(file)
        self._target = plc.io.SinkInfo(cast(Any, [self._sink]))  # it takes any binary file, whatever its stub says
        self._writer: plc.io.parquet.ChunkedParquetWriter | None = None

    def write(self, frame: Frame) -> None:
        """Append rows. A failure to allocate can be tried again only if it has written no bytes."""
        if not frame_rows(frame):
            return
        table = plc.Table([cudf_frames.to_libcudf(frame[column.name]) for column in self._schema])
        self._writer = self._writer or self._open(table)
        before = self._sink.size
        try:
            self._writer.write(table)
        except MemoryError as error:
            if self._sink.size != before:
                raise OSError("the GPU ran out of memory in the middle of a row group") from error
            raise
        self._sink.check()

    def _open(self, table: plc.Table) -> plc.io.parquet.ChunkedParquetWriter:
        """Start the file. Every column is nullable, or files would differ in schema by their data."""
        metadata = plc.io.types.TableInputMetadata(table)
        for column, described in zip(self._schema, metadata.column_metadata, strict=True):
            leaf = described.set_name(column.name).set_nullability(True)
            if column.is_list:
                leaf = described.child(1).set_name("element").set_nullability(True)
            if column.dtype in dtypes.FLOATS:  # libcudf's dictionaries take -0.0 for 0.0
                leaf.set_encoding(plc.io.types.ColumnEncoding.PLAIN)
        builder = plc.io.parquet.ChunkedParquetWriterOptions.builder(self._target).metadata(metadata)
        options = builder.compression(plc.io.types.CompressionType.SNAPPY).build()
        return plc.io.parquet.ChunkedParquetWriter.from_options(options)

    def close(self) -> None:
        writer, self._writer = self._writer, None  # it must go before its sink does
        if writer:
            writer.close([])
            self._sink.check()
        else:  # libcudf writes no footer until it has seen rows
            host_engine().parquet_writer(self._file, self._schema).close()


def try_round_trip() -> None:
    """Write a few rows and read them back. cuDF imports happily where it cannot compute, and this raises there."""
    values = pa.array([5, None, 3])
    file = io.BytesIO()
    writer = _DeviceWriter(file, Schema([column_schema("x", values.type)]))
    writer.write({"x": from_arrow(values)})
    writer.close()
    stored = pq.read_schema(file)
    found = _read(plc.io.SourceInfo([cast(Any, file)]), stored, ["x"], 0, len(values))["x"].to_arrow()
    if found != values:
        raise ArithmeticError(f"it read {found.to_pylist()} back for {values.to_pylist()}")
