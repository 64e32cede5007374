"""Where progress, notes and warnings go. The command replaces the default with its own display."""

import logging
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from inspect import currentframe

from gpu_etl.core.diagnostics import Diagnostics
from gpu_etl.core.errors import GpuEtlWarning
from gpu_etl.core.live_progress import progress_bar

# Called with the rows and the estimated bytes of each piece of work that is finished, from any thread.
Advance = Callable[[int, int], None]

_PACKAGE = os.path.dirname(os.path.dirname(__file__))


class Reporter:
    """Sends progress, notes and warnings to where a Python caller expects them. The command has a subclass."""

    def __init__(self) -> None:
        self.notified: set[str] = set()

    @contextmanager
    def phase(self, title: str, estimated_bytes: int) -> Iterator[Advance]:
        """Show the progress of one phase of work, for as long as the block runs."""
        self.note(title)
        with progress_bar(title, estimated_bytes) as advance:
            yield advance

    def note(self, message: str) -> None:
        """Log a message that needs no attention."""
        logging.getLogger("gpu_etl").info(message)

    def notify(self, message: str) -> None:
        """Log a message at a level that Python shows even where logging was never set up."""
        logging.getLogger("gpu_etl").warning(message)

    def warn(self, message: str) -> None:
        """Give a Python warning that points at the user's own line."""
        level = 1
        frame = currentframe()
        while frame and frame.f_code.co_filename.startswith(_PACKAGE):
            level += 1
            frame = frame.f_back
        warnings.warn(message, GpuEtlWarning, stacklevel=level)

    def check(self) -> None:
        """Raise if the job is to stop. It is called during a long wait."""

    def compiling(self) -> None:
        """Tell the user, if it helps, that a kernel was not in the cache and is being compiled."""


_default = Reporter()
_current: ContextVar[Reporter | None] = ContextVar("reporter", default=None)
_collected: ContextVar[tuple[list[str], ...]] = ContextVar("warnings", default=())


def reporter() -> Reporter:
    """Give the reporter that is in effect here."""
    return _current.get() or _default


@contextmanager
def reporting_to(target: Reporter) -> Iterator[None]:
    """Send everything that is reported inside the block to `target`."""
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


def notify(*messages: str) -> None:
    """Tell the user where the work runs, if that is not where they may think.

    Each message is given once a command, or once a Python process.
    """
    target = reporter()
    for message in messages:
        if message not in target.notified:
            target.notified.add(message)
            target.notify(message)


def report(*found: Diagnostics) -> None:
    """Merge tasks' diagnostics, and give their notes and warnings."""
    total = Diagnostics()
    for diagnostics in found:
        total.update(diagnostics)
    notify(*sorted(total.notes))
    warn(*total.messages())


def warn(*messages: str) -> None:
    """Give warnings, and add them to every open `collected_warnings`. One that is already there is not repeated."""
    for message in messages:
        is_new = not any(message in seen for seen in _collected.get())
        for seen in _collected.get():
            if message not in seen:
                seen.append(message)
        if is_new:
            reporter().warn(message)
