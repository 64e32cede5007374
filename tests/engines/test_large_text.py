"""A vocabulary may hold more than 2 GiB of text, and is then worked on in slices."""

import mmap

import numpy as np
import pyarrow as pa
import pytest

from gpu_etl.engines.arrow_types import normalize
from gpu_etl.engines.cpu.tuples import members_of
from gpu_etl.storage.location import Location
from gpu_etl.storage.table_file import held_chunk, write_chunk


def past_two_gibibytes(*words, kind=None):
    """The words as a slice of a column whose first value is 2 GiB long. Untouched pages take no memory."""
    text = "".join(words).encode()
    data = mmap.mmap(-1, 2**31 + len(text))
    data[2**31 :] = text
    offsets = np.cumsum([0, 2**31, *(len(word.encode()) for word in words)])
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(data)]
    return pa.Array.from_buffers(kind or pa.large_string(), len(words) + 1, buffers)[1:]


@pytest.mark.parametrize("kind", [pa.large_string(), pa.large_binary()])
def test_a_slice_with_large_offsets_becomes_an_ordinary_column(engine, kind):
    column = engine.from_arrow(past_two_gibibytes("é", "", "abc", kind=kind))
    assert engine.to_arrow(column) == pa.array(["é", "", "abc"])


def test_the_end_of_a_large_vocabulary_is_saved(tmp_path):
    chunk = held_chunk({"value": past_two_gibibytes("a", "bc"), "id": pa.array([3, 4])})
    [frame] = write_chunk(chunk, Location.of(tmp_path)).frames(10)
    assert frame == {"value": pa.array(["a", "bc"]), "id": pa.array([3, 4])}


def test_the_end_of_a_large_combo_vocabulary_is_decoded():
    members = members_of(past_two_gibibytes("+a\0+b", "\0+c"), ["string", "string"])
    assert [normalize(member).to_pylist() for member in members] == [["a", None], ["b", "c"]]
