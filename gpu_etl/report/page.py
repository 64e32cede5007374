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
from gpu_etl.storage.failures import storage_errors
from gpu_etl.storage.location import Location

START = '<!doctype html><meta charset="utf-8"><meta name="generator" content="gpu-etl">'
_POLICY = "<meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'\">"
_FITTED_COLOUR = "#3b74c4"
_OTHER_COLOUR = "#d9822b"
_WRITTEN_COLOUR = "#4a9d7c"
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
        self._figures = figures
        self._graph = graph

    def to_dict(self) -> dict[str, Any]:
        """Give the figures, as in a job's `report.json`."""
        return json.loads(json.dumps(self._figures))

    def to_html(self) -> str:
        """Give the page, as in a job's `report.html`."""
        return page(self._figures, self._graph)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the page to this file."""
        with storage_errors():
            Location.of(path).write(self.to_html().encode())

    def _repr_html_(self) -> str:
        return str(tag("iframe", srcdoc=self.to_html(), sandbox="", style="width:100%;height:720px;border:0"))

    def __repr__(self) -> str:
        columns = counted(len(self._figures["columns"]), "column")
        warnings = counted(len(self._figures["warnings"]), "warning")
        return f"Report({columns}, {warnings})"


def page(report: Document, graph: Node) -> str:
    """Lay out a report's figures and its workflow's graph as one HTML page."""
    title = "Report: a check failed, and nothing was committed" if report.get("status") == "failed" else "Report"
    rows = tag("div", tag("h2", "Rows"), _tabulate_inputs(report))
    phases = tag("div", tag("h2", "Phases"), _tabulate_phases(report))
    body = [tag("h1", title), tag("p", _summarize(report), class_="quiet")]
    body += [tag("h2", "Warnings"), *_list_notices(report)]
    body += [tag("h2", "Graph"), diagram(graph)]
    body.append(tag("div", rows, phases, class_="beside"))
    if report["steps"]:
        body += [tag("h2", "Steps"), _tabulate_steps(report)]
    if report["joins"]:
        body += [tag("h2", "Joins"), _tabulate_joins(report)]
    headings = ("column", "input", "nulls", "unknown", "drift (PSI)", "as read", "as written")
    body += [tag("h2", "Columns"), table(headings, _column_rows(report), class_="columns")]
    head = [Markup(START + _POLICY), tag("title", "gpu-etl report"), tag("style", Markup(_STYLE))]
    html = concatenate([*head, tag("body", *body)])
    return html.encode(errors="backslashreplace").decode()  # a name may hold surrogates, which UTF-8 cannot


def _summarize(report: Document) -> str:
    """Word the line under the title."""
    facts = [counted(len(report["columns"]), "column"), report["written_by"]]
    if "engine" in report:
        facts.append(f"{report['engine']} engine")
    if report["checks"]:
        passed = sum(result["passed"] for result in report["checks"])
        facts.append(f"{passed:,} of {len(report['checks']):,} checks passed")
    return " · ".join(facts)


def _list_notices(report: Document) -> list[Markup]:
    """Give a paragraph for each failed check, and then for each other warning."""
    failed = failures(report)
    notices = [tag("p", message, class_="failure") for message in failed]
    notices += [tag("p", message, class_="warning") for message in report["warnings"] if message not in failed]
    return notices or [tag("p", "None.", class_="quiet")]


def _tabulate_steps(report: Document) -> Markup:
    rows = [
        (
            f"{step['number']}. {step['step']}",
            step["input"],
            f"{step['rows_in']:,}",
            f"{step['rows_out']:,}",
            "" if step["match_rate"] is None else f"{step['match_rate']:.1%}",
        )
        for step in report["steps"]
    ]
    return table(("step", "input", "rows in", "rows out", "matched"), rows)


def _tabulate_inputs(report: Document) -> Markup:
    """Show how many rows each input had, and what became of them."""
    keys = {
        "rows_read": "read",
        "rows_quarantined": "quarantined",
        "rows_dropped": "filtered or grouped",
        "rows": "out",
    }
    shown = [key for key in keys if any(key in figures for figures in report["inputs"].values())]
    rows = []
    for name, figures in report["inputs"].items():
        label = f"{name} (fitted)" if figures["fitted"] else name
        rows.append([label, *(f"{figures[key]:,}" for key in shown)])
    return table(("input", *map(keys.get, shown)), rows)


def _tabulate_joins(report: Document) -> Markup:
    """Show, for each join and input, how many rows matched and how many the join added."""
    rows = (
        (
            ", ".join(join["on"]),
            name,
            f"{figures['rows']:,}",
            _format_optional(figures["match_rate"], ".1%"),
            f"{figures['rows_added']:,}",
        )
        for join in report["joins"]
        for name, figures in join["inputs"].items()
    )
    return table(("on", "input", "rows", "matched", "rows added"), rows)


def _tabulate_phases(report: Document) -> Markup:
    longest = max([1e-9, *(phase["seconds"] for phase in report["phases"])])
    rows = []
    for phase in report["phases"]:
        bar = tag("i", style=f"width:{1 + 120 * phase['seconds'] / longest:.0f}px")
        rows.append([phase["name"], f"{phase['rows']:,}", f"{phase['seconds']:.2f}", bar])
    return table(("phase", "rows", "seconds", ""), rows)


def _column_rows(report: Document) -> Iterator[list[object]]:
    """Give the cells of a table row for each column in each input. Only a column's first row names it."""
    failed = {
        (result["check"], result["input"], result["column"]) for result in report["checks"] if not result["passed"]
    }
    for name, column in report["columns"].items():
        size = "" if column["table_size"] is None else f", table of {column['table_size']:,}"
        title: object = concatenate([tag("b", name), tag("div", tag("small", column["type"] + size))])
        if not column["inputs"]:
            yield [title, *[""] * 6]
        for input_name, figures in column["inputs"].items():
            cells = [title, input_name]
            for check, text in _format_figures(figures).items():
                cells.append(tag("span", text, class_="bad") if (check, input_name, name) in failed else text)
            colour = _FITTED_COLOUR if report["inputs"][input_name]["fitted"] else _OTHER_COLOUR
            cells.append(_draw_as_read(column, figures, colour))
            cells.append(_draw_histogram(column, figures, "written_histogram", column["type"], _WRITTEN_COLOUR))
            yield cells
            title = ""


def _format_figures(figures: Document) -> dict[str, str]:
    """Format a column's nulls, unknown values and drift, each under the name of the check that limits it."""
    rise = f" ({figures['null_increase']:+.1%})" if figures["null_increase"] else ""
    return {
        "max_null_increase": _format_optional(figures["null_share"], ".1%") + rise,
        "max_unknown_share": _format_optional(figures["unknown_share"], ".1%"),
        "max_psi": _format_optional(figures["psi"], ".3f"),
    }


def _draw_as_read(column: Document, figures: Document, colour: str) -> object:
    """Draw a column's input: its commonest values if the report has them, or else its histogram."""
    if figures["top_values"]:
        return charts.top_values(figures["top_values"], figures["values"], colour)
    if column["read_as"] == "string" and figures["nulls"] < figures["rows"]:
        return tag("small", "many or long values")
    return _draw_histogram(column, figures, "histogram", column["read_as"], colour)


def _format_optional(value: float | None, form: str) -> str:
    return "" if value is None else format(value, form)


def _draw_histogram(column: Document, figures: Document, key: str, dtype: str, colour: str) -> object:
    """Draw the histogram under `key`, if there is one, on the axis that all the column's inputs share."""
    if not figures[key]:
        return ""
    ends = charts.axis([other[key] for other in column["inputs"].values() if other[key]])
    return charts.histogram(figures[key], ends, dtype, colour)
