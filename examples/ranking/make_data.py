"""Generate the logs of a shop's ranking model: impressions, clicks, and users whose tastes change from day to day."""

import argparse
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

FIRST_DAY = np.datetime64("2026-03-01", "s")
DAYS = 14
DAY_SECONDS = 86_400
USERS = 400
ITEMS = 300
GENRES = 5
SHOWN = 6  # items in one request


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?", default=Path(__file__).parent / "data")
    parser.add_argument("--requests", type=int, default=1500, help="each day")
    args = parser.parse_args()
    random = np.random.default_rng(0)
    quality = random.normal(0, 0.8, ITEMS)
    eagerness = random.normal(0, 0.6, USERS)
    tastes = random.integers(0, GENRES, USERS)

    for day in range(DAYS):
        midnight = FIRST_DAY + day * DAY_SECONDS
        has_changed = random.random(USERS) < (0.1 if day else 1)
        tastes = np.where(has_changed, random.integers(0, GENRES, USERS), tastes)
        changed = np.flatnonzero(has_changed)
        users = {"user": changed, "updated_at": np.full(len(changed), midnight), "taste": tastes[changed]}

        requests = day * args.requests + np.arange(args.requests)
        visitors = random.integers(0, USERS, args.requests)
        shown = np.argsort(random.random((args.requests, ITEMS)))[:, :SHOWN]
        times = midnight + np.sort(random.integers(0, DAY_SECONDS, args.requests))
        impressions = {"request": requests, "user": visitors, "ts": times, "item": shown.tolist()}

        is_to_taste = shown % GENRES == tastes[visitors, None]
        log_odds = quality[shown] + eagerness[visitors, None] + 1.5 * is_to_taste - 0.2 * np.arange(SHOWN) - 2.5
        rows, positions = np.nonzero(random.random(shown.shape) < 1 / (1 + np.exp(-log_odds)))
        clicks = {"request": requests[rows], "item": shown[rows, positions], "click": np.ones(len(rows), "int8")}

        for name, columns in {"impressions": impressions, "clicks": clicks, "users": users}.items():
            (args.folder / name).mkdir(parents=True, exist_ok=True)
            pq.write_table(pa.table(columns), args.folder / name / f"day_{day:02d}.parquet")


if __name__ == "__main__":
    main()
