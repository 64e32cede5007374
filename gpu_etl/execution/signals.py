"""What passes between a running task and the client besides its result: progress out, and "stop" in.

A task may cover many partitions, and Dask can neither see into it nor interrupt it.
"""

import threading
import uuid
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field

from gpu_etl.engines.jit import on_compile

COMPILING = "compiling"
Message = tuple[int, int] | str

# The state of this process, by run.
_lock = threading.Lock()
_active: Counter["Channel"] = Counter()
_stopped: set["Channel"] = set()
_running: ContextVar["Channel | None"] = ContextVar("channel", default=None)
listeners: dict["Channel", Callable[[Message], None]] = {}


class Stopped(Exception):
    """Another task of the run failed, or the user interrupted it."""


@dataclass(frozen=True)
class Channel:
    """One run of one task graph."""

    topic: str = field(default_factory=lambda: f"gpu-etl-{uuid.uuid4().hex}")

    @contextmanager
    def task(self) -> Iterator[None]:
        """Count the calling thread as running one of this graph's tasks, for the length of the block."""
        with _lock:
            _active[self] += 1
        token = _running.set(self)
        try:
            self.check()
            yield
        finally:
            _running.reset(token)
            with _lock:
                _active[self] -= 1
                if not _active[self]:
                    del _active[self]

    @property
    def running(self) -> int:
        """How many of its tasks are running in this process."""
        return _active[self]

    def check(self) -> None:
        if self in _stopped or (self not in listeners and _is_cancelled()):
            raise Stopped

    def advance(self, rows: int, estimated_bytes: int) -> None:
        self.send((rows, estimated_bytes))
        self.check()

    def send(self, message: Message) -> None:
        """Pass a message to the client: directly within its process, and otherwise as an event of Dask's."""
        if listener := listeners.get(self):
            listener(message)
            return
        from distributed import get_worker

        with suppress(ValueError):  # not on a worker
            get_worker().log_event(self.topic, message)

    def stop(self) -> int:
        """Ask this process's tasks to stop, and return how many are still running."""
        with _lock:
            _stopped.add(self)
            return _active[self]


def check_running() -> None:
    """For a long loop that has no channel at hand: raises if its task has been told to stop."""
    if channel := _running.get():
        channel.check()


def _is_cancelled() -> bool:
    """Dask cancels the tasks of a client that was killed, but cannot end one that is running."""
    from distributed import get_worker

    with suppress(ValueError, KeyError, AttributeError):
        worker = get_worker()
        return worker.state.tasks[worker.get_current_task()].state == "cancelled"
    return False


def _announce_compiling() -> None:
    with _lock:
        channels = list(_active)
    for channel in channels:
        channel.send(COMPILING)


on_compile(_announce_compiling)
