import dask.dataframe as dd
import pandas as pd
import pyarrow as pa
import pytest

import gpu_etl as ge
from gpu_etl import ops

TABLE = pa.table({"a": [1, 5], "b": [2, 6], "c": [3, 7], "y": [0, 1]})
CLIPPED = ["a", "b", "c"] >> ops.Clip(max_value=4)


@pytest.mark.parametrize(
    ("graph", "expected"),
    [
        (CLIPPED[["c", "a"]] + "y", {"c": [3, 4], "a": [1, 4], "y": [0, 1]}),
        (["y"] + CLIPPED["b"], {"y": [0, 1], "b": [2, 4]}),
        (CLIPPED - ["a", "c"], {"b": [2, 4]}),
        (CLIPPED - CLIPPED[["a", "b"]] + "a", {"c": [3, 4], "a": [1, 5]}),
        (sum(CLIPPED[name] for name in "ba"), {"b": [2, 4], "a": [1, 4]}),
        ("a" >> ops.Rename(str.upper) >> ops.FillMissing, {"A": [1, 5]}),
        (["y"] >> ops.Categorify, {"y": [3, 4]}),
    ],
)
def test_graphs_give_their_columns_in_order(graph, expected, tmp_path):
    ge.Workflow(graph).fit(TABLE).save(tmp_path)
    assert ge.Workflow.load(tmp_path).transform(TABLE) == pa.table(expected)


@pytest.mark.parametrize(
    ("graph", "message"),
    [
        (lambda: CLIPPED + "a", "Two columns would be named 'a'. Put a Rename"),
        (lambda: CLIPPED["y"], "no column 'y'"),
        (lambda: CLIPPED - "A", "Did you mean 'a'"),
        (lambda: CLIPPED - ["a", "b", "c"], "no output columns"),
        (lambda: CLIPPED >> 5, "must be an operator"),
        (lambda: [1] >> ops.LogOp(), "not a column name"),
        (lambda: CLIPPED >> ops.Rename(name="x"), "takes one column"),
    ],
)
def test_wrong_graphs_are_refused(graph, message):
    with pytest.raises(ge.WorkflowError, match=message):
        ge.Workflow(graph()).fit(TABLE)


def test_an_unfitted_workflow_says_so():
    with pytest.raises(ge.WorkflowError, match=r"Normalize, so call fit\(\)"):
        ge.Workflow(["a"] >> ops.Normalize()).transform(TABLE)


def test_a_statistic_that_nothing_uses_is_not_fitted():
    workflow = ge.Workflow(((["a"] >> ops.Normalize()) + "b")["b"])
    assert workflow.transform(TABLE).to_pydict() == {"b": [2, 6]}


def test_a_frame_comes_back_as_its_own_kind():
    frame = pd.DataFrame({"k": pd.Categorical(["x", None, "x"]), "n": pd.array([1, None, 3])}, index=[7, 5, 9])
    workflow = ge.Workflow((["k"] >> ops.Categorify()) + "n").fit(frame)
    expected = pd.DataFrame({"k": [3, 1, 3], "n": [1, None, 3]}, index=[7, 5, 9], dtype="int64[pyarrow]")
    pd.testing.assert_frame_equal(workflow.transform(frame), expected)
    lazy = workflow.fit_transform(dd.from_pandas(frame, npartitions=2, sort=False))
    pd.testing.assert_frame_equal(lazy.compute().reset_index(drop=True), expected.reset_index(drop=True))


def test_a_lazy_dataset_offers_every_view():
    dataset = ge.Workflow(CLIPPED["a"]).transform(ge.Dataset(TABLE, part_size=1))
    assert dataset.schema.column_names == ["a"]
    assert (dataset.num_rows, dataset.head(1)["a"].tolist(), dataset.head(0).shape) == (2, [1], (0, 1))
    assert dataset.to_ddf()["a"].sum().compute() == dataset.to_pandas()["a"].sum() == 5


def test_a_workflow_can_be_fitted_on_the_output_of_another():
    clipped = ge.Workflow(["c"] >> ops.Clip(max_value=2)).transform(ge.Dataset(TABLE))
    assert ge.Workflow(["c"] >> ops.Categorify()).fit_transform(clipped).to_arrow()["c"].to_pylist() == [3, 3]


def test_a_refit_leaves_earlier_results_alone():
    workflow = ge.Workflow(["a"] >> ops.Categorify())
    earlier = workflow.fit_transform(ge.Dataset(TABLE))
    workflow.fit(pa.table({"a": [5]}))
    assert (earlier.to_arrow()["a"].to_pylist(), workflow.transform(TABLE)["a"].to_pylist()) == ([3, 4], [2, 3])


def test_only_targets_may_be_absent():
    label = ["y"] >> ops.AddMetadata(tags=[ge.Tags.BINARY_CLASSIFICATION, "target"])
    workflow = ge.Workflow(CLIPPED["a"] + label).fit(TABLE)
    assert workflow.transform(TABLE.select(["a"])).to_pydict() == {"a": [1, 4]}
    assert workflow.output_schema.select_by_tag("target").column_names == ["y"]
    with pytest.raises(ge.WorkflowError, match="no column 'a'"):
        workflow.transform(TABLE.select(["y"]))


def test_new_data_is_read_with_the_fitted_types(here):
    (here / "fit.csv").write_text("key,code,n\n0000000a,x1,1\nffffffff,007,2\n")
    workflow = ge.Workflow(["key", "code", "n"] >> ops.Categorify()).fit(ge.Dataset("fit.csv", dtypes={"key": "hex"}))
    (here / "new.csv").write_text("n,key,code\n2.0,A,007\n")
    expected = {"key": [3], "code": [3], "n": [4]}
    assert workflow.transform(ge.Dataset("new.csv")).to_arrow().to_pydict() == expected
    assert workflow.transform(pa.table({"key": ["0a"], "code": ["007"], "n": [2.0]})).to_pydict() == expected
    nulls = pd.DataFrame({"key": [None], "code": [float("nan")], "n": [None]})
    assert workflow.transform(nulls).values.tolist() == [[1, 1, 1]]
    with pytest.raises(ge.DataError, match=r"n holds 1.7 \(the frame, row 1\), which is not its fitted type"):
        workflow.transform(pa.table({"key": ["0a"], "code": ["007"], "n": [1.7]}))
    with pytest.raises(ge.DataError, match=r"code is int64 .* fitted type is string"):
        workflow.transform(pa.table({"key": ["0a"], "code": [7], "n": [1]}))


def test_a_mixed_column_matters_only_when_it_is_used():
    frame = pd.DataFrame({"a": [1, 2], "mixed": ["x", 1]})
    assert ge.Workflow(["a"]).transform(frame)["a"].tolist() == [1, 2]
    with pytest.raises(ge.DataError, match="mixed of the frame does not have one type"):
        ge.Workflow(["mixed"]).transform(frame)


def test_the_public_surface_is_all_there():
    assert [name for name in ge.__all__ if not hasattr(ge, name)] == []


def test_hex_ids_that_another_reader_took_for_decimals_are_refused():
    workflow = ge.Workflow(["x"] >> ops.Categorify())
    workflow.fit(ge.Dataset(pa.table({"x": ["10", "10", "0a"]}), dtypes={"x": "hex"}))
    with pytest.raises(ge.DataError, match="fitted as hex"):
        workflow.transform(pa.table({"x": [10]}))
    converted = ge.Dataset(pa.table({"x": [16]}), dtypes={"x": "hex"})
    assert workflow.transform(converted).to_arrow().to_pydict() == {"x": [3]}


def test_branches_without_brackets_get_advice():
    with pytest.raises(ge.WorkflowError, match="brackets"):
        ["a"] >> ops.Categorify() + ["b"] >> ops.Normalize()  # noqa: RUF005
