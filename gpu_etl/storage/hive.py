"""Folders whose names hold a column's value, as Hive and Spark write them: `day=2026-03-02/`."""

import re
from collections.abc import Iterable, Sequence
from urllib.parse import quote, unquote

from gpu_etl.storage.location import Location

HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
FOLDERS = r"([\w %~-][\w .%~-]*=[\w .%~-]+/)*"  # a pattern for any that `folders_for` gives

Labels = Sequence[tuple[str, str | None]]  # the columns in the names of a file's folders, with their values


def is_labelled(folder_name: str) -> bool:
    return "=" in folder_name[1:]


def labels_in(folder_names: Iterable[str]) -> Labels:
    """Read the columns and values in the names of some folders."""
    pairs = [map(unquote, name.split("=", 1)) for name in folder_names if is_labelled(name)]
    return [(name, None if value == HIVE_NULL else value) for name, value in pairs]


def folders_for(labels: Labels) -> str:
    """Spell the path of the folders that hold these values, with a slash after each."""
    return "".join(f"{_escape(name)}={HIVE_NULL if value is None else _escape(value)}/" for name, value in labels)


def _escape(text: str) -> str:
    """Percent-encode all but letters of any script, digits, spaces and `_.-~`, which Spark leaves as they are too."""
    return re.sub(r"[^\w ]", lambda mark: quote(mark[0], safe=""), text)


def possible_roots(folder: Location) -> list[Location]:
    """List the folders that may be the root of a file's output: its own, and each above a labelled one."""
    roots = [folder]
    while is_labelled(roots[-1].name):
        roots.append(roots[-1].parent)
    return roots
