"""What every pass over a source shares: its partitions, and its restarts."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from itertools import accumulate, groupby
from typing import Any, TypeVar

from gpu_etl.clusters.resources import Resources
from gpu_etl.core.diagnostics import Diagnostics
from gpu_etl.core.errors import ClusterError, DataError, WorkflowError
from gpu_etl.core.reporting import warn
from gpu_etl.core.sizes import in_bytes
from gpu_etl.execution.checkpoints import MISSING, digest_of
from gpu_etl.execution.derived import DerivedSource
from gpu_etl.execution.limits import check_part_size
from gpu_etl.execution.quarantine import SetAside, set_aside
from gpu_etl.execution.reading import Reading
from gpu_etl.execution.runner import Runner
from gpu_etl.execution.tasks import Context, Run
from gpu_etl.plan.expressions import Expression, goes_by_row
from gpu_etl.plan.view import View
from gpu_etl.sources.folder_columns import FilePartition
from gpu_etl.sources.joined_source import JoinedSource
from gpu_etl.sources.partition import Partition, ReadType, Restart, record_rows
from gpu_etl.sources.source import Source
from gpu_etl.sources.text.float_keys import GUESSED_FLOAT, Spellings, refuse_merging, spellings_in
from gpu_etl.sources.text.partition import StagedText, TextChunk, TextPartition, WholeText
from gpu_etl.sources.text.source import TextSource
from gpu_etl.storage.failures import storage_errors
from gpu_etl.storage.scratch import Scratch

T = TypeVar("T")
P = TypeVar("P", bound=Sequence[Partition])


class _Outdated(Exception):
    """Deriving a source has widened its types, so whatever was planned with the old ones has to be planned again."""


def restarting(source: Source, runner: Runner | None, attempt: Callable[[Any], T]) -> T:
    """Call `attempt`, with a runner of its own, until no task finds the source to be other than it seemed."""
    reasons: list[str] = []
    number = 0
    while True:
        inner = runner and runner.within(number)
        earlier = inner.load("restart") if inner else MISSING
        try:
            with storage_errors():
                if earlier is MISSING:
                    return attempt(inner)
                raise earlier[0](*earlier[1])
        except _Outdated:
            continue
        except Restart as found:
            restart = found
        except WorkflowError as error:
            if not reasons:
                raise
            raise DataError(f"{error}\n{reasons[-1].partition(' Starting again')[0]}") from None
        if inner:
            inner.save("restart", (type(restart), restart.args))
            inner.clear()
        learnt = source.learn(restart)
        reasons += learnt
        warn(*learnt)
        number += 1


def part_size_of(source: Source, resources: Resources) -> int:
    """Give the size of a partition in bytes: the user's, or else what suits the memory."""
    given = source.options.part_size
    if not given:
        return resources.part_size
    size = in_bytes(given, resources.device_memory or resources.thread_memory)
    check_part_size(source, size)
    return size


def job_part_size(view: View, runner: Runner) -> int:
    """Give the size of a view's partitions. A job that resumes keeps that of its first start, on any cluster."""
    name = "part size", view.name, view.source.options.part_size  # all joined tables have one name
    return runner.root.checkpointed(name, lambda: part_size_of(view.source, runner.root.resources))


def batching_size(view: View, expressions: Iterable[Expression]) -> int:
    """Give the size up to which small partitions may be put together, or 0 if a user's function would notice."""
    return view.source.part_size if goes_by_row(expressions) else 0


def partitions_of(view: View, runner: Runner, read_next: Mapping[str, ReadType] | None = None) -> list[Partition]:
    """Cut the source, and stage the large files that cannot be cut. The source keeps the result for later passes.

    `read_next` has the columns that the caller is about to read, which staging may decode on the way.
    """
    source = view.source
    part_size = job_part_size(view, runner)
    settings = part_size, runner.cluster.client and runner.cluster.client.id
    if source.partitioned_for != settings:
        planned_types = _types_of(source)
        partitions = _cut(source, part_size, runner)
        whole = [p for p in partitions if isinstance(p, WholeText) and p.estimated_bytes > part_size]
        staged = dict(zip(map(id, whole), _stage(whole, view.name, runner, read_next or {}), strict=True))
        source.partitions = [chunk for partition in partitions for chunk in staged.get(id(partition), [partition])]
        for partition in source.partitions:
            if isinstance(partition, FilePartition):
                partition.decoded = runner.root.decoded
        if isinstance(source, TextSource) and source.options.on_bad_rows == "quarantine":
            source.set_aside = _find_bad_rows(source, view.name, runner)
        source.partitioned_for = settings
        source.part_size = part_size
        if planned_types != _types_of(source):
            raise _Outdated
    _check_float_keys(view, runner)
    return source.partitions


def _types_of(source: Source) -> list[str]:
    return [column.dtype for column in source.schema]


def _cut(source: Source, part_size: int, runner: Runner) -> list[Partition]:
    """Give a source's partitions. One that is made of others takes theirs, with any passes that those need."""
    if isinstance(source, DerivedSource):
        return source.derive(runner)
    if isinstance(source, JoinedSource) and any(isinstance(own, DerivedSource) for own in source.members.values()):
        return source.join([partitions_of(View(own, name), runner) for name, own in source.members.items()])
    return source.cut(part_size)


def settle(view: View, runner: Runner, *, counts_rows: bool = True) -> list[Partition]:
    """Give a view's partitions, with any restarts made now. Counting their rows shows where text can be cut."""
    source = view.source
    if source.partitioned_for is not None and all(partition.rows is not None for partition in source.partitions):
        return partitions_of(view, runner)
    own = runner.root.within("settle", counts_rows, digest_of(source.identity))
    return restarting(
        source, own, lambda attempt: measure(view, attempt, {}) if counts_rows else partitions_of(view, attempt)
    )


def _find_bad_rows(source: TextSource, name: str, runner: Runner) -> SetAside:
    """Take the pass that finds the rows to quarantine."""
    texts = [partition for partition in source.partitions if isinstance(partition, TextPartition)]
    how_cut = [(text.file.recoding, text.file.checked, text.start) for text in texts]
    # The name alone does not tell two sources apart: all joined tables have the same one.
    runner = runner.root.within("quarantine", name, digest_of((source.identity, how_cut)))
    return set_aside(texts, short_runs(texts, runner), runner, name, source.options.max_bad_share)


def _original(source: Source) -> Source:
    """Give the source that reads the files, behind any that are derived from it."""
    while isinstance(source, DerivedSource):
        source = source.whole
    return source


def _check_float_keys(view: View, runner: Runner) -> None:
    """Make a pass over any keys that were guessed to be floats, and raise Widen if that would merge some of them."""
    source = _original(view.source)
    names = sorted(name for name in source.float_keys - source.checked_keys if source.read_type(name) == GUESSED_FLOAT)
    if not names:
        return
    runner = runner.root.within("float keys", view.name, source.part_size, digest_of((source.identity, names)))
    work = {run.key: (run,) for run in short_runs(source.partitions, runner)}
    found = runner.map(_spellings, (names,), work, f"check keys of {view.name}", total_bytes(source.partitions))
    refuse_merging({name: reduce(Spellings.merged, (own[name] for own in found), Spellings()) for name in names})
    source.checked_keys |= set(names)


def _spellings(context: Context, names: Sequence[str], run: Run) -> dict[str, Spellings]:
    found = spellings_in(run.partitions, names)
    context.channel.advance(0, total_bytes(run.partitions))
    return found


def set_aside_of(view: View, runner: Runner | None = None) -> SetAside | None:
    """Give a view's quarantined rows. With a runner, they are found anew if a resumed job has skipped their pass."""
    source = _original(view.source)
    if runner and source.options.on_bad_rows == "quarantine" and source.partitioned_for is None:
        partitions_of(View(source, view.name), runner)
    return source.set_aside if isinstance(source, TextSource) else None


def _stage(
    files: Sequence[WholeText], name: str, runner: Runner, read_next: Mapping[str, ReadType]
) -> list[list[StagedText]]:
    """Unpack files that can only be read from their start, each into chunks that many tasks can share."""
    if not files:
        return []
    runner = runner.root.within("unpack")
    if (scratch := runner.scratch) is None:
        raise ClusterError(
            f"{files[0].file.input.name} has to be cut into chunks in scratch space that all workers see. "
            "Name a shared folder or bucket with ge.cluster(work_dir=...)."
        )
    keys = [_staging_key(file) for file in files]
    work = {key: (replace(file, decoded=runner.root.decoded),) for key, file in zip(keys, files, strict=True)}
    has_idle_threads = 2 * len(work) <= runner.resources.threads  # whose cores and memory the decoding can use
    to_decode = read_next if has_idle_threads else {}
    chunks = runner.map(_stage_file, (scratch, to_decode), work, f"unpack {name}", total_bytes(files))
    staged = dict(zip(work, chunks, strict=True))
    return [[file.staged(chunk, scratch) for chunk in staged[key]] for key, file in zip(keys, files, strict=True)]


def _staging_key(whole: WholeText) -> Hashable:
    """Give all that decides a file's chunks, so that they serve every input that reads it the same way."""
    file = whole.file
    are_rows_counted = file.checked is None  # under a quarantine, chunks carry no counts
    return file.input.location.path, file.dialect, file.recoding, whole.start, whole.part_size, are_rows_counted


def _stage_file(
    context: Context, scratch: Scratch, to_decode: Mapping[str, ReadType], file: WholeText
) -> list[TextChunk]:
    """Unpack one file into chunks in scratch space."""
    chunks = []
    left = file.estimated_bytes
    for chunk in file.stage(scratch, to_decode):
        chunks.append(chunk)
        done = min(chunk.stop - chunk.start, left)
        context.channel.advance(chunk.rows, done)
        left -= done
    context.channel.advance(0, left)
    return chunks


def total_bytes(partitions: Sequence[Partition]) -> int:
    return sum(partition.estimated_bytes for partition in partitions)


def long_runs(partitions: Sequence[Partition], runner: Runner) -> list[Run]:
    """Share partitions out among few tasks, for work that gathers something over them."""
    return _runs(
        partitions, runner.checkpointed("long runs", lambda: runner.resources.scan_tasks(total_bytes(partitions)))
    )


def short_runs(partitions: Sequence[Partition], runner: Runner) -> list[Run]:
    """Share partitions out among many tasks, for work that keeps nothing from one to the next."""
    return _runs(
        partitions, runner.checkpointed("short runs", lambda: runner.resources.short_tasks(total_bytes(partitions)))
    )


def _runs(partitions: Sequence[Partition], tasks: int) -> list[Run]:
    """Put neighbouring partitions together, into this many runs of about equal size."""
    if any(partition.dependency is not None for partition in partitions):  # a task holds all that it depends on
        return [Run(number, [partition]) for number, partition in enumerate(partitions)]
    total = total_bytes(partitions)
    ends = accumulate(partition.estimated_bytes for partition in partitions)
    owners = [(2 * end - p.estimated_bytes) * tasks // (2 * total + 1) for p, end in zip(partitions, ends, strict=True)]
    groups = (list(numbers) for _, numbers in groupby(range(len(partitions)), owners.__getitem__))
    return [Run(numbers[0], partitions[numbers[0] : numbers[-1] + 1]) for numbers in groups]


def measure(view: View, runner: Runner, columns: Mapping[str, ReadType]) -> list[Partition]:
    """Give a view's partitions with their rows counted, and check that `columns` have their types."""
    return counted(partitions_of(view, runner), runner, view.name, columns)


def counted(partitions: P, runner: Runner, name: str, columns: Mapping[str, ReadType] | None = None) -> P:
    """Count the partitions' rows. It takes a pass if some count is unknown, or if there are `columns` to check."""
    if columns or any(partition.rows is None for partition in partitions):
        work = {run.key: (run,) for run in short_runs(partitions, runner)}
        counts = runner.map(_count_rows, (dict(columns or {}),), work, f"count {name}", total_bytes(partitions))
        record_rows(partitions, [rows for run in counts for rows in run])
    return partitions


def _count_rows(context: Context, columns: Mapping[str, ReadType], run: Run) -> list[int]:
    return [
        Reading(context.engine, p, columns, Diagnostics(), context.channel.advance).run(lambda batch: None)
        for p in run.partitions
    ]


def guessed(columns: Mapping[str, ReadType]) -> dict[str, ReadType]:
    """Choose the columns whose types were guessed from a sample, and may yet widen."""
    return {name: kind for name, kind in columns.items() if kind.origin == "guessed"}
