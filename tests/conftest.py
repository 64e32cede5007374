import gc
import os

import dask
import pytest
from hypothesis import HealthCheck, settings

import gpu_etl as ge
from gpu_etl.engines.gpu.trial import verdict_here
from gpu_etl.execution.tasks import TaskGraph
from tests import stand_in

pytest.register_assert_rewrite("tests.storage_contract")
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
gc.set_threshold(100_000)  # as the command does

# Dask's profiler and its watch on the event loop only feed the dashboard, and cost an idle cluster a tenth of a core.
# The environment carries these settings to every process that a test starts.
os.environ["DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED"] = "False"
os.environ["DASK_DISTRIBUTED__ADMIN__TICK__INTERVAL"] = "1s"
dask.config.refresh()

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


CPU = pytest.param("cpu", marks=pytest.mark.cpu_twin)
STAND_IN = pytest.param("stand_in", marks=pytest.mark.stand_in_twin)
GPU = pytest.param("gpu", marks=pytest.mark.gpu)


def pytest_collection_modifyitems(items):
    for item in items:
        if "tests/rapids/" in item.nodeid:
            item.add_marker(pytest.mark.rapids)
        if "tests/system/" in item.nodeid:
            item.add_marker(pytest.mark.system)
        if item.get_closest_marker("twin_on_rapids") and item.get_closest_marker("stand_in_twin"):
            item.add_marker(pytest.mark.rapids)


@pytest.fixture(autouse=True)
def cpu_unless_asked(monkeypatch):
    """On a machine with a GPU too, a test runs on the CPU engine unless it names another."""
    monkeypatch.setenv("GPU_ETL_ENGINE", "cpu")


@pytest.fixture(autouse=True)
def no_waiting_for_the_disk(request, monkeypatch):
    """Make `fsync` only check its descriptor, except in the system tests. Only a power cut could tell."""
    if not request.node.get_closest_marker("system"):
        monkeypatch.setattr(os, "fsync", os.fstat)


@pytest.fixture
def device():
    """Runs the test with the GPU engine on the stand-in, whose memory this is."""
    with stand_in.installed() as memory, ge.cluster(engine="gpu", processes=False):
        memory.reset()
        yield memory


@pytest.fixture(params=[CPU, STAND_IN, GPU])
def engine(request):
    """Runs the test on each engine, in this process."""
    if request.param == "gpu" and (problem := verdict_here().problem):
        pytest.skip(f"no GPU run: {problem.reason}")
    if request.param == "stand_in":
        request.getfixturevalue("device")
    with ge.cluster(engine="cpu" if request.param == "cpu" else "gpu", processes=False) as cluster:
        yield cluster._engine


@pytest.fixture(scope="session")
def scheduler():
    """The address of a real cluster of two worker processes."""
    from distributed import LocalCluster

    # It is idle for most of the suite, and never short of memory.
    seldom = {"distributed.worker.memory.monitor-interval": "2s", "distributed.admin.system-monitor.interval": "5s"}
    with dask.config.set(seldom):
        local = LocalCluster(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0")
    with local:
        yield local.scheduler_address


@pytest.fixture
def stages(monkeypatch):
    """Every stage that is run in this process, with its Dask tasks."""
    made, make = [], TaskGraph.__init__
    monkeypatch.setattr(TaskGraph, "__init__", lambda stage, *arguments: made.append(stage) or make(stage, *arguments))
    return made


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def cli(here):
    """Runs the command in this process."""
    from typer.testing import CliRunner

    from gpu_etl.cli.commands import app

    return lambda *arguments: CliRunner().invoke(app, list(map(str, arguments)))
