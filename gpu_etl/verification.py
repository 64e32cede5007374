"""`gpu-etl verify`: checking an output against its manifest."""

from collections.abc import Iterator, Mapping
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from gpu_etl import saved
from gpu_etl.dtypes import FLOATS
from gpu_etl.engines.arrow_types import column_schema, elements, normalize
from gpu_etl.engines.cpu.parquet import open_parquet
from gpu_etl.engines.digest import Digest
from gpu_etl.errors import GpuEtlError, WorkflowError
from gpu_etl.io.commit import MANIFEST, WORKFLOW, is_leftover
from gpu_etl.io.location import Location, storage_errors
from gpu_etl.io.manifest import damage_in, read_manifest
from gpu_etl.io.part_writer import sha256_of
from gpu_etl.names import counted
from gpu_etl.runtime.cluster_options import ClusterOptions
from gpu_etl.runtime.clusters import Cluster
from gpu_etl.runtime.runner import Runner
from gpu_etl.runtime.stage import Context
from gpu_etl.schema import ColumnSchema, Schema

BATCH_ROWS = 1 << 17


def verify_path(path: str | Location) -> list[dict[str, Any]]:
    """A verdict for an output folder, or for each folder of a job: its `path`, `rows` and `problems`."""
    location = Location.of(path)
    if not location.is_folder():
        raise WorkflowError(f"{location} is not a folder. Give the path of an output.")
    with storage_errors():
        if _is_ours(location):
            return [_verify(location, {})]
        folders = [child for child in location.children() if child.is_folder() and not child.name.startswith("_")]
        job = _job_record(location)
        expected = {location / name for name in job.get("outputs", ())}
        parts = {folder for folder in folders if _is_ours(folder) or (folder / "part-00000.parquet").exists()}
        return [_verify(folder, job) for folder in sorted(parts | expected, key=str) or [location]]


def _is_ours(folder: Location) -> bool:
    return any(child.name in (MANIFEST, WORKFLOW) or is_leftover(child) for child in folder.children())


def _job_record(out: Location) -> Mapping[str, Any]:
    try:
        return saved.read_saved(out / "workflow")
    except GpuEtlError:  # reported when that folder's turn comes
        return {}


def _verify(folder: Location, job: Mapping[str, Any]) -> dict[str, Any]:
    rows, problems = None, []
    try:
        if (folder / WORKFLOW).exists():
            saved.load(folder)
        elif (folder / MANIFEST).exists():
            manifest, schema = read_manifest(folder)
            with damage_in(folder / MANIFEST):
                rows, problems = manifest["rows"], list(_output_problems(folder, manifest, schema))
            if job.get("job") and manifest.get("job", job["job"]) != job["job"]:
                problems.append("It was written by a different job than the workflow beside it.")
        else:
            problems = [f"It has no {MANIFEST}, so it is unfinished or not an output."]
    except GpuEtlError as error:
        problems = [str(error)]
    return {"path": str(folder), "rows": rows, "problems": problems}


def _output_problems(folder: Location, manifest: Mapping[str, Any], schema: Schema) -> Iterator[str]:
    entries, runner = manifest["files"], Runner(Cluster(ClusterOptions(engine="cpu")))
    listed = {entry["path"] for entry in entries}
    for child in folder.children():
        if child.name not in listed and not child.name.startswith(("_", ".")):
            yield f"{child.name} is not in the manifest, yet readers of the folder would take it for data."
    work = {number: (folder / entry["path"], entry) for number, entry in enumerate(entries)}
    results = runner.map(
        _check_file, (schema,), work, f"verify {folder.name}", sum(entry["bytes"] for entry in entries)
    )
    for _, problems in results:
        yield from problems
    if not any(problems for _, problems in results):
        for key, found in sum((digest for digest, _ in results), Digest()).to_json().items():
            if manifest[key] != found:
                yield f"The manifest's {key} is {manifest[key]}, but the files give {found}."


def _check_file(context: Context, schema: Schema, file: Location, entry: Mapping[str, Any]) -> tuple[Digest, list[str]]:
    digest, size = Digest(), file.size()
    if size != entry["bytes"]:
        return digest, [
            f"{file.name} is missing." if size is None else f"{file.name} has {size:,} bytes, not {entry['bytes']:,}."
        ]
    if sha256_of(file) != entry["sha256"]:
        return digest, [f"{file.name} has changed: its checksum differs from the manifest's."]
    problems: dict[str, str] = {}
    with file.open() as stream:
        parquet = open_parquet(stream)
        found = [column_schema(field.name, field.type) for field in parquet.schema_arrow]
        if found != [ColumnSchema(column.name, column.dtype, is_list=column.is_list) for column in schema]:
            return digest, [f"{file.name} does not have the manifest's columns and types."]
        for batch in parquet.iter_batches(BATCH_ROWS, use_threads=False):
            digest += context.engine.digest({name: normalize(batch[name]) for name in schema.column_names}, schema)
            for column in schema:
                if problem := _value_problem(column, elements(batch[column.name])):
                    problems.setdefault(column.name, f"{file.name}: column {column.name} {problem}.")
            context.channel.advance(len(batch), entry["bytes"] * len(batch) // parquet.metadata.num_rows)
    if digest.rows != entry["rows"]:
        return digest, [f"{file.name} has {counted(digest.rows, 'row')}, not {entry['rows']:,}."]
    return digest, list(problems.values())


def _value_problem(column: ColumnSchema, values: pa.Array) -> str | None:
    if column.dtype in FLOATS and pc.all(finite := pc.is_finite(values)).as_py() is False:
        return f"holds {values.filter(pc.invert(finite))[0].as_py()}, which is not finite"
    if column.table_size is not None and len(values):
        for bound in (None,) if values.null_count else pc.min_max(values).as_py().values():
            if bound is None or not 0 <= bound < column.table_size:
                return f"holds the id {'null' if bound is None else bound}, outside its table of {column.table_size:,}"
    return None
