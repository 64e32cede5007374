"""Public datasets and usual layouts, whose files say too little about themselves."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import pyarrow as pa

from gpu_etl.core.names import expand, folded
from gpu_etl.tools.init import values as sampled
from gpu_etl.tools.init.names import Name
from gpu_etl.tools.init.roles import TIMES, guess_feature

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
    doubt: str = ""


SEQUENCES = Layout(
    "sequences",
    {"names": ["user_id", "item_ids"], "sep": " ", "ragged": True},
    "The rows differ in length. Each is taken for a user, and then that user's items.",
)


def _is_criteo(columns: list[pa.Array]) -> bool:
    """Tell whether 39 features are Criteo's: numbers, and then hex ids, a few of which may have passed for numbers."""
    texts = [values for values in columns if sampled.is_text(values)]
    is_hex = all(re.fullmatch("[0-9a-f]{8}", word) for own in texts for word in own.drop_null().unique().to_pylist())
    has_text_among_dense = any(dense is text for dense in columns[: len(DENSE)] for text in texts)
    return is_hex and len(texts) > len(DENSE) and not has_text_among_dense


def known_layout(sample: Mapping[str, pa.Array], has_names: bool, separator: str | None) -> Layout:
    """Recognise Criteo, MovieLens or a plain log from a sample of the columns."""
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
    if not has_names and (guessed := _name_log(columns)):
        doubt = "The data has no header, so the names under `read` are guesses. Check which column is the user."
        return Layout("", {"names": guessed, "header": False}, doubt)
    return Layout("", {})


def _name_log(columns: list[pa.Array]) -> list[str] | None:
    """Name columns that are two ids, and then a rating or a time or both; or else a label of 0 and 1 and features."""
    present = [column.drop_null() for column in columns]
    if len(present) < 3 or not all(map(len, present)) or any(column.type.num_fields for column in present):
        return None
    if sampled.is_binary(present[0]) and len(present[0].unique()) == 2:
        return ["label", f"column_2..column_{len(present)}"] if len(present) > 4 else None
    are_ids = all(sampled.is_text(own) or sampled.is_whole(own) for own in present[:2])
    rest = [_name_log_column(own) for own in present[2:]]
    if are_ids and all(rest) and len(set(rest)) == len(rest):
        return ["user_id", "item_id", *rest]
    return None


def _name_log_column(values: pa.Array) -> str:
    """Name a column that follows a log's user and item, or give "" if it is of no usual kind."""
    if guess_feature(Name("timestamp"), values).role in TIMES:
        return "timestamp"
    if sampled.is_binary(values):
        return "label"
    is_rating = sampled.is_number(values) and all(0 <= own <= 10 and own % 0.5 == 0 for own in values.to_pylist())
    return "rating" if is_rating else ""
