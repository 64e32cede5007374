"""The sources that steps read and give. They are lazy: a step's passes are made when its rows are first needed."""

from abc import abstractmethod
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import pyarrow as pa

from gpu_etl.core.diagnostics import Diagnostics
from gpu_etl.core.dtypes import HEX, in_memory, is_supported
from gpu_etl.core.errors import DataError, OptionError, WorkflowError
from gpu_etl.core.names import internal_name
from gpu_etl.core.schema import Schema
from gpu_etl.engines.arrow_types import arrow_type
from gpu_etl.engines.base import Column, Engine
from gpu_etl.engines.host.text_order import TextOrder
from gpu_etl.execution import match_rates, passes
from gpu_etl.execution.checkpoints import digest_of
from gpu_etl.execution.context import Execution
from gpu_etl.execution.derived import DerivedSource, traceable
from gpu_etl.execution.executor import prepare, with_restarts
from gpu_etl.execution.nodes.columns import WithColumns
from gpu_etl.execution.nodes.stored import copy_partitions
from gpu_etl.execution.nodes.wrapper import Wrapper
from gpu_etl.execution.prepare.rows import StepRows
from gpu_etl.execution.prepare.simple import FilterRows
from gpu_etl.execution.prepare.step import Step
from gpu_etl.execution.runner import Runner
from gpu_etl.plan.columns import Columns, rows_of, schema_of
from gpu_etl.plan.projection import Projection
from gpu_etl.plan.view import View
from gpu_etl.sources.partition import Batch, Partition, ReadType
from gpu_etl.sources.source import Source

_RETYPED = internal_name("retyped ")  # before the name of a column that is wanted in another type than a step reads


def prepared(view: View, step: Step, *, is_for_some_parts: bool = False) -> View:
    """Give the view of some rows after one more step. It raises at once if the step does not suit their columns."""
    given = without_workflows(view)
    return replace(given, source=PreparedSource(given, step, ends_timeline=step.is_seeded or is_for_some_parts))


def with_read_filter(view: View) -> View:
    """Apply the read option `filter` to the rows of a source that has just been opened."""
    expression = view.source.options.filter
    if expression is None:
        return view
    try:
        return prepared(view, FilterRows(expression))
    except WorkflowError as error:
        raise OptionError(str(error).replace("filter's `expression`", "filter"), ("filter",)) from None


def without_workflows(view: View) -> View:
    """Give a view whose source has the columns of this one's workflows. Its events go through those too."""
    if not view.transforms:
        return replace(view, source=as_source(view))
    every = (*view.events_before, *view.events_after)
    transformed = []
    for place, events in enumerate(every):
        alone = replace(view, source=events.source, events_before=every[:place], events_after=())
        transformed.append(replace(events, source=TransformedSource(alone)))
    before = tuple(transformed[: len(view.events_before)])
    after = tuple(transformed[len(before) :])
    return replace(view, source=TransformedSource(view), transforms=(), events_before=before, events_after=after)


def as_source(view: View) -> Source:
    """Give a view's rows as a source that has them in the same order each time."""
    return TransformedSource(view) if view.transforms or view.source.format == "dask" else view.source


class _ComputedSource(DerivedSource):
    """A source that computes some columns, and passes on the others of `whole`."""

    @property
    @abstractmethod
    def computed(self) -> Schema: ...

    def origin_of(self, name: str) -> Source | None:
        """Give the source that has a column's values under the same name, if any does."""
        return None if name in self.computed else self.whole

    def read_type(self, name: str) -> ReadType:
        if name not in self.computed:
            return self.whole.read_type(name)
        dtype = self.computed[name].dtype
        return ReadType(dtype, "declared" if dtype == HEX else "stored")

    def spelling(self, name: str) -> str:
        return name if name in self.computed else self.whole.spelling(name)

    def check(self, names: Iterable[str]) -> None:
        self.whole.check([name for name in names if name not in self.computed])

    def expect_names(self, names: Collection[str]) -> None:
        self.whole.expect_names([name for name in names if name not in self.computed])

    def use_as_key(self, name: str, read_as: ReadType) -> None:
        if origin := self.origin_of(name):
            origin.use_as_key(name, origin.read_type(name) if name in self.computed else read_as)

    def text_order(self, name: str, read_as: ReadType) -> TextOrder:
        origin = self.origin_of(name)
        if origin is None:
            return TextOrder(name)
        return origin.text_order(name, origin.read_type(name) if name in self.computed else read_as)

    def first_values(self, name: str) -> Column:
        origin = self.origin_of(name)
        column = self.schema[name]
        return origin.first_values(name) if origin else pa.array([], arrow_type(column.dtype, column.is_list))

    def sample(self) -> Partition | None:
        first = self.whole.sample()
        return first and _Uncomputed.around(first, self.computed.column_names)


class PreparedSource(_ComputedSource):
    """The rows of a view that has no workflows, after a step."""

    def __init__(self, view: View, step: Step, ends_timeline: bool) -> None:
        whole = view.source
        super().__init__(whole, step.identity)
        self.view = view
        self.step = step
        self.match_rate: float | None = None  # of a join, once it has run
        self._bound: tuple[list[Schema], Schema, Schema] | None = None
        self._is_timeline = whole.timeline is whole and not ends_timeline
        self._bind()
        self.null_in_negatives = step.null_in_negatives(whole)
        self.copied_columns = step.copied_columns(whole)
        if step.is_seeded:
            self.choices = (*self.choices, step.name)
        if not (self._is_timeline or step.keeps_order):
            self.order_problem = (
                f"{step.name} gives several rows one place in it. Put that step before any split, sample or negatives."
            )
        if isinstance(whole, DerivedSource):
            whole.prepared.add(self)

    def _bind(self) -> tuple[Schema, Schema]:
        """Give the columns that the step changes, and all the columns. They are found anew if a type has widened."""
        given = [source.schema for source in (self.whole, *self.step.tables)]
        if self._bound is None or any(now is not before for now, before in zip(given, self._bound[0], strict=True)):
            changed = Schema(self.step.changes(self.whole))
            self._bound = given, changed, Schema([*self.whole.schema, *changed])
        return self._bound[1:]

    @property
    def computed(self) -> Schema:
        return self._bind()[0]

    @property
    def schema(self) -> Schema:  # type: ignore[override]
        return self._bind()[1]

    @cached_property
    def timeline(self) -> Source:
        if self._is_timeline:
            return self
        step = self.step.for_events()
        events = self.whole.timeline
        return events if step is None else PreparedSource(View(events, self.view.name), step, ends_timeline=False)

    @property
    def row_choice(self) -> Hashable | None:
        return None if self.step.keeps_rows else self.step.identity

    def origin_of(self, name: str) -> Source | None:
        return self.step.origin_of(self.whole, name) if name in self.computed else self.whole

    def containing_views(self) -> Sequence[View]:
        return [self.view] if self.step.keeps_values else []

    def derive(self, runner: Runner) -> list[Partition]:
        own = runner.root.within("prepare", digest_of(self.identity))
        return passes.restarting(self.whole, own, self._run_step)

    def _run_step(self, runner: Runner) -> list[Partition]:
        self._bind()
        given = traceable(self.whole, passes.partitions_of(self.view, runner))
        types = {name: self.whole.read_type(name).dtype for name in self.whole.schema.column_names}
        rows = StepRows.of(self.view, [_Retyping.around(partition) for partition in given], runner, self.step.name)
        result = self.step.run(rows)
        self.match_rate = result.match_rate
        computed = {column.name: in_memory(column.dtype) for column in self.computed}
        return [_Typed.around(partition, computed, types) for partition in result.partitions]


class TransformedSource(_ComputedSource):
    """A view's rows, with the columns that its workflows give. Those of a Dask frame are copied."""

    has_lineage = False

    def __init__(self, view: View) -> None:
        super().__init__(view.source, id(self))
        self.format = "frame" if view.source.format == "dask" else view.source.format
        self._view = view
        self._rows = rows_of(view.columns())
        self._changes_rows = any(stage.changes_rows for stage in self._rows.stages)
        if self._changes_rows:
            self.order_problem = "a workflow has chosen the rows since they were split or sampled. Apply it first."
        if self.timeline is self:
            self.order_problem = None
        self._bound: tuple[Schema, Schema] | None = None

    @property
    def computed(self) -> Schema:
        if self._bound is None or self._bound[0] is not self.whole.schema:
            self._bound = self.whole.schema, schema_of(self._view.columns())
        return self._bound[1]

    @property
    def schema(self) -> Schema:  # type: ignore[override]
        return self.computed

    @cached_property
    def timeline(self) -> Source:
        events = self.whole.timeline
        if events is self.whole or self._rows.grouping or self.whole.format == "dask":
            return self
        return TransformedSource(replace(self._view, source=events))

    @property
    def row_choice(self) -> Hashable | None:
        return tuple(id(fitted.graph) for fitted in self._view.transforms) if self._changes_rows else None

    def spelling(self, name: str) -> str:
        return name

    def expect_names(self, names: Collection[str]) -> None:
        """Take no note: the workflows have said which of the source's columns they ask for."""

    def derive(self, runner: Runner) -> list[Partition]:
        return with_restarts(self._view, runner.root.within("transform", id(self)), self._transform)

    def _transform(self, view: View, runner: Runner) -> list[Partition]:
        projection = Projection.of(view, None, _readable)
        match_rates.check_matches(view, runner)
        lowered, given = prepare(projection, view, runner)
        partitions: list[Partition] = [WithColumns.around(partition, lowered) for partition in given]
        dtypes = {column.name: column.dtype for column in projection.schema}
        if any(partition.dependency is not None for partition in partitions):
            columns = {name: ReadType(dtype, "stored") for name, dtype in dtypes.items()}
            partitions = copy_partitions(partitions, columns, "A step", Execution(view, runner.within("copy")))
        return [_Typed.around(partition, dtypes, {}) for partition in partitions]


def _readable(columns: Columns) -> Columns:
    return {name: column for name, column in columns.items() if is_supported(column.schema.dtype)}


@dataclass
class _Typed(Wrapper):
    """The top of a step's work, which gives each column in the type that is wanted.

    A computed column is converted. Any other is read in that type, beside the one that the step may read it in.
    """

    computed: Mapping[str, str]
    read_by_step: Mapping[str, str]

    def batches(self, engine: Engine, columns: Mapping[str, ReadType], diagnostics: Diagnostics) -> Iterator[Batch]:
        names = {}
        read = {}
        for name, wanted in columns.items():
            is_retyped = name not in self.computed and self.read_by_step.get(name, wanted.dtype) != wanted.dtype
            names[name] = _RETYPED + name if is_retyped else name
            read[names[name]] = ReadType(self.computed[name], "stored") if name in self.computed else wanted
        start = 0
        for batch, rows in self.inner.batches(engine, read, diagnostics):
            frame = {name: batch[names[name]] for name in columns}
            for name in frame.keys() & self.computed.keys():
                frame[name] = self.convert(engine, frame[name], name, self.computed[name], columns[name], start)
            yield Batch(frame, rows)
            start += rows


@dataclass
class _Retyping(Wrapper):
    """The bottom of a step's work. A column that is wanted in two types is read twice."""

    def batches(self, engine: Engine, columns: Mapping[str, ReadType], diagnostics: Diagnostics) -> Iterator[Batch]:
        retyped = {name.removeprefix(_RETYPED): kind for name, kind in columns.items() if name.startswith(_RETYPED)}
        plain = {name: kind for name, kind in columns.items() if not name.startswith(_RETYPED)}
        twice = {name: kind for name, kind in retyped.items() if name in plain}
        second = self.inner.batches(engine, twice, Diagnostics()) if twice else None
        for frame, rows in self.inner.batches(engine, retyped | plain, diagnostics):
            other = frame | next(second).frame if second else frame
            yield Batch(frame | {_RETYPED + name: other[name] for name in retyped}, rows)


@dataclass
class _Uncomputed(Wrapper):
    """The first rows from before a step. They cannot stand for a column that it computes."""

    computed: Collection[str]

    def batches(self, engine: Engine, columns: Mapping[str, ReadType], diagnostics: Diagnostics) -> Iterator[Batch]:
        if not columns.keys().isdisjoint(self.computed):
            raise DataError("It takes a pass to compute these columns.")
        return self.inner.batches(engine, columns, diagnostics)
