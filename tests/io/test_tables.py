"""Delta and Iceberg tables read as their own libraries read them."""

import json
import sys
from datetime import date
from operator import itemgetter
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import gpu_etl as ge
from gpu_etl.exports import writing
from gpu_etl.sources.read_options import ReadOptions
from gpu_etl.sources.tables.delta import delta_snapshot
from gpu_etl.sources.tables.source import TableSource
from gpu_etl.storage.location import Location
from tests.lakes import Delta, Iceberg
from tests.shortcuts import written

pytestmark = pytest.mark.usefixtures("here")
each_library = pytest.mark.parametrize("library", [Delta, Iceberg])


def clicks(numbers, **more):
    days = [None if n % 7 == 6 else date(2026, 3, 1 + n % 3) for n in numbers]
    return pa.table(
        {"n": numbers, "day": pa.array(days, pa.date32()), "site": [f"a b/{n % 2}%" for n in numbers], **more}
    )


def in_order(rows):
    return sorted(rows, key=itemgetter("n"))


def read(path="lake", **options):
    return in_order(ge.Dataset(path, **options).to_arrow().to_pylist())


@each_library
def test_each_version_has_its_own_rows(library, engine):
    lake = library(clicks(range(12)), ["day", "site"])
    changes = [
        lambda: lake.append(clicks(range(12, 24))),
        lambda: lake.delete("n < 5"),
        lambda: lake.append(clicks([30, 31], added=[0.5, None])),
        lake.compact,
    ]
    versions = [lake.version()]
    for change in changes:
        change()
        versions.append(lake.version())
    assert [row["n"] for row in read()] == [*range(5, 24), 30, 31]
    for version in versions:
        assert read(version=version) == in_order(lake.rows(version))


def test_iceberg_columns_are_followed_through_renaming():
    lake = Iceberg(pa.table({"n": [1], "a": ["was a"], "b": ["was b"], "geo": [{"town": "Oslo"}]}))
    lake.table.update_schema().delete_column("b").rename_column("geo.town", "city").commit()
    lake.table.update_schema().rename_column("a", "b").commit()
    lake.table.update_schema().union_by_name(pa.schema([("a", pa.string())])).commit()
    assert read() == [{"n": 1, "b": "was a", "geo.city": "Oslo", "a": None}]
    assert lake.rows() == [{"n": 1, "b": "was a", "geo": {"city": "Oslo"}, "a": None}]


def test_delta_columns_are_followed_through_renaming():
    lake = Delta(clicks(range(4)), ["day"], configuration={"delta.columnMapping.mode": "name"})
    actions = map(json.loads, Path(f"lake/_delta_log/{0:020}.json").read_text().splitlines())
    metadata = next(action["metaData"] for action in actions if "metaData" in action)
    metadata["schemaString"] = metadata["schemaString"].replace('"name":"site"', '"name":"page"')
    Path(f"lake/_delta_log/{1:020}.json").write_text(json.dumps({"metaData": metadata}))
    assert read() == in_order(lake.rows()) == clicks(range(4)).rename_columns(["n", "day", "page"]).to_pylist()


@pytest.mark.parametrize("part_size", [100, 10**6])
def test_deleted_rows_are_left_out_wherever_a_file_is_cut(part_size, engine):
    Delta(pa.table({"n": range(100)}))
    options = ReadOptions(part_size=part_size)
    snapshot = delta_snapshot(Location.of("lake"), options)
    deleted = [0, 1, 17, *range(30, 60), 99]
    file = snapshot.files[0]._replace(deleted_rows=lambda: pa.array(deleted).to_numpy())
    dataset = ge.Dataset("lake")
    dataset._view = type(dataset._view)(TableSource(snapshot._replace(files=[file]), options))
    assert dataset.to_arrow()["n"].to_pylist() == [n for n in range(100) if n not in deleted]


def test_an_iceberg_table_is_found_by_its_name_or_its_metadata():
    lake = Iceberg(clicks(range(3)))
    first = lake.table.metadata_location
    lake.append(clicks([3]))
    assert read("shop.clicks", catalog=lake.catalog) == clicks(range(4)).to_pylist()
    assert read(first) == clicks(range(3)).to_pylist()
    with pytest.raises(ge.WorkflowError, match="has no snapshot 7"):
        read(version=7)


@each_library
def test_an_empty_table_has_its_columns(library):
    library(clicks([1])[:0])
    assert ge.Dataset("lake").to_arrow().to_pydict() == {"n": [], "day": [], "site": []}


@each_library
def test_a_filter_opens_no_other_partitions_file(library):
    library(clicks(range(12)), ["day"])
    for file in Path("lake").rglob("*.parquet"):
        if "2026-03-02" not in str(file):
            file.unlink()
    assert [row["n"] for row in read(filter="day == '2026-03-02' and n > 1")] == [4, 7, 10]
    assert read(filter="day > '2027-01-01'") == []
    with pytest.raises(ge.DataError, match="vacuumed"):
        read()


@each_library
def test_a_job_resumes_on_the_version_that_it_began_with(library, monkeypatch):
    lake = library(clicks(range(6)))
    first = lake.version()
    Path("job.yaml").write_text("inputs: {train: lake}\nfeatures: [columns: [n]]\noutput: out\n")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(writing, "write", lambda *arguments, **options: signal_interrupt())
        ge.submit("job.yaml")
    lake.append(clicks([6]))
    ge.submit("job.yaml")
    assert written("out/train")["n"].to_pylist() == list(range(6))
    assert json.loads(Path("out/train/_manifest.json").read_text())["source"]["version"] == first

    with pytest.raises(ge.OutputError, match="a different job"):
        ge.submit("job.yaml")
    ge.submit("job.yaml", overwrite=True)
    assert written("out/train")["n"].to_pylist() == list(range(7))


def signal_interrupt():
    raise KeyboardInterrupt


def test_a_table_is_read_on_a_cluster(scheduler):
    Delta(clicks(range(12), geo=[{"x": 1}] * 12), ["day"])
    with ge.cluster(scheduler=scheduler):
        assert [(row["n"], row["geo.x"]) for row in read()] == [(n, 1) for n in range(12)]


@pytest.mark.parametrize(
    ("library", "module", "extra"), [(Delta, "deltalake", "delta"), (Iceberg, "pyiceberg.io.pyarrow", "iceberg")]
)
def test_a_missing_extra_is_named(library, module, extra, monkeypatch):
    library(clicks([1]))
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ge.WorkflowError, match=f"the `{extra}` extra"):
        read()


def test_a_feature_that_cannot_be_honoured_is_named():
    Delta(clicks([1]))
    features = {"readerFeatures": ["timeMachine"], "writerFeatures": ["timeMachine"]}
    protocol = {"minReaderVersion": 3, "minWriterVersion": 7, **features}
    Path(f"lake/_delta_log/{1:020}.json").write_text(json.dumps({"protocol": protocol}))
    with pytest.raises(ge.DataError, match="timeMachine"):
        read()


@pytest.mark.parametrize(
    ("expression", "holds", "groups"),
    [
        ("n == 25", lambda n: n == 25, 1),
        ("25 < n <= 40", lambda n: 25 < n <= 40, 3),
        ("n < 5 or n in [95, 96]", lambda n: n < 5 or n in (95, 96), 2),
        ("day == 1 and n != 55", lambda n: n >= 50 and n != 55, 5),
        ("not n < 90", lambda n: n >= 90, 10),
        ("n > 1000", lambda n: False, 0),
    ],
)
def test_a_filter_skips_folders_and_row_groups(expression, holds, groups):
    for day in range(2):
        Path(f"logs/day={day}").mkdir(parents=True)
        pq.write_table(pa.table({"n": range(50 * day, 50 * day + 50)}), f"logs/day={day}/a", row_group_size=10)
    assert [row["n"] for row in read("logs", filter=expression)] == list(filter(holds, range(100)))
    source = ge.Dataset("logs", filter=expression)._view.source.whole
    assert sum(len(partition.row_groups) for partition in source.cut(10**6)) == groups


def test_a_filter_goes_by_the_values_that_the_files_store():
    for folder, (kind, values) in {"0": ("float32", [0.1, 7]), "10": ("float64", [12])}.items():
        Path(f"logs/n={folder}").mkdir(parents=True)
        pq.write_table(pa.table({"n": pa.array(values, kind)}), f"logs/n={folder}/a", row_group_size=1)
    assert len(read("logs", filter="n > 5")) == 2
    assert len(read("logs", filter="n > 0.1")) == 3  # as a float32, 0.1 is a little more


def write_days(days=3):
    for day in range(days):
        Path(f"logs/day={day}").mkdir(parents=True)
        numbers = range(30 * day, 30 * day + 30)
        rows = pa.table({"n": numbers, "key": [n % 2 for n in numbers], "y": [n * n % 7 for n in numbers]})
        pq.write_table(rows, f"logs/day={day}/a")


def test_filtered_inputs_are_fitted_as_their_files_would_be():
    write_days()
    features = "fit_on: [a, b]\nfeatures: [{columns: [key], ops: [target_encoding: {target: y}]}]\noutput: out\n"
    inputs = "inputs: {a: {path: logs, read: {filter: day == 1}}, b: {path: logs, read: {filter: day == 0}}}\n"
    Path("job.yaml").write_text(inputs + features)
    ge.submit("job.yaml")
    for name in "ab":  # out of fold, a key has a value for each fold
        assert len(written(f"out/{name}")[0].unique()) > 2


def test_an_update_skips_the_filtered_files_that_it_has_seen():
    write_days()
    workflow = ge.Workflow(["n"] >> ge.ops.Categorify()).fit(ge.Dataset("logs", filter="day == 1"))
    workflow.partial_fit(ge.Dataset("logs", filter="day >= 1"), update="all")
    assert sorted(workflow.vocabulary("n")["value"]) == list(range(30, 90))


@pytest.mark.parametrize("past", [None, "n <= 4", "n < 3"])
def test_the_rows_of_a_filter_count_once_among_earlier_events(past):
    lake = Delta(pa.table({"n": range(6), "key": [1] * 6, "item": range(6)}))
    history = ge.Workflow(["item"] >> ge.ops.History(key="key", time="n", length=9))
    night = ge.Dataset("lake", filter="n >= 3")
    found = history.transform(night, earlier=ge.Dataset("lake", filter=past)).to_arrow()[0].to_pylist()
    assert found == [list(range(n)) for n in (3, 4, 5)]
    lake.delete("n = 0")
    with pytest.raises(ge.WorkflowError, match="two versions"):
        history.transform(ge.Dataset("lake"), earlier=ge.Dataset("lake", version=0)).to_arrow()


@pytest.mark.filterwarnings("ignore:The workflow or its input files have changed")
def test_a_job_that_failed_on_bad_data_reads_the_corrected_table():
    lake = Delta(pa.table({"n": [1, -5]}))
    Path("job.yaml").write_text("inputs: {train: lake}\nfeatures: [{columns: [n], ops: [log]}]\noutput: out\n")
    with pytest.raises(ge.DataError):
        ge.submit("job.yaml")
    lake.delete("n < 0")
    assert ge.submit("job.yaml")["outputs"]["train"]["rows"] == 1


def test_renaming_an_iceberg_column_makes_another_job():
    lake = Iceberg(pa.table({"n": [1], "m": [2]}))
    Path("job.yaml").write_text("inputs: {train: lake}\nfeatures: [columns: [n]]\noutput: out\n")
    ge.submit("job.yaml")
    lake.table.update_schema().rename_column("n", "old").commit()
    lake.table.update_schema().rename_column("m", "n").commit()
    with pytest.raises(ge.OutputError, match="a different job"):
        ge.submit("job.yaml")
