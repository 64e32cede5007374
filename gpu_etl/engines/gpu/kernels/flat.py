"""A column without lists, as the CuPy arrays that kernels take."""

from dataclasses import dataclass, field
from typing import Any

import cupy as cp

from gpu_etl import dtypes

Array = Any


class NeedsHost(Exception):
    """The device cannot give this result, or found a fault that the host will find again and describe."""


def nothing(dtype: str) -> Array:
    """For a kernel's argument that is not in use."""
    return cp.empty(0, dtype)


def storage_type(dtype: str) -> str:
    """Times are held as plain integers, so that cuDF's own rules for units and zones never apply to them."""
    if dtypes.timestamp_parts(dtype):
        return "int64"
    return {"date": "int32", dtypes.NULL: "int8"}.get(dtype, dtype)


def array_type(dtype: str) -> str:
    return "uint8" if dtype in ("bool", "string") else storage_type(dtype)


@dataclass(frozen=True)
class Flat:
    """CuPy flushes subnormal floats to zero, so floats are only viewed or moved by it, and computed on by numba."""

    dtype: str
    values: Array  # of `array_type(dtype)`; for strings, their bytes
    valid: Array = field(default_factory=lambda: nothing("uint8"))  # a byte a row, or none if no row is null
    offsets: Array = field(default_factory=lambda: nothing("int64"))  # of strings: one more than there are rows

    @property
    def is_text(self) -> bool:
        return self.dtype == "string"

    def __len__(self) -> int:
        return len(self.offsets) - 1 if self.is_text else len(self.values)

    def bits(self) -> Array:
        """A column of floats as the integers that have the same bits."""
        return self.values.view(f"i{self.values.dtype.itemsize}")


def from_words(words: Array, dtype: str, valid: Array) -> Flat:
    """From int64 words that fit the type, or that hold the bits of a float or a uint64."""
    held = array_type(dtype)
    return Flat(dtype, words.astype(f"i{cp.dtype(held).itemsize}", copy=False).view(held), valid)
