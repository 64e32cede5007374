"""Handing a job to a driver that outlives the client: a task on the cluster, or else a process on this machine."""

import os
import pickle
import subprocess
import sys
import tempfile
import threading
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import cloudpickle

from gpu_etl.clusters import cluster as clusters
from gpu_etl.clusters.engine_choice import wanted_engine
from gpu_etl.clusters.options import ClusterOptions
from gpu_etl.clusters.stalls import StallWatch
from gpu_etl.clusters.termination import interrupt_on_sigterm
from gpu_etl.config.workflow_file import WorkflowFile
from gpu_etl.core.errors import ClusterError, DataError, GpuEtlError
from gpu_etl.core.reporting import collected_warnings, reporter
from gpu_etl.job import lease
from gpu_etl.job.execution import Job
from gpu_etl.ops.join import with_joined_tables
from gpu_etl.sources.given_table import GivenTable
from gpu_etl.storage.failures import storage_errors

PATIENCE_SECONDS = 10  # after which the client says why it is still waiting
_WINDOWS_DETACHED = 0x208  # DETACHED_PROCESS | CREATE_NEW_PROCESS_GROUP


@dataclass(frozen=True)
class _Submission:
    """Everything that a driver needs to run the job. It is pickled and sent there."""

    file: WorkflowFile = field(repr=False)  # Dask logs a task's arguments, and this may hold credentials
    job: str
    overwrite: bool
    run: str

    def carry_out(self, connect: Callable[[], clusters.Cluster], is_revived: bool = False) -> GpuEtlError | None:
        """Run the job. An error is returned, for a client that is still there; `status` shows it too."""
        try:
            with collected_warnings(), storage_errors():
                job = Job(replace(self.file, graph=with_joined_tables(self.file.graph, _read_here)))
                if job.id != self.job:
                    raise DataError("The input files have changed since the job was submitted. Submit it again.")
                job.run(self.overwrite, self.run, connect, is_revived)
        except GpuEtlError as error:
            return error
        return None


def _read_here(table: GivenTable) -> GivenTable:
    """Read a table again if it lies in the client's temporary files, which go when the client does."""
    return table.read_again() if table.read_again else table


def detach(job: Job, overwrite: bool) -> dict[str, Any]:
    """Start a driver for the job, and return once it has passed its checks and begun."""
    if not overwrite and job.is_done():
        return job.summary("already done", None)
    job.check_output(overwrite)
    lease.refuse_if_running(job.file.out, reporter().note)
    options = replace(job.file.cluster, engine=wanted_engine(job.file.cluster.engine))
    order = _Submission(replace(job.file, cluster=options), job.id, overwrite, uuid.uuid4().hex)
    if options.scheduler or (not options.local_settings and clusters.current_client()):
        with clusters.start(options, None) as cluster:
            job.check_cluster(cluster)
            _start_on_cluster(order, cluster.client)
            where = repr(cluster)
    else:
        where = f"process {_start_here(order)} on this machine"
    return {"status": "detached", "output": str(job.file.out), "cluster": where}


def _start_on_cluster(order: _Submission, client: Any) -> None:
    """Submit the driver as a task that goes on after this client has left, and wait until it has begun."""
    from distributed import fire_and_forget

    future = client.submit(_drive, order, key=f"drive-{order.run}", priority=1000)
    watch = StallWatch(client)

    def has_ended() -> bool:
        watch.check()
        return future.done()

    _wait_until_begun(order, has_ended, future.result)
    fire_and_forget(future)


def _drive(order: _Submission) -> GpuEtlError | None:
    """Run the job from inside a task. If its worker is lost, Dask runs it again on another, and there it resumes."""
    from distributed import Client, get_worker, secede

    secede()  # it gives up the worker's thread, which may be the only one
    worker = get_worker()
    options = order.file.cluster
    shape = ClusterOptions(engine=options.engine, timeout=options.timeout)
    client = Client(worker.scheduler.address, security=worker.security, name="worker", set_as_default=False)
    try:
        is_revived = client.get_metadata(["gpu-etl", order.run], False)
        client.set_metadata(["gpu-etl", order.run], True)
        return order.carry_out(lambda: clusters.Cluster(shape, client=client), is_revived)
    finally:
        clusters.disconnect(client)


def _start_here(order: _Submission) -> int:
    """Start the driver as a process in a session of its own, wait until it has begun, and return its id."""
    command = [sys.executable, "-c", f"from {__name__} import _main; _main()"]
    apart: dict[str, Any] = {"creationflags": _WINDOWS_DETACHED} if os.name == "nt" else {"start_new_session": True}
    with tempfile.TemporaryFile() as answer:
        process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=answer, stderr=subprocess.DEVNULL, **apart)
        threading.Thread(target=process.communicate, args=[cloudpickle.dumps(order)], daemon=True).start()

        def outcome() -> GpuEtlError | None:
            if process.returncode:
                return ClusterError(f"The job's process ended with status {process.returncode}. Run it attached.")
            answer.seek(0)
            return pickle.load(answer)

        _wait_until_begun(order, lambda: process.returncode is not None, outcome)
    return process.pid


def _main() -> None:
    """Be the driver process: read the order from standard input, and write any error to standard output."""
    interrupt_on_sigterm()
    order = pickle.load(sys.stdin.buffer)
    pickle.dump(order.carry_out(lambda: clusters.start(order.file.cluster, None)), sys.stdout.buffer)


def _wait_until_begun(order: _Submission, has_ended: Callable[[], bool], outcome: Callable[[], Any]) -> None:
    """Poll the lease until the run is past its checks. If the driver ends first, raise the error that it gives."""
    patience = time.monotonic() + PATIENCE_SECONDS
    while not has_ended():
        seen = lease.latest(order.file.out)
        state = seen.state if seen and seen.state.get("run") == order.run else {}
        if state.get("state") == "running" and state["phase"] != "starting":
            return
        if not state and time.monotonic() > patience:
            reporter().note("Waiting for a worker to finish a task and take the job.")
            patience = float("inf")
        time.sleep(0.1)
    if error := outcome():
        raise error
