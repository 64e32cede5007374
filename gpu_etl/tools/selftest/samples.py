"""Generated columns that are awkward for a kernel: nulls, extremes, subnormals, skew, long strings and lists."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

NULL_SHARE = 0.1
SPECIAL_SHARE = 0.05
LONGEST = 100_000  # bytes of a string, or elements of a list
# Two strings with one 64-bit hash, which counting and looking up must still tell apart.
COLLIDING = "collides with it", "000343747xO1UZgy"

INTEGERS = "bool", "int8", "int32", "uint32", "int64", "uint64"
NUMBERS = *INTEGERS, "float32", "float64"
STRINGS = "short strings", "long strings", "colliding strings"
FLAT = *NUMBERS, "times", *STRINGS
LISTS = "lists of numbers", "lists of strings"

_WORDS = ["", "\0", "a", "a\0", "é", "日本語", "\U0001f600", "1234567", "12345678", "123456789"]
_SPECIAL: dict[str, list[Any]] = {
    "bool": [True, False],
    "int8": [-128, 127],
    "int32": [-(2**31), 2**31 - 1, -1],
    "uint32": [2**32 - 1, 2**31],
    "int64": [-(2**63), 2**63 - 1, 2**53 + 1, -1],
    "uint64": [2**64 - 1, 2**63],
    "float32": [0.0, -0.0, 2.0**-149, -(2.0**-140), 3e38, -7.0],
    "float64": [0.0, -0.0, 5e-324, -1e-310, -1e300, 1e16],
}


@lru_cache(maxsize=len(FLAT) + len(LISTS))
def sample(kind: str, rows: int) -> pa.Array:
    """Generate the column of one of the kinds in FLAT or LISTS. It is the same every time."""
    rng = np.random.default_rng([rows, *kind.encode()])
    if kind in LISTS:
        return _lists(rng, sample("int32" if kind == "lists of numbers" else "short strings", rows))
    keys = pa.array((rng.random(rows) ** 4 * rows).astype(np.int64))  # a few are frequent, and most are rare
    if kind in NUMBERS:
        values = _with_specials(rng, _numbers(keys, kind), _SPECIAL[kind])
    elif kind == "times":
        values = pc.multiply(keys, 999_999_937).cast(pa.timestamp("us", "Asia/Tokyo"))
    elif kind == "long strings":
        values = _long_strings(rng, keys)
    else:
        values = _with_specials(rng, keys.cast("string"), _WORDS if kind == "short strings" else COLLIDING * 9)
    return pc.if_else(pa.array(rng.random(rows) < NULL_SHARE), None, values)


def _numbers(keys: pa.Array, dtype: str) -> pa.Array:
    """Turn integer keys into numbers of this type. Floats get fractions."""
    if dtype.startswith("float"):
        return pc.divide(keys.cast("float64"), 7.0).cast(dtype, safe=False)
    return keys.cast(dtype, safe=False)


def _with_specials(rng: np.random.Generator, values: pa.Array, specials: Sequence[Any]) -> pa.Array:
    """Put special values in the place of a share of the rows, and of enough rows that a short column has them too."""
    rows = len(values)
    drawn = pa.array(specials, values.type).take(rng.integers(len(specials), size=rows))
    share = max(SPECIAL_SHARE, min(0.5, 2 * len(specials) / rows))
    return pc.if_else(pa.array(rng.random(rows) < share), drawn, values)


def _long_strings(rng: np.random.Generator, keys: pa.Array) -> pa.Array:
    """Make strings like URLs, with a long prefix in common, and a few huge ones that differ only at their ends."""
    urls = pc.binary_join_element_wise("https://shop.invalid/catalogue/items/by-id/", keys.cast("string"), "/é", "")
    stem = "x" * min(LONGEST, 10 * len(keys))
    huge = [stem, stem + "a", stem + "b"] * 3
    rows = np.arange(len(keys))
    rows[rng.choice(len(keys), len(huge), replace=False)] = len(keys) + np.arange(len(huge))
    return pa.concat_arrays([urls, pa.array(huge)]).take(rows)


def _lists(rng: np.random.Generator, pool: pa.Array) -> pa.Array:
    """Make null, empty and short lists, and one long one, of values from the pool."""
    rows = len(pool)
    is_null = rng.random(rows) < NULL_SHARE
    lengths = np.where(is_null, 0, rng.integers(4, size=rows))
    is_null[rows // 2] = False
    lengths[rows // 2] = min(LONGEST, rows)
    edges = np.concatenate([[0], np.cumsum(lengths)]).astype(np.int32)
    elements = pool.take(rng.integers(rows, size=edges[-1]))
    return pa.ListArray.from_arrays(edges, elements, mask=pa.array(is_null))
