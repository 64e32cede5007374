"""Taking rows of a column. Arrow waits for each number in turn, so plain ones go through a loop that loads ahead."""

import numpy as np
import pyarrow as pa

from gpu_etl.engines.cpu import buffers, number_slots
from gpu_etl.engines.cpu.buffers import Array
from gpu_etl.engines.cpu.intrinsics import prefetch
from gpu_etl.engines.jit import kernel

LEAST_ROWS = 1 << 15  # a shorter column is in the cache anyway
_LEAST_LISTS = 1 << 10


def take(column: pa.Array, rows: pa.Array | Array) -> pa.Array:
    """Gather the values at these row ids, as `column.take(rows)` does."""
    if not isinstance(rows, pa.Array):  # Arrow would import pandas to convert them
        rows = buffers.to_array(np.ascontiguousarray(rows, np.int64), pa.int64())
    if len(column) >= LEAST_ROWS and _is_plain(column) and not rows.null_count:
        row_ids = buffers.words(rows)
        words = buffers.values(column).view(f"i{column.type.byte_width}")
        out = buffers.allocate(len(rows), words.dtype)
        if _take(words, row_ids, out):
            valid = None
            if column.null_count:
                valid = buffers.allocate(len(rows), np.uint8)
                _take(buffers.validity(column), row_ids, valid)
            return buffers.to_array(out.view(buffers.numpy_type(column.type)), column.type, valid)
    if len(rows) >= _LEAST_LISTS and _has_plain_lists(column) and not rows.null_count:
        return _take_lists(column, rows)
    return column.take(rows)


def _has_plain_lists(column: pa.Array) -> bool:
    return isinstance(column, pa.ListArray) and _is_plain(column.values) and not column.values.null_count


def _take_lists(column: pa.ListArray, rows: pa.Array) -> pa.Array:
    """Gather lists by copying each one's elements together, where Arrow would make a row id for every element."""
    starts = buffers.words(take(column.offsets[:-1], rows))
    lengths = buffers.words(take(column.offsets[1:], rows)) - starts
    is_null = column.is_null().take(rows) if column.null_count else None
    if is_null is not None:  # a null list may lie over elements
        lengths[buffers.values(is_null) != 0] = 0
    edges = np.concatenate([[0], np.cumsum(lengths)])
    offsets = buffers.to_array(edges, pa.int64()).cast(pa.int32())
    return pa.ListArray.from_arrays(offsets, copy_runs(column.values, starts, edges), column.type, mask=is_null)


def copy_runs(column: pa.Array, starts: Array, edges: Array) -> pa.Array | None:
    """Do what `Engine.take_runs` does, or give None unless the column has plain numbers and no nulls."""
    if not _is_plain(column) or column.null_count:
        return None
    words = buffers.values(column).view(f"i{column.type.byte_width}")
    out = buffers.allocate(int(edges[-1]), words.dtype)
    if not _copy_runs(words, buffers.widened(starts, np.int64), buffers.widened(edges, np.int64), out):
        raise IndexError("A run lies outside its column.")
    return pa.Array.from_buffers(column.type, len(out), [None, pa.py_buffer(out)])


def _is_plain(column: pa.Array) -> bool:
    """Tell whether a column is numbers of 4 or 8 bytes, which the kernel can take."""
    return isinstance(column, pa.NumericArray) and column.type.byte_width in (4, 8)


@kernel
def _take(words: Array, rows: Array, out: Array) -> bool:
    """Fill `out` with the words at these rows. Returns False if a row is out of bounds."""
    for i in range(len(rows)):
        prefetch(words, rows[np.uint64(min(i + number_slots.AHEAD, len(rows) - 1))])
        row = np.uint64(rows[i])
        if row >= np.uint64(len(words)):
            return False
        out[i] = words[row]
    return True


@kernel
def _copy_runs(words: Array, starts: Array, edges: Array, out: Array) -> bool:
    """Copy run n from `starts[n]` to between edges n and n + 1 of `out`. Returns False if one is out of bounds."""
    for run in range(len(starts)):
        prefetch(words, starts[min(run + number_slots.AHEAD // 4, len(starts) - 1)])
        start = starts[run]
        length = edges[run + 1] - edges[run]
        if length and (start < 0 or start + length > len(words)):
            return False
        for i in range(length):
            out[np.uint64(edges[run] + i)] = words[np.uint64(start + i)]
    return True
