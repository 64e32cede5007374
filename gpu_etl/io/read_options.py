"""The options of `Dataset`, which are also the `read:` keys of a workflow file."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Self

from gpu_etl.errors import OptionError, WorkflowError
from gpu_etl.names import repeated
from gpu_etl.validation import DTypes, Names, Options, Size, StorageOptions, Words, by_column, checked_by, one_of

_SEP_ALIASES = ("separator", "delimiter")


def _mark(value: Any) -> Any:
    mark = "\t" if value in ("tab", "\\t") else value
    if not (isinstance(mark, str) and len(mark) == 1 and mark.isascii()) or mark.isalnum() or mark in "\r\n-.":
        raise WorkflowError(f"expected one punctuation character, a space or 'tab', but got {value!r}.")
    return mark


def _header(value: Any) -> Any:
    """pandas' spellings work too: 0 is a header on the first line, and None is none."""
    if value is None or (value == 0 and value is not False):
        return value is not None
    if not isinstance(value, bool) and value != "infer":
        raise WorkflowError(f"expected true or false, but got {value!r}.")
    return value


@dataclass(frozen=True)
class ReadOptions(Options):
    format: Annotated[str, one_of("parquet", "csv", "tsv")] | None = None
    names: Names | None = None
    dtypes: DTypes = field(default_factory=dict)
    sep: Annotated[str, checked_by(_mark)] | None = None
    header: Annotated[bool | str, checked_by(_header)] = "infer"
    quote: Annotated[str, checked_by(lambda value: _mark(value) if value else "")] = '"'
    null_values: Annotated[dict[str, Words], by_column] | Words | None = None
    part_size: Size | None = None
    storage_options: StorageOptions = field(default=None, repr=False)

    @classmethod
    def from_mapping(cls, given: object, owner: str) -> Self:
        if isinstance(given, Mapping):
            given = {"sep" if key in _SEP_ALIASES else key: value for key, value in given.items()}
            given = {key: value for key, value in given.items() if value is not None or key in ("header", "quote")}
        return super().from_mapping(given, owner)

    def check(self) -> None:
        if self.names is not None and not self.names:
            raise OptionError("names is empty. Name every column, or leave the option out.", ("names",))
        if name := repeated(self.names or ()):
            raise OptionError(f"names has '{name}' twice.", ("names",))
        if self.sep == self.quote:
            raise OptionError("sep and quote must differ.", ("sep",))

    def nulls_of(self, column: str) -> tuple[str, ...] | None:
        return self.null_values.get(column) if isinstance(self.null_values, dict) else self.null_values
