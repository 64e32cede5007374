"""Computing an expression from a batch's columns, on either engine, by walking its tree."""

import ast
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
import pyarrow as pa

from gpu_etl.core.dtypes import FLOATS, INTEGERS, NULL, is_time
from gpu_etl.core.errors import RowFault, WorkflowError
from gpu_etl.core.schema import ColumnSchema
from gpu_etl.engines import host_engine
from gpu_etl.engines.arrow_types import arrow_type, column_schema
from gpu_etl.engines.base import Column, Counted, Engine, Integers, Reals
from gpu_etl.engines.formulas import on_host
from gpu_etl.engines.formulas.numbers import (
    ARITHMETIC,
    LONG_INTEGERS,
    comparable_arrays,
    integer_arithmetic,
    real_arithmetic,
    rounding_errors,
)
from gpu_etl.engines.formulas.syntax import parse
from gpu_etl.engines.formulas.truth import Truth
from gpu_etl.engines.portable import (
    differences,
    filled_like,
    is_list,
    marked_rows,
    null_unless,
    reals,
    value_at,
)
from gpu_etl.engines.steps import Cast, Round, StepFault

_COMPARISONS: dict[type, Any] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_ROUNDING = {"floor": "floor", "ceil": "ceil", "round": "rint"}  # as NumPy and CuPy call them
_NUMBER, _TEXT, _TIME, _LIST = "a number", "text", "a time", "a list"  # the kinds of value, in a message's words


@dataclass(frozen=True)
class Formula:
    """An expression, as a computation from the columns that have these `names`."""

    text: str
    names: Sequence[str]
    owner: str  # the operator, for messages
    on_nonfinite: str
    label = "expression"

    def __call__(self, engine: Engine, *columns: Column) -> Counted:
        evaluation = _Evaluation(engine, self, dict(zip(self.names, columns, strict=True)))
        with np.errstate(all="ignore"):
            result = evaluation.result()
        nonfinite = int(engine.arrays.count_nonzero(evaluation.nulled)) if self.on_nonfinite == "null" else 0
        return Counted(result, nonfinite)

    def true_rows(self, engine: Engine, *columns: Column) -> Column:
        """Give the ids of the rows in which the expression is true, and not false or null."""
        return marked_rows(engine, Truth.of(engine, self(engine, *columns).column).is_true)


def type_of(text: str, columns: Sequence[ColumnSchema]) -> ColumnSchema:
    """Give the type of an expression's result, by running it on no rows. Raises if it does not suit the columns."""
    formula = Formula(text, [column.name for column in columns], "", "error")
    empty = [pa.array([], arrow_type(column.dtype, column.is_list)) for column in columns]
    result = column_schema("", formula(host_engine(), *empty).column.type)
    if result.dtype == NULL:
        raise WorkflowError(f"{text!r:.80} is always null.")
    return result


def _is_small_number(node: ast.expr) -> bool:
    """Tell whether a node is a constant within the range in which float64 holds every integer."""
    match node:
        case ast.Constant(int() | float() as value) | ast.UnaryOp(ast.USub(), ast.Constant(int() | float() as value)):
            return value < 2**53
    return False


class _Evaluation:
    """One expression, computed on one batch.

    Each method takes `live`, which marks the rows that no `if`, `and`, `or` or `coalesce` has ruled out. Only those
    can fault, so that `b != 0 and a / b > 1` does not.
    """

    def __init__(self, engine: Engine, formula: Formula, frame: Mapping[str, Column]) -> None:
        self._engine = engine
        self._formula = formula
        self._frame = frame
        self._rows = engine.length(next(iter(frame.values())))
        self._all_rows = engine.arrays.full(self._rows, True, "bool")
        self.nulled = ~self._all_rows  # the rows in which a non-finite value was made null

    def result(self) -> Column:
        return self._value(parse(self._formula.text), self._all_rows)

    def _refusal(self, node: ast.AST, problem: str) -> WorkflowError:
        """Make the error for a part of the expression that is wrong whatever the values are."""
        return WorkflowError(f"In {self._formula.text!r:.200}, {ast.unparse(node):.80} {problem}.")

    def _raise_fault(self, rows: Integers, node: ast.AST, problem: str) -> None:
        """Raise RowFault for the first of the marked rows, if any is marked."""
        row = self._engine.first_fault(rows)
        if row is None:
            return
        values = {name: value_at(self._engine, column, row).as_py() for name, column in self._frame.items()}
        held = ", ".join(f"{name} is {value!r:.40}" for name, value in values.items())
        raise RowFault(row, f"{self._formula.owner} cannot compute {ast.unparse(node)} where {held}", f": {problem}.")

    def _kind_of(self, column: Column) -> str:
        """Say what kind of values a column has."""
        dtype = self._engine.dtype_of(column)
        if is_list(self._engine, column):
            return _LIST
        return _TIME if is_time(dtype) else {NULL: NULL, "string": _TEXT}.get(dtype, _NUMBER)

    def _value(self, node: ast.expr, live: Integers) -> Column:
        """Compute a node, and report any error of Arrow's as a mistake in the expression."""
        try:
            return self._compute(node, live)
        except self._engine.out_of_memory:
            raise
        except (pa.ArrowException, OverflowError) as error:
            raise self._refusal(node, f"has values of the wrong type or size ({error!s:.200})") from None

    def _compute(self, node: ast.expr, live: Integers) -> Column:
        """Compute a node, by its kind."""
        engine = self._engine
        match node:
            case ast.Name(name):
                return self._frame[name]
            case ast.Constant(value) if value is None or isinstance(value, int | float | str):
                return self._constant(value)
            case ast.UnaryOp(ast.USub(), ast.Constant(value)) if isinstance(value, int | float):
                return self._constant(-value)
            case ast.UnaryOp(ast.USub(), operand):
                return self._arithmetic(node, ast.Sub, self._constant(0), self._value(operand, live), live)
            case ast.UnaryOp(ast.Not() | ast.Invert(), operand):
                return (~self._truth(operand, live)).column(engine)
            case ast.BoolOp(op, operands):
                return self._logic(isinstance(op, ast.And), operands, live).column(engine)
            case ast.BinOp(left, ast.BitAnd() | ast.BitOr() as op, right):
                return self._logic(isinstance(op, ast.BitAnd), [left, right], live).column(engine)
            case ast.BinOp(left, ast.Pow(), ast.Constant(int(power))) if 1 <= power <= 64:
                base = self._value(left, live)
                return reduce(lambda a, b: self._arithmetic(node, ast.Mult, a, b, live), [base] * power)
            case ast.BinOp(left, op, right) if type(op) in ARITHMETIC:
                return self._arithmetic(node, type(op), self._value(left, live), self._value(right, live), live)
            case ast.Compare(left, ops, rights):
                return self._chain(node, [left, *rights], ops, live).column(engine)
            case ast.IfExp(test, chosen, other):
                holds = self._truth(test, live).is_true
                live_if_true = live & holds
                live_if_not = live & ~holds
                values = [self._value(chosen, live_if_true), self._value(other, live_if_not)]
                return engine.choose(holds, *self._unify(node, values, [live_if_true, live_if_not]))
            case ast.Call(ast.Name("coalesce"), arguments, []) if arguments:
                return self._coalesce(node, arguments, live)
            case ast.Call(ast.Name(name), arguments, []) if arguments:
                return self._call(node, name, arguments, live)
        raise self._refusal(node, "is not part of the expression language")

    def _constant(self, value: object) -> Column:
        """Repeat a constant for every row."""
        is_large = isinstance(value, int) and value >= 2**63
        return self._engine.repeat(pa.scalar(value, pa.uint64() if is_large else None), self._rows)

    def _truth(self, node: ast.expr, live: Integers) -> Truth:
        """Compute a node that must give booleans."""
        value = self._value(node, live)
        if self._kind_of(value) != _NUMBER or self._engine.dtype_of(value) != "bool":
            raise self._refusal(node, "is not true or false. Compare it, and join comparisons with `and` and `or`")
        return Truth.of(self._engine, value)

    def _logic(self, is_and: bool, operands: Sequence[ast.expr], live: Integers) -> Truth:
        """Compute `and` or `or`. Each operand is live only in the rows that are still undecided."""
        result = self._truth(operands[0], live)
        for operand in operands[1:]:
            if is_and:
                result &= self._truth(operand, live & ~result.is_false)
            else:
                result |= self._truth(operand, live & ~result.is_true)
        return result

    def _chain(self, node: ast.expr, operands: Sequence[ast.expr], ops: Sequence[ast.cmpop], live: Integers) -> Truth:
        """Compute one or more comparisons, such as `a < b <= c`. Each is live only where none before it is false."""
        first, *later = zip(operands[:-1], ops, operands[1:], strict=True)
        result = self._test(node, *first, live)
        for comparison in later:
            result &= self._test(node, *comparison, live & ~result.is_false)
        return result

    def _coalesce(self, node: ast.expr, arguments: Sequence[ast.expr], live: Integers) -> Column:
        """Give each row's first value that is not null. An argument is live only where all before it are null."""
        engine = self._engine
        values = []
        lives = []
        for argument in arguments:
            value = self._value(argument, live)
            values.append(value)
            lives.append(live)
            if self._kind_of(value) != NULL:
                live = live & ~engine.validity(value)
        return reduce(lambda a, b: engine.choose(engine.validity(a), a, b), self._unify(node, values, lives))

    def _int64_words(self, node: ast.expr, column: Column, live: Integers) -> Integers:
        """Give integers as int64, with a fault for a uint64 that is too large."""
        words = self._engine.words(column)
        if self._engine.dtype_of(column) == "uint64":
            self._raise_fault(live & self._engine.validity(column) & (words < 0), node, "int64 cannot hold it")
        return words

    def _as_float64(self, node: ast.expr, column: Column, live: Integers) -> Column:
        """Give numbers as float64, with a fault for an integer that this would change."""
        engine = self._engine
        valid = engine.validity(column)
        if engine.dtype_of(column) in LONG_INTEGERS:
            is_changed = rounding_errors(engine, column) != 0
            problem = (
                "float64 cannot hold the integer.\nGive all its values one type; or, to round it, multiply it by 1.0"
            )
            self._raise_fault(is_changed & valid & live, node, problem)
        return engine.from_reals(reals(engine, column), valid)

    def _unify(self, node: ast.expr, values: Sequence[Column], lives: Sequence[Integers]) -> list[Column]:
        """Bring values of one kind, each with its live rows, to one type. Mixed numbers become float64 or int64."""
        engine = self._engine
        known = [value for value in values if self._kind_of(value) != NULL] or values
        kinds = {self._kind_of(value) for value in known}
        if len(kinds) > 1:
            raise self._refusal(node, f"mixes {' and '.join(sorted(kinds))}")
        values = [filled_like(engine, known[0], None, self._rows) if self._kind_of(v) == NULL else v for v in values]
        dtypes = [engine.dtype_of(value) for value in values]
        if len(set(dtypes)) == 1:
            return values
        if kinds == {_TIME}:
            return self._unify_times(node, values)
        if kinds != {_NUMBER}:
            raise self._refusal(node, f"mixes lists of {' and '.join(sorted(set(dtypes)))}")
        if any(dtype in FLOATS for dtype in dtypes):
            return [self._as_float64(node, value, live) for value, live in zip(values, lives, strict=True)]
        return [
            engine.from_words(self._int64_words(node, value, live), "int64", engine.validity(value))
            for value, live in zip(values, lives, strict=True)
        ]

    def _unify_times(self, node: ast.expr, times: Sequence[Column]) -> list[Column]:
        """Bring times to one type: of several, the one with the finest unit."""
        kinds = [arrow_type(self._engine.dtype_of(column)) for column in times]
        if len(set(kinds)) == 1:
            return list(times)
        common = on_host.common_time_type(kinds)
        if common is None:
            raise self._refusal(node, "mixes times that have a time zone with times that have none")
        convert = on_host.time_conversion(common)
        return [own if kind == common else convert(self._engine, own) for own, kind in zip(times, kinds, strict=True)]

    def _check_finite(self, node: ast.expr, valid: Integers, is_wrong: Integers, live: Integers) -> Integers:
        """Apply `on_nonfinite` to a result's wrong rows: raise a fault, or give the validity that makes them null."""
        counts = valid & is_wrong & live
        if self._formula.on_nonfinite == "error":
            self._raise_fault(counts, node, 'it is not finite.\nGuard it with `if`, or set on_nonfinite="null"')
        self.nulled = self.nulled | counts
        return valid & ~is_wrong

    def _finite_column(self, node: ast.expr, values: Reals, valid: Integers, live: Integers) -> Column:
        is_wrong = ~self._engine.arrays.isfinite(values)
        return self._engine.from_reals(values, self._check_finite(node, valid, is_wrong, live))

    def _arithmetic(self, node: ast.expr, op: type, left: Column, right: Column, live: Integers) -> Column:
        """Apply an arithmetic operator. Times subtract to seconds, texts add, and integers stay exact or fault."""
        engine = self._engine
        kinds = self._kind_of(left), self._kind_of(right)
        valid = engine.validity(left) & engine.validity(right)
        if op is ast.Sub and kinds == (_TIME, _TIME):
            return engine.from_reals(differences(engine, *self._unify_times(node, [left, right])), valid)
        if op is ast.Add and kinds == (_TEXT, _TEXT):
            return on_host.concatenate_text(engine, left, right)
        if kinds != (_NUMBER, _NUMBER):
            raise self._refusal(node, f"needs numbers, and has {kinds[0]} and {kinds[1]}")
        if op is ast.Div or engine.dtype_of(left) in FLOATS or engine.dtype_of(right) in FLOATS:
            values = real_arithmetic(engine, op, reals(engine, left), reals(engine, right))
            return self._finite_column(node, values, valid, live)

        right_words = self._int64_words(node, right, live)
        if op is ast.Mod and engine.dtype_of(left) == "uint64":
            left_words = engine.words(left).view("uint64")
        else:
            left_words = self._int64_words(node, left, live)
        result = integer_arithmetic(engine, op, left_words, right_words)
        problem = "int64 cannot hold it.\nMultiply one side by 1.0 first"
        self._raise_fault(result.has_overflowed & valid & live, node, problem)
        return engine.from_words(result.words, "int64", self._check_finite(node, valid, result.is_by_zero, live))

    def _test(self, node: ast.expr, left: ast.expr, op: ast.cmpop, right: ast.expr, live: Integers) -> Truth:
        """Compute one comparison, which may also be `in` or `is None`."""
        match op, right:
            case ast.Is() | ast.IsNot(), ast.Constant(None):
                is_valid = Truth.where(self._engine.validity(self._value(left, live)), self._all_rows)
                return ~is_valid if isinstance(op, ast.Is) else is_valid
            case ast.In() | ast.NotIn(), ast.List(items) | ast.Tuple(items) | ast.Set(items) if items:
                found = reduce(operator.or_, (self._test(node, left, ast.Eq(), item, live) for item in items))
                return found if isinstance(op, ast.In) else ~found
        if type(op) not in _COMPARISONS:
            raise self._refusal(node, "is not a comparison. `in` takes a list of values, and `is` takes None")
        first = self._value(left, live)
        second = self._value(right, live)
        first, second = self._adapt_constant(left, first, second), self._adapt_constant(right, second, first)
        kinds = self._kind_of(first), self._kind_of(second)
        if kinds[0] != kinds[1] or kinds[0] in (NULL, _LIST):
            advice = "Write `is None`" if NULL in kinds else "If a type is wrong, declare it in `dtypes`"
            raise self._refusal(node, f"compares {kinds[0]} with {kinds[1]}. {advice}")
        if kinds[0] == _TIME:
            first, second = self._unify_times(node, [first, second])
        if kinds[0] == _TEXT and not isinstance(op, ast.Eq | ast.NotEq):
            first, second = self._sort_keys([left, right], [first, second], live)
        valid = self._engine.validity(first) & self._engine.validity(second)
        is_one_small = _is_small_number(left) or _is_small_number(right)
        return Truth.where(self._compare(type(op), first, second, is_one_small), valid)

    def _compare(self, op: type, first: Column, second: Column, is_one_small: bool = False) -> Integers:
        """Compare two columns of one kind, with text by its bytes. Beside a null the result is arbitrary."""
        engine = self._engine
        if self._kind_of(first) != _TEXT:
            return _COMPARISONS[op](*comparable_arrays(engine, first, second, is_one_small))
        if op in (ast.Eq, ast.NotEq):
            holds = engine.are_equal(first, second)
        elif op in (ast.Lt, ast.GtE):
            holds = engine.words(on_host.is_text_below(engine, first, second)) != 0
        else:
            holds = engine.words(on_host.is_text_below(engine, second, first)) != 0
        return holds if op in (ast.Eq, ast.Lt, ast.Gt) else ~holds

    def _sort_keys(self, nodes: Sequence[ast.expr], texts: Sequence[Column], live: Integers) -> list[Column]:
        """Give what stands for each of these texts when they are compared with each other."""
        pairs = zip(on_host.text_orders(nodes), texts, strict=True)
        return [order(self._engine, null_unless(self._engine, text, live)) for order, text in pairs]

    def _adapt_constant(self, node: ast.expr, value: Column, other: Column) -> Column:
        """Convert a constant to the type of what it is compared with: to float32, or from text to a time."""
        engine = self._engine
        if any(isinstance(part, ast.Name) for part in ast.walk(node)):
            return value
        dtype = engine.dtype_of(other)
        if (engine.dtype_of(value), dtype) == ("float64", "float32"):
            return engine.apply_steps(value, "float64", [Round(dtype)])[0]
        if self._kind_of(other) == _TIME and isinstance(node, ast.Constant) and isinstance(node.value, str):
            try:
                time = host_engine().apply_steps(pa.array([node.value]), "string", [Cast(dtype)])[0]
            except StepFault:
                raise self._refusal(node, f"is not a {'date' if dtype == 'date' else 'time'} in ISO form") from None
            return engine.repeat(time[0], self._rows)
        return value

    def _call(self, node: ast.expr, name: str, arguments: Sequence[ast.expr], live: Integers) -> Column:
        """Compute a call of one of the language's functions."""
        engine = self._engine
        values = [self._value(argument, live) for argument in arguments]
        if name in ("min", "max") and len(values) > 1:
            return self._extreme(node, name, arguments, self._unify(node, values, [live] * len(values)), live)
        if name in on_host.TEXT_TESTS and len(values) == 2:
            word = getattr(arguments[1], "value", None)
            if isinstance(word, str):
                return on_host.text_test(name, word)(engine, values[0])
        if len(values) > 1 or name in ("min", "max", *on_host.TEXT_TESTS):
            raise self._refusal(node, "has the wrong arguments")

        [value] = values
        kind = self._kind_of(value)
        valid = engine.validity(value)
        if name in on_host.TEXT_FUNCTIONS:
            return on_host.TEXT_FUNCTIONS[name](engine, value)
        if name in ("isnull", "notnull"):
            return engine.from_words(valid if name == "notnull" else ~valid, "bool")
        if name == "len" and kind == _LIST:
            edges: Integers = engine.unlisted(value)[1]
            return engine.from_words(edges[1:] - edges[:-1], "int64", valid)
        if name == "len":
            return on_host.count_characters(engine, value)
        if kind != _NUMBER:
            raise self._refusal(node, f"needs a number, and has {kind}")
        return self._of_number(node, name, value, live)

    def _extreme(
        self, node: ast.expr, name: str, arguments: Sequence[ast.expr], values: Sequence[Column], live: Integers
    ) -> Column:
        """Give each row's `min` or `max` of columns of one type, or null if any is. A tie goes to the earlier."""
        engine = self._engine
        kind = self._kind_of(values[0])
        if kind in (NULL, _LIST):
            raise self._refusal(node, f"cannot order {kind}")
        keys = self._sort_keys(arguments, values, live) if kind == _TEXT else values
        best = values[0]
        best_key = keys[0]
        for value, key in zip(values[1:], keys[1:], strict=True):
            is_better = self._compare(ast.Lt if name == "min" else ast.Gt, key, best_key)
            best = engine.choose(is_better, value, best)
            best_key = engine.choose(is_better, key, best_key) if kind == _TEXT else best
        return null_unless(engine, best, reduce(operator.and_, map(engine.validity, keys)))

    def _of_number(self, node: ast.expr, name: Any, value: Column, live: Integers) -> Column:
        """Compute a function of one number."""
        engine = self._engine
        xp = engine.arrays
        dtype = engine.dtype_of(value)
        if name == "abs" and dtype not in FLOATS:
            negated = self._arithmetic(node, ast.Sub, self._constant(0), value, live)
            return engine.from_words(abs(engine.words(negated)), "int64", engine.validity(value))
        if name in _ROUNDING and dtype in INTEGERS:
            return value
        numbers = reals(engine, value)
        if name == "abs":
            results = abs(numbers)
        elif name == "sqrt":
            results = xp.sqrt(numbers)
        elif name in _ROUNDING:
            results = getattr(xp, _ROUNDING[name])(numbers)
        else:
            results = engine.transcendental(name, numbers)
        return self._finite_column(node, results, engine.validity(value), live)
