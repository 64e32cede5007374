"""One run of a job: fit, transform, write and commit, from wherever an earlier run got to."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from typing import Any

from gpu_etl.clusters import preflight
from gpu_etl.clusters.cluster import Cluster
from gpu_etl.clusters.termination import signals_deferred
from gpu_etl.config.workflow_file import WorkflowFile
from gpu_etl.core.errors import ClusterError, DataError, GpuEtlError, OutputError
from gpu_etl.core.reporting import collected_warnings, reporter, reporting_to, warn
from gpu_etl.execution import passes
from gpu_etl.execution.checkpoints import MISSING
from gpu_etl.execution.fit import fit
from gpu_etl.execution.reusing import check_kept_ids, without_leaks
from gpu_etl.execution.runner import Runner
from gpu_etl.execution.tables import TableStore
from gpu_etl.execution.update import update
from gpu_etl.execution.watchers import Watcher
from gpu_etl.exports import output
from gpu_etl.exports.writing import WORKFLOW_FOLDER, as_exported, folders_of, write_outputs
from gpu_etl.job import reports
from gpu_etl.job.following import Publishing
from gpu_etl.job.inputs import job_id, open_inputs
from gpu_etl.job.lease import WORK_FOLDER, Lease
from gpu_etl.job.workspace import Workspace, unfinished_job, unfinished_versions
from gpu_etl.plan.fitted import FittedGraph
from gpu_etl.plan.leaks import refuse_unmatched_labels
from gpu_etl.storage.commit import JOURNAL, MANIFEST, REPORT_PAGE, WORKFLOW, Contents, Destination, commit, read_marker
from gpu_etl.storage.files import refuse_changed
from gpu_etl.storage.location import Sizes
from gpu_etl.storage.scratch import Scratch


@dataclass(frozen=True)
class _Staged:
    """A job's whole output, waiting for its commit."""

    work: Workspace
    contents: dict[str, Contents]  # by output folder
    cluster: str  # where it was produced


class Job:
    """A workflow file with its inputs opened and checked. Its `id` is the same whenever its output would be."""

    def __init__(self, file: WorkflowFile) -> None:
        with collected_warnings() as self._first_warnings:
            self.file = file
            self.inputs = open_inputs(file)
        self.id = job_id(file, self.inputs)
        self._files = self.inputs.files
        self._folders = [WORKFLOW_FOLDER, *folders_of(file.output, file.outputs)]

    @classmethod
    def resuming(cls, file: WorkflowFile) -> "Job":
        """Open a job. If an unfinished run of it began on older versions of its tables, it stays on those."""
        if versions := unfinished_versions(file.out):
            with suppress(GpuEtlError):  # they may have been vacuumed since
                pinned = cls(replace(file, versions=versions))
                if pinned.id == unfinished_job(file.out):
                    for table, version in versions.items():
                        reporter().note(f"The job stays on version {version} of {table}, which it began with.")
                    return pinned
        return cls(file)

    def _open_workspace(self) -> Workspace:
        return Workspace(self.file.out, self.file.work_dir, self.id, self._files, self.inputs.versions)

    def _destination(self, name: str, work: Workspace | None = None) -> Destination:
        """Give the output folder of this name. With `work`, its files are staged in that workspace."""
        return output.destination(self.file.out, name, work.staging(name) if work else None)

    def is_done(self) -> bool:
        """Tell whether every output folder was committed by this job, and still has its files at their sizes."""
        sizes = Sizes()
        for destination in map(self._destination, self._folders):
            document = destination.existing() or {}
            if document.get("job") != self.id:
                return False
            for entry in document["files"]:
                if sizes.of(destination.folder / entry["path"]) != entry["bytes"]:
                    return False
        return True

    def check_output(self, overwrite: bool) -> list[str]:
        """Raise if the job may not write its output, and return the names of the folders that it is to retire."""
        out = self.file.out
        if out.exists() and not out.is_folder():
            raise OutputError(f"{out} is a file, and the output is a folder. Choose another path.")
        output.check_layout(out, self._folders)
        output.check_names(out, self.file.output.trainer)
        reports.check_room_for_bad_rows(self.file)
        retired = self._folders_to_retire(overwrite)
        read = {folder.real().path for folder in {found.location.parent for found in self._files}}
        for destination in map(self._destination, [*self._folders, *retired]):
            if destination.folder.real().path in read:
                raise OutputError(f"{destination.folder} holds this job's input, so it cannot be part of its output.")
            earlier = destination.existing()
            if earlier and earlier.get("job") != self.id and not overwrite:
                raise OutputError(
                    f"{out} holds the output of a different job: the workflow or its input files are not the same. "
                    "Pass --overwrite to replace it once the new one is complete, or choose another --output."
                )
            destination.check(overwrite=True, is_partitioned=bool(self.file.output.partition_by))
        for name in retired:
            warn(f"{out / name} goes with the old job: this one has no such input, and other ids.")
        return retired

    def _folders_to_retire(self, overwrite: bool) -> list[str]:
        """Name the folders that an earlier job wrote for inputs that this one lacks. Their ids would be stale."""
        out = self.file.out
        written = (self._destination(WORKFLOW_FOLDER).existing() or {}).get("outputs", ())
        retired = []
        for folder in out.children():
            if folder.name in self._folders or folder.name == WORK_FOLDER or not folder.is_folder():
                continue
            is_old_output = overwrite and folder.name in written and "job" in (read_marker(folder / MANIFEST) or {})
            # A journal shows a commit that was cut short, which may be this job's own.
            if is_old_output or (read_marker(folder / JOURNAL) and (overwrite or unfinished_job(out) == self.id)):
                retired.append(folder.name)
        return retired

    def check_cluster(self, cluster: Cluster) -> None:
        """Raise unless every worker can read the inputs, and shares the output and work folders."""
        if cluster.client is not None:
            cluster._workers()
            preflight.check_inputs(cluster.client, self._files)
            preflight.check_shared(cluster.client, self.file.out / WORK_FOLDER, "the output folder")
            saved = self.file.fitted_from or self.file.reused_from
            if saved and not preflight.all_see(cluster.client, saved / WORKFLOW):
                raise ClusterError(f"The workers cannot all read {saved}. Put it on shared storage.")
            if self.file.work_dir:
                preflight.check_shared(cluster.client, self.file.work_dir, "work_dir")

    def run(
        self, overwrite: bool, run: str, connect: Callable[[], Cluster], is_revived: bool = False
    ) -> dict[str, Any]:
        """Take the lease, produce and commit the output, and return the summary.

        `run` is this attempt's id. `connect` is called only if there is work for a cluster. `is_revived` says that Dask
        has started this run again, after losing its worker.
        """
        out = self.file.out
        if not overwrite and self.is_done():
            reports.check_again(self.file, self.id)
            # A run that was killed just after its commit has left its work behind. Another job's is not ours to clear.
            if not (out / WORK_FOLDER).children() or unfinished_job(out) not in (None, self.id):
                return self.summary("already done", None)
        else:
            self.check_output(overwrite)
        with (
            ExitStack() as until_released,
            Lease(out, run, reporter().note, is_revived) as lease,
            reporting_to(Publishing(reporter(), lease)),
        ):
            lease.check()
            if not overwrite and self.is_done():
                for name in self._folders:
                    self._destination(name).tidy()
                if unfinished_job(out) == self.id:
                    work = self._open_workspace()
                    reports.publish(work.folder, out)
                    work.remove()
                return self.summary("already done", None)
            retired = self.check_output(overwrite)
            staged = self._stage(lease, connect)
            lease.check()
            # The old output is gone once a commit has begun, so a signal lets the job finish.
            until_released.enter_context(signals_deferred())
            self._commit(staged, retired, lease)
        return self.summary("done", staged.cluster)

    def _stage(self, lease: Lease, connect: Callable[[], Cluster]) -> _Staged:
        """Produce every file of the output, unless an earlier run did and got no further than its commit."""
        work = None
        if unfinished_job(self.file.out) == self.id:
            work = self._open_workspace()
        # The checkpoint holds the contents of each folder, and the description of the cluster.
        [ready] = work.checkpoints.load(["commit"], with_files=False) if work else [MISSING]
        can_commit = ready is not MISSING and all(
            self._destination(name, work).can_finish(contents) for name, contents in ready[0].items()
        )
        if not can_commit:
            with connect() as cluster:
                self.check_cluster(cluster)  # before another job's unfinished work is given up for this one
                where = repr(cluster)
                lease.state["cluster"] = where
                work = work or self._open_workspace()
                runner = Runner(cluster, work.checkpoints, work.scratch)
                lease.on_interrupt = runner.interrupt
                lease.state["phase"] = "planning"
                lease.publish()
                try:
                    ready = self._produce(runner, work), where
                except DataError:  # a task may have been the first to notice such a change
                    with suppress(OSError):  # or the storage may be out of reach, which is no reason to start again
                        if self.inputs.versions:
                            lease.check()
                            work.unpin()
                        self._refuse_changed_inputs(work, lease)
                    raise
            self._refuse_changed_inputs(work, lease)
            work.checkpoints.slot("commit").write(ready)
        assert work is not None
        return _Staged(work, *ready)

    def _refuse_changed_inputs(self, work: Workspace, lease: Lease) -> None:
        """Give up the work if an input has changed. Once that was put back, the work would look like this job's."""
        try:
            refuse_changed(self._files)
        except DataError:
            lease.guard()
            work.remove()
            raise

    def _commit(self, staged: _Staged, retired: list[str], lease: Lease) -> None:
        """Move the staged output into place, put the report beside it, and remove the workspace."""
        work = staged.work
        lease.state.update(phase="commit", progress=None, rows=None)
        lease.publish()
        contents = {self._destination(name, work): new for name, new in staged.contents.items()}
        commit(contents, [self._destination(name, work) for name in retired], lease.guard)
        lease.guard()
        reports.publish(work.folder, self.file.out)
        work.remove()

    def _produce(self, runner: Runner, work: Workspace) -> dict[str, Contents]:
        """Fit the workflow, and stage every output and the report. Gives the contents of each output folder."""
        views = self.inputs.views
        for name in self._folders:
            work.staging(name).make_folder()
        for view in (self.inputs.fit_view, *self.inputs.opened.values(), *views.values()):
            passes.job_part_size(view, runner)
        with collected_warnings() as shared_warnings, runner.keeping_decoded():
            first_engine = runner.checkpointed("engine", lambda: runner.engine.name)
            if first_engine != runner.engine.name:
                warn(
                    f"The job began on the {first_engine} engine. Its parts may differ in the last bit of a logarithm."
                )
            self.inputs.prepared.run_steps(runner)
            store = TableStore(Scratch(work.staging(WORKFLOW_FOLDER)), -1)
            if self.file.fitted:
                fitted = update(self.file.fitted, self.inputs.fit_view, runner, self.file.update, store)
            else:
                fitted = self._fit(runner, store)
        options = self.file.output
        out = self.file.out
        fitted_on = () if self.file.fitted else tuple(views[name].name for name in self.file.fit_on)
        watcher = Watcher(self.file.fitted.plan().outputs if self.file.fitted else {}, fitted_on)
        with collected_warnings() as everything:
            everything += dict.fromkeys([*self._first_warnings, *shared_warnings])
            contents = write_outputs(views, fitted, options, out, work.staging, runner, {"job": self.id}, watcher)
            fitted = replace(fitted, profile=watcher.baseline or fitted.profile)
            reports.stage(self.file, self.inputs, fitted, watcher, runner, everything, self.id, work.folder)
        for name in self._folders[1:]:
            if options.merlin_schema:
                from gpu_etl.nvtabular.folder import with_schema_files  # its package is slow to import

                contents[name] = with_schema_files(contents[name], work.staging(name))
            manifest, parts = contents[name]
            warnings = list(dict.fromkeys([*shared_warnings, *manifest["warnings"]]))
            contents[name] = Contents({**manifest, "warnings": warnings}, parts)
        return contents

    def _fit(self, runner: Runner, store: TableStore) -> FittedGraph:
        """Fit the file's graph, but for what is kept of the workflow that it reuses."""
        file = self.file
        view = self.inputs.fit_view
        kept = self.inputs.kept
        if file.reused:
            kept = without_leaks(kept, file.reused, file.graph, view, runner)
        fitted = fit(file.graph, view, runner, store, profiled=False, kept=kept)
        if file.reused:
            check_kept_ids(file.reused, as_exported(fitted, file.output))
        if file.checks.min_match_rate is None:
            counts = {key: result.totals for key, result in fitted.results.items()}
            refuse_unmatched_labels(fitted.plan(), counts, view.name, self.inputs.labels)
        return fitted

    def summary(self, status: str, cluster: str | None) -> dict[str, Any]:
        """Describe the committed output, from its manifests."""
        manifests = {name: self._destination(name).existing() or {} for name in self._folders[1:]}
        first = next(iter(manifests.values()))
        return {
            "status": status,
            "output": str(self.file.out),
            "format": self.file.output.format,
            "workflow": str(self.file.out / WORKFLOW_FOLDER),
            "report": str(self.file.out / REPORT_PAGE) if (self.file.out / REPORT_PAGE).exists() else None,
            "engine": first["engine"],
            "engine_reason": first.get("engine_reason"),
            "cluster": cluster,
            "outputs": output.summary_of(self.file.out, manifests),
        }
