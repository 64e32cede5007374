"""Workflow: a graph of operators, and what fitting it has learnt."""

import os
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any, Self

import pyarrow as pa

from gpu_etl.api.dataset import Dataset, apply_workflow, dataset_with_earlier
from gpu_etl.api.serving import Serving
from gpu_etl.clusters.cluster import Cluster, own_memory
from gpu_etl.clusters.options import ClusterOptions
from gpu_etl.core.errors import UnknownName, WorkflowError
from gpu_etl.core.markup import tag
from gpu_etl.core.names import suggest
from gpu_etl.core.reporting import collected_warnings
from gpu_etl.core.schema import Schema, schema_table
from gpu_etl.core.validation import Names, Share, one_of, validate
from gpu_etl.engines.host.functions import to_pandas
from gpu_etl.execution.fit import fit
from gpu_etl.execution.match_rates import JoinCounts
from gpu_etl.execution.reusing import check_kept_ids, plan_reuse, without_leaks
from gpu_etl.execution.runner import Runner
from gpu_etl.execution.sinks.profiles import survey
from gpu_etl.execution.tables import hold_joined_tables, hold_small_tables
from gpu_etl.execution.update import UPDATES
from gpu_etl.execution.update import update as update_fit
from gpu_etl.onnx_export.files import Export
from gpu_etl.ops.functions import with_lambda_ops
from gpu_etl.ops.graph import as_node, diagram
from gpu_etl.ops.ids import Decode
from gpu_etl.plan.columns import schema_of
from gpu_etl.plan.fitted import FittedGraph, Overrides
from gpu_etl.plan.view import expecting_types
from gpu_etl.report.figures import figures
from gpu_etl.report.page import Report
from gpu_etl.saved import folder as saved
from gpu_etl.sources.frames import frame_kind, rereadable
from gpu_etl.storage.commit import WORKFLOW, Destination, commit
from gpu_etl.storage.failures import storage_errors
from gpu_etl.storage.location import Location

FITTED = "fit"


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
        self._state = FittedGraph(with_lambda_ops(as_node(output_node)))
        self._served: Serving | None = None
        self._warnings: list[str] = []
        self._phases: list[dict[str, Any]] = []
        self._learning = threading.RLock()  # held from reading the state to replacing it, so that no update is lost

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_state": hold_joined_tables(self._state), "_served": None, "_learning": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _learning=threading.RLock())

    def fit(self, dataset: Any, *, earlier: Any = None, reuse: "Workflow | None" = None) -> Self:
        """Learn the statistics afresh. If it fails, the workflow stays as it was. `earlier` is as for `transform`.

        `reuse` is a fitted workflow. Each statistic that it made in the same way is kept, and only the rest are fitted.

        >>> import pyarrow as pa
        >>> from gpu_etl import ops
        >>> old = Workflow(["item"] >> ops.Categorify()).fit(pa.table({"item": ["b"]}))
        >>> new = Workflow(["item", "city"] >> ops.Categorify())
        >>> new.fit(pa.table({"item": ["a"], "city": ["oslo"]}), reuse=old).transform_row({"item": "b", "city": "oslo"})
        {'item': 3, 'city': 3}
        """
        reused = None if reuse is None else _state_to_reuse(reuse)

        def learn(runner: Runner) -> FittedGraph:
            graph = self._state.graph
            view = dataset_with_earlier(dataset, earlier)._view
            if reused is None:
                return fit(graph, view, runner)
            if not view.transforms:
                view = replace(view, source=expecting_types(view.source, reused))
            kept = without_leaks(plan_reuse(reused, graph, view), reused, graph, view, runner)
            fitted = fit(graph, view, runner, kept=kept)
            check_kept_ids(reused, fitted)
            return fitted

        return self._learn(learn)

    def _learn(self, learn: Callable[[Runner], FittedGraph]) -> Self:
        """Replace the state by what `learn` gives, and keep its warnings and phases for the report."""
        with self._learning, collected_warnings() as warnings:
            runner = Runner()
            self._state = hold_small_tables(learn(runner), own_memory())
            self._warnings = warnings
            self._phases = runner.phases
        return self

    def partial_fit(self, dataset: Any, *, update: str = "vocabulary", earlier: Any = None) -> Self:
        """Add new data. Every id stays as it is, and data that was added before is skipped.

        `update="all"` also moves scaling and the group statistics. An unfitted workflow is simply fitted.
        Calls from several threads take turns.

        >>> import pyarrow as pa
        >>> from gpu_etl import ops
        >>> workflow = Workflow(["item"] >> ops.Categorify()).fit(pa.table({"item": ["b"]}))
        >>> workflow.partial_fit(pa.table({"item": ["a", "a", "b"]})).vocabulary("item").values.tolist()
        [['b', 3, 2], ['a', 4, 2]]
        """
        mode = validate(Annotated[str, one_of(*UPDATES)], update, "update")
        with self._learning:
            if self._state.input_schema is None or self._state.plan().passes():
                return self.fit(dataset, earlier=earlier)
            view = dataset_with_earlier(dataset, earlier)._view
            return self._learn(lambda runner: update_fit(self._state, view, runner, mode))

    def transform(
        self, data: Any, *, earlier: Any = None, out_of_fold: bool | None = None, min_match_rate: float | None = None
    ) -> Any:
        """Apply the workflow. A Dataset gives a lazy Dataset, and a frame gives the same kind of frame.

        `earlier` has the events from before the data, for the operators on each key's past: a dataset or a list.
        `out_of_fold` overrides TargetEncoding's own test of whether this is the fitted data.
        `min_match_rate` is the share of the rows that each join must match, in place of about what it did in the fit.
        """
        overrides = Overrides(
            out_of_fold=validate(bool | None, out_of_fold, "out_of_fold"),
            min_match_rate=validate(Share | None, min_match_rate, "min_match_rate"),
        )
        return apply_workflow(replace(self._state, overrides=overrides), data, earlier)

    def transform_row(self, row: Mapping[str, Any], *, earlier: Any = None) -> dict[str, Any] | None:
        """Transform one row as `transform` would, or give None if it is filtered out. It is safe across threads.

        >>> import pyarrow as pa
        >>> from gpu_etl import ops
        >>> Workflow(["item"] >> ops.Categorify()).fit(pa.table({"item": ["b"]})).transform_row({"item": "b"})
        {'item': 3}
        """
        return self._serving().row(row, earlier)

    def transform_rows(self, rows: Iterable[Mapping[str, Any]], *, earlier: Any = None) -> list[dict[str, Any]]:
        """Transform several rows together as `transform` would, such as one user's candidates.

        A workflow that looks at each key's past needs those events as `earlier`: rows, or any dataset.
        """
        return self._serving().rows(rows, earlier)

    def transform_batch(self, columns: Any, earlier: Any = None) -> dict[str, Any]:
        """Transform a mapping of columns as `transform` would, into NumPy arrays. It is safe across threads.

        A column is a NumPy or Arrow array or a list; or a single value, which stands for every row. An output that
        has nulls is a masked array.

        >>> import pyarrow as pa
        >>> from gpu_etl import ops
        >>> workflow = Workflow(["user", "item"] >> ops.Categorify()).fit(pa.table({"user": [7], "item": ["b"]}))
        >>> workflow.transform_batch({"user": 7, "item": ["a", "b"]})
        {'user': array([3, 3]), 'item': array([2, 3])}
        """
        return self._serving().batch(columns, earlier)

    def _serving(self) -> Serving:
        """Give the server of rows for the present fit, which is made on first use."""
        serving = self._served
        if serving is None or serving.fitted is not self._state:
            serving = self._served = Serving(self._state)
        return serving

    def vocabulary(self, column: str) -> Any:
        """Give an output column's vocabulary as a pandas frame of `value`, `id` and `count`.

        A combo has its members' values in place of `value`.
        """
        outputs = self._state.plan().outputs
        decoders = {name: bound.decoder for name, bound in outputs.items() if bound.decoder}
        if column not in decoders:
            raise UnknownName(f"No output column '{column}' holds Categorify's ids. {suggest(str(column), decoders)}")
        return to_pandas(pa.table(decoders[column].vocabulary()))

    def inverse_transform(self, data: Any) -> Any:
        """Turn ids back into their values. Padding, null and unknown ids give null, and other columns pass through.

        >>> import pyarrow as pa
        >>> from gpu_etl import ops
        >>> workflow = Workflow(["item"] >> ops.Categorify()).fit(pa.table({"item": ["b"]}))
        >>> workflow.inverse_transform(pa.table({"item": [3, 2]})).to_pydict()
        {'item': ['b', None]}
        """
        outputs = self._state.plan().outputs
        decoders = {name: (bound.schema, bound.decoder) for name, bound in outputs.items() if bound.decoder}
        return apply_workflow(FittedGraph(as_node("*") >> Decode(decoders)), data)

    def report(self, data: Any = None, /, **named: Any) -> Report:
        """Describe the fitted data, at no cost; and any other data with its drift, for one pass over each.

        >>> import pyarrow as pa
        >>> from gpu_etl import ops
        >>> workflow = Workflow(["item"] >> ops.Categorify()).fit(pa.table({"item": ["b"]}))
        >>> report = workflow.report(valid=pa.table({"item": ["a", "b"]}))
        >>> report.to_dict()["columns"]["item"]["inputs"]["valid"]["unknown_share"]
        0.5
        """
        state = self._state
        runner = Runner()
        state.schema()  # it refuses a workflow that is not fitted
        if FITTED in named:
            raise WorkflowError(f"'{FITTED}' is the report's name for the fitted data. Choose another.")
        profiles = {FITTED: state.profile} if state.profile else {}
        joins: dict[str, JoinCounts] = {FITTED: {key: result.totals for key, result in state.results.items()}}
        # The report describes whatever data it is given, so nothing about that data stops it.
        lenient = replace(state, overrides=Overrides(min_match_rate=0))
        datasets = named if data is None else {"data": data} | named
        with collected_warnings() as warnings:
            for name, dataset in datasets.items():
                view = replace(Dataset(dataset)._through(lenient)._view, name=name, for_training=False)
                profiles[name], joins[name] = survey(view, runner)
        found = figures(state, profiles, joins, [FITTED], self._warnings + warnings, self._phases + runner.phases)
        return Report(found, state.graph)

    def fit_transform(self, data: Any, *, earlier: Any = None, reuse: "Workflow | None" = None) -> Any:
        """Fit the workflow on some data, and then transform that data."""
        data = rereadable(data) if frame_kind(data) or isinstance(data, Dataset) else Dataset(data)
        return self.fit(data, earlier=earlier, reuse=reuse).transform(data, earlier=earlier)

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
        pending = [] if self._state.input_schema is None else self._state.plan().passes()
        if pending:
            raise WorkflowError(f"This workflow has a {pending[0][0].operator}, so call fit() before save().")
        destination = Destination(Location.of(path, storage_options), WORKFLOW)
        with storage_errors():
            destination.check(overwrite)
            with destination:
                runner = Runner(Cluster(ClusterOptions(engine="cpu")))
                contents = saved.save(self._state, destination.staging, runner, {})
                commit({destination: contents})
        saved.warn_of_unsaved_code(contents)

    def to_onnx(
        self,
        path: str | os.PathLike[str],
        *,
        outputs: Sequence[str] | None = None,
        mark_filtered: bool = False,
        overwrite: bool = False,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        """Write the fitted workflow as an ONNX model. An operator that has no ONNX form is refused by name.

        `outputs` chooses the columns, which by default are all but the labels and weights. With `mark_filtered`, a
        workflow that drops rows is exported too, and the output `__kept` tells which rows it would keep.
        """
        self._export(outputs, mark_filtered).to_file(Location.of(path, storage_options), overwrite)

    def to_triton(
        self,
        repository: str | os.PathLike[str],
        *,
        name: str = "workflow",
        outputs: Sequence[str] | None = None,
        mark_filtered: bool = False,
        overwrite: bool = False,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        """Write the model of `to_onnx` into a model repository for Triton Inference Server, under this name."""
        self._export(outputs, mark_filtered).to_repository(Location.of(repository, storage_options), name, overwrite)

    def _export(self, outputs: Sequence[str] | None, mark_filtered: bool) -> Export:
        names = None if outputs is None else validate(Names, outputs, "outputs")
        return Export(self._state, names, validate(bool, mark_filtered, "mark_filtered"))

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        *,
        storage_options: Mapping[str, Any] | None = None,
        functions: Mapping[str, Any] | None = None,
        trust_code: bool = False,
    ) -> Self:
        """Open a saved workflow. It runs no code, but for the import paths in it under `trust_code`.

        `functions` gives functions and classes by the names that they were saved under.
        """
        with storage_errors():
            loaded = saved.load(Location.of(path, storage_options), functions, trust_code)
            state = hold_small_tables(loaded, own_memory())
        workflow = cls(state.graph)
        workflow._state = state
        return workflow

    def _repr_html_(self) -> str:
        fitted = [] if self._state.input_schema is None else [schema_table(self.output_schema)]
        return str(tag("div", diagram(self._state.graph), *fitted))

    def __repr__(self) -> str:
        return f"Workflow({self._state.graph}{'' if self._state.input_schema is None else ', fitted'})"


def _state_to_reuse(reuse: object) -> FittedGraph:
    if not isinstance(reuse, Workflow):
        raise WorkflowError(f"reuse takes a fitted Workflow, such as Workflow.load(path) gives, not {reuse!r:.80}.")
    if reuse._state.input_schema is None:
        raise WorkflowError("The workflow to reuse has not been fitted, so it has nothing to keep.")
    return reuse._state
