"""How an engine says that it left some work to the host. The runtime listens, and logs each note once."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_heard: ContextVar[set[str] | None] = ContextVar("notes", default=None)


def note(message: str) -> None:
    if (heard := _heard.get()) is not None:
        heard.add(message)


@contextmanager
def noting(heard: set[str]) -> Iterator[None]:
    token = _heard.set(heard)
    try:
        yield
    finally:
        _heard.reset(token)
