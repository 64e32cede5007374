"""ORC and Arrow files as a source. Partitions are runs of stripes or record batches, and the host reads them."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import pyarrow as pa

from gpu_etl.core.diagnostics import Diagnostics
from gpu_etl.core.errors import DataError
from gpu_etl.core.schema import Schema
from gpu_etl.engines.base import Engine
from gpu_etl.engines.notes import note
from gpu_etl.sources.folder_columns import FilePartition
from gpu_etl.sources.partition import Batch, Partition, ReadType
from gpu_etl.sources.read_options import ReadOptions
from gpu_etl.sources.stored_columns import StoredSource, readable_field, stored_fields, unified
from gpu_etl.storage.files import ARROW_STREAM, InputFile

INFLATION = {"orc": 6, "arrow": 2}  # roughly how many bytes in memory a byte on disk becomes
_END_OF_STREAM = ARROW_STREAM + bytes(4)


class _Reader(NamedTuple):
    """An open file. A unit is what can be read by itself: a stripe, a record batch, or a whole stream."""

    schema: pa.Schema
    units: int
    read: Callable[[int, list[str]], Iterable[pa.RecordBatch]]  # takes a unit's index, and the columns needed


@contextmanager
def _open_reader(file: InputFile, kind: str) -> Iterator[_Reader]:
    """Open an ORC or Arrow file, and report any failure to read it as a DataError."""
    with pa.memory_map(file.location.path) if file.location.is_local else file.location.open() as stream:
        try:
            if kind == "orc":
                from pyarrow import orc

                stripes = orc.ORCFile(stream)
                yield _Reader(stripes.schema, stripes.nstripes, lambda n, names: [stripes.read_stripe(n, names)])
            elif not file.head().startswith(ARROW_STREAM):
                batches = pa.ipc.open_file(stream)
                yield _Reader(batches.schema, batches.num_record_batches, lambda n, names: [batches.get_batch(n)])
            elif file.location.read(max(0, file.size - 8)) == _END_OF_STREAM:
                whole = pa.ipc.open_stream(stream)
                yield _Reader(whole.schema, 1, lambda n, names: whole)
            else:
                raise OSError("it has no end mark")
        except (pa.ArrowException, OSError) as error:
            if isinstance(error, MemoryError):
                raise
            raise DataError(f"{file.name} is not readable {kind}; it may be damaged or cut short ({error}).") from None


class ArrowSource(StoredSource):
    """ORC or Arrow files, read as one table."""

    def __init__(self, files: Sequence[InputFile], kind: str, options: ReadOptions) -> None:
        """Read the schema of every file, and unify them."""
        self.files = files
        self.format = kind
        self._units: list[int] = []  # how many each file has
        schemas = []
        fields = []
        for file in files:
            with _open_reader(file, kind) as reader:
                self._units.append(reader.units)
                fields.append(stored_fields(file, reader.schema))
                schemas.append((file, fields[-1].schema, reader.units > 0))
        columns, problems = unified(schemas, options)
        super().__init__(Schema(columns), options, list(dict.fromkeys(fields)), problems)

    def cut(self, part_size: int) -> list[Partition]:
        partitions: list[Partition] = []
        for file, units in zip(self.files, self._units, strict=True):
            unit_bytes = max(1, file.size * INFLATION[self.format] // max(1, units))
            step = max(1, part_size // unit_bytes)
            for first in range(0, units, step):
                run = range(first, min(units, first + step))
                size = unit_bytes * len(run)
                partitions.append(
                    _UnitRun(file, self.format, run, part_size, file_index=file.index, estimated_bytes=size)
                )
        return partitions


@dataclass
class _UnitRun(FilePartition):
    """A partition that is a run of one file's stripes or record batches."""

    file: InputFile
    kind: str
    units: range
    batch_bytes: int

    @property
    def input(self) -> InputFile:
        return self.file

    def has(self, name: str) -> bool:
        with _open_reader(self.file, self.kind) as reader:
            return name in reader.schema.names

    def own_batches(self, engine: Engine, columns: Mapping[str, ReadType], diagnostics: Diagnostics) -> Iterator[Batch]:
        """Decode the columns on the host, and give them on the engine in their wanted types."""
        self.file.check_unchanged()
        if engine.name != "cpu":
            note(f"The host reads {self.kind} files.")
        with _open_reader(self.file, self.kind) as reader:
            stored = stored_fields(self.file, reader.schema)
            fields = {name: readable_field(self.file, stored, name) for name in columns}
            names = list(dict.fromkeys(field.path[0].name for field in fields.values()))
            names = names or reader.schema.names[:1]  # counting rows takes at least one column
            start = 0
            for table in self._read_tables(reader, self.units, names):
                frame = {}
                for name, field in fields.items():
                    column = engine.from_arrow(stored.take(table, name))
                    frame[name] = self.convert(engine, column, name, field.taken_dtype, columns[name], start)
                yield Batch(frame, len(table))
                start += len(table)

    def _read_tables(self, reader: _Reader, units: range, names: list[str]) -> Iterator[pa.Table]:
        """Read these units as tables of about `batch_bytes`, joining small record batches and cutting large ones."""
        waiting: list[pa.RecordBatch] = []
        size = 0
        for batch in (batch.select(names) for unit in units for batch in reader.read(unit, names)):
            batch.validate(full=True)
            step = max(1, len(batch) * self.batch_bytes // max(1, batch.nbytes))
            for part in (batch.slice(start, step) for start in range(0, len(batch), step)):
                if waiting and size + part.nbytes > self.batch_bytes:
                    yield pa.Table.from_batches(waiting)
                    waiting = []
                    size = 0
                waiting.append(part)
                size += part.nbytes
        if waiting:
            yield pa.Table.from_batches(waiting)

    def locate(self, row: int) -> str:
        with _open_reader(self.file, self.kind) as reader:
            before = sum(map(len, self._read_tables(reader, range(self.units.start), reader.schema.names[:1])))
        return f"{self.file.name}, row {before + row + 1:,}"
