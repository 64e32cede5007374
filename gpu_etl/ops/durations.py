"""Lengths of time, as users give them and as a column of times counts them."""

import math
import re
from dataclasses import dataclass
from fractions import Fraction
from typing import Annotated, Any

from gpu_etl.core.dtypes import FLOATS, NUMBERS, timestamp_parts
from gpu_etl.core.errors import WorkflowError
from gpu_etl.core.validation import checked_by
from gpu_etl.engines.keyed.clocks import LONGEST_SPAN, Span
from gpu_etl.engines.times import PER_SECOND, SECONDS_A_DAY

_SECONDS = {"s": 1, "m": 60, "min": 60, "h": 3600, "d": SECONDS_A_DAY}


def parse_duration(value: Any) -> Any:
    """Check a duration: a number, text such as `30m`, or a timedelta, which becomes text."""
    value = _spell_seconds(value.total_seconds()) if hasattr(value, "total_seconds") else value
    is_number = isinstance(value, int | float) and 0 <= value < 2**63
    if not (is_number or (isinstance(value, str) and parse_seconds(value) is not None)):
        raise WorkflowError(f"expected a number or a time such as 90s, 30m, 2h or 1d, but got {value!r:.80}.")
    return value


def parse_plain_duration(value: Any) -> Any:
    """Check a duration as `parse_duration` does, but refuse `1M`, which could mean a month as well as a minute."""
    if isinstance(value, str) and value.strip().endswith("M"):
        raise WorkflowError(f"'{value}' could be minutes or months. Write minutes with m, and a month as 30d.")
    return parse_duration(value)


def _spell_seconds(seconds: float) -> str:
    """Spell a duration in the largest unit of which it is a whole number."""
    for unit in "dhms":
        if seconds % _SECONDS[unit] == 0:
            return f"{seconds / _SECONDS[unit]:.0f}{unit}"
    return f"{seconds:f}".rstrip("0") + "s"


def parse_seconds(text: str) -> Fraction | None:
    """Read a duration such as `30m` as seconds, or give None if it is not one."""
    match = re.fullmatch(r"(\d{1,18}(?:\.\d*)?) ?([a-z]+)", text.strip().lower())
    return Fraction(match[1]) * _SECONDS[match[2]] if match and match[2] in _SECONDS else None


Duration = Annotated[int | float | str, checked_by(parse_plain_duration)]


@dataclass(frozen=True)
class Clock:
    """How a column counts time. `unit` is that of a column of numbers, which otherwise count seconds."""

    dtype: str
    unit: str | None = None

    @property
    def per_second(self) -> Fraction:
        """How many of the column's units make a second."""
        if self.dtype == "date":
            return Fraction(1, SECONDS_A_DAY)
        timestamp = timestamp_parts(self.dtype)
        return Fraction(PER_SECOND[timestamp.unit if timestamp else self.unit or "s"])

    def length(self, duration: int | float | str) -> Fraction:
        """Convert a duration into the column's units.

        A bare number is already in those units if the column holds numbers. For dates and timestamps it is seconds.
        """
        if isinstance(duration, str):
            return (parse_seconds(duration) or 0) * self.per_second
        return Fraction(str(duration)) * (1 if self.dtype in NUMBERS else self.per_second)

    def span(self, *durations: int | float | str) -> Span:
        """Add up durations, giving an amount that can be subtracted from the column's times.

        Unless the column holds floats, the total is rounded down, which takes in the same events.
        """
        total = sum(map(self.length, durations))
        return float(total) if self.dtype in FLOATS else min(math.floor(total), LONGEST_SPAN)
