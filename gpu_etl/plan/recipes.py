"""Recipes: digests that are equal for two columns, or two statistics, which are made in the same way.

They go by the plan and not by the graph, so names, tags, the order of branches and the options of an operator's other
columns make no difference. Wherever sameness cannot be shown, recipes differ.
"""

import hashlib
from collections.abc import Collection, Iterable, Mapping
from dataclasses import fields, is_dataclass, replace
from fractions import Fraction
from functools import partial
from types import CodeType, FunctionType, MethodType
from typing import Any

import numpy as np

from gpu_etl.core.schema import ColumnSchema
from gpu_etl.ops.code import import_path
from gpu_etl.ops.join_lookups import JoinLookup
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
    """Works out the recipes in one plan. The `fitted` tables are known by their identity, and others by their rows."""

    def __init__(self, plan: Plan, fitted: Collection[Table]) -> None:
        self._plan = plan
        self._fitted = fitted
        stages = {stage for application in plan.applications.values() for stage in application.rows.stages}
        self._stage_adding = {name: stage for stage in stages for name in stage.products}
        self._known: dict[int, tuple[Any, Recipe]] = {}  # with the object, so that its id is not used again

    def of_statistic(self, item: Aggregation) -> Recipe:
        statistic = replace(item.statistic, columns=())
        supplied = statistic.supplied and statistic.supplied.table
        return self._of([item.operator, statistic, supplied, item.inputs, _changing_rows(item.stages)])

    def of_output(self, column: Bound) -> Recipe:
        return self._of([column.expression, _changing_rows(self._plan.stages)])

    def _of(self, value: Any) -> Recipe:
        if isinstance(value, _PLAIN):
            return repr(value)
        if id(value) not in self._known:
            self._known[id(value)] = value, "itself"  # for a function that refers to itself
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
            case ColumnSchema():
                return value.name, value.dtype, value.is_list
            # A joined table is data, as the input is: new rows in it change no recipe.
            case JoinLookup():
                return [getattr(value, "column", None)]
            case GivenTable():
                return []
            case Table():
                return [id(value) if value in self._fitted else table_digest(value).to_json()]
        return _parts_of_python(value)


def _changing_rows(stages: Iterable[Stage]) -> list[Stage]:
    return [stage for stage in stages if stage.changes_rows]


def _parts_of_python(value: Any) -> Iterable[Any]:
    """List the parts of a container, a function or a dataclass. Any other object is equal only to itself."""
    match value:
        case list() | tuple():
            return value
        case set() | frozenset():
            return sorted(value, key=repr)
        case Mapping():
            return list(value.items())
        case np.ndarray() if value.dtype != object:
            return value.dtype.str, value.shape, value.tobytes()
        case partial():
            return value.func, value.args, value.keywords
        case MethodType():
            return value.__self__, value.__func__
        case FunctionType() if import_path(value) is None or value.__module__ == "__main__":
            captured = [cell.cell_contents for cell in value.__closure__ or ()]
            return value.__code__, value.__defaults__, value.__kwdefaults__, captured
        case CodeType():
            return value.co_code, value.co_consts, value.co_names
    if is_dataclass(value) and not isinstance(value, type):
        return type(value), *(getattr(value, own.name) for own in fields(value) if own.compare)
    return [id(value)]
