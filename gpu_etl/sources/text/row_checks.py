"""Text that parses, but not into the rows that its author meant: stray quotes, a header again, a total, a cut."""

import csv
import io
import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from gpu_etl.core.names import counted
from gpu_etl.engines.cpu.text import rows_over_several_lines
from gpu_etl.engines.text_layout import NUMBER_NULLS, Dialect
from gpu_etl.sources.text.ambiguity import ambiguous
from gpu_etl.sources.text.recoding import UNIT_SEPARATOR

TAIL_BYTES = 1 << 16
MOST_FOOTER_ROWS = 5
NUMBER = re.compile(r" *[+-]?(\d+([.,]\d*)?([eE][+-]?\d+)?|\.\d+) *")
_TOTAL = re.compile(r"\W*(grand |sub)?(totals?|sum|summe|gesamt|all|average|mean)\W*", re.IGNORECASE)
_AVERAGE = re.compile(r"\W*(average|mean)\W*", re.IGNORECASE)
_NOTE = re.compile(r"\(?\d+ rows?\b|```|(source|note|generated|exported)s?\b.* ", re.IGNORECASE)

Rows = Sequence[Sequence[str]]


def split_rows(text: str, separator: str, quote: str, most: int = -1) -> list[list[str]]:
    """Split a little text into fields, up to `most` rows that are not blank. A blank line gives an empty row."""
    if len(separator) > 1:
        text = text.replace(separator, UNIT_SEPARATOR)
        separator = UNIT_SEPARATOR
    quoting: Any = csv.QUOTE_MINIMAL if quote else csv.QUOTE_NONE
    lines = io.StringIO(re.sub("\r(?!\n)", " ", text), newline="")
    rows = []
    filled = 0
    with suppress(csv.Error):  # a field is longer than the csv module takes
        for row in csv.reader(lines, delimiter=separator, quotechar=quote or None, quoting=quoting):
            rows.append(row)
            filled += bool(row)
            if filled == most:
                break
    return rows


def find_swallowed_rows(data: Any, dialect: Dialect) -> int | None:
    """Give the offset of the first row in which a quoted field holds what look like whole rows of the table."""
    for start, stop in rows_over_several_lines(data, dialect):
        text = bytes(data[start:stop]).decode(errors="replace")
        first, *others = filter(None, split_rows(text, dialect.separator, "", 100))
        numbers = [column for column, field in enumerate(first) if NUMBER.fullmatch(field)]
        alike = [row for row in others if _is_like_a_row(row, numbers, dialect.fields)]
        # Two lines of two words each are more often an address.
        is_telling = numbers or dialect.fields > 2 or len(alike) > 2 or dialect.separator == "\t"
        if is_telling and len(alike) > len(others) * 3 // 4:
            return start
    return None


def _is_like_a_row(fields: Sequence[str], number_columns: Sequence[int], width: int) -> bool:
    """Tell whether a line has the table's width, and numbers or nulls where the table has numbers."""
    is_prose = all(field.startswith(" ") for field in fields[1:])
    if len(fields) != width or is_prose:
        return False
    return all(fields[n] in ("", *NUMBER_NULLS) or NUMBER.fullmatch(fields[n]) for n in number_columns)


def find_header_again(data: Any, header: bytes, dialect: Dialect) -> int | None:
    """Give the offset of the first row that repeats the header, as in files that were joined end to end."""
    if header not in bytes(data):
        return None
    found = re.search(rb"(?m)^(?:\xef\xbb\xbf)?%b\r?$" % re.escape(header), data)
    if found is None or (dialect.quote and bytes(data[: found.start()]).count(dialect.quote.encode()) % 2):
        return None  # if it is there, it is inside a quoted field
    return found.start()


def check_ending(file: str, tail: bytes, dialect: Dialect, columns: int) -> None:
    """Refuse a file that ends in a row cut short, or in totals and notes. `tail` is the last TAIL_BYTES of its rows."""
    text = tail.decode(errors="replace")
    is_whole = len(tail) < TAIL_BYTES
    if not is_whole:
        text = text.partition("\n")[2]  # the first line may be only part of one
    lines = text.rstrip().split("\n")
    if dialect.quote and lines[-1].count(dialect.quote) % 2:
        return
    rows = split_rows(text.rstrip(" \r\n"), dialect.separator, dialect.quote)
    filled = [number for number, row in enumerate(rows) if "".join(row).strip()]
    if len(filled) < 2:
        return
    *others, last = [rows[number] for number in filled]
    has_line_end = "\n" in text[len(text.rstrip()) :]
    if not has_line_end and len(last) < columns <= min(map(len, others)):
        footer = 1
        problem = f"has {len(last)} of {columns} fields and no line end, so the file seems to be cut short"
    elif footer := _count_footer_rows([*others, last], is_whole):
        problem = "looks like a total, or a note below the table"
    else:
        return
    skipped = len(rows) - filled[-footer]
    raise ambiguous(
        f"The last row of {file} ({lines[-1]!r:.80}) {problem}.",
        f"`skip_footer` to {skipped} to leave out the last {counted(skipped, 'line')}",
        "`skip_footer` to 0 if all are data",
    )


def _count_footer_rows(rows: Rows, is_whole: bool) -> int:
    """Count the rows at the end from the first total or note among the last few, if all of them are such."""
    for count in range(min(MOST_FOOTER_ROWS, len(rows) - 1), 0, -1):
        table = rows[:-count]
        if all(_is_note(row, table) or _is_total(row, table, is_whole) for row in rows[-count:]):
            return count
    return 0


def _is_note(last: Sequence[str], others: Rows) -> bool:
    """Tell a line of words below the table, such as psql's "(5 rows)", from a row that has only its first value."""
    if any(field.strip() for field in last[1:]) or min(map(len, others)) < 2:
        return False
    is_below_numbers = all(NUMBER.fullmatch(row[0]) for row in others) and last[0] not in NUMBER_NULLS
    return bool(_NOTE.match(last[0])) or (is_below_numbers and not NUMBER.fullmatch(last[0]))


def _is_total(last: Sequence[str], others: Rows, is_whole: bool) -> bool:
    """Tell a row that sums the others up. `is_whole` says that they are all of the file's."""
    filled = {column: field for column, field in enumerate(last) if field.strip()}
    words = [column for column, field in filled.items() if not NUMBER.fullmatch(field)]
    is_labelled = bool(words) and bool(_TOTAL.fullmatch(filled[words[0]]))
    if len(last) < 2 or not (is_labelled or (is_whole and not words and not last[0].strip())):
        return False
    above = {column: [row[column] for row in others if column < len(row) and row[column].strip()] for column in filled}
    numbers = {n: list(map(_number, above[n])) for n in filled if above[n] and all(map(NUMBER.fullmatch, above[n]))}
    sums = [(_number(filled[column]), sum(values)) for column, values in numbers.items() if column not in words]
    if not is_labelled:
        others_have_first_field = all(row[0].strip() for row in others)
        are_exact_sums = bool(sums) and all(0 < seen == total for total, seen in sums)
        return others_have_first_field and len(others) > 4 and are_exact_sums
    if filled[words[0]] in above[words[0]]:
        return False
    if words[0] in numbers or _AVERAGE.fullmatch(filled[words[0]]):
        return words[0] in numbers or _has_means(filled, numbers)
    # "Total" may also be a word or a brand. A true total is no less than the sum of the rows that we see.
    return len(words) == 1 and any(abs(total) >= 0.999 * abs(seen) > 0 for total, seen in sums)


def _has_means(fields: Mapping[int, str], numbers: Mapping[int, Sequence[float]]) -> bool:
    """Tell whether any field is within 1% of the mean of the numbers above it. Both are keyed by column."""
    means = [(fields[column], sum(values) / len(values)) for column, values in numbers.items()]
    return any(NUMBER.fullmatch(field) and math.isclose(_number(field), mean, rel_tol=0.01) for field, mean in means)


def _number(text: str) -> float:
    return float(text.replace(",", "."))
