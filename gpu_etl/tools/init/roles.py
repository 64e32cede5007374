"""Telling what each column is for, from its name and a sample of its values."""

from enum import Enum, auto
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from gpu_etl.engines.arrow_types import elements
from gpu_etl.tools.init import values as sampled
from gpu_etl.tools.init.names import Name


class Role(Enum):
    """What a column seems to be for, which decides its branch in the starter file."""

    ID = auto()
    UNNAMED_ID = auto()
    JOINED_IDS = auto()
    NUMBER = auto()
    COUNT = auto()
    WITH_INFINITIES = auto()
    TIME = auto()
    DATE = auto()
    UNNAMED_TIME = auto()
    VECTOR = auto()
    JOINED_NUMBERS = auto()
    BINARY_LABEL = auto()
    NUMBER_LABEL = auto()
    CLASS_LABEL = auto()
    OUTCOME = auto()
    ROW_NUMBER = auto()
    FREE_TEXT = auto()
    BRACKETED = auto()
    AMBIGUOUS_DATE = auto()
    EMPTY = auto()
    MAP = auto()
    UNREADABLE = auto()


TIMES = (Role.TIME, Role.UNNAMED_TIME, Role.DATE)


class Guess(NamedTuple):
    """A column's role, and what it takes to read its values."""

    role: Role
    separator: str = ""  # within a text that holds a list
    unit: str = ""  # of a time that is a number, unless it is seconds
    pattern: str = ""  # of a time that is not in ISO 8601


def guess_feature(name: Name, column: pa.Array) -> Guess:
    """Guess the role that a column has unless it is a label or another outcome."""
    values = elements(column).drop_null()
    if not len(values):
        return Guess(Role.EMPTY)
    if column.type.num_fields:
        return Guess(Role.VECTOR if pa.types.is_floating(values.type) else Role.ID)
    if pa.types.is_temporal(values.type):
        return Guess(Role.DATE if pa.types.is_date(values.type) else Role.TIME)
    if name.recbole_type in ("token_seq", "float_seq") and sampled.is_text(values):
        return Guess(Role.JOINED_IDS if name.recbole_type == "token_seq" else Role.JOINED_NUMBERS, separator=" ")
    if name.recbole_type in ("token", "token_seq"):
        return Guess(Role.ID)
    distinct = len(values.unique()) / len(values)
    if distinct == 1 and name.says_row_number and not pa.types.is_floating(values.type):
        return Guess(Role.ROW_NUMBER)
    if sampled.is_text(values):
        return _guess_text(name, values, distinct)
    return _guess_number(name, values, distinct) if sampled.is_number(values) else Guess(Role.NUMBER)


def _guess_text(name: Name, texts: pa.Array, distinct: float) -> Guess:
    """Guess the role of a column of text. `distinct` is the share of its values that differ."""
    if sampled.is_iso_time(texts):
        return Guess(Role.TIME if pc.max(pc.utf8_length(texts)).as_py() > len("2026-03-01") else Role.DATE)
    is_digits = sampled.share(pc.utf8_is_decimal(texts)) == 1
    if (name.says_time or not is_digits) and (spelt := _guess_spelt_time(texts)):
        return spelt
    if sampled.share(pc.match_substring_regex(texts, r"^\[.*\]$")) > 0.9:
        return Guess(Role.BRACKETED)
    if separator := sampled.list_separator(texts, name.says_list):
        tokens = pc.split_pattern(texts, separator).flatten()
        has_fractions = sampled.share(pc.match_substring_regex(tokens, r"^-?\d+\.\d+(e-?\d+)?$")) > 0.5
        are_numbers = sampled.share(pc.match_substring_regex(tokens, r"^-?\d+(\.\d+)?(e-?\d+)?$")) == 1
        return Guess(Role.JOINED_NUMBERS if has_fractions and are_numbers else Role.JOINED_IDS, separator=separator)
    is_prose = len(texts) > 20 and distinct > 0.9 and sampled.share(pc.match_substring(texts, " ")) > 0.5
    return Guess(Role.FREE_TEXT if is_prose else Role.ID)


def _guess_spelt_time(values: pa.Array) -> Guess | None:
    """Guess the pattern of times that are spelt in another way than ISO 8601, or give None if these are not such."""
    patterns = sampled.time_patterns(values)
    if not patterns:
        return None
    if len({pattern.replace("%B", "%b") for pattern in patterns}) > 1:
        return Guess(Role.AMBIGUOUS_DATE)
    has_hours = "%H" in patterns[0] or "%I" in patterns[0]
    return Guess(Role.TIME if has_hours else Role.DATE, pattern=patterns[0])


def _guess_number(name: Name, values: pa.Array, distinct: float) -> Guess:
    """Guess the role of a column of numbers. `distinct` is the share of its values that differ."""
    numbers = values.cast("float64", safe=False)
    if sampled.share(pc.is_finite(numbers)) < 1:
        return Guess(Role.WITH_INFINITIES)
    low, middle, high = pc.quantile(numbers, [0, 0.5, 1]).to_pylist()
    is_whole = sampled.is_whole(values)
    may_be_id = is_whole and not name.recbole_type
    if may_be_id and name.says_id:
        return Guess(Role.ID)
    if name.says_time and pa.types.is_integer(values.type) and (spelt := _guess_spelt_time(values)):
        return spelt
    if unit := sampled.epoch_unit(numbers):
        is_narrow = high < 1.5 * low  # which random ids and amounts are not
        if name.says_time or (is_narrow and distinct > 0.5 and not name.says_number):
            return Guess(Role.TIME if name.says_time else Role.UNNAMED_TIME, unit="" if unit == "s" else unit)
    if may_be_id and high > 2**53:
        return Guess(Role.ID)
    if may_be_id and not name.says_number and sampled.repeat_like_ids(values):
        return Guess(Role.UNNAMED_ID)
    return Guess(Role.COUNT if is_whole and low >= 0 and high > 100 * max(1, middle) else Role.NUMBER)
