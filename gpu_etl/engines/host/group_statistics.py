"""Finishing a fitted table of sums: each key's statistics, worked out exactly and rounded once.

That takes integers of any size, so the host does it, once in each process. `keyed/sums.py` describes the table's rows.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from gpu_etl.core.caching import unlocked_property
from gpu_etl.engines import host_engine
from gpu_etl.engines.base import Frame, concat_frames, take_frame
from gpu_etl.engines.cpu import buffers
from gpu_etl.engines.cpu.buffers import Array
from gpu_etl.engines.cpu.tuples import from_ordered
from gpu_etl.engines.keyed.groups import changes
from gpu_etl.engines.keyed.sums import (
    BITS,
    COUNT,
    HIGHEST,
    LOWEST,
    ROWS,
    SQUARES,
    SUM,
    has_null_key,
    holds_measure,
    no_sums,
    slot_folds,
    slot_places,
)


def _only_null_key(frame: Frame) -> Frame:
    return take_frame(host_engine(), frame, np.flatnonzero(has_null_key(buffers.values(frame["slot"]))))


def without_null_key(frame: Frame) -> Frame:
    return take_frame(host_engine(), frame, np.flatnonzero(~has_null_key(buffers.values(frame["slot"]))))


class Summary(NamedTuple):
    """What is needed of a whole table of sums, even where only a shard of it is at hand."""

    null_key: Frame  # the rows of the null key
    all_keys: Frame  # the rows of one key that stands for them all


def summarize(frames: Iterable[Frame]) -> Summary:
    """Collect the null key's rows and the totals over all keys, reading a table of sums one frame at a time."""
    null_key = []
    all_keys = no_sums("int64")
    for frame in frames:
        null_key.append(_only_null_key(frame))
        all_keys = host_engine().combine_sums([all_keys, frame | {"value": pa.repeat(0, len(frame["slot"]))}])
    return Summary(concat_frames(host_engine(), null_key), all_keys)


class GroupStatistics:
    """A finished table, by key. After the rows of `keys` come one for the null key, and one for any unseen key."""

    def __init__(self, table: Frame, folds: int) -> None:
        self._slots = buffers.values(table["slot"])
        self._amounts = buffers.values(table["amount"])
        self._folds = folds
        self._is_first = changes(host_engine(), table["value"])  # the table is in order of key
        self.keys = host_engine().take(table["value"], np.flatnonzero(self._is_first))

    @unlocked_property
    def _key_numbers(self) -> Array:
        """For each row of the table, the number of its key."""
        return np.where(has_null_key(self._slots), len(self.keys), np.cumsum(self._is_first) - 1)

    def _exact(self, column: int, measure: int) -> tuple[Array, int]:
        """Give a measure's exact totals as whole numbers, by fold and key, and the power of two that they count in."""
        own = np.flatnonzero(holds_measure(self._slots, column, measure))
        slots = self._slots[own]
        width = len(self.keys) + 2
        places = slot_places(slots)
        cells = slot_folds(slots) * width + self._key_numbers[own]
        lowest = min(0, int(places.min(initial=0)))
        is_small = not places.any() and (measure not in (SUM, SQUARES) or np.abs(self._amounts[own]).sum() < 2**53)
        totals = np.zeros((self._folds, width), np.int64 if is_small else object)
        amounts = self._amounts[own].astype(totals.dtype) << (BITS * (places - lowest)).astype(totals.dtype)
        np.add.at(totals.reshape(-1), cells, amounts)
        return totals, BITS * lowest

    def rows_by_fold(self) -> Array:
        """Count the rows of each fold and key."""
        return self._exact(0, ROWS)[0]

    def variances_between_folds(self, column: int) -> Array:
        """Estimate the variance within each key from the means of its folds, since no squares may have been summed.

        It is NaN for a key that has values in fewer than two folds.
        """
        exact, power = self._exact(column, SUM)
        counts = self._exact(column, COUNT)[0]
        sums = _ratio(exact, np.ones_like(counts), power)
        with np.errstate(all="ignore"):
            offsets = sums / counts - sums.sum(axis=0) / counts.sum(axis=0)
            squares = np.where(counts > 0, counts * offsets**2, 0).sum(axis=0)
            freedom = np.count_nonzero(counts, axis=0) - 1
            return np.where(freedom > 0, squares / freedom, np.nan)

    def statistic(self, column: int, name: str, dtype: str) -> pa.Array:
        """Give a statistic over all folds, as int64, float64 or the column's `dtype`. Raises OverflowError."""
        if name == "count":
            rows = self._exact(0, ROWS)[0].sum(axis=0)
            return buffers.to_array(rows, pa.int64(), rows > 0)
        counts = self._exact(column, COUNT)[0].sum(axis=0)
        if name in ("min", "max"):
            words = self._exact(column, LOWEST if name == "min" else HIGHEST)[0].sum(axis=0)
            return from_ordered(~words if name == "min" else words, dtype, counts > 0)
        by_fold, power = self._exact(column, SUM)
        sums = by_fold.sum(axis=0)
        if name == "sum" and "float" not in dtype:
            return buffers.to_array(sums.astype(np.int64), pa.int64(), counts > 0)
        if name in ("sum", "mean"):
            divisors = np.maximum(counts, 1) if name == "mean" else np.ones_like(counts)
            return buffers.to_array(_ratio(sums, divisors, power), pa.float64(), counts > 0)
        squares, square_power = self._exact(column, SQUARES)
        # The variance is (n * squares - sums ** 2) / (n * (n - 1)), with both terms counted in the lower power of two.
        low = min(square_power, 2 * power)
        n = counts.astype(object)
        sums = sums.astype(object)
        spread = (n * squares.sum(axis=0).astype(object) << square_power - low) - (sums * sums << 2 * power - low)
        variances = _ratio(spread, np.maximum(n * (n - 1), 1), low)
        return buffers.to_array(np.sqrt(variances) if name == "std" else variances, pa.float64(), counts > 1)

    def mean(self, column: int) -> float:
        """Give the mean of a column over all rows."""
        sums, power = self._exact(column, SUM)
        counts = self._exact(column, COUNT)[0]
        return _overall_mean(sums, counts, power)

    def encodings(self, column: int, smoothing: float, mean: float | None) -> pa.Array:
        """Give every key's encoding without each fold in turn, and then with them all."""
        sums, power = self._exact(column, SUM)
        counts = self._exact(column, COUNT)[0]
        if mean is None:
            mean = _overall_mean(sums, counts, power)
        sums = _without_each_fold(sums)
        counts = _without_each_fold(counts)
        with np.errstate(all="ignore"):
            smoothed = (_ratio(sums, np.ones_like(counts), power) + smoothing * mean) / (counts + smoothing)
        return buffers.to_array(np.where(counts > 0, smoothed, mean), pa.float64())


def _without_each_fold(by_fold: Array) -> Array:
    """Give every key's total without fold 0, then without fold 1 and so on, and last with all folds, end to end."""
    totals = by_fold.sum(axis=0)
    return np.vstack([totals - by_fold, totals]).ravel()


def _overall_mean(sums: Array, counts: Array, power: int) -> float:
    return int(sums.sum()) / (max(1, int(counts.sum())) << -power)


def _ratio(numerators: Array, denominators: Array, power: int) -> Array:
    """Give numerators * 2 ** power / denominators, rounded once. `power` is at most 0."""
    if numerators.dtype != object:
        return numerators / denominators
    return (numerators / (denominators.astype(object) << -power)).astype(np.float64)
