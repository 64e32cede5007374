"""Hashing whole columns: for buckets, for shuffles, and for the manifest's digests."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import pyarrow as pa
from numba import uint64

from gpu_etl.core.schema import Schema
from gpu_etl.engines.arrow_types import elements, list_offsets
from gpu_etl.engines.base import Frame, frame_rows
from gpu_etl.engines.cpu import buffers, dictionaries
from gpu_etl.engines.cpu.buffers import Array
from gpu_etl.engines.cpu.intrinsics import load_word, wide_vectors
from gpu_etl.engines.digest import NULL_WORD, ORDER_BASE, Digest, row_seed
from gpu_etl.engines.jit import kernel, scalar
from gpu_etl.engines.scalars import hashing

_FLOAT32 = pa.float32()


def key_words(array: pa.Array, narrow: bool = False) -> Array:
    """Give words that are equal exactly when the values are, with -0.0 as 0.0. `narrow` leaves an int32 as it is."""
    words = buffers.narrow_words(array) if narrow else buffers.words(array)
    return buffers.frozen(np.where(words == -(2**63), 0, words)) if pa.types.is_floating(array.type) else words


def murmur(array: pa.Array) -> Array:
    """Give each value's MurmurHash3. A null's is arbitrary."""
    out = buffers.allocate(len(array), np.int64)
    if buffers.is_text(array):
        _murmur_strings(*buffers.text(array), out)
    else:
        _murmur_numbers(buffers.words(array), pa.types.is_floating(array.type), out)
    return out


def random_words(seed: int, file: int, first_row: int, rows: int) -> Array:
    """Give the random uint64 of each of these rows of a file, from the seed and its row key."""
    out = buffers.allocate(rows, np.uint64)
    _hash_row_keys(np.uint64(seed), file, first_row, out)
    return out


def seeded_words(seed: int, array: pa.Array) -> Array:
    """Give a random number for each value: the seed, having absorbed the value's word in a digest."""
    states = np.full(len(array), seed, np.uint64)
    _absorb_column(states, _digest_words(array), buffers.validity(array))
    return states


def digest(frame: Frame, schema: Schema) -> Digest:
    return digests(frame, schema, [0, frame_rows(frame)])[0]


def digests(frame: Frame, schema: Schema, edges: Sequence[int]) -> list[Digest]:
    return digests_of_hashes(row_hashes(frame, schema), edges)


def row_hashes(frame: Frame, schema: Schema) -> Array:
    """Hash each row, by folding its columns in schema order into a seed that the schema gives."""
    states = buffers.allocate(frame_rows(frame), np.uint64)
    states[:] = row_seed(schema)
    for column in schema:
        array = frame[column.name]
        words = buffers.values(array) if array.type == _FLOAT32 else _digest_words(array)
        _absorb_column(states, words, buffers.validity(array))
    return states.view(np.int64)


def digests_of_hashes(row_hashes: Array, edges: Sequence[int]) -> list[Digest]:
    states = row_hashes.view(np.uint64)
    return [Digest(stop - start, *map(int, _add_up(states[start:stop]))) for start, stop in pairwise(edges)]


def _digest_words(array: pa.Array) -> Array:
    """Give each value's word in a row hash: a number itself, or the hash of a string or a list."""
    if not isinstance(array, pa.StringArray | pa.LargeStringArray | pa.ListArray | pa.DictionaryArray):
        return buffers.narrow_words(array)
    out = buffers.allocate(len(array), np.int64)
    if dictionaries.is_dictionary(array):
        dictionaries.spread(array, _digest_words(array.dictionary), 0, out)
    elif buffers.is_text(array):
        _string_words(*buffers.text(array), out)
    else:
        inner = elements(array)
        _list_words(buffers.words(list_offsets(array)), _digest_words(inner), buffers.validity(inner), out)
    return buffers.frozen(out)


@kernel
def _murmur_numbers(words: Array, is_float: bool, out: Array) -> None:
    for i in range(len(out)):
        out[i] = hashing.murmur_number(words[i], is_float)


@kernel
def _murmur_strings(offsets: Array, data: Array, out: Array) -> None:
    for i in range(len(out)):
        out[i] = hashing.murmur_bytes(data, offsets[i], offsets[i + 1])


@kernel
def _hash_row_keys(seed: int, file: int, first_row: int, out: Array) -> None:
    for i in range(len(out)):
        out[i] = hashing.row_key_hash(seed, file, first_row + i)


@kernel
def _string_words(offsets: Array, data: Array, out: Array) -> None:
    """Give each string its `hashing.text_word`, faster. String i is `data[offsets[i] : offsets[i + 1]]`.

    The first two loops have no branch to mispredict, and settle the strings of up to eight bytes. The third finishes
    longer ones, and those too near the end of `data` to load a whole word.
    """
    wide_vectors()
    for i in range(len(out)):
        start = offsets[i]
        length = offsets[i + 1] - offsets[i]
        unused = uint64(64 - 8 * min(length, 8)) & uint64(63)
        out[i] = load_word(data, start) << unused >> unused if start + 8 <= len(data) else uint64(0)
    for i in range(len(out)):
        length = offsets[i + 1] - offsets[i]
        state = hashing.absorb(uint64(0), length)
        out[i] = hashing.absorb(state, out[i]) if length else state
    for i in range(len(out)):
        start, stop = offsets[i], offsets[i + 1]
        if start + 8 > len(data):
            out[i] = hashing.text_word(data, start, stop)
        elif stop - start > 8:
            for at in range(start + 8, stop, 8):
                back = max(0, at + 8 - stop)
                out[i] = hashing.absorb(out[i], load_word(data, at - back) >> uint64(8 * back))


@kernel
def _list_words(offsets: Array, words: Array, valid: Array, out: Array) -> None:
    for i in range(len(out)):
        out[i] = hashing.list_word(words, valid, offsets[i], offsets[i + 1])


@kernel
def _absorb_column(states: Array, words: Array, valid: Array) -> None:
    """Fold a column's words into the rows' hashes. `valid` is empty if there are no nulls, and picks the loop."""
    wide_vectors()
    for i in range(0 if len(valid) else len(states)):
        states[i] = hashing.absorb(states[i], _word(words[i]))
    for i in range(len(valid)):
        word = _word(words[i])
        states[i] = hashing.absorb(states[i], word if valid[i] else uint64(NULL_WORD))


@scalar
def _word(number: float) -> int:
    """Give a number's word as a uint64. A float32 gives the bits of its float64."""
    return np.float64(number).view(np.uint64) if isinstance(number, np.float32) else uint64(number)


@kernel
def _add_up(states: Array) -> tuple[int, int]:
    """Give the two sums of a Digest over these row hashes, modulo 2 ** 64."""
    unordered = uint64(0)
    ordered = uint64(0)
    weight = uint64(1)
    for i in range(len(states)):
        unordered += states[i]
        ordered += states[i] * weight
        weight *= uint64(ORDER_BASE)
    return unordered, ordered
