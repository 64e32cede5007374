import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.io.fuzzing import fuzz, outcomes

FOUND = [
    (b'{"a": 1, "b": "x", "c": [1.5]}\n{"a": nu+l}\n', {}),
    (b'{"a": 1, "b": "x", "c": [1.5]}\n{"a": nu+l, "b": "\\u00e9"}\n', {"dtypes": {"c": "int64"}}),
]


def test_a_few_mangled_files():
    assert 20 < fuzz(0, 100) < 100


@pytest.mark.parametrize(("data", "options"), FOUND, ids=range(len(FOUND)))
def test_what_fuzzing_has_found(data, options, tmp_path):
    whole, cut = outcomes(data, options, tmp_path / "data")
    assert whole == cut


@pytest.mark.slow
def test_many_with_bounds_checks(tmp_path):
    env = os.environ | {"NUMBA_BOUNDSCHECK": "1", "NUMBA_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "tests.io.fuzzing", "1", "800"]
    assert int(subprocess.check_output(command, env=env, cwd=Path(__file__).parents[2])) > 200
