"""Public datasets whose files say too little about themselves."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import pyarrow as pa

from gpu_etl.core.names import expand, folded

DENSE = expand(["I1..I13"])
SPARSE = expand(["C1..C26"])
_MOVIELENS = {
    3: ["movie_id", "title", "genres"],
    4: ["user_id", "movie_id", "rating", "timestamp"],
    5: ["user_id", "gender", "age", "occupation", "zip"],
}


class Layout(NamedTuple):
    """A recognised dataset, and the read options that it needs. Both are empty for any other data."""

    name: str
    read: dict[str, Any]


def _is_criteo(columns: list[pa.Array]) -> bool:
    """Tell whether 39 features are Criteo's: numbers, and then hex ids, a few of which may have passed for numbers."""
    texts = [values for values in columns if pa.types.is_string(values.type) or pa.types.is_large_string(values.type)]
    is_hex = all(re.fullmatch("[0-9a-f]{8}", word) for own in texts for word in own.drop_null().unique().to_pylist())
    has_text_among_dense = any(dense is text for dense in columns[: len(DENSE)] for text in texts)
    return is_hex and len(texts) > len(DENSE) and not has_text_among_dense


def known_layout(sample: Mapping[str, pa.Array], has_names: bool, separator: str | None) -> Layout:
    """Recognise Criteo or MovieLens from a sample of the columns."""
    columns = list(sample.values())
    names = {folded(name): name for name in sample}
    if not has_names and len(columns) in (39, 40) and _is_criteo(columns[-39:]):
        criteo_names = ["label", "I1..I13", "C1..C26"][40 - len(columns) :]  # the test set has no label
        return Layout("Criteo", {"names": criteo_names, "header": False, "dtypes": {"C1..C26": "hex"}})
    features = [names.get(folded(name), "") for name in (*DENSE, *SPARSE)]
    if all(features) and _is_criteo([sample[name] for name in features]):
        return Layout("Criteo", {"dtypes": {f"{features[len(DENSE)]}..{features[-1]}": "hex"}})
    if not has_names and separator == "::" and len(columns) in _MOVIELENS:
        return Layout("MovieLens", {"names": _MOVIELENS[len(columns)], "header": False})
    return Layout("", {})
