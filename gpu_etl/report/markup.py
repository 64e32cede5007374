"""Building HTML. Plain text is always escaped on its way in, so users' names and values stay text."""

from collections.abc import Iterable, Sequence
from html import escape

from gpu_etl.core.schema import ColumnSchema, type_label

MOST_ROWS = 200


class Markup(str):
    pass


def tag(name: str, /, *children: object, **attributes: object) -> Markup:
    """An attribute `class_` is class, and `font_size` is font-size."""
    given = "".join(f' {key.strip("_").replace("_", "-")}="{escape(str(value))}"' for key, value in attributes.items())
    return Markup(f"<{name}{given}>{joined(children)}</{name}>")


def joined(parts: Iterable[object]) -> Markup:
    return Markup("".join(part if isinstance(part, Markup) else escape(str(part)) for part in parts))


def table(head: Sequence[object], rows: Iterable[Sequence[object]], **attributes: object) -> Markup:
    body = (tag("tr", *(tag("td", cell) for cell in row)) for row in rows)
    return tag("table", tag("thead", tag("tr", *(tag("th", cell) for cell in head))), tag("tbody", *body), **attributes)


def schema_table(columns: Iterable[ColumnSchema]) -> Markup:
    rows = [
        (c.name, type_label(c), ", ".join(sorted(c.tags)), "" if c.table_size is None else f"{c.table_size:,}")
        for c in columns
    ]
    rest = [(f"and {len(rows) - MOST_ROWS:,} more", "", "", "")] if rows[MOST_ROWS:] else []
    return table(("column", "type", "tags", "table size"), rows[:MOST_ROWS] + rest)
