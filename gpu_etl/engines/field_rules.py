"""A text layout, encoded as the arrays that `scalars.fields` reads."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpu_etl.core import dtypes
from gpu_etl.engines.scalars import fields
from gpu_etl.engines.text_layout import NUMBER_NULLS, Dialect, TextColumn

_KINDS = dict.fromkeys(dtypes.INTEGERS, fields.SIGNED) | {
    "uint64": fields.UNSIGNED,
    "float32": fields.FLOAT32,
    "float64": fields.FLOAT64,
    "string": fields.TEXT,
    "hex": fields.HEX,
    "bool": fields.BOOL,
}


class Rules(NamedTuple):
    """How to convert each field of a row. A rule points to its null words by their indices."""

    by_field: NDArray[Any]
    null_edges: NDArray[Any]  # the offsets of the null words in `null_bytes`
    null_bytes: NDArray[Any]


def kind_of(dtype: str) -> int:
    """Give the parser's code for a type. Any type that has none of its own is a time."""
    return _KINDS.get(dtype, fields.TIME)


def marks(dialect: Dialect) -> tuple[int, int]:
    """Give the bytes of the separator and the quote. The quote is -1 if there is none."""
    return ord(dialect.separator), ord(dialect.quote) if dialect.quote else -1


def encode(columns: Sequence[TextColumn], width: int) -> Rules:
    """Encode the rules for reading these columns from rows of `width` fields.

    A column's slot is its number, and the fields that are skipped share the one after the last.
    """
    rules = np.zeros((width, 8), np.int64)
    rules[:, fields.SLOT] = len(columns)
    spellings = [word.encode() for word in NUMBER_NULLS]
    for slot, column in enumerate(columns):
        kind = kind_of(column.dtype)
        shortcut = kind
        nulls = (0, 0 if kind == fields.TEXT else len(NUMBER_NULLS))
        if column.null_values is not None:  # such a word may be a number, which a fast path would take for a value
            shortcut = fields.SKIP
            nulls = (len(spellings), len(spellings) + len(column.null_values))
            spellings += [word.encode() for word in column.null_values]
        bounds = dtypes.integer_range(column.dtype if kind == fields.SIGNED else "int64")
        rules[column.field] = kind, shortcut, slot, column.guessed, *bounds, *nulls
    edges = np.cumsum([0, *map(len, spellings)], dtype=np.int64)
    return Rules(rules, edges, np.frombuffer(b"".join(spellings), np.uint8))
