"""libcudf's columns, in its own layout."""

from enum import Enum
from itertools import pairwise

import numpy as np
import pyarrow as pa

from tests.stand_in.cupy import ndarray
from tests.stand_in.device import RUBBISH, device

_NUMBERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)] + ["float32", "float64"]
_UNITS = {"SECONDS": "s", "MILLISECONDS": "ms", "MICROSECONDS": "us", "NANOSECONDS": "ns"}
_FIXED_WIDTH = {
    **{name.upper(): pa.type_for_alias(name) for name in _NUMBERS},
    **{f"TIMESTAMP_{name}": pa.timestamp(unit) for name, unit in _UNITS.items()},
    "TIMESTAMP_DAYS": pa.date32(),
    "DURATION_SECONDS": pa.duration("s"),
    "BOOL8": pa.bool_(),
}
TypeId = Enum("TypeId", [*_FIXED_WIDTH, "STRING", "LIST"], module=__name__)
ARROW = {TypeId[name]: kind for name, kind in _FIXED_WIDTH.items()}


class DataType:
    def __init__(self, id):
        assert isinstance(id, TypeId)
        self._id = id

    def id(self):
        return self._id


class gpumemoryview:
    def __init__(self, obj):
        assert isinstance(obj, ndarray) and obj._memory.flags.c_contiguous
        self._memory = obj._memory.view(np.uint8)

    @property
    def ptr(self):
        return self._memory.ctypes.data

    @property
    def size(self):
        return self._memory.nbytes


def span(values):
    view = object.__new__(gpumemoryview)
    view._memory = device.upload(values).view(np.uint8)
    return view


def mask_of(valid):
    return span(np.packbits(valid, bitorder="little")), int(len(valid) - np.count_nonzero(valid))


class Column:
    def __init__(self, data_type, size, data, mask, null_count, offset, children):
        self._type, self._size, self._data, self._mask = data_type, size, data, mask
        self._nulls, self._offset, self._children = null_count, offset, list(children)
        assert all(isinstance(child, Column) for child in self._children)
        if data_type.id() == TypeId.LIST:
            assert self._children[0].type().id() == TypeId.INT32

    def type(self):
        return self._type

    def size(self):
        return self._size

    def offset(self):
        return self._offset

    def null_count(self):
        return self._nulls

    def data(self):
        return self._data

    def null_mask(self):
        return self._mask

    def children(self):
        return self._children

    def child(self, index):
        return self._children[index]

    def list_view(self):
        assert self._type.id() == TypeId.LIST
        return ListsColumnView(self)

    def _valid(self):
        if self._mask is None:
            assert self._nulls == 0, "the mask is on the host"
            return np.ones(self._size, bool)
        return np.unpackbits(self._mask._memory, bitorder="little")[self._offset : self._offset + self._size] != 0

    def _edges(self):
        return arrow_of(self._children[0]).to_numpy()[self._offset : self._offset + self._size + 1]

    def _sliced(self, start, stop):
        nulls = int(np.count_nonzero(~self._valid()[start:stop]))
        return Column(self._type, stop - start, self._data, self._mask, nulls, self._offset + start, self._children)


class ListsColumnView:
    def __init__(self, column):
        self._column = column

    def child(self):
        return self._column.child(1)

    def get_sliced_child(self):
        edges = self._column._edges() if self._column.size() else [0]
        return self._column.child(1)._sliced(int(edges[0]), int(edges[-1]))


class Table:
    def __init__(self, columns):
        assert len({column.size() for column in columns}) == 1
        self._columns = tuple(columns)

    def columns(self):
        return self._columns


def column_of(array):
    """NaN is kept, and rubbish lies under the nulls."""
    array = pa.concat_arrays(array.chunks or [pa.array([], array.type)]) if hasattr(array, "chunks") else array
    array = array.dictionary_decode() if pa.types.is_dictionary(array.type) else array
    valid = array.is_valid().to_numpy(zero_copy_only=False)
    mask = mask_of(valid) if array.null_count else (None, 0)
    if hasattr(array.type, "value_type"):
        lengths = array.cast(pa.list_(array.type.value_type)).value_lengths().fill_null(0).to_numpy()
        children = [column_of(pa.array(np.cumsum([0, *lengths]), pa.int32())), column_of(array.flatten())]
        return Column(DataType(TypeId.LIST), len(array), None, *mask, 0, children)
    if array.type in (pa.string(), pa.large_string(), pa.string_view()):
        texts = [text or b"" for text in array.cast(pa.large_string()).cast(pa.large_binary()).to_pylist()]
        edges = pa.array(
            np.cumsum([0, *map(len, texts)]), pa.int64() if array.type == pa.large_string() else pa.int32()
        )
        data = span(np.frombuffer(b"".join(texts), np.uint8))
        return Column(DataType(TypeId.STRING), len(array), data, *mask, 0, [column_of(edges)] if texts else [])
    array = array.view(pa.timestamp(array.type.unit)) if pa.types.is_timestamp(array.type) else array
    [kind] = [kind for kind, arrow in ARROW.items() if arrow == array.type]
    array = array.view(_stored(array.type))
    values = np.array(array.fill_null(pa.scalar(0).cast(array.type)).to_numpy(zero_copy_only=False))
    values.view(np.uint8).reshape(len(values), values.itemsize)[~valid] = 1 if kind == TypeId.BOOL8 else RUBBISH
    return Column(DataType(kind), len(array), span(values), *mask, 0, [])


def arrow_of(column):
    kind, nulls = column.type().id(), ~column._valid()
    assert np.count_nonzero(nulls) == column.null_count()
    if kind == TypeId.LIST:
        edges = column._edges() if column.size() else np.zeros(1, np.int32)
        return pa.ListArray.from_arrays(edges.copy(), arrow_of(column.child(1)), mask=pa.array(nulls))
    if kind == TypeId.STRING:
        if not column.size():
            return pa.array([], pa.string())
        edges, data = column._edges().tolist(), column.data()._memory.tobytes()
        texts = [data[start:stop] for start, stop in pairwise(edges)]
        assert not any(text for text, is_null in zip(texts, nulls, strict=True) if is_null), "a null has bytes"
        large = column.child(0).type().id() == TypeId.INT64
        return pa.array(texts, pa.large_binary(), mask=nulls).cast(pa.large_string() if large else pa.string())
    held = np.uint8 if kind == TypeId.BOOL8 else _stored(ARROW[kind]).to_pandas_dtype()
    values = column.data()._memory.view(held)[column.offset() : column.offset() + column.size()].copy()
    return pa.array(values != 0 if kind == TypeId.BOOL8 else values, mask=nulls).view(ARROW[kind])


def _stored(kind):
    return pa.type_for_alias(f"int{kind.bit_width}") if pa.types.is_temporal(kind) else kind


def size_of(column):
    own = sum(buffer.size for buffer in (column.data(), column.null_mask()) if buffer is not None)
    return own + sum(map(size_of, column.children()))
