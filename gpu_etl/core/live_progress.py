"""Live progress for Python callers: in a Jupyter cell, or on a terminal."""

import shutil
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from html import escape
from typing import Any, Protocol

PAUSE_SECONDS = 0.25  # between updates, and before the first, so that quick work leaves no trace


class Display(Protocol):
    def show(self, share: float, text: str) -> None:
        """Replace what was shown before."""

    def close(self) -> None: ...


class _Cell:
    """Shows progress in a notebook's cell. It is made in the cell's own thread, since others may belong to no cell."""

    def __init__(self) -> None:
        display = sys.modules["IPython.display"].display
        self._handle: Any = display({"text/plain": "", "text/html": ""}, raw=True, display_id=True)

    def show(self, share: float, text: str) -> None:
        html = f'<progress value="{share:.3f}"></progress> {escape(text)}'
        self._handle.update({"text/plain": text, "text/html": html}, raw=True)

    def close(self) -> None:
        pass


class _TerminalLine:
    """One line of standard error, which is written over."""

    def __init__(self) -> None:
        self._width = 0

    def show(self, share: float, text: str) -> None:
        line = f"{share:4.0%} {text}"[: shutil.get_terminal_size().columns - 1]
        print(f"\r{line:{self._width}}", end="", file=sys.stderr, flush=True)
        self._width = len(line)

    def close(self) -> None:
        if self._width:
            print(file=sys.stderr, flush=True)


def _open_display() -> Display | None:
    """Open a display in a notebook or on a terminal, or give None where nobody is watching."""
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    if hasattr(shell, "kernel"):
        return _Cell()
    is_terminal = getattr(sys.stderr, "isatty", lambda: False)()
    return _TerminalLine() if is_terminal else None


@contextmanager
def progress_bar(title: str, estimated_bytes: int) -> Iterator[Callable[[int, int], None]]:
    """Give a function that takes the rows and the bytes of finished work, and shows them if someone is watching."""
    display = _open_display()
    if display is None:
        yield lambda rows, estimated_bytes: None
        return
    lock = threading.Lock()
    rows = done_bytes = 0
    started = shown = time.monotonic()

    def show(share: float, end: str = "") -> None:
        display.show(share, f"{title}: {rows:,} rows, {time.monotonic() - started:.1f} s{end}")

    def advance(more_rows: int, more_bytes: int) -> None:
        nonlocal rows, done_bytes, shown
        with lock:
            rows += more_rows
            done_bytes += more_bytes
            if time.monotonic() - shown >= PAUSE_SECONDS:
                shown = time.monotonic()
                show(min(1, done_bytes / max(1, estimated_bytes)))

    try:
        yield advance
    except BaseException:
        if shown > started:
            show(min(1, done_bytes / max(1, estimated_bytes)), ", stopped")
        raise
    else:
        if time.monotonic() - started >= PAUSE_SECONDS:
            show(1)
    finally:
        display.close()
