"""`gpu-etl inspect`: what a path holds."""

from typing import Any

from gpu_etl.core.dtypes import is_supported
from gpu_etl.core.schema import Schema, schema_to_json
from gpu_etl.execution.sinks.frames import head
from gpu_etl.exports.checking import needed_sizes
from gpu_etl.exports.formats import TRAINERS
from gpu_etl.ops.graph import Node
from gpu_etl.plan.fitted import FittedGraph
from gpu_etl.plan.view import View
from gpu_etl.saved import folder as saved
from gpu_etl.saved.graph import outline
from gpu_etl.sources.opening import open_source
from gpu_etl.sources.read_options import ReadOptions
from gpu_etl.sources.text.source import TextSource
from gpu_etl.stats.moments import mean_and_std
from gpu_etl.storage.array_survey import survey_arrays
from gpu_etl.storage.commit import MANIFEST, WORKFLOW, read_marker
from gpu_etl.storage.failures import storage_errors
from gpu_etl.storage.files import list_files
from gpu_etl.storage.location import Location
from gpu_etl.storage.manifest import damage_in, read_export, read_manifest

SAMPLE_ROWS = 10_000


def inspect_path(path: str | Location) -> list[dict[str, Any]]:
    """Describe what a path holds. A job's folder gives a description for each output, and one for its workflow."""
    location = Location.of(path)
    with storage_errors():
        if location.name in (MANIFEST, WORKFLOW):
            location = location.parent
        found = [_describe_written(location)] if location.is_folder() else []
        if found and found[0] and found[0]["kind"] == "export":
            found.append(_describe_written(location / "workflow"))
        if not any(found):
            found = [_describe_written(child) for child in location.children() if child.is_folder()]
        return list(filter(None, found)) or _describe_arrays(location) or [_describe_data(location)]


def _describe_written(folder: Location) -> dict[str, Any] | None:
    """Describe a folder that gpu-etl wrote, or give None for any other."""
    if (folder / MANIFEST).exists():
        export = read_export(folder)
        return _describe_export(folder, export.document, export.schema) if export else _describe_output(folder)
    return _describe_workflow(folder) if read_marker(folder / WORKFLOW) else None


def _describe_output(folder: Location) -> dict[str, Any]:
    """Describe a folder of Parquet parts, from its manifest."""
    manifest, schema = read_manifest(folder)
    with damage_in(folder / MANIFEST):
        return {
            "kind": "output",
            "path": str(folder),
            **{key: manifest[key] for key in ("rows", "fingerprint", "order_digest", "shuffle", "engine", "warnings")},
            "engine_reason": manifest.get("engine_reason"),
            "files": len(manifest["files"]),
            "bytes": sum(entry["bytes"] for entry in manifest["files"]),
            "columns": schema_to_json(schema),
        }


def _describe_export(folder: Location, manifest: dict[str, Any], schema: Schema) -> dict[str, Any]:
    """Describe a folder in a trainer's format, from its manifest."""
    with damage_in(folder / MANIFEST):
        return {
            "kind": "export",
            "path": str(folder),
            **{key: manifest[key] for key in ("trainer", "splits", "shuffle", "engine", "engine_reason", "warnings")},
            "files": len(manifest["files"]),
            "bytes": sum(entry["bytes"] for entry in manifest["files"]),
            "table_sizes": needed_sizes(manifest, schema),
            "flags": TRAINERS[manifest["trainer"]].flags(manifest, folder.full_name),
            "columns": schema_to_json(schema),
        }


def _describe_arrays(location: Location) -> list[dict[str, Any]]:
    """Describe each NumPy file at or under a path."""
    files = [file.location for file in list_files([location]) if file.name.endswith((".npy", ".npz"))]
    return [{"kind": "arrays", "path": str(file), "arrays": survey_arrays(file)} for file in files]


def _describe_workflow(folder: Location) -> dict[str, Any]:
    """Describe a saved workflow: its graph, its columns and the main figures of its statistics."""
    document = saved.read_saved(folder)
    with damage_in(folder / WORKFLOW):
        rows = {entry["path"]: entry["rows"] for entry in document["files"]}
        statistics = []
        for item in document["statistics"]:
            if item["kind"].startswith(("content", "matches")):  # these serve only the checks for leaks
                continue
            totals = saved.totals_from_json(item["totals"])
            figures: dict[str, Any] = {name: totals[name] for name in ("values", "nulls", "distinct") if name in totals}
            if item["table"] and item["kind"].startswith("vocabulary"):
                figures["kept"] = sum(rows[name] for name in item["table"])
            if item["kind"] == "moments":
                figures["mean"], figures["std"] = mean_and_std(totals)
            statistics.append({"kind": item["kind"], "columns": item["columns"], **figures})
        return {
            "kind": "workflow",
            "path": str(folder),
            "graph": outline(document["nodes"]),
            "inputs": document["input_schema"] or [],
            "columns": document["output_schema"] or [],
            "statistics": statistics,
        }


def _describe_data(location: Location) -> dict[str, Any]:
    """Describe input data, from its headers and its first rows."""
    source = open_source(location, ReadOptions())
    readable = [column.name for column in source.schema if is_supported(column.dtype)]
    readable = [name for name in readable if name not in source.map_fields]
    # Groups take the names as they are, though one may look like a range.
    chosen = Node("columns", groups=tuple((name,) for name in readable))
    sample = head(View(source, transforms=(FittedGraph(chosen),)), SAMPLE_ROWS) if readable else None
    columns = schema_to_json(source.schema)
    for column in columns:
        if sample and column["name"] in readable:
            values = sample[column["name"]]
            column["null_share"] = values.null_count / len(values)
            column["example"] = str(values.drop_null()[0].as_py()) if values.null_count < len(values) else None
    counts = [partition.rows for partition in source.cut(2**62)]
    sample_rows = len(sample or ())
    description = {
        "kind": "data",
        "path": str(location),
        "format": source.format,
        "files": len(source.files),
        "bytes": sum(file.size for file in source.files),
        "rows": None if None in counts else sum(filter(None, counts)),
        "sample_rows": sample_rows,
        "columns": columns,
    }
    if isinstance(source, TextSource) and source.texts:
        first = source.texts[0]
        description |= {
            "separator": first.recoding.separator or first.dialect.separator,
            "encoding": first.recoding.encoding,
            "header": first.header_lines > 0,
            "compression": first.codec,
        }
        if first.is_json:
            description |= {"format": "jsonl", "separator": None, "header": False}
        description["rows"] = sample_rows if sample_rows < SAMPLE_ROWS else None
    return description
