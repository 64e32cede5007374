"""What the peers share. Each is run as `with_TOOL.py WORK INPUT_DIR OUTPUT_DIR`, and gives gpu-etl's rows."""

import sys
from collections.abc import Callable
from pathlib import Path

NAMES = ["label", *(f"I{i}" for i in range(1, 14)), *(f"C{i}" for i in range(1, 27))]
NULL_ID, UNKNOWN_ID, FIRST_ID = 1, 2, 3
KEPT = 10_000_000 - FIRST_ID
SMOOTHING = 20
WINDOW_SECONDS = {"1d": 86_400, "7d": 604_800}
HISTORY_LENGTH = 20
CORE = 10  # the fewest events of a user, and of an item


def ids_and_numbers(names: list[str]) -> tuple[list[str], list[str]]:
    return [name for name in names if name[0] == "C"], [name for name in names if name[0] == "I"]


def user_files(event_files: list[Path]) -> list[Path]:
    """List the files of the table of users, which lies beside the events."""
    return sorted((event_files[0].parent.parent / "users").iterdir())


def run(*works: Callable[[list[Path], Path], None]) -> None:
    work, source, target = sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3])
    for folder in ("train", "vocab"):
        (target / folder).mkdir(parents=True)
    {own.__name__: own for own in works}[work](sorted(source.iterdir()), target)
