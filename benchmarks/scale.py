"""Whether memory stays within its limit, and time and reading in proportion, as the data grows."""

import argparse
import subprocess
import sys
from collections.abc import Sequence
from itertools import product
from pathlib import Path

import events
from measuring import HERE, generate, generate_events, measure, our_command, script, submit_command
from operators import JOBS


def distinct_ids(folder: Path, rows: int) -> None:
    data, out = folder / f"{rows}-ids.parquet", folder / "out-scale"
    if not data.exists():
        subprocess.run(script("distinct_ids.py", "make", data, rows), check=True)
    print(f"\n{rows:,} generated ids, all distinct, with --workers 1 --memory-limit 2GB. NumPy checks every id.\n")
    print("| max_size | Time | Peak |", "|---|---|---|", sep="\n")
    for max_size in (rows // 10, 0):
        features = [{"columns": ["id"], "ops": [{"categorify": {"max_size": max_size}}]}]
        command = submit_command(
            {"inputs": {"train": str(data)}, "features": features, "output": str(out)}, folder / "ids.yaml"
        )
        usage = measure([*command, "--workers", "1", "--memory-limit", "2GB"], out)
        print(usage.log, file=sys.stderr)
        subprocess.run(script("distinct_ids.py", "check", data, out / "train", max_size), check=True)
        print(f"| {max_size or 'None'} | {usage.seconds:.0f} s | {usage.peak / 1e9:.2f} GB |", flush=True)


def growth(folder: Path, rows: int, workers: int, limit: int) -> None:
    out, flags = folder / "out-scale", ["--workers", str(workers), "--memory-limit", str(limit // workers)]
    print(f"\nGenerated Criteo-shaped rows in 24 gzip files, with {' '.join(flags)}.\n")
    print("| Rows | Time | Microseconds a row | Bytes read a row | Peak |", "|---|---|---|---|---|", sep="\n")
    figures = []
    for count in (rows // 10, rows):
        usage = measure([*our_command(generate(folder, count, "gzip", 24), out), *flags], out)
        print(usage.log, file=sys.stderr)
        figures.append((usage.seconds / count * 1e6, usage.read / count))
        per_row = "{:.2f} | {:.0f}".format(*figures[-1])
        print(f"| {count:,} | {usage.seconds:.0f} s | {per_row} | {usage.peak / 1e9:.2f} GB |", flush=True)
    times, reads = (large / (small or float("nan")) for small, large in zip(*figures, strict=True))
    print(f"| Growth | | {times:.2f} | {reads:.2f} | |")


def over_time(folder: Path, rows: int) -> None:
    data, out = generate_events(folder, rows), folder / "out-scale"
    workflow = {
        "inputs": {"train": str(data / "events")},
        "prepare": [events.join_as_of(data)],
        "features": [events.WINDOWS, events.HISTORY, {"columns": "level"}],
        "output": str(out),
    }
    usage = measure([*submit_command(workflow, folder / "events.yaml"), "--workers", "2", "--memory-limit", "1GB"], out)
    print(usage.log, file=sys.stderr)
    print("\nTwo windows, a history of 20 and a join as of each event's time, with --workers 2 --memory-limit 1GB.\n")
    print("| Generated events | Rows of the table | Time | Peak |", "|---|---|---|---|", sep="\n")
    table_rows = rows // events.EVENTS_FOR_EACH_CHANGE
    print(f"| {rows:,} | {table_rows:,} | {usage.seconds:.0f} s | {usage.peak / 1e9:.2f} GB |", flush=True)


def operators(folder: Path, factors: Sequence[int], only: str) -> None:
    print("\nGenerated rows that strain one operator each, with --workers 1 --memory-limit 1GB.\n")
    print("| Job | Rows | Time | Microseconds a row | Peak |", "|---|---|---|---|---|", sep="\n")
    data, table, out = folder / "strain.parquet", folder / "strain-table.parquet", folder / "out-scale"
    for (name, job), factor in product(JOBS.items(), factors):
        if only in name:
            rows = job.rows * factor
            subprocess.run(script("operators.py", name, rows, data, table), check=True)
            workflow = {"inputs": {"train": str(data)}, "features": job.features(table), "output": str(out)}
            command = submit_command(workflow, folder / "strain.yaml")
            usage = measure([*command, "--workers", "1", "--memory-limit", "1GB"], out)
            print(usage.log, file=sys.stderr)
            figures = f"{usage.seconds:.0f} s | {usage.seconds / rows * 1e6:.2f} | {usage.peak / 1e9:.2f} GB"
            print(f"| {name} | {rows:,} | {figures} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ids", type=int, default=100_000_000, help="0 skips that part")
    parser.add_argument("--rows", type=int, default=50_000_000, help="0 skips that part")
    parser.add_argument("--events", type=int, default=100_000_000, help="0 skips that part")
    parser.add_argument("--factors", type=int, nargs="*", default=[1, 10], help="times the operators' rows; none skips")
    parser.add_argument("--only", default="", help="a part of the names of the operators' jobs to run")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--limit", type=int, default=1_500_000_000, help="bytes, for all the workers together")
    parser.add_argument("--folder", type=Path, default=HERE.parent / "build" / "bench", help="for data and outputs")
    args = parser.parse_args()
    folder = args.folder.resolve()
    warm_up = [*our_command(generate(folder, 240_000, "gzip", 24), folder / "out-scale"), "--memory-limit", "10MB"]
    measure(warm_up, folder / "out-scale")  # compiles the kernels, as a first run does once
    if args.ids:
        distinct_ids(folder, args.ids)
    if args.rows:
        growth(folder, args.rows, args.workers, args.limit)
    if args.events:
        over_time(folder, args.events)
    if args.factors:
        operators(folder, args.factors, args.only)


if __name__ == "__main__":
    main()
