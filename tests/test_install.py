"""The package works outside the checkout, and the benchmark runs."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from platform import machine

import pytest

from tests.shortcuts import written

ROOT = Path(__file__).resolve().parent.parent

pytestmark = pytest.mark.slow


def call(*command):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def wheel(folder):
    call(sys.executable, "-m", "build", "--outdir", folder / "dist", ROOT)  # by way of the source distribution
    return next(folder.glob("dist/*.whl"))


def git_url(folder):
    return f"git+{ROOT.as_uri()}"


@pytest.mark.parametrize("source", [wheel, git_url])
def test_an_installed_copy_runs_the_main_job(source, here):
    call(sys.executable, "-m", "venv", "venv")
    call("venv/bin/pip", "install", "-q", "--no-compile", "-c", ROOT / "constraints.txt", source(here))
    call(sys.executable, ROOT / "benchmarks/make_data.py", "data", 2000, "--kinds", "tsv")
    shutil.copy(ROOT / "examples/criteo.yaml", here)
    call("venv/bin/gpu-etl", "submit", "criteo.yaml")
    assert "ok, 2,000 rows" in call("venv/bin/gpu-etl", "verify", "out")
    assert written("out/train").shape == (2000, 40)
    package = Path(call("venv/bin/python", "-c", "import gpu_etl; print(gpu_etl.__file__)").strip()).parent
    assert package.is_relative_to(here) and (package / "py.typed").exists()
    shutil.rmtree("venv")


def test_the_benchmark_agrees_with_its_peers(here):
    options = (
        "--rows",
        10_000,
        "--repeats",
        1,
        "--only",
        "parquet,tsv,sessions,target,windows,history,as_of,k_core,cluster",
        "--folder",
        here,
    )
    assert "The outputs agree" in call(sys.executable, ROOT / "benchmarks/speed.py", *options)


def test_the_serving_benchmark_agrees_with_scikit_learn():
    assert "| 300 |" in call(
        sys.executable, ROOT / "benchmarks/serving.py", "--fitted-rows", 300, "--rows", 50, "--requests", 3
    )


def test_the_offline_script_installs_what_a_bare_machine_lacks_and_reaches_the_selftest(here):
    python = ".".join(map(str, sys.version_info[:2]))
    call("make", "-C", ROOT, "gpu-wheels", f"WHEELS={here}/wheels", f"GPU_PYTHON={python}", f"GPU_ARCH={machine()}")
    call(sys.executable, "-m", "venv", "bare")
    settings = {"PYTHON": f"{here}/bare/bin/python", "WHEELS": f"{here}/wheels", "CUDA_VISIBLE_DEVICES": ""}
    script = ROOT / "deploy/offline/selftest.sh"
    result = subprocess.run([script], env=os.environ | settings, capture_output=True, text=True)
    assert (result.returncode, "The GPU cannot be tested" in result.stderr) == (1, True), result.stderr
    shutil.rmtree("wheels")
