"""The usual data in users' operators that JSON cannot hold, as a kind and parts that it can."""

from typing import Any, NamedTuple

import numpy as np


class EncodedData(NamedTuple):
    """A value as JSON can hold it."""

    kind: str
    parts: Any


def encode_data(value: Any) -> EncodedData | None:
    """Take apart a dict, set, non-finite float, array or series. Any other value gives None."""
    if isinstance(value, dict):
        return EncodedData("dict", list(value.items()))
    if isinstance(value, set | frozenset):
        return EncodedData("set", sorted(value, key=repr))
    if isinstance(value, float) and not np.isfinite(value):
        return EncodedData("float", repr(value))
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufU":
        return EncodedData("array", [value.dtype.str, value.shape, value.ravel().tolist()])
    if type(value).__module__.startswith("pandas") and type(value).__name__ == "Series":
        values = [None if is_null else item for item, is_null in zip(value.tolist(), value.isna(), strict=True)]
        return EncodedData("series", [value.index.tolist(), values, str(value.dtype), value.name])
    return None


def _restore_tuples(key: Any) -> Any:
    """Make a key hashable again, since JSON has turned its tuples into lists."""
    return tuple(map(_restore_tuples, key)) if isinstance(key, list) else key


def decode_data(kind: str, parts: Any) -> Any:
    """Rebuild a value that `encode_data` took apart."""
    if kind == "dict":
        return {_restore_tuples(key): value for key, value in parts}
    if kind == "set":
        return set(map(_restore_tuples, parts))
    if kind == "float":
        return float(parts)
    if kind == "array":
        dtype, shape, values = parts
        return np.array(values, dtype).reshape(shape)
    import pandas as pd

    index, values, dtype, name = parts
    return pd.Series(values, pd.Index(list(map(_restore_tuples, index))), dtype, name)
