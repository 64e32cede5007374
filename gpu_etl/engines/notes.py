"""How an engine says that it left some work to the host. The runtime listens, and logs each note once."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_heard: ContextVar[set[str] | None] = ContextVar("notes", default=None)


def note(message: str) -> None:
    """Tell the listener, if there is one, that some work went to the host."""
    heard = _heard.get()
    if heard is not None:
        heard.add(message)


@contextmanager
def noting(heard: set[str]) -> Iterator[None]:
    """Collect the notes of the block in this set."""
    token = _heard.set(heard)
    try:
        yield
    finally:
        _heard.reset(token)
