"""Looking up in tables that do not fit in memory, in four stages.

The tables are dealt into shards by hash. The data's keys are dealt likewise, in lots that fit a task. Each shard is
then built once, and answers its part of every lot. Last, each lot's answers are put back in row order, where the
partitions find them as further columns. Only keys and ids move, and the host does the work.
"""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from gpu_etl.engines import host_engine, moved
from gpu_etl.engines.arrow_types import elements, with_elements
from gpu_etl.engines.base import Column, Engine, Frame, IdRule, concat_frames, frame_rows, slice_frame
from gpu_etl.errors import DataError
from gpu_etl.findings import Findings
from gpu_etl.io.partition import Batch, Partition, ReadType
from gpu_etl.io.records import digest_of
from gpu_etl.io.scratch import Scratch
from gpu_etl.plan.expressions import Evaluator, Expression, reads
from gpu_etl.runtime import exchange, passes
from gpu_etl.runtime.exchange import Stored
from gpu_etl.runtime.pieces import Piece, Reading
from gpu_etl.runtime.resources import power_of_two, release_freed
from gpu_etl.runtime.runner import Runner
from gpu_etl.runtime.stage import Context, Run
from gpu_etl.stats.table import Chunk, Table, lookup_of

MOST_SPARE_SHARDS = 64  # beyond what memory asks for, to keep threads busy


class Question(NamedTuple):
    name: str  # of the column of ids
    keys: Expression
    table: Table
    rule: IdRule


class _Segment(NamedTuple):
    partition: int
    start: int
    stop: int


class _Lot(NamedTuple):
    segments: list[_Segment]
    parcel: Mapping[Hashable, Stored]  # for each question: its keys, the order that they are in, and any lists' shapes


@dataclass
class Answered(Partition):
    """A partition with further columns. Each of `places` is a range of its rows, and the bucket that has them."""

    inner: Partition
    stored: Mapping[str, ReadType]  # a column to read if no other is wanted, so that the batches stay the same
    names: Sequence[str]
    places: Sequence[tuple[int, int, Stored, int]]
    scratch: Scratch  # holding it keeps the files on disk

    def batches(self, engine: Engine, columns: Mapping[str, ReadType], findings: Findings) -> Iterator[Batch]:
        own, start = {name: kind for name, kind in columns.items() if name not in self.names}, 0
        for frame, rows in self.inner.batches(engine, own or self.stored, findings):
            parts = [
                slice_frame(bundle.read(bucket, bucket + 1)[0], max(0, start - low), start + rows - low)
                for low, high, bundle, bucket in self.places
                if low < start + rows and start < high
            ]
            if sum(map(frame_rows, parts)) != rows:
                raise DataError(f"The input changed between two passes, near {self.place(start)}. Start again.")
            if rows:
                yield Batch(frame | moved(concat_frames(host_engine(), parts), engine), rows)
            start += rows

    def place(self, row: int) -> str:
        return self.inner.place(row)


def answer(
    questions: Sequence[Question], partitions: Sequence[Partition], runner: Runner, name: str, findings: Findings
) -> list[Partition]:
    resources, tables = runner.resources, list(dict.fromkeys(question.table for question in questions))
    least = [runner.shard_count(("table", n), resources.table_shards(table.nbytes)) for n, table in enumerate(tables)]
    spare = runner.remembered("shards", lambda: power_of_two(min(resources.threads / len(tables), MOST_SPARE_SHARDS)))
    shards = {table: max(count, spare) for table, count in zip(tables, least, strict=True)}
    runner = runner.within(*shards.values())
    scratch, budget = runner.scratch, resources.largest_shard
    assert scratch is not None

    chunks = {
        (t, c, chunk.rows, getattr(chunk, "sha256", "")): (chunk, shards[table])
        for t, table in enumerate(tables)
        for c, chunk in enumerate(table.chunks)
    }
    dealt = runner.map(_deal_table, (scratch, budget), chunks, f"deal tables for {name}", len(chunks))
    by_table = {
        table: [b for key, some in zip(chunks, dealt, strict=True) if key[0] == t for b in some]
        for t, table in enumerate(tables)
    }

    keys = {question.name: question.keys for question in questions}
    counts = {question.name: shards[question.table] for question in questions}
    runs = {run.key: (run,) for run in passes.long_runs(partitions, runner)}
    weight = passes.total_weight(partitions)
    asked = runner.map(_deal_keys, (keys, counts, scratch, budget), runs, f"deal keys of {name}", weight)
    lots = [lot for some, _ in asked for lot in some]
    for _, found in asked:
        findings.update(found)

    # Answers lie in the order of the lots that were asked, and a task that ran twice may have cut other ones.
    later = runner.within(digest_of([next(iter(lot.parcel.values())).file.name for lot in lots]))
    jobs = [
        ([(q.name, q.rule) for q in questions if q.table is table], by_table[table], shards[table]) for table in tables
    ]
    work = {(t, n): (t, n) for t, table in enumerate(tables) for n in range(shards[table])}
    replies = later.map(_reply, (jobs, lots, scratch), work, f"look up {name}", len(work))
    answers = {column: [reply[column] for reply in replies if column in reply] for column in keys}
    step = max(1, len(lots) // max(len(runs), 4 * resources.threads))
    groups = [range(start, min(start + step, len(lots))) for start in range(0, len(lots), step)]
    gathered = later.map(_gather, (answers, lots, scratch), {g: (g,) for g in groups}, f"gather {name}", len(lots))

    places: list[list[tuple[int, int, Stored, int]]] = [[] for _ in partitions]
    for lot, bundle in zip(lots, chain.from_iterable(gathered), strict=True):
        for bucket, segment in enumerate(lot.segments):
            places[segment.partition].append((segment.start, segment.stop, bundle, bucket))
    stored = dict(list(reads(keys.values()).items())[:1])
    return [
        Answered(
            p,
            stored,
            list(keys),
            own,
            scratch,
            file_index=p.file_index,
            weight=p.weight,
            rows=p.rows,
            first_row=p.first_row,
        )
        for p, own in zip(partitions, places, strict=True)
    ]


def _deal_table(context: Context, scratch: Scratch, budget: int, chunk: Chunk, shards: int) -> list[Stored]:
    rows = max(1, budget * chunk.rows // (16 * chunk.rows + chunk.text_bytes + 1))
    pairs = ({"value": frame["value"], "id": frame["id"]} for frame in chunk.frames(rows))
    bundles = (exchange.slices(exchange.by_hash(host_engine(), frame, shards)) for frame in pairs)
    stored = list(exchange.store(scratch, enumerate(bundles)).values())
    context.channel.advance(chunk.rows, 1)
    return stored


def _deal_keys(
    context: Context, keys: Mapping[str, Expression], shards: Mapping[str, int], scratch: Scratch, budget: int, run: Run
) -> tuple[list[_Lot], Findings]:
    lots, findings, waiting = list[_Lot](), Findings(), dict[_Segment, Frame]()

    def bundles() -> Iterator[tuple[Hashable, Iterator[Frame]]]:
        for name, count in shards.items():
            column = host_engine().concat([frame[name] for frame in waiting.values()])
            order, ranges = exchange.hash_order(host_engine(), values := elements(column), count)
            yield name, exchange.slices(({"value": values.take(order)}, ranges))
            yield (name, "order"), iter([{"order": order.cast(pa.int32())}])
            if values is not column:
                yield (name, "shape"), iter([{"shape": with_elements(column, pa.nulls(len(values)))}])

    def flush() -> None:
        if waiting:
            lots.append(_Lot(list(waiting), exchange.store(scratch, bundles())))
            waiting.clear()
            release_freed()

    for number, partition in enumerate(run.partitions, run.first):

        def ask(piece: Piece, number: int = number, partition: Partition = partition) -> None:
            if sum(map(exchange.frame_bytes, waiting.values())) > budget:
                flush()
            found = Findings()
            with piece.locating(partition):
                frame = Evaluator(context.engine, piece.frame).frame(keys, found)
            waiting[_Segment(number, piece.start, piece.stop)] = moved(frame, host_engine())
            findings.update(found)

        Reading(context.engine, partition, reads(keys.values()), findings, context.channel.advance).run(ask)
    flush()
    return lots, findings


def _reply(
    context: Context,
    jobs: Sequence[tuple[Sequence[tuple[str, IdRule]], Sequence[Stored], int]],
    lots: Sequence[_Lot],
    scratch: Scratch,
    table: int,
    shard: int,
) -> dict[Hashable, Stored]:
    """For each question, a bundle with a bucket for each lot."""
    questions, bundles, shards = jobs[table]
    lookup, asked = lookup_of(exchange.receive(host_engine(), bundles, shard, shards)), 0

    def ids(name: str, rule: IdRule) -> Iterator[Frame]:
        nonlocal asked
        for lot in lots:
            [keys] = exchange.receive(host_engine(), [lot.parcel[name]], shard, shards)
            context.channel.check()
            asked += frame_rows(keys)
            yield {"id": lookup.probe(keys["value"], rule)}

    parcel = exchange.store(scratch, ((name, ids(name, rule)) for name, rule in questions))
    context.channel.advance(asked, 1)
    return parcel


def _gather(
    context: Context, answers: Mapping[str, Sequence[Stored]], lots: Sequence[_Lot], scratch: Scratch, numbers: range
) -> list[Stored]:
    """For each lot, a bundle with a bucket for each segment."""

    def column(number: int, name: str) -> Column:
        parcel, replies = lots[number].parcel, exchange.read([(reply, number, number + 1) for reply in answers[name]])
        ids = pc.scatter(
            pa.concat_arrays([reply["id"] for [reply] in replies]), parcel[name, "order"].read(0, 1)[0]["order"]
        )
        return with_elements(parcel[name, "shape"].read(0, 1)[0]["shape"], ids) if (name, "shape") in parcel else ids

    def segments(number: int) -> Iterator[Frame]:
        frame, start = {name: column(number, name) for name in answers}, 0
        for segment in lots[number].segments:
            yield slice_frame(frame, start, start := start + segment.stop - segment.start)
        context.channel.advance(start, 1)

    return list(exchange.store(scratch, ((number, segments(number)) for number in numbers)).values())
