"""The Join node, for tables that do not fit in memory: vocabularies, group statistics, and the user's own.

The tables and the data's keys each go through an exchange by hash. One task builds each shard of a table, and applies
the look-ups to that shard's keys. The results go back by row id, so the data's other columns never move.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from gpu_etl.clusters.resources import power_of_two, release_freed
from gpu_etl.core.diagnostics import Diagnostics
from gpu_etl.engines import host_engine
from gpu_etl.engines.base import Column, Engine, Frame
from gpu_etl.execution import passes
from gpu_etl.execution.context import Execution
from gpu_etl.execution.nodes import row_order
from gpu_etl.execution.nodes.shards import Probing, RequestWork, TableWork, argument_name, probe_shard
from gpu_etl.execution.reading import ComputedRows, compute_run
from gpu_etl.execution.tasks import Context, Run
from gpu_etl.plan import physical
from gpu_etl.plan.expressions import Expression
from gpu_etl.plan.lowering import lower
from gpu_etl.plan.projection import Projection
from gpu_etl.shuffle.partitioning import HASHED, ROW_ID, ByHash, block_of
from gpu_etl.shuffle.writer import ShuffleWriter, SpillPolicy, Streams, Written, written_to
from gpu_etl.sources.partition import Partition, record_rows
from gpu_etl.stats.table import Chunk, KeyedLookup, Sharding, Table, columns_to_shard

MOST_SPARE_SHARDS = 64  # beyond what memory asks for, to keep threads busy
RESULT_BYTES = 32  # of a result of one word, with its row id and what it takes to put it in order


class _Request(NamedTuple):
    """The look-ups that have one table and the same arguments, which are therefore sent once."""

    table: Table
    arguments: Sequence[Expression]
    functions: dict[str, KeyedLookup]  # by the column that each gives

    @property
    def any_function(self) -> KeyedLookup:
        return next(iter(self.functions.values()))

    @property
    def result_bytes(self) -> int:
        """The memory that the results for one key take."""
        return sum(RESULT_BYTES + function.row_bytes for function in self.functions.values())


class _Route(NamedTuple):
    """How one request's keys get to their shards."""

    arguments: Sequence[str]  # their names in the projection of all the keys
    sharding: Sharding
    shards: int


class _SentKeys(NamedTuple):
    streams: Streams  # by the number of the request
    rows: list[int]  # of each partition
    most_keys: list[int]  # that any request has sent from each partition
    lists: list[int]  # the requests whose keys are the elements of lists
    diagnostics: Diagnostics


def run_join(node: physical.Join, partitions: Sequence[Partition], execution: Execution) -> list[Partition]:
    """Send tables and keys to their shards, probe each shard, and attach the results to the partitions."""
    if not partitions:
        return []
    requests = _group_requests(node.lookups)
    shards = _count_shards(requests, execution)
    execution = execution.within(*shards.values())
    runner = execution.runner
    policy = execution.spill_to_disk("A join")
    budget = runner.resources.largest_shard
    table_outputs = _partition_tables(requests, shards, policy, execution)

    keys, routes = _plan_keys(requests, shards, execution.limits.batch_bytes)
    runs = passes.long_runs(partitions, runner)
    sent = execution.map_runs(partition_keys, (keys, routes, policy, budget), runs, "send keys of")
    record_rows(partitions, [rows for task in sent for rows in task.rows])

    # Results may be far wider than their keys, so a partition fetches them a batch's worth at a time.
    segment_rows = keys.batch_bytes // sum(request.result_bytes for request in requests)
    segments = row_order.Segments.of([count for task in sent for count in task.most_keys], segment_rows)
    tables = [_plan_shards(table, requests, table_outputs[table], shards[table], sent, execution) for table in shards]
    work = {(number, shard): (number, shard) for number, own in enumerate(tables) for shard in range(own.shards)}
    probing = Probing(tables, segments, policy, budget)
    probed = runner.map(probe_shard, (probing,), work, f"look up {execution.view.name}", len(work))
    execution.add_diagnostics(*(task.diagnostics for task in sent), *(task.diagnostics for task in probed))

    lists = {number for task in sent for number in task.lists}
    attachments: dict[Hashable, row_order.Attachment] = {
        number: _attachment(request, number in lists) for number, request in enumerate(requests)
    }
    results = [task.streams for task in probed]
    inboxes = row_order.deliver(list(attachments), results, segments.total, policy, execution)
    return row_order.attach(partitions, attachments, inboxes, keys.reads, runner.scratch, segments)


def _group_requests(lookups: Mapping[str, physical.Lookup]) -> list[_Request]:
    requests: dict[Hashable, _Request] = {}
    for name, (function, arguments) in lookups.items():
        request = requests.setdefault((function.used, *arguments), _Request(function.used, arguments, {}))
        request.functions[name] = function
    return list(requests.values())


def _attachment(request: _Request, keys_are_lists: bool) -> row_order.Attachment:
    """Describe the columns that a request's results add to the partitions."""
    list_columns = [name for name, function in request.functions.items() if function.gives_lists]
    lists = request.arguments[0] if keys_are_lists else None
    return row_order.Attachment(list(request.functions), lists, list_columns=list_columns)


def _count_shards(requests: Sequence[_Request], execution: Execution) -> dict[Table, int]:
    """Give each table enough shards that one fits a task, and that no thread is idle."""
    runner = execution.runner
    sizes = {request.table: request.any_function.memory_bytes for request in requests}
    threads_each = runner.resources.threads / len(sizes)
    spare = runner.checkpointed("shards", lambda: power_of_two(min(threads_each, MOST_SPARE_SHARDS)))
    return {
        table: max(spare, runner.shard_count(("table", number), runner.resources.table_shards(nbytes)))
        for number, (table, nbytes) in enumerate(sizes.items())
    }


def _partition_tables(
    requests: Sequence[_Request], shards: Mapping[Table, int], policy: SpillPolicy, execution: Execution
) -> dict[Table, list[Written]]:
    """Send each table's rows to its shards. Gives each table's map outputs, in the order of its rows."""
    work = {}
    for number, table in enumerate(shards):
        functions = [own for request in requests if request.table is table for own in request.functions.values()]
        how = columns_to_shard(functions), functions[0].rows_to_shard, shards[table]
        for place, chunk in enumerate(table.chunks):
            work[number, place, chunk.rows, getattr(chunk, "sha256", "")] = (number, chunk, *how)
    runner = execution.runner
    title = f"send tables for {execution.view.name}"
    tasks = runner.map(partition_table, (policy, runner.resources.largest_shard), work, title, len(work))
    return {table: written_to(number, tasks) for number, table in enumerate(shards)}


def partition_table(
    context: Context,
    policy: SpillPolicy,
    budget: int,
    stream: int,
    chunk: Chunk,
    names: Sequence[str] | None,
    choose: Callable[[Frame], Frame],
    shards: int,
) -> Streams:
    """Send one chunk of a table to its shards. It goes from a file to a file, so it stays on the host."""
    writer = ShuffleWriter(policy, {stream: ByHash(shards)}, budget)
    frame_rows = max(1, budget * chunk.rows // (32 * chunk.rows + chunk.text_bytes + 1))
    for frame in chunk.frames(frame_rows, names):
        writer.add(stream, dict(choose(frame)))
    context.channel.advance(chunk.rows, 1)
    return writer.finish()


class _Keys(NamedTuple):
    projection: Projection  # of all the requests' arguments
    routes: list[_Route]


def _plan_keys(requests: Sequence[_Request], shards: Mapping[Table, int], batch_bytes: int) -> _Keys:
    expressions: dict[str, Expression] = {}
    routes = []
    for number, request in enumerate(requests):
        own = {f"{number} {place}": argument for place, argument in enumerate(request.arguments)}
        expressions |= own
        routes.append(_Route(list(own), request.any_function.sharding, shards[request.table]))
    return _Keys(Projection(expressions, batch_bytes=batch_bytes), routes)


def partition_keys(
    context: Context, keys: Projection, routes: Sequence[_Route], policy: SpillPolicy, budget: int, run: Run
) -> _SentKeys:
    """Send each request's arguments to their shards, with their row ids."""
    engine = context.engine
    diagnostics = Diagnostics()
    partitioners = {number: ByHash(route.shards) for number, route in enumerate(routes)}
    writer = ShuffleWriter(policy, partitioners, budget, engine, diagnostics)
    lists = set[int]()
    counts = [Counter[int]() for _ in routes]  # of each request's keys so far, by partition

    def send(batch: ComputedRows) -> None:
        frames = []
        for number, route in enumerate(routes):
            key, *others = (batch.frame[name] for name in route.arguments)
            values, edges = engine.unlisted(key)
            if edges is not None:
                lists.add(number)
            ids = row_order.row_ids(engine, batch.number, counts[number][batch.number], len(values))
            frames.append({ROW_ID: ids} | _key_columns(engine, route.sharding, values, others))
        # Nothing above has counted or sent a row, so the batch can come again if the device had no room.
        for number, frame in enumerate(frames):
            counts[number][batch.number] += len(frame[ROW_ID])
            writer.add(number, frame)
        release_freed()

    rows = compute_run(context, run, keys, diagnostics, send, writer.flush)
    most_keys = [max(own[number] for own in counts) for number in range(run.first, run.first + len(rows))]
    return _SentKeys(writer.finish(), rows, most_keys, sorted(lists), diagnostics)


def _key_columns(engine: Engine, sharding: Sharding, key: Column, others: Sequence[Column]) -> Frame:
    """Give the columns that go to a shard. A key that is hashed as it is goes only once."""
    frame = {argument_name(place): column for place, column in enumerate([key, *others])}
    frame[HASHED] = sharding(engine, key) if sharding else frame.pop(argument_name(0))
    return frame


def _plan_shards(
    table: Table,
    requests: Sequence[_Request],
    written: Sequence[Written],
    shards: int,
    sent: Sequence[_SentKeys],
    execution: Execution,
) -> TableWork:
    """Gather what the tasks of one table's shards need."""
    own = {number: request for number, request in enumerate(requests) if request.table is table}
    work = {}
    for number, request in own.items():
        keys = [part.output for part in written_to(number, (task.streams for task in sent))]
        lookups = {name: function.for_shards() for name, function in request.functions.items()}
        in_pieces = request.any_function.for_pieces()
        work[number] = RequestWork(keys, len(request.arguments), lookups, in_pieces, request.result_bytes)

    block_rows = sum((host_engine().words(part.summary.rows) for part in written), np.zeros(shards, np.int64))
    shard_rows = [int(block_rows[block_of(shard, shards)]) for shard in range(shards)]
    memory_bytes = next(iter(own.values())).any_function.memory_bytes
    most_rows = max(1, table.rows * execution.runner.resources.largest_table_shard // max(1, memory_bytes))
    return TableWork([part.output for part in written], shard_rows, most_rows, work)


def with_joins(
    projection: Projection, partitions: Sequence[Partition], execution: Execution
) -> tuple[Projection, Sequence[Partition]]:
    """Run the joins of a projection that has no stages. It is for a node that learns late what to compute."""
    plan = lower(projection, execution.view, execution.limits)
    for node in reversed(list(physical.nodes_of(plan))):
        if isinstance(node, physical.Join):
            partitions = run_join(node, partitions, execution.within(node.name))
    return plan.columns, partitions
