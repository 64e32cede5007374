"""The saved workflow: `workflow.json`, and a Parquet file for each table. docs/formats.md describes it."""

import re
from collections.abc import Mapping
from fractions import Fraction
from typing import Any

from gpu_etl.core.errors import InputNotReady, WorkflowError
from gpu_etl.core.reporting import warn
from gpu_etl.core.schema import schema_from_json, schema_to_json
from gpu_etl.execution.runner import Runner
from gpu_etl.execution.tasks import Context
from gpu_etl.plan.binding import Plan
from gpu_etl.plan.columns import Given, schema_of
from gpu_etl.plan.fitted import FittedGraph, placeholder
from gpu_etl.plan.stages import StatisticKey
from gpu_etl.saved.graph import GraphReader, GraphWriter, code_in, functions_argument
from gpu_etl.stats.base import Fitted, Totals
from gpu_etl.stats.profile import Profile
from gpu_etl.stats.table import Chunk, Table
from gpu_etl.storage.commit import WORKFLOW, Contents
from gpu_etl.storage.location import Location, storage_errors
from gpu_etl.storage.manifest import damage_in, header, read_document
from gpu_etl.storage.table_file import TableFile, write_chunk

FORMAT = "gpu-etl workflow"
FORMAT_VERSION = 2


def save(fitted: FittedGraph, staging: Location, runner: Runner, details: Mapping[str, Any]) -> Contents:
    """Write into the staging folder the chunks that are not there yet, and describe the workflow."""
    plan = fitted.plan() if fitted.input_schema else None
    graph = GraphWriter(fitted.graph, plan, fitted.types if plan else {})
    tables = {key: result.table for key, result in fitted.results.items() if result.table}
    given = {StatisticKey(number, "given", ("table",)): table for number, table in enumerate(graph.tables)}
    tables |= given
    names = {key: _file_names(number, key, len(tables[key].chunks)) for number, key in enumerate(tables)}
    chunks: dict[str, Any] = {
        n: c for key, table in tables.items() for n, c in zip(names[key], table.chunks, strict=True)
    }
    work = {n: (n, c) for n, c in chunks.items() if not (isinstance(c, TableFile) and c.location.parent == staging)}
    estimated_bytes = sum(chunk.rows for _, chunk in work.values())
    chunks |= runner.map(_write_chunk, (staging,), work, "save workflow", estimated_bytes, durable=False)
    document = {
        **header(FORMAT, FORMAT_VERSION),
        **details,
        "nodes": graph.nodes,
        "tables": [names[key] for key in given],
        **({"unsaved_code": graph.unsaved} if graph.unsaved else {}),
        "input_schema": schema_to_json(fitted.input_schema) if fitted.input_schema else None,
        "output_schema": schema_to_json(schema_of(plan.outputs)) if plan else None,
        "statistics": [
            {
                **key._asdict(),
                "totals": {name: str(n) if isinstance(n, Fraction) else n for name, n in sorted(result.totals.items())},
                "table": names.get(key),
            }
            for key, result in fitted.results.items()
        ],
        **({"profile": {name: own.to_json() for name, own in fitted.profile.items()}} if fitted.profile else {}),
        "files": [chunk.to_json(name) for name, chunk in chunks.items()],
    }
    return Contents(document, [chunk.location for chunk in chunks.values()])


def _file_names(number: int, key: StatisticKey, chunks: int) -> list[str]:
    """The number keeps names apart on any file system; the columns are there for people."""
    stem = f"{key.kind}-{number:03d}-{re.sub('[^A-Za-z0-9]+', '_', '_'.join(key.columns))[:60]}"
    return [f"{stem}.parquet"] if chunks == 1 else [f"{stem}-{n:05d}.parquet" for n in range(chunks)]


def _write_chunk(context: Context, staging: Location, name: str, chunk: Chunk) -> tuple[str, TableFile]:
    written = write_chunk(chunk, staging)
    context.channel.advance(chunk.rows, chunk.rows)
    return name, written


def totals_from_json(totals: Mapping[str, int | str]) -> Totals:
    return {name: Fraction(value) if isinstance(value, str) else value for name, value in totals.items()}


def read_saved(folder: Location) -> dict[str, Any]:
    if not (folder / WORKFLOW).exists():
        nested = folder / "workflow"
        hint = f" Did you mean {nested}?" if (nested / WORKFLOW).exists() else ""
        kind = WorkflowError if hint else InputNotReady  # the job that saves it may not have finished
        raise kind(f"{folder} is not a saved workflow: it has no {WORKFLOW}.{hint}")
    return read_document(folder / WORKFLOW, FORMAT, FORMAT_VERSION)


def load(folder: Location, functions: Mapping[str, Any] | None = None, trust_code: bool = False) -> FittedGraph:
    with storage_errors(), damage_in(folder / WORKFLOW):
        document = read_saved(folder)
        files = {entry["path"]: entry for entry in document["files"]}

        def table(names: list[str]) -> Table:
            return _read_table(folder, [files[name] for name in names])

        reader = GraphReader(lambda number: table(document["tables"][number]), functions or {}, trust_code)
        graph, types = reader.graph(document["nodes"])
        if document["input_schema"] is None:
            return FittedGraph(graph)
        results = {
            StatisticKey(item["node"], item["kind"], tuple(item["columns"])): Fitted(
                totals_from_json(item["totals"]), item["table"] and table(item["table"])
            )
            for item in document["statistics"]
        }
        profile = {name: Profile.from_json(own) for name, own in document.get("profile", {}).items()}
        fitted = FittedGraph(graph, schema_from_json(document["input_schema"]), results, types, profile=profile)
        # Earlier releases kept no trial of a Filter's function. This plan adds it to `types`, so none refuses it later.
        given = Given({column.name: placeholder(column) for column in fitted.schema()}, is_saved=True)
        if passes := Plan(graph, given, results, types).passes():
            raise ValueError(f"it lacks the {passes[0][0].key.kind} of {', '.join(passes[0][0].key.columns)}")
        return fitted


def check(folder: Location) -> None:
    """Load it; or, if that would take the user's code, only check its files."""
    with storage_errors(), damage_in(folder / WORKFLOW):
        document = read_saved(folder)
        if code_in(document["nodes"]):
            _read_table(folder, document["files"])
        else:
            load(folder)


def _read_table(folder: Location, entries: list[dict[str, Any]]) -> Table:
    return Table([TableFile(folder / e["path"], e["rows"], e["bytes"], e["sha256"]).measured() for e in entries])


def warn_of_unsaved_code(contents: Contents) -> None:
    if names := contents.document.get("unsaved_code"):
        warn(
            f"The fit is saved, but not the code of {', '.join(names)}, which another program cannot import. "
            f"Load it with Workflow.load(path, {functions_argument(names)})."
        )
