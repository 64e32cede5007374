"""A column's histogram or top values, small enough for a table's cell."""

from collections.abc import Mapping, Sequence
from datetime import UTC, datetime, timedelta
from typing import Any

import numpy as np
from markupsafe import Markup

from gpu_etl.core.dtypes import INTEGERS, timestamp_parts
from gpu_etl.core.markup import concatenate, tag
from gpu_etl.engines.times import PER_SECOND, SECONDS_A_DAY

BARS = 32
WIDTH = 224
HEIGHT = 38
TAIL = 0.01  # the share of the values that an outermost bar may take in from beyond the axis
SHOWN_VALUES = 4


def axis(histograms: Sequence[Mapping[str, Any]]) -> tuple[float, float]:
    """Choose the two ends of one axis for all these histograms, so that they can be compared."""
    ends = []
    for bins in histograms:
        shares = np.cumsum(bins["counts"]) / sum(bins["counts"])
        first, last = np.searchsorted(shares, [TAIL, 1 - TAIL] if len(shares) > BARS else [0, 1 - 1e-15])
        ends += [bins["low"][first], bins["high"][last]]
    return max(min(ends), -1e300), min(max(ends), 1e300)


def _format_number(value: float, dtype: str) -> str:
    """Label an end of the axis: as a date for a column of times, and otherwise as a short number."""
    timestamp = timestamp_parts(dtype)
    if timestamp or dtype == "date":
        seconds = value / PER_SECOND[timestamp.unit] if timestamp else value * SECONDS_A_DAY
        within_calendar = min(max(seconds, -62e9), 253402300799)
        moment = datetime(1970, 1, 1, tzinfo=UTC) + timedelta(seconds=within_calendar)
        return f"{moment:%Y-%m-%d}"
    if (dtype in INTEGERS or abs(value) >= 1000) and abs(value) < 1e12:
        return f"{value:,.0f}"
    return f"{round(value, 300):.3g}"


def _bar_heights(bins: Mapping[str, Any], start: float, stop: float) -> Any:
    """Share out the bins' counts among the bars, in pixels. A bin's values are taken to be spread evenly in it."""
    scale = (BARS - 1e-6) / (stop - start) if stop - start > 1e-300 else 0
    lows = (np.clip(bins["low"], start, stop) - start) * scale
    highs = (np.clip(bins["high"], start, stop) - start) * scale
    bar_edges = np.arange(BARS + 1)[:, None]
    share_below_edge = np.clip((bar_edges - lows) / np.maximum(highs - lows, 1e-9), 0, 1)
    counts = np.diff(share_below_edge @ np.array(bins["counts"], float))
    return np.ceil(counts / counts.max() * HEIGHT - 1e-9)


def histogram(bins: Mapping[str, Any], ends: tuple[float, float], dtype: str, colour: str) -> Markup:
    """Draw a histogram as SVG, on an axis between `ends`."""
    start, stop = ends
    step = WIDTH // BARS
    heights = _bar_heights(bins, start, stop)
    path = "".join(f"M{n * step} {HEIGHT}v-{high:.0f}h{step - 1}V{HEIGHT}z" for n, high in enumerate(heights) if high)
    left = ("≤ " if bins["high"][0] < start else "") + _format_number(start, dtype)
    right = ("≥ " if bins["low"][-1] > stop else "") + _format_number(stop, dtype)
    return tag(
        "svg",
        tag("path", d=path, fill=colour),
        tag("text", left, y=HEIGHT + 12),
        tag("text", right, x=WIDTH, y=HEIGHT + 12, text_anchor="end"),
        width=WIDTH,
        height=HEIGHT + 15,
        role="img",
        aria_label="histogram",
    )


def top_values(top: Sequence[Mapping[str, Any]], total: int, colour: str) -> Markup:
    """Draw a bar for each of the commonest values, with its share of `total`."""
    return concatenate(
        tag(
            "div",
            tag("span", item["value"], title=item["value"]),
            tag("i", style=f"width:{max(1, round(80 * item['count'] / total))}px;background:{colour}"),
            f"{item['count'] / total:.1%}",
            class_="top",
        )
        for item in top[:SHOWN_VALUES]
    )
