"""Telling what each column is for, from its name and a sample of its values."""

import re
from collections.abc import Mapping
from enum import Enum, auto

import pyarrow as pa
import pyarrow.compute as pc

from gpu_etl.engines.arrow_types import elements

_LABELS = ("label", "target", "click", "clicked", "is_click", "y", "rating", "converted", "conversion", "purchased")
_ID_WORDS = {
    *("id", "ids", "uid", "key", "code", "zip", "sku", "hash", "type", "category", "cat", "pos", "occupation"),
    *("user", "item", "movie", "session", "product", "customer", "ad", "site", "src", "dst"),
}
_TIME_WORDS = {"time", "timestamp", "ts", "date", "datetime", "at", "created", "updated", "epoch"}
_ROW_NUMBERS = {"id", "index", "row", "row id", "column 1", "unnamed 0", "index level 0"}
_ISO = r"^\d{4}-\d\d-\d\d([ T]\d\d:\d\d(:\d\d(\.\d{1,6})?)?)?$"


class Role(Enum):
    """What a column seems to be for, which decides its branch in the starter file."""

    ID = auto()
    JOINED_IDS = auto()
    NUMBER = auto()
    COUNT = auto()
    WITH_INFINITIES = auto()
    TIME = auto()
    MILLISECONDS = auto()
    VECTOR = auto()
    BINARY_LABEL = auto()
    NUMBER_LABEL = auto()
    CLASS_LABEL = auto()
    ROW_NUMBER = auto()
    FREE_TEXT = auto()
    EMPTY = auto()
    UNREADABLE = auto()


def _words(name: str) -> list[str]:
    """Split a name such as userId or user_id into lower-case words."""
    return re.findall(r"[a-z]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def _share(flags: pa.Array) -> float:
    """Give the share of these booleans that are true."""
    return float(pc.mean(flags.cast("int8")).as_py())


def _is_binary(values: pa.Array) -> bool:
    return not _is_text(values) and values.type.num_fields == 0 and set(values.unique().to_pylist()) <= {0, 1, None}


def _is_text(values: pa.Array) -> bool:
    return bool(pa.types.is_string(values.type) or pa.types.is_large_string(values.type))


def roles(sample: Mapping[str, pa.Array], is_edge_list: bool) -> dict[str, Role]:
    """Guess each column's role. The label has a usual name for one, or else is a last or first column of 0 and 1."""
    found = {name: Role.ID if is_edge_list else _guess_role(name, values) for name, values in sample.items()}
    plain = [name for name, values in sample.items() if values.type.num_fields == 0 and found[name] != Role.EMPTY]
    named = (name for label in _LABELS for name in plain if "_".join(_words(name)) == label)
    ends = plain[-1:] + plain[:1] if len(plain) > 2 else []
    binary_ends = [name for name in ends if found[name] == Role.NUMBER and _is_binary(sample[name])]
    label = next(named, None) or next(iter(binary_ends), None)
    if label:
        found[label] = _label_role(sample[label])
    return found


def _label_role(values: pa.Array) -> Role:
    """Tell which kind of label these values make."""
    if _is_binary(values):
        return Role.BINARY_LABEL
    return Role.CLASS_LABEL if _is_text(values) else Role.NUMBER_LABEL


def _guess_role(name: str, column: pa.Array) -> Role:
    """Guess the role of one column, as a feature."""
    values = elements(column).drop_null()
    words = _words(name)
    if not len(values):
        return Role.EMPTY
    if column.type.num_fields:
        return Role.VECTOR if pa.types.is_floating(values.type) else Role.ID
    if pa.types.is_temporal(values.type):
        return Role.TIME
    distinct = len(values.unique()) / len(values)
    if distinct == 1 and " ".join(words) in _ROW_NUMBERS and not pa.types.is_floating(values.type):
        return Role.ROW_NUMBER
    return _guess_text_role(values, distinct) if _is_text(values) else _guess_number_role(values, words)


def _guess_text_role(values: pa.Array, distinct: float) -> Role:
    """Guess the role of a column of text. `distinct` is the share of its values that differ."""
    if _share(pc.match_substring_regex(values, _ISO)) == 1:
        try:
            values.cast("timestamp[us]")
            return Role.TIME
        except pa.ArrowInvalid:  # such as 0000-00-00
            return Role.ID
    if _share(pc.match_substring(values, "|")) >= 0.1:
        return Role.JOINED_IDS
    is_prose = len(values) > 20 and distinct > 0.9 and _share(pc.match_substring(values, " ")) > 0.5
    return Role.FREE_TEXT if is_prose else Role.ID


def _guess_number_role(values: pa.Array, words: list[str]) -> Role:
    """Guess the role of a column of numbers. `words` are those of its name."""
    numbers = values.cast("float64", safe=False)
    if _share(pc.is_finite(numbers)) < 1:
        return Role.WITH_INFINITIES
    low, middle, high = pc.quantile(numbers, [0, 0.5, 1]).to_pylist()
    is_whole = _share(pc.equal(pc.floor(numbers), numbers)) == 1
    is_named = bool(words) and (
        words[-1] in _ID_WORDS or re.fullmatch(r"c \d+|(user|item|movie|session|ad)id", " ".join(words))
    )
    if is_whole and is_named:
        return Role.ID
    for scale, role in (1, Role.TIME), (1000, Role.MILLISECONDS):
        if not _TIME_WORDS.isdisjoint(words) and 3e8 * scale < low <= high < 4e9 * scale:
            return role
    if is_whole and high > 2**53:
        return Role.ID
    return Role.COUNT if is_whole and low >= 0 and high > 100 * max(1, middle) else Role.NUMBER
