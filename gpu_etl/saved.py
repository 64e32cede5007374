"""The saved workflow: `workflow.json`, and a Parquet file for each table. docs/formats.md describes it."""

import hashlib
import re
from collections.abc import Mapping
from dataclasses import fields
from fractions import Fraction
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from gpu_etl.engines import host_engine
from gpu_etl.engines.arrow_types import column_schema
from gpu_etl.engines.base import Frame, concat_frames, slice_frame
from gpu_etl.errors import DataError, WorkflowError
from gpu_etl.graph import Node, in_order
from gpu_etl.io.commit import WORKFLOW, Destination
from gpu_etl.io.location import Location, storage_errors
from gpu_etl.io.manifest import damage_in, header, read_document
from gpu_etl.io.part_writer import Part, PartWriter
from gpu_etl.ops.registry import OPERATORS, key_of, make_operator
from gpu_etl.plan.binding import Plan, StatisticKey, schema_of
from gpu_etl.plan.fitted import FittedGraph
from gpu_etl.runtime.runner import Context, Runner
from gpu_etl.schema import Schema, schema_from_json, schema_to_json
from gpu_etl.stats.base import Fitted, Table, Totals

FORMAT = "gpu-etl workflow"
FORMAT_VERSION = 1
ROW_GROUP = 1_000_000


def save(fitted: FittedGraph, destination: Destination, runner: Runner, details: Mapping[str, Any]) -> None:
    """Prepare the destination for its commit."""
    plan = fitted.plan() if fitted.input_schema else None
    nodes = graph_to_json(fitted.graph, plan)
    tables = {key: result.table for key, result in fitted.results.items() if result.table}
    graph, count = runner.graph(), min(len(tables), 4 * runner.resources.threads)
    by_size = sorted(tables.items(), key=lambda item: -item[1].rows)
    tasks = [graph.add(_write_tables, by_size[n::count], destination.staging) for n in range(count)]
    written = runner.run(graph, tasks, "save workflow", sum(table.rows for table in tables.values()))
    parts: dict[StatisticKey, Part] = dict(pair for pairs in written for pair in pairs)
    names = {key: _file_name(number, key) for number, key in enumerate(tables)}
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
                "table": [names[key]] if key in names else None,
            }
            for key, result in fitted.results.items()
        ],
        "files": [parts[key].to_json(name) for key, name in names.items()],
    }
    destination.prepare(document, [parts[key].staged for key in names])


def _file_name(number: int, key: StatisticKey) -> str:
    """The number keeps names apart on any file system; the columns are there for people."""
    return f"{key.kind}-{number:03d}-{re.sub('[^A-Za-z0-9]+', '_', '_'.join(key.columns))[:60]}.parquet"


def _write_tables(context: Context, tables: list[tuple[Any, Table]], staging: Location) -> list[tuple[Any, Part]]:
    parts = []
    for key, table in tables:
        columns = table.columns()
        schema = Schema(column_schema(name, column.type) for name, column in columns.items())
        with PartWriter(host_engine(), staging, schema) as writer:
            for start in range(0, table.rows, ROW_GROUP):
                rows = slice_frame(columns, start, start + ROW_GROUP)
                writer.write({name: host_engine().from_arrow(column) for name, column in rows.items()})
            parts.append((key, writer.finish()))
        context.channel.advance(table.rows, table.rows)
    return parts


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
    frames: list[Frame] = []
    for entry in entries:
        location = folder / entry["path"]
        with location.open() as file:
            data = file.read()
        if hashlib.sha256(data).hexdigest() != entry["sha256"]:
            raise DataError(f"{location} is not the file that was saved: its checksum differs. Restore it from a copy.")
        table = pq.ParquetFile(pa.BufferReader(data), binary_type=pa.large_binary()).read()
        frames.append({name: host_engine().from_arrow(table[name]) for name in table.column_names})
    return Table(sum(entry["rows"] for entry in entries), concat_frames(host_engine(), frames))
