"""Telling a header from data, and from the titles above it."""

import re
from collections import Counter
from collections.abc import Sequence

from gpu_etl.engines.text_layout import NUMBER_NULLS
from gpu_etl.errors import DataError
from gpu_etl.io.files import InputFile
from gpu_etl.io.read_options import ReadOptions
from gpu_etl.names import abbreviate, counted, folded, repeated

MOST_TITLES = 20
NUMBER = re.compile(r" *[+-]?(\d+([.,]\d*)?([eE][+-]?\d+)?|\.\d+) *")
_LABEL = re.compile(r"[^\W\d]{2}[^\d]*")
_YEAR = re.compile(r"(19|20)\d\d")
Rows = Sequence[Sequence[str]]


def titles_above(rows: Rows, options: ReadOptions) -> int:
    """How many rows come before the header, if each is narrower than the table or mostly empty."""
    width = Counter(len(row) for row in reversed(rows)).most_common(1)[0][0]
    filled = [sum(bool(field.strip()) for field in row) for row in rows[:MOST_TITLES]]
    is_title = (
        len(row) < width or count <= (width // 2 if width > 2 else 0) for row, count in zip(rows, filled, strict=False)
    )
    if not (titles := next((number for number, yes in enumerate(is_title) if not yes), 0)):
        return 0
    header, rest = [name.strip() for name in rows[titles]], rows[titles + 1 :]
    is_named = _overlap(header, options.names or ()) * 2 > len(header)
    has_signs = is_named or _words_above_numbers(header, rest, options) or max(filled[:titles]) == 1
    return titles if has_signs and is_header(header, rest, options) else 0


def _nulls(options: ReadOptions) -> set[str]:
    return {"", *NUMBER_NULLS, *(options.null_values if isinstance(options.null_values, tuple) else ())}


def _words_above_numbers(first: Sequence[str], rest: Rows, options: ReadOptions) -> int:
    count, nulls = 0, _nulls(options)
    for i, field in enumerate(first):
        if field not in nulls and not NUMBER.fullmatch(field):
            below = [row[i] for row in rest if i < len(row) and row[i].strip() not in nulls]
            is_hex = options.names and i < len(options.names) and options.dtypes.get(options.names[i]) == "hex"
            count += bool(below) and not is_hex and all(map(NUMBER.fullmatch, below))
    return count


def is_header(first: Sequence[str], rest: Rows, options: ReadOptions) -> bool | None:
    """None where `names` are given, and nothing in a file of words tells."""
    if options.names and _overlap(first, options.names) * 2 > len(first):
        return True
    if len(first) > 1 and (_nulls(options).issuperset(first) or (first[0] and not any(first[1:]) and first[2:])):
        return False
    numbers = [field for field in first if NUMBER.fullmatch(field)]
    titles = _words_above_numbers(first, rest, options)
    if options.names:
        in_doubt = not titles and rest and all(_LABEL.fullmatch(field) for field in first)
        in_doubt = in_doubt and not any(field in row for row in rest for field in first)
        return None if in_doubt else titles > 0 and not numbers
    numbered = titles > 0 and numbers == [str(n) for n in range(len(numbers))]  # as pandas names columns
    years = [str(int(numbers[0]) + n) for n in range(len(numbers))] if numbers and _YEAR.fullmatch(numbers[0]) else []
    are_years = len(numbers) > 1 and numbers == years and not any(year in row for row in rest for year in years)
    return not numbers or titles >= len(numbers) or numbered or are_years


def _overlap(header: Sequence[str], names: Sequence[str]) -> int:
    return len({folded(name) for name in header} & {folded(name) for name in names})


def header_names(file: InputFile, header: Sequence[str], options: ReadOptions) -> tuple[tuple[str, ...], str]:
    """The file's column names, and a warning if they are a surprise."""
    if options.names is None:
        names = tuple(name or f"column_{n + 1}" for n, name in enumerate(header))
        if name := repeated(names):
            raise DataError(
                f"The first line of {file.name} has '{name}' twice. If it is a header, rename one or give `names`; "
                "if it is data, give `names` or set `header` to false."
            )
        return names, ""
    if len(header) != len(options.names):
        raise DataError(
            f"The header of {file.name} has {counted(len(header), 'column')} ({abbreviate(header)}), but `names` has "
            f"{len(options.names)} ({abbreviate(options.names)}). Leave `names` out, or name every column."
        )
    given = {folded(name): name for name in options.names}
    if _overlap(header, options.names) == len(header):  # the same columns, in the file's own order
        return tuple(given[folded(name)] for name in header), ""
    if options.header != "infer":
        return options.names, ""
    return options.names, (
        f"Line 1 of {file.name} ({abbreviate(header, 4)}) was taken for a header, and its columns renamed by position. "
        "Set `header` to true to confirm that, or to false if the line is data."
    )
