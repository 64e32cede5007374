"""Our own Parquet encoder, against four readers."""

import duckdb
import fastparquet
import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

import gpu_etl as ge
from gpu_etl.core.schema import Schema
from gpu_etl.engines.arrow_types import column_schema
from gpu_etl.engines.cpu.parquet_writing import LEAST_ROWS, numbers, pages

pytestmark = pytest.mark.usefixtures("here")
rng = np.random.default_rng(0)


def write(table, frames=1):
    schema = Schema(column_schema(field.name, field.type) for field in table.schema)
    with open("numbers.parquet", "wb") as file:
        writer = numbers.NumberWriter(file, schema)
        for batch in table.to_batches(max(1, -(-len(table) // frames))):
            writer.write(dict(zip(batch.column_names, batch.columns, strict=True)))
        writer.close()
    return "numbers.parquet"


def assert_read_back(table, frames=1):
    path = write(table, frames)
    assert pq.read_table(path).equals(table)
    assert pl.read_parquet(path).to_arrow().cast(table.schema).equals(table)
    assert duckdb.read_parquet(path).to_arrow_table().cast(table.schema).equals(table)
    flat = [field.name for field in table.schema if not pa.types.is_list(field.type)]
    with open(path, "rb") as file:
        frame = fastparquet.ParquetFile(file).to_pandas(flat)
    assert all(pa.array(frame[name], table[name].type).equals(table[name].combine_chunks()) for name in flat)


def test_codes_of_every_width():
    columns = {f"{bits} bits": rng.permutation(np.arange(270_001, dtype="int32") % 2**bits) - 5 for bits in range(17)}
    assert_read_back(pa.table(columns))
    sizes = [
        chunk["total_compressed_size"]
        for chunk in pq.read_metadata("numbers.parquet").to_dict()["row_groups"][0]["columns"]
    ]
    assert all(size < 1.02 * (270_001 * max(1, bits) / 8 + 4 * 2**bits) + 200 for bits, size in enumerate(sizes))


@pytest.mark.parametrize("dtype", pages.PHYSICAL_TYPES)
@pytest.mark.parametrize("rows", [1, 7, 3001])
def test_every_type_with_nulls_and_in_lists(dtype, rows, monkeypatch):
    monkeypatch.setattr(pages, "_PAGE_VALUES", 700)
    monkeypatch.setattr(numbers, "_ROW_GROUP_ROWS", 1400)
    limits = np.finfo(dtype) if "float" in dtype else np.iinfo(dtype)
    kinds = {
        "few": rng.choice(np.array([limits.min, 0, 1, limits.max], dtype), rows),
        "highest": limits.max - rng.integers(3, size=rows).astype(dtype),
        "distinct": rng.integers(2**31, size=rows).astype(dtype),
        "compressible": np.arange(rows).astype(dtype) // 2,
    }
    columns = {"only nulls": pa.nulls(rows, dtype)}
    for name, values in kinds.items():
        some_nulls = pa.array(values, mask=(rng.random(rows) < 0.3) | (np.arange(rows) > 2100))
        edges = np.sort(rng.integers(rows + 1, size=rows + 1))
        null_rows = pa.array((np.diff(edges) == 0) & (rng.random(rows) < 0.5))
        columns |= {name: values, f"{name}, é": some_nulls}
        columns[f"{name} lists"] = pa.ListArray.from_arrays(edges, some_nulls, mask=null_rows)
        columns[f"{name} singles"] = pa.ListArray.from_arrays(np.arange(rows + 1), values)
    assert_read_back(pa.table(columns), frames=2)


def test_no_rows_and_the_sign_of_zero():
    assert_read_back(pa.table({"x": pa.array([], "int64")}))
    read = pq.read_table(write(pa.table({"x": [0.0, -0.0] * 20})))
    assert np.signbit(read["x"].to_numpy()).tolist() == [False, True] * 20


def test_readers_can_skip_row_groups_by_their_integers():
    table = pa.table({"n": [-5, None, 3, 9], "u": pa.array([1, 2**63, 2**64 - 1, 7], pa.uint64())})
    path = write(table, frames=2)
    first = pq.read_metadata(path).row_group(0)
    assert [(own.min, own.max, own.null_count) for own in (first.column(n).statistics for n in range(2))] == [
        (-5, -5, 1),
        (1, 2**63, 0),
    ]
    assert duckdb.sql(f"select n from '{path}' where u > {2**63}").fetchall() == [(3,)]
    assert pq.read_table(path, filters=pc.field("n") < 0)["u"].to_pylist() == [1]


def test_an_array_of_another_type_is_cast_to_its_columns():
    with open("numbers.parquet", "wb") as file:
        writer = numbers.NumberWriter(file, Schema(column_schema(name, pa.int64()) for name in "ab"))
        writer.write({"a": pa.array([1, -2], pa.int8()), "b": pa.nulls(2)})
        writer.close()
    assert pq.read_table("numbers.parquet").to_pydict() == {"a": [1, -2], "b": [None, None]}


@pytest.mark.parametrize("rows", [LEAST_ROWS - 1, LEAST_ROWS])
def test_an_output_gets_our_encoder_if_its_row_groups_are_long(rows, cli):
    table = pa.table({"id": np.arange(rows) % 7, "x": np.arange(rows) / 2})
    ge.Workflow((["id"] >> ge.ops.Categorify(dtype="int32")) + "x").fit_transform(ge.Dataset(table)).to_parquet("out")
    assert pq.read_metadata("out/part-00000.parquet").created_by.startswith("gpu-etl") == (rows == LEAST_ROWS)
    assert pq.read_table("out").to_pydict() == {"id": [n % 7 + 3 for n in range(rows)], "x": table["x"].to_pylist()}
    assert cli("verify", "out").exit_code == 0
