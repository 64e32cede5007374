"""What `--dry-run` says of tasks and scratch space."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import gpu_etl as ge
from gpu_etl.execution.tasks import TaskGraph
from tests.jobs import TIGHT, make_job

ROOT = Path(__file__).parents[2]
DAY_BYTES = 14_300_000_000  # Criteo 1TB is 24 gzip files, and 343 GB in all


@pytest.fixture(scope="module")
def terabyte(tmp_path_factory):
    """Files of the real sizes that take no room: only their first megabytes are there."""
    folder = tmp_path_factory.mktemp("terabyte")
    command = [sys.executable, ROOT / "benchmarks/make_data.py", folder, "30000", "--files", "1", "--kinds", "gzip"]
    subprocess.run(command, check=True)
    for day in range(24):
        os.truncate(shutil.copy(folder / "gzip/day_0000.gz", folder / f"day_{day}.gz"), DAY_BYTES)
    workflow = (ROOT / "examples/criteo.yaml").read_text().replace("data/tsv/day_*.tsv", "day_*.gz")
    (folder / "bounded.yaml").write_text(workflow)
    (folder / "unbounded.yaml").write_text(workflow.replace("max_size: 10000000, dtype: int32", ""))
    yield folder
    shutil.rmtree(folder)


@pytest.mark.slow
@pytest.mark.parametrize("file", ["bounded.yaml", "unbounded.yaml"])
@pytest.mark.parametrize(("workers", "memory"), [(8, "4GB"), (20, "4GB"), (20, "32GB")])
def test_a_terabyte_takes_under_100_000_tasks(terabyte, file, workers, memory):
    flags = {"scheduler": "tcp://127.0.0.1:1", "workers": workers, "memory_limit": memory}
    plan = ge.submit(terabyte / file, dry_run=True, **flags)["plan"]
    assert 343e9 / 64e6 < plan["inputs"]["train"]["partitions"] < 30_000
    assert 343e9 / 256e6 < plan["tasks"] < 100_000
    assert 343e9 < plan["scratch_bytes"] < 5e12


def test_the_forecast_is_near_what_a_job_takes(here, cli, stages, monkeypatch):
    make_job(rows=3000)
    sizes, run = [], TaskGraph.on_threads

    def measured(*arguments):
        results = run(*arguments)
        sizes.append(sum(file.stat().st_size for file in here.glob("out/_work/*/scratch/**/*") if file.is_file()))
        return results

    monkeypatch.setattr(TaskGraph, "on_threads", measured)
    shape = TIGHT | {"memory_limit": "400kB"}
    plan = ge.submit("job.yaml", dry_run=True, **shape)["plan"]
    ge.submit("job.yaml", **shape)
    assert 1 <= plan["tasks"] / sum(len(stage.tasks) for stage in stages) < 3
    assert 0.5 < plan["scratch_bytes"] / max(sizes) < 3  # the files' own framing counts, at this size
    assert "Scratch space: up to about" in cli("submit", "job.yaml", "--dry-run").stdout


def test_a_dry_run_prints_the_exchanges_of_the_plan(here, cli):
    Path("log.csv").write_text("user,ts,item\n" + "".join(f"{n % 9},{n},{n}\n" for n in range(5000)))
    Path("job.yaml").write_text(
        "inputs: {train: log.csv}\noutput: {path: out, shuffle: full}\nfeatures:\n"
        "- {columns: ts, ops: [difference_lag: {partition_cols: user, shift: [1, 2], sort_cols: ts}]}\n"
        "- {columns: item, ops: [categorify]}"
    )
    nodes = ge.submit("job.yaml", dry_run=True, workers=1, memory_limit="400kB")["plan"]["nodes"]
    assert [node["node"].split()[0] for node in nodes] == [
        "Scan",
        "Exchange",
        "Window",
        "Exchange",
        "Join",
        "Exchange",
        "Project",
    ]
    assert "Exchange by range of user" in cli("submit", "job.yaml", "--dry-run").stdout
