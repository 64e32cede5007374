"""The arithmetic of steps and exact sums. `flip` is the sign bit for a uint64 held as int64, else 0."""

import math
from typing import Any

from numba import float32, float64, int64, uint64

from gpu_etl.engines import chain
from gpu_etl.engines.jit import scalar

TWO_63 = 2.0**63
LOW_32 = 0xFFFFFFFF


@scalar
def clamp_int(value: int, low: int, high: int, flip: int) -> int:
    """Limit an integer to inclusive bounds."""
    return min(max(value ^ flip, low ^ flip), high ^ flip) ^ flip


@scalar
def clamp_float(value: float, low: float, high: float) -> float:
    return low if value < low else high if value > high else value


@scalar
def to_float(value: int, flip: int) -> float:
    return float64(uint64(value)) if flip else float64(value)


@scalar
def distance(value: int, origin: int, flip: int) -> float:
    """Give value - origin, rounded once. In uint64, the larger less the smaller cannot overflow."""
    if (value ^ flip) >= (origin ^ flip):
        return float64(uint64(value) - uint64(origin))
    return -float64(uint64(origin) - uint64(value))


@scalar
def to_int(value: float, flip: int) -> int:
    """Convert a whole float to an int64, or to the bits of a uint64."""
    return int64(value - TWO_63) ^ flip if value >= TWO_63 else int64(value)


@scalar
def log(value: float, offset: float) -> float:
    """Give ln(value + offset)."""
    if offset == 1.0 and abs(value) < chain.LOG1P_BELOW:
        return math.log1p(value)
    return math.log(value + offset)


@scalar
def scale(value: float, center: float, spread: float) -> float:
    return (value - center) / spread


@scalar
def round_to_float32(value: float) -> float:
    return float64(float32(value))


@scalar
def is_finite(value: float) -> bool:
    return abs(value) < math.inf


@scalar
def fits_float32(value: float) -> bool:
    """Tell whether rounding to float32 does not overflow. An infinity stays what it is, and so fits."""
    return is_finite(round_to_float32(value)) or not is_finite(value)


@scalar
def is_whole(value: float, low: float, past_high: float) -> bool:
    """Tell whether a float is an integer from `low` to below `past_high`."""
    return low <= value < past_high and (abs(value) >= TWO_63 or float64(int64(value)) == value)


@scalar
def magnitude(value: int, flip: int) -> int:
    """Give an integer's absolute value, as a uint64."""
    return uint64(0) - uint64(value) if value < 0 and not flip else uint64(value)


@scalar
def is_exact_float(value: int, flip: int, precision: int) -> bool:
    """Tell whether a float with `precision` bits of mantissa holds this integer exactly."""
    size = magnitude(value, flip)
    lowest_bit = size & (uint64(0) - size)
    return size == uint64(0) or (size >> uint64(precision)) < lowest_bit


@scalar
def holds(code: int, whole: int, real: float, a: int, b: int, flip: int, x: float, y: float) -> bool:
    """Tell whether a value passes one of a chain's REQUIRE instructions. It is in `whole` or `real`, by type."""
    if code == chain.REQUIRE_FINITE:
        return is_finite(real)
    if code == chain.REQUIRE_RANGE:
        return clamp_int(whole, a, b, flip) == whole
    if code == chain.REQUIRE_WHOLE:
        return is_whole(real, x, y)
    if code == chain.REQUIRE_EXACT:
        return is_exact_float(whole, flip, a)
    return fits_float32(real)


@scalar
def sum_from_left(values: Any, start: int, stop: int) -> float:
    """Add the floats from `start` up to `stop`, one after another."""
    total = 0.0
    for row in range(start, stop):
        total += values[row]
    return total


@scalar
def split_float(bits: int) -> tuple[int, int]:
    """Split a finite float64's bits into (m, e), such that its size is m * 2 ** (e - 1075)."""
    exponent = (bits >> 52) & 0x7FF
    fraction = bits & 0xFFFFFFFFFFFFF
    return uint64(fraction | (1 << 52) if exponent else fraction), max(exponent, 1)


@scalar
def sum_limbs(size: int, negative: bool) -> tuple[int, int, int, int, int, int]:
    """Split a uint64 into two signed digits in base 2 ** 32, and its square into four.

    No digit reaches 2 ** 34, so an int64 can add up 2 ** 29 of them.
    """
    mask = uint64(LOW_32)
    half = uint64(32)
    low, high = size & mask, size >> half
    low_low = low * low
    low_high = low * high
    high_high = high * high
    sign = -1 if negative else 1
    return (
        sign * int64(low),
        sign * int64(high),
        int64(low_low & mask),
        int64(low_low >> half) + 2 * int64(low_high & mask),
        2 * int64(low_high >> half) + int64(high_high & mask),
        int64(high_high >> half),
    )
