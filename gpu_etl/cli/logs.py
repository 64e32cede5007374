"""One form for every line of the log, plain or JSON: ours, Dask's and Python's warnings alike."""

import json
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import Any

from gpu_etl.core.redaction import redacted

VARIABLE = "GPU_ETL_LOG_FORMAT"
_LOGGERS = "distributed", "distributed.client", "tornado", "tornado.application", "asyncio", "py.warnings", "gpu_etl"


def json_line(level: str, message: str, **details: Any) -> str:
    """Write one line of the JSON log."""
    time = datetime.now(UTC).isoformat(timespec="milliseconds")
    return json.dumps({"time": time, "level": level, "message": redacted(message), **details})


class _Handler(logging.Handler):
    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def emit(self, record: logging.LogRecord) -> None:
        level = record.levelname.lower()
        message = self.format(record).strip()
        line = json_line(level, message, source=record.name) if self._as_json else redacted(f"{record.name}: {message}")
        print(line, file=sys.stderr, flush=True)


@contextmanager
def route_libraries(as_json: bool, level: int) -> Iterator[None]:
    """Send the libraries' logs from `level` up, and Python's warnings, through our handler while the block runs.

    Dask logs a traceback for every failure that we then explain, so a job shows its log only with --debug.
    """
    import dask

    loggers = [logging.getLogger(name) for name in _LOGGERS]
    before = [(logger.handlers, logger.propagate, logger.level) for logger in loggers]
    for logger in loggers:
        logger.handlers = [_Handler(as_json)]
        logger.propagate = False
        logger.setLevel({"gpu_etl": logging.INFO, "py.warnings": logging.WARNING}.get(logger.name, level))
    logging.captureWarnings(True)
    try:
        # Importing `distributed` would otherwise set its loggers up anew.
        with dask.config.set({"distributed.logging": {"version": 1, "disable_existing_loggers": False}}):
            yield
    finally:
        logging.captureWarnings(False)
        for logger, (handlers, propagate, old_level) in zip(loggers, before, strict=True):
            logger.handlers = handlers
            logger.propagate = propagate
            logger.setLevel(old_level)


def dask_setup(worker: Any) -> None:
    """Route the logs of a worker of `gpu-etl cluster`. Dask calls this, since the module is a preload."""
    worker.routed_logs = route_libraries(os.environ.get(VARIABLE) == "json", logging.WARNING)
    worker.routed_logs.__enter__()
