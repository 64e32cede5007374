import os

import pytest
from hypothesis import HealthCheck, settings

import gpu_etl as ge

os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ.pop("GPU_ETL_ENGINE", None)

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(params=["cpu"])
def engine(request):
    """Runs the test on each engine."""
    with ge.cluster(engine=request.param) as cluster:
        yield cluster._engine


@pytest.fixture(scope="session")
def scheduler():
    """The address of a real cluster of two worker processes."""
    from distributed import LocalCluster

    with LocalCluster(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0") as local:
        yield local.scheduler_address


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
