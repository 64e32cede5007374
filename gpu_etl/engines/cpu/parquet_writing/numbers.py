"""Parquet files of numbers and lists of numbers. The numbers of the structs' fields are those of `parquet.thrift`."""

import base64
from typing import BinaryIO

import pyarrow as pa

from gpu_etl.core.dtypes import UNSIGNED, width
from gpu_etl.core.schema import ColumnSchema, Schema
from gpu_etl.engines.arrow_types import arrow_schema
from gpu_etl.engines.base import Frame
from gpu_etl.engines.cpu.parquet_writing import pages
from gpu_etl.engines.cpu.parquet_writing.thrift import Value, binary, boolean, byte, i32, i64, listing, struct
from gpu_etl.version import __version__

_MAGIC = b"PAR1"
_FORMAT_VERSION = 2
_OPTIONAL, _REPEATED = 1, 2
_CONVERTED_TYPES = {"list": 3, "uint32": 13, "uint64": 14}
_BUFFER_BYTES = 1 << 16  # smaller pieces are gathered, since each write has to wait for the GIL
_ROW_GROUP_ROWS = 1 << 20
_PLAIN_ENCODINGS = listing([i32(pages.PLAIN), i32(pages.RLE)])
_DICTIONARY_ENCODINGS = listing([i32(pages.PLAIN), i32(pages.RLE), i32(pages.RLE_DICTIONARY)])


class NumberWriter:
    """Writes each frame as a row group, or as several if it is long."""

    def __init__(self, file: BinaryIO, schema: Schema) -> None:
        self._file = file
        self._schema = schema
        self._arrow_schema = arrow_schema(schema)
        self._waiting = bytearray(_MAGIC)
        self._offset = len(_MAGIC)
        self._rows = 0
        self._row_groups: list[Value] = []
        self._is_closed = False

    def write(self, frame: Frame) -> None:
        """Encode and append the rows, and keep the description of each row group for the footer."""
        # The pages are copied from the arrays' memory, so each has to be of exactly its column's type.
        arrays = [_as_type(frame[field.name], field.type) for field in self._arrow_schema]
        rows = len(arrays[0])
        for start in range(0, rows, _ROW_GROUP_ROWS):
            count = min(_ROW_GROUP_ROWS, rows - start)
            first_byte = self._offset
            columns = []
            uncompressed_size = 0
            for column, array in zip(self._schema, arrays, strict=True):
                chunk = pages.encode(array.slice(start, count), column)
                columns.append(_describe_chunk(column, chunk, self._offset))
                uncompressed_size += chunk.uncompressed_size
                self._append(chunk)
            sizes = {2: i64(uncompressed_size), 3: i64(count), 5: i64(first_byte), 6: i64(self._offset - first_byte)}
            self._row_groups.append(struct({1: listing(columns), **sizes}))
            self._rows += count

    def _append(self, chunk: pages.Chunk) -> None:
        for piece in chunk.pieces:
            if len(piece) >= _BUFFER_BYTES or len(self._waiting) >= _BUFFER_BYTES:
                self._flush()
            if len(piece) >= _BUFFER_BYTES:
                self._file.write(piece)
            else:
                self._waiting += piece
        self._offset += chunk.size

    def _flush(self) -> None:
        self._file.write(self._waiting)
        self._waiting = bytearray()

    def close(self) -> None:
        if self._is_closed:
            return
        self._is_closed = True
        footer = self._describe_file().data
        self._waiting += footer + len(footer).to_bytes(4, "little") + _MAGIC
        self._flush()

    def _describe_file(self) -> Value:
        """Encode the file's footer, which is Parquet's FileMetaData."""
        root = struct({4: binary(b"schema"), 5: i32(len(self._schema))})
        elements = [element for column in self._schema for element in _describe_type(column)]
        for_arrow = base64.b64encode(self._arrow_schema.serialize())
        order_of_the_type = struct({1: struct({})})
        return struct(
            {
                1: i32(_FORMAT_VERSION),  # version
                2: listing([root, *elements]),  # schema
                3: i64(self._rows),  # num_rows
                4: listing(self._row_groups),  # row_groups
                5: listing([struct({1: binary(b"ARROW:schema"), 2: binary(for_arrow)})]),  # key_value_metadata
                6: binary(f"gpu-etl version {__version__} (build 0)".encode()),  # created_by
                7: listing([order_of_the_type] * len(self._schema)),  # column_orders
            }
        )


def _as_type(array: pa.Array, kind: pa.DataType) -> pa.Array:
    return array if array.type == kind else array.cast(kind)


def _path(column: ColumnSchema) -> list[Value]:
    names = [column.name, "list", "element"] if column.is_list else [column.name]
    return [binary(name.encode()) for name in names]


def _describe_type(column: ColumnSchema) -> list[Value]:
    """Encode a column's SchemaElements: one, or the three levels of a list."""
    *outer_names, name = _path(column)
    leaf = {1: i32(pages.PHYSICAL_TYPES[column.dtype]), 3: i32(_OPTIONAL), 4: name}
    if column.dtype in UNSIGNED:
        integer = struct({1: byte(8 * width(column.dtype)), 2: boolean(False)})
        leaf |= {6: i32(_CONVERTED_TYPES[column.dtype]), 10: struct({10: integer})}
    if not column.is_list:
        return [struct(leaf)]
    as_list = {6: i32(_CONVERTED_TYPES["list"]), 10: struct({3: struct({})})}
    outer = struct({3: i32(_OPTIONAL), 4: outer_names[0], 5: i32(1), **as_list})
    return [outer, struct({3: i32(_REPEATED), 4: outer_names[1], 5: i32(1)}), struct(leaf)]


def _describe_chunk(column: ColumnSchema, chunk: pages.Chunk, offset: int) -> Value:
    """Encode a ColumnChunk that starts at this offset of the file.

    Every row group of ids has about the same range, so no reader could skip one by it, and they get no statistics.
    """
    statistics = None
    if chunk.extremes is not None and not column.table_size:
        low, high = (binary(value.tobytes()) for value in chunk.extremes)
        statistics = struct({3: i64(chunk.nulls), 5: high, 6: low})  # null_count, max_value, min_value
    metadata = {
        1: i32(pages.PHYSICAL_TYPES[column.dtype]),  # type
        2: _DICTIONARY_ENCODINGS if chunk.dictionary_size else _PLAIN_ENCODINGS,  # encodings
        3: listing(_path(column)),  # path_in_schema
        4: i32(chunk.codec),  # codec
        5: i64(chunk.entries),  # num_values
        6: i64(chunk.uncompressed_size),  # total_uncompressed_size
        7: i64(chunk.size),  # total_compressed_size
        9: i64(offset + chunk.dictionary_size),  # data_page_offset
        11: i64(offset) if chunk.dictionary_size else None,  # dictionary_page_offset
        12: statistics,
    }
    return struct({2: i64(0), 3: struct(metadata)})
