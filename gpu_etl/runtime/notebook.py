"""Live progress in a Jupyter cell."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from html import escape
from typing import Any

PAUSE_SECONDS = 0.25  # between updates, and before the first, so that quick work leaves no trace


def is_notebook() -> bool:
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    return hasattr(shell, "kernel")


@contextmanager
def progress_bar(title: str, weight: int) -> Iterator[Callable[[int, int], None]]:
    """The display is made in the cell's own thread, since others may belong to no cell."""
    display, lock = sys.modules["IPython.display"].display, threading.Lock()
    handle: Any = display({"text/plain": "", "text/html": ""}, raw=True, display_id=True)
    rows, done, started = 0, 0, time.monotonic()
    shown = started

    def show(share: float, end: str = "") -> None:
        text = f"{title}: {rows:,} rows, {time.monotonic() - started:.1f} s{end}"
        handle.update(
            {"text/plain": text, "text/html": f'<progress value="{share:.3f}"></progress> {escape(text)}'}, raw=True
        )

    def advance(more_rows: int, more_weight: int) -> None:
        nonlocal rows, done, shown
        with lock:
            rows, done = rows + more_rows, done + more_weight
            if time.monotonic() - shown >= PAUSE_SECONDS:
                shown = time.monotonic()
                show(min(1, done / max(1, weight)))

    try:
        yield advance
    except BaseException:
        show(done / max(1, weight), ", stopped")
        raise
    if time.monotonic() - started >= PAUSE_SECONDS:
        show(1)
