import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import gpu_etl as ge
from gpu_etl import ops

LAYOUTS = {"plain": pa.list_(pa.int64()), "large": pa.large_list(pa.int64()), "fixed": pa.list_(pa.int64(), 2)}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("last", [[7, 7], None])
@pytest.mark.parametrize("start", [0, 1])
def test_each_layout_of_lists_gives_the_same_rows(tmp_path, layout, last, start):
    rows = [[7, 7], [7, 8], [7, 7], last]
    table, rows = pa.table({"x": pa.array(rows, LAYOUTS[layout])})[start:], rows[start:]
    pq.write_table(table, tmp_path / "lists.parquet")
    for data in (ge.Dataset(table), ge.Dataset(tmp_path / "lists.parquet")):
        assert data.to_arrow()["x"].to_pylist() == rows
        ids = ge.Workflow(["x"] >> ops.Categorify()).fit_transform(data).to_arrow()["x"].to_pylist()
        assert ids == [row and [{7: 3, 8: 4}[value] for value in row] for row in rows]
