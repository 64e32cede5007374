"""Drawing a graph of labelled boxes as SVG, from left to right."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from markupsafe import Markup

from gpu_etl.core.markup import tag

BOX_WIDTH = 168
BOX_HEIGHT = 44
COLUMN_WIDTH = 200
ROW_HEIGHT = 58
MAX_TITLE_LENGTH = 21
MAX_DETAIL_LENGTH = 26
MAX_ROWS = 30
_LINE_COLOUR = "#8a94a3"


@dataclass(frozen=True)
class Box:
    """One node of the picture."""

    title: str
    detail: str
    parents: Sequence[int]  # their indices among the boxes
    is_highlighted: bool


class _Cell(NamedTuple):
    column: int
    row: int

    @property
    def left(self) -> int:
        return 1 + COLUMN_WIDTH * self.column

    @property
    def top(self) -> int:
        return 1 + ROW_HEIGHT * self.row


def draw(boxes: Sequence[Box]) -> Markup:
    """Draw boxes, which are listed parents first, with a line from each parent. Rows beyond MAX_ROWS are counted."""
    cells = _lay_out(boxes)
    shown = {index: cell for index, cell in enumerate(cells) if cell.row < MAX_ROWS}
    lines = []
    shapes = []
    for index, cell in shown.items():
        box = boxes[index]
        lines += [_draw_line(shown[parent], cell) for parent in box.parents if parent in shown]
        shapes.append(_draw_box(box, cell))
    picture = tag(
        "svg",
        *lines,
        *shapes,
        role="img",
        aria_label="The workflow's graph",
        width=max(cell.left for cell in shown.values()) + BOX_WIDTH + 1,
        height=max(cell.top for cell in shown.values()) + BOX_HEIGHT + 1,
        font_family="sans-serif",
        font_size=13,
    )
    parts = [picture]
    hidden_rows = max(cell.row for cell in cells) + 1 - MAX_ROWS
    if hidden_rows > 0:
        parts.append(tag("p", f"and {hidden_rows:,} more branches"))
    return tag("div", *parts, style="overflow-x:auto")


def _lay_out(boxes: Sequence[Box]) -> list[_Cell]:
    """Put each box one column beyond its furthest parent, in its first parent's row if that is free."""
    cells: list[_Cell] = []
    last_column_of_row: dict[int, int] = {}
    for box in boxes:
        parents = [cells[parent] for parent in box.parents]
        column = max((parent.column + 1 for parent in parents), default=0)
        is_free = parents and last_column_of_row[parents[0].row] < column
        row = parents[0].row if is_free else len(last_column_of_row)
        last_column_of_row[row] = column
        cells.append(_Cell(column, row))
    return cells


def _draw_line(parent: _Cell, child: _Cell) -> Markup:
    """Draw a line that runs straight from the parent, and bends in the gap before the child."""
    start = parent.top + BOX_HEIGHT // 2
    end = child.top + BOX_HEIGHT // 2
    bend = child.left - (COLUMN_WIDTH - BOX_WIDTH)
    straight = f"M{parent.left + BOX_WIDTH} {start}H{bend}"
    curve = f"C{bend + 16} {start} {child.left - 16} {end} {child.left} {end}"
    return tag("path", d=straight + curve, fill="none", stroke=_LINE_COLOUR)


def _draw_box(box: Box, cell: _Cell) -> Markup:
    fill = "#e3edfb" if box.is_highlighted else "#f3f4f6"
    text_left = cell.left + 9
    title_baseline = cell.top + (18 if box.detail else 27)
    title = _shorten(box.title, MAX_TITLE_LENGTH)
    detail = _shorten(box.detail, MAX_DETAIL_LENGTH)
    return tag(
        "g",
        tag("title", f"{box.title} {box.detail}".strip()),
        tag("rect", x=cell.left, y=cell.top, width=BOX_WIDTH, height=BOX_HEIGHT, rx=6, fill=fill, stroke=_LINE_COLOUR),
        tag("text", title, x=text_left, y=title_baseline, font_weight=600, fill="#1b2330"),
        tag("text", detail, x=text_left, y=cell.top + 35, font_size=11, fill="#4b5565"),
    )


def _shorten(text: str, max_length: int) -> str:
    return text if len(text) <= max_length else text[: max_length - 1] + "…"
