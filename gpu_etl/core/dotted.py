"""Dotted names in nested dicts, as JSON Lines and served rows have them."""

from collections.abc import Iterator, Mapping
from typing import Any


def top_key(name: str) -> str:
    """Give the outermost key of a dotted name: `geo` for `geo.at.lat`."""
    return name.partition(".")[0]


def value_at(row: Any, name: str) -> Any:
    """Give the value that a name such as `geo.city` leads to, or None. Through a list, it gives a list."""
    if isinstance(row, list) and row and all(isinstance(item, tuple) and len(item) == 2 for item in row):
        row = {str(key): value for key, value in row}  # a map, as Arrow gives it
    if isinstance(row, list | tuple):
        return [value_at(item, name) for item in row]
    if not isinstance(row, Mapping):
        return None
    if name in row:
        return row[name]
    parent = parent_in(row, name)
    return None if parent is None else value_at(row[parent], name[len(parent) + 1 :])


def parent_in(row: Mapping[str, Any], name: str) -> str | None:
    """Find the key of a row that a dotted name starts with."""
    starts = (name[:offset] for offset, letter in enumerate(name) if letter == ".")
    return next((start for start in starts if start in row), None)


def leaves(row: Mapping[str, Any], prefix: str = "", lists: int = 0) -> Iterator[tuple[str, Any, int]]:
    """Yield each value that is no dict, with its dotted name and the number of lists of dicts that it lies in."""
    for key, value in row.items():
        name = prefix + key
        if isinstance(value, dict):
            yield from leaves(value, f"{name}.", lists)
        elif isinstance(value, list) and any(isinstance(item, dict) for item in value):
            for item in value:
                if isinstance(item, dict):
                    yield from leaves(item, f"{name}.", lists + 1)
        else:
            yield name, value, lists
