"""Recipes: digests that are equal for two columns, or two statistics, which are made in the same way.

They go by the plan and not by the graph, so tags, the order of branches and the options of an operator's other columns
make no difference. Nor do names, but for those that an expression, a function or a filter sees.
"""

import ast
import hashlib
from collections.abc import Collection, Iterable, Mapping
from dataclasses import fields, is_dataclass, replace
from fractions import Fraction
from functools import partial
from types import MethodType
from typing import Any

import numpy as np

from gpu_etl.core.schema import ColumnSchema
from gpu_etl.engines.formulas.evaluation import Formula
from gpu_etl.engines.formulas.syntax import parse
from gpu_etl.engines.host.functions import Applied
from gpu_etl.ops.base import Operator
from gpu_etl.ops.code_digest import code_digest
from gpu_etl.ops.graph import Node, in_order
from gpu_etl.ops.join_lookups import Fetch, JoinLookup
from gpu_etl.ops.registry import OPERATORS
from gpu_etl.plan.binding import Plan
from gpu_etl.plan.columns import Bound
from gpu_etl.plan.expressions import Call, Chain, Read
from gpu_etl.plan.stages import Aggregation, Stage
from gpu_etl.sources.given_table import GivenTable
from gpu_etl.sources.whole import table_digest
from gpu_etl.stats.table import Table

Recipe = str
_PLAIN = type(None), bool, int, float, Fraction, str, bytes, np.generic


class Recipes:
    """Works out the recipes in one plan. The `fitted` tables are known by their identity, and others by their rows.

    `edited` has the user's code that is no longer what the plan was fitted with. Whatever uses it matches nothing.
    """

    def __init__(self, plan: Plan, fitted: Collection[Table], edited: Iterable[object] = ()) -> None:
        self._plan = plan
        self._fitted = fitted
        stages = {stage for application in plan.applications.values() for stage in application.rows.stages}
        self._stage_adding = {name: stage for stage in stages for name in stage.products}
        # Each is held with its object, so that the id is not used again.
        self._known: dict[int, tuple[Any, Recipe]] = {id(code): (code, "edited") for code in edited}

    def of_statistic(self, item: Aggregation) -> Recipe:
        """Digest a statistic's options, its inputs and the rows that it is gathered from."""
        statistic = replace(item.statistic, columns=())
        supplied_table = statistic.supplied.table if statistic.supplied else None
        inputs = list(map(self._of, item.inputs))
        if statistic.joint is None:  # their values are pooled
            inputs.sort()
        return self._of([item.operator, statistic, supplied_table, inputs, _changing_rows(item.stages)])

    def of_table(self, table: Table) -> Recipe:
        return self._of(table)

    def of_output(self, column: Bound) -> Recipe:
        """Digest an output's expression and the rows that it has."""
        return self._of([column.expression, _changing_rows(self._plan.stages)])

    def _of(self, value: Any) -> Recipe:
        if isinstance(value, _PLAIN):
            return repr(value)
        if id(value) not in self._known:
            parts = [type(value).__name__, *map(self._of, self._parts(value))]
            self._known[id(value)] = value, hashlib.sha256(repr(parts).encode()).hexdigest()
        return self._known[id(value)][1]

    def _parts(self, value: Any) -> Iterable[Any]:
        """List what decides the results of one part of a plan."""
        match value:
            case Read(name, _, added_by) if added_by:
                product = self._stage_adding[name].products[name]
                return self._stage_adding[name], product.gives, product.expression
            case Read(name, read_type):
                return name, read_type.dtype, self._plan.inputs[name].schema.is_list
            case Chain(base, _, steps):
                return base, steps
            case Call(base, function, others):
                return base, function, others
            case Stage():
                return value.work, value.inputs, _changing_rows(value.before)
            case Formula():
                return ast.dump(parse(value.text)), value.names, value.on_nonfinite
            case Applied():
                return value.function, value.names, value.expected
            case ColumnSchema():
                return value.name, value.dtype, value.is_list
            # A joined table is data, as the input is: new rows in it change no recipe.
            case Fetch():
                return value.finder.key_names, value.column
            case JoinLookup():
                return value.finder.key_names
            case GivenTable():
                return []
            case Table():
                return [id(value) if value in self._fitted else table_digest(value).to_json()]
        return _parts_of_python(value)


def _changing_rows(stages: Iterable[Stage]) -> list[Stage]:
    return [stage for stage in stages if stage.changes_rows]


def _parts_of_python(value: Any) -> Iterable[Any]:
    """List the parts of a container or a dataclass. Anything else is code, or some object of the user's."""
    match value:
        case list() | tuple():
            return value
        case set() | frozenset():
            return sorted(value, key=repr)
        case Mapping():
            return list(value.items())
        case partial():
            return value.func, value.args, value.keywords
        case MethodType():
            return value.__self__, value.__func__
    if is_dataclass(value) and not isinstance(value, type):
        return type(value), *(getattr(value, own.name) for own in fields(value) if own.compare)
    return [code_digest(value)]


def users_code(op: Operator) -> list[object]:
    """List the functions and classes that an operator was given, and its own class if that is the user's."""
    options = [getattr(op, own.name) for own in fields(op)]
    own_class = [] if type(op) in OPERATORS.values() else [type(op)]
    return [*own_class, *filter(callable, options)]


def code_digests(graph: Node) -> dict[int, str]:
    """Digest the user's code as it is now, by the number of each node that has any."""
    code = {number: users_code(node.op) for number, node in enumerate(in_order(graph)) if node.op}
    return {number: code_digest(own) for number, own in code.items() if own}
