"""The first stage of a fit: runs of partitions are read, for all of a pass's statistics at once."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

from gpu_etl.engines import host_engine, moved
from gpu_etl.engines.base import Engine, Frame, frame_rows
from gpu_etl.findings import Findings
from gpu_etl.io.batched import batched
from gpu_etl.io.partition import Partition, ReadType
from gpu_etl.io.scratch import Scratch
from gpu_etl.plan.expressions import Evaluator
from gpu_etl.plan.stages import Gathering
from gpu_etl.runtime import exchange
from gpu_etl.runtime.exchange import Bucketed, Outbox, Parcel
from gpu_etl.runtime.pieces import Piece, Reading, on_device_or_host
from gpu_etl.runtime.resources import power_of_two, release_freed
from gpu_etl.runtime.stage import Context, Run
from gpu_etl.stats.base import Accumulator, KeyedStatistic, Place, Totals
from gpu_etl.stats.table import BATCH_ROWS, Chunk

LEAST_BUCKET_ROWS = 16
EARLIER_BUCKETS = 64


@dataclass(frozen=True)
class ScanSettings:
    gatherings: Sequence[Gathering]
    columns: Mapping[str, ReadType]
    weight: int  # of the whole source
    budget: int
    shard_bytes: int
    allowance: int
    scratch: Scratch | None
    part_size: int  # within which small partitions are batched
    starts: Sequence[int] = ()  # of each partition among all the rows, if a statistic needs them


@dataclass
class Scanned:
    """Statistics are known by their numbers in the pass."""

    totals: dict[int, Totals] = field(default_factory=dict)
    sent: dict[int, int] = field(default_factory=dict)  # bytes of keyed rows
    rows: list[int] = field(default_factory=list)
    findings: Findings = field(default_factory=Findings)


def scan(
    context: Context, settings: ScanSettings, run: Run, earlier: Sequence[tuple[int, Chunk]] = ()
) -> tuple[list[Parcel], Scanned]:
    """`earlier` has chunks of the tables that statistics continue."""
    task = _Scan(context, settings)
    for number, chunk in earlier:
        task.pass_on(number, chunk)
    for partition in batched(run.partitions, settings.part_size):
        task.read(partition, settings.starts[run.first + len(task.report.rows)] if settings.starts else 0)
    task.flush()
    task.report.totals = {number: accumulator.totals for number, accumulator in enumerate(task.accumulators)}
    return task.outbox.parcels, task.report


class _Scan:
    def __init__(self, context: Context, settings: ScanSettings) -> None:
        self._context, self._settings, self.report = context, settings, Scanned()
        self.outbox = Outbox(settings.scratch, settings.allowance)
        self.accumulators: list[Accumulator] = [
            item.statistic.accumulator(context.engine) for item in settings.gatherings
        ]
        pairs = zip(settings.gatherings, self.accumulators, strict=True)
        self._inputs = [(own, item.statistic, accumulator) for item, accumulator in pairs for own in item.inputs]
        self._drained: dict[int, list[Frame]] = {}  # kept until they are sent, since a flush may fail and be retried
        self._weight = 0  # read since the last flush

    def pass_on(self, number: int, chunk: Chunk) -> None:
        statistic = self._settings.gatherings[number].statistic
        assert isinstance(statistic, KeyedStatistic)
        for frame in map(statistic.as_partial, chunk.frames(BATCH_ROWS)):
            size = exchange.frame_bytes(frame)
            buckets = power_of_two(min(EARLIER_BUCKETS, frame_rows(frame) / LEAST_BUCKET_ROWS))
            self.outbox.send([(number, exchange.by_hash(host_engine(), frame, buckets))], size)
            self.report.sent[number] = size + self.report.sent.get(number, 0)

    def read(self, partition: Partition, position: int) -> None:
        engine = self._context.engine
        reached = [0] * len(self._inputs)  # so that rows that come again are not counted twice

        def count(piece: Piece) -> None:
            if self._weight and sum(accumulator.nbytes for accumulator in self.accumulators) > self._settings.budget:
                self.flush()
            evaluator = Evaluator(engine, piece.frame)
            runs = [
                (span.start - piece.start, span.file, span.row) for span in partition.spans(piece.start, piece.stop)
            ]
            place = Place(runs, position + piece.start)
            with piece.locating(partition):
                for number, (expression, statistic, accumulator) in enumerate(self._inputs):
                    if reached[number] < piece.stop:
                        accumulator.add(evaluator.column(expression, statistic.takes_coded), place)
                        reached[number] = piece.stop

        def advance(rows: int, weight: int) -> None:
            self._weight += weight
            self._context.channel.advance(rows, weight)

        reading = Reading(engine, partition, self._settings.columns, self.report.findings, advance, takes_coded=True)
        self.report.rows += partition.counts(reading.run(count, relieve=partial(self.flush, host_engine())))

    def flush(self, engine: Engine | None = None) -> None:
        release_freed()
        for number, accumulator in enumerate(self.accumulators):
            if frames := accumulator.flush():
                self._drained.setdefault(number, []).extend(frames)
        release_freed()
        sizes = {number: sum(map(exchange.frame_bytes, frames)) for number, frames in self._drained.items()}
        on_engine = partial(on_device_or_host, engine or self._context.engine, self.report.findings)
        if sizes:
            bundles = ((number, on_engine(partial(self._bucketed, number, size))) for number, size in sizes.items())
            self.outbox.send(bundles, sum(sizes.values()))
        self.report.sent |= {number: size + self.report.sent.get(number, 0) for number, size in sizes.items()}
        self._drained, self._weight, frames = {}, 0, []
        release_freed()

    def _bucketed(self, number: int, size: int, engine: Engine) -> Bucketed:
        """In enough buckets for the shards that there will be, if the rest of the source is like this part."""
        settings, statistic = self._settings, self._settings.gatherings[number].statistic
        assert isinstance(statistic, KeyedStatistic)
        engine = host_engine() if statistic.on_host else engine
        combined = statistic.combine_rows(engine, [moved(frame, engine) for frame in self._drained[number]])
        shards = 1.5 * size * settings.weight / max(1, self._weight) / settings.shard_bytes
        return exchange.by_hash(engine, combined, power_of_two(min(shards, frame_rows(combined) / LEAST_BUCKET_ROWS)))
