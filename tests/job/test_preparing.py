"""`prepare:` and `earlier` in a job: where the split falls, the report, the job's identity, and resuming."""

import gzip
import json
import shutil

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
import yaml
from hypothesis import example, given, settings
from hypothesis import strategies as st

import gpu_etl as ge
from gpu_etl import ops
from gpu_etl.execution.runner import Runner
from gpu_etl.sources.text.source import TextSource
from tests.events import assert_same, generated, sql
from tests.shortcuts import committed, written

EVENTS = generated(300).drop_null()
BOUNDARY = 1_700_000_000 + 170 * 3600
FEATURES = [
    {"columns": "rating", "ops": [{"rolling": {"key": "user", "time": "ts", "windows": "2d", "aggs": "sum"}}]},
    {"columns": "item", "ops": [{"history": {"key": "user", "time": "ts", "length": 3, "ties": "order"}}]},
    {"columns": ["user", "item", "ts"]},
]
GRAPH = (
    (["rating"] >> ops.Rolling("user", "ts", "2d", "sum"))
    + (["item"] >> ops.History("user", "ts", 3, ties="order"))
    + ["user", "item", "ts"]
)
STEPS = [
    {"drop_duplicates": {"on": ["user", "ts"]}},
    {"k_core": {"user": 4, "item": 3}},
    {"join": {"table": "plans.parquet", "on": "user", "time": "ts", "time_ext": "since", "columns": "plan"}},
    {"sample": {"fraction": 0.5, "where": "rating < 3", "weight": "w", "only": ["train"]}},
    {"negatives": {"user": "user", "item": "item", "count": 2, "label": "y", "copy": "ts", "only": "valid"}},
    {"join": {"table": {"path": "items.csv", "read": {"dtypes": {"brand": "string"}}}, "on": "item"}},
]


def submit(document, **options):
    with open("job.yaml", "w") as file:
        yaml.safe_dump({"output": "out"} | document, file, sort_keys=False)
    return ge.submit("job.yaml", **options)


@pytest.fixture
def job(here):
    pq.write_table(EVENTS, "events.parquet", row_group_size=60)
    pq.write_table(pa.table({"user": [0, 0, 1], "since": [0, BOUNDARY, 0], "plan": list("abc")}), "plans.parquet")
    (here / "items.csv").write_text("item,brand\n" + "".join(f"{item},0{item % 3}\n" for item in range(40)))
    return {
        "inputs": {"events": "events.parquet"},
        "read": {"part_size": 2000},
        "prepare": STEPS,
        "split": {"column": "ts", "boundaries": {"valid": BOUNDARY}},
        "features": [*FEATURES, {"columns": ["plan", "brand", "w", "y"]}],
    }


def test_a_job_gives_what_the_methods_do_and_reports_each_step(job, here):
    submit(job)
    unique = ge.Dataset(EVENTS).drop_duplicates(["user", "ts"])
    core = unique.k_core({"user": 4, "item": 3})
    whole = core.join("plans.parquet", "user", time="ts", time_ext="since", columns="plan")
    parts = whole.split(column="ts", boundaries={"valid": BOUNDARY})
    train = parts["train"].sample(0.5, where="rating < 3", weight="w")
    valid = parts["valid"].negatives("user", "item", 2, label="y", copy="ts")
    for name, rows, own, constant in ("train", train, "w", "y"), ("valid", valid, "y", "w"):
        expected = ge.Workflow(GRAPH + "plan" + own).transform(rows).to_arrow()
        found = written(f"out/{name}")
        assert_same(found.select(expected.column_names), expected)
        assert set(found[constant].to_pylist()) == {1}
        assert found["brand"].to_pylist() == [f"0{item % 3}" for item in found["item"].to_pylist()]

    steps = json.loads((here / "out/report.json").read_text())["steps"]
    planned = pc.less(core.to_arrow()["user"], 2).to_pylist()
    assert [tuple(step.values()) for step in steps] == [
        (1, "drop_duplicates", "events", len(EVENTS), unique.num_rows, None),
        (2, "k_core", "events", unique.num_rows, len(planned), None),
        (3, "join", "events", len(planned), len(planned), sum(planned) / len(planned)),
        (4, "sample", "train", parts["train"].num_rows, train.num_rows, None),
        (5, "negatives", "valid", parts["valid"].num_rows, 3 * parts["valid"].num_rows, None),
        (6, "join", "train", train.num_rows, train.num_rows, 1),
        (6, "join", "valid", valid.num_rows, valid.num_rows, 1),
    ]
    assert "5. negatives" in (here / "out/report.html").read_text()


def test_a_dry_run_makes_no_pass(job, stages):
    plan = submit(
        job | {"features": [{"columns": ["item", "brand"], "ops": "categorify"}, *FEATURES[:2]]}, dry_run=True
    )["plan"]
    assert [step["step"] for step in plan["prepare"]] == [next(iter(step)) for step in STEPS]
    assert plan["nodes"][1]["node"] == "Union with the events of the whole timeline"
    assert stages == []


def test_each_joined_table_has_its_own_quarantine(here):
    pq.write_table(pa.table({"k": [1, 2, 3]}), "events.parquet")
    (here / "a.csv").write_text("k,x\n1,10\n2,20\n3,30\n")
    (here / "b.csv").write_text("k,y\n1,5\n2,6\n")
    tables = [{"path": path, "read": {"on_bad_rows": "quarantine"}} for path in ("a.csv", "b.csv")]
    joins = [{"join": {"table": table, "on": "k"}} for table in tables]
    submit({"inputs": {"events": "events.parquet"}, "prepare": joins, "features": [{"columns": ["x", "y"]}]})
    assert written("out/events").to_pydict() == {"x": [10, 20, 30], "y": [5, 6, None]}


def test_each_joined_table_has_its_own_part_size(here, monkeypatch):
    pq.write_table(pa.table({"k": [1]}), "events.parquet")
    (here / "a.csv").write_text("k,x\n1,10\n")
    (here / "b.csv").write_text("k,y\n1,5\n")
    sizes = {"a.csv": 5000, "b.csv": 7000}
    cut_by, cut = {}, TextSource.cut

    def note_the_size(source, part_size):
        cut_by[source.files[0].location.name] = part_size
        return cut(source, part_size)

    monkeypatch.setattr(TextSource, "cut", note_the_size)
    joins = [{"join": {"table": {"path": path, "read": {"part_size": sizes[path]}}, "on": "k"}} for path in sizes]
    submit({"inputs": {"events": "events.parquet"}, "prepare": joins, "features": [{"columns": ["x", "y"]}]})
    assert cut_by == sizes


def test_each_joined_table_has_its_float_keys_checked(here):
    pq.write_table(pa.table({"k": [1.1, 2.5]}), "events.parquet")
    (here / "a.csv").write_text("k,x\n1.1,1\n2.5,2\n")
    (here / "b.csv").write_text("k,y\n1.10,1\n2.5,2\n1.1,3\n")  # as floats, two of its keys would be one
    joins = [{"join": {"table": path, "on": "k", "many": True}} for path in ("a.csv", "b.csv")]
    with (
        pytest.warns(ge.GpuEtlWarning, match="holds keys such as '1.10'"),
        pytest.raises(ge.GpuEtlError, match="k is float64 in the data, but k is string in the table"),
    ):
        submit({"inputs": {"events": "events.parquet"}, "prepare": joins, "features": [{"columns": ["x", "y"]}]})


def test_a_compressed_file_is_read_with_and_without_a_quarantine(here):
    (here / "rows.csv.gz").write_bytes(gzip.compress(b"n\n" + b"".join(b"%d\n" % n for n in range(2000))))
    inputs = {"checked": {"path": "rows.csv.gz", "read": {"on_bad_rows": "quarantine"}}, "plain": "rows.csv.gz"}
    job = {"inputs": inputs, "fit_on": "checked", "read": {"part_size": 2000}, "features": [{"columns": "n"}]}
    submit(job | {"output": {"path": "out", "files": 2}})
    for name in inputs:
        assert written(f"out/{name}")["n"].to_pylist() == list(range(2000))


def test_a_joined_table_is_part_of_the_jobs_identity(job, here):
    submit(job)
    assert submit(job)["status"] == "already done"
    with (here / "items.csv").open("a") as file:
        file.write("99,09\n")
    with pytest.raises(ge.OutputError, match="a different job"):
        submit(job)


@pytest.mark.parametrize("stride", [pytest.param(3, marks=pytest.mark.slow), 23])
def test_a_job_that_is_stopped_anywhere_resumes(job, here, stride, monkeypatch):
    job |= {"cluster": {"processes": False, "workers": 1, "memory_limit": "200kB"}}
    calls = []
    run = Runner._run

    def run_until(last):
        def counting(runner, *arguments, **options):
            calls.append(arguments[0].__name__)
            if len(calls) == last:
                raise KeyboardInterrupt
            return run(runner, *arguments, **options)

        calls.clear()
        monkeypatch.setattr(Runner, "_run", counting)

    run_until(None)
    submit(job, output="whole")
    total = len(calls)
    for last in range(total, 1, -stride):
        run_until(last)
        with pytest.raises(KeyboardInterrupt):
            submit(job, output=f"out_{last}")
        run_until(None)
        submit(job, output=f"out_{last}")
        assert len(calls) <= total - last + 4  # a pass whose exchange was small enough for memory starts again
        assert committed(here / f"out_{last}") == committed(here / "whole")


@pytest.mark.parametrize("fit_on", [["train"], ["train", "valid"]])
def test_every_input_is_events_for_the_others(here, fit_on):
    timeline = EVENTS.sort_by("ts")
    pq.write_table(timeline[:150], "train.parquet")
    pq.write_table(timeline[150:], "valid.parquet")
    features = [
        FEATURES[0] | {"name": "sums"},
        *FEATURES[1:],
        {"from": "sums", "ops": [{"rename": {"name": "scaled"}}, "normalize"]},
    ]
    sample = {"sample": {"fraction": 0.5, "weight": "w", "only": "train"}}
    inputs = {"train": "train.parquet", "valid": "valid.parquet", "both": "*.parquet"}
    submit({"inputs": inputs, "fit_on": fit_on, "prepare": [sample], "features": features})
    expected = ge.Workflow(GRAPH).transform(timeline)
    assert_same(written("out/valid").drop(["scaled"]), expected[150:])
    assert_same(written("out/both").drop(["scaled"]), expected)
    assert not len(
        sql("from found except all from expected", found=written("out/train").drop(["scaled"]), expected=expected)
    )
    fitted = pa.concat_tables(written(f"out/{name}") for name in fit_on)
    assert pc.mean(fitted["scaled"]).as_py() == pytest.approx(0, abs=1e-6)


def test_the_order_of_the_inputs_is_part_of_the_jobs_identity(job):
    submit({"inputs": {"a": "events.parquet", "b": "events.parquet"}, "fit_on": "a", "features": FEATURES})
    with pytest.raises(ge.OutputError, match="a different job"):
        submit({"inputs": {"b": "events.parquet", "a": "events.parquet"}, "fit_on": "a", "features": FEATURES})


def test_a_step_for_one_input_leaves_the_events_of_another_alone(here):
    for name, columns in {
        "a": {"k": [1], "t": [0]},
        "b": {"k": [1], "t": [1], "y": [7]},
        "y": {"k": [1], "y": [5]},
    }.items():
        pq.write_table(pa.table(columns), name)
    features = [{"columns": "y", "ops": [{"history": {"key": "k", "time": "t", "length": 2}}]}]
    submit(
        {
            "inputs": {"a": "a", "b": "b"},
            "prepare": [{"join": {"table": "y", "on": "k", "only": "a"}}],
            "features": features,
        }
    )
    assert written("out/b").to_pydict() == {"y_history": [[5]]}


def test_a_fit_on_several_parts_takes_their_steps(job):
    submit(job | {"fit_on": ["train", "valid"], "features": [{"columns": "y", "ops": "categorify"}]})
    counts = ge.Workflow.load("out/workflow").vocabulary("y")["count"]
    assert counts.sum() == len(written("out/train")) + len(written("out/valid"))


@settings(max_examples=4)
@given(st.integers(0, 99), st.lists(st.integers(60, 220), min_size=2, max_size=2, unique=True))
def test_a_chain_of_nightly_jobs_gives_the_values_of_one_job(tmp_path_factory, seed, hours):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("nights"))
        timeline = generated(80, seed=seed).filter(pc.field("ts").is_valid()).sort_by("ts")
        edges = [0, *(1_700_000_000 + hour * 3600 for hour in sorted(hours)), 2**40]
        prepare = [{"filter": "rating > 1"}]
        for night in range(3):
            is_tonight = (pc.field("ts") >= edges[night]) & (pc.field("ts") < edges[night + 1])
            pq.write_table(timeline.filter(is_tonight), f"day_{night}.parquet")
            day = {"path": f"day_{night}.parquet", "earlier": "day_*.parquet"}
            workflow = {"fitted": f"out_{night - 1}/workflow"} if night else {"features": FEATURES}
            submit({"inputs": {"day": day}, "prepare": prepare, "output": f"out_{night}"} | workflow)
        submit({"inputs": {"day": "day_*.parquet"}, "prepare": prepare, "features": FEATURES})
        assert_same(pa.concat_tables(written(f"out_{night}/day") for night in range(3)), written("out/day"))


def test_a_saved_workflow_needs_earlier(job):
    submit({"inputs": job["inputs"], "features": FEATURES, "output": "first"})
    with pytest.raises(ge.WorkflowError, match=r"(?s)line 3: Rolling looks at the events before.*`earlier: \[\]`"):
        submit({"inputs": job["inputs"], "fitted": "first/workflow"})
    submit({"inputs": {"events": {"path": "events.parquet", "earlier": []}}, "fitted": "first/workflow"})
    assert_same(written("out/events"), written("first/events"))


@pytest.mark.parametrize(
    ("step", "message"),
    [
        ({"kcore": {"user": 5}}, "There is no step 'kcore'. Did you mean 'k_core'"),
        ({"k_core": {"usr": 5}}, "there is no column 'usr'"),
        ({"sample": {"fraction": 0.5, "only": "trian"}}, "only names 'trian'"),
        ({"sample": 0.5, "only": "train"}, "Put `only` among the step's options"),
        ({"sample": {"share": 0.5}}, "sample has no option 'share'"),
        ({"join": {"on": "user"}}, "join needs the key 'table'"),
        ({"join": {"table": {"path": "items.csv", "read": "csv"}, "on": "item"}}, "read takes a mapping"),
        ({"join": {"table": "absent", "on": "user"}}, "absent"),
    ],
)
def test_a_mistake_in_a_step_has_its_line(job, step, message, stages):
    with pytest.raises(ge.WorkflowError, match=f"job.yaml, line [789]: .*{message}"):
        submit(job | {"prepare": [step]})
    assert stages == []


COUNT_SO_FAR = [{"columns": "v", "ops": [{"rolling": {"key": "u", "time": "ts", "windows": "all", "aggs": "count"}}]}]


def write_times(file, *times):
    file.write_text("u,ts,v\n" + "".join(f"1,{time},10\n" for time in times))


def counts_in(folder):
    return written(folder)[0].to_pylist()


@pytest.mark.parametrize("steps", [[], [{"filter": "v > 0"}], [{"sample": {"fraction": 1.0}}]])
@pytest.mark.parametrize(
    ("filters", "train", "valid"),
    [
        (("ts < 3", "ts >= 3"), [0, 1], [2, 3]),
        (("ts < 4", "ts >= 2"), [0, 1, 2], [1, 2, 3]),
        ((None, "ts >= 3"), [0, 1, 2, 3], [2, 3]),
    ],
)
def test_inputs_that_filter_one_file_see_each_event_once(here, filters, train, valid, steps):
    write_times(here / "e.csv", 1, 2, 3, 4)
    reads = dict(zip(("train", "valid"), filters, strict=True))
    inputs = {name: {"path": "e.csv", "read": {"filter": reads[name]}} for name in reads}
    submit({"inputs": inputs, "prepare": steps, "features": COUNT_SO_FAR})
    assert (counts_in("out/train"), counts_in("out/valid")) == (train, valid)


DAYS = {f"day_{day}.csv": range(4 * day, 4 * day + 4) for day in range(3)}
FILTERS = {
    None: lambda ts: True,
    "ts % 2 == 0": lambda ts: ts % 2 == 0,
    "ts % 4 < 3": lambda ts: ts % 4 < 3,
    "ts % 4 == 3": lambda ts: ts % 4 == 3,
}
SELECTIONS = st.tuples(st.lists(st.sampled_from(list(DAYS)), min_size=1, unique=True), st.sampled_from(list(FILTERS)))


@settings(max_examples=25)
@example([(["day_0.csv"], None), (["day_0.csv"], "ts % 2 == 0"), (["day_0.csv", "day_1.csv"], None)], False)
@given(st.lists(SELECTIONS, min_size=2, max_size=4), st.booleans())
def test_the_events_of_overlapping_inputs_are_their_union(here, selections, has_a_step):
    for name, times in DAYS.items():
        write_times(here / name, *times)
    inputs = {}
    rows = {}
    for number, (files, expression) in enumerate(selections):
        inputs[f"in{number}"] = {"path": sorted(files), "read": {"filter": expression}}
        rows[f"in{number}"] = [ts for name in sorted(files) for ts in DAYS[name] if FILTERS[expression](ts)]
    steps = [{"filter": "v > 0"}] if has_a_step else []
    shutil.rmtree("out", ignore_errors=True)
    submit({"inputs": inputs, "fit_on": "in0", "prepare": steps, "features": COUNT_SO_FAR})
    events = set().union(*rows.values())
    for name, times in rows.items():
        assert counts_in(f"out/{name}") == [sum(event < ts for event in events) for ts in times]


def test_a_filter_takes_no_events_from_files_that_it_does_not_read(here):
    write_times(here / "day_0.csv", 1, 2, 3)
    write_times(here / "day_1.csv", 4, 5, 6)
    night = ge.Dataset("day_1.csv", filter="ts % 2 == 0")
    workflow = ge.Workflow(["v"] >> ops.Rolling("u", "ts", "all", "count"))
    assert workflow.transform(night, earlier=ge.Dataset("day_*.csv")).to_arrow()[0].to_pylist() == [3, 5]


def test_inputs_that_skip_other_lines_of_one_file_are_refused_as_events(here):
    write_times(here / "e.csv", 1, 2, 3, 4)
    last_two = {"skip_rows": 3, "names": ["u", "ts", "v"], "header": False}
    inputs = {"train": {"path": "e.csv", "read": {"skip_footer": 2}}, "valid": {"path": "e.csv", "read": last_two}}
    with pytest.raises(ge.WorkflowError, match=r"e\.csv is read twice, with different lines skipped"):
        submit({"inputs": inputs, "features": COUNT_SO_FAR})
    submit({"inputs": inputs, "features": [{"columns": "ts"}]})
    assert (counts_in("out/train"), counts_in("out/valid")) == ([1, 2], [3, 4])
