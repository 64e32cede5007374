"""The stand-in is as awkward as the real libraries, or the tests on it would prove little."""

import math

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.stand_in import LIBRARIES

cudf, cp, plc = (LIBRARIES[name] for name in ("cudf", "cupy", "pylibcudf"))


def test_groups_and_joins_come_back_shuffled():
    column = plc.Column.from_arrow(pa.array(range(50)))
    groups = plc.groupby.GroupBy(plc.Table([column]), plc.types.NullPolicy.EXCLUDE)
    keys = groups.aggregate([plc.groupby.GroupByRequest(column, [plc.aggregation.sum()])])[0].columns()[0]
    joined = plc.join.inner_join(plc.Table([column]), plc.Table([column]), plc.types.NullEquality.EQUAL)[0]
    for rows in (keys.to_arrow().to_pylist(), joined.to_arrow().to_pylist()):
        assert sorted(rows) == list(range(50)) != rows


def test_the_reader_keeps_nan(here):
    pq.write_table(pa.table({"x": [math.nan]}), "data")
    builder = plc.io.parquet.ParquetReaderOptions.builder(plc.io.SourceInfo(["data"]))
    options = builder.use_pandas_metadata(False).use_arrow_schema(False).ignore_missing_columns(False).build()
    options.set_column_names(["x"]).set_skip_rows(0).set_num_rows(1)
    [column] = plc.io.parquet.read_parquet(options).columns
    assert column.null_count() == 0 and math.isnan(column.to_arrow()[0].as_py())


def test_casts_are_unchecked_and_integers_with_nulls_leave_as_floats():
    column = plc.Column.from_arrow(pa.array([2**32 + 5, None]))
    assert plc.unary.cast(column, plc.DataType(plc.TypeId.INT32)).to_arrow().to_pylist() == [5, None]
    assert cudf.Series.from_pylibcudf(column, {"name": "x"}).to_cupy().dtype == np.float64


@pytest.mark.parametrize("access", [list, bool, np.asarray, pa.array])
def test_implicit_host_access_raises(access):
    series = cudf.Series.from_pylibcudf(plc.Column.from_arrow(pa.array([1])), {"name": "x"})
    for on_device in (series, cp.zeros(1, "int64")):
        with pytest.raises((TypeError, pa.ArrowInvalid)):
            access(on_device)
