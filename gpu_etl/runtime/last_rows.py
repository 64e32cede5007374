"""Finding each key's last rows, for a split.

A row's place is its number among all the rows. Tasks keep each key's last few, which go through the exchange by the
key's hash. Each shard then leaves the places that are held out, in buckets by place.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpu_etl.engines import host_engine
from gpu_etl.engines.base import Frame, concat_frames, frame_rows, take_frame
from gpu_etl.engines.cpu.buffers import Array
from gpu_etl.engines.host.text_order import TextOrder
from gpu_etl.errors import ClusterError
from gpu_etl.findings import Findings
from gpu_etl.io.partition import Partition, ReadType
from gpu_etl.io.scratch import Scratch
from gpu_etl.runtime import exchange, passes
from gpu_etl.runtime.exchange import Stored
from gpu_etl.runtime.pieces import Piece, Reading
from gpu_etl.runtime.resources import power_of_two
from gpu_etl.runtime.runner import Runner
from gpu_etl.runtime.split_rules import SplitOptions, sort_keys
from gpu_etl.runtime.stage import Context, Run

MOST_BUCKETS = 1024
ROW_BYTES = 48  # of a key, an order and a place, with room for short strings


@dataclass(frozen=True)
class HeldOut:
    """A rule that reads what the shards found."""

    file_starts: Mapping[int, int]  # the place of each file's first row
    bucket_rows: int
    shards: Sequence[Stored]
    scratch: Scratch  # holding it keeps their files on disk
    columns: Sequence[str] = ()

    def parts_of(self, partition: Partition, start: int, rows: int, frame: Frame) -> Array:
        first, parts = (
            self.file_starts[partition.file_index] + (partition.first_row or 0) + start,
            np.zeros(rows, np.int64),
        )
        buckets = first // self.bucket_rows, (first + rows - 1) // self.bucket_rows + 1
        for run in exchange.read([(shard, *buckets) for shard in self.shards]) if rows else ():
            for found in run:
                places = found["place"].to_numpy() - first
                inside = (places >= 0) & (places < rows)
                parts[places[inside]] = found["part"].to_numpy()[inside]
        return parts


@dataclass(frozen=True)
class _Search:
    options: SplitOptions
    columns: Mapping[str, ReadType]
    text_order: TextOrder | None
    starts: Sequence[int]
    shards: int
    budget: int
    scratch: Scratch

    @property
    def held(self) -> int:
        return sum((self.options.last or {}).values())

    @property
    def bucket_rows(self) -> int:
        return self.starts[-1] // min(len(self.starts), MOST_BUCKETS) + 1


def find(
    options: SplitOptions,
    columns: Mapping[str, ReadType],
    text_order: TextOrder | None,
    partitions: Sequence[Partition],
    runner: Runner,
    name: str,
) -> HeldOut:
    """The partitions must have their rows counted."""
    starts, budget = [0, *accumulate(p.rows or 0 for p in partitions)], runner.resources.largest_shard
    shards = runner.shard_count("shards", power_of_two(starts[-1] * ROW_BYTES / budget))
    if (runner := runner.within(shards)).scratch is None:
        raise ClusterError(
            "This split takes scratch space that all workers see. Name it with ge.cluster(work_dir=...)."
        )
    search = _Search(options, columns, text_order, starts, shards, budget, runner.scratch)
    work = {run.key: (run,) for run in passes.long_runs(partitions, runner)}
    dealt = runner.map(_deal_last_rows, (search,), work, f"find last rows of {name}", passes.total_weight(partitions))
    bundles = [bundle for some in dealt for bundle in some]
    numbers = {shard: (shard,) for shard in range(shards) if bundles}
    found = runner.map(_hold_out, (search, bundles), numbers, f"hold out from {name}", shards)
    file_starts = {p.file_index: start for p, start in zip(partitions, starts, strict=False) if not p.first_row}
    return HeldOut(file_starts, search.bucket_rows, found, runner.scratch)


def _from_the_end(frames: Sequence[Frame], keep: int) -> tuple[Frame, Array, Array]:
    """Each key's last `keep` rows; and for each, how many follow it, and how many its key has."""
    frame = concat_frames(host_engine(), frames)
    order = pc.sort_indices(pa.table(frame), [(name, "descending") for name in frame])
    keys = frame["value"].take(order)
    changes = np.flatnonzero(pc.not_equal(keys[1:], keys[:-1]).to_numpy(zero_copy_only=False)) + 1
    edges = np.concatenate([[0], changes, [len(keys)]])
    sizes = np.diff(edges)
    following = np.arange(len(keys)) - np.repeat(edges[:-1], sizes)
    kept = following < keep
    return take_frame(host_engine(), frame, order.filter(kept)), following[kept], np.repeat(sizes, sizes)[kept]


def _deal_last_rows(context: Context, search: _Search, run: Run) -> list[Stored]:
    bundles, waiting, options = list[Stored](), list[Frame](), search.options

    def flush() -> None:
        if waiting:
            frame = _from_the_end(waiting, search.held + 1)[0]  # one more shows that the key has a row to spare
            buckets = exchange.slices(exchange.by_hash(host_engine(), frame, search.shards))
            bundles.append(exchange.store(search.scratch, [(0, buckets)])[0])
            waiting.clear()

    for number, partition in enumerate(run.partitions, run.first):

        def take(piece: Piece, number: int = number, partition: Partition = partition) -> None:
            with piece.locating(partition):
                order = {"order": sort_keys(piece.frame, options.column, search.text_order)} if options.column else {}
            keys = piece.frame[str(options.key)]
            places = host_engine().sequence(search.starts[number] + piece.start, frame_rows(piece.frame))
            waiting.append(
                {name: c.filter(keys.is_valid()) for name, c in {"value": keys, **order, "place": places}.items()}
            )
            if sum(map(exchange.frame_bytes, waiting)) > search.budget:
                flush()

        Reading(host_engine(), partition, search.columns, Findings(), context.channel.advance).run(take)
    flush()
    return bundles


def _hold_out(context: Context, search: _Search, bundles: Sequence[Stored], shard: int) -> Stored:
    frame, following, sizes = _from_the_end(exchange.receive(host_engine(), bundles, shard, search.shards), search.held)
    counts, enough = list((search.options.last or {}).values()), sizes > search.held
    parts = len(counts) - np.searchsorted(np.cumsum(counts[::-1]), following[enough], side="right")
    places = frame["place"].to_numpy()[enough]
    order = np.argsort(places)
    edges = np.searchsorted(places[order], np.arange(0, search.starts[-1] + search.bucket_rows + 1, search.bucket_rows))
    found = {"place": pa.array(places[order]), "part": pa.array(parts[order])}
    context.channel.advance(len(places), 1)
    return exchange.store(search.scratch, [(0, exchange.slices((found, list(pairwise(edges.tolist())))))])[0]
