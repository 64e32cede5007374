import random
import statistics
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import gpu_etl as ge
from gpu_etl import ops
from tests.jobs import TIGHT
from tests.ops.cases import target_encoding
from tests.shortcuts import snapshot, written

DAYS = [
    pa.table({"k": list("bba"), "n": [1, 2, 3], "y": [1, 0, 1]}),
    pa.table({"k": list("aaadccee"), "n": range(10, 18), "y": [0, 1] * 4}),
]
GRAPH = (["k"] >> ops.Categorify()) + (["n"] >> ops.Normalize())


def entries(workflow):
    return workflow.vocabulary("k").values.tolist()


def test_new_values_follow_the_old_and_scaling_stays(engine):
    workflow = ge.Workflow(GRAPH).partial_fit(DAYS[0]).partial_fit(ge.Dataset(DAYS[1], part_size=40))
    assert entries(workflow) == [["b", 3, 2], ["a", 4, 4], ["c", 5, 2], ["e", 6, 2], ["d", 7, 1]]
    assert workflow.transform_row({"k": "d", "n": 4}) == {"k": 7, "n": 2}


@pytest.mark.parametrize(("options", "kept", "rest"), [({"freq_threshold": 2}, "bace", 1), ({"max_size": 6}, "bac", 2)])
def test_the_limits_hold_and_the_rest_is_reported(options, kept, rest):
    workflow = ge.Workflow(["k"] >> ops.Categorify(**options)).fit(DAYS[0])
    with pytest.warns(ge.GpuEtlWarning, match=f"stay unknown.*: {rest} in k"):
        assert "".join(workflow.partial_fit(DAYS[1]).vocabulary("k")["value"]) == kept


def test_a_supplied_vocabulary_grows_too(tmp_path):
    workflow = ge.Workflow(["k"] >> ops.Categorify(vocabs={"k": ["z", "a"]})).fit(DAYS[0])
    workflow.partial_fit(pa.table({"k": list("aq")})).save(tmp_path)
    assert entries(ge.Workflow.load(tmp_path)) == [["z", 3, 0], ["a", 4, 1], ["q", 5, 1]]


def test_updating_all_equals_a_fit_on_all():
    graph = (
        (["n"] >> ops.Normalize())
        + (["n"] >> ops.NormalizeMinMax() >> ops.Rename(name="range"))
        + (["k"] >> ops.JoinGroupby(["n"], ["count", "std", "max"]))
        + (["k"] >> ops.TargetEncoding("y"))
    )
    both, updated = pa.concat_tables(DAYS), ge.Workflow(graph).fit(DAYS[0]).partial_fit(DAYS[1], update="all")
    result = updated.transform(both)
    assert result == ge.Workflow(graph).fit_transform(both)
    assert updated.transform(DAYS[1]) == result[3:]
    numbers = both["n"].to_pylist()
    assert result["n"][0].as_py() == (1 - statistics.mean(numbers)) / statistics.stdev(numbers)


def test_a_day_that_reached_only_the_vocabulary_can_still_reach_the_rest():
    workflow = ge.Workflow(GRAPH).fit(DAYS[0]).partial_fit(DAYS[1]).partial_fit(DAYS[1], update="all")
    assert entries(workflow)[1] == ["a", 4, 4]
    assert workflow.transform_row({"k": "a", "n": 0})["n"] == pytest.approx(
        -114 / 11 / statistics.stdev([1, 2, 3, *range(10, 18)])
    )


def test_absorbed_rows_are_skipped_wherever_they_lie(here, caplog):
    for number, day in enumerate(DAYS):
        day.to_pandas().to_csv(f"day_{number}.csv", index=False)
    ge.Workflow(GRAPH).fit(DAYS[0]).save("first")
    workflow = ge.Workflow.load("first").partial_fit(ge.Dataset("day_*"), update="all")
    assert "already absorbed day_0.csv" in caplog.text
    workflow.save("second")
    assert entries(workflow)[:2] == [["b", 3, 2], ["a", 4, 4]]
    for again in DAYS[1][::-1], pa.concat_tables(DAYS), DAYS[0][:0]:
        ge.Workflow.load("second").partial_fit(again, update="all").save("third", overwrite=True)
        assert snapshot("third") == snapshot("second")


LOG = pa.table(
    {
        "k": [f"k{n * n % 11}" for n in range(120)],
        "n": [n**3 % 101 for n in range(120)],
        "y": [n % 3 % 2 for n in range(120)],
    }
)


def assert_counted_once(workflow, rows):
    assert {value: count for value, _, count in entries(workflow)} == Counter(rows["k"].to_pylist())
    numbers = rows["n"].to_pylist()
    expected = -statistics.mean(numbers) / statistics.stdev(numbers)
    assert workflow.transform_row({"k": "a", "n": 0})["n"] == pytest.approx(expected, 1e-12)


@pytest.mark.twin_on_rapids
@pytest.mark.parametrize("kind", ["csv", "parquet", "frame"])
@pytest.mark.parametrize("grows_at", ["end", "start"])
def test_a_file_that_has_grown_adds_only_its_new_rows(here, engine, kind, grows_at):
    def grown_to(rows):
        table = LOG[:rows] if grows_at == "end" else LOG[-rows:]
        table.to_pandas().to_csv("log.csv", index=False)
        pq.write_table(table, "log.parquet", row_group_size=17)
        return table, ge.Dataset(table if kind == "frame" else f"log.{kind}", part_size=150)

    workflow = ge.Workflow(GRAPH).fit(grown_to(30)[1])
    for rows in 31, 75, 75, 120:
        table, data = grown_to(rows)
        assert_counted_once(workflow.partial_fit(data, update="all"), table)


def test_files_that_grow_side_by_side_in_a_nightly_job(here):
    (here / "next.yaml").write_text("{inputs: {a: '*.parquet'}, fitted: '${A}', update: all}")
    for night, rows in enumerate([10, 25, 40]):
        tables = [LOG[40 * number :][:rows] for number in range(3 if night else 2)]
        for number, table in enumerate(tables):
            pq.write_table(table, f"{number}.parquet")
        if night:
            ge.submit("next.yaml", variables={"A": f"night-{night - 1}/workflow"}, output=f"night-{night}")
        else:
            ge.Workflow(GRAPH).fit(ge.Dataset("*.parquet")).save("night-0/workflow")
        assert_counted_once(ge.Workflow.load(f"night-{night}/workflow"), pa.concat_tables(tables))


def events(first, last):
    """Rows that are all distinct, in the order of time."""
    times = np.arange(first, last)
    return pa.table({"k": times * 7919 % 101, "n": times})


@pytest.mark.twin_on_rapids
@pytest.mark.parametrize("rows", [100, 5000])
@pytest.mark.parametrize(
    ("later", "finding"),
    [
        (lambda rows: events(rows, 3 * rows), "rolling window"),
        (lambda rows: events(rows, 3 * rows).sort_by([("n", "descending")]), "rolling window"),
        (lambda rows: events(0, 3 * rows).sort_by("k"), "mixed in"),
    ],
)
def test_absorbed_rows_that_cannot_be_skipped_stop_an_update_of_all(here, engine, later, finding, rows):
    ge.Workflow(GRAPH).fit(ge.Dataset(events(0, 2 * rows), part_size=30_000)).save("saved")
    workflow = ge.Workflow.load("saved")
    with pytest.raises(ge.DataError, match=f"(?s){finding}.*new rows alone"):
        workflow.partial_fit(ge.Dataset(later(rows), part_size=20_000), update="all")
    workflow.partial_fit(events(2 * rows, 3 * rows), update="all")
    whole = events(0, 3 * rows)
    assert workflow.transform(whole)["n"] == ge.Workflow(GRAPH).fit_transform(whole)["n"]
    with pytest.raises(ge.DataError, match="rolling window"):
        workflow.partial_fit(events(5 * rows // 2, 4 * rows), update="all")
    workflow.partial_fit(events(5 * rows // 2, 4 * rows), update="vocabulary")


@pytest.mark.parametrize(
    "keys",
    [
        lambda rng: rng.integers(0, 5, 3000),
        lambda rng: rng.integers(0, 10_000, 3000),
        lambda rng: np.arange(3000),
    ],
    ids=["few values", "some repeats", "a row a day for each user"],
)
def test_rows_that_recur_by_chance_are_new(keys):
    rng = np.random.default_rng(0)
    days = [pa.table({"k": keys(rng), "n": rng.integers(0, 2, 3000)}) for _ in range(2)]
    workflow, both = ge.Workflow(GRAPH).fit(days[0]).partial_fit(days[1], update="all"), pa.concat_tables(days)
    assert workflow.transform(both)["n"] == ge.Workflow(GRAPH).fit_transform(both)["n"]


def test_a_grown_file_is_encoded_out_of_fold():
    workflow = ge.Workflow(["k"] >> ops.TargetEncoding("y", p_smooth=2)).fit(LOG[:50])
    workflow.partial_fit(ge.Dataset(LOG, part_size=150), update="all")
    assert workflow.transform(LOG).to_pylist() == target_encoding(["k"], 3)(LOG.to_pylist(), LOG.to_pylist())


@pytest.mark.parametrize(
    ("graph", "mode", "message"),
    [
        (["n"] >> ops.FillMedian(), "all", "FillMedian of n cannot be updated"),
        (["n"] >> ops.Normalize() >> ops.NormalizeMinMax(), "all", "fitted on what Normalize gave"),
        (["k"] >> ops.Categorify(2) >> ops.TargetEncoding("y"), "all", "fitted on what Categorify gave"),
        (["k"] >> ops.Categorify() >> ops.OffsetIds(), "vocabulary", "OffsetIds numbers ids by the sizes"),
        (["k"] >> ops.Categorify(single_table=True), "vocabulary", "would move the ids"),
        (GRAPH, "everything", "not a valid choice"),
    ],
)
def test_what_cannot_be_updated_is_refused(graph, mode, message):
    with pytest.raises(ge.WorkflowError, match=message):
        ge.Workflow(graph).fit(DAYS[0]).partial_fit(DAYS[1], update=mode)


def test_a_column_that_was_dropped_stays_dropped():
    graph = ["k", "n"] >> ops.Categorify() >> ops.DropLowCardinality()
    assert ge.Workflow(graph).fit(DAYS[0][:2]).partial_fit(DAYS[1]).output_schema.column_names == ["n"]


@pytest.mark.parametrize("where", ["tight", "cluster"])
def test_a_nightly_job_keeps_every_id(here, scheduler, where):
    rng = random.Random(0)
    days = [[rng.randrange(1500 * (day + 1)) for _ in range(1500)] for day in range(2)]
    for number, keys in enumerate(days):
        pq.write_table(pa.table({"k": keys}), f"day_{number}.parquet", row_group_size=500)
    (here / "first.yaml").write_text("{inputs: {a: day_0.parquet}, features: [{columns: k, ops: categorify}]}")
    (here / "next.yaml").write_text("{inputs: {a: day_1.parquet}, fitted: '${A}/workflow', update: vocabulary}")
    shape = TIGHT if where == "tight" else {"scheduler": scheduler}
    ge.submit("first.yaml", output="night-0", **shape)
    before = snapshot("night-0")
    for night in 1, 2:
        ge.submit("next.yaml", variables={"A": f"night-{night - 1}"}, output=f"night-{night}", **shape)
    order = []
    for keys in days:
        counts = Counter(keys)
        order += sorted(set(keys) - set(order), key=lambda key: (-counts[key], key))
    ids, counts = {key: 3 + place for place, key in enumerate(order)}, Counter(days[0] + days[1])
    assert written("night-1/a")["k"].to_pylist() == written("night-2/a")["k"].to_pylist() == [ids[k] for k in days[1]]
    assert entries(ge.Workflow.load("night-2/workflow")) == [[key, ids[key], counts[key]] for key in order]
    assert snapshot("night-0") == before
    with pytest.raises(ge.WorkflowError, match="never modified"):
        ge.submit("next.yaml", variables={"A": "night-0"}, output="night-0", overwrite=True)
