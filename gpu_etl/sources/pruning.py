"""Telling which files or row groups cannot have a row that passes a filter. Where that is unsure, they are read."""

import ast
import copy
from collections.abc import Mapping
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpu_etl.core.errors import RowFault, WorkflowError
from gpu_etl.engines import host_engine
from gpu_etl.engines.arrow_types import normalize
from gpu_etl.engines.formulas.evaluation import Formula
from gpu_etl.engines.formulas.syntax import parse

_MIRRORED: dict[type, type] = {ast.Lt: ast.Gt, ast.LtE: ast.GtE, ast.Gt: ast.Lt, ast.GtE: ast.LtE, ast.Eq: ast.Eq}
# For each comparison of a column with a value, what must hold of the column's bounds for any row to pass.
_TESTS: dict[type, str] = {
    ast.Lt: "lowest < {0}",
    ast.LtE: "lowest <= {0}",
    ast.Gt: "highest > {0}",
    ast.GtE: "highest >= {0}",
    ast.Eq: "lowest <= {0} and highest >= {0}",
}


class Bounds(NamedTuple):
    """The lowest and the highest value of one column, in each of some files or row groups. Null is unknown.

    With `are_values`, all the rows of each have that one value, and a null means that they are null.
    """

    lowest: pa.Array
    highest: pa.Array
    are_values: bool = False

    @classmethod
    def of(cls, lowest: pa.Array, highest: pa.Array) -> "Bounds":
        """Take stored bounds. Text may be compared as times, in another order, so it counts only as a lone value."""
        if pa.types.is_string(lowest.type):
            lowest = highest = pc.if_else(pc.equal(lowest, highest), lowest, None)
        return cls(normalize(lowest), normalize(highest))

    @classmethod
    def of_values(cls, values: pa.Array) -> "Bounds":
        return cls(normalize(values), normalize(values), are_values=True)


def may_match(expression: str, bounds: Mapping[str, Bounds], count: int) -> np.ndarray:
    """Mark those of so many files or row groups in which the expression may be true of some row."""
    return _Pruning(bounds, count).may_hold(parse(expression))


class _Pruning:
    def __init__(self, bounds: Mapping[str, Bounds], count: int) -> None:
        self._bounds = bounds
        self._keep_all = np.ones(count, bool)

    def may_hold(self, node: ast.expr) -> np.ndarray:
        names = _columns_of(node)
        if names and all(name in self._bounds and self._bounds[name].are_values for name in names):
            values = {name: self._bounds[name].lowest for name in names}
            return self._evaluate(_as_text(node), values, if_null=False)
        if isinstance(node, ast.BoolOp):
            combine = np.logical_and if isinstance(node.op, ast.And) else np.logical_or
            return combine.reduce([self.may_hold(operand) for operand in node.values])
        if isinstance(node, ast.Compare):
            pairs = zip(pairwise([node.left, *node.comparators]), node.ops, strict=True)
            return np.logical_and.reduce([self._may_compare(left, type(op), right) for (left, right), op in pairs])
        return self._keep_all

    def _may_compare(self, left: ast.expr, op: type, right: ast.expr) -> np.ndarray:
        if op is ast.In and isinstance(right, ast.List | ast.Tuple | ast.Set) and right.elts:
            return np.logical_or.reduce([self._may_compare(left, ast.Eq, value) for value in right.elts])
        if op not in _TESTS:
            return self._keep_all
        if isinstance(right, ast.Name):
            left, op, right = right, _MIRRORED[op], left
        if not isinstance(left, ast.Name) or left.id not in self._bounds or _columns_of(right):
            return self._keep_all
        lowest, highest, _ = self._bounds[left.id]
        test = _TESTS[op].format(f"({_as_text(right)})")
        return self._evaluate(test, {"lowest": lowest, "highest": highest}, if_null=True)

    def _evaluate(self, text: str, columns: Mapping[str, pa.Array], if_null: bool) -> np.ndarray:
        """Compute a condition as the filter itself will. If it cannot be computed, nothing is skipped."""
        try:
            result = Formula(text, list(columns), "filter", "error")(host_engine(), *columns.values()).column
        except (WorkflowError, RowFault):
            return self._keep_all
        return result.fill_null(if_null).to_numpy(zero_copy_only=False) if result.type == pa.bool_() else self._keep_all


def _names_in(node: ast.expr) -> list[ast.Name]:
    functions = {part.func for part in ast.walk(node) if isinstance(part, ast.Call)}
    return [part for part in ast.walk(node) if isinstance(part, ast.Name) and part not in functions]


def _columns_of(node: ast.expr) -> set[str]:
    return {name.id for name in _names_in(node)}


def _as_text(node: ast.expr) -> str:
    quoted = copy.deepcopy(node)
    for name in _names_in(quoted):
        name.id = f"`{name.id}`"
    return ast.unparse(quoted)
