"""Fitting a changed workflow, and keeping all that has not changed."""

import json
from functools import cache
from pathlib import Path
from types import ModuleType

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import gpu_etl as ge
from gpu_etl import ops
from gpu_etl.sources.parquet_source import ParquetPartition
from tests import reference as ref
from tests.ops.cases import CASES
from tests.shortcuts import written

pytestmark = pytest.mark.usefixtures("here")

MONDAY = pa.table({"a": list("xxy"), "b": list("qpp"), "n": [1, 2, 3], "y": [1, 0, 1]})
TUESDAY = pa.table({"a": list("yyzz"), "b": list("qqqr"), "n": [10, 20, 30, 40], "y": [0, 0, 1, 1]})


def refit(caplog, old_graph, new_graph):
    """Give the new workflow, and what the log says was kept and fitted."""
    ge.Workflow(old_graph).fit(MONDAY).save("old", overwrite=True)
    workflow = ge.Workflow(new_graph).fit(TUESDAY, reuse=ge.Workflow.load("old"))
    kept, fitted = (message.partition(": ")[2].removesuffix(".") for message in caplog.messages[-2:])
    return workflow, kept, fitted


def values_of(workflow, column):
    return "".join(workflow.vocabulary(column)["value"])


def test_one_changed_branch_of_27_is_all_that_is_read(monkeypatch):
    cats = [f"C{n}" for n in range(1, 27)]
    first = pa.table({name: [n, n + 1, n + 1] for n, name in enumerate(cats)} | {"I1": [1, 2, 3], "label": [0, 1, 0]})
    second = {name: [n, n, n, n + 1, 99, 99] for n, name in enumerate(cats)} | {"I1": [9] * 6, "label": [1] * 6}
    pq.write_table(pa.table(second), "second.parquet")

    def graph(**thresholds):
        return (cats >> ops.Categorify(freq_threshold=thresholds)) + (["I1"] >> ops.Normalize()) + ["label"]

    old = ge.Workflow(graph()).fit(first)
    read = set()
    batches = ParquetPartition.dictionary_batches

    def spy(partition, engine, columns, diagnostics):
        read.update(columns)
        return batches(partition, engine, columns, diagnostics)

    monkeypatch.setattr(ParquetPartition, "dictionary_batches", spy)
    monkeypatch.setattr(ParquetPartition, "batches", None)
    new = ge.Workflow(graph(C7=2)).fit(ge.Dataset("second.parquet"), reuse=old)
    assert read == {"C7"}
    assert new.vocabulary("C7").values.tolist() == [[6, 3, 3], [99, 4, 2]]
    unchanged = {name: [4, 3, 3] for name in cats if name != "C7"} | {"I1": [-1, 0, 1], "label": [0, 1, 0]}
    assert new.transform(first).drop_columns("C7").to_pydict() == unchanged
    assert set(new.report().to_dict()["columns"]) == set(first.column_names)


@pytest.mark.filterwarnings("ignore:Groupby dropped")
@pytest.mark.parametrize(
    "case", [case for case in CASES if "pad" not in case.options], ids=lambda case: case.kind.__name__
)
def test_a_statistic_after_any_operator_is_kept_through_a_save(case, caplog):
    def graph():
        return case.workflow()._state.graph >> ops.Categorify()

    ge.Workflow(graph()).fit(case.table).save("old")
    old = ge.Workflow.load("old", trust_code=True)
    new = ge.Workflow(graph()).fit(case.table if case.kind is ops.TargetEncoding else case.table[:4], reuse=old)
    assert caplog.messages[-1] == "Fitted afresh: nothing."
    assert new.transform(case.table, earlier=[]) == old.transform(case.table, earlier=[])


def test_names_tags_and_order_make_no_difference(caplog):
    renamed = ["a"] >> ops.AddTags("item") >> ops.Rename(name="c") >> ops.Categorify(dtype="int32")
    new, kept, fitted = refit(caplog, ["a"] >> ops.Categorify(), (["b"] >> ops.Categorify()) + renamed)
    assert (kept, fitted) == ("Categorify of c", "Categorify of b")
    assert (values_of(new, "c"), values_of(new, "b")) == ("xy", "qr")


def add(amount):
    return lambda column: column + amount


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (ops.Clip(min_value=0), ops.Clip(min_value=1)),
        (ops.Filter("y == 0 or n > 0"), ops.Filter("y == 1 or n > 0")),
        (ops.Expression("n + y"), ops.Expression("n - y")),
        (ops.Categorify(), ops.Categorify(max_size=9)),
        (ops.Categorify(vocabs={"n": [1, 2]}), ops.Categorify(vocabs={"n": [2, 1]})),
        (ops.HashBucket(5), ops.HashBucket(6)),
        (ops.LambdaOp(add(1)), ops.LambdaOp(add(2))),
        (ops.LambdaOp(lambda column: column + 1), ops.LambdaOp(lambda column: column - 1)),
        (ops.LambdaOp(add(np.int64(1))), ops.LambdaOp(add(np.int64(2)))),
        (ops.DifferenceLag("a"), ops.DifferenceLag("b")),
    ],
    ids=lambda op: type(op).__name__,
)
def test_a_change_upstream_fits_again_what_follows(old, new, caplog):
    def graph(op):
        return ["n"] >> op >> ops.Rename(name="n") >> ops.NormalizeMinMax()

    earlier = ge.Workflow(graph(old)).fit(MONDAY)
    found = ge.Workflow(graph(new)).fit_transform(TUESDAY, reuse=earlier)
    assert "Kept from the earlier fit: nothing." in caplog.messages
    assert found == ge.Workflow(graph(new)).fit_transform(TUESDAY)


def test_a_new_statistic_is_fitted_on_what_the_kept_ones_give(caplog):
    ids = ["a"] >> ops.Categorify()
    new, kept, fitted = refit(caplog, ids, ids >> ops.JoinGroupby())
    assert (kept, fitted) == ("Categorify of a", "JoinGroupby of a")
    assert new.transform(pa.table({"a": list("xyzw")}))["a_count"].to_pylist() == [None, 2, 2, 2]  # z is unknown


def test_a_joined_table_may_change_as_the_data_may(caplog):
    def graph(shops):
        return ["a"] >> ops.JoinExternal({"a": list("xyz"), "shop": list(shops)}, on="a") >> ops.Categorify()

    new, _, fitted = refit(caplog, graph("sst"), graph("uts"))
    assert (fitted, new.transform(TUESDAY)["shop"].to_pylist()) == (
        "nothing",
        [2, 2, 3, 3],
    )  # y has moved to an unknown shop


def test_a_target_encoding_is_kept_whole_or_not_at_all(caplog):
    old = ["a"] >> ops.TargetEncoding("y")
    smoother = ge.Workflow(["a"] >> ops.TargetEncoding("y", p_smooth=1))
    smoother.fit(MONDAY, reuse=ge.Workflow(old).fit(MONDAY))
    assert caplog.messages[-1] == "Fitted afresh: nothing."
    new, kept, _ = refit(caplog, old, ["a", "b"] >> ops.TargetEncoding("y"))
    assert kept == "nothing"
    assert new.transform(TUESDAY) == ge.Workflow(["a", "b"] >> ops.TargetEncoding("y")).fit_transform(TUESDAY)


def test_another_guess_at_a_type_costs_no_ids_and_a_declared_one_is_a_change():
    Path("first.csv").write_text("k\nff\n10\n10\n")
    Path("second.csv").write_text("k\n7\n10\n")
    graph = ["k"] >> ops.Categorify()
    old = ge.Workflow(graph).fit(ge.Dataset("first.csv"))
    assert ge.Workflow(graph).fit_transform(ge.Dataset("second.csv"), reuse=old).to_arrow()["k"].to_pylist() == [2, 3]
    declared = ge.Workflow(graph).fit(ge.Dataset("second.csv", dtypes={"k": "int32"}), reuse=old)
    assert declared.vocabulary("k")["value"].tolist() == [7, 10]


@pytest.mark.filterwarnings("ignore:Some new values stay unknown")
def test_each_statistic_knows_the_rows_that_it_has_absorbed(caplog):
    ids = ["a"] >> ops.Categorify(freq_threshold=2)
    refit(caplog, ids + "y", ids + (["b"] >> ops.Categorify()))[0].save("new")
    workflow = ge.Workflow.load("new").partial_fit(TUESDAY)
    assert workflow.vocabulary("a").values.tolist() == [["x", 3, 2], ["y", 4, 3], ["z", 5, 2]]
    assert workflow.vocabulary("b").values.tolist() == [["q", 3, 3], ["r", 4, 1]]
    again = ge.Workflow(ids + (["b"] >> ops.Categorify())).fit(MONDAY, reuse=workflow).partial_fit(MONDAY)
    assert again.vocabulary("a")["count"].tolist() == [2, 3, 2]
    assert again.vocabulary("b").values.tolist() == [["q", 3, 4], ["r", 4, 1], ["p", 5, 2]]


def test_ids_that_are_numbered_after_a_changed_table_do_not_move_silently(caplog):
    old = ["a"] >> ops.Categorify(single_table=True)
    new, *_ = refit(caplog, old, ["a", "b"] >> ops.Categorify(single_table=True))
    assert new.transform_row({"a": "x", "b": "q"}) == {"a": 3, "b": 8}
    with pytest.raises(ge.WorkflowError, match=r"The ids of a would all move"):
        refit(caplog, old, ["b", "a"] >> ops.Categorify(single_table=True))
    with pytest.raises(ge.WorkflowError, match="The ids of a_id would all move"):
        refit(caplog, old, ["b", "a"] >> ops.Categorify(single_table=True) >> ops.Rename(postfix="_id"))
    with pytest.warns(ge.GpuEtlWarning, match="The ids of a move"):
        refit(caplog, ["a"] >> ops.Categorify(), ["b", "a"] >> ops.Categorify() >> ops.OffsetIds())


def test_only_a_fitted_workflow_can_be_reused():
    for wrong in "old", ge.Workflow(["a"]):
        with pytest.raises(ge.WorkflowError, match="fitted"):
            ge.Workflow(["a"]).fit(MONDAY, reuse=wrong)


def write_job(data, columns, more=""):
    pq.write_table(data, "data.parquet")
    features = f"[{{columns: {columns}, ops: [categorify]}}, {{columns: [n], ops: [normalize]}}]"
    Path("job.yaml").write_text(f"inputs: {{train: data.parquet}}\nfeatures: {features}\n{more}")


@pytest.mark.parametrize("is_distributed", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_job(cli, is_distributed, request):
    flags = ["--scheduler", request.getfixturevalue("scheduler")] if is_distributed else []
    write_job(MONDAY, "[a]")
    ge.submit("job.yaml", output="old")
    write_job(TUESDAY, "[a, b]", "reuse: old/workflow")
    plan = json.loads(cli("submit", "job.yaml", "--output", "new", "--dry-run", "--json").stdout)["plan"]
    assert plan["passes"] == [[{"statistic": "vocabulary", "columns": "b"}]]
    log = cli("submit", "job.yaml", "--output", "new", *flags).stderr
    assert "Kept from the earlier fit: Categorify of a; Normalize of n." in log
    assert "Fitted afresh: Categorify of b." in log
    expected = {"a": [4, 4, 2, 2], "b": [3, 3, 3, 4], "n": ref.normalize([1, 2, 3], [10, 20, 30, 40])}
    assert written("new/train").to_pydict() == expected
    assert "lies in the output" in cli("submit", "job.yaml", "--output", "old", "--overwrite").stderr
    Path("old").rename("gone")
    assert values_of(ge.Workflow.load("new/workflow"), "a") == "xy"
    assert cli("verify", "new").exit_code == 0


@pytest.mark.parametrize(
    ("rows", "is_kept"), [(slice(0, 3000), False), (slice(500, 3000), False), (slice(1000, 3000), True)]
)
def test_a_target_encoding_is_not_kept_where_its_rows_would_see_their_targets(rows, is_kept, caplog):
    rng = np.random.default_rng(0)
    table = pa.table({"k": rng.integers(2000, size=3000), "n": rng.random(3000), "y": rng.integers(2, size=3000)})
    graph = (["k"] >> ops.TargetEncoding("y")) + ["n", "y"]
    found = ge.Workflow(graph).fit_transform(table[rows], reuse=ge.Workflow(graph).fit(table[:1000]))
    assert (caplog.messages[-1] == "Fitted afresh: nothing.") == is_kept
    assert abs(np.corrcoef(found["TE_k_y"], found["y"])[0, 1]) < 0.1


SCALE = 1


def scaled(column):
    return column * SCALE


def test_a_function_has_changed_if_a_value_that_it_uses_has(monkeypatch):
    graph = ["n"] >> ops.LambdaOp(scaled) >> ops.Normalize()
    ge.Workflow(graph).fit(MONDAY).save("old")
    monkeypatch.setitem(globals(), "SCALE", 1000)
    old = ge.Workflow.load("old", functions={"scaled": scaled})
    assert ge.Workflow(graph).fit_transform(MONDAY, reuse=old)["n"].to_pylist() == [-1, 0, 1]


def with_a_constant(factor):
    class Scale(ops.UserOperator):
        FACTOR = factor

        def transform(self, frame):
            return {"n": frame["n"] * self.FACTOR}

    return Scale()


def with_a_static_method(factor):
    class Scale(ops.UserOperator):
        @staticmethod
        def scale(column):
            return column * factor

        def transform(self, frame):
            return {"n": self.scale(frame["n"])}

    return Scale()


def with_a_helper_in_a_module(factor):
    package = ModuleType("mine")
    package.__path__ = ["mine"]
    package.helpers = ModuleType("mine.helpers")
    package.helpers.__file__ = "mine/helpers.py"
    package.helpers.scale = lambda column: column * factor
    return ops.LambdaOp(lambda column: package.helpers.scale(column))


def with_a_special_method(factor):
    class Scale(ops.UserOperator):
        def __getitem__(self, column):
            return column * factor

        def transform(self, frame):
            return {"n": self[frame["n"]]}

    return Scale()


def with_a_cached_helper(factor):
    get_factor = cache(lambda: factor)
    return ops.LambdaOp(lambda column: column * get_factor())


def with_a_tree_that_refers_to_itself(factor):
    root = {"factor": factor}
    root["child"] = {"parent": root}
    return ops.LambdaOp(lambda column: column * root["child"]["parent"]["factor"])


def with_helpers_that_share_helpers(factor):
    def choosing(first, second):
        return lambda: (first or second)()

    helpers = [lambda: factor] * 2
    for _ in range(40):
        helpers.append(choosing(*helpers[-2:]))
    return ops.LambdaOp(lambda column: column * helpers[-1]())


def with_an_unassigned_variable(factor):
    if not factor:
        limit = 5
    return ops.LambdaOp(lambda column: column * factor if factor else column.clip(upper=limit))


@pytest.mark.parametrize(
    "build",
    [
        with_a_constant,
        with_a_static_method,
        with_a_helper_in_a_module,
        with_a_special_method,
        with_a_cached_helper,
        with_a_tree_that_refers_to_itself,
        with_helpers_that_share_helpers,
        with_an_unassigned_variable,
    ],
)
def test_code_has_changed_exactly_if_something_that_it_reaches_has(build):
    def workflow(factor):
        return ge.Workflow(["n"] >> build(factor) >> ops.Normalize())

    old = workflow(1).fit(pa.table({"n": [1, 2, 3]}))
    later = pa.table({"n": [2, 3, 4]})
    assert workflow(1).fit_transform(later, reuse=old)["n"].to_pylist() == [0, 1, 2]
    assert workflow(1000).fit_transform(later, reuse=old)["n"].to_pylist() == [-1, 0, 1]


def test_harmless_edits_and_a_joins_other_key(caplog):
    def joined(key):
        table = {"k1": list("xyz"), "k2": list("zyx"), "v": [1, 2, 3]}
        return (["a"] >> ops.JoinExternal(table, on="a", on_ext=key))[["v"]] >> ops.Normalize()

    old = ([["a", "b"]] >> ops.Categorify()) + (["n"] >> ops.Expression("n % 2") >> ops.Categorify()) + joined("k1")
    new = ([["b", "a"]] >> ops.Categorify()) + (["n"] >> ops.Expression("n%2") >> ops.Categorify()) + joined("k2")
    assert refit(caplog, old, new)[2] == "Normalize of v"


@pytest.mark.parametrize(("max_rare", "stored"), [(0, []), (1, ["x"])])
def test_a_lower_bound_on_rare_values_holds_at_once(caplog, max_rare, stored):
    new, *_ = refit(caplog, ["a"] >> ops.Categorify(3), ["a"] >> ops.Categorify(3, max_rare=max_rare))
    new.save("new")
    assert [value for file in Path("new").glob("*rare*") for value in pq.read_table(file)[0].to_pylist()] == stored


def test_what_was_fitted_on_kept_ids_cannot_be_updated(caplog):
    ids = ["a"] >> ops.Categorify()
    with pytest.raises(ge.WorkflowError, match="was fitted on what Categorify gave"):
        refit(caplog, ids, ids >> ops.JoinGroupby())[0].partial_fit(TUESDAY[:3], update="all")


def test_an_update_says_once_that_it_cannot_know_the_reused_rows(caplog):
    ids = ["a"] >> ops.Categorify()
    workflow, *_ = refit(caplog, ids + "b", ids)
    with pytest.warns(ge.GpuEtlWarning, match="were known by b too"):
        workflow.partial_fit(TUESDAY.set_column(1, "b", TUESDAY["n"]))
    assert workflow.partial_fit(TUESDAY.select(["a"])).vocabulary("a")["count"].tolist() == [2, 3, 2]


@pytest.mark.filterwarnings("ignore:.*went into quarantine")
def test_a_row_that_a_kept_statistic_cannot_take_is_quarantined():
    write_job(MONDAY, "[a]")
    ge.submit("job.yaml", output="old")
    Path("data.csv").write_text("a,n\nx,1\ny,oops\ny,3\n")
    more = "reuse: old/workflow\non_bad_rows: quarantine\nmax_bad_share: 0.5"
    Path("job.yaml").write_text(Path("job.yaml").read_text().replace("data.parquet", "data.csv") + more)
    ge.submit("job.yaml", output="new")
    assert written("new/train").to_pydict() == {"a": [3, 4], "n": [-1, 1]}
