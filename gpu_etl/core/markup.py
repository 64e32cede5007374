"""Building HTML. Anything but `Markup` is escaped on its way in, so users' names and values stay text."""

from collections.abc import Iterable, Sequence

from markupsafe import Markup, escape


def tag(name: str, /, *children: object, **attributes: object) -> Markup:
    """Build an element. The attribute `class_` is written as class, and `font_size` as font-size.

    >>> tag("p", "a < b", class_="quiet")
    Markup('<p class="quiet">a &lt; b</p>')
    """
    written = ""
    for key, value in attributes.items():
        attribute = key.strip("_").replace("_", "-")
        written += f' {attribute}="{escape(str(value))}"'
    return Markup(f"<{name}{written}>{concatenate(children)}</{name}>")


def concatenate(parts: Iterable[object]) -> Markup:
    """Put elements and text one after another."""
    return Markup().join(map(escape, parts))


def table(head: Sequence[object], rows: Iterable[Sequence[object]], **attributes: object) -> Markup:
    """Build a table with one row of headings."""
    headings = tag("tr", *(tag("th", cell) for cell in head))
    body = [tag("tr", *(tag("td", cell) for cell in row)) for row in rows]
    return tag("table", tag("thead", headings), tag("tbody", *body), **attributes)
