"""The selftest passes where the engines are right, fails where they are wrong, and survives whatever a check does."""

import json
import os
import time
from contextlib import closing
from dataclasses import replace
from functools import partial

import pytest
from distributed import Client, LocalCluster

import gpu_etl as ge
from gpu_etl import ops
from gpu_etl.engines.gpu import trial
from gpu_etl.ops.base import Operator
from gpu_etl.tools.selftest import criteo, jobs, kernels, on_cluster, operators, run
from gpu_etl.tools.selftest.checks import Check, attempt, require
from gpu_etl.tools.selftest.isolation import Isolation
from tests import stand_in
from tests.gpu.test_workers import LOOPBACK
from tests.selftest_reference import OPERATORS_FILE, expected_digests, operator_cases
from tests.stand_in.cuda import launched

JOBS = jobs.cases()

pytestmark = pytest.mark.filterwarnings("ignore::gpu_etl.core.errors.GpuEtlWarning")  # as in the selftest's own process


class InThisProcess:
    """Takes the place of `Isolation`, whose process would not have the stand-in."""

    def run(self, check):
        return attempt(check.function)

    def close(self):
        pass


@pytest.fixture
def selftest(cli, monkeypatch):
    """Runs the command on the stand-in, and gives its result and its report."""
    monkeypatch.delenv("GPU_ETL_ENGINE")
    monkeypatch.setattr(run, "Isolation", InThisProcess)
    monkeypatch.setattr(trial, "verdict_apart", lambda surveyed: trial.verdict_here())
    monkeypatch.setattr(criteo, "cluster", partial(ge.cluster, processes=False))

    def on_stand_in(*arguments, packages=stand_in.RAPIDS):
        with stand_in.installed(packages), stand_in.cudf_imported():
            result = cli("selftest", "--rows", 300, "--report", "report.json", *arguments)
        with open("report.json") as report:
            return result, json.load(report)

    return on_stand_in


def failures(report):
    return {check["name"]: check["detail"] for check in report["checks"] if not check["passed"]}


def gpu_module(name):
    return stand_in.engine_modules()[f"gpu_etl.engines.gpu.{name}"]


def test_the_stored_results_are_those_of_the_reference():
    assert {case.name: case.digests for case in JOBS if case.digests} == expected_digests()
    assert OPERATORS_FILE.read_text() == operator_cases(), "run python -m tests.selftest_reference"


def test_every_operator_has_stored_results():
    kinds = [getattr(ops, name) for name in ops.__all__]
    built_in = {kind.__name__ for kind in kinds if isinstance(kind, type) and issubclass(kind, Operator)}
    assert built_in - {case["operator"] for case in operators.stored_cases()} == {"UserOperator"}, (
        "Plus stands for that one"
    )


@pytest.mark.twin_on_rapids
@pytest.mark.parametrize("case", JOBS, ids=lambda case: case.name)
def test_a_job_passes_and_fails_if_its_expectation_is_wrong(engine, case, here):
    jobs.check_case(case, here / "right")
    wrong = {"digests": ("0", "0")} if case.digests else {"near": [1] * 6} if case.near else {"error": "another"}
    with pytest.raises(Exception, match=r"should be|expected|holds"):
        jobs.check_case(replace(case, **wrong), here / "wrong")


def test_the_kernel_checks_launch_every_kernel(selftest):
    launched.clear()
    result, report = selftest("--only", "kernels")
    assert (result.exit_code, failures(report)) == (0, {})
    kernel = gpu_module("kernels.launch").Kernel
    members = [member for module in stand_in.engine_modules().values() for member in vars(module).values()]
    functions = [member.function for member in members if isinstance(member, kernel)]
    assert {(function.__module__, function.__name__) for function in functions} == set(launched)


def test_on_a_card_every_thread_of_every_kernel_loops():
    blocks, threads = gpu_module("kernels.launch").GRID
    rows_that_are_not_null = kernels.ROWS * 0.89
    assert rows_that_are_not_null > blocks * threads * gpu_module("kernels.strings").TILE


def test_a_wrong_kernel_is_named_and_the_other_checks_still_run(selftest, monkeypatch):
    monkeypatch.setattr(gpu_module("kernels.strings"), "sort_rows", lambda column, rows, descending=False: rows)
    result, report = selftest("--only", "kernels")
    assert set(failures(report)) == {"sort strings", "count", "aggregates", "sums by key"}
    assert failures(report)["count"].endswith("differ from the CPU's for colliding strings")
    assert (result.exit_code, report["checks"][-1]["passed"]) == (1, True)
    assert (
        "FAILED: 4 of 29 checks: sort strings (gpu), count (gpu), aggregates (gpu), sums by key (gpu)." in result.stdout
    )


@pytest.mark.rapids
def test_the_operators_pass_on_both_engines_and_a_wrong_result_fails(selftest, monkeypatch):
    first, *others = operators.stored_cases()
    monkeypatch.setattr(operators, "stored_cases", lambda: [first | {"expected": []}, *others])
    _, report = selftest("--only", "operators")
    failed = [(check["engine"], check["name"]) for check in report["checks"] if not check["passed"]]
    assert failed == [("cpu", first["operator"]), ("gpu", first["operator"])]


def test_cudf_is_checked_where_it_is_present(selftest):
    result, report = selftest("--only", "cudf")
    assert (failures(report), report["not_tested"]) == ({}, [])
    assert result.stdout.endswith("Passed: all 5 checks, with a GPU.\n")


def test_a_line_says_when_cudf_was_not_tested(selftest, monkeypatch):
    monkeypatch.setattr(run, "SECTIONS", ["cudf"])
    result, report = selftest("--full", packages=stand_in.WITHOUT_CUDF)
    assert (result.exit_code, [check["section"] for check in report["checks"]]) == (0, ["trial"])
    assert "cuDF's Parquet and frames were not tested: cuDF is not installed.\n" in result.stdout


@pytest.mark.parametrize(
    ("arguments", "packages", "reason"),
    [
        (["--only", "cudf"], stand_in.WITHOUT_CUDF, "cuDF is not installed"),
        (["--full"], stand_in.RAPIDS | {"cupy-cuda12x": "13.6.0"}, "CuPy 13.6.0 is older than 14.1"),
    ],
)
def test_what_was_asked_for_and_cannot_run_fails_and_leaves_a_report(selftest, arguments, packages, reason):
    result, report = selftest(*arguments, packages=packages)
    assert (result.exit_code, reason in result.stderr) == (1, True)
    assert (report["passed"], reason in report["not_tested"][0]) == (False, True)


@pytest.mark.rapids
def test_the_criteo_job_is_timed_by_phase_and_compared(selftest):
    result, report = selftest("--only", "criteo", packages=stand_in.WITHOUT_CUDF)
    assert failures(report) == {}
    runs = [check for check in report["checks"] if check["name"].startswith("Criteo")]
    assert [(check["engine"], check["name"].split()[-1]) for check in runs] == [
        ("cpu", "Parquet"),
        ("gpu", "Parquet"),
        ("cpu", "TSV"),
        ("gpu", "TSV"),
    ]
    for on_cpu, on_gpu in runs[:2], runs[2:]:
        assert on_cpu["figures"]["fingerprint"] == on_gpu["figures"]["fingerprint"] in result.stdout
        assert all(phase["rows_per_second"] > 0 for phase in on_gpu["figures"]["phases"])


@pytest.mark.rapids
def test_the_criteo_check_fails_if_the_fingerprints_differ(selftest, monkeypatch):
    row_hashes = gpu_module("kernels.hashes").RowHashes
    monkeypatch.setattr(row_hashes, "absorb", lambda self, column: None)
    _, report = selftest("--only", "criteo")
    assert ["the fingerprint is not the CPU's" in detail for detail in failures(report).values()] == [True, True]


def limit_the_device(capacity):
    stand_in.device.capacity = capacity


@pytest.mark.rapids
def test_the_check_of_exhaustion_fills_the_device_and_the_job_goes_through(here, monkeypatch):
    monkeypatch.setattr(on_cluster, "ROOM_BYTES", 320_000)
    monkeypatch.setattr(on_cluster, "CROWDED_ROWS", 40_000)
    monkeypatch.setattr(on_cluster, "cluster", lambda engine, **sizes: ge.cluster(engine=engine))
    with LocalCluster(n_workers=1, preload=["tests.stand_in"], **LOOPBACK) as local, Client(local) as client:
        client.run(limit_the_device, 20_000_000)
        assert "went through in pieces" in on_cluster.check_exhaustion(here / "exhaustion").detail


def test_checks_go_on_after_a_failure_a_crash_and_a_hang():
    checks = [
        Check("gpu", "fails", partial(require, False, "it is wrong")),
        Check("gpu", "crashes", partial(os._exit, 1)),
        Check("gpu", "hangs", partial(time.sleep, 60), seconds=1),
        Check("gpu", "passes", partial(require, True, "")),
    ]
    with closing(Isolation()) as isolation:
        details = [isolation.run(check).detail for check in checks]
    assert details == ["AssertionError: it is wrong", "its process crashed", "it gave no answer in 1 s", None]


def test_each_check_is_reported_before_the_next_one_starts(monkeypatch):
    ran = []
    monkeypatch.setattr(run, "Isolation", InThisProcess)
    monkeypatch.setattr(run, "_checks", lambda *given, **named: [Check("cpu", n, partial(ran.append, n)) for n in "ab"])
    with stand_in.machine(driver=None):
        progress = [(len(ran), len(report["checks"]), report["finished"]) for report in run.selftest()]
    assert progress == [(0, 0, False), (1, 1, False), (2, 2, False), (2, 2, True)]


@pytest.mark.slow
def test_without_a_gpu_the_cpu_is_checked_and_the_report_says_so(cli):
    with stand_in.machine(driver=None):
        result = cli("selftest", "--json")
    report = json.loads(result.stdout)
    assert (result.exit_code, report["gpu_tested"], "no NVIDIA driver" in result.stderr) == (0, False, True)
    assert result.stderr.endswith("Passed on the CPU engine. The GPU engine was not tested.\n")


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["--full"], 1, "The GPU cannot be tested: there is no NVIDIA driver."),
        (["--only", "kernel"], 2, "Did you mean 'kernels'?"),
        (["--rows", "5"], 2, "must be at least 100"),
    ],
)
def test_what_cannot_be_run_is_refused_at_once(cli, arguments, status, message):
    with stand_in.machine(driver=None):
        result = cli("selftest", *arguments)
    assert (result.exit_code, message in result.stderr) == (status, True), result.stderr


@pytest.mark.gpu
def test_the_whole_selftest_passes_on_a_card(cli, monkeypatch):
    monkeypatch.delenv("GPU_ETL_ENGINE")
    if reason := json.loads(cli("doctor", "--json").stdout)["reason"]:
        pytest.skip(f"no GPU run: {reason}")
    result = cli("selftest", "--full")
    assert result.stdout.endswith("with a GPU.\n"), result.stdout
