"""Building a Dask task graph, and running it on threads or on a cluster."""

import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeVar

import dask.threaded
from dask.task_spec import Task, TaskRef

from gpu_etl.engines.base import Engine
from gpu_etl.errors import ClusterError, DataError
from gpu_etl.io.location import storage_errors
from gpu_etl.io.partition import Partition
from gpu_etl.io.scratch import Scratch
from gpu_etl.runtime import clusters, sharing, signals
from gpu_etl.runtime.reporting import reporter
from gpu_etl.runtime.signals import Channel, Message

T = TypeVar("T")

STOP_SECONDS = 60


@dataclass(frozen=True)
class Context:
    """The first argument of every task."""

    engine: Engine
    channel: Channel


class Graph:
    def __init__(self, engine: Engine) -> None:
        self.context = Context(engine, Channel())
        self.tasks: dict[Any, Any] = {}
        self.shared: list[str] = []

    def _key(self, name: str) -> tuple[str, int]:
        return f"{name.strip('_').replace('_', '-')}-{self.context.channel.topic[-32:]}", len(self.tasks)

    def add(self, function: Callable[..., Any], *arguments: Any) -> TaskRef:
        """A task that calls `function(context, *arguments)`."""
        key = self._key(function.__name__)
        self.tasks[key] = Task(key, _run_task, self.context, function, *arguments)
        return TaskRef(key)

    def reading(self, partitions: Sequence[Partition]) -> Any:
        """An argument that gives a task these partitions, with their dependencies computed."""
        waiting = [partition.dependency for partition in partitions if partition.dependency is not None]
        if not waiting:
            return list(partitions)
        for dependency in waiting:
            if dependency.key not in self.tasks:
                self.tasks.update(dependency.__dask_graph__())
        bare = [replace(partition, dependency=None) for partition in partitions]
        return Task(None, _supplied, bare, *(TaskRef(dependency.key) for dependency in waiting))


def _supplied(partitions: Sequence[Partition], *results: Any) -> list[Partition]:
    return [replace(partition, dependency=result) for partition, result in zip(partitions, results, strict=True)]


def _run_task(context: Context, function: Callable[..., T], *arguments: Any) -> T:
    with context.channel.task(), storage_errors():
        try:
            return function(context, *(a.value() if isinstance(a, sharing.Shared) else a for a in arguments))
        except MemoryError as error:
            raise DataError("A worker ran out of memory. Lower part_size, or use fewer workers.") from error


class Runner:
    """The cluster in use, as one operation sees it."""

    def __init__(self, cluster: clusters.Cluster | None = None) -> None:
        self.cluster = cluster or clusters.current()
        self.engine: Engine = self.cluster._engine
        self.resources = self.cluster._resources()

    @cached_property
    def scratch(self) -> Scratch | None:
        with storage_errors():
            return self.cluster._new_scratch()

    @property
    def in_process(self) -> bool:
        return self.cluster.client is None

    def close(self) -> None:
        """Remove the scratch space now, instead of when the last user of it goes."""
        if scratch := vars(self).get("scratch"):
            scratch.close()

    def graph(self) -> Graph:
        return Graph(self.engine)

    def share(self, graph: Graph, value: object) -> object:
        """An argument for a value that many of the graph's tasks use."""
        if self.in_process:
            return value
        with storage_errors():
            shared = sharing.Shared(value, self.scratch)
        graph.shared.append(shared.token)
        return shared

    def run(self, graph: Graph, wanted: Sequence[TaskRef], title: str, weight: int) -> list[Any]:
        """The results of the wanted tasks. If this raises, no task of the graph is still running."""
        if not wanted:
            return []
        keys, target = [reference.key for reference in wanted], reporter()
        with target.phase(title, weight) as advance:

            def listen(message: Message) -> None:
                if isinstance(message, str):
                    target.compiling()
                else:
                    advance(*message)

            return (self._on_threads if self.in_process else self._on_cluster)(graph, keys, listen)

    def _on_threads(self, graph: Graph, keys: list[Any], listen: Callable[[Message], None]) -> list[Any]:
        channel = graph.context.channel
        signals.listeners[channel] = listen
        pool = ThreadPoolExecutor(self.resources.threads, "gpu-etl")
        try:
            return list(dask.threaded.get(graph.tasks, keys, pool=pool))
        except BaseException:
            channel.stop()
            raise
        finally:
            pool.shutdown(cancel_futures=True)
            del signals.listeners[channel]

    def _on_cluster(self, graph: Graph, keys: list[Any], listen: Callable[[Message], None]) -> list[Any]:
        from distributed import KilledWorker

        client, channel, over = self.cluster.client, graph.context.channel, threading.Event()
        client.subscribe_topic(channel.topic, lambda event: None if over.is_set() else listen(event[1]))
        futures = client.get(graph.tasks, keys, sync=False)
        try:
            return client.gather(futures)
        except BaseException as error:
            with suppress(Exception):  # the cluster itself may be what failed
                client.cancel(futures)
                deadline = time.monotonic() + STOP_SECONDS
                while any(client.run(channel.stop).values()) and time.monotonic() < deadline:
                    time.sleep(0.05)
            if isinstance(error, KilledWorker):
                raise ClusterError(
                    "Workers kept dying on one task, most likely out of memory. Lower part_size."
                ) from error
            if isinstance(error, CancelledError | OSError):
                raise ClusterError(f"The cluster stopped answering: {error}") from error
            raise
        finally:
            over.set()
            with suppress(Exception):
                client.unsubscribe_topic(channel.topic)
                client.run(sharing.forget, graph.shared, on_error="ignore")
