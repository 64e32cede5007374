"""Where progress, notes and warnings go. The command replaces the quiet default with a display."""

import logging
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from inspect import currentframe

from gpu_etl.errors import GpuEtlWarning

# Called with the rows and the weight of each piece of work that is finished, from any thread.
Advance = Callable[[int, int], None]

_PACKAGE = os.path.dirname(os.path.dirname(__file__))


class Reporter:
    @contextmanager
    def phase(self, title: str, weight: int) -> Iterator[Advance]:
        self.note(title)
        yield lambda rows, weight: None

    def note(self, message: str) -> None:
        logging.getLogger("gpu_etl").info(message)

    def warn(self, message: str) -> None:
        level, frame = 1, currentframe()
        while frame and frame.f_code.co_filename.startswith(_PACKAGE):  # point at the user's line
            level, frame = level + 1, frame.f_back
        warnings.warn(message, GpuEtlWarning, stacklevel=level)

    def compiling(self) -> None:
        """A kernel was not in the cache."""


_current: ContextVar[Reporter | None] = ContextVar("reporter", default=None)
_collected: ContextVar[tuple[list[str], ...]] = ContextVar("warnings", default=())


def reporter() -> Reporter:
    return _current.get() or Reporter()


@contextmanager
def reporting_to(target: Reporter) -> Iterator[None]:
    token = _current.set(target)
    try:
        yield
    finally:
        _current.reset(token)


@contextmanager
def collected_warnings() -> Iterator[list[str]]:
    """Gather the warnings given inside the block, each of which is reported only once."""
    messages: list[str] = []
    token = _collected.set((*_collected.get(), messages))
    try:
        yield messages
    finally:
        _collected.reset(token)


def warn(*messages: str) -> None:
    for message in messages:
        is_new = not any(message in seen for seen in _collected.get())
        for seen in _collected.get():
            if message not in seen:
                seen.append(message)
        if is_new:
            reporter().warn(message)
