"""Sizes in bytes, as people write and read them."""

import re

from gpu_etl.core.errors import WorkflowError

_SIZE = re.compile(r"(\d+(?:\.\d+)?) *(([kmgt]?)(i?)b?)")
_POWERS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}


def parse_size(size: object) -> int | float:
    """Read a size as an int of bytes. A fraction of memory, which is a float up to 1.0, stays as it is.

    >>> parse_size("128MB"), parse_size("1 KiB"), parse_size(0.25)
    (128000000, 1024, 0.25)
    """
    value = size
    match = _SIZE.fullmatch(size.strip().lower()) if isinstance(size, str) else None
    if match:
        number, unit, prefix, binary = match.groups()
        scaled = float(number) * (1024 if binary else 1000) ** _POWERS[prefix]
        value = scaled if "." in number and not unit else int(scaled)
    if isinstance(value, float) and 0 < value <= 1:
        return value
    if isinstance(value, int | float) and not isinstance(value, bool) and 1 <= value < 2**63:
        return int(value)
    raise WorkflowError(f"{size!r} is not a size. Give bytes, text such as '128MB', or a fraction of memory.")


def in_bytes(size: int | float, memory: int) -> int:
    """Turn a parsed size into bytes. A fraction is taken of `memory`."""
    return max(1, int(size * memory)) if isinstance(size, float) else size


def format_size(size: float) -> str:
    """Write bytes to three digits, in decimal units."""
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:.3g} TB"
