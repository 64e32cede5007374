"""Generated events and a table of users that change, for the work on each key's past: events.py FOLDER EVENTS"""

import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from peers.workload import CORE, HISTORY_LENGTH, WINDOW_SECONDS

FILES = 20
FIRST_TIME = 1_700_000_000
FILE_SECONDS = 86_400
EVENTS_FOR_EACH_USER = 20
EVENTS_FOR_EACH_CHANGE = 5  # of a user, in the table
MOST_ITEMS = 1_000_000

BY_USER = {"key": "user", "time": "time"}
WINDOWS = {
    "columns": "click",
    "ops": [{"rolling": BY_USER | {"windows": list(WINDOW_SECONDS), "aggs": ["count", "mean"]}}],
}
HISTORY = {"columns": "item", "ops": [{"history": BY_USER | {"length": HISTORY_LENGTH}}]}
K_CORE = {"k_core": {"user": CORE, "item": CORE}}


def join_as_of(folder: Path) -> dict:
    return {"join": {"table": str(folder / "users"), "on": "user", "time": "time", "columns": ["level"]}}


def _users_and_times(random: np.random.Generator, day: int, count: int, users: int) -> dict[str, np.ndarray]:
    start = FIRST_TIME + day * FILE_SECONDS
    times = np.sort(random.integers(start, start + FILE_SECONDS, count))
    return {"user": (random.random(count) ** 2 * users).astype("int64"), "time": times}


def make(folder: Path, events: int) -> None:
    """Write a file of events and one of users for each day. Users and items are skewed to the low numbers."""
    users = events // EVENTS_FOR_EACH_USER
    for day in range(FILES):
        random = np.random.default_rng(day)

        count = events // FILES
        items = (random.random(count) ** 3 * min(users, MOST_ITEMS)).astype("int32")
        clicks = (random.random(count) < 0.1).astype("int32")
        changes = count // EVENTS_FOR_EACH_CHANGE
        tables = {
            "events": _users_and_times(random, day, count, users) | {"item": items, "click": clicks},
            "users": _users_and_times(random, day, changes, users)
            | {"level": random.integers(0, 100, changes, "int32")},
        }
        for name, columns in tables.items():
            (folder / name).mkdir(parents=True, exist_ok=True)
            pq.write_table(pa.table(columns), folder / name / f"day_{day:02d}.parquet")


if __name__ == "__main__":
    make(Path(sys.argv[1]), int(sys.argv[2]))
