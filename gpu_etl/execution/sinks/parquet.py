"""Transforming and writing. Workers write parts to the staging folder; the client only renames them."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum, auto
from itertools import accumulate, groupby
from typing import Annotated, Any, NamedTuple

from gpu_etl.core.diagnostics import Diagnostics
from gpu_etl.core.errors import OptionError
from gpu_etl.core.reporting import collected_warnings
from gpu_etl.core.schema import Schema
from gpu_etl.core.validation import DTypes, Names, Options, Seed, checked_by, one_of
from gpu_etl.engines import host_engine
from gpu_etl.engines.base import Frame, frame_rows, frames_between
from gpu_etl.execution import match_rates, passes
from gpu_etl.execution.context import Execution
from gpu_etl.execution.executor import execute, with_restarts
from gpu_etl.execution.limits import FileCount
from gpu_etl.execution.nodes.sort import row_bytes
from gpu_etl.execution.reading import ALL_ROWS, BatchSlice, Reading
from gpu_etl.execution.runner import Runner
from gpu_etl.execution.sinks.partitioned import FolderWriter, check_partition_columns, in_folder_order
from gpu_etl.execution.tasks import Context, Run
from gpu_etl.execution.watchers import Watcher
from gpu_etl.plan.columns import Columns
from gpu_etl.plan.lowering import RowOrder
from gpu_etl.plan.physical import RowGrouping
from gpu_etl.plan.projection import Projection
from gpu_etl.plan.view import View
from gpu_etl.sources.batched import batched
from gpu_etl.sources.partition import Partition, record_rows
from gpu_etl.stats.profile import Profile
from gpu_etl.storage.commit import Contents
from gpu_etl.storage.location import Location
from gpu_etl.storage.manifest import build_manifest
from gpu_etl.storage.part_writer import Part, PartWriter
from gpu_etl.storage.stored_times import as_stored, stored_schema

EQUAL_FILE_BYTES = 64_000_000  # in memory, where files have to be equal and their number is not given


class Shuffle(StrEnum):
    """How `to_parquet` orders rows. PER_PARTITION is a seeded shuffle within each partition, and FULL over them all.

    >>> Shuffle.PER_PARTITION == "per_partition"
    True
    """

    NONE = auto()
    PER_PARTITION = auto()
    FULL = auto()


@dataclass(frozen=True)
class WriteOptions(Options):
    files: FileCount | None = None
    shuffle: Annotated[Shuffle, one_of(*Shuffle), checked_by(lambda value: value or Shuffle.NONE)] = Shuffle.NONE
    seed: Seed = 0
    dtypes: DTypes = field(default_factory=dict)
    partition_by: Names = ()

    def check(self) -> None:
        if self.files and self.partition_by:
            raise OptionError("with partition_by, the files follow the values. Leave out their number.", ("files",))


@dataclass(frozen=True)
class Demands:
    """What a trainer's format adds to the user's options."""

    shape: Callable[[Columns], Columns] = dict
    grouping: RowGrouping | None = None
    least_files: int = 0  # of equal size
    file_for_file: bool = False  # one for each input file that has a partition


@dataclass(frozen=True)
class _Job:
    """What the writing tasks share."""

    projection: Projection
    staging: Location
    seed: int | None  # None: keep the order
    part_size: int  # within which small partitions are batched
    stored: Schema  # of the files
    partition_by: Sequence[str]


class _Written(NamedTuple):
    """What one task has written."""

    parts: list[Part]
    diagnostics: Diagnostics
    partition_rows: Sequence[int] = ()  # where it wrote a file for each partition


class _Share(NamedTuple):
    """The equal files that one task writes."""

    first_file: int
    run: Run
    skipped_rows: int  # of its first partition, which are an earlier task's
    file_rows: list[int]


NO_DEMANDS = Demands()


def write(
    view: View,
    staging: Location,
    options: WriteOptions,
    runner: Runner,
    details: Mapping[str, Any],
    demands: Demands = NO_DEMANDS,
    watcher: Watcher | None = None,
) -> Contents:
    """Write the parts into the staging folder, and make their manifest."""
    order: RowOrder | None = None
    seed = None if options.shuffle == Shuffle.NONE else options.seed
    if options.shuffle == Shuffle.FULL or demands.grouping:
        order = RowOrder(seed, demands.grouping)
        seed = None
    has_equal_files = bool(order or demands.least_files) and not options.partition_by
    sink = _ParquetSink(staging, options, seed, demands, has_equal_files)

    def attempt(view: View, runner: Runner) -> tuple[Schema, list[Part]]:
        """Check the joins, write the parts, and tell the watcher what the pass has found."""
        projection = Projection.of(view, options.dtypes, demands.shape, watcher.earlier if watcher else None)
        check_partition_columns(options.partition_by, projection.schema)
        matches = match_rates.check_matches(view, runner, for_report=watcher is not None)
        written = execute(projection, sink, view, runner, order=order)
        if watcher:
            rows = written.source_rows
            if rows is None:  # text that was filtered as it was read
                rows = sum(partition.rows or 0 for partition in passes.measure(view, runner, {}))
            watcher.rows[view.name] = rows
            watcher.profiles[view.name] = written.profiles
            watcher.joins[view.name] = matches
            watcher.set_aside[view.name] = passes.set_aside_of(view, runner)
        return projection.schema, written.parts

    with collected_warnings() as warnings:
        schema, parts = with_restarts(view, runner.within("write", view.name), attempt)
    engine = {"engine": runner.engine.name, "engine_reason": runner.cluster.engine_reason}
    about: dict[str, Any] = {"shuffle": options.shuffle, "seed": options.seed, **engine, "warnings": warnings}
    if options.partition_by:
        about["partition_by"] = list(options.partition_by)
    if table := view.source.table_version:
        about["source"] = {"format": table.format, "table": table.table, "version": table.version}
    return Contents(build_manifest(schema, parts, about | dict(details)), [part.staged for part in parts])


class WriteResult(NamedTuple):
    """What writing one dataset produced."""

    parts: list[Part]
    profiles: dict[str, Profile]
    source_rows: int | None  # None for text that no pass has counted


@dataclass(frozen=True)
class _ParquetSink:
    staging: Location
    options: WriteOptions
    seed: int | None  # shuffles each partition
    demands: Demands
    has_equal_files: bool  # even where their number is not given

    is_durable = True

    def consume(self, projection: Projection, partitions: Sequence[Partition], execution: Execution) -> WriteResult:
        """Write the partitions as equal files, as a file for each input file, or else as they come."""
        runner = execution.runner
        view = execution.view
        if self.options.files or self.seed is not None or self.has_equal_files:
            passes.counted(partitions, runner, view.name)
        part_size = passes.batching_size(view, projection.expressions.values())
        stored = stored_schema(projection.schema, as_asked=self.options.dtypes)
        in_files = Schema(column for column in stored if column.name not in self.options.partition_by)
        job = (_Job(projection, self.staging, self.seed, part_size, in_files, self.options.partition_by),)
        title = f"write {view.name}"
        estimated_bytes = passes.total_bytes(partitions)
        if files := self._count_files(projection.schema, partitions):
            shares = {
                (share.first_file, len(share.file_rows)): (share.run, share.skipped_rows, share.file_rows)
                for share in _share_files(partitions, files)
            }
            results = runner.map(_write_files, job, shares, title, estimated_bytes)
        elif self.demands.file_for_file:
            by_file = [Run(0, list(own)) for _, own in groupby(partitions, lambda partition: partition.file_index)]
            results = runner.map(
                _write_one_file, job, {n: (run,) for n, run in enumerate(by_file)}, title, estimated_bytes
            )
        else:
            results = execution.map_runs(_write_partitions, job, passes.short_runs(partitions, runner), "write")
            record_rows(partitions, [rows for written in results for rows in written.partition_rows])
        execution.add_diagnostics(*(written.diagnostics for written in results))
        parts = in_folder_order([part for written in results for part in written.parts])
        if not parts:  # a folder with no file would have no schema for its readers
            parts = [_empty_part(self.staging, stored)]
        read = [partition.rows for partition in view.source.partitions]
        return WriteResult(parts, execution.profiles, None if None in read else sum(filter(None, read)))

    def _count_files(self, schema: Schema, partitions: Sequence[Partition]) -> int | None:
        """Give the number of equal files to write, or None if the files follow the input."""
        if self.options.files or not self.has_equal_files:
            return self.options.files
        rows = sum(partition.rows or 0 for partition in partitions)
        step = max(1, self.demands.least_files)
        return max(1, min(rows, step * -(-rows * row_bytes(schema) // (step * EQUAL_FILE_BYTES))))


def _share_files(partitions: Sequence[Partition], files: int) -> Iterator[_Share]:
    """Share this many equal files out among tasks.

    A task writes the files that start in one partition, so that no partition is read more than twice.
    """
    filled = [partition for partition in partitions if partition.rows]
    starts = [0, *accumulate(partition.rows or 0 for partition in filled)]
    size, extra = divmod(starts[-1], files)
    edges = [n * size + min(n, extra) for n in range(files + 1)]
    for first, group in groupby(range(files), lambda n: bisect_right(starts, edges[n]) - 1):
        numbers = list(group)
        run = Run(first, filled[first : bisect_right(starts, edges[numbers[-1] + 1] - 1)])
        yield _Share(numbers[0], run, edges[numbers[0]] - starts[first], [edges[n + 1] - edges[n] for n in numbers])


class _Files:
    """One task's files. It writes each row once, however often a batch comes again.

    `sizes` are their rows. Without them, each partition that has rows gets a file.
    """

    def __init__(self, context: Context, job: _Job, sizes: Sequence[int] | None = None) -> None:
        self._context = context
        self._job = job
        self._starts = None if sizes is None else [0, *accumulate(sizes)]
        self._writer: PartWriter | None = None
        self._rows = 0
        self.parts: list[Part] = []
        self.diagnostics = Diagnostics()

    def write(self, partition: Partition, wanted: range = ALL_ROWS) -> int:
        """Write the wanted rows of a partition, and give its number of rows."""
        engine = self._context.engine
        channel = self._context.channel
        projection = self._job.projection
        shift = self._rows - wanted.start  # from a row of the partition to its number among those written
        examined = wanted.start  # the rows before it have had their diagnostics counted

        def work(batch: BatchSlice) -> None:
            """Compute and write the rows of a batch that are not written yet, counting each row's diagnostics once."""
            nonlocal examined
            while (reached := self._rows - shift) < batch.stop:
                part = batch.cut(reached, min(examined, batch.stop) if reached < examined else batch.stop)
                found = Diagnostics()
                with part.locating(partition):
                    frame = projection.compute(engine, part.frame, found)
                if examined < part.stop:
                    examined = part.stop
                    self.diagnostics.update(found)
                if self._job.partition_by:
                    self._write_by_value(frame)
                else:
                    self._write(frame, self._new_files(partition, part))

        advance = channel.advance if wanted.start == 0 else lambda rows, estimated_bytes: channel.check()
        reading = Reading(
            engine,
            partition,
            projection.reads,
            self.diagnostics,
            advance,
            self._job.seed,
            wanted,
            takes_dictionaries=True,
            batch_rows=projection.batch_rows,
        )
        return reading.run(work)

    def _new_files(self, partition: Partition, part: BatchSlice) -> list[int]:
        """Give the rows of a slice at which a new file starts."""
        if self._starts is None:
            return [span.start - part.start for span in partition.spans(part.start, part.stop) if span.is_first]
        low, high = (bisect_left(self._starts, self._rows + rows) for rows in (0, part.stop - part.start))
        return [start - self._rows for start in self._starts[low:high]]

    def _write(self, frame: Frame, new_files: list[int]) -> None:
        """Append a frame to the open file, and start a new file at each of the rows in `new_files`."""
        engine = self._context.engine
        schema = self._job.projection.schema
        edges = sorted({0, *new_files, frame_rows(frame)})
        digests = engine.digests(frame, schema, edges)
        parts = frames_between(as_stored(engine, frame, schema, self._job.stored), edges)
        for start, part, digest in zip(edges[:-1], parts, digests, strict=True):
            if start in new_files and self._writer and self._writer.rows:
                self._finish()
            self._writer = self._writer or PartWriter(engine, self._job.staging, self._job.stored)
            self._writer.write(part, digest)
            self._rows += digest.rows

    def _write_by_value(self, frame: Frame) -> None:
        job = self._job
        writer = FolderWriter(job.partition_by, job.projection.schema, job.stored, job.staging)
        self.parts += writer.write(self._context.engine, frame)
        self._rows += frame_rows(frame)

    def _finish(self) -> None:
        if self._writer:
            self.parts.append(self._writer.finish())
            self._writer = None

    def __enter__(self) -> "_Files":
        return self

    def __exit__(self, kind: object, *rest: object) -> None:
        try:
            if kind is None:
                self._finish()
        finally:
            if self._writer:
                self._writer.abandon()


def _write_partitions(context: Context, job: _Job, run: Run) -> _Written:
    with _Files(context, job) as files:
        counts = [n for own in batched(run.partitions, job.part_size) for n in own.counts(files.write(own))]
    return _Written(files.parts, files.diagnostics, counts)


def _write_one_file(context: Context, job: _Job, run: Run) -> _Written:
    with _Files(context, job, []) as files:
        for partition in run.partitions:
            files.write(partition)
    return _Written(files.parts or [_empty_part(job.staging, job.stored)], files.diagnostics)


def _write_files(context: Context, job: _Job, run: Run, skip: int, sizes: list[int]) -> _Written:
    """Write files that have `sizes` rows, from a run of partitions without its first `skip` rows."""
    with _Files(context, job, sizes) as files:
        shared = int(skip > 0)  # an earlier task answers for reading that one, so it stays apart
        for partition in [*run.partitions[:shared], *batched(run.partitions[shared:], job.part_size)]:
            files.write(partition, range(max(0, skip), skip + sum(sizes)))
            skip -= partition.rows or 0
    empty = [_empty_part(job.staging, job.stored) for size in sizes if not size]
    return _Written(files.parts + empty, files.diagnostics)


def _empty_part(staging: Location, schema: Schema) -> Part:
    return PartWriter(host_engine(), staging, schema).finish()
