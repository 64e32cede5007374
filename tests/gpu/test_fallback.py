"""Without a usable GPU the job runs on the CPU, and without cuDF the host reads and writes. Both say why."""

import json
import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pynvml
import pytest

import gpu_etl as ge
from gpu_etl.engines.gpu import trial
from gpu_etl.engines.gpu.survey import is_importable, survey
from tests import stand_in
from tests.shortcuts import written
from tests.stand_in.binding import WrongCall
from tests.stand_in.libcudf import column_of
from tests.stand_in.nvml import card

JOB = "inputs: {train: data.csv}\nfeatures: [{columns: [x], ops: [categorify]}]\noutput: out\n"
K80, P4, V100 = card("Tesla K80", (3, 7)), card("Tesla P4", (6, 1)), card("Tesla V100", (7, 0))
CU13 = {"cupy-cuda13x": "14.1.1", "cudf-cu13": "26.10.0"}
CONDA_13 = {"cupy": "14.1.1", "cuda-bindings": "13.0.1"}
DRIVER_550 = {"driver": "550.54", "cuda_version": 12040}
INSTALL = "pip install 'cudf-cu12==26.10.*' 'dask-cudf-cu12==26.10.*'"
MISMATCH = pynvml.NVMLError(pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH)


def rapids_with(package, version):
    return {"packages": stand_in.RAPIDS | {package: version}}


@pytest.fixture(autouse=True)
def job(here, cpu_unless_asked, monkeypatch):
    monkeypatch.delenv("GPU_ETL_ENGINE")
    (here / "job.yaml").write_text(JOB)
    (here / "data.csv").write_text("x\n1\n2\n")


@pytest.mark.rapids
@pytest.mark.parametrize(
    ("cards", "machine", "visible", "reason", "fix"),
    [
        ([], {"driver": None}, None, "there is no NVIDIA driver", "install driver 535"),
        ([], {"driver": MISMATCH}, None, "the NVIDIA driver does not answer", "nvidia-smi"),
        ([], {}, None, "the NVIDIA driver finds no GPU", "nvidia-smi"),
        ([card()], {}, "", "CUDA_VISIBLE_DEVICES is empty", "unset CUDA_VISIBLE_DEVICES"),
        ([card()], {}, "-1", "CUDA_VISIBLE_DEVICES=-1 names no GPU", "unset CUDA_VISIBLE_DEVICES"),
        ([card()], {"packages": {}}, None, "CuPy is not installed", INSTALL),
        ([card()], {"packages": {"cupy-cuda12x": "14.1.1"}}, None, "numba-cuda is not installed", INSTALL),
        ([card()], rapids_with("cupy-cuda12x", "14.0.1"), None, "CuPy 14.0.1 is older", "cupy-cuda12x>=14.1"),
        ([card()], rapids_with("numba-cuda", "0.22.0"), None, "numba-cuda 0.22.0 is older", "'numba-cuda>=0.30'"),
        ([card()], rapids_with("numpy", "2.5.2"), None, "cannot compile kernels with NumPy 2.5.2", "'numpy<2.5'"),
        ([K80], {}, None, "GPU 0 (Tesla K80) is too old: it has compute capability 3.7", "Pascal"),
        ([K80], {"packages": {}}, None, "GPU 0 (Tesla K80) is too old", "Pascal"),
        ([V100], {"packages": CU13}, None, "GPU 0 (Tesla V100) is too old", INSTALL),
        ([card()], {"packages": CU13, **DRIVER_550}, None, "CUDA mismatch", INSTALL),
        ([card()], {"packages": CONDA_13, **DRIVER_550}, None, "the packages for CUDA 13 need driver 580", INSTALL),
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


def test_the_gpu_extras_keep_numpy_at_a_version_that_compiles_kernels():
    extras = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    assert "numpy<2.5" in extras["gpu"] and "numpy<2.5" in extras["gpu-cu13"]


def break_cudf(monkeypatch, fault):
    """Make cuDF's reader raise this, or else return it as the column that was read."""
    parquet = stand_in.LIBRARIES["pylibcudf"].io.parquet

    def read_parquet(options, read=parquet.read_parquet):
        if isinstance(fault, Exception):
            raise fault
        result = read(options)
        result._columns["x"] = column_of(fault)
        return result

    monkeypatch.setattr(parquet, "read_parquet", read_parquet)


@pytest.mark.parametrize(
    ("machine", "fault", "reason", "fix"),
    [
        ({"packages": stand_in.WITHOUT_CUDF}, None, "cuDF is not installed", INSTALL),
        (rapids_with("cudf-cu12", "25.2.1"), None, "cuDF 25.2.1 is older than 26.10", INSTALL),
        ({"card": P4}, None, "GPU 0 (Tesla P4) has compute capability 6.1, and cuDF needs 7.0", "Volta"),
        ({}, OSError("no libnvcomp"), "cuDF is installed but does not work (OSError: no libnvcomp)", INSTALL),
        ({}, pa.array([5, 0, 3]), "it read [5, 0, 3] back for [5, None, 3]", INSTALL),
    ],
)
def test_without_cudf_the_gpu_computes_and_pyarrow_reads_and_writes(
    cli, here, monkeypatch, machine, fault, reason, fix
):
    pq.write_table(pa.table({"x": [7, 9, 9]}), "data.parquet")
    (here / "job.yaml").write_text(JOB.replace("csv", "parquet") + "cluster: {processes: false}\n")
    break_cudf(monkeypatch, WrongCall("cuDF was used") if fault is None else fault)
    monkeypatch.setattr(trial, "verdict_apart", lambda surveyed: trial.verdict_here())
    with stand_in.installed(**machine):
        done, doctor = cli("submit", "job.yaml"), cli("doctor")
    assert (written("out/train")["x"].to_pylist(), "on the gpu engine" in done.stdout) == ([4, 3, 3], True)
    assert (done.stderr.count(reason), "pyarrow reads and writes Parquet" in done.stderr) == (1, True)
    assert all(text in doctor.stdout for text in ("pyarrow reads and writes", reason, fix))


@pytest.mark.rapids
def test_the_trial_in_its_own_process_reports_what_it_found_of_cudf(here, monkeypatch):
    (here / "sitecustomize.py").write_text(
        "from tests import stand_in\nmachine = stand_in.installed(stand_in.WITHOUT_CUDF)\nmachine.__enter__()"
    )
    monkeypatch.syspath_prepend(here)
    with stand_in.machine(card()):
        verdict = trial.verdict_apart(survey())
    assert (verdict.problem, verdict.cudf_problem.reason) == (None, "cuDF is not installed")


def test_a_module_with_no_spec_counts_as_importable(monkeypatch):
    monkeypatch.setitem(sys.modules, "patched_in", object())
    assert (is_importable("patched_in"), is_importable("not_a_module")) == (True, False)


def test_asking_for_the_cpu_needs_no_reason(cli):
    result = cli("submit", "job.yaml", "--engine", "cpu", "--json")
    assert (json.loads(result.stdout)["engine_reason"], "CPU" in result.stderr) == (None, False)


def test_python_logs_the_reason_once(caplog):
    with stand_in.machine(K80):
        assert ge.Dataset("data.csv").num_rows == len(ge.Dataset("data.csv").to_arrow()) == 2
    assert ["Tesla K80" in record.message for record in caplog.records if record.levelname == "WARNING"] == [True]


@pytest.mark.parametrize(
    ("error", "reason"),
    [
        (RuntimeError("cudaErrorInsufficientDriver: CUDA driver version is insufficient"), "CUDA mismatch"),
        (RuntimeError("cudaErrorNoKernelImageForDevice"), "this CuPy was not built for GPU 0"),
        (MemoryError("std::bad_alloc"), "GPU 0 (Stand-in) is full"),
        (OSError("librmm.so: cannot open shared object file"), "the GPU libraries are installed but do not work"),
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


@pytest.mark.rapids
def test_a_broken_rapids_is_never_imported_with_the_package(here):
    for name in ("cudf", "cupy", "rmm", "pylibcudf", "dask_cudf", "dask_cuda"):
        (here / f"{name}.py").write_text("import os; os.abort()")
    code = "import gpu_etl as ge; print([getattr(ge, n) for n in ge.__all__] and ge.submit('job.yaml')['engine'])"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "cpu\n"


def test_old_cards_are_passed_over_unless_they_are_asked_for():
    with stand_in.machine(K80, card(), card()):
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
