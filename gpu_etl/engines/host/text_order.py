"""The order of text. Times that are spelt as text go by time, and any other text by its bytes."""

from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from gpu_etl.core.errors import RowFault
from gpu_etl.engines import times
from gpu_etl.engines.arrow_types import first_refused

# ISO 8601, and the same with slashes or points in its date, which can mean nothing else.
_YEAR_FIRST = (
    r"^(\d{4})[-/.](0[1-9]|1[0-2])[-/.](0[1-9]|[12]\d|3[01])"
    r"(?:([T ]\d\d(?::\d\d){0,2})(?:[.,](\d*[1-9])?0*)?( ?(?:Z|UTC|[+-]\d\d(?::?\d\d)?))?)?$"
)
_WITHOUT_FRACTION, _FRACTION = r"\1-\2-\3\4\6", r"\5"

_DAY = "(0?[1-9]|[12][0-9]|3[01])"  # or a month
_MONTH_NAME = (
    "(jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?|may|june?|july?|aug(ust)?|sep(t|tember)?|oct(ober)?|(nov|dec)(ember)?)"
)
_OTHER_SPELLINGS = (
    rf"{_DAY}[-/.]{_DAY}[-/.](19|20)?\d\d,?[ T]+\d\d?[:.]",
    rf"({_DAY}[-/]{_DAY}[-/](19|20)?|{_DAY}\.{_DAY}\.(19|20)|[0-3]\d\.[01]\d\.)\d\d$",  # but not the version 1.2.10
    rf"(19|20)\d\d[-/.]{_DAY}[-/.]{_DAY}($|[ T]+\d\d?:)",
    rf"((mon|tue|wed|thu|fri|sat|sun)[a-z]*,? +)?(\d\d?(st|nd|rd|th)?[-/ .]+)?{_MONTH_NAME}[-/ .,]+\d",
    rf"\d\d?{_MONTH_NAME}\d\d(\d\d)?($|[ :])",
    rf"(19|20)\d\d[-/ ]{_MONTH_NAME}\b",
    rf"{_DAY} {_DAY}, \d{{4}}$",
    rf"{_DAY}/(19|20)\d\d$",
    r"\d{4}年\d",
    r"\d:\d\d(:\d\d)?$",
    r"\d\d?:\d\d(:\d\d)? ?[ap]m$",
)
_OTHER_TIME = rf"(?i)^ *({'|'.join(_OTHER_SPELLINGS)})"
_USE_A_PATTERN = "Give its pattern in the read option `time_format`, such as '%m/%d/%Y %H:%M'"


def is_iso_time(text: str) -> bool:
    """Tell whether a string is a date or a time with the year first, as in ISO 8601."""
    return bool(pc.match_substring_regex(pa.scalar(text), _YEAR_FIRST).as_py())


@dataclass(frozen=True)
class TextOrder:
    """How one column of text is put in order."""

    column: str
    is_declared: bool = False  # the user has said that it is text, so no value is refused for looking like a time
    is_of_times: bool = False  # it is compared with a time, so every value has to be one

    def sort_keys(self, texts: pa.Array) -> pa.Array:
        """Give text whose bytes sort as these values should. Each key follows from its value alone. Raises RowFault."""
        is_time = pc.match_substring_regex(texts, _YEAR_FIRST).fill_null(False)
        self._refuse_other_spellings(pc.if_else(is_time, None, texts))
        if not is_time.true_count:
            return texts
        spelt = pc.if_else(is_time, texts, None)
        whole_seconds = pc.replace_substring_regex(spelt, _YEAR_FIRST, _WITHOUT_FRACTION)
        try:
            in_utc = _in_utc(whole_seconds)
        except pa.ArrowInvalid:
            row = first_refused(whole_seconds, _in_utc)
            raise self._fault(texts, row, "is no valid time", "Correct it, or list it in `null_values`") from None
        fractions = pc.replace_substring_regex(spelt, _YEAR_FIRST, _FRACTION)
        keys = pc.binary_join_element_wise(in_utc, fractions.cast(pa.string()), ".")
        return pc.if_else(is_time, keys.cast(texts.type), texts)

    def __call__(self, texts: pa.Array) -> pa.Array:
        return self.sort_keys(texts)

    def _refuse_other_spellings(self, texts: pa.Array) -> None:
        """Raise RowFault if one of these texts, which are not ISO times, has to be a time or looks like one."""
        if self.is_of_times and texts.null_count < len(texts):
            raise self._fault(texts, texts.is_valid().index(True).as_py(), "is not in ISO 8601", _USE_A_PATTERN)
        if self.is_declared:
            return
        row = pc.match_substring_regex(texts, _OTHER_TIME).index(True).as_py()
        if row >= 0:
            raise self._fault(texts, row, "looks like a time, but is not in ISO 8601", _USE_A_PATTERN)

    def _fault(self, texts: pa.Array, row: int, problem: str, advice: str) -> RowFault:
        before = f"Column {self.column} cannot be put in order: it holds {texts[row].as_py()!r:.60}"
        return RowFault(row, before, f", which {problem}.\n{advice}.")


def _in_utc(texts: pa.Array) -> pa.Array:
    """Respell ISO times of whole seconds in UTC, so that they sort as text."""
    return times.from_iso(texts, pa.timestamp("s")).cast(pa.string())
