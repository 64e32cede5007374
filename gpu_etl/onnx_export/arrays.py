"""The functions of NumPy that portable code calls, for tensors. This module is the ONNX engine's `arrays`."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import wraps
from typing import Any

import numpy as np

from gpu_etl.engines.portable import SIGN
from gpu_etl.onnx_export import tensors
from gpu_etl.onnx_export.tensors import NotExportable, Tensor, as_shape, elementwise, tensor

_FRACTION_BITS = 52
_INFINITY_BITS = 0x7FF << _FRACTION_BITS
_NORMAL_POWERS = np.ldexp(1.0, np.arange(-1022, 1024))  # of two: the least float with each exponent


def _or_numpy(function: Callable[..., Any]) -> Callable[..., Any]:
    """Have NumPy's function of the same name do the work if no argument is a tensor, as for a table's own rows."""

    @wraps(function)
    def either(*arguments: Any, **options: Any) -> Any:
        is_traced = any(isinstance(argument, Tensor) for argument in arguments)
        return (function if is_traced else getattr(np, function.__name__))(*arguments, **options)

    return either


where = _or_numpy(tensors.where)


@_or_numpy
def flatnonzero(values: Tensor) -> Tensor:
    return Tensor("Reshape", (Tensor("NonZero", (values,), "int64", rank=2), as_shape(-1)), "int64")


def count_nonzero(values: Tensor) -> int:
    """Count nothing: counts only feed warnings, and a model has none."""
    return 0


def full(length: Any, value: Any, dtype: str) -> Tensor:
    uniform = bool(value) if dtype == "bool" else None
    return Tensor("Expand", (tensor(value, dtype), as_shape(length)), dtype, uniform=uniform)


def zeros(length: Any, dtype: str) -> Tensor:
    return full(length, 0, dtype)


def arange(length: Any, dtype: str) -> Tensor:
    return Tensor("Range", (tensor(0, dtype), tensor(length, dtype), tensor(1, dtype)), dtype)


def concatenate(parts: Sequence[Tensor]) -> Tensor:
    known = {part.uniform for part in parts}
    uniform = known.pop() if len(known) == 1 else None
    return Tensor("Concat", tuple(parts), parts[0].dtype, attributes={"axis": 0}, uniform=uniform)


def cumsum(values: Tensor, axis: int = 0) -> Tensor:
    """Give running sums. They are exact for int64, which ONNX Runtime's ReduceSum is not."""
    return Tensor("CumSum", (values, tensor(axis, "int64")), values.dtype, values.rank)


def tally(offsets: Tensor, length: Any) -> Tensor:
    """Count how often each number below `length` is among the offsets."""
    ones = full(offsets.size, 1, "int64")
    return Tensor("ScatterElements", (zeros(length, "int64"), offsets, ones), "int64", attributes={"reduction": "add"})


def minimum(first: Tensor, second: Any) -> Tensor:
    return where(first > second, second, first)  # ONNX Runtime's Min and Max have been wrong for large int64


def maximum(first: Tensor, second: Any) -> Tensor:
    return where(first < second, second, first)


def searchsorted(rising: Any, values: Tensor, side: str) -> Tensor:
    """Count the fixed numbers that are not above each value, by a binary search whose steps are written out."""
    if isinstance(rising, Tensor) or side != "right":
        raise NotExportable("it searches the data")
    found = zeros(values.size, "int64")
    if not len(rising):
        return found
    steps = len(rising).bit_length()
    # Offset n holds the nth number, and the last number fills the rest, so that no step can leave the array.
    padded = tensor(np.pad(rising, (1, 2**steps - 1 - len(rising)), mode="edge"))
    for step in reversed(range(steps)):
        further = found + (1 << step)
        found = where(padded[further] <= values, further, found)
    return minimum(found, len(rising))


def floor(values: Tensor) -> Tensor:
    return elementwise("Floor", values)


def ceil(values: Tensor) -> Tensor:
    return elementwise("Ceil", values)


def rint(values: Tensor) -> Tensor:
    return elementwise("Round", values)


def sqrt(values: Tensor) -> Tensor:
    return elementwise("Sqrt", values)


def exp(values: Tensor) -> Tensor:
    return elementwise("Exp", values)


def log(values: Tensor) -> Tensor:
    return elementwise("Log", values)


def log1p(values: Tensor) -> Tensor:
    """Give ln(1 + x), which ONNX lacks: the logarithm of the rounded sum, corrected by what the rounding lost."""
    rounded = values + 1
    return log(rounded) + (values - (rounded - 1)) / rounded


def fmod(dividends: Tensor, divisors: Tensor) -> Tensor:
    return elementwise("Mod", dividends, divisors, fmod=1)


def isfinite(values: Tensor) -> Tensor:
    return abs(values) < np.inf


def signbit(values: Tensor) -> Tensor:
    return (values < 0) | (elementwise("Reciprocal", values) < 0)  # the second tells -0.0 from 0.0


def copysign(sizes: Tensor, signs: Tensor) -> Tensor:
    return abs(sizes) * where(signbit(signs), -1.0, 1.0)


def float_bits(values: Tensor) -> Tensor:
    """Give the bits of each float64 as an int64. ONNX cannot reinterpret memory, so they are worked out."""
    sizes = abs(values)
    # A subnormal number is spaced as those of the least exponent are, and only lacks their leading 1.
    exponents = searchsorted(_NORMAL_POWERS[1:], sizes, side="right")
    significands = sizes / tensor(_NORMAL_POWERS)[exponents] * 2.0**_FRACTION_BITS
    bits = where(isfinite(values), (exponents << _FRACTION_BITS) + significands.astype("int64"), _INFINITY_BITS)
    return replace(bits ^ where(signbit(values), SIGN, 0), bits_of=values)
