"""The reduce side of an exchange: which blocks a task needs, and the rows that it takes from them."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pyarrow.compute as pc

from gpu_etl.engines import host_engine, moved
from gpu_etl.engines.base import (
    Engine,
    Frame,
    SortKey,
    concat_frames,
    frame_rows,
    slice_frame,
    sort_order_of,
    take_frame,
)
from gpu_etl.engines.cpu import buffers
from gpu_etl.engines.keyed.groups import changes
from gpu_etl.shuffle.blocks import BlockRange, MapOutput, count_blocks, read_blocks
from gpu_etl.shuffle.partitioning import HASHED, block_of
from gpu_etl.shuffle.writer import BlockIndex


def read_shard(engine: Engine, outputs: Sequence[MapOutput], shard: int, shards: int) -> list[Frame]:
    """Read the rows whose hash modulo `shards` is `shard`, from outputs that were partitioned by hash."""
    frames = []
    exact = []  # ranges of blocks that hold this shard's rows and no others
    for output in outputs:
        blocks = count_blocks(output)
        first = block_of(shard, shards) * blocks // shards
        if blocks >= shards:
            exact.append(BlockRange(output, first, first + blocks // shards))
        else:  # one block holds several shards
            [[coarse]] = read_blocks([BlockRange(output, first, first + 1)])
            coarse = moved(coarse, engine)
            order, edges = engine.hash_order(coarse[HASHED], shards)
            frames.append(take_frame(engine, coarse, order[edges[shard] : edges[shard + 1]]))
    return frames + [moved(frame, engine) for blocks in read_blocks(exact) for frame in blocks]


class RunPart(NamedTuple):
    """The rows of one sorted run that lie in a range of keys."""

    frames: list[Frame]
    rows_below: int  # in the blocks that were read, and yet before the range


class KeyRange(NamedTuple):
    """The keys from `low` on, and before `high`. Each bound is a frame of one row, or of none at an end."""

    keys: Sequence[SortKey]
    low: Frame
    high: Frame
    lowest: Frame  # the first key that it has
    blocks: Sequence[tuple[int, int]]  # of each run, those that may reach into the range
    skipped_rows: int  # in the blocks before those
    nbytes: int  # an estimate of what those blocks hold

    def read(self, runs: Sequence[MapOutput]) -> Iterator[RunPart]:
        """Read the range from each run in turn, so that equal keys stay in the order of the runs."""
        for run, (first, stop) in zip(runs, self.blocks, strict=True):
            if first < stop:
                [frames] = read_blocks([BlockRange(run, first, stop)])
                yield self._trim(frames)

    def _trim(self, frames: list[Frame]) -> RunPart:
        """Cut off the rows outside the range. Only the first and the last of a run's blocks can have any."""
        if frame_rows(self.high):
            frames[-1] = slice_frame(frames[-1], 0, _count_below(frames[-1], self.high, self.keys))
        start = _count_below(frames[0], self.low, self.keys) if frame_rows(self.low) else 0
        frames[0] = slice_frame(frames[0], start, frame_rows(frames[0]))
        return RunPart(frames, start)


def _count_below(frame: Frame, bound: Frame, keys: Sequence[SortKey]) -> int:
    """Count the rows that sort before the bound."""
    is_below = None
    for name, descending in reversed(keys):
        column = frame[name]
        value = bound[name][0]
        is_before = pc.greater(column, value) if descending else pc.less(column, value)
        is_below = is_before if is_below is None else pc.or_(is_before, pc.and_(pc.equal(column, value), is_below))
    assert is_below is not None
    return is_below.true_count


def choose_bounds(runs: Sequence[BlockIndex], keys: Sequence[SortKey], range_bytes: int) -> Frame:
    """Choose the keys at which to cut sorted runs into ranges of about this size.

    The first key of each block serves as a sample. The bounds differ and lie above the lowest, so no range is empty.
    """
    engine = host_engine()
    samples = concat_frames(engine, [run.first_keys for run in runs])
    counts = [frame_rows(run.first_keys) for run in runs]
    sizes = np.repeat([run.nbytes // max(1, count) for run, count in zip(runs, counts, strict=True)], counts)
    order = buffers.values(sort_order_of(engine, samples, keys))
    range_numbers = (np.cumsum(sizes[order]) - sizes[order]) // max(1, range_bytes)
    firsts = take_frame(engine, samples, order[np.flatnonzero(np.diff(range_numbers, prepend=-1))])
    is_new = np.any([changes(engine, column) for column in firsts.values()], axis=0)
    return take_frame(engine, firsts, np.flatnonzero(is_new)[1:])


def cut_ranges(runs: Sequence[BlockIndex], keys: Sequence[SortKey], bounds: Frame) -> list[KeyRange]:
    """Give the ranges between these bounds, each with the blocks that its task has to read."""
    engine = host_engine()
    count = frame_rows(bounds)
    # The bounds come first, so the stable sort puts each of them before the blocks that start with its key.
    together = concat_frames(engine, [bounds, *(run.first_keys for run in runs)])
    order = buffers.values(sort_order_of(engine, together, keys))
    ranks = np.argsort(order)
    lowest = take_frame(engine, together, order[:1])
    edges = np.cumsum([count, *(frame_rows(run.first_keys) for run in runs)])
    # For each run and bound, and for both ends: how many of the run's blocks start before that.
    started = np.array(
        [[0, *np.searchsorted(ranks[low:high], ranks[:count]), high - low] for low, high in pairwise(edges)]
    )
    # The last block to start before a range may reach into it, so the range reads that one too.
    firsts = np.maximum(0, started[:, :-1] - 1)
    stops = started[:, 1:]
    skipped = np.zeros(count + 1, np.int64)
    sizes = np.zeros(count + 1, np.int64)
    for run, own_firsts, own_stops in zip(runs, firsts, stops, strict=True):
        rows_before = np.append(0, np.cumsum(buffers.values(run.rows)))
        skipped += rows_before[own_firsts]
        sizes += (rows_before[own_stops] - rows_before[own_firsts]) * run.nbytes // max(1, rows_before[-1])
    return [
        KeyRange(
            keys=keys,
            low=slice_frame(bounds, max(0, n - 1), n),
            high=slice_frame(bounds, n, n + 1),
            lowest=slice_frame(bounds, n - 1, n) if n else lowest,
            blocks=list(zip(firsts[:, n].tolist(), stops[:, n].tolist(), strict=True)),
            skipped_rows=int(skipped[n]),
            nbytes=int(sizes[n]),
        )
        for n in range(count + 1)
    ]
