"""Decimal text to the nearest float, by Eisel and Lemire's method. It uses only integers, so every device agrees."""

from typing import Any

import numpy as np
from numba import int64, uint64

from gpu_etl.engines.jit import scalar
from gpu_etl.engines.scalars.parsing import DOT, LOWER, MINUS, ZERO, after_sign

EXACT, UNDECIDED, OVERFLOW, NOT_A_NUMBER = range(4)

_LEAST_POWER, _MOST_POWER = -342, 308  # of ten: past these, 19 digits give zero or infinity
_MOST_DIGITS = 19
_E, _I, _N = b"ein"


def _power_of_five(power: int) -> tuple[int, int]:
    """Give the first 128 bits of 5 ** power, as two words. A reciprocal is rounded up."""
    value = 5 ** abs(power)
    if power < 0:
        bits = value.bit_length()
        value = (1 << (bits + 127 if power >= -27 else 2 * bits + 128)) // value + 1
    return divmod(value << 128 >> value.bit_length(), 2**64)


_FIVES = np.array([_power_of_five(power) for power in range(_LEAST_POWER, _MOST_POWER + 1)], np.uint64)


@scalar
def _product(a: int, b: int) -> tuple[int, int]:
    """Multiply two uint64, and give the high and the low word of the product."""
    mask = uint64(0xFFFFFFFF)
    half = uint64(32)
    inner = (a >> half) * (b & mask) + ((a & mask) * (b & mask) >> half)
    outer = (a & mask) * (b >> half) + (inner & mask)
    return (a >> half) * (b >> half) + (inner >> half) + (outer >> half), a * b


@scalar
def _infinity(single: bool) -> int:
    """Give the bits of infinity: as a float32 if `single`, and else as a float64."""
    return 0xFF << 23 if single else 0x7FF << 52


@scalar
def _nearest(digits: int, power: int, single: bool) -> int:
    """Give the bits of the float nearest to digits * 10 ** power, with ties to even."""
    if digits == uint64(0) or power < _LEAST_POWER:
        return 0
    if power > _MOST_POWER:
        return _infinity(single)
    precision, bias = (23, 127) if single else (52, 1023)
    exponent, step = (217706 * power >> 16) + 63 + bias, 32  # 217706 / 2 ** 16 is log2(10)
    while step:
        if digits >> uint64(64 - step) == uint64(0):
            digits = digits << uint64(step)
            exponent = exponent - step
        step >>= 1

    high, low = _product(digits, _FIVES[power - _LEAST_POWER, 0])
    spare = ~uint64(0) >> uint64(precision + 3)
    if high & spare == spare:  # a carry from below could reach the bits that are kept
        carry = _product(digits, _FIVES[power - _LEAST_POWER, 1])[0]
        low += carry
        high += uint64(low < carry)
    top = int64(high >> uint64(63))
    dropped = uint64(top + 61 - precision)
    exponent = exponent + top
    mantissa = int64(high >> dropped)  # with one more bit, to round by

    if exponent <= 0:
        return 0 if exponent <= -63 else ((mantissa >> (1 - exponent)) + 1) >> 1
    if exponent > 2 * bias:
        return _infinity(single)
    can_tie = -17 <= power <= 10 if single else -4 <= power <= 23
    if can_tie and low <= uint64(1) and mantissa & 3 == 1 and uint64(mantissa) << dropped == high:
        mantissa -= 1
    return ((exponent - 1) << precision) + ((mantissa + 1) >> 1)


@scalar
def float_bits(data: Any, start: int, stop: int, single: bool) -> tuple[int, int]:
    """Convert text that `parsing.is_float` accepts. Gives an outcome, and the bits of a float32 or a float64.

    UNDECIDED is rare: it takes more than 19 digits, and the first 19 all but halfway between two floats.
    """
    sign = int64(data[start] == MINUS) << (31 if single else 63)
    at = after_sign(data, start, stop)
    if data[at] | LOWER == _N:
        return NOT_A_NUMBER, 0
    if data[at] | LOWER == _I:
        return EXACT, sign | _infinity(single)
    digits = uint64(0)
    kept = 0
    power = 0
    past_point = 0
    cut = False
    while at < stop and data[at] | LOWER != _E:
        if data[at] == DOT:
            past_point = 1
        elif kept < _MOST_DIGITS:
            digits = digits * uint64(10) + uint64(data[at] - ZERO)
            kept = kept + (digits != uint64(0))
            power = power - past_point
        else:
            cut = cut or data[at] != ZERO
            power = power + 1 - past_point
        at += 1
    if at < stop:
        written = 0
        for k in range(after_sign(data, at + 1, stop), stop):
            written = min(written * 10 + (int64(data[k]) - ZERO), 1 << 40)
        power += -written if data[at + 1] == MINUS else written
    bits = _nearest(digits, power, single)
    above = _nearest(digits + uint64(1), power, single) if cut else bits
    return OVERFLOW if above == _infinity(single) else EXACT if above == bits else UNDECIDED, sign | bits
