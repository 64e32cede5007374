"""Finding the rows of some data that a workflow has not absorbed yet: new files, and what old ones have gained."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import NamedTuple

from gpu_etl.core.diagnostics import Diagnostics
from gpu_etl.core.errors import DataError
from gpu_etl.core.names import abbreviate, counted
from gpu_etl.core.reporting import reporter
from gpu_etl.engines.base import Engine, slice_frame
from gpu_etl.engines.digest import MODULUS, Digest
from gpu_etl.execution import passes
from gpu_etl.execution.derived import DerivedSource, traceable
from gpu_etl.execution.fit import run_pass
from gpu_etl.execution.nodes.wrapper import Wrapper
from gpu_etl.execution.runner import Runner
from gpu_etl.plan.stages import Aggregation
from gpu_etl.plan.view import View
from gpu_etl.sources.partition import Batch, Partition, ReadType
from gpu_etl.stats.base import Totals
from gpu_etl.stats.content import Content, Segments, files_of, find_among
from gpu_etl.stats.row_sample import Comparison, Positions, sample_of, with_sample

# Fewer rows than these may equal an earlier file by chance. Files seldom grow at their start.
LEAST_HEAD_ROWS = 3
LEAST_TAIL_ROWS = 20
_GROWN = "grown "  # marks the digest of a whole file, beside that of the rows which it added


class NewRows(NamedTuple):
    """The rows of one file that are new."""

    rows: range
    digest: Digest
    whole_file: Digest


def _file_name(view: View, index: int) -> str:
    return next((file.name for file in view.source.files if file.index == index), view.name)


def find_new_rows(known: Totals, found: Totals, digests: Aggregation, view: View, runner: Runner) -> dict[int, NewRows]:
    """Give the new rows of each file that has any. `found` is the result of `digests` on the view."""
    old = find_among(known, found)[0]
    earlier = _known_digests(known)
    files = {number: digest for number, digest in files_of(found).items() if number not in old}
    new = {
        number: NewRows(range(whole.rows), whole, whole)
        for number, whole in files.items()
        if _key(whole) not in earlier
    }
    if skipped := [number for number in files_of(found) if number not in new]:
        names = abbreviate(_file_name(view, number) for number in skipped) if new else f"the rows of {view.name}"
        reporter().notify(f"The workflow has already absorbed {names}, which the update skips.")
    grown = _find_grown(new, earlier, digests, view, runner)
    if grown and any(stage.changes_rows for stage in digests.stages):
        raise DataError(
            f"{view.name} has rows that the workflow has absorbed among its new ones, and an earlier workflow filters "
            "or groups them, so they cannot be skipped. Update from the new rows alone, or fit afresh."
        )
    return new | grown


def refuse_absorbed_rows(known: Totals, added: Totals, digests: Aggregation, view: View, runner: Runner) -> None:
    """Stop if the samples of row hashes show absorbed rows in the view. `added` is the result of `digests` on it."""
    comparison = Comparison.of(sample_of(known), sample_of(added))
    if comparison is None:
        return
    if comparison.has_all_absorbed:
        finding = "has the rows that the workflow has absorbed, mixed in among its new ones"
    elif comparison.has_some_absorbed and _overlaps_at_an_end(comparison, digests, view, runner):
        finding = "starts or ends with some of the rows that the workflow has absorbed, as a rolling window does"
    else:
        return
    raise DataError(
        f"{view.name} {finding}. They cannot be skipped, and would count twice.\nUpdate from the new rows alone, or "
        'fit afresh. To add only new ids, set update to "vocabulary".'
    )


def _overlaps_at_an_end(comparison: Comparison, digests: Aggregation, view: View, runner: Runner) -> bool:
    """Find where the sampled rows lie, which takes a pass."""
    content = digests.statistic
    assert isinstance(content, Content)
    positions = Positions(content.columns, "", content.schemas, widened=content.widened, highest=comparison.highest)
    found = run_pass([replace(digests, statistic=positions)], view, runner, None)
    return comparison.overlaps_at_an_end(found[digests.key].totals)


def with_absorbed(known: Totals, new: Mapping[int, NewRows], added: Totals) -> Totals:
    """Add the digests of these rows, and the sample of them in `added`, to a workflow's record."""
    totals = with_sample(known, sample_of(known) + sample_of(added))
    for number, own in enumerate(new.values(), max(files_of(known), default=-1) + 1):
        totals |= {f"rows {number}": own.digest.rows, f"fingerprint {number}": own.digest.unordered}
        if own.whole_file.rows > own.digest.rows:
            totals[f"{_GROWN}rows {number}"] = own.whole_file.rows
            totals[f"{_GROWN}fingerprint {number}"] = own.whole_file.unordered
    return totals


def only_rows(view: View, new: Mapping[int, NewRows]) -> View:
    return replace(view, source=_SomeRows(view, new))


def only_files(view: View, files: Mapping[int, Digest]) -> View:
    """Give the view of the files that have these numbers and digests."""
    return only_rows(view, {number: NewRows(range(whole.rows), whole, whole) for number, whole in files.items()})


def _key(digest: Digest) -> tuple[int, int]:
    return digest.rows, digest.unordered


def _known_digests(known: Totals) -> set[tuple[int, int]]:
    """Give what a file may have grown from: an absorbed file, or all the rows absorbed up to some point."""
    files = files_of(known).values()
    grown = files_of({name.removeprefix(_GROWN): n for name, n in known.items() if name.startswith(_GROWN)}).values()
    return {_key(digest) for digest in (*files, *grown, *accumulate(files))}


def _find_grown(
    files: Mapping[int, NewRows], earlier: set[tuple[int, int]], digests: Aggregation, view: View, runner: Runner
) -> dict[int, NewRows]:
    """Find the files that start or end with absorbed rows. It takes a pass over those that are long enough."""
    lengths = {rows for rows, _ in earlier}
    cuts = {}
    for number, own in files.items():
        size = len(own.rows)
        heads = {rows for rows in lengths if LEAST_HEAD_ROWS <= rows < size}
        tails = {size - rows for rows in lengths if LEAST_TAIL_ROWS <= rows < size}
        if heads:
            cuts[number] = sorted(heads | tails)
    if not cuts:
        return {}
    assert isinstance(digests.statistic, Content)
    segments = Segments(
        digests.statistic.columns, "", digests.statistic.schemas, widened=digests.statistic.widened, cuts=cuts
    )
    candidates = only_rows(view, {number: files[number] for number in cuts})
    totals = run_pass([replace(digests, statistic=segments)], candidates, runner, None)[digests.key].totals
    grown = {}
    for number in cuts:
        if own_rows := _without_known_end(files[number].whole_file, segments.heads(totals, number), earlier):
            grown[number] = own_rows
            name = _file_name(view, number)
            old_rows = counted(own_rows.whole_file.rows - len(own_rows.rows), "row")
            reporter().notify(f"The workflow has already absorbed {old_rows} of {name}, which the update skips.")
    return grown


def _without_known_end(whole: Digest, heads: Sequence[Digest], earlier: set[tuple[int, int]]) -> NewRows | None:
    """Give the fewest rows that are left when a known start or a known end is taken from the file."""
    found = []
    for head in heads:
        tail = Digest(whole.rows - head.rows, (whole.unordered - head.unordered) % MODULUS)
        if head.rows >= LEAST_HEAD_ROWS and _key(head) in earlier:
            found.append(NewRows(range(head.rows, whole.rows), tail, whole))
        if tail.rows >= LEAST_TAIL_ROWS and _key(tail) in earlier:
            found.append(NewRows(range(head.rows), head, whole))
    return min(found, key=lambda own: len(own.rows), default=None)


class _SomeRows(DerivedSource):
    """Some files, of which each may be cut down to a run of its rows. Those rows are numbered from 0."""

    def __init__(self, whole: View, files: Mapping[int, NewRows]) -> None:
        super().__init__(whole.source, "new rows")
        self._view = whole
        self._files = files

    def derive(self, runner: Runner) -> list[Partition]:
        kept = []
        for partition in traceable(self.whole, passes.measure(self._view, runner.within("whole files"), {})):
            own = self._files.get(partition.file_index)
            if own is None:
                continue
            if len(own.rows) == own.whole_file.rows:
                kept.append(partition)
                continue
            first = partition.first_row or 0
            start, stop = max(first, own.rows.start), min(first + (partition.rows or 0), own.rows.stop)
            if start < stop:
                sliced = _Sliced.around(partition, range(start - first, stop - first))
                kept.append(replace(sliced, rows=stop - start, first_row=start - own.rows.start))
        return kept


@dataclass
class _Sliced(Wrapper):
    kept: range

    def batches(self, engine: Engine, columns: Mapping[str, ReadType], diagnostics: Diagnostics) -> Iterator[Batch]:
        first = 0
        for frame, rows in self.inner.batches(engine, columns, diagnostics):
            start, stop = max(0, self.kept.start - first), min(rows, self.kept.stop - first)
            if start < stop:
                yield Batch(slice_frame(frame, start, stop), stop - start)
            first += rows

    def locate(self, row: int) -> str:
        return self.inner.locate(self.kept.start + row)
