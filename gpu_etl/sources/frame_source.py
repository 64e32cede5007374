"""Frames in memory, and Dask frames, as a source."""

from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa

from gpu_etl.core.diagnostics import Diagnostics
from gpu_etl.core.dtypes import NULL, is_supported
from gpu_etl.core.errors import DataError
from gpu_etl.core.schema import ColumnSchema, Schema, type_label
from gpu_etl.engines.base import Engine
from gpu_etl.engines.fields import WIDE_INTEGER, StoredFields
from gpu_etl.sources.frames import ArrowInput, InputFrame, input_frame
from gpu_etl.sources.partition import Batch, Partition, ReadType
from gpu_etl.sources.read_options import ReadOptions
from gpu_etl.sources.stored_columns import StoredSource


def _fill_null_types(columns: Iterable[ColumnSchema]) -> Schema:
    """Give a type to the columns that have none, since they have no values."""
    return Schema(replace(column, dtype="int64") if column.dtype == NULL else column for column in columns)


def _fields_of(frame: InputFrame) -> list[StoredFields]:
    return [frame.fields] if isinstance(frame, ArrowInput) else []


class FrameSource(StoredSource):
    """A frame in memory, which is cut into slices."""

    format = "frame"
    count = 0  # of partitions, if the user has named it

    def __init__(self, frame: Any, options: ReadOptions, label: str = "the frame") -> None:
        self._given = frame
        self._frame = input_frame(frame)
        self._label = label
        super().__init__(_fill_null_types(self._frame.schema), options, _fields_of(self._frame), self._frame.problems)

    @property
    def identity(self) -> Hashable:
        return id(self._given)

    def number_rows(self, name: str) -> None:
        """Add a column that can be read, and that the schema does not show."""
        self._frame = self._frame.with_row_numbers(name)

    @property
    def rows(self) -> int:
        return len(self._frame)

    @property
    def nbytes(self) -> int:
        return self._frame.nbytes

    def cut(self, part_size: int) -> list[Partition]:
        """Slice the frame into partitions of about this size, or into `count` of them if that is set."""
        rows = len(self._frame)
        size = max(1, self.nbytes)
        step = max(1, -(-rows // self.count) if self.count else rows * part_size // size)  # rows in a partition
        parts = {start: self._frame.slice(start, start + step) for start in range(0, rows, step)}
        return [
            FramePartition(
                part,
                self._label,
                file_index=0,
                estimated_bytes=size * len(part) // rows,
                rows=len(part),
                first_row=start,
            )
            for start, part in parts.items()
        ]


class DaskSource(StoredSource):
    """A Dask frame as a source. It keeps its own partitions, which are checked as the workers compute them."""

    format = "dask"

    def __init__(self, frame: Any, options: ReadOptions) -> None:
        """Take the columns from the frame's metadata, and compute parts only until every column's type is known."""
        self._parts = frame.to_delayed()
        sample = input_frame(frame._meta)
        columns = {column.name: column for column in sample.schema}
        for part in self._parts:  # an empty column of Python objects does not tell their type
            unknown = [name for name, column in columns.items() if column.dtype == NULL and not column.is_list]
            if not unknown:
                break
            sample = input_frame(part.compute())
            for name in unknown:  # a column of dicts gives its fields in its place
                found = {own.name: own for own in sample.schema if f"{own.name}.".startswith(f"{name}.")}
                if name not in found:
                    del columns[name]
                columns |= found
        super().__init__(_fill_null_types(columns.values()), options, _fields_of(sample))

    def cut(self, part_size: int) -> list[Partition]:
        return [
            FramePartition(
                None, f"partition {number} of the frame", file_index=0, estimated_bytes=part_size, dependency=part
            )
            for number, part in enumerate(self._parts)
        ]

    def stream(self, part_size: int) -> Iterator[Partition]:
        return (replace(part, dependency=part.dependency.compute()) for part in self.cut(part_size))


@dataclass
class FramePartition(Partition):
    """A slice of a frame in memory, or one partition of a Dask frame."""

    frame: InputFrame | None  # None for a partition of a Dask frame, which arrives as `dependency`
    label: str = "the frame"

    def batches(self, engine: Engine, columns: Mapping[str, ReadType], diagnostics: Diagnostics) -> Iterator[Batch]:
        """Give all the rows as one batch, and refuse a column that cannot be read."""
        given = input_frame(self.dependency) if self.frame is None else self.frame
        schema = given.schema
        frame = {}
        for name, wanted in columns.items():
            field = given.fields.find(name) if isinstance(given, ArrowInput) else None
            stored = field.taken_dtype if field else schema[name].dtype
            if name in given.problems or not (is_supported(stored) or stored in (NULL, WIDE_INTEGER)):
                label = type_label(field.schema if field else schema[name])
                unreadable = f"Column {name} is {label}, which gpu-etl cannot read."
                raise DataError(given.problems.get(name, unreadable))
            try:
                column = given.column(engine, name)
            except pa.ArrowInvalid as error:
                raise DataError(f"Column {name} of {self.label} cannot be read as {stored}: {error}.") from None
            frame[name] = self.convert(engine, column, name, stored, wanted, 0)
        yield Batch(frame, len(given))

    def locate(self, row: int) -> str:
        first_row = 0 if self.frame is None else self.first_row or 0
        return f"{self.label}, row {first_row + row + 1:,}"

    def __getstate__(self) -> dict[str, Any]:
        """Pickle a copy of just these rows, on the host.

        A pickled slice would take the whole frame's buffers with it, and the worker may have no GPU.
        """
        if self.frame is None:
            return self.__dict__
        return self.__dict__ | {"frame": ArrowInput(self.frame.copy_to_host())}
