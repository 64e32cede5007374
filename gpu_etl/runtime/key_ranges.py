"""Bringing the rows of each key together, in bounded memory and by rising key.

Rows are dealt in lots, each sorted by key and cut into blocks. The blocks' first keys show where to cut all the keys
into ranges. A range's task reads the blocks that may reach into it, lot by lot, so that equal keys stay in input order.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpu_etl.engines import host_engine, moved
from gpu_etl.engines.base import Frame, concat_frames, frame_rows, slice_frame, take_frame
from gpu_etl.engines.cpu import buffers
from gpu_etl.engines.host.tuples import key_of
from gpu_etl.engines.portable import complete_rows
from gpu_etl.errors import ClusterError
from gpu_etl.findings import Findings
from gpu_etl.io.partition import Partition, record_rows
from gpu_etl.io.scratch import Scratch
from gpu_etl.names import counted
from gpu_etl.plan.expressions import Evaluator, Expression, reads
from gpu_etl.runtime import exchange, passes
from gpu_etl.runtime.exchange import Bucketed, Bundle, Outbox
from gpu_etl.runtime.pieces import Piece, Reading
from gpu_etl.runtime.runner import Runner
from gpu_etl.runtime.stage import Context, Run

PLACE = "place"  # the column that has a row's partition, above ROW_BITS, and its row there
ROW_BITS = 40
MOST_BLOCKS = 1024  # of a lot
BLOCK_BYTES = 1 << 16
LEAST_LOT_BYTES = 1 << 22  # small lots are sorted in the cache, but each range reads from every lot
MANY_LOTS = 64
LEAST_RANGE_BYTES = 1 << 24
MANY_RANGES = 1024
UNSHARED_BYTES = 64_000_000  # with no scratch space, so much may pass through the client


@dataclass(frozen=True)
class Keeping:
    """Where a stage's tasks leave frames: in this process while they are small, and else in scratch space."""

    scratch: Scratch | None
    allowance: int

    @classmethod
    def of(cls, partitions: Sequence[Partition], runner: Runner, label: str) -> "Keeping":
        weight, resources = passes.total_weight(partitions), runner.resources
        is_known = all(partition.dependency is None for partition in partitions)
        if runner.scratch is None and not runner.in_process and is_known and weight > UNSHARED_BYTES:
            raise ClusterError(
                f"{label} takes scratch space that all workers see. Name it with ge.cluster(work_dir=...)."
            )
        allowance = resources.exchange_allowance(1)
        return cls(runner.scratch, allowance if runner.in_process and weight <= allowance else 0)

    @property
    def is_recorded(self) -> bool:
        return self.scratch is not None and not self.allowance

    def outbox(self, tasks: int) -> Outbox:
        return Outbox(self.scratch, self.allowance // max(1, tasks))


def kept(outbox: Outbox, bucketed: Bucketed) -> Bundle:
    outbox.send([(0, bucketed)], exchange.frame_bytes(bucketed[0]))
    return outbox.parcels[-1][0]


@dataclass(frozen=True)
class Dealing:
    label: str
    columns: Mapping[str, Expression]
    keys: Sequence[str]
    keeps_null_keys: bool
    with_places: bool

    def key(self, frame: Frame) -> pa.Array:
        members = [frame[name] for name in self.keys]
        return key_of(*members, *members[:1] * (self.keeps_null_keys and len(members) == 1))  # a tuple is never null


class Lot(NamedTuple):
    bundle: Bundle
    heads: pa.Array
    block_bytes: int


class KeyRange(NamedTuple):
    """The keys from `low` on, and before `high`. Each is one key, or none at an end."""

    low: pa.Array
    high: pa.Array
    blocks: Sequence[tuple[int, int]]  # of each lot

    def rows(self, dealing: Dealing, bundles: Sequence[Bundle]) -> Frame:
        frames = []
        for bundle, (first, stop) in zip(bundles, self.blocks, strict=True):
            for blocks in exchange.read([(bundle, first, stop)] if first < stop else []):
                if len(self.high):
                    blocks[-1] = slice_frame(blocks[-1], 0, _rows_below(dealing.key(blocks[-1]), self.high))
                if len(self.low):
                    start = _rows_below(dealing.key(blocks[0]), self.low)
                    blocks[0] = slice_frame(blocks[0], start, frame_rows(blocks[0]))
                frames += blocks
        return concat_frames(host_engine(), frames)


def _rows_below(keys: pa.Array, edge: pa.Array) -> int:
    return pc.less(keys, edge[0]).true_count


@dataclass(frozen=True)
class _NullKeys:
    label: str
    position = ()

    @property
    def topic(self) -> "_NullKeys":
        return self

    def message(self, count: int) -> str:
        return f"{self.label} dropped {counted(count, 'row')} with a null key."


def key_ranges(
    dealing: Dealing, partitions: Sequence[Partition], keeping: Keeping, runner: Runner, name: str, findings: Findings
) -> tuple[list[Bundle], list[KeyRange]]:
    """It also counts the partitions' rows."""
    resources, work = runner.resources, {run.key: (run,) for run in passes.long_runs(partitions, runner)}
    weight = passes.total_weight(partitions)
    shared = dealing, keeping, len(work), min(resources.sorting_budget, max(LEAST_LOT_BYTES, weight // MANY_LOTS))
    dealt = runner.map(_deal_by_key, shared, work, f"sort {name}", weight, recorded=keeping.is_recorded)
    record_rows(partitions, [rows for _, counts, _ in dealt for rows in counts])
    for _, _, found in dealt:
        findings.update(found)
    if not (lots := [lot for some, _, _ in dealt for lot in some]):
        return [], []
    heads = host_engine().concat([lot.heads for lot in lots])
    sizes = np.repeat([lot.block_bytes for lot in lots], [len(lot.heads) for lot in lots])
    most = min(resources.sorting_budget, max(LEAST_RANGE_BYTES, int(sizes.sum()) // MANY_RANGES))
    # Later stages are recorded by partition, so a run that resumes has to cut at the same keys.
    bounds = runner.remembered("bounds", lambda: _bounds(heads, sizes, most))
    ranks = buffers.values(pc.rank(host_engine().concat([heads, bounds]), tiebreaker="dense"))
    *by_lot, edges = np.split(ranks, np.cumsum([len(lot.heads) for lot in lots]))
    before = np.array([[0, *np.searchsorted(own, edges), len(own)] for own in by_lot]).T.tolist()
    return [lot.bundle for lot in lots], [
        KeyRange(
            bounds[max(0, n - 1) : n],
            bounds[n : n + 1],
            [(max(0, first - 1), stop) for first, stop in zip(before[n], before[n + 1], strict=True)],
        )
        for n in range(len(bounds) + 1)
    ]


def _bounds(heads: pa.Array, sizes: np.typing.NDArray[np.int64], most: int) -> pa.Array:
    """Distinct keys above the lowest, so that no range is empty."""
    order = buffers.values(host_engine().sort_order([heads], [False]))
    shares = (np.cumsum(sizes[order]) - sizes[order]) // max(1, most)
    return host_engine().take(heads, order[np.flatnonzero(np.diff(shares, prepend=-1))]).unique()[1:]


def _deal_by_key(
    context: Context, dealing: Dealing, keeping: Keeping, tasks: int, budget: int, run: Run
) -> tuple[list[Lot], list[int], Findings]:
    host, outbox = host_engine(), keeping.outbox(tasks)
    lots, counts, waiting, findings = list[Lot](), list[int](), list[Frame](), Findings()

    def flush() -> None:
        frame = concat_frames(host, waiting)
        waiting.clear()
        order = host.sort_order([key := dealing.key(frame)], [False])
        frame = {name: host.take(frame.pop(name), order) for name in list(frame)}
        size = exchange.frame_bytes(frame)
        block = max(1, len(key) * max(size // MOST_BLOCKS, min(BLOCK_BYTES, budget // 8)) // size)
        heads = host.take(key, buffers.values(order)[::block])
        lots.append(Lot(kept(outbox, exchange.in_blocks(frame, block)), heads, size // len(heads)))

    for number, partition in enumerate(run.partitions, run.first):

        def deal(piece: Piece, number: int = number, partition: Partition = partition) -> None:
            if sum(map(exchange.frame_bytes, waiting)) > budget:
                flush()
            found = Findings()
            with piece.locating(partition):
                frame = moved(Evaluator(context.engine, piece.frame).frame(dealing.columns, found), host)
            if dealing.with_places:
                frame[PLACE] = host.sequence((number << ROW_BITS) + piece.start, piece.stop - piece.start)
            if not dealing.keeps_null_keys and any(frame[name].null_count for name in dealing.keys):
                frame = take_frame(host, frame, complete_rows(host, [frame[name] for name in dealing.keys]))
                found.add(
                    _NullKeys(dealing.label), 0 if dealing.with_places else piece.stop - piece.start - frame_rows(frame)
                )
            waiting.extend([frame] if frame_rows(frame) else [])
            findings.update(found)

        wanted = reads(dealing.columns.values())
        counts.append(Reading(context.engine, partition, wanted, findings, context.channel.advance).run(deal))
    if waiting:
        flush()
    return lots, counts, findings
