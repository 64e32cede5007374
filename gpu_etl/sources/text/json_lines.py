"""JSON Lines, parsed to the same result as a block of delimited text.

Arrow reads a block whose values all have their columns' types, and lie at the top level. Any other goes through
Python's parser, which keeps each number as it was written.
"""

import json
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from gpu_etl.core.dotted import leaves, top_key, value_at
from gpu_etl.core.dtypes import FLOATS, INTEGERS, NULL
from gpu_etl.engines import host_engine, times
from gpu_etl.engines.arrow_types import arrow_type, elements, normalize, row_of_element, with_elements
from gpu_etl.engines.cpu.text import scan_rows
from gpu_etl.engines.fields import StoredFields
from gpu_etl.engines.steps import Cast, StepFault
from gpu_etl.engines.text_layout import Flaw, ParsedText, ParseError, TextColumn, TextFault, TextLayout

NESTED = "list<list>"
MOST_FIELDS = 1000


class _Whole(str):
    """A JSON integer, as it was written."""


class _Real(str):
    """Any other JSON number, as it was written."""


_DECODER = json.JSONDecoder(parse_int=_Whole, parse_float=_Real, parse_constant=_Real)
_GUESSED = {"int64": (_Whole,), "uint64": (_Whole,), "float64": (_Whole, _Real), "bool": (bool,)}


def _parse_lines(data: Any) -> Iterator[tuple[int, dict[str, Any] | None]]:
    """Parse each line that is not blank, and yield its byte offset and its object, or None if it is no object."""
    offset = 0
    for line in bytes(data).split(b"\n"):
        if line.strip(b" \r"):
            try:
                found = _DECODER.decode(line.decode())
            except (ValueError, RecursionError):
                found = None
            yield offset, found if isinstance(found, dict) else None
        offset += len(line) + 1


def shapes_in(data: Any) -> dict[str, set[str]]:
    """Find, for each key and each field of an object, whether it holds "values", "lists" of them, or NESTED ones."""
    shapes: dict[str, set[str]] = {}
    for _, row in _parse_lines(data):
        for name, value, outer_lists in leaves(row or {}):
            is_list = isinstance(value, list)
            seen = shapes.setdefault(name, set())
            if outer_lists + is_list > 1 or (is_list and any(isinstance(item, list) for item in value)):
                seen.add(NESTED)
            elif outer_lists or is_list:
                seen.add("lists")
            elif value is not None:
                seen.add("values")
    return shapes


def column_names(shapes: Mapping[str, set[str]]) -> tuple[str, ...]:
    """Name the columns. A key that holds objects gives its fields in its place."""
    parents = {name[:offset] for name in shapes for offset, letter in enumerate(name) if letter == "."}
    return tuple(name for name in shapes if name not in parents or "values" in shapes[name])


def without_excess_fields(shapes: Mapping[str, set[str]]) -> dict[str, set[str]]:
    """Keep the first fields of each top-level key. An object that is used as a map may have any number."""
    counts: Counter[str] = Counter()
    kept = {}
    for name, shape in shapes.items():
        top = top_key(name)
        counts[top] += 1
        if counts[top] <= MOST_FIELDS:
            kept[name] = shape
    return kept


def may_have_other_keys(data: Any, shapes: Mapping[str, set[str]]) -> bool:
    """Tell quickly whether a block may have a key that is new, or the first value of one that was always null."""
    options = pa.json.ReadOptions(use_threads=False, block_size=len(data) + 1)
    try:
        schema = pa.json.read_json(pa.BufferReader(pa.py_buffer(data)), options).schema
    except pa.ArrowException:
        return True
    columns = StoredFields(schema).schema
    return any(own.name not in shapes or (own.dtype != NULL and not shapes[own.name]) for own in columns)


def parse_json(data: Any, layout: TextLayout, lists: Collection[str]) -> ParsedText:
    """Parse a block of JSON Lines on the host. `lists` names the columns that hold lists."""
    with suppress(pa.ArrowException, StepFault):
        if parsed := _parse_with_arrow(data, layout, lists):
            return parsed
    rows = []
    for offset, row in _parse_lines(data):
        if row is None:
            raise TextFault(Flaw.NOT_JSON, offset)
        rows.append((offset, row))
    frame = {}
    parse_errors = []
    for column in layout.columns:
        values = [value_at(row, column.name) for _, row in rows]
        found = _convert_values(column, values, column.name in lists)
        if isinstance(found, int):
            value = values[found]
            shown = value if isinstance(value, str) else json.dumps(value)
            parse_errors.append(
                ParseError(column, rows[found][0], shown[:200].encode(errors="backslashreplace").decode())
            )
        else:
            frame[column.name] = found
    return ParsedText(frame, len(rows), 0, -1, tuple(parse_errors))


def _parse_with_arrow(data: Any, layout: TextLayout, lists: Collection[str]) -> ParsedText | None:
    """Parse a block with Arrow's reader, or give None where its result might differ from Python's."""

    def stored(dtype: str) -> str:
        return dtype if dtype in (*INTEGERS, "bool") else "float64" if dtype in FLOATS else "string"

    if any(column.null_values is not None or column.time_format or "." in column.name for column in layout.columns):
        return None
    fields = [(column.name, arrow_type(stored(column.dtype), column.name in lists)) for column in layout.columns]
    table = pa.json.read_json(
        pa.BufferReader(pa.py_buffer(data)),
        pa.json.ReadOptions(use_threads=False, block_size=len(data) + 1),
        pa.json.ParseOptions(pa.schema(fields or [("\0", pa.null())]), unexpected_field_behavior="ignore"),
    )
    table.validate(full=True)
    frame = {column.name: normalize(table[column.name]) for column in layout.columns}
    reals = [elements(frame[column.name]) for column in layout.columns if column.dtype in FLOATS]
    if len(table) != scan_rows(data, layout.dialect)[0]:
        return None
    if any((pc.max(pc.abs(values)).as_py() or 0) >= 2**53 for values in reals):  # an integer may have been rounded
        return None
    for column in layout.columns:
        casts = [Cast(column.dtype)]
        frame[column.name] = host_engine().apply_steps(frame[column.name], stored(column.dtype), casts)[0]
    return ParsedText(frame, len(table), 0, -1, ())


def _convert_values(column: TextColumn, values: list[Any], is_list: bool) -> pa.Array | int:
    """Convert one key's JSON values to an array. If one does not fit the column's type, give its row instead."""
    kinds = _GUESSED.get(column.dtype) if column.guessed else None

    def text(value: Any) -> str | None:
        if value is None or value in (column.null_values or ()):
            return None
        is_rounded = column.guessed and column.dtype in FLOATS and type(value) is _Whole and abs(int(value)) > 2**53
        if isinstance(value, list | dict) or (kinds and type(value) not in kinds) or is_rounded:
            raise ValueError
        return str(value).lower() if isinstance(value, bool) else str(value).encode().decode()

    texts: list[Any] = []
    with suppress(ValueError):
        for value in values:
            if is_list and not isinstance(value, list | None):
                break
            texts.append(list(map(text, value)) if is_list and value is not None else text(value))
    array = pa.array(texts, arrow_type("string", is_list))
    if column.time_format and len(texts) == len(values):
        parsed, element = times.from_pattern(elements(array), column.time_format, column.dtype)
        return row_of_element(array, element) if parsed is None else with_elements(array, parsed)
    casts = [Cast("float64"), Cast("float32")] if column.dtype == "float32" else [Cast(column.dtype)]
    try:
        converted = host_engine().apply_steps(array, "string", casts)[0]
    except StepFault as fault:
        return fault.row
    return converted if len(texts) == len(values) else len(texts)
