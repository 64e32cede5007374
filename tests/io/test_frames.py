"""Frames of other libraries, which come in through Arrow's stream interface."""

import duckdb
import polars as pl
import pyarrow as pa
import pytest

import gpu_etl as ge
from gpu_etl import ops

COLUMNS = {"k": ["b", "a", "b", None], "seen": [["x"], [], ["y", "x"], None], "n": [1, 2, 3, 4]}
GRAPH = (["k", "seen"] >> ops.Categorify()) + (["n"] >> ops.Filter("n != 2"))
EXPECTED = {"k": [3, 3, 1], "seen": [[3], [4, 3], None], "n": [1, 3, 4]}


@pytest.mark.parametrize("kind", [pl.String, pl.Categorical, pl.Enum(["a", "b"])])
def test_a_polars_frame_gives_a_polars_frame(kind):
    result = ge.Workflow(GRAPH).fit_transform(pl.DataFrame(COLUMNS, schema_overrides={"k": kind}))
    assert isinstance(result, pl.DataFrame)
    assert result.to_dict(as_series=False) == EXPECTED


@pytest.mark.parametrize("stream", [pa.Table.to_reader, duckdb.from_arrow])
def test_any_stream_gives_an_arrow_table_though_it_can_be_read_only_once(stream):
    assert ge.Workflow(GRAPH).fit_transform(stream(pa.table(COLUMNS))).to_pydict() == EXPECTED
    assert ge.Dataset(stream(pa.table(COLUMNS))).to_arrow().to_pydict() == COLUMNS


def test_a_polars_frame_can_be_a_joined_table_or_a_vocabulary():
    graph = ["k"] >> ops.JoinExternal(pl.DataFrame({"k": ["a"], "v": [7]}), on="k")
    assert ge.Workflow(graph).transform(pa.table(COLUMNS))["v"].to_pylist() == [None, 7, None, None]
    for given in pl.DataFrame({"k": ["a", "b"]}), pl.Series(["a", "b"]), pa.chunked_array([["a", "b"]]):
        graph = ["k"] >> ops.Categorify(vocabs={"k": given})
        assert ge.Workflow(graph).transform(pa.table(COLUMNS))["k"].to_pylist() == [4, 3, 4, 1]


def test_what_is_no_frame_is_named_and_not_drawn():
    with pytest.raises(ge.WorkflowError, match=r"not a LazyFrame\. Call its collect\(\) first"):
        ge.Dataset(pl.DataFrame(COLUMNS).lazy())
    with pytest.raises(ge.WorkflowError, match="not a Series"):
        ge.Dataset(pl.Series([1]))
