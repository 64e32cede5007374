"""Taking rows on the CPU, against Arrow's own."""

import numpy as np
import pyarrow as pa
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
