"""Running an operation's tasks on the cluster in use, and skipping those that an earlier run finished."""

import copy
import time
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any, TypeVar

from gpu_etl.clusters import cluster as clusters
from gpu_etl.clusters.resources import release_freed
from gpu_etl.core.reporting import reporter
from gpu_etl.engines.base import Engine
from gpu_etl.execution.checkpoints import MISSING, Checkpoints, Encoded, digest_of
from gpu_etl.execution.signals import Message
from gpu_etl.execution.tasks import Held, OwnWork, TaskGraph
from gpu_etl.sources.decoded import Decoded
from gpu_etl.storage.failures import storage_errors
from gpu_etl.storage.scratch import Scratch

T = TypeVar("T")

# Each task's own arguments, by a key that tells its work from any other's under the same runner.
Work = Mapping[Any, Sequence[Any]]


class Runner:
    """Runs tasks for one part of an operation. `within` gives the runner of a smaller part, so each has a path.

    With `checkpoints`, a finished task's result is saved under that path, its function's name and its own key. So a
    checkpoint is only ever found by the same work, however differently a later run plans the rest.
    """

    def __init__(
        self,
        cluster: clusters.Cluster | None = None,
        checkpoints: Checkpoints | None = None,
        scratch: Scratch | None = None,
    ) -> None:
        self.cluster = cluster or clusters.current()
        self.engine: Engine = self.cluster._engine
        self.resources = self.cluster._resources()
        self.checkpoints = checkpoints
        self.phases: list[dict[str, Any]] = []  # of the whole operation, for its report
        self.decoded: Decoded | None = None  # the cache of decoded columns, which is read from the root alone
        self._root: Runner | None = None
        self._given_scratch = scratch
        self._path: tuple[Hashable, ...] = ()
        self._graph: TaskGraph | None = None
        self._interruption: BaseException | None = None

    @property
    def root(self) -> "Runner":
        """The runner of the whole operation."""
        return self._root or self

    @property
    def path(self) -> tuple[Hashable, ...]:
        """The names of the parts that lead to this one. They are the same in every run of a job."""
        return self._path

    def within(self, *name: Hashable) -> "Runner":
        """Give the runner of a named part of this one's work. It sees the cluster's resources as they are now."""
        inner = copy.copy(self)
        inner._root = self.root
        inner._path = (*self._path, name)
        inner.resources = self.cluster._resources()
        return inner

    @cached_property
    def _own_scratch(self) -> Scratch | None:
        with storage_errors():
            return self._given_scratch or self.cluster._new_scratch()

    @property
    def scratch(self) -> Scratch | None:
        """This part's own scratch space, or None where the workers have no storage in common."""
        scratch = self.root._own_scratch
        for name in self._path:
            scratch = scratch and scratch.part(digest_of(name)[:12])
        return scratch

    def clear(self) -> None:
        """Remove the scratch files of this part of the work, and of all the parts within it."""
        if self.scratch:
            self.scratch.clear()

    @property
    def in_process(self) -> bool:
        return self.cluster.client is None

    @contextmanager
    def keeping_decoded(self) -> Iterator[None]:
        """Keep the columns that the CPU engine's threads read within this block, for the operation's later passes."""
        scratch = self.within("decoded").scratch
        if self.in_process and self.engine.name == "cpu" and scratch and scratch.folder.is_local:
            self.decoded = Decoded(scratch, self.resources.decoded_budget)
        yield
        if self.decoded:
            self.decoded.close()

    def interrupt(self, error: BaseException) -> None:
        """Stop the tasks, and have the operation raise this error. It may be called from any thread."""
        self.root._interruption = error
        if graph := self.root._graph:
            graph.interrupt()

    def load(self, name: Hashable) -> Any:
        """Give the value that was saved under this name, or MISSING."""
        return self.checkpoints.load([(self._path, name)])[0] if self.checkpoints else MISSING

    def save(self, name: Hashable, value: object) -> None:
        if self.checkpoints:
            self.checkpoints.slot((self._path, name)).write(value)

    def checkpointed(self, name: Hashable, compute: Callable[[], T]) -> T:
        """Give the value that the first run to get here computed, so that a run that resumes plans as it did."""
        value = self.load(name)
        if value is MISSING:
            value = compute()
            self.save(name, value)
        return value

    def shard_count(self, name: Hashable, needed: int) -> int:
        """Give an earlier run's number of shards, whose work then counts, unless less memory now calls for more."""
        return max(needed, self.checkpointed(name, lambda: needed))

    def map(
        self,
        function: Callable[..., T],
        shared: Sequence[Any],
        work: Work,
        title: str,
        estimated_bytes: int,
        *,
        durable: bool = True,
    ) -> list[T]:
        """Call `function(context, *shared, *arguments)` for each entry of the work."""
        checkpoints = self.checkpoints if durable else None
        names = [(self._path, function.__name__, key) for key in work]
        results = checkpoints.load(names) if checkpoints else [MISSING] * len(work)
        missing = [number for number, result in enumerate(results) if result is MISSING]
        if len(missing) < len(work):
            reporter().note(f"{title}: {len(work) - len(missing):,} of {len(work):,} tasks were finished earlier")
        arguments = list(work.values())
        slots = [checkpoints.slot(names[number]) if checkpoints else None for number in missing]
        tasks = [OwnWork(arguments[number], slot) for number, slot in zip(missing, slots, strict=True)]
        if not tasks:
            return results
        new, _ = self._run(function, shared, tasks, title, estimated_bytes * len(missing) // len(work))
        for number, result in zip(missing, new, strict=True):
            results[number] = checkpoints.decode(result) if checkpoints and isinstance(result, Encoded) else result
        return results

    def produce(
        self,
        function: Callable[..., tuple[Any, T]],
        shared: Sequence[Any],
        work: Work,
        title: str,
        estimated_bytes: int,
        *,
        hold: bool,
    ) -> tuple[Sequence[Any] | Held, list[T]]:
        """Run map tasks, which each give map outputs and a small report. Gives all the outputs, and all the reports.

        With `hold`, the outputs may be in memory. They then stay on their workers, and have no checkpoints.
        """
        if hold and work and not self.in_process:
            tasks = [OwnWork(arguments) for arguments in work.values()]
            reports, held = self._run(function, shared, tasks, title, estimated_bytes, hold=True)
            return held, reports
        results = self.map(function, shared, work, title, estimated_bytes, durable=not hold)
        return [outputs for outputs, _ in results], [report for _, report in results]

    def _run(
        self,
        function: Callable[..., Any],
        shared: Sequence[Any],
        tasks: Sequence[OwnWork],
        title: str,
        estimated_bytes: int,
        hold: bool = False,
    ) -> tuple[list[Any], Held]:
        """Run tasks as one Dask graph, and show their progress."""
        with storage_errors():
            scratch = None if self.in_process else self.scratch
            graph = TaskGraph(self.engine, self.cluster.client, scratch, function, shared, tasks)
        root = self.root
        target = reporter()
        root._graph = graph
        rows: list[int] = []
        started = time.monotonic()
        try:
            if root._interruption:
                raise root._interruption
            with target.phase(title, estimated_bytes) as advance:

                def listen(message: Message) -> None:
                    if isinstance(message, str):
                        target.compiling()
                    else:
                        rows.append(message[0])
                        advance(*message)

                if self.in_process:
                    return graph.on_threads(self.resources.threads, listen), Held(())
                return graph.on_cluster(listen, hold)
        except Exception:
            if root._interruption:
                raise root._interruption from None
            raise
        finally:
            root._graph = None
            self.phases.append({"name": title, "rows": sum(rows), "seconds": round(time.monotonic() - started, 3)})
            release_freed()
