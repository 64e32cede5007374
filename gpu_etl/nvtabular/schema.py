"""Schemas with Merlin's members and arguments."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from gpu_etl.core import schema as core
from gpu_etl.core.dtypes import parse_dtype
from gpu_etl.core.errors import WorkflowError
from gpu_etl.core.schema import Tags
from gpu_etl.ops.categorify import embedding_width

__all__ = ["ColumnSchema", "Schema", "Tags"]

UNKNOWN = "unknown"


class Domain(NamedTuple):
    min: int | None = None
    max: int | None = None
    name: str | None = None


class _DType(str):
    """A type's name, which also equals NumPy's type."""

    def __eq__(self, other: object) -> bool:
        try:
            return str.__eq__(self, other if isinstance(other, str) else parse_dtype(other))
        except WorkflowError:
            return False

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = str.__hash__

    @property
    def name(self) -> str:
        return str(self)

    @property
    def to_numpy(self) -> np.dtype[Any]:
        return np.dtype({"string": "O", "date": "M8[D]"}.get(self, self.replace("timestamp", "M8")))


class ColumnSchema(core.ColumnSchema):
    """A column with Merlin's members. Its `table_size` and the properties `domain` and `embedding_sizes` agree."""

    def __init__(
        self,
        name: str,
        tags: Iterable[str] | None = None,
        properties: Mapping[str, Any] | None = None,
        dtype: Any = None,
        is_list: bool | None = None,
        is_ragged: bool | None = None,
        *,
        table_size: int | None = None,
    ) -> None:
        own = dict(properties or {})
        plain = core.ColumnSchema(name, "", tags=frozenset()).with_tags(tags or ())
        if table_size is None and Tags.CATEGORICAL in plain.tags and own.get("domain", {}).get("max") is not None:
            table_size = int(own["domain"]["max"]) + 1
        if table_size is not None:
            own["domain"] = {"min": 0, "max": table_size - 1, "name": own.get("domain", {}).get("name", name)}
            own["embedding_sizes"] = {"cardinality": table_size, "dimension": embedding_width(table_size)}
        if dtype is None:
            dtype = UNKNOWN
        kind = _DType(dtype if isinstance(dtype, str) else parse_dtype(dtype))
        is_list = bool(is_list or is_ragged or own.get("value_count"))
        super().__init__(name, kind, tags=plain.tags, is_list=is_list, table_size=table_size, properties=own)

    @property
    def int_domain(self) -> Domain | None:
        return Domain(**self.properties["domain"]) if "domain" in self.properties and "int" in self.dtype else None

    @property
    def value_count(self) -> Domain | None:
        return Domain(**self.properties["value_count"]) if "value_count" in self.properties else None

    def with_name(self, name: str) -> "ColumnSchema":
        return replace(self, name=name)

    def with_properties(self, properties: Mapping[str, Any]) -> "ColumnSchema":
        return replace(self, properties={**self.properties, **properties})

    def with_dtype(self, dtype: Any, is_list: bool | None = None, is_ragged: bool | None = None) -> "ColumnSchema":
        return replace(self, dtype=parse_dtype(dtype), is_list=self.is_list if is_list is None else is_list)


def as_core(column: core.ColumnSchema) -> core.ColumnSchema:
    """Turn a column into gpu-etl's own class, without the properties that only repeat its table size."""
    derived = ("domain", "embedding_sizes") if column.table_size else ()
    properties = {name: value for name, value in column.properties.items() if name not in derived}
    return replace(core.ColumnSchema(**vars(column)), dtype=str(column.dtype), properties=properties)


def _as_merlin(given: Any) -> ColumnSchema:
    """Turn a name, or a column of either class, into a column with Merlin's members."""
    return ColumnSchema(given) if isinstance(given, str) else ColumnSchema(**vars(given))


class Schema(core.Schema):
    """A schema with Merlin's members."""

    def __init__(self, column_schemas: Iterable[Any] | Mapping[str, Any] | None = None) -> None:
        given = column_schemas.values() if isinstance(column_schemas, Mapping) else column_schemas
        super().__init__(map(_as_merlin, given or ()))

    @property
    def column_schemas(self) -> dict[str, core.ColumnSchema]:
        return {column.name: column for column in self}

    @property
    def first(self) -> core.ColumnSchema:
        if not len(self):
            raise WorkflowError("The schema has no columns.")
        return next(iter(self))

    def __getitem__(self, name: Any) -> Any:
        return self.select_by_name(name) if isinstance(name, list | tuple) else super().__getitem__(name)

    def __setitem__(self, name: str, column: core.ColumnSchema) -> None:
        self._columns[name] = _as_merlin(column)

    def get(self, name: str, default: Any = None) -> Any:
        return self._columns.get(name, default)

    def excluding_by_name(self, names: str | Iterable[str]) -> "Schema":
        gone = {names} if isinstance(names, str) else set(names)
        return Schema(column for column in self if column.name not in gone)

    def excluding_by_tag(self, tags: str | Iterable[str]) -> "Schema":
        return self - self.select_by_tag(tags)

    without = remove_col = excluding_by_name
    remove_by_tag = excluding_by_tag

    def __add__(self, other: core.Schema | None) -> "Schema":
        return Schema([*self, *(other or ())])

    def __sub__(self, other: core.Schema | None) -> "Schema":
        return self.excluding_by_name(column.name for column in other or ())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, core.Schema) and list(self) == list(Schema(other))

    def to_pandas(self) -> Any:
        import pandas as pd

        members = "name", "tags", "dtype", "is_list", "is_ragged", "properties"
        return pd.json_normalize([{member: getattr(column, member) for member in members} for column in self])
