"""Reading Parquet through pyarrow, one thread a task: Dask already keeps every core busy."""

import re
from collections.abc import Iterator, Sequence
from datetime import date
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from gpu_etl.engines.arrow_types import elements, normalize, with_elements
from gpu_etl.engines.base import Frame
from gpu_etl.engines.cpu import buffers, dictionaries
from gpu_etl.engines.fields import fields_of

CODED_ROWS = 1 << 14  # a shorter row group is not worth reading dictionary-encoded
_FIRST_GREGORIAN_DAY = date(1582, 10, 15)
_FIRST_STANDARD_DAY = date(1900, 1, 1)
_DAY_MICROS = 86_400_000_000
_JULIAN_MICROS = 2_440_588 * _DAY_MICROS  # before 1970


class LegacyCalendar(Exception):
    """A column has times from before `first_safe`, which Spark has written in its legacy calendar."""

    def __init__(self, column: str, first_safe: date) -> None:
        super().__init__(column, first_safe)
        self.column = column
        self.first_safe = first_safe


def open_parquet(file: Any, metadata: pq.FileMetaData | None = None, **options: Any) -> pq.ParquetFile:
    """Open a Parquet file, with INT96 times read as microseconds."""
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
    """Implement `Engine.read_parquet`. Strings stay dictionary-encoded only if one batch takes all the rows.

    Raises LegacyCalendar for old times that Spark has written in its own calendar.
    """
    is_one_batch = sum(metadata.row_group(group).num_rows for group in row_groups) <= batch_rows
    dictionary_columns = _choose_dictionary_columns(metadata, row_groups, columns) if is_one_batch else set()
    options = {"read_dictionary": dictionary_columns} if is_one_batch else {"buffer_size": 1 << 16}
    opened = open_parquet(file, metadata, pre_buffer=False, **options)
    fields = fields_of(opened.schema_arrow)
    numbers = fields.parquet_columns(columns)
    if is_one_batch:
        batches = [opened.reader.read_row_groups(list(row_groups), column_indices=numbers, use_threads=False)]
    else:
        batches = opened.reader.iter_batches(batch_rows, list(row_groups), column_indices=numbers, use_threads=False)
    for batch in batches:
        frame = {
            name: (dictionaries.as_dictionary if name in dictionary_columns else normalize)(fields.take(batch, name))
            for name in columns
        }
        for name, array in frame.items():
            if pa.types.is_temporal(elements(array).type):
                is_int96 = metadata.schema.column(fields.parquet_columns([name])[0]).physical_type == "INT96"
                times = _unwrap_int96(elements(array)) if is_int96 else elements(array)
                _refuse_legacy_calendar(metadata, name, times, is_int96)
                frame[name] = with_elements(array, times)
        yield frame


def _refuse_legacy_calendar(metadata: pq.FileMetaData, name: str, times: pa.Array, is_int96: bool) -> None:
    """Refuse old times that Spark has counted by the Julian calendar and by Java's own history of time zones."""
    written = metadata.metadata or {}
    version = [int(number) for number in re.findall(rb"\d+", written.get(b"org.apache.spark.version", b""))[:2]]
    mark, first_modern = (b"legacyINT96", [3, 1]) if is_int96 else (b"legacyDateTime", [3, 0])
    if not (b"org.apache.spark." + mark in written or (version and version < first_modern)):
        return
    first_safe = _FIRST_GREGORIAN_DAY if pa.types.is_date(times.type) else _FIRST_STANDARD_DAY
    if pc.any(pc.less(times, pa.scalar(first_safe).cast(times.type))).as_py():
        raise LegacyCalendar(name, first_safe)


def _choose_dictionary_columns(
    metadata: pq.FileMetaData, row_groups: Sequence[int], columns: Sequence[str]
) -> set[str]:
    """Name the string columns that are stored with a dictionary, and repeat.

    Arrow would have to hash any others to make a dictionary of them.
    """
    groups = [metadata.row_group(number) for number in row_groups]
    if groups[0].num_rows < CODED_ROWS:
        return set()
    wanted = set(columns)
    found = set()
    for number in range(metadata.num_columns):
        column = metadata.schema.column(number)
        if column.physical_type == "BYTE_ARRAY" and column.path == column.name and column.name in wanted:
            chunks = [group.column(number) for group in groups]
            if all(own.has_dictionary_page and own.total_uncompressed_size < 4 * own.num_values for own in chunks):
                found.add(column.name)
    return found


def _unwrap_int96(times: pa.Array) -> pa.Array:
    """Mend INT96 times that have wrapped round.

    Past the year 287,564 Spark's count from the first Julian day overflows, and Arrow reads the negative day and
    nanoseconds as unsigned. No other INT96 lies before that first day, so this can be undone.
    """
    micros = buffers.values(times)
    is_wrapped = micros < -_JULIAN_MICROS
    if not is_wrapped.any():
        return times
    days_mended = micros - np.int64((2**32 * _DAY_MICROS + 2**63) % 2**64 - 2**63)
    is_midnight = (days_mended + _JULIAN_MICROS) % _DAY_MICROS == 0
    mended = np.where(is_midnight, days_mended, days_mended - 2**64 // 1000)
    return buffers.to_array(np.where(is_wrapped, mended, micros), times.type, buffers.present(times))
