"""Column types. A type is its name, so that it reads the same in Python, YAML and JSON."""

import re
from typing import NamedTuple

from gpu_etl.core.errors import WorkflowError
from gpu_etl.core.names import suggest

SIGNED = ("int8", "int16", "int32", "int64")
UNSIGNED = ("uint8", "uint16", "uint32", "uint64")
INTEGERS = SIGNED + UNSIGNED
FLOATS = ("float32", "float64")
NUMBERS = (*INTEGERS, *FLOATS, "bool")
TIMESTAMP = "timestamp[us]"
TEXT_BYTES = 24  # a guess at one string
HEX = "hex"  # a way to read text: in memory it is uint64
NULL = "null"  # a stored column with no values, which therefore fits any type

_PLAIN = (*NUMBERS, "string", "date", HEX)
_TIMESTAMP = re.compile(r"timestamp\[(s|ms|us|ns)(?:, tz=(.+))?\]")
_UNITS = ("s", "ms", "us", "ns")  # from the coarsest
_ALIASES = {
    "int": "int64",
    "float": "float64",
    "double": "float64",
    "str": "string",
    "boolean": "bool",
    "timestamp": TIMESTAMP,
    "datetime64[s]": "timestamp[s]",
    "datetime64[ms]": "timestamp[ms]",
    "datetime64[us]": TIMESTAMP,
    "datetime64[ns]": "timestamp[ns]",
}


def parse_dtype(spec: object) -> str:
    """Give our name for a type that is given as text, or as a Python, NumPy, pandas or Arrow type."""
    text = spec.__name__ if isinstance(spec, type) else str(spec).removesuffix("[pyarrow]")
    if text == "float" and not isinstance(spec, str | type):
        return "float32"  # Arrow's name for it
    name = text if timestamp_parts(text) else _ALIASES.get(text.lower(), text.lower())
    if not is_supported(name):
        raise WorkflowError(f"'{text}' is not a column type. {suggest(text, [*_PLAIN, 'timestamp'])}")
    return name


def is_supported(dtype: str) -> bool:
    return dtype in _PLAIN or timestamp_parts(dtype) is not None


class TimestampParts(NamedTuple):
    unit: str
    zone: str | None


def timestamp_parts(dtype: str) -> TimestampParts | None:
    """Split a timestamp type into its unit and time zone. Any other type gives None."""
    match = _TIMESTAMP.fullmatch(dtype)
    return TimestampParts(match[1], match[2]) if match else None


def is_time(dtype: str) -> bool:
    return dtype == "date" or timestamp_parts(dtype) is not None


def in_memory(dtype: str) -> str:
    """Give the type that a column has once it is read."""
    return "uint64" if dtype == HEX else dtype


def integer_range(dtype: str) -> tuple[int, int]:
    """Give the lowest and highest value of an integer or boolean type."""
    if dtype == "bool":
        return 0, 1
    bits = 8 * width(dtype)
    return (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) if dtype in SIGNED else (0, 2**bits - 1)


def width(dtype: str) -> int:
    """Count the bytes of one integer or float. Any other type, even a boolean or a date, counts as 8."""
    return int(re.sub(r"\D", "", dtype)) // 8 if dtype in INTEGERS + FLOATS else 8


def value_bytes(dtype: str) -> int:
    """Estimate the size of one value in memory."""
    return TEXT_BYTES if dtype == "string" else width(dtype)


def common_type(a: str, b: str) -> str | None:
    """Find the narrowest type that holds every value of both, or None if there is none."""
    if a == b or NULL in (a, b):
        return b if a == NULL else a
    if a in INTEGERS and b in INTEGERS:
        fitting = [dtype for dtype in INTEGERS if _holds(dtype, a) and _holds(dtype, b)]
        return min(fitting, key=width, default=None)
    if a in FLOATS and b in FLOATS:
        return "float64"
    first = timestamp_parts(a)
    second = timestamp_parts(b)
    if first and second and first.zone == second.zone:
        return a if _UNITS.index(first.unit) >= _UNITS.index(second.unit) else b
    return None


def _holds(wide: str, narrow: str) -> bool:
    """Tell whether one integer type holds every value of another."""
    least, most = integer_range(wide)
    low, high = integer_range(narrow)
    return least <= low and high <= most


def can_cast(source: str, target: str) -> bool:
    """Tell whether a cast exists. It still fails on any value that it would change."""
    if source in (target, NULL, "string"):
        return True
    if source in NUMBERS:
        return target in NUMBERS or (source in INTEGERS and target in (HEX, "string"))
    return is_time(source) and is_time(target)


def value_range(dtype: str) -> tuple[float, float]:
    """Give the lowest and highest finite value of a number type."""
    most = {"float32": 3.4028234663852886e38, "float64": 1.7976931348623157e308}.get(dtype)
    return (-most, most) if most else integer_range(dtype)
