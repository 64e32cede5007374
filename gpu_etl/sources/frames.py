"""Users' frames: telling which library's they are, holding them as input, and giving results of the same kind.

Any frame on the host is held as an Arrow table. A cuDF frame stays on the device wherever the GPU engine works.
"""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np
import pyarrow as pa

from gpu_etl.core.errors import DataError
from gpu_etl.core.names import repeated
from gpu_etl.core.schema import Schema
from gpu_etl.engines.arrow_types import arrow_schema
from gpu_etl.engines.base import Column, Engine, Frame
from gpu_etl.engines.fields import StoredFields, fields_of
from gpu_etl.engines.gpu.trial import verdict_here
from gpu_etl.engines.host.functions import from_series, to_pandas

_LIBRARIES = {"pandas": "pandas", "dask": "dask.dataframe", "cudf": "cudf", "polars": "polars"}


def frame_kind(value: object) -> str | None:
    """Name the library that made this frame, or give None if it is no frame. This imports no library."""
    if isinstance(value, pa.Table | pa.RecordBatch):
        return "arrow"
    for kind, module in _LIBRARIES.items():
        if isinstance(value, getattr(sys.modules.get(module), "DataFrame", ())):
            return kind
    is_one_column = isinstance(value, pa.ChunkedArray) or hasattr(type(value), "dtype")
    return "stream" if hasattr(type(value), "__arrow_c_stream__") and not is_one_column else None


def rereadable(data: Any) -> Any:
    """Give the rows of a stream, which may be readable only once, as an Arrow table; and anything else as it is."""
    return _read_stream(data) if frame_kind(data) == "stream" else data


def _read_stream(frame: Any) -> pa.Table:
    """Read all of an object that offers the Arrow C stream interface."""
    try:
        return pa.RecordBatchReader.from_stream(frame).read_all()
    except pa.ArrowException as error:
        raise DataError(f"This {type(frame).__name__} cannot be read as a table of named columns: {error}") from None


def stays_on_device(frame: object) -> bool:
    """Tell whether this is a cuDF frame whose columns the GPU engine can use where they are."""
    if frame_kind(frame) != "cudf":
        return False
    verdict = verdict_here()
    return verdict.problem is None and verdict.cudf_problem is None


class InputFrame(Protocol):
    """The rows of a user's frame, which tasks read a column at a time."""

    @property
    def schema(self) -> Schema: ...

    @property
    def problems(self) -> Mapping[str, str]:
        """What is wrong with each column that cannot be read."""

    @property
    def nbytes(self) -> int: ...

    def __len__(self) -> int: ...

    def slice(self, start: int, stop: int) -> "InputFrame": ...

    def column(self, engine: Engine, name: str) -> Column: ...

    def with_row_numbers(self, name: str) -> "InputFrame": ...

    def copy_to_host(self) -> pa.Table:
        """Copy these rows, and no others of the frame that they are a slice of."""


@dataclass(frozen=True)
class ArrowInput:
    """An InputFrame that is held on the host, as an Arrow table."""

    table: pa.Table
    problems: Mapping[str, str] = field(default_factory=dict)

    @property
    def schema(self) -> Schema:
        return self.fields.schema

    @property
    def fields(self) -> StoredFields:
        return fields_of(self.table.schema)

    @property
    def nbytes(self) -> int:
        return self.table.nbytes

    def __len__(self) -> int:
        return self.table.num_rows

    def slice(self, start: int, stop: int) -> "ArrowInput":
        return replace(self, table=self.table[start:stop])

    def column(self, engine: Engine, name: str) -> Column:
        return engine.from_arrow(self.fields.take(self.table, name))

    def with_row_numbers(self, name: str) -> "ArrowInput":
        return replace(self, table=self.table.append_column(name, pa.array(np.arange(len(self)))))

    def copy_to_host(self) -> pa.Table:
        columns = [
            pa.chunked_array([pa.concat_arrays([chunk]) for chunk in column.chunks], column.type)
            for column in self.table.columns
        ]
        return pa.table(columns, schema=self.table.schema)


def input_frame(frame: Any) -> InputFrame:
    """Hold a frame of any kind but Dask's as input."""
    if frame_kind(frame) in ("polars", "stream"):
        frame = _read_stream(frame)
    kind = frame_kind(frame)
    names = [str(name) for name in (frame.column_names if kind == "arrow" else frame.columns)]
    if name := repeated(names):
        raise DataError(f"The frame has two columns named '{name}'. Rename one.")
    if kind == "arrow":
        return ArrowInput(pa.table(frame))
    if kind == "pandas":
        return _from_pandas(frame)
    if not stays_on_device(frame):
        return ArrowInput(frame.to_arrow(preserve_index=False))
    from gpu_etl.engines.gpu.cudf_frames import CudfInput

    return CudfInput.of(frame)


def _from_pandas(frame: Any) -> ArrowInput:
    """Convert a pandas frame. A column that Arrow refuses becomes a problem, which is raised only if it is used."""
    columns = {}
    problems = {}
    for label, series in frame.items():
        name = str(label)
        try:
            columns[name] = from_series(series)
        except (pa.ArrowException, OverflowError) as error:
            columns[name] = pa.nulls(len(frame))
            problems[name] = f"Column {name} of the frame does not have one type ({error}). Convert it with astype."
    return ArrowInput(pa.table(columns), problems)


class Output(Protocol):
    """How tasks hand transformed rows back to the caller."""

    def build(self, engine: Engine, frame: Frame, schema: Schema) -> Any:
        """Make one part of the result from an engine's columns."""

    def concat(self, parts: Sequence[Any], schema: Schema) -> Any:
        """Join any number of parts."""


class ArrowOutput:
    """An Output that gives Arrow tables on the host."""

    def build(self, engine: Engine, frame: Frame, schema: Schema) -> pa.Table:
        return pa.table([engine.to_arrow(column) for column in frame.values()], schema=arrow_schema(schema))

    def concat(self, parts: Sequence[pa.Table], schema: Schema) -> pa.Table:
        return pa.concat_tables(parts) if parts else arrow_schema(schema).empty_table()


ARROW = ArrowOutput()


def output_for(frame: object) -> Output:
    """Choose the output that leaves the rows where this frame has them."""
    if not stays_on_device(frame):
        return ARROW
    from gpu_etl.engines.gpu.cudf_frames import CudfOutput

    return CudfOutput()


def as_kind_of(frame: Any, result: Any) -> Any:
    """Give what an Output has built as the kind of frame that the user gave. A stream gives an Arrow table."""
    kind = frame_kind(frame)
    if kind in (frame_kind(result), "stream"):
        return result
    if kind == "polars":
        return type(frame)(result)
    return type(frame).from_arrow(result) if kind == "cudf" else to_pandas(result)
