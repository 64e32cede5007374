"""The Join node, for tables that do not fit in memory: vocabularies, and figures by key.

The tables and the data's keys each go through an exchange by hash. One task builds each shard of a table, and applies
the look-ups to that shard's keys. The results go back by row id, so the data's other columns never move.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import pyarrow.compute as pc

from gpu_etl.clusters.resources import power_of_two, release_freed
from gpu_etl.core.diagnostics import Diagnostics
from gpu_etl.engines import host_engine, moved
from gpu_etl.engines.arrow_types import elements
from gpu_etl.engines.base import Column, Engine, Frame, concat_frames, frame_rows
from gpu_etl.engines.keyed.keys import key_of
from gpu_etl.execution import passes
from gpu_etl.execution.context import Execution
from gpu_etl.execution.nodes import row_order
from gpu_etl.execution.reading import ComputedRows, compute_run
from gpu_etl.execution.tasks import Context, Run
from gpu_etl.plan import physical
from gpu_etl.plan.expressions import Expression, substituted
from gpu_etl.plan.lowering import innermost_lookups, lower, tables_beyond
from gpu_etl.plan.projection import Projection
from gpu_etl.shuffle.blocks import MapOutput
from gpu_etl.shuffle.partitioning import HASHED, ROW_ID, ByHash, ByRowId
from gpu_etl.shuffle.reader import read_shard
from gpu_etl.shuffle.writer import ShuffleWriter, SpillPolicy, Streams, written_to
from gpu_etl.sources.partition import Partition, record_rows
from gpu_etl.stats.table import Chunk, KeyedLookup, ShardLookup, Table, held_table

MOST_SPARE_SHARDS = 64  # beyond what memory asks for, to keep threads busy


class _Request(NamedTuple):
    """The look-ups that have one table and the same arguments, which are therefore sent once."""

    table: Table
    arguments: Sequence[Expression]
    functions: dict[str, KeyedLookup]  # by the column that each gives

    @property
    def any_function(self) -> KeyedLookup:
        return next(iter(self.functions.values()))


class _SentKeys(NamedTuple):
    streams: Streams  # by the number of the request
    rows: list[int]
    lists: list[int]  # the requests whose keys are the elements of lists
    diagnostics: Diagnostics


class _ShardWork(NamedTuple):
    """What the tasks of one table's shards share."""

    table_outputs: Sequence[MapOutput]
    shards: int
    keys: Mapping[int, Sequence[MapOutput]]  # by the number of the request
    lookups: Mapping[int, Mapping[str, ShardLookup]]


def run_join(node: physical.Join, partitions: Sequence[Partition], execution: Execution) -> list[Partition]:
    if not partitions:
        return []
    requests = _group_requests(node.lookups)
    shards = _count_shards(requests, execution)
    execution = execution.within(*shards.values())
    runner, policy = execution.runner, execution.spill_to_disk("A join")
    budget = runner.resources.largest_shard
    table_outputs = _partition_tables(requests, shards, policy, execution)

    arguments = {
        f"{n} {place}": own for n, request in enumerate(requests) for place, own in enumerate(request.arguments)
    }
    keys = Projection(arguments, batch_bytes=execution.limits.batch_bytes)
    partitioners = {number: ByHash(shards[request.table]) for number, request in enumerate(requests)}
    runs = passes.long_runs(partitions, runner)
    sent = execution.map_runs(partition_keys, (keys, partitioners, policy, budget), runs, "send keys of")
    record_rows(partitions, [rows for task in sent for rows in task.rows])
    execution.add_diagnostics(*(task.diagnostics for task in sent))

    by_table = [_shard_work(table, requests, table_outputs[table], shards[table], sent) for table in shards]
    work = {(number, shard): (number, shard) for number, own in enumerate(by_table) for shard in range(own.shards)}
    shared = by_table, row_order.to_partitions(len(partitions)), policy, budget
    results = runner.map(probe_shard, shared, work, f"look up {execution.view.name}", len(work))

    lists = {number for task in sent for number in task.lists}
    attachments: dict[Hashable, row_order.Attachment] = {
        number: row_order.Attachment(list(request.functions), request.arguments[0] if number in lists else None)
        for number, request in enumerate(requests)
    }
    inboxes = row_order.deliver(list(attachments), results, len(partitions), policy, execution)
    return row_order.attach(partitions, attachments, inboxes, keys.reads, runner.scratch)


def _group_requests(lookups: Mapping[str, physical.Lookup]) -> list[_Request]:
    requests: dict[Hashable, _Request] = {}
    for name, (function, arguments) in lookups.items():
        request = requests.setdefault((function.used, *arguments), _Request(function.used, arguments, {}))
        request.functions[name] = function
    return list(requests.values())


def _count_shards(requests: Sequence[_Request], execution: Execution) -> dict[Table, int]:
    """Give each table enough shards that one fits a task, and that no thread is idle."""
    runner, sizes = execution.runner, {request.table: request.any_function.memory_bytes for request in requests}
    threads_each = runner.resources.threads / len(sizes)
    spare = runner.checkpointed("shards", lambda: power_of_two(min(threads_each, MOST_SPARE_SHARDS)))
    return {
        table: max(spare, runner.shard_count(("table", number), runner.resources.table_shards(nbytes)))
        for number, (table, nbytes) in enumerate(sizes.items())
    }


def _partition_tables(
    requests: Sequence[_Request], shards: Mapping[Table, int], policy: SpillPolicy, execution: Execution
) -> dict[Table, list[MapOutput]]:
    choosers = {request.table: request.any_function.rows_to_shard for request in requests}
    work = {
        (number, place, chunk.rows, getattr(chunk, "sha256", "")): (number, chunk, choosers[table], shards[table])
        for number, table in enumerate(shards)
        for place, chunk in enumerate(table.chunks)
    }
    runner, title = execution.runner, f"send tables for {execution.view.name}"
    tasks = runner.map(partition_table, (policy, runner.resources.largest_shard), work, title, len(work))
    return {table: [own.output for own in written_to(number, tasks)] for number, table in enumerate(shards)}


def partition_table(
    context: Context,
    policy: SpillPolicy,
    budget: int,
    stream: int,
    chunk: Chunk,
    choose: Callable[[Frame], Frame],
    shards: int,
) -> Streams:
    writer = ShuffleWriter(policy, {stream: ByHash(shards)}, budget)
    for frame in chunk.frames(max(1, budget * chunk.rows // (32 * chunk.rows + chunk.text_bytes + 1))):
        writer.add(stream, dict(choose(frame)))
    context.channel.advance(chunk.rows, 1)
    return writer.finish()


def partition_keys(
    context: Context,
    keys: Projection,
    partitioners: Mapping[Hashable, ByHash],
    policy: SpillPolicy,
    budget: int,
    run: Run,
) -> _SentKeys:
    """Send each request's arguments with their row ids. `keys` names them by the request's number and their place."""
    writer, diagnostics, lists = ShuffleWriter(policy, partitioners, budget), Diagnostics(), set[int]()
    counts = Counter[tuple[int, int]]()  # of the keys sent so far, by request and partition

    def send(batch: ComputedRows) -> None:
        frame = moved(batch.frame, host_engine())
        for number in range(len(partitioners)):
            key, *others = (column for name, column in frame.items() if name.split()[0] == str(number))
            values = elements(key)
            if values is not key:
                lists.add(number)
            ids = row_order.row_ids(host_engine(), batch.number, counts[number, batch.number], len(values))
            counts[number, batch.number] += len(values)
            writer.add(number, {ROW_ID: ids, HASHED: values, **{str(n): own for n, own in enumerate(others)}})
        release_freed()

    rows = compute_run(context, run, keys, diagnostics, send)
    return _SentKeys(writer.finish(), rows, sorted(lists), diagnostics)


def _shard_work(
    table: Table, requests: Sequence[_Request], outputs: Sequence[MapOutput], shards: int, sent: Sequence[_SentKeys]
) -> _ShardWork:
    own = {number: request for number, request in enumerate(requests) if request.table is table}
    keys = {
        number: [written.output for written in written_to(number, (task.streams for task in sent))] for number in own
    }
    lookups = {
        number: {name: f.for_shards() for name, f in request.functions.items()} for number, request in own.items()
    }
    return _ShardWork(outputs, shards, keys, lookups)


def probe_shard(
    context: Context,
    tables: Sequence[_ShardWork],
    back: ByRowId,
    policy: SpillPolicy,
    budget: int,
    table: int,
    shard: int,
) -> Streams:
    """Build one shard of a table, and apply the look-ups to all the keys that hash to it."""
    engine, work, probed = host_engine(), tables[table], 0
    rows = held_table(concat_frames(engine, read_shard(engine, work.table_outputs, shard, work.shards)))
    writer = ShuffleWriter(policy, dict.fromkeys(work.keys, back), budget)
    for number, outputs in work.keys.items():
        functions = {name: lookup(rows) for name, lookup in work.lookups[number].items()}
        for output in outputs:
            [keys] = read_shard(engine, [output], shard, work.shards)
            ids, *arguments = keys.values()
            writer.add(
                number, {ROW_ID: ids, **{name: function(engine, *arguments) for name, function in functions.items()}}
            )
            probed += frame_rows(keys)
            context.channel.check()
    context.channel.advance(probed, 1)
    return writer.finish()


def with_joins(
    projection: Projection, partitions: Sequence[Partition], execution: Execution
) -> tuple[Projection, Sequence[Partition]]:
    """Run the joins of a projection that has no stages. It is for a node that learns late what to compute."""
    plan = lower(projection, execution.limits)
    for node in reversed(list(physical.nodes_of(plan))):
        if isinstance(node, physical.Join):
            partitions = run_join(node, partitions, execution.within(node.name))
    return plan.columns, partitions


def for_few_rows(expressions: Iterable[Expression], budget: int) -> dict[Expression, Expression]:
    """Rewrite expressions for a few rows and no exchange: a table that does not fit is read through for each batch."""
    given = rewritten = list(expressions)
    large = tables_beyond(given, budget)
    while calls := innermost_lookups(rewritten, large):
        rewritten = substituted(
            rewritten, {call: replace(call, function=_ReadThrough(call.function)) for call in calls}
        )
    return dict(zip(given, rewritten, strict=True))


@dataclass(frozen=True)
class _ReadThrough:
    """Applies a look-up, on the host, to the shard of its table that has just the given keys."""

    lookup: Any  # a KeyedLookup

    def __call__(self, engine: Engine, key: Column, *others: Column) -> Column:
        parts = []
        for frame in map(self.lookup.rows_to_shard, self.lookup.used.frames()):
            is_wanted = pc.is_in(frame[HASHED], key_of(engine, elements(key)))
            parts.append({name: column.filter(is_wanted) for name, column in frame.items()})
        return self.lookup.for_shards()(held_table(concat_frames(engine, parts)))(engine, key, *others)
