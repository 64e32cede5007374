"""Choosing a view's events from other sources, so that none counts twice and all have one type."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from gpu_etl.core.errors import WorkflowError
from gpu_etl.execution.derived import DerivedSource
from gpu_etl.execution.prepare.rows import StepRows
from gpu_etl.execution.prepare.simple import FilterRows
from gpu_etl.execution.prepare.sources import prepared
from gpu_etl.plan.view import EventSource, View
from gpu_etl.sources.partition import Widen
from gpu_etl.sources.source import Source, TableVersion
from gpu_etl.sources.text.blocks import GUESSES
from gpu_etl.sources.text.source import TextSource


class _Selection(NamedTuple):
    """Some rows: where and by what `filter` they were read, and each choice that has been made among them since."""

    places: Mapping[int, Hashable]  # each file, or the one frame, by its index
    choices: tuple[Hashable, ...]
    read_filter: str | None
    table: TableVersion | None
    skipped_lines: Mapping[Hashable, tuple[int, int]]  # above and below the rows of each text file

    @classmethod
    def of(cls, source: Source) -> "_Selection":
        """Follow a source back to the one that reads the files or the frame, and note the choices on the way."""
        choices: list[Hashable] = []
        while isinstance(source, DerivedSource):
            if source.row_choice is not None:
                choices.insert(0, source.row_choice)
            source = source.whole
        if source.options.filter:
            choices = choices[1:]  # the first is that filter
        paths: dict[int, Hashable] = {file.index: file.location.real().path for file in source.files}
        texts = source.texts if isinstance(source, TextSource) else []
        return cls(
            places=paths or {0: source.identity},
            choices=tuple(choices),
            read_filter=source.options.filter,
            table=source.table_version,
            skipped_lines={paths[text.input.index]: (text.header_lines, text.recoding.footer_lines) for text in texts},
        )

    def shared_files(self, other: "_Selection") -> frozenset[int]:
        """Give the indexes of its files that the other reads too."""
        read_by_other = set(other.places.values())
        return frozenset(index for index, place in self.places.items() if place in read_by_other)

    def is_within(self, other: "_Selection") -> bool:
        """Tell whether the other has all its rows, in the places that they share."""
        return other.read_filter in (None, self.read_filter) and self.choices[: len(other.choices)] == other.choices


def without_repeats(sources: Iterable[EventSource], seen: Iterable[Source]) -> list[EventSource]:
    """Leave out the rows that an earlier one of the sources has, or one of those `seen`.

    Two different steps that choose among the rows of one file are taken to share none, as two filters on the day would.
    """
    known = list(map(_Selection.of, seen))
    kept = []
    for events in sources:
        selection = _Selection.of(events.source)
        for other in known:
            _refuse_two_versions(selection.table, other.table)
            events = _without_filtered(events, selection, other)
        skipped = _repeated_files(selection, known)
        if problem := _unclear_overlap(selection, known):
            kept.append(replace(events, problem=problem))
        elif len(skipped) < len(selection.places):
            kept.append(replace(events, skipped_files=skipped))
        known.append(selection)
    return kept


def _refuse_two_versions(one: TableVersion | None, other: TableVersion | None) -> None:
    if one and other and one.table == other.table and one.version != other.version:
        raise WorkflowError(
            f"The events come from two versions of {one.table}, so some may count twice. Read one `version`, and "
            "tell its rows apart with `filter`."
        )


def _repeated_files(selection: _Selection, known: Sequence[_Selection]) -> frozenset[int]:
    """Find the files of which a known selection has all the selected rows. Raises if one has only some of them."""
    repeated: frozenset[int] = frozenset()
    for other in known:
        shared = selection.shared_files(other)
        if selection.is_within(other):
            repeated |= shared
        elif shared - repeated and other.read_filter == selection.read_filter and other.is_within(selection):
            raise WorkflowError(
                "`earlier` has all the rows that the data was chosen from, so the data's own would count twice.\n"
                "Give `earlier` the same steps as the data, or only the rows from before it."
            )
    return repeated


def _unclear_overlap(selection: _Selection, known: Sequence[_Selection]) -> str | None:
    """Word the error for a file of which another selection skips other lines, so that their common rows are unknown."""
    for other in known:
        for path, lines in selection.skipped_lines.items():
            if other.skipped_lines.get(path, lines) != lines:
                return (
                    f"{path} is read twice, with different lines skipped, so its events could be missed or count "
                    "twice.\nRead it in one way, and choose each input's rows with `filter`."
                )
    return None


def _without_filtered(events: EventSource, own: _Selection, other: _Selection) -> EventSource:
    """Leave out the rows that another's `filter` has read from the same files."""
    shared_files = tuple(sorted(own.shared_files(other)))
    if other.read_filter in (None, own.read_filter) or not shared_files:
        return events
    unread = f"not coalesce(({other.read_filter}), False)"
    step = FilterRows(unread) if len(shared_files) == len(own.places) else _FilterSomeFiles(unread, shared_files)
    return replace(events, source=prepared(View(events.source, events.name), step).source)


@dataclass(frozen=True)
class _FilterSomeFiles(FilterRows):
    """Filter the rows of the files with these indexes, and keep all the rows of the others."""

    files: tuple[int, ...]

    def run(self, rows: StepRows) -> StepRows:
        pairs = zip(rows.partitions, super().run(rows).partitions, strict=True)
        return rows.with_partitions(
            [filtered if whole.file_index in self.files else whole for whole, filtered in pairs]
        )


class Around(NamedTuple):
    before: tuple[EventSource, ...]
    after: tuple[EventSource, ...]


def place_around(earlier: Iterable[EventSource]) -> Around:
    """Put `earlier` events before the data. Of a folder that also has the data, the files after those come after it."""
    before = []
    after = []
    for events in earlier:
        files = [file.index for file in events.source.files]
        later = [index for index in files if index > max(events.skipped_files, default=index)]
        before.append(replace(events, skipped_files=events.skipped_files.union(later)))
        if later:
            after.append(replace(events, skipped_files=frozenset(files).difference(later)))
    return Around(tuple(before), tuple(after))


def share_guessed_types(sources: Sequence[Source]) -> None:
    """Give each column of text the widest type that any of these sources has guessed, so that no guess merges ids."""
    guesses: dict[str, list[tuple[Source, str]]] = {}
    for source in sources:
        for name in source.schema.column_names:
            dtype, origin, _ = source.read_type(name)
            if origin == "guessed" and dtype in GUESSES:
                guesses.setdefault(name, []).append((source, dtype))
    for name, found in guesses.items():
        widest = max((dtype for _, dtype in found), key=GUESSES.index)
        for source, dtype in found:
            if dtype != widest:
                source.learn(Widen({name: (widest, "other values among its events")}))
