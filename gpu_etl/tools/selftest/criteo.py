"""The Criteo job on generated logs, from Parquet and from TSV, timed on both engines."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from dask.system import CPU_COUNT

from gpu_etl.clusters.cluster import cluster
from gpu_etl.clusters.resources import machine_memory
from gpu_etl.core.sizes import format_size
from gpu_etl.job.run import submit
from gpu_etl.storage.commit import MANIFEST
from gpu_etl.tools.selftest import click_logs
from gpu_etl.tools.selftest.checks import DEFAULT_SECONDS, Check, Measured, require

FILE_ROWS = 500_000
WARM_UP_ROWS = 20_000
DISK_BYTES_PER_ROW = 600  # for both inputs, one output and scratch space
THREAD_BYTES = 1_000_000_000  # that generating one file takes
SLOWEST_ROWS_PER_SECOND = 50_000  # any slower counts as hung

FEATURES = [
    {"columns": ["C1..C26"], "ops": [{"categorify": {"max_size": 10_000_000, "dtype": "int32"}}]},
    {
        "columns": ["I1..I13"],
        "ops": ["fill_missing", {"clip": {"min_value": 0}}, {"normalize": {"out_dtype": "float32"}}],
    },
    {"columns": ["label"], "tags": ["target", "binary_classification"]},
]
READ_OPTIONS = {
    "Parquet": {},
    "TSV": {"names": ["label", "I1..I13", "C1..C26"], "dtypes": {"C1..C26": "hex", "label": "int32"}},
}


def checks(folder: Path, rows: int) -> list[Check]:
    """List the checks, which depend on their order: generate the logs, then run each job on the CPU and the GPU."""
    seconds = DEFAULT_SECONDS + rows / SLOWEST_ROWS_PER_SECOND
    found = [Check("cpu", "generate logs", partial(generate, folder, rows), seconds)]
    for kind in READ_OPTIONS:
        for engine in "cpu", "gpu":
            found.append(Check(engine, f"Criteo from {kind}", partial(check_job, folder, kind, engine), seconds))
    return found


def generate(folder: Path, rows: int) -> Measured:
    """Write the logs for the timed jobs, and a few rows to warm up on."""
    folder.mkdir(parents=True)
    needed = rows * DISK_BYTES_PER_ROW
    free = shutil.disk_usage(folder).free
    require(
        needed <= free,
        f"{rows:,} rows need {format_size(needed)} of disk, and the temporary folder has {format_size(free)}. "
        "Lower --rows, or set TMPDIR.",
    )
    _write_day(folder / "warm-up", 0, min(rows, WARM_UP_ROWS))
    sizes = [min(FILE_ROWS, rows - start) for start in range(0, rows, FILE_ROWS)]
    threads = max(1, min(CPU_COUNT, machine_memory() // 2 // THREAD_BYTES))
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(partial(_write_day, folder / "timed"), range(len(sizes)), sizes))
    return Measured(f"{rows:,} rows", {"rows": rows})


def _write_day(folder: Path, day: int, rows: int) -> None:
    """Write one day's logs, both as Parquet and as TSV."""
    with_numbers, with_strings = click_logs.make_tables(np.random.default_rng([0, day]), rows)
    for kind in READ_OPTIONS:
        (folder / kind).mkdir(parents=True, exist_ok=True)
    click_logs.write_parquet(with_numbers, folder / "Parquet" / f"day_{day:04d}.parquet")
    click_logs.write_tsv(with_strings, folder / "TSV" / f"day_{day:04d}.tsv")


def check_job(folder: Path, kind: str, engine: str) -> Measured:
    """Time one job on a cluster that has started, and has loaded its kernels. The CPU's must come first."""
    with cluster(engine=engine):
        _run_job(folder / "warm-up", kind)
        figures = _run_job(folder / "timed", kind)
    rates = ", ".join(f"{phase['name']} {phase['rows_per_second']:,}" for phase in figures["phases"])
    detail = f"{figures['rows_per_second']:,} rows/s ({rates}), fingerprint {figures['fingerprint']}"

    on_cpu = folder / f"{kind}-on-cpu.json"
    if engine == "cpu":
        on_cpu.write_text(json.dumps(figures))
        return Measured(detail, figures)
    require(on_cpu.exists(), f"the CPU's job failed, so there is nothing to compare with: {detail}")
    expected = json.loads(on_cpu.read_text())
    for digest in "fingerprint", "order_digest":
        require(figures[digest] == expected[digest], f"the {digest} is not the CPU's, {expected[digest]}: {detail}")
    ratio = figures["rows_per_second"] / expected["rows_per_second"]
    return Measured(f"{detail}; the CPU's output, {ratio:.2f} times as fast", figures)


def _run_job(folder: Path, kind: str) -> dict[str, Any]:
    """Run the job, and give its digests and its speed. Its output is removed."""
    file = folder / "workflow.yaml"
    out = folder / "out"
    file.write_text(json.dumps({"inputs": {"train": kind}, "read": READ_OPTIONS[kind], "features": FEATURES}))
    try:
        summary = submit(file, output=out)
        manifest = json.loads((out / "train" / MANIFEST).read_text())
        phases = json.loads((out / "report.json").read_text())["phases"]
    finally:
        shutil.rmtree(out, ignore_errors=True)
    return {
        "rows": manifest["rows"],
        "seconds": summary["seconds"],
        "rows_per_second": _rate(manifest["rows"], summary["seconds"]),
        "phases": [phase | {"rows_per_second": _rate(phase["rows"], phase["seconds"])} for phase in phases],
        "fingerprint": manifest["fingerprint"],
        "order_digest": manifest["order_digest"],
    }


def _rate(rows: int, seconds: float) -> int:
    return round(rows / max(seconds, 0.001))
