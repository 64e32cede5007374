"""Columns, their types and their tags."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum, auto
from functools import lru_cache
from typing import Any

from markupsafe import Markup

from gpu_etl.core.errors import UnknownName
from gpu_etl.core.markup import table
from gpu_etl.core.names import suggest

MAX_SHOWN_COLUMNS = 200


class Tags(StrEnum):
    """What a column means to a model. Each tag equals its lower-case name, and any other string is a tag too.

    >>> Tags.TARGET == "target"
    True
    """

    CATEGORICAL = auto()
    CONTINUOUS = auto()
    LIST = auto()
    SEQUENCE = auto()
    TEXT = auto()
    TOKENIZED = auto()
    TIME = auto()
    EMBEDDING = auto()
    ID = auto()
    USER = auto()
    ITEM = auto()
    SESSION = auto()
    CONTEXT = auto()
    TARGET = auto()
    WEIGHT = auto()
    REGRESSION = auto()
    CLASSIFICATION = auto()
    BINARY = auto()
    MULTI_CLASS = auto()
    BINARY_CLASSIFICATION = auto()
    MULTI_CLASS_CLASSIFICATION = auto()
    USER_ID = auto()
    ITEM_ID = auto()
    SESSION_ID = auto()
    TEXT_TOKENIZED = auto()


LABEL_TAGS = {
    Tags.TARGET,
    Tags.REGRESSION,
    Tags.CLASSIFICATION,
    Tags.BINARY_CLASSIFICATION,
    Tags.MULTI_CLASS_CLASSIFICATION,
}
_COMPOUND = {Tags.USER_ID, Tags.ITEM_ID, Tags.SESSION_ID, Tags.TEXT_TOKENIZED}
_CLASHES = {
    "continuous": {"categorical", "id", "embedding"},
    "categorical": {"continuous", "embedding"},
    "id": {"continuous", "embedding"},
    "embedding": {"continuous", "categorical", "id"},
}


def _tag_set(tags: str | Iterable[str]) -> frozenset[str]:
    """Turn one tag or several into a set of plain tags."""
    return _split_compound_tags(frozenset([tags] if isinstance(tags, str) else tags))


@lru_cache(maxsize=1024)
def _split_compound_tags(tags: frozenset[str]) -> frozenset[str]:
    """Replace each tag such as `user_id` by its parts, `user` and `id`."""
    parts: list[str] = []
    for name in map(str, tags):
        parts += name.split("_") if name in _COMPOUND else [name]
    return frozenset(parts)


@dataclass(frozen=True)
class ColumnSchema:
    """One column. For a list column, `dtype` is the type of its elements.

    `table_size` is set on fitted ids: every id is below it, so it is the row count of the embedding table.

    >>> ColumnSchema("user", "int64").with_tags([Tags.USER_ID]).tags == {"user", "id"}
    True
    """

    name: str
    dtype: str
    tags: frozenset[str] = field(default=frozenset(), kw_only=True)
    is_list: bool = field(default=False, kw_only=True)
    table_size: int | None = field(default=None, kw_only=True)
    properties: Mapping[str, Any] = field(default_factory=dict, hash=False, kw_only=True)

    def __post_init__(self) -> None:
        object.__setattr__(self, "tags", _tag_set(self.tags))

    @property
    def is_ragged(self) -> bool:
        """Whether it holds lists that are not known to have one length."""
        lengths = self.properties.get("value_count") or {}
        return self.is_list and (not lengths.get("max") or lengths.get("min") != lengths["max"])

    def with_tags(self, tags: str | Iterable[str]) -> "ColumnSchema":
        """Give a copy with these tags added, and those that contradict them removed."""
        added = _tag_set(tags)
        evicted = {clash for tag in added for clash in _CLASHES.get(tag, ())}
        return replace(self, tags=self.tags - evicted | added)


class Schema:
    """Columns in order.

    >>> schema = Schema([ColumnSchema("C1", "int32", table_size=7), ColumnSchema("y", "int8", tags={"target"})])
    >>> schema.select_by_tag(Tags.TARGET).column_names, schema.table_sizes
    (['y'], {'C1': 7})
    """

    def __init__(self, columns: Iterable[ColumnSchema] = ()) -> None:
        self._columns = {column.name: column for column in columns}

    @property
    def column_names(self) -> list[str]:
        return list(self._columns)

    @property
    def table_sizes(self) -> dict[str, int]:
        """The embedding table size of each column of ids."""
        return {column.name: column.table_size for column in self if column.table_size is not None}

    def select_by_tag(self, tags: str | Iterable[str]) -> "Schema":
        """Select the columns that have any of these tags."""
        if isinstance(tags, str):
            tags = [tags]
        wanted = [_tag_set(tag) for tag in tags]
        return type(self)(column for column in self if any(parts <= column.tags for parts in wanted))

    def select_by_name(self, names: str | Iterable[str]) -> "Schema":
        """Select these columns, in the order given."""
        if isinstance(names, str):
            names = [names]
        return type(self)(self[name] for name in names)

    def __getitem__(self, name: str) -> ColumnSchema:
        if name not in self._columns:
            raise UnknownName(f"There is no column '{name}'. {suggest(str(name), self._columns)}")
        return self._columns[name]

    def __contains__(self, name: object) -> bool:
        return name in self._columns

    def __iter__(self) -> Iterator[ColumnSchema]:
        return iter(self._columns.values())

    def __len__(self) -> int:
        return len(self._columns)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Schema) and list(self) == list(other)

    def _repr_html_(self) -> str:
        return str(schema_table(self))

    def __repr__(self) -> str:
        return "Schema(" + ", ".join(f"{column.name}: {type_label(column)}" for column in self) + ")"


def described(columns: Iterable[ColumnSchema], others: Mapping[str, ColumnSchema]) -> list[ColumnSchema]:
    """Give each column the tags, properties and table size of its namesake in `others`. It keeps its own type."""
    return [replace(others.get(own.name, own), dtype=own.dtype, is_list=own.is_list) for own in columns]


def type_label(column: ColumnSchema) -> str:
    """Spell a column's type as messages show it, such as `list<int64>`."""
    return f"list<{column.dtype}>" if column.is_list else column.dtype


def schema_table(columns: Iterable[ColumnSchema]) -> Markup:
    """Show columns as an HTML table, for a notebook."""
    rows = []
    for column in columns:
        table_size = "" if column.table_size is None else f"{column.table_size:,}"
        rows.append((column.name, type_label(column), ", ".join(sorted(column.tags)), table_size))
    shown = rows[:MAX_SHOWN_COLUMNS]
    if len(rows) > len(shown):
        shown.append((f"and {len(rows) - len(shown):,} more", "", "", ""))
    return table(("column", "type", "tags", "table size"), shown)


def schema_to_json(schema: Iterable[ColumnSchema]) -> list[dict[str, Any]]:
    """Describe columns as manifests and saved workflows store them."""
    return [
        {
            "name": column.name,
            "dtype": column.dtype,
            "is_list": column.is_list,
            "tags": sorted(column.tags),
            "table_size": column.table_size,
            "properties": dict(column.properties),
        }
        for column in schema
    ]


def schema_from_json(columns: Iterable[Mapping[str, Any]]) -> Schema:
    return Schema(ColumnSchema(**column) for column in columns)
