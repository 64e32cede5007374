"""Parquet for the GPU engine, decoded and encoded on the host by the CPU engine."""

from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO

from gpu_etl.core.schema import Schema
from gpu_etl.engines import host_engine
from gpu_etl.engines.base import Frame
from gpu_etl.engines.gpu.columns import from_arrow


def read_parquet(
    file: Any, path: str | None, metadata: Any, row_groups: Sequence[int], names: Sequence[str], batch_rows: int
) -> Iterator[Frame]:
    """Read Parquet with the CPU engine, and copy each batch to the device."""
    for batch in host_engine().read_parquet(file, path, metadata, row_groups, names, batch_rows):
        yield {name: from_arrow(array) for name, array in batch.items()}


class HostWriter:
    """Copies each frame to the host, where the CPU engine's writer encodes it."""

    def __init__(self, file: BinaryIO, schema: Schema) -> None:
        self._writer = host_engine().parquet_writer(file, schema)

    def write(self, frame: Frame) -> None:
        self._writer.write({name: column.to_arrow() for name, column in frame.items()})

    def close(self) -> None:
        self._writer.close()
