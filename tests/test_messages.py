"""What a user sees: quick refusals, progress, and the names of things."""

import io
import json
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import gpu_etl as ge
from gpu_etl import ops
from gpu_etl.core import live_progress

pytestmark = pytest.mark.usefixtures("here")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"output": {"path": "out", "files": 10**9}}, "up to 100,000"),
        ({"output": {"path": "out", "format": "hugectr", "options": {"gpus": 10**9}}}, "up to 100,000"),
        ({"read": {"part_size": 1}}, "the limit is 10,000"),
        (
            {"features": [{"columns": ["k"], "ops": [{"list_slice": {"start": 10**9, "pad": True}}]}]},
            "limit is 100,000",
        ),
    ],
)
def test_a_setting_past_its_limit_is_refused_before_any_pass(cli, here, stages, settings, message):
    (here / "data.csv").write_text("k\n" + "12345\n" * 5000)
    job = {"inputs": {"a": "data.csv"}, "features": [{"columns": ["k"]}], "output": "out"}
    (here / "job.yaml").write_text(json.dumps(job | settings))
    result = cli("submit", "job.yaml")
    assert (result.exit_code, message in result.stderr, stages) == (2, True, []), result.stderr


def test_the_limits_hold_in_python_too():
    table = pa.table({"k": range(5000)})
    with pytest.raises(ge.WorkflowError, match="part_size is 1 B, which cuts 40 kB into 40,000 partitions"):
        ge.Dataset(table, part_size=1).to_arrow()
    with pytest.raises(ge.WorkflowError, match="1,000,000,000 files are too many"):
        ge.Dataset(table).to_parquet("out", output_files=10**9)


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize(
    ("stream", "pause", "is_shown"), [(Terminal, 0, True), (Terminal, 600, False), (io.StringIO, 0, False)]
)
def test_a_fit_that_takes_a_while_shows_progress_on_a_terminal(monkeypatch, stream, pause, is_shown):
    monkeypatch.setattr(live_progress, "PAUSE_SECONDS", pause)
    monkeypatch.setattr(sys, "stderr", stream())
    ge.Workflow(["k"] >> ops.Normalize()).fit(pa.table({"k": range(1500)}))
    shown = sys.stderr.getvalue()
    assert ("\r100% fit data: 1,500 rows" in shown and shown.endswith("\n")) if is_shown else shown == ""


def test_a_list_of_lists_is_named_whole():
    table = pa.table({"v": [[[1], [2, 3]]]})
    pq.write_table(table, "in.parquet")
    for data in table, "in.parquet":
        with pytest.raises(ge.DataError, match="v is stored as list<list<int64>>,"):
            ge.Workflow(["v"] >> ops.Categorify()).fit(data)


def test_inspect_takes_a_name_that_looks_like_a_range(cli, here):
    (here / "in.csv").write_text("x1..x3,y\n7,8\n")
    [found] = json.loads(cli("inspect", "in.csv", "--json").stdout)
    assert [(column["name"], column["example"]) for column in found["columns"]] == [("x1..x3", "7"), ("y", "8")]


def test_groupbys_lists_are_tagged_as_lists():
    graph = ["k", "v"] >> ops.Groupby("k", aggs=["list", "last"])
    schema = ge.Workflow(graph).fit(pa.table({"k": [1, 1], "v": [2, 3]})).output_schema
    assert schema.select_by_tag("list").column_names == ["v_list"]
