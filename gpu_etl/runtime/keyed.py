"""The stages that work on whole groups: those whose results replace the rows, and those whose results join them."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpu_etl.engines import host_engine, moved
from gpu_etl.engines.arrow_types import arrow_type
from gpu_etl.engines.base import Engine, Frame, concat_frames, frame_rows, slice_frame, take_frame
from gpu_etl.engines.host.groups import Groups, Sessions
from gpu_etl.errors import DataError, RowFault
from gpu_etl.findings import Findings
from gpu_etl.io.partition import Batch, Partition, ReadType, record_rows
from gpu_etl.io.scratch import Scratch
from gpu_etl.ops.row_work import Grouping, Keyed
from gpu_etl.plan.expressions import reads
from gpu_etl.plan.stages import Stage
from gpu_etl.runtime import exchange, lookups, passes
from gpu_etl.runtime.exchange import Bundle
from gpu_etl.runtime.key_ranges import PLACE, ROW_BITS, Dealing, Keeping, KeyRange, kept, key_ranges
from gpu_etl.runtime.passes import View
from gpu_etl.runtime.runner import Runner
from gpu_etl.runtime.selected import Wrapper
from gpu_etl.runtime.stage import Context, Run

MOST_BUCKETS = 256  # in which results go back to their partitions


@dataclass(frozen=True)
class _Task:
    dealing: Dealing
    sort: Sequence[str]
    products: Mapping[str, tuple[Any, str]]  # what each gives, and from which of the dealt columns
    bundles: Sequence[Bundle]
    keeping: Keeping
    tasks: int
    partitions_a_bucket: int
    buckets: int


class _Result(NamedTuple):
    bundle: Bundle
    rows: int
    size: int
    sessions: Mapping[str, int]


def keyed(
    stage: Stage,
    wanted: Collection[str],
    partitions: Sequence[Partition],
    view: View,
    runner: Runner,
    findings: Findings,
) -> list[Partition]:
    work, expressions = stage.work, stage.expressions(wanted)
    assert isinstance(work, Keyed)
    dealt, rewritten, found = lookups.within_memory(expressions, view, partitions, runner)
    findings.update(found)
    if runner.engine.name != "cpu":
        findings.notes.add(f"The host sorts and groups the rows for {work.label}.")
    names = {expression: str(number) for number, expression in enumerate(dict.fromkeys(expressions))}
    sources, is_grouping = [names[stage.inputs[name]] for name in work.sources], isinstance(work, Grouping)
    columns = {name: rewritten[expression] for expression, name in names.items()}
    dealing = Dealing(
        work.label, columns, sources[: work.keys], getattr(work, "keeps_null_keys", False), not is_grouping
    )
    keeping = Keeping.of(partitions, runner, work.label)
    bundles, ranges = key_ranges(dealing, dealt, keeping, runner, view.name, findings)

    products = {name: (p.gives, names[p.expression]) for name, p in stage.products.items() if name in wanted}
    each = -(-len(partitions) // MOST_BUCKETS) or 1
    buckets = 0 if is_grouping else -(-len(partitions) // each)
    task = _Task(dealing, sources[work.keys :], products, bundles, keeping, len(ranges), each, buckets)
    jobs = {number: (part,) for number, part in enumerate(ranges)}
    results = runner.map(_work_on_range, (task,), jobs, f"group {view.name}", len(jobs), recorded=keeping.is_recorded)
    if is_grouping:
        made: list[Partition] = [
            Stored([result.bundle], f"{work.label}'s result", runner.scratch, file_index=0, weight=result.size)
            for result in results
        ]
        record_rows(made, [result.rows for result in results])
        return made
    record_rows(partitions, [partition.rows or 0 for partition in dealt])
    earlier = {name: [0, *accumulate(r.sessions.get(name, 0) for r in results)] for name in products}
    shared = _Windows([r.bundle for r in results], earlier, dict(list(reads(expressions).items())[:1]), runner.scratch)
    return [_Windowed.around(partition, shared, n, n // each) for n, partition in enumerate(partitions)]


def _work_on_range(context: Context, task: _Task, part: KeyRange) -> _Result:
    frame = part.rows(task.dealing, task.bundles)
    groups = Groups(task.dealing.key(frame), [frame[name] for name in task.sort])
    try:
        made = {name: gives(groups, frame[column]) for name, (gives, column) in task.products.items()}
    except RowFault as fault:
        row = groups.order[groups.starts[fault.row]]
        raise fault.at("the key " + ", ".join(str(frame[name][row]) for name in task.dealing.keys)) from None
    numbered = [name for name, (gives, _) in task.products.items() if isinstance(gives, Sessions)]
    sessions = {name: pc.max(made[name]).as_py() + 1 for name in numbered if made[name].null_count < len(made[name])}
    bucketed = exchange.whole(made)
    if task.buckets:
        places = frame[PLACE].take(groups.order)
        bucket = (places.to_numpy() >> ROW_BITS) // task.partitions_a_bucket
        edges = [0, *np.cumsum(np.bincount(bucket, minlength=task.buckets)).tolist()]
        order = host_engine().sort_order([pa.array(bucket)], [False])
        bucketed = take_frame(host_engine(), made | {PLACE: places}, order), list(pairwise(edges))
    context.channel.advance(frame_rows(frame), 1)
    bundle = kept(task.keeping.outbox(task.tasks), bucketed)
    return _Result(bundle, frame_rows(made), exchange.frame_bytes(made), sessions)


@dataclass
class Stored(Partition):
    """Rows that a stage has left in the exchange, a bundle for each batch."""

    bundles: Sequence[Bundle]
    label: str
    scratch: Scratch | None  # holding it keeps the files on disk

    def batches(self, engine: Engine, columns: Mapping[str, ReadType], findings: Findings) -> Iterator[Batch]:
        for bundle in self.bundles:
            [[frame]] = exchange.read([(bundle, 0, 1)])
            yield Batch(moved({name: frame[name] for name in columns}, engine), frame_rows(frame))

    def place(self, row: int) -> str:
        return f"{self.label}, row {(self.first_row or 0) + row + 1:,}"


def pinned(
    partitions: Sequence[Partition], columns: Mapping[str, ReadType], runner: Runner, label: str
) -> list[Partition]:
    """A Dask frame need not give its rows in the same order twice, so what reads them twice reads a copy."""
    keeping, work = Keeping.of(partitions, runner, label), {r.key: (r,) for r in passes.short_runs(partitions, runner)}
    shared, weight = (columns, keeping, len(work)), passes.total_weight(partitions)
    copies = [copy for run in runner.map(_copy, shared, work, "copy the frame", weight, recorded=False) for copy in run]
    made: list[Partition] = [
        Stored(bundles, "the frame", runner.scratch, file_index=p.file_index, weight=size)
        for p, (bundles, _, size) in zip(partitions, copies, strict=True)
    ]
    record_rows(made, [rows for _, rows, _ in copies])
    return made


def _copy(
    context: Context, columns: Mapping[str, ReadType], keeping: Keeping, tasks: int, run: Run
) -> list[tuple[list[Bundle], int, int]]:
    copies, outbox = [], keeping.outbox(tasks)
    for partition in run.partitions:
        frames = [frame for frame, rows in partition.batches(host_engine(), columns, Findings()) if rows]
        bundles = [kept(outbox, exchange.whole(frame)) for frame in frames]
        copies.append((bundles, sum(map(frame_rows, frames)), sum(map(exchange.frame_bytes, frames))))
        context.channel.advance(copies[-1][1], partition.weight)
    return copies


class _Windows(NamedTuple):
    bundles: Sequence[Bundle]  # by range
    earlier_sessions: Mapping[str, Sequence[int]]  # by product, and then by range
    stored: Mapping[str, ReadType]  # a column to read if no other is wanted, so that the batches stay the same
    scratch: Scratch | None  # holding it keeps the files on disk


@dataclass
class _Windowed(Wrapper):
    windows: _Windows
    number: int
    bucket: int

    def batches(self, engine: Engine, columns: Mapping[str, ReadType], findings: Findings) -> Iterator[Batch]:
        own = {name: kind for name, kind in columns.items() if name in self.windows.earlier_sessions}
        added, start = self._added(own) if own else {}, 0
        others = {name: kind for name, kind in columns.items() if name not in own}
        for frame, rows in self.inner.batches(engine, others or self.windows.stored, findings):
            if start + rows > (self.rows or 0):
                raise DataError(f"The input changed between two passes, near {self.place(start)}. Start again.")
            yield Batch(frame | moved(slice_frame(added, start, start + rows), engine), rows)
            start += rows

    def _added(self, columns: Mapping[str, ReadType]) -> Frame:
        frames = [{PLACE: pa.array([-1]), **{name: pa.nulls(1, arrow_type(t.dtype)) for name, t in columns.items()}}]
        for number, [frame] in enumerate(
            exchange.read([(b, self.bucket, self.bucket + 1) for b in self.windows.bundles])
        ):
            earlier = {name: self.windows.earlier_sessions[name][number] for name in columns}
            frames.append(frame | {name: pc.add(frame[name], count) for name, count in earlier.items() if count})
        whole = concat_frames(host_engine(), frames)
        places, taken = whole.pop(PLACE).to_numpy(), np.zeros(self.rows or 0, np.int64)
        own = np.flatnonzero(places >> ROW_BITS == self.number)
        taken[places[own] & (1 << ROW_BITS) - 1] = own
        return take_frame(host_engine(), whole, pa.array(taken))
