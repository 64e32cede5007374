"""Progress on standard error: bars on a terminal, and plain lines or JSON anywhere else."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from gpu_etl.cli.logs import json_line
from gpu_etl.core.reporting import Advance, Reporter, reporting_to
from gpu_etl.engines.jit import on_compile

LINE_SECONDS = 30


class _Meter:
    """Counts the finished work of one phase."""

    def __init__(self, estimated_bytes: int) -> None:
        self.estimated_bytes = max(1, estimated_bytes)
        self.done_bytes = 0
        self.rows = 0
        self.started = self.printed = time.monotonic()

    def status(self, finished: bool = False) -> str:
        """Word the rows so far and their rate, with the time that is left or that it took."""
        seconds = max(time.monotonic() - self.started, 1e-6)
        rate = f"{self.rows:,} rows, {self.rows / seconds:,.0f} rows/s"
        if finished:
            return f"{rate}, {seconds:.1f} s"
        if self.done_bytes >= self.estimated_bytes:
            return f"{rate}, finishing"
        if not self.done_bytes:
            return ""
        seconds_left = seconds * (self.estimated_bytes / self.done_bytes - 1)
        return f"{rate}, {timedelta(seconds=round(seconds_left))} left"


class TerminalReporter(Reporter):
    """Shows a command's progress, notes and warnings on standard error."""

    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json
        terminal = False if as_json else None
        self._console = Console(stderr=True, highlight=False, markup=False, emoji=False, force_terminal=terminal)
        self._lock = threading.RLock()
        self._told_of_compiling = False

    @contextmanager
    def phase(self, title: str, estimated_bytes: int) -> Iterator[Advance]:
        meter = _Meter(estimated_bytes)
        console = self._console
        columns = TextColumn("{task.description}", markup=False), BarColumn(24), TextColumn("{task.fields[status]}")
        bar = Progress(*columns, console=console, transient=True, redirect_stdout=False)
        task = bar.add_task(title, total=meter.estimated_bytes, status="")

        def advance(rows: int, estimated_bytes: int) -> None:
            with self._lock:
                meter.rows += rows
                meter.done_bytes += estimated_bytes
                bar.update(task, completed=meter.done_bytes, status=meter.status())
                if not console.is_terminal and time.monotonic() - meter.printed > LINE_SECONDS:
                    meter.printed = time.monotonic()
                    share = min(1, meter.done_bytes / meter.estimated_bytes)
                    self._log(
                        "info", f"{title}: {share:.0%}, {meter.status()}", phase=title, progress=share, rows=meter.rows
                    )

        with bar if console.is_terminal else nullcontext():
            yield advance
        self._log("info", f"{title}: {meter.status(finished=True)}", phase=title, progress=1, rows=meter.rows)

    def _log(self, level: str, message: str, **details: object) -> None:
        if self._as_json:
            self._console.print(json_line(level, message, **details), soft_wrap=True)
        elif level == "info":
            self._console.print(message, soft_wrap=True)
        else:
            self._console.print(f"warning: {message}", style="yellow", soft_wrap=True)

    def note(self, message: str) -> None:
        self._log("info", message)

    notify = note

    def warn(self, message: str) -> None:
        self._log("warning", message)

    def compiling(self) -> None:
        with self._lock:
            if not self._told_of_compiling:
                self._told_of_compiling = True
                self.note("Compiling kernels for this machine. Later runs skip this.")


@contextmanager
def terminal_progress(as_json: bool) -> Iterator[None]:
    """Report to standard error while the block runs."""
    reporter = TerminalReporter(as_json)
    stop_listening = on_compile(reporter.compiling)
    try:
        with reporting_to(reporter):
            yield
    finally:
        stop_listening()
