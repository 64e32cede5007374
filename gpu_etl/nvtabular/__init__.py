"""NVTabular's names and arguments: `import gpu_etl.nvtabular as nvt`. docs/migrating.md lists what differs."""

from gpu_etl.core.schema import Tags
from gpu_etl.nvtabular import io, ops, utils
from gpu_etl.nvtabular.dataset import Dataset, Shuffle
from gpu_etl.nvtabular.schema import ColumnSchema, Schema
from gpu_etl.nvtabular.unsupported import refusing
from gpu_etl.nvtabular.utils import Distributed, Serial
from gpu_etl.nvtabular.workflow import Subgraph, Workflow
from gpu_etl.ops.graph import ColumnSelector, Node
from gpu_etl.version import __version__

ColumnGroup = ColumnSelector
WorkflowNode = Node

__all__ = [
    "ColumnGroup",
    "ColumnSchema",
    "ColumnSelector",
    "Dataset",
    "Distributed",
    "Schema",
    "Serial",
    "Shuffle",
    "Subgraph",
    "Tags",
    "Workflow",
    "WorkflowNode",
    "__version__",
    "io",
    "ops",
    "utils",
]

__getattr__ = refusing(
    __name__,
    loader="Use gpu_etl.torch.Loader; or Merlin's own loaders, which read what to_parquet writes.",
    inference="Serve with Workflow.load(path).transform_row(row), in any Python server; or export with to_triton.",
    framework_utils="Build the embedding tables from ops.get_embedding_sizes(workflow).",
    tools="`gpu-etl inspect` describes data.",
)
