"""Other libraries read what the default encodings write."""

import datetime

import duckdb
import fastparquet
import numpy as np
import polars
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import gpu_etl as ge
from gpu_etl import ops
from gpu_etl.core.schema import ColumnSchema, Schema
from gpu_etl.engines import host_engine
from gpu_etl.engines.arrow_types import column_schema, normalize


def by_fastparquet(path):
    with open(path, "rb") as file:
        frame = fastparquet.ParquetFile(file).to_pandas()
    return pa.table({name: pa.array(frame[name], from_pandas=True) for name in frame})


READERS = {
    "pyarrow": pq.read_table,
    "fastparquet": by_fastparquet,
    "polars": lambda path: polars.read_parquet(path).to_arrow(),
    "duckdb": lambda path: pa.table(duckdb.sql(f"FROM '{path}'")),
}


def every_kind_of_column(rows, null_share):
    """Return a table and its schema. Integers span their whole type, and ids their whole table."""
    rng, arrays, columns = np.random.default_rng(rows), {}, []

    def add(name, values, kind=None, table_size=None):
        arrays[name] = pa.array(values, kind, mask=rng.random(rows) < null_share)
        found = column_schema(name, arrays[name].type)
        columns.append(ColumnSchema(name, found.dtype, is_list=found.is_list, table_size=table_size))

    for dtype in ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"):
        add(dtype, rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, rows, dtype))
    for dtype in ("int32", "int64"):
        for size in (2, 2**16, 2**19, 2**31 - 1):
            add(f"{dtype}_ids_{size}", rng.integers(0, size, rows, dtype), table_size=size)
        lists = [list(range(n % 4)) for n in range(rows)]
        add(f"{dtype}_id_lists", lists, pa.list_(pa.type_for_alias(dtype)), table_size=4)
        add(f"{dtype}_lists", lists, pa.list_(pa.type_for_alias(dtype)))
    add("float32", rng.random(rows, "float32"))
    add("float64", rng.random(rows))
    add("bool", rng.random(rows) < 0.5)
    add("text", [f"é{n % 7}" for n in range(rows)], pa.string())
    add("time", [datetime.datetime(2026, 3, 1, n % 24) for n in range(rows)], pa.timestamp("us"))
    return pa.table(arrays), Schema(columns)


@pytest.mark.parametrize(("rows", "null_share"), [(1, 0), (129, 0), (129, 1), (30_000, 0), (30_000, 0.3)])
def test_every_reader_gets_the_values_back(here, rows, null_share):
    table, schema = every_kind_of_column(rows, null_share)
    with open("part.parquet", "wb") as file:
        writer = host_engine().parquet_writer(file, schema)
        writer.write({name: normalize(table[name]) for name in table.column_names})
        writer.close()
    for reader, read in READERS.items():
        found = read("part.parquet")
        wrong = [name for name in table.column_names if found[name].cast(table[name].type) != table[name]]
        assert (reader, wrong) == (reader, [])


@pytest.mark.parametrize("spread", [2**26, 2**62])
def test_every_reader_gets_a_saved_vocabulary_back(here, spread):
    keys = np.unique(np.random.default_rng(0).integers(0, spread, 1000)).tolist()
    ge.Workflow(["x"] >> ops.Categorify()).fit(pa.table({"x": [*keys, keys[-1]]})).save("saved")
    expected = {
        "value": [keys[-1], *keys[:-1]],
        "id": list(range(3, 3 + len(keys))),
        "count": [2] + [1] * len(keys[1:]),
    }
    for read in READERS.values():
        assert read("saved/vocabulary-000-x.parquet").to_pydict() == expected
