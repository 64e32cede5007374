"""A graph with what it has learnt, and how it meets data that it was not fitted on."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from gpu_etl.core.dtypes import INTEGERS
from gpu_etl.core.errors import DataError, WorkflowError
from gpu_etl.core.names import suggest
from gpu_etl.core.schema import LABEL_TAGS, ColumnSchema, Schema, Tags, type_label
from gpu_etl.ops.graph import Node, in_order
from gpu_etl.ops.join import joined_tables
from gpu_etl.ops.over_time import TimeOperator
from gpu_etl.plan.binding import Plan
from gpu_etl.plan.columns import Bound, Columns, Given, rows_of
from gpu_etl.plan.expressions import Read
from gpu_etl.plan.stages import StatisticKey
from gpu_etl.plan.trials import Types
from gpu_etl.plan.widening import Widening
from gpu_etl.sources.partition import ReadType
from gpu_etl.sources.source import Source
from gpu_etl.stats.base import Fitted
from gpu_etl.stats.profile import Profile

TRAINING_TAGS = {*LABEL_TAGS, Tags.WEIGHT}  # of the columns that rows which are only scored need not have
WHOLE_GRAPH = -1  # in place of a node's number, for the digests of the data that the workflow has absorbed


class KeptFit(NamedTuple):
    """Statistics that `reuse` kept from one earlier fit, and the types in which that fit digested its data."""

    schema: Schema
    keys: frozenset[StatisticKey]


def record_node(kept_fit: int) -> int:
    """Give the negative node number under which the nth KeptFit stores the digests of the data that it absorbed."""
    return WHOLE_GRAPH - 1 - kept_fit


def source_columns(source: Source) -> Columns:
    """Give each of a source's columns, bound to the expression that reads it."""
    return {c.name: Bound(c, Read(c.name, source.read_type(c.name))) for c in source.schema}


def placeholder(column: ColumnSchema) -> Bound:
    """Make a column as the fit saw it, with no data behind it."""
    return Bound(column, Read(column.name, ReadType(column.dtype, "fitted")))


@dataclass(frozen=True)
class Overrides:
    """What the user says of one dataset, in place of a workflow's own tests of it."""

    out_of_fold: bool | None = None
    min_match_rate: float | None = None  # for every join, in place of the comparison with the fit


NO_OVERRIDES = Overrides()


@dataclass(frozen=True)
class FittedGraph:
    """A graph and its statistics. With no `input_schema` it is unfitted, and takes its types from the data."""

    graph: Node
    input_schema: Schema | None = None
    results: Mapping[StatisticKey, Fitted] = field(default_factory=dict)
    types: Types = field(default_factory=dict)
    overrides: Overrides = NO_OVERRIDES
    is_pending: bool = False  # it has a schema but no statistics yet, and is only being checked against some data
    profile: Mapping[str, Profile] = field(default_factory=dict)  # of the fitted data, by output column
    kept_fits: tuple[KeptFit, ...] = ()  # from the latest to the oldest
    # The digest of the user's code at the time of the fit, by node.
    code: Mapping[int, str] = field(default_factory=dict)

    def record_of(self, key: StatisticKey) -> int:
        """Give the node of a statistic's record: the results that hold the digests of the data that it has absorbed."""
        return next((record_node(number) for number, fit in enumerate(self.kept_fits) if key in fit.keys), WHOLE_GRAPH)

    def schema_of_record(self, node: int) -> Schema:
        """Give the types of the columns in the digests under this node."""
        kept = {record_node(number): fit.schema for number, fit in enumerate(self.kept_fits)}
        return kept.get(node, self.schema())

    @property
    def has_joins(self) -> bool:
        return bool(joined_tables(self.graph))

    @property
    def time_operators(self) -> list[TimeOperator]:
        """Its operators that look at each key's past."""
        return [node.op for node in in_order(self.graph) if isinstance(node.op, TimeOperator)]

    def require_earlier(self, how_to_give: str) -> None:
        """Refuse to go on with no `earlier` events, if an operator would need them."""
        for op in self.time_operators:
            raise WorkflowError(
                f"{type(op).__name__} looks at the events before each row, and new rows alone would seem to have no "
                f"past.\nGive the events as `earlier`, {how_to_give}."
            )

    def schema(self) -> Schema:
        """Give the input columns as they were fitted, or refuse a workflow that has not been."""
        if self.input_schema is None:
            raise WorkflowError("The workflow has no schema until it is fitted. Call fit() first.")
        return self.input_schema

    def plan(self) -> Plan:
        """Bind the graph to the columns that it was fitted on, with no data behind them."""
        return self._plan(Given({column.name: placeholder(column) for column in self.schema()}))

    def _plan(self, given: Given) -> Plan:
        return Plan(self.graph, given, self.results, self.types, self.overrides.out_of_fold)

    @cached_property
    def _widening(self) -> Widening:
        return Widening.of(self.plan())

    def widest_schema(self) -> Schema:
        """Give the input columns, in types that hold every value that `apply` takes."""
        return Schema(replace(column, dtype=self._widening.widest(column)) for column in self.schema())

    def plan_on(self, given: Given, as_fitted: Collection[str] = ()) -> tuple[Plan, frozenset[str]]:
        """Bind the graph to data, and name the columns that the data lacks.

        A column may have any type that its operators can take, unless it is among those to read `as_fitted`.
        """
        if self.input_schema is None:
            return self._plan(given), frozenset()
        rows = rows_of(given.columns)
        columns = {}
        for own in self.input_schema:
            found = given.find(own.name)
            is_free = own.name not in as_fitted
            wanted = self._read_type(own, found) if found and is_free else ReadType(own.dtype, "fitted")
            column = _as_fitted(found, own, wanted, not given.level) if found else placeholder(own)
            columns[own.name] = replace(column, rows=rows)
        absent = frozenset(name for name in columns if not given.find(name))
        given = replace(given, columns=columns, absent=absent)
        if all(columns[own.name].schema.dtype == own.dtype for own in self.input_schema):
            return self._plan(given), absent
        return self._widened_plan(given), absent

    def _read_type(self, fitted: ColumnSchema, found: Bound) -> ReadType:
        """Choose the type to read an input column in: the fitted one, or a wider one that the workflow can take."""
        given = found.expression.type if isinstance(found.expression, Read) else ReadType(found.schema.dtype, "stored")
        may_widen = given.dtype != fitted.dtype or (given.origin == "guessed" and fitted.dtype in INTEGERS)
        return self._widening.read_type(fitted, given) if may_widen else ReadType(fitted.dtype, "fitted")

    def _widened_plan(self, given: Given) -> Plan:
        """Bind the graph to wider columns than the fit's. Its outputs keep the types that they had in the fit."""
        fitted = self.plan()
        dtypes = {application.number: application.dtypes for application in fitted.applications.values()}
        plan = self._plan(replace(given, fitted_dtypes=dtypes))
        plan.outputs = {name: column.cast(fitted.outputs[name].schema.dtype) for name, column in plan.outputs.items()}
        return plan

    def apply(self, given: Given) -> Columns:
        """Bind the workflow to data, and give its output columns.

        If the data lacks the inputs of a label or a weight, that output is left out. Any other missing input is
        refused.
        """
        plan, absent = self.plan_on(given)
        if not self.is_pending and (passes := plan.passes()):
            raise WorkflowError(f"This workflow has a {passes[0][0].operator}, so call fit() before transform().")
        if not absent:
            return plan.outputs
        labels = {name: column for name, column in plan.outputs.items() if column.schema.tags & TRAINING_TAGS}
        needed = plan.rows.sources.union(*(c.sources for name, c in plan.outputs.items() if name not in labels))
        tagged = self.schema().select_by_tag(TRAINING_TAGS).column_names
        needed |= plan.rows.skipped.difference(tagged, *(column.sources for column in labels.values()))
        for name in (name for name in self.schema().column_names if name in absent and name in needed):
            others = set(given.columns) - set(self.schema().column_names) or given.columns
            raise WorkflowError(
                f"The data has no column '{name}', which the workflow was fitted with. "
                f"{given.missing_hint or suggest(name, others)} "
                "Only columns tagged 'target' or 'weight' may be absent, and only if no other output needs them."
            )
        if not (outputs := {name: c for name, c in plan.outputs.items() if c.sources.isdisjoint(absent)}):
            raise WorkflowError("The data has none of the columns that the workflow was fitted with.")
        return outputs

    def with_graph(self, graph: Node) -> "FittedGraph":
        """Give the fit of another graph, in which the nodes that it shares with this one keep what they have learnt."""
        new = {node: number for number, node in enumerate(in_order(graph))}
        numbers = {old: new[node] for old, node in enumerate(in_order(self.graph)) if node in new}
        numbers |= {key.node: key.node for key in self.results if key.node <= WHOLE_GRAPH}
        keys = {key: key._replace(node=numbers[key.node]) for key in self.results if key.node in numbers}
        results = {new_key: self.results[key] for key, new_key in keys.items()}
        fits = tuple(
            KeptFit(schema, frozenset(keys[key] for key in own if key in keys)) for schema, own in self.kept_fits
        )
        types = {numbers[old]: found for old, found in self.types.items() if old in numbers}
        code = {numbers[old]: digest for old, digest in self.code.items() if old in numbers}
        return replace(self, graph=graph, results=results, types=types, kept_fits=fits, code=code)


def with_fitted_types(given: Given, dtypes: Mapping[str, str]) -> Given:
    """Have some columns read in the types that an earlier fit found."""
    columns = dict(given.columns)
    for name, dtype in dtypes.items():
        found = given.find(name)
        assert found is not None
        column = _as_fitted(found, replace(found.schema, dtype=dtype), ReadType(dtype, "fitted"), not given.level)
        columns[name] = replace(column, rows=found.rows)
    return replace(given, columns=columns)


def _as_fitted(given: Bound, fitted: ColumnSchema, wanted: ReadType, raw: bool) -> Bound:
    """Give a column under its fitted schema, as the wanted type. `raw` says that it comes straight from its source."""
    if given.schema.is_list != fitted.is_list:
        raise DataError(
            f"Column {fitted.name} is {type_label(given.schema)}, but the workflow was fitted on {type_label(fitted)}."
        )
    schema = fitted if wanted.dtype == fitted.dtype else replace(fitted, dtype=wanted.dtype)
    if raw and isinstance(given.expression, Read) and given.expression.type.origin != "declared":
        return Bound(schema, Read(given.expression.name, wanted))
    if wanted.dtype == "string" and given.schema.dtype != "string":
        raise WorkflowError(f"Column {fitted.name} is {given.schema.dtype}, but the workflow was fitted on text.")
    return replace(given.cast(wanted.dtype), schema=schema)
