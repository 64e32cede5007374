"""Tracing rows back through splits, steps and filters, to their offsets among the rows that they were taken from."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from gpu_etl.core.diagnostics import Diagnostics
from gpu_etl.engines import host_engine
from gpu_etl.execution import passes
from gpu_etl.execution.derived import ORIGINAL_ROW, DerivedSource, traceable
from gpu_etl.execution.nodes.columns import Numbered
from gpu_etl.execution.nodes.filter import filtered
from gpu_etl.execution.nodes.wrapper import Wrapper
from gpu_etl.execution.runner import Runner
from gpu_etl.ops.row_work import Selecting
from gpu_etl.plan.expressions import Expression
from gpu_etl.plan.lookups import stages_for_few_rows
from gpu_etl.plan.stages import Stage, source_reads
from gpu_etl.plan.view import View
from gpu_etl.sources.partition import Partition, ReadType
from gpu_etl.sources.source import Source


@dataclass(frozen=True)
class Selection:
    """The rows of a view's source that pass some filters."""

    view: View
    filters: tuple[Stage, ...]

    def can_compute(self, expressions: Iterable[Expression]) -> bool:
        """Tell whether the filters and these expressions need nothing that only a pass over all the rows gives."""
        return all(name in self.view.source.schema for name in source_reads(self.filters, expressions))

    def partitions(self, runner: Runner) -> list[Partition]:
        """Give a partition, with its rows counted, for each of the source's."""
        kept = [self._filter(partition, runner) for partition in self._unfiltered(runner)]
        return passes.counted(kept, runner.within("filtered"), self.view.name)

    def offsets_among(self, larger: "Selection", runner: Runner) -> list["Offsets"]:
        """For each partition, say where its rows lie in a selection that contains them."""
        pairs = zip(traceable(larger.view.source, larger._unfiltered(runner)), larger.partitions(runner), strict=True)
        theirs = {_original_number(unfiltered): (unfiltered, kept.first_row or 0) for unfiltered, kept in pairs}
        offsets = []
        for own in traceable(self.view.source, self._unfiltered(runner.within("own"))):
            other, first_row = theirs[_original_number(own)]
            offsets.append(Offsets(self._filter(own, runner), larger._filter(other, runner), first_row))
        return offsets

    def _filter(self, partition: Partition, runner: Runner) -> Partition:
        """Apply the filters. No exchange runs here, so a join reads through a table that does not fit."""
        return filtered(partition, stages_for_few_rows(self.filters, runner.resources.table_budget))

    def _unfiltered(self, runner: Runner) -> list[Partition]:
        return passes.measure(self.view, runner, {})


@dataclass(frozen=True)
class Offsets:
    """Where the rows of one partition lie among those of a larger one, which starts at `first_row` of its file."""

    own: Partition
    larger: Partition
    first_row: int

    def read(self) -> np.ndarray:
        """Give each row's number in the larger partition."""
        own = _row_numbers(self.own)
        larger = _row_numbers(self.larger)
        # A join on a repeated key copies a row, and each copy has a place of its own.
        copy = np.arange(len(own)) - np.searchsorted(own, own)
        return np.minimum(np.searchsorted(larger, own) + copy, np.searchsorted(larger, own, "right") - 1)


def selection_at(stage: Stage, view: View, runner: Runner) -> Selection | None:
    """Describe the rows that reach a stage, or give None if they cannot be traced to rows of the source."""
    filters = tuple(earlier for earlier in stage.before if earlier.changes_rows)
    if not all(isinstance(earlier.work, Selecting) for earlier in filters):
        return None
    # A Dask frame need not give its rows in the same order twice.
    if any(partition.dependency is not None for partition in passes.partitions_of(view, runner)):
        return None
    selection = Selection(view, filters)
    return selection if selection.can_compute(()) else None


def ancestors(selection: Selection, inherited: Sequence[Stage]) -> Iterator[Selection]:
    """Give the selections that contain this one: before a split, or before other workflows' `inherited` filters."""
    undoable = [stage for stage in selection.filters if stage in inherited]
    own = [stage for stage in selection.filters if stage not in inherited]
    for view in [selection.view, *_containing_views(selection.view)]:
        for count in range(len(undoable), -1, -1):
            kept = undoable[:count]
            undone = undoable[count:]
            # Once a filter has dropped some copies of a row, the others cannot be told apart.
            if undone and any(stage.products for stage in kept):
                continue
            if view is not selection.view or undone:
                yield Selection(view, (*kept, *own))


def siblings(selection: Selection) -> Iterator[Selection]:
    """Give the other parts of each split that led to this selection, which share no row with it."""
    source = selection.view.source
    while isinstance(source, DerivedSource) and source.has_lineage:
        for view in source.disjoint_views():
            yield from (Selection(View(own, view.name), selection.filters) for own in _with_prepared(view.source))
        source = source.whole


def _with_prepared(source: Source) -> Iterator[Source]:
    """Give a source, and those that steps have made from it and some pass has read."""
    yield source
    if isinstance(source, DerivedSource):
        for own in sorted(source.prepared, key=lambda child: repr(child.identity)):
            if own.partitioned_for is not None:
                yield from _with_prepared(own)


def _containing_views(view: View) -> Iterator[View]:
    source = view.source
    while isinstance(source, DerivedSource) and (views := source.containing_views()):
        yield from views
        source = source.whole


def _original_number(partition: Partition) -> int:
    """Identify the partition that was first read, which this one's rows come from."""
    while not (isinstance(partition, Numbered) and ORIGINAL_ROW in partition.names):
        assert isinstance(partition, Wrapper)
        partition = partition.wrapped
    return partition.first


def _row_numbers(partition: Partition) -> np.ndarray:
    batches = partition.batches(host_engine(), {ORIGINAL_ROW: ReadType("int64", "stored")}, Diagnostics())
    return np.concatenate([np.zeros(0, np.int64), *(frame[ORIGINAL_ROW].to_numpy() for frame, _ in batches)])
