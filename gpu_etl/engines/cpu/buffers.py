"""Arrow arrays as the NumPy arrays that kernels take, and back, without copies.

Inputs are always read-only views: numba would compile a kernel again for a writable one.
"""

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike, NDArray

Array = NDArray[Any]

_POOLED = 1 << 15  # arrays of at least so many elements come from Arrow's pool
_BYTE, _INT32, _INT64 = np.dtype(np.uint8), np.dtype(np.int32), np.dtype(np.int64)
_BOOLEAN = pa.bool_().id
_NUMPY_TYPES: dict[int, np.dtype[Any]] = {}


def frozen(array: Array) -> Array:
    """Give a read-only view of an array."""
    view = array.view()
    view.setflags(write=False)
    return view


def allocate(length: int, dtype: DTypeLike) -> Array:
    """Allocate uninitialized memory from Arrow's pool, which reuses pages where NumPy would fault in new ones."""
    if length < _POOLED:  # the pool lets go of the GIL, and winning it back costs more than a few pages
        return np.empty(length, dtype)
    return np.frombuffer(pa.allocate_buffer(length * np.dtype(dtype).itemsize), dtype)


def zeros(length: int, dtype: DTypeLike) -> Array:
    """Allocate a table, and write its zeros now.

    A fresh page that is read before it is written faults twice, and interrupts every other thread.
    """
    array = np.empty(length, dtype)
    array.view(np.uint8).fill(0)
    return array


def _sealed(array: Array) -> Array:
    """Make an array that nothing else holds read-only."""
    array.setflags(write=False)
    return array


def byte_view(buffer: Any) -> Array:
    """View any buffer as read-only bytes. None gives no bytes."""
    return _sealed(np.frombuffer(b"" if buffer is None else buffer, _BYTE))


_NO_BYTES = byte_view(None)


def is_text(array: pa.Array) -> bool:
    return isinstance(array, pa.StringArray | pa.LargeStringArray)


def _bits(buffer: pa.Buffer, array: pa.Array) -> Array:
    """Unpack the bits of an Arrow bitmap that belong to this array, a byte for each."""
    first_byte, skip = divmod(array.offset, 8)
    bits = np.unpackbits(np.frombuffer(buffer, _BYTE, -1, first_byte), count=skip + len(array), bitorder="little")
    return _sealed(bits[skip:] if skip else bits)


def validity(array: pa.Array) -> Array:
    """Give a byte for each value, 0 where it is null; or no bytes at all if none is."""
    return _bits(array.buffers()[0], array) if array.null_count else _NO_BYTES


def present(array: pa.Array) -> Array:
    """Give a boolean for each value, true where it is not null."""
    return validity(array).view(np.bool_) if array.null_count else np.ones(len(array), np.bool_)


def numpy_type(kind: pa.DataType) -> np.dtype[Any]:
    """Give the NumPy type of an Arrow type's values. Times are integers, and booleans are bytes."""
    if kind.id not in _NUMPY_TYPES:
        letter = "f" if pa.types.is_floating(kind) else "u" if pa.types.is_unsigned_integer(kind) else "i"
        _NUMPY_TYPES[kind.id] = np.dtype(np.uint8 if pa.types.is_boolean(kind) else f"{letter}{kind.byte_width}")
    return _NUMPY_TYPES[kind.id]


def values(array: pa.Array) -> Array:
    """View the values of a column of fixed width. What lies under a null is arbitrary."""
    dtype = numpy_type(array.type)
    data = array.buffers()[1]
    if len(array) == 0:
        return frozen(np.empty(0, dtype))
    if isinstance(array, pa.BooleanArray):
        return _bits(data, array)
    return _sealed(np.frombuffer(data, dtype, len(array), array.offset * dtype.itemsize))


def widened(numbers: Array, dtype: DTypeLike) -> Array:
    """Convert numbers to another type, with no check, and no copy if they have it already."""
    if numbers.dtype == dtype:
        return frozen(numbers)
    if len(numbers) < _POOLED and numbers.dtype.kind != "f":
        return _sealed(numbers.astype(dtype))
    wide = allocate(len(numbers), dtype)
    with np.errstate(invalid="ignore"):  # a signalling NaN may lie under a null
        np.copyto(wide, numbers, casting="unsafe")
    return _sealed(wide)


def words(array: pa.Array) -> Array:
    """Give each value as an int64: an integer widened (a uint64 as its bits), a float as its float64's bits."""
    numbers = values(array)
    if numbers.dtype.kind == "f":
        numbers = widened(numbers, np.float64)
    return numbers.view(np.int64) if numbers.itemsize == 8 else widened(numbers, np.int64)


def narrow_words(array: pa.Array) -> Array:
    """Give `words`, but leave an int32 as it is, for kernels that widen it themselves."""
    return values(array) if array.type == pa.int32() else words(array)


def text(array: pa.Array) -> tuple[Array, Array]:
    """Give the int64 offsets and the bytes of a string column."""
    _, offsets, data = array.buffers()
    if len(array) == 0:
        return frozen(np.zeros(1, np.int64)), byte_view(None)
    dtype = _INT64 if isinstance(array, pa.LargeStringArray) else _INT32
    edges = np.frombuffer(offsets, dtype, len(array) + 1, array.offset * dtype.itemsize)
    return widened(edges, _INT64), byte_view(data)


def _bitmap(flags: Array | None) -> pa.Buffer | None:
    """Pack validity flags as Arrow's bitmap, or give None if no value is null."""
    return None if flags is None or flags.all() else pa.py_buffer(np.packbits(flags, bitorder="little"))


def to_array(numbers: Array, kind: pa.DataType, valid: Array | None = None) -> pa.Array:
    """Make a column of type `kind`, from numbers that fit it or from a uint64's bits."""
    dtype = numpy_type(kind)
    if kind.id == _BOOLEAN:
        data = np.packbits(numbers != 0, bitorder="little")
    elif numbers.dtype == dtype or ("f" not in (numbers.dtype.kind, dtype.kind) and numbers.itemsize == dtype.itemsize):
        data = numbers
    else:
        data = widened(numbers, dtype)
    return pa.Array.from_buffers(kind, len(numbers), [_bitmap(valid), pa.py_buffer(data)])


def to_text(offsets: Array, data: Array, valid: Array | None = None) -> pa.Array:
    """Make a large_string column from int64 offsets and bytes, which are not checked for UTF-8."""
    buffers = [_bitmap(valid), pa.py_buffer(offsets), pa.py_buffer(data)]
    return pa.Array.from_buffers(pa.large_string(), len(offsets) - 1, buffers)
