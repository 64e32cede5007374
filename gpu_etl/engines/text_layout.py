"""What an engine is told about delimited text, and what it reports back."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Any

NOTHING_IS_BLANK = -1
NUMBER_NULLS = ("NA", "N/A", "NaN", "nan", "null", "None", "NULL", "n/a", "\\N", "#N/A", "<NA>")


@dataclass(frozen=True)
class Dialect:
    """How the rows of a file are split into fields, and how many they have."""

    separator: str
    quote: str  # empty: quotes mean nothing
    fields: int
    keeps_empty_rows: bool | None = None

    @property
    def filler(self) -> int:
        """The byte that a blank line may hold beside spaces. With one column no line is blank: it holds a null."""
        if self.fields == 1:
            return NOTHING_IS_BLANK
        keeps = self.fields == 2 if self.keeps_empty_rows is None else self.keeps_empty_rows
        return ord(" " if keeps else self.separator)


@dataclass(frozen=True)
class TextColumn:
    """A column to read: the index of its field in a row, and its type."""

    name: str
    field: int
    dtype: str
    # A guessed type takes only what is plainly its own: 007 and 1.0 are not integers, nor 287130e0 a float.
    guessed: bool = False
    null_values: tuple[str, ...] | None = None  # beside the empty field; None: NUMBER_NULLS, unless a string
    time_format: str | None = None


@dataclass(frozen=True)
class TextLayout:
    """How to split rows, and which columns to read from them."""

    dialect: Dialect
    columns: tuple[TextColumn, ...]


@dataclass(frozen=True)
class ParseError:
    """A column's first value that is not of its type."""

    column: TextColumn
    offset: int
    text: str


@dataclass(frozen=True)
class ParsedText:
    """The columns of one block of text, with what the parser noticed on the way."""

    frame: dict[str, Any]  # lacks the columns that have a parse error
    rows: int
    short_rows: int
    first_short_offset: int
    parse_errors: tuple[ParseError, ...]
    lines: int = 0  # if the parser has counted them


class Flaw(IntEnum):
    """Why some text cannot be split into the rows that were meant."""

    TOO_MANY_FIELDS = 1
    UNCLOSED_QUOTE = 2
    TEXT_AFTER_QUOTE = 3
    NOT_JSON = 4
    SWALLOWED_ROWS = 5
    HEADER_AGAIN = 6


class TextFault(Exception):
    """The row or field at byte `offset` of the block is malformed."""

    def __init__(self, flaw: Flaw, offset: int) -> None:
        super().__init__(flaw, offset)
        self.flaw = flaw
        self.offset = offset
