"""Kernels compile once, also where the package's folder cannot be written."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import gpu_etl

PROGRAM = """
import pyarrow as pa
from gpu_etl.engines import jit
compiled = []
jit.on_compile(lambda: compiled.append(1))
from gpu_etl.engines.cpu.sorting import sort_order
print(sort_order([pa.array([5, 3, 4])], [False]).tolist(), bool(compiled))
"""


@pytest.mark.slow
def test_a_read_only_install_keeps_its_kernels_in_the_users_cache(tmp_path):
    package = shutil.copytree(Path(gpu_etl.__file__).parent, tmp_path / "gpu_etl", ignore=lambda *_: ["__pycache__"])
    for folder in {file.parent for file in package.rglob("*.py")}:
        (folder / "__pycache__").touch()  # a file in the way stops even root

    def run(home):
        env = {name: value for name, value in os.environ.items() if name != "NUMBA_CACHE_DIR"}
        env |= {"HOME": str(home), "XDG_CACHE_HOME": str(home)}
        return subprocess.check_output([sys.executable, "-c", PROGRAM], cwd=tmp_path, env=env, text=True).strip()

    assert [run(tmp_path / "home") for _ in range(2)] == ["[1, 2, 0] True", "[1, 2, 0] False"]
    assert run(package / "__init__.py" / "nowhere") == "[1, 2, 0] True"
