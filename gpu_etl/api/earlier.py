"""`earlier`: the events from before some data, which the operators on each key's past look at."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from itertools import groupby
from typing import Any

import pyarrow as pa

from gpu_etl.core.errors import DataError
from gpu_etl.engines.host.functions import from_series
from gpu_etl.execution.derived import DerivedSource
from gpu_etl.execution.prepare.sources import as_source
from gpu_etl.plan.view import EventSource, View, without_repeats
from gpu_etl.sources.source import Source
from gpu_etl.sources.whole import is_path

NAME = "earlier"


def with_earlier(view: View, earlier: Any, open_view: Callable[[Any], View]) -> View:
    """Give a view that has these events before its own. `open_view` takes whatever a Dataset is made from."""
    if earlier is None:
        return view
    given = [open_view(data) for data in _datasets(earlier)]
    if given and view.transforms:  # the events have the columns that those workflows give
        view = View(as_source(view), view.name)
    own = view.source.timeline
    sources = [as_source(events) for events in given if events.transforms or not _is_within(events.source, own)]
    events: list[EventSource] = []
    # Files are the same events only where they are read as they are.
    seen = [] if isinstance(own, DerivedSource) else [own]
    for source in dict.fromkeys(sources):
        if isinstance(source, DerivedSource):
            events.append(EventSource(source, NAME))
        else:
            events += without_repeats([EventSource(source, NAME)], seen)
            seen.append(source)
    return replace(view, events_before=tuple(events), knows_its_past=True)


def _is_within(source: Source, timeline: Source) -> bool:
    """Tell whether a timeline has all of a source's rows already, as it has those of another part of a split."""
    return _first_timeline(source) is _first_timeline(timeline)


def _first_timeline(source: Source) -> Source:
    """Give a source's timeline as it was first made, before later steps added their columns to it."""
    timeline = source.timeline
    while isinstance(timeline, DerivedSource) and timeline.adds_to_timeline:
        timeline = timeline.whole
    return timeline


def _datasets(earlier: Any) -> list[Any]:
    """List the datasets of `earlier`, which is one, a list of them, or a list of rows."""
    if isinstance(earlier, Mapping):
        return [_as_table(earlier)]
    if not isinstance(earlier, list | tuple) or (earlier and is_path(earlier)):
        return [earlier]
    if not all(isinstance(row, Mapping) for row in earlier):
        return list(earlier)
    # Rows that lack a column are no events for the operators that need it, so they make datasets of their own.
    runs = (list(rows) for _, rows in groupby(earlier, frozenset))
    return [_as_table({name: [row[name] for row in rows] for name in rows[0]}) for rows in runs]


def _as_table(columns: Mapping[str, Iterable[Any]]) -> pa.Table:
    arrays = {}
    for name, values in columns.items():
        try:
            arrays[name] = from_series(values)
        except (pa.ArrowException, OverflowError, TypeError) as error:
            raise DataError(f"Column {name} of `earlier` does not have one type ({error}).") from None
    return pa.table(arrays)
