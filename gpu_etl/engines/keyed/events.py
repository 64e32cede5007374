"""Events, and the rows that look at them.

A key's events are numbered in their sorted order. A row finds what it may see as a range of those numbers, and then
takes single events from that range, or totals over it. So a function never holds a window, however long that is, and
the events of a hot key can stay in scratch space.
"""

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping
from functools import reduce
from typing import Any, NamedTuple, TypeVar

from gpu_etl.core.caching import unlocked_property
from gpu_etl.engines.base import Column, Engine, Frame, Integers
from gpu_etl.engines.keyed.groups import Groups, changes
from gpu_etl.engines.portable import (
    filled_like,
    has_nulls,
    ids_in_runs,
    is_true,
    ordered_words,
    running_totals,
    take_rows,
)

T = TypeVar("T")

# Arrays of int64 by name. Over a range of events, the one named HIGHEST gives its maximum, and any other its sum.
Terms = dict[Hashable, Integers]
HIGHEST = "highest"
# Turns a column into terms, with a value for each event. It may leave out a term whose values are all zero.
Measure = Callable[[Engine, Column], Terms]

# Where the rows are copies of some of the events, this column has their places in the timeline. A copy sorts just
# before its original.
POSITION_COLUMN = "position"


class Ranges(NamedTuple):
    """For each row, the events from its low number up to its high one.

    If the rows are sorted, both arrays are non-decreasing.
    """

    lows: Integers
    highs: Integers


class SearchableEvents(ABC):
    """Some rows, and all the events of their keys, to be searched by time.

    Columns go by name, and `time` names the first that the events are sorted by.
    """

    engine: Engine
    time: str
    of_key: Ranges  # all the events of each row's key

    def __init__(self) -> None:
        self._kept: dict[Hashable, Any] = {}

    def shared(self, name: Hashable, compute: Callable[[], T]) -> T:
        """Compute something once, for all the functions that ask for it by this name."""
        if name not in self._kept:
            self._kept[name] = compute()
        return self._kept[name]

    @abstractmethod
    def of_rows(self, name: str) -> Column:
        """Give the rows' own values in a column."""

    @abstractmethod
    def search(self, bounds: Integers) -> Integers:
        """Give each row's first event whose time is not below its bound, which is one of `ordered_words`."""


class Events(SearchableEvents):
    """Rows that are sorted in the same order as their events. A row may be an event itself."""

    has_positions: bool
    is_event: Integers  # whether each row is one
    before: Integers  # for each row, the number of the first event that does not sort before it

    @abstractmethod
    def take(self, name: str, numbers: Integers) -> Column:
        """Give these events' values in a column. A number that no event has gives an arbitrary value."""

    def take_runs(self, name: str, starts: Integers, edges: Integers) -> Column:
        """Give the values of runs of events, as `Engine.take_runs` lays them out."""
        return self.take(name, ids_in_runs(self.engine, starts, edges))

    @abstractmethod
    def totals(self, name: str, measure: Measure, ranges: Ranges) -> Terms:
        """Reduce the terms of a column over each row's range of events."""

    @abstractmethod
    def distinct_times(self) -> tuple[Integers, Ranges]:
        """Give each key's distinct times in rising order, as `ordered_words`; and where those of each row's key lie."""


class EventFunction(ABC):
    """A function that gives a value for each row, from the events of its key. A fault's row is that row's number."""

    label: str
    gives_lists = False

    @property
    def row_bytes(self) -> int:
        """The memory that one row's result takes."""
        return 8

    @abstractmethod
    def __call__(self, events: Events, name: str) -> Column:
        """Compute the result from the column that has this name."""


class HeldEvents(Events):
    """Whole groups in memory. `event_mask` and `row_mask` are in the groups' order, and None stands for all."""

    def __init__(
        self, groups: Groups, frame: Frame, time: str, event_mask: Integers | None, row_mask: Integers | None = None
    ) -> None:
        """Number the events through all the groups, and find each row's place and its key's range among them."""
        super().__init__()
        xp = groups.engine.arrays
        self.engine = groups.engine
        self.time = time
        self.has_positions = POSITION_COLUMN in frame
        self._groups = groups
        self._frame = frame
        size = len(groups.order)
        self._rows = slice(0, size) if row_mask is None else xp.flatnonzero(row_mask)
        self._events = slice(0, size) if event_mask is None else xp.flatnonzero(event_mask)
        self._are_same = event_mask is None and row_mask is None
        if event_mask is None:
            event_mask = xp.full(size, True, "bool")
            events_before = xp.arange(size + 1, dtype="int64")
        else:
            events_before = running_totals(self.engine, event_mask)
        self._edges = events_before[groups.edges]
        self.is_event = event_mask[self._rows]
        self.before = events_before[self._rows]
        self._group_numbers = groups.numbers[self._rows]
        self.of_key = Ranges(self._edges[:-1][self._group_numbers], self._edges[1:][self._group_numbers])

    @unlocked_property
    def row_order(self) -> Integers:
        """Each row's offset in the frame."""
        return self._groups.order[self._rows]

    def of_rows(self, name: str) -> Column:
        return self.shared(("rows", name), lambda: take_rows(self.engine, self._frame[name], self.row_order))

    def of_events(self, name: str) -> Column:
        """Give all the events' values in a column."""
        if self._are_same:
            return self.of_rows(name)
        order = self._groups.order
        return self.shared(("events", name), lambda: take_rows(self.engine, self._frame[name], order[self._events]))

    @unlocked_property
    def _times(self) -> Integers:
        return time_words(self.engine, self.of_events(self.time))

    def search(self, bounds: Integers) -> Integers:
        return self.engine.search_segments(self._times, *self.of_key, bounds)

    def take(self, name: str, numbers: Integers) -> Column:
        values = self.of_events(name)
        if len(values) == 0:
            return filled_like(self.engine, values, None, len(numbers))
        return take_rows(self.engine, values, clipped(self.engine, numbers, 0, len(values) - 1))

    def take_runs(self, name: str, starts: Integers, edges: Integers) -> Column:
        return self.engine.take_runs(self.of_events(name), starts, edges)

    def totals(self, name: str, measure: Measure, ranges: Ranges) -> Terms:
        running = self.shared((name, measure), lambda: accumulate(self.engine, measure, self.of_events(name)))
        return totals_over(self.engine, running, ranges)

    def distinct_times(self) -> tuple[Integers, Ranges]:
        is_new = changes(self.engine, self.of_events(self.time))
        starts = self._edges[:-1]
        is_new[starts[starts < len(is_new)]] = True
        distinct_before = running_totals(self.engine, is_new)
        return self._times[is_new], Ranges(*(distinct_before[edge] for edge in self.of_key))


class EventRule(NamedTuple):
    """Which rows are events for a function: those that are true in one column, and not null in another."""

    marked_in: str | None
    present_in: str | None

    @property
    def columns(self) -> list[str]:
        return [name for name in self if name]

    def mask(self, engine: Engine, frame: Frame) -> Integers | None:
        """Mark the events among a frame's rows, or give None if all are."""
        masks = []
        if self.marked_in:
            masks.append(is_true(engine, frame[self.marked_in]))
        if self.present_in and has_nulls(engine, frame[self.present_in]):
            masks.append(engine.validity(frame[self.present_in]))
        return reduce(operator.and_, masks) if masks else None


def time_words(engine: Engine, times: Column) -> Integers:
    return ordered_words(engine, times, engine.dtype_of(times))


def clipped(engine: Engine, numbers: Integers, lowest: int, highest: int) -> Integers:
    return engine.arrays.minimum(engine.arrays.maximum(numbers, lowest), highest)


def accumulate(engine: Engine, measure: Measure, values: Column) -> Terms:
    """Give the terms of some events as `totals_over` takes them, with running totals in place of those that add up."""
    terms = measure(engine, values)
    return {name: own if name == HIGHEST else running_totals(engine, own) for name, own in terms.items()}


def totals_over(engine: Engine, running: Mapping[Hashable, Integers], ranges: Ranges) -> Terms:
    """Reduce what `accumulate` has given over each range."""
    lows, highs = ranges
    return {
        name: engine.window_maxima(own, lows, highs) if name == HIGHEST else own[highs] - own[lows]
        for name, own in running.items()
    }
