import socket
from contextlib import contextmanager

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from distributed import Client, get_task_stream

import gpu_etl as ge
from gpu_etl import ops
from gpu_etl.clusters import cluster as clusters
from gpu_etl.core.reporting import Reporter, reporting_to
from gpu_etl.execution import sharing
from gpu_etl.shuffle import writer
from tests.shortcuts import written

ROWS = 40_000
TABLE = pa.table({"x": np.arange(ROWS)[::-1], "w": [f"{n:010d}" for n in range(ROWS)]})
IDS = {"x": list(range(ROWS + 2, 2, -1)), "w": list(range(3, ROWS + 3))}


def categorified():
    return ge.Workflow(["x", "w"] >> ops.Categorify()).fit_transform(ge.Dataset(TABLE, part_size=50_000))


def test_a_current_client_does_the_work(scheduler, here):
    with Client(scheduler), get_task_stream() as stream:
        dataset = categorified()
        dataset.to_parquet("out")
    assert {"scan", "merge", "write"} <= {task["key"][0].split("-")[0] for task in stream.data}
    assert written("out").to_pydict() == IDS
    assert dataset.to_arrow().to_pydict() == IDS  # on threads, now that the client has gone


def test_a_worker_indexes_a_joined_table_once_in_each_pass(scheduler, here):
    def count_index_builds():
        from gpu_etl.ops.join_lookups import _Finder

        build = _Finder._build_index
        _Finder.builds = []
        _Finder.stop_counting = lambda: setattr(_Finder, "_build_index", build)
        _Finder._build_index = lambda *arguments: _Finder.builds.append(1) or build(*arguments)

    def stop_counting():
        from gpu_etl.ops.join_lookups import _Finder

        _Finder.stop_counting()
        return len(_Finder.builds)

    keys = [number % 100 for number in range(24_000)]
    rows = ge.Dataset(pa.table({"k": keys}), part_size=8000)
    table = ge.Dataset(pa.table({"k": range(100), "double": range(0, 200, 2)}))
    with ge.cluster(scheduler=scheduler) as cluster:
        cluster.client.run(count_index_builds)
        try:
            rows.join(table, on="k").to_parquet("out")
        finally:
            builds = cluster.client.run(stop_counting)
    assert written("out")["double"].to_pylist() == [2 * key for key in keys]
    assert 1 <= max(builds.values()) <= 2  # to find the match rate, and to write


def test_no_task_is_tied_to_the_worker_that_holds_the_workflow(scheduler, here, stages):
    with ge.cluster(scheduler=scheduler) as cluster:
        categorified().to_parquet("out")
        assert set(cluster.client.run(lambda: len(sharing._unpacked)).values()) == {0}
    reading = [task for graph in stages for key, task in graph.tasks.items() if key[0].startswith(("scan", "write"))]
    assert len(reading) > 4
    assert not any(task.dependencies for task in reading)


def test_workers_that_share_no_scratch_space_still_fit(scheduler, monkeypatch):
    monkeypatch.setattr(clusters.Cluster, "_new_scratch", lambda self: None)
    with ge.cluster(scheduler=scheduler):
        assert categorified().to_arrow().to_pydict() == IDS


def test_dask_frames_go_in_and_out_on_a_cluster(scheduler):
    with Client(scheduler):
        frame = dd.from_pandas(pd.DataFrame({"x": list("abbccc")}), npartitions=3).persist()
        assert ge.Workflow(["x"] >> ops.Categorify()).fit_transform(frame).compute()["x"].tolist() == [5, 4, 4, 3, 3, 3]


def test_a_dask_frame_keeps_its_index():
    frame = dd.from_pandas(pd.DataFrame({"x": list("abb")}, index=[7, 8, 9]), npartitions=2)
    result = ge.Workflow(["x"] >> ops.Categorify()).fit_transform(frame)
    assert frame.assign(id=result["x"]).compute()["id"].to_dict() == {7: 4, 8: 3, 9: 3}


def test_an_error_on_a_worker_reaches_the_caller_and_leaves_nothing(scheduler, here):
    with ge.cluster(scheduler=scheduler), pytest.raises(ge.DataError, match=r"holds 0 \(the frame, row 40,000\)"):
        ge.Workflow(["x"] >> ops.LogOp(offset=0)).transform(ge.Dataset(TABLE, part_size=50_000)).to_parquet("out")
    assert list(here.iterdir()) == []


@pytest.mark.slow
def test_local_worker_processes_start_and_stop():
    with ge.cluster(workers=1, processes=True) as cluster:
        assert cluster.client.scheduler.address.startswith("tcp://127.0.0.1:")
        assert categorified().to_arrow().to_pydict() == IDS
    assert cluster.client.status == "closed"


def test_a_scheduler_that_does_not_answer_is_named(monkeypatch):
    monkeypatch.setattr(clusters, "CONNECT_SECONDS", 0.2)
    with socket.socket() as unused, pytest.raises(ge.ClusterError, match="No Dask scheduler answers"):
        unused.bind(("127.0.0.1", 0))
        ge.cluster(scheduler=f"tcp://127.0.0.1:{unused.getsockname()[1]}")


@pytest.mark.slow
def test_counts_go_to_disk_only_when_memory_is_short(here, monkeypatch):
    files, store = [], writer.spill

    def spy(*arguments):
        parcel = store(*arguments)
        files.extend(bundle.file for bundle in parcel.values())
        return parcel

    monkeypatch.setattr(writer, "spill", spy)
    assert (categorified().to_arrow().to_pydict(), files) == (IDS, [])
    with ge.cluster(workers=2, memory_limit="2MB", work_dir="scratch"):
        assert categorified().to_arrow().to_pydict() == IDS
    assert len(files) > 10
    assert not any(file.exists() for file in files)


def test_columns_add_no_tasks_and_no_passes(stages):
    for width in (20, 200):
        table = pa.table({f"c{n}": range(64) for n in range(width)})
        graph = (table.column_names[::2] >> ops.Categorify()) + (table.column_names[1::2] >> ops.Normalize())
        with ge.cluster(workers=2):
            ge.Workflow(graph).fit(ge.Dataset(table, part_size=table.nbytes // 8))
    assert [len(graph.tasks) for graph in stages] == [2, 8, 2, 8]  # a scan for each thread, and four merges


def test_progress_adds_up_to_the_whole(here):
    phases = {}

    class Recorder(Reporter):
        @contextmanager
        def phase(self, title, estimated_bytes):
            steps = []
            yield lambda *step: steps.append(step)
            phases[title] = (sum(rows for rows, _ in steps), sum(done for _, done in steps) / estimated_bytes)

    with reporting_to(Recorder()):
        categorified().to_parquet("out", output_files=3)
    assert phases == {"fit data": (ROWS, 1), "merge data": (2 * ROWS, 1), "write data": (ROWS, 1)}
