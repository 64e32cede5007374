"""Finding a text file's header, and any titles above it, once its separator is known."""

import itertools
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from gpu_etl.core.errors import DataError
from gpu_etl.core.names import MAX_COLUMNS, abbreviate, counted, folded, repeated
from gpu_etl.engines.cpu.text import count_lines, scan_rows
from gpu_etl.engines.text_layout import NUMBER_NULLS
from gpu_etl.sources.read_options import INFER, ReadOptions
from gpu_etl.sources.text.ambiguity import ambiguous
from gpu_etl.sources.text.file import TextFile
from gpu_etl.sources.text.number_marks import marks_of
from gpu_etl.sources.text.row_checks import NUMBER, Rows, split_rows

HEAD_ROWS = 100  # that guesses are made from
MOST_TITLES = 20

# Words that are far more often a column's name than a value.
_COLUMN_WORDS = re.compile(
    "(ad|address|age|answer|author|brand|category|city|class|code|colou?r|comment|content|country|customer|date|day"
    "|description|device|dst|email|entity|event|feature|first|gender|genre|group|head|id|item|key|kind|label|language|last|movie"
    "|name|node|note|object|page|predicate|product|query|question|region|relation|review|session|sku|source|src|state"
    "|status|subject|tag|tail|target|text|time|title|token|type|url|user|value|word)(s|id|name)?|[a-z]"
)


@dataclass
class Sniffed:
    """How to read a file, with the doubts that become errors only if what they concern is used."""

    file: TextFile
    is_named: bool = True  # false where the names are made up
    warnings: list[str] = field(default_factory=list)
    header_doubt: DataError | None = None  # the first line was taken for a header, with nothing to show that it is one
    column_doubts: dict[str, DataError] = field(default_factory=dict)


class Head(NamedTuple):
    """The first lines of a file, which all guesses are made from."""

    data: bytes  # whole lines from the start of the file
    start: int  # of the first that is not skipped

    @property
    def text(self) -> str:
        return self.data[self.start :].decode(errors="surrogateescape")


def find_columns(text: TextFile, head: Head, options: ReadOptions) -> Sniffed | None:
    """Find the header of a file whose separator is known, and so its columns and where its rows begin."""
    name = text.input.name
    separator = text.dialect.separator
    # Spaces at the end of a line separate nothing, as the parsers have it too.
    plain = re.sub(r"(?m) +(?=\r?$)", "", head.text) if separator == " " else head.text
    lines = split_rows(plain, separator, text.dialect.quote, HEAD_ROWS)
    # A line of nothing but separators is no row, except in a file of two columns, where it holds two nulls.
    numbers = [n for n, row in enumerate(lines) if len(row) == 2 or any(field.strip() for field in row)]
    rows = [lines[number] for number in numbers]
    if not rows:
        if len(lines) > head.data.count(b"\n", head.start) // 2:
            return None
        raise DataError(f"Cannot make out the first row of {name}. If quotes mean nothing there, set `quote` to null.")

    found = Sniffed(text)
    lines_above = _count_lines_above(head, lines, numbers)
    titles = 0
    if options.skip_rows is None and options.header is not False:
        titles = _count_titles(name, rows, lines_above, options)
    if titles:
        found.warnings.append(
            f"{counted(numbers[titles], 'line')} above the header of {name} "
            f"({separator.join(filter(None, rows[0]))!r:.60}) went unread. Set `skip_rows` to confirm or change that."
        )
    first = [field.strip() for field in rows[titles]]
    rest = rows[titles + 1 :]
    line = lines_above[titles] + 1
    has_header = is_header(first, rest, options) if options.header == INFER else options.header
    if has_header is None:
        found.header_doubt = ambiguous(
            f"Line {line} of {name} ({abbreviate(first, 4)}) may be a header, or the first row.",
            "`header` to true if it names the columns",
            "`header` to false if it is data",
        )

    data = rows if has_header is False else rest
    width = max(map(len, data), default=len(first))
    ends_empty = all(len(row) == width > 1 and not row[-1].strip() for row in data)
    names = options.names
    start = head.start
    header = b""
    if has_header is not False:
        start += scan_rows(head.data[start:] + b"\n", text.dialect, numbers[titles] + 1)[1]
        header = head.data[head.start : start].rstrip(b"\r\n").rpartition(b"\n")[2]
        if re.search("[\udc80-\udcff]", "".join(first)):  # the escapes of bytes that could not be decoded
            raise DataError(f"{name}, line {line}: the header is not {text.recoding.encoding}. Set `encoding`.")
        has_trailing_separator = ends_empty and len(first) > 1 and not first[-1]
        names = _header_names(found, first[:-1] if has_trailing_separator else first, line, options)
    found.is_named = names is not None
    names = names or tuple(f"column_{n + 1}" for n in range(width))
    if len(names) > MAX_COLUMNS:
        raise DataError(f"{name} has more than {MAX_COLUMNS:,} columns. Check `sep`, and its line ends.")

    values = {
        column: _present_values(data, n, options) for n, column in enumerate(names) if _may_be_numbers(column, options)
    }
    marks, found.column_doubts = marks_of(name, values, separator, options)
    if marks.decimal == "," and separator != ";" and not (options.decimal or options.thousands):
        found.warnings.append(
            f"{name} is read with decimal commas. Set `decimal` to ',' to confirm that, or to '.' if they are text."
        )
    start = min(start, len(head.data))
    has_spare = ends_empty and width == len(names) + 1
    found.file = replace(
        text,
        dialect=replace(text.dialect, fields=len(names) + has_spare, keeps_empty_rows=options.keep_empty_rows),
        names=names,
        data_start=start,
        header_lines=count_lines(head.data[:start]),
        header=header if len(names) > 1 else b"",
        marks=marks,
        trusts_quotes=options.quote != INFER,
        trusts_ending=options.skip_footer is not None,
    )
    return found


def _may_be_numbers(column: str, options: ReadOptions) -> bool:
    """Tell whether the options leave it possible that a column holds numbers."""
    return column not in options.time_format and options.dtypes.get(column, "int").startswith(("int", "uint", "float"))


def _present_values(rows: Rows, column: int, options: ReadOptions) -> list[str]:
    """Give a column's values that are not null."""
    given = options.null_values or ()
    nulls = {"", *NUMBER_NULLS, *(itertools.chain(*given.values()) if isinstance(given, dict) else given)}
    return [value for row in rows if column < len(row) and (value := row[column].strip()) not in nulls]


def _count_lines_above(head: Head, rows: Rows, chosen: Sequence[int]) -> list[int]:
    """Count the file's lines above each chosen one of the head's rows. A quoted field may take several lines."""
    heights = (1 + "".join(row).count("\n") for row in rows)
    above = list(itertools.accumulate(heights, initial=count_lines(head.data[: head.start])))
    return [above[number] for number in chosen]


def _count_titles(file: str, rows: Rows, lines_above: Sequence[int], options: ReadOptions) -> int:
    """Count the rows above the header. Raises if the header may be either of two rows."""
    width = Counter(len(row) for row in reversed(rows)).most_common(1)[0][0]
    filled = [sum(bool(field.strip()) for field in row) for row in rows[:MOST_TITLES]]

    def is_title(number: int) -> bool:
        is_prose = len(rows[number]) > 1 and all(field.startswith(" ") for field in rows[number][1:])
        return len(rows[number]) < width or filled[number] <= (width // 2 if width > 2 else 0) or is_prose

    titles = next((number for number in range(len(filled)) if not is_title(number)), 0)
    header = [name.strip() for name in rows[titles]]
    rest = rows[titles + 1 :]
    words_above_numbers = _count_words_above_numbers(header, rest, options)
    if titles and is_header(header, rest, options) is not False:
        has_signs = _is_named(header, options) or words_above_numbers or max(filled[:titles]) == 1
        if has_signs:
            return titles

    # A title can be as wide as the table, and then looks just like a header with a row of units below it.
    for number in range(titles + 1, min(len(rows) - 1, MOST_TITLES)):
        row = [name.strip() for name in rows[number]]
        if any(map(NUMBER.fullmatch, row)) or row == header:
            break
        if _is_named(row, options) and not _is_named(header, options):
            return number
        signs = _count_words_above_numbers(row, rows[number + 1 :], options)
        if _looks_like_names(row):
            signs += 1 if any(map(_is_column_word, header)) or min(map(len, row)) < 2 else 2
        if signs > 1:
            raise ambiguous(
                f"{file} has two lines that may be its header: {abbreviate(header, 4)}; and {abbreviate(row, 4)}.",
                f"`skip_rows` to {lines_above[number]} if the second is the header",
                f"`skip_rows` to {lines_above[number] + 1} and `names` to the columns if the first is",
                f"`skip_rows` to {lines_above[titles]} if the second is data",
            )
    return 0


def _looks_like_names(row: Sequence[str]) -> bool:
    """Tell whether a row has several fields, which are all usual names of columns."""
    return len(row) > 1 and all(map(_is_column_word, row))


def _is_column_word(text: str) -> bool:
    """Tell whether the last word of some text is a usual name of a column."""
    return bool(_COLUMN_WORDS.fullmatch(re.split("[_ ]", text.lower())[-1]))


def _is_named(row: Sequence[str], options: ReadOptions) -> bool:
    """Tell whether a row mostly repeats `names`, or has a column that another option names."""
    if options.names:
        return len(set(map(folded, row)) & set(map(folded, options.names))) * 2 > len(row)
    return not set(map(folded, row)).isdisjoint(map(folded, options.dtypes))


def _count_words_above_numbers(first: Sequence[str], rest: Rows, options: ReadOptions) -> int:
    """Count the columns that have a word in the first row and only numbers below it, which is a sign of a header."""
    count = 0
    for column, value in enumerate(first):
        is_hex = options.names and column < len(options.names) and options.dtypes.get(options.names[column]) == "hex"
        if _present_values([first], column, options) and not NUMBER.fullmatch(value) and not is_hex:
            below = _present_values(rest, column, options)
            count += bool(below) and all(map(NUMBER.fullmatch, below))
    return count


def is_header(first: Sequence[str], rest: Rows, options: ReadOptions) -> bool | None:
    """Tell a header from a row of data, or give None if nothing shows which it is."""
    if _is_named(first, options):
        return True
    is_empty = not any(_present_values([first], column, options) for column in range(len(first)))
    if len(first) > 1 and (is_empty or (first[0] and first[2:] and not any(first[1:]))):
        return False
    rest = [row for row in rest if [field.strip() for field in row] != list(first)]
    if numbers := [field for field in first if NUMBER.fullmatch(field)]:
        return _is_header_with_numbers(first, numbers, rest, options)
    if _count_words_above_numbers(first, rest, options) or not (rest or options.names):
        return True
    votes = sum(_vote(value, _present_values(rest, column, options)) for column, value in enumerate(first) if value)
    if options.names:  # whoever gives names mostly has no header
        return votes * 2 > len(first)
    return votes > 0 if votes else None


def _is_header_with_numbers(first: Sequence[str], numbers: list[str], rest: Rows, options: ReadOptions) -> bool | None:
    """Decide as `is_header` does, for a first row that has these `numbers` among its fields."""
    not_hex = ["" if re.fullmatch("[0-9a-f]{6,}", field) else field for field in first]  # hex may have no letter
    words = _count_words_above_numbers(not_hex, rest, options)
    start = int(numbers[0]) if numbers[0].isdecimal() else -1
    are_counting = numbers == [str(start + n) for n in range(len(numbers))]  # as pandas names columns, or as years
    are_years = are_counting and numbers[1:] and 1900 <= start < 2100 and not any(set(numbers) & {*row} for row in rest)
    columns = [_present_values(rest, column, options) for column, field in enumerate(first) if field in numbers]
    are_fractions = all(values and not any(map(str.isdecimal, values)) for values in columns)
    counts_from_zero = are_counting and start == 0 and len(numbers) > 1
    has_row_index = not first[0] and bool(rest) and rest[0][0] == "0"
    if counts_from_zero and (are_fractions or has_row_index):
        return True  # pandas has numbered the columns, and perhaps the rows
    if options.names:
        return None if words > 1 else False
    if are_years or words > 1 or words >= len(numbers) or (words and are_counting and start <= 1):
        return True
    return None if words else False


def _vote(value: str, below: Sequence[str]) -> int:
    """Give 1 if a word seems to be the name of the values below it, -1 if it seems to be one of them, and else 0."""

    def without_numbers(text: str) -> str:
        return re.sub(r"\d+", "0", text)

    def punctuation(text: str) -> set[str]:
        return set(re.findall(r"[^\w ]", text))

    if without_numbers(value) in map(without_numbers, below):
        return -1
    if _is_column_word(value) or not below:
        return 1
    has_odd_length = len(below) > 4 and len(set(map(len, below))) == 1 and len(value) != len(below[0])
    traits = has_digit, str.islower, lambda text: bool(punctuation(text)), lambda text: "_" in text
    if has_odd_length or any(all(trait(other) != trait(value) for other in below) for trait in traits):
        return 1
    is_like_an_id = punctuation(value) or (has_digit(value) and not re.fullmatch(r"\D+\d{1,3}", value))
    return -1 if is_like_an_id else 0


def _header_names(found: Sniffed, header: Sequence[str], line: int, options: ReadOptions) -> tuple[str, ...]:
    """Give the columns' names, from the header and the `names` option. Raises if the two disagree."""
    file = found.file.input.name
    if options.names is None:
        names = tuple(name or f"column_{n + 1}" for n, name in enumerate(header))
        if name := repeated(names):
            raise DataError(
                f"Line {line} of {file} has '{name}' twice. If it is a header, rename one or give `names`; "
                "if it is data, give `names` or set `header` to false."
            )
        return names
    if len(header) != len(options.names):
        raise DataError(
            f"The header of {file} has {counted(len(header), 'column')} ({abbreviate(header)}), but `names` has "
            f"{len(options.names)} ({abbreviate(options.names)}). Leave `names` out, or name every column."
        )
    given = {folded(name): name for name in options.names}
    if set(map(folded, header)) == given.keys():  # the same columns, in the file's own order
        return tuple(given[folded(name)] for name in header)
    if found.header_doubt:
        raise found.header_doubt
    if options.header == INFER:
        found.warnings.append(
            f"Line {line} of {file} ({abbreviate(header, 4)}) was taken for a header, and its columns renamed by "
            "position. Set `header` to true to confirm that, or to false if the line is data."
        )
    return options.names


def has_digit(text: str) -> bool:
    return any(map(str.isdigit, text))
