"""Nested Arrow data as flat columns. `geo.city` names a field of a struct, or a key of a map, at any depth.

A field of a list of structs is a list. A null parent gives null.
"""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from gpu_etl.core.schema import ColumnSchema, Schema
from gpu_etl.engines.arrow_types import column_schema, is_list_type, with_elements

WIDE_INTEGER = "whole decimal"  # as a stored type; its values come as text
EXACT_DIGITS = 15  # float64 keeps any two decimals of so many digits apart


class Hop(NamedTuple):
    """One step down into nested data: to a field, or to the value of a map's key."""

    name: str
    is_key: bool = False


class Field(NamedTuple):
    """A column, or a part of one."""

    path: tuple[Hop, ...]
    type: pa.DataType  # of what the path leads to, within a list for each that it passes

    @property
    def name(self) -> str:
        return ".".join(hop.name for hop in self.path)

    @property
    def schema(self) -> ColumnSchema:
        return column_schema(self.name, self.type)

    @property
    def decimal_digits(self) -> int:
        """The precision of a decimal that is read as float64, and else 0."""
        kind = without_lists(self.type)
        return kind.precision if pa.types.is_decimal(kind) and self.schema.dtype == "float64" else 0

    @property
    def is_wide_integer(self) -> bool:
        """Whether it is a decimal with no fraction and more digits than int64 is sure to hold, as ids often are."""
        return bool(self.decimal_digits) and without_lists(self.type).scale == 0

    @property
    def taken_dtype(self) -> str:
        """The type that `take` gives. A decimal that int64 may not hold comes as text, so that no digit is lost."""
        if self.is_wide_integer:
            return WIDE_INTEGER
        return "string" if self.decimal_digits else self.schema.dtype

    def take(self, column: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
        """Take its values from the top-level column that it is a part of."""
        if len(self.path) == 1 and not self.decimal_digits:
            return column
        whole = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
        return _descend(whole, self.path[1:], as_text=bool(self.decimal_digits))


def without_lists(kind: pa.DataType) -> pa.DataType:
    """Give the type of the innermost elements of any lists."""
    return without_lists(kind.value_type) if is_list_type(kind) else kind


def _within_lists(outer: pa.DataType, inner: pa.DataType) -> pa.DataType:
    """Put a type in as many lists as another is in."""
    return pa.list_(_within_lists(outer.value_type, inner)) if is_list_type(outer) else inner


def _descend(array: pa.Array, path: Sequence[Hop], as_text: bool) -> pa.Array:
    if is_list_type(array.type):
        return with_elements(array, _descend(array.flatten(), path, as_text))
    if not path:
        return array.cast(pa.string()) if as_text else array
    hop, *rest = path
    if hop.is_key:
        return _descend(pc.map_lookup(array, pa.scalar(hop.name).cast(array.type.key_type), "last"), rest, as_text)
    return _descend(array.flatten()[array.type.get_field_index(hop.name)], rest, as_text)


def _leaves(parent: Field) -> Iterator[Field]:
    """Yield a field itself, or else all the fields within it. A map is not opened, since its type names no key."""
    inner = without_lists(parent.type)
    if not (pa.types.is_struct(inner) and inner.num_fields):
        yield parent
        return
    for child in inner:
        yield from _leaves(Field((*parent.path, Hop(child.name)), _within_lists(parent.type, child.type)))


def _count_leaves(kind: pa.DataType) -> int:
    """Count the columns that Parquet stores a type in."""
    return sum(_count_leaves(kind.field(index).type) for index in range(kind.num_fields)) or 1


def _is_key_of(kind: pa.MapType, text: str) -> bool:
    is_number = text.removeprefix("-").isdecimal()
    return column_schema("", kind.key_type).dtype == "string" or (pa.types.is_integer(kind.key_type) and is_number)


class StoredFields:
    """The flat columns of an Arrow schema. A column whose own name has a dot hides a field that is spelt the same."""

    def __init__(self, stored: pa.Schema) -> None:
        self.stored = stored
        self._fields: dict[str, Field] = {}
        for column in stored:
            for field in _leaves(Field((Hop(column.name),), column.type)):
                if field.name not in self._fields or len(field.path) == 1:
                    self._fields[field.name] = field

    @cached_property
    def schema(self) -> Schema:
        return Schema(field.schema for field in self._fields.values())

    def find(self, name: str) -> Field | None:
        """Find a column, a field, or a key of a map, which may have fields and keys of its own."""
        if name in self._fields:
            return self._fields[name]
        for parent in self._fields.values():
            kind = without_lists(parent.type)
            is_within = pa.types.is_map(kind) and name.startswith(f"{parent.name}.")
            if is_within and (found := self._find_in_map(parent, kind, name.removeprefix(f"{parent.name}."))):
                return found
        return None

    @staticmethod
    def _find_in_map(parent: Field, kind: pa.MapType, rest: str) -> Field | None:
        """Take the shortest start of `rest` for the key that lets the remainder name a part of the map's values."""
        words = rest.split(".")
        for key in (".".join(words[:count]) for count in range(1, len(words) + 1)):
            found = StoredFields(pa.schema([(key, kind.item_type)])).find(rest)
            if found and _is_key_of(kind, key):
                path = (*parent.path, Hop(key, is_key=True), *found.path[1:])
                return Field(path, _within_lists(parent.type, found.type))
        return None

    def __getitem__(self, name: str) -> Field:
        found = self.find(name)
        if found is None:
            raise KeyError(name)
        return found

    def take(self, table: pa.Table | pa.RecordBatch, name: str) -> pa.Array | pa.ChunkedArray:
        field = self[name]
        return field.take(table.column(field.path[0].name))

    @cached_property
    def _first_columns(self) -> list[int]:
        return list(accumulate((_count_leaves(column.type) for column in self.stored), initial=0))

    def parquet_columns(self, names: Iterable[str]) -> list[int]:
        """Give the numbers of the Parquet columns that hold these fields. A map is read whole."""
        numbers: set[int] = set()
        for name in names:
            top, *path = self[name].path
            index = self.stored.get_field_index(top.name)
            first = self._first_columns[index]
            kind = self.stored.field(index).type
            for hop in path:
                kind = without_lists(kind)
                if hop.is_key:
                    break
                index = kind.get_field_index(hop.name)
                first += sum(_count_leaves(kind.field(earlier).type) for earlier in range(index))
                kind = kind.field(index).type
            numbers.update(range(first, first + _count_leaves(kind)))
        return sorted(numbers)


_RECENT: deque[StoredFields] = deque(maxlen=4)


def fields_of(stored: pa.Schema) -> StoredFields:
    """Give the fields of a schema. Most files have the columns of the one before, and share its result."""
    for known in list(_RECENT):
        if known.stored.equals(stored):
            return known
    fields = StoredFields(stored)
    _RECENT.appendleft(fields)
    return fields
