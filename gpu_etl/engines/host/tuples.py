"""Several key columns as one column of text, which sorts as their tuples do. docs/formats.md gives the spelling."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpu_etl.engines import host_engine
from gpu_etl.engines.arrow_types import arrow_type, normalize
from gpu_etl.engines.cpu import buffers
from gpu_etl.engines.cpu.buffers import Array
from gpu_etl.engines.host import OnHost
from gpu_etl.engines.portable import SIGN, ordered_words

_ESCAPES = [("\1", "\1\2"), ("\0", "\1\1")]


def joined(*members: pa.Array) -> pa.Array:
    """Spell each row's members as one string, which is never null."""
    return pc.binary_join_element_wise(*(pc.fill_null(_spell_member(member), "") for member in members), "\0")


def joined_unless_null(*members: pa.Array) -> pa.Array:
    """Join the members as `joined` does, but give null where every one of them is."""
    return pc.if_else(np.any([buffers.present(member) for member in members], axis=0), joined(*members), None)


def key_of(*members: pa.Array) -> pa.Array:
    """Give one key column for these members. A lone column is its own key, with -0.0 as 0.0."""
    if len(members) > 1:
        return joined(*members)
    return pc.add(members[0], pa.scalar(0, members[0].type)) if pa.types.is_floating(members[0].type) else members[0]


def key_unless_null(*members: pa.Array) -> pa.Array:
    """Give `key_of` the members, but null where any of them is."""
    key = key_of(*members)
    if len(members) == 1 or not any(member.null_count for member in members):
        return key
    return pc.if_else(np.all([buffers.present(member) for member in members], axis=0), key, None)


JOINED = OnHost("keys of several columns", joined)
JOINED_UNLESS_NULL = OnHost(JOINED.label, joined_unless_null)
KEY_UNLESS_NULL = OnHost("keys", key_unless_null)


def words_of(array: pa.Array) -> Array:
    """Give int64 words that compare as the values, which are of fixed width, do."""
    dtype = "float64" if pa.types.is_floating(array.type) else str(array.type)
    return ordered_words(host_engine(), array, dtype)


def from_ordered(words: Array, dtype: str, valid: Array) -> pa.Array:
    """Turn the words of `words_of` back into an array of this type."""
    kind = arrow_type(dtype)
    if pa.types.is_floating(kind):
        return buffers.to_array(np.copysign(np.abs(words).view(np.float64), words), kind, valid)
    return buffers.to_array(words ^ SIGN if dtype == "uint64" else words, kind, valid)


def _spell_member(member: pa.Array) -> pa.Array:
    """Spell one member as "+" and then its escaped text, or 16 hex digits that sort as its value does."""
    if buffers.is_text(member):
        text = normalize(member)
        if np.any(buffers.text(text)[1] <= 1):  # only the bytes 0 and 1 are escaped
            for plain, escaped in _ESCAPES:
                text = pc.replace_substring(text, plain, escaped)
    else:
        digits = np.frombuffer((words_of(member) ^ SIGN).astype(">i8").tobytes().hex().encode(), np.uint8)
        text = buffers.to_text(16 * np.arange(len(member) + 1), digits, buffers.present(member)).cast(pa.string())
    return pc.binary_join_element_wise("+", text, "")


def members_of(keys: pa.Array, dtypes: Sequence[str]) -> list[pa.Array]:
    """Split keys that `joined` has made back into their members, which have these types."""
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
