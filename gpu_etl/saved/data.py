"""The usual data in users' operators that JSON cannot hold, as a kind and parts that it can."""

from typing import Any

import numpy as np


def taken_apart(value: Any) -> tuple[str, Any] | None:
    if isinstance(value, dict):
        return "dict", list(value.items())
    if isinstance(value, set | frozenset):
        return "set", sorted(value, key=repr)
    if isinstance(value, float) and not np.isfinite(value):
        return "float", repr(value)
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufU":
        return "array", [value.dtype.str, value.shape, value.ravel().tolist()]
    if type(value).__module__.startswith("pandas") and type(value).__name__ == "Series":
        values = [None if is_null else item for item, is_null in zip(value.tolist(), value.isna(), strict=True)]
        return "series", [value.index.tolist(), values, str(value.dtype), value.name]
    return None


def _hashable(key: Any) -> Any:
    return tuple(map(_hashable, key)) if isinstance(key, list) else key


def put_together(kind: str, parts: Any) -> Any:
    if kind == "dict":
        return {_hashable(key): value for key, value in parts}
    if kind == "set":
        return set(map(_hashable, parts))
    if kind == "float":
        return float(parts)
    if kind == "array":
        return np.array(parts[2], parts[0]).reshape(parts[1])
    import pandas as pd

    return pd.Series(parts[1], pd.Index(list(map(_hashable, parts[0]))), parts[2], parts[3])
