"""The steps that work on one batch at a time: filter, explode, sample, and adding a constant column."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from typing import Annotated, Any

from pydantic import Field

from gpu_etl.core.dtypes import in_memory, is_supported
from gpu_etl.core.errors import RowFault
from gpu_etl.core.names import repeated
from gpu_etl.core.schema import ColumnSchema, Tags
from gpu_etl.core.validation import Names, Seed
from gpu_etl.engines.base import Column, Engine, Frame, Integers
from gpu_etl.engines.formulas.evaluation import Formula
from gpu_etl.engines.formulas.syntax import columns_in
from gpu_etl.engines.portable import (
    filled_like,
    first_marked,
    is_true,
    running_totals,
    take_rows,
)
from gpu_etl.execution.prepare.rows import StepRows, call
from gpu_etl.execution.prepare.step import Step
from gpu_etl.ops.graph import Node
from gpu_etl.ops.rows import Filter, require_condition
from gpu_etl.plan.binding import Plan
from gpu_etl.plan.columns import Bound
from gpu_etl.plan.view import View
from gpu_etl.sources.source import Source

_FORM_TAGS = frozenset([Tags.LIST, Tags.SEQUENCE, Tags.EMBEDDING])


@dataclass(frozen=True)
class FilterRows(Step):
    """Keep the rows for which an expression holds. Null does not pass."""

    name = "filter"

    expression: str | Callable[[Any], Any]

    def _graph(self, source: Source) -> Node:
        if callable(self.expression):
            names = [column.name for column in source.schema if is_supported(column.dtype)]
        else:
            names = list(columns_in(self.expression))
            self.find(source, "expression", names, lists=None)
        return Node("columns", (), tuple((name,) for name in names)) >> Filter(self.expression)

    def changes(self, source: Source) -> list[ColumnSchema]:
        Plan(self._graph(source), View(source).given(), {}, {})
        return []

    def run(self, rows: StepRows) -> StepRows:
        return rows.apply(self._graph(rows.source))


@dataclass(frozen=True)
class Explode(Step):
    """Give a row for each element of some lists, which have to be equally long."""

    name = "explode"
    keeps_values = False

    columns: Names
    _: KW_ONLY
    position: str | None = None
    keep_empty: bool = False

    def check(self) -> None:
        if not self.columns or repeated(self.columns):
            raise self.error("columns", "name one or more columns, each of them once.")

    @property
    def keeps_order(self) -> bool:
        return False

    def for_events(self) -> Step:
        return self

    def copied_columns(self, source: Source) -> frozenset[str]:
        return frozenset(source.schema.column_names) - {source.spelling(name) for name in self.columns}

    def changes(self, source: Source) -> list[ColumnSchema]:
        lists = self.find(source, "columns", self.columns, lists=True)
        changed = [
            replace(own, is_list=False, tags=own.tags - _FORM_TAGS, properties=_without_lengths(own)) for own in lists
        ]
        if self.position:
            self.refuse_taken(source, "position", self.position)
            changed.append(ColumnSchema(self.position, "int64"))
        return changed

    def run(self, rows: StepRows) -> StepRows:
        changed = self.changes(rows.source)
        names = [column.name for column in changed[: len(self.columns)]]
        stage = rows.selecting({name: rows.read(name) for name in names}, partial(_explode, self.keep_empty))
        results = [*(f"element {place}" for place in range(len(names))), "position"]
        pairs = zip(changed, results, strict=False)
        return rows.add(
            [Bound(own, rows.result_of(stage, gives, in_memory(own.dtype))) for own, gives in pairs], [stage]
        )


def _without_lengths(column: ColumnSchema) -> dict[str, Any]:
    return {name: value for name, value in column.properties.items() if name != "value_count"}


def _lengths(engine: Engine, lists: Column) -> Integers:
    """Give the length of each list, with 0 for a null one."""
    edges: Integers = engine.unlisted(lists)[1]
    return engine.arrays.where(engine.validity(lists), edges[1:] - edges[:-1], 0)


def _explode(keeps_empty: bool, engine: Engine, frame: Frame) -> Frame:
    """Give the row, the position and the elements of each new row. Raises RowFault at lists of different lengths."""
    xp = engine.arrays
    first, *others = frame
    lengths = _lengths(engine, frame[first])
    for name in others:
        own = _lengths(engine, frame[name])
        row = first_marked(engine, own != lengths)
        if row is not None:
            before = f"explode finds {int(lengths[row]):,} elements in {first} and {int(own[row]):,} in {name}"
            raise RowFault(row, before, ".\nLists that are exploded together have to be equally long.")

    edges = running_totals(engine, xp.maximum(lengths, 1) if keeps_empty else lengths)
    rows = engine.list_rows(edges)
    positions = xp.arange(len(rows), dtype="int64") - edges[rows]
    has_element = lengths[rows] > 0
    results = {"rows": engine.from_words(rows, "int64"), "position": engine.from_words(positions, "int64", has_element)}
    for place, lists in enumerate(frame.values()):
        elements, starts = engine.unlisted(lists)
        assert starts is not None
        # A null goes after the elements, for the rows that have none.
        pool = engine.concat([elements, filled_like(engine, elements, None, 1)])
        results[f"element {place}"] = take_rows(
            engine, pool, xp.where(has_element, starts[rows] + positions, len(elements))
        )
    return results


@dataclass(frozen=True)
class Constant(Step):
    """Add a column that is 1 in every row.

    The rows that a sample or negatives do not apply to get their weight or their label from it.
    """

    name = "constant"

    column: str
    dtype: str
    tag: str

    @property
    def keeps_rows(self) -> bool:
        return True

    @property
    def schema(self) -> ColumnSchema:
        return ColumnSchema(self.column, self.dtype, tags=frozenset([self.tag]))

    def changes(self, source: Source) -> list[ColumnSchema]:
        return [] if source.spelling(self.column) in source.schema else [self.schema]

    def for_events(self) -> Step:
        return self

    def run(self, rows: StepRows) -> StepRows:
        return rows.with_constants(self.changes(rows.source), 1)


@dataclass(frozen=True)
class Sample(Step):
    """Keep a share of the rows that match `where`, and all the others."""

    name = "sample"
    is_seeded = True

    fraction: Annotated[float, Field(gt=0, le=1)]
    _: KW_ONLY
    where: str | None = None
    weight: str | None = None
    seed: Seed = 0

    def changes(self, source: Source) -> list[ColumnSchema]:
        if self.where is not None:
            used = self.find(source, "where", columns_in(self.where), lists=None)
            as_named = [
                replace(own, name=name, dtype=in_memory(own.dtype))
                for own, name in zip(used, columns_in(self.where), strict=True)
            ]
            require_condition("sample's `where`", self.where, as_named)
        if self.weight:
            self.refuse_taken(source, "weight", self.weight)
        return self._weight_columns()

    def _weight_columns(self) -> list[ColumnSchema]:
        unsampled = self.for_other_parts()
        return [unsampled.schema] if unsampled else []

    def for_other_parts(self) -> Constant | None:
        return Constant(self.weight, "float64", Tags.WEIGHT) if self.weight else None

    def for_events(self) -> Step | None:
        return self.for_other_parts()

    def run(self, rows: StepRows) -> StepRows:
        rows, words = rows.with_random_words(self.seed)
        inputs = {"words": words}
        if self.where is not None:
            names = list(columns_in(self.where))
            inputs["matches"] = call(Formula(self.where, names, "sample's `where`", "error"), *map(rows.read, names))
        stage = rows.selecting(inputs, partial(_sample, self.fraction))
        return rows.add(
            [Bound(own, rows.result_of(stage, "weight", own.dtype)) for own in self._weight_columns()], [stage]
        )


def _sample(fraction: float, engine: Engine, frame: Frame) -> Frame:
    """Choose the rows to keep, and give their weights."""
    xp = engine.arrays
    draws = (engine.words(frame["words"]).view("uint64") >> 11).astype("float64") / 2.0**53  # from 0 to below 1
    matches = is_true(engine, frame["matches"]) if "matches" in frame else xp.full(len(draws), True, "bool")
    kept = xp.flatnonzero(~matches | (draws < fraction))
    weights = xp.where(matches[kept], 1 / fraction, 1.0)
    return {"rows": engine.from_words(kept, "int64"), "weight": engine.from_reals(weights)}
