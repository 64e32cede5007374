"""The report in a browser, and the notebooks."""

import shutil
import subprocess
from html.parser import HTMLParser
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import gpu_etl as ge
from gpu_etl import ops

ROOT = Path(__file__).parents[2]
NAME, VALUE = "<script>document.write(6*7e3)</script>", '"></span></svg><img src=x onerror=document.write(6*7e3)>'
TABLE = pa.table(
    {NAME: [VALUE, NAME], "</title><script>": [float("inf"), -1e308], "none": pa.array([None] * 2, "int8")}
)


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.texts, self.attributes = set(), [], {}
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes |= attributes

    def handle_data(self, text):
        self.texts.append(text)


@pytest.fixture
def report(here):
    pq.write_table(TABLE, "data")
    Path("job.yaml").write_text(
        f"inputs: {{train: data, valid: data}}\noutput: out\nfeatures:\n"
        f"  - {{columns: ['{NAME}'], ops: [categorify], tags: ['{NAME}']}}\n  - columns: ['</title><script>', none]"
    )
    with pytest.warns(ge.GpuEtlWarning, match="</title><script>"):
        return Path(ge.submit("job.yaml")["report"]).resolve()


def check(page):
    assert page.tags.isdisjoint({"script", "img", "link"})
    assert page.attributes.keys().isdisjoint({"src", "href", "onerror"})
    assert {NAME, VALUE, "</title><script>"} <= set(page.texts)
    assert page.texts.index("Warnings") < page.texts.index("Graph") < page.texts.index("Columns")
    assert "42000" not in "".join(page.texts)


def test_users_text_stays_text(report):
    check(Page(report.read_text()))


@pytest.mark.slow
def test_it_does_in_a_browser_too(report, here):
    """With scripts allowed, as the second page shows."""

    def shown(html):
        (here / "page.html").write_text(html)
        flags = ["--headless", "--no-sandbox", "--disable-gpu", f"--user-data-dir={here / 'browser'}", "--dump-dom"]
        flags += ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]
        return Page(
            subprocess.check_output(["chromium", *flags, (here / "page.html").as_uri()], text=True, timeout=120)
        )

    check(shown(report.read_text().replace("Content-Security-Policy", "none")))
    assert "42000" in "".join(shown(f"<body>{NAME}").texts)


def test_objects_show_themselves_as_text():
    node = [NAME] >> ops.Categorify()
    workflow = ge.Workflow(node).fit(TABLE)
    framed = Page(workflow.report()._repr_html_()).attributes["srcdoc"]
    pages = [Page(thing._repr_html_()) for thing in (node, workflow, ge.Dataset(TABLE), workflow.output_schema)]
    for page, tag in zip([*pages, Page(framed)], ["svg", "svg", "table", "table", "svg"], strict=True):
        assert (tag in page.tags, "script" in page.tags, any(NAME in text for text in page.texts)) == (
            True,
            False,
            True,
        )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["criteo", "sessions"])
def test_a_notebook_runs(name, here):
    import nbformat
    from nbclient import NotebookClient

    shutil.copytree(ROOT / "benchmarks", here / "benchmarks")
    (here / "examples").mkdir()
    notebook = nbformat.read(ROOT / f"examples/{name}.ipynb", 4)
    notebook.cells.insert(0, nbformat.v4.new_code_cell("import gpu_etl.core.live_progress as n; n.PAUSE_SECONDS = 0"))
    NotebookClient(notebook, resources={"metadata": {"path": here / "examples"}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert Page("".join(own.get("data", {}).get("text/html", "") for own in outputs)).tags >= {
        "svg",
        "table",
        "iframe",
        "progress",
    }
    assert not any("Warning" in own.get("text", "") for own in outputs)
    assert list(here.glob(f"examples/out-{name}/**/_manifest.json"))
