"""`report.html`: one file, with no script, that fetches nothing."""

import json
import os
from collections.abc import Iterator, Mapping
from typing import Any

from markupsafe import Markup

from gpu_etl.core.markup import concatenate, table, tag
from gpu_etl.core.names import counted
from gpu_etl.ops.graph import Node, diagram
from gpu_etl.report import charts
from gpu_etl.report.checks import failures
from gpu_etl.storage.location import Location, storage_errors

START = '<!doctype html><meta charset="utf-8"><meta name="generator" content="gpu-etl">'
_POLICY = "<meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'\">"
_FITTED, _OTHER, _WRITTEN = "#3b74c4", "#d9822b", "#4a9d7c"
_STYLE = """
body{font:14px/1.45 system-ui,sans-serif;color:#1b2330;background:#fff;margin:24px auto;padding:0 20px;max-width:1180px}
h1{font-size:22px;margin:0}h2{font-size:16px;margin:26px 0 8px}small,.quiet{color:#5b6575}p{margin:4px 0}
table{border-collapse:collapse}th{text-align:left;font-size:12px;color:#5b6575}
td,th{padding:4px 18px 4px 0;vertical-align:top;font-variant-numeric:tabular-nums}td{border-top:1px solid #e6e8ec}
.beside{display:flex;flex-wrap:wrap;gap:0 48px}.columns{width:100%}
.columns td:first-child{overflow-wrap:anywhere;max-width:220px}
.warning,.failure{padding:7px 12px;border-left:4px solid #d9a62b;background:#fdf6e3;overflow-wrap:anywhere}
.failure{border-color:#c4382f;background:#fdecea}.bad{color:#b3261e;font-weight:700}
.columns text{font-size:11px;fill:#5b6575}.top{font-size:12px;line-height:15px;white-space:nowrap}
.top span{display:inline-block;width:110px;overflow:hidden;text-overflow:ellipsis;vertical-align:bottom}
i{display:inline-block;height:8px;margin:0 6px 0 4px;background:#3b74c4}
"""
Document = Mapping[str, Any]


class Report:
    """What `Workflow.report` returns. A notebook shows it inline."""

    def __init__(self, figures: Document, graph: Node) -> None:
        self._figures, self._graph = figures, graph

    def to_dict(self) -> dict[str, Any]:
        """The figures, as in a job's `report.json`."""
        return json.loads(json.dumps(self._figures))

    def to_html(self) -> str:
        return page(self._figures, self._graph)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the page to this file."""
        with storage_errors():
            Location.of(path).write(self.to_html().encode())

    def _repr_html_(self) -> str:
        return str(tag("iframe", srcdoc=self.to_html(), sandbox="", style="width:100%;height:720px;border:0"))

    def __repr__(self) -> str:
        counts = counted(len(self._figures["columns"]), "column"), counted(len(self._figures["warnings"]), "warning")
        return f"Report({', '.join(counts)})"


def page(report: Document, graph: Node) -> str:
    failed = failures(report)
    notices = [tag("p", message, class_="failure") for message in failed]
    notices += [tag("p", message, class_="warning") for message in report["warnings"] if message not in failed]
    passed = sum(result["passed"] for result in report["checks"])
    about = [counted(len(report["columns"]), "column"), report["written_by"]]
    about += [f"{report['engine']} engine"] if "engine" in report else []
    about += [f"{passed:,} of {len(report['checks']):,} checks passed"] if report["checks"] else []
    body = [
        tag(
            "h1", "Report" + (": a check failed, and nothing was committed" if report.get("status") == "failed" else "")
        ),
        tag("p", " · ".join(about), class_="quiet"),
        tag("h2", "Warnings"),
        *(notices or [tag("p", "None.", class_="quiet")]),
        tag("h2", "Graph"),
        diagram(graph),
        tag(
            "div",
            tag("div", tag("h2", "Rows"), _inputs(report)),
            tag("div", tag("h2", "Phases"), _phases(report)),
            class_="beside",
        ),
        *([tag("h2", "Joins"), _joins(report)] if report["joins"] else []),
        tag("h2", "Columns"),
        table(
            ("column", "input", "nulls", "unknown", "drift (PSI)", "as read", "as written"),
            _columns(report),
            class_="columns",
        ),
    ]
    head = concatenate([Markup(START + _POLICY), tag("title", "gpu-etl report"), tag("style", Markup(_STYLE))])
    return (head + tag("body", *body)).encode(errors="backslashreplace").decode()


def _inputs(report: Document) -> Markup:
    keys = {
        "rows_read": "read",
        "rows_quarantined": "quarantined",
        "rows_dropped": "filtered or grouped",
        "rows": "out",
    }
    shown = [key for key in keys if any(key in own for own in report["inputs"].values())]
    rows = (
        (name + " (fitted)" * own["fitted"], *(f"{own[key]:,}" for key in shown))
        for name, own in report["inputs"].items()
    )
    return table(("input", *map(keys.get, shown)), rows)


def _joins(report: Document) -> Markup:
    rows = (
        (
            ", ".join(join["on"]),
            name,
            f"{own['rows']:,}",
            _formatted(own["match_rate"], ".1%"),
            f"{own['rows_added']:,}",
        )
        for join in report["joins"]
        for name, own in join["inputs"].items()
    )
    return table(("on", "input", "rows", "matched", "rows added"), rows)


def _phases(report: Document) -> Markup:
    longest = max([1e-9, *(phase["seconds"] for phase in report["phases"])])
    rows = (
        (
            p["name"],
            f"{p['rows']:,}",
            f"{p['seconds']:.2f}",
            tag("i", style=f"width:{1 + 120 * p['seconds'] / longest:.0f}px"),
        )
        for p in report["phases"]
    )
    return table(("phase", "rows", "seconds", ""), rows)


def _columns(report: Document) -> Iterator[list[object]]:
    failed = {(r["check"], r["input"], r["column"]) for r in report["checks"] if not r["passed"]}
    for name, column in report["columns"].items():
        size = "" if column["table_size"] is None else f", table of {column['table_size']:,}"
        title: object = concatenate([tag("b", name), tag("div", tag("small", column["type"] + size))])
        if not column["inputs"]:
            yield [title, *[""] * 6]
        for key, own in column["inputs"].items():
            rise = f" ({own['null_increase']:+.1%})" if own["null_increase"] else ""
            cells = {
                "max_null_increase": _formatted(own["null_share"], ".1%") + rise,
                "max_unknown_share": _formatted(own["unknown_share"], ".1%"),
                "max_psi": _formatted(own["psi"], ".3f"),
            }
            marked = [
                tag("span", text, class_="bad") if (c, key, name) in failed else text for c, text in cells.items()
            ]
            colour = _FITTED if report["inputs"][key]["fitted"] else _OTHER
            before = _chart(column, own, "histogram", column["read_as"], colour)
            if own["top_values"]:
                before = charts.top_values(own["top_values"], own["values"], colour)
            elif column["read_as"] == "string" and own["nulls"] < own["rows"]:
                before = tag("small", "many or long values")
            yield [title, key, *marked, before, _chart(column, own, "written_histogram", column["type"], _WRITTEN)]
            title = ""


def _formatted(value: float | None, form: str) -> str:
    return "" if value is None else format(value, form)


def _chart(column: Document, own: Document, key: str, dtype: str, colour: str) -> object:
    if not own[key]:
        return ""
    ends = charts.axis([other[key] for other in column["inputs"].values() if other[key]])
    return charts.histogram(own[key], ends, dtype, colour)
