"""Jobs that strain one operator each, for `scale.py`: their generated inputs, and their features."""

import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

GROUP_ROWS = 500_000
VECTORS, VECTOR_LENGTH = 1000, 256
JOINED_KEYS, MATCHES = 1000, 50

Columns = dict[str, Any]


class Job(NamedTuple):
    rows: int
    make: Callable[[np.random.Generator, np.ndarray], Columns]  # the columns of the rows with these numbers
    features: Callable[[Path], list[Any]]  # from the path of its table
    make_table: Callable[[int], Iterator[Columns]] | None = None


def _short_lists(chance: np.random.Generator, numbers: np.ndarray) -> Columns:
    return {
        "seen": pa.ListArray.from_arrays(3 * np.arange(len(numbers) + 1), chance.integers(1, 999, 3 * len(numbers)))
    }


def _keys_below(count: int | None) -> Callable[[np.random.Generator, np.ndarray], Columns]:
    """With no count, every row has a key of its own."""

    def make(chance: np.random.Generator, numbers: np.ndarray) -> Columns:
        keys = numbers * 7919 if count is None else chance.integers(count, size=len(numbers))
        return {"key": keys, "x": chance.random(len(numbers)), "y": chance.integers(2, size=len(numbers))}

    return make


def _half_with_one_key(chance: np.random.Generator, numbers: np.ndarray) -> Columns:
    keys = np.where(chance.random(len(numbers)) < 0.5, 7, chance.integers(10**6, size=len(numbers)))
    return {"key": keys, "ts": chance.integers(10**9, size=len(numbers)), "x": chance.random(len(numbers))}


def _vectors(rows: int) -> Iterator[Columns]:
    values = np.random.default_rng(0).random(VECTORS * VECTOR_LENGTH, np.float32)
    yield {"key": np.arange(VECTORS), "vector": pa.FixedSizeListArray.from_arrays(values, VECTOR_LENGTH)}


def _repeated_keys(rows: int) -> Iterator[Columns]:
    yield {"key": np.arange(JOINED_KEYS).repeat(MATCHES), "value": np.arange(JOINED_KEYS * MATCHES)}


def _a_row_for_each_key(rows: int) -> Iterator[Columns]:
    """As many rows as the data has, in another order. A tenth of the data's keys have no match."""
    chance = np.random.default_rng(1)
    for start in range(0, rows, GROUP_ROWS):
        numbers = rows + rows // 10 - 1 - np.arange(start, min(rows, start + GROUP_ROWS))
        yield {"key": numbers * 7919, "brand": numbers % 1000, "price": chance.random(len(numbers))}


def _branch(columns: list[str], *ops: Any) -> Callable[[Path], list[Any]]:
    return lambda table: [{"columns": columns, "ops": list(ops)}]


def _join(table: Path) -> list[Any]:
    return [{"columns": ["key", "x"], "ops": [{"join_external": {"df_ext": str(table), "on": "key"}}]}]


def _many_branches(table: Path) -> list[Any]:
    return [
        {"columns": ["x"], "ops": [{"log": {"offset": n + 1}}, {"cast": "float64"}, {"rename": {"name": f"x{n}"}}]}
        for n in range(100)
    ]


_FIGURES = _branch(["key"], {"join_groupby": {"cont_cols": ["x"], "stats": ["count", "mean", "std"]}})
JOBS = {
    "Lists padded to 200": Job(500_000, _short_lists, _branch(["seen"], {"list_slice": {"start": -200, "pad": True}})),
    "A join of 256-float vectors": Job(500_000, _keys_below(VECTORS), _join, _vectors),
    "A join with 50 matches a key": Job(1_000_000, _keys_below(JOINED_KEYS), _join, _repeated_keys),
    "A join to as many rows": Job(10_000_000, _keys_below(None), _join, _a_row_for_each_key),
    "TargetEncoding, all keys distinct": Job(10_000_000, _keys_below(None), _branch(["key"], {"target_encoding": "y"})),
    "JoinGroupby, all keys distinct": Job(1_000_000, _keys_below(None), _FIGURES),
    "Groupby, half with one key": Job(
        30_000_000,
        _half_with_one_key,
        _branch(["key", "x"], {"groupby": {"groupby_cols": "key", "sort_cols": "ts", "aggs": ["last", "mean"]}}),
    ),
    "DifferenceLag, half with one key": Job(
        30_000_000, _half_with_one_key, _branch(["x"], {"difference_lag": {"partition_cols": "key", "sort_cols": "ts"}})
    ),
    "100 branches": Job(2_000_000, _keys_below(10), _many_branches),
    "A chain of 200 operators": Job(2_000_000, _keys_below(10), _branch(["x"], *[{"expression": "x + 1"}] * 200)),
}


def _write(path: Path, groups: Iterator[Columns]) -> None:
    first = pa.table(next(groups))
    with pq.ParquetWriter(path, first.schema) as writer:
        writer.write_table(first)
        for columns in groups:
            writer.write_table(pa.table(columns))


def main() -> None:
    """Write one job's input and its table."""
    name, rows, data, table = sys.argv[1], int(sys.argv[2]), *map(Path, sys.argv[3:])
    job, chance = JOBS[name], np.random.default_rng(0)
    _write(data, (job.make(chance, np.arange(n, min(rows, n + GROUP_ROWS))) for n in range(0, rows, GROUP_ROWS)))
    if job.make_table:
        _write(table, job.make_table(rows))


if __name__ == "__main__":
    main()
