"""Finding out, by trial, whether a user's function gives each row a value that follows from that row alone."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from gpu_etl.core.errors import DataError
from gpu_etl.engines.host.functions import Applied

_NEIGHBOURS = 3  # on each side of the null row
_COPIES = 1000  # of one row, to pass any usual threshold on the size of a group
_PAIRS = 200  # of rows that are made to share values


def looks_at_other_rows(function: Applied, columns: Sequence[pa.Array]) -> bool:
    """Tell whether some of these rows get other values apart from the rest than among them."""
    rows = len(columns[0])
    alone = {0, rows - 1, *map(first_change, columns)}
    edges = sorted({rows // 2, *alone, *(row + 1 for row in alone)})
    parts = [slice(start, stop) for start, stop in pairwise(edges)]
    if rows > 1 and _differs_apart(function, columns, parts):
        return True
    if _differs_among_repeats(function, columns):
        return True
    # A function that fills nulls from their neighbours shows it only where there is one.
    middle = min(rows, _NEIGHBOURS)
    with_null = [pa.concat_arrays([own[:middle], pa.nulls(1, own.type), own[-middle:]]) for own in columns]
    return _differs_apart(function, with_null, [slice(middle, middle + 1)])


def first_change(column: pa.Array) -> int:
    """Find the first row whose value is neither null nor the column's first value. It is 0 if there is none."""
    present = [(row, value) for row, value in enumerate(column.to_pylist()) if value is not None]
    return next((row for row, value in present if value != present[0][1]), 0)


def _differs_among_repeats(function: Applied, columns: Sequence[pa.Array]) -> bool:
    """Try rows that share values. A function that drops duplicates or counts by key shows nothing without them."""
    pairs = min(len(columns[0]), _PAIRS)
    first = np.arange(pairs)
    halves = [slice(0, pairs), slice(pairs, 2 * pairs)]
    twice = [column.take(np.tile(first, 2)) for column in columns]
    if _differs_apart(function, twice, halves):
        return True

    one_row = [column.take(np.full(_COPIES, first_change(column))) for column in columns]
    if _differs_apart(function, one_row, [slice(0, 1), slice(_COPIES - 1, _COPIES)]):
        return True

    # Each row gets a partner with its value in one column, and other values in the rest, as a user has other items.
    partnered = []
    for number, column in enumerate(columns):
        partners = np.where(first % len(columns) == number, first, (first + 1) % pairs)
        partnered.append(column.take(np.concatenate([first, partners])))
    return len(columns) > 1 and _differs_apart(function, partnered, halves)


def _differs_apart(function: Applied, columns: Sequence[pa.Array], parts: Sequence[slice]) -> bool:
    """Tell whether any part gets other values alone than within the whole. A call that fails proves nothing."""
    whole = _results(function, columns)
    if not whole:
        return False
    for part in parts:
        apart = _results(function, [column[part] for column in columns])
        if not all(_is_near(whole[name][part], apart[name]) for name in whole.keys() & apart.keys()):
            return True
    return False


def _results(function: Applied, columns: Sequence[pa.Array]) -> dict[str, list[Any]]:
    """Give the function's columns as lists, or none if it fails."""
    try:
        return {name: values.to_pylist() for name, values in function.found(*columns).items()}
    except DataError:
        return {}


def _is_near(a: Any, b: Any) -> bool:
    """Compare results with a tolerance: vectorised arithmetic may round differently for another number of rows."""
    if isinstance(a, list) and isinstance(b, list):
        return len(a) == len(b) and all(map(_is_near, a, b))
    if isinstance(a, float) and isinstance(b, float):
        return math.isclose(a, b, rel_tol=1e-4, abs_tol=1e-6)
    return a == b
