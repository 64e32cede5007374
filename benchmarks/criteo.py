"""Time the whole Criteo job beside Polars, as processes taking turns, and check that the outputs agree."""

import argparse
import os
import platform
import shutil
import statistics
import subprocess
import sys
import time
from importlib.metadata import version
from pathlib import Path

import yaml

HERE = Path(__file__).resolve().parent


def script(name: str, *arguments: object) -> list[str]:
    return [sys.executable, str(HERE / name), *map(str, arguments)]


def generate(folder: Path, rows: int, kind: str) -> Path:
    data = folder / f"{rows}-rows"
    if not (done := data / f"{kind}.done").exists():
        print(f"Generating {rows:,} rows as {kind}", file=sys.stderr)
        subprocess.run(script("make_data.py", data, rows, "--kinds", kind), check=True)
        done.touch()
    return data / kind


def our_command(data: Path, out: Path) -> list[str]:
    """The example's workflow, with every setting at its default."""
    workflow = yaml.safe_load((HERE.parent / "examples" / "criteo.yaml").read_text())
    workflow["inputs"], workflow["output"] = {"train": str(data)}, {"path": str(out)}
    if data.name != "tsv":
        del workflow["read"]
    file = data.with_suffix(".yaml")
    file.write_text(yaml.safe_dump(workflow))
    return [sys.executable, "-m", "gpu_etl", "submit", str(file)]


def measure(command: list[str], out: Path) -> tuple[float, float]:
    """Seconds from start to exit, and peak resident gigabytes. This process stays small: a child inherits its peak."""
    shutil.rmtree(out, ignore_errors=True)
    os.sync()  # so that nobody pays for writing back the last contender's files
    started = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        assert process.stdout
        log = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{' '.join(command)} failed:\n{log}")
    return time.perf_counter() - started, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9


def contest(folder: Path, rows: int, kind: str, repeats: int) -> str:
    ours, theirs = folder / "out-gpu-etl", folder / "out-polars"
    measure(our_command(generate(folder, 1000, kind), ours), ours)  # compiles the kernels, as a first run does once
    data = generate(folder, rows, kind)
    commands = {ours: our_command(data, ours), theirs: script("polars_peer.py", data, theirs)}
    turns = [[measure(command, out) for out, command in commands.items()] for _ in range(repeats)]
    if subprocess.run(script("compare.py", theirs / "train", ours / "train"), stdout=sys.stderr).returncode:
        sys.exit(f"The outputs for {kind} differ.")
    (our_time, our_peak), (their_time, their_peak) = (
        (statistics.median(seconds for seconds, _ in runs), max(peak for _, peak in runs))
        for runs in zip(*turns, strict=True)
    )
    times = f"{our_time:.1f} s | {their_time:.1f} s | {their_time / our_time:.2f}"
    return f"| {kind} | {times} | {our_peak:.2f} GB | {their_peak:.2f} GB | {our_peak / their_peak:.2f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10_000_000)
    parser.add_argument("--kinds", default="parquet,tsv", help="any of parquet, tsv and strings")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--folder", type=Path, default=HERE.parent / "build" / "bench", help="for data and outputs")
    args = parser.parse_args()
    lines = [contest(args.folder.resolve(), args.rows, kind, args.repeats) for kind in args.kinds.split(",")]
    versions = ", ".join(f"{name} {version(name)}" for name in ("gpu-etl", "polars", "pyarrow", "numba", "dask"))
    print(f"{args.rows:,} generated rows, median of {args.repeats}; the outputs agree.")
    print(f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}, {versions}\n")
    print("| Input | gpu-etl | Polars | Times faster | gpu-etl peak | Polars peak | Share of memory |")
    print("|---|---|---|---|---|---|---|", *lines, sep="\n")


if __name__ == "__main__":
    main()
