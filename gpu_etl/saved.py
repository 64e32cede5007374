"""The saved workflow: `workflow.json`, and a Parquet file for each table. docs/formats.md describes it."""

import re
from collections.abc import Mapping
from dataclasses import fields
from fractions import Fraction
from typing import Any

from gpu_etl.errors import WorkflowError
from gpu_etl.graph import Node, in_order
from gpu_etl.io.commit import WORKFLOW, Contents
from gpu_etl.io.location import Location, storage_errors
from gpu_etl.io.manifest import damage_in, header, read_document
from gpu_etl.io.table_file import TableFile, write_chunk
from gpu_etl.ops.registry import OPERATORS, key_of, make_operator
from gpu_etl.plan.binding import Plan, StatisticKey, schema_of
from gpu_etl.plan.fitted import FittedGraph
from gpu_etl.runtime.runner import Runner
from gpu_etl.runtime.stage import Context
from gpu_etl.schema import schema_from_json, schema_to_json
from gpu_etl.stats.base import Fitted, Totals
from gpu_etl.stats.table import Chunk, Table

FORMAT = "gpu-etl workflow"
FORMAT_VERSION = 1


def save(fitted: FittedGraph, staging: Location, runner: Runner, details: Mapping[str, Any]) -> Contents:
    """Write into the staging folder the chunks that are not there yet, and describe the workflow."""
    plan = fitted.plan() if fitted.input_schema else None
    nodes = graph_to_json(fitted.graph, plan)
    tables = {key: result.table for key, result in fitted.results.items() if result.table}
    names = {key: _file_names(number, key, len(tables[key].chunks)) for number, key in enumerate(tables)}
    chunks: dict[str, Any] = {
        n: c for key, table in tables.items() for n, c in zip(names[key], table.chunks, strict=True)
    }
    work = {n: (n, c) for n, c in chunks.items() if not (isinstance(c, TableFile) and c.location.parent == staging)}
    weight = sum(chunk.rows for _, chunk in work.values())
    chunks |= runner.map(_write_chunk, (staging,), work, "save workflow", weight, recorded=False)
    document = {
        **header(FORMAT, FORMAT_VERSION),
        **details,
        "nodes": nodes,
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


def graph_to_json(graph: Node, plan: Plan | None) -> list[dict[str, Any]]:
    numbers = {node: number for number, node in enumerate(in_order(graph))}
    documents = []
    for node in numbers:
        document: dict[str, Any] = {"kind": node.kind, "parents": [numbers[parent] for parent in node.parents]}
        if node.kind == "apply":
            op = node.op.savable(list(plan.columns(node.parents[0]))) if plan else node.op
            options = {field.name: getattr(op, field.name) for field in fields(op)}
            if type(op) not in OPERATORS.values():
                raise WorkflowError(f"{type(op).__name__} is not one of gpu_etl.ops, so it cannot be saved.")
            if any(map(callable, options.values())):
                raise WorkflowError(f"{type(op).__name__} holds a function. Fit the workflow before saving it.")
            document |= {"op": key_of(type(op)), "options": options}
        elif node.kind != "join":
            document["columns"] = [group[0] if len(group) == 1 else list(group) for group in node.groups]
        documents.append(document)
    return documents


def graph_from_json(documents: list[dict[str, Any]]) -> Node:
    nodes: list[Node] = []
    for node in documents:
        groups = tuple((group,) if isinstance(group, str) else tuple(group) for group in node.get("columns", ()))
        op = make_operator(node["op"], node["options"]) if node["kind"] == "apply" else None
        nodes.append(Node(node["kind"], tuple(nodes[parent] for parent in node["parents"]), groups, op))
    return nodes[-1]


def totals_from_json(totals: Mapping[str, int | str]) -> Totals:
    return {name: Fraction(value) if isinstance(value, str) else value for name, value in totals.items()}


def read_saved(folder: Location) -> dict[str, Any]:
    if not (folder / WORKFLOW).exists():
        nested = folder / "workflow"
        hint = f" Did you mean {nested}?" if (nested / WORKFLOW).exists() else ""
        raise WorkflowError(f"{folder} is not a saved workflow: it has no {WORKFLOW}.{hint}")
    return read_document(folder / WORKFLOW, FORMAT, FORMAT_VERSION)


def load(folder: Location) -> FittedGraph:
    with storage_errors(), damage_in(folder / WORKFLOW):
        document = read_saved(folder)
        graph = graph_from_json(document["nodes"])
        if document["input_schema"] is None:
            return FittedGraph(graph)
        files = {entry["path"]: entry for entry in document["files"]}
        results = {
            StatisticKey(item["node"], item["kind"], tuple(item["columns"])): Fitted(
                totals_from_json(item["totals"]),
                item["table"] and _read_table(folder, [files[name] for name in item["table"]]),
            )
            for item in document["statistics"]
        }
        fitted = FittedGraph(graph, schema_from_json(document["input_schema"]), results)
        if passes := fitted.plan().passes():
            raise ValueError(f"it lacks the {passes[0][0].key.kind} of {', '.join(passes[0][0].key.columns)}")
        return fitted


def _read_table(folder: Location, entries: list[dict[str, Any]]) -> Table:
    return Table([TableFile(folder / e["path"], e["rows"], e["bytes"], e["sha256"]).measured() for e in entries])
