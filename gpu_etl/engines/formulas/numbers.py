"""Arithmetic and comparisons on arrays, with Python's results on either engine."""

import ast
import operator
from typing import Any, NamedTuple

from gpu_etl.core.dtypes import FLOATS
from gpu_etl.engines.base import Column, Engine, Integers, Reals
from gpu_etl.engines.portable import ordered_words, reals

ARITHMETIC: dict[type, Any] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
}
LONG_INTEGERS = ("int64", "uint64")
_SPARE_BITS = 2**11 - 1  # without these, any 64-bit integer fits the 53 bits of a float64


def real_arithmetic(engine: Engine, op: type, left: Reals, right: Reals) -> Reals:
    """Apply an operator to floats. `//` and `%` are spelt out, since CuPy's own round otherwise than Python's."""
    if op not in (ast.FloorDiv, ast.Mod):
        return ARITHMETIC[op](left, right)
    xp = engine.arrays
    truncated_rest = xp.fmod(left, right)  # exact, and with the sign of `left`
    has_wrong_sign = (truncated_rest != 0) & ((truncated_rest < 0) != (right < 0))
    if op is ast.Mod:
        return xp.copysign(xp.where(has_wrong_sign, truncated_rest + right, truncated_rest), right)
    truncated = (left - truncated_rest) / right
    quotient = xp.where(has_wrong_sign, truncated - 1, truncated)
    # The quotient is whole but for rounding, so it goes to the nearest integer.
    below = xp.floor(quotient)
    nearest = xp.where(quotient - below > 0.5, below + 1, below)
    return xp.where(quotient == 0, xp.copysign(quotient, left / right), nearest)


class IntegerResult(NamedTuple):
    words: Integers
    has_overflowed: Integers
    is_by_zero: Integers


def integer_arithmetic(engine: Engine, op: type, left: Integers, right: Integers) -> IntegerResult:
    """Apply any operator but `/` to int64 words. The left of `%` may also be uint64, since ids fill all 64 bits."""
    never = engine.arrays.zeros(left.size, "bool")
    if op is ast.Mod:
        if left.dtype == "uint64":
            left = (left % abs(right).view("uint64")).view("int64")
        return IntegerResult(left % right, never, right == 0)
    is_by_zero = right == 0 if op is ast.FloorDiv else never
    exact = ARITHMETIC[op](left, right)
    rough = ARITHMETIC[ast.Div if op is ast.FloorDiv else op](left.astype("float64"), right.astype("float64"))
    # An int64 that has overflowed is about 2 ** 64 away from the same result in floats.
    return IntegerResult(exact, (abs(rough - exact.astype("float64")) > 2.0**63) & ~is_by_zero, is_by_zero)


def comparable_arrays(engine: Engine, left: Column, right: Column, is_one_small: bool = False) -> tuple[Any, Any]:
    """Give two arrays that compare row by row as two columns do, which hold numbers or times of one type.

    `is_one_small` says that one column lies within 2 ** 53 of zero. Rounding the other then cannot make a false tie.
    """
    left_dtype = engine.dtype_of(left)
    right_dtype = engine.dtype_of(right)
    if left_dtype in FLOATS or right_dtype in FLOATS:
        if left_dtype in LONG_INTEGERS and not is_one_small:
            return _comparable_with_floats(engine, left, reals(engine, right))
        if right_dtype in LONG_INTEGERS and not is_one_small:
            integers, floats = _comparable_with_floats(engine, right, reals(engine, left))
            return floats, integers
        return reals(engine, left), reals(engine, right)
    if (left_dtype == "uint64") == (right_dtype == "uint64"):
        return ordered_words(engine, left, left_dtype), ordered_words(engine, right, right_dtype)
    if right_dtype == "uint64":
        unsigned, signed = comparable_arrays(engine, right, left)
        return signed, unsigned
    # A uint64 whose bits read as negative is above any other integer.
    words = engine.words(left)
    is_huge = words < 0
    return engine.arrays.where(is_huge, 1, words), engine.arrays.where(is_huge, 0, engine.words(right))


def _comparable_with_floats(engine: Engine, integers: Column, floats: Reals) -> tuple[Reals, Reals]:
    """Give two arrays that compare as 64-bit integers do with floats. Where rounding makes a tie, its error decides."""
    xp = engine.arrays
    rounded = reals(engine, integers)
    is_tie = rounded == floats
    return xp.where(is_tie, rounding_errors(engine, integers), rounded), xp.where(is_tie, 0.0, floats)


def rounding_errors(engine: Engine, integers: Column) -> Reals:
    """Give exactly how far each 64-bit integer lies above the float64 that it rounds to."""
    words = engine.words(integers)
    low_part = words & _SPARE_BITS
    high_part = (words - low_part).view(engine.dtype_of(integers))
    return (high_part.astype("float64") - reals(engine, integers)) + low_part.astype("float64")
