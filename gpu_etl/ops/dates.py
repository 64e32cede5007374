"""Times as features, and what the operators on times share: the unit of a time that is a number."""

import math
import re
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from typing import Annotated

from gpu_etl.core.dtypes import NUMBERS, TIMESTAMP
from gpu_etl.core.errors import OptionError, WorkflowError
from gpu_etl.core.names import suggest
from gpu_etl.core.schema import ColumnSchema
from gpu_etl.core.validation import Words, one_of
from gpu_etl.engines import steps, times
from gpu_etl.engines.base import Column
from gpu_etl.engines.host import OnHost, text_and_times
from gpu_etl.ops.base import Inputs, Operator, Output, Results, flatten, new_column
from gpu_etl.ops.convert import parsing_by
from gpu_etl.sources.read_options import TimeFormat

Unit = Annotated[str, one_of(*times.PER_SECOND)]
# For text that is not a time, where the operator or the step has no `format` of its own.
TIME_TEXT_ADVICE = "Text is read as ISO 8601. Give any other spelling in the read option `time_format`"

_YEAR = r"(19|20)\d\d"
_SHORT_YEAR = r"\d\d"
_MONTH = "(0[1-9]|1[0-2])"
_DAY = r"(0[1-9]|[12]\d|3[01])"
_HOUR = r"([01]\d|2[0-3])"
_MINUTE = r"[0-5]\d"
# A number has no leading zero.
_SHORT_DAY = r"([1-9]|[12]\d|3[01])"
_SHORT_MONTH = "([1-9]|1[0-2])"
_PLACEHOLDER = re.compile(r"-\d+|0|9+|99991231")  # for a date that is not known
_SPELT_DATES = {
    "%Y%m%d": _YEAR + _MONTH + _DAY,
    "%y%m%d%H": _SHORT_YEAR + _MONTH + _DAY + _HOUR,
    "%Y%m%d%H": _YEAR + _MONTH + _DAY + _HOUR,
    "%Y%m%d%H%M": _YEAR + _MONTH + _DAY + _HOUR + _MINUTE,
    "%Y%m%d%H%M%S": _YEAR + _MONTH + _DAY + _HOUR + _MINUTE + _MINUTE,
    "%d%m%Y": f"{_SHORT_DAY}{_MONTH}{_YEAR}",
    "%m%d%Y": f"{_SHORT_MONTH}{_DAY}{_YEAR}",
    "%Y%m": _YEAR + _MONTH,
    "%y%m%d": _SHORT_YEAR + _MONTH + _DAY,
}
_YEAR_1995 = 788_918_400
_YEAR_2040 = 2_208_988_800
_DAY_NUMBERS = range(10_000, 60_000)  # recent dates, counted from 1970 or, as spreadsheets do, from 1900
_CALENDAR_PARTS = frozenset(["year", "quarter", "month", "week", "day", "dayofyear"])


def _spelt_dates(first_numbers: Sequence[float]) -> tuple[str, str] | None:
    """Give the pattern by which a column's first values all spell dates such as 20220408, and one of them."""
    spelt = (f"{number:.0f}" for number in first_numbers)
    digits = [number for number in spelt if not _PLACEHOLDER.fullmatch(number)]
    for pattern, spelling in _SPELT_DATES.items():
        if digits and all(re.fullmatch(spelling, number) for number in digits):
            return pattern, digits[0]
    return None


def refuse_spelt_dates(owner: str, name: str, first_numbers: Sequence[float]) -> None:
    """Refuse a column of numbers, for which no unit is given, if its first values spell dates."""
    if found := _spelt_dates(first_numbers):
        pattern, example = found
        raise WorkflowError(
            f"{owner} takes numbers for seconds since 1970, but those of column {name} spell dates, such as "
            f"{example}.\nGive the column the pattern '{pattern}' in the read option `time_format`; or set `unit` if "
            "they do count time."
        )


def describe_times(first_numbers: Sequence[float]) -> str | None:
    """Say how a column's first values count time, if that is plain. Two that differ in it cannot be compared."""
    if found := _spelt_dates(first_numbers):
        return f"dates that are spelt {found[0]}"
    unit = apparent_unit(first_numbers)
    return unit and f"{unit} since 1970"


def apparent_unit(first_numbers: Sequence[float]) -> str | None:
    """Name the unit in which a column's first values are all recent times since 1970, if there is one."""
    times_known = [number for number in first_numbers if number > 0]
    for unit, per_second in times.PER_SECOND.items():
        if times_known and all(_YEAR_1995 <= number / per_second < _YEAR_2040 for number in times_known):
            return unit
    return None


def refuse_other_unit(owner: str, name: str, first_numbers: Sequence[float], unit: str | None) -> None:
    """Refuse a column of numbers whose first values are plainly not in `unit`, which by default is seconds."""
    if unit is None:
        refuse_spelt_dates(owner, name, first_numbers)
    apparent = apparent_unit(first_numbers)
    if apparent not in (None, unit or "s"):
        raise WorkflowError(
            f"{owner} takes the numbers of column {name} for {unit or 's'} since 1970, but those such as "
            f"{max(first_numbers):.0f} are times in {apparent}. Set `unit` to {apparent}."
        )


def seconds_check(op: Operator, column: ColumnSchema) -> OnHost:
    """Make the check for times that have no `unit`. It passes them on, and refuses any that are plainly not seconds."""
    return OnHost(type(op).__name__, partial(text_and_times.as_seconds, column.name))


@dataclass(frozen=True)
class DateParts(Operator):
    """Give `<column>_<part>` as int32, from times, text, or numbers of `unit`s since 1970. Nulls stay null.

    Text is ISO 8601, or as `format` says. With no `unit`, numbers have to look like seconds.

    >>> import gpu_etl as ge, pyarrow as pa
    >>> ge.Workflow(["ts"] >> DateParts(["weekday", "hour"])).transform(pa.table({"ts": [7200]})).to_pydict()
    {'ts_weekday': [3], 'ts_hour': [2]}
    """

    cast_advice = "Text is read as ISO 8601. Give any other spelling as `format`, or in the read option `time_format`"

    parts: Words = ("year", "month", "day", "weekday", "hour")
    _: KW_ONLY
    unit: Unit | None = None
    timezone: str | None = None
    format: TimeFormat | None = None

    @property
    def takes_fractions(self) -> bool:  # type: ignore[override]
        return self.format is None

    def check(self) -> None:
        for part in self.parts or [""]:
            if part not in text_and_times.PARTS:
                raise OptionError(f"'{part}' is not a part. {suggest(part, text_and_times.PARTS)}", ("parts",))
        if self.timezone is not None:
            text_and_times.check_zone(self.timezone)
        if self.format and self.unit:
            raise OptionError("give either `unit` or `format`.", ("format",))

    def outputs(self, inputs: Inputs, results: Results) -> list[Output]:
        outputs = []
        for column in flatten(inputs):
            casts = [steps.Cast(TIMESTAMP)] if column.dtype == "string" and not self.format else []
            reading = self._reading(inputs, column)
            local = partial(_local_times, reading, column.name, self.unit or "s", self.timezone)
            compute = OnHost("DateParts", local)
            for part in self.parts:
                schema = replace(new_column(column, f"{column.name}_{part}", "int32"), is_list=column.is_list)
                taken = OnHost("DateParts", partial(text_and_times.time_part, part))
                outputs.append(Output(schema, column.name, casts, compute, then=[taken], is_always_whole=True))
        return outputs

    def _reading(self, inputs: Inputs, column: ColumnSchema) -> OnHost | None:
        """Give the computation that parses or checks a column before its parts are taken, or None if it needs none."""
        if column.dtype == "bool":
            raise WorkflowError(f"DateParts needs times, but column {column.name} is bool.")
        if self.format:
            return parsing_by(self.format, column, TIMESTAMP)
        if column.dtype not in NUMBERS or self.unit:
            return None
        refuse_spelt_dates("DateParts", column.name, inputs.first_numbers(column.name))
        self._refuse_day_numbers(inputs, column)
        return seconds_check(self, column)

    def _refuse_day_numbers(self, inputs: Inputs, column: ColumnSchema) -> None:
        """Refuse to take calendar parts of numbers that seem to count days, and not seconds."""
        numbers = inputs.first_numbers(column.name)
        are_days = numbers and all(number in _DAY_NUMBERS for number in map(int, filter(math.isfinite, numbers)))
        if are_days and not _CALENDAR_PARTS.isdisjoint(self.parts):
            raise WorkflowError(
                f"As seconds, the numbers of column {column.name} all fall on the first day of 1970. They seem to "
                "count days.\nTurn them into seconds with an Expression; or set `unit` if they are right as they are."
            )


def _local_times(reading: OnHost | None, name: str, unit: str, zone: str | None, column: Column) -> Column:
    """Parse or check a column with `reading`, and give its times as the clocks of a zone show them."""
    return text_and_times.local_times(name, unit, zone, reading.function(column) if reading else column)
