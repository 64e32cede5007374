"""Column and file names: ranges, natural order, and suggestions for misspelt ones."""

import difflib
import re
import unicodedata
from collections.abc import Iterable, Mapping
from typing import TypeVar

from gpu_etl.core.errors import WorkflowError

T = TypeVar("T")

MAX_COLUMNS = 100_000
_RANGE = re.compile(r"(.*?)(\d{1,18})(\D*)\.\.\1(\d{1,18})\3")


def expand(names: Iterable[str]) -> list[str]:
    """Spell out ranges. A padded first number pads them all.

    >>> expand(["label", "I1..I3", "d08..d10"])
    ['label', 'I1', 'I2', 'I3', 'd08', 'd09', 'd10']
    """
    expanded = []
    for name in names:
        match = _range_in(name)
        if match is None:
            expanded.append(name)
            continue
        prefix, first, suffix, last = match.groups()
        if int(first) > int(last):
            raise WorkflowError(f"The range {name} runs backwards. Write the lower number first.")
        if len(expanded) + int(last) - int(first) >= MAX_COLUMNS:
            raise WorkflowError(f"The range {name} names more than {MAX_COLUMNS:,} columns, with any before it.")
        expanded += [f"{prefix}{n:0{len(first)}d}{suffix}" for n in range(int(first), int(last) + 1)]
    return expanded


def range_size(name: str) -> int:
    """1 for what `expand` would leave or refuse."""
    size = int(match[4]) - int(match[2]) + 1 if (match := _range_in(name)) else 1
    return size if 1 <= size <= MAX_COLUMNS else 1


def _range_in(name: str) -> re.Match[str] | None:
    return _RANGE.fullmatch(name) if ".." in name and len(name) < 1000 else None


def expand_keys(by_column: Mapping[str, T]) -> dict[str, T]:
    """Spell out the ranges among a mapping's keys. A later key wins."""
    expand(by_column)  # for the limit on them all
    return {name: value for key, value in by_column.items() for name in expand([key])}


def abbreviate(names: Iterable[str], most: int = 12) -> str:
    """The reverse of `expand`, for messages.

    >>> abbreviate(["label", "I1", "I2", "I3"])
    'label, I1..I3'
    """
    runs: list[list[str]] = []
    for name in names:
        if runs and name == _successor(runs[-1][-1]):
            runs[-1].append(name)
        else:
            runs.append([name])
    words = [f"{run[0]}..{run[-1]}" if len(run) > 2 else ", ".join(run) for run in runs]
    more = f" and {sum(map(len, runs[most:])):,} more" if len(runs) > most else ""
    return ", ".join(words[:most]) + more


def _successor(name: str) -> str | None:
    match = re.fullmatch(r"(.*?)(\d{1,18})", name)
    return f"{match[1]}{int(match[2]) + 1:0{len(match[2])}d}" if match else None


def repeated(names: Iterable[str]) -> str | None:
    """The first name that comes a second time."""
    seen = set()
    for name in names:
        if name in seen:
            return name
        seen.add(name)
    return None


def folded(name: str) -> str:
    """What two spellings of one name in a header have in common."""
    return re.sub(r"[\s_]+", "_", unicodedata.normalize("NFC", name).strip().casefold())


def spellings(names: Iterable[str]) -> dict[str, str]:
    """Each name by its folded form, unless another has the same."""
    found: dict[str, str | None] = {}
    for name in names:
        key = folded(name)
        found[key] = None if key in found else name
    return {key: name for key, name in found.items() if name is not None}


def natural_key(name: str) -> tuple[list[str | int], str]:
    """Sorts day_2 before day_10."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"([0-9]+)", name))], name


def suggest(name: str, valid: Iterable[str]) -> str:
    """A sentence that offers the nearest valid name, or lists them when none is near."""
    by_folded = {choice.casefold(): choice for choice in valid}
    folded = name.casefold()
    near = difflib.get_close_matches(folded, by_folded, n=1) or [c for c in by_folded if folded and folded in c]
    if near:
        return f"Did you mean '{by_folded[near[0]]}'?"
    return f"Choose from: {abbreviate(by_folded.values(), 20)}." if by_folded else "There are none to choose from."


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
