"""Binding a graph to columns: every name and type is checked here, before any pass over the data."""

from collections.abc import Collection, Iterable, Mapping, Sequence, Set
from dataclasses import replace
from functools import reduce
from operator import or_

from gpu_etl.core.dtypes import INTEGERS
from gpu_etl.core.errors import WorkflowError
from gpu_etl.core.names import repeated, suggest
from gpu_etl.core.schema import Schema, Tags
from gpu_etl.ops.graph import Node, in_order
from gpu_etl.plan.application import Application, Setting
from gpu_etl.plan.columns import ALL_ROWS, Bound, Columns, Given, Origin, rows_of, schema_of, usable
from gpu_etl.plan.stages import Aggregation, Rows, StatisticKey, scheduled
from gpu_etl.plan.trials import Types
from gpu_etl.stats.base import Fitted


class Plan:
    """A graph that is bound to columns: the logical plan.

    `types` holds what users' functions were found to give, and the plan adds to it.
    """

    def __init__(
        self,
        graph: Node,
        given: Given,
        fitted: Mapping[StatisticKey, Fitted],
        types: Types,
        out_of_fold: bool | None = None,
    ) -> None:
        self._given = given
        self._has_selector = False
        self._setting = Setting(given, self._input, dict(fitted), types, out_of_fold)
        self.inputs: Columns = {}
        self.aggregations: dict[StatisticKey, Aggregation] = {}
        self.applications: dict[Node, Application] = {}
        self._groups: dict[Node, list[list[Bound]]] = {}
        self._rows: dict[Node, Rows] = {}
        stages = rows_of(given.columns).stages
        self._first_rows = Rows(stages) if stages else ALL_ROWS
        self._nodes = in_order(graph)
        self._stale: set[Node] = set()  # those that were bound before a statistic that they take was fitted
        self._bind_nodes(set(self._nodes))
        self._bind_outputs()

    def _bind_nodes(self, nodes: Set[Node]) -> None:
        for number, node in enumerate(self._nodes):
            if node in nodes:
                try:
                    self._bind(node, number)
                except WorkflowError as error:
                    raise WorkflowError(f"{node.origin}: {error}" if node.origin else str(error)) from None

    def _bind_outputs(self) -> None:
        """Take the last node's columns as the outputs, and put the work on whole rows that they need in order."""
        self.rows = self._rows[self._nodes[-1]]
        self.outputs = self.columns(self._nodes[-1])
        if not self.outputs:
            raise WorkflowError("The workflow has no output columns.")
        if self.rows is not ALL_ROWS:
            self.outputs = {name: replace(column, rows=self.rows) for name, column in self.outputs.items()}
        self.stages = scheduled(self.rows.stages, (column.expression for column in self.outputs.values()))

    def columns(self, node: Node) -> Columns:
        return {column.schema.name: column for group in self._groups[node] for column in group}

    @property
    def results(self) -> Mapping[StatisticKey, Fitted]:
        """The statistics that have been fitted or supplied."""
        return self._setting.fitted

    @property
    def input_schema(self) -> Schema:
        """The columns that the graph reads. If it has a selector, they keep the dataset's order, which that goes by."""
        places = {name: place for place, name in enumerate(self._given.columns)} if self._has_selector else {}
        names = sorted(self.inputs, key=lambda name: places.get(name, len(places)))
        return Schema(column.schema for column in map(self._given.find, names) if column)

    def needed(self) -> list[Aggregation]:
        """List the statistics that the outputs take."""
        keys = self.rows.needs.union(*(column.needs for column in self.outputs.values()))
        return [item for key, item in self.aggregations.items() if key in keys]

    def passes(self, again: Collection[StatisticKey] = ()) -> list[list[Aggregation]]:
        """List the statistics still to fit, by pass. Those of one pass are independent, and of the same rows."""
        passes = []
        done = set(self.results).difference(again)
        while waiting := [item for item in self.needed() if item.key not in done]:
            ready = [item for item in waiting if item.needs <= done]
            passes.append([item for item in ready if item.stages == ready[0].stages])
            done |= {item.key for item in passes[-1]}
        return passes

    def prepare_pass(self, keys: Sequence[StatisticKey], fitted: Mapping[StatisticKey, Fitted]) -> list[Aggregation]:
        """Take in what has been fitted since, and give the aggregations of a later pass as they now are.

        It binds again only what leads to them, so a chain of n statistics costs n bindings and not n * n. The rest of
        the plan may be out of date afterwards.
        """
        new = {key: result for key, result in fitted.items() if key in self.aggregations and key not in self.results}
        self._setting.fitted.update(fitted)
        self._stale |= {self._nodes[key.node] for key in new}
        for node in self._nodes:
            if not self._stale.isdisjoint(node.parents):
                self._stale.add(node)

        # A pass tells by its stages whether it has the output's rows, so with stages the outputs have to keep up.
        last = self._nodes[-1:] if self.rows.stages else [self._nodes[key.node] for key in keys]
        wanted = self._stale.intersection(in_order(Node("join", tuple(last))))
        self._bind_nodes(wanted)
        self._stale -= wanted
        if self._nodes[-1] in wanted:
            self._bind_outputs()
        return [self.aggregations[key] for key in keys]

    def _input(self, name: str) -> Bound:
        """Give one of the dataset's columns, and note it as an input of the workflow."""
        if name not in self.inputs:
            column = usable(self._given.find(name) or _named(self._given.columns, name, self._given.missing_hint))
            sources = frozenset([name])
            origins = frozenset([Origin(name)])
            whole_sources = sources if column.schema.dtype in INTEGERS else frozenset()
            self.inputs[name] = replace(
                column, needs=frozenset(), sources=sources, whole_sources=whole_sources, origins=origins
            )
        return self.inputs[name]

    def _bind(self, node: Node, number: int) -> None:
        """Work out a node's groups of columns and its rows, from those of its parents."""
        rows = self._rows[node.parents[0]] if node.parents else self._first_rows
        match node.kind:
            case "columns":
                groups = [list(map(self._input, group)) for group in self._chosen(self._given.columns, node)]
            case "pick":
                columns = self.columns(node.parents[0])
                groups = [[_named(columns, name) for name in group] for group in self._chosen(columns, node)]
            case "join":
                groups = [group for parent in node.parents for group in self._groups[parent]]
                rows = reduce(or_, (self._rows[parent] for parent in node.parents), rows)
            case "drop":
                columns = self.columns(node.parents[0])
                gone = {_named(columns, name).schema.name for group in self._chosen(columns, node) for name in group}
                gone |= {name for other in node.parents[1:] for name in self.columns(other)}
                kept = ([c for c in group if c.schema.name not in gone] for group in self._groups[node.parents[0]])
                groups = [group for group in kept if group]
            case "apply":
                parents = [(self._groups[parent], self._rows[parent]) for parent in node.parents]
                applied = Application(node.op, number, parents, self._first_rows, self._setting)
                groups = applied.groups
                rows = applied.rows
                self.aggregations |= applied.aggregations
                self.applications[node] = applied
        # A column may be in several groups, as in ["ad", ["ad", "slot"]].
        distinct = {id(column): column for group in groups for column in group}.values()
        if name := repeated(_names([list(distinct)])) or repeated(", ".join(_names([group])) for group in groups):
            raise WorkflowError(f"Two columns would be named '{name}'. Put a Rename on one of them, or drop one.")
        self._groups[node], self._rows[node] = groups, rows

    def _chosen(self, columns: Columns, node: Node) -> Sequence[Sequence[str]]:
        """Give the groups of names that a node chooses among these columns: by name, by tag, or all with `*`."""
        has_star = ("*",) in node.groups and "*" not in columns
        if not (node.tags or has_star):
            return node.groups
        self._has_selector = True
        named = [group for group in node.groups if not (has_star and group == ("*",))]
        found = list(columns) if has_star else schema_of(columns).select_by_tag(node.tags).column_names
        if not found and not named and node.kind != "drop":
            tags = {tag for column in columns.values() for tag in column.schema.tags}
            hint = suggest(node.tags[0], sorted(tags)) if tags and node.tags else "None of them has any tag."
            raise WorkflowError(f"No column has the tag {' or '.join(node.tags)}. {hint}")
        taken = {name for group in named for name in group}
        return [*named, *((name,) for name in found if name not in taken)]


def _names(groups: Sequence[Sequence[Bound]]) -> Iterable[str]:
    return (column.schema.name for group in groups for column in group)


def _named(columns: Columns, name: str, hint: str = "") -> Bound:
    if name not in columns:
        by_tag = f" To choose by that tag, write ColumnSelector(tags=['{name}'])." if name in list(Tags) else ""
        raise WorkflowError(f"There is no column '{name}'. {hint or suggest(name, columns)}{by_tag}")
    return columns[name]
