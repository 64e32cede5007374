"""Times as an output's files store them. Spark, Delta and Iceberg take no nanoseconds, and no zone but UTC.

The manifest keeps each column's own type, and gpu-etl reads the column back as that.
"""

from collections.abc import Collection
from dataclasses import replace
from functools import partial

from gpu_etl.core.dtypes import timestamp_parts
from gpu_etl.core.errors import DataError
from gpu_etl.core.schema import ColumnSchema, Schema
from gpu_etl.engines.base import Column, Engine, Frame
from gpu_etl.engines.portable import by_element, first_marked

_NANOSECONDS = 1000  # in a microsecond


def stored_dtype(dtype: str) -> str:
    """Give the type that a column of this type is stored as."""
    parts = timestamp_parts(dtype)
    if parts is None:
        return dtype
    unit, zone = parts
    unit = "us" if unit == "ns" else unit
    return f"timestamp[{unit}, tz=UTC]" if zone else f"timestamp[{unit}]"


def stored_schema(schema: Schema, as_asked: Collection[str]) -> Schema:
    """Give the schema of an output's files. The columns `as_asked` have types that the user has chosen."""
    return Schema(own if own.name in as_asked else replace(own, dtype=stored_dtype(own.dtype)) for own in schema)


def as_stored(engine: Engine, frame: Frame, schema: Schema, stored: Schema) -> Frame:
    """Give the `stored` columns of a frame that has this schema."""
    columns = {}
    for own in stored:
        columns[own.name] = frame[own.name]
        if own.dtype != schema[own.name].dtype:
            convert = partial(_convert, engine, schema[own.name], own.dtype)
            columns[own.name] = by_element(engine, frame[own.name], convert)
    return columns


def has_nanoseconds(dtype: str) -> bool:
    return dtype.startswith("timestamp[ns")


def to_microseconds(dtype: str, engine: Engine, column: Column) -> Column:
    """Round times in nanoseconds down, to a type that counts microseconds."""

    def rounded(times: Column) -> Column:
        return engine.from_words(engine.words(times) // _NANOSECONDS, dtype, engine.validity(times))

    return by_element(engine, column, rounded)


def _convert(engine: Engine, column: ColumnSchema, stored: str, times: Column) -> Column:
    """Give times the `stored` type, or raise if that would change one."""
    counts = engine.words(times)
    valid = engine.validity(times)
    if not has_nanoseconds(column.dtype):
        return engine.from_words(counts, stored, valid)
    if first_marked(engine, valid & (counts % _NANOSECONDS != 0)) is not None:
        raise DataError(
            f"Column {column.name} has times with digits below a microsecond, which Spark, Delta and Iceberg cannot "
            f"hold.\nIn the output's `dtypes`, make it {stored} to drop those digits, or {column.dtype} to keep them."
        )
    return to_microseconds(stored, engine, times)
