"""The two worked examples, run as their pages say, from the data to a trained model."""

import re
import shlex
import shutil
import sys

import pytest

from tests.events import REAL
from tests.test_install import ROOT, call

pytestmark = pytest.mark.slow


def follow(page, folder, here, ratings=None):
    """Run the commands of a page in a copy of its example, and give what the last one prints."""
    shutil.copytree(
        ROOT / "examples" / folder, here / "examples" / folder, ignore=shutil.ignore_patterns("data", "out")
    )
    commands = re.search(r"```text\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)[1]
    for line in commands.splitlines():
        program, *arguments = shlex.split(line, comments=True)
        if ratings and program == "gpu-etl":
            shutil.copy(ratings, here / "examples" / folder / "data")
        printed = call(sys.executable, *{"python": [], "gpu-etl": ["-m", "gpu_etl"]}[program], *arguments)
    return printed


def test_the_ranking_model_beats_the_mean(here):
    printed = follow("ranking.md", "ranking", here)
    of_the_mean, *of_the_model = map(float, re.findall(r"valid loss ([\d.]+)", printed))
    assert of_the_model[-1] < 0.95 * of_the_mean
    weighted, actual = map(float, re.findall(r"([\d.]+) in (?:train|valid)", printed))
    assert weighted == pytest.approx(actual, rel=0.1)


def test_the_next_item_model_beats_popularity(here):
    """It is trained on MovieLens where the public samples are here, and otherwise on the generated ratings."""
    printed = follow("next-item.md", "next_item", here, REAL / "ratings.csv" if REAL.exists() else None)
    popularity, model = map(float, re.findall(r"test hit rate ([\d.]+)", printed))
    assert model > popularity + 0.1
