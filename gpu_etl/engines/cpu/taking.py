"""Taking rows of a column. Arrow waits for each number in turn, so plain ones go through a loop that loads ahead."""

import numpy as np
import pyarrow as pa

from gpu_etl.engines.cpu import buffers, number_slots
from gpu_etl.engines.cpu.buffers import Array
from gpu_etl.engines.cpu.intrinsics import prefetch
from gpu_etl.engines.jit import kernel

LEAST_ROWS = 1 << 15  # a shorter column is in the cache anyway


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
    return column.take(rows)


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
