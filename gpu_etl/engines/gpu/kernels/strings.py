"""Copying, comparing and sorting strings.

String i is `data[offsets[i] : offsets[i + 1]]`. No kernel here is launched once for each byte of a string's length, and
copying is shared out by bytes, so long strings cost no more than their size.
"""

import cupy as cp

from gpu_etl.engines.gpu.columns import Array, FlatColumn
from gpu_etl.engines.gpu.kernels.launch import Kernel, cuda
from gpu_etl.engines.jit import scalar
from gpu_etl.engines.scalars.searching import first_at_least

TILE = 16  # the bytes that one thread copies, or the rows that it merges, after each binary search


def gather_bytes(data: Array, starts: Array, offsets: Array) -> Array:
    """Lay strings end to end. String i is read from `starts[i]` on, and is written between its two `offsets`."""
    out = cp.empty(int(offsets[-1]), "uint8")
    _gather_bytes(data, starts, offsets, out)
    return out


def sort_rows(column: FlatColumn, rows: Array, descending: bool = False) -> Array:
    """Put these row numbers in the order of their strings' bytes, with a stable merge sort."""
    direction = -1 if descending else 1
    run_length = 1
    while run_length < len(rows):
        merged = cp.empty(len(rows), "int64")
        _merge_runs(column.offsets, column.values, direction, run_length, rows, merged)
        rows = merged
        run_length *= 2
    return rows


def differs_from_previous(column: FlatColumn, rows: Array) -> Array:
    """Give 1 for the first of these rows, and for each whose string is not that of the one before it."""
    flags = cp.empty(len(rows), "uint8")
    _mark_changes(column.offsets, column.values, rows, flags)
    return flags


def are_equal(first: FlatColumn, second: FlatColumn) -> Array:
    """Mark the rows in which two columns have the same string."""
    flags = cp.empty(len(first), "uint8")
    _mark_equal(first.offsets, first.values, second.offsets, second.values, flags)
    return flags.view("bool")


@scalar
def same_text(offsets: Array, data: Array, row: int, other_offsets: Array, other_data: Array, other_row: int) -> bool:
    """Tell whether a string of one column equals a string of another."""
    start = offsets[row]
    other_start = other_offsets[other_row]
    length = offsets[row + 1] - start
    if length != other_offsets[other_row + 1] - other_start:
        return False
    return _common_prefix(data, start, other_data, other_start, length) == length


@scalar
def _common_prefix(data: Array, start: int, other_data: Array, other_start: int, most: int) -> int:
    """Count the bytes, up to `most`, that are the same from these two offsets on."""
    length = 0
    while length < most and data[start + length] == other_data[other_start + length]:
        length += 1
    return length


@scalar
def _comes_before(offsets: Array, data: Array, direction: int, row: int, other_row: int) -> bool:
    """Tell whether a string is strictly less than another; or strictly greater, if `direction` is -1."""
    if direction < 0:
        row, other_row = other_row, row
    start = offsets[row]
    other_start = offsets[other_row]
    length = offsets[row + 1] - start
    other_length = offsets[other_row + 1] - other_start
    shorter = min(length, other_length)
    shared = _common_prefix(data, start, data, other_start, shorter)
    if shared == shorter:
        return length < other_length
    return data[start + shared] < data[other_start + shared]


@scalar
def _merge_part(
    offsets: Array, data: Array, direction: int, run_length: int, rows: Array, merged: Array, start: int, stop: int
) -> int:
    """Fill `merged` from `start` up to `stop`, or to the end of the pair of runs there. Returns where it ended."""
    left = start - start % (2 * run_length)
    right = min(left + run_length, len(rows))
    end = min(right + run_length, len(rows))

    # Search the merge path for how many of the rows before `start` come from the left run.
    done = start - left
    low, high = max(0, done - (end - right)), min(done, right - left)
    while low < high:
        middle = (low + high) >> 1
        if _comes_before(offsets, data, direction, rows[right + done - 1 - middle], rows[left + middle]):
            high = middle
        else:
            low = middle + 1

    next_left = left + low
    next_right = right + done - low
    stop = min(stop, end)
    for index in range(start, stop):
        from_right = next_left == right
        if not from_right and next_right < end:  # a tie goes to the left run, which keeps the sort stable
            from_right = _comes_before(offsets, data, direction, rows[next_right], rows[next_left])
        if from_right:
            merged[index] = rows[next_right]
            next_right += 1
        else:
            merged[index] = rows[next_left]
            next_left += 1
    return stop


@Kernel
def _merge_runs(offsets: Array, data: Array, direction: int, run_length: int, rows: Array, merged: Array) -> None:
    """Merge each two neighbouring sorted runs of `rows` into one."""
    for tile in range(cuda.grid(1), (len(rows) + TILE - 1) // TILE, cuda.gridsize(1)):
        start = tile * TILE
        stop = min(start + TILE, len(rows))
        while start < stop:  # while the runs are short, a tile holds several pairs of them
            start = _merge_part(offsets, data, direction, run_length, rows, merged, start, stop)


@Kernel
def _gather_bytes(data: Array, starts: Array, offsets: Array, out: Array) -> None:
    """Copy string i from `data[starts[i]]` to between its `offsets` in `out`. Each thread fills a tile of `out`."""
    for tile in range(cuda.grid(1), (len(out) + TILE - 1) // TILE, cuda.gridsize(1)):
        row_end, shift = 0, 0
        for index in range(tile * TILE, min((tile + 1) * TILE, len(out))):
            if index >= row_end:  # a search, since any number of empty strings may lie between two bytes
                row = first_at_least(offsets, 0, len(offsets), index + 1) - 1
                row_end = offsets[row + 1]
                shift = starts[row] - offsets[row]
            out[index] = data[index + shift]


@Kernel
def _mark_changes(offsets: Array, data: Array, rows: Array, flags: Array) -> None:
    for index in range(cuda.grid(1), len(rows), cuda.gridsize(1)):
        flags[index] = index == 0 or not same_text(offsets, data, rows[index], offsets, data, rows[index - 1])


@Kernel
def _mark_equal(offsets: Array, data: Array, other_offsets: Array, other_data: Array, flags: Array) -> None:
    for row in range(cuda.grid(1), len(flags), cuda.gridsize(1)):
        flags[row] = same_text(offsets, data, row, other_offsets, other_data, row)
