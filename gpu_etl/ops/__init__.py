"""The operators. docs/operators.md defines each."""

from gpu_etl.ops.buckets import Bucketize, HashBucket, HashedCross
from gpu_etl.ops.by_key import JoinGroupby, TargetEncoding
from gpu_etl.ops.categorify import Categorify, get_embedding_sizes
from gpu_etl.ops.convert import Cast, ReduceDtypeSize, Split
from gpu_etl.ops.dates import DateParts
from gpu_etl.ops.functions import Expression, LambdaOp, UserOperator
from gpu_etl.ops.graph import ColumnSelector
from gpu_etl.ops.ids import OffsetIds, SpreadIds
from gpu_etl.ops.join import ColumnSimilarity, JoinExternal
from gpu_etl.ops.lists import ListSlice, ValueCount
from gpu_etl.ops.metadata import (
    AddMetadata,
    AddProperties,
    AddTags,
    DropLowCardinality,
    Rename,
    TagAsItemFeatures,
    TagAsItemID,
    TagAsUserFeatures,
    TagAsUserID,
)
from gpu_etl.ops.missing import FillMedian, FillMissing
from gpu_etl.ops.numeric import Clip, LogOp, Normalize, NormalizeMinMax
from gpu_etl.ops.over_time import History, Rolling, TimeSince
from gpu_etl.ops.rows import Dropna, Filter
from gpu_etl.ops.sequences import DifferenceLag, Groupby, Sessionize

__all__ = [
    "AddMetadata",
    "AddProperties",
    "AddTags",
    "Bucketize",
    "Cast",
    "Categorify",
    "Clip",
    "ColumnSelector",
    "ColumnSimilarity",
    "DateParts",
    "DifferenceLag",
    "DropLowCardinality",
    "Dropna",
    "Expression",
    "FillMedian",
    "FillMissing",
    "Filter",
    "Groupby",
    "HashBucket",
    "HashedCross",
    "History",
    "JoinExternal",
    "JoinGroupby",
    "LambdaOp",
    "ListSlice",
    "LogOp",
    "Normalize",
    "NormalizeMinMax",
    "OffsetIds",
    "ReduceDtypeSize",
    "Rename",
    "Rolling",
    "Sessionize",
    "Split",
    "SpreadIds",
    "TagAsItemFeatures",
    "TagAsItemID",
    "TagAsUserFeatures",
    "TagAsUserID",
    "TargetEncoding",
    "TimeSince",
    "UserOperator",
    "ValueCount",
    "get_embedding_sizes",
]
