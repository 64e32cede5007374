"""The task that takes one range of keys through the windows and the aggregate above an exchange."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import pyarrow.compute as pc

from gpu_etl.core.diagnostics import Diagnostics
from gpu_etl.core.errors import DataError, RowFault
from gpu_etl.core.sizes import format_size
from gpu_etl.engines import engine_of, host_engine, moved
from gpu_etl.engines.base import Column, Engine, Frame, Integers, concat_frames, frame_rows, slice_frame, take_frame
from gpu_etl.engines.fallback import on_device_or_host
from gpu_etl.engines.keyed.aggregates import Aggregate
from gpu_etl.engines.keyed.events import EventFunction, EventRule, HeldEvents
from gpu_etl.engines.keyed.groups import Groups
from gpu_etl.engines.keyed.large_groups import aggregate_slices
from gpu_etl.engines.keyed.windows import InOrder, Sessions
from gpu_etl.engines.portable import inverted_order, rows_where, take_rows, value_at
from gpu_etl.execution.nodes.hot_events import EventStore, StoredEvents
from gpu_etl.execution.nodes.hot_keys import Overlap, SortedSlices, with_neighbours
from gpu_etl.execution.nodes.row_order import Segments, to_partitions
from gpu_etl.execution.nodes.stored import StoredRows, store_rows
from gpu_etl.execution.tasks import Context
from gpu_etl.plan import physical
from gpu_etl.plan.expressions import Evaluator, Expression, Read, reads
from gpu_etl.shuffle.blocks import MapOutput
from gpu_etl.shuffle.partitioning import ROW_ID
from gpu_etl.shuffle.reader import KeyRange
from gpu_etl.shuffle.writer import ShuffleWriter, SpillPolicy, Streams

HOT_RANGE = 2  # times the budget
RANGE_BITS = 40  # until all ranges are done, a session's number has that of its range above these bits


class SortedFunctions(NamedTuple):
    """What a task needs of a Window or an Aggregate."""

    sort_columns: tuple[str, ...]
    functions: Mapping[str, physical.GroupFunction]
    returned: Collection[str]  # the results of a window that go back to their rows
    is_aggregate: bool

    @classmethod
    def of(cls, node: physical.OverGroups) -> "SortedFunctions":
        return cls(node.sort_columns, node.functions, list(node.schema), isinstance(node, physical.Aggregate))

    @property
    def time(self) -> str:
        """The first column that the groups are sorted by, if there is one."""
        return self.sort_columns[0] if self.sort_columns else ""

    def event_rule(self, own: physical.GroupFunction) -> EventRule:
        """Say which rows are events for one of its functions of events."""
        return EventRule(own.is_event, self.time if own.goes_by_time else None)


class WayBack(NamedTuple):
    """How the results of windows get back to their rows."""

    segments: Segments
    wanted_ids: range | None  # the rows that get any, unless all do

    def mask(self, engine: Engine, ids: Column) -> Integers | None:
        """Mark the rows that get results, or give None if all do."""
        if self.wanted_ids is None:
            return None
        words = engine.words(ids)
        return (words >= self.wanted_ids.start) & (words < self.wanted_ids.stop)


@dataclass(frozen=True)
class RangeWork:
    """What the tasks of all ranges share."""

    label: str
    runs: Sequence[MapOutput]
    key: str
    key_members: Sequence[str]
    steps: Sequence[SortedFunctions]
    back: WayBack | None  # if results go back to their rows
    policy: SpillPolicy
    budget: int
    growth: int  # how many times their own size some rows take, with their results
    largest_group: int  # in bytes, of one that has to be held whole


class RangeResult(NamedTuple):
    streams: Streams  # the results of each window, by its place among the steps
    sessions: Mapping[str, int]  # how many each column of sessions has
    groups: StoredRows  # an aggregate's
    diagnostics: Diagnostics


@dataclass
class _Computed:
    """What an engine has computed from some rows. The task takes it in only once all of it is there."""

    returned: dict[int, Frame] = field(default_factory=dict)  # each window's results, by its place among the steps
    groups: Frame | None = None  # an aggregate's rows, on the host
    sessions: Counter[str] = field(default_factory=Counter)  # how many have begun, in each column of sessions
    diagnostics: Diagnostics = field(default_factory=Diagnostics)


def work_on_range(context: Context, work: RangeWork, number: int, key_range: KeyRange) -> RangeResult:
    """Take the range with this number through all the steps."""
    task = _RangeTask(context.engine, work, number)
    has_hot_key = key_range.nbytes * work.growth > HOT_RANGE * work.budget and work.policy.scratch is not None
    groups = store_rows(task.writer, task.run_with_hot_key(key_range) if has_hot_key else task.run_whole(key_range))
    context.channel.advance(task.rows, 1)
    return RangeResult(task.writer.finish(), dict(task.sessions), groups, task.diagnostics)


class _RangeTask:
    """Works on one range. Its `run` methods yield an aggregate's rows, and send windows' results to the writer."""

    def __init__(self, engine: Engine, work: RangeWork, number: int) -> None:
        self._engine = engine
        self._work = work
        self._number = number
        self._read_later = reads(own.argument for step in work.steps for own in step.functions.values())
        self.diagnostics = Diagnostics()
        streams = dict.fromkeys(range(len(work.steps)), to_partitions(work.back.segments.total)) if work.back else {}
        self.writer = ShuffleWriter(work.policy, streams, work.budget, engine, self.diagnostics)
        self.sessions: Counter[str] = Counter()
        self.rows = 0

    def run_whole(self, key_range: KeyRange) -> Iterator[Frame]:
        """Work on all the range's rows at once."""
        return self._run_groups([block for part in key_range.read(self._work.runs) for block in part.frames])

    def run_with_hot_key(self, key_range: KeyRange) -> Iterator[Frame]:
        """Work on the range's lowest key in slices, and then on the rest.

        Ranges are cut between keys, so one that is far too large has that many rows of its lowest key.
        """
        work = self._work
        hot_key = key_range.lowest[work.key][0]

        def rows_with(is_hot: bool) -> Iterator[Frame]:
            for part in key_range.read(work.runs):
                frame = concat_frames(host_engine(), part.frames)
                edge = pc.equal(frame[work.key], hot_key).true_count
                rows = np.arange(edge) if is_hot else np.arange(edge, frame_rows(frame))
                if len(rows):
                    yield take_frame(host_engine(), frame, rows)

        if reason := self._reason_to_hold_groups():
            if key_range.nbytes > work.largest_group:
                raise DataError(
                    f"{work.label} has to hold all the rows of {self._key_in_words(next(rows_with(True)), 0)} at once, "
                    f"{reason}. They take {format_size(key_range.nbytes)}, and a task has room for "
                    f"{format_size(work.largest_group)}.\nFilter that key out, or raise memory_limit."
                )
            yield from self.run_whole(key_range)
            return
        for stream, step in enumerate(work.steps):
            if step.is_aggregate:
                yield from self._aggregate_hot_key(step, partial(rows_with, True))
            else:
                self._window_hot_key(stream, step, self._sort(rows_with(True), step.sort_columns))
        yield from self._run_groups(list(rows_with(False)))

    def _reason_to_hold_groups(self) -> str | None:
        """Say why the steps cannot work on a group in slices, if they cannot."""
        functions = {name: own.function for step in self._work.steps for name, own in step.functions.items()}
        if any(function.label == "list" for function in functions.values()):
            return "to make a list of them"
        if not functions.keys().isdisjoint(self._read_later):
            return "since one of its steps takes another's results"
        return None

    def _compute(self, work: Callable[[Engine], _Computed]) -> Frame | None:
        """Do some work on the engine, or on the host if that has no room, and take it in. Gives an aggregate's rows."""
        computed = on_device_or_host(self._engine, self.diagnostics, work)
        self.sessions.update(computed.sessions)
        self.diagnostics.update(computed.diagnostics)
        for stream in list(computed.returned):
            self.writer.add(stream, computed.returned.pop(stream))
        return computed.groups

    def _sort(self, frames: Iterable[Frame], columns: Sequence[str]) -> SortedSlices:
        work = self._work
        slice_bytes = work.budget // (2 * work.growth)
        return SortedSlices(
            frames, columns, SpillPolicy(work.policy.scratch), slice_bytes, self._engine, self.diagnostics
        )

    def _window_hot_key(self, stream: int, step: SortedFunctions, slices: SortedSlices) -> None:
        """Apply a window to one key's slices. Each comes with the rows that its functions reach, and all the events."""
        functions = [step.functions[name] for name in step.returned]
        rules = {step.event_rule(own) for own in functions if isinstance(own.function, EventFunction)}
        reaches = [own.function.reach for own in functions if not isinstance(own.function, EventFunction)]
        before, after = np.max([(0, 0), *reaches], axis=0).tolist()
        arguments = reads(own.argument for own in functions)
        columns = list(
            {*arguments, *step.sort_columns, *(name for rule in rules for name in rule.columns), self._work.key}
        )

        policy = SpillPolicy(self._work.policy.scratch)
        stores = {rule: EventStore(slices.read(columns), rule, step.time, policy) for rule in rules}
        events_before = dict.fromkeys(rules, 0)
        for overlap in with_neighbours(slices.read([ROW_ID, *columns, *self._work.key_members]), before, after):
            self._compute(partial(self._window_slice, stream, step, overlap, stores, events_before))
            for rule, store in stores.items():
                events_before[rule] += store.count_among(slice_frame(overlap.frame, overlap.start, overlap.stop))
        self.rows += slices.rows

    def _window_slice(
        self,
        stream: int,
        step: SortedFunctions,
        overlap: Overlap,
        stores: Mapping[EventRule, EventStore],
        events_before: Mapping[EventRule, int],
        engine: Engine,
    ) -> _Computed:
        """Compute a window's results for the rows that are a slice's own."""
        back = self._work.back
        assert back is not None
        frame = moved(overlap.frame, engine)
        rows = slice_frame(frame, overlap.start, overlap.stop)
        events = {rule: StoredEvents(engine, store, rows, events_before[rule]) for rule, store in stores.items()}
        computed = _Computed()
        results = {ROW_ID: rows[ROW_ID]}
        for name in step.returned:
            own = step.functions[name]
            if isinstance(own.function, EventFunction):
                with self._naming_key(rows):
                    results[name] = own.function(events[step.event_rule(own)], _column_name(own.argument))
                continue
            column = own.function(Groups.single(engine, frame_rows(frame)), frame[_column_name(own.argument)])
            if isinstance(own.function, Sessions):
                # The row before the slice is in the last session that has been numbered.
                numbered = _count_sessions(engine, column[: overlap.start])
                computed.sessions[name] = _count_sessions(engine, column[: overlap.stop]) - numbered
                column = self._number_sessions(engine, name, column, numbered)
            results[name] = column[overlap.start : overlap.stop]
        wanted = back.mask(engine, results[ROW_ID])
        results = results if wanted is None else rows_where(engine, results, wanted)
        computed.returned[stream] = results | {ROW_ID: back.segments.renumber(engine, results[ROW_ID])}
        return computed

    def _aggregate_hot_key(self, step: SortedFunctions, read: Callable[[], Iterator[Frame]]) -> Iterator[Frame]:
        """Yield an aggregate's rows for one key, whose rows `read` gives as often as it is called."""
        slices = self._sort(read(), step.sort_columns)
        columns = {name: _column_name(own.argument) for name, own in step.functions.items()}
        self.rows += slices.rows
        if all(isinstance(own.function, InOrder) for own in step.functions.values()):
            for frame in slices.read(list(columns.values())):
                yield {name: frame[column] for name, column in columns.items()}
            return

        @cache
        def sorted_by(column: str) -> SortedSlices:
            return self._sort(({column: frame[column]} for frame in read()), [column])

        def aggregate(function: Aggregate, column: str, engine: Engine) -> Column:
            in_order = partial(slices.column, engine, column)
            result = aggregate_slices(engine, function, in_order, lambda: sorted_by(column).column(engine, column))
            return engine.to_arrow(result)

        results = {}
        for name, column in columns.items():
            work = partial(aggregate, step.functions[name].function, column)
            try:
                results[name] = on_device_or_host(self._engine, self.diagnostics, work)
            except RowFault as fault:
                raise fault.at(self._key_in_words(next(read()), 0)) from None
        yield results

    def _number_sessions(self, engine: Engine, name: str, sessions: Column, numbered: int = 0) -> Column:
        """Number sessions after those that this range has so far, which include the first `numbered` of them."""
        first = (self._number << RANGE_BITS) + self.sessions[name] - numbered
        return engine.from_words(engine.words(sessions) + first, "int64", engine.validity(sessions))

    def _run_groups(self, blocks: list[Frame]) -> Iterator[Frame]:
        """Take whole groups, which lie in these blocks, through all the steps. It empties the list."""
        if not blocks:
            return
        frame = concat_frames(host_engine(), blocks)
        blocks.clear()
        self.rows += frame_rows(frame)
        if groups := self._compute(partial(self._apply_steps, frame)):
            yield groups

    def _apply_steps(self, rows: Frame, engine: Engine) -> _Computed:
        """Sort whole groups once for each order that the steps have, and apply the steps."""
        frame = moved(rows, engine)
        computed = _Computed()
        sorts: dict[tuple[str, ...], Groups] = {}
        for stream, step in enumerate(self._work.steps):
            if step.sort_columns not in sorts:
                sort_columns = [frame[name] for name in step.sort_columns]
                sorts[step.sort_columns] = Groups(engine, frame[self._work.key], sort_columns)
            groups = sorts[step.sort_columns]
            wanted = self._wanted_rows(frame, groups)
            results = self._apply_functions(step, groups, frame, wanted, computed)
            if step.is_aggregate:
                computed.groups = moved(results, host_engine())
            elif self._work.back and step.returned:
                ids = take_rows(engine, frame[ROW_ID], groups.order if wanted is None else groups.order[wanted])
                returned = {name: results[name] for name in step.returned}
                computed.returned[stream] = returned | {ROW_ID: self._work.back.segments.renumber(engine, ids)}
        return computed

    def _wanted_rows(self, frame: Frame, groups: Groups) -> Integers | None:
        """Mark the sorted rows that get results, or give None if all do."""
        if self._work.back is None:
            return None
        mask = self._work.back.mask(groups.engine, frame[ROW_ID])
        return None if mask is None else mask[groups.order]

    def _apply_functions(
        self, step: SortedFunctions, groups: Groups, frame: Frame, wanted: Integers | None, computed: _Computed
    ) -> Frame:
        """Apply a step's functions for the wanted rows. A result that a later one reads is also added to the frame."""
        engine = groups.engine

        @cache
        def events_by(rule: EventRule) -> HeldEvents:
            mask = rule.mask(engine, frame)
            return HeldEvents(groups, frame, step.time, None if mask is None else mask[groups.order], wanted)

        results = {}
        for name, own in step.functions.items():
            argument = own.argument.name if isinstance(own.argument, Read) else f"argument of {name}"
            with self._naming_key(frame):
                frame |= Evaluator(engine, frame).frame({argument: own.argument}, computed.diagnostics)
            if isinstance(own.function, EventFunction):
                events = events_by(step.event_rule(own))
                with self._naming_key(frame, events.row_order):
                    results[name] = own.function(events, argument)
            else:
                with self._naming_key(frame, groups.order[groups.starts]):
                    results[name] = own.function(groups, frame[argument])
            if isinstance(own.function, Sessions):
                computed.sessions[name] = _count_sessions(engine, results[name])
                results[name] = self._number_sessions(engine, name, results[name])
            if wanted is not None and not isinstance(own.function, EventFunction):
                results[name] = take_rows(engine, results[name], engine.arrays.flatnonzero(wanted))
            if name in self._read_later:
                frame[name] = take_rows(engine, results[name], inverted_order(engine, groups.order))
        return results

    @contextmanager
    def _naming_key(self, frame: Frame, rows: Integers | None = None) -> Iterator[None]:
        """Turn a fault at a row of the frame, or at one of these `rows` of it, into an error that names the key."""
        try:
            yield
        except RowFault as fault:
            raise fault.at(self._key_in_words(frame, fault.row if rows is None else int(rows[fault.row]))) from None

    def _key_in_words(self, frame: Frame, row: int) -> str:
        members = [frame[name] for name in self._work.key_members]
        return "the key " + ", ".join(str(value_at(engine_of(member), member, row)) for member in members)


def _count_sessions(engine: Engine, sessions: Column) -> int:
    """Count the sessions in a column that numbers them from 0."""
    numbers = engine.words(sessions)[engine.validity(sessions)]
    return int(numbers[-1]) + 1 if len(numbers) else 0


def _column_name(argument: Expression) -> str:
    assert isinstance(argument, Read), "only a function of another's results has more to compute"
    return argument.name
