"""Generated data, and whole processes measured from outside. This process stays small: a child inherits its peak."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import NamedTuple

import psutil
import yaml

HERE = Path(__file__).resolve().parent


class Usage(NamedTuple):
    seconds: float
    peak: int  # resident bytes, of the whole process tree
    read: int  # bytes that the first process asked for, cached or not. Only Linux counts them
    log: str
    was_stopped: bool


def script(name: str, *arguments: object) -> list[str]:
    return [sys.executable, str(HERE / name), *map(str, arguments)]


def generate(folder: Path, rows: int, kind: str, files: int = 10) -> Path:
    data = folder / (f"{rows}-rows" if files == 10 else f"{rows}-rows-{files}-files")
    if not (done := data / f"{kind}.done").exists():
        print(f"Generating {rows:,} rows as {kind}", file=sys.stderr)
        subprocess.run(script("make_data.py", data, rows, "--kinds", kind, "--files", files), check=True)
        done.touch()
    return data / kind


def generate_events(folder: Path, rows: int) -> Path:
    """Give the folder that has the `events` and `users` of events.py."""
    data = folder / f"{rows}-events"
    if not (done := data / "done").exists():
        print(f"Generating {rows:,} events", file=sys.stderr)
        subprocess.run(script("events.py", data, rows), check=True)
        done.touch()
    return data


def submit_command(workflow: dict, file: Path) -> list[str]:
    file.write_text(yaml.safe_dump(workflow))
    return [sys.executable, "-m", "gpu_etl", "submit", str(file)]


def our_command(data: Path, out: Path) -> list[str]:
    """The example's workflow, with every setting at its default."""
    workflow = yaml.safe_load((HERE.parent / "examples" / "criteo.yaml").read_text())
    workflow["inputs"], workflow["output"] = {"train": str(data)}, {"path": str(out)}
    if data.name not in ("tsv", "gzip"):
        del workflow["read"]
    if data.name == "wide":
        workflow["features"][0]["columns"], workflow["features"][1]["columns"] = ["C1..C500"], ["I1..I499"]
    return submit_command(workflow, out.with_suffix(".yaml"))


def measure(command: list[str], out: Path, limit: float | None = None) -> Usage:
    """It is stopped after `limit` seconds."""
    shutil.rmtree(out, ignore_errors=True)
    os.sync()  # so that nobody pays for writing back the last contender's files
    peak, read, was_stopped, started = 0, 0, False, time.perf_counter()
    with tempfile.TemporaryFile("w+") as log, psutil.Popen(command, stdout=log, stderr=log) as process:
        for look in count():
            if process.status() == psutil.STATUS_ZOMBIE:
                break
            if look % 20 == 0:  # finding the children takes long enough to slow what is being timed
                with suppress(psutil.Error):
                    peak = max(peak, sum(p.memory_info().rss for p in (process, *process.children(recursive=True))))
            if limit and time.perf_counter() - started > limit:
                process.kill()
                was_stopped = True
            time.sleep(0.02)
        seconds = time.perf_counter() - started
        with suppress(psutil.Error, AttributeError):
            read = process.io_counters().read_chars
        _, status, usage = os.wait4(process.pid, 0)
        log.seek(0)
        if status and not was_stopped:
            sys.exit(f"{' '.join(command)} failed:\n{log.read()}")
        return Usage(
            seconds,
            max(peak, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)),
            read,
            log.read(),
            was_stopped,
        )
