"""Every kernel compiles for real cards, rounds as the CPU does, and runs in numba's simulator."""

import importlib
import os
import pkgutil
import re
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import gpu_etl.engines.gpu.kernels as package
from gpu_etl.engines.scalars import arithmetic
from gpu_etl.tools.selftest import kernels as selftest_kernels
from tests import stand_in
from tests.stand_in.cuda import launched

ROOT = Path(__file__).parents[2]
# A multiplication with no rounding mode may be fused into the addition after it.
FUSABLE = re.compile(r"\b(?:fma|mad)\.\S*f(?:32|64)\b|\bmul\.f(?:32|64)\b")


@pytest.fixture(scope="module")
def kernels():
    """Each kernel of the package, with the argument types that the engine launches it with."""
    from numba.cuda.typing.typeof import typeof

    with stand_in.installed():
        for check in selftest_kernels.checks(300):
            check.function()
    modules = [importlib.import_module(f"{package.__name__}.{m.name}") for m in pkgutil.iter_modules(package.__path__)]
    functions = {v.function for m in modules for v in vars(m).values() if type(v).__name__ == "Kernel"}
    return {f: tuple(map(typeof, launched[f.__module__, f.__name__])) for f in functions}


@pytest.fixture
def ptx_of(monkeypatch):
    from numba import cuda

    def compiled(function, signature, capability=(8, 0)):
        card = SimpleNamespace(compute_capability=capability)
        monkeypatch.setattr(cuda.dispatcher, "get_current_device", lambda: card)
        return cuda.compile_ptx(function, signature, cc=capability)[0]

    return compiled


@pytest.mark.parametrize("major", [6, 8, 9])
def test_every_kernel_compiles_and_only_the_logarithm_fuses(kernels, ptx_of, tmp_path, major):
    from numba import cuda, float64

    def logarithm(values):
        values[cuda.grid(1)] = arithmetic.log(values[0], values[1])

    in_logarithm = len(FUSABLE.findall(ptx_of(logarithm, (float64[::1],), (major, 0))))
    ptxas = Path(importlib.import_module("nvidia.cuda_nvcc").__path__[0]) / "bin/ptxas"
    assert len(kernels) > 10 and in_logarithm
    for function, signature in kernels.items():
        (tmp_path / "kernel.ptx").write_text(ptx := ptx_of(function, signature, (major, 0)))
        subprocess.run([ptxas, f"-arch=sm_{major}0", "kernel.ptx"], cwd=tmp_path, check=True)
        assert ".entry" in ptx
        assert len(FUSABLE.findall(ptx)) == (in_logarithm if function.__name__ == "_run" else 0), function


def test_the_check_would_see_a_fused_product(ptx_of):
    from numba import float64

    def scale(values):
        values[0] = values[1] * values[2] + values[3]

    assert FUSABLE.search(ptx_of(scale, (float64[::1],)))


# It compiles a kernel for a card that is not there, and stops short of loading it.
COMPILE_ONCE = """
from types import SimpleNamespace
from unittest import mock
import numpy as np
from numba import cuda
from numba.cuda.typing.typeof import typeof
from gpu_etl.engines.gpu.kernels import hashes

card = SimpleNamespace(compute_capability=(8, 0))
with (
    mock.patch("numba.cuda.dispatcher.get_current_device", lambda: card),
    mock.patch("numba.cuda.cudadrv.devices.get_context", lambda: SimpleNamespace(device=card)),
    mock.patch("numba.cuda.dispatcher._Kernel.bind"),
):
    dispatcher = hashes._weigh.dispatcher
    dispatcher.compile((typeof(np.zeros(1, "int64")),) * 2)
print("loaded" if sum(dispatcher.stats.cache_hits.values()) else "compiled")
"""


def test_a_kernel_is_kept_on_disk_until_the_source_of_a_helper_changes(tmp_path):
    shutil.copytree(ROOT / "gpu_etl", tmp_path / "gpu_etl", ignore=shutil.ignore_patterns("__pycache__"))

    def outcome():
        done = subprocess.run([sys.executable, "-c", COMPILE_ONCE], cwd=tmp_path, capture_output=True, text=True)
        return done.stdout.strip() or done.stderr

    assert [outcome(), outcome()] == ["compiled", "loaded"]
    with open(tmp_path / "gpu_etl/engines/gpu/kernels/strings.py", "a") as helpers:
        helpers.write("# A change to another file.\n")
    assert outcome() == "compiled"


def test_the_kernels_give_the_cpus_values_in_the_simulator():
    command = [sys.executable, "-m", "pytest", "-q", "tests/gpu/test_kernels.py"]
    result = subprocess.run(
        command, cwd=ROOT, env=os.environ | {"NUMBA_ENABLE_CUDASIM": "1"}, capture_output=True, text=True
    )
    assert (result.returncode, "skipped" in result.stdout) == (0, False), result.stdout
