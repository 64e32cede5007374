"""cuDF's columns and frames as the engine's, and back, without leaving the device.

Values and strings' bytes are shared with cuDF. Only validity and offsets, which we hold in other widths, are converted.
This file and `cudf_parquet.py` are the only ones that use cuDF.
"""

import pickle
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import cudf
import cupy as cp
import pyarrow as pa
import pylibcudf as plc

from gpu_etl.core import dtypes
from gpu_etl.core.schema import ColumnSchema, Schema
from gpu_etl.engines import gpu_engine, moved
from gpu_etl.engines.arrow_types import arrow_schema
from gpu_etl.engines.base import Column, Engine, Frame, frame_rows
from gpu_etl.engines.gpu import columns
from gpu_etl.engines.gpu.columns import Array, DeviceColumn, FlatColumn, ListColumn, array_type, nothing
from gpu_etl.engines.gpu.selection import take, take_or_default

_TYPE_IDS = {
    **{dtype: plc.TypeId[dtype.upper()] for dtype in (*dtypes.INTEGERS, *dtypes.FLOATS, "string")},
    "bool": plc.TypeId.BOOL8,
    "date": plc.TypeId.TIMESTAMP_DAYS,
    "timestamp[s]": plc.TypeId.TIMESTAMP_SECONDS,
    "timestamp[ms]": plc.TypeId.TIMESTAMP_MILLISECONDS,
    "timestamp[us]": plc.TypeId.TIMESTAMP_MICROSECONDS,
    "timestamp[ns]": plc.TypeId.TIMESTAMP_NANOSECONDS,
}
_DTYPES = {type_id: dtype for dtype, type_id in _TYPE_IDS.items()}


def is_list(column: plc.Column) -> bool:
    return column.type().id() == plc.TypeId.LIST


def dtype_of(column: plc.Column) -> str | None:
    """Name the type of a libcudf column or of its lists' elements, if we can hold it. libcudf knows no time zones."""
    elements = column.list_view().child() if is_list(column) else column
    return _DTYPES.get(elements.type().id())


def from_libcudf(column: plc.Column, dtype: str) -> DeviceColumn:
    """View a libcudf column as ours, making NaN null."""
    if not is_list(column):
        return _flat_from_libcudf(column, dtype)
    elements = _flat_from_libcudf(column.list_view().get_sliced_child(), dtype)
    offsets = _offsets(column)
    return ListColumn(elements, offsets - offsets[:1], valid=_validity(column))


def _flat_from_libcudf(column: plc.Column, dtype: str) -> FlatColumn:
    """View a libcudf column that has no lists as ours, making NaN null."""
    if dtype in dtypes.FLOATS:
        column = plc.transform.column_nans_to_nulls(column)
    if dtype != "string":
        return FlatColumn(dtype, _values(column, array_type(dtype)), valid=_validity(column))
    offsets = _offsets(column)
    data = _bytes(column.data())[: int(offsets[-1])]
    return FlatColumn(dtype, data, offsets, first_byte=int(offsets[0]), valid=_validity(column))


def _bytes(span: Any) -> Array:
    """View a buffer of libcudf's, which the view keeps alive."""
    if span is None or span.size == 0:
        return nothing("uint8")
    memory = cp.cuda.UnownedMemory(span.ptr, span.size, span)
    return cp.ndarray(span.size, "uint8", cp.cuda.MemoryPointer(memory, 0))


def _values(column: plc.Column, dtype: str) -> Array:
    """View the values of a libcudf column of fixed width, from its own offset."""
    if column.size() == 0:
        return nothing(dtype)
    width = cp.dtype(dtype).itemsize
    start = column.offset() * width
    return _bytes(column.data())[start : start + column.size() * width].view(dtype)


def _offsets(column: plc.Column) -> Array:
    """Give the offsets of strings or lists as int64. A slice has all of its parent's, and an empty column none."""
    if column.size() == 0:
        return cp.zeros(1, "int64")
    child = column.child(0)
    offsets = _values(child, _DTYPES[child.type().id()])
    return offsets[column.offset() : column.offset() + column.size() + 1].astype("int64", copy=False)


def _validity(column: plc.Column) -> Array:
    """Give a libcudf column's validity as a byte a row, or as no bytes if it has no nulls."""
    return _values(plc.unary.is_valid(column), "uint8") if column.null_count() else nothing("uint8")


def to_libcudf(column: DeviceColumn) -> plc.Column:
    """View one of our columns as libcudf's. Raises OverflowError if it is too long for that."""
    columns.require_narrow_offsets(column)
    mask = None
    null_count = 0
    if len(column.valid):
        mask, null_count = plc.transform.bools_to_mask(to_libcudf(FlatColumn("bool", column.valid)))
    if isinstance(column, ListColumn):
        children = [to_libcudf(columns.from_words(column.edges, "int32")), to_libcudf(column.elements)]
        return plc.Column(plc.DataType(plc.TypeId.LIST), len(column), None, mask, null_count, 0, children)

    flat = column.flattened
    children = []
    if flat.is_text:
        width = "int32" if len(flat.own_values) <= columns.MOST_ELEMENTS else "int64"
        children = [to_libcudf(columns.from_words(flat.offsets - flat.first_byte, width))]
    time_parts = dtypes.timestamp_parts(flat.dtype)
    type_id = _TYPE_IDS[f"timestamp[{time_parts[0]}]" if time_parts else flat.dtype]
    data = plc.gpumemoryview(flat.own_values.view("uint8"))
    return plc.Column(plc.DataType(type_id), len(flat), data, mask, null_count, 0, children)


@dataclass(frozen=True)
class CudfInput:
    """Rows `start` to `stop` of a user's cuDF frame. A column is converted only when it is read."""

    series: Mapping[str, Any]
    schema: Schema
    start: int
    stop: int
    problems: Mapping[str, str] = field(default_factory=dict)  # a cuDF column always has one type

    @classmethod
    def of(cls, frame: Any) -> "CudfInput":
        series = {str(name): column for name, column in frame.items()}
        return cls(series, Schema(_describe(name, column) for name, column in series.items()), 0, len(frame))

    def __len__(self) -> int:
        return self.stop - self.start

    @property
    def nbytes(self) -> int:
        return sum(
            column.memory_usage(index=False) * len(self) // max(1, len(column)) for column in self.series.values()
        )

    def slice(self, start: int, stop: int) -> "CudfInput":
        return CudfInput(self.series, self.schema, self.start + start, min(self.start + stop, self.stop))

    def column(self, engine: Engine, name: str) -> Column:
        rows = self.series[name].iloc[self.start : self.stop]
        return moved({name: _from_series(rows, self.schema[name].dtype)}, engine)[name]

    def with_row_numbers(self, name: str) -> "CudfInput":
        numbers = cudf.Series.from_pylibcudf(to_libcudf(gpu_engine().sequence(0, self.stop)))
        schema = Schema([*self.schema, ColumnSchema(name, "int64")])
        return CudfInput({**self.series, name: numbers}, schema, self.start, self.stop)

    def copy_to_host(self) -> pa.Table:
        """Copy these rows to the host.

        A column of a type that we cannot hold is left out. A workflow that uses it has already been refused.
        """
        readable = [column.name for column in self.schema if dtypes.is_supported(column.dtype)]
        return pa.table({name: self.column(gpu_engine(), name).to_arrow() for name in readable})


def _describe(name: str, series: Any) -> ColumnSchema:
    """Say how we hold a Series. A type that we cannot hold keeps cuDF's name for it."""
    if isinstance(series.dtype, cudf.CategoricalDtype):
        return _describe(name, _categories(series))
    column, _ = series.to_pylibcudf()
    dtype = dtype_of(column)
    if dtype is None:
        return ColumnSchema(name, str(series.dtype))
    zone = getattr(getattr(series.dtype, "pyarrow_dtype", series.dtype), "tz", None)
    if zone is not None:
        dtype = dtype.replace("]", f", tz={zone}]")
    return ColumnSchema(name, dtype, is_list=is_list(column))


def _categories(series: Any) -> Any:
    return series.cat.categories.to_series()


def _from_series(series: Any, dtype: str) -> DeviceColumn:
    """View a Series as our column. A categorical one is decoded."""
    column = _resident_column(series)
    if not isinstance(series.dtype, cudf.CategoricalDtype):
        return from_libcudf(column, dtype)
    codes = _flat_from_libcudf(column, _DTYPES[column.type().id()])
    categories = _from_series(_categories(series), dtype).flattened
    rows = codes.values.astype("int64")
    return take_or_default(categories, rows, codes.valid_flags(), columns.null_column(dtype, 1))


def _resident_column(series: Any) -> plc.Column:
    """Give the libcudf column inside a Series, with all its buffers on the device."""
    column, _ = series.to_pylibcudf()
    if _has_buffers(column):
        return column
    # If the user has turned cuDF's own spilling on, `to_pylibcudf` leaves out a buffer that is on the host. A copy
    # brings it back. It is made from a clone, because cuDF loses a buffer that it fails to bring back.
    clone = pickle.loads(pickle.dumps(series))
    return clone.copy(deep=True).to_pylibcudf()[0]


def _has_buffers(column: plc.Column) -> bool:
    """Tell whether a column and its children have every buffer that their rows call for."""
    has_data = column.data() is not None or column.size() == 0 or is_list(column)
    has_mask = column.null_mask() is not None or column.null_count() == 0
    return has_data and has_mask and all(map(_has_buffers, column.children()))


class CudfOutput:
    """Gives transformed rows back as cuDF frames."""

    def build(self, engine: Engine, frame: Frame, schema: Schema) -> Any:
        on_device = moved(frame, gpu_engine())
        # Each column is copied, so that a result never shares memory with the frame that the user gave.
        every_row = cp.arange(frame_rows(frame), dtype="int64")
        copies = [to_libcudf(take(on_device[column.name], every_row)) for column in schema]
        result = cudf.DataFrame.from_pylibcudf(plc.Table(copies), {"columns": schema.column_names})
        for column in schema:
            _, zone = dtypes.timestamp_parts(column.dtype) or (None, None)
            if zone and not column.is_list:  # cuDF's lists have no time zones
                result[column.name] = result[column.name].dt.tz_localize("UTC").dt.tz_convert(zone)
        return result

    def concat(self, parts: Sequence[Any], schema: Schema) -> Any:
        if not parts:
            empty = arrow_schema(schema).empty_table()
            return self.build(
                gpu_engine(), {name: columns.from_arrow(empty[name]) for name in empty.column_names}, schema
            )
        return parts[0] if len(parts) == 1 else cudf.concat(list(parts), ignore_index=True)


def frame_from_arrow(table: pa.Table) -> Any:
    """Have cuDF itself make a frame from host rows, as a user would."""
    return cudf.DataFrame.from_arrow(table)
