"""A graph with what it has learnt, and how it meets data that it was not fitted on."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from gpu_etl.errors import DataError, WorkflowError
from gpu_etl.graph import Node
from gpu_etl.io.partition import ReadType
from gpu_etl.io.source import Source
from gpu_etl.names import suggest
from gpu_etl.plan.binding import Bound, Columns, Plan, StatisticKey
from gpu_etl.plan.expressions import Read, read_of
from gpu_etl.schema import ColumnSchema, Schema, Tags, type_label
from gpu_etl.stats.base import Fitted


def source_columns(source: Source) -> Columns:
    return {c.name: Bound(c, Read(c.name, source.read_type(c.name))) for c in source.schema}


def placeholder(column: ColumnSchema) -> Bound:
    """A column as the fit saw it, with no data behind it."""
    return Bound(column, Read(column.name, ReadType(column.dtype, "fitted")))


@dataclass(frozen=True)
class FittedGraph:
    """With no `input_schema`, the graph has not been fitted, and takes its types from the data."""

    graph: Node
    input_schema: Schema | None = None
    results: Mapping[StatisticKey, Fitted] = field(default_factory=dict)

    def schema(self) -> Schema:
        if self.input_schema is None:
            raise WorkflowError("The workflow has no schema until it is fitted. Call fit() first.")
        return self.input_schema

    def plan(self) -> Plan:
        return Plan(self.graph, {column.name: placeholder(column) for column in self.schema()}, self.results)

    def apply(self, columns: Columns, *, raw: bool, missing_hint: str) -> Columns:
        """The output columns. `raw` says that `columns` come straight from their source."""
        if self.input_schema is None:
            plan = Plan(self.graph, columns, {}, missing_hint)
            if passes := plan.passes():
                raise WorkflowError(f"This workflow has a {passes[0][0].operator}, so call fit() before transform().")
            return plan.outputs

        inputs = {c.name: _as_fitted(columns[c.name], c, raw) for c in self.input_schema if c.name in columns}
        absent = {c.name: placeholder(c) for c in self.input_schema if c.name not in columns}
        absent_reads = {column.expression for column in absent.values()}
        outputs = {}
        for name, column in Plan(self.graph, inputs | absent, self.results).outputs.items():
            read = read_of(column.expression)
            if read not in absent_reads:
                outputs[name] = column
            elif Tags.TARGET not in column.schema.tags:
                raise WorkflowError(
                    f"The data has no column '{read.name}', which the workflow was fitted with. "
                    f"{missing_hint or suggest(read.name, set(columns) - set(inputs) or columns)} "
                    "Only columns tagged 'target' may be absent."
                )
        if not outputs:
            raise WorkflowError("The data has none of the columns that the workflow was fitted with.")
        return outputs


def _as_fitted(given: Bound, fitted: ColumnSchema, raw: bool) -> Bound:
    if given.schema.is_list != fitted.is_list:
        raise DataError(
            f"Column {fitted.name} is {type_label(given.schema)}, but the workflow was fitted on {type_label(fitted)}."
        )
    if raw and read_of(given.expression).type.origin != "declared":
        return placeholder(fitted)
    if fitted.dtype == "string" and given.schema.dtype != "string":
        raise WorkflowError(f"Column {fitted.name} is {given.schema.dtype}, but the workflow was fitted on text.")
    return replace(given.cast(fitted.dtype), schema=fitted)
