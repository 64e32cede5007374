"""What a check is, and how its outcome is recorded."""

import time
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

DEFAULT_SECONDS = 180


@dataclass(frozen=True)
class Measured:
    """What a check found: a sentence for the reader, and figures for the JSON report."""

    detail: str
    figures: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Check:
    """A function that raises if something is wrong. It must be picklable, since it runs in another process."""

    engine: str
    name: str
    function: Callable[[], Measured | None]
    seconds: float = DEFAULT_SECONDS  # after which it counts as hung


@dataclass(frozen=True)
class Outcome:
    """How a check ended."""

    passed: bool
    seconds: float
    detail: str | None = None
    figures: Mapping[str, Any] = field(default_factory=dict)
    traceback: str | None = None


def attempt(function: Callable[[], Measured | None]) -> Outcome:
    """Run a check's function in this process."""
    started = time.perf_counter()
    try:
        found = function()
    except Exception as error:
        detail = f"{type(error).__name__}: {error}"
        return Outcome(False, time.perf_counter() - started, detail, traceback=traceback.format_exc())
    seconds = time.perf_counter() - started
    return Outcome(True, seconds) if found is None else Outcome(True, seconds, found.detail, found.figures)


def require(holds: object, problem: str) -> None:
    """Fail the check unless this holds. Unlike `assert`, it survives `python -O`."""
    if not holds:
        raise AssertionError(problem)


def is_identical(expected: Any, found: Any) -> bool:
    """Compare results, or lists of them, exactly. Columns of floats go by their bits, so that 0.0 is not -0.0."""
    if isinstance(expected, list):
        return len(expected) == len(found) and all(map(is_identical, expected, found))
    if isinstance(expected, pa.FloatingPointArray) and expected.type == found.type:
        bits = f"int{expected.type.bit_width}"
        return expected.view(bits) == found.view(bits)
    return expected == found
