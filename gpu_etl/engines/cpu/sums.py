"""Exact sums: integer mantissas are added up for each exponent, and Python's integers do the rest."""

from fractions import Fraction

import numpy as np
import pyarrow as pa
from numba import uint64

from gpu_etl.core.dtypes import FLOATS
from gpu_etl.engines.cpu import buffers
from gpu_etl.engines.cpu.buffers import Array
from gpu_etl.engines.cpu.intrinsics import wide_vectors
from gpu_etl.engines.jit import kernel
from gpu_etl.engines.limbs import EXPONENTS, MOST_ROWS, UNIT_EXPONENT, exact_totals
from gpu_etl.engines.scalars.arithmetic import magnitude, split_float, sum_limbs


def exact_sums(array: pa.Array, dtype: str) -> tuple[Fraction, Fraction]:
    """Give the sum and the sum of squares of a column's finite values, with no rounding."""
    total = squares = Fraction(0)
    for start in range(0, len(array), MOST_ROWS):
        part = array[start : start + MOST_ROWS]
        limbs = np.zeros((EXPONENTS if dtype in FLOATS else 1, 6), np.int64)
        if dtype in FLOATS:
            _add_floats(buffers.words(part), buffers.validity(part), limbs)
        else:
            _add_integers(buffers.narrow_words(part), buffers.validity(part), int(dtype == "uint64"), limbs[0])
        part_total, part_squares = exact_totals(limbs, 0 if dtype in FLOATS else UNIT_EXPONENT)
        total += part_total
        squares += part_squares
    return total, squares


@kernel
def _add_integers(words: Array, valid: Array, unsigned: int, limbs: Array) -> None:
    """Leave the six limbs of the integers' sum and sum of squares in `limbs`. `valid` is empty if none is null."""
    wide_vectors()
    a = b = c = d = e = f = 0
    for i in range(len(words)):
        word = np.int64(words[i]) if len(valid) == 0 or valid[i] else 0
        digits = sum_limbs(magnitude(word, unsigned), (word < 0) & (unsigned == 0))
        a = a + digits[0]
        b = b + digits[1]
        c = c + digits[2]
        d = d + digits[3]
        e = e + digits[4]
        f = f + digits[5]
    limbs[0], limbs[1], limbs[2], limbs[3], limbs[4], limbs[5] = a, b, c, d, e, f


@kernel
def _add_floats(words: Array, valid: Array, limbs: Array) -> None:
    """Add each float64, given as its bits, to the six limbs in its exponent's row of `limbs`."""
    for i in range(len(words)):
        if len(valid) == 0 or valid[i]:
            mantissa, exponent = split_float(words[i])
            digits = sum_limbs(uint64(mantissa), words[i] < 0)
            for k in range(6):
                limbs[exponent, k] += digits[k]
