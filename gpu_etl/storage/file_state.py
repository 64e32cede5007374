"""The state of a file, as every kind of store reports it."""

from typing import NamedTuple


class FileState(NamedTuple):
    """What tells one edition of a file from another."""

    size: int
    version: str
