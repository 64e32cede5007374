"""`gpu-etl verify`: checking an output against its manifest."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from gpu_etl.clusters.cluster import Cluster
from gpu_etl.clusters.options import ClusterOptions
from gpu_etl.core.errors import DataError, GpuEtlError, WorkflowError
from gpu_etl.core.names import counted
from gpu_etl.core.schema import Schema
from gpu_etl.engines.digest import Digest
from gpu_etl.execution.runner import Runner
from gpu_etl.execution.tasks import Context
from gpu_etl.exports.checking import export_problems, needed_sizes, size_problems
from gpu_etl.exports.output import folder_of
from gpu_etl.saved import folder as saved
from gpu_etl.storage.checks import Examination, file_problem, parquet_batches
from gpu_etl.storage.commit import MANIFEST, WORKFLOW, is_leftover, read_marker
from gpu_etl.storage.failures import storage_errors
from gpu_etl.storage.hive import labels_in
from gpu_etl.storage.location import Location
from gpu_etl.storage.manifest import EXPORT_FORMAT, damage_in, read_export, read_manifest


class _CheckedFile(NamedTuple):
    digest: Digest
    problems: list[str]


def verify_path(path: str | Location, table_sizes: Sequence[int] = ()) -> list[dict[str, Any]]:
    """Check an output folder, or each folder of a job. Gives each one's `path`, `rows` and `problems`."""
    location = Location.of(path)
    if not location.is_folder():
        raise WorkflowError(f"{location} is not a folder. Give the path of an output.")
    with storage_errors():
        if not _is_ours(location) and read_export(location.parent):  # one of a trainer's folders
            location = location.parent
        if (read_marker(location / MANIFEST) or {}).get("format") == EXPORT_FORMAT:
            return [
                _verify(folder, _read_job_workflow(location), table_sizes)
                for folder in (location, location / "workflow")
            ]
        if _is_ours(location):
            return [_verify(location, {}, table_sizes)]
        folders = [child for child in location.children() if child.is_folder() and not child.name.startswith("_")]
        job = _read_job_workflow(location)
        expected = {folder_of(location, name) for name in job.get("outputs", ())}
        parts = {folder for folder in folders if _is_ours(folder) or (folder / "part-00000.parquet").exists()}
        return [_verify(folder, job, table_sizes) for folder in sorted(parts | expected, key=str) or [location]]


def _is_ours(folder: Location) -> bool:
    """Tell whether gpu-etl has written in this folder, or has begun to."""
    return any(child.name in (MANIFEST, WORKFLOW) or is_leftover(child) for child in folder.children())


def _read_job_workflow(out: Location) -> Mapping[str, Any]:
    """Read the document of a job's saved workflow, or give an empty one if it cannot be read."""
    try:
        return saved.read_saved(out / "workflow")
    except GpuEtlError:  # reported when that folder's turn comes
        return {}


def _verify(folder: Location, job: Mapping[str, Any], table_sizes: Sequence[int]) -> dict[str, Any]:
    """Check one folder: a saved workflow, an export or an output. `job` is the workflow document beside it."""
    rows = None
    problems = []
    try:
        if (folder / WORKFLOW).exists():
            saved.check(folder)
        elif (folder / MANIFEST).exists():
            manifest, schema = read_export(folder) or read_manifest(folder)
            check = export_problems if "trainer" in manifest else _output_problems
            with damage_in(folder / MANIFEST):
                rows = sum(split["rows"] for split in manifest.get("splits", {"": manifest}).values())
                problems = list(check(folder, manifest, schema, Runner(Cluster(ClusterOptions(engine="cpu")))))
                if table_sizes:
                    problems += size_problems(needed_sizes(manifest, schema), table_sizes)
            if job.get("job") and manifest.get("job", job["job"]) != job["job"]:
                problems.append("It was written by a different job than the workflow beside it.")
        else:
            problems = [f"It has no {MANIFEST}, so it is unfinished or not an output."]
    except GpuEtlError as error:
        problems = [str(error)]
    return {"path": str(folder), "rows": rows, "problems": problems}


def _output_problems(folder: Location, manifest: Mapping[str, Any], schema: Schema, runner: Runner) -> Iterator[str]:
    """Yield each way in which a folder of Parquet parts differs from its manifest."""
    entries = manifest["files"]
    listed = {entry["path"] for entry in (*entries, *manifest.get("sidecars", ()))}
    yield from filter(None, (file_problem(folder / entry["path"], entry) for entry in manifest.get("sidecars", ())))
    own_folders = {str(inner) for name in listed for inner in PurePosixPath(name).parents}
    for inner in sorted(own_folders):
        for child in (folder if inner == "." else folder / inner).children():
            name = str(PurePosixPath(inner, child.name))
            if name not in listed and name not in own_folders and not child.name.startswith(("_", ".")):
                yield f"{name} is not in the manifest, yet readers of the folder would take it for data."
    work = {number: (folder / entry["path"], entry) for number, entry in enumerate(entries)}
    results = runner.map(
        _check_file, (schema,), work, f"verify {folder.name}", sum(entry["bytes"] for entry in entries)
    )
    for result in results:
        yield from result.problems
    if not any(result.problems for result in results):
        for key, found in sum((result.digest for result in results), Digest()).to_json().items():
            if manifest[key] != found:
                yield f"The manifest's {key} is {manifest[key]}, but the files give {found}."


def _check_file(context: Context, schema: Schema, file: Location, entry: Mapping[str, Any]) -> _CheckedFile:
    """Check one part against its entry in the manifest, and digest its rows. It runs as a task."""
    if problem := file_problem(file, entry):
        return _CheckedFile(Digest(), [problem])
    examination = Examination(file.name, schema)
    try:
        for batch in parquet_batches(file, schema, labels_in(entry["path"].split("/")[:-1])):
            rows = examination.add(batch)
            context.channel.advance(rows, entry["bytes"] * rows // max(1, entry["rows"]))
    except DataError as error:
        return _CheckedFile(Digest(), [str(error)])
    digest = examination.digest
    if digest.rows != entry["rows"]:
        return _CheckedFile(digest, [f"{file.name} has {counted(digest.rows, 'row')}, not {entry['rows']:,}."])
    return _CheckedFile(digest, list(examination.problems.values()))
