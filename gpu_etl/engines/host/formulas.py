"""The expression language of Filter and Expression. Python's parser reads it, and only this file gives it meaning."""

import ast
import re
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, reduce
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpu_etl.core.errors import RowFault, WorkflowError
from gpu_etl.core.names import suggest
from gpu_etl.core.schema import ColumnSchema
from gpu_etl.engines.arrow_types import arrow_type, column_schema
from gpu_etl.engines.base import Counted
from gpu_etl.engines.cpu import buffers
from gpu_etl.engines.cpu.buffers import Array
from gpu_etl.engines.host.text_order import TextOrder, is_iso_time
from gpu_etl.engines.times import PER_SECOND, from_clock

MAX_LENGTH = 100_000
MAX_DEPTH = 100
_QUOTED = re.compile(r"""("(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*')|`([^`]+)`""")
_MASK = "_quoted_"
_COMPARISONS = {
    **{ast.Eq: pc.equal, ast.NotEq: pc.not_equal, ast.Lt: pc.less, ast.LtE: pc.less_equal},
    **{ast.Gt: pc.greater, ast.GtE: pc.greater_equal},
}
_ARITHMETIC: dict[type, Any] = {
    **{ast.Add: np.add, ast.Sub: np.subtract, ast.Mult: np.multiply, ast.Div: np.divide},
    **{ast.FloorDiv: np.floor_divide, ast.Mod: np.mod},
}
_REAL = {"sqrt": pc.sqrt, "log": pc.ln, "log1p": pc.log1p, "exp": pc.exp}
_ROUNDING = {"floor": pc.floor, "ceil": pc.ceil, "round": pc.round}
_TEXT_TESTS = {"startswith": pc.starts_with, "endswith": pc.ends_with, "contains": pc.match_substring}
_TEXT = {"lower": pc.utf8_lower, "upper": pc.utf8_upper}
_OF_MANY = {"min": pc.min_element_wise, "max": pc.max_element_wise}
FUNCTIONS = (*_REAL, *_ROUNDING, *_TEXT_TESTS, *_TEXT, *_OF_MANY, "abs", "coalesce", "isnull", "notnull", "len")


@lru_cache(maxsize=256)
def _parse(text: str) -> ast.expr:
    """Parse an expression, and refuse what is too long, too deep or outside the language."""
    # A name in backticks is masked as an identifier for Python's parser, and restored in the tree.
    masked = _QUOTED.sub(lambda match: match[1] or _MASK + match[2].encode().hex(), text.strip())
    if len(text) > MAX_LENGTH:
        raise WorkflowError(f"the expression is longer than {MAX_LENGTH:,} characters.")
    try:
        tree = ast.parse(f"({masked}\n)", mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise WorkflowError(
            f"{text!r:.80} is not an expression. Compare with ==, and put odd column names in `backticks`."
        ) from None
    level: list[ast.AST] = [tree]
    for _ in range(MAX_DEPTH):
        level = [child for node in level for child in ast.iter_child_nodes(node)]
    if level:
        raise WorkflowError(f"the expression is nested more than {MAX_DEPTH} deep.")
    for node in ast.walk(tree):
        if isinstance(node, ast.Name) and re.fullmatch(f"{_MASK}([0-9a-f]{{2}})+", node.id):
            node.id = bytes.fromhex(node.id.removeprefix(_MASK)).decode(errors="replace")
        if isinstance(node, ast.Call):
            name = ast.unparse(node.func)
            if name not in FUNCTIONS:
                raise WorkflowError(f"expressions have no function {name:.40}. {suggest(name, FUNCTIONS)}")
        if isinstance(node, ast.Attribute | ast.Subscript | ast.Lambda | ast.comprehension | ast.NamedExpr):
            raise WorkflowError(f"{text!r:.80} goes beyond the expression language. Use a LambdaOp.")
    return tree


def columns_in(text: str) -> list[str]:
    """Name the columns that an expression reads, in the order in which it mentions them."""
    nodes = list(ast.walk(_parse(text)))
    called = {node.func for node in nodes if isinstance(node, ast.Call)}
    names = sorted((n for n in nodes if isinstance(n, ast.Name) and n not in called), key=lambda n: n.col_offset)
    if not names:
        raise WorkflowError(f"{text!r:.80} names no column.")
    return list(dict.fromkeys(name.id for name in names))


def type_of(text: str, columns: Sequence[ColumnSchema]) -> ColumnSchema:
    """Give the type of an expression's result, by running it on no rows. Raises if it does not suit the columns."""
    empty = {column.name: pa.array([], arrow_type(column.dtype, column.is_list)) for column in columns}
    result = column_schema("", _Evaluation(text, empty, "", "error").result().type)
    if result.dtype == "null":
        raise WorkflowError(f"{text!r:.80} is always null.")
    return result


def evaluate(text: str, names: Sequence[str], owner: str, on_nonfinite: str, *columns: pa.Array) -> Counted:
    """Compute an expression from the columns with these names. `owner` is the operator, for messages."""
    evaluation = _Evaluation(text, dict(zip(names, columns, strict=True)), owner, on_nonfinite)
    return Counted(evaluation.result(), int(evaluation.nulled.sum()))


def _kind_of(array: pa.Array) -> str:
    """Say what kind of values an array has, in the words of a message."""
    if pa.types.is_null(array.type):
        return "null"
    if pa.types.is_list(array.type):
        return "a list"
    if buffers.is_text(array):
        return "text"
    return "a time" if pa.types.is_temporal(array.type) else "a number"


def _zero_if_null(times: pa.Array) -> pa.Array:
    return times.fill_null(pa.scalar(0, times.type))


def _with_dates_in_zone(values: Sequence[pa.Array]) -> list[pa.Array]:
    """Beside a time that has a zone, a date stands for its midnight in that zone."""
    zone = next(filter(None, (getattr(value.type, "tz", None) for value in values)), None)
    return [
        from_clock(value.cast(pa.timestamp("s")), zone) if zone and pa.types.is_date(value.type) else value
        for value in values
    ]


class _Evaluation:
    """One expression, computed on one batch by walking its tree.

    Each method takes `live`, which marks the rows whose result depends on the value at hand. Only those can fault, so
    that `b != 0 and a / b > 1` does not.
    """

    def __init__(self, text: str, frame: Mapping[str, pa.Array], owner: str, on_nonfinite: str) -> None:
        self._text = text
        self._frame = frame
        self._owner = owner
        self._on_nonfinite = on_nonfinite
        self._rows = len(next(iter(frame.values())))
        self.nulled = np.zeros(self._rows, np.bool_)  # the rows in which a non-finite value was made null

    def result(self) -> pa.Array:
        return self._value(_parse(self._text), np.ones(self._rows, np.bool_))

    def _refusal(self, node: ast.AST, problem: str) -> WorkflowError:
        """Make the error for a part of the expression that is wrong whatever the values are."""
        return WorkflowError(f"In {self._text!r:.200}, {ast.unparse(node):.80} {problem}.")

    def _raise_fault(self, rows: Array, node: ast.AST, problem: str) -> None:
        """Raise RowFault for the first of the marked rows, if any is marked."""
        if rows.any():
            row = int(rows.argmax())
            held = ", ".join(f"{name} is {column[row].as_py()!r:.40}" for name, column in self._frame.items())
            raise RowFault(row, f"{self._owner} cannot compute {ast.unparse(node)} where {held}", f": {problem}.")

    def _value(self, node: ast.expr, live: Array) -> pa.Array:
        """Compute a node, and report any error of Arrow's as a mistake in the expression."""
        try:
            return self._compute(node, live)
        except (pa.ArrowException, OverflowError) as error:
            raise self._refusal(node, f"has values of the wrong type or size ({error!s:.200})") from None

    def _compute(self, node: ast.expr, live: Array) -> pa.Array:
        """Compute a node, by its kind."""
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
                return pc.invert(self._truth(operand, live))
            case ast.BoolOp(op, operands):
                return self._logic(isinstance(op, ast.And), operands, live)
            case ast.BinOp(left, ast.BitAnd() | ast.BitOr() as op, right):
                return self._logic(isinstance(op, ast.BitAnd), [left, right], live)
            case ast.BinOp(left, ast.Pow(), ast.Constant(int(power))) if 1 <= power <= 64:
                base = self._value(left, live)
                return reduce(lambda a, b: self._arithmetic(node, ast.Mult, a, b, live), [base] * power)
            case ast.BinOp(left, op, right) if type(op) in _ARITHMETIC:
                return self._arithmetic(node, type(op), self._value(left, live), self._value(right, live), live)
            case ast.Compare(left, ops, rights):
                triples = zip([left, *rights], ops, rights, strict=False)
                return reduce(pc.and_kleene, (self._compare(node, *triple, live) for triple in triples))
            case ast.IfExp(test, chosen, other):
                holds = buffers.values(self._truth(test, live).fill_null(False)) != 0
                values = [self._value(chosen, live & holds), self._value(other, live & ~holds)]
                return pc.if_else(holds, *self._unify(node, values, live))
            case ast.Call(ast.Name(name), arguments, []) if arguments:
                return self._call(node, name, arguments, live)
        raise self._refusal(node, "is not part of the expression language")

    def _constant(self, value: object) -> pa.Array:
        """Repeat a constant for every row."""
        is_large = isinstance(value, int) and value >= 2**63
        return pa.repeat(pa.scalar(value, pa.uint64() if is_large else None), self._rows)

    def _truth(self, node: ast.expr, live: Array) -> pa.Array:
        """Compute a node that must give booleans."""
        value = self._value(node, live)
        if value.type != pa.bool_():
            raise self._refusal(node, "is not true or false. Compare it, and join comparisons with `and` and `or`")
        return value

    def _logic(self, is_and: bool, operands: Sequence[ast.expr], live: Array) -> pa.Array:
        """Compute `and` or `or` in three-valued logic. Each operand is live only in the rows still undecided."""
        result = self._truth(operands[0], live)
        for operand in operands[1:]:
            undecided = buffers.values(result.fill_null(is_and)) == is_and
            result = (pc.and_kleene if is_and else pc.or_kleene)(result, self._truth(operand, live & undecided))
        return result

    def _to_int64(self, node: ast.expr, array: pa.Array, live: Array) -> pa.Array:
        """Cast integers to int64, with a fault for a uint64 that is too large."""
        if array.type == pa.uint64():
            self._raise_fault(live & buffers.present(array) & (buffers.words(array) < 0), node, "int64 cannot hold it")
        return array.cast(pa.int64(), safe=False)

    def _unify(self, node: ast.expr, values: Sequence[pa.Array], live: Array) -> list[pa.Array]:
        """Bring values of one kind to one type. Numbers of several types become float64 or int64."""
        known = [value for value in values if _kind_of(value) != "null"] or values
        kinds = {_kind_of(value) for value in known}
        if len(kinds) > 1:
            raise self._refusal(node, f"mixes {' and '.join(sorted(kinds))}")
        if kinds == {"a time"}:
            values = _with_dates_in_zone(values)
            known = [value for value in values if _kind_of(value) != "null"]
        if len({value.type for value in known}) == 1 or kinds != {"a number"}:
            return [value.cast(known[0].type) if _kind_of(value) == "null" else value for value in values]
        if any(pa.types.is_floating(value.type) for value in known):
            return [value.cast(pa.float64(), safe=False) for value in values]
        return [self._to_int64(node, value, live) for value in values]

    def _handle_nonfinite(self, node: ast.expr, result: pa.Array, wrong: Array, live: Array) -> pa.Array:
        """Apply `on_nonfinite` to the `wrong` rows of a result: raise a fault, or make them null."""
        wrong = wrong & buffers.present(result)
        if self._on_nonfinite == "error":
            self._raise_fault(wrong & live, node, 'it is not finite.\nGuard it with `if`, or set on_nonfinite="null"')
        self.nulled |= wrong & live
        return pc.if_else(wrong, None, result) if wrong.any() else result

    def _arithmetic(self, node: ast.expr, op: type, left: pa.Array, right: pa.Array, live: Array) -> pa.Array:
        """Apply an arithmetic operator. Times subtract to seconds, texts add, and integers stay exact or fault."""
        kinds = _kind_of(left), _kind_of(right)
        if op is ast.Sub and kinds == ("a time", "a time"):
            left, right = _with_dates_in_zone([left, right])
            # What lies under a null, such as pandas' NaT, may overflow.
            is_known = pc.and_(left.is_valid(), right.is_valid())
            span = pc.subtract_checked(*(_zero_if_null(side) for side in (left, right)))
            span = pc.if_else(is_known, span, None)
            return pc.divide(span.cast(pa.int64()).cast(pa.float64(), safe=False), PER_SECOND[span.type.unit])
        if op is ast.Add and kinds == ("text", "text"):
            return pc.binary_join_element_wise(left, right, "")
        if kinds != ("a number", "a number"):
            raise self._refusal(node, f"needs numbers, and has {kinds[0]} and {kinds[1]}")
        valid = buffers.present(left) & buffers.present(right)
        apply = _ARITHMETIC[op]
        is_real = op is ast.Div or pa.types.is_floating(left.type) or pa.types.is_floating(right.type)
        with np.errstate(all="ignore"):
            rough = apply(*(buffers.values(side).astype(np.float64) for side in (left, right)))
            if is_real:
                return self._handle_nonfinite(
                    node, buffers.to_array(rough, pa.float64(), valid), ~np.isfinite(rough), live
                )
            divisors = buffers.words(self._to_int64(node, right, live))
            if op is ast.Mod and left.type == pa.uint64():  # ids fill all 64 bits
                rests = (buffers.values(left) % np.abs(divisors).view(np.uint64)).view(np.int64)
                exact = rough = rests % divisors
            else:
                exact = apply(buffers.words(self._to_int64(node, left, live)), divisors)
            by_zero = (divisors == 0) & (op in (ast.FloorDiv, ast.Mod))
            # An int64 that has overflowed is about 2 ** 64 away from the same result in floats.
            wrapped = (np.abs(rough - exact) > 2.0**63) & ~by_zero
        self._raise_fault(wrapped & valid & live, node, "int64 cannot hold it.\nMultiply one side by 1.0 first")
        return self._handle_nonfinite(node, buffers.to_array(exact, pa.int64(), valid), by_zero, live)

    def _compare(self, node: ast.expr, left: ast.expr, op: ast.cmpop, right: ast.expr, live: Array) -> pa.Array:
        """Compute one comparison, which may also be `in` or `is None`."""
        match op, right:
            case ast.Is() | ast.IsNot(), ast.Constant(None):
                value = self._value(left, live)
                return value.is_null() if isinstance(op, ast.Is) else value.is_valid()
            case ast.In() | ast.NotIn(), ast.List(items) | ast.Tuple(items) | ast.Set(items) if items:
                found = reduce(pc.or_kleene, (self._compare(node, left, ast.Eq(), item, live) for item in items))
                return found if isinstance(op, ast.In) else pc.invert(found)
        if type(op) not in _COMPARISONS:
            raise self._refusal(node, "is not a comparison. `in` takes a list of values, and `is` takes None")
        a, b = self._value(left, live), self._value(right, live)
        a, b = self._adapt_constant(left, a, b), self._adapt_constant(right, b, a)
        advice = (
            "Write `is None`" if "null" in (_kind_of(a), _kind_of(b)) else "If a type is wrong, declare it in `dtypes`"
        )
        if _kind_of(a) != _kind_of(b) or _kind_of(a) in ("null", "a list"):
            raise self._refusal(node, f"compares {_kind_of(a)} with {_kind_of(b)}. {advice}")
        if _kind_of(a) == "text" and not isinstance(op, ast.Eq | ast.NotEq):
            a, b = self._sort_keys([left, right], [a, b], live)
        if a.type != b.type and pa.uint64() in (a.type, b.type) and all(pa.types.is_integer(v.type) for v in (a, b)):
            a, b = a.cast(pa.decimal128(20)), b.cast(pa.decimal128(20))
        return _COMPARISONS[type(op)](*self._unify(node, [a, b], live))

    def _sort_keys(self, nodes: Sequence[ast.expr], texts: Sequence[pa.Array], live: Array) -> list[pa.Array]:
        """Give what stands for each of these texts when they are compared with each other."""
        constants = [node.value for node in nodes if isinstance(node, ast.Constant)]
        are_times = any(isinstance(value, str) and is_iso_time(value) for value in constants)
        orders = [TextOrder(ast.unparse(node), is_of_times=are_times) for node in nodes]
        return [order.sort_keys(pc.if_else(live, own, None)) for order, own in zip(orders, texts, strict=True)]

    def _adapt_constant(self, node: ast.expr, value: pa.Array, other: pa.Array) -> pa.Array:
        """Convert a constant to the type of what it is compared with: to float32, or from text to a time."""
        if any(isinstance(part, ast.Name) for part in ast.walk(node)):
            return value
        if value.type == pa.float64() and other.type == pa.float32():
            return value.cast(pa.float32(), safe=False)
        if _kind_of(other) == "a time" and isinstance(node, ast.Constant) and isinstance(node.value, str):
            from gpu_etl.engines.cpu.text import convert_strings

            time = convert_strings(pa.array([node.value]), column_schema("", other.type).dtype)[0]
            if time is None:
                raise self._refusal(node, f"is not a {'date' if pa.types.is_date(other.type) else 'time'} in ISO form")
            return pa.repeat(time[0], self._rows)
        return value

    def _call(self, node: ast.expr, name: str, arguments: Sequence[ast.expr], live: Array) -> pa.Array:
        """Compute a call of one of FUNCTIONS."""
        values = [self._value(argument, live) for argument in arguments]
        if name == "coalesce":
            return pc.coalesce(*self._unify(node, values, live))
        if name in _OF_MANY and len(values) > 1:
            values = self._unify(node, values, live)
            keys = self._sort_keys(arguments, values, live) if _kind_of(values[0]) == "text" else values
            best = _OF_MANY[name](*keys, skip_nulls=False)
            if keys is values:
                return best
            is_best = pc.make_struct(*(pc.equal(key, best) for key in keys))
            return pc.case_when(is_best, *values)
        if name in _TEXT_TESTS and len(values) == 2:
            word = getattr(arguments[1], "value", None)
            if isinstance(word, str):
                return _TEXT_TESTS[name](values[0], word)
        if len(values) > 1 or name in (*_OF_MANY, *_TEXT_TESTS):
            raise self._refusal(node, "has the wrong arguments")
        [value] = values
        is_whole = pa.types.is_integer(value.type)
        simple: dict[str, Callable[..., Any]] = {**_TEXT, "isnull": pc.is_null, "notnull": pc.is_valid}
        if name in simple:
            return simple[name](value)
        if name == "len":
            return (pc.utf8_length if _kind_of(value) == "text" else pc.list_value_length)(value).cast(pa.int64())
        if _kind_of(value) != "a number":
            raise self._refusal(node, f"needs a number, and has {_kind_of(value)}")
        if name == "abs":
            return pc.max_element_wise(value, self._arithmetic(node, ast.Sub, self._constant(0), value, live))
        if name in _ROUNDING and is_whole:
            return value
        result = (_REAL | _ROUNDING)[name](value.cast(pa.float64(), safe=False))
        return self._handle_nonfinite(node, result, ~np.isfinite(buffers.values(result)), live)
