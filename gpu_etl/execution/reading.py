"""Working through a partition inside a task, in smaller slices if the device runs out of memory.

The engines give the same values, so the host can always stand in for the part of the work that did not fit.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from gpu_etl.core.diagnostics import Diagnostics
from gpu_etl.core.errors import DataError, RowFault
from gpu_etl.core.names import counted
from gpu_etl.engines import engine_of, host_engine, moved
from gpu_etl.engines.base import Column, Engine, Frame, slice_frame, take_frame
from gpu_etl.engines.fallback import OutOfMemory
from gpu_etl.engines.notes import noting
from gpu_etl.execution.tasks import Context, Run
from gpu_etl.plan.projection import Projection
from gpu_etl.sources.partition import Partition, ReadType

FLOOR_ROWS = 1024
ALL_ROWS = range(2**63 - 1)


class Enough(Exception):
    """Raised by the work, to leave the rest of the partition unread."""


@dataclass(frozen=True)
class BatchSlice:
    """Rows `start` to `stop` of a partition, counted in the order in which they come out."""

    start: int
    stop: int
    frame: Frame
    batch_start: int
    order: Column | None = None  # if they are shuffled: the row of its batch that each one was

    def cut(self, start: int, stop: int) -> "BatchSlice":
        if (start, stop) == (self.start, self.stop):
            return self
        low, high = start - self.start, stop - self.start
        order = None if self.order is None else self.order[low:high]
        return BatchSlice(start, stop, slice_frame(self.frame, low, high), self.batch_start, order)

    @contextmanager
    def locating(self, partition: Partition) -> Iterator[None]:
        """A fault at one of these rows becomes an error that names its place."""
        try:
            yield
        except RowFault as fault:
            raise self._locate(fault, partition) from None

    def _locate(self, fault: RowFault, partition: Partition) -> DataError:
        if self.order is None:
            return fault.at(partition.locate(self.start + fault.row))
        return fault.at(
            partition.locate(self.batch_start + engine_of(self.order).to_arrow(self.order)[fault.row].as_py())
        )


class ComputedRows(NamedTuple):
    """The columns of `rows` rows of a partition, from its row `start` on."""

    frame: Frame
    number: int  # of the partition
    partition: Partition
    start: int
    rows: int


_SPLIT = OutOfMemory(
    "went through it in pieces. The result is the same; a lower part_size would be faster", "partition"
)


@dataclass
class Reading:
    """One task's way through one partition.

    `work` gets each wanted row once if it succeeds. After it has failed to allocate, it gets the same rows again
    in smaller slices, so it must know what it has already done with them.
    """

    engine: Engine
    partition: Partition
    columns: Mapping[str, ReadType]
    diagnostics: Diagnostics
    advance: Callable[[int, int], None] = lambda rows, estimated_bytes: None
    seed: int | None = None  # shuffles each batch
    wanted: range = ALL_ROWS
    takes_dictionaries: bool = False  # the work reads its frames through an Evaluator alone
    batch_rows: int = ALL_ROWS.stop  # the most that the work gets at a time
    rows: int = 0  # of the batches that are finished
    _done: int = 0  # the row up to which the work has succeeded
    _estimated_bytes: int = 0

    def run(self, work: Callable[[BatchSlice], None], relieve: Callable[[], None] = lambda: None) -> int:
        """Do the work, and give the partition's number of rows. `relieve` frees what device memory it can."""
        with suppress(Enough), noting(self.diagnostics.notes):
            if not self._ran_whole(work):
                self.diagnostics.add(_SPLIT, 1)
                relieve()
                for batch_slice in self._slices(host_engine()):
                    self._run_split(batch_slice, work)
            self.partition.check_rows(self.rows)
        return self.rows

    def _ran_whole(self, work: Callable[[BatchSlice], None]) -> bool:
        """Try the work on the engine. It is a function of its own, so that a failure lets go of all that it held."""
        try:
            for batch_slice in self._slices(self.engine):
                work(batch_slice)
        except self.engine.out_of_memory:
            return False
        return True

    def _run_split(self, batch_slice: BatchSlice, work: Callable[[BatchSlice], None]) -> None:
        """Do the work on host rows in halves, and in smaller slices after each failure to allocate."""
        start = batch_slice.start
        size = -(-(batch_slice.stop - batch_slice.start) // 2)
        fences = [batch_slice.stop]  # where slices that failed ended, since the work may have done some of them whole
        while start < batch_slice.stop:
            part = batch_slice.cut(start, min(start + size, *(fence for fence in fences if fence > start)))
            try:
                work(replace(part, frame=moved(part.frame, self.engine)))
                start = part.stop
            except self.engine.out_of_memory as error:
                if size <= FLOOR_ROWS:
                    raise DataError(
                        f"The GPU has no room for even {counted(size, 'row')} ({self.partition.locate(start)}).\n"
                        "Bound the vocabularies with max_size or freq_threshold, lower device_memory_limit, stop what "
                        "else uses the card, or set the engine to cpu."
                    ) from error
                fences.append(part.stop)
                size = max(FLOOR_ROWS, size // 2)

    def _slices(self, engine: Engine) -> Iterator[BatchSlice]:
        """Give the wanted rows of each batch that is not finished yet."""
        partition = self.partition
        start = 0
        found = Diagnostics()
        batches = (
            partition.dictionary_batches if self.takes_dictionaries and engine is self.engine else partition.batches
        )
        for batch in batches(engine, self.columns, found):
            stop = start + batch.rows
            yield from self._cut(engine, BatchSlice(start, stop, batch.frame, start))
            if stop >= self.rows:
                estimated_bytes = (
                    partition.estimated_bytes * min(stop, partition.rows) // partition.rows
                    if partition.rows
                    else partition.estimated_bytes
                )
                self.advance(stop - self.rows, estimated_bytes - self._estimated_bytes)
                self.rows = stop
                self._estimated_bytes = estimated_bytes
            start = stop
        if self.wanted.start == 0:  # of the tasks that share a partition, the first answers for reading it
            self.diagnostics.update(found)

    def _cut(self, engine: Engine, batch: BatchSlice) -> Iterator[BatchSlice]:
        """Give the rows of a batch that are wanted and not done, in slices of at most `batch_rows`."""
        low, high = max(batch.start, self.wanted.start, self._done), min(batch.stop, self.wanted.stop)
        order = None
        if self.seed is not None and low < high:
            order = self.partition.random_order(engine, self.seed, batch.start, batch.stop)
        for start in range(low, high, self.batch_rows):
            stop = min(high, start + self.batch_rows)
            if order is None:
                yield batch.cut(start, stop)
            else:
                rows = order[start - batch.start : stop - batch.start]
                yield BatchSlice(start, stop, take_frame(engine, batch.frame, rows), batch.start, rows)
            self._done = stop


def compute_run(
    context: Context,
    run: Run,
    projection: Projection,
    diagnostics: Diagnostics,
    consume: Callable[[ComputedRows], None],
    relieve: Callable[[], None] = lambda: None,
) -> list[int]:
    """Compute a projection over a run of partitions, on the task's engine. Gives each partition's number of rows.

    If `consume` fails to allocate, it must have changed nothing. `relieve` then frees what device memory it can.
    """

    def work(number: int, partition: Partition, batch_slice: BatchSlice) -> None:
        found = Diagnostics()
        with batch_slice.locating(partition):
            frame = projection.compute(context.engine, batch_slice.frame, found)
            consume(ComputedRows(frame, number, partition, batch_slice.start, batch_slice.stop - batch_slice.start))
        diagnostics.update(found)

    counts = []
    for number, partition in enumerate(run.partitions, run.first):
        reading = Reading(
            context.engine,
            partition,
            projection.reads,
            diagnostics,
            context.channel.advance,
            batch_rows=projection.batch_rows,
        )
        counts.append(reading.run(partial(work, number, partition), relieve))
    return counts
