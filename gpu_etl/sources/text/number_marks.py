"""How a text file spells its numbers: its decimal mark, and any mark between thousands."""

import re
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from gpu_etl.core.errors import DataError
from gpu_etl.engines.text_layout import NUMBER_NULLS
from gpu_etl.sources.read_options import ReadOptions
from gpu_etl.sources.text.ambiguity import ambiguous

EITHER = ".,"  # the decimal mark between semicolons, while no number has shown it
THOUSANDS_OR_DECIMALS = r"^ *[+-]?[1-9]\d{0,2}[.,]\d{3} *$"

_AMOUNT = "^ *[-(\u2212]?[$€£¥]? ?\\d+([,.' \xa0\u202f]\\d{3})*([.,]\\d+)? ?[$€£¥%]?[-)]? *$"
_ID = r"^[0-9A-Za-z]*\d[0-9A-Za-z]*$"


class Marks(NamedTuple):
    """The decimal mark of a file's numbers, and the mark between their thousands, if any."""

    decimal: str = "."
    thousands: str = ""

    @property
    def pattern(self) -> str:
        """The regular expression for a number that is spelt so."""
        grouped = rf"[1-9]\d{{0,2}}({self._between_thousands}\d{{3}})+|" if self.thousands else ""
        decimal = f"[{self.decimal}]"
        return rf"^ *[+-]?(({grouped}\d+)({decimal}\d*)?([eE][+-]?\d+)?|{decimal}\d+|(?i:inf|infinity|nan)) *$"

    @property
    def _between_thousands(self) -> str:
        return "[ \xa0\u202f]" if self.thousands == " " else f"[{self.thousands}]"  # spreadsheets use unbreakable ones

    def plainly_spelt(self, texts: pa.Array) -> pa.Array:
        """Respell numbers with a decimal point and nothing between thousands. No other text becomes a number."""
        plain = pc.replace_substring_regex(texts, self._between_thousands, "") if self.thousands else texts
        plain = pc.replace_substring(plain, ",", ".")
        return pc.if_else(pc.match_substring_regex(texts, self.pattern), plain, pc.replace_substring(texts, ".", ","))


PLAIN = Marks()
_USUAL = [PLAIN, Marks(","), Marks(".", ","), Marks(",", "."), Marks(",", " ")]  # the simplest come first


def marks_of(
    file: str, columns: Mapping[str, Sequence[str]], separator: str, options: ReadOptions
) -> tuple[Marks, dict[str, DataError]]:
    """Tell the marks from the first values of the columns that may be numbers.

    If they can be read in two ways, this also gives the error for each such column, should it be used.
    """
    if options.thousands:
        return Marks(options.decimal or ("," if options.thousands == "." else "."), options.thousands), {}
    allowed = [marks for marks in _USUAL if options.decimal in (None, marks.decimal)]
    examples = {name: next(filter(re.compile("[.,]").search, values), "") for name, values in columns.items()}
    fitting = {name: _keep_fitting(allowed, columns[name]) for name, example in examples.items() if example}
    fitting = {name: own for name, own in fitting.items() if own}
    is_continental = separator == ";" or options.decimal == ","  # only there may a point stand between thousands
    telling = {name: own for name, own in fitting.items() if is_continental or PLAIN not in own}
    if not telling:
        return (Marks(EITHER) if separator == ";" and not options.decimal else allowed[0]), {}

    def common(choices: Mapping[str, list[Marks]]) -> list[Marks]:
        return [marks for marks in allowed if all(marks in own for own in choices.values())]

    with_commas = {name: own for name, own in telling.items() if PLAIN not in own}
    possible = common(fitting) or common(with_commas) or allowed[:1]
    # Only a decimal mark tells 101,205,317 from a list of ids, and 192.168.100.101 from an address.
    has_decimals = any(possible[0].decimal in value for name in fitting for value in columns[name])
    is_shown = not possible[0].thousands or has_decimals or options.decimal
    if len({marks.decimal for marks in possible}) == 1 and is_shown:
        return possible[0], {}
    telling = {name: own for name, own in telling.items() if is_continental or "," in examples[name]}
    return PLAIN, {name: unclear_mark(name, examples[name], file) for name in telling}


def _keep_fitting(allowed: Sequence[Marks], values: Sequence[str]) -> list[Marks]:
    """Keep the marks under which all these values are numbers."""
    return [marks for marks in allowed if all(map(re.compile(marks.pattern).match, values))]


def unclear_mark(column: str, value: str, place: str) -> DataError:
    """Make the error for a number such as 1,250, whose mark may be for decimals or for thousands."""
    mark = "," if "," in value else "."
    return ambiguous(
        f"Column {column} holds '{value}' ({place}), which may be a number with '{mark}' for decimals or thousands.",
        f"`decimal` to '{mark}' for decimals",
        f"`thousands` to '{mark}' for thousands",
        "its type to string in `dtypes` if it is text",
    )


def stray_word(texts: pa.Array, marks: Marks = PLAIN) -> str | None:
    """Give the first value that keeps a column of text from being numbers, if that is what it otherwise looks like.

    Such a column has amounts with signs or marks, or a few words among numbers. Ids, such as hex, do not count.
    """
    values = texts.drop_null()
    values = values.filter(pc.invert(pc.is_in(values, pa.array(NUMBER_NULLS, values.type))))
    odd = values.filter(pc.invert(pc.match_substring_regex(values, marks.pattern)))
    if not len(odd) or pc.any(pc.match_substring_regex(odd, _ID)).as_py():
        return None
    are_few = len(odd) * 4 <= len(values)
    return odd[0].as_py() if are_few or pc.all(pc.match_substring_regex(values, _AMOUNT)).as_py() else None


def misordered_numbers(texts: pa.Array) -> str | None:
    """Name two values that are in the wrong order as text, if most of these are numbers."""
    values = texts.drop_null()
    numbers = values.filter(pc.match_substring_regex(values, PLAIN.pattern)).to_pylist()
    if len(numbers) * 2 <= len(values):
        return None
    wrong = (f"'{first}' beside '{then}'" for first, then in pairwise(sorted(numbers)) if float(first) > float(then))
    return next(wrong, None)


def advice_on(word: str) -> str:
    """Say what would make a column that holds this a column of numbers."""
    if re.fullmatch("[-+]?\\d[\\d,.' \xa0\u202f]+\\d", word.strip()):
        return "Set `decimal` and `thousands` to its marks"
    return "Correct it, or list it in `null_values`"
