"""Turn click logs and tables into training data for recommender models.

The public API is `__all__` here and in `gpu_etl.ops`, with `gpu_etl.torch` and `gpu_etl.nvtabular`. Every other
module is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from gpu_etl.core.errors import (
    CheckFailed,
    ClusterError,
    DataError,
    GpuEtlError,
    GpuEtlWarning,
    InputNotReady,
    OutputError,
    WorkflowError,
)
from gpu_etl.version import __version__

if TYPE_CHECKING:
    from gpu_etl import ops
    from gpu_etl.api.dataset import Dataset
    from gpu_etl.api.workflow import Workflow
    from gpu_etl.clusters.cluster import cluster
    from gpu_etl.core.schema import ColumnSchema, Schema, Tags
    from gpu_etl.engines.gpu.hardware import device_mem_size, pynvml_mem_size
    from gpu_etl.execution.sinks.parquet import Shuffle
    from gpu_etl.exports import export
    from gpu_etl.job import cancel, status, submit
    from gpu_etl.ops.graph import ColumnSelector

__all__ = [
    "CheckFailed",
    "ClusterError",
    "ColumnSchema",
    "ColumnSelector",
    "DataError",
    "Dataset",
    "GpuEtlError",
    "GpuEtlWarning",
    "InputNotReady",
    "OutputError",
    "Schema",
    "Shuffle",
    "Tags",
    "Workflow",
    "WorkflowError",
    "__version__",
    "cancel",
    "cluster",
    "device_mem_size",
    "export",
    "ops",
    "pynvml_mem_size",
    "status",
    "submit",
]

# Imported on first use, so that `gpu-etl --help` loads neither pandas, Dask nor numba.
_HOMES = {
    "ColumnSchema": "core.schema",
    "ColumnSelector": "ops.graph",
    "Dataset": "api.dataset",
    "Schema": "core.schema",
    "Shuffle": "execution.sinks.parquet",
    "Tags": "core.schema",
    "Workflow": "api.workflow",
    "cancel": "job",
    "cluster": "clusters.cluster",
    "device_mem_size": "engines.gpu.hardware",
    "export": "exports",
    "pynvml_mem_size": "engines.gpu.hardware",
    "status": "job",
    "submit": "job",
}


def __getattr__(name: str) -> Any:
    if name == "ops":
        return import_module("gpu_etl.ops")
    if name in _HOMES:
        return getattr(import_module(f"gpu_etl.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'gpu_etl' has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
