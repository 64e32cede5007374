import json
import math
import os
import shutil
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import gpu_etl as ge
from tests.shortcuts import committed, snapshot, written

JOB = """\
inputs: {train: day_0.tsv}
read: {names: [label, I1..I2, C1], dtypes: {C1: hex}}
features:
  - {columns: [C1], ops: [categorify]}
  - {columns: [I1..I2], ops: [fill_missing, log: {offset: 3}]}
  - {columns: [label], tags: [target]}
output: {path: out, files: 2}
"""
ROWS = "1\t5\t-2\tff\n0\t\t-2\t0a\n0\t1\t-2\tff\n"


@pytest.fixture(autouse=True)
def job(here):
    (here / "job.yaml").write_text(JOB)
    (here / "day_0.tsv").write_text(ROWS)


def test_submit_writes_the_layout_and_sums_it_up(cli, here):
    result = cli("submit", "job.yaml")
    assert result.exit_code == 0
    assert "out/train        3 rows in 2 files" in result.stdout
    assert "fit train: 3 rows" in result.stderr and "rows/s" in result.stderr
    assert sorted(path.name for path in (here / "out").iterdir()) == ["report.html", "report.json", "train", "workflow"]
    assert sorted(snapshot(here / "out/train")) == ["_manifest.json", "part-00000.parquet", "part-00001.parquet"]
    assert written("out/train").select(["C1", "I2"]).to_pydict() == {"C1": [3, 4, 3], "I2": [0, 0, 0]}


def test_a_cluster_gives_the_same_summary(cli, scheduler):
    local = json.loads(cli("submit", "job.yaml", "--json", "--workers", 3, "--memory-limit", "1GB").stdout)
    remote = json.loads(cli("submit", "job.yaml", "--json", "--scheduler", scheduler, "--output", "far").stdout)
    assert "3 threads" in local["cluster"] and f"2 workers at {scheduler}" in remote["cluster"]
    assert local["outputs"]["train"] | {"path": "far/train"} == remote["outputs"]["train"]


def test_the_log_trap_fails_with_its_cause_and_leaves_no_output(cli, here):
    (here / "day_0.tsv").write_text(ROWS * 400 + "0\t1\t-3\tff\n" + ROWS)
    result = cli("submit", "job.yaml")
    assert (result.exit_code, result.stdout) == (1, "")
    assert result.stderr.endswith(
        "error: LogOp would write -inf to column I2: it holds -3 (day_0.tsv, row 1,201), "
        "and ln(-3 + 3) is not finite.\n"
        'Put Clip(min_value=0) before it, or set on_nonfinite="null".\n'
    )
    assert [path.name for path in (here / "out").iterdir()] == ["_work"]


def test_mistakes_exit_with_2_and_show_a_traceback_only_on_request(cli):
    for arguments in (
        ["absent.yaml"],
        ["job.yaml", "--var", "X"],
        ["job.yaml", "--workers", 0],
        ["job.yaml", "--nope"],
    ):
        result = cli("submit", *arguments)
        assert (result.exit_code, "Traceback" in result.stderr) == (2, False)
    assert "Traceback" in cli("submit", "absent.yaml", "--debug").stderr


def test_a_dry_run_prints_the_plan_and_writes_nothing(cli, here):
    (here / "job.yaml").write_text(JOB.replace("day_0", "day_${DAY}"))
    plan = " ".join(cli("submit", "job.yaml", "--dry-run", "--var", "DAY=0").stdout.split())
    assert "Fit, pass 1, over train vocabulary C1" in plan
    assert "I1, I2 float32 continuous read int64 > [fill, log, round, finite]" in plan
    assert not (here / "out").exists()


def test_a_finished_job_is_left_alone_and_another_needs_overwrite(cli, here):
    (here / "job.yaml").write_text(JOB.replace("{train: day_0.tsv}", "{train: day_0.tsv, valid: day_0.tsv}"))
    cli("submit", "job.yaml")
    (here / "out/notes.txt").write_text("mine")
    before = committed(here / "out")
    assert "Nothing to do" in cli("submit", "job.yaml").stdout

    (here / "job.yaml").write_text(JOB.replace("offset: 3", "offset: 2"))
    refused, failed = cli("submit", "job.yaml"), cli("submit", "job.yaml", "--overwrite")
    assert (refused.exit_code, "--overwrite" in refused.stderr, failed.exit_code) == (2, True, 1)
    assert committed(here / "out") == before

    (here / "job.yaml").write_text(JOB)
    assert "would be refused" in cli("submit", "job.yaml", "--dry-run").stderr
    shutil.copytree(here / "out/train", here / "out/backup")
    assert "out/valid goes with the old job" in cli("submit", "job.yaml", "--overwrite").stderr
    assert sorted(path.name for path in (here / "out").iterdir()) == [
        "backup",
        "notes.txt",
        "report.html",
        "report.json",
        "train",
        "workflow",
    ]


def test_changed_input_is_another_job_and_a_lost_part_is_written_again(cli, here):
    cli("submit", "job.yaml")
    (here / "out/train/part-00001.parquet").unlink()
    assert (cli("submit", "job.yaml").exit_code, len(written("out/train"))) == (0, 3)
    (here / "day_0.tsv").write_text(ROWS * 2)
    assert cli("submit", "job.yaml").exit_code == 2


def test_inspect_describes_data_outputs_and_workflows(cli):
    cli("submit", "job.yaml")
    [raw] = json.loads(cli("inspect", "day_0.tsv", "--json").stdout)
    assert (raw["separator"], raw["header"], raw["rows"], raw["columns"][1]["null_share"]) == ("\t", False, 3, 1 / 3)
    output, workflow = json.loads(cli("inspect", "out", "--json").stdout)
    assert (output["rows"], output["columns"][0]["table_size"]) == (3, 5)
    assert workflow["statistics"] == [
        {"kind": "vocabulary", "columns": ["C1"], "values": 3, "nulls": 0, "distinct": 2, "kept": 2}
    ]
    for path, phrase in {
        "day_0.tsv": "no header",
        "out/train": "C1 int64 5 categorical",
        "out/workflow": "reads C1 as hex",
        "out/train/part-00000.parquet": "parquet, 2 rows",
    }.items():
        assert phrase in " ".join(cli("inspect", path).stdout.split())


def flip_a_byte(out):
    data = bytearray((out / "part-00000.parquet").read_bytes())
    data[40] ^= 1
    (out / "part-00000.parquet").write_bytes(data)


def edit_manifest(change):
    def edit(out):
        manifest = json.loads((out / "_manifest.json").read_text())
        change(manifest)
        (out / "_manifest.json").write_text(json.dumps(manifest))

    return edit


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (flip_a_byte, "checksum differs"),
        (lambda out: (out / "part-00001.parquet").unlink(), "part-00001.parquet is missing"),
        (lambda out: (out / "_manifest.json").unlink(), "unfinished"),
        (lambda out: (out / "_manifest.json").write_text("{"), "not valid JSON"),
        (lambda out: pq.write_table(pa.table({"x": [1]}), out / "extra.parquet"), "not in the manifest"),
        (lambda out: next((out.parent / "workflow").glob("*.parquet")).write_text(""), "checksum differs"),
        (edit_manifest(lambda m: m["files"].reverse()), "order_digest"),
        (edit_manifest(lambda m: m["files"][0].update(rows=9)), "has 2 rows, not 9"),
        (edit_manifest(lambda m: m["schema"][0].update(table_size=4)), "the id 4, outside its table of 4"),
        (edit_manifest(lambda m: m["schema"][0].update(dtype="int32")), "columns and types"),
        (edit_manifest(lambda m: m.update(job="other")), "a different job"),
    ],
)
def test_verify_finds_damage(cli, here, damage, message):
    cli("submit", "job.yaml")
    assert cli("verify", "out").stdout == "out/train: ok, 3 rows\nout/workflow: ok\n"
    damage(here / "out/train")
    result = cli("verify", "out")
    assert (result.exit_code, message in result.stdout) == (1, True), result.output


def test_verify_finds_an_infinity(cli):
    with pytest.warns(ge.GpuEtlWarning):
        ge.Dataset(pa.table({"x": [1.0, -math.inf]})).to_parquet("out")
    assert "column x holds -inf" in cli("verify", "out").stdout


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "gpu_etl", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "submit" in result.stdout and "typer" in imported
    assert not imported & {"pandas", "dask", "numba", "numpy", "pyarrow", "pydantic"}


@pytest.mark.slow
def test_a_job_on_parquet_never_imports_pandas(here):
    pq.write_table(pa.table({"user": [1, 2, 1], "item": [5, 6, 7], "y": [0, 1, 1]}), "events.parquet")
    sessions = {"groupby": {"groupby_cols": "user", "sort_cols": "y", "aggs": {"item": "list", "y": "max"}}}
    works = {"ids": "categorify", "target": {"target_encoding": {"target": "y", "kfold": 1}}, "sessions": sessions}
    for name, op in works.items():
        features = [{"columns": ["user", "item", "y"], "ops": [op]}]
        job = {"inputs": {"train": "events.parquet"}, "features": features, "output": name}
        (here / f"{name}.yaml").write_text(json.dumps(job))
    code = "import sys, gpu_etl as ge; [ge.submit(n + '.yaml') for n in sys.argv[1:]]; print('pandas' in sys.modules)"
    result = subprocess.run([sys.executable, "-c", code, *works], capture_output=True, text=True, check=True)
    assert result.stdout.split()[-1] == "False"
    assert [pq.read_table(f"{name}/train").num_rows for name in works] == [3, 3, 2]


@pytest.mark.slow
def test_a_first_run_on_a_terminal_notes_the_compiling_and_draws_bars(here):
    environment = os.environ | {"NUMBA_CACHE_DIR": str(here / "cache"), "TTY_COMPATIBLE": "1", "TERM": "xterm"}
    command = [sys.executable, "-m", "gpu_etl", "submit", "job.yaml", "--overwrite"]
    first, second = (subprocess.run(command, env=environment, capture_output=True, text=True) for _ in range(2))
    assert (first.stderr.count("Compiling kernels"), second.stderr.count("Compiling kernels")) == (1, 0)
    assert "━" in first.stderr and "━" not in first.stdout
