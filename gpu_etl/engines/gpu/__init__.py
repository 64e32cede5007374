"""The GPU engine. Importing this package imports no GPU library."""

from typing import Any


class GpuHandle:
    """Stands for the engine in task graphs, which a client and a scheduler with no GPU must be able to hold."""

    name = "gpu"
    # The second is raised when a column of 2 ** 31 rows or list elements would go to cuDF or to the host.
    out_of_memory = (MemoryError, OverflowError)

    def __getattr__(self, primitive: str) -> Any:
        if primitive.startswith("_"):
            raise AttributeError(primitive)
        from gpu_etl.engines.gpu.trial import loaded_engine

        return getattr(loaded_engine(), primitive)
