"""Where tasks run: on Dask's threads in this process, or on a `distributed` cluster."""

import os
import sys
import threading
import uuid
from collections import Counter
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any, NamedTuple

from gpu_etl.clusters import local_workers, preflight, tls
from gpu_etl.clusters.engine_choice import HERE, Choice, ask_workers, choose, wanted_engine
from gpu_etl.clusters.options import ClusterOptions
from gpu_etl.clusters.resources import Resources, below_dask_thresholds, machine_memory, usable
from gpu_etl.core.errors import ClusterError
from gpu_etl.core.names import counted
from gpu_etl.core.reporting import notify, warn
from gpu_etl.core.sizes import format_size
from gpu_etl.engines import gpu_engine, host_engine
from gpu_etl.engines.base import Engine
from gpu_etl.engines.gpu import trial
from gpu_etl.storage.location import Location
from gpu_etl.storage.scratch import Scratch

CONNECT_SECONDS = 10
REPLACE_SECONDS = 900
CLOSE_SECONDS = 2
CLIENT_NAME = "gpu-etl"  # which Dask puts in the id of each client that we connect

_open: list["Cluster"] = []


class Cluster:
    """What `cluster()` returns. It is in use from then until it is closed, or its `with` block ends.

    `client` is the Dask client, or None in this process. `engine` is "gpu" or "cpu", and `engine_reason` says why
    it is the CPU where `auto` was asked for.

    It serves the thread that opened it. One that the main thread opens with no `with` block serves all threads.
    """

    def __init__(
        self,
        options: ClusterOptions,
        work_dir: Location | None = None,
        client: Any = None,
        choice: Choice | None = None,
    ) -> None:
        self._options = options
        self._work_dir = work_dir
        self._exit = ExitStack()
        self._shares_scratch: dict[frozenset[str], bool] = {}  # by the set of workers that was asked
        self._wanted = wanted_engine(options.engine)
        self.client = client
        self._thread = threading.current_thread()
        self._is_shared = self._thread is threading.main_thread()
        self._demand: Any = None  # the future of a task that asks for a worker
        self._timeout = options.timeout or CONNECT_SECONDS
        self._had_workers = False
        if options.scheduler and options.local_settings:
            ignored = ", ".join(options.local_settings)
            warn(f"The cluster at {options.scheduler} has its own workers, so these settings are ignored: {ignored}.")
        with self._exit:
            if options.scheduler:
                security = tls.security_of(options)
                address = tls.scheduler_address(options.scheduler, security)
                preflight.reach(address, security, self._timeout)
                self._connect(address, security)
            self._choice = choice or (self._start_here() if self.client is None else self._ask())
            self._exit = self._exit.pop_all()
        if self._choice.fallback:
            notify(f"Running on the CPU: {self._choice.reason}. `gpu-etl doctor` says more.")
        if problem := self._choice.cudf_problem:
            notify(
                f"The GPU computes, but pyarrow reads and writes Parquet on the host: {problem.reason}. "
                "`gpu-etl doctor` says more."
            )

    @property
    def _has_cudf(self) -> bool:
        """Whether every task can make cuDF frames."""
        return self.engine == "gpu" and self._choice.cudf_problem is None

    @property
    def engine(self) -> str:
        return self._engine.name

    @property
    def engine_reason(self) -> str | None:
        return self._choice.reason

    @property
    def _engine(self) -> Engine:
        return self._choice.engine

    def _ask(self) -> Choice:
        """Choose the engine by what the connected workers can run."""
        if self._wanted == "cpu":
            return Choice(host_engine())
        self._workers()
        return choose(self._wanted, ask_workers(self.client))

    def _start_here(self) -> Choice:
        """Choose the engine for this machine, and start any worker processes that it needs."""
        options = self._options
        choice = Choice(host_engine())
        if self._wanted != "cpu" and options.processes is False:
            choice = choose(self._wanted, {HERE: trial.verdict_here()})
        elif self._wanted != "cpu":
            choice = self._start_gpu_workers()
        if options.processes and self.client is None:
            local_workers.check_protocol(options, gpu=False)
            workers = local_workers.cpu_shape(options).workers
            started = local_workers.start_cpu_workers(options, workers)
            self._connect(self._exit.enter_context(started))
        return choice

    def _start_gpu_workers(self) -> Choice:
        """Start a worker for each card. If that fails, none is left running, and `auto` chooses the CPU."""
        verdict = local_workers.tried_for_workers(self._options)
        if not verdict.problem:
            try:
                started = local_workers.start_gpu_workers(self._options, verdict.cards[: self._options.workers])
            except Exception as error:
                cause = error.__cause__ or error
                verdict = verdict.failed(f"the GPU workers did not start ({cause!r:.300})", "run gpu-etl doctor")
        if verdict.problem:
            return choose(self._wanted, {HERE: verdict})
        self._connect(self._exit.enter_context(started))
        choice = self._ask()
        if choice.fallback:
            self._exit.close()
            self.client = None
        return choice

    def _connect(self, address: Any, security: Any = None) -> None:
        """Connect a client to an address or a local cluster, until this cluster is closed."""
        from distributed import Client

        try:
            self.client = Client(address, name=CLIENT_NAME, timeout=CONNECT_SECONDS, security=security)
        except OSError as error:
            raise ClusterError(f"The scheduler at {address} stopped answering: {error}") from None
        self._exit.callback(disconnect, self.client)

    def _workers(self) -> dict[str, Any]:
        """Wait for a worker, and give the scheduler's description of each, by address.

        Once work has begun, a cluster that has lost its workers gets longer to replace them.
        """
        is_adaptive = getattr(self.client.cluster, "_adaptive", None) is not None
        is_patient = self._had_workers or (is_adaptive and not self._options.timeout)
        seconds = max(self._timeout, REPLACE_SECONDS) if is_patient else self._timeout
        workers = preflight.wait_for_workers(self.client, seconds, self._demand_worker)
        self._had_workers = True
        return workers

    def _demand_worker(self) -> None:
        """Submit an empty task. An adaptive cluster starts a worker only for one, and keeps it for the result."""
        if self._demand is None:
            self._demand = self.client.submit(int, key=f"gpu-etl-demand-{uuid.uuid4().hex}")
            self._exit.callback(self._demand.release)

    def _resources(self) -> Resources:
        """Work out the threads and memory that tasks have now."""
        if self.client is not None:
            workers = self._workers()
            threads = {address: worker["nthreads"] for address, worker in workers.items()}
            limits = {w: below_dask_thresholds(workers[w]["memory_limit"] or 0) for w in workers}
            host = Resources.of([(threads[w], limits[w] or machine_memory()) for w in workers])
        elif self.engine == "gpu":
            memory = local_workers.worker_memory(self._options, 1, self._choice.verdicts[HERE].cards)
            threads = {HERE: 1}
            host = Resources.of([(1, memory)])
        else:
            count, memory = local_workers.cpu_shape(self._options)
            return Resources.of([(count, count * memory)])
        if self.engine == "cpu":
            return host
        verdicts = self._choice.verdicts
        sharers = Counter[str]()  # the threads that use each card
        for worker, verdict in verdicts.items():  # workers that dask-cuda did not start may all have one card
            sharers[verdict.cards[0].uuid] += threads.get(worker, 1)
        share = min(verdict.memory // sharers[verdict.cards[0].uuid] for verdict in verdicts.values())
        return host.on_device(share, min(verdict.cards[0].total for verdict in verdicts.values()))

    def _new_scratch(self) -> Scratch | None:
        """Make temporary scratch space, or give None if the workers cannot see it. An unseen `work_dir` raises."""
        scratch = Scratch.temporary(self._work_dir)
        if self.client is None:
            return scratch
        workers = frozenset(self._workers())
        if workers not in self._shares_scratch and self._work_dir:
            preflight.check_shared(self.client, scratch.made(), "work_dir")
        elif workers not in self._shares_scratch and preflight.unshared(self.client, scratch.made()):
            self._shares_scratch[workers] = False
        return scratch if self._shares_scratch.setdefault(workers, True) else None

    def close(self) -> None:
        """Disconnect, and stop any workers that this cluster started."""
        with suppress(ValueError):
            _open.remove(self)
        self._exit.close()

    def __enter__(self) -> "Cluster":
        # The block's end closes it, whatever other threads are doing.
        self._thread = threading.current_thread()
        self._is_shared = False
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        if self.client is None:
            return f"{self.engine} engine, {counted(self._resources().threads, 'thread')} in this process"
        workers = counted(len(preflight.describe_workers(self.client)), "worker")
        return f"{self.engine} engine, {workers} at {self.client.scheduler.address}"


def cluster(*, work_dir: str | os.PathLike[str] | None = None, **options: Any) -> Cluster:
    """Choose where the work runs, until the result is closed: by default on every usable GPU, or else every core.

    engine: "auto", "gpu" or "cpu"; by default `GPU_ETL_ENGINE`, or "auto".
    scheduler: the address of a running Dask cluster.
    timeout: how many seconds to wait for it, and then for a first worker.
    tls_ca_file, tls_cert, tls_key: PEM files, for an address that starts with tls://.
    workers, memory_limit: how many local workers, and the host memory of each.
    processes: whether local workers are processes, as they are by default for GPUs, or threads.
    protocol, local_directory: how worker processes talk ("tcp", "tls" or "ucx"), and where they spill.
    devices, rmm_pool_size, device_memory_limit: see docs/gpu.md.
    work_dir: scratch space that all workers see; by default the temporary folder.

    >>> with cluster(engine="cpu", workers=2) as running:
    ...     running
    cpu engine, 2 threads in this process
    """
    checked = ClusterOptions.from_mapping(options, "cluster()")
    return start(checked, None if work_dir is None else Location.of(work_dir))


def start(options: ClusterOptions, work_dir: Location | None) -> Cluster:
    """Open a cluster of the shape asked for. If the options name at most an engine, reuse the one in use."""
    client = None
    choice = None
    if options == ClusterOptions(engine=options.engine):
        client = current_client()
        if outer := _innermost():
            work_dir = work_dir or outer._work_dir
            choice = outer._choice if options.engine in (None, outer._wanted) else None
            options = replace(outer._options, engine=options.engine or outer._wanted, scheduler=None, processes=False)
    return _register(Cluster(options, work_dir, client, choice))


def adopt(client: Any) -> Cluster:
    """Open a cluster on a client that need not be Dask's current one. Closing the result leaves the client open."""
    return _register(Cluster(ClusterOptions(), client=client))


def _register(new: Cluster) -> Cluster:
    """Register a cluster as in use, until it is closed."""
    _open.append(new)
    return new


def _innermost() -> Cluster | None:
    """Give the cluster that this thread opened last, or else the last that serves all threads."""
    thread = threading.current_thread()
    clusters = list(_open)
    usable_here = [own for own in clusters if own._thread is thread] or [own for own in clusters if own._is_shared]
    return usable_here[-1] if usable_here else None


class PlannedCluster(NamedTuple):
    """What a cluster would have, and its description for the user."""

    resources: Resources
    description: str


def planned(options: ClusterOptions) -> PlannedCluster:
    """Describe a cluster of this shape, as far as that can be done without starting it."""
    wanted = wanted_engine(options.engine)
    threads = Cluster(replace(options, engine="cpu", scheduler=None, processes=False))
    if options.scheduler or (options.processes and wanted == "cpu"):
        count, memory = local_workers.cpu_shape(options)
        shape = f"{counted(count, 'worker')} of {format_size(memory)}"
        where = f"{options.scheduler}, taken to have {shape}" if options.scheduler else f"cpu engine, {shape}"
        return PlannedCluster(Resources.of([(1, below_dask_thresholds(memory))] * count), where)
    if wanted == "cpu":
        return PlannedCluster(threads._resources(), repr(threads))
    verdict = local_workers.survey_for_workers(options)
    if reason := choose(wanted, {HERE: verdict}).reason:
        return PlannedCluster(threads._resources(), f"{threads!r} ({reason})")
    cards = verdict.cards[: options.workers]
    memory = below_dask_thresholds(local_workers.worker_memory(options, len(cards), cards))
    host = Resources.of([(1, memory)] * len(cards))
    resources = host.on_device(min(card.free for card in cards), min(card.total for card in cards))
    return PlannedCluster(resources, f"gpu engine, {', '.join(map(str, cards))}")


def current() -> Cluster:
    """Give the cluster in use: the innermost open one, else that of the current Dask client, else this process."""
    return _innermost() or Cluster(ClusterOptions(processes=False), client=current_client())


def own_memory() -> int:
    """Give the bytes that this process may use for data."""
    own = _innermost()
    if own and own.client is None:
        return own._resources().process_memory
    return usable(machine_memory())


def engine_here(rows_on_device: bool = False) -> Engine:
    """Choose the engine for a few rows in this process: the open cluster's if it computes here, or else by the rows."""
    own = _innermost()
    if own and own.client is None:
        return own._engine
    wanted = own._wanted if own else wanted_engine(None)
    return gpu_engine() if rows_on_device and wanted != "cpu" else host_engine()


def disconnect(client: Any) -> None:
    with suppress(OSError):  # the scheduler may have gone
        client.close(timeout=CLOSE_SECONDS)


def current_client() -> Any:
    """Give the open cluster's Dask client, or else the user's current one. None means this process."""
    if own := _innermost():
        return own.client
    if "distributed" in sys.modules:
        with suppress(ValueError):
            client = sys.modules["distributed"].Client.current()
            # Dask's default client is the whole process's, so it may be that of another thread's cluster.
            return None if f"-{CLIENT_NAME}-" in client.id else client
    return None
