"""Several key columns as one column of text, which sorts as their tuples do. docs/formats.md gives the spelling."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpu_etl.engines.arrow_types import arrow_type, column_schema, normalize
from gpu_etl.engines.base import Engine
from gpu_etl.engines.cpu import buffers
from gpu_etl.engines.cpu.buffers import Array
from gpu_etl.engines.portable import SIGN, ordered_words

_ESCAPES = [("\1", "\1\2"), ("\0", "\1\1")]


def joined_keys(engine: Engine, members: Sequence[pa.Array]) -> pa.Array:
    """Implement `Engine.joined_keys`."""
    spelt = [pc.fill_null(_spell_member(engine, member), "") for member in members]
    return pc.binary_join_element_wise(*spelt, "\0")


def _spell_member(engine: Engine, member: pa.Array) -> pa.Array:
    """Spell one member as "+" and then its escaped text, or 16 hex digits that sort as its value does."""
    if buffers.is_text(member):
        text = normalize(member)
        if np.any(buffers.text(text)[1] <= 1):  # only the bytes 0 and 1 are escaped
            for plain, escaped in _ESCAPES:
                text = pc.replace_substring(text, plain, escaped)
    else:
        unsigned = ordered_words(engine, member, column_schema("", member.type).dtype) ^ SIGN
        digits = np.frombuffer(unsigned.astype(">i8").tobytes().hex().encode(), np.uint8)
        text = buffers.to_text(16 * np.arange(len(member) + 1), digits, buffers.present(member)).cast(pa.string())
    return pc.binary_join_element_wise("+", text, "")


def from_ordered(words: Array, dtype: str, valid: Array) -> pa.Array:
    """Turn the words of `ordered_words` back into an array of this type."""
    kind = arrow_type(dtype)
    if pa.types.is_floating(kind):
        return buffers.to_array(np.copysign(np.abs(words).view(np.float64), words), kind, valid)
    return buffers.to_array(words ^ SIGN if dtype == "uint64" else words, kind, valid)


def members_of(keys: pa.Array, dtypes: Sequence[str]) -> list[pa.Array]:
    """Split keys that `joined_keys` has made back into their members, which have these types."""
    parts = pc.split_pattern(normalize(keys), "\0")
    members = []
    for number, dtype in enumerate(dtypes):
        part = pc.list_element(parts, number)
        valid = pc.fill_null(pc.not_equal(part, ""), False)
        text = pc.if_else(valid, pc.utf8_slice_codeunits(part, 1), None)
        if dtype == "string":
            for plain, escaped in reversed(_ESCAPES):
                text = pc.replace_substring(text, escaped, plain)
            members.append(text)
        else:
            words = np.frombuffer(bytes.fromhex("".join(text.fill_null("0" * 16).to_pylist())), ">i8")
            members.append(from_ordered(words.astype(np.int64) ^ SIGN, dtype, buffers.present(text)))
    return members
