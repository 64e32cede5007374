"""libcudf's Parquet reader and writer."""

import io
import weakref
from contextlib import suppress
from enum import Enum

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from tests.stand_in.device import device
from tests.stand_in.libcudf import arrow_of, column_of

CompressionType = Enum("CompressionType", "SNAPPY", module=__name__)
ColumnEncoding = Enum("ColumnEncoding", "PLAIN", module=__name__)


def _setter(name):
    def set_option(self, value):
        setattr(self, name, value)
        return self

    return set_option


class SourceInfo:
    def __init__(self, sources):
        [source] = sources
        assert isinstance(source, str | io.BytesIO)
        self._held = source if isinstance(source, str) else weakref.ref(source)  # the real one keeps only a pointer

    @property
    def _source(self):
        return self._held if isinstance(self._held, str) else pa.py_buffer(self._held().getbuffer())


class SinkInfo:
    def __init__(self, sinks):
        [self._file] = sinks
        assert isinstance(self._file, io.IOBase)


class ParquetReaderOptions:
    set_column_names, set_skip_rows, set_num_rows = map(_setter, ("_names", "_skip", "_rows"))

    @staticmethod
    def builder(source):
        builder = ParquetReaderOptionsBuilder()
        builder._source = source._source
        return builder


class ParquetReaderOptionsBuilder:
    use_pandas_metadata, use_arrow_schema, ignore_missing_columns = map(_setter, ("_pandas", "_arrow", "_ignore"))

    def build(self):
        assert (self._pandas, self._arrow, self._ignore) == (False, False, False), "only this is imitated"
        options = ParquetReaderOptions()
        options._source = self._source
        return options


class TableWithMetadata:
    @property
    def columns(self):
        return tuple(self._columns.values())

    def column_names(self, include_children):
        return list(self._columns)


def read_parquet(options):
    """It touches only the row groups that hold the rows, and gives the columns in an order of its own."""
    try:
        file, groups, first, skip = pq.ParquetFile(options._source, pre_buffer=False), [], 0, None
        for number in range(file.num_row_groups):
            rows = file.metadata.row_group(number).num_rows
            if first < options._skip + options._rows and options._skip < first + rows:
                groups, skip = [*groups, number], options._skip - first if skip is None else skip
            first += rows
        table = file.read_row_groups(groups, options._names).slice(skip, options._rows)
    except (pa.ArrowException, OSError) as error:
        raise RuntimeError(f"CUDF failure at: reader_impl.cpp: {error}") from None
    result = TableWithMetadata()
    result._columns = {name: column_of(table[name]) for name in sorted(table.column_names)}
    return result


class ColumnInMetadata:
    _name, _nullable, _encoding = "_col", False, None
    set_name, set_nullability = map(_setter, ("_name", "_nullable"))
    set_encoding = _setter("_encoding")

    def child(self, i):
        assert i == 1, "a list's first child is its offsets"
        return vars(self).setdefault("_element", ColumnInMetadata())


class TableInputMetadata:
    def __init__(self, table):
        self._columns = [ColumnInMetadata() for _ in table.columns()]

    @property
    def column_metadata(self):
        return self._columns


class ChunkedParquetWriterOptions:
    @staticmethod
    def builder(sink):
        builder = ChunkedParquetWriterOptionsBuilder()
        builder._file = sink._file
        return builder


class ChunkedParquetWriterOptionsBuilder:
    metadata, compression = map(_setter, ("_metadata", "_compression"))

    def build(self):
        return self


class _Deaf(io.RawIOBase):
    """An exception from the file is lost."""

    def __init__(self, file):
        self._file = file

    def writable(self):
        return True

    def write(self, data):
        with suppress(Exception):
            self._file.write(memoryview(data))
            self._file.flush()
        return len(data)

    def tell(self):
        return self._file.tell()


class ChunkedParquetWriter:
    _writer, _last_write_worked = None, False

    @staticmethod
    def from_options(options):
        writer = ChunkedParquetWriter()
        writer._file, writer._columns = _Deaf(options._file), options._metadata.column_metadata
        return writer

    def write(self, table):
        self._last_write_worked, arrays = False, list(map(arrow_of, table.columns()))
        arrays = list(map(_as_encoded, self._columns, arrays))
        device.allocate(sum(array.nbytes for array in arrays))
        schema = pa.schema([_field(c, a.type) for c, a in zip(self._columns, arrays, strict=True)])
        self._writer = self._writer or pq.ParquetWriter(self._file, schema, store_schema=False)
        self._writer.write_table(pa.table([a.cast(f.type) for a, f in zip(arrays, schema, strict=True)], schema=schema))
        self._last_write_worked = self._file.tell() > 0

    def close(self, metadata_file_path):
        """After a failed write it leaves the file without a footer."""
        if self._writer and not self._last_write_worked:
            self._file._file = io.BytesIO()
        if self._writer:
            self._writer.close()


def _as_encoded(described, array):
    """By default floats go through a dictionary, in which the two zeros are one."""
    is_merged = pa.types.is_floating(array.type) and described._encoding != ColumnEncoding.PLAIN
    return pc.add(array, pa.scalar(0, array.type)) if is_merged else array


def _field(described, kind):
    if pa.types.is_list(kind):
        kind = pa.list_(_field(described.child(1), kind.value_type))
    return pa.field(described._name, pa.string() if kind == pa.large_string() else kind, described._nullable)
