"""The large part of a fitted statistic, which may be larger than memory."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple, Protocol, TypeVar

from gpu_etl.engines import host_engine
from gpu_etl.engines.base import Column, Compute, Engine, Frame, IdRule, Lookup, concat_frames, frame_rows, slice_frame

T = TypeVar("T")

BATCH_ROWS = 1 << 18


class Chunk(Protocol):
    """A run of a table's rows."""

    @property
    def rows(self) -> int: ...

    @property
    def text_bytes(self) -> int:
        """The estimated bytes of its values if they are strings, and else 0."""

    def frames(self, rows: int, names: Sequence[str] | None = None) -> Iterator[Frame]:
        """Yield host frames of up to this many rows: at least one, so that the types are known.

        With `names`, they need have only those columns.
        """


@dataclass(frozen=True)
class HeldChunk:
    """A Chunk that is in memory, on the host."""

    frame: Frame
    text_bytes: int

    @property
    def rows(self) -> int:
        return frame_rows(self.frame)

    def frames(self, rows: int, names: Sequence[str] | None = None) -> Iterator[Frame]:
        return (slice_frame(self.frame, start, start + rows) for start in range(0, self.rows or 1, rows))


def held_table(frame: Frame) -> "Table":
    """Make a table of one host frame."""
    return Table([HeldChunk(frame, 0)])


class Table:
    """The rows of a fitted statistic, in chunks, with a cache of what this process has built from them.

    `keeper` is whatever has to live for the chunks' files to stay. Neither it nor the cache is pickled.
    """

    def __init__(self, chunks: Sequence[Chunk], keeper: object = None) -> None:
        self.chunks = chunks
        self.keeper = keeper
        self.rows = sum(chunk.rows for chunk in chunks)
        self._derived: dict[Hashable, Any] = {}
        self._lock = threading.RLock()

    def frames(self, names: Sequence[str] | None = None) -> Iterator[Frame]:
        """Yield the rows in order, as host frames of bounded size. With `names`, they need have only those columns."""
        return (frame for chunk in self.chunks for frame in chunk.frames(BATCH_ROWS, names))

    def moved_to(self, chunks: Sequence[Chunk], keeper: object = None) -> "Table":
        """Give the same table, with its rows in these chunks."""
        return Table(chunks, keeper)

    @property
    def nbytes(self) -> int:
        """The estimated bytes of the whole table in memory."""
        return lookup_bytes(self.rows, sum(chunk.text_bytes for chunk in self.chunks))

    def whole(self) -> Frame:
        """Read all the rows into one host frame."""
        return concat_frames(host_engine(), [f for chunk in self.chunks for f in chunk.frames(chunk.rows or 1)])

    def derived(self, name: Hashable, build: Callable[[], T]) -> T:
        """Give what `build` makes, which is cached under `name`: built once in a process, and shared by its threads."""
        if name not in self._derived:
            with self._lock:
                if name not in self._derived:
                    self._derived[name] = build()
        return self._derived[name]

    def lookup(self, engine: Engine) -> Lookup:
        """Give the look-up from `value` to `id` on this engine."""

        def build() -> Lookup:
            batches = ((engine.from_arrow(frame["value"]), engine.from_arrow(frame["id"])) for frame in self.frames())
            return engine.build_lookup(batches, self.rows)

        return self.derived(("look-up", engine.name), build)

    def key_numbers(self, engine: Engine, name: Hashable, keys: Callable[[], Column]) -> Callable[[Column], Column]:
        """Give a function from values to their offsets among the distinct `keys`, which are a host column.

        Of n keys, null gives n, and any unknown value n + 1.
        """

        def build() -> Callable[[Column], Column]:
            distinct = keys()
            count = len(distinct)
            lookup = engine.build_lookup([(engine.from_arrow(distinct), engine.sequence(0, count))], count)
            return lambda column: lookup.probe(column, IdRule(count, count + 1, 1, "int64"))

        return self.derived(("key numbers", name, engine.name), build)

    def column(self, engine: Engine, name: Hashable, values: Callable[[], Column]) -> Column:
        """Give a host column that follows from the table on this engine, where it is cached under `name`."""
        return self.derived(("column", name, engine.name), lambda: engine.from_arrow(values()))

    def __reduce__(self) -> tuple[Any, ...]:
        return Table, (self.chunks,)


def lookup_bytes(rows: int, text_bytes: int) -> int:
    """Estimate what a table takes in memory, as a look-up or as columns. Small look-ups are sparse."""
    slots = max(rows * 3 // 2, min(8 * rows, 1 << 16))
    return 24 * slots + 2 * text_bytes if text_bytes else 16 * slots


def within_budget(sizes: Mapping[Table, int], budget: int) -> set[Table]:
    """Choose as many of these tables as fit, by their sizes in memory."""
    rising = sorted(sizes, key=sizes.__getitem__)
    totals = accumulate(sizes[table] for table in rising)
    return {table for table, total in zip(rising, totals, strict=True) if total <= budget}


class TableUser(ABC):
    """A function of columns that first has to build something from a table, once in each process."""

    @property
    @abstractmethod
    def used(self) -> Table:
        """The table that it needs."""

    @abstractmethod
    def prepare(self, engine: Engine) -> object:
        """Build what it needs from the table, unless this process already has."""


class KeyedLookup(TableUser):
    """A function that looks its first argument up among the keys of its table.

    A join can therefore shard a table that does not fit in memory, and apply the function to one shard at a time.
    """

    @property
    @abstractmethod
    def result_dtype(self) -> str: ...

    @property
    def memory_bytes(self) -> int:
        """Estimate what the whole table takes in memory while it is in use."""
        return self.used.nbytes

    @property
    def gives_lists(self) -> bool:
        """Whether it gives a list for each key."""
        return False

    @property
    def row_bytes(self) -> int:
        """The memory that its result takes for each key, beyond the word that any column is counted with."""
        return 0

    @property
    def columns_to_shard(self) -> Sequence[str] | None:
        """The columns that it needs of the table, or None to have them all."""
        return None

    @property
    def owner(self) -> str | None:
        """The operator's name, if its table is the user's own. One that can be neither sharded nor held is refused."""
        return None

    @property
    def sharding(self) -> "Sharding":
        return None

    @staticmethod
    @abstractmethod
    def rows_to_shard(frame: Frame) -> Frame:
        """Choose, from a part of the table, what its shards need. The hash of the column `value` gives the shard."""

    def for_pieces(self) -> "PiecewiseJoin | None":
        """Give the way to probe a shard that no task can hold, if its keys may repeat and so make one."""
        return None

    @abstractmethod
    def for_shards(self) -> "ShardLookup":
        """Give the function for shards. It does not hold the table, but only what it has to know of all of it."""


# From the rows of one shard, to the function that is applied to the keys of that shard.
ShardLookup = Callable[[Table], Compute]
# From a key, to the column whose hash gives its shard. With None, that is the key itself.
Sharding = Compute | None


class KeyBatch(NamedTuple):
    """Some of the keys that have come to a shard, on the host."""

    ids: Column  # of their rows
    arguments: Sequence[Column]  # the key, and the look-ups' further arguments


class ResultBatch(NamedTuple):
    """What look-ups give for some rows. A row that is in no such batch gets null."""

    ids: Column
    columns: Frame


# Takes look-ups by name, a shard's rows in pieces, and a function that reads the shard's keys from the start.
PiecewiseJoin = Callable[
    [Mapping[str, ShardLookup], Iterable[Table], Callable[[], Iterable[KeyBatch]]], Iterable[ResultBatch]
]


def columns_to_shard(lookups: Iterable[KeyedLookup]) -> list[str] | None:
    """List the columns that some look-ups need of their one table, or give None for all."""
    names: dict[str, None] = {}
    for lookup in lookups:
        if lookup.columns_to_shard is None:
            return None
        names |= dict.fromkeys(lookup.columns_to_shard)
    return list(names)


class RowLookup(KeyedLookup):
    """A look-up that finds each key's row, and then takes a column there. Those of one table share the first step."""

    @property
    @abstractmethod
    def find_rows(self) -> Compute:
        """The function from the look-up's arguments to the table's rows. It can be hashed."""

    @abstractmethod
    def take(self, engine: Engine, rows: Column) -> Column:
        """Give the result from the rows that were found."""

    def __call__(self, engine: Engine, *columns: Column) -> Column:
        return self.take(engine, self.find_rows(engine, *columns))


class Matching(NamedTuple):
    """How a join tells the number of its table's rows that each row of the data matches."""

    make_key: Compute | None  # from the key's columns. With None, there is one, which is its own key
    count: Compute  # from the key; a KeyedLookup


@dataclass(frozen=True)
class Probe(KeyedLookup):
    """Gives the id of each value of a column, or of each element of its lists."""

    label = "look up"

    table: Table | None
    rule: IdRule
    is_plain: bool = False  # every fitted value has an id of its own, and they start after three reserved ones

    @property
    def used(self) -> Table:
        assert self.table is not None, "the plan runs no column before its statistics are fitted"
        return self.table

    def prepare(self, engine: Engine) -> Lookup:
        return self.used.lookup(engine)

    def __call__(self, engine: Engine, column: Column) -> Column:
        return self.prepare(engine).probe(column, self.rule)

    @property
    def result_dtype(self) -> str:
        return self.rule.dtype

    @staticmethod
    def rows_to_shard(frame: Frame) -> Frame:
        return {"value": frame["value"], "id": frame["id"]}

    def for_shards(self) -> ShardLookup:
        return partial(Probe, rule=self.rule)
