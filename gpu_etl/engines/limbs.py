"""Exact sums as kernels leave them: for each exponent, the six limbs of `scalars.arithmetic.sum_limbs`."""

from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import NDArray

EXPONENTS = 2048
UNIT_EXPONENT = 1075  # of a mantissa that counts in ones
MOST_ROWS = 2**28  # for one table of limbs, so that none overflows


def exact_totals(limbs: NDArray[Any], first_exponent: int = 0) -> tuple[Fraction, Fraction]:
    """Give the sum and the sum of squares, from a table whose row i has the limbs of `first_exponent` + i."""
    total = squares = 0
    for row in dict.fromkeys((np.flatnonzero(limbs != 0) // 6).tolist()):
        digits = limbs[row].tolist()
        exponent = first_exponent + row
        total += (digits[0] + (digits[1] << 32)) << exponent
        squares += sum(digit << 32 * i for i, digit in enumerate(digits[2:])) << 2 * exponent
    return Fraction(total, 1 << UNIT_EXPONENT), Fraction(squares, 1 << 2 * UNIT_EXPONENT)
