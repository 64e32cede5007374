"""Generate ratings in the layout of MovieLens' ratings.csv. Each user mostly goes on to a film like the last."""

import argparse
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

USERS = 500
FILMS = 600
FILMS_IN_A_GENRE = 30
FIRST_TIME = 1_700_000_000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?", default=Path(__file__).parent / "data")
    args = parser.parse_args()
    random = np.random.default_rng(0)
    tables = []
    for user in range(1, USERS + 1):
        length = int(random.integers(3, 60))
        changes_genre = random.random(length) < 0.2
        genres = random.integers(0, FILMS // FILMS_IN_A_GENRE, length + 1)[np.cumsum(changes_genre)]
        ranks = (random.random(length) ** 2 * FILMS_IN_A_GENRE).astype("int64")
        films = list(dict.fromkeys(1 + genres * FILMS_IN_A_GENRE + ranks))
        columns = {
            "userId": [user] * len(films),
            "movieId": films,
            "rating": random.integers(1, 11, len(films)) / 2,
            "timestamp": FIRST_TIME + np.cumsum(random.integers(0, 5000, len(films))),
        }
        tables.append(pa.table(columns))
    args.folder.mkdir(parents=True, exist_ok=True)
    pyarrow.csv.write_csv(pa.concat_tables(tables), args.folder / "ratings.csv")


if __name__ == "__main__":
    main()
