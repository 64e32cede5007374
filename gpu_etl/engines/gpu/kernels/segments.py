"""Reducing and searching the segments of an array."""

import cupy as cp

from gpu_etl.engines.base import ItemDraws
from gpu_etl.engines.gpu.columns import Array, edges_of
from gpu_etl.engines.gpu.kernels.launch import Kernel, cuda
from gpu_etl.engines.portable import SIGN
from gpu_etl.engines.scalars.arithmetic import sum_from_left
from gpu_etl.engines.scalars.searching import draw_distinct, first_at_least, slide_maxima


def reduce_segments(values: Array, edges: Array, how: str) -> Array:
    """Implement `Engine.reduce_segments`."""
    is_real = values.dtype.kind == "f"
    if how == "sum" and not is_real:
        totals_before = edges_of(values)[edges]
        return totals_before[1:] - totals_before[:-1]
    results = cp.empty(len(edges) - 1, values.dtype)
    (_sum_reals if is_real else _find_maxima)(values, edges, results)
    return results


@Kernel
def _sum_reals(values: Array, edges: Array, sums: Array) -> None:
    """Add each segment with one thread, since the order of adding is part of the result."""
    for segment in range(cuda.grid(1), len(sums), cuda.gridsize(1)):
        sums[segment] = sum_from_left(values, edges[segment], edges[segment + 1])


@Kernel
def _find_maxima(values: Array, edges: Array, maxima: Array) -> None:
    """Find the highest value of each segment, of which none is empty."""
    for segment in range(cuda.grid(1), len(maxima), cuda.gridsize(1)):
        highest = values[edges[segment]]
        for row in range(edges[segment] + 1, edges[segment + 1]):
            highest = max(highest, values[row])
        maxima[segment] = highest


def search_segments(rising: Array, starts: Array, stops: Array, bounds: Array) -> Array:
    """Implement `Engine.search_segments`."""
    offsets = cp.empty(len(bounds), "int64")
    _search(rising, starts, stops, bounds, offsets)
    return offsets


@Kernel
def _search(rising: Array, starts: Array, stops: Array, bounds: Array, offsets: Array) -> None:
    for row in range(cuda.grid(1), len(offsets), cuda.gridsize(1)):
        offsets[row] = first_at_least(rising, starts[row], stops[row], bounds[row])


def window_maxima(values: Array, lows: Array, highs: Array) -> Array:
    """Implement `Engine.window_maxima`. A run of windows that overlap shares no value with another run."""
    maxima = cp.full(len(lows), SIGN, "int64")
    if len(lows):
        later_runs = cp.flatnonzero(lows[1:] >= highs[:-1]) + 1
        runs = cp.concatenate([cp.zeros(1, "int64"), later_runs, cp.full(1, len(lows), "int64")])
        _slide(values, lows, highs, runs, cp.empty(len(values), "int64"), maxima)
    return maxima


@Kernel
def _slide(values: Array, lows: Array, highs: Array, runs: Array, queue: Array, maxima: Array) -> None:
    """Give each run of windows to one thread."""
    for run in range(cuda.grid(1), len(runs) - 1, cuda.gridsize(1)):
        slide_maxima(values, lows, highs, runs[run], runs[run + 1], queue, maxima)


def draw_items(draws: ItemDraws, count: int) -> Array:
    """Implement `Engine.draw_items`."""
    items, starts, widths = (cp.empty(len(draws.states) * count, "int64") for _ in range(3))
    _draw(*draws, count, items, starts, widths)
    return items


@Kernel
def _draw(
    states: Array,
    firsts: Array,
    stops: Array,
    edges: Array,
    gaps: Array,
    removed: Array,
    count: int,
    items: Array,
    starts: Array,
    widths: Array,
) -> None:
    """Give each row to one thread, with its own `count` entries of the last three arrays."""
    for row in range(cuda.grid(1), len(states), cuda.gridsize(1)):
        low = row * count
        high = low + count
        own = items[low:high]
        draw_distinct(
            states[row], edges, gaps, removed, firsts[row], stops[row], own, starts[low:high], widths[low:high]
        )
