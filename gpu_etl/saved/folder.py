"""The saved workflow: `workflow.json`, and a Parquet file for each table. docs/formats.md describes it."""

import re
from collections.abc import Mapping
from dataclasses import replace
from fractions import Fraction
from typing import Any

from gpu_etl.core.dtypes import is_time
from gpu_etl.core.errors import InputNotReady, WorkflowError
from gpu_etl.core.reporting import warn
from gpu_etl.core.schema import schema_from_json, schema_to_json
from gpu_etl.execution.runner import Runner
from gpu_etl.execution.tables import broadcast_joined_tables
from gpu_etl.execution.tasks import Context
from gpu_etl.plan.binding import Plan
from gpu_etl.plan.columns import Given, schema_of
from gpu_etl.plan.fitted import FittedGraph, KeptFit, placeholder
from gpu_etl.plan.stages import StatisticKey
from gpu_etl.saved.graph import GraphReader, GraphWriter, code_in, functions_argument
from gpu_etl.stats.base import Fitted, Totals
from gpu_etl.stats.profile import Profile
from gpu_etl.stats.table import Chunk, Table
from gpu_etl.storage.commit import WORKFLOW, Contents
from gpu_etl.storage.failures import storage_errors
from gpu_etl.storage.location import Location
from gpu_etl.storage.manifest import damage_in, header, read_document
from gpu_etl.storage.table_file import TableFile, with_dtypes, write_chunk

FORMAT = "gpu-etl workflow"
FORMAT_VERSION = 3


def save(fitted: FittedGraph, staging: Location, runner: Runner, details: Mapping[str, Any]) -> Contents:
    """Write a workflow's tables into the staging folder, and give the contents to commit."""
    fitted = replace(fitted, graph=broadcast_joined_tables(fitted.graph, runner))
    plan = fitted.plan() if fitted.input_schema else None
    graph = GraphWriter(fitted.graph, plan, fitted.types if plan else {})
    fitted_tables = {key: result.table for key, result in fitted.results.items() if result.table}
    given_tables = {StatisticKey(number, "given", ("table",)): table for number, table in enumerate(graph.tables)}
    file_names = {}
    chunks: dict[str, Chunk] = {}
    for number, (key, table) in enumerate((fitted_tables | given_tables).items()):
        file_names[key] = _file_names(number, key, len(table.chunks))
        chunks.update(zip(file_names[key], table.chunks, strict=True))
    files = _stage_chunks(chunks, staging, runner)

    document = {**header(FORMAT, FORMAT_VERSION), **details}
    document["nodes"] = graph.nodes
    document["tables"] = [file_names[key] for key in given_tables]
    if graph.unsaved:
        document["unsaved_code"] = graph.unsaved
    document["input_schema"] = schema_to_json(fitted.input_schema) if fitted.input_schema else None
    document["output_schema"] = schema_to_json(schema_of(plan.outputs)) if plan else None
    document["statistics"] = [
        {**key._asdict(), "totals": _totals_to_json(result.totals), "table": file_names.get(key)}
        for key, result in fitted.results.items()
    ]
    if fitted.code:
        document["code_digests"] = {str(node): digest for node, digest in fitted.code.items()}
    if fitted.kept_fits:
        document["kept_fits"] = [
            {"input_schema": schema_to_json(schema), "statistics": [key._asdict() for key in sorted(keys)]}
            for schema, keys in fitted.kept_fits
        ]
    if fitted.profile:
        document["profile"] = {name: profile.to_json() for name, profile in fitted.profile.items()}
    document["files"] = [file.to_json(name) for name, file in files.items()]
    return Contents(document, [file.location for file in files.values()])


def _stage_chunks(chunks: Mapping[str, Chunk], staging: Location, runner: Runner) -> dict[str, TableFile]:
    """Write the chunks that are not in the staging folder yet, and give the file of each, in the same order."""
    files = {}
    work = {}
    for name, chunk in chunks.items():
        if isinstance(chunk, TableFile) and chunk.location.parent == staging:
            files[name] = chunk
        else:
            work[name] = (name, chunk)
    rows = sum(chunks[name].rows for name in work)
    files.update(runner.map(_write_chunk, (staging,), work, "save workflow", rows, durable=False))
    return {name: files[name] for name in chunks}


def _file_names(number: int, key: StatisticKey, chunks: int) -> list[str]:
    """Name a table's files. The number keeps names apart on any file system, and the columns are there for people."""
    stem = f"{key.kind}-{number:03d}-{re.sub('[^A-Za-z0-9]+', '_', '_'.join(key.columns))[:60]}"
    return [f"{stem}.parquet"] if chunks == 1 else [f"{stem}-{n:05d}.parquet" for n in range(chunks)]


def _write_chunk(context: Context, staging: Location, name: str, chunk: Chunk) -> tuple[str, TableFile]:
    written = write_chunk(chunk, staging)
    context.channel.advance(chunk.rows, chunk.rows)
    return name, written


def _totals_to_json(totals: Totals) -> dict[str, Any]:
    """Write a statistic's totals by name. Fractions become text, so that they stay exact."""
    return {name: str(value) if isinstance(value, Fraction) else value for name, value in sorted(totals.items())}


def totals_from_json(totals: Mapping[str, int | str]) -> Totals:
    return {name: Fraction(value) if isinstance(value, str) else value for name, value in totals.items()}


def _key_from_json(item: Mapping[str, Any]) -> StatisticKey:
    return StatisticKey(item["node"], item["kind"], tuple(item["columns"]))


def read_saved(folder: Location) -> dict[str, Any]:
    """Read the `workflow.json` in a folder, and check its format."""
    if not (folder / WORKFLOW).exists():
        nested = folder / "workflow"
        hint = f" Did you mean {nested}?" if (nested / WORKFLOW).exists() else ""
        kind = WorkflowError if hint else InputNotReady  # the job that saves it may not have finished
        raise kind(f"{folder} is not a saved workflow: it has no {WORKFLOW}.{hint}")
    return read_document(folder / WORKFLOW, FORMAT, FORMAT_VERSION)


def load(folder: Location, functions: Mapping[str, Any] | None = None, trust_code: bool = False) -> FittedGraph:
    """Open a saved workflow. `functions` supplies code by name, and `trust_code` lets the rest be imported."""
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
            _key_from_json(item): Fitted(totals_from_json(item["totals"]), item["table"] and table(item["table"]))
            for item in document["statistics"]
        }
        profile = {name: Profile.from_json(saved) for name, saved in document.get("profile", {}).items()}
        kept_fits = tuple(
            KeptFit(schema_from_json(fit["input_schema"]), frozenset(map(_key_from_json, fit["statistics"])))
            for fit in document.get("kept_fits", ())
        )
        schema = schema_from_json(document["input_schema"])
        # A file may lack the trial of a Filter's function. This plan adds it to `types`, so none refuses it later.
        given = Given({column.name: placeholder(column) for column in schema}, is_saved=True)
        plan = Plan(graph, given, results, types)
        if pending := plan.passes():
            missing = pending[0][0].key
            raise ValueError(f"it lacks the {missing.kind} of {', '.join(missing.columns)}")
        code = {int(node): digest for node, digest in document.get("code_digests", {}).items()}
        results = _with_key_types(results, plan)
        return FittedGraph(graph, schema, results, types, profile=profile, kept_fits=kept_fits, code=code)


def _with_key_types(results: Mapping[StatisticKey, Fitted], plan: Plan) -> dict[StatisticKey, Fitted]:
    """Have keys that are times read in their fitted unit. Parquet stores seconds as milliseconds."""
    typed = dict(results)
    for item in plan.aggregations.values():
        for key in results.keys() & {item.key, item.key.remainder}:
            table = results[key].table
            if table and is_time(item.statistic.dtype):
                typed[key] = replace(results[key], table=with_dtypes(table, {"value": item.statistic.dtype}))
    return typed


def check(folder: Location) -> None:
    """Check a saved workflow by loading it. If that would take the user's code, check only its files."""
    with storage_errors(), damage_in(folder / WORKFLOW):
        document = read_saved(folder)
        if code_in(document["nodes"]):
            _read_table(folder, document["files"])
        else:
            load(folder)


def _read_table(folder: Location, entries: list[dict[str, Any]]) -> Table:
    files = [TableFile(folder / entry["path"], entry["rows"], entry["bytes"], entry["sha256"]) for entry in entries]
    return Table([file.measured() for file in files])


def warn_of_unsaved_code(contents: Contents) -> None:
    """Tell the user how to load a workflow whose functions another program cannot import."""
    if names := contents.document.get("unsaved_code"):
        warn(
            f"The fit is saved, but not the code of {', '.join(names)}, which another program cannot import. "
            f"Load it with Workflow.load(path, {functions_argument(names)})."
        )
