"""Exact sums. Integer atomic adds give the same limbs in any order."""

from fractions import Fraction

import cupy as cp
from numba import uint64

from gpu_etl.core.dtypes import FLOATS
from gpu_etl.engines.gpu.columns import Array, FlatColumn
from gpu_etl.engines.gpu.kernels.fused import words
from gpu_etl.engines.gpu.kernels.launch import Kernel, cuda
from gpu_etl.engines.jit import scalar
from gpu_etl.engines.limbs import EXPONENTS, MOST_ROWS, UNIT_EXPONENT, exact_totals
from gpu_etl.engines.scalars.arithmetic import magnitude, split_float, sum_limbs

SIGNED, UNSIGNED, FLOAT = range(3)


def exact_sums(column: FlatColumn) -> tuple[Fraction, Fraction]:
    """Give the sum and the sum of squares of a column's finite values, with no rounding."""
    kind = FLOAT if column.dtype in FLOATS else UNSIGNED if column.dtype == "uint64" else SIGNED
    values = words(column)
    total = Fraction(0)
    squares = Fraction(0)
    for start in range(0, len(column), MOST_ROWS):
        limbs = cp.zeros((EXPONENTS if kind == FLOAT else 1, 6), "int64")
        _add_up(values, column.valid, start, min(start + MOST_ROWS, len(column)), kind, limbs)
        more = exact_totals(cp.asnumpy(limbs), 0 if kind == FLOAT else UNIT_EXPONENT)
        total = total + more[0]
        squares = squares + more[1]
    return total, squares


@scalar
def _digits(word: int, kind: int) -> tuple[int, tuple[int, ...]]:
    """Give a value's row in the table of limbs, and the six digits that it adds there."""
    if kind == FLOAT:
        mantissa, exponent = split_float(word)
        return exponent, sum_limbs(uint64(mantissa), word < 0)
    return 0, sum_limbs(magnitude(word, kind), word < 0 and kind == SIGNED)


@Kernel
def _add_up(values: Array, valid: Array, start: int, stop: int, kind: int, limbs: Array) -> None:
    """Add the words from `start` to `stop` to `limbs`, which has six columns and a row for each exponent.

    A thread keeps its own sums for as long as the exponent stays, which for integers is to the end.
    """
    held, sums, stride = 0, (0, 0, 0, 0, 0, 0), cuda.gridsize(1)
    for row in range(start + cuda.grid(1), stop, stride):
        if len(valid) == 0 or valid[row]:
            exponent, d = _digits(values[row], kind)
            if exponent == held:
                sums = (sums[0] + d[0], sums[1] + d[1], sums[2] + d[2], sums[3] + d[3], sums[4] + d[4], sums[5] + d[5])
                continue
            for k in range(6):
                if sums[k]:
                    cuda.atomic.add(limbs, (held, k), sums[k])
            held = exponent
            sums = d
    for k in range(6):
        if sums[k]:
            cuda.atomic.add(limbs, (held, k), sums[k])
