"""Users' functions and operators: running, saving and trusting them."""

import json
import sys

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import gpu_etl as ge
from gpu_etl import ops
from tests.ops.cases import Plus, doubled

TABLE = pa.table({"n": [1, 2, None], "k": [10, 20, 30], "day": ["2026-03-02", "2026-03-07", None]})


@pytest.mark.parametrize(
    ("column", "function", "expected"),
    [
        ("day", lambda col: pd.to_datetime(col).dt.day_of_week, [0, 5, None]),
        ("day", lambda col: col.str.split("-"), [["2026", "03", "02"], ["2026", "03", "07"], None]),
        ("n", lambda col: col.map({1: "one", 2: "two"}), ["one", "two", None]),
        ("n", lambda col: col % 2, [1, 0, None]),
        ("n", lambda col: (col > 1).astype("int8"), [0, 1, 0]),
        ("k", lambda col: col * (col > 15), [0, 20, 30]),
        ("k", np.sqrt, [10**0.5, 20**0.5, 30**0.5]),
        ("k", lambda col: (col > 15).astype("int8"), [0, 1, 1]),
        ("k", lambda col: col.sort_values(ascending=False), [10, 20, 30]),
        ("k", lambda col, df: np.where(df["k"] > 15, "high", "low"), ["low", "high", "high"]),
    ],
)
def test_a_function_gives_what_pandas_does(column, function, expected):
    workflow = ge.Workflow([column] >> ops.LambdaOp(function))
    assert workflow.transform(ge.Dataset(TABLE, part_size=1)).to_arrow()[0].to_pylist() == expected


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda col: col.nothing, ge.WorkflowError, "on column n raised AttributeError"),
        (lambda col: col.sum(), ge.WorkflowError, "must give a column"),
        (lambda col: col[:1], ge.WorkflowError, "To drop rows, use a Filter"),
        (lambda col: col / (col - 2), ge.DataError, r"LambdaOp would write inf to column n.*row 2"),
    ],
)
def test_a_function_that_fails_is_named(function, error, message):
    with pytest.raises(error, match=message):
        ge.Workflow(["n"] >> ops.LambdaOp(function)).transform(TABLE)


def test_a_type_that_changes_later_is_never_rounded():
    workflow = ge.Workflow(["k"] >> ops.LambdaOp(lambda col: [v if v < 99 else 0.5 for v in col])).fit(TABLE)
    with pytest.raises(ge.DataError, match=r"gave 0.5 for column k \(the frame, row 2\).*\n.*dtype"):
        workflow.transform(pa.table({"k": [1, 100]}))


def test_integers_that_went_through_floats_are_refused():
    workflow = ge.Workflow(["k"] >> ops.LambdaOp(lambda col: col.map({10: 2**60 + 1, 20: 5, 30: 6}))).fit(TABLE)
    with pytest.raises(ge.DataError, match="too large to be exact"):
        workflow.transform(pa.table({"k": [10, 11]}))


class Centred(ops.UserOperator):
    def transform(self, frame):
        return frame - frame.min()


@pytest.mark.parametrize(
    "graph",
    [
        ["k"] >> ops.LambdaOp(lambda col: col - col.min()),
        ["k"] >> ops.LambdaOp(lambda col: col.fillna(col.max())),
        ["k"] >> ops.LambdaOp(lambda col: col.ffill()),
        ["k"] >> ops.Groupby("k") >> (lambda col: col.cumsum()),
        ["k"] >> ops.Filter(lambda df: df[df.k > df.k.mean()]),
        ["k"] >> Centred(),
    ],
)
@pytest.mark.parametrize("values", [[1, 2, 8, 9], [1, 9, 1, 9], [5]])
def test_a_function_that_looks_at_other_rows_is_refused(graph, values):
    for call in ge.Workflow(graph).fit, ge.Workflow(graph).transform:
        with pytest.raises(ge.WorkflowError, match=r"(?s)depends on other rows.*per_partition=True"):
            call(pa.table({"k": values}))


@pytest.mark.parametrize(
    "function",
    [
        lambda df: df.drop_duplicates(["user", "item"]),
        lambda df: ~df.duplicated("user", keep="last"),
        lambda df: df.groupby("user")["user"].transform("size") >= 2,
        lambda df: df.groupby("user")["user"].transform("size") >= 20,
        lambda df: df.groupby("user")["item"].transform("nunique") >= 2,
        lambda df: df.groupby("item").head(5),
    ],
)
def test_a_filter_that_looks_for_repeats_is_refused_though_the_first_rows_have_none(function):
    table = pa.table({"user": range(100), "item": range(100, 200)})
    with pytest.raises(ge.WorkflowError, match=r"(?s)depends on other rows.*per_partition=True"):
        ge.Workflow(["user", "item"] >> ops.Filter(function)).fit(table)


def test_a_filter_that_was_saved_without_a_trial_still_opens(tmp_path):
    def distinct(frame):
        return frame.drop_duplicates()

    table, document = pa.table({"k": [1, 1, 2]}), tmp_path / "saved" / "workflow.json"
    with pytest.warns(UserWarning, match="distinct"):
        ge.Workflow(["k"] >> ops.Filter(distinct, per_partition=True)).fit(table).save(document.parent)
    saved = json.loads(document.read_text())
    del saved["nodes"][-1]["types"], saved["nodes"][-1]["options"]["per_partition"]
    document.write_text(json.dumps(saved))
    workflow = ge.Workflow.load(document.parent, functions={"distinct": distinct})
    assert workflow.transform(table)["k"].to_pylist() == [1, 2]


def test_a_function_may_be_allowed_to_look_at_other_rows():
    class Allowed(Centred):
        per_partition = True

    table = pa.table({"k": [1, 2, 8, 9]})
    for op, expected in [
        (ops.LambdaOp(lambda col: col - col.min(), per_partition=True), [0, 1, 7, 8]),
        (ops.Filter(lambda df: df.k > df.k.mean(), per_partition=True), [8, 9]),
        (Allowed(), [0, 1, 7, 8]),
    ]:
        assert ge.Workflow(["k"] >> op).fit_transform(table)["k"].to_pylist() == expected


def test_a_lambda_runs_on_a_cluster_and_its_fit_outlives_it(scheduler, tmp_path):
    tens = lambda col: col // 20  # noqa: E731
    workflow = ge.Workflow(
        (["k"] >> ops.LambdaOp(tens) >> ops.Categorify()) + (["n"] >> ops.Filter(lambda df: df.n > 0))
    )
    with ge.cluster(scheduler=scheduler):
        assert workflow.fit_transform(ge.Dataset(TABLE, part_size=1)).to_arrow()["k"].to_pylist() == [4, 3]
    with pytest.warns(ge.GpuEtlWarning, match=r'The fit is saved.*functions=\{"k": ..., "n": ...\}'):
        workflow.save(tmp_path)
    assert {file.suffix for file in tmp_path.iterdir()} == {".json", ".parquet"}
    with pytest.raises(ge.WorkflowError, match=r'functions=\{"n": ...\}'):
        ge.Workflow.load(tmp_path, functions={"k": tens}, trust_code=True)
    loaded = ge.Workflow.load(tmp_path, functions={"k": tens, "n": lambda df: df.n > 0})
    assert loaded.transform_rows([{"k": 5, "n": 1}, {"k": 5, "n": 0}]) == [{"k": 4, "n": 1}]


@pytest.mark.parametrize(("op", "name", "code"), [(ops.LambdaOp(doubled), "doubled", doubled), (Plus(), "Plus", Plus)])
def test_importable_code_needs_trust(op, name, code, here, cli):
    expected = ge.Workflow(["n", "k"] >> op).fit_transform(TABLE)
    ge.Workflow(["n", "k"] >> op).fit(TABLE).save("saved")
    with pytest.raises(ge.WorkflowError, match=f"{code.__module__}:{name}.*trust_code=True"):
        ge.Workflow.load("saved")
    assert ge.Workflow.load("saved", functions={name: code}).transform(TABLE) == expected
    assert cli("verify", "saved").exit_code == cli("inspect", "saved").exit_code == 0


@pytest.mark.parametrize("entry", [{"lambda_op": "spy:f"}, {"filter": {"f": "spy:f"}}, "spy:Op"])
def test_a_workflow_file_imports_nothing_untrusted(entry, here, cli, monkeypatch):
    (here / "spy.py").write_text("f = lambda values: [True] * len(values)\nfrom tests.ops.cases import Plus as Op")
    monkeypatch.syspath_prepend(here)
    monkeypatch.delitem(sys.modules, "spy", raising=False)
    ge.Dataset(TABLE).to_parquet("data")
    features = [{"columns": ["n", "k"], "ops": [entry]}]
    (here / "job.yaml").write_text(json.dumps({"inputs": {"a": "data"}, "features": features, "output": "out"}))
    refused = cli("submit", "job.yaml")
    assert (refused.exit_code, "--trust-code" in refused.output, "spy" in sys.modules) == (2, True, False)
    assert cli("submit", "job.yaml", "--trust-code").exit_code == 0
