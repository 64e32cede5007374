"""cuDF's and dask-cudf's frames go in and come out on the device. These run on the stand-in."""

import pickle
from datetime import UTC, datetime

import dask
import dask.dataframe as dd
import numpy as np
import pyarrow as pa
import pytest

import gpu_etl as ge
from gpu_etl import ops
from gpu_etl.engines import gpu_engine
from gpu_etl.sources.frames import input_frame
from tests import stand_in
from tests.stand_in.cudf import frame_of, index_of, table_of

GRAPH = (["word"] >> ops.Categorify()) + (["x"] >> ops.FillMissing(7))
TABLE = pa.table({"word": ["b", "a", None, "a"], "x": [1.5, float("nan"), None, 2.5]})
EXPECTED = {"word": [4, 3, 1, 3], "x": [1.5, 7, 7, 2.5]}


@pytest.fixture(autouse=True)
def cudf():
    with stand_in.cudf_imported():
        yield


def dask_frame_of(table, partitions=2):
    frame, step = frame_of(table), len(table) // partitions
    parts = [dask.delayed(frame.iloc[start : start + step]) for start in range(0, len(table), step)]
    return dd.from_delayed(parts, frame.iloc[:0], verify_meta=False)


@pytest.mark.parametrize("kind", ["cudf", "dask-cudf"])
def test_what_visits_the_host_does_not_grow_with_the_rows(device, kind):
    """A fit takes counts there, and a sample of 4,096 values for a histogram."""
    traffic = []
    for repeats in 2500, 5000:
        table = pa.concat_tables([TABLE] * repeats)
        given = frame_of(table) if kind == "cudf" else dask_frame_of(table)
        device.reset()
        result = ge.Workflow(GRAPH).fit_transform(given)
        result = result if kind == "cudf" else result.compute(scheduler="sync")
        traffic.append((device.bytes_to_host, device.bytes_to_device))
        assert table_of(result).to_pydict() == {name: values * repeats for name, values in EXPECTED.items()}
        assert index_of(result) == list(range(4 * repeats))
    assert traffic[0] == traffic[1]


def test_with_no_cluster_open_a_frame_is_transformed_where_it_is(monkeypatch):
    workflow = ge.Workflow(GRAPH).fit(TABLE)
    monkeypatch.delenv("GPU_ETL_ENGINE")
    with stand_in.installed() as device:
        result = workflow.transform(frame_of(pa.concat_tables([TABLE] * 1000)))
        assert (device.launches > 0, device.bytes_to_host < 1000) == (True, True)
    assert table_of(result)[:4].to_pydict() == EXPECTED


@pytest.mark.parametrize("packages", [stand_in.RAPIDS, stand_in.RAPIDS | {"cudf-cu12": "25.2.1"}], ids=["new", "old"])
@pytest.mark.parametrize("engine_name", ["cpu", "gpu"])
def test_rows_that_are_kept_keep_their_index(engine_name, packages):
    with stand_in.installed(packages), ge.cluster(engine=engine_name, processes=False):
        result = ge.Workflow(["word", "x"] >> ops.Dropna()).transform(frame_of(TABLE, index=[10, 20, 30, 40]))
    assert (table_of(result).to_pydict(), index_of(result)) == ({"word": ["b", "a"], "x": [1.5, 2.5]}, [10, 40])


def test_a_slice_of_any_type_comes_back_as_it_went_in(device):
    noon = datetime(2026, 3, 2, 12, tzinfo=UTC)
    columns = {
        "category": pa.array(["a", "b", None, "a"]).dictionary_encode(),
        "zoned": pa.array([None, noon, None, noon], pa.timestamp("ms", "Asia/Tokyo")),
        "words": [["skipped"], ["a", None], None, []],
        "large": pa.array(["skipped", "é", None, ""], pa.large_string()),
        "flag": [True, False, None, True],
    }
    table = pa.table(columns)
    result = table_of(ge.Workflow(table.column_names).transform(frame_of(table).iloc[1:]))
    assert result.to_pydict() == table[1:].to_pydict()
    assert result["zoned"].type == table["zoned"].type


def test_a_frame_with_no_rows_keeps_its_types(device):
    table = pa.table({"x": [1.5], "word": ["a"], "items": [[1]]})[:0]
    assert table_of(ge.Workflow(table.column_names).transform(frame_of(table))) == table


def test_a_result_shares_no_memory_with_the_input(device):
    given = frame_of(pa.table({"x": [1, 2]}))
    result = ge.Workflow(["x"]).transform(given)
    memories = [frame["x"].to_pylibcudf()[0].data()._memory for frame in (given, result)]
    assert not np.shares_memory(*memories)


def test_a_column_of_a_type_that_cannot_be_read_is_named_only_when_it_is_used(device):
    given = frame_of(pa.table({"x": [1], "wait": pa.array([5], pa.duration("s"))}))
    assert table_of(ge.Workflow(["x"]).transform(given)).to_pydict() == {"x": [1]}
    with pytest.raises(ge.GpuEtlError, match=r"wait.*duration"):
        ge.Workflow(["wait"]).transform(given)


def test_a_column_that_cudf_has_spilled_comes_back(device):
    given = frame_of(pa.table({"x": [["a", None], None]}))
    given["x"]._spilled = True
    assert gpu_engine().to_arrow(input_frame(given).column(gpu_engine(), "x")).to_pylist() == [["a", None], None]


def test_a_partition_goes_to_another_process_with_only_its_own_rows(device):
    source = ge.Dataset(frame_of(pa.table({"x": range(1000)})))._view.source
    sent = pickle.loads(pickle.dumps(source.cut(part_size=80)[3]))
    assert sent.frame.table.to_pydict() == {"x": list(range(30, 40))}


def test_workers_that_have_no_cudf_transform_a_frame_by_way_of_the_host(scheduler, monkeypatch):
    monkeypatch.setattr("gpu_etl.api.dataset.SMALL_BYTES", 0)
    with stand_in.installed(), ge.cluster(scheduler=scheduler, engine="cpu"):
        assert table_of(ge.Workflow(GRAPH).fit_transform(frame_of(TABLE))).to_pydict() == EXPECTED
