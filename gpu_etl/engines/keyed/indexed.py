"""A table of events that is held whole, so that rows in any order can search it without an exchange."""

from gpu_etl.engines.base import Column, Engine, IdRule, Integers
from gpu_etl.engines.keyed.events import Ranges, SearchableEvents, time_words
from gpu_etl.engines.keyed.groups import Groups
from gpu_etl.engines.portable import take_rows

# What building an index takes for each event, at its peak and beside the table's own columns.
EVENT_INDEX_BYTES = 96


class EventIndex:
    """Events in order of key and then of time, neither of which is null, with a look-up from a key to its events."""

    def __init__(self, engine: Engine, key: Column, time: Column) -> None:
        groups = Groups(engine, key, [time])
        self.engine = engine
        self.order = groups.order  # each event's row in the table
        self.times = time_words(engine, groups.in_order(time))

        key_count = len(groups.starts)
        distinct = take_rows(engine, key, groups.order[groups.starts])
        self._lookup = engine.build_lookup([(distinct, engine.sequence(0, key_count))], key_count)
        # A null or unknown key gets a further group, which is empty.
        self._rule = IdRule(null=key_count, unknown=key_count, buckets=1, dtype="int64")
        self._edges = engine.arrays.concatenate([groups.edges, groups.edges[-1:]])

    def ranges(self, key: Column) -> Ranges:
        """Give the events of each of these keys."""
        engine = self.engine
        groups = self._lookup.probe(key, self._rule)
        lows = engine.take(engine.from_words(self._edges[:-1], "int64"), groups)
        highs = engine.take(engine.from_words(self._edges[1:], "int64"), groups)
        return Ranges(engine.words(lows), engine.words(highs))


class IndexedEvents(SearchableEvents):
    """Some rows in any order, which have only a key and a time, and the events of an index."""

    time = "time"

    def __init__(self, index: EventIndex, key: Column, time: Column) -> None:
        super().__init__()
        self.engine = index.engine
        self.of_key = index.ranges(key)
        self._index = index
        self._columns = {self.time: time}

    def of_rows(self, name: str) -> Column:
        return self._columns[name]

    def search(self, bounds: Integers) -> Integers:
        return self.engine.search_segments(self._index.times, *self.of_key, bounds)
