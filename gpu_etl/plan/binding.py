"""Binding a graph to columns: every name and type is checked here, before any data is read."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from gpu_etl.dtypes import can_cast, in_memory, is_supported
from gpu_etl.engines.steps import Cast
from gpu_etl.errors import DataError, WorkflowError
from gpu_etl.graph import Groups, Node, in_order
from gpu_etl.names import repeated, suggest
from gpu_etl.ops.base import Operator
from gpu_etl.plan.expressions import Call, Expression, extend
from gpu_etl.plan.faults import Blame
from gpu_etl.schema import ColumnSchema, Schema
from gpu_etl.stats.base import Fitted, Statistic


class StatisticKey(NamedTuple):
    node: int
    kind: str
    columns: tuple[str, ...]


@dataclass(frozen=True)
class Bound:
    """A column: its schema, how it is computed, and the statistics that this takes."""

    schema: ColumnSchema
    expression: Expression
    needs: frozenset[StatisticKey] = frozenset()

    def cast(self, dtype: str) -> "Bound":
        name, current = self.schema.name, in_memory(self.schema.dtype)
        if in_memory(dtype) == current:
            return self
        if not can_cast(current, dtype):
            raise WorkflowError(f"Column {name} is {self.schema.dtype}, which cannot be turned into {dtype}.")
        table_size = self.schema.table_size if "int" in dtype else None
        schema = replace(self.schema, dtype=in_memory(dtype), table_size=table_size)
        return Bound(schema, extend(self.expression, current, [Cast(dtype)], Blame(name)), self.needs)


Columns = dict[str, Bound]


@dataclass(frozen=True)
class Gathering:
    """A statistic to gather, and the expressions that feed it."""

    key: StatisticKey
    statistic: Statistic
    inputs: tuple[Expression, ...]
    needs: frozenset[StatisticKey]
    operator: str


class Plan:
    def __init__(
        self, graph: Node, inputs: Columns, fitted: Mapping[StatisticKey, Fitted], missing_hint: str = ""
    ) -> None:
        self._inputs, self._fitted, self._missing_hint = inputs, fitted, missing_hint
        self._gatherings: dict[StatisticKey, Gathering] = {}
        self._groups: dict[Node, list[list[Bound]]] = {}
        for number, node in enumerate(in_order(graph)):
            try:
                self._groups[node] = self._bind(node, number)
            except WorkflowError as error:
                raise WorkflowError(f"{node.origin}: {error}" if node.origin else str(error)) from None
        self.outputs = self.columns(graph)
        if not self.outputs:
            raise WorkflowError("The workflow has no output columns.")

    def columns(self, node: Node) -> Columns:
        return {column.schema.name: column for group in self._groups[node] for column in group}

    def passes(self) -> list[list[Gathering]]:
        """The statistics still to fit. Those in one list are independent, and share a pass over the data."""
        needed = {key for column in self.outputs.values() for key in column.needs}
        waiting = [item for key, item in self._gatherings.items() if key in needed and key not in self._fitted]
        passes, done = [], set(self._fitted)
        while waiting:
            passes.append([item for item in waiting if item.needs <= done])
            done |= {item.key for item in passes[-1]}
            waiting = [item for item in waiting if item.key not in done]
        return passes

    def _bind(self, node: Node, number: int) -> list[list[Bound]]:
        match node.kind:
            case "columns":
                groups = [list(map(usable, group)) for group in _pick(self._inputs, node.groups, self._missing_hint)]
            case "pick":
                groups = _pick(self.columns(node.parents[0]), node.groups)
            case "join":
                groups = [group for parent in node.parents for group in self._groups[parent]]
            case "drop":
                named = _pick(self.columns(node.parents[0]), node.groups)
                gone = set(_names(named if len(node.parents) == 1 else self._groups[node.parents[1]]))
                kept = ([c for c in group if c.schema.name not in gone] for group in self._groups[node.parents[0]])
                groups = [group for group in kept if group]
            case "apply":
                groups = self._apply(node.op, node.parents[0], number)
        if name := repeated(_names(groups)):
            raise WorkflowError(f"Two columns would be named '{name}'. Put a Rename on one of them, or drop one.")
        return groups

    def _apply(self, op: Operator, parent: Node, number: int) -> list[list[Bound]]:
        inputs, groups = self.columns(parent), self._groups[parent]
        group_of = {column.schema.name: i for i, group in enumerate(groups) for column in group}

        def key(statistic: Statistic) -> StatisticKey:
            return StatisticKey(number, statistic.kind, statistic.columns)

        # A source's first output takes its place in its group; any further ones follow, each alone.
        regrouped: list[list[Bound]] = [[] for _ in groups]
        schemas = [[column.schema for column in group] for group in groups]
        for output in op.outputs(schemas, lambda statistic: self._fitted.get(key(statistic))):
            source = inputs[output.source]
            expression = extend(source.expression, source.schema.dtype, output.steps, Blame(output.source, op))
            needs = source.needs
            if output.statistic:
                item = _gathering(key(output.statistic), output.statistic, op, inputs)
                self._gatherings[item.key] = item
                needs |= item.needs | {item.key}
            column = Bound(output.schema, Call(expression, output.compute) if output.compute else expression, needs)
            if output.source in group_of:
                regrouped[group_of.pop(output.source)].append(column)
            else:
                regrouped.append([column])
        return [group for group in regrouped if group]


def schema_of(columns: Columns) -> Schema:
    return Schema(column.schema for column in columns.values())


def _gathering(key: StatisticKey, statistic: Statistic, op: Operator, inputs: Columns) -> Gathering:
    columns = [inputs[name] for name in statistic.columns]
    expressions = tuple(
        extend(c.expression, c.schema.dtype, statistic.steps(), Blame(c.schema.name, op, fitting=True)) for c in columns
    )
    return Gathering(key, statistic, expressions, frozenset().union(*(c.needs for c in columns)), type(op).__name__)


def _names(groups: Sequence[Sequence[Bound]]) -> Iterable[str]:
    return (column.schema.name for group in groups for column in group)


def _pick(columns: Columns, groups: Groups, hint: str = "") -> list[list[Bound]]:
    for name in (name for group in groups for name in group):
        if name not in columns:
            raise WorkflowError(f"There is no column '{name}'. {hint or suggest(name, columns)}")
    return [[columns[name] for name in group] for group in groups]


def usable(column: Bound) -> Bound:
    schema = column.schema
    if not is_supported(schema.dtype):
        raise DataError(
            f"Column {schema.name} is stored as {schema.dtype}, which gpu-etl cannot read. "
            "Leave it out, or store it as a number, text, a time, or a list of one of those."
        )
    return replace(column, schema=replace(schema, dtype=in_memory(schema.dtype)))
