"""A column's histogram or top values, small enough for a table's cell."""

from collections.abc import Mapping, Sequence
from datetime import UTC, datetime, timedelta
from typing import Any

import numpy as np
from markupsafe import Markup

from gpu_etl.core.dtypes import INTEGERS, timestamp_parts
from gpu_etl.core.markup import concatenate, tag

BARS, WIDTH, HEIGHT = 32, 224, 38
TAIL = 0.01  # the share of the values that an outermost bar may take in from beyond the axis
SHOWN_VALUES = 4
_PER_SECOND = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}


def axis(histograms: Sequence[Mapping[str, Any]]) -> tuple[float, float]:
    """One for them all, so that they can be compared."""
    ends = []
    for own in histograms:
        shares = np.cumsum(own["counts"]) / sum(own["counts"])
        first, last = np.searchsorted(shares, [TAIL, 1 - TAIL] if len(shares) > BARS else [0, 1 - 1e-15])
        ends += [own["low"][first], own["high"][last]]
    return max(min(ends), -1e300), min(max(ends), 1e300)


def _number(value: float, dtype: str) -> str:
    unit = timestamp_parts(dtype)
    if unit or dtype == "date":
        seconds = value / _PER_SECOND[unit[0]] if unit else value * 86400
        moment = datetime(1970, 1, 1, tzinfo=UTC) + timedelta(seconds=min(max(seconds, -62e9), 253402300799))
        return f"{moment:%Y-%m-%d}"
    return (
        f"{value:,.0f}"
        if (dtype in INTEGERS or abs(value) >= 1000) and abs(value) < 1e12
        else f"{round(value, 300):.3g}"
    )


def histogram(own: Mapping[str, Any], ends: tuple[float, float], dtype: str, colour: str) -> Markup:
    """A bin's values are taken to be spread evenly in it."""
    start, stop = ends
    scale = (BARS - 1e-6) / (stop - start) if stop - start > 1e-300 else 0
    lows, highs = ((np.clip(own[side], start, stop) - start) * scale for side in ("low", "high"))
    below = np.clip((np.arange(BARS + 1)[:, None] - lows) / np.maximum(highs - lows, 1e-9), 0, 1)
    bars = np.diff(below @ np.array(own["counts"], float))
    step, heights = WIDTH // BARS, np.ceil(bars / bars.max() * HEIGHT - 1e-9)
    path = "".join(f"M{n * step} {HEIGHT}v-{high:.0f}h{step - 1}V{HEIGHT}z" for n, high in enumerate(heights) if high)
    left = ("≤ " if own["high"][0] < start else "") + _number(start, dtype)
    right = ("≥ " if own["low"][-1] > stop else "") + _number(stop, dtype)
    labels = tag("text", left, y=HEIGHT + 12), tag("text", right, x=WIDTH, y=HEIGHT + 12, text_anchor="end")
    return tag(
        "svg",
        tag("path", d=path, fill=colour),
        *labels,
        width=WIDTH,
        height=HEIGHT + 15,
        role="img",
        aria_label="histogram",
    )


def top_values(top: Sequence[Mapping[str, Any]], total: int, colour: str) -> Markup:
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
