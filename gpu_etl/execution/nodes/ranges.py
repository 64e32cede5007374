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
from gpu_etl.engines.base import Column, Engine, Frame, concat_frames, frame_rows, slice_frame, take_frame
from gpu_etl.engines.fallback import on_device_or_host
from gpu_etl.engines.keyed.aggregates import Aggregate
from gpu_etl.engines.keyed.groups import Groups
from gpu_etl.engines.keyed.large_groups import aggregate_slices
from gpu_etl.engines.keyed.windows import InOrder, Sessions
from gpu_etl.engines.portable import inverted_order, take_rows, value_at
from gpu_etl.execution.nodes.hot_keys import Overlap, SortedSlices, with_neighbours
from gpu_etl.execution.nodes.stored import StoredRows, store_rows
from gpu_etl.execution.tasks import Context
from gpu_etl.plan import physical
from gpu_etl.plan.expressions import Evaluator, Expression, Read, reads
from gpu_etl.shuffle.blocks import MapOutput
from gpu_etl.shuffle.partitioning import ROW_ID, ByRowId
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


@dataclass(frozen=True)
class RangeWork:
    """What the tasks of all ranges share."""

    label: str
    runs: Sequence[MapOutput]
    key: str
    key_members: Sequence[str]
    steps: Sequence[SortedFunctions]
    back: ByRowId | None  # if results go back to their rows
    policy: SpillPolicy
    budget: int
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
    has_hot_key = key_range.nbytes > HOT_RANGE * work.budget and work.policy.scratch is not None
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
        streams = dict.fromkeys(range(len(work.steps)), work.back) if work.back else {}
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
        policy = SpillPolicy(self._work.policy.scratch)
        return SortedSlices(frames, columns, policy, self._work.budget // 2, self._engine, self.diagnostics)

    def _window_hot_key(self, stream: int, step: SortedFunctions, slices: SortedSlices) -> None:
        """Apply a window to one key's slices, each with the rows around it that the functions reach."""
        functions = {name: step.functions[name] for name in step.returned}
        before, after = np.max([own.function.reach for own in functions.values()], axis=0).tolist()
        columns = [ROW_ID, *reads(own.argument for own in functions.values())]
        for overlap in with_neighbours(slices.read(columns), before, after):
            self._compute(partial(self._window_slice, stream, functions, overlap))
        self.rows += slices.rows

    def _window_slice(
        self, stream: int, functions: Mapping[str, physical.GroupFunction], overlap: Overlap, engine: Engine
    ) -> _Computed:
        """Compute a window's results for the rows that are a slice's own."""
        frame = moved(overlap.frame, engine)
        groups = Groups.single(engine, frame_rows(frame))
        computed = _Computed()
        results = {ROW_ID: frame[ROW_ID]}
        for name, (function, argument) in functions.items():
            column = function(groups, frame[_column_name(argument)])
            if isinstance(function, Sessions):
                # The row before the slice is in the last session that has been numbered.
                numbered = _count_sessions(engine, column[: overlap.start])
                computed.sessions[name] = _count_sessions(engine, column[: overlap.stop]) - numbered
                column = self._number_sessions(engine, name, column, numbered)
            results[name] = column
        computed.returned[stream] = slice_frame(results, overlap.start, overlap.stop)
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
            results = self._apply_functions(step, groups, frame, computed)
            if step.is_aggregate:
                computed.groups = moved(results, host_engine())
            elif self._work.back and step.returned:
                returned = {name: results[name] for name in step.returned}
                computed.returned[stream] = returned | {ROW_ID: groups.in_order(frame[ROW_ID])}
        return computed

    def _apply_functions(self, step: SortedFunctions, groups: Groups, frame: Frame, computed: _Computed) -> Frame:
        """Apply a step's functions. A result that a later function reads is also added to the frame."""
        engine = groups.engine
        results = {}
        for name, (function, argument) in step.functions.items():
            with self._naming_key(frame, None):
                column = Evaluator(engine, frame).frame({name: argument}, computed.diagnostics)[name]
            with self._naming_key(frame, groups):
                results[name] = function(groups, column)
            if isinstance(function, Sessions):
                computed.sessions[name] = _count_sessions(engine, results[name])
                results[name] = self._number_sessions(engine, name, results[name])
            if name in self._read_later:
                frame[name] = take_rows(engine, results[name], inverted_order(engine, groups.order))
        return results

    @contextmanager
    def _naming_key(self, frame: Frame, groups: Groups | None) -> Iterator[None]:
        """Turn a fault at a row of the frame, or at one of its `groups`, into an error that names the key."""
        try:
            yield
        except RowFault as fault:
            row = int(groups.order[int(groups.starts[fault.row])]) if groups else fault.row
            raise fault.at(self._key_in_words(frame, row)) from None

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
