"""Writing Parquet on the host: numbers by our own, faster encoder, and the rest by pyarrow."""

from typing import BinaryIO

from gpu_etl.core.schema import Schema
from gpu_etl.engines.base import Frame, ParquetWriter, frame_rows
from gpu_etl.engines.cpu.parquet_writing.by_arrow import IS_NARROW, ArrowWriter
from gpu_etl.engines.cpu.parquet_writing.numbers import NumberWriter
from gpu_etl.engines.cpu.parquet_writing.pages import PHYSICAL_TYPES

LEAST_ROWS = 1 << 15  # in shorter row groups, the Python around our encoder costs more than the encoder saves


class Writer:
    """The CPU engine's ParquetWriter. It chooses a file's encoder by the schema and the first frame."""

    def __init__(self, file: BinaryIO, schema: Schema) -> None:
        self._file = file
        self._schema = schema
        self._chosen: ParquetWriter | None = None

    def write(self, frame: Frame) -> None:
        self._choose(frame_rows(frame) if frame else 0).write(frame)

    def close(self) -> None:
        self._choose(rows=0).close()

    def _choose(self, rows: int) -> ParquetWriter:
        """Choose the file's writer, on first use. Narrow columns go to pyarrow, which has the encoding for them."""
        if self._chosen is None:
            suits_ours = all(own.dtype in PHYSICAL_TYPES and not own.properties.get(IS_NARROW) for own in self._schema)
            kind = NumberWriter if suits_ours and rows >= LEAST_ROWS else ArrowWriter
            self._chosen = kind(self._file, self._schema)
        return self._chosen
