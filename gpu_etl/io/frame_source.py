"""Frames in memory as a source, and results as the same kind of frame."""

import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from gpu_etl.dtypes import NULL, is_supported
from gpu_etl.engines.arrow_types import column_schema
from gpu_etl.engines.base import Engine
from gpu_etl.engines.host.functions import from_series
from gpu_etl.errors import DataError
from gpu_etl.findings import Findings
from gpu_etl.io.partition import Batch, Partition, ReadType
from gpu_etl.io.read_options import ReadOptions
from gpu_etl.io.source import Source
from gpu_etl.names import repeated
from gpu_etl.schema import Schema


def frame_kind(value: object) -> str | None:
    """Which library's frame this is. A library that is not imported cannot have made it."""
    if isinstance(value, pa.Table | pa.RecordBatch):
        return "arrow"
    for kind, module in {"pandas": "pandas", "dask": "dask.dataframe", "cudf": "cudf"}.items():
        if isinstance(value, getattr(sys.modules.get(module), "DataFrame", ())):
            return kind
    return None


def _as_table(frame: Any) -> tuple[pa.Table, dict[str, str]]:
    """The frame in Arrow, and what is wrong with each column that Arrow cannot hold."""
    names = [str(name) for name in (frame.column_names if frame_kind(frame) == "arrow" else frame.columns)]
    if name := repeated(names):
        raise DataError(f"The frame has two columns named '{name}'. Rename one.")
    if frame_kind(frame) != "pandas":
        return pa.table(frame) if frame_kind(frame) == "arrow" else frame.to_arrow(preserve_index=False), {}
    columns, problems = {}, {}
    for name, (_, series) in zip(names, frame.items(), strict=True):
        try:
            columns[name] = from_series(series)
        except (pa.ArrowException, OverflowError) as error:
            columns[name] = pa.nulls(len(frame))
            problems[name] = f"Column {name} of the frame does not have one type ({error}). Convert it with astype."
    return pa.table(columns), problems


def _schema(table: pa.Table) -> Schema:
    columns = (column_schema(field.name, field.type) for field in table.schema)
    return Schema(replace(column, dtype="int64") if column.dtype == NULL else column for column in columns)


class FrameSource(Source):
    format = "frame"
    count = 0  # of partitions, if the user has named it

    def __init__(self, frame: Any, options: ReadOptions, label: str = "the frame") -> None:
        (self._table, self._problems), self._label = _as_table(frame), label
        super().__init__(_schema(self._table), options)

    def check(self, names: Iterable[str]) -> None:
        for name in names:
            if name in self._problems:
                raise DataError(self._problems[name])

    def number_rows(self, name: str) -> None:
        """Add a column that can be read, and that the schema does not show."""
        self._table = self._table.append_column(name, pa.array(np.arange(len(self._table))))

    @property
    def nbytes(self) -> int:
        return self._table.nbytes

    def cut(self, part_size: int) -> list[Partition]:
        rows, size = self._table.num_rows, max(1, self._table.nbytes)
        step = max(1, -(-rows // self.count) if self.count else rows * part_size // size)
        tables = {start: self._table.slice(start, step) for start in range(0, rows, step)}
        return [
            FramePartition(
                part, self._label, file_index=0, weight=size * len(part) // rows, rows=len(part), first_row=start
            )
            for start, part in tables.items()
        ]


class DaskSource(Source):
    """A Dask frame keeps its own partitions, which the workers compute."""

    format = "dask"

    def __init__(self, frame: Any, options: ReadOptions) -> None:
        self._parts = frame.to_delayed()
        table = _as_table(frame._meta)[0]
        for part in self._parts:  # an empty column of Python objects does not tell their type
            unknown = [i for i, field in enumerate(table.schema) if pa.types.is_null(field.type)]
            if not unknown:
                break
            sample = _as_table(part.compute())[0].slice(0, 0)
            for i in unknown:
                table = table.set_column(i, sample.field(i), sample.column(i))
        super().__init__(_schema(table), options)

    def check(self, names: Iterable[str]) -> None:
        """Each partition is checked as it is computed."""

    def cut(self, part_size: int) -> list[Partition]:
        return [
            FramePartition(None, f"partition {number} of the frame", file_index=0, weight=part_size, dependency=part)
            for number, part in enumerate(self._parts)
        ]

    def stream(self, part_size: int) -> Iterator[Partition]:
        return (replace(part, dependency=part.dependency.compute()) for part in self.cut(part_size))


@dataclass
class FramePartition(Partition):
    table: pa.Table | None
    label: str = "the frame"

    def batches(self, engine: Engine, columns: Mapping[str, ReadType], findings: Findings) -> Iterator[Batch]:
        table, problems = _as_table(self.dependency if self.table is None else self.table)
        frame = {}
        for name, wanted in columns.items():
            stored = column_schema(name, table[name].type).dtype
            if name in problems or not (is_supported(stored) or stored == NULL):
                raise DataError(problems.get(name) or f"Column {name} is {stored}, which gpu-etl cannot read.")
            try:
                column = engine.from_arrow(table[name])
            except pa.ArrowInvalid as error:
                raise DataError(f"Column {name} of {self.label} cannot be read as {stored}: {error}.") from None
            frame[name] = self.convert(engine, column, name, stored, wanted, 0)
        yield Batch(frame, table.num_rows)

    def place(self, row: int) -> str:
        return f"{self.label}, row {(0 if self.table is None else self.first_row or 0) + row + 1:,}"

    def __getstate__(self) -> dict[str, Any]:
        """A pickled slice would take the whole frame's buffers with it."""
        if self.table is None:
            return self.__dict__
        columns = [pa.chunked_array([pa.concat_arrays([c]) for c in old.chunks], old.type) for old in self.table]
        return self.__dict__ | {"table": pa.table(columns, schema=self.table.schema)}
