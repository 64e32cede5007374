"""The events of one key that has more than a task can hold. They stay in scratch space, in sorted slices.

A slice is read only where some row's range of events begins or ends in it. Of one that every range takes in whole,
only the totals are needed, and those are kept.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Hashable, Iterable, Iterator
from functools import lru_cache

import numpy as np

from gpu_etl.core.caching import unlocked_property
from gpu_etl.engines import host_engine, moved
from gpu_etl.engines.base import Column, Engine, Frame, Integers, frame_rows
from gpu_etl.engines.keyed.events import (
    HIGHEST,
    POSITION_COLUMN,
    EventRule,
    Events,
    Measure,
    Ranges,
    Terms,
    accumulate,
    clipped,
    time_words,
    totals_over,
)
from gpu_etl.engines.portable import filled_like, inverted_order, rows_where, running_totals, take_rows
from gpu_etl.execution.nodes.stored import store_rows
from gpu_etl.shuffle.blocks import BlockRange, read_blocks
from gpu_etl.shuffle.writer import ShuffleWriter, SpillPolicy

SLICES_HELD = 2


class EventStore:
    """One key's events, taken from its sorted host frames. Slice n has those from `edges[n]` up to `edges[n + 1]`."""

    def __init__(self, frames: Iterable[Frame], rule: EventRule, time: str, policy: SpillPolicy) -> None:
        self.rule = rule
        self.time = time
        self.edges = [0]
        self.first_times: list[int] = []  # of each slice, if the rule goes by time
        self.last_times: list[int] = []
        self.totals: dict[Hashable, dict[Hashable, int]] = {}  # by slice, column and measure
        self._slices = store_rows(ShuffleWriter(policy), self._take_events(frames)).batches
        self.read = lru_cache(SLICES_HELD)(self._read)

    def _take_events(self, frames: Iterable[Frame]) -> Iterator[Frame]:
        """Yield the events of each frame that has any, and note where they lie."""
        engine = host_engine()
        for frame in frames:
            mask = self.rule.mask(engine, frame)
            events = frame if mask is None else rows_where(engine, frame, mask)
            if frame_rows(events):
                self.edges.append(self.edges[-1] + frame_rows(events))
                if self.rule.present_in:
                    self.first_times.append(int(time_words(engine, events[self.time][:1])[0]))
                    self.last_times.append(int(time_words(engine, events[self.time][-1:])[0]))
                yield events

    def _read(self, number: int) -> Frame:
        [[frame]] = read_blocks([BlockRange(self._slices[number], 0, 1)])
        return frame

    def count_among(self, frame: Frame) -> int:
        """Count the events among some of the key's rows, which are on the host."""
        mask = self.rule.mask(host_engine(), frame)
        return frame_rows(frame) if mask is None else int(np.count_nonzero(mask))

    def slices_between(self, low: int, high: int) -> range:
        """Give the slices that have any of the events from `low` up to `high`."""
        return range(bisect_right(self.edges, low) - 1, bisect_left(self.edges, high)) if low < high else range(0)

    @unlocked_property
    def distinct_times(self) -> np.ndarray:
        slices = range(len(self.edges) - 1)
        distinct = [np.unique(time_words(host_engine(), self.read(number)[self.time])) for number in slices]
        return np.unique(np.concatenate([np.zeros(0, np.int64), *distinct]))


class StoredEvents(Events):
    """A run of the key's sorted rows, on an engine. `events_before` of the store's events come before it."""

    def __init__(self, engine: Engine, store: EventStore, rows: Frame, events_before: int) -> None:
        super().__init__()
        xp = engine.arrays
        self.engine = engine
        self.time = store.time
        self.has_positions = POSITION_COLUMN in rows
        self._store = store
        self._rows = rows
        self._size = frame_rows(rows)
        mask = store.rule.mask(engine, rows)
        self.is_event = xp.full(self._size, True, "bool") if mask is None else mask
        self.before = running_totals(engine, self.is_event)[:-1] + events_before
        self.of_key = self._for_each_row(0, store.edges[-1])

    def _for_each_row(self, low: int, high: int) -> Ranges:
        return Ranges(*(self.engine.arrays.full(self._size, edge, "int64") for edge in (low, high)))

    def _read(self, number: int, name: str) -> Column:
        return moved({name: self._store.read(number)[name]}, self.engine)[name]

    def _extremes(self, numbers: Integers) -> tuple[int, int]:
        return int(self.engine.arrays.amin(numbers)), int(self.engine.arrays.amax(numbers))

    def of_rows(self, name: str) -> Column:
        return self._rows[name]

    def search(self, bounds: Integers) -> Integers:
        """Count the events below each bound, reading only the slices whose times reach between the bounds."""
        xp = self.engine.arrays
        store = self._store
        lowest, highest = self._extremes(bounds)
        first = bisect_left(store.last_times, lowest)
        numbers = xp.full(self._size, store.edges[first], "int64")
        for number in range(first, bisect_left(store.first_times, highest)):
            if store.first_times[number] == store.last_times[number]:
                numbers = numbers + (bounds > store.last_times[number]) * (
                    store.edges[number + 1] - store.edges[number]
                )
            else:
                numbers = numbers + xp.searchsorted(time_words(self.engine, self._read(number, self.time)), bounds)
        return numbers

    def take(self, name: str, numbers: Integers) -> Column:
        """Take the events from each slice that has any of them, and put them back in the order asked for."""
        engine = self.engine
        xp = engine.arrays
        edges = self._store.edges
        if edges[-1] == 0 or len(numbers) == 0:
            return filled_like(engine, self._rows[name], None, len(numbers))
        numbers = clipped(engine, numbers, 0, edges[-1] - 1)
        lowest, highest = self._extremes(numbers)
        places = []
        parts = []
        for number in self._store.slices_between(lowest, highest + 1):
            own = xp.flatnonzero((numbers >= edges[number]) & (numbers < edges[number + 1]))
            if len(own):
                places.append(own)
                parts.append(take_rows(engine, self._read(number, name), numbers[own] - edges[number]))
        return take_rows(engine, engine.concat(parts), inverted_order(engine, xp.concatenate(places)))

    def totals(self, name: str, measure: Measure, ranges: Ranges) -> Terms:
        """Total a measure over each row's range of events, reading one stored slice at a time."""
        engine = self.engine
        edges = self._store.edges
        lowest_low, highest_low = self._extremes(ranges.lows)
        lowest_high, highest_high = self._extremes(ranges.highs)
        totals = totals_over(engine, accumulate(engine, measure, self._rows[name][:0]), self._for_each_row(0, 0))
        of_whole_slices: dict[Hashable, int] = {}  # the totals of the slices that every range takes in
        for number in self._store.slices_between(lowest_low, highest_high):
            start = edges[number]
            stop = edges[number + 1]
            is_inside_every_range = highest_low <= start and stop <= lowest_high
            if is_inside_every_range:
                for term, amount in self._total_of_slice(number, name, measure).items():
                    of_whole_slices[term] = (
                        max(of_whole_slices.get(term, amount), amount)
                        if term == HIGHEST
                        else of_whole_slices.get(term, 0) + amount
                    )
            else:
                within = Ranges(*(clipped(engine, own, start, stop) - start for own in ranges))
                self._add(totals, totals_over(engine, accumulate(engine, measure, self._read(number, name)), within))
        self._add(
            totals, {term: engine.arrays.full(self._size, amount, "int64") for term, amount in of_whole_slices.items()}
        )
        return totals

    def _add(self, totals: Terms, more: Terms) -> None:
        for term, amounts in more.items():
            if term not in totals:
                totals[term] = amounts
            elif term == HIGHEST:
                totals[term] = self.engine.arrays.maximum(totals[term], amounts)
            else:
                totals[term] = totals[term] + amounts

    def _total_of_slice(self, number: int, name: str, measure: Measure) -> dict[Hashable, int]:
        known = self._store.totals
        if (number, name, measure) not in known:
            xp = self.engine.arrays
            terms = measure(self.engine, self._read(number, name))
            totals = {term: int(xp.amax(own) if term == HIGHEST else own.sum()) for term, own in terms.items()}
            known[number, name, measure] = totals
        return known[number, name, measure]

    def distinct_times(self) -> tuple[Integers, Ranges]:
        times = self._store.distinct_times
        return self.engine.arrays.asarray(times), self._for_each_row(0, len(times))
