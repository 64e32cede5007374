"""A graph as JSON, and back. Its operators' tables go beside it, and their code by import path or by name alone."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any

from gpu_etl.core.errors import WorkflowError
from gpu_etl.core.names import suggest
from gpu_etl.core.schema import schema_from_json, schema_to_json
from gpu_etl.ops.base import Operator, Parent
from gpu_etl.ops.code import import_path, imported, source_digest
from gpu_etl.ops.graph import Node, in_order
from gpu_etl.ops.join import JoinExternal
from gpu_etl.ops.registry import OPERATORS, key_of, operator_named
from gpu_etl.plan.binding import Plan
from gpu_etl.plan.trials import Trial, Types
from gpu_etl.saved.data import decode_data, encode_data
from gpu_etl.sources.whole import schema_of_frame, table_digest
from gpu_etl.stats.table import Table, held_table
from gpu_etl.storage.table_file import with_dtypes

# A mapping with one of these keys stands for an option that is no JSON value.
_PARENT = "$parent"
_TABLE = "$table"
_CODE = "$code"
_DATA = "$data"
_PLAIN = "$plain"  # a user's own mapping that has keys like these
_OUR_OWN = "gpu_etl.nvtabular.custom:Adapted", "gpu_etl.nvtabular.workflow:Named"  # these take no trust


class GraphWriter:
    """Turns a graph into the JSON `nodes`, and lists the `tables` that have to be saved beside them.

    With `for_identity`, the nodes are for a job's id, so they also say what their tables and their code hold.
    """

    def __init__(self, graph: Node, plan: Plan | None, types: Types, for_identity: bool = False) -> None:
        self._plan = plan
        self._for_identity = for_identity
        self.tables: list[Table] = []
        self.unsaved: list[str] = []  # the names of the code that cannot be imported elsewhere
        self._names: dict[int, str] = {}  # of each function or class, by its id()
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
            document["types"] = {
                name: {"given": trial.given, "found": schema_to_json(trial.found)} for name, trial in trials.items()
            }
        return document

    def _operator(self, node: Node) -> dict[str, Any]:
        """Write an operator's key and options. Its label, or else its first column, names any code that has no name."""
        columns = list(self._plan.columns(node.parents[0])) if self._plan else _names_in(node.parents[0])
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
        """Write an option's value as JSON, with a marked mapping for whatever JSON cannot hold."""
        if type(value).__module__ == "numpy" and getattr(value, "shape", None) == ():
            value = value.item()
        if isinstance(value, Parent):
            return {_PARENT: value.number}
        if isinstance(value, Table):
            return self._table(value)
        if isinstance(value, dict) and all(isinstance(key, str) for key in value):
            inner = {key: self._value(item, name, is_labelled) for key, item in value.items()}
            return {_PLAIN: inner} if any(key.startswith("$") for key in value) else inner
        if isinstance(value, list | tuple):
            return [self._value(item, name, is_labelled) for item in value]
        if encoded := encode_data(value):
            return {_DATA: encoded.kind, "parts": self._value(encoded.parts, name, is_labelled)}
        if value is None or isinstance(value, str | int) or (isinstance(value, float) and abs(value) < float("inf")):
            return value
        if not callable(value):
            raise WorkflowError(
                f"The operator on {name} holds a {type(value).__name__}, which cannot be saved without a pickle. Keep "
                "its options and what it learns as numbers, text, lists, sets, dicts, NumPy arrays or pandas series."
            )
        return self._code(value, name, is_labelled)

    def _table(self, table: Table) -> dict[str, Any]:
        """List a table for saving, and refer to it by its number."""
        self.tables.append(table)
        schema = schema_of_frame(next(table.frames()))
        reference = {_TABLE: len(self.tables) - 1, "schema": schema_to_json(schema)}
        if self._for_identity:
            reference |= table_digest(table).to_json()
        return reference

    def _code(self, code: Any, name: str, is_labelled: bool) -> dict[str, Any]:
        """Refer to a function or class by its import path, and by a name that `functions=` can give it under."""
        path = import_path(code)
        if id(code) not in self._names:
            own_name = getattr(code, "__name__", "")
            has_usable_name = own_name.isidentifier() and not is_labelled
            self._names[id(code)] = self._unused_name(own_name if has_usable_name else name)
            if path is None or path.startswith("__main__:"):
                self.unsaved.append(self._names[id(code)])
        reference = {_CODE: self._names[id(code)], "import": path}
        if self._for_identity:
            reference["source"] = source_digest(code)
        return reference

    def _unused_name(self, base: str) -> str:
        """Give the first of `base`, `base_2` and so on that no other code has."""
        name = base
        number = 1
        while name in self._names.values():
            number += 1
            name = f"{base}_{number}"
        return name


def _names_in(node: Node) -> list[str]:
    """List every column that a graph names."""
    return [name for part in in_order(node) for group in part.groups for name in group]


@dataclass(frozen=True)
class GraphReader:
    """Rebuilds a graph from its saved nodes. `table` reads a saved table by its number."""

    table: Callable[[int], Table]
    functions: Mapping[str, Any] = field(default_factory=dict)
    trust_code: bool = False
    leaves_tables_in_files: bool = False

    def graph(self, documents: list[dict[str, Any]]) -> tuple[Node, Types]:
        """Give the output node, and the types that users' functions were found to give."""
        self._check_functions(code_in(documents))
        nodes: list[Node] = []
        types: Types = {}
        for number, document in enumerate(documents):
            op = self._operator(document) if document["kind"] == "apply" else None
            nodes.append(_build_node(document, nodes, op))
            if "types" in document:
                types[number] = {
                    name: Trial(trial["given"], list(schema_from_json(trial["found"])))
                    for name, trial in document["types"].items()
                }
        return nodes[-1], types

    def _check_functions(self, paths: Mapping[str, str | None]) -> None:
        """Refuse a given function that the workflow does not use, and one that it needs and cannot import."""
        for name in self.functions.keys() - paths.keys():
            raise WorkflowError(f"The saved workflow has no function named '{name}'. {suggest(str(name), paths)}")
        if lacking := [name for name, path in paths.items() if path is None and name not in self.functions]:
            raise WorkflowError(
                f"The workflow was saved without the code of {', '.join(lacking)}, which has no import path. "
                f"Its fit is whole: load it in Python with {functions_argument(lacking)}."
            )

    def _operator(self, node: Mapping[str, Any]) -> Operator:
        """Rebuild a node's operator, which is saved under its key, or as code if it is not built in."""
        saved = node["op"]
        if isinstance(saved, str):
            kind = operator_named(saved)
        elif saved["import"] in _OUR_OWN:
            kind = imported(saved["import"], is_trusted=True)
        else:
            kind = self._value(saved)
        if not (isinstance(kind, type) and issubclass(kind, Operator)):
            raise WorkflowError(f"{node['op'][_CODE]} must be the operator's class, not {kind!r:.80}.")
        reader = replace(self, leaves_tables_in_files=issubclass(kind, JoinExternal))  # it takes a table of any size
        return kind.from_mapping(reader._value(node["options"]), kind.__name__)

    def _value(self, value: Any) -> Any:
        """Rebuild an option's value from its JSON."""
        if isinstance(value, list):
            return list(map(self._value, value))
        if not isinstance(value, dict):
            return value
        if _PARENT in value:
            return Parent(value[_PARENT])
        if _DATA in value:
            return decode_data(value[_DATA], self._value(value["parts"]))
        if _CODE in value:
            name = value[_CODE]
            return self.functions[name] if name in self.functions else imported(value["import"], self.trust_code)
        if _TABLE in value:
            return self._read_table(value)
        return {key: self._value(item) for key, item in value.get(_PLAIN, value).items()}

    def _read_table(self, reference: Mapping[str, Any]) -> Table:
        """Open a table, with the types that it had when it was saved."""
        dtypes = {column.name: column.dtype for column in schema_from_json(reference["schema"])}
        table = with_dtypes(self.table(reference[_TABLE]), dtypes)
        return table if self.leaves_tables_in_files else held_table(table.whole())


def functions_argument(names: list[str]) -> str:
    """Spell the argument of `Workflow.load` that would supply these functions, for a message."""
    return "functions={" + ", ".join(f"{json.dumps(name)}: ..." for name in names) + "}"


def code_in(value: Any) -> dict[str, str | None]:
    """Find each function or class that a part of the document names, with its import path."""
    if isinstance(value, dict):
        if _CODE in value:
            return {value[_CODE]: value["import"]}
        value = list(value.get(_PLAIN, value).values())
    found: dict[str, str | None] = {}
    if isinstance(value, list):
        for item in value:
            found |= code_in(item)
    return found


def _build_node(node: Mapping[str, Any], earlier: list[Node], op: Any) -> Node:
    """Build a saved node, with the operator `op`. Its parents are among `earlier`, by their numbers."""
    groups = tuple((group,) if isinstance(group, str) else tuple(group) for group in node.get("columns", ()))
    parents = tuple(earlier[parent] for parent in node["parents"])
    return Node(node["kind"], parents, groups, op, tags=tuple(node.get("tags", ())))


def outline(documents: list[dict[str, Any]]) -> str:
    """Describe a saved graph in one line, without importing any of its code."""
    nodes: list[Node] = []
    for node in documents:
        stand_in = None
        if saved := node.get("op"):
            name = operator_named(saved).__name__ if isinstance(saved, str) else saved[_CODE]
            stand_in = type(name, (), {})()  # a node shows only the name of its operator's class
        nodes.append(_build_node(node, nodes, stand_in))
    return repr(nodes[-1])
