import json
import math
import shutil
import statistics
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import gpu_etl as ge
from gpu_etl import ops
from gpu_etl.saved.folder import FORMAT_VERSION
from tests import reference
from tests.shortcuts import snapshot

# Each folder holds what `gpu-etl submit workflow.yaml` wrote in that format version. Never write one again.
FIXTURES = Path(__file__).parent / "fixtures"


def test_the_first_format_still_opens(cli):
    folder = FIXTURES / "format-1"
    workflow = ge.Workflow.load(folder / "out/workflow")
    new = pa.table({"key": ["ff", "0a", "77"], "src": ["b", None, "a"], "dst": ["é", "a", "?"], "n": [None, 4, 9]})
    assert workflow.transform(new).to_pydict() == {
        "key": [3, 4, 2],
        "src": [5, 1, 4],
        "dst": [6, 4, 2 + reference.murmur("?") % 2],
        "n": [-1, 1, 1],
        "n_filled": [True, False, False],
        "n_log": [None, pytest.approx(1.7917595), pytest.approx(2.3978953)],
    }
    assert workflow.output_schema.table_sizes == {"key": 5, "src": 7, "dst": 7}
    assert workflow.output_schema["y"].properties == {"unit": "click"}
    assert cli("verify", folder / "out").exit_code == cli("inspect", folder / "out").exit_code == 0
    assert ge.Dataset(folder / "out/train").schema == workflow.output_schema
    assert workflow.partial_fit(new).vocabulary("key")["value"].tolist() == [0xFF, 0x0A, 0x77]


def test_the_second_format_still_opens(cli):
    folder = FIXTURES / "format-2"
    workflow = ge.Workflow.load(folder / "out/workflow", trust_code=True)
    assert workflow.transform_row({"a": "x", "b": 2, "n": None}) == {
        "a_b": 4,
        "n": pytest.approx(math.sqrt(4)),
        "name": "two",
        "a_n_std": pytest.approx(statistics.stdev([1, 9, 4])),
        "TE_a_y": pytest.approx(2 / 3),
    }
    data = ge.Dataset(folder / "data.csv")
    assert workflow.transform(data).to_arrow()["TE_a_y"].to_pylist() == [0, 1, 0, 0.5]  # the folds take turns
    assert workflow.partial_fit(data).vocabulary("a_b").values.tolist() == [
        ["x", 1, 3, 2],
        ["x", 2, 4, 1],
        ["y", 2, 5, 1],
    ]
    assert cli("verify", folder / "out").exit_code == cli("inspect", folder / "out").exit_code == 0


def test_the_third_format_still_opens(cli):
    """The first job saw a: x, x, y. The second kept that vocabulary, and fitted b: p, p, q."""
    folder = FIXTURES / "format-3"
    workflow = ge.Workflow.load(folder / "out/workflow")
    assert workflow.transform_row({"a": "y", "b": "q"}) == {"a": 2, "b": 4}
    with pytest.warns(ge.GpuEtlWarning, match="were known by gone too"):
        workflow.partial_fit(ge.Dataset(folder / "data.csv"))
    assert workflow.vocabulary("a").values.tolist() == [["x", 3, 2], ["y", 4, 2], ["z", 5, 2]]
    assert workflow.vocabulary("b").values.tolist() == [["p", 3, 2], ["q", 4, 1]]
    assert cli("verify", folder / "out").exit_code == cli("inspect", folder / "out").exit_code == 0


@pytest.mark.parametrize("kind", [pa.timestamp("s"), pa.timestamp("s", "Asia/Tokyo"), pa.timestamp("ns"), pa.date32()])
def test_keys_that_are_times_match_in_a_job_and_after_a_save(here, kind):
    table = pa.table({"t": pa.array([1000, 1000, 5], kind)})
    graph = (["t"] >> ops.Categorify()) + (["t"] >> ops.JoinGroupby())
    ge.Workflow(graph).fit(table).save("saved")
    assert ge.Workflow.load("saved").transform(table).to_pydict() == {"t": [3, 3, 4], "t_count": [2, 2, 1]}
    (here / "times.csv").write_text("t\n2020-01-01\n2020-01-01\n2019-01-01\n")
    read = {"dtypes": {"t": "date" if kind == pa.date32() else "timestamp[s]"}}
    job = {"inputs": {"train": "times.csv"}, "read": read, "features": [{"columns": ["t"], "ops": ["categorify"]}]}
    (here / "job.yaml").write_text(json.dumps(job))
    ge.submit("job.yaml", output="out")
    assert pq.read_table("out/train")["t"].to_pylist() == [3, 3, 4]


def test_each_format_version_has_its_fixture():
    assert len(list(FIXTURES.glob("format-*"))) == FORMAT_VERSION


@pytest.mark.parametrize("folder", sorted(FIXTURES.glob("export-*")), ids=lambda folder: folder.name)
def test_every_released_export_still_opens(folder, cli):
    served = ge.Workflow.load(folder / "out/workflow").transform(pa.table({"src": ["b", "a"], "dst": ["c", "?"]}))
    assert served.to_pydict() == {"src": [0, 2], "dst": [1, None]}  # b, a and c are dealt into two ranges of two
    assert "out: ok, 3 rows" in cli("verify", folder / "out").stdout
    assert "num_partitions: 2" in cli("inspect", folder / "out").stdout


@pytest.fixture
def saved(tmp_path):
    ge.Workflow(["x"] >> ops.Categorify()).fit(pa.table({"x": list("bab")})).save(tmp_path / "saved")
    return tmp_path / "saved"


def test_a_vocabulary_is_plain_parquet_with_ids_and_counts(saved):
    [file] = saved.glob("*.parquet")
    assert pq.read_table(file).to_pydict() == {"value": ["b", "a"], "id": [3, 4], "count": [2, 1]}
    assert str(saved.parent) not in (saved / "workflow.json").read_text()


def test_saving_replaces_only_when_asked(saved):
    before, other = snapshot(saved), ge.Workflow(["x"]).fit(pa.table({"x": [1]}))
    with pytest.raises(ge.OutputError, match="overwrite=True"):
        other.save(saved)
    assert snapshot(saved) == before
    other.save(saved, overwrite=True)
    assert list(snapshot(saved)) == ["workflow.json"]


def test_an_unfitted_workflow_can_be_saved_and_fitted_later(tmp_path):
    ge.Workflow(["x"] >> ops.Categorify(max_size=4)).save(tmp_path)
    assert ge.Workflow.load(tmp_path).fit_transform(pa.table({"x": [2, 1]}))["x"].to_pylist() == [2, 3]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 99}, "Upgrade gpu-etl"),
        ({"statistics": []}, "lacks the vocabulary of x"),
        ({"nodes": [{}]}, "damaged"),
        ({"files": [{"path": "../secret"}]}, "plain file names"),
    ],
)
def test_a_damaged_document_is_refused(saved, change, message):
    (saved / "workflow.json").write_text(json.dumps(json.loads((saved / "workflow.json").read_text()) | change))
    with pytest.raises(ge.DataError, match=message):
        ge.Workflow.load(saved)


def test_a_swapped_vocabulary_is_refused(saved, tmp_path):
    ge.Workflow(["x"] >> ops.Categorify()).fit(pa.table({"x": list("aab")})).save(tmp_path / "other")
    shutil.copy(next((tmp_path / "other").glob("*.parquet")), saved)
    with pytest.raises(ge.DataError, match="checksum"):
        ge.Workflow.load(saved)
