"""Finding the look-ups whose tables do not fit in memory, and applying them to a few rows without an exchange."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace

from gpu_etl.engines import host_engine
from gpu_etl.engines.base import Column, Engine, Frame, concat_frames
from gpu_etl.engines.host import on_host
from gpu_etl.engines.host.rows import rows_among
from gpu_etl.plan.expressions import Call, Expression, arguments, bases, substituted
from gpu_etl.plan.stages import Stage
from gpu_etl.shuffle.partitioning import HASHED
from gpu_etl.stats.table import KeyedLookup, Table, columns_to_shard, held_table, within_budget


def function_of(call: Call) -> KeyedLookup:
    """Give the function of a call that is known to be a look-up."""
    assert isinstance(call.function, KeyedLookup)
    return call.function


def lookups_in(expressions: Iterable[Expression]) -> list[Call]:
    """List the look-ups that these expressions make."""
    calls = [part for part in bases(*expressions) if isinstance(part, Call)]
    return [call for call in calls if isinstance(call.function, KeyedLookup)]


def tables_beyond(expressions: Iterable[Expression], budget: int) -> set[Table]:
    """Give the tables that these expressions use and that do not fit. The budget goes to the smallest ones first."""
    sizes = {function.used: function.memory_bytes for function in map(function_of, lookups_in(expressions))}
    return sizes.keys() - within_budget(sizes, budget)


def innermost_lookups(expressions: Iterable[Expression], tables: set[Table]) -> Sequence[Call]:
    """Give the look-ups in these tables whose arguments need no such look-up themselves."""

    def is_wanted(call: Call) -> bool:
        return function_of(call).used in tables

    calls = filter(is_wanted, lookups_in(expressions)) if tables else ()
    return [call for call in calls if not any(map(is_wanted, lookups_in(arguments(call))))]


def for_few_rows(expressions: Iterable[Expression], budget: int) -> dict[Expression, Expression]:
    """Rewrite expressions for a few rows and no exchange: a table that does not fit is read through for each batch."""
    given = rewritten = list(expressions)
    large = tables_beyond(given, budget)
    while calls := innermost_lookups(rewritten, large):
        requests: dict[Hashable, list[Call]] = {}
        for call in calls:
            requests.setdefault((function_of(call).used, *arguments(call)), []).append(call)
        changes: dict[Expression, Expression] = {}
        for together in requests.values():
            results = replace(together[0], function=_ReadThrough(tuple(map(function_of, together))))
            changes |= {call: Call(results, _Pick(place), blame=call.blame) for place, call in enumerate(together)}
        rewritten = substituted(rewritten, changes)
    return dict(zip(given, rewritten, strict=True))


def stages_for_few_rows(stages: Iterable[Stage], budget: int) -> list[Stage]:
    """Rewrite the inputs of filters as `for_few_rows` does."""
    rewritten = []
    for stage in stages:
        changes = for_few_rows(stage.inputs.values(), budget)
        rewritten.append(replace(stage, inputs={name: changes[own] for name, own in stage.inputs.items()}))
    return rewritten


@dataclass(frozen=True)
class _ReadThrough:
    """Applies look-ups of one table to the shard of it that has just the given keys. It gives a list of columns."""

    lookups: Sequence[KeyedLookup]

    def __call__(self, engine: Engine, key: Column, *others: Column) -> list[Column]:
        first = self.lookups[0]
        values = engine.unlisted(key)[0]
        shard_key = first.sharding(engine, values) if first.sharding else values
        [wanted] = on_host(engine, "the keys to read from a large table", shard_key)
        parts: list[Frame] = []
        for frame in first.used.frames(columns_to_shard(self.lookups)):
            parts.append(rows_among(first.rows_to_shard(frame), HASHED, wanted))
        shard = held_table(concat_frames(host_engine(), parts))
        return [lookup.for_shards()(shard)(engine, key, *others) for lookup in self.lookups]


@dataclass(frozen=True)
class _Pick:
    """Takes one column of those that a _ReadThrough gives."""

    place: int

    def __call__(self, engine: Engine, columns: Sequence[Column]) -> Column:
        return columns[self.place]
