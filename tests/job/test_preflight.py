"""What is wrong with a cluster is named before work starts."""

import os

import psutil
import pytest
from distributed import Client, LocalCluster

import gpu_etl as ge
from gpu_etl.clusters import preflight
from gpu_etl.storage.location import Location
from tests.jobs import WORKFLOW, make_job


@pytest.fixture(autouse=True)
def job(here):
    make_job(rows=9)


def test_no_workers():
    empty = LocalCluster(n_workers=0, host="127.0.0.1", dashboard_address="127.0.0.1:0")
    with empty, pytest.raises(ge.ClusterError, match=r"has no workers\. Start some"):
        ge.submit("job.yaml", scheduler=empty.scheduler_address, timeout=0.5)
    assert "has no workers" in ge.status("out")["error"]


@pytest.mark.parametrize("where", ["worker", "scheduler"])
def test_another_version(scheduler, monkeypatch, where):
    def set_version(version):
        import gpu_etl

        gpu_etl.__version__ = version

    ours = ge.__version__
    with Client(scheduler, set_as_default=False) as client:
        run = client.run if where == "worker" else client.run_on_scheduler
        run(set_version, "0.0.1")
        try:
            with pytest.raises(ge.ClusterError, match=f"The {where} .*has gpu-etl 0.0.1, and this is {ours}"):
                ge.submit("job.yaml", scheduler=scheduler)
        finally:
            run(set_version, ours)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            ("train: data", "train: memory://private/day_1"),
            "cannot see the input: memory:///private/day_1 is not there",
        ),
        (("output: out", "output: memory://private/out"), "does not share the output folder"),
        (("output: out", "output: out\nwork_dir: memory://private/work"), "does not share work_dir"),
    ],
)
@pytest.mark.parametrize("detach", [False, True])
def test_storage_that_only_the_client_sees(scheduler, here, change, message, detach):
    Location.of("data/day_1").copy_to(Location.of("memory://private/day_1"))
    (here / "job.yaml").write_text(WORKFLOW.replace(*change))
    with pytest.raises(ge.ClusterError, match=f"The worker at tcp://127.0.0.1:.* {message}"):
        ge.submit("job.yaml", scheduler=scheduler, detach=detach)
    Location.of("memory://private").remove(recursive=True)


def test_a_worker_that_hangs(scheduler, monkeypatch):
    monkeypatch.setattr(preflight, "ANSWER_SECONDS", 1.5)
    with Client(scheduler, set_as_default=False) as client:
        frozen, pid = min(client.run(os.getpid).items())
        process = psutil.Process(pid)
        process.suspend()
        try:
            with pytest.raises(ge.ClusterError, match=f"{frozen} has been silent the longest"):
                ge.submit("job.yaml", scheduler=scheduler)
        finally:
            process.resume()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--scheduler", "tls://127.0.0.1:1"], "needs certificates"),
        (["--scheduler", "tls://127.0.0.1:1", "--tls-cert", "job.yaml"], "needs both"),
        (["--scheduler", "127.0.0.1:1", "--tls-ca-file", "absent", "--tls-cert", "job.yaml"], "no file absent"),
        (["--scheduler", "127.0.0.1:1", "--tls-ca-file", "job.yaml", "--tls-cert", "job.yaml"], "must be PEM"),
    ],
)
def test_tls_settings_that_cannot_work(cli, flags, message):
    for command in (["submit", "job.yaml"], ["cluster"], ["doctor"]):
        result = cli(*command, *flags)
        assert (result.exit_code, message in result.stderr) == (2, True), result.stderr
