"""What `inspect` finds in .npy and .npz files, whoever wrote them."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from gpu_etl.core.names import counted
from gpu_etl.engines.cpu.buffers import Array
from gpu_etl.storage.arrays import Streamed, array_keys, read_array
from gpu_etl.storage.location import Location

MOST_COLUMNS = 1000  # a wider array is taken as a whole


class _NonFinite(NamedTuple):
    """How many values of a column are not finite, and the first of them."""

    values: int
    first_row: int
    first_value: float


def survey_arrays(file: Location) -> list[dict[str, Any]]:
    """Describe each array in a file: its shape and type, and the range and problems of any numbers."""
    found = []
    for key in array_keys(file):
        with read_array(file, key) as (array, is_fortran):
            described = {"key": key, "shape": list(array.shape), "dtype": str(array.dtype)}
            is_numbers = array.dtype.kind in "biuf" and all(array.shape)  # objects would need unpickling
            found.append(described | (_survey_numbers(array, is_fortran) if is_numbers else {"problems": []}))
    return found


def _survey_numbers(array: Streamed, is_fortran: bool) -> dict[str, Any]:
    """Read an array of numbers, and give each column's range, its table size if it could be ids, and problems."""
    width = array.shape[1] if len(array.shape) == 2 and array.shape[1] <= MOST_COLUMNS else 1
    lowest = [math.inf] * width
    highest = [-math.inf] * width
    whole = True
    bad: dict[int, _NonFinite] = {}  # by column
    for column, row, values in _column_runs(array, is_fortran, width):
        finite = np.isfinite(values)
        if not finite.all():
            first = int(finite.argmin())
            known = bad.get(column, _NonFinite(0, row + first, float(values[first])))
            bad[column] = known._replace(values=known.values + int((~finite).sum()))
            values = values[finite]
        if len(values):
            lowest[column] = min(lowest[column], values.min().item())
            highest[column] = max(highest[column], values.max().item())
            whole = whole and (values.dtype.kind != "f" or bool((values == np.floor(values)).all()))
    could_be_ids = whole and not bad and min(lowest) >= 0
    return {
        "min": [value if math.isfinite(value) else None for value in lowest],
        "max": [value if math.isfinite(value) else None for value in highest],
        "table_sizes": [int(value) + 1 for value in highest] if could_be_ids else None,
        "problems": [
            f"column {column} has {counted(count, 'non-finite value')}; the first is {value} at row {row:,}"
            for column, (count, row, value) in sorted(bad.items())
        ],
    }


def _column_runs(array: Streamed, is_fortran: bool, width: int) -> Iterator[tuple[int, int, Array]]:
    """Yield runs of one column's values, as the column, the run's first row and the values. Both count from 0."""
    start = 0
    rows = math.prod(array.shape) // width
    for block in array.blocks:
        if is_fortran:
            while len(block):
                column, row = divmod(start, rows)
                run = block[: rows - row]
                block = block[rows - row :]
                yield column, row, run
                start += len(run)
        else:
            block = block.reshape(-1, width)
            yield from ((column, start, block[:, column]) for column in range(width))
            start += len(block)
