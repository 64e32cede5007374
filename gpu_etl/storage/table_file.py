"""A chunk of a fitted table as a Parquet file, in the form that a saved workflow keeps."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from gpu_etl.core.dtypes import is_time
from gpu_etl.core.errors import DataError
from gpu_etl.core.schema import ColumnSchema, Schema
from gpu_etl.engines import host_engine, moved
from gpu_etl.engines.arrow_types import column_schema, normalize
from gpu_etl.engines.base import Frame, frame_rows
from gpu_etl.engines.cpu.parquet_writing.by_arrow import IS_NARROW, NARROW_RANGE
from gpu_etl.engines.steps import Cast
from gpu_etl.stats.table import BATCH_ROWS, Chunk, HeldChunk, Table
from gpu_etl.storage.location import Location
from gpu_etl.storage.part_writer import PartWriter, staged_name

WHOLE_BYTES = 64_000_000  # a larger file is streamed twice: for its checksum, and for its rows


@dataclass(frozen=True)
class TableFile:
    """A Chunk in a Parquet file. Each read verifies its checksum, since other ids would go unnoticed."""

    location: Location
    rows: int
    size: int
    sha256: str
    text_bytes: int = 0
    # The types to give columns back, since Parquet has no unit of seconds.
    dtypes: Mapping[str, str] = field(default_factory=dict, compare=False)

    def frames(self, rows: int, names: Sequence[str] | None = None) -> Iterator[Frame]:
        with self._open() as parquet:
            batches = parquet.iter_batches(rows, columns=names, use_threads=False) if self.rows else [parquet.read()]
            for batch in batches:
                yield {name: self._restore_type(name, normalize(batch[name])) for name in batch.column_names}

    def _restore_type(self, name: str, column: pa.Array) -> pa.Array:
        stored = column_schema(name, column.type).dtype
        wanted = self.dtypes.get(name, stored)
        return column if wanted == stored else host_engine().apply_steps(column, stored, [Cast(wanted)])[0]

    def measured(self) -> "TableFile":
        """Fill in `text_bytes` from the file's footer, since a saved workflow does not list it."""
        with self._open() as parquet:
            metadata = parquet.metadata
        values = [metadata.row_group(n).column(0) for n in range(metadata.num_row_groups)]
        return replace(
            self, text_bytes=sum(v.total_uncompressed_size for v in values if v.physical_type == "BYTE_ARRAY")
        )

    def to_json(self, name: str) -> dict[str, Any]:
        return {"path": name, "rows": self.rows, "bytes": self.size, "sha256": self.sha256}

    @contextmanager
    def _open(self) -> Iterator[pq.ParquetFile]:
        """Verify the file's checksum, and open it."""
        data = self.location.read() if self.size <= WHOLE_BYTES else None
        checksum = self.location.sha256() if data is None else hashlib.sha256(data).hexdigest()
        if checksum != self.sha256:
            raise DataError(
                f"{self.location} is not the file that was saved: its checksum differs. Restore it from a copy."
            )
        with self.location.open() if data is None else pa.BufferReader(data) as file:
            yield pq.ParquetFile(file, binary_type=pa.large_binary(), pre_buffer=False)


def held_chunk(frame: Frame) -> HeldChunk:
    """Move a frame to the host, and make it a chunk of a table."""
    frame = moved(frame, host_engine())
    is_text = "value" in frame and column_schema("", frame["value"].type).dtype == "string"
    return HeldChunk(frame, frame["value"].nbytes if is_text else 0)


def _describe_column(name: str, arrays: list[pa.Array]) -> ColumnSchema:
    """Describe a column for the writer. Ids and counts mostly lie close together, and then pack to almost nothing."""
    column = column_schema(name, arrays[0].type)
    if not pa.types.is_integer(arrays[0].type):
        return column
    extremes = [value for array in arrays for value in pc.min_max(array).as_py().values() if value is not None]
    is_narrow = bool(extremes) and max(extremes) - min(extremes) < NARROW_RANGE
    return replace(column, properties={IS_NARROW: is_narrow})


def write_chunk(chunk: Chunk, folder: Location) -> TableFile:
    """Write a chunk into a folder, under a staged name.

    A chunk that is already a file is copied as it is, so that saving a workflow over its own folder leaves it readable.
    """
    if isinstance(chunk, TableFile):
        copy = folder / staged_name()
        chunk.location.copy_to(copy)
        return replace(chunk, location=copy).measured()
    frames = list(chunk.frames(BATCH_ROWS))
    schema = Schema(_describe_column(name, [frame[name] for frame in frames]) for name in frames[0])
    with PartWriter(host_engine(), folder, schema) as writer:
        for frame in filter(frame_rows, frames):
            writer.write({name: normalize(column) for name, column in frame.items()})
        part = writer.finish()
    dtypes = {column.name: column.dtype for column in schema if is_time(column.dtype)}
    return TableFile(part.staged, chunk.rows, part.size, part.sha256, chunk.text_bytes, dtypes)


def with_dtypes(table: Table, dtypes: Mapping[str, str]) -> Table:
    """Give a table of files that reads some columns back in the types that they had before they were saved."""
    return Table([replace(file, dtypes=dtypes) for file in table.chunks if isinstance(file, TableFile)])
