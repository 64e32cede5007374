"""Taking rows on the CPU, against Arrow's own."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest

from gpu_etl.engines.cpu.taking import LEAST_ROWS, take

ROWS = LEAST_ROWS + 9
KINDS = ["int16", "int32", "uint64", "float32", "float64", "bool", "string", pa.timestamp("ms", "UTC"), pa.date32()]


@pytest.mark.parametrize("kind", KINDS, ids=str)
@pytest.mark.parametrize("has_nulls", [False, True])
def test_any_column_from_any_offset(kind, has_nulls):
    rng = np.random.default_rng(0)
    numbers = pa.array(rng.integers(0, 30_000, ROWS + 3), mask=rng.random(ROWS + 3) < 0.1 * has_nulls)
    column = numbers.cast("int32" if kind == pa.date32() else "int64").cast(kind)[3:]
    rows = rng.integers(0, ROWS, 1000)
    for given in rows, rows[::7], rows[:0], pa.array(rows, "int32")[5:], pa.array([ROWS - 1, None, 0]):
        assert take(column, given).equals(column.take(given))


@pytest.mark.parametrize("row", [-1, ROWS])
def test_a_row_out_of_bounds_is_refused(row):
    with pytest.raises(IndexError):
        take(pa.array(np.arange(ROWS)), np.array([0, row]))


@pytest.mark.parametrize("kind", [pa.int32(), pa.float64(), pa.timestamp("s")], ids=str)
def test_nulls_and_lists_are_taken_as_arrow_takes_them(kind):
    rng = np.random.default_rng(0)
    size = 2 * LEAST_ROWS
    values = pa.array(np.arange(size, dtype=f"i{kind.byte_width}")).view(kind)
    edges = np.sort(rng.integers(size, size=size + 1)).astype("int32")
    is_null = pa.array(rng.random(size) < 0.2)
    with_nulls = pc.if_else(is_null, None, values)
    lists = pa.ListArray.from_arrays(edges, values)
    null_lists = pa.ListArray.from_arrays(edges, values, mask=is_null)
    rows = pa.array(rng.integers(size - 3, size=5000))
    for column in with_nulls, lists, null_lists:
        assert take(column[3:], rows).equals(column[3:].take(rows))
        with pytest.raises(IndexError):
            take(column[3:], pa.array([size] * 5000))
