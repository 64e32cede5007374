"""Choosing a view's events from other sources, so that none counts twice and all have one type."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from gpu_etl.core.errors import WorkflowError
from gpu_etl.execution.derived import DerivedSource
from gpu_etl.execution.prepare.simple import FilterRows
from gpu_etl.execution.prepare.sources import prepared
from gpu_etl.plan.view import EventSource, View
from gpu_etl.sources.partition import Widen
from gpu_etl.sources.source import Source, TableVersion
from gpu_etl.sources.text.blocks import GUESSES


class _Selection(NamedTuple):
    """Some rows: where they were read, and each choice that has been made among them since."""

    places: Mapping[int, Hashable]  # each file, or the one frame, by its index
    choices: tuple[Hashable, ...]
    read_filter: str | None
    table: TableVersion | None

    @classmethod
    def of(cls, source: Source) -> "_Selection":
        choices: list[Hashable] = []
        while isinstance(source, DerivedSource):
            if source.row_choice is not None:
                choices.insert(0, source.row_choice)
            source = source.whole
        paths = {file.index: file.location.real().path for file in source.files}
        return cls(paths or {0: source.identity}, tuple(choices), source.options.filter, source.table_version)

    def is_within(self, other: "_Selection") -> bool:
        """Tell whether the other has all its rows, in the places that they share."""
        return self.choices[: len(other.choices)] == other.choices


def without_repeats(sources: Iterable[EventSource], seen: Iterable[Source]) -> list[EventSource]:
    """Leave out the files whose rows an earlier one of the sources has, or one of those `seen`.

    Two different choices among the rows of one file are taken to share none, as two filters on the day would.
    """
    known = list(map(_Selection.of, seen))
    kept = []
    for events in sources:
        for other in known:
            events = _without_filtered(events, other)
        selection = _Selection.of(events.source)
        repeated: set[Hashable] = set()
        for other in known:
            shared = set(selection.places.values()).intersection(other.places.values())
            if selection.is_within(other):
                repeated |= shared
            elif shared - repeated and other.is_within(selection):
                raise WorkflowError(
                    "`earlier` has all the rows that the data was chosen from, so the data's own would count twice.\n"
                    "Give `earlier` the same steps as the data, or only the rows from before it."
                )
        skipped = frozenset(index for index, place in selection.places.items() if place in repeated)
        if len(skipped) < len(selection.places):
            kept.append(replace(events, skipped_files=skipped))
        known.append(selection)
    return kept


def _without_filtered(events: EventSource, other: _Selection) -> EventSource:
    """Leave out the rows that another's `filter` has read from the same files. Raises at two versions of a table."""
    if other.table is None and other.read_filter is None:
        return events
    own = _Selection.of(events.source)
    if own.table and other.table and own.table.table == other.table.table and own.table.version != other.table.version:
        raise WorkflowError(
            f"The events come from two versions of {own.table.table}, so some may count twice. Read one `version`, and "
            "tell its rows apart with `filter`."
        )
    if other.read_filter in (None, own.read_filter) or set(own.places.values()).isdisjoint(other.places.values()):
        return events
    others = FilterRows(f"not coalesce(({other.read_filter}), False)")
    return replace(events, source=prepared(View(events.source, events.name), others).source)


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
