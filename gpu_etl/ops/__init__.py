"""The operators. docs/operators.md defines each."""

from gpu_etl.ops.categorify import Categorify
from gpu_etl.ops.ids import OffsetIds, SpreadIds
from gpu_etl.ops.metadata import AddMetadata, Rename
from gpu_etl.ops.missing import FillMissing
from gpu_etl.ops.numeric import Clip, LogOp, Normalize

__all__ = ["AddMetadata", "Categorify", "Clip", "FillMissing", "LogOp", "Normalize", "OffsetIds", "Rename", "SpreadIds"]
