"""Reducing and searching the segments of an array."""

import numpy as np

from gpu_etl.engines.base import ItemDraws
from gpu_etl.engines.cpu import buffers, number_slots
from gpu_etl.engines.cpu.buffers import Array
from gpu_etl.engines.cpu.intrinsics import prefetch
from gpu_etl.engines.jit import kernel
from gpu_etl.engines.portable import SIGN
from gpu_etl.engines.scalars.arithmetic import sum_from_left
from gpu_etl.engines.scalars.searching import draw_distinct, first_at_least, slide_maxima


def reduce_segments(values: Array, edges: Array, how: str) -> Array:
    """Implement `Engine.reduce_segments`."""
    if values.dtype.kind != "f":
        return (np.add if how == "sum" else np.maximum).reduceat(values, edges[:-1])
    sums = np.empty(len(edges) - 1, np.float64)
    _sum_reals(buffers.frozen(values), buffers.frozen(edges), sums)
    return sums


@kernel
def _sum_reals(values: Array, edges: Array, sums: Array) -> None:
    """Add each segment strictly from the left. NumPy's own sums add in pairs, which rounds differently."""
    for segment in range(len(sums)):
        sums[segment] = sum_from_left(values, edges[segment], edges[segment + 1])


def search_segments(rising: Array, starts: Array, stops: Array, bounds: Array) -> Array:
    """Implement `Engine.search_segments`."""
    offsets = np.empty(len(bounds), np.int64)
    _search(*map(buffers.frozen, (rising, starts, stops, bounds)), offsets)
    return offsets


@kernel
def _search(rising: Array, starts: Array, stops: Array, bounds: Array, offsets: Array) -> None:
    """Search for each bound, by halving. Rows may come in any order, so a later row's segment is loaded ahead."""
    for row in range(len(offsets)):
        later = min(row + number_slots.AHEAD // 2, len(offsets) - 1)
        prefetch(rising, starts[later])
        prefetch(rising, (starts[later] + stops[later]) >> 1)
        prefetch(rising, stops[later])
        offsets[row] = first_at_least(rising, starts[row], stops[row], bounds[row])


def window_maxima(values: Array, lows: Array, highs: Array) -> Array:
    """Implement `Engine.window_maxima`."""
    maxima = np.full(len(lows), SIGN, np.int64)
    if len(lows):
        _slide(*map(buffers.frozen, (values, lows, highs)), np.empty(len(values), np.int64), maxima)
    return maxima


@kernel
def _slide(values: Array, lows: Array, highs: Array, queue: Array, maxima: Array) -> None:
    slide_maxima(values, lows, highs, 0, len(maxima), queue, maxima)


def draw_items(draws: ItemDraws, count: int) -> Array:
    """Implement `Engine.draw_items`."""
    items = np.empty(len(draws.states) * count, np.int64)
    _draw(*map(buffers.frozen, draws), items, np.empty(count, np.int64), np.empty(count, np.int64))
    return items


@kernel
def _draw(
    states: Array,
    firsts: Array,
    stops: Array,
    edges: Array,
    gaps: Array,
    removed: Array,
    items: Array,
    starts: Array,
    widths: Array,
) -> None:
    """Fill `items` with each row's distinct draws. `starts` and `widths` are working space for one row."""
    count = len(starts)
    for row in range(len(states)):
        own = items[row * count : (row + 1) * count]
        draw_distinct(states[row], edges, gaps, removed, firsts[row], stops[row], own, starts, widths)
