"""Parsing one block of a text file, with all that is particular to that file."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from gpu_etl.core.dtypes import FLOATS, INTEGERS
from gpu_etl.engines import host_engine, moved, times
from gpu_etl.engines.base import Engine
from gpu_etl.engines.cpu.text import convert_strings, scan_rows
from gpu_etl.engines.host import on_host
from gpu_etl.engines.notes import note
from gpu_etl.engines.text_layout import Flaw, ParsedText, ParseError, TextColumn, TextFault, TextLayout
from gpu_etl.sources.partition import ReadType
from gpu_etl.sources.read_options import ReadOptions
from gpu_etl.sources.text.file import TextFile
from gpu_etl.sources.text.number_marks import EITHER, PLAIN, THOUSANDS_OR_DECIMALS, Marks
from gpu_etl.sources.text.row_checks import find_header_again, find_swallowed_rows

# A column's type is the first of these that takes all its values. Widening only ever passes over a type that some
# value has refused, so neither the sample nor the partitioning can change where it ends.
GUESSES = ("int64", "uint64", "float64", "bool", "string")
_SPARE = "\0spare"


def layout_of(file: TextFile, options: ReadOptions, columns: Mapping[str, ReadType]) -> TextLayout:
    """Tell the parser which fields of this file to read, and as what."""
    fields = {name: number for number, name in enumerate(file.names)}
    patterns = options.time_format
    wanted = tuple(
        TextColumn(name, fields[name], kind.dtype, kind.origin == "guessed", options.nulls_of(name), patterns.get(name))
        for name, kind in columns.items()
    )
    return TextLayout(file.dialect, wanted)


def parse_block(engine: Engine, data: Any, file: TextFile, layout: TextLayout) -> ParsedText:
    """Parse whole rows into columns. A malformed row raises TextFault; a value of the wrong type is a parse error."""
    if file.is_json:
        from gpu_etl.sources.text.json_lines import parse_json

        if engine.name != "cpu":
            note("The host parses JSON Lines.")
        parsed = parse_json(data, layout, file.lists)
        return replace(parsed, frame=moved(parsed.frame, engine))
    has_spare = layout.dialect.fields > len(file.names)  # each row ends with a separator
    parse = _parse_with_spare if has_spare else _parse_fields
    parsed = parse(engine, data, file, layout)
    _check_rows(data, file, layout, parsed)
    return parsed


def _check_rows(data: Any, file: TextFile, layout: TextLayout, parsed: ParsedText) -> None:
    """Raise TextFault if a quote seems to have swallowed rows, or if the header is among the rows."""
    dialect = layout.dialect
    may_swallow = dialect.quote and dialect.fields > 1 and not file.trusts_quotes
    has_long_rows = parsed.rows < parsed.lines  # an engine that has not counted the lines has met no such row
    if may_swallow and has_long_rows:
        offset = find_swallowed_rows(data, dialect)
        if offset is not None:
            raise TextFault(Flaw.SWALLOWED_ROWS, offset)
    # A column of numbers that has no parse error shows that the header is not among the rows.
    may_repeat = file.header and all(c.dtype == "string" or c.name not in parsed.frame for c in layout.columns)
    if may_repeat:
        offset = find_header_again(data, file.header, dialect)
        if offset is not None:
            raise TextFault(Flaw.HEADER_AGAIN, offset)


def _parse_with_spare(engine: Engine, data: Any, file: TextFile, layout: TextLayout) -> ParsedText:
    """Parse rows that each end with a separator, and check that the spare field after it is always empty."""
    spare = TextColumn(_SPARE, len(file.names), "string")
    parsed = _parse_fields(engine, data, file, replace(layout, columns=(*layout.columns, spare)))
    column = parsed.frame.pop(_SPARE, None)
    if column is None or engine.count_nulls(column)[0]:
        row = 0 if column is None else engine.to_arrow(column).is_valid().index(True).as_py()
        offset = parsed.parse_errors[-1].offset if column is None else scan_rows(data, layout.dialect, row)[1]
        raise TextFault(Flaw.TOO_MANY_FIELDS, offset)
    return parsed


def _parse_fields(engine: Engine, data: Any, file: TextFile, layout: TextLayout) -> ParsedText:
    """Parse delimited rows.

    Numbers and times that the engines cannot read as they are spelt are read as text, and converted on the host.
    """
    has_marks = file.marks != PLAIN
    respelt = [c for c in layout.columns if c.time_format or (has_marks and c.dtype in INTEGERS + FLOATS)]
    as_text = [replace(column, dtype="string") if column in respelt else column for column in layout.columns]
    parsed = engine.parse_text(data, replace(layout, columns=tuple(as_text)) if respelt else layout)
    frame = dict(parsed.frame)
    parse_errors = list(parsed.parse_errors)
    for column in respelt:
        if column.name not in frame:
            continue
        [texts] = on_host(
            engine, "numbers with other marks, and times from their `time_format`", frame.pop(column.name)
        )
        converted, row = _convert(texts, column, file.marks)
        if converted is None:
            parse_errors.append(ParseError(column, scan_rows(data, layout.dialect, row)[1], texts[row].as_py()[:200]))
        else:
            frame[column.name] = engine.from_arrow(converted)
    wanted = {column.name: column for column in layout.columns}
    return replace(
        parsed,
        frame={name: frame[name] for name in wanted if name in frame},
        parse_errors=tuple(
            replace(parse_error, column=wanted[parse_error.column.name]) for parse_error in parse_errors
        ),
    )


def _convert(texts: pa.Array, column: TextColumn, marks: Marks) -> tuple[pa.Array | None, int]:
    """Convert text to times or numbers. If a value does not fit, give None and its row."""
    if column.time_format:
        return times.from_pattern(texts, column.time_format, column.dtype)
    if marks.decimal == EITHER:
        row = pc.match_substring_regex(texts, THOUSANDS_OR_DECIMALS).index(True).as_py()
        if row >= 0:
            return None, row
    return convert_strings(marks.plainly_spelt(texts), column.dtype, column.guessed)


def guess_types(data: Any, file: TextFile, layout: TextLayout) -> dict[str, str]:
    """Widen each column's type until it takes every value in the block."""
    types = {column.name: column.dtype for column in layout.columns}
    while layout.columns:
        parse_errors = parse_block(host_engine(), data, file, layout).parse_errors
        narrow = [
            parse_error.column
            for parse_error in parse_errors
            if can_widen(parse_error.column) and not has_unclear_mark(file, parse_error)
        ]
        wider = [replace(column, dtype=GUESSES[GUESSES.index(column.dtype) + 1]) for column in narrow]
        types |= {column.name: column.dtype for column in wider}
        layout = replace(layout, columns=tuple(filter(can_widen, wider)))
    return types


def has_unclear_mark(file: TextFile, parse_error: ParseError) -> bool:
    """Tell whether this is a number such as 1,250, in a file whose first rows did not show what that means."""
    return file.marks.decimal == EITHER and bool(re.match(THOUSANDS_OR_DECIMALS, parse_error.text))


def can_widen(column: TextColumn) -> bool:
    """Tell whether a column's type is a guess with a wider one left to try."""
    return column.guessed and column.dtype != GUESSES[-1]


def flaw_in_words(flaw: Flaw, file: TextFile) -> str:
    """Describe a flaw for a message."""
    return {
        Flaw.TOO_MANY_FIELDS: f"the row has more than {len(file.names)} field{'s' * (len(file.names) != 1)}, "
        f"split at {file.recoding.separator or file.dialect.separator!r}",
        Flaw.UNCLOSED_QUOTE: "a quote opens here and never closes",
        Flaw.TEXT_AFTER_QUOTE: "a quoted field goes on after its closing quote",
        Flaw.NOT_JSON: "the line is not one JSON object",
        Flaw.SWALLOWED_ROWS: "a quote opens here, and what it encloses looks like whole rows",
        Flaw.HEADER_AGAIN: "the header comes again",
    }[flaw]
