"""The user's graph, built with `>>`, `+`, `-` and `[...]`. It names columns and operators, and knows no data."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, fields, is_dataclass, replace
from typing import Any, Literal

from markupsafe import Markup

from gpu_etl.core.diagram import Box, draw
from gpu_etl.core.errors import WorkflowError
from gpu_etl.core.names import MAX_COLUMNS, abbreviate, expand

# Columns in order. Each stands alone or in a group, which an operator may treat as one.
Groups = tuple[tuple[str, ...], ...]


@dataclass(frozen=True)
class PlainFunction:
    """A function on the right of `>>`. It stands for a LambdaOp, which a Workflow puts in its place."""

    function: Callable[..., Any]


def _operator_name(op: object) -> str:
    return "LambdaOp" if isinstance(op, PlainFunction) else type(op).__name__


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    """A set of columns at some point of a workflow.

    >>> from gpu_etl import ops
    >>> (["a", "b", "c"] >> ops.Clip(min_value=0)) - "b" + "label"
    ((([a, b, c] >> Clip) - [b]) + [label])
    """

    kind: Literal["columns", "apply", "join", "pick", "drop"]
    parents: tuple["Node", ...] = ()
    groups: Groups = ()
    op: Any = None
    tags: tuple[str, ...] = field(default=(), kw_only=True)  # it also takes the columns that have any of these
    origin: str = field(default="", kw_only=True)  # the place in a workflow file, for messages

    def __rshift__(self, op: Any) -> "Node":
        """Apply an operator, an operator's class or a plain function to these columns."""
        looks_like_operator = callable(op) or hasattr(op, "transform") or hasattr(op, "outputs")
        if looks_like_operator and hasattr(type(op), "__rrshift__"):
            return type(op).__rrshift__(op, self)
        if not callable(op):
            raise WorkflowError(f"The right of >> must be an operator or a function, not {op!r:.80}.")
        return Node("apply", (self,), op=PlainFunction(op))

    def __add__(self, other: object) -> "Node":
        return join([self, as_node(other)])

    def __radd__(self, other: object) -> "Node":
        return self if other in (0, []) else join([as_node(other), self])  # so that sum() works

    def __sub__(self, other: object) -> "Node":
        if not isinstance(other, Node):
            return Node("drop", (self,), as_groups(other))
        if other.kind == "columns" and other.tags:
            return Node("drop", (self,), other.groups, tags=other.tags)
        return Node("drop", (self, other))

    def __rsub__(self, other: object) -> "Node":
        return as_node(other) - self

    def __getitem__(self, columns: object) -> "Node":
        if isinstance(columns, Node) and columns.kind == "columns":
            return Node("pick", (self,), columns.groups, tags=columns.tags)
        return Node("pick", (self,), as_groups(columns))

    @property
    def graph(self) -> "Node":
        """The node itself, since NVTabular's scripts show `node.graph`."""
        return self

    @property
    def names(self) -> list[str]:
        if self.kind != "columns" or self.tags:
            raise WorkflowError("A node's columns depend on the data. Use Workflow(node).fit(data).output_schema.")
        return [name for group in self.groups for name in group]

    @property
    def output_columns(self) -> "Node":
        return as_node(self.names)

    def _repr_html_(self) -> str:
        return str(diagram(self))

    def __repr__(self) -> str:
        named = [group[0] if len(group) == 1 else f"[{abbreviate(group)}]" for group in self.groups]
        names = abbreviate([*named, *(f"#{tag}" for tag in self.tags)])
        match self.kind:
            case "columns":
                return f"[{names}]"
            case "apply":
                return f"({self.parents[0]} >> {_operator_name(self.op)})"
            case "join":
                return f"({' + '.join(map(repr, self.parents))})"
            case "pick":
                return f"{self.parents[0]}[{names}]"
            case "drop":
                return f"({self.parents[0]} - {self.parents[1] if self.parents[1:] else f'[{names}]'})"


def ColumnSelector(names: object = (), *, tags: str | Iterable[str] | None = None) -> Node:
    """Select the columns with these names ("*" is all of them), and then those that have any of these tags.

    Left of `>>`, it chooses among the dataset's columns; in `node[...]` and `node - ...`, among the node's.

    >>> ColumnSelector(["price"], tags=["user"])
    [price, #user]
    """
    return Node("columns", groups=as_groups(names or ()), tags=tuple(map(str, _as_list(tags or ()))))


def as_groups(columns: object) -> Groups:
    """Read a name, or a list of names and inner lists, as groups. Ranges such as `C1..C26` are spelt out."""
    groups: list[tuple[str, ...]] = []
    count = 0
    for item in _as_list(columns):
        members = _as_list(item)
        if not members or not all(isinstance(member, str) for member in members):
            raise WorkflowError(f"{item!r:.80} is not a column name or a group of names. Write names as text.")
        names = expand(map(str, members))
        if isinstance(item, str):
            groups += [(name,) for name in names]
        else:
            groups.append(tuple(names))
        count += len(names)
        if count > MAX_COLUMNS:
            raise WorkflowError(f"One list names more than {MAX_COLUMNS:,} columns.")
    return tuple(groups)


def _as_list(value: object) -> list[Any]:
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str | bytes | dict) else [value]


def as_node(value: object) -> Node:
    """Turn what may stand left of `>>` into a node: a node, names, or a list of both."""
    if isinstance(value, Node):
        return value
    if isinstance(value, list | tuple) and any(isinstance(item, Node) for item in value):
        return join(item if isinstance(item, Node) else as_node([item]) for item in value)
    return Node("columns", groups=as_groups(value))


def join(nodes: Iterable[Node], origin: str = "") -> Node:
    """Put the nodes' columns side by side. Joins stay flat, so a sum of a thousand branches is not a thousand deep."""
    parents: list[Node] = []
    for node in nodes:
        parents += node.parents if node.kind == "join" else [node]
    return Node("join", tuple(parents), origin=origin)


def named_columns(output: Node) -> list[str]:
    """Give the names by which a graph takes columns from the dataset."""
    return [name for node in in_order(output) if node.kind == "columns" for group in node.groups for name in group]


def in_order(output: Node) -> list[Node]:
    """List every node, parents first. A node's index in this list is its number in a saved workflow."""
    ordered: dict[Node, None] = {}
    stack: list[tuple[Node, Iterator[Node]]] = [(output, iter(output.parents))]
    while stack:
        node, remaining_parents = stack[-1]
        unvisited = next((parent for parent in remaining_parents if parent not in ordered), None)
        if unvisited is None:
            ordered[node] = None
            stack.pop()
        else:
            stack.append((unvisited, iter(unvisited.parents)))
    return list(ordered)


def with_operators(output: Node, change: Callable[[Any], Any]) -> Node:
    """Give the graph with `change` applied to each operator. The nodes that this does not affect stay the same."""
    changed: dict[Node, Node] = {}
    for node in in_order(output):
        parents = tuple(changed[parent] for parent in node.parents)
        op = change(node.op) if node.kind == "apply" else None
        changed[node] = node if op is node.op and parents == node.parents else replace(node, parents=parents, op=op)
    return changed[output]


def diagram(output: Node) -> Markup:
    """Draw the graph as SVG."""
    numbers = {node: number for number, node in enumerate(in_order(output))}
    boxes = []
    for node in numbers:
        if node.kind == "apply":
            title = _operator_name(node.op)
            detail = _describe_options(node.op)
        elif node.kind == "join":
            title = "output" if node is output else "together"
            detail = ""
        else:
            title = "without" if node.kind == "drop" else node.kind
            names = [name for group in node.groups for name in group]
            detail = abbreviate([*names, *(f"#{tag}" for tag in node.tags)])
        parents = [numbers[parent] for parent in node.parents]
        boxes.append(Box(title, detail, parents, is_highlighted=node.kind == "apply"))
    return draw(boxes)


def _describe_options(op: object) -> str:
    """List the scalar options that differ from their defaults, and then the lists of words."""
    if not is_dataclass(op):
        return ""
    scalars = []
    word_lists = []
    for option in fields(op):
        if not option.repr:
            continue
        value = getattr(op, option.name)
        if isinstance(value, str | int | float) and value != option.default:
            scalars.append(f"{option.name}={value}")
        elif isinstance(value, tuple) and value and all(isinstance(word, str) for word in value):
            word_lists.append(f"{option.name}={' '.join(value)}")
    return ", ".join(scalars + word_lists)
