"""`earlier`: the events from before some data, which the operators on each key's past look at."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from itertools import groupby
from typing import Any

import pyarrow as pa

from gpu_etl.core.errors import DataError
from gpu_etl.engines.host.functions import from_series
from gpu_etl.execution.event_sources import place_around, share_guessed_types, without_repeats
from gpu_etl.execution.prepare.sources import as_source, without_workflows
from gpu_etl.plan.view import EventSource, View
from gpu_etl.sources.whole import is_path

NAME = "earlier"


def with_earlier(view: View, earlier: Any, open_view: Callable[[Any], View]) -> View:
    """Give a view that has these events before its own. `open_view` takes whatever a Dataset is made from."""
    if earlier is None:
        return view
    sources = [as_source(open_view(data)) for data in _datasets(earlier)]
    if view.transforms:  # the events have the columns that those workflows give
        view = without_workflows(view)
    timeline = view.source.timeline
    share_guessed_types([timeline, *sources])
    before, after = place_around(without_repeats((EventSource(source, NAME) for source in sources), [timeline]))
    return replace(view, events_before=before, events_after=after, knows_its_past=True)


def _datasets(earlier: Any) -> list[Any]:
    """List the datasets of `earlier`, which is one, a list of them, or a list of rows."""
    if isinstance(earlier, Mapping):
        if is_path(earlier):
            return [earlier]
        is_one_row = not any(hasattr(value, "__len__") and not isinstance(value, str) for value in earlier.values())
        return _datasets([earlier]) if is_one_row else [_as_table(earlier)]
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
