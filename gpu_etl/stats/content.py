"""Digests of each file's rows, by which data is known again wherever it lies and however it is cut into files."""

from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate
from typing import NamedTuple, Self

from gpu_etl.core.schema import ColumnSchema, Schema
from gpu_etl.engines.base import Column, Compute, Engine, Frame, Integers
from gpu_etl.engines.digest import MODULUS, Digest
from gpu_etl.engines.host import OnHost
from gpu_etl.engines.host.rows import squeezed_into
from gpu_etl.stats.base import BatchOrigin, Fitted, Statistic, Totals, together


class _Run(NamedTuple):
    """Rows of a batch that go into one digest."""

    start: int  # in the batch
    row: int  # in their file
    label: str  # the end of the names of their totals


@dataclass(frozen=True)
class Content(Statistic):
    """The digest of each file's rows, in any order. For file number n, the totals are `rows n` and `fingerprint n`."""

    kind = "content"

    schemas: tuple[ColumnSchema, ...]
    first_file: int = 0
    widened: frozenset[str] = frozenset()  # the columns that come in wider types than `schemas` give

    @classmethod
    def of(cls, columns: Sequence[ColumnSchema]) -> "Content":
        """Make the statistic that digests these columns."""
        return cls(tuple(column.name for column in columns), "", tuple(columns))

    def as_fitted(self, fitted_dtype: Callable[[str], str]) -> Self:
        """Digest columns that may since have widened as the fit did, so that its rows are still known."""
        schemas = tuple(replace(column, dtype=fitted_dtype(column.name)) for column in self.schemas)
        widened = frozenset(old.name for old, new in zip(schemas, self.schemas, strict=True) if old != new)
        return replace(self, schemas=schemas, widened=widened)

    @property
    def joint(self) -> Compute:
        return together

    def continuing(self, earlier: Fitted) -> "Content":
        return replace(self, first_file=max(files_of(earlier.totals), default=-1) + 1)

    def accumulator(self, engine: Engine) -> "DigestAccumulator":
        return DigestAccumulator(engine, self)

    def cut_runs(self, runs: Sequence[tuple[int, int, int]], rows: int) -> list[_Run]:
        """Cut a batch of this many rows, whose `runs` are those of its BatchOrigin, by the digest that they go into."""
        return [_Run(start, row, str(self.first_file + file)) for start, file, row in runs]

    def concluded(self, gathered: Fitted) -> Fitted:
        return Fitted({name: number % MODULUS for name, number in gathered.totals.items()})


@dataclass(frozen=True)
class OrderedContent(Content):
    """A Content whose totals also have `order n`, a digest that depends on the order of the file's rows."""

    needs_rows = True


@dataclass(frozen=True)
class Segments(Content):
    """Digests of the stretches of each file between its `cuts`, which are rising row numbers."""

    needs_rows = True

    cuts: Mapping[int, Sequence[int]] = field(default_factory=dict, hash=False)

    def cut_runs(self, runs: Sequence[tuple[int, int, int]], rows: int) -> list[_Run]:
        found = []
        stops = [*(start for start, _, _ in runs[1:]), rows]
        for (start, file, row), stop in zip(runs, stops, strict=True):
            cuts = self.cuts[file]
            for first in [row, *(cut for cut in cuts if row < cut < row + stop - start)]:
                found.append(_Run(start + first - row, first, f"{file} {bisect_right(cuts, first)}"))
        return found

    def heads(self, totals: Totals, file: int) -> list[Digest]:
        """Give the digest of the file's rows before each of its cuts."""
        labels = (f"{file} {segment}" for segment in range(len(self.cuts[file])))
        return list(accumulate(Digest(int(totals[f"rows {own}"]), int(totals[f"fingerprint {own}"])) for own in labels))


class DigestAccumulator:
    """Hashes the rows of each batch, and adds the hashes up by file."""

    nbytes = 0

    def __init__(self, engine: Engine, statistic: Content) -> None:
        self.engine = engine
        self._statistic = statistic
        self.totals: Totals = {}

    def add(self, columns: Sequence[Column], origin: BatchOrigin) -> None:
        statistic = self._statistic
        frame = dict(zip(statistic.columns, columns, strict=True))
        for column in statistic.schemas:
            if column.name in statistic.widened:
                narrow = OnHost("digests", partial(squeezed_into, column.dtype))
                frame[column.name] = narrow(self.engine, frame[column.name])
        self.add_hashes(self.engine.row_hashes(frame, Schema(statistic.schemas)), origin)

    def add_hashes(self, hashes: Integers, origin: BatchOrigin) -> None:
        """Add a batch's row hashes to the totals of the digests that they belong to."""
        statistic = self._statistic
        runs = statistic.cut_runs(origin.runs, len(hashes))
        digests = self.engine.digests_of_hashes(hashes, [*(run.start for run in runs), len(hashes)])
        for run, found in zip(runs, digests, strict=True):
            parts = {"rows": found.rows, "fingerprint": found.unordered}
            if statistic.needs_rows:
                parts["order"] = (Digest(run.row) + found).ordered
            for part, number in parts.items():
                name = f"{part} {run.label}"
                self.totals[name] = self.totals.get(name, 0) + number

    def flush(self) -> list[Frame]:
        return []


def files_of(totals: Totals) -> dict[int, Digest]:
    """Give the digest of each file that has rows, by its number and in order, from the totals of a Content."""
    numbers = sorted(int(name.split()[1]) for name in totals if name.startswith("rows "))
    parts = "rows", "fingerprint", "order"
    return {n: Digest(*(int(totals.get(f"{part} {n}", 0)) for part in parts)) for n in numbers}


class FoundRows(NamedTuple):
    """Which given files hold known rows."""

    first_rows: dict[int, int]  # for each such file, how many known rows come before its own
    is_reordered: bool  # whether any of them has its rows in another order


class _Match(NamedTuple):
    """A run of known files with the wanted rows. The least match is the first in the same order, if any is."""

    is_reordered: bool
    first_row: int


def find_among(known: Totals, given: Totals) -> FoundRows:
    """Find the given files' rows among the known ones. Both arguments are the totals of a Content.

    Rows are known if they are those of a run of known files: the rows of all given files together, or else of one.
    """
    # The digest of all known rows up to each boundary between files.
    prefixes = list(accumulate(files_of(known).values(), initial=Digest()))
    prefix_by_rows = {prefix.rows: prefix for prefix in prefixes}
    files = files_of(given)

    def find(digest: Digest) -> _Match | None:
        matches = []
        for start in prefixes:
            wanted = start + digest
            end = prefix_by_rows.get(start.rows + digest.rows)
            if end and end.unordered == wanted.unordered:
                matches.append(_Match(end != wanted, start.rows))
        return min(matches, default=None)

    whole = find(sum(files.values(), Digest())) if files else None
    apart: dict[int, _Match] = {}
    if whole is None or whole.is_reordered:
        for number, digest in files.items():
            if match := find(digest):
                apart[number] = match
    if whole and len(apart) < len(files):
        firsts = accumulate((digest.rows for digest in files.values()), initial=whole.first_row)
        return FoundRows(dict(zip(files, firsts, strict=False)), whole.is_reordered)
    first_rows = {number: match.first_row for number, match in apart.items()}
    return FoundRows(first_rows, any(match.is_reordered for match in apart.values()))
