"""Expressions as plain Python functions of one row, for serving. They run the instructions that the kernels run.

They cover the usual values only. On any other, and on any fault, they raise, and the row goes the way of a batch.
"""

import math
import re
import struct
from collections.abc import Callable, Mapping
from typing import Any

from gpu_etl.core.dtypes import FLOATS, HEX, INTEGERS, NUMBERS, in_memory, integer_range
from gpu_etl.core.schema import Schema
from gpu_etl.engines import chain, host_engine
from gpu_etl.engines.chain import Instruction
from gpu_etl.engines.host.functions import one_value
from gpu_etl.engines.steps import Fill, dtype_after
from gpu_etl.plan.expressions import Call, Chain, Expression, Read
from gpu_etl.stats.table import Probe

COMMONEST = 1 << 17  # how many of a vocabulary's commonest values go into a dict
UNUSUAL = ValueError, OverflowError, KeyError
OfRow = Callable[[Mapping[str, Any]], Any]
_FLOAT32 = struct.Struct("f")
_DIGITS, _HEX = re.compile("-?[0-9]{1,18}").fullmatch, re.compile("[0-9a-fA-F]{1,16}").fullmatch


def compiled(expression: Expression, inputs: Schema) -> OfRow | None:
    """Give an expression as a function of one row, or None if only the engine can compute it."""
    found = _compiled(expression, inputs)
    return found and found[0]


def _compiled(expression: Expression, inputs: Schema) -> tuple[OfRow, str] | None:
    """Give an expression's function and the type of its values, or None."""
    if isinstance(expression, Read):
        dtype = expression.type.dtype
        if expression.name not in inputs or inputs[expression.name].is_list or dtype not in (*NUMBERS, HEX, "string"):
            return None
        return _reader(expression.name, dtype), in_memory(dtype)
    if not (base := _compiled(expression.base, inputs)):
        return None
    if isinstance(expression, Chain):
        return _chain(base[0], expression)
    if isinstance(expression, Call) and isinstance(expression.function, Probe):
        return _look_up(*base, expression.function), expression.function.rule.dtype
    return None


def _to_float32(value: float) -> float:
    return _FLOAT32.unpack(_FLOAT32.pack(value))[0]


def _reader(name: str, dtype: str) -> OfRow:
    """Make the function that takes a column's value from a row, and raises if it is not plainly of this type."""
    low, high = integer_range(dtype) if dtype in INTEGERS else (-(2**24), 2**24)

    def other(value: Any) -> Any:
        if type(value).__module__ == "numpy" and value.shape == () and value.dtype.kind in "iufbU":
            return read({name: value.item()})
        if type(value) is float and (math.isnan(value) or (dtype in INTEGERS and value.is_integer())):
            return None if math.isnan(value) else read({name: int(value)})
        if type(value) is str and dtype in (*INTEGERS, *FLOATS, HEX) and not value:
            return None
        if type(value) is str and dtype in INTEGERS and _DIGITS(value):
            return read({name: int(value)})
        if type(value) is int and dtype in FLOATS and low <= value <= high:
            return float(value)
        raise ValueError

    def whole(row: Mapping[str, Any]) -> Any:
        value = row[name]
        return value if value is None or (type(value) is int and low <= value <= high) else other(value)

    def hexadecimal(row: Mapping[str, Any]) -> Any:
        value = row[name]
        if type(value) is str and _HEX(value):
            return int(value, 16)
        return None if value is None else other(value)

    def real(row: Mapping[str, Any]) -> Any:
        value = row[name]
        if type(value) is float and -3e38 < value < 3e38:
            return value if dtype == "float64" else _to_float32(value)
        return None if value is None else other(value)

    def plain(row: Mapping[str, Any]) -> Any:
        value = row[name]
        return value if value is None or type(value) is kind else other(value)

    kind = str if dtype == "string" else bool
    read: OfRow = whole if dtype in INTEGERS else hexadecimal if dtype == HEX else real if dtype in FLOATS else plain
    return read


def _requiring(holds: Callable[[Any], bool]) -> Callable[[Any], Any]:
    """Make a function that passes on a value for which a test holds, and raises at any other."""

    def check(value: Any) -> Any:
        if holds(value):
            return value
        raise ValueError

    return check


def _function(instruction: Instruction) -> Callable[[Any], Any]:
    """Give one instruction of a chain as a function of a value that is not null."""
    code, a, b, x, y = instruction
    functions: dict[int, Callable[[Any], Any]] = {
        chain.CLAMP_INT: lambda v: a if v < a else b if v > b else v,
        chain.CLAMP_FLOAT: lambda v: x if v < x else y if v > y else v,
        chain.TO_FLOAT: float,
        chain.DISTANCE: lambda v: float(v - a),
        chain.TO_INT: int,
        chain.LOG: lambda v: math.log1p(v) if x == 1.0 and abs(v) < chain.LOG1P_BELOW else math.log(v + x),
        chain.SCALE: lambda v: (v - x) / y,
        chain.ROUND: _to_float32,
        chain.REQUIRE_RANGE: _requiring(lambda v: a <= v <= b),
        chain.REQUIRE_WHOLE: _requiring(lambda v: x <= v < y and v.is_integer()),
        chain.REQUIRE_EXACT: _requiring(lambda v: abs(v) <= 2**a),
        chain.REQUIRE_FLOAT32_RANGE: _requiring(lambda v: abs(v) < 3e38),
    }
    return functions.get(code, _requiring(math.isfinite))


def _chain(base: OfRow, expression: Chain) -> tuple[OfRow, str] | None:
    """Follow a function with a chain of steps. Gives the result and its type, or None if a step has no function."""
    dtype = expression.dtype
    functions = list[Callable[[Any], Any]]()
    fill: tuple[Any, int] | None = None  # the first, and how many functions come before it
    for step in expression.steps:
        after = dtype_after(dtype, [step])
        if dtype == after == "string":
            fill = fill or ((step.value, 0) if isinstance(step, Fill) else None)
        elif dtype not in NUMBERS or after not in NUMBERS:
            return None
        for instruction in chain.instructions(dtype, step) if dtype != "string" else ():
            if instruction.code in (chain.FILL_INT, chain.FILL_FLOAT):
                fill = fill or (instruction.a if instruction.code == chain.FILL_INT else instruction.x, len(functions))
            else:
                functions.append(_function(instruction))
        dtype = after
    if "bool" in (expression.dtype, dtype) and dtype not in FLOATS:
        functions.append(bool if dtype == "bool" else int)
    filling, after_fill = (fill[0], functions[fill[1] :]) if fill else (None, [])

    def run(row: Mapping[str, Any]) -> Any:
        value = base(row)
        rest = functions
        if value is None:
            value = filling
            rest = after_fill
        for function in rest:
            value = function(value)
        return value

    return run, dtype


def _look_up(base: OfRow, dtype: str, probe: Probe) -> OfRow:
    """Follow a function with a look-up: in a dict of the commonest values, and else on the engine."""
    table = probe.table
    rule = probe.rule
    assert table is not None

    def commonest() -> dict[Any, int]:
        frame = next(table.chunks[0].frames(COMMONEST))
        return dict(zip([None, *frame["value"].to_pylist()], [rule.null, *frame["id"].to_pylist()], strict=True))

    ids = table.derived("commonest", commonest)
    unknown = rule.unknown if len(ids) > table.rows and rule.buckets == 1 else None

    def find(row: Mapping[str, Any]) -> Any:
        value = base(row)
        return ids.get(value, unknown) or probe(host_engine(), one_value(value, dtype))[0].as_py()

    return find
