"""Where a job keeps its unfinished work, and how a later run knows whether that work is its own.

    out/_work/job.json              which job the rest belongs to
    out/_work/gpu-etl-TOKEN/        checkpoints, and the staged files of each output folder
    WORK_DIR/gpu-etl-TOKEN/scratch  WORK_DIR is `_work`, unless the job names another

Each fresh start has a new token, so that nothing a stray task of an older run writes can be taken for new work.
"""

import uuid
from collections.abc import Mapping, Sequence

from gpu_etl.core.reporting import reporter, warn
from gpu_etl.execution.checkpoints import Checkpoints, digest_of
from gpu_etl.job.lease import WORK_FOLDER
from gpu_etl.storage.commit import read_marker
from gpu_etl.storage.files import InputFile
from gpu_etl.storage.location import Location
from gpu_etl.storage.scratch import SCRATCH_FOLDER, Scratch
from gpu_etl.version import __version__


def unfinished_job(out: Location) -> str | None:
    """Give the id of the job whose unfinished work is in this output folder, if there is any."""
    return (read_marker(out / WORK_FOLDER / "job.json") or {}).get("job")


def unfinished_versions(out: Location) -> dict[str, int]:
    """Give the versions of the tables that the unfinished job in this output folder began with."""
    return (read_marker(out / WORK_FOLDER / "job.json") or {}).get("versions") or {}


class Workspace:
    """A job's checkpoints, staged files and scratch space. Only the holder of the lease may make one.

    Making it takes over an earlier run's work if that was of the same job and version, and else discards it.
    """

    def __init__(
        self,
        out: Location,
        work_dir: Location | None,
        job: str,
        inputs: Sequence[InputFile],
        versions: Mapping[str, int],
    ) -> None:
        self._root = out / WORK_FOLDER
        self._work_dir = work_dir or self._root
        self._file = self._root / "job.json"
        earlier = read_marker(self._file) or {}
        identity = {"job": job, "version": __version__}
        is_ours = earlier.items() >= identity.items() and SCRATCH_FOLDER.fullmatch(str(earlier.get("folder")))
        self._name = earlier["folder"] if is_ours else f"gpu-etl-{uuid.uuid4().hex}"
        if is_ours:
            reporter().note(f"Resuming the job in {out}.")
        elif earlier:
            self._discard(earlier, job)
        if earlier.get("work_dir") not in (None, work_dir and work_dir.path):
            warn(f"work_dir has changed. You may delete {earlier['work_dir']}/{earlier['folder']}.")
        where = {"folder": self._name, "work_dir": work_dir and work_dir.path}
        self._file.write_json({"format": "gpu-etl work", **identity, **where, "versions": dict(versions)})
        self.folder = self._root / self._name
        self.scratch = Scratch(self._work_dir / self._name / "scratch")
        self.checkpoints = Checkpoints(self.folder / "records", [self.scratch.folder, self.folder], inputs)

    def unpin(self) -> None:
        """Let the next run read the latest versions of the tables, in which the data may have been corrected."""
        self._file.write_json({**self._file.read_json(), "versions": {}})

    def staging(self, name: str) -> Location:
        """Give the staging folder of one output. Its name tells this workspace's unfinished commit from any other."""
        return self.folder / f"{self._name[-12:]}-{digest_of(name)[:12]}"

    def _discard(self, earlier: dict[str, str], job: str) -> None:
        """Remove the work that an earlier job.json describes, with a warning if it had any checkpoints."""
        name = str(earlier.get("folder"))
        if not SCRATCH_FOLDER.fullmatch(name):
            return
        if (self._root / name / "records").children():
            cause = "gpu-etl's version has" if earlier.get("job") == job else "The workflow or its input files have"
            warn(f"{cause} changed since the unfinished run in {self._root.parent}. Starting again from the beginning.")
        for folder in (self._work_dir / name, self._root / name):
            Scratch(folder).clear()

    def remove(self) -> None:
        """Remove this work, and any that older runs have left in the output folder."""
        strays = [child for child in self._root.children() if SCRATCH_FOLDER.fullmatch(child.name)]
        for folder in (self._work_dir / self._name, *strays):
            Scratch(folder).clear()
        self._file.remove()
