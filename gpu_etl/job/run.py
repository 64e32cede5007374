"""Running a workflow file."""

import os
import time
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from gpu_etl import saved
from gpu_etl.config.workflow_file import WORKFLOW_FOLDER, WorkflowFile, read_workflow_file
from gpu_etl.errors import OutputError
from gpu_etl.io.commit import JOURNAL, MANIFEST, WORKFLOW, Destination, commit, read_marker
from gpu_etl.io.location import storage_errors
from gpu_etl.io.scratch import remove_leftovers
from gpu_etl.job.dry_run import describe_plan
from gpu_etl.job.inputs import Inputs, job_id, open_inputs
from gpu_etl.runtime import clusters
from gpu_etl.runtime.fit import fit
from gpu_etl.runtime.reporting import collected_warnings, warn
from gpu_etl.runtime.runner import Runner
from gpu_etl.runtime.write import write

WORK_FOLDER = "_work"


def submit(
    file: str | os.PathLike[str],
    *,
    scheduler: str | None = None,
    engine: str | None = None,
    workers: int | None = None,
    memory_limit: int | float | str | None = None,
    output: str | os.PathLike[str] | None = None,
    variables: Mapping[str, object] | None = None,
    overwrite: bool = False,
    dry_run: bool = False,
) -> dict[str, Any]:
    """Fit, transform and write as the workflow file says. The arguments are the flags of `gpu-etl submit`.

    Returns the summary that `--json` prints; docs/cli.md lists its keys.
    """
    started = time.monotonic()
    with collected_warnings() as warnings, storage_errors():
        config = read_workflow_file(file, {name: str(value) for name, value in (variables or {}).items()}, output)
        flags: dict[str, Any] = {
            "scheduler": scheduler,
            "engine": engine,
            "workers": workers,
            "memory_limit": memory_limit,
        }
        shape = replace(config.cluster, **{name: value for name, value in flags.items() if value is not None})
        job = _Job(replace(config, cluster=shape), open_inputs(config))
        summary = job.dry_run(overwrite) if dry_run else job.run(overwrite)
    return {**summary, "warnings": warnings, "seconds": round(time.monotonic() - started, 2)}


class _Job:
    def __init__(self, file: WorkflowFile, inputs: Inputs) -> None:
        self._file, self._inputs, self._id = file, inputs, job_id(file, inputs)
        self._workflow = Destination(file.out / WORKFLOW_FOLDER, WORKFLOW)
        self._outputs = {name: Destination(file.out / name, MANIFEST) for name in inputs.views}
        self._destinations = [self._workflow, *self._outputs.values()]

    def dry_run(self, overwrite: bool) -> dict[str, Any]:
        try:
            self._check_output(overwrite)
        except OutputError as error:
            warn(f"The job would be refused. {error}")
        return {"status": "planned", "output": str(self._file.out), "plan": describe_plan(self._file, self._inputs)}

    def run(self, overwrite: bool) -> dict[str, Any]:
        file = self._file
        if not overwrite and all(map(self._is_done, self._destinations)):
            manifests = {name: destination.existing() or {} for name, destination in self._outputs.items()}
            return self._summary("already done", manifests, None)
        retired = self._check_output(overwrite)
        default_work_dir = file.out / WORK_FOLDER
        with ExitStack() as stack:
            for destination in [*self._destinations, *retired]:
                stack.enter_context(destination)
            stack.callback(default_work_dir.remove_if_empty)
            cluster = stack.enter_context(clusters.start(file.cluster, file.work_dir or default_work_dir))
            runner = Runner(cluster)
            stack.callback(runner.close)
            summary = self._summary("done", self._fit_and_write(runner), repr(cluster))
            commit(self._destinations, retired)
        remove_leftovers(default_work_dir)
        return summary

    def _fit_and_write(self, runner: Runner) -> dict[str, Any]:
        fitted = fit(self._file.graph, self._inputs.fit_view, runner)
        saved.save(fitted, self._workflow, runner, {"job": self._id, "outputs": list(self._outputs)})
        manifests = {}
        for name, view in self._inputs.views.items():
            view = replace(view, transforms=(fitted,))
            present = view.columns()  # a target may be absent
            options = self._file.output
            options = replace(options, dtypes={c: dtype for c, dtype in options.dtypes.items() if c in present})
            manifests[name] = write(view, self._outputs[name], options, runner, {"job": self._id})
        return manifests

    def _is_done(self, destination: Destination) -> bool:
        document = destination.existing()
        return (
            document is not None
            and document.get("job") == self._id
            and all((destination.folder / entry["path"]).size() == entry["bytes"] for entry in document["files"])
        )

    def _check_output(self, overwrite: bool) -> list[Destination]:
        """Returns the folders that an earlier job wrote for inputs that this one lacks: their ids would be stale."""
        out = self._file.out
        if out.exists() and not out.is_folder():
            raise OutputError(f"{out} is a file, and the output is a folder. Choose another path.")
        written = (self._workflow.existing() or {}).get("outputs", ())
        retired = [
            Destination(folder, MANIFEST)
            for folder in (out.children() if overwrite else ())
            if folder.name not in self._outputs and folder != self._workflow.folder and folder.is_folder()
            if (folder.name in written and "job" in (read_marker(folder / MANIFEST) or {}))
            or read_marker(folder / JOURNAL)
        ]
        read = {f.location.parent.path: f for view in self._inputs.views.values() for f in view.source.files}
        for destination in [*self._destinations, *retired]:
            if destination.folder.path in read:
                raise OutputError(f"{destination.folder} holds this job's input, so it cannot be part of its output.")
            earlier = destination.existing()
            if earlier and earlier.get("job") != self._id and not overwrite:
                raise OutputError(
                    f"{out} holds the output of a different job: the workflow or its input files are not the same. "
                    "Pass --overwrite to replace it once the new one is complete, or choose another --output."
                )
            destination.check(overwrite=True)
        for destination in retired:
            warn(f"{destination.folder} goes with the old job: this one has no such input, and other ids.")
        return retired

    def _summary(self, status: str, manifests: Mapping[str, Any], cluster: str | None) -> dict[str, Any]:
        outputs = {
            name: {
                "path": str(self._outputs[name].folder),
                **{key: manifest[key] for key in ("rows", "fingerprint", "order_digest", "table_sizes")},
                "files": len(manifest["files"]),
                "bytes": sum(entry["bytes"] for entry in manifest["files"]),
            }
            for name, manifest in manifests.items()
        }
        return {
            "status": status,
            "output": str(self._file.out),
            "workflow": str(self._workflow.folder),
            "engine": next(iter(manifests.values()))["engine"],
            "engine_reason": next(iter(manifests.values())).get("engine_reason"),
            "cluster": cluster,
            "outputs": outputs,
        }
