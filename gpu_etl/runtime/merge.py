"""From the scans' keyed rows to fitted tables.

A statistic whose rows fit one task is merged, sorted and numbered there. A larger one is merged in shards by hash, and
each shard is left sorted, in blocks. The blocks' first rows show where to cut the table into ranges. A range's task
reads the blocks that may reach into it, and knows from those it skipped how many rows come before its own.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import pyarrow as pa

from gpu_etl.engines import host_engine, moved
from gpu_etl.engines.base import Engine, Frame, concat_frames, frame_rows, take_frame
from gpu_etl.findings import Findings
from gpu_etl.io.scratch import Scratch
from gpu_etl.runtime import exchange
from gpu_etl.runtime.exchange import Outbox, Parcel
from gpu_etl.runtime.pieces import on_device_or_host
from gpu_etl.runtime.resources import shard_count
from gpu_etl.runtime.runner import Runner
from gpu_etl.runtime.stage import Context, Held
from gpu_etl.runtime.tables import TableStore
from gpu_etl.stats.base import KeyedStatistic, Totals
from gpu_etl.stats.table import Chunk

Produced = Sequence[Sequence[Parcel]]


@dataclass(frozen=True)
class _Settings:
    statistics: Mapping[int, KeyedStatistic]
    shard_bytes: int
    allowance: int
    scratch: Scratch | None
    store: TableStore


class _Shard(NamedTuple):
    statistic: int
    number: int
    among: int
    shard_bytes: int  # decides its blocks


class _Sorted(NamedTuple):
    """A merged shard."""

    block_rows: int
    block_bytes: int
    heads: Frame  # the first row of each block


class _Range(NamedTuple):
    """The rows from `low` on, and before `high`. Each is a frame of one row, or of none at an end of the table."""

    statistic: int
    low: Frame
    high: Frame
    blocks: Sequence[tuple[int, int]]  # of each shard
    skipped: int  # the rows in the blocks before those


@dataclass
class Merged:
    totals: list[tuple[int, Totals]] = field(default_factory=list)
    chunks: list[tuple[int, Chunk]] = field(default_factory=list)  # each table's are in order
    findings: Findings = field(default_factory=Findings)
    shards: dict[_Shard, _Sorted] = field(default_factory=dict)


def merge(
    statistics: Mapping[int, KeyedStatistic],
    sizes: Mapping[int, int],
    scanned: Produced | Held,
    runner: Runner,
    store: TableStore | None,
    name: str,
    hold: bool,
) -> list[Merged]:
    resources, total = runner.resources, sum(sizes.values())
    limit = resources.shard_bytes(total)
    # An earlier run's shards are kept to, unless they no longer fit.
    limit = min(runner.remembered("shard bytes", lambda: limit), resources.largest_shard)
    whole = min(runner.remembered("unsharded bytes", lambda: resources.unsharded_bytes(total)), resources.largest_shard)
    counts = {n: shard_count(sizes[n], limit, whole) for n in sorted(sizes, key=lambda n: -sizes[n])}
    small = [_Shard(number, 0, 1, 0) for number, count in counts.items() if count == 1]
    large = [_Shard(number, n, count, limit) for number, count in counts.items() if count > 1 for n in range(count)]
    bins = min(len(small), runner.remembered("merge tasks", lambda: 4 * resources.threads))
    groups = [*((shard,) for shard in large), *(tuple(small[n::bins]) for n in range(bins))]
    allowance = resources.exchange_allowance(len(large)) if hold else 0
    store = store or TableStore.of(runner, len(small) + len(large))
    settings = _Settings(statistics, limit, allowance, runner.scratch, store)

    work = {group: (group,) for group in groups}
    merged, reports = runner.produce(_merge, (settings, scanned), work, f"merge {name}", len(small + large), hold=hold)
    found = {shard: described for report in reports for shard, described in report.shards.items()}
    parts = {
        (number, count, limit, n): (part,)
        for number, count in counts.items()
        if count > 1
        for n, part in enumerate(
            _ranges(number, settings, [found[_Shard(number, s, count, limit)] for s in range(count)])
        )
    }
    numbered = runner.map(_number, (settings, merged), parts, f"number {name}", len(parts), recorded=not hold)
    return [Merged(report.totals, report.chunks, report.findings) for report in reports] + numbered


def _merge(
    context: Context, settings: _Settings, scanned: Produced, shards: Sequence[_Shard]
) -> tuple[list[Parcel], Merged]:
    result, outbox = Merged(), Outbox(settings.scratch, settings.allowance)
    for shard in shards:
        work = partial(_merged_shard, settings, exchange.named(scanned, shard.statistic), shard)
        frame, totals = on_device_or_host(context.engine, result.findings, work)
        result.totals.append((shard.statistic, totals))
        if shard.among == 1:
            result.chunks.append((shard.statistic, settings.store.keep(frame)))
        else:
            frame = moved(frame, host_engine())
            rows, size = frame_rows(frame), exchange.frame_bytes(frame)
            # A range reads up to two blocks of each shard that it does not need: half its own size at the most.
            block = max(1, rows * shard.shard_bytes // (4 * shard.among * max(1, size)))
            heads = take_frame(host_engine(), frame, pa.array(range(0, rows, block), pa.int64()))
            result.shards[shard] = _Sorted(block, size // max(1, frame_rows(heads)), heads)
            outbox.send([((shard.statistic, shard.number), exchange.in_blocks(frame, block))], size)
        context.channel.advance(frame_rows(frame), 1)
    return outbox.parcels, result


def _merged_shard(
    settings: _Settings, bundles: Sequence[exchange.Bundle], shard: _Shard, engine: Engine
) -> tuple[Frame, Totals]:
    statistic = settings.statistics[shard.statistic]
    engine = host_engine() if statistic.on_host else engine
    frame, totals = statistic.merge_rows(engine, exchange.receive(engine, bundles, shard.number, shard.among))
    return statistic.finish_rows(engine, frame, 0) if shard.among == 1 else frame, totals


def _ranges(number: int, settings: _Settings, shards: Sequence[_Sorted]) -> Iterator[_Range]:
    statistic, engine = settings.statistics[number], host_engine()
    heads = concat_frames(engine, [shard.heads for shard in shards])
    owners = [n for n, shard in enumerate(shards) for _ in range(frame_rows(shard.heads))]

    def rows_at(*rows: int) -> Frame:
        return take_frame(engine, heads, pa.array(rows, pa.int64()))

    seen, size = [0] * len(shards), 0  # how many blocks of each shard start before this row
    low, firsts, skipped = rows_at(), list(seen), 0
    for row in statistic.order(engine, heads).to_pylist():
        if size >= settings.shard_bytes:
            yield _Range(number, low, rows_at(row), list(zip(firsts, seen, strict=True)), skipped)
            low, firsts, size = rows_at(row), [max(0, blocks - 1) for blocks in seen], 0
            skipped = sum(first * shard.block_rows for first, shard in zip(firsts, shards, strict=True))
            if statistic.most_rows is not None and skipped >= statistic.most_rows:
                return
        seen[owners[row]] += 1
        size += shards[owners[row]].block_bytes
    yield _Range(number, low, rows_at(), list(zip(firsts, seen, strict=True)), skipped)


def _number(context: Context, settings: _Settings, merged: Produced, part: _Range) -> Merged:
    result, statistic = Merged(), settings.statistics[part.statistic]
    parcels = {name: bundle for parcels in merged for parcel in parcels for name, bundle in parcel.items()}
    runs = [(parcels[part.statistic, n], *blocks) for n, blocks in enumerate(part.blocks) if blocks[0] < blocks[1]]

    def numbered(engine: Engine) -> Frame:
        # The bounds go first, so that the stable sort puts each just before the row that it is a copy of.
        blocks = [part.low, part.high, *(frame for run in exchange.read(runs) for frame in run)]
        frame, blocks = moved(concat_frames(host_engine(), blocks), engine), []
        order, has_low = statistic.order(engine, frame), frame_rows(part.low)
        places = engine.to_arrow(order)
        before = places.index(0).as_py() if has_low else 0
        start, stop = before + has_low, places.index(has_low).as_py() if frame_rows(part.high) else len(places)
        if statistic.most_rows is not None:
            stop = min(stop, start + max(0, statistic.most_rows - part.skipped - before))
        return statistic.finish_rows(engine, take_frame(engine, frame, order[start:stop]), part.skipped + before)

    frame = on_device_or_host(host_engine() if statistic.on_host else context.engine, result.findings, numbered)
    if frame_rows(frame) or not frame_rows(part.low):  # even an empty table has one chunk
        result.chunks.append((part.statistic, settings.store.keep(frame)))
    context.channel.advance(frame_rows(frame), 1)
    return result
