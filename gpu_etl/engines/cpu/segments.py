"""Reducing the runs of an array that lie between its edges."""

import numpy as np

from gpu_etl.engines.cpu import buffers
from gpu_etl.engines.cpu.buffers import Array
from gpu_etl.engines.jit import kernel
from gpu_etl.engines.scalars.arithmetic import sum_from_left


def reduce_segments(values: Array, edges: Array, how: str) -> Array:
    """Implement `Engine.reduce_segments`."""
    if values.dtype.kind != "f":
        return (np.add if how == "sum" else np.maximum).reduceat(values, edges[:-1])
    sums = np.empty(len(edges) - 1, np.float64)
    _sum_reals(buffers.frozen(values), buffers.frozen(edges), sums)
    return sums


@kernel
def _sum_reals(values: Array, edges: Array, sums: Array) -> None:
    """Add each segment from the left, which NumPy's sums do not."""
    for segment in range(len(sums)):
        sums[segment] = sum_from_left(values, edges[segment], edges[segment + 1])
