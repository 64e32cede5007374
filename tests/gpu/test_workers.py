"""Sizing GPU workers, and running on real worker processes that have the stand-in."""

import json
import os
import pickle
import subprocess
import sys
from contextlib import nullcontext
from types import SimpleNamespace

import pyarrow as pa
import pytest
from distributed import Client, LocalCluster

import gpu_etl as ge
from gpu_etl import ops
from gpu_etl.clusters import local_workers
from gpu_etl.clusters.options import ClusterOptions
from gpu_etl.engines import gpu_engine
from gpu_etl.engines.gpu import hardware, trial
from gpu_etl.engines.gpu.survey import survey
from gpu_etl.execution.passes import part_size_of
from gpu_etl.execution.runner import Runner
from tests import stand_in
from tests.shortcuts import written
from tests.stand_in.nvml import card

GB = 10**9
LOOPBACK = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "threads_per_worker": 1}


def arguments(*cards, **options):
    with stand_in.machine(*cards):
        options = ClusterOptions(**options)
        return local_workers.cuda_arguments(options, local_workers.survey_for_workers(options).cards)


def sizes(*cards, **options):
    found = arguments(*cards, **options)
    return found["rmm_pool_size"], found["device_memory_limit"]


def test_sizes_are_shares_of_the_smallest_card_or_bytes():
    assert sizes(card(total=80 * GB), card(total=10 * GB)) == (8 * GB, 7 * GB)
    assert sizes(card(), rmm_pool_size="1GiB", device_memory_limit=0.25) == (2**30, 4 * GB)


def test_dask_cuda_is_given_indexes_except_for_a_mig_instance():
    """It fails on a UUID where NVML knows no CPU affinity, as on WSL2."""
    assert arguments(card(), card(), devices=[1])["CUDA_VISIBLE_DEVICES"] == ["1"]
    assert arguments(card(), card(), devices=["GPU-00000001"])["CUDA_VISIBLE_DEVICES"] == ["1"]
    with stand_in.machine(card()):
        os.environ["CUDA_VISIBLE_DEVICES"] = "MIG-7"
        assert [found.device for found in survey().cards] == ["MIG-7"]


def test_a_gpu_with_no_memory_of_its_own_gets_half_of_the_hosts(monkeypatch):
    """NVML gives no memory figures for a DGX Spark."""
    monkeypatch.setattr(hardware.psutil, "virtual_memory", lambda: SimpleNamespace(total=128 * GB, available=120 * GB))
    monkeypatch.setattr(local_workers, "machine_memory", lambda: 128 * GB)
    spark = card("GB10", (12, 1), total=None)
    found = arguments(spark)
    assert (found["rmm_pool_size"], found["device_memory_limit"], found["memory_limit"]) == (51.2 * GB, None, 64 * GB)
    with stand_in.machine(spark):
        assert (survey().problem, ge.device_mem_size()) == (None, 64 * GB)
        with pytest.raises(ge.GpuEtlWarning, match="device_memory_limit is ignored"):
            ge.cluster(engine="gpu", device_memory_limit=0.5)


def test_the_pool_shrinks_to_what_is_free():
    with pytest.warns(
        ge.GpuEtlWarning, match=r"7.25 GB of GPU 1 \(Stand-in\) is already taken. Each RMM pool gets 8 GB"
    ):
        assert sizes(card(), card(taken=7_250_000_000)) == (8 * GB, pytest.approx(7 * GB))
    with pytest.warns(ge.GpuEtlWarning, match="more than the card can give"):
        assert sizes(card(total=16_750_000_000), rmm_pool_size=1.0)[0] == 16 * GB


def test_a_busy_card_is_passed_over():
    with pytest.warns(ge.GpuEtlWarning, match=r"GPU 0 \(Stand-in\) is passed over"):
        found = arguments(card(taken=14 * GB), card(total=16_750_000_000))
    assert (found["CUDA_VISIBLE_DEVICES"], found["rmm_maximum_pool_size"]) == (["1"], 16 * GB)


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"rmm_pool_size": 80}, ge.WorkflowError, "rmm_pool_size is 80 B"),
        ({"device_memory_limit": "100GB"}, ge.GpuEtlWarning, "nothing will spill"),
        ({"workers": 4}, ge.GpuEtlWarning, "there will be 1"),
    ],
)
def test_settings_that_cannot_be_meant_are_named(options, kind, message):
    with stand_in.machine(card()), pytest.raises(kind, match=message):
        ge.cluster(engine="gpu", **options)


def test_a_partition_is_a_fraction_of_the_card(device):
    with ge.cluster(engine="gpu", processes=False, memory_limit="100GB"):
        resources = Runner().resources
    table = pa.table({"x": [1]})
    assert part_size_of(ge.Dataset(table, part_size=0.125)._view.source, resources) == 2 * GB
    assert part_size_of(ge.Dataset(table)._view.source, resources) == 8 * GB // 16


def test_a_task_graph_can_be_held_where_there_is_no_rapids():
    code = f"import pickle, sys; print(pickle.loads({pickle.dumps(gpu_engine())!r}).name, 'cupy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "gpu False\n"


@pytest.fixture(scope="module")
def gpu_scheduler():
    with LocalCluster(n_workers=2, preload=["tests.stand_in"], **LOOPBACK) as local:
        yield local.scheduler_address


def categorified(path):
    dataset = ge.Dataset(pa.table({"x": list("abbcccdddd") * 9}), part_size=100)
    manifest = ge.Workflow(["x"] >> ops.Categorify()).fit_transform(dataset).to_parquet(path)
    assert written(path)["x"].to_pylist() == [6, 5, 5, 4, 4, 4, 3, 3, 3, 3] * 9
    return manifest


@pytest.mark.rapids
def test_a_client_with_no_gpu_uses_the_workers_gpus(gpu_scheduler, here, cli, monkeypatch):
    monkeypatch.delenv("GPU_ETL_ENGINE")
    with stand_in.machine(driver=None):
        with Client(gpu_scheduler):
            assert categorified("out")["engine"] == "gpu"
            lazy = ge.Dataset(pa.table({"x": [1, None]})).to_ddf()
        assert lazy.compute()["x"].isna().tolist() == [False, True]
        found = json.loads(cli("doctor", "--scheduler", gpu_scheduler, "--json").stdout)
    assert (found["engine"], [machine["cards"][0]["name"] for machine in found["machines"]]) == (
        "gpu",
        ["Stand-in"] * 2,
    )


@pytest.mark.rapids
def test_a_mixed_cluster_runs_on_the_cpu_and_names_the_worker(gpu_scheduler, here):
    def hide_card(dask_worker):
        dask_worker.kept = verdict, _ = trial._tried()
        trial._outcome = verdict.failed("there is no NVIDIA driver", "install one"), None

    with Client(gpu_scheduler) as client:
        odd = min(client.nthreads())
        client.run(hide_card, workers=[odd])
        reason = f"1 of 2 workers cannot use a GPU; on {odd}, there is no NVIDIA driver"
        try:
            with ge.cluster(engine="auto"):
                assert categorified("out")["engine_reason"] == reason
            with pytest.raises(ge.ClusterError, match=reason):
                ge.cluster(engine="gpu")
        finally:
            client.run(lambda dask_worker: setattr(trial, "_outcome", dask_worker.kept), workers=[odd])


def test_a_worker_that_joins_without_a_gpu_stops_the_job():
    with stand_in.machine(driver=None), pytest.raises(ge.ClusterError, match=r"joined the GPU job.*no NVIDIA driver"):
        gpu_engine().sequence(0, 1)


@pytest.mark.rapids
def test_submit_starts_gpu_workers_and_never_computes_in_the_client(gpu_scheduler, here, cli, monkeypatch):
    started = []
    monkeypatch.setattr(trial, "verdict_apart", lambda verdict: verdict)
    monkeypatch.setattr(
        local_workers, "start_gpu_workers", lambda _, cards: started.extend(cards) or nullcontext(gpu_scheduler)
    )
    (here / "data.csv").write_text("x\n1\n2\n2\n")
    (here / "job.yaml").write_text(
        "inputs: {a: data.csv}\nfeatures: [{columns: [x], ops: [categorify]}]\noutput: out\n"
        "cluster: {engine: auto, workers: 2, rmm_pool_size: 0.5, local_directory: spill}\n"
    )
    with stand_in.machine(card(), card(), card()):
        assert (
            "Run on: gpu engine, GPU 0 (Stand-in), GPU 1 (Stand-in)\n" in cli("submit", "job.yaml", "--dry-run").stdout
        )
        assert "on the gpu engine, 2 workers" in cli("submit", "job.yaml").stdout
        assert trial._outcome is None
    assert ([found.index for found in started], written("out/a")["x"].to_pylist()) == ([0, 1], [4, 3, 3])


@pytest.mark.rapids
def test_local_workers_can_talk_over_tls(here):
    with ge.cluster(workers=1, processes=True, protocol="tls", local_directory=here / "spill") as cluster:
        assert cluster.client.scheduler.address.startswith("tls://127.0.0.1:")
        assert categorified("out")["rows"] == 90
