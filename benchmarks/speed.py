"""Time whole jobs beside their peers, as processes taking turns, and check that the outputs agree."""

import argparse
import json
import os
import platform
import shutil
import statistics
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import events
from chart import chart
from measuring import HERE, Usage, generate, generate_events, measure, our_command, script, submit_command

OURS = "gpu-etl"
PATIENCE = 4  # a peer is stopped at this many times the best peer's time, and then takes no more turns
WARM_ROWS, WARM_SECONDS = 200, 5  # a first run on so few compiles kernels and Python files, and is not timed
WARM_EVENTS = 20_000  # fewer would leave no k-core
SESSIONS = {"groupby": {"groupby_cols": "user", "sort_cols": "time", "aggs": {"item": "list", "time": "max"}}}
LAGS = [
    {"columns": "time", "ops": [{"difference_lag": {"partition_cols": "user", "sort_cols": "time", "shift": shift}}]}
    for shift in (1, 2, 3, 4)
]
FEATURES = {
    "one lag": LAGS[:1],
    "four lags": LAGS,
    "sessions": [{"columns": ["user", "item", "time"], "ops": [SESSIONS]}],
    "target": [
        {"columns": ["user", "item"], "ops": [{"target_encoding": {"target": "click", "kfold": 1}}]},
        {"columns": "click"},
    ],
}
OVER_TIME = {
    "windows": [events.WINDOWS],
    "history": [events.HISTORY],
    "as_of": [{"columns": "level"}],
    "k_core": [{"columns": ["user", "time", "item", "click"]}],
}


class Contest(NamedTuple):
    """Some work that is timed against the faster of Polars and DuckDB."""

    title: str
    kind: str  # of the data
    work: str  # the name of the peers' function
    target: float
    size: float = 1  # its rows, as a multiple of --rows


AGAINST_PEERS = {
    "parquet": Contest("Criteo from Parquet", "parquet", "criteo", 4),
    "tsv": Contest("Criteo from TSV", "tsv", "criteo", 4),
    "strings": Contest("Criteo with string keys", "strings", "criteo", 3),
    "sessions": Contest("Sessions", "events", "sessions", 1.5, size=5),
    "target": Contest("Target encoding", "events", "target", 1.5, size=5),
    "windows": Contest("Time windows", "timeline", "windows", 2, size=2),
    "history": Contest("Histories", "timeline", "history", 2, size=2),
    "as_of": Contest("An as-of join", "timeline", "as_of", 2, size=2),
    "k_core": Contest("k-core", "timeline", "k_core", 2, size=2),
    "wide": Contest("1,000 columns", "wide", "wide", 1, size=0.02),
}
AGAINST_OURSELVES = ("gzip", "cores", "gil", "cluster", "files", "lags", "start")


class Bench:
    def __init__(self, folder: Path, rows: int, repeats: int, engine: str) -> None:
        self.folder, self.rows, self.repeats, self.engine = folder, rows, repeats, engine
        self.ratios: dict[str, tuple[float, float]] = {}

    def out(self, name: str) -> Path:
        return self.folder / f"out-{name.replace(' ', '-')}"

    def data(self, kind: str, rows: int, files: int = 10) -> Path:
        if kind == "timeline":
            return generate_events(self.folder, rows) / "events"
        return generate(self.folder, rows, kind, files)

    def ours(self, work: str, kind: str, rows: int, name: str = OURS, files: int = 10) -> list[str]:
        data, out = self.data(kind, rows, files), self.out(name)
        features = (FEATURES | OVER_TIME).get(work)
        if features is None:
            return [*our_command(data, out), "--engine", self.engine]
        steps = {"as_of": [events.join_as_of(data.parent)], "k_core": [events.K_CORE]}.get(work)
        workflow = {"inputs": {"train": str(data)}, "prepare": steps, "features": features, "output": str(out)}
        return [*submit_command(workflow, out.with_suffix(".yaml")), "--engine", self.engine]

    def turns(self, commands: dict[str, list[str]], repeats: int = 0) -> dict[str, Usage]:
        """The median time and the highest peak."""
        runs: dict[str, list[Usage]] = {name: [] for name in commands}
        for _ in range(repeats or self.repeats):
            for name, command in commands.items():
                best = [own.seconds for peer in ("polars", "duckdb") for own in runs.get(peer, ())]
                if not any(own.was_stopped for own in runs[name]):
                    limit = max(20, PATIENCE * min(best)) if best and name != OURS else None
                    runs[name].append(measure(command, self.out(name), limit))
        return {
            name: own[-1]._replace(
                seconds=statistics.median(run.seconds for run in own), peak=max(run.peak for run in own)
            )
            for name, own in runs.items()
        }

    def agree(self, name: str) -> None:
        command = script("compare.py", self.out(name) / "train", self.out(OURS) / "train")
        if (result := subprocess.run(command, capture_output=True, text=True)).returncode:
            sys.exit(f"The output of {name} differs:\n{result.stdout}{result.stderr}")

    def against_peers(self, key: str) -> Iterator[str]:
        title, kind, work, target, size = AGAINST_PEERS[key]
        rows = round(self.rows * size)
        warm_rows = WARM_EVENTS if kind == "timeline" else WARM_ROWS
        measure(self.ours(work, kind, warm_rows, files=2), self.out(OURS))
        commands, data = {OURS: self.ours(work, kind, rows)}, self.data(kind, rows)
        for peer in ("polars", "duckdb", *(("dask", "floor") if key == "parquet" else ())):
            few = self.data(kind, warm_rows, 2)
            measure(script(f"peers/with_{peer}.py", work, few, self.out(peer)), self.out(peer), WARM_SECONDS)
            commands[peer] = script(f"peers/with_{peer}.py", work, data, self.out(peer))
        found = self.turns(commands)
        for peer in (name for name, own in found.items() if name not in (OURS, "floor") and not own.was_stopped):
            self.agree(peer)
        ratio = min(found["polars"].seconds, found["duckdb"].seconds) / found[OURS].seconds
        self.ratios[title] = ratio, target
        yield f"| {title}, {rows:,} rows | {ratio:.2f} times as fast | {target} | {_times(found)} |"
        if work == "criteo":
            ours, theirs = (found[name].peak / 1e9 for name in (OURS, "polars"))
            yield f"| Its peak memory | {ours / theirs:.2f} of Polars' | 0.38 | {ours:.2f} GB, {theirs:.2f} GB |"
        if key == "parquet":
            ours, theirs = (sum(f.stat().st_size for f in self.out(n).glob("train/*")) / 1e6 for n in (OURS, "polars"))
            yield f"| Its files' size | {ours / theirs:.2f} of Polars' | 1.2 | {ours:.0f} MB, {theirs:.0f} MB |"

    def _pair(
        self, title: str, wording: str, target: float, name: str, command: list[str], usual: list[str] | None = None
    ) -> str:
        """Time a command beside the usual one, which is Criteo from Parquet unless it is given."""
        found = self.turns({OURS: usual or self.ours("criteo", "parquet", self.rows), name: command})
        if not name.endswith("files"):  # which are other rows
            self.agree(name)
        return f"| {title} | {found[name].seconds / found[OURS].seconds:.2f} {wording} | {target} | {_times(found)} |"

    def gzip(self) -> Iterator[str]:
        measure(self.ours("criteo", "gzip", WARM_ROWS, files=1), self.out(OURS))
        plain = self.ours("criteo", "tsv", self.rows, files=1)
        packed = self.ours("criteo", "gzip", self.rows, "gzip", files=1)
        yield self._pair("One gzip file against its plain twin", "times as long", 1.5, "gzip", packed, plain)

    def cores(self) -> Iterator[str]:
        cores = os.sched_getaffinity(0)
        rows = 3 * self.rows
        every = self.ours("criteo", "parquet", rows, files=30)
        one = ["taskset", "-c", str(min(cores)), *self.ours("criteo", "parquet", rows, "one core", files=30)]
        yield self._pair(
            f"{len(cores)} cores against one, {rows:,} rows", "times as fast", 1.85, "one core", one, every
        )

    def gil(self) -> Iterator[str]:
        """Sample the threads that run, and then only the one that holds the GIL. Imports are left out of both."""
        samples = []
        for flags in [], ["--gil"]:
            stacks = self.folder / "stacks.txt"
            spy = [Path(sys.executable).with_name("py-spy"), "record", "--nonblocking", "-f", "raw", "-o", stacks]
            shutil.rmtree(self.out(OURS), ignore_errors=True)
            stacks.unlink(missing_ok=True)
            subprocess.run([*spy, *flags, "--", *self.ours("criteo", "parquet", self.rows)], capture_output=True)
            # py-spy's own exit status says nothing of the job's.
            if not (self.out(OURS) / "train" / "_manifest.json").exists():
                sys.exit("The job failed under py-spy.")
            lines = [line for line in stacks.read_text().splitlines() if "importlib" not in line]
            samples.append(sum(int(line.rpartition(" ")[2]) for line in lines))
        running, holding = samples
        yield f"| Time with the GIL held | {holding / running:.1%} of Criteo's | 3% | {holding} samples of {running} |"

    def cluster(self) -> Iterator[str]:
        with _two_workers(self.engine) as address:
            measure(
                [*self.ours("criteo", "parquet", WARM_ROWS, "cluster", 2), "--scheduler", address], self.out("cluster")
            )
            command = [*self.ours("criteo", "parquet", self.rows, "cluster"), "--scheduler", address]
            yield self._pair("A running cluster of two workers", "times as long", 1.3, "cluster", command)

    def files(self) -> Iterator[str]:
        name = f"{(count := min(1000, self.rows // 1000)):,} files"
        command = self.ours("criteo", "parquet", self.rows, name, count)
        yield self._pair(f"{name} against 10", "times as long", 1.3, name, command)

    def lags(self) -> Iterator[str]:
        one, four = (self.ours(name, "events", self.rows, name) for name in ("one lag", "four lags"))
        measure(self.ours("four lags", "events", WARM_ROWS), self.out(OURS))
        found = self.turns({"one lag": one, "four lags": four})
        ratio = found["four lags"].seconds / found["one lag"].seconds
        yield f"| Four lags on one key against one | {ratio:.2f} times as long | 1.6 | {_times(found)} |"

    def start(self) -> Iterator[str]:
        commands = {OURS: self.ours("criteo", "tsv", 200, files=1)}
        measure(commands[OURS], self.out(OURS))
        found = self.turns(
            commands | {"imports": [sys.executable, "-c", "import pandas, pyarrow, numba, dask"]}, 3 * self.repeats
        )
        ratio = found[OURS].seconds / found["imports"].seconds
        yield f"| 200 rows | {ratio:.2f} times as long | 1.5 | {_times(found)} |"


def _times(found: dict[str, Usage]) -> str:
    return ", ".join(f"{name} {'over ' * own.was_stopped}{own.seconds:.1f} s" for name, own in found.items())


@contextmanager
def _two_workers(engine: str) -> Iterator[str]:
    shape = ["--workers", "2", "--threads", str(max(1, len(os.sched_getaffinity(0)) // 2))] if engine == "cpu" else []
    command = [sys.executable, "-m", "gpu_etl", "cluster", "--port", "0", "--json", "--engine", engine, *shape]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as process:
        try:
            yield json.loads(process.stdout.readline())["scheduler"]
        finally:
            process.terminate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10_000_000)
    parser.add_argument("--only", default=",".join([*AGAINST_PEERS, *AGAINST_OURSELVES]), help="default: %(default)s")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--engine", choices=["cpu", "gpu"], default="cpu")
    parser.add_argument("--folder", type=Path, default=HERE.parent / "build" / "bench", help="for data and outputs")
    args = parser.parse_args()
    bench = Bench(args.folder.resolve(), args.rows, args.repeats, args.engine)
    versions = ", ".join(
        f"{name} {version(name)}" for name in ("gpu-etl", "polars", "duckdb", "pyarrow", "numba", "dask")
    )
    print(f"{args.rows:,} generated rows, the {args.engine} engine, median of {args.repeats}.")
    print(f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}, {versions}\n")
    print("| Work | Result | Target | Measured |\n|---|---|---|---|")
    for key in args.only.split(","):
        for line in bench.against_peers(key) if key in AGAINST_PEERS else getattr(bench, key)():
            print(line, flush=True)
    (bench.folder / "speed.svg").write_text(chart(bench.ratios))
    print(f"\nThe outputs agree. The chart is {bench.folder / 'speed.svg'}.")


if __name__ == "__main__":
    main()
