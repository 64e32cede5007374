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
        match = _match_range(name)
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
    """Count the names that a range stands for. Anything that `expand` would leave or refuse counts as one."""
    match = _match_range(name)
    if match is None:
        return 1
    _, first, _, last = match.groups()
    size = int(last) - int(first) + 1
    return size if 1 <= size <= MAX_COLUMNS else 1


def _match_range(name: str) -> re.Match[str] | None:
    return _RANGE.fullmatch(name) if ".." in name and len(name) < 1000 else None


def expand_keys(by_column: Mapping[str, T]) -> dict[str, T]:
    """Spell out the ranges among a mapping's keys. A later key wins."""
    expand(by_column)  # for the limit on them all
    return {name: value for key, value in by_column.items() for name in expand([key])}


def abbreviate(names: Iterable[str], most: int = 12) -> str:
    """List names for a message, with runs of them as ranges. It is the reverse of `expand`.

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
    """Give the name that follows this one in a range, or None if it does not end in a number."""
    match = re.fullmatch(r"(.*?)(\d{1,18})", name)
    return f"{match[1]}{int(match[2]) + 1:0{len(match[2])}d}" if match else None


def repeated(names: Iterable[str]) -> str | None:
    """Find the first name that comes a second time."""
    seen = set()
    for name in names:
        if name in seen:
            return name
        seen.add(name)
    return None


def folded(name: str) -> str:
    """Normalize a name, so that spellings which differ only in case, spaces or Unicode form are equal."""
    return re.sub(r"[\s_]+", "_", unicodedata.normalize("NFC", name).strip().casefold())


def spellings(names: Iterable[str]) -> dict[str, str]:
    """Map each name's folded form to the name. Names that share a folded form are left out."""
    found: dict[str, str | None] = {}
    for name in names:
        key = folded(name)
        found[key] = None if key in found else name
    return {key: name for key, name in found.items() if name is not None}


def natural_key(name: str) -> tuple[list[str | int], str]:
    """Give a sort key that puts day_2 before day_10."""
    parts = re.split(r"([0-9]+)", name)  # the numbers are at the odd indices
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], name


def suggest(name: str, valid: Iterable[str]) -> str:
    """Word a sentence that offers the nearest valid name, or lists them when none is near."""
    choices = {choice.casefold(): choice for choice in valid}
    if not choices:
        return "There are none to choose from."
    wanted = name.casefold()
    near = difflib.get_close_matches(wanted, choices, n=1)
    if wanted and not near:
        near = [choice for choice in choices if wanted in choice]
    if near:
        return f"Did you mean '{choices[near[0]]}'?"
    return f"Choose from: {abbreviate(choices.values(), 20)}."


def counted(count: int, noun: str) -> str:
    """Put a count before a noun, as in "1 row" and "2,000 rows"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def internal_name(label: str) -> str:
    """Name a column that only the runtime sees. The first character keeps it apart from the user's columns."""
    return f"\0{label}"
