"""The columns of a request: from lists, NumPy or Arrow into the engine's columns, and back into NumPy."""

from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from gpu_etl.core.dtypes import HEX, NULL
from gpu_etl.core.errors import DataError
from gpu_etl.core.schema import ColumnSchema, Schema
from gpu_etl.engines.arrow_types import arrow_type, column_schema, elements, is_list_type, list_offsets
from gpu_etl.engines.base import Frame
from gpu_etl.engines.cpu import buffers
from gpu_etl.engines.cpu.buffers import Array
from gpu_etl.engines.host.functions import from_series
from gpu_etl.ops.lists import VALUE_COUNT

_ARROW_ARRAYS = pa.Array, pa.ChunkedArray
_CONVERSION_ERRORS = pa.ArrowException, OverflowError, TypeError


def to_frame(columns: Mapping[str, Any], inputs: Schema) -> Frame:
    """Make Arrow arrays of one length from the columns that the workflow has. A single value stands for every row."""
    frame = {}
    single = []
    for fitted in inputs:
        if fitted.name not in columns:
            continue
        values = columns[fitted.name]
        if _is_single(fitted, values):
            single.append(fitted.name)
            frame[fitted.name] = to_array(fitted, _as_one_row(values))
        else:
            frame[fitted.name] = to_array(fitted, values)
    if not single:
        _count_rows(frame)
        return frame
    whole = {name: array for name, array in frame.items() if name not in single}
    unused = {name: values for name, values in columns.items() if name not in frame and _is_sequence(values)}
    first_row_again = buffers.to_array(np.zeros(_count_rows(whole or unused), np.int64), pa.int64())
    return frame | {name: frame[name].take(first_row_again) for name in single}


def _count_rows(columns: Mapping[str, Any]) -> int:
    """Give the one length of some columns, or 1 if there are none."""
    by_length = {len(values): name for name, values in columns.items()}
    if len(by_length) > 1:
        (first_rows, first), (second_rows, second), *_ = by_length.items()
        raise DataError(
            f"Column {first} has {first_rows:,} values, and column {second} has {second_rows:,}. "
            "Give each a value for every row, or a single value that is in no list."
        )
    return next(iter(by_length), 1)


def _is_single(fitted: ColumnSchema, values: Any) -> bool:
    """Tell whether this is one row's value. For a column of lists, that is a list which holds no lists."""
    if isinstance(values, _ARROW_ARRAYS):
        return fitted.is_list and not is_list_type(values.type) and values.type != pa.null()
    if not _is_sequence(values):
        return True
    if not fitted.is_list:
        return False
    if not len(values):
        return True
    try:
        kind = _as_arrow(values).type
    except _CONVERSION_ERRORS:  # `to_array` will say what is wrong
        return False
    return not is_list_type(kind) and kind != pa.null()


def _is_sequence(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.ndim > 0
    return hasattr(value, "__len__") and not isinstance(value, str | bytes | Mapping | pa.Scalar)


def _as_one_row(value: Any) -> Any:
    """Make a column of one row from a single value, or from a single list."""
    if _is_sequence(value):
        items = _as_arrow(value)
        return pa.ListArray.from_arrays([0, len(items)], items)
    if value is np.ma.masked:
        return [None]
    return np.reshape(value, 1) if isinstance(value, np.ndarray | np.generic) else [value]


def to_array(fitted: ColumnSchema, values: Any) -> pa.Array:
    """Turn one column's values into an Arrow array, and refuse a form that the fitted column did not have."""
    try:
        array = _as_arrow(values)
    except _CONVERSION_ERRORS as error:
        raise DataError(f"Column {fitted.name} of the given rows does not have one type ({error}).") from None
    if fitted.dtype != HEX and array.type == arrow_type(fitted.dtype, fitted.is_list):
        return array
    found = column_schema("", array.type)
    if not found.is_list and array.null_count == len(array):
        return pa.nulls(len(array), arrow_type(fitted.dtype, fitted.is_list))
    if found.is_list != fitted.is_list or (fitted.dtype == HEX and found.dtype not in ("string", NULL)):
        wanted = "hex text" if fitted.dtype == HEX else "one value"
        if fitted.is_list and not found.is_list:
            wanted = "a list"
        raise DataError(f"Column {fitted.name} holds {array.drop_null()[0].as_py()!r:.80}, and was fitted on {wanted}.")
    return array


def _as_arrow(values: Any) -> pa.Array:
    """Convert any sequence. The rows of a matrix become lists, and masked values and NaN become null."""
    if isinstance(values, pa.Array):
        return values
    if isinstance(values, pa.ChunkedArray):
        return values.combine_chunks()
    if isinstance(values, np.ndarray) and values.ndim == 2:
        rows, width = values.shape
        return pa.ListArray.from_arrays(np.arange(rows + 1) * width, _as_arrow(values.ravel()))
    if isinstance(values, np.ndarray) and values.dtype.kind in "UST":  # Arrow would cut such text at a NUL
        values = values.astype(object)
    array = from_series(values)
    return array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array


def to_numpy(array: pa.Array, schema: ColumnSchema) -> Array:
    """Give an output column as an array of the caller's own, which is a masked one if it has nulls.

    Lists that are padded to one length make a matrix. Any others make an array of arrays.
    """
    values = _flat_values(elements(array) if schema.is_list else array, schema.dtype)
    if not schema.is_list:
        return values
    edges = buffers.values(list_offsets(array))
    if not schema.is_ragged:
        length = schema.properties[VALUE_COUNT]["max"]
        if np.all(np.diff(edges) == length):
            return values.reshape(len(array), length)
    lists = np.empty(len(array), object)
    for row, (start, stop) in enumerate(pairwise(edges.tolist())):
        lists[row] = values[start:stop]
    return _masked(lists, array)


def _flat_values(array: pa.Array, dtype: str) -> Array:
    if isinstance(array, pa.IntegerArray | pa.FloatingPointArray):
        return _masked(buffers.values(array).copy(), array)
    filled = array.fill_null(False) if dtype == "bool" else array
    return _masked(filled.to_numpy(zero_copy_only=False, writable=True), array)


def _masked(values: Array, array: pa.Array) -> Array:
    """Mask the nulls. Numbers get zero under the mask, since some libraries take the data and drop the mask."""
    if not array.null_count:
        return values
    is_null = ~buffers.present(array)
    if values.dtype.kind in "iuf":
        values[is_null] = 0
    return np.ma.MaskedArray(values, is_null)
