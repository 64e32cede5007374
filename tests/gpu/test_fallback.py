"""Without a usable GPU the job runs on the CPU, and says why."""

import json
import os
import subprocess
import sys

import pynvml
import pytest

import gpu_etl as ge
from gpu_etl.engines.gpu import trial
from gpu_etl.engines.gpu.survey import is_importable, survey
from tests import stand_in
from tests.stand_in.nvml import card

JOB = "inputs: {train: data.csv}\nfeatures: [{columns: [x], ops: [categorify]}]\noutput: out\n"
P4, V100 = card("Tesla P4", (6, 1)), card("Tesla V100", (7, 0))
CU13, INSTALL = {"cudf-cu13": "26.10.0"}, "pip install 'cudf-cu12==26.10.*' 'dask-cudf-cu12==26.10.*'"
MISMATCH = pynvml.NVMLError(pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH)


@pytest.fixture(autouse=True)
def job(here, cpu_unless_asked, monkeypatch):
    monkeypatch.delenv("GPU_ETL_ENGINE")
    (here / "job.yaml").write_text(JOB)
    (here / "data.csv").write_text("x\n1\n2\n")


@pytest.mark.parametrize(
    ("cards", "machine", "visible", "reason", "fix"),
    [
        ([], {"driver": None}, None, "there is no NVIDIA driver", "install driver 535"),
        ([], {"driver": MISMATCH}, None, "the NVIDIA driver does not answer", "nvidia-smi"),
        ([], {}, None, "the NVIDIA driver finds no GPU", "nvidia-smi"),
        ([card()], {}, "", "CUDA_VISIBLE_DEVICES is empty", "unset CUDA_VISIBLE_DEVICES"),
        ([card()], {}, "-1", "CUDA_VISIBLE_DEVICES=-1 names no GPU", "unset CUDA_VISIBLE_DEVICES"),
        ([card()], {"packages": {}}, None, "cuDF is not installed", INSTALL),
        ([card()], {"packages": {"cudf-cu12": "25.2.1"}}, None, "cuDF 25.2.1 is older than 26.10", INSTALL),
        ([card()], {"packages": {"cupy-cuda12x": "14.0.1"}}, None, "CuPy 14.0.1 is older", "cupy-cuda12x>=14.1"),
        ([P4], {}, None, "GPU 0 (Tesla P4) is too old: it has compute capability 6.1", "Volta"),
        ([P4], {"packages": {}}, None, "GPU 0 (Tesla P4) is too old", "Volta"),
        ([V100], {"packages": CU13}, None, "GPU 0 (Tesla V100) is too old", INSTALL),
        ([card()], {"packages": CU13, "driver": "550.54", "cuda_version": 12040}, None, "CUDA mismatch", INSTALL),
        (
            [card()],
            {"packages": {"cudf": "26.10.0", "cuda-bindings": "13.0.1"}, "driver": "550.54", "cuda_version": 12040},
            None,
            "CUDA mismatch: cuDF for CUDA 13 needs driver 580",
            INSTALL,
        ),
        ([card()], {"driver": "470.82", "cuda_version": 11040}, None, "CUDA mismatch", "driver 535"),
        ([card(taken=15_900_000_000)], {}, None, "GPU 0 (Stand-in) has only 100 MB free", "nvidia-smi"),
    ],
)
def test_the_reason_is_given_everywhere(cli, here, cards, machine, visible, reason, fix):
    with stand_in.machine(*cards, **machine):
        os.environ.update({} if visible is None else {"CUDA_VISIBLE_DEVICES": visible})
        refused, planned = cli("submit", "job.yaml", "--engine", "gpu"), cli("submit", "job.yaml", "--dry-run")
        done, doctor = cli("submit", "job.yaml"), cli("doctor")
        found = json.loads(cli("doctor", "--json").stdout)
    assert (refused.exit_code, reason in refused.stderr, fix in refused.stderr) == (1, True, True)
    assert (done.exit_code, done.stderr.count(reason), done.stdout.count(reason)) == (0, 1, 1)
    manifest = json.loads((here / "out/train/_manifest.json").read_text())
    assert (manifest["engine"], found["engine"]) == ("cpu", "cpu")
    assert all(reason in text for text in (manifest["engine_reason"], planned.stdout, doctor.stdout, found["reason"]))
    assert fix in found["fix"]


def test_a_module_with_no_spec_counts_as_importable(monkeypatch):
    monkeypatch.setitem(sys.modules, "patched_in", object())
    assert (is_importable("patched_in"), is_importable("not_a_module")) == (True, False)


def test_asking_for_the_cpu_needs_no_reason(cli):
    result = cli("submit", "job.yaml", "--engine", "cpu", "--json")
    assert (json.loads(result.stdout)["engine_reason"], "CPU" in result.stderr) == (None, False)


def test_python_logs_the_reason_once(caplog):
    with stand_in.machine(card("Tesla K80", (3, 7))):
        assert ge.Dataset("data.csv").num_rows == len(ge.Dataset("data.csv").to_arrow()) == 2
    assert ["Tesla K80" in record.message for record in caplog.records if record.levelname == "WARNING"] == [True]


@pytest.mark.parametrize(
    ("error", "reason"),
    [
        (RuntimeError("cudaErrorInsufficientDriver: CUDA driver version is insufficient"), "CUDA mismatch"),
        (RuntimeError("cudaErrorNoKernelImageForDevice"), "this cuDF was not built for GPU 0"),
        (MemoryError("std::bad_alloc"), "GPU 0 (Stand-in) is full"),
        (OSError("libcudf.so: cannot open shared object file"), "RAPIDS is installed but does not work"),
    ],
)
def test_a_trial_finds_what_nvml_cannot(error, reason):
    with stand_in.installed() as device:
        device.fail_at, device.error = {1}, lambda message: error
        with ge.cluster(processes=False) as cluster:
            assert (cluster.engine, cluster.engine_reason[: len(reason)]) == ("cpu", reason)


def test_a_gpu_that_computes_wrongly_is_not_used(monkeypatch):
    with stand_in.installed():
        engine = stand_in.engine_modules()["gpu_etl.engines.gpu.engine"].GpuEngine
        monkeypatch.setattr(engine, "take", lambda self, column, rows: column)
        assert "it gave [2.0, 4.0, 1.0]" in trial.verdict_here().problem.reason


@pytest.mark.parametrize(
    ("code", "reason"),
    [
        ("import os; os.abort()", "a trial crashed with status -6"),
        ("import time; time.sleep(60)", "a trial gave no answer"),
    ],
)
def test_a_trial_that_crashes_or_hangs_does_not_take_the_client_with_it(here, monkeypatch, code, reason):
    (here / "pynvml.py").write_text(code)
    monkeypatch.syspath_prepend(here)
    monkeypatch.setattr(trial, "TRIAL_SECONDS", 2 if "sleep" in code else 60)
    with stand_in.machine(card()), ge.cluster() as cluster:
        assert (cluster.engine, reason in cluster.engine_reason) == ("cpu", True)


def test_a_broken_rapids_is_never_imported_with_the_package(here):
    for name in ("cudf", "cupy", "rmm", "pylibcudf", "dask_cudf", "dask_cuda"):
        (here / f"{name}.py").write_text("import os; os.abort()")
    code = "import gpu_etl as ge; print([getattr(ge, n) for n in ge.__all__] and ge.submit('job.yaml')['engine'])"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "cpu\n"


def test_old_cards_are_passed_over_unless_they_are_asked_for():
    with stand_in.machine(P4, card(), card()):
        assert [found.index for found in survey().cards] == [1, 2]
        assert [found.index for found in survey(["2"]).cards] == [2]
        assert "too old" in survey(["0", "1"]).problem.reason
        with pytest.raises(ge.WorkflowError, match="devices names 3"):
            ge.cluster(devices="1,3")


def test_memory_sizes_follow_the_visible_cards():
    with stand_in.machine(card(), card(total=7000, taken=1000)):
        assert (ge.device_mem_size(), ge.pynvml_mem_size("free", 1)) == (16 * 10**9, 6000)
        for visible, total in [("1,0", 7000), ("GPU-00000001", 7000), ("MIG-1", 16 * 10**9 // 7)]:
            os.environ["CUDA_VISIBLE_DEVICES"] = visible
            assert (ge.device_mem_size("total"), ge.pynvml_mem_size()) == (total, 16 * 10**9)
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        for call in (ge.device_mem_size, lambda: ge.pynvml_mem_size(index=2), lambda: ge.device_mem_size("used")):
            with pytest.raises(ge.GpuEtlError):
                call()
    assert 0 < ge.device_mem_size("free", cpu=True) <= ge.device_mem_size(cpu=True)
