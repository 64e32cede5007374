"""Running checks in a process of their own.

A faulty kernel can crash its process, hang it, or leave its CUDA context unusable. None of these may end the selftest
or fail the checks that follow, so the process is replaced whenever one of them happens.
"""

import faulthandler
import logging
import multiprocessing
import os
import sys
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress

import psutil

from gpu_etl.core.errors import GpuEtlWarning
from gpu_etl.tools.selftest.checks import Check, Outcome, attempt

PROBE_SECONDS = 60


class Isolation:
    """A child process for checks, which is started when it is first needed."""

    def __init__(self) -> None:
        self._pool: ProcessPoolExecutor | None = None
        self._child: psutil.Process | None = None

    def run(self, check: Check) -> Outcome:
        """Run a check in the child. A child that hangs, crashes or loses its device is ended, and later replaced."""
        started = time.perf_counter()
        try:
            outcome = self._started().submit(_watched_attempt, check).result(check.seconds)
        except TimeoutError:
            problem = f"it gave no answer in {check.seconds:.0f} s"
        except BrokenProcessPool:
            problem = "its process crashed"
        else:
            if not outcome.passed and not self._is_healthy():
                self.close()
            return outcome
        self.close()
        return Outcome(False, time.perf_counter() - started, problem)

    def _started(self) -> ProcessPoolExecutor:
        """Give the pool of one child process, starting it if there is none."""
        if self._pool is None:
            self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), initializer=_quieten)
            self._child = psutil.Process(self._pool.submit(os.getpid).result())
        return self._pool

    def _is_healthy(self) -> bool:
        """Tell whether the child still answers, and can still use its device."""
        try:
            return self._started().submit(attempt, _touch_device).result(PROBE_SECONDS).passed
        except (TimeoutError, BrokenProcessPool):
            return False

    def close(self) -> None:
        """End the process, and any workers that a check has left behind."""
        if self._pool is None:
            return
        processes = []
        if self._child is not None:
            with suppress(psutil.NoSuchProcess):
                processes = [self._child, *self._child.children(recursive=True)]
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self._pool.shutdown(cancel_futures=True)
        self._pool = self._child = None


def _watched_attempt(check: Check) -> Outcome:
    """Run a check, and print where each thread is shortly before it counts as hung."""
    faulthandler.dump_traceback_later(0.95 * check.seconds)
    try:
        return attempt(check.function)
    finally:
        faulthandler.cancel_dump_traceback_later()


def _quieten() -> None:
    """Keep standard output for the report, and drop the warnings that checks provoke on purpose."""
    os.dup2(sys.stderr.fileno(), 1)
    faulthandler.enable()  # so that a crash says where it was
    warnings.simplefilter("ignore", GpuEtlWarning)
    logging.getLogger("gpu_etl").setLevel(logging.ERROR)


def _touch_device() -> None:
    """Raise if an earlier fault has broken this process's CUDA context, as an illegal address does for good."""
    if cupy := sys.modules.get("cupy"):
        cupy.asnumpy(cupy.zeros(1, "int64"))
