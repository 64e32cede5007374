import json
from dataclasses import replace

import pytest

from gpu_etl.selftest import on_gpu, run
from gpu_etl.selftest.cases import cases
from tests import stand_in
from tests.selftest_reference import expected_digests

CASES = cases()


def test_the_stored_digests_are_those_of_the_reference():
    assert {case.name: case.digests for case in CASES if case.digests} == expected_digests()


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_a_case_passes_and_fails_if_its_expectation_is_wrong(engine, case, here):
    run.check_case(case, here / "right")
    wrong = {"digests": ("0", "0")} if case.digests else {"near": [1] * 6} if case.near else {"error": "another"}
    with pytest.raises(Exception, match=r"should be|expected|holds"):
        run.check_case(replace(case, **wrong), here / "wrong")


def test_the_report_says_that_no_gpu_was_tested(cli):
    with stand_in.machine(driver=None):
        result = cli("selftest")
    assert (result.exit_code, "no NVIDIA driver" in result.stdout) == (0, True)
    assert result.stdout.endswith("Passed on the CPU engine. The GPU engine was not tested.\n")


def test_a_failure_exits_with_1(cli, monkeypatch):
    monkeypatch.setattr(run, "cases", lambda: [replace(CASES[0], digests=("0", "0"))])
    with stand_in.machine(driver=None):
        result = cli("selftest", "--json")
    assert (result.exit_code, json.loads(result.stdout)["checks"][0]["passed"]) == (1, False)


def test_the_speed_check_compares_the_outputs(device, here, monkeypatch):
    monkeypatch.setattr(on_gpu, "SPEED_ROWS", 80)
    assert "with the same output" in on_gpu.compare_speed(here)


@pytest.mark.gpu
def test_the_whole_selftest_passes_on_a_card(cli, monkeypatch):
    monkeypatch.delenv("GPU_ETL_ENGINE")
    if reason := json.loads(cli("doctor", "--json").stdout)["reason"]:
        pytest.skip(f"no GPU run: {reason}")
    result = cli("selftest")
    assert result.stdout.endswith("both engines gave the stored results.\n"), result.stdout
