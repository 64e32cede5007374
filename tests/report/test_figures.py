import json
import math
import pickle
import random
import struct
from collections import Counter
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import gpu_etl as ge
from gpu_etl import ops
from gpu_etl.engines.histogram import Histogram
from tests.jobs import TIGHT, make_job
from tests.shortcuts import figures, snapshot, written

pytestmark = pytest.mark.usefixtures("here")


def binned(values):
    """By the definition."""
    words = [struct.unpack("q", struct.pack("d", value + 0.0))[0] for value in values if value is not None]
    keys = [word if word >= 0 else word ^ (2**63 - 1) for word in words]
    shift = next(shift for shift in range(64) if len({key >> shift for key in keys}) <= 256)
    return shift, sorted(Counter(key >> shift for key in keys).items())


@pytest.mark.twin_on_rapids
@given(st.integers(0, 99), st.sampled_from([0, 3, 257, 6000]), st.sampled_from(["float64", "int64"]), st.floats(0, 1))
def test_histograms_merge_to_the_definition(engine, seed, rows, dtype, cut):
    rng = random.Random(seed)
    draw = rng.choice([lambda: rng.gauss(0, 9), lambda: rng.gauss(1e9, 99), lambda: -rng.lognormvariate(0, 7)])
    values = [rng.choice([None, -0.0, draw(), draw()]) for _ in range(rows)]
    values = [value if value is None or dtype == "float64" else int(value) for value in values]
    parts = (engine.from_arrow(pa.array(own, dtype)) for own in (values[: int(cut * rows)], values[int(cut * rows) :]))
    one, other = (pickle.loads(pickle.dumps(engine.histogram(part, dtype))) for part in parts)
    total = Histogram.total([one, other])
    assert (total.shift, list(zip(total.bins, total.counts, strict=True))) == binned(values)


def psi(old, new):
    p, q = ([(count + 0.5) / (sum(own) + len(own) / 2) for count in own] for own in (old, new))
    return pytest.approx(sum((b - a) * math.log(b / a) for a, b in zip(p, q, strict=True)))


TRAIN = pa.table({"item": ["a"] * 60 + ["b"] * 30 + ["c"] * 9 + [None], "x": [1] * 50 + [2] * 40 + [None] * 10})
VALID = pa.table({"item": ["a"] * 10 + ["b"] * 25 + ["new"] * 5 + [None] * 10, "x": [1] * 10 + [9] * 20 + [None] * 20})
FEATURES = """features:
  - {columns: [item], ops: [categorify: {num_buckets: 3}]}
  - {columns: [item], ops: [rename: {name: word}]}
  - {columns: [x], ops: [fill_missing: {fill_val: 7}]}
"""


def by_job(more=""):
    pq.write_table(TRAIN, "train", row_group_size=30)
    pq.write_table(VALID, "valid")
    Path("job.yaml").write_text("inputs: {fit: train, valid: valid}\nread: {part_size: 200}\n" + FEATURES + more)
    ge.submit("job.yaml", output="out")
    return figures("out")


def by_python():
    ids, word = ["item"] >> ops.Categorify(num_buckets=3), ["item"] >> ops.Rename(name="word")
    ge.Workflow(ids + word + (["x"] >> ops.FillMissing(7))).fit(TRAIN).save("saved")
    return ge.Workflow.load("saved").report(valid=VALID).to_dict()


@pytest.mark.parametrize("make", [by_job, by_python, lambda: by_job("output: {shuffle: full, files: 3}")])
def test_the_figures_follow_from_the_counts(engine, make):
    columns = make()["columns"]
    item, word, x = (columns[name]["inputs"]["valid"] for name in ("item", "word", "x"))
    assert (columns["item"]["table_size"], item["null_share"], item["unknown_share"]) == (8, 0.2, 5 / 40)
    assert item["top_values"] == [{"value": "b", "count": 25}, {"value": "a", "count": 10}]
    assert [top["count"] for top in columns["item"]["inputs"]["fit"]["top_values"]] == [60, 30, 9]
    assert item["psi"] == psi([60, 30, 9], [10, 25, 5])
    assert word["psi"] == psi([60, 30, 9], [10, 25, 5])
    assert (x["null_increase"], x["psi"]) == (pytest.approx(0.3), psi([50, 40, 0], [10, 0, 20]))
    assert x["histogram"] == {"low": [1, 9], "high": [1, 9], "counts": [10, 20]}
    assert x["written_histogram"] == {"low": [1, 7, 9], "high": [1, 7, 9], "counts": [10, 20, 20]}


def test_a_stored_profile_keeps_opening():
    workflow = ge.Workflow.load(Path(__file__).parents[1] / "fixtures/saved-profile")
    found = [column["inputs"]["data"]["psi"] for column in workflow.report(VALID).to_dict()["columns"].values()]
    assert found == [psi([60, 30, 9], [10, 25, 5])] * 2 + [psi([50, 40, 0], [10, 0, 20])]


def test_lists_count_by_element_and_text_has_few_values_or_none(engine):
    table = pa.table(
        {"tags": [["a", "b"], None, ["a"]] * 100, "url": list(map(str, range(300))), "long": ["x" * 81] * 300}
    )
    workflow = ge.Workflow((["tags"] >> ops.Categorify()) + ["url", "long"]).fit(table)
    columns = workflow.report(table.set_column(0, "tags", [[["a", "z", "z"], None, []] * 100])).to_dict()["columns"]
    tags, url, long = (column["inputs"]["data"] for column in columns.values())
    assert (tags["nulls"], tags["unknown_share"], url["top_values"], long["top_values"]) == (100, 2 / 3, None, None)


@pytest.mark.slow
def test_neither_memory_nor_a_cluster_changes_a_figure(scheduler):
    make_job()
    for name, shape in {"one": {}, "tight": TIGHT, "far": {"scheduler": scheduler}}.items():
        ge.submit("job.yaml", output=name, **shape)
    assert figures("one") == figures("tight") == figures("far")
    assert figures("one")["columns"]["key"]["inputs"]["valid"]["unknown_share"] == 0


def test_the_report_takes_no_pass_of_its_own():
    by_job()
    phases = json.loads(Path("out/report.json").read_text())["phases"]
    assert {p["name"]: p["rows"] for p in phases if "merge" not in p["name"]} == {
        "fit fit": 100,
        "write fit": 100,
        "write valid": 50,
    }


@pytest.mark.parametrize(
    ("check", "passing", "failing", "message"),
    [
        ("max_unknown_share", 0.125, 0.12, "12.50% of item in valid are unknown"),
        ("max_null_increase", 0.3, 0.29, "Nulls of x in valid are up by 30.00%"),
        ("max_psi", 9, 2, "x in valid has drifted"),
        ("min_rows", 50, 51, "valid has 50 rows, and min_rows is 51"),
    ],
)
def test_a_failed_check_commits_nothing(cli, check, passing, failing, message):
    with pytest.raises(ge.CheckFailed, match=message):
        by_job(f"checks: {{{check}: {failing}}}")
    assert all(name.startswith("_work/") for name in snapshot("out"))
    assert message in Path("out/_work/report.html").read_text()
    text = Path("job.yaml").read_text()
    assert cli("submit", "job.yaml", "--output", "out").exit_code == 3
    assert message in cli("submit", "job.yaml", "--output", "out").stderr
    Path("job.yaml").write_text(text.replace(f"{check}: {failing}", f"{check}: {passing}"))
    assert (cli("submit", "job.yaml", "--output", "out").exit_code, Path("out/_work").exists()) == (0, False)
    Path("job.yaml").write_text(text)
    assert cli("submit", "job.yaml", "--output", "out").exit_code == 3
    Path("job.yaml").write_text(text.replace("checks: {", "checks: {on_fail: warn, "))
    with pytest.warns(ge.GpuEtlWarning, match=message):
        assert ge.submit("job.yaml", output="warned")["status"] == "done"


def test_nulls_count_wherever_they_come_from_and_what_is_not_measured_is_named():
    pq.write_table(pa.table({"x": [1] * 300, "y": [1] * 300, "l": [[1]] * 300, "w": ["a"] * 300}), "train")
    pq.write_table(
        pa.table(
            {"x": [1, None] * 150, "y": [1] * 300, "l": [[1, None, 1], None] * 150, "w": list(map(str, range(300)))}
        ),
        "valid",
    )
    Path("job.yaml").write_text(
        "inputs: {train: train, valid: valid}\noutput: out\nchecks: {max_psi: 1}\n"
        "features: [{columns: [y, x], ops: [expression: {expression: y + x, name: z}]}, {columns: [l, w]}]"
    )
    with pytest.warns(ge.GpuEtlWarning, match="max_psi could not be measured for w:"):
        ge.submit("job.yaml")
    assert [figures("out")["columns"][name]["inputs"]["valid"]["null_increase"] for name in "zl"] == [0.5, 0.5]


def test_a_column_can_be_left_out_of_the_checks():
    assert [c["column"] for c in by_job("checks: {max_psi: 2, ignore: x}")["checks"]] == ["item", "word"]
    with pytest.raises(ge.WorkflowError, match="no output column 'xx'"):
        by_job("checks: {ignore: xx}")


def test_a_report_of_someone_elses_stays():
    Path("out").mkdir()
    Path("out/report.html").write_text("mine")
    with pytest.warns(ge.GpuEtlWarning, match="is not gpu-etl's"):
        by_job()
    assert Path("out/report.html").read_text() == "mine"


NIGHTLY = """
inputs: {day: "logs/dt=${DATE}/"}
read: {require: _SUCCESS}
fitted: features/${PREV}/workflow
update: vocabulary
checks: {max_unknown_share: 0.05, max_null_increase: 0.1, max_psi: 0.25, min_rows: 1000, on_fail: fail}
output: {path: "features/${DATE}"}
"""


def test_three_nights_a_repeated_day_and_a_drifted_one(cli):
    def night(date, previous):
        return cli("submit", "daily.yaml", "--var", f"DATE={date}", "--var", f"PREV={previous}")

    def ids(day):
        return dict(ge.Workflow.load(f"features/{day}/workflow").vocabulary("item")[["value", "id"]].values.tolist())

    rng, items = random.Random(0), {}
    for day in range(5):
        Path(f"logs/dt={day}").mkdir(parents=True)
        items[day] = [f"new-{day}" if n < 40 else f"item-{rng.randrange(30)}" for n in range(2000)]
        prices = [rng.gauss(14 if day == 4 else 10, 2) for _ in range(2000)]
        pq.write_table(pa.table({"item": items[day], "price": prices}), f"logs/dt={day}/0.parquet")
        Path(f"logs/dt={day}/_SUCCESS").touch()
    graph = (["item"] >> ops.Categorify()) + (["price"] >> ops.Normalize())
    ge.Workflow(graph).fit("logs/dt=0").save("features/0/workflow")
    Path("daily.yaml").write_text(NIGHTLY)
    for day in (1, 2, 3):
        assert night(day, day - 1).exit_code == 0
        assert ids(day) == ids(day - 1) | {f"new-{day}": 33 + day}
        assert written(f"features/{day}/day")["item"].to_pylist() == list(map(ids(day).get, items[day]))
        assert figures(f"features/{day}")["columns"]["item"]["inputs"]["day"]["unknown_share"] == 0.02
    before = snapshot("features")
    assert ("Nothing to do" in night(3, 2).stdout, snapshot("features")) == (True, before)
    Path("logs/dt=3").rename("logs/dt=again")
    assert night("again", 3).exit_code == 0
    assert (
        ge.Workflow.load("features/again/workflow")
        .vocabulary("item")
        .equals(ge.Workflow.load("features/3/workflow").vocabulary("item"))
    )
    drifted = night(4, 3)
    assert (drifted.exit_code, "price in day has drifted" in drifted.stderr) == (3, True)
    assert [path.name for path in Path("features/4").iterdir()] == ["_work"]
