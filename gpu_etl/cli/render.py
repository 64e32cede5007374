"""Results as text for standard output."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from gpu_etl.core.names import abbreviate, counted
from gpu_etl.core.sizes import format_size

Document = Mapping[str, Any]


def summary(result: Document) -> str:
    """Word the result of `submit`."""
    if result["status"] == "detached":
        out = result["output"]
        advice = f"`gpu-etl status {out} --watch` follows it, and `gpu-etl cancel {out}` stops it."
        return f"Started: {result['cluster']}.\n{advice}"
    if result["status"] == "already done":
        lines = [f"Nothing to do: {result['output']} already holds this job's output. --overwrite runs it again."]
    else:
        lines = [f"Done in {result['seconds']:.1f} s on the {result['cluster']}."]
        if result["engine_reason"]:
            lines.append(f"No GPU was used: {result['engine_reason']}.")
    lines += table(_list_written(result))
    if result["warnings"]:
        lines.append(f"{counted(len(result['warnings']), 'warning')}: see above.")
    return "\n".join(lines)


def _list_written(result: Document) -> list[tuple[str, str]]:
    """List what a job wrote, as rows of a table: its outputs, its workflow and its report."""
    outputs = result["outputs"]
    first = next(iter(outputs.values()))
    workflow = "the fitted workflow"
    if result["format"] == "parquet":
        rows = [(out["path"], f"{_format_extent(out)}, fingerprint {out['fingerprint']}") for out in outputs.values()]
        if sizes := first["table_sizes"]:
            workflow += f": {counted(len(sizes), 'table')}, {counted(sum(sizes.values()), 'id')} in all"
    else:
        rows = [
            (name, f"{counted(out['rows'], 'row')}, fingerprint {out['fingerprint']}") for name, out in outputs.items()
        ]
        files = _format_extent({**first, "rows": None})  # a trainer's splits share their files
        rows.append((first["path"], f"{files}; `gpu-etl inspect` prints {result['format']}'s flags"))
    rows.append((result["workflow"], workflow))
    if result["report"]:
        rows.append((result["report"], "what happened to each column"))
    return rows


def plan(result: Document) -> str:
    """Word the result of `submit --dry-run`."""
    details = result["plan"]
    lines = ["Inputs"]
    lines += table(
        (name, f"{source['format']}, {_format_extent(source)}, {counted(source['partitions'], 'partition')}")
        for name, source in details["inputs"].items()
    )
    if details["prepare"]:
        lines += ["Prepare (the estimates below leave out these steps, and the rows that they add or drop)"]
        lines += table((step["step"], ", ".join(step["only"] or ["all rows"])) for step in details["prepare"])
    for number, statistics in enumerate(details["passes"], 1):
        lines += [f"Fit, pass {number}, over {', '.join(details['fit_on'])}"]
        lines += table((item["statistic"], item["columns"]) for item in statistics)
    lines += ["Plan"]
    lines += table((node["node"], _format_cost(node)) for node in details["nodes"])
    lines += ["Transform (the steps in brackets run as one kernel)"]
    lines += table(
        (column["columns"], column["dtype"], ", ".join(column["tags"]), column["work"]) for column in details["columns"]
    )
    if details["files"]:
        files = counted(details["files"], "file")
    elif details["shuffle"] == "full":
        files = "equal files"
    else:
        files = "a file a partition"
    form = f"Parquet, {files}" if details["format"] == "parquet" else f"the {details['format']} format"
    names = ", ".join(details["split"] or details["inputs"])
    lines += [f"Write {names} to {result['output']}: {form}, shuffle {details['shuffle']}"]
    lines += [f"Run on: {details['cluster']}", f"Tasks: up to about {details['tasks']:,}"]
    lines += [f"Scratch space: up to about {format_size(details['scratch_bytes'])} in {details['work_dir']}"]
    return "\n".join([*lines, "This was a dry run: nothing was written."])


def _format_cost(node: Document) -> str:
    """Word the tasks and the scratch space that a node of the plan takes."""
    costs = []
    if node["tasks"]:
        costs.append(counted(node["tasks"], "task"))
    if node["scratch_bytes"]:
        costs.append(format_size(node["scratch_bytes"]))
    return ", ".join(costs)


def status(found: Document) -> str:
    """Word a job's state, for `status` and `cancel`."""
    state = found["state"]
    phase = found["phase"]
    progress = "" if found["progress"] is None else f", {found['progress']:.0%}, {counted(found['rows'] or 0, 'row')}"
    if state == "done":
        lines = [f"done, {counted(found['rows'], 'row')}"]
    elif state == "running":
        lines = [f"running: {phase}{progress} (process {found['pid']} on {found['host']})"]
    else:
        lines = [state + (f" in {phase}{progress}; last heard of at {found['updated']}" if phase else "")]
        lines += [f"error: {found['error']}" if found["error"] else "The same submit command resumes it."]
    return "\n".join(
        [f"{found['output']}: {lines[0]}", *lines[1:], *(f"warning: {warning}" for warning in found["warnings"])]
    )


def node(found: Document) -> str:
    """Word the line that `cluster` prints once it is ready."""
    workers = f"{counted(found['workers'], found['engine'] + ' worker')} and {counted(found['threads'], 'thread')}"
    return f"Ready at {found['scheduler']}, with {workers} on this machine. Ctrl-C stops it."


def description(found: Document) -> str:
    """Word one thing that `inspect` found."""
    by_kind = {
        "output": _describe_output,
        "export": _describe_export,
        "arrays": _describe_arrays,
        "workflow": _describe_workflow,
        "data": _describe_data,
    }
    describe = by_kind[found["kind"]]
    return "\n".join(describe(found))


def verdicts(found: Sequence[Document]) -> str:
    """Word the result of `verify`."""
    lines = []
    for verdict in found:
        rows = "" if verdict["rows"] is None else f", {counted(verdict['rows'], 'row')}"
        lines.append(f"{verdict['path']}: {'FAILED' if verdict['problems'] else 'ok' + rows}")
        lines += [f"  {problem}" for problem in verdict["problems"]]
    if any("--table-sizes" not in problem for verdict in found for problem in verdict["problems"]):
        lines.append("To write a damaged output again, run its job with --overwrite.")
    return "\n".join(lines)


def _describe_output(found: Document) -> list[str]:
    return [
        f"{found['path']}: an output of {_format_extent(found)}",
        f"  fingerprint {found['fingerprint']}, order digest {found['order_digest']}",
        f"  shuffle {found['shuffle']}, {found['engine']} engine"
        + (f" ({found['engine_reason']})" if found["engine_reason"] else ""),
        *(f"  warning: {warning}" for warning in found["warnings"]),
        *_tabulate_columns(found["columns"]),
    ]


def _describe_export(found: Document) -> list[str]:
    """Give the lines that describe an export: its splits, the trainer's flags and its columns."""
    splits = [
        (name, counted(split["rows"], "row"), f"fingerprint {split['fingerprint']}")
        for name, split in found["splits"].items()
    ]
    return [
        f"{found['path']}: an export for {found['trainer']}, in {_format_extent(found)}",
        *table(splits),
        *(f"  warning: {warning}" for warning in found["warnings"]),
        *("", "For the trainer:", found["flags"]),
        *_tabulate_columns(
            [
                column | {"table_size": found["table_sizes"].get(column["name"], column["table_size"])}
                for column in found["columns"]
            ]
        ),
    ]


def _describe_arrays(found: Document) -> list[str]:
    lines = [f"{found['path']}: NumPy"]
    for array in found["arrays"]:
        bounds = [value for value in (*array.get("min", ()), *array.get("max", ())) if value is not None]
        span = f", from {min(bounds):,.10g} to {max(bounds):,.10g}" if bounds else ""
        lines.append(f"  {array['key'] or 'array'}: {array['dtype']} {tuple(array['shape'])}{span}")
        sizes = array.get("table_sizes") or ()
        if len(sizes) > 1:
            lines.append(f"    as ids, it needs tables of {','.join(map(str, sizes))}")
        lines += [f"    PROBLEM: {problem}" for problem in array["problems"]]
    return lines


def _describe_workflow(found: Document) -> list[str]:
    lines = [f"{found['path']}: a saved workflow{'' if found['columns'] else ', not fitted'}", f"  {found['graph']}"]
    if found["columns"]:
        by_type: dict[str, list[str]] = {}
        for column in found["inputs"]:
            by_type.setdefault(_format_type(column), []).append(column["name"])
        lines.append("  reads " + "; ".join(f"{abbreviate(names)} as {dtype}" for dtype, names in by_type.items()))
        lines += _tabulate_columns(found["columns"])
    if found["statistics"]:
        lines += ["", *table([("statistic", "of", ""), *map(_describe_statistic, found["statistics"])])]
    return lines


def _describe_statistic(item: Document) -> tuple[str, str, str]:
    figures = {name: value for name, value in item.items() if name not in ("kind", "columns")}
    shown = (f"{name} {value:{',' if isinstance(value, int) else '.6g'}}" for name, value in figures.items())
    return item["kind"], abbreviate(item["columns"]), ", ".join(shown)


def _describe_data(found: Document) -> list[str]:
    lines = [f"{found['path']}: {found['format']}, {_format_extent(found)}"]
    if found.get("separator"):
        codec = f", {found['compression']}" if found["compression"] else ""
        lines.append(f"  separator {found['separator']!r}, {'a' if found['header'] else 'no'} header{codec}")
    heading = ("column", "type", f"null in {counted(found['sample_rows'], 'row')}", "example")
    rows = []
    for column in found["columns"]:
        nulls = f"{column['null_share']:.1%}" if "null_share" in column else ""
        example = repr(column.get("example") or "")[:42].strip("'")
        rows.append((column["name"], _format_type(column), nulls, example))
    return [*lines, "", *table([heading, *rows])]


def _tabulate_columns(columns: Sequence[Document]) -> list[str]:
    rows = [
        (
            column["name"],
            _format_type(column),
            f"{column['table_size']:,}" if column["table_size"] else "",
            ", ".join(column["tags"]),
        )
        for column in columns
    ]
    return ["", *table([("column", "type", "table size", "tags"), *rows])]


def _format_type(column: Document) -> str:
    return f"list<{column['dtype']}>" if column["is_list"] else column["dtype"]


def _format_extent(found: Document) -> str:
    """Word how much data there is, as in "9 rows in 2 files, 1 kB". The rows are left out if unknown."""
    rows = "" if found.get("rows") is None else f"{counted(found['rows'], 'row')} in "
    return f"{rows}{counted(found['files'], 'file')}, {format_size(found['bytes'])}"


def table(rows: Iterable[Sequence[str]]) -> list[str]:
    """Align rows of cells as indented lines."""
    cells = list(rows)
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
