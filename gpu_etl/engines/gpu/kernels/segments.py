"""Reducing the runs of an array that lie between its edges."""

import cupy as cp

from gpu_etl.engines.gpu.columns import Array
from gpu_etl.engines.gpu.kernels.launch import Kernel, cuda
from gpu_etl.engines.scalars.arithmetic import sum_from_left


def reduce_segments(values: Array, edges: Array, how: str) -> Array:
    """Implement `Engine.reduce_segments`."""
    is_real = values.dtype.kind == "f"
    if how == "sum" and not is_real:
        totals_before = cp.concatenate([cp.zeros(1, "int64"), cp.cumsum(values)])[edges]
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
