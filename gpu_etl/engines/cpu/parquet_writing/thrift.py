"""Thrift's compact protocol, in which Parquet has its footer and its page headers.

A struct is built from its fields, each of which is already encoded, by their numbers in `parquet.thrift`.
"""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

_TRUE, _FALSE, _BYTE, _I32, _I64, _BINARY, _LIST, _STRUCT = 1, 2, 3, 5, 6, 8, 9, 12
_LONG_LIST = 15  # a list of so many or more has its length apart


class Value(NamedTuple):
    kind: int
    data: bytes


def varint(number: int) -> bytes:
    """Encode a number that is not negative, seven bits to a byte."""
    data = bytearray()
    while number > 0x7F:
        data.append(number & 0x7F | 0x80)
        number >>= 7
    data.append(number)
    return bytes(data)


def boolean(value: bool) -> Value:
    return Value(_TRUE if value else _FALSE, b"")


def byte(number: int) -> Value:
    return Value(_BYTE, bytes([number]))


@lru_cache(maxsize=256)  # most are codes, or the rows of a page
def i32(number: int) -> Value:
    """Encode a number that is not negative. Doubling is its zigzag form."""
    return Value(_I32, varint(2 * number))


def i64(number: int) -> Value:
    return Value(_I64, varint(2 * number))


def binary(data: bytes) -> Value:
    return Value(_BINARY, varint(len(data)) + data)


def listing(items: Sequence[Value]) -> Value:
    """Encode a list of values of one kind. An empty one is of structs."""
    kind = items[0].kind if items else _STRUCT
    head = bytes([min(len(items), _LONG_LIST) << 4 | kind])
    if len(items) >= _LONG_LIST:
        head += varint(len(items))
    return Value(_LIST, b"".join([head, *(item.data for item in items)]))


def struct(fields: Mapping[int, Value | None]) -> Value:
    """Encode a struct, without the fields that are None. Their numbers must rise, each by less than 16."""
    data = bytearray()
    previous = 0
    for number, value in fields.items():
        if value is not None:
            data.append(number - previous << 4 | value.kind)
            data += value.data
            previous = number
    data.append(0)
    return Value(_STRUCT, bytes(data))
