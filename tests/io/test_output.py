import errno
import hashlib
import itertools
import json

import duckdb
import pandas as pd
import pyarrow as pa
import pytest

import gpu_etl as ge
from gpu_etl import ops
from gpu_etl.storage import part_writer
from gpu_etl.storage.location import Location
from tests import reference
from tests.shortcuts import parts, snapshot, written

pytestmark = pytest.mark.usefixtures("engine", "here")


def numbers(count, **options):
    return ge.Dataset(pa.table({"n": pa.array(range(count), "int64")}), **options)


def test_the_manifest_describes_the_files(here):
    table = pa.table(
        {
            "id": pa.array([-1, None, 3], "int32"),
            "x": pa.array([0.5, -0.0, None], "float32"),
            "w": ["", "more than eight bytes é", None],
            "l": [["a", None], [], None],
            "b": [True, False, None],
        }
    )
    manifest = ge.Dataset(table, part_size=1).to_parquet("out")
    assert manifest == json.loads((here / "out/_manifest.json").read_text())
    types = {"id": "int32", "x": "float32", "w": "string", "l": "list<string>", "b": "bool"}
    assert (manifest["fingerprint"], manifest["order_digest"]) == reference.digests(types, table.to_pylist())
    for entry in manifest["files"]:
        data = (here / "out" / entry["path"]).read_bytes()
        assert (entry["rows"], entry["bytes"], entry["sha256"]) == (1, len(data), hashlib.sha256(data).hexdigest())
    assert len(pd.read_parquet("out")) == manifest["rows"] == 3
    assert duckdb.sql("FROM 'out/*.parquet'").fetchall() == [tuple(row.values()) for row in table.to_pylist()]


@pytest.mark.twin_on_rapids
@pytest.mark.parametrize("part_size", [8, 56, 10_000])
@pytest.mark.parametrize(("rows", "files"), [(100, 1), (100, 7), (21, 3), (3, 5), (0, 2)])
def test_files_differ_by_at_most_one_row(rows, files, part_size):
    numbers(rows, part_size=part_size).to_parquet("out", output_files=files)
    assert [len(part) for part in parts("out")] == [rows // files + (n < rows % files) for n in range(files)]
    assert written("out")["n"].to_pylist() == list(range(rows))


def test_an_empty_output_still_has_its_schema():
    assert numbers(0).to_parquet("out")["rows"] == 0
    assert written("out").schema == pa.schema({"n": "int64"})


@pytest.mark.parametrize("files", [None, 3])
def test_the_shuffle_follows_the_seed_and_the_row_keys(files):
    plain = numbers(100).to_parquet("plain")
    mixed = numbers(100, part_size=400).to_parquet("mixed", ge.Shuffle.PER_PARTITION, seed=7, output_files=files)
    state = reference.absorb(reference.absorb(0, 7), 0)
    assert written("mixed")["n"].to_pylist() == sorted(range(100), key=lambda n: (n // 50, reference.absorb(state, n)))
    assert mixed["fingerprint"] == plain["fingerprint"]
    assert mixed["order_digest"] != plain["order_digest"]


@pytest.mark.parametrize("shuffle", [None, "per_partition"])
def test_rows_that_two_tasks_read_are_counted_and_located_once(here, shuffle):
    (here / "in.csv").write_text("n,w\n" + "0,a\n" * 57 + "-1\n" + "0,a\n" * 42)
    dataset = ge.Dataset("in.csv", part_size=150)
    with pytest.raises(ge.DataError, match=r"\(in.csv, row 58, line 59\)"):
        ge.Workflow(["n"] >> ops.LogOp()).transform(dataset).to_parquet("out", shuffle, output_files=5)
    with pytest.warns(ge.GpuEtlWarning):
        lenient = ge.Workflow(["n"] >> ops.LogOp(on_nonfinite="null")).transform(dataset)
        warnings = lenient.to_parquet("out", shuffle, output_files=5)["warnings"]
    assert [message[:15] for message in warnings] == ["1 row had fewer", "LogOp made 1 no"]


def test_a_failed_write_leaves_nothing(here):
    with pytest.raises(ge.DataError, match="int8 cannot hold"):
        numbers(200, part_size=80).to_parquet("deep/out", dtypes={"n": "int8"})
    assert list(here.iterdir()) == []


def test_an_output_is_replaced_only_when_asked_and_only_once_the_new_one_is_whole(here, monkeypatch):
    numbers(10).to_parquet("out", output_files=3)
    (here / "out/_notes.txt").write_text("mine")
    before = snapshot(here / "out")
    with pytest.raises(ge.OutputError, match="overwrite=True"):
        numbers(5).to_parquet("out")

    def full_disk(self, data):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(ge.DataError, match="No space left"):
        patch.setattr(part_writer._ChecksummedFile, "write", full_disk)
        numbers(5).to_parquet("out", overwrite=True)
    assert snapshot(here / "out") == before
    numbers(5).to_parquet("out", overwrite=True)
    assert sorted(snapshot(here / "out")) == ["_manifest.json", "_notes.txt", "part-00000.parquet"]


@pytest.mark.parametrize("name", ["part-00000.parquet", "mine.parquet", "_manifest.json", "_unfinished.json"])
def test_files_of_others_are_never_replaced_or_mixed_in(here, name):
    (here / name).write_text("mine")
    with pytest.raises(ge.OutputError, match="not part of an output that gpu-etl wrote"):
        numbers(5).to_parquet(".", overwrite=True)
    assert snapshot(here) == {name: b"mine"}


def test_a_commit_cut_short_at_any_point_never_looks_finished(here, monkeypatch, cli):
    move = Location.move_to
    for allowed in itertools.count():
        numbers(9).to_parquet("out", output_files=3, overwrite=True)
        moves = itertools.count()

        def dying(self, target, moves=moves, allowed=allowed):
            if next(moves) == allowed:
                raise KeyboardInterrupt
            move(self, target)

        with monkeypatch.context() as patch:
            patch.setattr(Location, "move_to", dying)
            try:
                numbers(4).to_parquet("out", output_files=2, overwrite=True)
                break
            except KeyboardInterrupt:
                pass
        if (here / "out/_manifest.json").exists():
            assert (cli("verify", "out").exit_code, len(written("out"))) == (0, 9)
        else:
            with pytest.raises(ge.DataError, match="unfinished"):
                ge.Dataset("out")
    assert (allowed, len(written("out"))) == (8, 4)  # three drafts, the journal twice, two parts and the manifest


def test_each_columns_encoding_reads_back_in_duckdb(engine):
    table = pa.table({"id": pa.array([5, 6, 7], "int32"), "n": [-(2**63), 2**63 - 1, None]})
    table = table.append_column("x", pa.array([0.5, None, -1.0], "float32")).append_column("w", [["a", None, "a"]])
    ge.Workflow((["id"] >> ops.HashBucket(2**20)) + ["n", "x", "w"]).transform(ge.Dataset(table)).to_parquet("out")
    table = table.set_column(0, "id", [[reference.murmur(value) % 2**20 for value in (5, 6, 7)]])
    assert duckdb.sql("FROM 'out/*.parquet'").fetchall() == [tuple(row.values()) for row in table.to_pylist()]
    stored = duckdb.sql("SELECT encodings, compression FROM parquet_metadata('out/*.parquet')").fetchall()
    if engine.name == "cpu":
        assert [(set(encodings.split(", ")) - {"RLE"}, codec) for encodings, codec in stored] == [
            ({"PLAIN"}, "UNCOMPRESSED"),
            ({"PLAIN"}, "SNAPPY"),
            ({"PLAIN"}, "SNAPPY"),
            ({"PLAIN", "RLE_DICTIONARY"}, "SNAPPY"),
        ]
