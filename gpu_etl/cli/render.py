"""Results as text for standard output."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from gpu_etl.core.names import abbreviate, counted
from gpu_etl.core.sizes import format_size

Document = Mapping[str, Any]


def summary(result: Document) -> str:
    if result["status"] == "detached":
        out = result["output"]
        advice = f"`gpu-etl status {out} --watch` follows it, and `gpu-etl cancel {out}` stops it."
        return f"Started: {result['cluster']}.\n{advice}"
    if result["status"] == "already done":
        lines = [f"Nothing to do: {result['output']} already holds this job's output. --overwrite runs it again."]
    else:
        lines = [f"Done in {result['seconds']:.1f} s on the {result['cluster']}."]
        lines += [f"No GPU was used: {result['engine_reason']}."] if result["engine_reason"] else []
    rows = [(out["path"], f"{_extent(out)}, fingerprint {out['fingerprint']}") for out in result["outputs"].values()]
    if result["format"] != "parquet":
        first = next(iter(result["outputs"].values()))
        rows = [
            (name, f"{counted(out['rows'], 'row')}, fingerprint {out['fingerprint']}")
            for name, out in result["outputs"].items()
        ]
        rows += [
            (first["path"], f"{_extent({**first, 'rows': None})}; `gpu-etl inspect` prints {result['format']}'s flags")
        ]
    sizes = next(iter(result["outputs"].values()))["table_sizes"]
    tables = (
        f": {counted(len(sizes), 'table')}, {counted(sum(sizes.values()), 'id')} in all"
        if sizes and result["format"] == "parquet"
        else ""
    )
    report = [(result["report"], "what happened to each column")] if result["report"] else []
    lines += table([*rows, (result["workflow"], f"the fitted workflow{tables}"), *report])
    if result["warnings"]:
        lines.append(f"{counted(len(result['warnings']), 'warning')}: see above.")
    return "\n".join(lines)


def plan(result: Document) -> str:
    details = result["plan"]
    lines = ["Inputs"]
    lines += table(
        (
            name,
            f"{i['format']}, {_extent(i)}, {counted(i['partitions'], 'partition')}",
        )
        for name, i in details["inputs"].items()
    )
    for number, statistics in enumerate(details["passes"], 1):
        lines += [f"Fit, pass {number}, over {', '.join(details['fit_on'])}"]
        lines += table((item["statistic"], item["columns"]) for item in statistics)
    lines += ["Plan"]
    lines += table((node["node"], _cost(node)) for node in details["nodes"])
    lines += ["Transform (the steps in brackets run as one kernel)"]
    lines += table((c["columns"], c["dtype"], ", ".join(c["tags"]), c["work"]) for c in details["columns"])
    files = (
        counted(details["files"], "file")
        if details["files"]
        else "equal files"
        if details["shuffle"] == "full"
        else "a file a partition"
    )
    form = f"Parquet, {files}" if details["format"] == "parquet" else f"the {details['format']} format"
    names = ", ".join(details["split"] or details["inputs"])
    lines += [f"Write {names} to {result['output']}: {form}, shuffle {details['shuffle']}"]
    lines += [f"Run on: {details['cluster']}", f"Tasks: up to about {details['tasks']:,}"]
    lines += [f"Scratch space: up to about {format_size(details['scratch_bytes'])} in {details['work_dir']}"]
    return "\n".join([*lines, "This was a dry run: nothing was written."])


def _cost(node: Document) -> str:
    tasks = [counted(node["tasks"], "task")] if node["tasks"] else []
    return ", ".join(tasks + ([format_size(node["scratch_bytes"])] if node["scratch_bytes"] else []))


def status(found: Document) -> str:
    state, phase = found["state"], found["phase"]
    progress = "" if found["progress"] is None else f", {found['progress']:.0%}, {counted(found['rows'] or 0, 'row')}"
    if state == "done":
        lines = [f"done, {counted(found['rows'], 'row')}"]
    elif state == "running":
        lines = [f"running: {phase}{progress} (process {found['pid']} on {found['host']})"]
    else:
        lines = [state + (f" in {phase}{progress}; last heard of at {found['updated']}" if phase else "")]
        lines += [f"error: {found['error']}" if found["error"] else "The same submit command resumes it."]
    return "\n".join([f"{found['output']}: {lines[0]}", *lines[1:], *(f"warning: {w}" for w in found["warnings"])])


def node(found: Document) -> str:
    workers = f"{counted(found['workers'], found['engine'] + ' worker')} and {counted(found['threads'], 'thread')}"
    return f"Ready at {found['scheduler']}, with {workers} on this machine. Ctrl-C stops it."


def description(found: Document) -> str:
    lines = {"output": _output, "export": _export, "arrays": _arrays, "workflow": _workflow, "data": _data}[
        found["kind"]
    ](found)
    return "\n".join(lines)


def verdicts(found: Sequence[Document]) -> str:
    lines = []
    for verdict in found:
        rows = "" if verdict["rows"] is None else f", {counted(verdict['rows'], 'row')}"
        lines.append(f"{verdict['path']}: {'FAILED' if verdict['problems'] else 'ok' + rows}")
        lines += [f"  {problem}" for problem in verdict["problems"]]
    if any("table" not in problem or "outside" in problem for verdict in found for problem in verdict["problems"]):
        lines.append("To write a damaged output again, run its job with --overwrite.")
    return "\n".join(lines)


def _output(found: Document) -> list[str]:
    return [
        f"{found['path']}: an output of {_extent(found)}",
        f"  fingerprint {found['fingerprint']}, order digest {found['order_digest']}",
        f"  shuffle {found['shuffle']}, {found['engine']} engine"
        + (f" ({found['engine_reason']})" if found["engine_reason"] else ""),
        *(f"  warning: {warning}" for warning in found["warnings"]),
        *_schema(found["columns"]),
    ]


def _export(found: Document) -> list[str]:
    splits = [
        (name, counted(split["rows"], "row"), f"fingerprint {split['fingerprint']}")
        for name, split in found["splits"].items()
    ]
    return [
        f"{found['path']}: an export for {found['trainer']}, in {_extent(found)}",
        *table(splits),
        *(f"  warning: {warning}" for warning in found["warnings"]),
        *("", "For the trainer:", found["flags"]),
        *_schema([c | {"table_size": found["table_sizes"].get(c["name"], c["table_size"])} for c in found["columns"]]),
    ]


def _arrays(found: Document) -> list[str]:
    lines = [f"{found['path']}: NumPy"]
    for array in found["arrays"]:
        bounds = [value for value in (*array.get("min", ()), *array.get("max", ())) if value is not None]
        span = f", from {min(bounds):,.10g} to {max(bounds):,.10g}" if bounds else ""
        lines.append(f"  {array['key'] or 'array'}: {array['dtype']} {tuple(array['shape'])}{span}")
        if len(sizes := array.get("table_sizes") or ()) > 1:
            lines.append(f"    as ids, it needs tables of {','.join(map(str, sizes))}")
        lines += [f"    PROBLEM: {problem}" for problem in array["problems"]]
    return lines


def _workflow(found: Document) -> list[str]:
    lines = [f"{found['path']}: a saved workflow{'' if found['columns'] else ', not fitted'}", f"  {found['graph']}"]
    if found["columns"]:
        by_type: dict[str, list[str]] = {}
        for column in found["inputs"]:
            by_type.setdefault(_type(column), []).append(column["name"])
        lines.append("  reads " + "; ".join(f"{abbreviate(names)} as {dtype}" for dtype, names in by_type.items()))
        lines += _schema(found["columns"])
    if found["statistics"]:
        lines += ["", *table([("statistic", "of", ""), *map(_statistic, found["statistics"])])]
    return lines


def _statistic(item: Document) -> tuple[str, str, str]:
    figures = {name: value for name, value in item.items() if name not in ("kind", "columns")}
    shown = (f"{name} {value:{',' if isinstance(value, int) else '.6g'}}" for name, value in figures.items())
    return item["kind"], abbreviate(item["columns"]), ", ".join(shown)


def _data(found: Document) -> list[str]:
    lines = [f"{found['path']}: {found['format']}, {_extent(found)}"]
    if found.get("separator"):
        codec = f", {found['compression']}" if found["compression"] else ""
        lines.append(f"  separator {found['separator']!r}, {'a' if found['header'] else 'no'} header{codec}")
    heading = ("column", "type", f"null in {counted(found['sample_rows'], 'row')}", "example")
    rows = [
        (
            c["name"],
            _type(c),
            f"{c['null_share']:.1%}" if "null_share" in c else "",
            f"{c.get('example') or ''!r:.42}".strip("'"),
        )
        for c in found["columns"]
    ]
    return [*lines, "", *table([heading, *rows])]


def _schema(columns: Sequence[Document]) -> list[str]:
    rows = [
        (c["name"], _type(c), f"{c['table_size']:,}" if c["table_size"] else "", ", ".join(c["tags"])) for c in columns
    ]
    return ["", *table([("column", "type", "table size", "tags"), *rows])]


def _type(column: Document) -> str:
    return f"list<{column['dtype']}>" if column["is_list"] else column["dtype"]


def _extent(found: Document) -> str:
    rows = "" if found.get("rows") is None else f"{counted(found['rows'], 'row')} in "
    return f"{rows}{counted(found['files'], 'file')}, {format_size(found['bytes'])}"


def table(rows: Iterable[Sequence[str]]) -> list[str]:
    cells = list(rows)
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
