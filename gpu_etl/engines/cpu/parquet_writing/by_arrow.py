"""Parquet files of any schema, by pyarrow's writer."""

from typing import BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from gpu_etl.core.dtypes import FLOATS
from gpu_etl.core.schema import ColumnSchema, Schema
from gpu_etl.engines.arrow_types import arrow_schema
from gpu_etl.engines.base import Frame

# The property of an integer column whose values are known to differ by less than NARROW_RANGE.
IS_NARROW = "is_narrow"
NARROW_RANGE = 1 << 26
_PLAIN_IDS = 1 << 19  # packing the ids of a larger table saves under a third
_DICTIONARY_IDS = 1 << 16  # a larger dictionary is slower to write than Snappy, and no smaller


def _choose_encoding(column: ColumnSchema) -> tuple[str | None, str]:
    """Choose a column's encoding and codec. None is a dictionary.

    Each is the quickest to write of those that every common reader takes, and that are about as small as Snappy's.
    fastparquet misreads delta-packed values that lie far apart, so only those known to lie close are packed.
    It also fails on an empty dictionary that has no codec.
    """
    if column.properties.get(IS_NARROW):
        return "DELTA_BINARY_PACKED", "none"
    if column.dtype == "int32" and column.table_size:
        return "PLAIN" if column.table_size > _PLAIN_IDS else "DELTA_BINARY_PACKED", "none"
    has_few_ids = column.table_size is not None and column.table_size <= _DICTIONARY_IDS
    if column.dtype in (*FLOATS, "int32", "int64", "uint32", "uint64") and not has_few_ids:
        return "PLAIN", "snappy"
    return None, "snappy"


class ArrowWriter:
    """Writes each frame as a row group, with an encoding chosen for each column."""

    def __init__(self, file: BinaryIO, schema: Schema) -> None:
        self._schema = arrow_schema(schema)
        paths = {column.name + (".list.element" if column.is_list else ""): column for column in schema}
        encodings = {path: _choose_encoding(column) for path, column in paths.items()}
        # Each write to a Python file has to wait for the GIL, and a page's header is a write of its own.
        self._sink = pa.BufferedOutputStream(pa.PythonFile(file, "w"), 1 << 20)
        self._writer = pq.ParquetWriter(
            self._sink,
            self._schema,
            use_dictionary=[path for path, (encoding, _) in encodings.items() if encoding is None],
            column_encoding={path: encoding for path, (encoding, _) in encodings.items() if encoding},
            compression={path: codec for path, (_, codec) in encodings.items()},
            # Every row group of ids or of features has about the same range, so no reader could skip one by it.
            write_statistics=[path for path, own in paths.items() if not own.table_size and own.dtype not in FLOATS],
            write_batch_size=1 << 14,
            data_page_version="1.0",  # in version 2, fastparquet misreads packed int64, and fails on lists
        )

    def write(self, frame: Frame) -> None:
        table = pa.Table.from_arrays([frame[name] for name in self._schema.names], schema=self._schema)
        self._writer.write_table(table)

    def close(self) -> None:
        self._writer.close()
        if not self._sink.closed:
            self._sink.detach()
