"""Every example in the README and docs runs, and the reference tables are complete."""

import re
import shlex
import shutil
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import pytest

from gpu_etl import ops
from gpu_etl.ops.registry import OPERATORS

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
QUICK_PAGES = {"README.md", "operators.md"}


def examples(page):
    return re.findall(r"^```(python|yaml|sh)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    subprocess.run([sys.executable, ROOT / "benchmarks/make_data.py", folder, "600", "--files", "3"], check=True)
    return folder


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=() if page.name in QUICK_PAGES else pytest.mark.slow)
        for page in PAGES
        if examples(page) and page.name != "loader.md"
    ],
)
def test_the_examples_run(page, data, here, cli):
    """The loader's page needs PyTorch, and runs in test_torch.py."""
    shutil.copytree(data, here / "data")
    for file in ROOT.glob("examples/*.yaml"):
        shutil.copy(file, here)
    names = {}
    for language, code in examples(page):
        if language == "python":
            exec(compile(code, str(page), "exec"), names)
            continue
        if language == "yaml":
            (here / "workflow.yaml").write_text(code)
            code = "gpu-etl submit workflow.yaml --output checked --overwrite"
        for line in code.splitlines():
            program, *arguments = shlex.split(line, comments=True)
            result = cli(*arguments)
            assert (program, result.exit_code) == ("gpu-etl", 0), result.output


@pytest.mark.parametrize("name", sorted({kind.__name__ for kind in OPERATORS.values()}))
def test_every_option_of_an_operator_is_documented(name):
    sections = (ROOT / "docs/operators.md").read_text().split("\n## ")
    [section] = [text for text in sections if name in text.partition("\n")[0].split(", ")]
    assert f"ops.{name}(" in section, "it has no example"
    assert "null" in section.lower()
    assert [field.name for field in fields(getattr(ops, name)) if f"`{field.name}`" not in section] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([\w./-]+\.md)(?:#([\w-]+))?\)", page.read_text()):
        headings = re.findall(r"^#+ (.*)", (page.parent / path).read_text(), re.MULTILINE)
        assert not anchor or anchor in [heading.lower().replace(" ", "-") for heading in headings]
