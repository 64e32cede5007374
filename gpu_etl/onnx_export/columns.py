"""The ONNX engine's columns."""

from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa

from gpu_etl.core.dtypes import FLOATS, NULL
from gpu_etl.engines import host_engine
from gpu_etl.engines.portable import reals
from gpu_etl.onnx_export import arrays
from gpu_etl.onnx_export.tensors import Tensor, tensor


@dataclass(frozen=True, eq=False)
class Values:
    """A column without lists. `data` is of the type that `held_as` names, and is arbitrary under a null."""

    dtype: str
    data: Tensor
    valid: Tensor


@dataclass(frozen=True, eq=False)
class Lists:
    """A column of lists. Its edges rise from 0 to the number of elements, and a null row has no elements."""

    elements: Values
    edges: Tensor
    valid: Tensor


Traced = Values | Lists


def held_as(dtype: str) -> str:
    """Name the type of the tensor that holds a column. As in the engines' kernels, numbers have 64 bits."""
    if dtype == "string":
        return dtype
    return "float64" if dtype in FLOATS else "int64"


def zero_of(dtype: str) -> Any:
    return "" if dtype == "string" else 0


def all_valid(data: Tensor) -> Tensor:
    return arrays.full(data.size, True, "bool")


def host_data(array: pa.Array) -> Any:
    """Give the values of a host column without lists in the form of `held_as`: NumPy's numbers, or Arrow's strings."""
    host = host_engine()
    dtype = host.dtype_of(array)
    if dtype == NULL:
        return host.arrays.zeros(len(array), "int64")
    if dtype == "string":
        return array.fill_null("")
    numbers = reals(host, array) if dtype in FLOATS else host.words(array)
    return host.arrays.where(host.validity(array), numbers, 0) if array.null_count else numbers


def traced(column: Any) -> Any:
    """Give a traced column as it is, and turn a host column into constants of the model."""
    if isinstance(column, Traced):
        return column
    host = host_engine()
    valid = tensor(column.is_valid().to_numpy(zero_copy_only=False))
    if not column.null_count:
        valid = arrays.full(len(column), True, "bool")
    elements, edges = host.unlisted(column)
    if edges is not None:
        return Lists(traced(elements), tensor(edges), valid)
    return Values(host.dtype_of(column), tensor(host_data(column)), valid)


def with_elements(column: Traced, elements: Values) -> Traced:
    """Put new elements into a column's lists, or in its place if it has none."""
    return replace(column, elements=elements) if isinstance(column, Lists) else elements
