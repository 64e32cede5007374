"""Sampling the data, and guessing how to read it and what each column is for."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from gpu_etl.core.dtypes import is_supported
from gpu_etl.core.errors import DataError
from gpu_etl.core.names import abbreviate, folded, range_size
from gpu_etl.core.schema import type_label
from gpu_etl.execution.prepare.sources import with_read_filter
from gpu_etl.execution.sinks.frames import head
from gpu_etl.ops.graph import as_node
from gpu_etl.plan.fitted import FittedGraph
from gpu_etl.plan.view import View
from gpu_etl.sources.opening import open_source
from gpu_etl.sources.read_options import ReadOptions
from gpu_etl.sources.source import Source
from gpu_etl.sources.text.source import TextSource
from gpu_etl.storage.location import Location
from gpu_etl.tools.init.labels import guess_outcomes
from gpu_etl.tools.init.layouts import DENSE, SEQUENCES, Layout, known_layout
from gpu_etl.tools.init.names import Name
from gpu_etl.tools.init.roles import TIMES, Guess, Role, guess_feature

SAMPLE_ROWS = 50_000
SAMPLE_VALUES = 2_000_000


class Sample(NamedTuple):
    source: Source
    columns: dict[str, pa.Array]  # the first rows of each column that can be read
    layout: Layout


class Log(NamedTuple):
    """The columns that say who did something with which item, and when."""

    user: str
    item: str
    time: str


def take_sample(data: Location | str, read: Mapping[str, Any]) -> Sample:
    """Read the first rows with the user's options, and with those that a layout which they show calls for."""
    try:
        sample = _read_sample(data, read, Layout("", {}))
    except DataError:
        if sequences := _try_sequences(data, read):
            return sequences
        raise
    source, columns, _ = sample
    last = list(columns.values())[-1]
    if source.missing_hint and (len(columns) == 1 or last.null_count) and (sequences := _try_sequences(data, read)):
        return sequences
    first = source.texts[0] if isinstance(source, TextSource) and source.texts else None
    layout = known_layout(columns, not source.missing_hint, first.recoding.separator if first else None)
    return _read_sample(data, read, layout) if layout.read else sample


def _try_sequences(data: Location | str, read: Mapping[str, Any]) -> Sample | None:
    """Read the data as rows of whole numbers that differ in length, or give None if it is not that."""
    if read.keys().isdisjoint(SEQUENCES.read):
        with suppress(DataError):
            sample = _read_sample(data, read, SEQUENCES)
            if [type_label(column) for column in sample.source.schema] == ["int64", "list<int64>"]:
                lengths = pc.list_value_length(sample.columns["item_ids"])
                return sample if len(lengths.unique()) > 1 else None
    return None


def _read_sample(data: Location | str, read: Mapping[str, Any], layout: Layout) -> Sample:
    source = open_source(data, ReadOptions.from_mapping(layout.read | dict(read), "--read"))
    names = [c.name for c in source.schema if is_supported(c.dtype) and c.name != "*" and range_size(c.name) == 1]
    names = [name for name in names if name not in source.map_fields]
    if not names:
        kinds = abbreviate((f"{column.name} ({type_label(column):.40})" for column in source.schema), 3)
        raise DataError(f"{data} has no column of a type that gpu-etl reads: {kinds}. Store numbers, text or times.")
    wanted = View(with_read_filter(View(source)).source, transforms=(FittedGraph(as_node(names)),))
    rows = head(wanted, min(SAMPLE_ROWS, SAMPLE_VALUES // len(names)))
    return Sample(source, {name: rows[name].combine_chunks() for name in names}, layout)


def guess_columns(sample: Sample) -> dict[str, Guess]:
    """Guess the role of every column of the source."""
    source, columns, layout = sample
    found = {own.name: Guess(Role.MAP if own.dtype.startswith("map<") else Role.UNREADABLE) for own in source.schema}
    found |= dict.fromkeys(source.map_fields, Guess(Role.MAP))
    has_floats = any(pa.types.is_floating(values.type) for values in columns.values())
    if source.missing_hint and len(columns) in (2, 3) and not has_floats:  # the edges of a graph
        return found | dict.fromkeys(columns, Guess(Role.ID))
    found |= {name: guess_feature(Name(name), values) for name, values in columns.items()}
    if layout.name == "Criteo":
        found |= {name: Guess(Role.COUNT) for name in columns if folded(name).upper() in DENSE}
        found |= {name: Guess(Role.ID) for name in columns if re.fullmatch(r"c\d+", folded(name))}
    return found | guess_outcomes(columns, found)


def find_log(sample: Sample, found: Mapping[str, Guess]) -> Log | None:
    """Find a user, an item and a time, among the columns that have one value in every row."""
    complete = [name for name, values in sample.columns.items() if not (values.null_count or values.type.num_fields)]
    ids = [name for name in complete if found[name].role == Role.ID]
    users = [name for name in ids if Name(name).says_user]
    items = [name for name in ids if Name(name).says_item]
    times = [name for role in TIMES for name in complete if found[name].role == role]
    return Log(users[0], items[0], times[0]) if users and items and times else None
