import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("examples")
    command = [
        sys.executable,
        ROOT / "benchmarks/make_data.py",
        folder / "data",
        "400",
        "--files",
        "2",
        "--kinds",
        "tsv",
    ]
    subprocess.run(command, check=True)
    (folder / "data/graph").mkdir()
    for name in ("train", "valid", "test"):
        (folder / f"data/graph/{name}.txt").write_text("01\tis_a\t02\n02\thas\t03\n")
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("file", sorted(ROOT.glob("examples/*.yaml")), ids=lambda file: file.stem)
def test_every_example_runs_and_verifies(cli, folder, file):
    done = cli("submit", shutil.copy(file, folder), "--output", "out")
    assert (done.exit_code, "warning" in done.stderr) == (0, False), done.output
    assert (cli("verify", "out").exit_code, cli("inspect", "out").exit_code) == (0, 0)
