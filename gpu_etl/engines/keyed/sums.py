"""Exact sums for each key, as rows of (`value`, `slot`, `amount`). docs/formats.md says what a slot is.

A number is cut into digits of 24 bits on one fixed grid, and each place's digits are added up as integers. So no order
of adding can change a sum, and later data can be added to it. The null key has the value zero or the empty string, and
the lowest bit of its slots is set.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from gpu_etl.core.dtypes import FLOATS
from gpu_etl.engines.arrow_types import arrow_type
from gpu_etl.engines.base import Column, Engine, Frame, Integers
from gpu_etl.engines.limbs import UNIT_EXPONENT

ROWS, COUNT, SUM, SQUARES, LOWEST, HIGHEST = range(6)
BITS = 24
DIGIT = (1 << BITS) - 1
UNITS = 128  # the place of the digit that counts ones
_FRACTION_BITS = 52  # of a float64


def slot_of(column: int, measure: int, place: int = 0) -> int:
    """Give a slot without its fold and its flag for the null key, which fill the last nine bits."""
    return column << 20 | measure << 17 | (place + UNITS) << 9


def has_null_key(slots: Integers) -> Integers:
    """Mark the slots that belong to the null key."""
    return (slots & 1) != 0


def slot_folds(slots: Integers) -> Integers:
    """Give the fold that each slot belongs to."""
    return (slots >> 1) & 255


def slot_places(slots: Integers) -> Integers:
    """Give the place of the digits that each slot adds up. Place 0 counts ones."""
    return ((slots >> 9) & 255) - UNITS


def holds_measure(slots: Integers, column: int, measure: int) -> Integers:
    """Mark the slots of one measure of one column, whatever their place, fold and key."""
    return (slots >> 17) == (slot_of(column, measure) >> 17)


def holds_extreme(slots: Integers) -> Integers:
    """Mark the slots whose amounts are combined by taking the highest, and not by adding."""
    return ((slots >> 17) & 7) >= LOWEST


def folds_of(engine: Engine, seed: int | None, count: int, position: int, rows: int) -> Integers:
    """Give the folds of so many rows, of which the first has this position among all. With no seed they take turns."""
    if seed is None:
        return (engine.arrays.arange(rows, dtype="int64") + position) % count
    return (engine.random_words(seed, 0, position, rows) % np.uint64(count)).view("int64")


def no_sums(key_dtype: str) -> Frame:
    """Give a host frame of sums that has no rows."""
    kinds = {"value": arrow_type(key_dtype), "slot": pa.int64(), "amount": pa.int64()}
    return {name: pa.array([], kind) for name, kind in kinds.items()}


class Digits(NamedTuple):
    """Numbers, each of which is its sign times its digits, with the lowest of those at its place."""

    digits: list[Integers]  # from the lowest up
    places: Integers
    signs: Integers


def split_digits(engine: Engine, column: Column) -> Digits:
    """Split finite numbers, of which none is null, into digits."""
    xp = engine.arrays
    dtype = engine.dtype_of(column)
    words = engine.words(column)
    is_negative = xp.zeros(len(words), "bool") if dtype == "uint64" else words < 0
    if dtype in FLOATS:
        exponents = (words >> _FRACTION_BITS) & 0x7FF
        fractions = words & ((1 << _FRACTION_BITS) - 1)
        sizes = xp.where(exponents > 0, fractions | (1 << _FRACTION_BITS), fractions)
        # The power of two that the size counts in. Zero takes that of 1.0, to need no place of its own.
        powers = xp.where(sizes == 0, -_FRACTION_BITS, xp.maximum(exponents, 1) - UNIT_EXPONENT)
    else:
        sizes = xp.where(is_negative, -words, words)
        powers = xp.zeros(len(words), "int64")
    places = powers // BITS
    shifts = (powers - places * BITS).view("uint64")
    sizes = sizes.view("uint64")
    upper = sizes >> (BITS - shifts)
    digits = [sizes << shifts, upper, upper >> BITS, upper >> (2 * BITS)]
    return Digits([digit.view("int64") & DIGIT for digit in digits], places, xp.where(is_negative, -1, 1))


def square_digits(digits: Sequence[Integers]) -> Iterator[Integers]:
    """Yield the digits of each number's square, from the lowest up, by long multiplication of int64 digits."""
    carry = 0
    for place in range(2 * len(digits)):
        for rank, digit in enumerate(digits):
            if 0 <= place - rank < len(digits):
                carry = digit * digits[place - rank] + carry
        yield carry & DIGIT
        carry = carry >> BITS
