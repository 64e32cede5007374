"""The stand-in is as awkward as the real libraries, or the tests on it would prove little."""

import math

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.stand_in import LIBRARIES
from tests.stand_in.cudf import series_of
from tests.stand_in.libcudf import arrow_of

cp, plc = LIBRARIES["cupy"], LIBRARIES["pylibcudf"]


def test_ties_come_back_in_their_order_only_from_a_stable_sort():
    equal = cp.zeros(3, "int64")
    assert cp.asnumpy(cp.argsort(equal)).tolist() == [2, 1, 0]
    assert cp.asnumpy(cp.argsort(equal, kind="stable")).tolist() == [0, 1, 2]


def test_fresh_memory_holds_rubbish():
    assert cp.asnumpy(cp.empty(2, "uint8")).all()


def test_the_reader_keeps_nan(here):
    pq.write_table(pa.table({"x": [math.nan]}), "data")
    builder = plc.io.parquet.ParquetReaderOptions.builder(plc.io.SourceInfo(["data"]))
    options = builder.use_pandas_metadata(False).use_arrow_schema(False).ignore_missing_columns(False).build()
    options.set_column_names(["x"]).set_skip_rows(0).set_num_rows(1)
    [column] = plc.io.parquet.read_parquet(options).columns
    assert column.null_count() == 0 and math.isnan(arrow_of(column)[0].as_py())


def test_cupy_refuses_what_it_would_compute_otherwise_than_numpy():
    with pytest.raises(AssertionError, match="must not compute on float32"):
        cp.asarray(np.zeros(1, "float32")) + 1
    for compute in cp.argsort, cp.cumsum, lambda reals: reals // 2, lambda reals: reals % 2:
        with pytest.raises(AssertionError, match="would not give NumPy's result"):
            compute(cp.zeros(1, "float64"))


@pytest.mark.parametrize("access", [list, bool, np.asarray, pa.array])
def test_implicit_host_access_raises(access):
    series = series_of(pa.array([1]))
    for on_device in (series, cp.zeros(1, "int64")):
        with pytest.raises((TypeError, pa.ArrowInvalid)):
            access(on_device)
