"""Columns as a plan knows them."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from gpu_etl.core.dtypes import in_memory, is_supported
from gpu_etl.core.errors import DataError
from gpu_etl.core.schema import ColumnSchema, Schema, type_label
from gpu_etl.ops.convert import cast_steps
from gpu_etl.plan.expressions import Expression, Read, extend
from gpu_etl.plan.faults import PLAIN_CAST, Blame, Conversion
from gpu_etl.plan.stages import Rows, StatisticKey
from gpu_etl.sources.source import Source
from gpu_etl.stats.decoding import Decoder

ALL_ROWS = Rows()


class Origin(NamedTuple):
    """A column that values come from: one of the dataset's, or of the table that the node `table` joins."""

    name: str
    table: int | None = None


@dataclass(frozen=True)
class Bound:
    """A column: its schema, how it is computed, and the statistics and the dataset's columns that this takes."""

    schema: ColumnSchema
    expression: Expression
    needs: frozenset[StatisticKey] = frozenset()
    sources: frozenset[str] = frozenset()
    decoder: Decoder | None = None
    is_pending: bool = False  # some of those statistics are still to be fitted
    rows: Rows = ALL_ROWS  # set on a workflow's outputs, which all have the same
    # If it holds integers: the dataset's columns whose fractions would come through to it, if they had any.
    whole_sources: frozenset[str] = frozenset()
    origins: frozenset[Origin] = frozenset()
    is_padded: bool = False  # its lists hold padding among their values

    def cast(self, dtype: str, conversion: Conversion = PLAIN_CAST) -> "Bound":
        """Give the column in another type, by a cast that fails on any value that it would change."""
        current = replace(self.schema, dtype=in_memory(self.schema.dtype))
        schema, steps = cast_steps(current, dtype)
        if not steps:
            return self
        expression = extend(self.expression, current.dtype, steps, Blame(current.name, conversion=conversion))
        return replace(self, schema=schema, expression=expression)


Columns = dict[str, Bound]


@dataclass(frozen=True)
class Given:
    """What a workflow is applied to: the columns of `source`, after `level` other workflows."""

    columns: Columns
    source: Source | None = None
    level: int = 0
    absent: frozenset[str] = frozenset()  # columns that only stand in for what the fit saw
    # If any column is wider than it was in the fit: the types that each node was then given, by the node's number.
    fitted_dtypes: Mapping[int, Mapping[str, str]] = field(default_factory=dict)
    is_saved: bool = False  # they are a saved workflow's own inputs, and its functions are taken as they are

    def find(self, name: str) -> Bound | None:
        """Find the column with this name, or give None. A text file's header may spell the name otherwise."""
        if name in self.columns or not self.source or self.level:
            return self.columns.get(name)
        if "." in name:  # it may be a key of a map, which a source has no column for until one is asked for
            self.source.expect_names([name])
            if name in self.source.schema and name not in self.absent:
                return Bound(self.source.schema[name], Read(name, self.source.read_type(name)))
        found = self.columns.get(self.source.spelling(name))
        return found and replace(found, schema=replace(found.schema, name=name))

    @property
    def missing_hint(self) -> str:
        return self.source.missing_hint if self.source and not self.level else ""


def schema_of(columns: Columns) -> Schema:
    return Schema(column.schema for column in columns.values())


def rows_of(columns: Columns) -> Rows:
    """Give the rows that a workflow's columns have, which are the same for them all."""
    return next((column.rows for column in columns.values()), ALL_ROWS)


def usable(column: Bound) -> Bound:
    """Give a column in the type that it has in memory, or refuse one that cannot be read."""
    schema = column.schema
    if not is_supported(schema.dtype):
        if schema.dtype.startswith("map<"):
            raise DataError(f"Column {schema.name} is a map. Name the keys to read, as in {schema.name}.key.")
        raise DataError(
            f"Column {schema.name} is stored as {type_label(schema)}, which gpu-etl cannot read. "
            "Leave it out, or store it as a number, text, a time, or a list of one of those."
        )
    dtype = in_memory(schema.dtype)
    return column if dtype == schema.dtype else replace(column, schema=replace(schema, dtype=dtype))
