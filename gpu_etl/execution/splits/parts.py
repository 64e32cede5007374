"""The parts of a split, as sources. Each reads the whole's partitions, and keeps its own rows."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from operator import or_
from typing import NamedTuple

import numpy as np

from gpu_etl.core.diagnostics import Diagnostics
from gpu_etl.core.errors import OptionError, RowFault
from gpu_etl.core.names import suggest
from gpu_etl.core.reporting import report, warn
from gpu_etl.engines import host_engine
from gpu_etl.engines.base import Engine, Frame, Integers, take_frame
from gpu_etl.engines.fallback import on_device_or_host
from gpu_etl.engines.host.text_order import TextOrder
from gpu_etl.engines.portable import marked_rows
from gpu_etl.execution import passes
from gpu_etl.execution.checkpoints import digest_of
from gpu_etl.execution.derived import DerivedSource, traceable
from gpu_etl.execution.nodes.wrapper import Wrapper
from gpu_etl.execution.prepare.known_values import DropUnseen
from gpu_etl.execution.prepare.negatives import Negatives
from gpu_etl.execution.prepare.sources import prepared
from gpu_etl.execution.runner import Runner
from gpu_etl.execution.splits.last_rows import PART, ByColumn, with_last_parts
from gpu_etl.execution.splits.rules import FIRST_PART, ByBoundary, ByHash, Rule, SplitOptions
from gpu_etl.execution.tasks import Context, Run
from gpu_etl.plan.columns import usable
from gpu_etl.plan.fitted import source_columns
from gpu_etl.plan.view import View
from gpu_etl.sources.partition import Batch, Partition, ReadType, record_rows
from gpu_etl.sources.source import Source

BLOCK_ROWS = 1 << 20


class Split:
    """What the parts of a split share: one pass counts the rows that each part gets from each partition."""

    def __init__(self, whole: View, options: SplitOptions) -> None:
        """Spell the options' columns as the source does, and refuse a split that does not suit it."""
        source = whole.source
        source.expect_names([name for name in (options.key, options.column) if name])
        self.whole = replace(whole, transforms=())
        self.options = replace(
            options,
            key=options.key and source.spelling(options.key),
            column=options.column and source.spelling(options.column),
        )
        self._transforms = whole.transforms
        self._tallied: tuple[object, _Tallies] | None = None  # with the whole's partitions that were counted
        self.made: list[tuple[View, SplitPart]] = []  # any of these may be what a workflow was fitted on
        self._check()

    def _check(self) -> None:
        """Refuse options that do not suit the whole's columns or the steps before the split. It makes no pass."""
        source = self.whole.source
        options = self.options
        columns = source_columns(source)
        for option in ("key", "column"):
            name = getattr(options, option)
            if name and name not in columns:
                hint = source.missing_hint or suggest(name, columns)
                raise OptionError(f"The split's {option} is '{name}', which the input lacks. {hint}", (option,))
            if name and usable(columns[name]).schema.is_list:
                raise OptionError(f"The split's {option}, {name}, is a list. It needs one value a row.", (option,))
        source.check(self._columns())
        self._rule()  # it refuses boundaries that cannot be compared with the column
        if options.last and isinstance(source, DerivedSource) and Negatives.name in source.choices:
            raise OptionError(
                "Each key's last rows would be its negatives alone. Add the negatives after the split; in a workflow "
                "file, give that step `only`.",
                ("last",),
            )
        if options.drop_unseen:
            DropUnseen(options.drop_unseen, source).changes(source)

    def part(self, *names: str) -> View:
        """Give the rows of one part. It may give those of several together, if the split drops no row."""
        view = self._view_of(names)
        if self.options.drop_unseen and names != (FIRST_PART,):
            view = prepared(view, DropUnseen(self.options.drop_unseen, self._view_of([FIRST_PART]).source))
        return replace(view, transforms=self._transforms)

    def _view_of(self, names: Sequence[str]) -> View:
        part = SplitPart(self, [self.options.parts.index(name) for name in names])
        self.made.append((View(part, " + ".join(names)), part))
        return replace(self.whole, source=part, name=" + ".join(names))

    def _columns(self) -> dict[str, ReadType]:
        return {name: self.whole.source.read_type(name) for name in (self.options.key, self.options.column) if name}

    def _text_order(self) -> TextOrder | None:
        name = self.options.column
        if not name or self._columns()[name].dtype != "string":
            return None
        return self.whole.source.text_order(name, self._columns()[name])

    def _rule(self) -> Rule:
        """Make the rule that the options call for. A split by last rows reads a column that a pass adds."""
        options = self.options
        text_order = self._text_order()
        if options.last and options.key:
            self.whole.source.use_as_key(options.key, self._columns()[options.key])
            return ByColumn()
        if options.boundaries and options.column:
            return ByBoundary.of(options.column, self._columns()[options.column].dtype, text_order, options.boundaries)
        # With the same seed, a part of a part would go by the same hashes again.
        seed = (options.seed + (_count_earlier_splits(self.whole.source) << 40)) % 2**64
        return ByHash(list(self._columns()), list((options.fractions or {}).values()), seed)

    def partitions(self, parts: Collection[int], runner: Runner) -> list[Partition]:
        """Give a partition for each of the whole's that has rows of these parts."""
        source = self.whole.source
        passes.partitions_of(self.whole, runner)
        if self._tallied is None or self._tallied[0] is not source.partitions:
            own = runner.root.within("split", source.part_size, digest_of(source.identity))
            found = passes.restarting(source, own, self._tally)
            self._tallied = source.partitions, found
            totals = zip(self.options.parts, map(sum, zip(*found.rows, strict=True)), strict=False)
            warn(*(f"The split leaves no rows for {name}." for name, rows in totals if not rows))
        rule, types, partitions, tallies = self._tallied[1]
        kept: list[Partition] = []
        counts = []
        for partition, tally in zip(partitions, tallies, strict=True):
            if rows := sum(tally[part] for part in parts):
                kept.append(SplitPartition.around(partition, rule, types, parts))
                counts.append(rows)
        record_rows(kept, counts)
        return kept

    def _tally(self, runner: Runner) -> "_Tallies":
        """Settle the rule, and count the rows that each part gets from each partition."""
        rule = self._rule()
        name = self.whole.name
        if not rule.columns:
            passes.measure(self.whole, runner, {})
        given = passes.partitions_of(self.whole, runner)
        partitions = given
        types = self._columns()
        if self.options.last:
            partitions = with_last_parts(self.options, self.whole, traceable(self.whole.source, given), runner)
            types = {PART.name: ReadType(PART.dtype, "stored")}
        rule_types = {column: types[column] for column in rule.columns}
        shared = rule, rule_types, len(self.options.parts)
        work = {run.key: (run,) for run in passes.short_runs(partitions, runner)}
        found = runner.map(_count_parts, shared, work, f"split {name}", passes.total_bytes(partitions))
        for run in found:
            report(run.diagnostics)
        tallies = [tally for run in found for tally in run.tallies]
        record_rows(given, list(map(sum, tallies)))
        if not self.options.last:
            partitions = traceable(self.whole.source, given)
        return _Tallies(rule, rule_types, partitions, tallies)


def _count_earlier_splits(source: Source) -> int:
    """Count the splits that have led to a source, whatever steps lie between them."""
    splits = 0
    while isinstance(source, DerivedSource):
        if isinstance(source, SplitPart):
            splits += 1
        source = source.whole
    return splits


class _Tallies(NamedTuple):
    """What a split has found of the whole's partitions."""

    rule: Rule
    types: Mapping[str, ReadType]  # of the rule's columns
    partitions: Sequence[Partition]
    rows: list[list[int]]  # for each partition, those that each part gets


def _assign_parts(
    engine: Engine, rule: Rule, types: Mapping[str, ReadType], partition: Partition
) -> Iterator[Integers]:
    """Yield the part of each row, batch by batch. A rule with no columns reads nothing."""
    total = partition.rows or 0
    unread = (Batch({}, min(BLOCK_ROWS, total - first)) for first in range(0, total, BLOCK_ROWS))
    start = 0
    for frame, rows in partition.batches(engine, types, Diagnostics()) if types else unread:
        yield _parts_of(engine, rule, partition, start, rows, frame)
        start += rows


def _parts_of(engine: Engine, rule: Rule, partition: Partition, start: int, rows: int, frame: Frame) -> Integers:
    """Apply a rule to the batch that begins at this row, and name the file and row of any fault."""
    try:
        return rule.parts_of(engine, partition, start, rows, frame)
    except RowFault as fault:
        raise fault.at(partition.locate(start + fault.row)) from None


class _RunTallies(NamedTuple):
    """What one task has counted."""

    tallies: list[list[int]]  # for each partition, the rows that each part gets
    diagnostics: Diagnostics


def _count_parts(context: Context, rule: Rule, types: Mapping[str, ReadType], parts: int, run: Run) -> _RunTallies:
    """Count the rows that each part gets from each of some partitions."""

    def count(partition: Partition, engine: Engine) -> list[int]:
        tally = [0] * parts
        for assigned in _assign_parts(engine, rule, types, partition):
            for part in range(parts):
                tally[part] += int(engine.arrays.count_nonzero(assigned == part))
        return tally

    found = _RunTallies([], Diagnostics())
    for partition in run.partitions:
        found.tallies.append(on_device_or_host(context.engine, found.diagnostics, partial(count, partition)))
        context.channel.advance(sum(found.tallies[-1]), partition.estimated_bytes)
    return found


@dataclass
class SplitPartition(Wrapper):
    """The rows of a partition that go to some parts. They are numbered among those that are kept of their file."""

    rule: Rule
    types: Mapping[str, ReadType]  # of the rule's columns
    parts: Collection[int]

    def batches(self, engine: Engine, columns: Mapping[str, ReadType], diagnostics: Diagnostics) -> Iterator[Batch]:
        whole = self.inner
        start = 0
        # A workflow that was fitted elsewhere may read the rule's column as another type.
        clashes = any(name in columns and columns[name].dtype != kind.dtype for name, kind in self.types.items())
        apart = _assign_parts(engine, self.rule, self.types, whole) if clashes else None
        for frame, rows in whole.batches(engine, {**self.types, **columns}, diagnostics):
            parts = next(apart) if apart else _parts_of(engine, self.rule, whole, start, rows, frame)
            kept = marked_rows(engine, self._is_kept(parts))
            if len(kept):
                yield Batch(take_frame(engine, {name: frame[name] for name in columns}, kept), len(kept))
            start += rows

    def _is_kept(self, parts: Integers) -> Integers:
        """Mark the rows whose part is one of this partition's."""
        return reduce(or_, (parts == part for part in self.parts))

    def locate(self, row: int) -> str:
        whole = self.inner
        parts = np.concatenate(list(_assign_parts(host_engine(), self.rule, self.types, whole)))
        return whole.locate(int(np.flatnonzero(self._is_kept(parts))[row]))


class SplitPart(DerivedSource):
    """The rows that a split gives to the parts with these numbers."""

    def __init__(self, split: Split, parts: Sequence[int]) -> None:
        super().__init__(split.whole.source, (repr(split.options), tuple(parts)))
        self.choices = (*self.choices, *(split.options.parts[number] for number in parts))
        self.split = split
        self.numbers = parts

    def derive(self, runner: Runner) -> list[Partition]:
        return self.split.partitions(self.numbers, runner)

    def containing_views(self) -> Sequence[View]:
        return [*(view for view, part in self.split.made if set(part.numbers) > set(self.numbers)), self.split.whole]

    def disjoint_views(self) -> Sequence[View]:
        return [view for view, part in self.split.made if set(part.numbers).isdisjoint(self.numbers)]
