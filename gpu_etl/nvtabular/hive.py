"""`to_parquet(partition_on=...)`: an output of its own for each value, in a folder named `column=value`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

import pyarrow as pa

from gpu_etl.api.dataset import Dataset
from gpu_etl.api.workflow import Workflow
from gpu_etl.core.errors import ClusterError, OutputError, WorkflowError
from gpu_etl.core.schema import ColumnSchema
from gpu_etl.engines.base import Engine, Frame
from gpu_etl.engines.cpu.tuples import members_of
from gpu_etl.engines.keyed.keys import joined
from gpu_etl.engines.portable import filled_like, marked_rows
from gpu_etl.execution.runner import Runner
from gpu_etl.execution.sinks.parquet import WriteOptions
from gpu_etl.ops import Categorify
from gpu_etl.ops.base import Inputs, Operator, Output, Results, flatten, passed_on, require_single
from gpu_etl.ops.graph import as_node
from gpu_etl.ops.row_work import Selecting
from gpu_etl.plan.fitted import FittedGraph
from gpu_etl.storage.files import HIVE_NULL
from gpu_etl.storage.location import Location, storage_errors

MOST_FOLDERS = 1000


@dataclass(frozen=True)
class _Key(Operator):
    """Joins its columns into one column of text, named `key`."""

    def outputs(self, inputs: Inputs, results: Results) -> list[Output]:
        first, *others = (column.name for column in require_single(self, flatten(inputs)))
        return [Output(ColumnSchema("key", "string"), first, compute=joined, others=others)]


@dataclass(frozen=True)
class _WithKey(Operator):
    """Keeps the rows that have one key, and leaves out the key's columns."""

    names: Any
    key: str

    def outputs(self, inputs: Inputs, results: Results) -> list[Output]:
        work = Selecting("partition_on", tuple(self.names), self._choose)
        return passed_on((column for column in flatten(inputs) if column.name not in self.names), work)

    def _choose(self, engine: Engine, frame: Frame) -> Frame:
        keys = joined(engine, *frame.values())
        is_wanted = engine.are_equal(keys, filled_like(engine, keys, self.key, len(keys)))
        return {"rows": marked_rows(engine, is_wanted)}


def write_hive(
    data: Dataset, names: Sequence[str], root: Location, write: Callable[[Dataset, Location], Any]
) -> dict[str, Any]:
    """Write a folder for each key. The rows are transformed once, into scratch space, and read there for each."""
    with storage_errors():
        if earlier := [child for child in root.children() if child.name.startswith(f"{names[0]}=")]:
            raise OutputError(f"{earlier[0]} would mix with the new folders. Delete it, or choose another folder.")
    scratch = Runner().scratch
    if scratch is None:
        raise ClusterError("partition_on needs scratch space that all workers see: ge.cluster(work_dir=...).")
    data._write(scratch.made() / "rows", WriteOptions(), overwrite=False)
    rows = Dataset(scratch.folder / "rows")
    keys = Workflow(list(names) >> _Key() >> Categorify()).fit(rows).vocabulary("key")["value"]
    if len(keys) > MOST_FOLDERS:
        raise WorkflowError(f"partition_on would make {len(keys):,} folders, and makes at most {MOST_FOLDERS:,}.")
    dtypes = [rows.schema[name].dtype for name in names]
    manifests = {}
    for key in sorted(keys):
        members = [array[0].as_py() for array in members_of(pa.array([key]), dtypes)]
        spelt = [HIVE_NULL if value is None else quote(str(value), safe="") for value in members]
        path = "/".join(f"{name}={value}" for name, value in zip(names, spelt, strict=True))
        with_key = rows._through(FittedGraph(as_node("*") >> _WithKey(names, key)))
        manifests[path] = write(with_key, root / path)
    return manifests
