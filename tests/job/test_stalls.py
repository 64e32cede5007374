"""Clusters on which Dask alone would wait for ever."""

import pytest
from distributed import Client, LocalCluster

import gpu_etl as ge
from gpu_etl.clusters import stalls
from tests.jobs import digests, make_job

LOOPBACK = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "threads_per_worker": 1}
IN_PROCESS = {"processes": False, "protocol": "tcp://", **LOOPBACK}


@pytest.fixture
def expected(here):
    return make_job(rows=9)


@pytest.mark.parametrize("detach", [False, True])
def test_a_job_stops_when_its_workers_stay_paused(expected, monkeypatch, detach):
    """A worker in this process has no nanny to kill it, and this process alone is over its limit."""
    monkeypatch.setattr(stalls, "PAUSED_SECONDS", 0.5)
    with LocalCluster(n_workers=1, memory_limit="50MB", **IN_PROCESS) as cluster:
        [worker] = cluster.scheduler.workers.values()
        with Client(cluster, set_as_default=False) as client:
            while worker.status.name != "paused":
                client.nthreads()
        with pytest.raises(ge.ClusterError, match=r"(?s)paused 1 of 1 workers.*of its 50.*larger memory_limit"):
            ge.submit("job.yaml", scheduler=cluster.scheduler_address, detach=detach)
    assert (ge.submit("job.yaml")["status"], digests()) == ("done", expected)


def test_a_plan_stays_below_the_share_at_which_dask_spills():
    local = LocalCluster(n_workers=1, memory_limit="10GB", **IN_PROCESS)
    with local, ge.cluster(scheduler=local.scheduler_address) as cluster:
        assert cluster._resources().process_memory == 7_000_000_000 - 300_000_000


@pytest.mark.parametrize("by_address", [False, True])
def test_an_adaptive_cluster_starts_from_no_workers(expected, by_address):
    with LocalCluster(n_workers=0, **IN_PROCESS) as cluster, Client(cluster, set_as_default=not by_address):
        cluster.adapt(minimum=0, maximum=1, interval="50ms", wait_count=1)
        summary = ge.submit("job.yaml", scheduler=cluster.scheduler_address if by_address else None)
    assert (digests(), "1 worker at" in summary["cluster"]) == (expected, True)
