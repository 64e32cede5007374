"""A worker, the client or the scheduler is killed at a seeded point, and the job still gives the right output."""

import os
import random
import sys

import fsspec
import psutil
import pytest
from distributed import Client

import gpu_etl as ge
from tests.jobs import digests, make_job
from tests.system.processes import Processes, jobs_held, wait_for
from tests.system.reader import watching

SEED = int(os.environ.get("GPU_ETL_FAULT_SEED", 0))
# The fewest steps that each phase has. Those on the workers leave enough behind for the fault to matter.
POINTS = {"fit": {"fit train": 15, "merge train": 2}, "transform": {"write train": 15}, "commit": {"commit": 60}}


def saboteur(processes, phase, step, signal, victim, *arguments, **options):
    return processes.start(
        sys.executable, "-m", "tests.system.saboteur", phase, step, signal, victim, *arguments, **options
    )


def slow_down():
    """So that work is still under way when a fault comes."""
    import time

    from gpu_etl.execution.signals import Channel

    Channel.advance = lambda channel, *done: (channel.send(done), time.sleep(0.01), channel.check())


class Cluster:
    """A scheduler, and two workers of one thread, started again after the scheduler has been killed."""

    def __init__(self, processes):
        self._processes, self._scheduler = processes, None

    def address(self):
        if self._scheduler is None or self._scheduler.popen.poll() is not None:
            self._scheduler, self._address = self._processes.cluster("--workers", 0)
            self._workers = self._processes.gpu_etl("cluster", "--scheduler", self._address, "--workers", 2, "--json")
            self._workers.first_line()
        wait_for(lambda: len(self.workers()) == 2)
        with Client(self._address, set_as_default=False) as client:
            client.wait_for_workers(2)
            client.run(slow_down)
        return self._address

    def workers(self):
        children = psutil.Process(self._workers.pid).children()
        return [
            c.pid for c in children if c.status() != "zombie" and any(n.status == "LISTEN" for n in c.net_connections())
        ]

    def pid(self, victim):
        return {"client": 0, "scheduler": self._scheduler.pid, "worker": self.workers()[0]}[victim]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Processes(tmp_path_factory.mktemp("cluster")) as running:
        yield Cluster(running)


@pytest.fixture
def job(here):
    """An earlier output is in the way, and the new job replaces it."""
    old = make_job(seed=1, rows=100)
    ge.submit("job.yaml")
    new = make_job(rows=9000)
    with watching(fsspec.filesystem("file"), str(here / "out/train"), [old, new]) as look:
        yield look
    assert (digests(), sorted(os.listdir("out"))) == (new, ["report.html", "report.json", "train", "valid", "workflow"])


@pytest.mark.parametrize("memory", ["roomy", "tight"])
@pytest.mark.parametrize("stage", POINTS)
@pytest.mark.parametrize("victim", ["worker", "client", "scheduler"])
def test_sigkill(processes, cluster, job, victim, stage, memory):
    rng = random.Random(f"{SEED} {victim} {stage} {memory}")
    points = POINTS[stage] | ({"send keys of train": 15} if (stage, memory) == ("transform", "tight") else {})
    phase = rng.choice(sorted(points)) if memory == "tight" else next(iter(points))
    command = ["submit", "job.yaml", "--overwrite", "--scheduler", cluster.address()]
    env = {"SABOTEUR_MEMORY": "200000"} if memory == "tight" else {}
    first = saboteur(processes, phase, rng.randrange(points[phase]), "SIGKILL", cluster.pid(victim), *command, env=env)
    survives = victim == "worker" or (victim, stage) == ("scheduler", "commit")
    first.ends_with(0 if survives else -9 if victim == "client" else 1)
    job()
    assert "sabotaged" in first.stderr
    if not survives:
        assert ge.status("out")["state"] == ("dead" if victim == "client" else "failed")
        assert victim == "client" or "The scheduler stopped answering" in first.stderr
        again = saboteur(processes, "none", 0, "SIGKILL", 0, *command[:-1], cluster.address(), env=env).ends_with(0)
        assert ("Resuming" in again.stderr, "unpack train: 9" in again.stderr) == (True, False)
        assert stage == "fit" or "fit train" not in again.stderr


@pytest.mark.parametrize("signal", ["SIGINT", "SIGTERM"])
@pytest.mark.parametrize("remote", [False, True])
def test_a_signal_stops_it_cleanly(processes, cluster, job, signal, remote):
    command = ["submit", "job.yaml", "--overwrite", *(["--scheduler", cluster.address()] if remote else [])]
    stopped = saboteur(processes, "write train", 5, signal, 0, *command).ends_with(130)
    job()
    assert (stopped.stderr.splitlines()[-1], ge.status("out")["state"]) == ("Interrupted.", "stopped")
    assert "fit train" not in processes.gpu_etl(*command).ends_with(0).stderr


def test_a_detached_job_outlives_the_worker_that_drives_it(processes, cluster, job):
    with jobs_held(address := cluster.address()):
        processes.gpu_etl("submit", "job.yaml", "--overwrite", "--detach", "--scheduler", address).ends_with(0)
        found = ge.status("out")
        assert (found["state"], found["pid"] in cluster.workers()) == ("running", True)
        os.kill(found["pid"], 9)
    wait_for(lambda: ge.status("out")["state"] == "done")
