"""The real RAPIDS and dask-cuda, as far as they go without a driver."""

import io
import json
import os
import re
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from distributed import Client, LocalCluster

import gpu_etl as ge
from gpu_etl import ops
from gpu_etl.clusters import local_workers, node
from gpu_etl.clusters.options import ClusterOptions
from gpu_etl.core.schema import Schema
from gpu_etl.engines.gpu import hardware, survey, trial
from gpu_etl.tools.selftest import on_cluster
from tests import stand_in
from tests.gpu.test_workers import LOOPBACK, categorified
from tests.stand_in.nvml import card

no_driver = pytest.mark.skipif(hardware.read_hardware().driver is not None, reason="this machine has a driver")


@no_driver
def test_auto_falls_back_with_the_true_reason(cli, monkeypatch):
    monkeypatch.delenv("GPU_ETL_ENGINE")
    assert categorified("out")["engine_reason"] == "there is no NVIDIA driver"
    assert json.loads(cli("doctor", "--json").stdout)["machines"][0]["versions"]["cudf-cu12"].startswith("26.10")


@no_driver
def test_the_real_engine_imports_and_its_trial_fails_where_nvml_was_wrong():
    with stand_in.machine(card()):
        verdict = trial.verdict_here()
    assert verdict.problem is not None
    assert "in _compute_something" in verdict.traceback


def test_the_engine_imports_without_cudf():
    code = (
        "import sys, gpu_etl.engines.gpu.engine as engine, cupy; engine.GpuEngine()\n"
        "print(cupy.cuda.get_allocator().__name__, [name for name in sys.modules if 'cudf' in name.split('.')[0]])"
    )
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout
    assert printed == "rmm_cupy_allocator []\n"


def test_only_two_files_import_cudf():
    imports_cudf = re.compile(r"^\s*(import|from) (cudf|pylibcudf|dask_cudf)\b", re.MULTILINE)
    files = [file.name for file in Path(ge.__file__).parent.rglob("*.py") if imports_cudf.search(file.read_text())]
    assert sorted(files) == ["cudf_frames.py", "cudf_parquet.py"]


def test_libcudf_takes_our_source_and_our_sink(monkeypatch):
    """It can read a footer without a driver."""
    import pylibcudf as plc

    from gpu_etl.engines.gpu import cudf_parquet

    def footer_only(source, *arguments):
        return {"x": plc.io.parquet_metadata.read_parquet_metadata(source).num_rows()}

    pq.write_table(pa.table({"x": [1, 2]}), file := io.BytesIO())
    monkeypatch.setattr(cudf_parquet, "_read", footer_only)
    assert list(cudf_parquet.read_parquet(file, None, pq.read_metadata(file), [0], ["x"], 2)) == [{"x": 2}]
    assert isinstance(cudf_parquet._DeviceWriter(file, Schema())._target, plc.io.SinkInfo)


@pytest.fixture
def two_cards(monkeypatch):
    monkeypatch.setenv("DASK_CUDA_TEST_DISABLE_DEVICE_SPECIFIC", "1")
    with stand_in.machine(card(), card()):
        yield survey.survey().cards


@no_driver
@pytest.mark.parametrize("protocol", ["tcp", "tls"])
def test_our_code_starts_a_real_cuda_cluster(two_cards, here, protocol):
    def state(dask_worker):
        cards = os.environ["CUDA_VISIBLE_DEVICES"], os.environ["CUDA_DEVICE_ORDER"]
        return *cards, Path(dask_worker.local_directory).is_relative_to(here / "spill")

    os.environ["CUDA_DEVICE_ORDER"] = "FASTEST_FIRST"  # the fixture puts the environment back
    options = ClusterOptions(protocol=protocol, local_directory=here / "spill")
    with local_workers.start_gpu_workers(options, two_cards) as started, Client(started) as client:
        assert (type(started).__name__, started.scheduler_address[:16]) == (
            "LocalCUDACluster",
            f"{protocol}://127.0.0.1:",
        )
        assert (started.rmm_pool_size, started.device_memory_limit) == (12_800_000_000, 11_200_000_000)
        assert sorted(client.run(state).values()) == [
            ("0,1", "PCI_BUS_ID", True),
            ("1,0", "PCI_BUS_ID", True),
        ]
        with ge.cluster(engine="auto"):  # as with a user's own cluster
            assert categorified("out")["engine_reason"] == "on the workers, there is no NVIDIA driver"


def test_dask_cuda_can_use_our_name_for_a_card_that_has_no_cpu_affinity(monkeypatch):
    """NVML knows none on WSL2."""
    import pynvml
    from dask_cuda import utils

    def not_supported(*arguments):
        raise pynvml.NVMLError_NotSupported()

    monkeypatch.setattr(utils, "get_gpu_handle", not_supported)
    with stand_in.machine(card()):
        [found] = survey.survey().cards
    [name] = local_workers.cuda_arguments(ClusterOptions(), [found])["CUDA_VISIBLE_DEVICES"]
    with pytest.warns(UserWarning, match="Cannot get CPU affinity"):
        assert utils.get_cpu_affinity(utils.nvml_device_index(0, name))
    with pytest.raises(TypeError):
        utils.get_cpu_affinity(utils.nvml_device_index(0, found.uuid))


@no_driver
def test_the_cluster_command_starts_a_dask_cuda_worker_for_each_card(two_cards, monkeypatch):
    seen = {}

    def look(found):
        with Client(found["scheduler"]) as client:
            seen.update(found, cards=sorted(client.run(os.getenv, "CUDA_VISIBLE_DEVICES").values()))
        os.kill(os.getpid(), signal.SIGTERM)

    monkeypatch.setattr(trial, "verdict_apart", lambda verdict: verdict)
    node.serve(
        node.Node(ClusterOptions(engine="gpu"), port=0),
        lambda found: threading.Thread(target=look, args=[found]).start(),
    )
    assert (seen["engine"], seen["cards"]) == ("gpu", ["0,1", "1,0"])


@no_driver
def test_workers_that_start_but_cannot_compute_are_closed(two_cards, here, monkeypatch):
    monkeypatch.setattr(trial, "verdict_apart", lambda verdict: verdict)
    with ge.cluster(engine="auto") as cluster:
        assert (cluster.client, cluster.engine) == (None, "cpu")
        assert categorified("out")["engine_reason"] == "on the workers, there is no NVIDIA driver"


@no_driver
def test_workers_whose_set_up_fails_are_a_reason_too(two_cards, monkeypatch):
    arguments = local_workers.cuda_arguments
    monkeypatch.setattr(trial, "verdict_apart", lambda verdict: verdict)
    monkeypatch.setattr(local_workers, "cuda_arguments", lambda *given: arguments(*given) | {"pre_import": "absent"})
    with ge.cluster(engine="auto") as cluster:
        assert "2 of 2 failed in their set-up" in cluster.engine_reason


@no_driver
def test_the_trial_in_its_own_process_reports_back(two_cards):
    with ge.cluster(engine="auto") as cluster:
        assert cluster.engine_reason == "there is no NVIDIA driver"


@pytest.fixture
def spilling_worker(monkeypatch):
    """Gives the selftest a worker that holds the stand-in's columns in dask-cuda's real store."""
    from dask_cuda.device_host_file import DeviceHostFile

    store = DeviceHostFile, {"device_memory_limit": on_cluster.SPILL_LIMIT, "memory_limit": 2 * on_cluster.SPILL_LIMIT}
    with (
        LocalCluster(n_workers=1, preload=["tests.stand_in"], data=store, **LOOPBACK) as local,
        Client(local) as client,
    ):
        monkeypatch.setattr(on_cluster, "cluster", lambda engine, **sizes: ge.cluster(engine=engine))
        yield client


def test_results_spill_from_device_to_host_to_disk(spilling_worker, here):
    def held(dask_worker):
        return [len(getattr(dask_worker.data, place)) for place in ("device", "host", "disk")]

    results = spilling_worker.map(on_cluster._task_result, range(16))
    spilling_worker.gather(spilling_worker.map(len, results))
    [counts] = spilling_worker.run(held).values()
    assert all(counts)

    values = pa.table({"x": range(150_000)})  # its counts are more than the device's limit
    with ge.cluster(engine="gpu"):
        assert ge.Workflow(["x"] >> ops.Categorify()).fit_transform(values)["x"].to_pylist() == list(range(3, 150_003))


def test_the_selftests_checks_of_the_pool_and_of_spilling_pass(spilling_worker, here):
    assert "pools of 6 GB" in on_cluster.check_pool(here).detail
    assert "came back whole" in on_cluster.check_spilling().detail
