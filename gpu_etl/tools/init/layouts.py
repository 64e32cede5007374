"""Public datasets whose files say too little about themselves."""

import re
from collections.abc import Mapping
from typing import Any

import pyarrow as pa

from gpu_etl.core.names import expand, folded

DENSE, SPARSE = expand(["I1..I13"]), expand(["C1..C26"])
_MOVIELENS = {
    3: ["movie_id", "title", "genres"],
    4: ["user_id", "movie_id", "rating", "timestamp"],
    5: ["user_id", "gender", "age", "occupation", "zip"],
}


def _is_criteo(columns: list[pa.Array]) -> bool:
    """From the 39 features. A hex id may have been taken for a number."""
    texts = [values for values in columns if pa.types.is_string(values.type) or pa.types.is_large_string(values.type)]
    is_hex = all(re.fullmatch("[0-9a-f]{8}", word) for own in texts for word in own.drop_null().unique().to_pylist())
    return (
        is_hex and len(texts) > len(DENSE) and not any(own is text for own in columns[: len(DENSE)] for text in texts)
    )


def known_layout(sample: Mapping[str, pa.Array], has_names: bool, separator: str | None) -> tuple[str, dict[str, Any]]:
    """Its name, and its read options."""
    columns, names = list(sample.values()), {folded(name): name for name in sample}
    if not has_names and len(columns) in (39, 40) and _is_criteo(columns[-39:]):
        own = ["label", "I1..I13", "C1..C26"][40 - len(columns) :]
        return "Criteo", {"names": own, "header": False, "dtypes": {"C1..C26": "hex"}}
    features = [names.get(folded(name), "") for name in (*DENSE, *SPARSE)]
    if all(features) and _is_criteo([sample[name] for name in features]):
        return "Criteo", {"dtypes": {f"{features[len(DENSE)]}..{features[-1]}": "hex"}}
    if not has_names and separator == "::" and len(columns) in _MOVIELENS:
        return "MovieLens", {"names": _MOVIELENS[len(columns)], "header": False}
    return "", {}
