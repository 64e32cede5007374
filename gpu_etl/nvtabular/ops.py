"""What scripts take from `nvtabular.ops`: the operators of `gpu_etl.ops`, and the bases of their own."""

from gpu_etl import ops as _ops
from gpu_etl.core.errors import WorkflowError
from gpu_etl.nvtabular.custom import Operator, StatOperator
from gpu_etl.ops import *  # noqa: F403

# isort: split
# These take the place of the operators of the same names.
from gpu_etl.nvtabular.signatures import (
    Categorify,
    ColumnSimilarity,
    JoinExternal,
    JoinGroupby,
    TargetEncoding,
)

__all__ = [
    "Categorify",
    "ColumnSimilarity",
    "DataStats",
    "JoinExternal",
    "JoinGroupby",
    "Operator",
    "StatOperator",
    "TargetEncoding",
]
__all__ += [name for name in _ops.__all__ if name not in __all__]


def DataStats() -> None:
    raise WorkflowError(
        "There is no DataStats. `gpu-etl inspect PATH` describes data and fitted workflows, and "
        "dataset.to_ddf().describe() gives the range, mean and spread of each column."
    )
