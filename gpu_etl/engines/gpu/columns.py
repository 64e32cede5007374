"""The GPU engine's column: a cuDF Series, which Dask can size, send and spill, named for its type.

Work is done on the pylibcudf column inside it, which has no index and obeys none of cuDF's pandas options.
"""

import pickle
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import cudf
import cupy as cp
import pyarrow as pa
import pylibcudf as plc

from gpu_etl import dtypes
from gpu_etl.engines import arrow_types
from gpu_etl.engines.base import Column
from gpu_etl.engines.gpu.kernels.flat import Array, Flat, array_type, nothing, storage_type

RETRY_ROWS = 1 << 16, 1 << 10


def type_id(dtype: str) -> plc.TypeId:
    return plc.TypeId["BOOL8" if dtype == "bool" else storage_type(dtype).upper()]


def wrap(column: plc.Column, dtype: str) -> Column:
    return cudf.Series.from_pylibcudf(column, metadata={"name": dtype})


def unwrap(series: Column) -> plc.Column:
    column = series.to_pylibcudf()[0]
    # Under cuDF's own spilling, `to_pylibcudf` leaves out a buffer that is on the host. A copy brings it back.
    # It is made from a clone, because cuDF loses a buffer that it fails to bring back.
    return column if _is_whole(column) else pickle.loads(pickle.dumps(series)).copy(deep=True).to_pylibcudf()[0]


def _is_whole(column: plc.Column) -> bool:
    has_data = column.data() is not None or column.size() == 0 or is_list(column)
    has_mask = column.null_mask() is not None or column.null_count() == 0
    return has_data and has_mask and all(map(_is_whole, column.children()))


def is_list(column: plc.Column) -> bool:
    return column.type().id() == plc.TypeId.LIST


def elements(column: plc.Column) -> plc.Column:
    """The column itself, or the elements of its lists."""
    return column.list_view().get_sliced_child() if is_list(column) else column


def list_offsets(column: plc.Column) -> Array:
    """Where each list starts in `elements(column)`, and where the last one ends."""
    offsets = _offsets(column)
    return offsets - offsets[:1]


def with_elements(column: plc.Column, values: plc.Column) -> plc.Column:
    """`values`, which stand for `elements(column)`, in the shape of `column`."""
    return as_lists(values, list_offsets(column), validity(column)) if is_list(column) else values


def as_lists(values: plc.Column, offsets: Array, valid: Array) -> plc.Column:
    children = [from_flat(Flat("int32", offsets.astype("int32"))), values]
    return plc.Column(plc.DataType(plc.TypeId.LIST), len(offsets) - 1, None, *_mask(valid), 0, children)


def validity(column: plc.Column) -> Array:
    return _values(plc.unary.is_valid(column), "uint8") if column.null_count() else nothing("uint8")


def to_flat(column: plc.Column, dtype: str) -> Flat:
    """A view, but for a string column's offsets and any column's validity."""
    if dtype != "string":
        return Flat(dtype, _values(column, array_type(dtype)), validity(column))
    return Flat(dtype, _bytes(column.data()), validity(column), _offsets(column))


def flat_elements(series: Column) -> Flat:
    return to_flat(elements(unwrap(series)), series.name)


def from_flat(flat: Flat) -> plc.Column:
    children = []
    if flat.is_text:
        width = "int32" if len(flat.values) < 2**31 else "int64"
        children = [from_flat(Flat(width, flat.offsets.astype(width, copy=False)))]
    data = plc.gpumemoryview(flat.values.view("uint8"))
    return plc.Column(plc.DataType(type_id(flat.dtype)), len(flat), data, *_mask(flat.valid), 0, children)


def shaped_like(series: Column, flat: Flat) -> Column:
    return wrap(with_elements(unwrap(series), from_flat(flat)), flat.dtype)


def int64_series(values: Array) -> Column:
    return wrap(from_flat(Flat("int64", values)), "int64")


def concat(parts: Sequence[Column]) -> Column:
    return parts[0] if len(parts) == 1 else wrap(plc.concatenate.concatenate(list(map(unwrap, parts))), parts[0].name)


def nbytes(series: Column) -> int:
    return series.memory_usage(index=False)


def from_arrow(array: Any) -> Column:
    array = arrow_types.normalize(array)
    dtype = arrow_types.column_schema("", array.type).dtype
    if storage_type(dtype) != dtype:
        array = arrow_types.with_elements(array, arrow_types.elements(array).cast(storage_type(dtype)))
    return wrap(plc.Column.from_arrow(array), dtype)


def to_arrow(series: Column) -> pa.Array:
    """This is the way out when the device is full, so it tries again with the small work space that slices need."""
    with suppress(MemoryError):
        return _download(series)
    with suppress(MemoryError):
        return _download_slices(series, RETRY_ROWS[0])
    return _download_slices(series, RETRY_ROWS[1])


def _download_slices(series: Column, rows: int) -> pa.Array:
    return pa.concat_arrays([_download(series[start : start + rows]) for start in range(0, len(series) or 1, rows)])


def _download(series: Column) -> pa.Array:
    array = unwrap(series).to_arrow()
    values, kind = arrow_types.elements(array), arrow_types.arrow_type(series.name)
    if series.name == dtypes.NULL:
        values = pa.nulls(len(values))
    elif values.type != pa.large_string():
        values = values.cast(kind)
    return arrow_types.with_elements(array, arrow_types.normalize(values))


def _bytes(span: Any) -> Array:
    if span is None or span.size == 0:
        return nothing("uint8")
    memory = cp.cuda.UnownedMemory(span.ptr, span.size, span)
    return cp.ndarray(span.size, "uint8", cp.cuda.MemoryPointer(memory, 0))


def _values(column: plc.Column, dtype: str) -> Array:
    if column.size() == 0:
        return nothing(dtype)
    width = cp.dtype(dtype).itemsize
    return _bytes(column.data())[column.offset() * width : (column.offset() + column.size()) * width].view(dtype)


def _offsets(column: plc.Column) -> Array:
    """Of strings or lists. A slice keeps all of its parent's, and an empty column may have none."""
    if column.size() == 0:
        return cp.zeros(1, "int64")
    child = column.child(0)
    offsets = _values(child, "int64" if child.type().id() == plc.TypeId.INT64 else "int32")
    return offsets[column.offset() : column.offset() + column.size() + 1].astype("int64", copy=False)


def _mask(valid: Array) -> tuple[Any, int]:
    return plc.transform.bools_to_mask(from_flat(Flat("bool", valid))) if len(valid) else (None, 0)
