"""Parsing one block of a text file, with all that is particular to that file."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from gpu_etl.dtypes import FLOATS, INTEGERS
from gpu_etl.engines import host_engine, moved
from gpu_etl.engines.base import Engine
from gpu_etl.engines.cpu.text import scan_rows
from gpu_etl.engines.notes import note
from gpu_etl.engines.text_layout import Flaw, ParsedText, TextColumn, TextFault, TextLayout
from gpu_etl.io.partition import ReadType
from gpu_etl.io.read_options import ReadOptions
from gpu_etl.io.text_file import TextFile

# A column's type is the first of these that takes all its values. Widening only ever passes over a type that some
# value has refused, so neither the sample nor the partitioning can change where it ends.
GUESSES = ("int64", "uint64", "float64", "bool", "string")
_SPARE = "\0spare"
_MARKS = {",": bytes.maketrans(b",.", b".,"), ".,": bytes.maketrans(b",", b".")}


def layout_of(file: TextFile, options: ReadOptions, columns: Mapping[str, ReadType]) -> TextLayout:
    fields = {name: number for number, name in enumerate(file.names)}
    wanted = tuple(
        TextColumn(name, fields[name], dtype, origin == "guessed", options.nulls_of(name))
        for name, (dtype, origin) in columns.items()
    )
    return TextLayout(file.dialect, wanted)


def parse_block(engine: Engine, data: Any, file: TextFile, layout: TextLayout) -> ParsedText:
    """Raises TextFault."""
    if file.is_json:
        from gpu_etl.io.json_lines import parse_json

        if engine.name != "cpu":
            note("The host parses JSON Lines.")
        parsed = parse_json(data, layout, file.lists)
        return replace(parsed, frame=moved(parsed.frame, engine))
    if layout.dialect.fields > len(file.names):  # each row ends with a separator
        spare = TextColumn(_SPARE, len(file.names), "string")
        parsed = _with_marks(engine, data, file.decimal, replace(layout, columns=(*layout.columns, spare)))
        if (column := parsed.frame.pop(_SPARE, None)) is None or engine.count_nulls(column)[0]:
            row = 0 if column is None else engine.to_arrow(column).is_valid().index(True).as_py()
            offset = parsed.misfits[-1].offset if column is None else scan_rows(data, layout.dialect, row)[1]
            raise TextFault(Flaw.TOO_MANY_FIELDS, offset)
        return parsed
    return _with_marks(engine, data, file.decimal, layout)


def _with_marks(engine: Engine, data: Any, decimal: str, layout: TextLayout) -> ParsedText:
    """Numbers with decimal commas are read from a copy that has points, in which everything lies where it did."""
    numbers = tuple(column for column in layout.columns if column.dtype in INTEGERS + FLOATS)
    if decimal == "." or not numbers:
        return engine.parse_text(data, layout)
    separator = layout.dialect.separator.encode().translate(_MARKS[decimal]).decode()
    pointed = engine.parse_text(
        bytes(data).translate(_MARKS[decimal]), TextLayout(replace(layout.dialect, separator=separator), numbers)
    )
    back = str.maketrans(",.", ".,") if decimal == "," else {}
    misfits = tuple(replace(misfit, text=misfit.text.translate(back)) for misfit in pointed.misfits)
    others = tuple(column for column in layout.columns if column not in numbers)
    rest = engine.parse_text(data, replace(layout, columns=others)) if others else replace(pointed, misfits=())
    return replace(pointed, frame=pointed.frame | rest.frame, misfits=misfits + rest.misfits)


def guess_types(data: Any, file: TextFile, layout: TextLayout) -> dict[str, str]:
    """Widen each column's type until it takes every value in the block."""
    types = {column.name: column.dtype for column in layout.columns}
    while layout.columns:
        narrow = [m.column for m in parse_block(host_engine(), data, file, layout).misfits if can_widen(m.column)]
        wider = [replace(column, dtype=GUESSES[GUESSES.index(column.dtype) + 1]) for column in narrow]
        types |= {column.name: column.dtype for column in wider}
        layout = replace(layout, columns=tuple(filter(can_widen, wider)))
    return types


def can_widen(column: TextColumn) -> bool:
    return column.guessed and column.dtype != GUESSES[-1]


def flaw_in_words(flaw: Flaw, file: TextFile) -> str:
    return {
        Flaw.TOO_MANY_FIELDS: f"the row has more than {len(file.names)} field{'s' * (len(file.names) != 1)}, "
        f"split at {file.recoding.separator or file.dialect.separator!r}",
        Flaw.UNCLOSED_QUOTE: "a quote opens here and never closes",
        Flaw.TEXT_AFTER_QUOTE: "a quoted field goes on after its closing quote",
        Flaw.NOT_JSON: "the line is not one JSON object",
    }[flaw]
