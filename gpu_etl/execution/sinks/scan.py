"""The first stage of a fit: runs of partitions are read, for all of a pass's statistics at once."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

from gpu_etl.clusters.resources import power_of_two, release_freed
from gpu_etl.core.diagnostics import Diagnostics
from gpu_etl.engines import host_engine, moved
from gpu_etl.engines.base import Engine, Frame, frame_rows
from gpu_etl.engines.fallback import on_device_or_host
from gpu_etl.execution.reading import BatchSlice, Reading
from gpu_etl.execution.tasks import Context, Run
from gpu_etl.plan.expressions import Evaluator
from gpu_etl.plan.projection import Projection
from gpu_etl.shuffle.blocks import Blocks, MapOutput, frame_bytes
from gpu_etl.shuffle.partitioning import ByHash
from gpu_etl.shuffle.writer import ShuffleWriter, SpillPolicy
from gpu_etl.sources.batched import batched
from gpu_etl.sources.partition import Partition, ReadType
from gpu_etl.stats.base import Accumulator, BatchOrigin, KeyedStatistic, Statistic, Totals
from gpu_etl.stats.table import BATCH_ROWS, Chunk

LEAST_BLOCK_ROWS = 16
LEAST_BATCH_ROWS = 1 << 16
EARLIER_BLOCKS = 64  # the most that a batch of an earlier table is cut into

# The map outputs of one flush, by the number of their statistic.
Flush = Mapping[Hashable, MapOutput]


@dataclass(frozen=True)
class ScanSettings:
    statistics: Sequence[tuple[Statistic, int]]  # each with its number of inputs
    inputs: Projection  # of all the statistics, in order
    columns: Mapping[str, ReadType]  # to read
    estimated_bytes: int  # of the whole source
    budget: int
    shard_bytes: int
    policy: SpillPolicy
    part_size: int  # within which small partitions are batched
    starts: Sequence[int] = ()  # of each partition among all the rows, if a statistic needs them


@dataclass
class Scanned:
    """What one scan task reports beside its map outputs. Statistics are known by their numbers in the pass."""

    totals: dict[int, Totals] = field(default_factory=dict)
    sent: dict[int, int] = field(default_factory=dict)  # bytes of keyed rows
    rows: list[int] = field(default_factory=list)
    diagnostics: Diagnostics = field(default_factory=Diagnostics)


def scan(
    context: Context, settings: ScanSettings, run: Run, earlier: Sequence[tuple[int, Chunk]] = ()
) -> tuple[list[Flush], Scanned]:
    """Accumulate all the statistics over a run of partitions, and send on the `earlier` chunks that they continue."""
    task = _Scan(context, settings)
    for number, chunk in earlier:
        task.pass_on(number, chunk)
    for partition in batched(run.partitions, settings.part_size):
        task.read(partition, settings.starts[run.first + len(task.report.rows)] if settings.starts else 0)
    task.flush()
    task.report.totals = {number: accumulator.totals for number, accumulator in enumerate(task.accumulators)}
    return task.flushes, task.report


class _Scan:
    """One scan task's accumulators, and the map outputs that it has flushed."""

    def __init__(self, context: Context, settings: ScanSettings) -> None:
        self._context = context
        self._settings = settings
        self.report = Scanned()
        self._writer = ShuffleWriter(settings.policy)
        self.flushes = list[Flush]()
        self.accumulators: list[Accumulator] = [
            statistic.accumulator(context.engine) for statistic, _ in settings.statistics
        ]
        pairs = zip(settings.statistics, self.accumulators, strict=True)
        takers = [(statistic, accumulator) for (statistic, inputs), accumulator in pairs for _ in range(inputs)]
        self._inputs = list(zip(settings.inputs.expressions.values(), takers, strict=True))
        self._drained: dict[int, list[Frame]] = {}  # kept until they are sent, since a flush may fail and be retried
        self._estimated_bytes = 0  # read since the last flush
        self._growth_bytes = sum(statistic.growth_bytes for statistic, _ in settings.statistics)  # for each row

    def pass_on(self, number: int, chunk: Chunk) -> None:
        """Send a chunk of an earlier table to its shards, as if it had just been counted."""
        statistic = self._settings.statistics[number][0]
        assert isinstance(statistic, KeyedStatistic)
        for frame in map(statistic.as_partial, chunk.frames(BATCH_ROWS)):
            size = frame_bytes(frame)
            partitioner = ByHash(power_of_two(min(EARLIER_BLOCKS, frame_rows(frame) / LEAST_BLOCK_ROWS)))
            self.flushes.append(self._writer.keep([(number, partitioner.partition(host_engine(), dict(frame)))], size))
            self.report.sent[number] = size + self.report.sent.get(number, 0)

    def _batch_rows(self) -> int:
        """Give the rows to add at a time. The budget is checked between batches, so one must not far outgrow it."""
        most_rows = self._settings.inputs.batch_rows
        if not self._growth_bytes:
            return most_rows
        return min(most_rows, max(LEAST_BATCH_ROWS, self._settings.budget // self._growth_bytes))

    def read(self, partition: Partition, position: int) -> None:
        """Add one partition to every accumulator. `position` is that of its first row among all."""
        engine = self._context.engine
        reached = [0] * len(self._inputs)  # so that rows that come again are not counted twice
        # Accumulators that grow fast are flushed within a batch, so each slice counts as its share of the input.
        row_bytes = max(1, partition.estimated_bytes // partition.rows) if self._growth_bytes and partition.rows else 0

        def count(batch: BatchSlice) -> None:
            """Add a batch to each accumulator that has not had it, after a flush if they are over the budget."""
            if (
                self._estimated_bytes
                and sum(accumulator.nbytes for accumulator in self.accumulators) > self._settings.budget
            ):
                self.flush()
            evaluator = Evaluator(engine, batch.frame, self._settings.inputs.uses)
            runs = [
                (span.start - batch.start, span.file, span.row) for span in partition.spans(batch.start, batch.stop)
            ]
            origin = BatchOrigin(runs, position + batch.start)
            with batch.locating(partition):
                for number, (expression, (statistic, accumulator)) in enumerate(self._inputs):
                    if reached[number] < batch.stop:
                        accumulator.add(evaluator.column(expression, statistic.takes_dictionaries), origin)
                        reached[number] = batch.stop
            self._estimated_bytes += row_bytes * (batch.stop - batch.start)

        def advance(rows: int, estimated_bytes: int) -> None:
            if not row_bytes:
                self._estimated_bytes += estimated_bytes
            self._context.channel.advance(rows, estimated_bytes)

        reading = Reading(
            engine,
            partition,
            self._settings.columns,
            self.report.diagnostics,
            advance,
            takes_dictionaries=True,
            batch_rows=self._batch_rows(),
        )
        self.report.rows += partition.counts(reading.run(count, relieve=partial(self.flush, host_engine())))

    def flush(self, engine: Engine | None = None) -> None:
        """Empty the accumulators of keyed statistics into map outputs, on this engine or else the task's own."""
        release_freed()
        for number, accumulator in enumerate(self.accumulators):
            if frames := accumulator.flush():
                self._drained.setdefault(number, []).extend(frames)
        release_freed()
        sizes = {number: sum(map(frame_bytes, frames)) for number, frames in self._drained.items()}
        on_engine = partial(on_device_or_host, engine or self._context.engine, self.report.diagnostics)
        if sizes:
            outputs = ((number, on_engine(partial(self._partition, number, size))) for number, size in sizes.items())
            self.flushes.append(self._writer.keep(outputs, sum(sizes.values())))
        self.report.sent |= {number: size + self.report.sent.get(number, 0) for number, size in sizes.items()}
        self._drained = {}
        self._estimated_bytes = 0
        frames = []  # the last accumulator's rows would otherwise outlive the release
        release_freed()

    def _partition(self, number: int, size: int, engine: Engine) -> Blocks:
        """Combine a statistic's rows, and cut them for the shards that there will be if the rest is like this part."""
        settings = self._settings
        statistic = self._settings.statistics[number][0]
        assert isinstance(statistic, KeyedStatistic)
        combined = statistic.combine_rows(engine, [moved(frame, engine) for frame in self._drained[number]])
        shards = 1.5 * size * settings.estimated_bytes / max(1, self._estimated_bytes) / settings.shard_bytes
        blocks = power_of_two(min(shards, frame_rows(combined) / LEAST_BLOCK_ROWS))
        return ByHash(blocks).partition(engine, dict(combined))
