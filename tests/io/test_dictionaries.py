"""Strings that are read as Parquet's codes give what plain strings do."""

import random
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import gpu_etl as ge
from gpu_etl import ops
from gpu_etl.engines.cpu import dictionaries, parquet
from tests import reference as ref
from tests.shortcuts import written

pytestmark = pytest.mark.usefixtures("here")

WORDS = [None, "", "é", "longer than eight bytes", *map(str, range(30))]


@pytest.fixture(autouse=True)
def coded_reads(monkeypatch):
    reads, coded = [], dictionaries.as_dictionary
    monkeypatch.setattr(parquet, "CODED_ROWS", 1)
    monkeypatch.setattr(dictionaries, "as_dictionary", lambda stored: reads.append(stored) or coded(stored))
    yield
    assert any(pa.types.is_dictionary(stored.type) for stored in reads)


def words(seed, rows=900):
    return random.Random(seed).choices(WORDS, range(len(WORDS), 0, -1), k=rows)


@pytest.mark.parametrize("row_group_size", [300, 900])
@pytest.mark.parametrize("shuffle", ["none", "per_partition", "full"])
def test_ids_copies_and_digests(row_group_size, shuffle):
    a, b = words(0), [None] * 300 + words(1, 600)
    pq.write_table(pa.table({"row": range(900), "a": a, "b": b}), "in.parquet", row_group_size=row_group_size)
    graph = ([["a", "b"]] >> ops.Categorify(max_size=20, num_buckets=3)) + (["a"] >> ops.Rename(name="raw")) + ["row"]
    manifest = ge.Workflow(graph).fit_transform(ge.Dataset("in.parquet")).to_parquet("out", shuffle=shuffle)
    ids = {name: ref.categorify(a + b, own, max_size=20, num_buckets=3) for name, own in (("a", a), ("b", b))}
    expected = pa.table(ids | {"raw": a, "row": range(900)})
    assert written("out").sort_by("row") == expected
    types = {"a": "int64", "b": "int64", "raw": "string", "row": "int64"}
    assert manifest["fingerprint"] == ref.digests(types, expected.to_pylist())[0]


def test_a_value_that_only_the_dictionary_has_gets_no_id():
    stored = pa.DictionaryArray.from_arrays(pa.array([2, 2, 1] * 99, "int32"), ["unused", "a", "b"])
    pq.write_table(pa.table({"x": stored}), "in.parquet", store_schema=False)
    workflow = ge.Workflow(["x"] >> ops.Categorify()).fit(ge.Dataset("in.parquet"))
    assert workflow.transform(pa.table({"x": ["b", "a", "unused"]}))["x"].to_pylist() == [3, 4, 2]


def test_other_work_gets_them_plain():
    pq.write_table(pa.table({"x": ["0a", None, "ff"] * 99, "y": ["p", "q", None] * 99}), "in.parquet")
    dataset = ge.Dataset("in.parquet", dtypes={"x": "hex"})
    graph = ["x"] + (["y"] >> ops.FillMissing("r"))
    ge.Workflow(graph).transform(dataset).to_parquet("out")
    assert written("out").to_pydict() == {"x": [10, None, 255] * 99, "y": ["p", "q", "r"] * 99}


def test_a_code_outside_its_dictionary_is_damage():
    plain = {"compression": "none", "write_statistics": False}
    pq.write_table(pa.table({"x": ["a", "b"] + ["c"] * 206}), "in.parquet", **plain)
    run_of_twos = b"\x90\x03\x02"  # the last 200 codes
    data = Path("in.parquet").read_bytes()
    assert data.count(run_of_twos) == 1
    ge.Workflow(["x"] >> ops.Categorify()).fit(ge.Dataset("in.parquet"))
    Path("bad.parquet").write_bytes(data.replace(run_of_twos, b"\x90\x03\x03"))
    with pytest.raises(ge.DataError, match=r"bad.parquet is not readable Parquet"):
        ge.Workflow(["x"] >> ops.Categorify()).fit(ge.Dataset("bad.parquet"))
