"""Progress on standard error: bars on a terminal, and plain lines anywhere else."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from gpu_etl.engines.jit import on_compile
from gpu_etl.runtime.reporting import Advance, Reporter, reporting_to

LINE_SECONDS = 30


class _Meter:
    def __init__(self, weight: int) -> None:
        self.weight, self.done, self.rows = max(1, weight), 0, 0
        self.started = self.printed = time.monotonic()

    def status(self, finished: bool = False) -> str:
        seconds = max(time.monotonic() - self.started, 1e-6)
        rate = f"{self.rows:,} rows, {self.rows / seconds:,.0f} rows/s"
        if finished:
            return f"{rate}, {seconds:.1f} s"
        if self.done >= self.weight:
            return f"{rate}, finishing"
        return f"{rate}, {timedelta(seconds=round(seconds * (self.weight / self.done - 1)))} left" if self.done else ""


class TerminalReporter(Reporter):
    def __init__(self) -> None:
        super().__init__()
        self._console = Console(stderr=True, highlight=False, markup=False, emoji=False)
        self._lock = threading.RLock()
        self._told_of_compiling = False

    @contextmanager
    def phase(self, title: str, weight: int) -> Iterator[Advance]:
        meter, console = _Meter(weight), self._console
        columns = TextColumn("{task.description}", markup=False), BarColumn(24), TextColumn("{task.fields[status]}")
        bar = Progress(*columns, console=console, transient=True, redirect_stdout=False)
        task = bar.add_task(title, total=meter.weight, status="")

        def advance(rows: int, weight: int) -> None:
            with self._lock:
                meter.rows, meter.done = meter.rows + rows, meter.done + weight
                bar.update(task, completed=meter.done, status=meter.status())
                if not console.is_terminal and time.monotonic() - meter.printed > LINE_SECONDS:
                    meter.printed = time.monotonic()
                    self.note(f"{title}: {min(1, meter.done / meter.weight):.0%}, {meter.status()}")

        with bar if console.is_terminal else nullcontext():
            yield advance
        self.note(f"{title}: {meter.status(finished=True)}")

    def note(self, message: str) -> None:
        self._console.print(message, soft_wrap=True)

    notify = note

    def warn(self, message: str) -> None:
        self._console.print(f"warning: {message}", style="yellow", soft_wrap=True)

    def compiling(self) -> None:
        with self._lock:
            if not self._told_of_compiling:
                self._told_of_compiling = True
                self.note("Compiling kernels for this machine. Later runs skip this.")


@contextmanager
def terminal_progress() -> Iterator[None]:
    reporter = TerminalReporter()
    stop_listening = on_compile(reporter.compiling)
    try:
        with reporting_to(reporter):
            yield
    finally:
        stop_listening()
