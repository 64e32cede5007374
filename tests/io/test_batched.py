"""Small files that are worked on together give what they would one by one."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import gpu_etl as ge
from gpu_etl import ops
from gpu_etl.execution.sinks import parquet as write
from gpu_etl.execution.sinks import scan
from gpu_etl.sources.batched import Batched
from tests import reference as ref
from tests.shortcuts import parts

pytestmark = pytest.mark.usefixtures("engine", "here")

SIZES = [3, 0, 1, 7, 0, 0, 2, 5] * 3


@pytest.fixture
def joined(monkeypatch):
    """How many members each batch had."""
    sizes, batches = [], Batched.batches
    monkeypatch.setattr(Batched, "batches", lambda own, *rest: sizes.append(len(own.members)) or batches(own, *rest))
    return sizes


@pytest.fixture(params=["parquet", "csv"])
def files(request, here):
    """Each file's values."""
    found = [[(number + row) % 11 for row in range(size)] for number, size in enumerate(SIZES)]
    (here / "in").mkdir()
    for number, values in enumerate(found):
        store(values, here / f"in/{number}.{request.param}")
    return found


def store(values, file):
    if file.suffix == ".csv":
        file.write_text("".join(f"{value}\n" for value in ["x", *values]))
    else:
        pq.write_table(pa.table({"x": pa.array(values, "int64")}), file)


def test_each_file_keeps_its_part_and_digests(files, joined):
    manifest = ge.Workflow(["x"] >> ops.Categorify()).fit_transform(ge.Dataset("in")).to_parquet("out")
    values = [value for own in files for value in own]
    assert [part["x"].to_pylist() for part in parts("out")] == [ref.categorify(values, own) for own in files if own]
    rows = [{"x": own} for own in ref.categorify(values, values)]
    assert (manifest["fingerprint"], manifest["order_digest"]) == ref.digests({"x": "int64"}, rows)
    assert max(joined) > 1


@pytest.mark.twin_on_rapids
@pytest.mark.parametrize("options", [{}, {"output_files": 4}])
def test_shuffles_and_folds_are_those_of_files_read_alone(files, joined, options, monkeypatch):
    def output(folder):
        graph = ["x"] + (["x"] >> ops.Rename(name="key") >> ops.TargetEncoding("x", kfold=3))
        ge.Workflow(graph).fit_transform(ge.Dataset("in")).to_parquet(folder, shuffle="per_partition", **options)
        return parts(folder)

    together = output("together")
    assert max(joined) > 1
    for module in (scan, write):
        monkeypatch.setattr(module, "batched", lambda partitions, part_size: partitions)
    assert together == output("alone")


@pytest.mark.parametrize("shuffle", ["none", "per_partition"])
def test_a_fault_names_its_own_file_and_row(files, here, shuffle):
    store([1, 2, 3, 4, -9, 5, 6], file := next(here.glob("in/11.*")))
    place = rf"\({file.name}, row 5(, line 6)?\)"
    with pytest.raises(ge.DataError, match=place):
        ge.Workflow(["x"] >> ops.LogOp()).transform(ge.Dataset("in")).to_parquet("out", shuffle=shuffle)
    with pytest.raises(ge.DataError, match=place):
        ge.Workflow(["x"] >> ops.LogOp() >> ops.Normalize()).fit(ge.Dataset("in"))


def test_a_users_function_sees_one_file_at_a_time(files, joined):
    graph = ["x"] >> ops.LambdaOp(lambda column: column + 1, dtype="int64") >> ops.Normalize()
    ge.Workflow(graph).fit_transform(ge.Dataset("in")).to_parquet("out")
    assert [len(part) for part in parts("out")] == list(filter(None, SIZES))
    assert not joined


@pytest.mark.parametrize("output_files", [None, 1, 3, 7])
def test_every_files_short_rows_are_counted_once(here, output_files):
    for number in range(8):
        (here / f"{number}.csv").write_text("a,b,c\n" + "1,2,3\n" * 9 + "1,2\n")
    with pytest.warns(ge.GpuEtlWarning, match="^8 rows had fewer"):
        ge.Dataset("*.csv").to_parquet("out", output_files=output_files)
