import struct
from datetime import date, datetime
from pathlib import Path

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import gpu_etl as ge
from gpu_etl import ops
from tests.shortcuts import parts, written

pytestmark = pytest.mark.usefixtures("engine", "here")


def test_parquet_is_known_under_any_name():
    pq.write_table(pa.table({"x": [1]}), "day_0.parquet.txt")
    assert ge.Dataset("day_0.parquet.txt").to_arrow().to_pydict() == {"x": [1]}


def test_types_come_through_unharmed():
    columns = {
        "flag": pa.array([True, None]),
        "big": pa.array([2**64 - 1, None], "uint64"),
        "text": pa.array(["", None]),
        "when": pa.array([datetime(2026, 1, 2), None], pa.timestamp("ns", "Europe/Oslo")),
        "day": pa.array([date(2026, 1, 2), None]),
        "items": pa.array([[1, None], None]),
        "a.b": pa.array([1, 2], "int8"),
    }
    coded = {"coded": pa.array(["x", None]).dictionary_encode(), "bytes": pa.array([b"y", None])}
    pq.write_table(pa.table(columns | coded | {"nan": [float("nan"), 1.0]}), "in.parquet")
    ge.Dataset("in.parquet").to_parquet("out")
    expected = columns | {"coded": ["x", None], "bytes": ["y", None], "nan": [None, 1.0]}
    assert ge.Dataset("out").to_arrow() == pa.table(expected)
    assert written("out") == pa.table(expected | {"when": columns["when"].cast(pa.timestamp("us", "UTC"))})


def test_a_year_9999_from_spark_stays():
    pq.write_table(pa.table({"t": [datetime(9999, 12, 31)]}), "in.parquet", use_deprecated_int96_timestamps=True)
    assert ge.Dataset("in.parquet").to_arrow()["t"].to_pylist() == [datetime(9999, 12, 31)]


def test_one_type_is_settled_for_all_files():
    pq.write_table(pa.table({"id": pa.array([1], "int32"), "w": pa.nulls(1), "odd": [1]}), "1.parquet")
    pq.write_table(pa.table({"w": ["a"], "id": [2**40], "odd": ["x"], "extra": [1]}), "2.parquet")
    dataset = ge.Dataset("*.parquet")
    assert ge.Workflow(["id", "w"]).transform(dataset).to_arrow() == pa.table({"id": [1, 2**40], "w": [None, "a"]})
    with pytest.raises(ge.DataError, match=r"odd is int64 in 1.parquet but string in 2.parquet"):
        ge.Workflow(["odd"]).fit(dataset)
    with pytest.raises(ge.DataError, match=r"1.parquet has no column extra"):
        ge.Workflow(["extra"]).fit(dataset)
    declared = ge.Dataset("*.parquet", dtypes={"odd": "string"})
    assert ge.Workflow(["odd"]).transform(declared).to_arrow()["odd"].to_pylist() == ["1", "x"]


def test_one_huge_row_group_is_streamed():
    pq.write_table(pa.table({"x": range(1000)}), "in.parquet")
    dataset = ge.Dataset("in.parquet", part_size=800)
    dataset.to_parquet("out")
    groups = pq.read_metadata("out/part-00000.parquet")
    assert max(groups.row_group(n).num_rows for n in range(groups.num_row_groups)) <= 100
    assert written("out")["x"].to_pylist() == list(range(1000))
    with pytest.raises(ge.DataError, match=r"holds 128 \(in.parquet, row 129\)"):
        dataset.to_parquet("narrow", dtypes={"x": "int8"})


def test_a_column_that_we_cannot_hold_matters_only_when_it_is_used():
    pq.write_table(pa.table({"x": [1], "nested": [[[1]]]}), "in.parquet")
    assert ge.Workflow(["x"]).transform(ge.Dataset("in.parquet")).to_arrow().to_pydict() == {"x": [1]}
    with pytest.raises(ge.DataError, match="nested is stored as list<list"):
        ge.Dataset("in.parquet").to_arrow()


def test_broken_and_absent_files_are_refused(here):
    pq.write_table(pa.table({"x": [1]}), "good.parquet")
    (here / "cut.parquet").write_bytes((here / "good.parquet").read_bytes()[:-20])
    (here / "notes.txt").write_text("hello")
    with pytest.raises(ge.DataError, match=r"cut.parquet is not readable Parquet"):
        ge.Dataset("*.parquet")
    with pytest.raises(ge.DataError, match=r"notes.txt is not"):
        ge.Dataset(["good.parquet", "notes.txt"])
    with pytest.raises(ge.WorkflowError, match=r"No file matches day_\*"):
        ge.Dataset(["good.parquet", "day_*"])


def test_a_folder_name_may_look_like_a_pattern(here):
    ge.Dataset(pa.table({"x": [1, 2]})).to_parquet("run[1]", output_files=2)
    ge.Dataset("run[1]/part-*.parquet").to_parquet("run[1]", overwrite=True, output_files=1)
    assert [part["x"].to_pylist() for part in parts("run[1]")] == [[1, 2]]
    assert sorted(file.name for file in (here / "run[1]").iterdir()) == ["_manifest.json", "part-00000.parquet"]


def test_urls_work_for_inputs_outputs_and_workflows(tmp_path):
    root = f"memory://{tmp_path.name}"
    with fsspec.open(f"{root}/in/a.csv", "w") as file:
        file.write("x\nb\na\nb\n")
    dataset = ge.Dataset(f"{root}/in/*.csv", part_size=3)
    ge.Workflow(["x"] >> ops.Categorify()).fit(dataset).save(f"{root}/workflow")
    ge.Workflow.load(f"{root}/workflow").transform(dataset).to_parquet(f"{root}/out")
    assert ge.Dataset(f"{root}/out").to_arrow()["x"].to_pylist() == [3, 4, 3]


@pytest.mark.parametrize("micros", [9_089_380_393_200_000_000, 2**63 - 2_440_588 * 86_400_000_000 + 14_454_775_808])
def test_a_time_that_overflowed_in_spark(micros):
    """The second is a whole number of days once it has wrapped round."""
    table = pa.table({"t": [datetime(1970, 1, 1)]})
    plain = {"use_dictionary": False, "compression": "none"}
    pq.write_table(table, "in.parquet", use_deprecated_int96_timestamps=True, **plain)
    days, rest = divmod(2**64 - micros - 2_440_588 * 86_400_000_000, 86_400_000_000)
    data = (
        Path("in.parquet")
        .read_bytes()
        .replace(struct.pack("<qi", 0, 2_440_588), struct.pack("<qi", -rest * 1000, -days))
    )
    Path("in.parquet").write_bytes(data)
    assert ge.Dataset("in.parquet").to_arrow()["t"].cast("int64").to_pylist() == [micros]
