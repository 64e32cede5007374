"""Time the whole Criteo job beside Polars, as processes taking turns, and check that the outputs agree."""

import argparse
import os
import platform
import statistics
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

from measuring import HERE, generate, measure, our_command, script


def contest(folder: Path, rows: int, kind: str, repeats: int) -> str:
    ours, theirs = folder / "out-gpu-etl", folder / "out-polars"
    measure(our_command(generate(folder, 1000, kind), ours), ours)  # compiles the kernels, as a first run does once
    data = generate(folder, rows, kind)
    commands = {ours: our_command(data, ours), theirs: script("polars_peer.py", data, theirs)}
    turns = [[measure(command, out) for out, command in commands.items()] for _ in range(repeats)]
    if subprocess.run(script("compare.py", theirs / "train", ours / "train"), stdout=sys.stderr).returncode:
        sys.exit(f"The outputs for {kind} differ.")
    (our_time, our_peak), (their_time, their_peak) = (
        (statistics.median(run.seconds for run in runs), max(run.peak for run in runs) / 1e9)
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
