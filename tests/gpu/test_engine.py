"""What the GPU engine does beside giving the right values. These run on the stand-in."""

import errno
import io
import json
from datetime import date, datetime

import fsspec
import mmh3
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import gpu_etl as ge
from gpu_etl import ops
from gpu_etl.core.reporting import Reporter, reporting_to
from gpu_etl.core.schema import Schema
from gpu_etl.engines import gpu_engine
from gpu_etl.engines.arrow_types import column_schema
from gpu_etl.engines.text_layout import Dialect, TextColumn, TextLayout
from tests import stand_in
from tests.shortcuts import parts, read_text, written

GRAPH = (["id", "word"] >> ops.Categorify()) + (["x"] >> ops.FillMissing() >> ops.Normalize())


def clicks(rows):
    n = np.arange(rows)
    return pa.table({"id": n % 7, "word": [f"w{i % 5}" for i in n], "x": pa.array(n / 8, mask=n % 3 == 0)})


@pytest.fixture
def log():
    with reporting_to(reporter := Reporter()):
        yield reporter.notified


@pytest.mark.parametrize("kind", ["parquet", "csv"])
def test_rows_stay_on_the_device_from_read_to_write(device, here, log, kind):
    copied = []
    for rows in (7000, 28_000):
        pq.write_table(clicks(rows), "data") if kind == "parquet" else clicks(rows).to_pandas().to_csv(
            "data", index=False
        )
        device.reset()
        ge.Workflow(GRAPH).fit_transform(ge.Dataset("data")).to_parquet(f"out-{rows}", shuffle="per_partition")
        copied.append((device.bytes_to_host, device.syncs, device.launches))
    assert copied[0][1:] == copied[1][1:]
    assert abs(copied[1][0] - copied[0][0]) < 21_000, "a histogram has more bins, but no byte goes for each row"
    assert not log


EVERY_TYPE = pa.table(
    {
        name: pa.array([1, None, 0], "int8").cast(name)
        for name in ("int8", "uint16", "uint64", "bool", "float32", "string")
    }
    | {
        "nan": [float("nan"), 1.0, None],
        "list": [[float("nan"), 1.0], None, []],
        "words": [["a", None], [], None],
        "dotted.name": pa.array(["x", "y", "x"]).dictionary_encode(),
        "empty": pa.nulls(3),
        "half": pa.array([1.5, None, 0], pa.float16()),
        "bytes": [b"a", None, b""],
        "day": [date(9999, 12, 31), None, date(1, 1, 1)],
        "time": pa.array([datetime(9999, 1, 1), None, datetime(1970, 1, 1)], pa.timestamp("ms", "Asia/Tokyo")),
        "times": [[datetime(2026, 3, 2)], None, [None]],
    }
)


@pytest.mark.parametrize("columns", [EVERY_TYPE.column_names[:10], EVERY_TYPE.column_names])
def test_every_type_is_read_and_written_as_on_the_cpu(engine, here, columns):
    pq.write_table(EVERY_TYPE.select(columns), "data", row_group_size=2)
    manifest = ge.Dataset("data", part_size=1).to_parquet("out", output_files=5)
    with ge.cluster(engine="cpu"):
        expected = ge.Dataset("data").to_parquet("expected")
    assert {table.schema for table in parts("out")} == {written("expected").schema}
    assert (written("out"), manifest["order_digest"]) == (written("expected"), expected["order_digest"])
    read_back = ge.Dataset("expected").to_arrow()
    assert ge.Dataset("data").to_arrow() == ge.Dataset(EVERY_TYPE.select(columns)).to_arrow() == read_back


def test_whatever_the_host_does_is_logged(device, here, log):
    pq.write_table(EVERY_TYPE.select(["int8", "day"]), "data")
    ge.Dataset("data").to_parquet("out", dtypes={"int8": "string", "day": "timestamp[s]"})
    assert read_text('a,b\n"two\nlines",1\n').to_pydict() == {"a": ["two\nlines"], "b": [1]}
    assert read_text("a,b\n2026-03-02,1\n", dtypes={"a": "date"}).to_pydict() == {"a": [date(2026, 3, 2)], "b": [1]}
    assert ge.Dataset(pa.table({"a": ["2026-03-02"]}), dtypes={"a": "date"}).to_arrow()[0][0].as_py() == date(
        2026, 3, 2
    )
    assert sorted(message.split(":")[0].split(",")[0] for message in log) == [
        "The host converts date to timestamp[s]",
        "The host converts string to date",
        "The host parses a",
        "The host parses text that has newlines inside quotes.",
        "The host reads day from Parquet",
        "The host writes the Parquet",
    ]


def test_a_column_that_cudf_reads_otherwise_is_read_again_by_the_host(device, here, log, monkeypatch):
    pq.write_table(clicks(9), "data")
    parquet, calls = stand_in.LIBRARIES["pylibcudf"].io.parquet, []

    def wrong_from_the_second_batch(options, read=parquet.read_parquet):
        result = read(options)
        calls.append(result)
        result._columns["id"] = result._columns["word" if calls[1:] else "id"]
        return result

    monkeypatch.setattr(parquet, "read_parquet", wrong_from_the_second_batch)
    assert ge.Dataset("data", part_size=70).to_arrow() == clicks(9)
    assert (len(calls), log) == (
        2,
        {"The host reads Parquet that cuDF could not: column id came back with another type or length."},
    )


def test_of_a_remote_file_only_the_wanted_chunks_are_fetched(engine):
    rng = np.random.default_rng(0)
    table = pa.table({"wanted": rng.random(40_000), "other": rng.random(40_000)})
    pq.write_table(table, buffer := io.BytesIO(), row_group_size=10_000, write_page_index=True)
    fetched = []

    class Counting(io.BytesIO):
        def read(self, size=-1):
            fetched.append(len(data := super().read(size)))
            return data

    [frame] = engine.read_parquet(Counting(buffer.getvalue()), None, pq.read_metadata(buffer), [2], ["wanted"], 10_000)
    assert engine.to_arrow(frame["wanted"]) == table["wanted"][20_000:30_000].chunk(0)
    assert sum(fetched) < len(buffer.getvalue()) / 7
    fsspec.filesystem("memory").pipe("/remote/data", buffer.getvalue())
    assert ge.Dataset("memory://remote/data", part_size=200_000).to_arrow() == table


class FullDisk(io.BytesIO):
    def write(self, data):
        raise OSError(errno.ENOSPC, "No space left on device")


def writer_of(file):
    writer = gpu_engine().parquet_writer(file, Schema([column_schema("x", pa.int64())]))
    return writer, {"x": gpu_engine().sequence(0, 5)}


def test_a_full_disk_is_not_lost_inside_cudf(device):
    writer, frame = writer_of(FullDisk())
    with pytest.raises(OSError, match="No space"):
        writer.write(frame)


def test_a_row_group_that_was_half_written_is_not_tried_again(device):
    writer, frame = writer_of(io.BytesIO())
    writer.write(frame)

    def fail_half_way(table):
        writer._sink.write(b"half")
        raise MemoryError

    writer._writer.write = fail_half_way
    with pytest.raises(OSError, match="middle of a row group"):
        writer.write(frame)


def test_no_rows_make_a_file_with_a_schema(device):
    writer, frame = writer_of(file := io.BytesIO())
    writer.write({"x": frame["x"][:0]})
    writer.close()
    assert pq.read_table(file) == pa.table({"x": pa.array([], "int64")})


def test_values_are_sharded_by_their_hash(engine):
    order, edges = engine.hash_order(engine.from_arrow(pa.array(list("abcdefgh"))), 2)
    rows = engine.to_arrow(order).to_pylist()
    odd = {row for row, word in enumerate("abcdefgh") if mmh3.hash(word, signed=False) % 2}
    assert (set(rows[edges[1] :]), edges) == (odd, [0, 8 - len(odd), 8])


def test_a_column_of_no_type_goes_there_and_back(engine):
    assert engine.to_arrow(engine.from_arrow(pa.nulls(2))) == pa.nulls(2)


def test_the_host_converts_times_and_names_a_string_that_is_no_number(engine):
    dataset = ge.Dataset(pa.table({"t": ["2026-03-02", None]}), dtypes={"t": "date"})
    assert dataset.to_arrow()["t"].to_pylist() == [date(2026, 3, 2), None]
    with pytest.raises(ge.DataError, match=r"holds 'x' \(the frame, row 2\)"):
        ge.Dataset(pa.table({"n": ["1", "x"]}), dtypes={"n": "int64"}).to_arrow()


def test_counts_are_merged_as_they_grow(device, monkeypatch):
    monkeypatch.setattr("gpu_etl.engines.gpu.tables.MERGE_ROWS", 10)
    engine, counter = gpu_engine(), gpu_engine().counter("int64")
    assert [len(column) for column in counter.result()] == [0, 0]
    counter.add(engine.from_arrow(pa.array([None], "int64")))
    assert [len(column) for column in counter.result()] == [0, 0]
    for _ in range(50):
        counter.add(engine.sequence(0, 8))
        assert len(counter.parts()) < 3
    assert engine.to_arrow(counter.result()[1]).to_pylist() == [50] * 8


def test_utf8_is_checked_as_python_checks_it(device):
    layout = TextLayout(Dialect(",", "", 1), (TextColumn("x", 0, "string"),))
    edges = [0x41, 0x7F, 0x80, 0x8F, 0x90, 0x9F, 0xA0, 0xBF, 0xC0]
    leads = [0x80, 0xC1, 0xC2, 0xDF, 0xE0, 0xE1, 0xED, 0xEF, 0xF0, 0xF4, 0xF5]
    for text in (bytes([lead, second, *[0x80] * more]) for lead in leads for second in edges for more in range(3)):
        is_valid = text.decode(errors="ignore").encode() == text
        assert (
            "x"
            in stand_in.engine_modules()["gpu_etl.engines.gpu.kernels.text"].parse_block(text + b"\n", layout).columns
        ) == is_valid


@pytest.mark.parametrize("fit_on", ["cpu", "gpu"])
def test_a_workflow_fitted_on_one_engine_transforms_on_the_other(device, here, fit_on):
    table = pa.table({"id": [5, 9, 9], "word": ["a", None, "b"], "x": [None, 1, 2]})
    with ge.cluster(engine=fit_on, processes=False):
        ge.Workflow(GRAPH).fit(table).save("saved")
    with ge.cluster(engine="cpu" if fit_on == "gpu" else "gpu", processes=False) as other:
        ge.Workflow.load("saved").transform(ge.Dataset(table)).to_parquet("out")
    assert written("out").to_pydict() == {"id": [4, 3, 3], "word": [3, 1, 4], "x": [-1, 0, 1]}
    assert json.loads((here / "out/_manifest.json").read_text())["engine"] == other.engine != fit_on


def test_the_sign_of_a_zero_is_written(engine, here):
    ge.Dataset(pa.table({"x": [0.0, -0.0]})).to_parquet("out")
    assert np.signbit(written("out")["x"].to_numpy()).tolist() == [False, True]
