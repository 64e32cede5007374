"""Engines: the only code that computes on columns."""

from gpu_etl.engines.base import Engine


def host_engine() -> Engine:
    """The CPU engine, which every process has."""
    from gpu_etl.engines.cpu.engine import CpuEngine

    return CpuEngine()
