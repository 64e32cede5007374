"""Independent tasks that call one function, as a Dask graph that runs on threads or on a cluster.

Dask is imported only when such a graph is made, so that a process that serves rows never loads it.
"""

import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from gpu_etl.clusters import preflight
from gpu_etl.clusters.stalls import StallWatch
from gpu_etl.core.errors import ClusterError, DataError
from gpu_etl.engines.base import Engine
from gpu_etl.execution import sharing, signals
from gpu_etl.execution.checkpoints import Slot
from gpu_etl.execution.signals import Channel, Message
from gpu_etl.sources.partition import Partition
from gpu_etl.stats.table import Table
from gpu_etl.storage.failures import storage_errors
from gpu_etl.storage.scratch import Scratch

STOP_SECONDS = 60
WATCH_SECONDS = 1.0


@dataclass(frozen=True)
class Context:
    """The first argument of every task."""

    engine: Engine
    channel: Channel


@dataclass(frozen=True)
class Run:
    """Neighbouring partitions that one task reads. `first` is the number of the first among all the source's."""

    first: int
    partitions: Sequence[Partition]

    @property
    def key(self) -> tuple[int, int]:
        return self.first, len(self.partitions)


@dataclass(frozen=True)
class Held:
    """The map outputs of a graph's tasks, left on the workers that made them."""

    futures: Sequence[Any]


class OwnWork(NamedTuple):
    """What tells one task of a graph from the others."""

    arguments: Sequence[Any]
    slot: Slot | None = None  # for its checkpoint


class TaskGraph:
    """Each task calls `function(context, *shared, *its own arguments)`. A Held among the shared arrives as a list."""

    def __init__(
        self,
        engine: Engine,
        client: Any,
        scratch: Scratch | None,
        function: Callable[..., Any],
        shared: Sequence[Any],
        work: Sequence[OwnWork],
    ) -> None:
        """Make a task for each item of the work. For a cluster, what they share is packed once."""
        from dask.task_spec import Task

        self.channel = Channel()
        self.tasks = dict[Any, Any]()
        self._client = client
        self._function = function
        self._keys: list[Any] = []
        self._interrupted = False

        futures = [future for value in shared if isinstance(value, Held) for future in value.futures]
        common: Any = [Held(()) if isinstance(value, Held) else value for value in shared]
        arguments, tables = self._arguments_to_send([own.arguments for own in work])
        if client is not None:
            common = sharing.Shared((common, tables), self.channel, scratch)
        context = Context(engine, self.channel)
        for own, sent in zip(work, arguments, strict=True):
            key = self._key(self._function.__name__)
            held = Task(None, _map_outputs_of, *futures)
            self.tasks[key] = Task(key, _run_task, context, own.slot, function, common, held, sent)
            self._keys.append(key)

    def _arguments_to_send(self, arguments: Sequence[Sequence[Any]]) -> tuple[Sequence[Any], list[Table]]:
        """Give each task's own arguments in the form in which they travel, and the tables taken out of them."""
        # Steps work on a copy of a Dask frame, so the frame's own partitions hold no tables.
        if any(_dependencies_of(value) for own in arguments for value in own):
            return [self._awaiting_dependencies(own) for own in arguments], []
        if self._client is None:
            return arguments, []
        return sharing.take_common_tables(arguments)

    def _key(self, name: str) -> tuple[str, int]:
        """Make a task's key. The keys fall, since Dask starts independent tasks in falling order of theirs."""
        return f"{name.strip('_').replace('_', '-')}-{self.channel.topic[-32:]}", 10**9 - 1 - len(self.tasks)

    def _awaiting_dependencies(self, arguments: Sequence[Any]) -> Any:
        """Give a task's arguments as something that Dask computes, from the parts of a frame that they stand for."""
        from dask.task_spec import Task

        return Task(None, _as_tuple, *map(self._supplied, arguments))

    def _supplied(self, argument: Any) -> Any:
        """Add to the graph the parts of a Dask frame that a run stands for, and have it wait for them."""
        from dask.task_spec import Task, TaskRef

        waiting = _dependencies_of(argument)
        if not waiting:
            return argument
        for dependency in waiting:
            if dependency.key not in self.tasks:
                self.tasks.update(dependency.__dask_graph__())
        bare = replace(argument, partitions=[replace(partition, dependency=None) for partition in argument.partitions])
        return Task(None, _with_results, bare, *(TaskRef(dependency.key) for dependency in waiting))

    def interrupt(self) -> None:
        """Stop the tasks. It may be called from any thread."""
        self._interrupted = True
        self.channel.stop()

    def on_threads(self, threads: int, listen: Callable[[Message], None]) -> list[Any]:
        """Run the tasks on this process's threads. If this raises, no task is still running."""
        import dask.threaded

        signals.listeners[self.channel] = listen
        pool = ThreadPoolExecutor(threads, "gpu-etl")
        try:
            return list(dask.threaded.get(self.tasks, self._keys, pool=pool))
        except BaseException:
            self.channel.stop()
            raise
        finally:
            pool.shutdown(cancel_futures=True)
            del signals.listeners[self.channel]

    def on_cluster(self, listen: Callable[[Message], None], hold: bool) -> tuple[list[Any], Held]:
        """Run the tasks on the workers.

        With `hold`, each gives map outputs and a report. Only the reports come back, and the outputs are Held.
        """
        from distributed import KilledWorker

        client = self._client
        over = threading.Event()
        futures = list[Any]()
        wanted = [self._add_report(key) for key in self._keys] if hold else self._keys
        try:
            client.subscribe_topic(self.channel.topic, lambda event: None if over.is_set() else listen(event[1]))
            futures = client.get(self.tasks, [*wanted, *(self._keys if hold else ())], sync=False)
            while unfinished := [future for future in futures[: len(wanted)] if future.status != "finished"]:
                self._wait(unfinished)  # a result is unfinished again if its worker is lost
            return client.gather(futures[: len(wanted)]), Held(futures[len(wanted) :])
        except BaseException as error:
            if client.status != "running" or preflight.is_lost_connection(error):
                raise ClusterError(
                    "The scheduler stopped answering. Once the cluster is back, the same command resumes the job."
                ) from error
            with suppress(Exception):
                self._stop_tasks(futures)
            if isinstance(error, KilledWorker):
                raise ClusterError(
                    "Workers kept dying on one task, most likely out of memory. Lower part_size."
                ) from error
            if isinstance(error, CancelledError):
                raise ClusterError(f"The scheduler cancelled the job's tasks: {error}") from error
            raise
        finally:
            over.set()
            if client.status == "running":
                with suppress(Exception):
                    client.unsubscribe_topic(self.channel.topic)
                    preflight.ask(client, sharing.forget, self.channel, seconds=2 * WATCH_SECONDS)

    def _add_report(self, key: Any) -> Any:
        """Add a task that takes the report out of another's result, and give its key."""
        from dask.task_spec import Task, TaskRef

        report = self._key("report")
        self.tasks[report] = Task(report, _report_of, TaskRef(key))
        return report

    def _wait(self, futures: Sequence[Any]) -> None:
        """Wait until all the tasks have finished, or one has failed."""
        from distributed import as_completed

        ended = as_completed(futures, loop=self._client.loop)
        left = len(futures)
        watch = StallWatch(self._client)
        while left:
            if self._interrupted:
                raise signals.Stopped
            with ended.thread_condition:
                ended.thread_condition.wait_for(ended.has_ready, WATCH_SECONDS)
            batch = ended.next_batch(block=False)
            left -= len(batch)
            for future in batch:
                if future.status in ("error", "cancelled"):
                    future.result()
            if self._client.status != "running":
                raise ConnectionError
            if batch:
                watch.note_progress()
            else:
                watch.check()

    def _stop_tasks(self, futures: Sequence[Any]) -> None:
        preflight.bounded(self._client, lambda: self._client.cancel(futures))
        deadline = time.monotonic() + STOP_SECONDS
        while any(preflight.ask(self._client, self.channel.stop).values()) and time.monotonic() < deadline:
            time.sleep(0.05)


def _dependencies_of(argument: Any) -> list[Any]:
    """List the parts of a Dask frame that a task's argument stands for."""
    if not isinstance(argument, Run):
        return []
    return [partition.dependency for partition in argument.partitions if partition.dependency is not None]


def _as_tuple(*values: Any) -> tuple[Any, ...]:
    return values


def _with_results(run: Run, *results: Any) -> Run:
    pairs = zip(run.partitions, results, strict=True)
    return replace(run, partitions=[replace(partition, dependency=result) for partition, result in pairs])


def _map_outputs_of(*results: tuple[Any, Any]) -> list[Any]:
    return [outputs for outputs, _ in results]


def _report_of(result: tuple[Any, Any]) -> Any:
    _, report = result
    return report


def _run_task(
    context: Context, slot: Slot | None, function: Callable[..., Any], shared: Any, held: list[Any], own: Any
) -> Any:
    """Run one task, unless its checkpoint is there already, and save its result."""
    with context.channel.task(), storage_errors():
        if isinstance(shared, sharing.Shared):
            # Dask runs a finished task again if its worker is lost before the result is fetched.
            if found := slot and slot.read():
                return found
            shared, tables = shared.value()
            own = sharing.with_common_tables(own, tables)
        try:
            result = function(context, *(held if isinstance(value, Held) else value for value in shared), *own)
        except MemoryError as error:
            raise DataError("A worker ran out of memory. Lower part_size, or use fewer workers.") from error
        if slot:
            slot.write(result)
        return result
