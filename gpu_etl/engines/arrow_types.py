"""Our type names and Arrow's types. Arrow is the host format that all engines share."""

from collections.abc import Callable
from functools import cache

import pyarrow as pa
import pyarrow.compute as pc

from gpu_etl.core import dtypes
from gpu_etl.core.schema import ColumnSchema, Schema

_LISTS = pa.ListType, pa.LargeListType, pa.FixedSizeListType
_ALWAYS_NORMAL = pa.IntegerArray, pa.StringArray
_NARROW_BYTES = 2**31
_INT64_DIGITS = 18


@cache
def arrow_type(dtype: str, is_list: bool = False) -> pa.DataType:
    """Give the Arrow type that holds one of our types in memory."""
    if is_list:
        return pa.list_(arrow_type(dtype))
    if parts := dtypes.timestamp_parts(dtype):
        return pa.timestamp(*parts)
    return pa.date32() if dtype == "date" else pa.type_for_alias(dtypes.in_memory(dtype))


def arrow_schema(schema: Schema) -> pa.Schema:
    return pa.schema([(column.name, arrow_type(column.dtype, column.is_list)) for column in schema])


def column_schema(name: str, kind: pa.DataType) -> ColumnSchema:
    """Describe an Arrow column by our types. A type that we cannot hold keeps Arrow's name for it."""
    is_list = is_list_type(kind)
    return ColumnSchema(name, _dtype(kind.value_type if is_list else kind), is_list=is_list)


def is_list_type(kind: pa.DataType) -> bool:
    return isinstance(kind, _LISTS)


def _dtype(kind: pa.DataType) -> str:
    """Give our name for an Arrow type. All encodings of one kind of value share a name."""
    if pa.types.is_dictionary(kind):
        return _dtype(kind.value_type)
    if is_list_type(kind):
        return f"list<{_dtype(kind.value_type)}>"
    if pa.types.is_decimal(kind):
        return "int64" if kind.scale == 0 and kind.precision <= _INT64_DIGITS else "float64"
    if pa.types.is_floating(kind):
        return "float64" if kind == pa.float64() else "float32"
    if kind in (pa.string(), pa.large_string(), pa.string_view(), pa.binary(), pa.large_binary(), pa.binary_view()):
        return "string"
    return "date" if pa.types.is_date(kind) else str(kind)


def normalize(array: pa.Array | pa.ChunkedArray) -> pa.Array:
    """Give one contiguous array, of the type that `column_schema` names, with NaN made null."""
    if isinstance(array, _ALWAYS_NORMAL):
        return array
    if pa.types.is_dictionary(array.type) and array.type.value_type == pa.string_view():  # Arrow cannot decode these
        array = array.cast(pa.dictionary(array.type.index_type, pa.string()))
    if isinstance(array, pa.ChunkedArray):
        if pa.types.is_dictionary(array.type):
            array = array.cast(array.type.value_type)
        array = array.chunk(0) if array.num_chunks == 1 else array.combine_chunks()
    if isinstance(array, _ALWAYS_NORMAL):
        return array
    if is_list_type(array.type):
        return with_elements(array, normalize(array.flatten()))
    if pa.types.is_dictionary(array.type):
        array = array.dictionary_decode()
    if array.type in (pa.large_string(), pa.large_binary()):
        return _narrow_text(array)
    kind = arrow_type(_dtype(array.type))
    if pa.types.is_decimal(array.type) and kind == pa.float64():  # Arrow's own cast may be off in the last bit
        array = array.cast(pa.string())
    if array.type != kind:
        array = array.cast(kind)
    if pa.types.is_floating(kind):
        is_nan = pc.is_nan(array)
        if pc.any(is_nan).as_py():
            array = pc.if_else(is_nan, None, array)
    return array


def _narrow_text(array: pa.Array) -> pa.Array:
    """Give strings 32-bit offsets, unless they have more text than those can reach, as a vocabulary may."""
    if array.nbytes >= _NARROW_BYTES:
        return array.cast(pa.large_string())
    if array.get_total_buffer_size() >= _NARROW_BYTES:
        # A slice keeps its parent's offsets, which Arrow's cast would refuse. A copy counts them from zero.
        array = pa.concat_arrays([array])
    return array.cast(pa.string())


def elements(array: pa.Array) -> pa.Array:
    """Give the elements of an array's lists, or the array itself if it has no lists."""
    return array.flatten() if is_list_type(array.type) else array


def list_offsets(array: pa.Array) -> pa.Array:
    """Give the offset in `elements(array)` at which each list starts, and then where the last one ends."""
    if isinstance(array, pa.ListArray | pa.LargeListArray) and len(array) and not array.null_count:
        return pc.subtract(array.offsets, array.offsets[0]).cast(pa.int32())
    lengths = pc.list_value_length(array).fill_null(0).cast(pa.int32())
    return pa.concat_arrays([pa.array([0], pa.int32()), pc.cumulative_sum_checked(lengths)])


def with_elements(array: pa.Array, values: pa.Array) -> pa.Array:
    """Put `values`, which stand for `elements(array)`, into the lists of `array`, if it has any."""
    if not is_list_type(array.type):
        return values
    return pa.ListArray.from_arrays(list_offsets(array), values, mask=array.is_null() if array.null_count else None)


def row_of_element(array: pa.Array, element: int) -> int:
    """Give the row that holds this offset of `elements(array)`."""
    if not is_list_type(array.type):
        return element
    return pc.sum(pc.less_equal(list_offsets(array), element)).as_py() - 1


def first_refused(array: pa.Array, convert: Callable[[pa.Array], object]) -> int:
    """Find the first value for which `convert` raises ArrowInvalid, in an array that has one."""
    low, high = 0, len(array)
    while high - low > 1:
        middle = (low + high) // 2
        try:
            convert(array[low:middle])
            low = middle
        except pa.ArrowInvalid:
            high = middle
    return low
