"""A chain of steps on a number column, encoded as the arrays that a kernel interprets.

A value is held in one of two registers: int64 (a uint64 as its bits) or float64 (a float32 exactly).
"""

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpu_etl.core.dtypes import FLOATS, in_memory, integer_range
from gpu_etl.engines.steps import Cast, Clamp, Fill, Finite, Log, Round, Scale, Step, dtype_after

(
    FILL_INT,
    FILL_FLOAT,
    CLAMP_INT,
    CLAMP_FLOAT,
    TO_FLOAT,
    DISTANCE,
    LOG,
    SCALE,
    ROUND,
    TO_INT,
    FINITE_OR_NULL,
    COUNT_NONFINITE,
    # The rest change nothing, and are faults when they do not hold.
    REQUIRE_FINITE,
    REQUIRE_RANGE,
    REQUIRE_WHOLE,
    REQUIRE_EXACT,
    REQUIRE_FLOAT32_RANGE,
) = range(17)

LOG1P_BELOW = 1e-4  # adding 1 would round much of a smaller value away, so its logarithm is taken by log1p

# How a kernel finds a column in memory, and leaves it.
INT32, INT64, FLOAT32, FLOAT64 = range(4)
LAYOUT_TYPES = ("int32", "int64", "float32", "float64")

_FINITE_CODES = {"error": REQUIRE_FINITE, "null": FINITE_OR_NULL, "count": COUNT_NONFINITE}
_SIGN_BIT = -(2**63)


class Instruction(NamedTuple):
    """An operation code, with its integer operands `a` and `b` and its float operands `x` and `y`."""

    code: int
    a: int = 0
    b: int = 0
    x: float = 0.0
    y: float = 0.0


class Chain(NamedTuple):
    """Encoded instructions. `flip` is the sign bit for a uint64, and else 0: xor with it makes signed order right."""

    ints: NDArray[np.int64]  # a row for each instruction: code, a, b, flip
    floats: NDArray[np.float64]  # a row for each instruction: x, y
    steps: list[int]  # the step that each instruction came from
    dtype: str  # of the result


def layout(dtype: str) -> int:
    """Give the code for how a kernel holds this type in memory. A type with no layout of its own goes as int64."""
    return LAYOUT_TYPES.index(dtype) if dtype in LAYOUT_TYPES else INT64


def encode(dtype: str, steps: Sequence[Step]) -> Chain:
    """Encode the steps of a column that starts as `dtype`."""
    return _encode_cached(dtype, _SameSteps(steps))


class _SameSteps:
    """Steps as a cache's key. Equal steps may differ, as 0.0 and -0.0 do, so only the very same objects match."""

    def __init__(self, steps: Sequence[Step]) -> None:
        self.steps = tuple(steps)  # while they are held, no other object has their ids
        self._ids = tuple(map(id, steps))

    def __hash__(self) -> int:
        return hash(self._ids)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _SameSteps) and self._ids == other._ids


@lru_cache(maxsize=1 << 13)
def _encode_cached(dtype: str, same: _SameSteps) -> Chain:
    """Do the work of `encode`. Threads share the cached chains, so no caller may change one."""
    ints = []
    floats = []
    origins = []
    for index, step in enumerate(same.steps):
        after = dtype_after(dtype, [step])
        flip = _SIGN_BIT if (after if dtype in FLOATS else dtype) == "uint64" else 0
        for code, a, b, x, y in instructions(dtype, step):
            ints.append((code, _bits(a), _bits(b), flip))
            floats.append((x, y))
            origins.append(index)
        dtype = after
    return Chain(np.array(ints, np.int64).reshape(-1, 4), np.array(floats, np.float64).reshape(-1, 2), origins, dtype)


def instructions(dtype: str, step: Step) -> Iterator[Instruction]:
    """Yield the instructions that apply one step to values of this type. There may be none."""
    is_float = dtype in FLOATS
    match step:
        case Fill(value) if is_float:
            yield Instruction(FILL_FLOAT, x=_round_constant(float(value), dtype))
        case Fill(value):
            yield Instruction(FILL_INT, int(value))
        case Clamp(low, high) if is_float:
            x = -math.inf if low is None else low
            y = math.inf if high is None else high
            yield Instruction(CLAMP_FLOAT, x=_round_constant(x, dtype), y=_round_constant(y, dtype))
        case Clamp(low, high):
            least, most = integer_range(dtype)
            yield Instruction(CLAMP_INT, least if low is None else int(low), most if high is None else int(high))
        case Scale(center, spread, origin) if origin:  # large integers are measured from it before they are rounded
            yield Instruction(DISTANCE, origin)
            yield Instruction(SCALE, x=center, y=spread)
        case Log() | Scale():
            if not is_float:
                yield Instruction(TO_FLOAT)
            if isinstance(step, Log):
                yield Instruction(LOG, x=step.offset)
            else:
                yield Instruction(SCALE, x=step.center, y=step.spread)
        case Round("float32"):
            yield Instruction(ROUND)
        case Cast(target):
            yield from _cast(dtype, in_memory(target))
        case Finite(action) if is_float:
            yield Instruction(_FINITE_CODES[action])


def _cast(source: str, target: str) -> Iterator[Instruction]:
    """Yield the instructions of a cast: a check that each value survives it, and then any conversion."""
    if source in FLOATS and target in FLOATS:
        if (source, target) == ("float64", "float32"):
            yield Instruction(REQUIRE_FLOAT32_RANGE)
            yield Instruction(ROUND)
    elif source in FLOATS:
        low, high = integer_range(target)
        yield Instruction(REQUIRE_WHOLE, x=float(low), y=float(high + 1))  # both are powers of two, so exact
        yield Instruction(TO_INT)
    elif target in FLOATS:
        yield Instruction(REQUIRE_EXACT, 24 if target == "float32" else 53)
        yield Instruction(TO_FLOAT)
    else:
        low, high = integer_range(target)
        least, most = integer_range(source)
        if least < low or high < most:
            yield Instruction(REQUIRE_RANGE, max(low, least), min(high, most))


def _bits(value: int) -> int:
    """Give the int64 that has the bits of this int64 or uint64."""
    return value - 2**64 if value >= 2**63 else value


def _round_constant(value: float, dtype: str) -> float:
    """Round a constant to the float type of its column."""
    with np.errstate(over="ignore"):
        return float(np.float32(value)) if dtype == "float32" else float(value)
