"""Parquet through pyarrow, one thread a task: Dask already keeps every core busy."""

from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from gpu_etl.dtypes import INTEGERS
from gpu_etl.engines.arrow_types import arrow_schema, normalize
from gpu_etl.engines.base import Frame
from gpu_etl.engines.cpu import buffers
from gpu_etl.schema import Schema

_DAY_MICROS = 86_400_000_000
_JULIAN_MICROS = 2_440_588 * _DAY_MICROS  # before 1970


def open_parquet(file: Any, metadata: pq.FileMetaData | None = None, **options: Any) -> pq.ParquetFile:
    # In nanoseconds, Spark's year 9999 would wrap round to 1816.
    return pq.ParquetFile(file, metadata=metadata, coerce_int96_timestamp_unit="us", **options)


def read_parquet(
    file: Any,
    path: str | None,
    metadata: pq.FileMetaData,
    row_groups: Sequence[int],
    columns: Sequence[str],
    batch_rows: int,
) -> Iterator[Frame]:
    selection = {"row_groups": list(row_groups), "columns": list(columns), "use_threads": False}
    if sum(metadata.row_group(group).num_rows for group in row_groups) <= batch_rows:
        batches = [open_parquet(file, metadata, pre_buffer=False).read_row_groups(**selection)]
    else:
        reader = open_parquet(file, metadata, pre_buffer=False, buffer_size=1 << 16)
        batches = reader.iter_batches(batch_rows, **selection)
    for batch in batches:
        frame = {name: normalize(batch[name]) for name in columns}
        times = [name for name in columns if frame[name].type == pa.timestamp("us")]
        int96 = {column.path for column in metadata.schema if column.physical_type == "INT96"} if times else ()
        yield frame | {name: _unwrapped(frame[name]) for name in times if name in int96}


def _unwrapped(times: pa.Array) -> pa.Array:
    """Past the year 287,564 Spark's count from the first Julian day overflows, and Arrow reads the negative day and
    nanoseconds as unsigned. No other INT96 lies before that first day, so this can be undone."""
    micros = buffers.values(times)
    if not (is_wrapped := micros < -_JULIAN_MICROS).any():
        return times
    days_mended = micros - np.int64((2**32 * _DAY_MICROS + 2**63) % 2**64 - 2**63)
    is_midnight = (days_mended + _JULIAN_MICROS) % _DAY_MICROS == 0
    mended = np.where(is_midnight, days_mended, days_mended - 2**64 // 1000)
    return buffers.to_array(np.where(is_wrapped, mended, micros), times.type, buffers.present(times))


class Writer:
    """Each frame becomes a row group, with an encoding chosen for each column."""

    def __init__(self, file: BinaryIO, schema: Schema) -> None:
        self._schema = arrow_schema(schema)
        paths = {column.name + (".list.element" if column.is_list else ""): column for column in schema}
        # Ids gain next to nothing from a dictionary or from Snappy, and both cost several times delta packing.
        # Other numbers gain little from Snappy on top of a dictionary.
        packed = {path for path, column in paths.items() if column.dtype in INTEGERS}
        self._writer = pq.ParquetWriter(
            file,
            self._schema,
            use_dictionary=[path for path in paths if path not in packed],
            column_encoding=dict.fromkeys(packed, "DELTA_BINARY_PACKED"),
            compression={path: "snappy" if column.dtype == "string" else "none" for path, column in paths.items()},
            write_batch_size=1 << 14,
        )

    def write(self, frame: Frame) -> None:
        table = pa.Table.from_arrays([frame[name] for name in self._schema.names], schema=self._schema)
        self._writer.write_table(table)

    def close(self) -> None:
        self._writer.close()
