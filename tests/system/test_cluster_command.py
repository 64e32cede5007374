"""`gpu-etl cluster`, and jobs that share one."""

import json
import signal
import socket

import psutil
import pytest

import gpu_etl as ge
from tests.jobs import WORKFLOW, digests, make_job
from tests.system.processes import jobs_held, make_certificates, wait_for


def test_a_lone_thread_on_loopback_runs_two_detached_jobs(processes, here):
    expected = [make_job(here / name, seed) for seed, name in enumerate("ab")]
    node, address = processes.cluster("--threads", 1)
    tree = [psutil.Process(node.pid), *psutil.Process(node.pid).children(recursive=True)]
    assert {c.laddr.ip for p in tree for c in p.net_connections() if c.status == "LISTEN"} == {"127.0.0.1"}
    for name in "ab":
        assert ge.submit(f"{name}/job.yaml", scheduler=address, detach=True)["status"] == "detached"
    for name in "ab":
        processes.gpu_etl("status", f"{name}/out", "--watch").ends_with(0)
    assert [digests("a/out"), digests("b/out")] == expected
    node.popen.send_signal(signal.SIGTERM)
    assert "distributed" not in node.ends_with(0).stderr
    assert psutil.wait_procs(tree[1:], timeout=10)[1] == []


def test_a_detached_job_can_be_cancelled_and_says_why_it_failed(processes, here):
    expected, (_, address) = make_job(), processes.cluster("--threads", 1)
    with jobs_held(address):
        ge.submit("job.yaml", scheduler=address, detach=True)
        with pytest.raises(ge.OutputError, match="already running"):
            ge.submit("job.yaml", scheduler=address, detach=True)
        assert "out: cancelled" in processes.gpu_etl("cancel", "out").ends_with(0).stdout
    ge.submit("job.yaml")
    assert digests() == expected
    (here / "job.yaml").write_text(WORKFLOW.replace("normalize", "log: {offset: 0}"))
    processes.gpu_etl("submit", "job.yaml", "--scheduler", address, "--detach", "--output", "bad").ends_with(0, 1)
    assert "LogOp would write -inf" in processes.gpu_etl("status", "bad", "--watch").ends_with(1).stdout


def test_tls_admits_only_the_authoritys_certificates(processes, here):
    expected, ours, theirs = make_job(), make_certificates(here / "ours"), make_certificates(here / "theirs")
    _, address = processes.cluster(*ours)
    assert address.startswith("tls://127.0.0.1:")
    submit = "submit", "job.yaml", "--timeout", 1, "--scheduler"
    for flags in ([address, *theirs], [address, *ours[:2], *theirs[2:]], [address.replace("tls:", "tcp:")]):
        assert "No Dask scheduler answers" in processes.gpu_etl(*submit, *flags).ends_with(1).stderr
    assert "is not encrypted" in processes.gpu_etl(*submit, address.replace("tls:", "tcp:"), *ours).ends_with(2).stderr
    processes.gpu_etl("submit", "job.yaml", "--detach", "--scheduler", address, *ours).ends_with(0)
    wait_for(lambda: ge.status("out")["state"] != "running")
    assert digests() == expected


def test_workers_end_with_their_scheduler_and_log_json(processes):
    scheduler, address = processes.cluster("--workers", 0)
    workers = processes.gpu_etl("cluster", "--scheduler", address, "--threads", 3, "--log-format", "json")
    assert workers.first_line() == {"scheduler": address, "workers": 1, "threads": 3, "engine": "cpu"}
    scheduler.kill()
    lines = [json.loads(line) for line in workers.ends_with(1).stderr.splitlines()]
    assert (lines[-1]["level"], "has gone" in lines[-1]["message"]) == ("error", True)


def test_what_cannot_start_says_why(processes):
    with socket.socket() as taken, socket.socket() as deaf:
        for held in (taken, deaf):
            held.bind(("127.0.0.1", 0))
        taken.listen()
        clash = processes.gpu_etl("cluster", "--port", taken.getsockname()[1])
        alone = processes.gpu_etl("cluster", "--scheduler", f"127.0.0.1:{deaf.getsockname()[1]}", "--timeout", 2)
        assert "error: The scheduler cannot listen" in clash.ends_with(1).stderr
        assert "error: No Dask scheduler answers" in alone.ends_with(1).stderr
        make_job(rows=9)  # a port that is open, but never answers
        silent = processes.gpu_etl(
            "submit", "job.yaml", "--scheduler", f"127.0.0.1:{taken.getsockname()[1]}", "--timeout", 1
        )
        assert "No Dask scheduler answers" in silent.ends_with(1).stderr
