"""Cutting text into lists, and times into their parts."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpu_etl.core.errors import RowFault, WorkflowError
from gpu_etl.engines import times
from gpu_etl.engines.arrow_types import elements, row_of_element, with_elements
from gpu_etl.engines.cpu import buffers
from gpu_etl.engines.times import PER_SECOND

PARTS = {
    "year": pc.year,
    "quarter": pc.quarter,
    "month": pc.month,
    "week": pc.iso_week,
    "day": pc.day,
    "dayofyear": pc.day_of_year,
    "weekday": pc.day_of_week,
    "hour": pc.hour,
    "minute": pc.minute,
    "second": pc.second,
}
_YEARS = -62135596800, 253402300800  # 1 to 9999, in seconds


def split_text(separator: str, text: pa.Array) -> pa.Array:
    """Split each string into a list. An empty string gives an empty list."""
    lists = pc.split_pattern(text, separator)
    return pc.if_else(pc.equal(text, ""), pa.scalar([], lists.type), lists)


def check_zone(zone: str) -> None:
    try:
        times.zone_named(zone)
    except (KeyError, ValueError, OSError):
        raise WorkflowError(f"'{zone}' is not a time zone. Give a name such as Europe/Oslo.") from None


def local_times(name: str, unit: str, zone: str | None, column: pa.Array) -> pa.Array:
    """Give what the clocks in `zone` read. A number counts `unit`s since 1970, and a time with no zone is in UTC."""
    values = elements(column)
    if pa.types.is_date(values.type):
        return with_elements(column, values.cast(pa.timestamp("s")))
    if not pa.types.is_timestamp(values.type):
        numbers = np.where(buffers.present(values), buffers.values(values), 0)
        seconds = numbers.astype(np.result_type(numbers, np.uint32)) // PER_SECOND[unit]
        wrong = np.flatnonzero(~((seconds >= _YEARS[0]) & (seconds < _YEARS[1])))
        if len(wrong):
            raise RowFault(
                row_of_element(column, int(wrong[0])),
                f"DateParts cannot read column {name}: it holds {values[wrong[0]]}",
                f", which in {unit} since 1970 is not in the years 1 to 9999.\nSet `unit` to s, ms, us or ns.",
            )
        values = buffers.to_array(seconds.astype(np.int64), pa.timestamp("s"), buffers.present(values))
    return with_elements(column, times.to_clock(values, zone or values.type.tz))


def parse_times(name: str, pattern: str, dtype: str, column: pa.Array) -> pa.Array:
    """Read text or whole numbers by an operator's `format`. Raises RowFault."""
    values = elements(column)
    parsed, element = times.from_pattern(values, pattern, dtype)
    if parsed is None:
        before = f"Column {name} holds {values[element].as_py()!r:.60}"
        after = f", which does not fit the `format` {pattern} as a {dtype}.\nCorrect one of them."
        raise RowFault(row_of_element(column, element), before, after)
    return with_elements(column, parsed)


def as_seconds(name: str, column: pa.Array) -> pa.Array:
    """Pass on numbers that are taken for seconds since 1970, and raise RowFault at one that is too large for that."""
    values = elements(column)
    is_too_large = pc.greater(pc.abs(values.cast(pa.float64(), safe=False)), times.YEAR_3000)
    element = is_too_large.index(True).as_py()
    if element >= 0:
        raise times.not_seconds_fault(row_of_element(column, element), name, values[element])
    return column


def time_part(part: str, column: pa.Array) -> pa.Array:
    """Give one of PARTS, such as the month, of each time."""
    return with_elements(column, PARTS[part](elements(column)).cast(pa.int32()))
