"""A workflow's graph as SVG, from left to right."""

from dataclasses import fields, is_dataclass

from gpu_etl.core.names import abbreviate
from gpu_etl.ops.graph import Node, in_order
from gpu_etl.report.markup import Markup, tag

WIDTH, HEIGHT, ACROSS, DOWN = 168, 44, 200, 58
LETTERS = 26
MOST_ROWS = 30


def _options(op: object) -> str:
    own = [(field, getattr(op, field.name)) for field in fields(op) if field.repr] if is_dataclass(op) else []
    given = {
        field.name: value for field, value in own if isinstance(value, str | int | float) and value != field.default
    }
    given |= {
        field.name: " ".join(value)
        for field, value in own
        if isinstance(value, tuple) and value and all(isinstance(word, str) for word in value)
    }
    return ", ".join(f"{name}={value}" for name, value in given.items())


def _label(node: Node) -> tuple[str, str]:
    if node.kind == "apply":
        return type(node.op).__name__, _options(node.op)
    names = abbreviate([*(name for group in node.groups for name in group), *(f"#{name}" for name in node.tags)])
    return {"columns": "columns", "pick": "pick", "drop": "without", "join": "together"}[node.kind], names


def _cut(text: str, most: int) -> str:
    return text if len(text) <= most else text[: most - 1] + "…"


def diagram(graph: Node) -> Markup:
    """Each node lies one step beyond its furthest parent, in its first parent's row if that is free."""
    places, ends = dict[Node, tuple[int, int]](), list[int]()
    for node in in_order(graph):
        column = max((places[parent][0] + 1 for parent in node.parents), default=0)
        row = places[node.parents[0]][1] if node.parents else len(ends)
        if row == len(ends) or ends[row] >= column:
            row, ends = len(ends), [*ends, column]
        places[node], ends[row] = (column, row), column
    at = {node: (1 + ACROSS * column, 1 + DOWN * row) for node, (column, row) in places.items() if row < MOST_ROWS}
    lines, boxes = [], []
    for node, (x, y) in at.items():
        for left, top in (at[parent] for parent in node.parents if parent in at):
            start, end, bend = top + HEIGHT // 2, y + HEIGHT // 2, x - (ACROSS - WIDTH)
            path = f"M{left + WIDTH} {start}H{bend}C{bend + 16} {start} {x - 16} {end} {x} {end}"
            lines.append(tag("path", d=path, fill="none", stroke="#8a94a3"))
        title, detail = ("output", "") if node is graph and node.kind == "join" else _label(node)
        fill = "#e3edfb" if node.kind == "apply" else "#f3f4f6"
        boxes.append(
            tag(
                "g",
                tag("title", f"{title} {detail}".strip()),
                tag("rect", x=x, y=y, width=WIDTH, height=HEIGHT, rx=6, fill=fill, stroke="#8a94a3"),
                tag(
                    "text",
                    _cut(title, LETTERS - 5),
                    x=x + 9,
                    y=y + (18 if detail else 27),
                    font_weight=600,
                    fill="#1b2330",
                ),
                tag("text", _cut(detail, LETTERS), x=x + 9, y=y + 35, font_size=11, fill="#4b5565"),
            )
        )
    width, height = max(x for x, _ in at.values()) + WIDTH + 1, max(y for _, y in at.values()) + HEIGHT + 1
    size = {"width": width, "height": height, "font_family": "sans-serif", "font_size": 13}
    rest = [tag("p", f"and {len(ends) - MOST_ROWS:,} more branches")] if ends[MOST_ROWS:] else []
    picture = tag("svg", *lines, *boxes, role="img", aria_label="The workflow's graph", **size)
    return tag("div", picture, *rest, style="overflow-x:auto")
