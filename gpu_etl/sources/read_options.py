"""The options of `Dataset`, which are also the `read:` keys of a workflow file."""

import codecs
import re
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Annotated, Any, Self

from gpu_etl.core.dtypes import TIMESTAMP, is_time
from gpu_etl.core.errors import OptionError, WorkflowError
from gpu_etl.core.names import repeated
from gpu_etl.core.validation import (
    Count,
    DTypes,
    Names,
    Options,
    Share,
    Size,
    StorageOptions,
    Words,
    by_column,
    checked_by,
    one_of,
)
from gpu_etl.engines import times
from gpu_etl.engines.formulas.syntax import columns_in

INFER = "infer"
ALIASES = {
    "separator": "sep",
    "delimiter": "sep",
    "skiprows": "skip_rows",
    "skipfooter": "skip_footer",
    "skipinitialspace": "skip_spaces",
    "escapechar": "escape",
}


def _check_mark(value: Any) -> Any:
    """Check an option that is one punctuation character. A tab may be spelt out."""
    mark = "\t" if value in ("tab", "\\t") else value
    if not (isinstance(mark, str) and len(mark) == 1 and mark.isascii()) or mark.isalnum() or mark in "\r\n-.":
        raise WorkflowError(f"expected one punctuation character, a space or 'tab', but got {value!r}.")
    return mark


def _check_quote(value: Any) -> Any:
    """Check the `quote` option. An empty one means that nothing is quoted."""
    if value == INFER:
        return value
    return _check_mark(value) if value else ""


def _check_separator(value: Any) -> Any:
    """Check the `sep` option: whitespace, one character, or up to 8 bytes of punctuation."""
    if value in ("whitespace", r"\s+"):
        return "whitespace"
    is_long = isinstance(value, str) and 1 < len(value.encode()) <= 8 and not re.search(r"[\w\\\r\n]", value)
    return value if is_long else _check_mark(value)


def _check_encoding(value: Any) -> Any:
    """Check the `encoding` option, and give the codec's usual name."""
    try:
        "".encode(value)
    except (LookupError, TypeError, ValueError):
        raise WorkflowError(f"{value!r:.40} is not an encoding. Give one such as utf-8, cp1252 or utf-16.") from None
    return codecs.lookup(value).name.removesuffix("-sig")


def _check_header(value: Any) -> Any:
    """Check the `header` option. As in pandas, 0 means a header on the first line, and None means none."""
    if value is None or (value == 0 and value is not False):
        return value is not None
    if not isinstance(value, bool) and value != INFER:
        raise WorkflowError(f"expected true or false, but got {value!r}.")
    return value


def _check_time_format(value: Any) -> Any:
    """Check that a value is a strptime pattern."""
    try:
        times.check_pattern(str(value))
    except ValueError as error:
        raise WorkflowError(f"{value!r:.40} is not a strptime pattern such as '%d/%m/%Y %H:%M': {error}.") from None
    return value


def _check_filter(value: Any) -> Any:
    """Check that a value is an expression."""
    if not isinstance(value, str):
        raise WorkflowError(f"expected an expression, such as \"day == '2026-03-01'\", but got {value!r:.80}.")
    columns_in(value)
    return value


TimeFormat = Annotated[str, checked_by(_check_time_format)]


@dataclass(frozen=True)
class ReadOptions(Options):
    format: Annotated[str, one_of("parquet", "csv", "tsv", "jsonl", "orc", "arrow")] | None = None
    names: Names | None = None
    dtypes: DTypes = field(default_factory=dict)
    sep: Annotated[str, checked_by(_check_separator)] | None = None
    header: Annotated[bool | str, checked_by(_check_header)] = INFER
    quote: Annotated[str, checked_by(_check_quote)] = INFER
    null_values: Annotated[dict[str, Words], by_column] | Words | None = None
    part_size: Size | None = None
    storage_options: StorageOptions = field(default=None, repr=False)
    encoding: Annotated[str, checked_by(_check_encoding)] | None = None
    decimal: Annotated[str, one_of(".", ",")] | None = None
    skip_rows: Count | None = None
    skip_spaces: bool | None = None
    keep_empty_rows: bool | None = None
    require: str | None = None
    on_bad_rows: Annotated[str, one_of("error", "quarantine")] = "error"
    max_bad_share: Share = 0.01
    time_format: Annotated[dict[str, TimeFormat], by_column] = field(default_factory=dict)
    thousands: Annotated[str, one_of(",", ".", " ", "'", "_")] | None = None
    comment: Annotated[str, checked_by(_check_mark)] | None = None
    escape: Annotated[str, checked_by(_check_mark)] | None = None
    skip_footer: Count | None = None
    ragged: bool = False
    filter: Annotated[str, checked_by(_check_filter)] | None = None
    version: Count | None = None
    catalog: str | dict[str, Any] | None = field(default=None, repr=False)  # its properties may hold credentials

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "dtypes", dict.fromkeys(self.time_format, TIMESTAMP) | self.dtypes)

    @property
    def quote_mark(self) -> str:
        """The quote character in effect, which is empty if there is none."""
        return '"' if self.quote == INFER else self.quote

    @classmethod
    def from_mapping(cls, given: object, owner: str) -> Self:
        if isinstance(given, Mapping):
            given = {ALIASES.get(key, key): value for key, value in given.items()}
            given = {key: value for key, value in given.items() if value is not None or key in ("header", "quote")}
        return super().from_mapping(given, owner)

    def check(self) -> None:
        if self.names is not None and not self.names:
            raise OptionError("names is empty. Name every column, or leave the option out.", ("names",))
        if self.ragged and not (self.names and self.sep):
            raise OptionError(
                "ragged needs `sep`, and `names`, whose last is the list of the other fields.", ("ragged",)
            )
        if name := repeated(self.names or ()):
            raise OptionError(f"names has '{name}' twice.", ("names",))
        if repeated(filter(None, [self.sep, self.quote_mark, self.comment, self.escape])):
            raise OptionError("sep, quote, comment and escape must differ.", ("sep",))
        if self.decimal and self.decimal == self.thousands:
            raise OptionError("decimal and thousands must differ.", ("thousands",))
        for name in self.time_format:
            dtype = self.dtypes.get(name, TIMESTAMP)
            if not is_time(dtype):
                raise OptionError(f"{name} has a time_format, but is declared {dtype}.", ("time_format", name))

    def respelt(self, spelling: Callable[[str], str]) -> Self:
        """Give these options with each column's name replaced by `spelling(name)`."""
        nulls = self.null_values
        own = {spelling(name): words for name, words in nulls.items()} if isinstance(nulls, dict) else nulls
        dtypes = {spelling(name): dtype for name, dtype in self.dtypes.items()}
        patterns = {spelling(name): pattern for name, pattern in self.time_format.items()}
        return replace(self, dtypes=dtypes, null_values=own, time_format=patterns)

    def without_column(self, column: str) -> Self:
        """Give these options with no type declared for this column."""
        dtypes = {name: dtype for name, dtype in self.dtypes.items() if name != column}
        patterns = {name: pattern for name, pattern in self.time_format.items() if name != column}
        return replace(self, dtypes=dtypes, time_format=patterns)

    def identity(self) -> dict[str, Any]:
        """Give the options that a job's id covers: those that differ from their defaults, without credentials."""
        values = asdict(replace(self, storage_options=None, catalog=None, quote=self.quote_mark))
        unset = {option.name for option in fields(self) if values[option.name] in (option.default, {})}
        return {name: value for name, value in values.items() if name not in unset}

    def nulls_of(self, column: str) -> tuple[str, ...] | None:
        """Give the words that mean null in this column, or None if the defaults hold."""
        return self.null_values.get(column) if isinstance(self.null_values, dict) else self.null_values
