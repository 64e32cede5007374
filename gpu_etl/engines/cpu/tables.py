"""Hash tables that count values and look them up. `number_slots.py` and `string_slots.py` have their kernels."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Iterable

import numpy as np
import pyarrow as pa

from gpu_etl.engines.arrow_types import arrow_type, elements, with_elements
from gpu_etl.engines.base import IdRule
from gpu_etl.engines.cpu import buffers, dictionaries, hashes, number_slots, string_slots, taking
from gpu_etl.engines.cpu.buffers import Array

_UNWEIGHTED = buffers.frozen(np.empty(0, np.int64))
_MISSING = -1
# A table that fits the cache is kept sparse, since there a collision costs more than the memory does.
_SPARSE_SLOTS = 1 << 16
_FIRST_SLOTS = 256
_INT32 = range(-(2**31), 2**31)


def counter(kind: pa.DataType) -> "HashTable":
    """Make an empty hash table for values of this type."""
    return _Strings() if _is_text(kind) else _Numbers(kind)


def of_ids(batches: Iterable[tuple[pa.Array, pa.Array]], rows: int) -> "HashTable":
    """Build a look-up from batches of distinct values and their ids, which have `rows` rows in all."""
    table = None
    for values, ids in batches:
        table = table or counter(values.type)
        table.place(values, buffers.frozen(buffers.words(ids) + 1), rows)
    assert table is not None
    return table


class Numbering:
    """Gives keys the numbers from 1 up as they come, and null 0."""

    def __init__(self, kind: pa.DataType) -> None:
        zero = np.zeros(2, np.int64)
        empty = buffers.to_text(zero, zero[:0]) if _is_text(kind) else buffers.to_array(zero[:1], kind)
        self._kind = kind
        self._table = counter(kind)
        self._keys = [empty]  # by number, in chunks
        self.count = 1

    @property
    def nbytes(self) -> int:
        return self._table.nbytes + sum(keys.nbytes for keys in self._keys)

    def of(self, keys: pa.Array) -> Array:
        """Give each key's number as an int32, and number those that are new."""
        numbers = np.empty(len(keys), np.int32)
        self._table.find(keys, 0, _MISSING, numbers)
        missing = np.flatnonzero(numbers == _MISSING)
        if len(missing):
            unknown_values = taking.take(keys, missing)
            new = counter(self._kind)
            new.add(unknown_values)
            distinct = new.result()[0]
            self._keys.append(distinct)
            first = self.count
            self.count += len(distinct)
            self._table.place(distinct, buffers.frozen(np.arange(first, self.count) + 1), None)
            found = np.empty(len(missing), np.int32)
            self._table.find(unknown_values, 0, _MISSING, found)
            numbers[missing] = found
        return numbers

    def keys(self) -> pa.Array:
        """Give the key of each number, with zero or the empty string for null."""
        return pa.concat_arrays(self._keys)


def _is_text(kind: pa.DataType) -> bool:
    return kind in (pa.string(), pa.large_string())


def _counting_slots(values: int) -> tuple[int, int]:
    """Size a table that may grow. Gives the slots for so many values, and how many values those slots may hold."""
    count = _FIRST_SLOTS
    while (limit := count // (4 if count <= _SPARSE_SLOTS else 2)) < values:
        count *= 4 if count < _SPARSE_SLOTS else 2
    return count, limit


def _lookup_slots(values: int) -> tuple[int, int]:
    """Size a table that never grows. Gives the slots for so many values, and how many values those slots may hold.

    It can be two thirds full: the commonest values come first, and get their own slots.
    """
    return max(values * 3 // 2, min(8 * values, _SPARSE_SLOTS)) + 8, values + 1


class HashTable(ABC):
    """A table from values to payloads. It is the engine's Counter, and its Lookup with each id + 1 as the payload."""

    def __init__(self) -> None:
        # Values that arrive in another table's slot order would pile up if both tables hashed alike.
        self._salt = secrets.randbits(63) | 1
        self._size = 0  # how many values it has
        self._limit = 0  # how many it may have before it grows

    def add(self, values: pa.Array, counts: pa.Array | None = None) -> None:
        if dictionaries.is_dictionary(values):
            self._add(values.dictionary, dictionaries.counts(values))
        else:
            self._add(elements(values), _UNWEIGHTED if counts is None else buffers.words(counts))

    def parts(self) -> list[tuple[pa.Array, pa.Array]]:
        return [self.result()]

    def probe(self, values: pa.Array, rule: IdRule) -> pa.Array:
        array = elements(values)
        ids = buffers.allocate(len(array), np.int32 if rule.dtype == "int32" else np.int64)
        if dictionaries.is_dictionary(array):
            dictionaries.spread(array, buffers.values(self.probe(array.dictionary, rule)), rule.null, ids)
            return buffers.to_array(ids, arrow_type(rule.dtype))
        self.find(array, rule.null, rule.unknown if rule.buckets == 1 else _MISSING, ids)
        if rule.buckets > 1:
            missing = np.flatnonzero(ids == _MISSING)
            unknown_values = array.take(buffers.to_array(missing, pa.int64()))
            ids[missing] = rule.unknown + hashes.murmur(unknown_values) % rule.buckets
        return with_elements(values, buffers.to_array(ids, arrow_type(rule.dtype)))

    @property
    @abstractmethod
    def nbytes(self) -> int: ...

    @abstractmethod
    def place(self, values: pa.Array, payloads: Array, rows: int | None) -> None:
        """Insert some of a look-up's `rows` distinct values. If `rows` is None, the table grows as they come."""

    @abstractmethod
    def result(self) -> tuple[pa.Array, pa.Array]: ...

    @abstractmethod
    def _add(self, array: pa.Array, weights: Array) -> None:
        """Count values, once each or by their weights. Values that come with weights are taken to be distinct."""

    @abstractmethod
    def find(self, array: pa.Array, null: int, unknown: int, ids: Array) -> None:
        """Fill `ids` with each value's payload less 1, or with `null` or `unknown`."""


class _Numbers(HashTable):
    """A table of values of fixed width. While their range is small it is direct: a key is its own slot."""

    def __init__(self, kind: pa.DataType) -> None:
        super().__init__()
        self._kind = kind
        self._slots = np.zeros(2, np.int32)
        self._is_direct = False
        # Wider types often hold 32-bit hashes, from 0 to 2 ** 32. Less this bias, those fit in int32 slots.
        self._bias = 0 if kind.bit_width <= 32 and kind != pa.uint32() else 2**31
        self._low, self._high = 2**63 - 1, -(2**63)  # of the keys
        self._most = 0  # no payload is larger

    @property
    def nbytes(self) -> int:
        return self._slots.nbytes

    def place(self, values: pa.Array, payloads: Array, rows: int | None) -> None:
        self._most = max(self._most, int(payloads.max(initial=0)))
        self._insert(values, payloads, rows)

    def _add(self, array: pa.Array, weights: Array) -> None:
        self._most += int(weights.sum()) if len(weights) else len(array)
        self._insert(array, weights, None)

    def _insert(self, array: pa.Array, weights: Array, rows: int | None) -> None:
        """Add values, and resize the table whenever it is full or its slots are too narrow."""
        words = hashes.key_words(array, narrow=True)
        valid = buffers.validity(array)
        row = 0
        # Once the keys span this much, wider bounds would not change the kind of table, so they are not tracked.
        widest = 2**30 if self._kind == array.type == pa.int32() else 2**32
        if self._is_direct or self._high - self._low < widest:
            self._low, self._high = number_slots.bounds(words, valid, self._bias, self._low, self._high)
        needed = len(weights)
        while row < len(words):
            needed = max(needed, self._size + 1)
            is_full = self._high - self._low >= len(self._slots) // 2 if self._is_direct else needed > self._limit
            if is_full or self._slots.dtype != self._slot_type():
                self._resize(*_counting_slots(needed) if rows is None else _lookup_slots(rows))
            room = len(words) if self._is_direct else self._limit - self._size
            row, left = number_slots.add_numbers(*self._table(), room, words, valid, weights, row)
            self._size += room - left

    def _slot_type(self) -> type:
        """Give int32 while every key and payload fits it, and else int64."""
        fits = self._most in _INT32 and (self._low > self._high or (self._low in _INT32 and self._high in _INT32))
        return np.int32 if fits else np.int64

    def _table(self) -> tuple[Array, int, int]:
        """Give the first arguments of the kernels: the slots, the salt and the bias."""
        return self._slots, number_slots.DIRECT if self._is_direct else self._salt, self._bias

    def _resize(self, count: int, limit: int) -> None:
        """Move to a table of `count` slots; or to a direct one, if that takes no more memory than those as int64."""
        old = self._slots
        kind = self._slot_type()
        direct = max(8, 1 << max(0, self._high - self._low).bit_length())
        self._is_direct = direct * np.dtype(kind).itemsize <= 8 * count
        self._limit = limit
        # NumPy asks for huge pages, which random probes need.
        self._slots = buffers.zeros(2 * (direct if self._is_direct else count), kind)
        if self._size:
            number_slots.rehash(old, *self._table()[:2])

    def result(self) -> tuple[pa.Array, pa.Array]:
        words, counts = (buffers.allocate(self._size + 1, np.int64) for _ in range(2))
        number_slots.list_numbers(self._slots, self._bias, words, counts)
        numbers = words[:-1].view(np.float64) if pa.types.is_floating(self._kind) else words[:-1]
        return buffers.to_array(numbers, self._kind), buffers.to_array(counts[:-1], pa.int64())

    def find(self, array: pa.Array, null: int, unknown: int, ids: Array) -> None:
        words = hashes.key_words(array, narrow=True)
        number_slots.probe_numbers(*self._table(), words, buffers.validity(array), null, unknown, ids)


class _Strings(HashTable):
    """A table of strings. The bytes of those longer than eight lie in an arena beside the slots."""

    def __init__(self) -> None:
        super().__init__()
        self._slots = np.zeros(3, np.int64)
        self._arena = np.empty(0, np.uint8)
        self._arena_used = 0

    @property
    def nbytes(self) -> int:
        return self._slots.nbytes + self._arena.nbytes

    def place(self, values: pa.Array, payloads: Array, rows: int | None) -> None:
        if rows is not None and not self._limit:
            self._resize(*_lookup_slots(rows))
        self._add(values, payloads)

    def _add(self, array: pa.Array, weights: Array) -> None:
        """Count strings with the kernel, which stops whenever the slots or the arena of their bytes have to grow."""
        words, offsets, data = _string_keys(array)
        valid = buffers.validity(array)
        row = 0
        while row < len(array):
            needed = max(len(weights), self._size + 1)
            if needed > self._limit:
                self._resize(*_counting_slots(needed))
            table = self._slots, self._salt, len(self._slots) // 3, self._limit - self._size
            row, room, self._arena_used = string_slots.add_strings(
                *table, words, valid, weights, row, offsets, data, self._arena, self._arena_used
            )
            if row < len(array) and room:  # it stopped for the arena, and not for slots
                self._grow_arena(int(offsets[row + 1] - offsets[row]) + 8)
            self._size = self._limit - room

    def result(self) -> tuple[pa.Array, pa.Array]:
        listed = buffers.allocate(3 * (self._size + 1), np.int64).reshape(3, -1)
        string_slots.list_slots(self._slots, listed)
        offsets = buffers.allocate(self._size + 1, np.int64)
        data = buffers.allocate(8 * self._size + self._arena_used, np.uint8)
        string_slots.spell_strings(listed[0, :-1], listed[1, :-1], self._arena, offsets, data)
        return buffers.to_text(offsets, data[: offsets[-1]]), buffers.to_array(listed[2, :-1], pa.int64())

    def find(self, array: pa.Array, null: int, unknown: int, ids: Array) -> None:
        words, *text = _string_keys(array)
        table = self._slots, self._salt, len(self._slots) // 3
        string_slots.probe_strings(*table, words, buffers.validity(array), null, unknown, ids, *text, self._arena)

    def _resize(self, count: int, limit: int) -> None:
        """Move to a table of `count` slots, which may hold `limit` values."""
        old = self._slots
        self._slots = buffers.zeros(3 * count, np.int64)
        self._limit = limit
        string_slots.rehash(old, self._slots, self._salt, count)

    def _grow_arena(self, more: int) -> None:
        arena = np.empty(2 * (self._arena_used + more), np.uint8)
        arena[: self._arena_used] = self._arena[: self._arena_used]
        self._arena = arena


def _string_keys(array: pa.Array) -> tuple[Array, Array, Array]:
    """Give each string's word, and the strings' offsets and bytes."""
    text = buffers.text(array)
    words = buffers.allocate(len(array), np.int64)
    string_slots.string_words(*text, words)
    return buffers.frozen(words), *text
