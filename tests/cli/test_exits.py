"""What a scheduler can tell from the exit status and the JSON, and what signals do."""

import json
import signal

import pytest

import gpu_etl as ge
from gpu_etl.clusters.termination import interrupt_on_sigterm
from gpu_etl.storage.location import Location
from tests.jobs import WORKFLOW, digests, make_job

FITTED = "inputs: {train: data}\nfitted: yesterday/workflow\noutput: out\n"


@pytest.fixture(autouse=True)
def expected(here):
    return make_job(rows=9)


@pytest.mark.parametrize(
    ("workflow", "exit_status", "status", "message"),
    [
        (WORKFLOW.replace("train: data", "train: data/day_9"), 75, "input not ready", "line 1: No file matches"),
        (WORKFLOW.replace("train: data", "train: later/*.csv"), 75, "input not ready", "No file matches"),
        (WORKFLOW.replace("3000", "3000, require: _SUCCESS"), 75, "input not ready", "has no _SUCCESS"),
        (FITTED, 75, "input not ready", "has no workflow.json"),
        (WORKFLOW.replace("normalize", "join_external: {df_ext: items.csv, on: n}"), 75, "input not ready", "items"),
        (WORKFLOW.replace("[key]", "[key"), 2, "failed", "job.yaml"),
        (WORKFLOW.replace("normalize", "log: {offset: -99}"), 1, "failed", "LogOp"),
        (WORKFLOW + "checks: {min_rows: 1000}", 3, "failed", "min_rows"),
    ],
    ids=["file", "glob", "marker", "workflow", "joined table", "yaml", "data", "check"],
)
def test_a_failure_has_its_exit_status_and_a_json_result(cli, here, workflow, exit_status, status, message):
    (here / "job.yaml").write_text(workflow)
    result = cli("submit", "job.yaml", "--json")
    found = json.loads(result.stdout)
    assert (result.exit_code, found["exit_status"], found["status"]) == (exit_status, exit_status, status)
    assert message in found["error"]


@pytest.mark.parametrize(
    "arguments",
    ["submit job.yaml --wokers 2", "submit", "sbumit", "status out", "cancel out", "inspect absent", "verify absent"],
)
def test_every_command_prints_json_when_it_fails(cli, arguments):
    result = cli(*arguments.split(), "--json")
    assert json.loads(result.stdout)["exit_status"] == result.exit_code != 0


@pytest.mark.parametrize("flag", ["--log-format json", "--log-format=json"])
def test_a_wrong_flag_has_a_json_result_beside_json_logs(cli, flag):
    result = cli("submit", "job.yaml", "--wokers", "2", *flag.split())
    assert json.loads(result.stdout)["exit_status"] == result.exit_code == 2


@pytest.fixture
def as_the_command():
    before = signal.getsignal(signal.SIGTERM)
    interrupt_on_sigterm()
    yield
    signal.signal(signal.SIGTERM, before)


def test_no_number_of_sigterms_cuts_a_commit(as_the_command, expected, monkeypatch):
    move = Location.move_to

    def signalled(self, target):
        if target.name.startswith(("part-", "_manifest")):
            signal.raise_signal(signal.SIGTERM)
        move(self, target)

    monkeypatch.setattr(Location, "move_to", signalled)
    try:
        summary = ge.submit("job.yaml")
        signal.raise_signal(signal.SIGTERM)  # the forwarded one may come after the commit
    except KeyboardInterrupt:
        pytest.fail("it was interrupted")
    assert (summary["status"], digests(), ge.status("out")["state"]) == ("done", expected, "done")


def test_a_second_sigterm_does_not_cut_the_stopping_short(as_the_command):
    with pytest.raises(KeyboardInterrupt):
        signal.raise_signal(signal.SIGTERM)
    try:
        signal.raise_signal(signal.SIGTERM)
    except KeyboardInterrupt:
        pytest.fail("it was interrupted again")
