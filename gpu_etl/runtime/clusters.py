"""Where tasks run: on Dask's threads in this process, or on a `distributed` cluster."""

import logging
import os
import sys
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from typing import Annotated, Any

from dask.system import CPU_COUNT

from gpu_etl.engines import host_engine
from gpu_etl.errors import ClusterError, WorkflowError
from gpu_etl.io.location import Location
from gpu_etl.io.scratch import Scratch
from gpu_etl.names import counted
from gpu_etl.runtime.reporting import warn
from gpu_etl.runtime.resources import Resources, machine_memory
from gpu_etl.sizes import in_bytes
from gpu_etl.validation import Options, Positive, Size, one_of

CONNECT_SECONDS = 10
WORKER_WAIT_SECONDS = 30

_open: list["Cluster"] = []


@dataclass(frozen=True)
class ClusterOptions(Options):
    engine: Annotated[str, one_of("auto", "gpu", "cpu")] | None = None
    scheduler: str | None = None
    workers: Positive | None = None
    memory_limit: Size | None = None
    processes: bool = False


class Cluster:
    """What `cluster()` returns. It is in use from then until it is closed, or its `with` block ends.

    `client` is the Dask client, or None on in-process threads.
    """

    def __init__(self, options: ClusterOptions, work_dir: Location | None = None, client: Any = None) -> None:
        self._options, self._work_dir, self._exit = options, work_dir, ExitStack()
        self._shares_scratch: dict[frozenset[str], bool] = {}
        self._engine = _choose_engine(options.engine)
        self.client = client
        if options.scheduler and (options.workers or options.memory_limit or options.processes):
            warn(f"The cluster at {options.scheduler} has its own workers, so the settings for local ones are ignored.")
        if options.scheduler or options.processes:
            with self._exit:
                self.client = self._connect()
                self._exit = self._exit.pop_all()

    @property
    def engine(self) -> str:
        return self._engine.name

    def _local_shape(self) -> tuple[int, int]:
        """The number of workers, and the memory of each."""
        workers, limit = self._options.workers or CPU_COUNT, self._options.memory_limit
        return workers, in_bytes(limit, machine_memory()) if limit else machine_memory() // workers

    def _connect(self) -> Any:
        from distributed import Client, LocalCluster

        address = self._options.scheduler
        if address is None:
            workers, memory = self._local_shape()
            shape = {"n_workers": workers, "threads_per_worker": 1, "memory_limit": memory}
            quiet = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "silence_logs": logging.CRITICAL}
            address = self._exit.enter_context(LocalCluster(**shape, **quiet))
        try:
            client = Client(address, timeout=CONNECT_SECONDS)
        except (OSError, ValueError, TypeError) as error:
            raise ClusterError(f"No Dask scheduler answers at {address}: {error}") from None
        self._exit.callback(client.close)
        return client

    def _workers(self) -> dict[str, Any]:
        if not self.client.nthreads():
            try:
                self.client.wait_for_workers(1, timeout=WORKER_WAIT_SECONDS)
            except TimeoutError:
                raise ClusterError(f"The scheduler at {self.client.scheduler.address} has no workers.") from None
        return self.client.scheduler_info(n_workers=-1)["workers"]

    def _resources(self) -> Resources:
        if self.client is None:
            workers, memory = self._local_shape()
            return Resources(workers, memory, workers * memory)
        shapes = [(w["nthreads"], w["memory_limit"] or machine_memory()) for w in self._workers().values()]
        return Resources(sum(n for n, _ in shapes), min(m // n for n, m in shapes), min(m for _, m in shapes))

    def _new_scratch(self) -> Scratch | None:
        """None where the workers cannot see it."""
        scratch = Scratch(self._work_dir)
        if self.client is None:
            return scratch
        workers = frozenset(self._workers())
        if workers not in self._shares_scratch:
            probe = scratch.new_file("probe")
            probe.write_json({})
            self._shares_scratch[workers] = all(self.client.run(probe.exists).values())
        if self._work_dir and not self._shares_scratch[workers]:
            raise ClusterError(
                f"Not every worker can see {self._work_dir}. Use a folder or bucket that they all share."
            )
        return scratch if self._shares_scratch[workers] else None

    def close(self) -> None:
        with suppress(ValueError):
            _open.remove(self)
        self._exit.close()

    def __enter__(self) -> "Cluster":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        if self.client is None:
            return f"{self.engine} engine, {counted(self._local_shape()[0], 'thread')} in this process"
        workers = counted(len(self.client.nthreads()), "worker")
        return f"{self.engine} engine, {workers} at {self.client.scheduler.address}"


def _choose_engine(choice: str | None) -> Any:
    if choice is None:
        try:
            choice = ClusterOptions(engine=os.environ.get("GPU_ETL_ENGINE") or "auto").engine
        except WorkflowError as error:
            raise WorkflowError(f"GPU_ETL_ENGINE is wrong. {error}") from None
    if choice == "gpu":
        raise ClusterError("This release of gpu-etl has no GPU engine. Set the engine to auto or cpu.")
    return host_engine()


def cluster(*, work_dir: str | os.PathLike[str] | None = None, **options: Any) -> Cluster:
    """Choose where the work runs, until the result is closed. Without this call it runs on all the machine's cores.

    engine: "auto", "gpu" or "cpu"; by default `GPU_ETL_ENGINE`, or "auto".
    scheduler: the address of a running Dask cluster.
    workers, memory_limit: how many local workers, and the memory of each.
    processes: make each local worker a process instead of a thread.
    work_dir: scratch space that all workers see; by default the temporary folder.

    >>> with cluster(engine="cpu", workers=2) as running:
    ...     running
    cpu engine, 2 threads in this process
    """
    checked = ClusterOptions.from_mapping(options, "cluster()")
    return start(checked, None if work_dir is None else Location.of(work_dir))


def start(options: ClusterOptions, work_dir: Location | None) -> Cluster:
    """A cluster of the shape asked for; or, if none is, the one in use."""
    client = None
    if options == ClusterOptions(engine=options.engine):
        client = _open[-1].client if _open else _current_client()
        if _open:
            outer, work_dir = _open[-1]._options, work_dir or _open[-1]._work_dir
            options = replace(outer, engine=options.engine or outer.engine, scheduler=None, processes=False)
    _open.append(Cluster(options, work_dir, client))
    return _open[-1]


def current() -> Cluster:
    """The innermost open cluster, else the current Dask client, else threads."""
    return _open[-1] if _open else Cluster(ClusterOptions(), client=_current_client())


def _current_client() -> Any:
    if "distributed" in sys.modules:
        with suppress(ValueError):
            return sys.modules["distributed"].Client.current()
    return None
