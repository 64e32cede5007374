"""The Union node: adding the partitions of events from outside a view's rows."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import NamedTuple

import pyarrow as pa

from gpu_etl.core.diagnostics import Diagnostics
from gpu_etl.core.dtypes import in_memory
from gpu_etl.engines.base import Column, Engine
from gpu_etl.engines.portable import null_rows
from gpu_etl.execution import passes
from gpu_etl.execution.context import Execution
from gpu_etl.execution.nodes.columns import with_row_ids
from gpu_etl.execution.nodes.wrapper import Wrapper
from gpu_etl.execution.runner import Runner
from gpu_etl.plan import physical
from gpu_etl.plan.timeline import ONLY_ROWS, POSITION, SOURCE_NUMBER, Timeline
from gpu_etl.plan.view import View
from gpu_etl.sources.partition import Batch, Partition, ReadType
from gpu_etl.sources.source import Source

EVENTS_FILE = -1  # the file index of a partition of events, which keeps it out of the numbering of the rows' files
_LAST_POSITION = 2**63 - 1


class EventPartitions(NamedTuple):
    """The partitions of events that come before a view's own, and those that come after."""

    before: Sequence[Partition]
    after: Sequence[Partition]


NO_EVENTS = EventPartitions((), ())


def is_of_events(partition: Partition) -> bool:
    return partition.file_index == EVENTS_FILE


def events_among(partitions: Sequence[Partition]) -> EventPartitions:
    """Find the events at both ends of what a node has given."""
    before = list(takewhile(is_of_events, partitions))
    return EventPartitions(before, list(filter(is_of_events, partitions[len(before) :])))


def run_union(node: physical.Union, partitions: Sequence[Partition], execution: Execution) -> list[Partition]:
    """Put the view's partitions among those of the events: in the place of their timeline, or just before it."""
    timeline = node.timeline
    number = timeline.own if timeline.rows_are_events else ONLY_ROWS
    layout = _Layout({SOURCE_NUMBER.name: number}, _null_columns(timeline, timeline.rows, node.schema), {}, {})
    united: list[Partition] = []
    for place in range(len(timeline.sources)):
        if place == timeline.own:
            united += [_Conformed.around(partition, layout) for partition in partitions]
        if not (place == timeline.own and timeline.rows_are_events):
            united += event_partitions(timeline, place, node.schema, execution.runner)
    return united


def event_partitions(timeline: Timeline, number: int, wanted: Collection[str], runner: Runner) -> list[Partition]:
    """Give the partitions of one of a timeline's sources, which have the wanted columns as the view's rows do."""
    events = timeline.sources[number]
    source = events.source
    partitions = passes.settle(View(source, events.name), runner)
    constants = {SOURCE_NUMBER.name: number}
    if number == timeline.own:
        partitions = with_row_ids(partitions, [POSITION.name])
    else:  # their order among themselves is that of their partitions
        constants[POSITION.name] = -1 if number < timeline.own else _LAST_POSITION

    spellings = {name: source.spelling(name) for name in wanted if source.spelling(name) in source.schema}
    types = {name: source.read_type(spelt) for name, spelt in spellings.items()}
    declared = {name: kind for name, kind in types.items() if kind.origin == "declared"}
    layout = _Layout(constants, _null_columns(timeline, source, wanted), spellings, declared)
    kept = (partition for partition in partitions if partition.file_index not in events.skipped_files)
    return [replace(_Conformed.around(partition, layout), file_index=EVENTS_FILE) for partition in kept]


def _null_columns(timeline: Timeline, source: Source, wanted: Collection[str]) -> dict[str, bool]:
    """Name the wanted columns that a source lacks, each with whether it holds lists."""
    lists = timeline.list_columns
    lacking = (name for name in wanted if name != POSITION.name and source.spelling(name) not in source.schema)
    return {name: name in lists for name in lacking}


class _Layout(NamedTuple):
    """How one source's columns stand to those of the plan."""

    constants: Mapping[str, int]
    lacking: Mapping[str, bool]  # with whether each holds lists
    spellings: Mapping[str, str]
    declared: Mapping[str, ReadType]  # a column is read in the type that the user has given it, and then converted


@dataclass
class _Conformed(Wrapper):
    """Gives its columns under the plan's names and types, and nulls for those that its source lacks."""

    layout: _Layout

    def batches(self, engine: Engine, columns: Mapping[str, ReadType], diagnostics: Diagnostics) -> Iterator[Batch]:
        constants, lacking, spellings, declared = self.layout
        stored = (name for name in columns if name not in constants and name not in lacking)
        read = {spellings.get(name, name): declared.get(name, columns[name]) for name in stored}
        start = 0
        # What reading finds in events is reported by the passes that write them, if any do.
        for batch in self.inner.batches(engine, read, Diagnostics() if is_of_events(self) else diagnostics):
            frame = {name: self._column(engine, name, kind, batch, start) for name, kind in columns.items()}
            yield Batch(frame, batch.rows)
            start += batch.rows

    def _column(self, engine: Engine, name: str, wanted: ReadType, batch: Batch, start: int) -> Column:
        constants, lacking, spellings, declared = self.layout
        if name in constants:
            return engine.repeat(pa.scalar(constants[name], pa.int64()), batch.rows)
        if name in lacking:
            return null_rows(engine, in_memory(wanted.dtype), lacking[name], batch.rows)
        column = batch.frame[spellings.get(name, name)]
        if name in declared:
            return self.convert(engine, column, name, in_memory(declared[name].dtype), wanted, start)
        return column
