"""Workflow, with NVTabular's members."""

import copy
import os
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Self

from gpu_etl.api import workflow
from gpu_etl.core.errors import WorkflowError
from gpu_etl.core.names import suggest
from gpu_etl.nvtabular.custom import Adapted, Selector, StatOperator
from gpu_etl.nvtabular.dataset import Dataset
from gpu_etl.nvtabular.schema import UNKNOWN, Schema, as_core
from gpu_etl.nvtabular.utils import set_dask_client
from gpu_etl.ops.base import Inputs, Operator, Output, Parent, Results, flatten, passed_on
from gpu_etl.ops.graph import Node, as_groups, as_node, in_order, join
from gpu_etl.plan.binding import Plan
from gpu_etl.plan.columns import Given
from gpu_etl.plan.fitted import FittedGraph, placeholder
from gpu_etl.plan.trials import Types
from gpu_etl.sources.frames import frame_kind, rereadable
from gpu_etl.storage.failures import storage_errors
from gpu_etl.storage.location import Location


@dataclass(frozen=True)
class Named(Operator):
    """Passes its columns on, and marks its node with a Subgraph's name."""

    name: str

    def outputs(self, inputs: Inputs, results: Results) -> list[Output]:
        return passed_on(flatten(inputs))


def Subgraph(name: str, output_node: Any) -> Node:
    """Give a node a name, by which `Workflow.get_subworkflow` finds it."""
    return as_node(output_node) >> Named(name)


def _is_stat_operator(node: Node) -> bool:
    return isinstance(node.op, Adapted) and issubclass(node.op.kind, StatOperator)


class Workflow(workflow.Workflow):
    """A workflow with NVTabular's members, which also fits users' subclasses of StatOperator."""

    def __init__(self, output_node: Any, client: Any = None) -> None:
        super().__init__(output_node)
        self._given = self._state.graph
        if client is not None:
            set_dask_client(client)

    @property
    def output_node(self) -> Node:
        return self._state.graph

    graph = output_node

    def fit(self, dataset: Any, *, earlier: Any = None, reuse: Any = None) -> Self:
        """Fit the user's StatOperators in turn, and then the rest of the graph."""
        dataset = rereadable(dataset)
        for node in in_order(self._given):
            if _is_stat_operator(node):
                self._fit_stat_operator(node, dataset)
        # The user's own objects show what they have learnt, but may serve another fit, so this workflow keeps copies.
        copies: dict[Node, Node] = {}
        for node in in_order(self._given):
            op = replace(node.op, state=copy.deepcopy(node.op.state)) if _is_stat_operator(node) else node.op
            copies[node] = replace(node, parents=tuple(copies[parent] for parent in node.parents), op=op)
        fitted = workflow.Workflow(copies[self._given]).fit(dataset, earlier=earlier, reuse=reuse)
        with self._learning:
            self._state = fitted._state
            self._warnings = fitted._warnings
            self._phases = fitted._phases
        return self

    @staticmethod
    def _fit_stat_operator(node: Node, dataset: Any) -> None:
        """Fit the graph before a user's StatOperator, and then the operator on a Dask frame of what that gives."""
        import dask

        op = node.op.instance
        names = Selector(workflow.Workflow(node.parents[0]).fit(dataset).output_schema.column_names)
        dependencies = () if isinstance(node.op.dependency, Parent) else node.op.dependency or ()
        inputs = join([*node.parents, as_node([name for name in dependencies if name not in names])])
        op.clear()
        frame = workflow.Workflow(inputs).fit(dataset).transform(Dataset(dataset)).to_ddf()
        [statistics] = dask.compute(op.fit(names, frame))
        op.fit_finalize(statistics)

    def transform(
        self, data: Any, *, earlier: Any = None, out_of_fold: bool | None = None, min_match_rate: float | None = None
    ) -> Any:
        data = data if frame_kind(data) else Dataset(data)
        return super().transform(data, earlier=earlier, out_of_fold=out_of_fold, min_match_rate=min_match_rate)

    def fit_schema(self, input_schema: Schema) -> Self:
        """Check the graph against a schema, and give the output's as far as it can be told without a fit."""
        if untyped := [column.name for column in input_schema if column.dtype == UNKNOWN]:
            raise WorkflowError(f"fit_schema needs each column's dtype, and {untyped[0]} has none.")
        given = Given({column.name: placeholder(as_core(column)) for column in input_schema})
        if self._state.input_schema is None or self._state.plan().passes():
            types = Types()
            plan = Plan(self.output_node, given, {}, types)
            self._state = FittedGraph(self.output_node, plan.input_schema, {}, types)
        else:
            self._state.apply(given)
        return self

    def clear_stats(self) -> None:
        self._state = FittedGraph(self.output_node)

    def remove_inputs(self, input_cols: Iterable[str]) -> Self:
        """Leave out the outputs that are made from these columns, which data then need not have."""
        plan = self._state.plan()
        gone = {name for group in as_groups(input_cols) for name in group}
        if deciding := sorted(gone & plan.rows.sources):
            raise WorkflowError(f"Column {deciding[0]} decides which rows there are, so it cannot be removed.")
        dropped = [(name,) for name, column in plan.outputs.items() if column.sources & gone]
        state = self._state.with_graph(Node("drop", (self.output_node,), tuple(dropped)))
        state.plan()  # so that a graph that no longer binds is refused before anything changes
        self._state = state
        self._given = Node("drop", (self._given,), tuple(dropped))
        return self

    def get_subworkflow(self, subgraph_name: str) -> Self:
        """Give the part of the workflow that a Subgraph names, with what it has learnt."""
        named = {node.op.name: node for node in in_order(self.output_node) if isinstance(node.op, Named)}
        if subgraph_name not in named:
            raise WorkflowError(f"No Subgraph is named '{subgraph_name}'. {suggest(subgraph_name, named)}")
        part = type(self)(named[subgraph_name])
        part._state = self._state.with_graph(part.output_node)
        if part._state.input_schema is not None:
            part._state = replace(part._state, input_schema=part._state.plan().input_schema)
        return part

    @property
    def input_schema(self) -> Schema:
        """The columns that `transform` reads."""
        plan = self._state.plan()
        used = plan.rows.sources.union(*(column.sources for column in plan.outputs.values()))
        return Schema(column for column in super().input_schema if column.name in used)

    @property
    def output_schema(self) -> Schema:
        return Schema(super().output_schema)

    @property
    def input_dtypes(self) -> dict[str, str]:
        return {column.name: column.dtype for column in self.input_schema}

    @property
    def output_dtypes(self) -> dict[str, str]:
        return {column.name: column.dtype for column in self.output_schema}

    def save(self, path: str | os.PathLike[str], modules_byvalue: Any = None, **options: Any) -> None:
        super().save(path, **options)

    @classmethod
    def load(cls, path: str | os.PathLike[str], client: Any = None, **options: Any) -> Self:
        if client is not None:
            set_dask_client(client)
        with storage_errors():
            folder = Location.of(path, options.get("storage_options"))
            if (folder / "workflow.pkl").exists() and not (folder / "workflow.json").exists():
                raise WorkflowError(
                    f"{folder} is NVTabular's own pickle, which only it can open. Write the graph again, and keep the "
                    f"ids with Categorify(vocabs={{column: '{folder}/categories/unique.<column>.parquet'}})."
                )
        return super().load(path, **options)
