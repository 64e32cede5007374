"""Dictionary-encoded columns: strings as Parquet stores them, an int32 code for each row and a dictionary of values.

Counting, looking up and hashing then work on the dictionary. It may hold a value twice, or one that no row has.
"""

import numpy as np
import pyarrow as pa

from gpu_etl.engines.arrow_types import normalize
from gpu_etl.engines.cpu import buffers, number_slots
from gpu_etl.engines.cpu.buffers import Array
from gpu_etl.engines.jit import kernel

_KERNEL_TYPE = pa.dictionary(pa.int32(), pa.string())  # the one dictionary type that the kernels take


def is_dictionary(array: pa.Array) -> bool:
    """Tell whether a column is dictionary-encoded."""
    return isinstance(array, pa.DictionaryArray)


def decoded(array: pa.Array) -> pa.Array:
    """Give the plain form of a column that may be dictionary-encoded."""
    return array.dictionary_decode() if is_dictionary(array) else array


def as_dictionary(stored: pa.Array | pa.ChunkedArray) -> pa.Array:
    """Check a column that was read as a dictionary. It is made plain unless it has the one form that kernels take."""
    if stored.type != _KERNEL_TYPE or stored.null_count == len(stored):
        return normalize(stored)
    array = stored
    if isinstance(stored, pa.ChunkedArray):
        array = stored.chunk(0) if stored.num_chunks == 1 else stored.unify_dictionaries().combine_chunks()
    low, high = number_slots.bounds(*_codes(array), 0, 0, 0)
    if low < 0 or high >= len(array.dictionary):
        raise pa.ArrowInvalid("A code is outside its dictionary")
    return array


def counts(array: pa.DictionaryArray) -> Array:
    """Count the rows that have each of the dictionary's values."""
    found = buffers.zeros(len(array.dictionary) + 1, np.int64)
    _tally(*_codes(array), found)
    return buffers.frozen(found[1:])


def spread(array: pa.DictionaryArray, by_code: Array, null: int, out: Array) -> None:
    """Give each row, in `out`, the number that `by_code` has for its value of the dictionary. Nulls get `null`."""
    _gather(*_codes(array), np.concatenate([np.array([null], out.dtype), by_code]), out)


def _codes(array: pa.DictionaryArray) -> tuple[Array, Array]:
    """Give a column's int32 codes, and its validity."""
    indices = array.indices
    return buffers.values(indices), buffers.validity(indices)


@kernel
def _tally(codes: Array, valid: Array, counts: Array) -> None:
    """Count code c in `counts[c + 1]`, and nulls in `counts[0]`. `valid` is empty if there are no nulls."""
    for i in range(len(codes)):
        counts[np.uint64((codes[i] + 1) * (valid[i] if len(valid) else 1))] += 1


@kernel
def _gather(codes: Array, valid: Array, by_code: Array, out: Array) -> None:
    """Give a row with code c `by_code[c + 1]`, and a null `by_code[0]`. `valid` is empty if there are no nulls."""
    for i in range(len(codes)):
        out[i] = by_code[np.uint64((codes[i] + 1) * (valid[i] if len(valid) else 1))]
