"""Engines: the only code that computes on columns."""

from typing import cast

from gpu_etl.engines.base import Column, Engine, Frame


def host_engine() -> Engine:
    """Give the CPU engine, which every process has."""
    from gpu_etl.engines.cpu.engine import CpuEngine

    return CpuEngine()


def gpu_engine() -> Engine:
    """Give the GPU engine. It loads RAPIDS only in a process that computes with it."""
    from gpu_etl.engines.gpu import GpuHandle

    return cast(Engine, GpuHandle())


def engine_of(column: Column) -> Engine:
    """Give the engine that a column belongs to."""
    return host_engine() if type(column).__module__.startswith("pyarrow") else gpu_engine()


def moved(frame: Frame, engine: Engine) -> Frame:
    """Give a frame in this engine's columns, copying those that belong to the other engine."""
    owners = {name: engine_of(column) for name, column in frame.items()}
    return {
        name: frame[name] if owner.name == engine.name else engine.from_arrow(owner.to_arrow(frame[name]))
        for name, owner in owners.items()
    }
