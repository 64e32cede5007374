"""From the scans' keyed rows to fitted tables.

A statistic whose rows fit one task is merged, sorted and numbered there. A larger one is merged in shards by hash,
each of which leaves a sorted run. Those go through an exchange by range, and each range's task numbers its own rows.
"""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from gpu_etl.clusters.resources import shard_count
from gpu_etl.core.diagnostics import Diagnostics
from gpu_etl.engines import host_engine, moved
from gpu_etl.engines.base import Engine, Frame, concat_frames, frame_rows, slice_frame, take_frame
from gpu_etl.engines.fallback import on_device_or_host
from gpu_etl.execution.runner import Runner
from gpu_etl.execution.sinks.scan import Flush
from gpu_etl.execution.tables import TableStore
from gpu_etl.execution.tasks import Context, Held
from gpu_etl.shuffle.blocks import BlockRange, MapOutput, frame_bytes, read_blocks
from gpu_etl.shuffle.partitioning import ByRange
from gpu_etl.shuffle.reader import KeyRange, choose_bounds, cut_ranges, read_shard
from gpu_etl.shuffle.writer import BlockIndex, ShuffleWriter, SpillPolicy
from gpu_etl.stats.base import KeyedStatistic, TableLayout, Totals
from gpu_etl.stats.table import Chunk

FlushesByTask = Sequence[Sequence[Flush]]


class TableId(NamedTuple):
    """One of the tables that a pass makes: a statistic's own, by its number in the pass, or its remainder."""

    statistic: int
    is_remainder: bool = False


@dataclass(frozen=True)
class _Settings:
    statistics: Mapping[int, KeyedStatistic]
    policy: SpillPolicy
    store: TableStore

    def layout(self, table: TableId) -> TableLayout:
        statistic = self.statistics[table.statistic]
        layout = statistic.remainder if table.is_remainder else statistic
        assert layout is not None
        return layout


class _Shard(NamedTuple):
    statistic: int
    number: int
    among: int
    shard_bytes: int  # decides the size of its run's blocks


@dataclass
class Merged:
    """What one task gives. Statistics are known by their numbers in the pass."""

    totals: list[tuple[int, Totals]] = field(default_factory=list)
    chunks: list[tuple[TableId, Chunk]] = field(default_factory=list)  # each table's are in order
    diagnostics: Diagnostics = field(default_factory=Diagnostics)
    runs: list[tuple[TableId, BlockIndex]] = field(default_factory=list)


def merge(
    statistics: Mapping[int, KeyedStatistic],
    sizes: Mapping[int, int],
    scanned: FlushesByTask | Held,
    runner: Runner,
    store: TableStore | None,
    name: str,
    hold: bool,
) -> list[Merged]:
    """Merge what the scans sent, which is `sizes` bytes for each statistic. With `hold`, runs may stay in memory."""
    resources = runner.resources
    total = sum(sizes.values())
    # An earlier run's shards are kept to, unless they no longer fit.
    limit = min(runner.checkpointed("shard bytes", lambda: resources.shard_bytes(total)), resources.largest_shard)
    whole = min(
        runner.checkpointed("unsharded bytes", lambda: resources.unsharded_bytes(total)), resources.largest_shard
    )
    counts = {n: shard_count(sizes[n], limit, whole) for n in sorted(sizes, key=lambda n: -sizes[n])}
    small = [_Shard(number, 0, 1, 0) for number, count in counts.items() if count == 1]
    sharded = {
        number: [_Shard(number, n, count, limit) for n in range(count)] for number, count in counts.items() if count > 1
    }
    large = [shard for shards in sharded.values() for shard in shards]
    bins = min(len(small), runner.checkpointed("merge tasks", lambda: 4 * resources.threads))
    groups = [*((shard,) for shard in large), *(tuple(small[n::bins]) for n in range(bins))]
    policy = SpillPolicy(runner.scratch, resources.exchange_allowance(len(large)) if hold else 0)
    settings = _Settings(statistics, policy, store or TableStore.of(runner, len(small) + len(large)))

    work = {group: (group,) for group in groups}
    runs, merged = runner.produce(
        merge_shards, (settings, scanned), work, f"merge {name}", len(small + large), hold=hold
    )
    indexes: dict[TableId, list[BlockIndex]] = {}
    for table, index in (run for own in merged for run in own.runs):
        indexes.setdefault(table, []).append(index)
    # A range's checkpoint is named after its table's first shard, which says how the table was cut.
    ranges = {
        (sharded[table.statistic][0], table.is_remainder, number): (table, key_range)
        for table, own in indexes.items()
        for number, key_range in enumerate(_cut_table(settings.layout(table), own, limit))
    }
    return merged + runner.map(number_range, (settings, runs), ranges, f"number {name}", len(ranges), durable=not hold)


def _outputs_of(stream: Hashable, tasks: Iterable[Iterable[Flush]]) -> list[MapOutput]:
    return [flush[stream] for flushes in tasks for flush in flushes if stream in flush]


def merge_shards(
    context: Context, settings: _Settings, scanned: FlushesByTask, shards: Sequence[_Shard]
) -> tuple[list[Flush], Merged]:
    """Merge some shards. One that is a whole table is finished here, and any other is left as a sorted run."""
    result = Merged()
    writer = ShuffleWriter(settings.policy)
    runs = []
    for shard in shards:
        statistic = settings.statistics[shard.statistic]
        work = partial(_merge_shard, statistic, _outputs_of(shard.statistic, scanned), shard)
        frames, totals = on_device_or_host(context.engine, result.diagnostics, work)
        result.totals.append((shard.statistic, totals))
        for table, frame in frames.items():
            if shard.among == 1:
                result.chunks.append((table, settings.store.keep(frame)))
                continue
            # A range reads up to two blocks of each run that it does not need: half its own size at the most.
            partitioner = ByRange(settings.layout(table).sort_keys, shard.shard_bytes // (4 * shard.among))
            blocks = partitioner.cut(moved(frame, host_engine()))
            result.runs.append((table, BlockIndex.of(blocks, partitioner)))
            runs.append(writer.keep([(table, blocks)], frame_bytes(frame)))
        context.channel.advance(frame_rows(frames[TableId(shard.statistic)]), 1)
    return runs, result


def _merge_shard(
    statistic: KeyedStatistic, outputs: Sequence[MapOutput], shard: _Shard, engine: Engine
) -> tuple[dict[TableId, Frame], Totals]:
    """Give a shard's rows for each of the statistic's tables, and its totals."""
    merged = statistic.merge_rows(engine, read_shard(engine, outputs, shard.number, shard.among))
    is_whole = shard.among == 1
    frames = {TableId(shard.statistic): statistic.finish_rows(engine, merged.rows, 0) if is_whole else merged.rows}
    if merged.remainder is not None:
        frames[TableId(shard.statistic, is_remainder=True)] = merged.remainder
    return frames, merged.totals


def _cut_table(layout: TableLayout, runs: Sequence[BlockIndex], range_bytes: int) -> list[KeyRange]:
    """Cut a table's sorted runs into ranges, leaving out those that lie wholly beyond its greatest length."""
    first, *rest = cut_ranges(runs, layout.sort_keys, choose_bounds(runs, layout.sort_keys, range_bytes))
    return [first, *(own for own in rest if layout.most_rows is None or own.skipped_rows < layout.most_rows)]


def number_range(
    context: Context, settings: _Settings, merged: FlushesByTask, table: TableId, key_range: KeyRange
) -> Merged:
    """Sort one range of a table, and number its rows after those that come before it."""
    result = Merged()
    layout = settings.layout(table)
    runs = _outputs_of(table, merged)

    def sort_and_number(engine: Engine) -> Frame:
        frame, rows_before = _read_range(key_range, runs)
        frame = moved(frame, engine)
        room = None if layout.most_rows is None else max(0, layout.most_rows - rows_before)
        return layout.finish_rows(engine, take_frame(engine, frame, layout.order(engine, frame)[:room]), rows_before)

    frame = on_device_or_host(context.engine, result.diagnostics, sort_and_number)
    is_first = not frame_rows(key_range.low)
    if frame_rows(frame) or is_first:  # even an empty table has one chunk
        result.chunks.append((table, settings.store.keep(frame)))
    context.channel.advance(frame_rows(frame), 1)
    return result


def _read_range(key_range: KeyRange, runs: Sequence[MapOutput]) -> tuple[Frame, int]:
    """Give a range's rows, and how many of the table's rows come before them."""
    parts = list(key_range.read(runs))
    if not parts:  # the table is empty, and any block tells its types
        [[block]] = read_blocks([BlockRange(runs[0], 0, 1)])
        return slice_frame(block, 0, 0), 0
    frame = concat_frames(host_engine(), [block for part in parts for block in part.frames])
    return frame, key_range.skipped_rows + sum(part.rows_below for part in parts)
