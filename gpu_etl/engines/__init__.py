"""Engines: the only code that computes on columns."""

from typing import cast

from gpu_etl.engines.base import Column, Engine, Frame


def host_engine() -> Engine:
    """The CPU engine, which every process has."""
    from gpu_etl.engines.cpu.engine import CpuEngine

    return CpuEngine()


def gpu_engine() -> Engine:
    """It loads RAPIDS only in a process that computes with it."""
    from gpu_etl.engines.gpu import GpuHandle

    return cast(Engine, GpuHandle())


def engine_of(column: Column) -> Engine:
    return host_engine() if type(column).__module__.startswith("pyarrow") else gpu_engine()


def moved(frame: Frame, engine: Engine) -> Frame:
    """The frame in this engine's columns, whichever it came in."""
    owners = {name: engine_of(column) for name, column in frame.items()}
    return {
        name: frame[name] if owner.name == engine.name else engine.from_arrow(owner.to_arrow(frame[name]))
        for name, owner in owners.items()
    }
