"""Following and stopping a job from another process, through its output folder."""

import os
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import Any

from gpu_etl.core.errors import ClusterError, WorkflowError
from gpu_etl.core.reporting import Advance, Reporter
from gpu_etl.exports.output import folder_of
from gpu_etl.exports.writing import WORKFLOW_FOLDER
from gpu_etl.job import lease
from gpu_etl.storage.commit import MANIFEST, WORKFLOW, read_marker
from gpu_etl.storage.failures import storage_errors
from gpu_etl.storage.location import Location

CANCEL_SECONDS = 120
MOST_WARNINGS = 5
_KEYS = "state", "phase", "progress", "rows", "error", "cluster", "host", "pid"


def status(output: str | os.PathLike[str], *, storage_options: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Tell how the job that writes to this folder is doing. docs/jobs.md lists the keys."""
    out = Location.of(output, storage_options)
    with storage_errors():
        seen = lease.probe_latest(out, trusting=True)
        state = seen.state if seen else _read_committed_state(out)
    times = {key: state.get(key) and _timestamp(state[key]) for key in ("started", "updated")}
    return {
        "output": str(out),
        **{key: state.get(key) for key in _KEYS},
        **times,
        "warnings": state.get("warnings", []),
    }


def cancel(output: str | os.PathLike[str], *, storage_options: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Stop the job, wait until it has stopped, and return its status. What it finished is kept for a resume."""
    out = Location.of(output, storage_options)
    deadline = time.monotonic() + CANCEL_SECONDS
    with storage_errors():
        seen = lease.latest(out)
        if seen and seen.state.get("state") == "running":  # even if it is dead: Dask may be about to start it again
            lease.request_cancel(out, seen.state["run"])
    while (found := status(output, storage_options=storage_options))["state"] == "running":
        if time.monotonic() > deadline:
            raise ClusterError(f"The job has been asked to stop, but is still running after {CANCEL_SECONDS} s.")
        time.sleep(lease.BEAT_SECONDS / 8)
    return found


def _read_committed_state(out: Location) -> dict[str, Any]:
    """Work out the state of a job that has left no lease, from what it has committed."""
    workflow = read_marker(out / WORKFLOW_FOLDER / WORKFLOW) or {}
    manifests = [read_marker(folder_of(out, name) / MANIFEST) or {} for name in workflow.get("outputs", ())]
    if not manifests:
        hint = f" Did you mean {out.parent}?" if (out / MANIFEST).exists() or (out / WORKFLOW).exists() else ""
        raise WorkflowError(f"No job has run in {out}. Give the folder that `output.path` names.{hint}")
    if any(manifest.get("job") != workflow.get("job") or not manifest for manifest in manifests):
        return {"state": "failed", "error": "An output of the job is missing or has been replaced. Run the job again."}
    warnings = list(dict.fromkeys(message for manifest in manifests for message in manifest["warnings"]))
    rows = sum(split["rows"] for manifest in manifests for split in manifest.get("splits", {"": manifest}).values())
    return {"state": "done", "progress": 1.0, "rows": rows, "warnings": warnings}


def _timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="seconds")


class Publishing(Reporter):
    """A Reporter that passes everything on to another, and copies progress and warnings into the lease's state."""

    def __init__(self, inner: Reporter, held: lease.Lease) -> None:
        self._inner = inner
        self._lease = held
        self._state = held.state
        self.notified = inner.notified

    def check(self) -> None:
        if self._lease.interruption:
            raise self._lease.interruption

    @contextmanager
    def phase(self, title: str, estimated_bytes: int) -> Iterator[Advance]:
        state = self._state
        rows_done = 0
        bytes_done = 0
        state.update(phase=title, progress=0.0, rows=0)
        with self._inner.phase(title, estimated_bytes) as pass_on:

            def advance(rows: int, nbytes: int) -> None:
                nonlocal rows_done, bytes_done
                rows_done += rows
                bytes_done += nbytes
                state.update(rows=rows_done, progress=round(min(1, bytes_done / max(1, estimated_bytes)), 4))
                pass_on(rows, nbytes)

            yield advance

    def note(self, message: str) -> None:
        self._inner.note(message)

    def notify(self, message: str) -> None:
        self._inner.notify(message)

    def warn(self, message: str) -> None:
        self._state["warnings"] = [*self._state.get("warnings", ()), message[:300]][:MOST_WARNINGS]
        self._inner.warn(message)

    def compiling(self) -> None:
        self._inner.compiling()
