"""What every pass over a source shares: its partitions, and its restarts."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby
from typing import TypeVar

from gpu_etl.errors import ClusterError, DataError, WorkflowError
from gpu_etl.findings import Findings
from gpu_etl.io.location import storage_errors
from gpu_etl.io.partition import Partition, ReadType, Restart
from gpu_etl.io.scratch import Scratch
from gpu_etl.io.source import Source
from gpu_etl.io.text_partition import StagedText, WholeText
from gpu_etl.plan.binding import Columns
from gpu_etl.plan.fitted import FittedGraph, source_columns
from gpu_etl.runtime.pieces import Reading
from gpu_etl.runtime.reporting import warn
from gpu_etl.runtime.resources import Resources
from gpu_etl.runtime.runner import Context, Runner
from gpu_etl.sizes import in_bytes

T = TypeVar("T")

TASK_BYTES = 256_000_000  # of a task that keeps nothing between partitions
TASKS_PER_THREAD = 8  # so that threads finish together


@dataclass(frozen=True)
class View:
    """A source seen through workflows. Its columns are derived anew each time, since the source's types may widen."""

    source: Source
    name: str = "data"
    transforms: tuple[FittedGraph, ...] = ()

    def columns(self) -> Columns:
        columns = source_columns(self.source)
        for number, transform in enumerate(self.transforms):
            columns = transform.apply(columns, raw=not number, missing_hint="" if number else self.source.missing_hint)
        return columns


def restarting(source: Source, attempt: Callable[[], T]) -> T:
    """Call `attempt` until no task finds the source to be other than it seemed."""
    reasons: list[str] = []
    while True:
        try:
            with storage_errors():
                return attempt()
        except Restart as restart:
            learnt = source.learn(restart)
            warn(*learnt)
            reasons += learnt
        except WorkflowError as error:
            if not reasons:
                raise
            raise DataError(f"{error}\n{reasons[-1].partition(' Starting again')[0]}") from None


def part_size_of(source: Source, resources: Resources) -> int:
    given = source.options.part_size
    return in_bytes(given, resources.device_memory or resources.thread_memory) if given else resources.part_size


def partitions_of(view: View, runner: Runner) -> list[Partition]:
    """Cut the source, and stage the large files that cannot be cut. The source keeps the result for later passes."""
    source, part_size = view.source, part_size_of(view.source, runner.resources)
    settings = part_size, runner.cluster.client and runner.cluster.client.id
    if source.partitioned_for != settings:
        partitions = source.cut(part_size)
        whole = [p for p in partitions if isinstance(p, WholeText) and p.weight > part_size]
        staged = dict(zip(map(id, whole), _stage(whole, view.name, runner), strict=True))
        source.partitions = [piece for partition in partitions for piece in staged.get(id(partition), [partition])]
        source.partitioned_for = settings
    return source.partitions


def _stage(files: Sequence[WholeText], name: str, runner: Runner) -> list[list[StagedText]]:
    if files and runner.scratch is None:
        raise ClusterError(
            f"{files[0].file.input.name} has to be cut into chunks in scratch space that all workers see. "
            "Name a shared folder or bucket with ge.cluster(work_dir=...)."
        )
    graph = runner.graph()
    tasks = [graph.add(_stage_file, file, runner.scratch) for file in files]
    staged = runner.run(graph, tasks, f"unpack {name}", sum(file.weight for file in files))
    for chunks in staged:
        for chunk in chunks:
            chunk.scratch = runner.scratch
    return staged


def _stage_file(context: Context, file: WholeText, scratch: Scratch) -> list[StagedText]:
    chunks, left = [], file.weight
    for chunk in file.stage(scratch):
        chunks.append(chunk)
        context.channel.advance(chunk.rows or 0, done := min(chunk.weight, left))
        left -= done
    context.channel.advance(0, left)
    return chunks


def total_weight(partitions: Sequence[Partition]) -> int:
    return sum(partition.weight for partition in partitions)


def runs(partitions: Sequence[Partition], runner: Runner, most_each: int, per_thread: int) -> list[list[Partition]]:
    """Neighbouring partitions, gathered into tasks of about equal weight."""
    if any(partition.dependency is not None for partition in partitions):  # a task holds all that it depends on
        return [[partition] for partition in partitions]
    total = total_weight(partitions)
    count = runner.resources.tasks(total, most_each, per_thread)
    ends = accumulate(partition.weight for partition in partitions)
    tasks = [(2 * end - p.weight) * count // (2 * total + 1) for p, end in zip(partitions, ends, strict=True)]
    return [[p for p, _ in run] for _, run in groupby(zip(partitions, tasks, strict=True), lambda pair: pair[1])]


def short_runs(partitions: Sequence[Partition], runner: Runner) -> list[list[Partition]]:
    return runs(partitions, runner, TASK_BYTES, TASKS_PER_THREAD)


def measure(view: View, runner: Runner, columns: Mapping[str, ReadType]) -> list[Partition]:
    """The partitions with their rows counted. If that takes a pass, `columns` are checked in it."""
    partitions = partitions_of(view, runner)
    if columns or any(partition.rows is None for partition in partitions):
        graph = runner.graph()
        tasks = [graph.add(_count_rows, graph.reading(run), dict(columns)) for run in short_runs(partitions, runner)]
        counts = runner.run(graph, tasks, f"count {view.name}", total_weight(partitions))
        view.source.record_rows([rows for run in counts for rows in run])
    return partitions


def _count_rows(context: Context, partitions: Sequence[Partition], columns: Mapping[str, ReadType]) -> list[int]:
    return [
        Reading(context.engine, p, columns, Findings(), context.channel.advance).run(lambda piece: None)
        for p in partitions
    ]


def guessed(columns: Mapping[str, ReadType]) -> dict[str, ReadType]:
    return {name: kind for name, kind in columns.items() if kind.origin == "guessed"}
