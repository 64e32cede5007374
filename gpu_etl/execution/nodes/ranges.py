"""The task that takes one range of keys through the windows and the aggregate above an exchange."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import pyarrow.compute as pc

from gpu_etl.core.diagnostics import Diagnostics
from gpu_etl.core.errors import DataError, RowFault
from gpu_etl.core.sizes import format_size
from gpu_etl.engines import host_engine
from gpu_etl.engines.base import Column, Frame, concat_frames, frame_rows, take_frame
from gpu_etl.engines.host.groups import Groups, InOrder, Sessions
from gpu_etl.engines.host.large_groups import aggregate_slices, one_group
from gpu_etl.execution.nodes.hot_keys import SortedSlices, with_neighbours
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


def work_on_range(context: Context, work: RangeWork, number: int, key_range: KeyRange) -> RangeResult:
    task = _RangeTask(work, number)
    has_hot_key = key_range.nbytes > HOT_RANGE * work.budget and work.policy.scratch is not None
    groups = store_rows(task.writer, task.run_with_hot_key(key_range) if has_hot_key else task.run_whole(key_range))
    context.channel.advance(task.rows, 1)
    return RangeResult(task.writer.finish(), dict(task.sessions), groups, task.diagnostics)


class _RangeTask:
    """Its methods give an aggregate's rows, if the last step is one. A window's results go to the writer."""

    def __init__(self, work: RangeWork, number: int) -> None:
        self._work, self._number = work, number
        self._read_later = reads(own.argument for step in work.steps for own in step.functions.values())
        streams = dict.fromkeys(range(len(work.steps)), work.back) if work.back else {}
        self.writer = ShuffleWriter(work.policy, streams, work.budget)
        self.sessions: dict[str, int] = defaultdict(int)
        self.diagnostics = Diagnostics()
        self.rows = 0

    def run_whole(self, key_range: KeyRange) -> Iterator[Frame]:
        return self._run_groups([block for part in key_range.read(self._work.runs) for block in part.frames])

    def run_with_hot_key(self, key_range: KeyRange) -> Iterator[Frame]:
        """Ranges are cut between keys, so one that is far too large has that many rows of its lowest key."""
        work, hot_key = self._work, key_range.lowest[self._work.key][0]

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
        functions = {name: own.function for step in self._work.steps for name, own in step.functions.items()}
        if any(function.label == "list" for function in functions.values()):
            return "to make a list of them"
        return (
            None if functions.keys().isdisjoint(self._read_later) else "since one of its steps takes another's results"
        )

    def _sort(self, frames: Iterable[Frame], columns: Sequence[str]) -> SortedSlices:
        return SortedSlices(frames, columns, SpillPolicy(self._work.policy.scratch), self._work.budget // 2)

    def _window_hot_key(self, stream: int, step: SortedFunctions, slices: SortedSlices) -> None:
        functions = {name: step.functions[name] for name in step.returned}
        before, after = np.max([own.function.reach for own in functions.values()], axis=0).tolist()
        columns = [ROW_ID, *reads(own.argument for own in functions.values())]
        for frame, start, stop in with_neighbours(slices.read(columns), before, after):
            groups, results = one_group(frame_rows(frame)), {ROW_ID: frame[ROW_ID][start:stop]}
            for name, (function, argument) in functions.items():
                column = function(groups, frame[_column_name(argument)])
                if isinstance(function, Sessions):
                    # The row before the slice is in the last session that has been numbered.
                    earlier = (column[start - 1].as_py() or 0) + 1 if start else 0
                    results[name] = self._number_sessions(name, pc.subtract(column[start:stop], earlier))
                else:
                    results[name] = column[start:stop]
            self.writer.add(stream, results)
        self.rows += slices.rows

    def _aggregate_hot_key(self, step: SortedFunctions, read: Callable[[], Iterator[Frame]]) -> Iterator[Frame]:
        slices, columns = (
            self._sort(read(), step.sort_columns),
            {n: _column_name(own.argument) for n, own in step.functions.items()},
        )
        self.rows += slices.rows
        if all(isinstance(own.function, InOrder) for own in step.functions.values()):
            for frame in slices.read(list(columns.values())):
                yield {name: frame[column] for name, column in columns.items()}
            return

        def by_value(column: str) -> Iterator[Column]:
            return sort_by(column).column(column)

        sort_by = cache(lambda column: self._sort(({column: frame[column]} for frame in read()), [column]))
        results = {}
        for name, column in columns.items():
            try:
                results[name] = aggregate_slices(
                    step.functions[name].function, partial(slices.column, column), partial(by_value, column)
                )
            except RowFault as fault:
                raise fault.at(self._key_in_words(next(read()), 0)) from None
        yield results

    def _number_sessions(self, name: str, sessions: Column) -> Column:
        """Number sessions after those that this range has so far. -1 stands for the last of those."""
        first, last = (self._number << RANGE_BITS) + self.sessions[name], pc.max(sessions).as_py()
        self.sessions[name] += 0 if last is None else last + 1
        return pc.add(sessions, first)

    def _run_groups(self, blocks: list[Frame]) -> Iterator[Frame]:
        """Take whole groups through all the steps."""
        if not blocks:
            return
        frame = concat_frames(host_engine(), blocks)
        blocks.clear()
        self.rows += frame_rows(frame)
        sorts: dict[tuple[str, ...], Groups] = {}
        for stream, step in enumerate(self._work.steps):
            if step.sort_columns not in sorts:
                sorts[step.sort_columns] = Groups(frame[self._work.key], [frame[name] for name in step.sort_columns])
            groups = sorts[step.sort_columns]
            results = self._apply(step, groups, frame)
            if step.is_aggregate:
                yield results
            elif self._work.back and step.returned:
                returned = {name: results[name] for name in step.returned}
                self.writer.add(stream, returned | {ROW_ID: groups.in_order(frame[ROW_ID])})

    def _apply(self, step: SortedFunctions, groups: Groups, frame: Frame) -> Frame:
        """Apply a step's functions. A result that a later function reads is also added to the frame."""
        results = {}
        for name, (function, argument) in step.functions.items():
            with self._naming_key(frame, None):
                column = Evaluator(host_engine(), frame).frame({name: argument}, self.diagnostics)[name]
            with self._naming_key(frame, groups):
                results[name] = function(groups, column)
            if isinstance(function, Sessions):
                results[name] = self._number_sessions(name, results[name])
            if name in self._read_later:
                frame[name] = host_engine().take(results[name], np.argsort(groups.order))
        return results

    @contextmanager
    def _naming_key(self, frame: Frame, groups: Groups | None) -> Iterator[None]:
        """A fault at a row of the frame, or at one of its `groups`, becomes an error that names the key."""
        try:
            yield
        except RowFault as fault:
            row = groups.order[groups.starts[fault.row]] if groups else fault.row
            raise fault.at(self._key_in_words(frame, row)) from None

    def _key_in_words(self, frame: Frame, row: int) -> str:
        return "the key " + ", ".join(str(frame[name][row]) for name in self._work.key_members)


def _column_name(argument: Expression) -> str:
    assert isinstance(argument, Read), "only a function of another's results has more to compute"
    return argument.name
