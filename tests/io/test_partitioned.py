"""Outputs with `partition_by`, and outputs that warehouses take."""

import json
import shutil
from datetime import date
from pathlib import Path

import deltalake
import duckdb
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import gpu_etl as ge
from gpu_etl.execution.sinks import partitioned
from gpu_etl.exports.batches import Batches, BatchOptions
from tests import reference as ref
from tests.lakes import Iceberg
from tests.shortcuts import snapshot

pytestmark = pytest.mark.usefixtures("here")

ROWS = pa.table(
    {
        "n": range(60),
        "day": [date(2026, 3, 1 + n % 2) for n in range(60)],
        "site": [["007", "a/b =%é", None][n % 3] for n in range(60)],
    }
)


@pytest.mark.parametrize("shuffle", ["none", "per_partition", "full"])
def test_every_reader_finds_each_row_in_its_folder(shuffle, engine, cli):
    manifest = ge.Dataset(ROWS, part_size=400).to_parquet("out", shuffle, partition_by=["day", "site"])
    assert manifest["fingerprint"] == ge.Dataset(ROWS).to_parquet("plain")["fingerprint"]
    assert len({Path(entry["path"]).parent for entry in manifest["files"]}) == 6
    by_duckdb = duckdb.sql("select n, day, site from read_parquet('out/*/*/*.parquet', hive_partitioning=true)")
    assert by_duckdb.order("n").to_arrow_table().to_pydict() == ROWS.to_pydict()
    assert ge.Dataset("out").to_arrow().sort_by("n") == ROWS
    assert ge.Dataset("out", filter="day >= '2026-03-02' and site == '007'").num_rows == 10
    assert cli("verify", "out").exit_code == 0


@pytest.mark.parametrize("part_size", [100, 10**6])
def test_rows_keep_their_order_within_a_folder(part_size):
    rows = [{"n": n, "group": n * 7 % 11} for n in range(50)]
    manifest = ge.Dataset(pa.Table.from_pylist(rows), part_size=part_size).to_parquet("out", partition_by="group")
    expected = ref.digests({"n": "int64", "group": "int64"}, sorted(rows, key=lambda row: row["group"]))
    assert (manifest["fingerprint"], manifest["order_digest"]) == expected
    batch = next(Batches("out", BatchOptions(50)).epoch(0))
    assert sorted(batch.dense.tolist()) == [[row["n"], row["group"]] for row in rows]


def test_overwriting_leaves_no_old_folder_and_touches_no_strangers_file(cli):
    ge.Dataset(ROWS).to_parquet("out", partition_by=["day", "site"])
    ge.Dataset(ROWS[:1]).to_parquet("out", partition_by="site", overwrite=True)
    assert sorted(path.name for path in Path("out").iterdir()) == ["_manifest.json", "site=007"]
    Path("out/site=x").mkdir()
    pq.write_table(ROWS, "out/site=x/theirs.parquet")
    before = snapshot("out")
    with pytest.raises(ge.OutputError, match=r"theirs\.parquet is not part"):
        ge.Dataset(ROWS).to_parquet("out", partition_by="site", overwrite=True)
    assert snapshot("out") == before
    assert "site=x is not in the manifest" in cli("verify", "out").output


def test_a_job_partitions_each_output(cli):
    pq.write_table(ROWS, "in.parquet")
    features = "features: [{columns: [n], ops: [categorify]}, columns: [day]]"
    Path("job.yaml").write_text(f"inputs: {{train: in.parquet}}\n{features}\noutput: {{path: out, partition_by: day}}")
    assert [ge.submit("job.yaml")["status"] for _ in range(2)] == ["done", "already done"]
    one_day = ge.Dataset("out/train/day=2026-03-02")
    assert (one_day.num_rows, one_day.schema.table_sizes) == (30, {"n": 63})
    assert cli("verify", "out").exit_code == 0


def test_no_rows_leave_one_file_with_every_column(cli):
    ge.Dataset(ROWS[:0]).to_parquet("out", partition_by="day")
    assert ge.Dataset("out").to_arrow() == ROWS[:0]
    assert cli("verify", "out").exit_code == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"partition_by": "dey"}, "Did you mean 'day'"),
        ({"partition_by": "n", "dtypes": {"n": "float32"}}, "n is float32"),
        ({"partition_by": ["n", "day", "site"]}, "leaves none"),
        ({"partition_by": "day", "output_files": 2}, "follow the values"),
        ({"partition_by": "n"}, "more than 50 folders"),
    ],
)
def test_mistakes_are_refused(options, message, monkeypatch):
    monkeypatch.setattr(partitioned, "MOST_FOLDERS", 50)
    with pytest.raises(ge.GpuEtlError, match=message):
        ge.Dataset(ROWS).to_parquet("out", **options)
    assert not Path("out").exists()


@pytest.mark.parametrize("value", ["", "__HIVE_DEFAULT_PARTITION__", "x" * 300, "é" * 150])
def test_a_value_that_no_folder_can_hold_is_refused(value):
    with pytest.raises(ge.DataError, match="a folder's name cannot hold"):
        ge.Dataset(pa.table({"n": [1], "key": [value]})).to_parquet("out", partition_by="key")


def test_an_output_of_manifest_version_2_opens(cli):
    shutil.copytree(Path(__file__).parent.parent / "fixtures/manifest-2", "out")
    assert json.loads(Path("out/_manifest.json").read_text())["format_version"] == 2
    assert ge.Dataset("out").to_arrow().to_pydict() == {"n": [1, 2], "site": ["7", "8"]}
    assert cli("verify", "out").exit_code == 0


@pytest.mark.parametrize(
    "kind", [pa.timestamp("ns"), pa.timestamp("ns", "Asia/Tokyo"), pa.timestamp("s", "Europe/Oslo")], ids=str
)
def test_warehouses_take_any_times(kind, engine, cli):
    times = pa.array([-5_000_000, 1_772_000_000_000_000, None], pa.timestamp("us", kind.tz)).cast(kind)
    rows = pa.table({"n": [1, 2, 3], "at": times, "earlier": pa.ListArray.from_arrays([0, 0, 1, 3], times)})
    ge.Dataset(rows).to_parquet("out")
    assert ge.Dataset("out").to_arrow() == rows
    assert cli("verify", "out").exit_code == 0

    portable = pa.timestamp("us", kind.tz and "UTC")
    lake = Iceberg(pa.schema({"n": pa.int64(), "at": portable, "earlier": pa.list_(portable)}).empty_table())
    lake.table.add_files([str(file.resolve()) for file in Path("out").glob("*.parquet")])
    deltalake.convert_to_deltalake("out")
    for table in (lake.table.scan().to_arrow(), deltalake.DeltaTable("out").to_pyarrow_table()):
        assert table["at"].combine_chunks().cast(kind) == times


def test_digits_below_a_microsecond_are_not_dropped_unasked(engine):
    rows = ge.Dataset(pa.table({"at": pa.array([1_001], pa.timestamp("ns"))}))
    with pytest.raises(ge.DataError, match="below a microsecond"):
        rows.to_parquet("out")
    for unit, count in {"ns": 1_001, "us": 1}.items():
        rows.to_parquet(unit, dtypes={"at": f"timestamp[{unit}]"})
        assert pq.read_table(unit)["at"].combine_chunks() == pa.array([count], pa.timestamp(unit))


def test_an_output_that_has_become_a_table_is_not_overwritten():
    rows = pa.table({"n": [1], "city": ["São Paulo"]})
    ge.Dataset(rows).to_parquet("out", partition_by="city")
    cities = deltalake.Schema([deltalake.Field("city", "string")])
    deltalake.convert_to_deltalake("out", partition_by=cities, partition_strategy="hive")
    with pytest.raises(ge.OutputError, match="has become a table"):
        ge.Dataset(rows).to_parquet("out", partition_by="city", overwrite=True)
    assert ge.Dataset("out").to_arrow() == rows
