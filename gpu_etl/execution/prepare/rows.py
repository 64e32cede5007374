"""The rows that a step works on, and the few things that it does to them. Each is a plan that the executor runs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import pyarrow as pa

from gpu_etl.core.dtypes import in_memory
from gpu_etl.core.names import internal_name
from gpu_etl.core.schema import ColumnSchema, Schema
from gpu_etl.engines.arrow_types import arrow_type
from gpu_etl.engines.base import Column, Compute, Engine, Frame
from gpu_etl.engines.host import OnHost
from gpu_etl.engines.keyed.events import EventFunction
from gpu_etl.engines.portable import is_true, marked_rows
from gpu_etl.execution import passes
from gpu_etl.execution.checkpoints import digest_of
from gpu_etl.execution.context import Execution
from gpu_etl.execution.derived import DerivedSource
from gpu_etl.execution.executor import prepare
from gpu_etl.execution.nodes.columns import ROW_BITS, Numbered, WithColumns, WithConstants
from gpu_etl.execution.nodes.stored import copy_partitions
from gpu_etl.execution.runner import Runner
from gpu_etl.ops.graph import Node
from gpu_etl.ops.row_work import OverEvents, Selecting
from gpu_etl.plan.binding import Plan
from gpu_etl.plan.columns import Bound
from gpu_etl.plan.expressions import Call, Expression, Read
from gpu_etl.plan.projection import Projection
from gpu_etl.plan.stages import GROUP_KEY, Product, Stage
from gpu_etl.plan.view import EventSource, View
from gpu_etl.sources.partition import Partition, ReadType
from gpu_etl.sources.source import Source

ROW_KEY = Read(internal_name("row key"), ReadType("int64", "stored"), "the rows' numbers")


class GivenPartitions(DerivedSource):
    """Partitions that a runner has found already. They have the columns of `whole`, and the `added` ones."""

    def __init__(
        self,
        whole: Source,
        partitions: Sequence[Partition],
        runner: Runner,
        added: Sequence[ColumnSchema] = (),
        timeline: Source | None = None,
    ) -> None:
        super().__init__(whole, digest_of(runner.path))
        self._given = list(partitions)
        self._schema = Schema([*whole.schema, *added])
        self._types = {name: whole.read_type(name) for name in whole.schema.column_names}
        self._types |= {column.name: ReadType(column.dtype, "stored") for column in added}
        self._timeline = timeline
        self.null_in_negatives = frozenset()
        self.partitions = self._given

    def derive(self, runner: Runner) -> list[Partition]:
        return self._given

    @property
    def schema(self) -> Schema:  # type: ignore[override]
        return self._schema

    @property
    def timeline(self) -> Source:
        return self._timeline or self

    def read_type(self, name: str) -> ReadType:
        return self._types[name]

    def spelling(self, name: str) -> str:
        return name if name in self._schema else super().spelling(name)

    def sample(self) -> None:
        """Give no first rows: the step has looked at those of its own source."""

    def check(self, names: Any) -> None:
        """Refuse nothing: the step has checked its columns."""


class Grouped(NamedTuple):
    """How rows are brought together and sorted. `members` are the key's columns by name, for messages."""

    members: Mapping[str, Expression]
    key: Expression
    order: Mapping[str, Expression]


class Windowed(NamedTuple):
    """A column that a function of events gives."""

    schema: ColumnSchema
    function: EventFunction
    argument: Expression


@dataclass(frozen=True)
class StepRows:
    """Some partitions, with a runner for the next work on them. Each method gives new ones, and changes nothing."""

    view: View  # whose source is a GivenPartitions
    runner: Runner
    label: str  # of the step
    given: View  # what the step was applied to, which knows the timeline and the other events
    match_rate: float | None = None  # of a join

    @classmethod
    def of(cls, view: View, partitions: Sequence[Partition], runner: Runner, label: str) -> "StepRows":
        """Start from a source's partitions. They are then their own timeline, and have no other events."""
        return cls(View(GivenPartitions(view.source, partitions, runner), view.name), runner, label, view)

    @property
    def source(self) -> Source:
        return self.view.source

    @property
    def partitions(self) -> list[Partition]:
        return passes.partitions_of(self.view, self.runner)

    def read(self, name: str) -> Read:
        name = self.source.spelling(name)
        return Read(name, self.source.read_type(name))

    def column(self, name: str) -> Bound:
        """Give one of the columns, in the type that it has in memory."""
        read = self.read(name)
        return Bound(replace(self.source.schema[read.name], dtype=in_memory(read.type.dtype)), read)

    def sort_key(self, name: str) -> Expression:
        """Give the expression that rows are sorted by, to be in the order of a column."""
        read = self.read(name)
        if read.type.dtype != "string":
            return read
        return Call(read, OnHost("the order of text", self.source.text_order(read.name, read.type)))

    def count(self, what: str) -> int:
        """Count the rows, which takes a pass unless that is known. `what` tells the pass from the step's others."""
        return sum(own.rows or 0 for own in passes.measure(self.view, self.runner.within("count", what), {}))

    def with_partitions(self, partitions: Sequence[Partition], added: Sequence[ColumnSchema] = ()) -> "StepRows":
        """Give the rows of other partitions, which have the same columns and the `added` ones."""
        source = GivenPartitions(self.source, partitions, self.runner, added)
        return replace(self, view=View(source, self.view.name), runner=self.runner.within("then"))

    def among(
        self, timeline: Source | None, before: Sequence[EventSource], after: Sequence[EventSource] = ()
    ) -> "StepRows":
        """Give the same rows with these events. With no `timeline`, they are their own."""
        source = GivenPartitions(self.source, self.partitions, self.runner, timeline=timeline)
        return replace(self, view=View(source, self.view.name, events_before=tuple(before), events_after=tuple(after)))

    def add(self, columns: Sequence[Bound], stages: Sequence[Stage] = ()) -> "StepRows":
        """Run any stages, and add these columns. One that has the name of an old column takes its place."""
        projection = Projection({column.schema.name: column.expression for column in columns}, stages)
        lowered, partitions = prepare(projection, self.view, self.runner.within("plan"))
        added = [WithColumns.around(partition, lowered) for partition in partitions]
        return self.with_partitions(added, [column.schema for column in columns])

    def with_constants(self, columns: Sequence[ColumnSchema], value: object) -> "StepRows":
        """Add columns that have one value in every row."""
        constants = {column.name: pa.scalar(value).cast(arrow_type(column.dtype)) for column in columns}
        return self.with_partitions(
            [WithConstants.around(partition, constants) for partition in self.partitions], columns
        )

    def apply(self, graph: Node) -> "StepRows":
        """Run a graph that needs no fit, and add the columns that it does more with than pass on."""
        plan = Plan(graph, self.view.given(), {}, {})
        return self.add([own for own in plan.outputs.values() if not isinstance(own.expression, Read)], plan.stages)

    def selecting(self, inputs: Mapping[str, Expression], choose: Callable[[Engine, Frame], Frame]) -> Stage:
        """Make a stage that drops or repeats rows, as `Selecting` describes."""
        return Stage(Selecting(self.label, tuple(inputs), choose), inputs, ())

    def result_of(self, stage: Stage, gives: str, dtype: str) -> Read:
        """Give the expression that reads one of the further results of a `selecting` stage."""
        name = internal_name(f"{self.label} {gives}")
        stage.products[name] = Product(gives, next(iter(stage.inputs.values())))
        return Read(name, ReadType(dtype, "stored"), self.label)

    def keeping(self, condition: Expression) -> Stage:
        """Make the stage that keeps the rows in which a condition is true."""
        return self.selecting({"condition": condition}, _choose_true_rows)

    def keep(self, condition: Expression) -> "StepRows":
        return self.add([], [self.keeping(condition)])

    def over_events(self, kind: type[OverEvents], grouped: Grouped, columns: Sequence[Windowed]) -> "StepRows":
        """Add columns that functions of each key's events give. A row whose key is null gets nulls."""
        work = kind(self.label, (*grouped.members, *grouped.order), len(grouped.members), goes_by_order=False)
        stage = Stage(work, {**grouped.members, **grouped.order, GROUP_KEY: grouped.key}, ())
        results = []
        for schema, function, argument in columns:
            name = internal_name(f"{self.label} {schema.name}")
            stage.products[name] = Product(function, argument)
            results.append(Bound(schema, Read(name, ReadType(in_memory(schema.dtype), "stored"), self.label)))
        return self.add(results, [stage])

    def with_random_words(self, seed: int) -> tuple["StepRows", Expression]:
        """Give each row a random int64, which follows from the seed, the row's key and the choices that led to it."""
        self.count("row keys")
        numbered = [
            Numbered.around(own, [ROW_KEY.name], (own.file_index << ROW_BITS) + (own.first_row or 0))
            for own in self.partitions
        ]
        assert isinstance(self.source, DerivedSource)
        salt = int(digest_of((*self.source.choices, self.label))[:16], 16)
        rows = self.with_partitions(numbered, [ColumnSchema(ROW_KEY.name, "int64")])
        return rows, Call(ROW_KEY, _RandomWords(seed ^ salt))

    def copy(self, names: Sequence[str]) -> "StepRows":
        """Copy these columns alone, for work that reads them again and again."""
        execution = Execution(self.view, self.runner.within("copy"))
        columns = {read.name: read.type for read in map(self.read, names)}
        copies = self.with_partitions(copy_partitions(self.partitions, columns, self.label, execution))
        return replace(copies, runner=self.runner.within("copies"))


def _choose_true_rows(engine: Engine, frame: Frame) -> Frame:
    return {"rows": marked_rows(engine, is_true(engine, frame["condition"]))}


@dataclass(frozen=True)
class _RandomWords:
    seed: int

    def __call__(self, engine: Engine, row_keys: Column) -> Column:
        return engine.from_words(engine.seeded_words(self.seed, row_keys).view("int64"), "int64")


def call(function: Compute, first: Expression, *others: Expression) -> Call:
    """Apply a function to its arguments in turn."""
    return Call(first, function, others)
