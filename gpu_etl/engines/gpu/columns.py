"""The GPU engine's columns: CuPy arrays in Arrow's layout, and their way to and from the host.

They differ from Arrow's in two ways. Validity takes a byte a row, so that threads can write it without atomics and a
slice of it is a view. And floats are held as the integers that have their bits, because CuPy would flush a subnormal
float32 to zero: it sees floats only as float64.

Neither slicing a column nor copying it to the host allocates on the device, so both work when the device is full.
"""

from abc import ABC, abstractmethod
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, Self

import cupy as cp
import numpy as np
import pyarrow as pa
from dask.sizeof import sizeof

from gpu_etl.core import dtypes
from gpu_etl.core.caching import unlocked_property
from gpu_etl.engines import arrow_types
from gpu_etl.engines.cpu import buffers

Array = Any  # a contiguous cupy.ndarray

MOST_ELEMENTS = 2**31 - 1  # that the 32-bit offsets of Arrow's lists, and any cuDF column, can hold

_ARRAY_TYPES = {
    "bool": "uint8",
    "string": "uint8",
    "float32": "int32",
    "float64": "int64",
    "date": "int32",
    dtypes.NULL: "int8",
}


def nothing(dtype: str) -> Array:
    """Make an empty array, which stands for a buffer that a column or a kernel has no use for."""
    return cp.empty(0, dtype)


def upload(values: buffers.Array) -> Array:
    """Copy a host array to the device. `cupy.asarray` would stage it in pinned memory, which it never gives back."""
    on_device = cp.empty(values.shape, values.dtype)
    on_device.set(values)
    return on_device


def edges_of(lengths: Array) -> Array:
    """Give where each of the runs of these lengths starts, and where the last one ends."""
    return cp.concatenate([cp.zeros(1, "int64"), cp.cumsum(lengths)])


def array_type(dtype: str) -> str:
    """Name the integer type in which a column of this type keeps its values."""
    if dtypes.timestamp_parts(dtype):
        return "int64"
    return _ARRAY_TYPES.get(dtype, dtype)


@dataclass(frozen=True, eq=False)
class DeviceColumn(ABC):
    """A column on the device. `valid` is 1 for each row that is not null, and may be empty if no row is."""

    valid: Array = field(default_factory=lambda: nothing("uint8"), kw_only=True)

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def _between(self, start: int, stop: int) -> Self: ...

    @property
    @abstractmethod
    def nbytes(self) -> int: ...

    @property
    @abstractmethod
    def flattened(self) -> "FlatColumn":
        """The elements of a list column, or any other column itself."""

    @abstractmethod
    def with_elements(self, elements: "FlatColumn") -> "DeviceColumn":
        """Give values that stand for `flattened` the shape of this column."""

    @abstractmethod
    def to_arrow(self) -> pa.Array:
        """Copy the column to the host. Of a slice, only its own rows are copied."""

    @unlocked_property
    def null_count(self) -> int:
        return len(self) - int(cp.count_nonzero(self.valid)) if len(self.valid) else 0

    def valid_flags(self) -> Array:
        """Give `valid` at its full length, even if no row is null."""
        return self.valid if len(self.valid) else cp.full(len(self), 1, "uint8")

    def __getitem__(self, rows: slice) -> Self:
        start, stop, _ = rows.indices(len(self))
        if (start, stop) == (0, len(self)):
            return self
        return self._between(start, max(start, stop))

    def __reduce__(self) -> tuple[Any, ...]:
        """Dask sends a column, and spills it, by way of its Arrow form."""
        return from_arrow, (self.to_arrow(),)


@dataclass(frozen=True, eq=False)
class FlatColumn(DeviceColumn):
    """A column of numbers, times or strings.

    The `values` of strings are their bytes: string i is `values[offsets[i] : offsets[i + 1]]`, and is empty if it is
    null. A slice shares its parent's offsets, so its `values` begin with `first_byte` bytes that are not its own. They
    end with its last string.
    """

    dtype: str
    values: Array
    offsets: Array = field(default_factory=lambda: nothing("int64"))
    first_byte: int = 0

    @property
    def is_text(self) -> bool:
        return self.dtype == "string"

    def __len__(self) -> int:
        return len(self.offsets) - 1 if self.is_text else len(self.values)

    def _between(self, start: int, stop: int) -> Self:
        valid = self.valid[start:stop]
        if not self.is_text:
            return replace(self, values=self.values[start:stop], valid=valid)
        offsets = self.offsets[start : stop + 1]
        values = self.values[: int(offsets[-1])]
        return replace(self, values=values, offsets=offsets, first_byte=int(offsets[0]), valid=valid)

    def without_validity(self) -> Self:
        """Give the same column with no row marked null, for work that will not look at those that were."""
        return replace(self, valid=nothing("uint8"))

    @property
    def own_values(self) -> Array:
        """The values, without the bytes that lie before a slice of strings."""
        return self.values[self.first_byte :]

    @property
    def nbytes(self) -> int:
        return self.own_values.nbytes + self.offsets.nbytes + self.valid.nbytes

    @property
    def flattened(self) -> Self:
        return self

    def with_elements(self, elements: "FlatColumn") -> "FlatColumn":
        return elements

    def to_arrow(self) -> pa.Array:
        if self.dtype == dtypes.NULL:
            return pa.nulls(len(self))
        values = cp.asnumpy(self.own_values)
        valid = cp.asnumpy(self.valid) if len(self.valid) else None
        if self.is_text:
            offsets = cp.asnumpy(self.offsets) - self.first_byte
            return arrow_types.normalize(buffers.to_text(offsets, values, valid))
        kind = arrow_types.arrow_type(self.dtype)
        return buffers.to_array(values.view(buffers.numpy_type(kind)), kind, valid)


@dataclass(frozen=True, eq=False)
class ListColumn(DeviceColumn):
    """A column of lists, of which the null ones are empty.

    A slice has only its own elements, but shares its parent's int64 `offsets`, which start at `first_element`.
    """

    elements: FlatColumn
    offsets: Array
    first_element: int = 0

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def _between(self, start: int, stop: int) -> Self:
        offsets = self.offsets[start : stop + 1]
        first, last = int(offsets[0]), int(offsets[-1])
        elements = self.elements[first - self.first_element : last - self.first_element]
        return replace(self, elements=elements, offsets=offsets, first_element=first, valid=self.valid[start:stop])

    @property
    def edges(self) -> Array:
        """Where each list starts in `elements`, and where the last one ends."""
        return self.offsets - self.first_element if self.first_element else self.offsets

    @property
    def nbytes(self) -> int:
        return self.elements.nbytes + self.offsets.nbytes + self.valid.nbytes

    @property
    def flattened(self) -> FlatColumn:
        return self.elements

    def with_elements(self, elements: FlatColumn) -> Self:
        return replace(self, elements=elements)

    def to_arrow(self) -> pa.Array:
        require_narrow_offsets(self)
        edges = (cp.asnumpy(self.offsets) - self.first_element).astype("int32")
        is_null = pa.array(cp.asnumpy(self.valid) == 0) if len(self.valid) else None
        return pa.ListArray.from_arrays(edges, self.elements.to_arrow(), mask=is_null)


def require_narrow_offsets(column: DeviceColumn) -> None:
    """Raise OverflowError, upon which the runtime tries fewer rows, if the column is too long to leave the engine."""
    if max(len(column), len(column.flattened)) > MOST_ELEMENTS:
        raise OverflowError(f"A column has more than {MOST_ELEMENTS:,} rows or list elements.")


def from_arrow(array: pa.Array | pa.ChunkedArray) -> DeviceColumn:
    """Copy a host column to the device, making NaN null."""
    array = arrow_types.normalize(array)
    schema = arrow_types.column_schema("", array.type)
    elements = _upload_flat(arrow_types.elements(array), schema.dtype)
    if not schema.is_list:
        return elements
    edges = buffers.words(arrow_types.list_offsets(array))
    return ListColumn(elements, upload(edges), valid=_upload_validity(array))


def _upload_flat(array: pa.Array, dtype: str) -> FlatColumn:
    """Copy an array that has no lists to the device."""
    if dtype == dtypes.NULL:
        array = array.cast(array_type(dtype))
    valid = _upload_validity(array)
    if dtype != "string":
        return FlatColumn(dtype, upload(buffers.values(array).view(array_type(dtype))), valid=valid)
    offsets, data = buffers.text(_with_empty_nulls(array))
    own_bytes = data[offsets[0] : offsets[-1]]
    return FlatColumn(dtype, upload(own_bytes), upload(offsets - offsets[0]), valid=valid)


def _with_empty_nulls(strings: pa.Array) -> pa.Array:
    """Drop any bytes that lie under a null, which Arrow allows and cuDF does not."""
    if not strings.null_count:
        return strings
    lengths = np.diff(buffers.text(strings)[0])
    has_hidden_bytes = lengths[buffers.validity(strings) == 0].any()
    return strings.take(np.arange(len(strings))) if has_hidden_bytes else strings


def _upload_validity(array: pa.Array) -> Array:
    return upload(buffers.validity(array)) if array.null_count else nothing("uint8")


def null_column(dtype: str, rows: int) -> FlatColumn:
    """Make a column of nothing but nulls."""
    return from_arrow(pa.nulls(rows, arrow_types.arrow_type(dtype))).flattened


def from_words(words: Array, dtype: str, valid: Array | None = None) -> FlatColumn:
    """Make a column from integers that fit its type, or that hold the bits of a float or of a uint64."""
    held = array_type(dtype)
    values = words.astype(f"i{cp.dtype(held).itemsize}", copy=False).view(held)
    return FlatColumn(dtype, values, valid=nothing("uint8") if valid is None else valid.view("uint8"))


# Dask weighs task results to know when to spill them, and dask-cuda must know which of them take device memory.
sizeof.register(DeviceColumn, lambda column: column.nbytes)
with suppress(ImportError):  # the engine can run in the calling process without dask-cuda
    from dask_cuda.is_device_object import is_device_object

    is_device_object.register(DeviceColumn, lambda column: True)
