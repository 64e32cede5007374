"""Sorting rows, and finding the runs of equal keys."""

from collections.abc import Sequence
from typing import NamedTuple

import cupy as cp

from gpu_etl.engines.base import Engine
from gpu_etl.engines.gpu.columns import Array, FlatColumn
from gpu_etl.engines.gpu.kernels import hashes, strings
from gpu_etl.engines.portable import ordered_words


class GroupedRows(NamedTuple):
    """Rows that are arranged so that those with equal keys are neighbours."""

    rows: Array
    starts: Array  # of each group, in `rows`


def sort_order(engine: Engine, keys: Sequence[FlatColumn], descending: Sequence[bool]) -> Array:
    """Give the row numbers in stable sorted order, by sorting on each key in turn from the last."""
    rows = cp.arange(len(keys[0]), dtype="int64")
    for key, is_descending in reversed(list(zip(keys, descending, strict=True))):
        if key.is_text:
            rows = strings.sort_rows(key, rows, is_descending)
        else:
            words = ordered_words(engine, key, key.dtype)[rows]
            rows = rows[cp.argsort(~words if is_descending else words, kind="stable")]
    return rows


def group_rows(keys: FlatColumn) -> GroupedRows:
    """Group the rows that are not null by the bits of their keys. The groups come in no meaningful order.

    Strings are sorted by a 64-bit hash, which reads each of them once, and neighbours are then compared in full. Only
    if two different strings share a hash are they all sorted by their bytes.
    """
    words = hashes.words(keys) if keys.is_text else keys.values
    if keys.null_count:
        present = cp.flatnonzero(keys.valid)
        rows = present[cp.argsort(words[present])]
    else:
        rows = cp.argsort(words)
    starts = _run_starts(words[rows])
    if keys.is_text and int(cp.count_nonzero(strings.differs_from_previous(keys, rows))) != len(starts):
        rows = strings.sort_rows(keys, rows)
        starts = cp.flatnonzero(strings.differs_from_previous(keys, rows))
    return GroupedRows(rows, starts)


def _run_starts(words: Array) -> Array:
    """Give the offset at which each run of equal words starts."""
    first = cp.full(min(1, len(words)), True, "bool")
    return cp.flatnonzero(cp.concatenate([first, words[1:] != words[:-1]]))
