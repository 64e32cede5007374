"""Work on strings in ONNX: reading hex, spelling numbers, and joining keys."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from gpu_etl.engines.text_layout import NUMBER_NULLS
from gpu_etl.onnx_export import arrays
from gpu_etl.onnx_export.columns import Values
from gpu_etl.onnx_export.tensors import Tensor, elementwise, tensor, where

_HEX_DIGITS = 16  # of a word
_HEX_NUMBER = f" *(0[xX])?[0-9a-fA-F]{{1,{_HEX_DIGITS}}} *"
_NO_NUMBER = f" *({'|'.join(map(re.escape, NUMBER_NULLS))})? *"
_DIGIT_VALUES = {digit: int(digit, 16) for digit in "0123456789abcdefABCDEF"}
# By the number of digits from this one to the end. The 0 of a prefix may come 17th, and counts for nothing.
_PLACE_VALUES = np.array([0, *(16**place for place in range(_HEX_DIGITS)), 0], np.int64)
_BYTES_IN_HEX = [f"{byte:02x}" for byte in range(256)]


class Checked(NamedTuple):
    """A column, and the marks of the values that the engines would have refused."""

    column: Values
    is_wrong: Tensor


def matches(texts: Tensor, pattern: str) -> Tensor:
    return elementwise("RegexFullMatch", texts, dtype="bool", pattern=pattern)


def encode_labels(values: Tensor, keys: Any, ids: Any, default: int) -> Tensor:
    """Give the int64 id of each value among some distinct keys, or the default."""
    default_id = np.array([default], np.int64)
    return elementwise(
        "LabelEncoder", values, dtype="int64", keys_tensor=keys, values_tensor=ids, default_tensor=default_id
    )


def read_hex(column: Values) -> Checked:
    """Read text as hexadecimal numbers, by the rules of the engines' parser."""
    is_number = matches(column.data, _HEX_NUMBER)
    is_wrong = column.valid & ~is_number & ~matches(column.data, _NO_NUMBER)
    # A further row keeps the matrix of characters from being empty, which ONNX Runtime gives another shape.
    texts = arrays.concatenate([where(is_number, column.data, "0"), tensor(pa.array(["0"]))])
    by_character = {"mark": 0, "mincharnum": 1, "pad_value": " ", "separators": [""]}
    characters = Tensor("Tokenizer", (texts,), "string", 2, by_character)
    digits = encode_labels(characters, pa.array(list(_DIGIT_VALUES)), np.array(list(_DIGIT_VALUES.values())), -1)
    is_digit = (digits >= 0).astype("int64")
    digits_to_end = replace(arrays.cumsum(is_digit, axis=1), attributes={"reverse": 1})
    sums = arrays.cumsum(digits * is_digit * tensor(_PLACE_VALUES)[digits_to_end], axis=1)
    words = Tensor("Gather", (sums, tensor(-1, "int64")), "int64", attributes={"axis": 1})
    return Checked(Values("uint64", words[:-1], column.valid & is_number), is_wrong)


def spell_integers(column: Values) -> Values:
    """Write integers in decimal."""
    numbers = column.data.view("uint64") if column.dtype == "uint64" else column.data
    return Values("string", elementwise("Cast", numbers, dtype="string", to=np.dtype(object)), column.valid)


def spell_words(words: Tensor) -> Tensor:
    """Write each int64's bits as 16 hex digits."""
    pairs = tensor(pa.array(_BYTES_IN_HEX))
    return concatenate([pairs[(words >> shift) & 0xFF] for shift in range(56, -8, -8)])


def concatenate(parts: Sequence[Any]) -> Tensor:
    """Join texts row by row."""
    return reduce(lambda left, right: elementwise("StringConcat", left, right), parts)
