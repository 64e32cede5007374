"""The lease, and `status` and `cancel` from outside the job."""

import json
import os
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

import gpu_etl as ge
from gpu_etl.execution.signals import Channel
from gpu_etl.job import lease
from gpu_etl.storage.commit import Destination
from gpu_etl.storage.location import Location
from tests.jobs import WORKFLOW, digests, make_job
from tests.shortcuts import committed


@pytest.fixture(autouse=True)
def expected(here, monkeypatch):
    monkeypatch.setattr(lease, "BEAT_SECONDS", 0.05)
    monkeypatch.setattr(lease, "LEASE_SECONDS", 1.0)
    return make_job()


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@contextmanager
def stuck_job(monkeypatch):
    """A job that gets no further than its first rows until the block ends."""
    free, advance = threading.Event(), Channel.advance

    def stuck(channel, rows, estimated_bytes):
        advance(channel, rows, estimated_bytes)
        while not free.wait(0.01):
            channel.check()

    monkeypatch.setattr(Channel, "advance", stuck)
    with ThreadPoolExecutor() as pool:
        job = pool.submit(ge.submit, "job.yaml", workers=1, memory_limit="400kB")
        try:
            wait_for(lambda: (lease.latest(Location.of("out")) or lease.Sighting(0, {})).state.get("rows"))
            yield job
        finally:
            free.set()


def test_status_follows_a_job_to_its_end(cli, monkeypatch):
    assert (cli("status", "out").exit_code, "No job has run" in cli("status", "out").stderr) == (2, True)
    with stuck_job(monkeypatch):
        found = ge.status("out")
        assert (found["state"], found["phase"], found["pid"]) == ("running", "unpack train", os.getpid())
        assert 0 < found["progress"] < 1
        watcher = subprocess.Popen([sys.executable, "-m", "gpu_etl", "status", "out", "--watch", "--json"], stdout=-1)
        assert json.loads(watcher.stdout.readline())["state"] == "running"
    assert (json.loads(watcher.communicate()[0].splitlines()[-1])["state"], watcher.returncode) == ("done", 0)
    assert cli("status", "out").stdout == "out: done, 3,600 rows\n"


def test_two_jobs_cannot_have_one_output(monkeypatch, expected):
    with (
        stuck_job(monkeypatch),
        pytest.raises(ge.OutputError, match=f"already running in out \\(process {os.getpid()}"),
    ):
        ge.submit("job.yaml", overwrite=True)
    assert digests() == expected


def test_a_cancelled_job_stops_and_can_resume(cli, monkeypatch, expected):
    with stuck_job(monkeypatch) as job:
        assert cli("cancel", "out").stdout.startswith("out: cancelled in unpack train")
        assert "was cancelled" in str(job.exception())
    assert cli("status", "out").exit_code == 1
    assert "Resuming" in cli("submit", "job.yaml").stderr
    assert (digests(), ge.cancel("out")["state"]) == (expected, "done")


def test_a_failed_job_keeps_its_error(cli, here):
    (here / "job.yaml").write_text(WORKFLOW.replace("normalize", "log: {offset: 0}"))
    failure = cli("submit", "job.yaml").stderr.partition("error: ")[2]
    found = json.loads(cli("status", "out", "--json").stdout)
    assert (found["state"], found["phase"], found["error"] + "\n") == ("failed", "write train", failure)
    assert "LogOp would write -inf" in failure


def leave_a_run(here, **state):
    with lease.Lease(Location.of("out"), "0" * 32, print) as held:
        left = held.state | {"updated": time.time()} | state
    (here / "out/_work").mkdir()
    (here / "out/_work/run-7.json").write_text(json.dumps(left))


def test_a_process_that_has_gone_is_dead_at_once(here, monkeypatch, expected):
    monkeypatch.setattr(lease, "LEASE_SECONDS", 10**6)
    with subprocess.Popen([sys.executable, "-c", ""]) as process:
        pass
    leave_a_run(here, pid=process.pid)
    assert ge.status("out")["state"] == "dead"
    assert (ge.submit("job.yaml")["status"], digests()) == ("done", expected)


@pytest.mark.parametrize("skew", [-3600, 0, 3600])
def test_another_machine_is_judged_by_its_beat_and_not_its_clock(here, skew):
    leave_a_run(here, machine="elsewhere", updated=time.time() + skew)
    file, over = Location.of("out/_work/run-7.json"), threading.Event()

    def beat():
        while not over.wait(0.01):
            file.write_json(file.read_json() | {"updated": time.time() + skew})

    (heart := threading.Thread(target=beat)).start()
    try:
        assert ge.status("out")["state"] == "running"
        with pytest.raises(ge.OutputError, match="already running"):
            ge.submit("job.yaml")
    finally:
        over.set()
        heart.join()
    assert ge.submit("job.yaml")["status"] == "done"


def test_a_run_that_was_taken_for_dead_stops_and_commits_nothing(here, monkeypatch):
    with stuck_job(monkeypatch) as job:
        (here / "out/_work/run-1.json").write_text('{"run": "other"}')
        assert "Another run has taken over" in str(job.exception())
    assert os.listdir("out") == ["_work"]


def test_a_run_that_froze_in_its_commit_leaves_its_successors_files_alone(here, monkeypatch, expected):
    ge.submit("job.yaml")
    move_in, successor = Destination._move_in, []

    def frozen(destination, guard):
        if not successor:
            (here / "out/_work/run-1.json").write_text('{"run": "other"}')
            time.sleep(3 * lease.BEAT_SECONDS)
            successor.append(committed(here / "out"))
        move_in(destination, guard)

    monkeypatch.setattr(Destination, "_move_in", frozen)
    with pytest.raises(ge.OutputError, match="Another run has taken over"):
        ge.submit("job.yaml", overwrite=True)
    assert [committed(here / "out")] == successor


def test_a_revived_driver_gives_way_to_any_later_run(here):
    out = Location.of("out")
    with pytest.raises(ge.OutputError, match="another run has had"), lease.Lease(out, "0" * 32, print, is_revived=True):
        pass
    leave_a_run(here, machine="elsewhere", updated=0)
    with lease.Lease(out, "0" * 32, print, is_revived=True):
        assert lease.latest(out).number == 8


def test_an_output_that_cannot_be_made_is_an_error(here):
    (here / "out").symlink_to(here / "unmounted/out")
    with pytest.raises(ge.DataError, match="Check that its bucket or its disk is there"):
        ge.submit("job.yaml")


def test_a_job_that_waits_for_its_cluster_can_be_cancelled():
    with socket.socket() as deaf, ThreadPoolExecutor() as pool:
        deaf.bind(("127.0.0.1", 0))
        job = pool.submit(ge.submit, "job.yaml", scheduler=f"127.0.0.1:{deaf.getsockname()[1]}", timeout=20)
        wait_for(lambda: (lease.latest(Location.of("out")) or lease.Sighting(0, {})).state)
        assert (ge.cancel("out")["state"], "was cancelled" in str(job.exception())) == ("cancelled", True)


@pytest.mark.parametrize("options", ["{secret:hunter2}", "'key=a secret=hunter2'", "[{secret: hunter2}]"])
def test_mistyped_storage_options_are_not_echoed(cli, here, options):
    (here / "job.yaml").write_text(WORKFLOW.replace("3000", f"3000, storage_options: {options}"))
    result = cli("submit", "job.yaml")
    assert (result.exit_code, "storage_options" in result.stderr, "hunter2" in result.output) == (2, True, False)


@pytest.mark.slow
def test_a_detached_job_runs_in_a_process_of_its_own(cli, expected):
    result = cli("submit", "job.yaml", "--detach")
    assert (result.exit_code, "on this machine" in result.stdout) == (0, True)
    lease.BEAT_SECONDS, lease.LEASE_SECONDS = 2, 20
    assert (cli("status", "out", "--watch").exit_code, digests()) == (0, expected)
    assert "Nothing to do" in cli("submit", "job.yaml", "--detach").stdout


def test_the_log_can_be_json(cli, here):
    (here / "job.yaml").write_text(WORKFLOW.replace("normalize", "log: {offset: 0}"))
    lines = [json.loads(line) for line in cli("submit", "job.yaml", "--log-format", "json").stderr.splitlines()]
    assert [(line["level"], line["rows"]) for line in lines if line.get("phase") == "fit train"] == [("info", 2400)]
    assert (lines[-1]["level"], lines[-1]["message"][:5]) == ("error", "LogOp")
