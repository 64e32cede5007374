"""A graph as JSON, and back. Its operators' tables go beside it, and their code by import path or by name alone."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from gpu_etl.core.errors import WorkflowError
from gpu_etl.core.names import suggest
from gpu_etl.core.schema import schema_from_json, schema_to_json
from gpu_etl.engines import host_engine
from gpu_etl.engines.steps import Cast
from gpu_etl.ops.base import Operator, Parent
from gpu_etl.ops.code import import_path, imported, source_digest
from gpu_etl.ops.graph import Node, in_order
from gpu_etl.ops.registry import OPERATORS, key_of, operator_named
from gpu_etl.plan.binding import Plan
from gpu_etl.plan.trials import Trial, Types
from gpu_etl.saved.data import put_together, taken_apart
from gpu_etl.sources.whole import schema_of_frame
from gpu_etl.stats.table import Table, held_table

# A mapping with one of these keys stands for an option that is no JSON value.
_PARENT, _TABLE, _CODE, _DATA, _PLAIN = "$parent", "$table", "$code", "$data", "$plain"
_OUR_OWN = "gpu_etl.nvtabular.custom:Adapted", "gpu_etl.nvtabular.workflow:Named"  # these take no trust


class GraphWriter:
    """With `for_identity`, the document also says what its tables and its code hold."""

    def __init__(self, graph: Node, plan: Plan | None, types: Types, for_identity: bool = False) -> None:
        self._plan, self._for_identity = plan, for_identity
        self.tables: list[Table] = []
        self.unsaved: list[str] = []  # the names of the code that cannot be imported elsewhere
        self._names: dict[int, str] = {}
        self._numbers = {node: number for number, node in enumerate(in_order(graph))}
        self.nodes = [self._node(node, types.get(number)) for node, number in self._numbers.items()]

    def _node(self, node: Node, trials: Mapping[str, Trial] | None) -> dict[str, Any]:
        document: dict[str, Any] = {"kind": node.kind, "parents": [self._numbers[parent] for parent in node.parents]}
        if node.kind == "apply":
            document |= self._operator(node)
        elif node.kind != "join":
            document["columns"] = [group[0] if len(group) == 1 else list(group) for group in node.groups]
        if node.tags:
            document["tags"] = list(node.tags)
        if trials:
            document["types"] = {n: {"given": t.given, "found": schema_to_json(t.found)} for n, t in trials.items()}
        return document

    def _operator(self, node: Node) -> dict[str, Any]:
        columns = list(self._plan.columns(node.parents[0])) if self._plan else _named(node.parents[0])
        op = node.op.savable(columns) if self._plan else node.op
        label = getattr(op, "label", None)
        name = str(label) if label else next(iter(columns), "function")
        is_built_in = type(op) in OPERATORS.values()
        options = {}
        for option in fields(op):
            value = getattr(op, option.name)
            is_default = is_built_in and type(value) is type(option.default) and value == option.default
            # A job's id leaves out defaults, so that it stays the same when an operator gains an option.
            if not (self._for_identity and is_default):
                options[option.name] = self._value(value, name, bool(label))
        kind = key_of(type(op)) if is_built_in else self._value(type(op), name, False)
        return {"op": kind, "options": options}

    def _value(self, value: Any, name: str, is_labelled: bool) -> Any:
        if type(value).__module__ == "numpy" and getattr(value, "shape", None) == ():
            value = value.item()
        if isinstance(value, Parent):
            return {_PARENT: value.number}
        if isinstance(value, Table):
            self.tables.append(value)
            schema = schema_of_frame(frame := value.whole())
            rows = host_engine().digest(frame, schema).to_json() if self._for_identity else {}
            return {_TABLE: len(self.tables) - 1, "schema": schema_to_json(schema), **rows}
        if isinstance(value, dict) and all(isinstance(key, str) for key in value):
            inner = {key: self._value(item, name, is_labelled) for key, item in value.items()}
            return {_PLAIN: inner} if any(key.startswith("$") for key in value) else inner
        if isinstance(value, list | tuple):
            return [self._value(item, name, is_labelled) for item in value]
        if found := taken_apart(value):
            return {_DATA: found[0], "parts": self._value(found[1], name, is_labelled)}
        if value is None or isinstance(value, str | int) or (isinstance(value, float) and abs(value) < float("inf")):
            return value
        if not callable(value):
            raise WorkflowError(
                f"The operator on {name} holds a {type(value).__name__}, which cannot be saved without a pickle. Keep "
                "its options and what it learns as numbers, text, lists, sets, dicts, NumPy arrays or pandas series."
            )
        return self._code(value, name, is_labelled)

    def _code(self, code: Any, name: str, is_labelled: bool) -> dict[str, Any]:
        own, path = getattr(code, "__name__", ""), import_path(code)
        if id(code) not in self._names:
            base = own if own.isidentifier() and not is_labelled else name
            taken = self._names.values()
            free = (f"{base}_{n}" if n > 1 else base for n in range(1, len(taken) + 2))
            self._names[id(code)] = next(candidate for candidate in free if candidate not in taken)
            if path is None or path.startswith("__main__:"):
                self.unsaved.append(self._names[id(code)])
        source = {"source": source_digest(code)} if self._for_identity else {}
        return {_CODE: self._names[id(code)], "import": path, **source}


def _named(node: Node) -> list[str]:
    return [name for part in in_order(node) for group in part.groups for name in group]


@dataclass(frozen=True)
class GraphReader:
    table: Callable[[int], Table]
    functions: Mapping[str, Any] = field(default_factory=dict)
    trust_code: bool = False

    def graph(self, documents: list[dict[str, Any]]) -> tuple[Node, Types]:
        self._check_functions(code_in(documents))
        nodes: list[Node] = []
        for node in documents:
            nodes.append(bare_node(node, nodes, self._operator(node) if node["kind"] == "apply" else None))
        types = {
            number: {n: Trial(t["given"], list(schema_from_json(t["found"]))) for n, t in node["types"].items()}
            for number, node in enumerate(documents)
            if "types" in node
        }
        return nodes[-1], types

    def _check_functions(self, paths: Mapping[str, str | None]) -> None:
        for name in self.functions.keys() - paths.keys():
            raise WorkflowError(f"The saved workflow has no function named '{name}'. {suggest(str(name), paths)}")
        if lacking := [name for name, path in paths.items() if path is None and name not in self.functions]:
            raise WorkflowError(
                f"The workflow was saved without the code of {', '.join(lacking)}, which has no import path. "
                f"Its fit is whole: load it in Python with {functions_argument(lacking)}."
            )

    def _operator(self, node: Mapping[str, Any]) -> Operator:
        if isinstance(named := node["op"], str):
            kind = operator_named(named)
        else:
            kind = imported(named["import"], True) if named["import"] in _OUR_OWN else self._value(named)
        if not (isinstance(kind, type) and issubclass(kind, Operator)):
            raise WorkflowError(f"{node['op'][_CODE]} must be the operator's class, not {kind!r:.80}.")
        return kind.from_mapping(self._value(node["options"]), kind.__name__)

    def _value(self, value: Any) -> Any:
        if isinstance(value, list):
            return list(map(self._value, value))
        if not isinstance(value, dict):
            return value
        if _PARENT in value:
            return Parent(value[_PARENT])
        if _DATA in value:
            return put_together(value[_DATA], self._value(value["parts"]))
        if _CODE in value:
            name = value[_CODE]
            return self.functions[name] if name in self.functions else imported(value["import"], self.trust_code)
        if _TABLE in value:  # Parquet has no unit of seconds
            frame, schema = self.table(value[_TABLE]).whole(), schema_from_json(value["schema"])
            stored, cast = schema_of_frame(frame), host_engine().apply_steps
            return held_table({c.name: cast(frame[c.name], stored[c.name].dtype, [Cast(c.dtype)])[0] for c in schema})
        return {key: self._value(item) for key, item in value.get(_PLAIN, value).items()}


def functions_argument(names: list[str]) -> str:
    return "functions={" + ", ".join(f"{json.dumps(name)}: ..." for name in names) + "}"


def code_in(value: Any) -> dict[str, str | None]:
    """The import path of each function or class that some of the document names."""
    if isinstance(value, dict) and _CODE in value:
        return {value[_CODE]: value["import"]}
    inner = value.get(_PLAIN, value).values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return {name: path for item in inner for name, path in code_in(item).items()}


def bare_node(node: Mapping[str, Any], earlier: list[Node], op: Any) -> Node:
    groups = tuple((group,) if isinstance(group, str) else tuple(group) for group in node.get("columns", ()))
    parents = tuple(earlier[parent] for parent in node["parents"])
    return Node(node["kind"], parents, groups, op, tags=tuple(node.get("tags", ())))


def outline(documents: list[dict[str, Any]]) -> str:
    """The graph in a line. It imports nothing."""
    nodes: list[Node] = []
    for node in documents:
        op = node.get("op")
        name = op and (operator_named(op).__name__ if isinstance(op, str) else op[_CODE])
        nodes.append(bare_node(node, nodes, name and type(name, (), {})()))
    return repr(nodes[-1])
