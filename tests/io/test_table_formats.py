"""The folder of a table holds files that no longer count, so a search stops there."""

from pathlib import Path

import pytest

import gpu_etl as ge
from tests.storage_contract import parquet_of

pytestmark = pytest.mark.usefixtures("here")

TABLES = {
    "a Delta table": ("_delta_log/00000000000000000000.json", "day=1"),
    "an Iceberg table": ("metadata/00001-5c1e9f0a.metadata.json", "data/day=1"),
    "a Hudi table": (".hoodie/hoodie.properties", "2026/03/01"),
    "a Spark streaming sink": ("_spark_metadata/0", "day=1"),
}


def put(name, data=b"{}"):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(data)


def numbers(path):
    return ge.Dataset(path).to_arrow()["n"].to_pylist()


@pytest.mark.parametrize("title", TABLES)
def test_a_search_stops_wherever_it_begins(here, title):
    log, folder = TABLES[title]
    put(f"lake/clicks/{log}")
    put(f"lake/clicks/{folder}/removed.parquet", parquet_of([1, 2]))
    put(f"lake/clicks/{folder}/live.parquet", parquet_of([2]))
    Path("link").symlink_to(here / "lake/clicks" / folder)
    inner = f"lake/clicks/{folder}"
    for path in ("lake", "lake/clicks", inner, f"{inner}/*.parquet", "lake/**/*.parquet", "lake/*", "link"):
        with pytest.raises(ge.DataError, match=f"lake/clicks is {title}"):  # the root's own log is no real one
            ge.Dataset(path)
    assert numbers([f"{inner}/live.parquet"]) == [2]


@pytest.mark.parametrize("title", TABLES)
def test_other_files_near_a_table_are_read(title):
    put(f"lake/clicks/{TABLES[title][0]}")
    put("lake/plain/a.parquet", parquet_of([1]))
    put("lake/clicks/exports/a.csv", b"n\n2\n")
    assert (numbers("lake/plain"), numbers("lake/clicks/exports")) == ([1], [2])


@pytest.mark.parametrize("name", ["items", "2026-03-01", "20260301-clicks"])
def test_a_folder_named_metadata_makes_no_table(name):
    put(f"set/metadata/{name}.metadata.json")
    put("set/data/a.parquet", parquet_of([1]))
    assert numbers("set/data") == [1]
