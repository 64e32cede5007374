"""The look-ups that any join to a table of the user's is made of: counting a key's rows, and fetching their values.

Each is a KeyedLookup, so the plan broadcasts the table while it fits, and sends it through the Join node otherwise.
Where keys repeat, a row is first copied for each of its matches, and its nth copy then fetches the nth match.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

from gpu_etl.core.dtypes import HEX, can_cast, in_memory
from gpu_etl.core.errors import WorkflowError
from gpu_etl.core.schema import ColumnSchema
from gpu_etl.engines import host_engine
from gpu_etl.engines.base import Column, Compute, Engine, Frame
from gpu_etl.engines.host.rows import with_null_row
from gpu_etl.engines.joining import REPEATED_INDEX_BYTES, UNIQUE_INDEX_BYTES, KeyIndex, RepeatedIndex, UniqueIndex
from gpu_etl.engines.keyed.keys import joined, key_of
from gpu_etl.engines.portable import hash_buckets
from gpu_etl.engines.steps import Cast, StepFault
from gpu_etl.ops.join_pieces import KEY_COLUMN, count_in_pieces, fetch_in_pieces
from gpu_etl.shuffle.partitioning import HASHED
from gpu_etl.sources.given_table import GivenTable
from gpu_etl.sources.repeats import has_repeats
from gpu_etl.stats.table import Chunk, KeyedLookup, Matching, PiecewiseJoin, RowLookup, Sharding, ShardLookup, Table

_SPELT_MEMBER_BYTES = 18  # of each column of a key that has several
_HASHES = 2**31 - 1


class KeyPair(NamedTuple):
    """One column of a join's key."""

    in_data: ColumnSchema
    in_table: ColumnSchema
    owner: str = "JoinExternal"  # for messages

    def cast(self, column: Column) -> Column:
        """Cast a host column of the table's keys to the data's type, or refuse if keys could then fail to match."""
        wanted = self.in_data.dtype
        stored = self.in_table.dtype
        is_spelling = "string" in (wanted, stored) and wanted != stored
        if wanted == HEX:  # another reader may have taken the id 10 for ten
            is_spelling = stored not in ("string", "uint64")
        problem = ""
        if host_engine().count_nulls(column)[0] == 0 or (can_cast(stored, wanted) and not is_spelling):
            try:
                return host_engine().apply_steps(column, stored, [Cast(wanted)])[0]
            except StepFault as fault:
                problem = f", where it holds {fault.value!r}"
        raise WorkflowError(
            f"{self.owner}'s key {self.in_data.name} is {wanted} in the data, but {stored} in the "
            f"table{problem}. Give them one type, with `dtypes` or a Cast."
        )


class TableJoin:
    """A table with the columns that it is joined on. Making one takes a pass over the table's keys, the first time.

    `owner` names the join in messages.
    """

    def __init__(self, table: GivenTable, pairs: Sequence[KeyPair], owner: str) -> None:
        self._table = table
        self._pairs = tuple(pairs)
        self._name = tuple((pair.in_data.dtype, pair.in_table.name) for pair in pairs)
        # Any column of the table may be called "key", so the keyed table has them under their places.
        self._aliases = {name: str(place) for place, name in enumerate(table.schema.column_names)}

        key_bytes = sum(table.column_bytes[pair.in_table.name] for pair in pairs)
        dtype = in_memory(pairs[0].in_data.dtype)
        if len(pairs) > 1:
            key_bytes += table.rows * len(pairs) * _SPELT_MEMBER_BYTES
            dtype = "string"
        keys = table.derived(("keys", self._name), partial(self._with_key, {}, key_bytes))
        self._keyed_rows = table.derived(
            ("keyed rows", self._name), partial(self._with_key, self._aliases, key_bytes + table.nbytes)
        )
        columns = (frame[KEY_COLUMN] for frame in keys.frames())
        find_repeats = partial(has_repeats, columns, dtype, key_bytes + 8 * table.rows)
        self.has_repeats = table.fact(("has repeats", self._name), find_repeats)
        index_bytes = table.rows * (REPEATED_INDEX_BYTES if self.has_repeats else UNIQUE_INDEX_BYTES)
        if dtype == "string":
            index_bytes += 3 * key_bytes
        key_names = tuple(pair.in_table.name for pair in pairs)
        self._finder = _Finder(keys, dtype, self.has_repeats, index_bytes, owner, key_names)

    def _with_key(self, aliases: Mapping[str, str], nbytes: int) -> Table:
        """Give the table as its look-ups read it: with one key column of the data's type, and these further columns."""
        row_bytes = nbytes // max(1, self._table.rows)
        chunks = [_KeyedChunk(chunk, self._pairs, aliases, row_bytes) for chunk in self._table.chunks]
        return Table(chunks, self._table.keeper)

    @property
    def matching(self) -> Matching:
        """The way from the data's key columns to the number of rows that each key has in the table."""
        return Matching(joined if len(self._pairs) > 1 else None, _Count(self._finder))

    def fetch(self, column: ColumnSchema) -> Compute:
        """Give the look-up of one of the table's columns. It takes the key, and where keys repeat a copy's number."""
        table = self._table
        value_bytes = table.column_bytes[column.name] // max(1, table.rows)
        return Fetch(self._finder, self._keyed_rows, self._aliases[column.name], column, value_bytes, table.nbytes)


@dataclass(frozen=True)
class _KeyedChunk:
    """A Chunk of the user's table, with its key made as the data's is."""

    chunk: Chunk
    pairs: Sequence[KeyPair]
    aliases: Mapping[str, str]  # of the further columns that it gives
    row_bytes: int

    @property
    def rows(self) -> int:
        return self.chunk.rows

    @property
    def text_bytes(self) -> int:
        return self.rows * self.row_bytes

    def frames(self, rows: int, names: Sequence[str] | None = None) -> Iterator[Frame]:
        aliases = {name: alias for name, alias in self.aliases.items() if names is None or alias in names}
        stored = list(dict.fromkeys([*(pair.in_table.name for pair in self.pairs), *aliases]))
        for frame in self.chunk.frames(rows, stored):
            key = key_of(host_engine(), *(pair.cast(frame[pair.in_table.name]) for pair in self.pairs))
            yield {KEY_COLUMN: key} | {alias: frame[name] for name, alias in aliases.items()}


@dataclass(frozen=True)
class _Finder:
    """Finds the table's row for each key. A key with no match gets the row after the table's last."""

    keys: Table | None  # None on the way to a shard
    dtype: str
    has_repeats: bool
    index_bytes: int
    owner: str
    key_names: tuple[str, ...]  # in the table

    @property
    def table(self) -> Table:
        assert self.keys is not None
        return self.keys

    def index(self, engine: Engine) -> KeyIndex:
        """Give the index on this engine. The table keeps it."""
        return self.table.derived(("index", engine.name), partial(self._build_index, engine))

    def _build_index(self, engine: Engine) -> KeyIndex:
        batches = (engine.from_arrow(frame[KEY_COLUMN]) for frame in self.table.frames())
        if self.has_repeats:
            return RepeatedIndex(engine, engine.concat(list(batches)), self.dtype)
        return UniqueIndex(engine, batches, self.table.rows)

    def __call__(self, engine: Engine, key: Column, copy: Column | None = None) -> Column:
        numbers = None if copy is None else engine.words(copy)
        return engine.from_words(self.index(engine).find(key, numbers), "int64")


@dataclass(frozen=True)
class JoinLookup(KeyedLookup):
    """What the look-ups of a join share. Their table may have a null key, and any number of rows for one key."""

    finder: _Finder

    def prepare(self, engine: Engine) -> KeyIndex:
        return self.finder.index(engine)

    @property
    def owner(self) -> str:
        return self.finder.owner

    @property
    def sharding(self) -> Sharding:
        return _hash_of

    @staticmethod
    def rows_to_shard(frame: Frame) -> Frame:
        return {HASHED: _hash_of(host_engine(), frame[KEY_COLUMN]), **frame}


def _hash_of(engine: Engine, key: Column) -> Column:
    """Give a hash that is never null, so that null keys come to one shard as well."""
    return hash_buckets(engine, [key], _HASHES)


@dataclass(frozen=True)
class _Count(JoinLookup):
    """Counts the table's rows that have each key."""

    label = "count matches"
    result_dtype = "int64"

    @property
    def used(self) -> Table:
        return self.finder.table

    @property
    def memory_bytes(self) -> int:
        return self.finder.index_bytes

    def __call__(self, engine: Engine, key: Column) -> Column:
        return engine.from_words(self.prepare(engine).count(key), "int64")

    def for_shards(self) -> ShardLookup:
        return _Count(replace(self.finder, keys=None))._on_shard

    def for_pieces(self) -> PiecewiseJoin | None:
        return partial(count_in_pieces, self.finder.dtype) if self.finder.has_repeats else None

    def _on_shard(self, shard: Table) -> Compute:
        return _Count(replace(self.finder, keys=shard))


@dataclass(frozen=True)
class Fetch(JoinLookup, RowLookup):
    """Gives one of the table's columns at each key's row, and null where there is no match."""

    label = "join"

    table: Table | None  # None on the way to a shard
    alias: str
    column: ColumnSchema = field(compare=False)
    value_bytes: int  # of the column's average value
    table_bytes: int  # of all the table's columns

    @property
    def used(self) -> Table:
        assert self.table is not None
        return self.table

    @property
    def result_dtype(self) -> str:
        return self.column.dtype

    @property
    def gives_lists(self) -> bool:
        return self.column.is_list

    @property
    def row_bytes(self) -> int:
        """The memory for one row of the result, whose value is held once more while it is written."""
        return 2 * self.value_bytes

    @property
    def memory_bytes(self) -> int:
        return self.finder.index_bytes + 2 * self.table_bytes

    @property
    def columns_to_shard(self) -> Sequence[str]:
        return [KEY_COLUMN, self.alias]

    @property
    def find_rows(self) -> Compute:
        return self.finder

    def take(self, engine: Engine, rows: Column) -> Column:
        return engine.take(self.used.column(engine, self.alias, self._read_column), rows)

    def _read_column(self) -> Column:
        return with_null_row(*(frame[self.alias] for frame in self.used.frames([self.alias])))

    def for_shards(self) -> ShardLookup:
        return replace(self, finder=replace(self.finder, keys=None), table=None)._on_shard

    def for_pieces(self) -> PiecewiseJoin | None:
        return partial(fetch_in_pieces, self.finder.dtype) if self.finder.has_repeats else None

    def _on_shard(self, shard: Table) -> Compute:
        return replace(self, finder=replace(self.finder, keys=shard), table=shard)
