"""Operators that change the schema and no value."""

import json
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, ClassVar

from gpu_etl.core.errors import OptionError, WorkflowError
from gpu_etl.core.names import abbreviate, suggest
from gpu_etl.core.schema import Tags
from gpu_etl.core.validation import Count, Words
from gpu_etl.ops.base import Inputs, Operator, Output, Results, flatten, passed_on


@dataclass(frozen=True)
class AddMetadata(Operator):
    """Add tags and properties to columns.

    >>> import gpu_etl as ge, pyarrow as pa
    >>> workflow = ge.Workflow(["y"] >> AddMetadata(tags=[ge.Tags.TARGET])).fit(pa.table({"y": [0, 1]}))
    >>> workflow.output_schema["y"].tags
    frozenset({'target'})
    """

    tags: Words | None = None
    properties: dict[str, Any] | None = None

    def check(self) -> None:
        check_properties(self.properties)

    def outputs(self, inputs: Inputs, results: Results) -> list[Output]:
        return _add_metadata(inputs, self.tags or (), self.properties)


def check_properties(properties: object) -> None:
    """Refuse properties that a saved workflow could not hold."""
    try:
        json.dumps(properties, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise OptionError(f"properties must be plain JSON values, so that they can be saved: {error}.") from None


def _add_metadata(inputs: Inputs, tags: Sequence[str], properties: dict[str, Any] | None = None) -> list[Output]:
    """Pass the inputs on, with these tags and properties added."""
    tagged = [column.with_tags(tags) for column in flatten(inputs)]
    return passed_on(replace(column, properties={**column.properties, **(properties or {})}) for column in tagged)


@dataclass(frozen=True)
class AddTags(Operator):
    """Add tags to columns.

    >>> import gpu_etl as ge, pyarrow as pa
    >>> ge.Workflow(["y"] >> AddTags("target")).fit(pa.table({"y": [0]})).output_schema["y"].tags
    frozenset({'target'})
    """

    tags: Words | None = None

    def outputs(self, inputs: Inputs, results: Results) -> list[Output]:
        return _add_metadata(inputs, self.tags or ())


@dataclass(frozen=True)
class AddProperties(Operator):
    """Add properties to columns.

    >>> import gpu_etl as ge, pyarrow as pa
    >>> ge.Workflow(["t"] >> AddProperties({"unit": "s"})).fit(pa.table({"t": [0]})).output_schema["t"].properties
    {'unit': 's'}
    """

    properties: dict[str, Any] | None = None

    def check(self) -> None:
        check_properties(self.properties)

    def outputs(self, inputs: Inputs, results: Results) -> list[Output]:
        return _add_metadata(inputs, (), self.properties)


@dataclass(frozen=True)
class _TagAs(Operator):
    """The base of the operators that add one fixed tag, and any others that they are given."""

    tag: ClassVar[str]

    tags: Words | None = None

    def outputs(self, inputs: Inputs, results: Results) -> list[Output]:
        return _add_metadata(inputs, [self.tag, *(self.tags or ())])


class TagAsUserID(_TagAs):
    """Add the tags `user` and `id`."""

    tag = Tags.USER_ID


class TagAsItemID(_TagAs):
    """Add the tags `item` and `id`."""

    tag = Tags.ITEM_ID


class TagAsUserFeatures(_TagAs):
    """Add the tag `user`."""

    tag = Tags.USER


class TagAsItemFeatures(_TagAs):
    """Add the tag `item`."""

    tag = Tags.ITEM


@dataclass(frozen=True)
class DropLowCardinality(Operator):
    """Drop the columns of ids whose highest id is below `min_cardinality`: by default, those with under two values.

    >>> import gpu_etl as ge, pyarrow as pa
    >>> graph = ["a", "b"] >> ge.ops.Categorify() >> DropLowCardinality()
    >>> ge.Workflow(graph).fit(pa.table({"a": [1, 1], "b": [1, 2]})).output_schema.column_names
    ['b']
    """

    min_cardinality: Count = 4

    def outputs(self, inputs: Inputs, results: Results) -> list[Output]:
        return passed_on(c for c in flatten(inputs) if c.table_size is None or c.table_size > self.min_cardinality)


@dataclass(frozen=True)
class Rename(Operator):
    """Rename columns: by a function of the name, with a postfix, to one `name`, or by a mapping of `names`.

    >>> import gpu_etl as ge, pyarrow as pa
    >>> ge.Workflow(["a"] >> Rename(postfix="_raw")).transform(pa.table({"a": [1]})).column_names
    ['a_raw']
    """

    f: Callable[[str], str] | None = None
    postfix: str | None = None
    name: str | None = None
    _: KW_ONLY
    names: dict[str, str] | None = None

    def check(self) -> None:
        if sum(option is not None for option in (self.f, self.postfix, self.name, self.names)) != 1:
            raise OptionError("give exactly one of f, postfix, name and names.")

    def outputs(self, inputs: Inputs, results: Results) -> list[Output]:
        columns = {column.name: column for column in flatten(inputs)}
        if self.name is not None and len(columns) != 1:
            raise WorkflowError(f"Rename(name=...) takes one column, but got {abbreviate(columns)}. Use postfix.")
        for old in self.names or ():
            if old not in columns:
                raise WorkflowError(f"Rename has no column '{old}' to rename. {suggest(old, columns)}")
        return [Output(replace(column, name=self._new_name(old)), old) for old, column in columns.items()]

    def savable(self, names: Sequence[str]) -> Operator:
        return Rename(names={name: self._new_name(name) for name in names}) if self.f else self

    def _new_name(self, old: str) -> str:
        if self.postfix is not None:
            return old + self.postfix
        new: object = self.name
        if self.f:
            new = self.f(old)
        elif self.names is not None:
            new = self.names.get(old, old)
        if not isinstance(new, str) or not new:
            raise WorkflowError(f"Rename turns '{old}' into {new!r}, which is not a name.")
        return new
