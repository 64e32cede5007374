"""Calling users' functions. They see pandas with Arrow-backed dtypes, on either engine."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpu_etl.core.dtypes import FLOATS, INTEGERS, NULL, can_cast, is_supported
from gpu_etl.core.errors import DataError, RowFault
from gpu_etl.core.schema import ColumnSchema, type_label
from gpu_etl.engines import host_engine
from gpu_etl.engines.arrow_types import arrow_type, column_schema, elements, normalize
from gpu_etl.engines.base import Frame
from gpu_etl.engines.steps import Cast, StepFault


def to_pandas(table: pa.Table) -> Any:
    """Convert a table to pandas, with Arrow-backed dtypes."""
    import pandas as pd

    return table.to_pandas(types_mapper=pd.ArrowDtype)


def from_series(series: Any) -> Any:
    """Convert a pandas series, or any sequence, to Arrow, with NaN as null."""
    try:
        return pa.array(series, from_pandas=True)
    except OverflowError:  # Python integers at or above 2 ** 63
        return pa.array(series, pa.uint64(), from_pandas=True)


def one_value(value: object, dtype: str) -> pa.Array:
    return pa.array([value], arrow_type(dtype))


def made_up(column: ColumnSchema, rows: int) -> pa.Array:
    """Make up values of a column's type that few functions refuse: 1, 2 and 3 in turn, as days if they are times."""
    kind = arrow_type(column.dtype)
    numbers = np.arange(rows) * 3 // max(1, rows) + 1
    if pa.types.is_temporal(kind):
        values = pa.array(numbers, pa.int32()).cast(pa.date32()).cast(kind)
    else:
        values = pa.array(numbers).cast(kind)
    return pa.ListArray.from_arrays(pa.array(range(rows + 1), pa.int32()), values) if column.is_list else values


def _to_numpy_pandas(table: pa.Table) -> Any:
    """Convert a table to pandas with NumPy's dtypes, as NVTabular's functions saw it.

    Integers with nulls that float64 would round get a nullable dtype instead.
    """
    frame = table.to_pandas()
    for name, column in zip(table.column_names, table.columns, strict=True):
        if pa.types.is_integer(column.type) and column.null_count and (frame[name].abs() >= 2**53).any():
            frame[name] = to_pandas(table.select([name]))[name].convert_dtypes()
    return frame


def _call(owner: str, function: Callable[[Any], Any], table: pa.Table) -> Any:
    """Call a user's function on a table as pandas, and report its failure as a DataError.

    pandas lacks some operations on Arrow-backed dtypes, such as `%`, so a function that fails is tried again on
    NumPy's.
    """
    for frame_of in to_pandas, _to_numpy_pandas:
        try:
            return function(frame_of(table))
        except MemoryError:
            raise
        except Exception as error:
            failure = error
    raise DataError(f"{owner} raised {type(failure).__name__}: {failure}") from failure


def _to_column(owner: str, result: Any, rows: int) -> pa.Array:
    """Check that what a user's function gave is a column of so many rows, and convert it to Arrow."""
    if isinstance(result, str | Mapping) or getattr(result, "ndim", 1) != 1 or not hasattr(result, "__len__"):
        raise DataError(f"{owner} gave a {type(result).__name__}, and must give a column: a value for each row.")
    if len(result) != rows:
        raise DataError(f"{owner} gave {len(result):,} values for {rows:,} rows. To drop rows, use a Filter.")
    if hasattr(result, "sort_index") and not result.index.is_monotonic_increasing:  # as pandas would align it
        aligned = result.sort_index()
        result = aligned if np.array_equal(aligned.index, np.arange(rows)) else result
    try:
        array = result if isinstance(result, pa.Array | pa.ChunkedArray) else from_series(result)
    except (pa.ArrowException, OverflowError, TypeError) as error:
        raise DataError(f"{owner} gave values that are not of one type ({error}).") from None
    found = column_schema("", array.type)
    if not (is_supported(found.dtype) or found.dtype == NULL):
        raise DataError(
            f"{owner} gave {type_label(found)}, and must give numbers, text, times, or lists of one of those."
        )
    return normalize(array)


@dataclass(frozen=True)
class Applied:
    """A function from a frame with the columns `names` to columns by name. Results are cast to `expected`."""

    owner: str
    function: Callable[[Any], Any]
    names: Sequence[str]
    expected: Sequence[ColumnSchema] = ()

    def found(self, *columns: pa.Array) -> Frame:
        """Call the function, and give its columns in the types that it chose."""
        result = _call(self.owner, self.function, pa.table(list(columns), names=list(self.names)))
        if not (isinstance(result, Mapping) or hasattr(result, "columns")):
            raise DataError(f"{self.owner} gave a {type(result).__name__}, and must give a frame or a dict of columns.")
        return {str(name): _to_column(self.owner, values, len(columns[0])) for name, values in result.items()}

    def __call__(self, *columns: pa.Array) -> Frame:
        found = self.found(*columns) if len(columns[0]) else {c.name: pa.nulls(0) for c in self.expected}
        return {column.name: self._as_expected(found.get(column.name), column) for column in self.expected}

    def _as_expected(self, array: pa.Array | None, expected: ColumnSchema) -> pa.Array:
        """Cast one of the function's columns to its expected type, and refuse any loss."""
        if array is None:
            raise DataError(f"{self.owner} gave no column {expected.name}, as it did at first.")
        if array.null_count == len(array):
            return pa.nulls(len(array), arrow_type(expected.dtype, expected.is_list))
        given = column_schema("", array.type)
        fix = "Declare its `dtype`, or have it give one type for all rows."
        if given.is_list != expected.is_list or not can_cast(given.dtype, expected.dtype):
            raise DataError(
                f"{self.owner} gave {type_label(given)} for {expected.name}, not {type_label(expected)}. {fix}"
            )
        is_float_for_integer = given.dtype in FLOATS and expected.dtype in INTEGERS
        if is_float_for_integer and (pc.max(pc.abs(elements(array))).as_py() or 0) >= 2**53:
            raise DataError(
                f"{self.owner} gave floats too large to be exact for {expected.name}, which holds integers. "
                "pandas makes floats of integers beside a null: avoid that, or use Expression or JoinExternal."
            )
        try:
            return host_engine().apply_steps(array, given.dtype, [Cast(expected.dtype)])[0]
        except StepFault as fault:
            before = f"{self.owner} gave {fault.value!r} for column {expected.name}"
            raise RowFault(fault.row, before, f", which {expected.dtype} cannot hold.\n{fix}") from None


def passing_mask(function: Callable[[Any], Any], frame: Any) -> dict[str, Any]:
    """Give a Filter's function the shape that a trial needs: one column, `passes`, with a value for each row."""
    result = function(frame)
    if not hasattr(result, "columns"):
        return {"passes": result}
    shared = [name for name in frame.columns if name in result.columns]
    if not result[shared].equals(frame.loc[result.index, shared]):
        # The trial then proves nothing, and `passing_rows` names this fault.
        raise ValueError("the frame's values or its index have changed")
    return {"passes": frame.index.isin(result.index)}


def passing_rows(function: Callable[[Any], Any], names: Sequence[str], *columns: pa.Array) -> pa.Array:
    """Give the ids of the rows that pass a Filter's function, which gives either a mask or those rows."""
    owner = "Filter's function"
    table = pa.table(list(columns), names=list(names))
    result = _call(owner, function, table)
    if not hasattr(result, "columns"):
        mask = _to_column(owner, result, len(table))
        if mask.type not in (pa.bool_(), pa.null()):
            raise DataError(f"{owner} gave {mask.type} values, and must give true or false, or the rows that pass.")
        return _true_rows(mask.cast(pa.bool_()))
    rows = result.index.to_numpy()
    shared = [name for name in names if name in result.columns]
    is_index = rows.dtype.kind == "i" and np.isin(rows, np.arange(len(table))).all()
    forms = (form(table.select(shared)).take(rows) for form in (to_pandas, _to_numpy_pandas))
    if not (is_index and any(map(result[shared].equals, forms))):
        raise DataError(f"{owner} changed the frame's values or its index. Have it give a mask of the rows to keep.")
    return pa.array(np.unique(rows), pa.int64())


def _true_rows(mask: pa.Array) -> pa.Array:
    """Give the ids of the rows in which a mask is true, and not false or null."""
    return pa.array(np.flatnonzero(mask.fill_null(False).to_numpy(zero_copy_only=False)))
