"""Machines that share nothing but a network."""

import json
import shutil

import pytest

import gpu_etl as ge
from tests.jobs import WORKFLOW, make_job
from tests.shortcuts import committed
from tests.system.network import STORAGE, Network
from tests.system.processes import GPU_ETL, make_certificates


@pytest.fixture
def network(processes):
    return Network(processes)


def test_a_job_over_tls_and_s3_has_the_local_fingerprint(network, here):
    expected, tls = make_job(rows=5000), make_certificates(here / "tls")
    network.serve_s3(here / "s3", "logs")
    network.upload(here / "data", "logs/data")
    head, laptop, *nodes = (network.machine() for _ in range(4))
    scheduler = head.start(*GPU_ETL, "cluster", "--workers", 0, "--host", head.address, "--json", *tls)
    address = scheduler.first_line()["scheduler"]
    workers = [node.start(*GPU_ETL, "cluster", "--scheduler", address, "--json", *tls, env=STORAGE) for node in nodes]
    assert [worker.first_line()["scheduler"] for worker in workers] == [f"tls://{head.address}:8786"] * 2
    submit = *GPU_ETL, "submit", "job.yaml", "--scheduler", address, "--json", *tls

    shutil.copytree(here / "data", laptop.disk / "data")
    (laptop.disk / "job.yaml").write_text(WORKFLOW)
    assert "cannot see the input: /mnt/data/day_0 is not there" in laptop.start(*submit).ends_with(1).stderr
    (laptop.disk / "job.yaml").write_text(remote := WORKFLOW.replace(": data", ": s3://logs/data"))
    assert "does not share the output folder" in laptop.start(*submit, env=STORAGE).ends_with(1).stderr

    (laptop.disk / "job.yaml").write_text(remote.replace(": out", ": s3://logs/out"))
    summary = json.loads(laptop.start(*submit, env=STORAGE).ends_with(0).stdout)
    local = ge.submit("job.yaml")["outputs"]["train"]
    assert summary["outputs"]["train"] == local | {"path": "s3://logs/out/train"}
    assert ((local["fingerprint"], local["order_digest"]), "2 workers" in summary["cluster"]) == (expected, True)
    head.start(*GPU_ETL, "verify", "s3://logs/out", env=STORAGE).ends_with(0)
    assert not any("without TLS" in process.stderr for process in (scheduler, *workers))


def test_an_open_cluster_without_tls_warns(network):
    node = network.machine().start(*GPU_ETL, "cluster", "--workers", 0, "--host", "0.0.0.0", "--json")
    node.first_line()
    assert "warning: The cluster listens on 0.0.0.0 without TLS" in node.stderr


def test_a_disk_that_is_really_full(network, here):
    machine = network.hub
    make_job(machine.disk, seed=1, rows=100)
    machine.shell("mkdir /mnt/out && mount -t tmpfs -o size=200k small /mnt/out")
    submit = *GPU_ETL, "submit", "job.yaml", "--overwrite"
    machine.start(*submit).ends_with(0)
    before, expected = committed(machine.disk / "out"), make_job(machine.disk, rows=9000)
    assert "error: No space left on the disk" in machine.start(*submit).ends_with(1).stderr
    assert committed(machine.disk / "out") == before
    assert "error: No space left" in machine.start(*GPU_ETL, "status", "out").ends_with(1).stdout
    machine.shell("mount -o remount,size=20m /mnt/out")
    assert expected[0] in machine.start(*submit).ends_with(0).stdout
