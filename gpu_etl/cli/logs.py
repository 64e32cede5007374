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
    time = datetime.now(UTC).isoformat(timespec="milliseconds")
    return json.dumps({"time": time, "level": level, "message": redacted(message), **details})


class _Handler(logging.Handler):
    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def emit(self, record: logging.LogRecord) -> None:
        level, message = record.levelname.lower(), self.format(record).strip()
        line = json_line(level, message, source=record.name) if self._as_json else redacted(f"{record.name}: {message}")
        print(line, file=sys.stderr, flush=True)


@contextmanager
def libraries_routed(as_json: bool, level: int) -> Iterator[None]:
    """Dask logs a traceback for every failure that we then explain, so a job shows its log only with --debug."""
    import dask

    loggers = [logging.getLogger(name) for name in _LOGGERS]
    before = [(logger.handlers, logger.propagate, logger.level) for logger in loggers]
    for logger in loggers:
        logger.handlers, logger.propagate = [_Handler(as_json)], False
        logger.setLevel({"gpu_etl": logging.INFO, "py.warnings": logging.WARNING}.get(logger.name, level))
    logging.captureWarnings(True)
    try:
        # Importing `distributed` would otherwise set its loggers up anew.
        with dask.config.set({"distributed.logging": {"version": 1, "disable_existing_loggers": False}}):
            yield
    finally:
        logging.captureWarnings(False)
        for logger, (logger.handlers, logger.propagate, old) in zip(loggers, before, strict=True):
            logger.setLevel(old)


def dask_setup(worker: Any) -> None:
    """As a preload, for the workers of `gpu-etl cluster`."""
    worker.routed_logs = libraries_routed(os.environ.get(VARIABLE) == "json", logging.WARNING)
    worker.routed_logs.__enter__()
