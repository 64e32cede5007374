"""No feature may reveal its own row's label, and no label may come from a table that has gone stale."""

import json
import logging
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import gpu_etl as ge
from gpu_etl import ops
from tests.ops.cases import target_encoding
from tests.shortcuts import written

pytestmark = pytest.mark.usefixtures("here")

TARGET = ops.AddTags("target")


def noise(rows=3000, keys=1000, seed=0, binary=True):
    """Labels that have nothing to do with their keys."""
    rng = np.random.default_rng(seed)
    labels = rng.integers(0, 2, rows) if binary else rng.normal(size=rows)
    return pa.table({"n": range(rows), "k": rng.integers(0, keys, rows), "y": labels})


DATA = noise()
ROWS = DATA.to_pylist()
OUT_OF_FOLD = [row["TE_k_y"] for row in target_encoding(["k"], 3)(ROWS, ROWS)]
ENCODING = (["k"] >> ops.TargetEncoding("y", p_smooth=2)) + "n"


def encodings(table):
    return dict(zip(table["n"].to_pylist(), table["TE_k_y"].to_pylist(), strict=True))


def submit(**document):
    Path("job.yaml").write_text(json.dumps(document))
    return ge.submit("job.yaml")


def stored(table=DATA, part_size=5000):
    Path("data").mkdir()
    for number in range(2):
        table[1500 * number :][:1500].to_pandas().to_csv(f"data/{number}.csv", index=False)
    return ge.Dataset("data", part_size=part_size)


def filtered(data, test):
    return ge.Workflow(["n", "k", "y"] >> ops.Filter(test)).transform(data)


SUBSETS = {
    "fractions": lambda data: data.split({"a": 0.3, "b": 0.7})["a"],
    "boundary": lambda data: data.split(column="n", boundaries={"valid": 2000})["train"],
    "last rows": lambda data: data.split(key="k", last={"valid": 1})["valid"],
    "split twice": lambda data: data.split({"a": 0.5, "b": 0.5})["b"].split({"c": 0.5, "d": 0.5})["c"],
    "filter": lambda data: filtered(data, "n != 7"),
    "two filters": lambda data: filtered(filtered(data, "n > 1600"), "n % 3 == 0"),
    "filter of a split": lambda data: filtered(data.split({"a": 0.5, "b": 0.5})["a"], "y == 1"),
}


@pytest.mark.twin_on_rapids
@pytest.mark.parametrize("subset", SUBSETS)
def test_a_split_or_a_filter_of_the_fitted_rows_keeps_their_folds(subset, engine):
    data = stored()
    found = encodings(ge.Workflow(ENCODING).fit(DATA).transform(SUBSETS[subset](data)).to_arrow())
    assert 100 < len(found) < len(DATA)
    assert found == {n: OUT_OF_FOLD[n] for n in found}


def test_folds_are_traced_on_a_cluster(scheduler):
    with ge.cluster(scheduler=scheduler):
        workflow = ge.Workflow(ENCODING).fit(data := stored())
        found = encodings(workflow.transform(SUBSETS["filter of a split"](data)).to_arrow())
    assert found == {n: OUT_OF_FOLD[n] for n in found} != {}


def test_folds_are_traced_through_the_workflows_own_filter_and_join():
    twice = ops.JoinExternal({"y": [1, 1], "copy": [0, 1]}, on="y")
    rows = ["n", "k", "y"] >> ops.Filter("n % 5 != 0") >> twice
    workflow = ge.Workflow((rows[["k", "y"]] >> ops.TargetEncoding("y", p_smooth=2)) + rows["n"]).fit(data := stored())
    fitted = [row for row in ROWS if row["n"] % 5 for _ in range(1 + row["y"])]
    expected = [
        (row["n"], own["TE_k_y"]) for row, own in zip(fitted, target_encoding(["k"], 3)(fitted, fitted), strict=True)
    ]
    found = workflow.transform(data.split({"a": 0.5, "b": 0.5})["a"]).to_arrow()
    kept = set(found["n"].to_pylist())
    assert list(zip(found["n"].to_pylist(), found["TE_k_y"].to_pylist(), strict=True)) == [
        e for e in expected if e[0] in kept
    ]


def test_a_job_that_fits_on_several_parts_encodes_each_out_of_fold():
    stored()
    submit(
        inputs={"all": "data"},
        split={"fractions": {"train": 0.6, "valid": 0.2, "test": 0.2}},
        fit_on=["train", "valid"],
        features=[{"columns": ["k"], "ops": [{"target_encoding": {"target": "y", "p_smooth": 2}}]}, {"columns": ["n"]}],
        output="out",
    )
    found = encodings(written("out/train")) | encodings(written("out/valid"))
    fitted, held_out = [row for row in ROWS if row["n"] in found], [row for row in ROWS if row["n"] not in found]
    definition = target_encoding(["k"], 3)
    assert [found[row["n"]] for row in fitted] == [row["TE_k_y"] for row in definition(fitted, fitted)]
    assert written("out/test").select(["TE_k_y"]).to_pylist() == definition(fitted, held_out)


UNTRACEABLE = {
    "less one": lambda table: table[1:],
    "sample": lambda table: table.take(np.random.default_rng(1).permutation(len(table))[: len(table) // 3]),
    "grown": lambda table: pa.concat_tables([table, noise(300, seed=5).cast(table.schema)]),
    "no target": lambda table: table.drop_columns("y"),
    "sample with no target": lambda table: table[:2000].drop_columns("y"),
}


@pytest.mark.parametrize("subset", UNTRACEABLE)
@pytest.mark.parametrize(("keys", "binary"), [(1000, True), (1000, False), (300, True)])
def test_fitted_rows_that_cannot_be_traced_are_refused(subset, keys, binary):
    table = noise(keys=keys, binary=binary)
    workflow, given = ge.Workflow(ENCODING).fit(table), UNTRACEABLE[subset](table)
    with pytest.raises(ge.DataError, match="out_of_fold"):
        workflow.transform(given)
    assert len(workflow.transform(given, out_of_fold=False)) == len(workflow.transform_rows(given.to_pylist()))
    assert workflow.report(given).to_dict()["inputs"]["data"]["rows"] == len(given)


def test_out_of_fold_settles_it_without_a_leak():
    workflow, sample = ge.Workflow(ENCODING).fit(DATA), UNTRACEABLE["sample"](DATA)
    expected = target_encoding(["k"], 3)(sample.to_pylist(), sample.to_pylist())
    assert workflow.transform(sample, out_of_fold=True).select(["TE_k_y"]).to_pylist() == expected
    assert workflow.transform(DATA.drop_columns("y"), out_of_fold=True)["TE_k_y"].to_pylist() == OUT_OF_FOLD
    with pytest.raises(ge.DataError, match="keep the target column"):
        workflow.transform(DATA[1:].drop_columns("y"), out_of_fold=True)


def test_an_input_of_a_job_and_a_dataset_of_an_export_can_settle_it():
    workflow = ge.Workflow(ENCODING).fit(DATA)
    workflow.save("saved")
    pq.write_table(DATA[1:], "most.parquet")
    with pytest.raises(ge.DataError, match="out_of_fold"):
        submit(inputs={"a": "most.parquet"}, fitted="saved", output="refused")
    submit(inputs={"a": {"path": "most.parquet", "out_of_fold": True}}, fitted="saved", output="out")
    assert written("out/a").select(["TE_k_y"]).to_pylist() == target_encoding(["k"], 3)(ROWS[1:], ROWS[1:])
    scored = workflow.transform(ge.Dataset("most.parquet"), out_of_fold=False)
    ge.export({"train": workflow.transform(ge.Dataset(DATA)), "scored": scored}, "both")
    assert written("both/train")["TE_k_y"].to_pylist() == OUT_OF_FOLD
    assert written("both/scored").select(["TE_k_y"]).to_pylist() == target_encoding(["k"], 1)(ROWS, ROWS[1:])


@pytest.mark.parametrize("keys", [5, 300, 1000, 20_000])
@pytest.mark.parametrize("rows", [20, 1500, 3000, 9000])
def test_new_data_gets_the_full_statistics(keys, rows, caplog):
    fitted, new = noise(keys=keys), noise(rows, keys, seed=1)
    workflow, expected = (
        ge.Workflow(ENCODING).fit(fitted),
        target_encoding(["k"], 1)(fitted.to_pylist(), new.to_pylist()),
    )
    with caplog.at_level(logging.WARNING, "gpu_etl"):
        for given in new, new.drop_columns("y"):
            assert workflow.transform(ge.Dataset(given)).to_arrow().select(["TE_k_y"]).to_pylist() == expected
    assert caplog.messages == []


@pytest.mark.parametrize("binary", [True, False])
def test_new_labels_for_the_same_keys_are_new_data(binary):
    fitted = noise(binary=binary)
    new = fitted.set_column(2, "y", noise(seed=1, binary=binary)["y"])
    workflow = ge.Workflow(ENCODING).fit(fitted)
    assert workflow.transform(new) == workflow.transform(new, out_of_fold=False)


@pytest.mark.parametrize("least", [1, 2, 5])
@pytest.mark.parametrize("columns", [["k", "y"], ["k"]])
def test_new_data_whose_rare_keys_are_merged_or_dropped_is_new_data(least, columns):
    fitted, new = noise(15_000, 10_000), noise(10_000, 10_000, seed=1).select(columns)
    merged = ge.Workflow(["k"] >> ops.Categorify(freq_threshold=least) >> ops.TargetEncoding("y")).fit(fitted)
    assert merged.transform(new) == merged.transform(new, out_of_fold=False)
    is_kept = np.bincount(fitted["k"], minlength=10_000) >= least
    fitted, new = (table.filter(is_kept[table["k"]]) for table in (fitted, new))
    dropped = ge.Workflow(["k"] >> ops.TargetEncoding("y")).fit(fitted)
    assert dropped.transform(new) == dropped.transform(new, out_of_fold=False)


def active_users(seed=0, labels="binary", signal=0.0):
    """No user is rare. The users, with their activity and their tastes, are the same for every seed."""
    users, rng = np.random.default_rng(99), np.random.default_rng(seed)
    keys = np.repeat(np.arange(1000), rng.poisson(users.uniform(80, 200, 1000)))
    values = rng.normal(size=len(keys)) + signal * users.normal(size=1000)[keys]
    targets = {"binary": (values > 0.5).astype(int), "normal": values, "skewed": np.exp(values)}[labels]
    return pa.table({"n": range(len(keys)), "k": keys, "y": targets}).to_pandas()


SAMPLES = {
    "half": lambda rows: rows.sample(frac=0.5, random_state=0),
    "fifth": lambda rows: rows.sample(frac=0.2, random_state=0),
    "bootstrap": lambda rows: rows.sample(frac=1, replace=True, random_state=0),
    "fewer negatives": lambda rows: rows[(rows.y == 1) | (rows.n % 10 == 0)],
}


@pytest.mark.slow
@pytest.mark.parametrize("signal", [0, 0.3])
@pytest.mark.parametrize(
    ("sample", "labels"), [*((name, "binary") for name in SAMPLES), ("fifth", "normal"), ("bootstrap", "skewed")]
)
def test_a_sample_is_refused_where_no_key_is_rare(sample, labels, signal):
    rows = active_users(labels=labels, signal=signal)
    workflow, given = ge.Workflow(ENCODING).fit(rows), SAMPLES[sample](rows)
    with pytest.raises(ge.DataError, match="out_of_fold"):
        workflow.transform(given)
    if not signal and sample != "bootstrap":
        encoded = workflow.transform(given, out_of_fold=True)["TE_k_y"].to_numpy(float)
        assert np.corrcoef(encoded, given.y)[0, 1] < 0.03


@pytest.mark.slow
@pytest.mark.parametrize("signal", [0, 1])
@pytest.mark.parametrize("labels", ["binary", "normal", "skewed"])
def test_held_out_rows_and_the_next_day_are_new_data_where_no_key_is_rare(labels, signal):
    rows = active_users(labels=labels, signal=signal)
    for held_out in SAMPLES["half"](rows), rows.groupby("k").sample(frac=0.2, random_state=0):
        workflow = ge.Workflow(ENCODING).fit(rows.drop(held_out.index))
        for new in held_out, active_users(1, labels, signal):
            assert workflow.transform(new).equals(workflow.transform(new, out_of_fold=False))


def test_a_fixed_number_of_negatives_for_each_click_is_new_data():
    def day(seed):
        keys = np.repeat(active_users(seed).k[::5], 5)
        return pa.table({"n": range(len(keys)), "k": keys, "y": [1, 0, 0, 0, 0] * (len(keys) // 5)})

    workflow = ge.Workflow(ENCODING).fit(day(0))
    assert workflow.transform(day(1)) == workflow.transform(day(1), out_of_fold=False)


def test_rows_held_out_by_key_and_requests_for_known_keys_are_new_data():
    users = pa.table({"n": range(3000), "k": [n // 3 for n in range(3000)], "y": [n // 3 % 5 for n in range(3000)]})
    parts = ge.Dataset(users).split(key="k", last={"valid": 1})
    workflow = ge.Workflow(ENCODING).fit(parts["train"])
    expected = target_encoding(["k"], 1)(parts["train"].to_arrow().to_pylist(), users.to_pylist()[2::3])
    assert workflow.transform(parts["valid"]).to_arrow().select(["TE_k_y"]).to_pylist() == expected
    candidates = DATA[:900].drop_columns("y")
    found = ge.Workflow(ENCODING).fit(DATA).transform(candidates)
    assert found.select(["TE_k_y"]).to_pylist() == target_encoding(["k"], 1)(ROWS, ROWS[:900])


@pytest.mark.parametrize(
    "build",
    [
        lambda **own: (["k"] >> ops.JoinGroupby("y", "mean", **own)) + (["y"] >> TARGET),
        lambda **own: ["k"] >> ops.JoinGroupby(["y"] >> TARGET, "sum", **own),
        lambda **own: (
            (["k"] >> ops.JoinGroupby("y", "max", **own)) + (["y"] >> ops.Expression("y > 0", "hit") >> TARGET)
        ),
        lambda **own: (
            (["k"] >> ops.JoinGroupby(["y"] >> ops.Expression("y * n", "gain"), "std", **own))
            + (["y"] >> ops.AddTags("regression"))
        ),
    ],
)
def test_statistics_of_the_target_by_key_are_refused(build):
    with pytest.raises(ge.WorkflowError, match=r"Use TargetEncoding.*allow_target=True"):
        ge.Workflow(build()).fit(DATA)
    assert len(ge.Workflow(build(allow_target=True)).fit_transform(DATA)) == len(DATA)


def test_counts_and_statistics_of_other_columns_are_no_leak():
    joined = ["k"] >> ops.JoinExternal({"k": [1, 2], "price": [3, 4], "sold": [0, 1]}, on="k")
    graph = (joined["k"] >> ops.JoinGroupby(joined["price"], ["count", "mean"])) + (joined["sold"] >> TARGET)
    found = ge.Workflow(graph).fit_transform(pa.table({"k": [1, 1, 2]}))
    assert found.to_pydict() == {"k_count": [2, 2, 1], "k_price_mean": [3, 3, 4], "sold": [0, 0, 1]}


def night(first, rows=200):
    return pa.table({"request": range(first, first + rows)})


CLICKS = {"request": list(range(0, 200, 4)), "click": [1] * 50}
JOIN = {"join_external": {"df_ext": "clicks.parquet", "on": "request"}}


def first_night(tags):
    pq.write_table(pa.table(CLICKS), "clicks.parquet")
    for number in range(2):
        pq.write_table(night(200 * number), f"night_{number}.parquet")
    features = [
        {"name": "joined", "columns": ["request"], "ops": [JOIN], "keep": False},
        {"from": "joined", "columns": ["click"], "ops": ["fill_missing"], "tags": tags},
    ]
    submit(inputs={"train": "night_0.parquet"}, features=features, output="first")
    assert written("first/train")["click"].to_pylist() == [1, 0, 0, 0] * 50


def test_a_saved_table_does_not_supply_a_later_nights_labels():
    first_night(["target"])
    later = {"fitted": "first/workflow", "output": "second"}
    with pytest.raises(ge.WorkflowError, match=r"(?s)target click comes from the table.*min_match_rate"):
        submit(inputs={"day": "night_1.parquet"}, **later)
    with pytest.raises(ge.CheckFailed, match=r"matches 0\.00% of day"):
        submit(inputs={"day": "night_1.parquet"}, checks={"min_match_rate": 0.2}, **later)
    submit(inputs={"day": "night_0.parquet"}, checks={"min_match_rate": 0.2}, fitted="first/workflow", output="again")
    assert written("again/day")["click"].to_pylist() == [1, 0, 0, 0] * 50


def test_a_workflow_fitted_on_joined_labels_takes_each_nights_own():
    for number in range(2):
        pq.write_table(night(200 * number).append_column("click", [[number, 1] * 100]), f"night_{number}.parquet")
    features = [{"columns": ["click"], "ops": ["fill_missing"], "tags": ["target"]}]
    submit(inputs={"train": "night_0.parquet"}, features=features, output="first")
    submit(inputs={"day": "night_1.parquet"}, fitted="first/workflow", output="second")
    assert written("second/day")["click"].to_pylist() == [1] * 200


def labels_from(table, column):
    pq.write_table(pa.table(table), "clicks.parquet")
    return [
        {"name": "joined", "columns": ["request"], "ops": [JOIN], "keep": False},
        {"from": "joined", "columns": [column], "ops": ["fill_missing"], "tags": ["target"]},
    ]


def test_min_match_rate_lets_a_lasting_attribute_be_the_target():
    features = labels_from({"request": range(400), "brand": [n // 200 for n in range(400)]}, "brand")
    for number in range(2):
        pq.write_table(night(200 * number), f"night_{number}.parquet")
    submit(inputs={"train": "night_0.parquet"}, features=features, output="first")
    later = {"inputs": {"day": "night_1.parquet"}, "fitted": "first/workflow", "output": "second"}
    with pytest.raises(ge.WorkflowError, match=r"set `min_match_rate` in `checks`.*without that JoinExternal"):
        submit(**later)
    submit(checks={"min_match_rate": 1}, **later)
    assert written("second/day")["brand"].to_pylist() == [1] * 200


def test_a_job_stops_when_its_labels_match_no_fitted_row():
    pq.write_table(night(200), "night.parquet")
    job = {"inputs": {"train": "night.parquet"}, "features": labels_from(CLICKS, "click"), "output": "out"}
    with pytest.raises(ge.DataError, match=r"(?s)target click .* matches no row of train.*min_match_rate to 0"):
        submit(**job)
    assert not Path("out/train").exists()
    submit(checks={"min_match_rate": 0}, **job)
    assert written("out/train")["click"].to_pylist() == [0] * 200


def test_a_transform_stops_when_its_labels_match_no_row():
    clicks = (["request"] >> ops.JoinExternal(CLICKS, on="request"))["click"] >> ops.FillMissing()
    for workflow in ge.Workflow(clicks >> TARGET), ge.Workflow(clicks >> TARGET).fit(night(200)):
        with pytest.raises(ge.DataError, match="matches no row"):
            workflow.transform(night(200))
        assert workflow.transform(night(200), min_match_rate=0)["click"].to_pylist() == [0] * 200
        assert workflow.transform(night(0))["click"].to_pylist() == [1, 0, 0, 0] * 50
    assert ge.Workflow(clicks).fit_transform(night(200))["click"].to_pylist() == [0] * 200


def test_a_match_rate_that_collapses_stops_a_job():
    first_night([])
    later = {"inputs": {"day": "night_1.parquet"}, "fitted": "first/workflow", "output": "second"}
    with pytest.raises(ge.DataError, match=r"(?s)matches 0\.0% of the rows of day, and matched 25\.0%.*min_match_rate"):
        submit(**later)
    assert not Path("second/day").exists()
    submit(checks={"min_match_rate": 0}, **later)
    assert written("second/day")["click"].to_pylist() == [0] * 200


@pytest.mark.parametrize("how", ["left", "inner"])
def test_a_match_rate_that_collapses_stops_a_transform(how, engine):
    workflow = ge.Workflow(["request"] >> ops.JoinExternal(CLICKS, on="request", how=how)).fit(night(0))
    later = ge.Dataset(night(190), part_size=300)
    for call in (
        workflow.transform(later).to_arrow,
        workflow.transform(later).to_ddf,
        lambda: workflow.transform(night(190)),
    ):
        with pytest.raises(ge.DataError, match=r"matches 1\.0%"):
            call()
    assert workflow.transform(night(190), min_match_rate=0)["click"].drop_null().to_pylist() == [1, 1]
    with pytest.raises(ge.DataError, match=r"matches 12\.5%.*min_match_rate is 0\.2"):
        workflow.transform(night(100), min_match_rate=0.2)
    # A rate that has only halved, a few rows, and one request for a new key are all ordinary.
    for ordinary in night(100), night(500, 12), pa.table({"request": [999] * 500}):
        assert workflow.transform(ordinary).column_names == ["request", "click"]


def test_the_report_has_each_joins_match_rate_and_added_rows():
    pq.write_table(pa.table({"k": [1, 2, 2, 2], "v": [1, 2, 3, 4]}), "table.parquet")
    pq.write_table(pa.table({"k": [1, 2, 2, 3, 4, -1]}), "train.parquet")
    pq.write_table(pa.table({"k": [1, 9]}), "valid.parquet")
    join = {"join_external": {"df_ext": "table.parquet", "on": "k", "how": "inner"}}
    inputs = {name: f"{name}.parquet" for name in ("train", "valid")}
    submit(inputs=inputs, features=[{"columns": ["k"], "ops": [{"filter": "k > 0"}, join]}], output="out")
    train = {"rows": 5, "rows_matched": 3, "match_rate": 0.6, "rows_added": 4}
    valid = {"rows": 2, "rows_matched": 1, "match_rate": 0.5, "rows_added": 0}
    report = json.loads(Path("out/report.json").read_text())
    assert report["joins"] == [{"on": ["k"], "how": "inner", "inputs": {"train": train, "valid": valid}}]
    assert "<td>60.0%</td>" in Path("out/report.html").read_text()
    [join] = ge.Workflow.load("out/workflow").report(later="valid.parquet").to_dict()["joins"]
    assert join["inputs"] == {"fit": train, "later": valid}


@pytest.mark.parametrize(
    ("names", "fitted"),
    [
        (["valid", "train"], "train"),
        (["test", "monday"], "monday"),
        (["extra", "Training_set"], "Training_set"),
        (["b", "a"], "b"),
        (["testset", "trainset"], "trainset"),
        (["validset", "trainset"], "trainset"),
        (["testData", "trainData"], "trainData"),
        (["testing", "history"], "history"),
        (["evaluation", "fit"], "fit"),
        (["held_out", "main"], "main"),
        (["HoldOut2", "march"], "march"),
        (["latest", "devices"], "latest"),
    ],
)
def test_the_training_input_is_fitted_wherever_it_stands(names, fitted):
    for name in names:
        pq.write_table(pa.table({"k": [name]}), f"{name}.parquet")
    submit(
        inputs={n: f"{n}.parquet" for n in names}, features=[{"columns": ["k"], "ops": ["categorify"]}], output="out"
    )
    assert ge.Workflow.load("out/workflow").vocabulary("k")["value"].tolist() == [fitted]


def test_the_training_part_of_a_split_is_fitted_wherever_it_stands():
    pq.write_table(DATA, "all.parquet")
    split = {"fractions": {"testset": 0.2, "trainset": 0.8}}
    submit(inputs={"all": "all.parquet"}, split=split, features=[{"columns": ["n"], "ops": ["categorify"]}], output="o")
    assert set(written("o/testset")["n"].to_pylist()) == {2}
    assert 2 not in written("o/trainset")["n"].to_pylist()


@pytest.mark.filterwarnings("ignore:The split leaves no rows", "ignore:Categorify found only nulls")
def test_a_job_that_was_fitted_on_no_rows_stops():
    pq.write_table(pa.table({"day": [5, 6]}), "days.parquet")
    job = {"inputs": {"all": "days.parquet"}, "split": {"column": "day", "boundaries": {"valid": 1}}, "output": "out"}
    features = [{"columns": ["day"], "ops": ["categorify"]}]
    with pytest.raises(ge.DataError, match=r"fitted on train, which has no rows.*min_rows: 0"):
        submit(features=features, **job)
    submit(features=features, checks={"min_rows": 0}, **job)
    assert written("out/valid")["day"].to_pylist() == [2, 2]


LISTS = pa.table({"seen": [[7, 8, 7], [9]]})
PAD = ops.ListSlice(-3, pad=True)


@pytest.mark.parametrize(
    "graph",
    [
        ["seen"] >> PAD >> ops.Categorify(),
        ["seen"] >> PAD >> ops.Rename(name="x") >> ops.Cast("int32") >> ops.HashBucket(10),
        ["seen"] >> PAD >> ops.Bucketize([-1, 8]),
        ["seen"] >> ops.Categorify() >> PAD >> ops.OffsetIds(),
        ["seen"] >> ops.Categorify() >> PAD >> ops.SpreadIds(),
        ["seen"] >> PAD >> ops.Normalize(),
        ["seen"] >> PAD >> ops.Clip(min_value=1),
        ["seen"] >> PAD >> ops.Cast("float32") >> ops.LogOp(offset=3),
        ["seen"] >> ops.ListSlice(3, pad=True, pad_value=-1) >> ops.Clip(min_value=0),
    ],
)
def test_padding_never_becomes_an_id_or_a_value(graph):
    with pytest.raises(ge.WorkflowError, match=r"Put ListSlice\(pad=True\) after"):
        ge.Workflow(graph).fit(LISTS)


def test_arithmetic_that_leaves_the_padding_alone_may_follow_it():
    graph = ["seen"] >> PAD >> ops.Clip(min_value=0, max_value=8) >> ops.LogOp()
    assert ge.Workflow(graph).fit_transform(LISTS)["seen"].to_pylist()[1] == [pytest.approx(np.log(9)), 0, 0]


def test_padding_is_known_in_an_output_that_is_read_back():
    ge.Workflow(["seen"] >> PAD).transform(ge.Dataset(LISTS)).to_parquet("padded")
    with pytest.raises(ge.WorkflowError, match="turn its padding into an id"):
        ge.Workflow(["seen"] >> ops.Categorify()).fit(ge.Dataset("padded"))


def test_padding_is_followed_through_workflows_that_need_no_fit():
    padded = ge.Workflow(["seen"] >> PAD).transform(ge.Dataset(LISTS))
    with pytest.raises(ge.WorkflowError, match="turn its padding into an id"):
        ge.Workflow(["seen"] >> ops.HashBucket(10)).transform(padded)
    assert ge.Workflow(["seen"] >> ops.Categorify() >> PAD).fit_transform(LISTS)["seen"].to_pylist() == [
        [3, 4, 3],
        [5, 0, 0],
    ]
