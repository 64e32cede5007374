"""Hash tables that count values and look them up. `slots.py` has their layout and kernels."""

import secrets
from collections.abc import Iterable

import numpy as np
import pyarrow as pa

from gpu_etl.engines.arrow_types import arrow_type, elements, with_elements
from gpu_etl.engines.base import IdRule
from gpu_etl.engines.cpu import buffers, hashes, slots
from gpu_etl.engines.cpu.buffers import Array

_UNWEIGHTED = buffers.frozen(np.empty(0, np.int64))
_MISSING = -1
# A table that fits the cache is kept sparse, since there a collision costs more than the memory does.
_SPARSE_SLOTS = 1 << 16


class HashTable:
    """Serves as the engine's Counter, and as its Lookup with each id + 1 for a count."""

    def __init__(self, kind: pa.DataType) -> None:
        self._kind = kind
        self._is_text = kind in (pa.string(), pa.large_string())
        self._width = 3 if self._is_text else 2
        # Values that arrive in another table's slot order would pile up if both tables hashed alike.
        self._salt = secrets.randbits(63)
        self._count, self._limit = 256, 32  # of slots, and of the values that they may hold
        self._size = 0
        self._slots = np.zeros(self._width * self._count, np.int64)
        self._arena = np.empty(0, np.uint8)
        self._arena_used = 0

    @classmethod
    def of_ids(cls, batches: Iterable[tuple[pa.Array, pa.Array]], rows: int) -> "HashTable":
        """It never grows, so it can be two thirds full. The commonest values come first, and get their own slots."""
        table = None
        for values, ids in batches:
            if table is None:
                table = cls(values.type)
                table._resize(max(rows * 3 // 2, min(8 * rows, _SPARSE_SLOTS)) + 2, rows + 1)
            table.add(values, buffers.to_array(buffers.words(ids) + 1, pa.int64()))
        assert table is not None
        return table

    @property
    def nbytes(self) -> int:
        return self._slots.nbytes + self._arena.nbytes

    def add(self, values: pa.Array, counts: pa.Array | None = None) -> None:
        array = elements(values)
        words, text = self._keys(array)
        rows = words, buffers.validity(array), _UNWEIGHTED if counts is None else buffers.words(counts)
        if counts is not None:  # values that come with counts are distinct
            self._reserve(len(array))
        row = 0
        while row < len(array):
            self._reserve(self._size + 1)
            table = self._slots, self._salt, self._count, self._limit - self._size
            if self._is_text:
                row, room, self._arena_used = slots.add_strings(
                    *table, *rows, row, *text, self._arena, self._arena_used
                )
                if row < len(array) and room:
                    self._grow_arena(int(text[0][row + 1] - text[0][row]) + 8)
            else:
                row, room = slots.add_numbers(*table, *rows, row)
            self._size = self._limit - room

    def parts(self) -> list[tuple[pa.Array, pa.Array]]:
        return [self.result()]

    def result(self) -> tuple[pa.Array, pa.Array]:
        listed = buffers.allocate(self._width * (self._size + 1), np.int64).reshape(self._width, -1)
        slots.list_slots(self._slots, self._width, listed)
        words, counts = listed[0, :-1], buffers.to_array(listed[-1, :-1], pa.int64())
        if not self._is_text:
            numbers = words.view(np.float64) if pa.types.is_floating(self._kind) else words
            return buffers.to_array(numbers, self._kind), counts
        offsets = buffers.allocate(self._size + 1, np.int64)
        data = buffers.allocate(8 * self._size + self._arena_used, np.uint8)
        slots.spell_strings(words, listed[1, :-1], self._arena, offsets, data)
        return buffers.to_text(offsets, data[: offsets[-1]]), counts

    def probe(self, values: pa.Array, rule: IdRule) -> pa.Array:
        array = elements(values)
        words, text = self._keys(array)
        ids = buffers.allocate(len(array), np.int32 if rule.dtype == "int32" else np.int64)
        unknown = rule.unknown if rule.buckets == 1 else _MISSING
        arguments = self._slots, self._salt, self._count, words, buffers.validity(array), rule.null, unknown, ids
        if self._is_text:
            slots.probe_strings(*arguments, *text, self._arena)
        else:
            slots.probe_numbers(*arguments)
        if rule.buckets > 1:
            missing = np.flatnonzero(ids == _MISSING)
            strangers = array.take(buffers.to_array(missing, pa.int64()))
            ids[missing] = rule.unknown + hashes.murmur(strangers) % rule.buckets
        return with_elements(values, buffers.to_array(ids, arrow_type(rule.dtype)))

    def _keys(self, array: pa.Array) -> tuple[Array, tuple[Array, ...]]:
        """Each value's word; and for strings, their offsets and bytes."""
        if not self._is_text:
            return hashes.key_words(array) if pa.types.is_floating(array.type) else buffers.narrow_words(array), ()
        text, words = buffers.text(array), buffers.allocate(len(array), np.int64)
        slots.string_words(*text, words)
        return buffers.frozen(words), text

    def _reserve(self, size: int) -> None:
        count, limit = self._count, self._limit
        while limit < size:
            count *= 2
            limit = count // (8 if count <= _SPARSE_SLOTS else 2)
        if count > self._count:
            self._resize(count, limit)

    def _resize(self, count: int, limit: int) -> None:
        old, self._count, self._limit = self._slots, count, limit
        self._slots = np.zeros(self._width * count, np.int64)  # NumPy asks for huge pages, which random probes need
        slots.rehash(old, self._slots, self._width, self._salt, count)

    def _grow_arena(self, more: int) -> None:
        arena = np.empty(2 * (self._arena_used + more), np.uint8)
        arena[: self._arena_used] = self._arena[: self._arena_used]
        self._arena = arena
