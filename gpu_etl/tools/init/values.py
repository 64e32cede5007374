"""What a sample of a column's values says about it. Each function takes them without their nulls."""

from datetime import datetime
from itertools import product

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpu_etl.engines.times import PER_SECOND

_ISO = r"^\d{4}-\d\d-\d\d([ T]\d\d:\d\d(:\d\d(\.\d{1,6})?)?(Z|[+-]\d\d:?\d\d)?)?$"
_DATES = (
    *("%Y/%m/%d", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%d-%m-%Y", "%m-%d-%Y"),
    *("%m %d, %Y", "%b %d, %Y", "%B %d, %Y", "%d %b %Y"),
)
_CLOCKS = ("", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p")
_TEXT_PATTERNS = (*map("".join, product(_DATES, _CLOCKS)), "%a %b %d %H:%M:%S %z %Y", "%d/%b/%Y:%H:%M:%S %z")
_PATTERNS_BY_DIGITS = {8: ("%Y%m%d", "%y%m%d%H"), 10: ("%Y%m%d%H",), 12: ("%Y%m%d%H%M",), 14: ("%Y%m%d%H%M%S",)}
_LIKELY_YEARS = range(1980, 2040)
_EARLIEST_SECOND = 3e8  # in 1979
_LATEST_SECOND = 4e9  # in 2096
_FEW_VALUES = 12
_MANY_VALUES = 100
_HIGH_BASE = 100_000


def share(flags: pa.Array) -> float:
    """Give the share of these booleans that are true."""
    return float(pc.mean(flags.cast("int8")).as_py())


def is_text(values: pa.Array) -> bool:
    return bool(pa.types.is_string(values.type) or pa.types.is_large_string(values.type))


def is_number(values: pa.Array) -> bool:
    return bool(pa.types.is_integer(values.type) or pa.types.is_floating(values.type))


def is_whole(values: pa.Array) -> bool:
    return pa.types.is_integer(values.type) or (is_number(values) and share(pc.equal(pc.floor(values), values)) == 1)


def is_binary(values: pa.Array) -> bool:
    return (is_number(values) or values.type == pa.bool_()) and set(values.unique().to_pylist()) <= {0, 1}


def is_iso_time(texts: pa.Array) -> bool:
    """Tell whether all are times in ISO 8601, and none a stand-in such as 0000-00-00."""
    if share(pc.match_substring_regex(texts, _ISO)) < 1:
        return False
    return _parse_all(pc.utf8_slice_codeunits(texts, 0, 10).unique().to_pylist(), "%Y-%m-%d") is not None


def time_patterns(values: pa.Array) -> list[str]:
    """List the patterns, other than ISO 8601, by which all these texts or integers are times."""
    texts = [str(value) for value in values.unique().to_pylist()]
    if all(text.isdecimal() and len(text) == len(texts[0]) for text in texts):
        parsed = {pattern: _parse_all(texts, pattern) for pattern in _PATTERNS_BY_DIGITS.get(len(texts[0]), ())}
        likely = [pattern for pattern, times in parsed.items() if times and all(t.year in _LIKELY_YEARS for t in times)]
        return likely[:1]
    return [pattern for pattern in _TEXT_PATTERNS if _parse_all(texts, pattern)]


def _parse_all(texts: list[str], pattern: str) -> list[datetime] | None:
    try:
        return [datetime.strptime(text, pattern) for text in texts]
    except ValueError:
        return None


def epoch_unit(numbers: pa.Array) -> str | None:
    """Give the unit in which all these numbers are likely times since 1970, if there is one."""
    low, high = pc.min_max(numbers).as_py().values()
    fitting = (
        unit for unit, scale in PER_SECOND.items() if _EARLIEST_SECOND * scale < low <= high < _LATEST_SECOND * scale
    )
    return next(fitting, None)


def repeat_like_ids(whole_numbers: pa.Array) -> bool:
    """Tell ids from amounts. An amount is about as common as its neighbours, where an id's count is its own.

    Codes with only a few values count as ids, and so do numberings: from a high base, in order of first appearance,
    or evenly from 0 or 1.
    """
    numbers = whole_numbers.cast("float64", safe=False).to_numpy()
    values, first_rows, counts = np.unique(numbers, return_index=True, return_counts=True)
    rows = len(numbers)
    has_high_base = values[0] > _HIGH_BASE and values[-1] < 1.1 * values[0]
    is_dense = len(values) > _FEW_VALUES and values[0] in (0, 1) and (np.diff(values) == 1).all()
    if len(values) < rows and (has_high_base or (is_dense and (np.diff(first_rows[1:]) > 0).all())):
        return True
    if 2 * len(values) > rows:
        return False
    if len(values) <= _FEW_VALUES:
        return True
    has_neighbour = np.diff(values) == 1
    below = np.concatenate([[0], counts[:-1] * has_neighbour])
    above = np.concatenate([counts[1:] * has_neighbour, [0]])
    # Amounts also pile up at their ends, and at round numbers.
    is_peak = (counts >= 3 * np.maximum(below, above) + 3) & (values % 5 != 0)
    is_peak[[0, -1]] = False
    if is_peak.sum() >= 3 and counts[is_peak].sum() > 0.1 * rows:
        return True
    is_numbering = len(values) > _MANY_VALUES and values[0] in (0, 1) and values[-1] < 1.2 * len(values)
    thirds = np.array([own.sum() for own in np.array_split(counts, 3)])
    return bool(is_numbering and thirds.max() < 1.5 * thirds.min())


def list_separator(texts: pa.Array, is_named_list: bool) -> str | None:
    """Find what separates the ids within each text. Marks that prose has too need a list's name, or ids with digits."""
    for separator in "|^":
        if share(pc.match_substring(texts, separator)) >= 0.1:
            return separator
    for separator in (", ", ",", ";", " "):
        if share(pc.match_substring(texts, separator)) >= 0.1:
            tokens = pc.split_pattern(texts, separator).flatten()
            if is_named_list or share(pc.match_substring_regex(tokens, r"^[\w.-]*\d[\w.-]*$")) > 0.99:
                return separator
    return None
