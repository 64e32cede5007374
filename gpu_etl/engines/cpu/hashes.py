"""Hashing whole columns: for buckets, for shuffles, and for the manifest's digests."""

import numpy as np
import pyarrow as pa
from numba import uint64

from gpu_etl.engines.arrow_types import elements, list_offsets
from gpu_etl.engines.base import Frame, frame_rows
from gpu_etl.engines.cpu import buffers
from gpu_etl.engines.cpu.buffers import Array
from gpu_etl.engines.digest import NULL_WORD, ORDER_BASE, Digest, row_seed
from gpu_etl.engines.jit import kernel
from gpu_etl.engines.scalars.hashing import absorb, murmur_bytes, murmur_word, row_key_hash, text_word
from gpu_etl.schema import Schema


def key_words(array: pa.Array) -> Array:
    """Words that are equal exactly when the values are, which takes care for -0.0."""
    words = buffers.words(array)
    return buffers.frozen(np.where(words == -(2**63), 0, words)) if pa.types.is_floating(array.type) else words


def murmur(array: pa.Array) -> Array:
    """MurmurHash3 of a column without nulls. A whole float hashes as the integer that it equals."""
    out = buffers.allocate(len(array), np.int64)
    if buffers.is_text(array):
        _murmur_strings(*buffers.text(array), out)
        return out
    words = buffers.words(array)
    if pa.types.is_floating(array.type):
        reals = words.view(np.float64)
        whole = (np.floor(reals) == reals) & (np.abs(reals) < 2.0**63)
        words = buffers.frozen(np.where(whole, np.where(whole, reals, 0).astype(np.int64), words))
    _murmur_words(words, out)
    return out


def random_words(seed: int, file: int, first_row: int, rows: int) -> Array:
    out = buffers.allocate(rows, np.uint64)
    _hash_row_keys(np.uint64(seed), file, first_row, out)
    return out


def digest(frame: Frame, schema: Schema) -> Digest:
    rows = frame_rows(frame)
    states = buffers.allocate(rows, np.uint64)
    states[:] = row_seed(schema)
    for column in schema:
        array = frame[column.name]
        _absorb_column(states, _digest_words(array), buffers.validity(array))
    unordered, ordered = _add_up(states)
    return Digest(rows, int(unordered), int(ordered))


def _digest_words(array: pa.Array) -> Array:
    if not (buffers.is_text(array) or pa.types.is_list(array.type)):
        return buffers.words(array)
    out = buffers.allocate(len(array), np.int64)
    if buffers.is_text(array):
        _string_words(*buffers.text(array), out)
    else:
        inner = elements(array)
        _list_words(buffers.words(list_offsets(array)), _digest_words(inner), buffers.validity(inner), out)
    return buffers.frozen(out)


@kernel
def _murmur_words(words: Array, out: Array) -> None:
    for i in range(len(out)):
        out[i] = murmur_word(words[i])


@kernel
def _murmur_strings(offsets: Array, data: Array, out: Array) -> None:
    for i in range(len(out)):
        out[i] = murmur_bytes(data, offsets[i], offsets[i + 1])


@kernel
def _hash_row_keys(seed: int, file: int, first_row: int, out: Array) -> None:
    for i in range(len(out)):
        out[i] = row_key_hash(seed, file, first_row + i)


@kernel
def _string_words(offsets: Array, data: Array, out: Array) -> None:
    for i in range(len(out)):
        out[i] = text_word(data, offsets[i], offsets[i + 1])


@kernel
def _list_words(offsets: Array, words: Array, valid: Array, out: Array) -> None:
    for i in range(len(out)):
        state = absorb(uint64(0), offsets[i + 1] - offsets[i])
        for k in range(offsets[i], offsets[i + 1]):
            state = absorb(state, uint64(words[k]) if len(valid) == 0 or valid[k] else uint64(NULL_WORD))
        out[i] = state


@kernel
def _absorb_column(states: Array, words: Array, valid: Array) -> None:
    for i in range(len(states)):
        states[i] = absorb(states[i], uint64(words[i]) if len(valid) == 0 or valid[i] else uint64(NULL_WORD))


@kernel
def _add_up(states: Array) -> tuple[int, int]:
    unordered, ordered, weight = uint64(0), uint64(0), uint64(1)
    for i in range(len(states)):
        unordered += states[i]
        ordered += states[i] * weight
        weight *= uint64(ORDER_BASE)
    return unordered, ordered
