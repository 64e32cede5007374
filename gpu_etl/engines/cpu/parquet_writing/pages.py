"""One column of numbers in one row group, as Parquet's pages: a dictionary with bit-packed codes, or else plain."""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from gpu_etl.core.dtypes import FLOATS
from gpu_etl.core.schema import ColumnSchema
from gpu_etl.engines.arrow_types import elements, list_offsets
from gpu_etl.engines.cpu import buffers
from gpu_etl.engines.cpu.buffers import Array
from gpu_etl.engines.cpu.parquet_writing import kernels, thrift
from gpu_etl.engines.cpu.parquet_writing.thrift import i32, struct

# These codes are Parquet's.
PHYSICAL_TYPES = {"int32": 1, "uint32": 1, "int64": 2, "uint64": 2, "float32": 4, "float64": 5}
PLAIN, RLE, RLE_DICTIONARY = 0, 3, 8
UNCOMPRESSED, SNAPPY = 0, 1
_DATA_PAGE, _DICTIONARY_PAGE = 0, 2

_PAGE_VALUES = 1 << 17
_MOST_DISTINCT = 1 << kernels.MOST_BITS
_LEAST_REPEATS = 4  # of a dictionary's average entry, for it to be worth its size
_TRIAL_VALUES = 1 << 12
_WORTH_COMPRESSING = 0.8  # the most that Snappy may leave of a trial
_SNAPPY = pa.Codec("snappy")


class Chunk(NamedTuple):
    """An encoded column chunk."""

    pieces: list[Any]  # buffers, to be written one after another
    size: int
    uncompressed_size: int
    dictionary_size: int  # of its first page, or 0 if that is no dictionary
    codec: int
    entries: int  # values, nulls and empty lists
    nulls: int  # all the entries that are not values
    extremes: Array | None  # the lowest and the highest integer


class _Dictionary(NamedTuple):
    values: Array
    codes: Array  # uint16, for each value of the column


def encode(array: pa.Array, schema: ColumnSchema) -> Chunk:
    """Encode a column that has at least one row."""
    flat = elements(array)
    values = buffers.values(flat.drop_null() if flat.null_count else flat)
    extremes = None if schema.dtype in FLOATS or not len(values) else np.array([values.min(), values.max()])
    dictionary = _find_dictionary(values, extremes, is_of_ids=schema.table_size is not None)
    codec = UNCOMPRESSED if dictionary else _choose_codec(values, schema)
    pages = _Pages(codec)
    if dictionary:
        pages.add(_DICTIONARY_PAGE, {1: i32(len(dictionary.values)), 2: i32(PLAIN)}, [dictionary.values])
    dictionary_size = pages.size

    page_rows = max(1, _PAGE_VALUES * len(array) // max(len(array), len(flat)))
    entries = 0
    first_value = 0
    for start in range(0, len(array), page_rows):
        rows = array.slice(start, page_rows)
        levels, count, present = _list_levels(rows) if schema.is_list else _flat_levels(rows)
        own = slice(first_value, first_value + present)
        if dictionary:
            bits = max(1, (len(dictionary.values) - 1).bit_length())
            body = [bytes([bits]), _pack(dictionary.codes[own], bits)]
        else:
            body = [values[own]]
        header = {
            1: i32(count),  # num_values
            2: i32(RLE_DICTIONARY if dictionary else PLAIN),  # encoding
            3: i32(RLE),  # definition_level_encoding
            4: i32(RLE),  # repetition_level_encoding
        }
        pages.add(_DATA_PAGE, header, [*levels, *body])
        entries += count
        first_value += present
    nulls = entries - len(values)
    return Chunk(pages.pieces, pages.size, pages.uncompressed_size, dictionary_size, codec, entries, nulls, extremes)


def _find_dictionary(values: Array, extremes: Array | None, is_of_ids: bool) -> _Dictionary | None:
    """Make a dictionary, if it would be small beside the values.

    For integers in a small range, the dictionary is that range, so nothing is hashed.
    """
    room = min(_MOST_DISTINCT, len(values) // _LEAST_REPEATS)
    if not room:
        return None
    codes = buffers.allocate(len(values), np.uint16)
    if extremes is not None:
        low, high = extremes.tolist()
        if high - low < room:
            np.subtract(values, extremes[0], out=codes, casting="unsafe")
            return _Dictionary(np.arange(high - low + 1, dtype=values.dtype) + extremes[0], codes)
        if is_of_ids and values.itemsize == 4:  # hashing them would take long, and save little
            return None
    words = values.view(f"u{values.itemsize}")  # by their bits, so that -0.0 stays
    distinct = np.empty(room, words.dtype)
    slot_bits = (2 * room - 1).bit_length()
    count = kernels.number_distinct(words, buffers.zeros(1 << slot_bits, np.int32), slot_bits, distinct, codes)
    return _Dictionary(distinct[:count], codes) if count > 0 else None


def _choose_codec(values: Array, schema: ColumnSchema) -> int:
    """Compress plain values only if a trial shows a gain, since that takes several times as long as all the rest."""
    if schema.table_size and values.itemsize == 4:
        return UNCOMPRESSED
    trial = values[:_TRIAL_VALUES]
    return SNAPPY if _SNAPPY.compress(trial).size < _WORTH_COMPRESSING * trial.nbytes else UNCOMPRESSED


class _Pages:
    """The pages of one chunk, as they are added."""

    def __init__(self, codec: int) -> None:
        self._codec = codec
        self.pieces: list[Any] = []
        self.size = 0
        self.uncompressed_size = 0

    def add(self, kind: int, own_header: dict[int, thrift.Value], body: list[Any]) -> None:
        """Add a page, from the fields of its DataPageHeader or DictionaryPageHeader, and its buffers."""
        body = [memoryview(piece).cast("B") for piece in body if len(piece)]
        size = stored_size = sum(map(len, body))
        if self._codec == SNAPPY:
            body = [_SNAPPY.compress(b"".join(body), asbytes=True)]
            stored_size = len(body[0])
        own_field = 5 if kind == _DATA_PAGE else 7
        header = struct({1: i32(kind), 2: i32(size), 3: i32(stored_size), own_field: struct(own_header)}).data
        self.pieces += [header, *body]
        self.size += len(header) + stored_size
        self.uncompressed_size += len(header) + size


class _Levels(NamedTuple):
    """A page's repetition and definition levels."""

    pieces: list[Any]
    entries: int
    values: int  # the entries that are not null


def _flat_levels(rows: pa.Array) -> _Levels:
    if rows.null_count:
        definitions = _pack(buffers.validity(rows).astype(np.uint16), bits=1)
    else:
        definitions = _repeated(1, len(rows))
    return _Levels(_with_length(definitions), len(rows), len(rows) - rows.null_count)


def _list_levels(rows: pa.Array) -> _Levels:
    flat = elements(rows)
    most = len(flat) + len(rows)
    repetitions = np.ones(most, np.uint16)
    definitions = np.full(most, 3, np.uint16)
    edges = buffers.words(list_offsets(rows))
    count = kernels.list_levels(edges, buffers.validity(rows), buffers.validity(flat), repetitions, definitions)
    values = len(flat) - flat.null_count
    packed_definitions = _repeated(3, count) if values == count else _pack(definitions[:count], bits=2)
    return _Levels(
        [*_with_length(_pack(repetitions[:count], bits=1)), *_with_length(packed_definitions)], count, values
    )


def _with_length(levels: Any) -> list[Any]:
    return [len(levels).to_bytes(4, "little"), levels]


def _repeated(level: int, count: int) -> bytes:
    """Encode one level many times over, as a run."""
    return thrift.varint(count << 1) + bytes([level])


def _pack(codes: Array, bits: int) -> Any:
    """Bit-pack codes. Their last group is filled up with zeros, which a reader leaves unread."""
    if len(codes) % 8:
        codes = np.concatenate([codes, np.zeros(-len(codes) % 8, np.uint16)])
    out = np.empty(kernels.packed_room(len(codes), bits), np.uint8)
    return out[: kernels.pack(codes, bits, out)]
