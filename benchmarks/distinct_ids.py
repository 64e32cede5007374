"""A column of generated ids that all differ: distinct_ids.py make FILE ROWS, or check FILE OUT MAX_SIZE."""

import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

BATCH = 1_000_000


def make(file: str, rows: int) -> None:
    with pq.ParquetWriter(file, pa.schema({"id": "int64"})) as writer:
        for start in range(0, rows, BATCH):
            ids = np.arange(start, min(start + BATCH, rows), dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
            writer.write_table(pa.table({"id": (ids ^ ids >> 31).view(np.int64)}))  # both steps are bijections


def check(file: str, out: str, max_size: int) -> None:
    """Every count is 1, so an id is 3 more than its value's rank, or 2 beyond the table."""
    expected = np.arange(3, 3 + pq.read_metadata(file).num_rows)
    expected[max_size - 3 if max_size else len(expected) :] = 2
    order = np.argsort(pq.read_table(file)["id"].to_numpy())
    if not np.array_equal(pq.read_table(out)["id"].to_numpy()[order], expected):
        sys.exit("The ids are wrong.")


if __name__ == "__main__":
    {"make": make, "check": check}[sys.argv[1]](*sys.argv[2:-1], int(sys.argv[-1]))
