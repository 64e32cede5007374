"""What a power cut may leave of an output, and that a rerun mends it."""

import os
from pathlib import Path

import pyarrow as pa
import pytest

import gpu_etl as ge
from gpu_etl import ops
from gpu_etl.tools.verification import verify_path
from tests.jobs import digests, make_job
from tests.shortcuts import snapshot, written

pytestmark = pytest.mark.usefixtures("here")

TEARS = {
    "empty": lambda data: b"",
    "zeros": lambda data: bytes(len(data)),
    "first bytes": lambda data: data[:7],
    "half": lambda data: data[: len(data) // 2].ljust(len(data), b"\0"),
}


def tear(name, how):
    Path(name).write_bytes(TEARS[how](Path(name).read_bytes()))


def test_files_and_their_names_are_synced_before_the_marker_that_lists_them(here, monkeypatch):
    make_job(rows=9)
    events, replace, fsync = [], os.replace, os.fsync
    monkeypatch.setattr(os, "fsync", lambda file: events.append(("sync", os.fstat(file).st_ino)) or fsync(file))
    monkeypatch.setattr(os, "replace", lambda old, new: events.append(("name", new)) or replace(old, new))
    ge.submit("job.yaml")
    for marker in (here / "out/train/_manifest.json", here / "out/workflow/workflow.json"):
        sealed, folder = events.index(("name", str(marker))), ("sync", marker.parent.stat().st_ino)
        for file in marker.parent.iterdir():
            named = events.index(("name", str(file)))
            assert ("sync", file.stat().st_ino) in events[:named]
            assert file == marker or folder in events[named:sealed]
        assert {folder, ("sync", (here / "out").stat().st_ino)} <= set(events[sealed:])


@pytest.mark.parametrize("how", TEARS)
@pytest.mark.parametrize("overwrite", [False, True])
def test_a_job_runs_again_over_torn_markers(how, overwrite):
    expected = make_job(rows=9)
    ge.submit("job.yaml")
    for name in ("train/_manifest.json", "workflow/workflow.json", "report.json"):
        tear(f"out/{name}", how)
    with pytest.raises(ge.DataError, match="unfinished"):
        ge.Dataset("out/train")
    assert (ge.submit("job.yaml", overwrite=overwrite)["status"], digests()) == ("done", expected)
    assert [verdict["problems"] for verdict in verify_path("out")] == [[]] * 3


def test_torn_output_inside_the_input_is_not_read_back(here):
    (here / "data").mkdir()
    (here / "data/a.csv").write_text("n\n1\n2\n")
    (here / "job.yaml").write_text("inputs: {train: data}\nfeatures: [{columns: [n]}]\noutput: data/out")
    ge.submit("job.yaml")
    tear("data/out/train/_manifest.json", "empty")
    assert ge.submit("job.yaml")["outputs"]["train"]["rows"] == 2


def test_only_files_with_our_names_go_with_a_torn_manifest(here):
    ge.Dataset(pa.table({"n": range(9)})).to_parquet("out", output_files=3)
    tear("out/_manifest.json", "empty")
    (here / "out/_notes").write_text("mine")
    (here / "out/sales-2026-03.parquet").write_text("mine")
    before = snapshot(here / "out")
    with pytest.raises(ge.OutputError, match=r"sales-2026-03\.parquet is not part of an output"):
        ge.Dataset(pa.table({"n": [7]})).to_parquet("out", overwrite=True)
    assert snapshot(here / "out") == before
    (here / "out/sales-2026-03.parquet").unlink()
    ge.Dataset(pa.table({"n": [7]})).to_parquet("out")
    assert sorted(os.listdir("out")) == ["_manifest.json", "_notes", "part-00000.parquet"]
    assert written("out")["n"].to_pylist() == [7]


def test_a_torn_workflow_owns_no_parts(here):
    (here / "saved").mkdir()
    (here / "saved/workflow.json").touch()
    (here / "saved/part_0.parquet").write_text("mine")
    with pytest.raises(ge.OutputError, match=r"part_0\.parquet is not part of an output"):
        ge.Workflow(["x"] >> ops.Categorify()).fit(pa.table({"x": ["a"]})).save("saved")
    assert (here / "saved/part_0.parquet").read_text() == "mine"


def test_a_page_that_a_power_cut_left_as_zeros_is_replaced(here):
    make_job(rows=9)
    ge.submit("job.yaml")
    tear("out/report.html", "zeros")
    ge.submit("job.yaml", overwrite=True)
    assert (here / "out/report.html").read_text().startswith("<")


def test_an_export_runs_again_over_a_torn_manifest(here):
    (here / "edges.csv").write_text("src,dst\n1,2\n2,3\n")
    (here / "job.yaml").write_text(
        "inputs: {train: edges.csv}\nfeatures: [{columns: [[src, dst]], ops: [categorify]}]\n"
        "output: {path: out, format: marius}"
    )
    ge.submit("job.yaml")
    (here / "out/part-00000.parquet").write_text("mine")
    before = snapshot(here / "out/edges")
    tear("out/_manifest.json", "half")
    assert (ge.submit("job.yaml")["status"], snapshot(here / "out/edges")) == ("done", before)
    assert (here / "out/part-00000.parquet").read_text() == "mine"


def test_a_workflow_is_saved_again_over_a_torn_one():
    table = pa.table({"x": list("abb"), "y": list("ccd")})
    ge.Workflow(["x", "y"] >> ops.Categorify()).fit(table).save("saved")
    tear("saved/workflow.json", "zeros")
    ge.Workflow(["y"] >> ops.Categorify()).fit(table).save("saved")
    assert sorted(os.listdir("saved")) == ["vocabulary-000-y.parquet", "workflow.json"]
