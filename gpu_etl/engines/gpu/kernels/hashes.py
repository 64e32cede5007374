"""Hashing whole columns: for buckets, for shuffles, and for the manifest's digests."""

import cupy as cp
import numpy as np
from numba import int64, uint64

from gpu_etl.core.dtypes import FLOATS
from gpu_etl.engines.digest import ORDER_BASE, Digest
from gpu_etl.engines.gpu.columns import Array, DeviceColumn, FlatColumn, ListColumn
from gpu_etl.engines.gpu.kernels import fused
from gpu_etl.engines.gpu.kernels.launch import Kernel, cuda
from gpu_etl.engines.jit import scalar
from gpu_etl.engines.scalars import hashing


def words(column: FlatColumn) -> Array:
    """Give each value's word in a row hash, as an int64."""
    if not column.is_text:
        return fused.words(column)
    out = cp.empty(len(column), "uint64")
    _string_words(column.offsets, column.values, out)
    return out.view("int64")


def list_words(column: ListColumn) -> Array:
    """Give each list's word in a row hash, as an int64."""
    out = cp.empty(len(column), "uint64")
    _list_words(column.edges, words(column.elements), column.elements.valid, out)
    return out.view("int64")


def murmur_arguments(column: FlatColumn, its_words: Array) -> tuple[Array, bool, Array, Array]:
    """Give the arrays that `murmur` takes. `offsets` is empty unless the column is text."""
    return its_words, column.dtype in FLOATS, column.offsets, column.values.view("uint8")


def hash_buckets(column: FlatColumn, buckets: int) -> Array:
    """Give each value's MurmurHash3 mod `buckets`. A null's is arbitrary."""
    out = cp.empty(len(column), "int64")
    _buckets(*murmur_arguments(column, out if column.is_text else words(column)), buckets, out)
    return out


def random_words(seed: int, file: int, first_row: int, rows: int) -> Array:
    """Give the random uint64 of each of these rows of a file, from the seed and its row key."""
    out = cp.empty(rows, "uint64")
    _hash_row_keys(np.uint64(seed), file, first_row, out)
    return out


class RowHashes:
    """The running hash of each row of a frame, into which its columns are folded one by one."""

    def __init__(self, rows: int, seed: int) -> None:
        self._states = cp.full(rows, np.uint64(seed), "uint64")

    def absorb(self, column: DeviceColumn) -> None:
        column_words = list_words(column) if isinstance(column, ListColumn) else words(column.flattened)
        _absorb_column(self._states, column_words, column.valid)

    def words(self) -> Array:
        return self._states.view("int64")

    def digest(self) -> Digest:
        return digest_of(self.words())


def digest_of(row_hashes: Array) -> Digest:
    """Add row hashes up into their Digest."""
    states = row_hashes.view("uint64")
    weighted = cp.empty(len(states), "uint64")
    _weigh(states, weighted)
    return Digest(len(weighted), int(states.sum()), int(weighted.sum()))  # the sums wrap round


@scalar
def murmur(words: Array, is_float: bool, offsets: Array, data: Array, row: int) -> int:
    """Hash one row: its string if there are `offsets`, and else its word."""
    if len(offsets):
        return int64(hashing.murmur_bytes(data, offsets[row], offsets[row + 1]))
    return int64(hashing.murmur_number(words[row], is_float))


@scalar
def _weighted(state: int, position: int) -> int:
    """Give state * ORDER_BASE ** position modulo 2 ** 64, by squaring."""
    result = uint64(state)
    factor = uint64(ORDER_BASE)
    while position:
        if position & 1:
            result *= factor
        factor = factor * factor
        position = position >> 1
    return result


@Kernel
def _string_words(offsets: Array, data: Array, out: Array) -> None:
    for row in range(cuda.grid(1), len(out), cuda.gridsize(1)):
        out[row] = hashing.text_word(data, offsets[row], offsets[row + 1])


@Kernel
def _list_words(offsets: Array, words: Array, valid: Array, out: Array) -> None:
    for row in range(cuda.grid(1), len(out), cuda.gridsize(1)):
        out[row] = hashing.list_word(words, valid, offsets[row], offsets[row + 1])


@Kernel
def _buckets(words: Array, is_float: bool, offsets: Array, data: Array, buckets: int, out: Array) -> None:
    for row in range(cuda.grid(1), len(out), cuda.gridsize(1)):
        out[row] = murmur(words, is_float, offsets, data, row) % buckets


@Kernel
def _hash_row_keys(seed: int, file: int, first_row: int, out: Array) -> None:
    for row in range(cuda.grid(1), len(out), cuda.gridsize(1)):
        out[row] = hashing.row_key_hash(seed, file, first_row + row)


@Kernel
def _absorb_column(states: Array, words: Array, valid: Array) -> None:
    """Fold a column's words into the rows' hashes. `valid` is empty if there are no nulls."""
    for row in range(cuda.grid(1), len(states), cuda.gridsize(1)):
        states[row] = hashing.absorb_value(states[row], words, valid, row)


@Kernel
def _weigh(states: Array, out: Array) -> None:
    """Weight each row's hash by its position, for the digest of the order."""
    for row in range(cuda.grid(1), len(out), cuda.gridsize(1)):
        out[row] = _weighted(states[row], row)
