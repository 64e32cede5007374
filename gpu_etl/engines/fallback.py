"""Doing work on the host when the device has no room for it. The engines give the same values."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar

from gpu_etl.core.diagnostics import Diagnostics
from gpu_etl.core.names import counted
from gpu_etl.engines import host_engine
from gpu_etl.engines.base import Engine
from gpu_etl.engines.notes import noting

T = TypeVar("T")


@dataclass(frozen=True)
class OutOfMemory:
    """The diagnostic that counts what did not fit on the device. Its topic says what was done in its place."""

    topic: str
    noun: str
    position = ()

    def message(self, count: int) -> str:
        return f"{counted(count, self.noun)} did not fit in GPU memory, and {self.topic}."


_ON_HOST = OutOfMemory("ran on the host. The result is the same", "step")


def on_device_or_host(engine: Engine, diagnostics: Diagnostics, work: Callable[[Engine], T]) -> T:
    """Do work that cannot be split by rows on the engine, or on the host if the device has no room.

    The work may be tried twice, so it must change nothing before it has all its results.
    """
    with suppress(*engine.out_of_memory), noting(diagnostics.notes):
        return work(engine)
    diagnostics.add(_ON_HOST, 1)
    return work(host_engine())
