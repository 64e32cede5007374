"""The `features:` of a workflow file, as a graph."""

from dataclasses import replace
from typing import Any

from gpu_etl.config.document import Document, Path
from gpu_etl.errors import OptionError, WorkflowError
from gpu_etl.graph import Groups, Node, as_groups, join
from gpu_etl.names import suggest
from gpu_etl.ops import AddMetadata
from gpu_etl.ops.base import Operator
from gpu_etl.ops.registry import OPERATORS, make_operator
from gpu_etl.validation import Words, as_words, refuse_unknown, validate

BRANCH_KEYS = ("name", "from", "columns", "ops", "tags", "keep")


def build_graph(document: Document, branches: Any) -> Node:
    if not isinstance(branches, list) or not branches:
        raise document.error(("features",), "features takes a list of branches, each with `columns` and `ops`.")
    named: dict[str, Node] = {}
    kept = []
    for index, branch in enumerate(branches):
        with document.at("features", index):
            if not isinstance(branch, dict):
                raise WorkflowError(
                    f"a branch is a mapping with the keys {', '.join(BRANCH_KEYS)}; got {branch!r:.80}."
                )
            refuse_unknown(branch, BRANCH_KEYS, "A branch")
            node = _branch(document, ("features", index), branch, named)
            if (name := branch.get("name")) is not None:
                if str(name) in named:
                    raise OptionError(f"two branches are named '{name}'.", ("name",))
                named[str(name)] = node
            if validate(bool, branch.get("keep", True), "keep"):
                kept.append(node)
    if not kept:
        raise document.error(("features",), "every branch has `keep: false`, so there is no output.")
    return join(kept, document.place(("features",)))


def _branch(document: Document, path: Path, branch: dict[str, Any], named: dict[str, Node]) -> Node:
    parents = validate(Words, branch.get("from") or [], "from")
    for parent in parents:
        if parent not in named:
            raise OptionError(f"no earlier branch is named '{parent}'. {suggest(parent, named)}", ("from",))
    if not parents and not branch.get("columns"):
        raise WorkflowError("a branch needs `columns`, `from` or both.")
    node = join((named[parent] for parent in parents), document.place((*path, "from")))
    if branch.get("columns"):
        with document.at(*path, "columns"):
            groups, origin = _groups(branch["columns"]), document.place((*path, "columns"))
        node = Node("pick", (node,), groups, origin=origin) if parents else Node("columns", (), groups, origin=origin)

    entries = branch.get("ops") or []
    for index, entry in enumerate(entries if isinstance(entries, list) else [entries]):
        where = (*path, "ops", index) if isinstance(entries, list) else (*path, "ops")
        node = replace(node >> _operator(document, where, entry), origin=document.place(where))
    return node >> AddMetadata(validate(Words, branch["tags"], "tags")) if branch.get("tags") else node


def _groups(columns: Any) -> Groups:
    items = columns if isinstance(columns, list) else [columns]
    return as_groups([as_words(item) if isinstance(item, list) else as_words(item)[0] for item in items])


def _operator(document: Document, path: Path, entry: Any) -> Operator:
    if isinstance(entry, str):
        entry = {entry: None}
    if not isinstance(entry, dict) or len(entry) != 1:
        stray = [key for key in entry if key not in OPERATORS] if isinstance(entry, dict) else []
        hint = f" Indent '{stray[0]}' under its operator." if stray and len(stray) < len(entry) else ""
        raise document.error(path, f"each item of ops is one operator, as `- name` or `- name: {{options}}`.{hint}")
    [(key, options)] = entry.items()
    with document.at(*path, key):
        return make_operator(key, options)
