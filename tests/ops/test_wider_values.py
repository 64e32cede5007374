"""Integers beyond float64 stay exact, and a fitted workflow takes any value that its operators can."""

import math
import statistics
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

import gpu_etl as ge
from gpu_etl import ops
from gpu_etl.sources.text import source as text_source
from tests.shortcuts import run, written

pytestmark = pytest.mark.usefixtures("here")

NANOSECONDS = 1_700_000_000_000_000_001
LARGE = [(NANOSECONDS, pa.int64()), (-NANOSECONDS, pa.int64()), (2**64 - 9, pa.uint64())]


@pytest.mark.parametrize(("start", "kind"), LARGE)
def test_large_integers_are_scaled_and_bucketed_exactly(start, kind, engine):
    values = [start, start + 1, None, start + 2]
    assert run(ops.Normalize(), values, kind).to_pylist() == [-1, 0, None, 1]
    assert run(ops.NormalizeMinMax(), values, kind).to_pylist() == [0, 0.5, None, 1]
    assert run(ops.Normalize(), values, kind, new=[0]).to_pylist() == [float(-start - 1)]
    for op in (ops.Bucketize([start + 1]), ops.Bucketize(list(np.array([start + 1]))), ops.Bucketize(quantiles=2)):
        assert run(op, values, kind).to_pylist() == [0, 1, None, 1]


@pytest.mark.parametrize(("start", "kind"), LARGE)
def test_large_integers_stay_exact_once_saved_and_served(start, kind):
    graph = (["x"] >> ops.Normalize()) + (["x"] >> ops.Bucketize([start + 2]) >> ops.Rename(name="bucket"))
    ge.Workflow(graph).fit(pa.table({"x": pa.array([start, start + 1, start + 2], kind)})).save("saved")
    served = ge.Workflow.load("saved").transform_rows([{"x": start}, {"x": start + 1}, {"x": start + 2}])
    assert served == [{"x": -1, "bucket": 0}, {"x": 0, "bucket": 0}, {"x": 1, "bucket": 1}]


def test_edges_in_a_workflow_file_are_exact(cli):
    Path("data.csv").write_text(f"x\n{NANOSECONDS}\n{NANOSECONDS + 1}\n")
    Path("job.yaml").write_text(
        f"inputs: {{train: data.csv}}\noutput: out\nfeatures: [{{columns: x, ops: [bucketize: [{NANOSECONDS + 1}]]}}]"
    )
    assert cli("submit", "job.yaml").exit_code == 0
    assert written("out/train")["x"].to_pylist() == [0, 1]


def test_a_group_of_large_integers_is_summed_up_exactly():
    groups = [[2**62 + 1, -(2**62)], [NANOSECONDS, NANOSECONDS + 2, NANOSECONDS + 4], [3, 4]]
    rows = [{"key": key, "x": x} for key, group in enumerate(groups) for x in [*group, None]]
    graph = ["x"] >> ops.Groupby("key", aggs=["mean", "median", "std"])
    found = ge.Workflow(graph).transform(pa.Table.from_pylist(rows))
    for name, exact in {"mean": statistics.mean, "median": statistics.median, "std": statistics.stdev}.items():
        assert found[f"x_{name}"].to_pylist() == [np.float32(exact(group)) for group in groups]


FRACTIONS = {
    "scaled": (["x"] >> ops.Normalize(), 0.5 / math.sqrt(2)),
    "logged": (["x"] >> ops.FillMissing() >> ops.Clip(0) >> ops.LogOp() >> ops.AddTags("price"), math.log(5.5)),
    "bucketed": (["x"] >> ops.Bucketize([4.25, 4.75]) >> ops.Categorify(), 2),
    "computed": (["x"] >> ops.Filter("x > 0") >> ops.Expression("2 * x + 1") >> ops.NormalizeMinMax(), 0.75),
}


@pytest.mark.parametrize("case", FRACTIONS)
def test_a_fraction_is_taken_after_a_fit_on_whole_numbers(case, engine):
    graph, expected = FRACTIONS[case]
    workflow = ge.Workflow(graph).fit(pa.table({"x": [3, 5]}))
    Path("later.csv").write_text("x\n4.5\n")
    results = [
        workflow.transform(pa.table({"x": [4.5]})).to_pylist(),
        workflow.transform(ge.Dataset("later.csv")).to_arrow().to_pylist(),
        workflow.transform(ge.Dataset("later.csv", dtypes={"x": "float32"})).to_arrow().to_pylist(),
        workflow.transform(ge.Dataset("later.csv", on_bad_rows="quarantine")).to_arrow().to_pylist(),
        workflow.transform_rows([{"x": 4.5}]),
        [workflow.transform_row({"x": 4.5})],
    ]
    assert results == [[{"x": pytest.approx(expected)}]] * len(results)


def test_a_fraction_far_into_a_text_file_is_taken(monkeypatch):
    monkeypatch.setattr(text_source, "SAMPLE_BYTES", 64)
    workflow = ge.Workflow(["x"] >> ops.NormalizeMinMax()).fit(pa.table({"x": [3, 5]}))
    Path("later.csv").write_text("x\n" + "3\n" * 99 + "4.5\n")
    with pytest.warns(ge.GpuEtlWarning, match="looked like int64"):
        assert workflow.transform(ge.Dataset("later.csv")).to_arrow()["x"].to_pylist() == [0] * 99 + [0.75]


def test_a_fraction_does_not_change_what_other_rows_get():
    workflow = ge.Workflow(["x"] >> ops.FillMedian() >> ops.NormalizeMinMax()).fit(pa.table({"x": [3, 5, None]}))
    assert workflow.transform(pa.table({"x": [None, 4.5]}))["x"].to_pylist() == [0, 0.75]


@pytest.mark.parametrize("op", [ops.Categorify(), ops.HashBucket(9), ops.Clip(0)], ids=lambda op: type(op).__name__)
def test_a_fraction_is_refused_as_an_id_and_in_an_integer_output(op):
    workflow = ge.Workflow(["x"] >> op).fit(pa.table({"x": [3, 5]}))
    with pytest.raises(ge.DataError, match=r"holds 4\.5"):
        workflow.transform_row({"x": 4.5})


@pytest.mark.parametrize("narrow", ["int8", "int32", "uint32"])
def test_a_larger_id_is_unknown(narrow, engine):
    combo = [["x", "y"]] >> ops.Categorify(encode_type="combo")
    hashed = ["x"] >> ops.HashBucket(1000) >> ops.Rename(name="hash")
    workflow = ge.Workflow((["x"] >> ops.Categorify()) + combo + hashed + "y")
    workflow.fit(pa.table({"x": pa.array([10, 10, 120], narrow), "y": pa.array([1, 1, 1], narrow)}))
    later = pa.table({"x": [10, 120, 2**32 + 10], "y": [1, 1, 1]})
    found = workflow.transform(later)
    assert (found["x"].to_pylist(), found["x_y"].to_pylist()) == ([3, 4, 2], [3, 4, 2])
    assert found["hash"].to_pylist() == run(ops.HashBucket(1000), later["x"].to_pylist()).to_pylist()
    assert found["y"].type == narrow
    assert workflow.transform_rows(later.to_pylist()) == found.to_pylist()
    with pytest.raises(ge.DataError, match="column y: it holds 4294967296"):
        workflow.transform_row({"x": 10, "y": 2**32})


@pytest.mark.parametrize("value", ["x", 0.5, 7])
def test_a_column_that_was_all_null_takes_any_value_as_unknown(value, engine):
    Path("train.csv").write_text("a,b\n1,\n2,\n")
    Path("valid.csv").write_text(f"a,b\n1,{value}\n2,\n")
    with pytest.warns(ge.GpuEtlWarning, match="only nulls"):
        workflow = ge.Workflow(["b"] >> ops.Categorify()).fit(ge.Dataset("train.csv"))
    assert workflow.transform(ge.Dataset("valid.csv")).to_arrow()["b"].to_pylist() == [2, 1]
    assert workflow.transform_row({"b": value}) == {"b": 2}


def test_figures_by_key_take_wider_data_and_still_know_the_fitted_rows():
    keys, targets = [1, 1, 2, 2, 2, 1], [1, 0, 0, 1, 1, 3]
    narrow = pa.table({"k": pa.array(keys, "int8"), "y": pa.array(targets, "int8")})
    wide = pa.table({"k": keys, "y": pa.array(targets, "float64")})
    encoded = ge.Workflow(["k"] >> ops.TargetEncoding("y", kfold=2, fold_seed=None, p_smooth=0)).fit(narrow)
    assert encoded.transform(wide)["TE_k_y"].to_pylist() == [1.5, 1, 1, 0.5, 1, 1]  # the mean of the other fold
    joined = ge.Workflow((["k"] >> ops.JoinGroupby("y", "max")) + (["y"] >> ops.NormalizeMinMax())).fit(narrow)
    later = joined.transform(pa.table({"k": [1, 1000], "y": [1.5, 0]}))
    assert later.to_pydict() == {"k_y_max": [3, None], "y": [0.5, 0]}


@pytest.mark.parametrize(("update", "expected"), [("vocabulary", 0.75), ("all", 0.6)])
def test_an_update_takes_a_fraction_and_still_skips_the_fitted_rows(update, expected):
    Path("1.csv").write_text("item,price\na,3\nb,5\n")
    Path("2.csv").write_text("item,price\nc,5.5\n")
    workflow = ge.Workflow((["item"] >> ops.Categorify()) + (["price"] >> ops.NormalizeMinMax()))
    workflow.fit(ge.Dataset("1.csv")).partial_fit(ge.Dataset("*.csv"), update=update)
    assert workflow.vocabulary("item")["count"].tolist() == [1, 1, 1]
    assert workflow.transform_row({"item": "c", "price": 4.5}) == {"item": 5, "price": expected}
