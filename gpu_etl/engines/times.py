"""Times on the host: reading them from text, and going between a zone's clock and UTC."""

import re
from collections.abc import Callable
from datetime import UTC, datetime, timedelta, tzinfo
from typing import NamedTuple
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpu_etl.core.errors import RowFault
from gpu_etl.engines.arrow_types import arrow_type
from gpu_etl.engines.text_layout import NUMBER_NULLS

YEAR_3000 = 32_503_680_000  # in seconds since 1970
PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
EPOCH_SECONDS = "%s"  # the pattern for seconds since 1970, which C's strptime has and Python's lacks
SECONDS_A_DAY = 86_400
_EPOCH = datetime(1970, 1, 1)
_SECONDS = -62_135_596_800 + 2 * SECONDS_A_DAY, 253_402_300_800 - 2 * SECONDS_A_DAY  # that datetime holds in any zone
_HAS_OFFSET = r"[T ].*(Z|UTC|[+-]\d\d(:?\d\d)?)$"


class ParsedTimes(NamedTuple):
    """The times that were read; or None, and the first row that does not fit."""

    values: pa.Array | None
    bad_row: int = -1


def not_seconds_fault(row: int, column: str, number: object) -> RowFault:
    """Make the error for a number that is taken for seconds since 1970, and is beyond YEAR_3000."""
    after = ", which as seconds since 1970 is past the year 3000.\nSet `unit` to s, ms, us or ns."
    return RowFault(row, f"Column {column} holds {number}", after)


def zone_named(name: str) -> tzinfo:
    """Give the zone with this name, or with an offset such as +09:00. Raises KeyError, ValueError or OSError."""
    return (name[:1] in "+-" and datetime.strptime(name, "%z").tzinfo) or ZoneInfo(name)


def to_clock(times: pa.Array, zone: str | None) -> pa.Array:
    """Give what a zone's clocks read at these moments. Arrow's own conversion knows no summer time after 2037."""

    def offset_at(seconds: int) -> timedelta | None:
        return (_EPOCH + timedelta(seconds=seconds)).replace(tzinfo=UTC).astimezone(zone_named(str(zone))).utcoffset()

    plain = times.view(pa.timestamp(times.type.unit))
    return plain if zone in (None, "UTC") else _shift(plain, offset_at, 1)


def from_clock(readings: pa.Array, zone: str | None) -> pa.Array:
    """Give the moments at which a zone's clocks read so. A reading that comes twice is taken the first time."""

    def offset_at(seconds: int) -> timedelta | None:
        return zone_named(str(zone)).utcoffset(_EPOCH + timedelta(seconds=seconds))

    moments = readings if zone in (None, "UTC") else _shift(readings, offset_at, -1)
    return moments.view(pa.timestamp(readings.type.unit, zone))


def _shift(times: pa.Array, offset_at: Callable[[int], timedelta | None], sign: int) -> pa.Array:
    """Move each time by its offset. That is looked up once a day, but for days on which it changes."""

    def offsets_at(seconds: np.ndarray) -> np.ndarray:
        return np.array([(offset_at(int(own)) or timedelta()).total_seconds() for own in seconds], np.int64)

    ticks = times.view(pa.int64())
    per_second = PER_SECOND[times.type.unit]
    seconds = np.clip(ticks.fill_null(0).to_numpy() // per_second, *_SECONDS)
    days = pc.dictionary_encode(pa.array(seconds // SECONDS_A_DAY * SECONDS_A_DAY))
    midnights = days.dictionary.to_numpy()
    day_of_row = days.indices.to_numpy()
    at_start = offsets_at(midnights)
    at_end = offsets_at(midnights + SECONDS_A_DAY)
    offsets = at_start[day_of_row]
    is_changing = (at_start != at_end)[day_of_row]
    distinct, inverse = np.unique(seconds[is_changing], return_inverse=True)
    offsets[is_changing] = offsets_at(distinct)[inverse]
    return pc.add(ticks, pa.array(sign * per_second * offsets)).view(times.type)


def from_iso(texts: pa.Array, kind: pa.DataType) -> pa.Array:
    """Read ISO 8601 as this type of timestamp. Text with no offset is in the type's zone. Raises ArrowInvalid."""
    raw = texts.cast(pa.large_string()).view(pa.large_binary())
    has_offset = pc.match_substring_regex(raw, _HAS_OFFSET)
    is_date = pc.equal(pc.binary_length(raw), 10)
    if has_offset.true_count:  # BigQuery ends its times with " UTC", and others put a space before the offset
        raw = pc.replace_substring_regex(pc.replace_substring(raw, "UTC", "Z"), r" (Z|[+-][\d:]+)$", r"\1")
    # Arrow will not read both forms into one type, so all are first marked as UTC.
    suffix = pc.if_else(has_offset, b"", pc.if_else(is_date, b"T00Z", b"Z")).cast(raw.type)
    marked = pc.binary_join_element_wise(raw, suffix, pa.scalar(b"", raw.type)).view(pa.large_string())
    as_utc = marked.cast(pa.timestamp(kind.unit, "UTC")).view(pa.timestamp(kind.unit))
    return pc.if_else(has_offset, as_utc.view(kind), from_clock(as_utc, kind.tz))


def check_pattern(pattern: str) -> None:
    """Raise ValueError unless this is a pattern of `strptime`."""
    import pandas as pd

    if pattern == EPOCH_SECONDS:
        return
    if "%" not in pattern:
        raise ValueError("it has no % in it")
    try:
        pd.to_datetime(["x"], format=pattern, errors="coerce")
    except re.error:
        raise ValueError("it has a part twice") from None


def _from_seconds(texts: pa.Array, dtype: str) -> ParsedTimes:
    """Read text that counts seconds since 1970."""
    row = pc.match_substring_regex(texts, r"^-?\d{1,10}$").index(False).as_py()
    if row >= 0:
        return ParsedTimes(None, row)
    return ParsedTimes(texts.cast(pa.int64()).view(pa.timestamp("s")).cast(arrow_type(dtype)))


def _to_text(values: pa.Array) -> pa.Array:
    """Give values as text. pandas holds whole numbers as floats if any is missing, and those get no point."""
    if not pa.types.is_floating(values.type):
        return values.cast(pa.string())
    whole = values.cast(pa.int64(), safe=False)
    is_whole = pc.equal(whole.cast(values.type, safe=False), values)
    return pc.if_else(is_whole, whole.cast(pa.string()), values.cast(pa.string()))


def from_pattern(values: pa.Array, pattern: str, dtype: str) -> ParsedTimes:
    """Read text or whole numbers by a pattern of `strptime`; or give None, and the first row that does not fit."""
    import pandas as pd

    texts = pc.utf8_trim_whitespace(_to_text(values))
    texts = pc.if_else(pc.is_in(texts, pa.array(["", *NUMBER_NULLS])), None, texts)
    if pattern == EPOCH_SECONDS:
        return _from_seconds(texts, dtype)
    example = datetime(2000, 11, 22, 11, 22, 33).strftime(pattern)
    if example.isdigit() and values.type != pa.string():  # a number has lost its leading zeros
        texts = pc.utf8_lpad(texts, len(example), "0")
    distinct = pc.dictionary_encode(texts)
    parsed = pd.to_datetime(distinct.dictionary.to_pylist(), format=pattern, errors="coerce", utc=True)
    readings = pa.array(parsed.tz_localize(None)).take(distinct.indices)
    kind = arrow_type(dtype)
    converted = readings.cast(kind if dtype == "date" else pa.timestamp(kind.unit), safe=False)
    is_kept = pc.equal(converted.cast(readings.type, safe=False), readings).fill_null(False)
    if example.isdigit() and "%f" not in pattern:  # strptime would take 2022048 for a day in April
        is_kept = pc.and_kleene(is_kept, pc.equal(pc.utf8_length(texts), len(example)))
    row = pc.and_kleene(texts.is_valid(), pc.invert(is_kept)).index(True).as_py()
    if row >= 0:
        return ParsedTimes(None, row)
    if dtype == "date":
        return ParsedTimes(converted)
    has_zone = re.search("%[zZ]", pattern)
    return ParsedTimes(converted.view(kind) if has_zone else from_clock(converted, kind.tz))
