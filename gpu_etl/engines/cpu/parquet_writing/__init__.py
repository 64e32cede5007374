"""Writing Parquet on the host: numbers by our own, faster encoder, and the rest by pyarrow."""

from typing import BinaryIO

from gpu_etl.core.schema import Schema
from gpu_etl.engines.base import ParquetWriter
from gpu_etl.engines.cpu.parquet_writing.by_arrow import IS_NARROW, ArrowWriter
from gpu_etl.engines.cpu.parquet_writing.numbers import NumberWriter
from gpu_etl.engines.cpu.parquet_writing.pages import PHYSICAL_TYPES


def parquet_writer(file: BinaryIO, schema: Schema) -> ParquetWriter:
    """Implement `Engine.parquet_writer`. Narrow columns are left to pyarrow, which has the encoding that suits them."""
    if len(schema) and all(own.dtype in PHYSICAL_TYPES and not own.properties.get(IS_NARROW) for own in schema):
        return NumberWriter(file, schema)
    return ArrowWriter(file, schema)
