"""Workflow: a graph of operators, and what fitting it has learnt."""

import os
from collections.abc import Mapping
from typing import Any

from gpu_etl import saved
from gpu_etl.dataset import Dataset
from gpu_etl.graph import as_node
from gpu_etl.io.commit import WORKFLOW, Destination, commit
from gpu_etl.io.frame_source import frame_kind
from gpu_etl.io.location import Location, storage_errors
from gpu_etl.plan.binding import schema_of
from gpu_etl.plan.fitted import FittedGraph
from gpu_etl.runtime.cluster_options import ClusterOptions
from gpu_etl.runtime.clusters import Cluster, own_memory
from gpu_etl.runtime.collect import to_dask_frame
from gpu_etl.runtime.fit import fit
from gpu_etl.runtime.runner import Runner
from gpu_etl.runtime.tables import settled
from gpu_etl.schema import Schema


class Workflow:
    """Fit a graph's statistics on one dataset, and apply it to any.

    >>> import pandas as pd
    >>> from gpu_etl import ops
    >>> frame = pd.DataFrame({"item": ["b", "a", "b"], "clicks": [1, 2, 3]})
    >>> workflow = Workflow((["item"] >> ops.Categorify()) + (["clicks"] >> ops.Normalize()))
    >>> workflow.fit_transform(frame)
       item  clicks
    0     3    -1.0
    1     4     0.0
    2     3     1.0
    >>> workflow.output_schema.table_sizes
    {'item': 5}
    """

    def __init__(self, output_node: Any) -> None:
        self._state = FittedGraph(as_node(output_node))

    def fit(self, dataset: Any) -> "Workflow":
        """Learn the statistics afresh. If it fails, the workflow stays as it was."""
        self._state = settled(fit(self._state.graph, Dataset(dataset)._view, Runner()), own_memory())
        return self

    def transform(self, data: Any) -> Any:
        """A Dataset gives a lazy Dataset, and a frame gives the same kind of frame."""
        dataset = Dataset(data)._through(self._state)
        match frame_kind(data):
            case "pandas":
                return dataset.to_pandas().set_axis(data.index)
            case "arrow":
                return dataset.to_arrow()
            case "cudf":
                return type(data).from_arrow(dataset.to_arrow()).set_index(data.index)
            case "dask":
                return to_dask_frame(dataset._view, Runner(), like=data)
        return dataset

    def fit_transform(self, data: Any) -> Any:
        data = data if frame_kind(data) else Dataset(data)
        return self.fit(data).transform(data)

    @property
    def input_schema(self) -> Schema:
        """The columns that the graph uses, with the types that later data is read as."""
        return self._state.schema()

    @property
    def output_schema(self) -> Schema:
        """The output columns, with their tags and table sizes."""
        return schema_of(self._state.plan().outputs)

    def save(
        self, path: str | os.PathLike[str], *, overwrite: bool = False, storage_options: Mapping[str, Any] | None = None
    ) -> None:
        """Write a folder of JSON and Parquet, which can be moved, and which every later release opens."""
        destination = Destination(Location.of(path, storage_options), WORKFLOW)
        with storage_errors():
            destination.check(overwrite)
            with destination:
                runner = Runner(Cluster(ClusterOptions(engine="cpu")))
                commit({destination: saved.save(self._state, destination.staging, runner, {})})

    @classmethod
    def load(cls, path: str | os.PathLike[str], *, storage_options: Mapping[str, Any] | None = None) -> "Workflow":
        """Open a saved workflow. It runs no code from the folder."""
        with storage_errors():
            state = settled(saved.load(Location.of(path, storage_options)), own_memory())
        workflow = cls(state.graph)
        workflow._state = state
        return workflow

    def __repr__(self) -> str:
        return f"Workflow({self._state.graph}{'' if self._state.input_schema is None else ', fitted'})"
