"""Operators that drop, repeat or regroup rows, beside other branches."""

import dask.dataframe as dd
import pandas as pd
import pyarrow as pa
import pytest

import gpu_etl as ge
from gpu_etl import ops
from tests.shortcuts import parts, written

TABLE = pa.table({"x": [3, -1, 5, -2, 9, 1], "k": [1, 1, 2, 2, 1, 3], "w": list("abcdef"), "y": [0, 1, None, 1, 0, 1]})
POSITIVE = ["x"] >> ops.Filter("x > 0")
LABEL = ["y"] >> ops.AddTags("target")


def result(graph, table=TABLE):
    return ge.Workflow(graph).fit_transform(ge.Dataset(table, part_size=50)).to_arrow().to_pydict()


def test_filters_in_two_branches_keep_all_rows_aligned(engine):
    assert result(POSITIVE + "w" + (["y"] >> ops.Dropna())) == {"x": [3, 9, 1], "w": ["a", "e", "f"], "y": [0, 0, 1]}


def test_a_statistic_sees_the_rows_of_its_own_branch():
    after, beside = POSITIVE >> ops.NormalizeMinMax(), ["x"] >> ops.NormalizeMinMax() >> ops.Rename(name="all")
    assert result(after + beside) == {"x": [2 / 8, 4 / 8, 1, 0], "all": [5 / 11, 7 / 11, 1, 3 / 11]}


def test_a_dropped_row_is_no_fault_and_a_kept_one_names_its_place():
    assert len(result(POSITIVE >> ops.LogOp(offset=0))["x"]) == 4
    with pytest.raises(ge.DataError, match=r"it holds 1 \(the frame, row 6\)"):
        result(POSITIVE >> ops.LogOp(offset=-1))


def test_a_lag_sees_the_rows_of_its_own_branch():
    every, some = (rows >> ops.DifferenceLag("k") for rows in (["x"], POSITIVE))
    assert result(some + (every >> ops.Rename(name="all"))) == {
        "x_difference_lag_1": [None, None, 6, None],
        "all": [None, None, 10, None],
    }
    other = ["y"] >> ops.Dropna() >> ops.DifferenceLag("k")
    with pytest.raises(ge.WorkflowError, match="Drop the rows once, before both"):
        result(some + other)


def test_a_join_that_repeats_rows_repeats_them_in_every_branch():
    joined = ["k"] >> ops.JoinExternal({"k": [2, 3, 2], "v": [7, 8, 9]}, on="k", how="inner")
    assert result(joined["v"] + "w") == {"v": [7, 9, 7, 9, 8], "w": list("ccddf")}


def test_grouped_columns_cannot_stand_beside_others():
    with pytest.raises(ge.WorkflowError, match="through one Groupby"):
        result((["k", "x"] >> ops.Groupby("k")) + "w")


def test_groups_can_be_filtered_fitted_and_grouped_again():
    counts = ["k", "x"] >> ops.Groupby("k", aggs="count") >> ops.Filter("k < 9") >> ops.Categorify()
    assert result(counts >> ops.Groupby("x_count", aggs="list")) == {"x_count": [3, 4, 5], "k_list": [[5], [4], [3]]}


def test_descending_lists_keep_ties_in_input_order():
    graph = ["k", "w"] >> ops.Groupby("k", "y", ["list", "first"], ascending=False)
    assert result(graph) == {"k": [1, 2, 3], "w_list": [list("bae"), list("dc"), ["f"]], "w_first": list("adf")}


def test_null_keys_are_counted_and_integer_sums_are_exact():
    table = pa.table({"a": [1, 1, None, 1], "b": ["x", "x", "x", None], "n": [2**62, 1, 5, 5]})
    with pytest.warns(ge.GpuEtlWarning, match="Groupby dropped 2 rows with a null key"):
        assert result(["n"] >> ops.Groupby(["a", "b"], aggs="sum"), table) == {"n_sum": [2**62 + 1]}
    with pytest.raises(ge.DataError, match=r"overflows int64 \(the key 1\)"):
        result(["n"] >> ops.Groupby("a", aggs="sum"), pa.table({"a": [1, 1], "n": [2**62] * 2}))


@pytest.mark.parametrize("shuffle", [None, "per_partition", "full"])
def test_every_reader_and_writer_sees_the_kept_rows(here, shuffle):
    kept = ge.Workflow(POSITIVE + "w").transform(ge.Dataset(TABLE, part_size=50))
    assert (kept.num_rows, kept.head(2)["w"].tolist(), len(kept.to_ddf())) == (4, ["a", "c"], 4)
    kept.to_parquet("out", shuffle, output_files=2)
    assert ([len(part) for part in parts("out")], sorted(written("out")["w"].to_pylist())) == ([2, 2], list("acef"))


def test_grouped_rows_can_be_counted_and_looked_at():
    groups = ge.Workflow(["k", "x"] >> ops.Groupby("k", aggs="max")).transform(ge.Dataset(TABLE, part_size=50))
    assert (groups.num_rows, groups.head(2).values.tolist()) == (3, [[1, 9], [2, 5]])
    assert groups.to_ddf().compute()["x_max"].tolist() == [9, 5, 1]
    with pytest.raises(ge.WorkflowError, match="Split first"):
        groups.split({"train": 0.5, "valid": 0.5})


def test_kept_rows_keep_their_index():
    frame = TABLE.to_pandas().set_axis(list("uvwxyz"))
    assert ge.Workflow(POSITIVE).transform(frame).index.tolist() == list("uwyz")
    lazy = dd.from_pandas(frame, npartitions=2)
    assert ge.Workflow(POSITIVE).transform(lazy).compute()["x"].tolist() == [3, 5, 9, 1]
    lagged = ge.Workflow(["x"] >> ops.DifferenceLag("k") >> ops.FillMissing()).transform(lazy).compute()
    assert lagged.iloc[:, 0].to_dict() == {"u": 0, "v": -4, "w": 0, "x": -7, "y": 10, "z": 0}


@pytest.mark.filterwarnings("ignore:.*depends on other rows")
def test_a_filter_that_loses_its_index_is_refused():
    with pytest.raises(ge.DataError, match="Have it give a mask"):
        ge.Workflow(["x"] >> ops.Filter(lambda df: df[df.x > 0].reset_index(drop=True))).transform(TABLE)


def test_data_with_no_label_skips_only_what_needs_it():
    unlabelled = TABLE.drop_columns("y")
    for dropping in ops.Dropna(), ops.Filter("y == 1"):
        workflow = ge.Workflow(("w" + LABEL) >> dropping).fit(TABLE)
        assert workflow.transform(unlabelled).to_pydict() == {"w": list("abcdef")}
    grouped = ge.Workflow((LABEL["y"] + "k" + "x") >> ops.Groupby("k", aggs="last")).fit(TABLE)
    assert grouped.transform(unlabelled).to_pydict() == {"k": [1, 2, 3], "x_last": [9, -2, 1]}
    for text, table in ("y == 1 and x > 0", unlabelled), ("k == 1", TABLE.drop_columns("k")):
        with pytest.raises(ge.WorkflowError, match="The data has no column"):
            ge.Workflow((["w"] >> ops.Filter(text)) + LABEL).fit(TABLE).transform(table)


def test_a_branch_that_is_not_kept_still_filters(here):
    pd.DataFrame({"k": [1, 2], "v": ["one", "two"]}).to_csv("names.csv", index=False)
    ge.Dataset(TABLE).to_parquet("data")
    (here / "jobs").mkdir()
    (here / "jobs/job.yaml").write_text("""
inputs: {a: ../data}
features:
  - {columns: [x], ops: [filter: x > 1], keep: false}
  - {columns: [k], ops: [join_external: {df_ext: ../names.csv, on: k}]}
output: out
""")
    assert ge.submit("jobs/job.yaml", dry_run=True)["plan"]["columns"][1]["columns"] == "v"
    ge.submit("jobs/job.yaml")
    assert written("jobs/out/a")["v"].to_pylist() == ["one", "two", "one"]
    (here / "names.csv").write_text("k,v\n1,uno\n")
    with pytest.raises(ge.OutputError, match="a different job"):
        ge.submit("jobs/job.yaml")


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"k": ["1"], "v": [1]}, "k is int64 in the data, but string in the table"),
        ({"k": [1.5], "v": [1]}, "where it holds 1.5"),
        ({"k": [1], "w": [1]}, "both have 'w'"),
        ({"key": [1]}, "no column 'k'. Did you mean 'key'"),
    ],
)
def test_a_table_that_does_not_suit_is_refused(table, message):
    with pytest.raises(ge.WorkflowError, match=message):
        result(["k", "w"] >> ops.JoinExternal(table, on="k"))


def test_a_workflow_can_be_fitted_on_grouped_ids():
    first = ge.Workflow(["w"] >> ops.Categorify() >> ops.Groupby("k", aggs="max")).fit(TABLE)
    second = ge.Workflow(["w_max"] >> ops.NormalizeMinMax())
    assert second.fit_transform(first.transform(ge.Dataset(TABLE))).to_arrow()[0].to_pylist() == [0.5, 0, 1]


@pytest.mark.parametrize(
    ("dtype", "low", "high"), [("uint64", 1, 2**64 - 1), ("int8", -128, -3), ("float32", -2.5, -0.0)]
)
def test_a_groups_extremes_skip_its_nulls(dtype, low, high):
    table = pa.table({"k": [1, 2, 1, 3, 1, 4, 4], "v": pa.array([None, None, high, low, low, None, high], dtype)})
    found = result(["k", "v"] >> ops.Groupby("k", aggs={"v": ["min", "max"]}), table)
    assert (found["v_min"], found["v_max"]) == ([low, None, low, high], [high, None, low, high])
