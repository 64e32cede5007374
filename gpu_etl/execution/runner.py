"""Running an operation's stages on the cluster in use, and skipping those that an earlier run finished."""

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
from gpu_etl.execution.tasks import Held, TaskGraph
from gpu_etl.sources.decoded import Decoded
from gpu_etl.storage.location import storage_errors
from gpu_etl.storage.scratch import Scratch

T = TypeVar("T")

# Each task's own arguments, by a key that tells its work from any other's under the same runner.
Work = Mapping[Any, Sequence[Any]]


class Runner:
    """With `checkpoints`, whatever finishes is recorded under a name: this runner's path, a function, and a task's key.

    So a record is only ever found by the same work, however differently a later run plans the rest.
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
        self.decoded: Decoded | None = None  # the root's
        self._root: Runner | None = None
        self._given_scratch, self._path = scratch, tuple[Hashable, ...]()
        self._stage: TaskGraph | None = None
        self._interruption: BaseException | None = None

    @property
    def root(self) -> "Runner":
        """The whole operation's."""
        return self._root or self

    def within(self, *name: Hashable) -> "Runner":
        """For a part of the operation. It sees the cluster as it is now."""
        inner = copy.copy(self)
        inner._root, inner._path, inner.resources = self.root, (*self._path, name), self.cluster._resources()
        return inner

    @cached_property
    def _own_scratch(self) -> Scratch | None:
        with storage_errors():
            return self._given_scratch or self.cluster._new_scratch()

    @property
    def scratch(self) -> Scratch | None:
        """This part's own, which `clear` removes. None where the workers have no storage in common."""
        scratch = self.root._own_scratch
        for name in self._path:
            scratch = scratch and scratch.part(digest_of(name)[:12])
        return scratch

    def clear(self) -> None:
        if self.scratch:
            self.scratch.clear()

    @property
    def in_process(self) -> bool:
        return self.cluster.client is None

    @contextmanager
    def keeping_decoded(self) -> Iterator[None]:
        """What the CPU engine's threads read in here, they need not decode again later in the operation."""
        scratch = self.within("decoded").scratch
        if self.in_process and self.engine.name == "cpu" and scratch and scratch.folder.is_local:
            self.decoded = Decoded(scratch, self.resources.decoded_budget)
        yield
        if self.decoded:
            self.decoded.close()

    def interrupt(self, error: BaseException) -> None:
        """From any thread: stop the tasks, and have the operation raise this."""
        self.root._interruption = error
        if stage := self.root._stage:
            stage.interrupt()

    def load(self, name: Hashable) -> Any:
        return self.checkpoints.load([(self._path, name)])[0] if self.checkpoints else MISSING

    def save(self, name: Hashable, value: object) -> None:
        if self.checkpoints:
            self.checkpoints.slot((self._path, name)).write(value)

    def checkpointed(self, name: Hashable, compute: Callable[[], T]) -> T:
        """As the first run to get here found it."""
        if (value := self.load(name)) is MISSING:
            self.save(name, value := compute())
        return value

    def shard_count(self, name: Hashable, needed: int) -> int:
        """An earlier run's, whose work then counts; unless there is less memory now, and more are needed."""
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
        """Call `function(context, *shared, *arguments)` for each piece of work."""
        checkpoints = self.checkpoints if durable else None
        names = [(self._path, function.__name__, key) for key in work]
        results = checkpoints.load(names) if checkpoints else [MISSING] * len(work)
        missing = [number for number, result in enumerate(results) if result is MISSING]
        if len(missing) < len(work):
            reporter().note(f"{title}: {len(work) - len(missing):,} of {len(work):,} tasks were finished earlier")
        arguments = list(work.values())
        tasks = [(arguments[number], checkpoints and checkpoints.slot(names[number])) for number in missing]
        new = self._run(function, shared, tasks, title, estimated_bytes * len(missing) // len(work))[0] if tasks else []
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
        """For tasks that give parcels and a report. With `hold`, the parcels may be in memory, and are not recorded.

        The first result is for a later stage to share.
        """
        if hold and work and not self.in_process:
            reports, held = self._run(
                function, shared, [(own, None) for own in work.values()], title, estimated_bytes, True
            )
            return held, reports
        results = self.map(function, shared, work, title, estimated_bytes, durable=not hold)
        return [parcels for parcels, _ in results], [report for _, report in results]

    def _run(
        self,
        function: Callable[..., Any],
        shared: Sequence[Any],
        tasks: Sequence[tuple[Sequence[Any], Any]],
        title: str,
        estimated_bytes: int,
        hold: bool = False,
    ) -> tuple[list[Any], Held]:
        with storage_errors():
            stage = TaskGraph(
                self.engine, self.cluster.client, None if self.in_process else self.scratch, function, shared
            )
        for arguments, slot in tasks:
            stage.add(arguments, slot)
        root, target = self.root, reporter()
        root._stage, rows, started = stage, list[int](), time.monotonic()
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
                    return stage.on_threads(self.resources.threads, listen), Held(())
                return stage.on_cluster(listen, hold)
        except Exception:
            if root._interruption:
                raise root._interruption from None
            raise
        finally:
            root._stage = None
            self.phases.append({"name": title, "rows": sum(rows), "seconds": round(time.monotonic() - started, 3)})
            release_freed()
