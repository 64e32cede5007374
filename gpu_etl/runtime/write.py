"""Transforming and writing. Workers write parts to the staging folder; the client only renames them."""

from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum, auto
from itertools import accumulate, groupby
from typing import Annotated, Any

from gpu_etl.engines.base import Frame, frame_rows, slice_frame, take_frame
from gpu_etl.findings import Findings
from gpu_etl.io.commit import Destination
from gpu_etl.io.location import Location
from gpu_etl.io.manifest import build_manifest
from gpu_etl.io.part_writer import Part, PartWriter
from gpu_etl.io.partition import Partition, RowFault
from gpu_etl.runtime import passes
from gpu_etl.runtime.passes import View
from gpu_etl.runtime.projection import Projection
from gpu_etl.runtime.reporting import collected_warnings, warn
from gpu_etl.runtime.runner import Context, Runner
from gpu_etl.runtime.tables import shipped
from gpu_etl.schema import Schema
from gpu_etl.validation import DTypes, Options, Positive, Seed, checked_by, one_of


class Shuffle(StrEnum):
    """How `to_parquet` orders rows. PER_PARTITION is a seeded shuffle within each partition.

    >>> Shuffle.PER_PARTITION == "per_partition"
    True
    """

    NONE = auto()
    PER_PARTITION = auto()


@dataclass(frozen=True)
class WriteOptions(Options):
    files: Positive | None = None
    shuffle: Annotated[Shuffle, one_of(*Shuffle), checked_by(lambda value: value or Shuffle.NONE)] = Shuffle.NONE
    seed: Seed = 0
    dtypes: DTypes = field(default_factory=dict)


@dataclass(frozen=True)
class _Job:
    projection: Projection
    staging: Location
    seed: int | None  # None: keep the order


_Written = tuple[list[Part], list[int], Findings]


def write(
    view: View, destination: Destination, options: WriteOptions, runner: Runner, details: Mapping[str, Any]
) -> dict[str, Any]:
    """Prepare the destination for its commit, and return the manifest."""
    view = shipped(view, runner)
    with collected_warnings() as warnings:
        schema, parts = passes.restarting(view.source, lambda: _write_parts(view, destination, options, runner))
    about = {"shuffle": options.shuffle, "seed": options.seed, "engine": runner.engine.name, "warnings": warnings}
    manifest = build_manifest(schema, parts, about | dict(details))
    destination.prepare(manifest, [part.staged for part in parts])
    return manifest


def _write_parts(
    view: View, destination: Destination, options: WriteOptions, runner: Runner
) -> tuple[Schema, list[Part]]:
    projection, shuffled = Projection.of(view, options.dtypes), options.shuffle != Shuffle.NONE
    needs_row_keys = options.files or shuffled
    partitions = passes.measure(view, runner, {}) if needs_row_keys else passes.partitions_of(view, runner)
    graph = runner.graph()
    job = runner.share(graph, _Job(projection, destination.staging, options.seed if shuffled else None))
    if options.files:
        shares = _shares(partitions, options.files)
        tasks = [graph.add(_write_files, job, graph.reading(run), skip, sizes) for run, skip, sizes in shares]
    else:
        runs = passes.short_runs(partitions, runner)
        tasks = [graph.add(_write_partitions, job, graph.reading(run)) for run in runs]
    results: list[_Written] = runner.run(graph, tasks, f"write {view.name}", passes.total_weight(partitions))

    findings = Findings()
    for _, _, found in results:
        findings.update(found)
    warn(*findings.messages())
    if not options.files:
        view.source.record_rows([rows for _, counts, _ in results for rows in counts])
    parts = [part for written, _, _ in results for part in written]
    # A folder with no file would have no schema for its readers.
    return projection.schema, parts or [PartWriter(runner.engine, destination.staging, projection.schema).finish()]


def _shares(partitions: Sequence[Partition], files: int) -> Iterator[tuple[Sequence[Partition], int, list[int]]]:
    """For each task: its partitions, how many of their rows belong to earlier tasks, and the size of each file.

    A task writes the files that start in one partition, so that no partition is read more than twice.
    """
    filled = [partition for partition in partitions if partition.rows]
    starts = [0, *accumulate(partition.rows or 0 for partition in filled)]
    size, extra = divmod(starts[-1], files)
    edges = [n * size + min(n, extra) for n in range(files + 1)]
    for first, group in groupby(range(files), lambda n: bisect_right(starts, edges[n]) - 1):
        numbers = list(group)
        last = bisect_right(starts, edges[numbers[-1] + 1] - 1)
        yield filled[first:last], edges[numbers[0]] - starts[first], [edges[n + 1] - edges[n] for n in numbers]


def _write_partitions(context: Context, job: _Job, partitions: Sequence[Partition]) -> _Written:
    """A file for each partition that has rows."""
    parts, counts, findings = [], [], Findings()
    for partition in partitions:
        with PartWriter(context.engine, job.staging, job.projection.schema) as writer:
            for frame in _frames(context, job, partition, range(2**63 - 1), findings):
                writer.write(frame)
            parts.append(writer.finish())
        counts.append(parts[-1].digest.rows)
    return [part for part in parts if part.digest.rows], counts, findings


def _write_files(context: Context, job: _Job, partitions: Sequence[Partition], skip: int, sizes: list[int]) -> _Written:
    parts, findings = [], Findings()

    def all_frames() -> Iterator[Frame]:
        start = skip
        for partition in partitions:
            yield from _frames(context, job, partition, range(max(0, start), start + sum(sizes)), findings)
            start -= partition.rows or 0

    frames, rest = all_frames(), None
    for size in sizes:
        with PartWriter(context.engine, job.staging, job.projection.schema) as writer:
            while room := size - writer.rows:
                frame = rest or next(frames)
                writer.write(slice_frame(frame, 0, room))
                rest = slice_frame(frame, room, frame_rows(frame)) if frame_rows(frame) > room else None
            parts.append(writer.finish())
    next(frames, None)  # the last partition is read to its end, for its findings and its check
    return parts, [], findings


def _frames(context: Context, job: _Job, partition: Partition, wanted: range, findings: Findings) -> Iterator[Frame]:
    """The wanted rows of a partition's output. Of the tasks that share one, the first answers for reading it."""
    engine, owner = context.engine, wanted.start == 0
    batches = passes.read(context, partition, job.projection.reads, findings if owner else Findings(), report=owner)
    for start, batch in batches:
        low, high = max(0, wanted.start - start), min(batch.rows, wanted.stop - start)
        if low >= high:
            continue
        order = None
        if job.seed is None:
            frame = slice_frame(batch.frame, low, high)
        else:
            first_row = (partition.first_row or 0) + start
            order = engine.random_order(job.seed, partition.file_index, first_row, batch.rows)[low:high]
            frame = take_frame(engine, batch.frame, order)
        try:
            result = job.projection.compute(engine, frame, findings)
        except RowFault as fault:
            row = low + fault.row if order is None else engine.to_arrow(order)[fault.row].as_py()
            raise fault.at(partition.place(start + row)) from None
        yield result
