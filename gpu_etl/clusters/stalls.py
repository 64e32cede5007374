"""Noticing that a cluster will never finish its tasks. Dask itself would wait for ever."""

import time
from collections.abc import Mapping
from typing import Any

from gpu_etl.clusters import preflight
from gpu_etl.clusters.cluster import REPLACE_SECONDS
from gpu_etl.core.errors import ClusterError
from gpu_etl.core.reporting import reporter
from gpu_etl.core.sizes import format_size

PAUSED_SECONDS = 30
ANSWER_SECONDS = 2.0


class StallWatch:
    """Watches a cluster while tasks are waiting, and raises once it has stood still too long."""

    def __init__(self, client: Any) -> None:
        self._client = client
        self._deserted_since: float | None = None
        self._paused_since: float | None = None

    def note_progress(self) -> None:
        """Start the clocks again, because a task has finished."""
        self._deserted_since = None
        self._paused_since = None

    def check(self) -> None:
        """Ask the scheduler about its workers, and raise if they have been gone or paused too long."""
        try:
            scheduler = preflight.bounded(
                self._client, lambda: self._client.scheduler.identity(n_workers=-1), ANSWER_SECONDS
            )
        except OSError:  # a scheduler may be slow to answer while it takes in a graph
            return
        self._check_deserted(scheduler["workers"])
        self._check_paused(scheduler["workers"])

    def _check_deserted(self, workers: Mapping[str, Any]) -> None:
        """Raise if the cluster has had no workers for REPLACE_SECONDS."""
        if workers:
            self._deserted_since = None
        elif self._deserted_since is None:
            self._deserted_since = time.monotonic()
            reporter().note(f"The cluster has no workers left. Waiting {REPLACE_SECONDS} s for new ones.")
        elif time.monotonic() - self._deserted_since > REPLACE_SECONDS:
            raise ClusterError("The cluster lost all its workers. Once it has some, the same command resumes.")

    def _check_paused(self, workers: Mapping[str, Any]) -> None:
        """Raise if a worker is paused, and no task has run for PAUSED_SECONDS.

        A paused worker starts no task until its memory falls, and with no task running, nothing makes it fall.
        Other workers that are idle do not help: the tasks that are left wait on the paused one.
        """
        paused = [address for address, worker in workers.items() if worker["status"] == "paused"]
        is_working = any(worker["metrics"].get("task_counts", {}).get("executing") for worker in workers.values())
        if is_working or not paused:
            self._paused_since = None
        elif self._paused_since is None:
            self._paused_since = time.monotonic()
        elif time.monotonic() - self._paused_since > PAUSED_SECONDS:
            worker = workers[paused[0]]
            raise ClusterError(
                f"Dask has paused {len(paused)} of {len(workers)} workers for lack of memory, and no task has run for "
                f"{PAUSED_SECONDS} s. The worker at {paused[0]} holds {format_size(worker['metrics']['memory'])} of "
                f"its {format_size(worker['memory_limit'])}.\n"
                "Give each worker a larger memory_limit, and the same command resumes the job."
            )
