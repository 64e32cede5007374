"""Searching, scanning and drawing within one segment of an array. Each engine has a kernel that loops over these."""

from typing import Any

from numba import int64, uint64

from gpu_etl.engines.jit import scalar
from gpu_etl.engines.scalars.hashing import absorb


@scalar
def first_at_least(rising: Any, start: int, stop: int, bound: int) -> int:
    """Give the first offset from `start` up to `stop` whose value is not below the bound, or `stop` if none is."""
    length = stop - start
    while length > 0:
        half = length >> 1
        is_below = int64(rising[uint64(start + half)] < bound)
        start += (length - half) & -is_below  # without a branch, which would be mispredicted half the time
        length = half
    return start


@scalar
def slide_maxima(values: Any, lows: Any, highs: Any, first: int, last: int, queue: Any, maxima: Any) -> None:
    """Find the highest value in each of the windows from `first` up to `last`, whose edges never move back.

    The queue holds the offsets of the values that may yet be a window's highest, so their values fall. It uses the
    part of `queue` that these windows cover. An empty window's result is left as it is.
    """
    head = lows[first]
    tail = head
    unseen = head
    for window in range(first, last):
        while unseen < highs[window]:
            while tail > head and values[queue[tail - 1]] <= values[unseen]:
                tail -= 1
            queue[tail] = unseen
            tail += 1
            unseen += 1
        while head < tail and queue[head] < lows[window]:
            head += 1
        if head < tail:
            maxima[window] = values[queue[head]]


@scalar
def draw_distinct(
    state: int, edges: Any, gaps: Any, removed: Any, first: int, stop: int, items: Any, starts: Any, widths: Any
) -> None:
    """Fill `items` with distinct items, each drawn by weight from those that are neither excluded nor drawn yet.

    Item i covers a line from `edges[i]` up to `edges[i + 1]`. The excluded items, which are the entries from `first` up
    to `stop`, are cut out of it. `removed` has the running total of the entries' weights, and `gaps` each entry's edge
    less that total. `starts` and `widths` are room for the drawn items, in order along the shortened line.
    """
    left = edges[len(edges) - 1] - (removed[stop] - removed[first])
    for number in range(len(items)):
        point = int64(absorb(state, number) % uint64(left))
        rank = 0
        while rank < number and starts[rank] <= point:
            point += widths[rank]
            rank += 1
        next_entry = first_at_least(gaps, first, stop, point + 1 - removed[first])
        cut_out = removed[next_entry] - removed[first]
        item = first_at_least(edges, 0, len(edges), point + cut_out + 1) - 1
        for later in range(number, rank, -1):
            starts[later] = starts[later - 1]
            widths[later] = widths[later - 1]
        starts[rank] = edges[item] - cut_out
        widths[rank] = edges[item + 1] - edges[item]
        left -= widths[rank]
        items[number] = item
