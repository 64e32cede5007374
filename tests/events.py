"""Ratings to test the work on events with: generated ones that are full of ties and nulls, and real ones if here."""

import os
from functools import cache
from pathlib import Path

import duckdb
import numpy as np
import pyarrow as pa
import pytest

import gpu_etl as ge

REAL = Path(os.environ.get("GPU_ETL_SAMPLES", "absent"), "movielens").resolve()
DAY = 86_400
needs_samples = [pytest.mark.skipif(not REAL.exists(), reason="the public samples are not here"), pytest.mark.slow]
KINDS = ["generated", *(pytest.param(name, marks=needs_samples) for name in ("movielens", "movietweetings"))]


def generated(rows=400, users=12, items=40, seed=0):
    """Times are whole hours over ten days, so that many tie and many lie on the edge of a window."""
    random = np.random.default_rng(seed)

    def with_nulls(values):
        return pa.array(values, mask=random.random(rows) < 0.04)

    return pa.table(
        {
            "user": with_nulls((random.random(rows) ** 2 * users).astype("int64")),
            "item": with_nulls((random.random(rows) ** 2 * items).astype("int64")),
            "rating": with_nulls(random.integers(1, 11, rows) / 2),
            "ts": with_nulls(1_700_000_000 + random.integers(0, 240, rows) * 3600),
        }
    )


@cache
def ratings(kind):
    """Give `user`, `item`, `rating` and `ts`, and each row's number as `n`. DuckDB reads the real files."""
    if kind == "generated":
        table = generated()
    else:
        file, options = {
            "movielens": ("ratings.csv", "header = true"),
            "movietweetings": ("movietweetings_ratings.dat", "header = false, delim = '::'"),
        }[kind]
        columns = "{user: bigint, item: bigint, rating: double, ts: bigint}".replace("bigint", "'bigint'")
        columns = columns.replace("double", "'double'").replace("user", "'user'")
        table = sql(f"from read_csv('{REAL / file}', {options}, columns = {columns})")
    return table.append_column("n", pa.array(range(len(table))))


def in_parts(table, parts=5):
    return ge.Dataset(table, part_size=max(1, table.nbytes // parts))


def sql(query, **tables):
    connection = duckdb.connect()
    for name, table in tables.items():
        connection.register(name, table)
    return connection.sql(query).to_arrow_table()


def assert_same(found, expected):
    """Compare a table or a Dataset with a table, row by row."""
    found = found.to_arrow() if isinstance(found, ge.Dataset) else found
    assert found.column_names == expected.column_names
    for name in expected.column_names:
        assert found[name].to_pylist() == expected[name].to_pylist(), name
