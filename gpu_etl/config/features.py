"""The `features:` of a workflow file, as a graph."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from gpu_etl.config.document import Document, Path
from gpu_etl.core.errors import OptionError, WorkflowError
from gpu_etl.core.names import suggest
from gpu_etl.core.validation import Words, as_words, refuse_unknown, validate
from gpu_etl.ops import AddMetadata, Dropna, Filter, JoinExternal
from gpu_etl.ops.base import Operator
from gpu_etl.ops.code import imported
from gpu_etl.ops.graph import Groups, Node, as_groups, in_order, join
from gpu_etl.ops.registry import OPERATORS, operator_named, option_mapping
from gpu_etl.sources.whole import is_path
from gpu_etl.storage.location import Location

_IMPORT_PATH = re.compile(r"[\w.]+:[\w.]+")
BRANCH_KEYS = ("name", "from", "columns", "tagged", "ops", "tags", "keep")


@dataclass(frozen=True)
class Surroundings:
    """What a workflow file's operators may reach for."""

    resolve: Callable[[str], Location]
    trust_code: bool


def build_graph(document: Document, branches: Any, around: Surroundings) -> Node:
    """Build the graph of a file's branches. Its output is that of all the branches that are kept."""
    if not isinstance(branches, list) or not branches:
        raise document.error(("features",), "features takes a list of branches, each with `columns` and `ops`.")
    named: dict[str, Node] = {}
    kept: list[Node] = []
    unkept: list[Node] = []
    for index, branch in enumerate(branches):
        with document.at("features", index):
            if not isinstance(branch, dict):
                raise WorkflowError(
                    f"a branch is a mapping with the keys {', '.join(BRANCH_KEYS)}; got {branch!r:.80}."
                )
            refuse_unknown(branch, BRANCH_KEYS, "A branch")
            node = _build_branch(document, ("features", index), branch, named, around)
            name = branch.get("name")
            if name is not None:
                if str(name) in named:
                    raise OptionError(f"two branches are named '{name}'.", ("name",))
                named[str(name)] = node
            if validate(bool, branch.get("keep", True), "keep"):
                kept.append(node)
            else:
                unkept.append(node)
    if not kept:
        raise document.error(("features",), "every branch has `keep: false`, so there is no output.")
    # A branch that is there only for its filter gives no column, and still decides the rows.
    used = {part for node in kept for part in in_order(node)}
    for node in unkept:
        if any(isinstance(part.op, Filter | Dropna | JoinExternal) and part not in used for part in in_order(node)):
            kept.append(Node("drop", (node, node)))
    return join(kept, document.place(("features",)))


def _build_branch(
    document: Document, path: Path, branch: dict[str, Any], named: dict[str, Node], around: Surroundings
) -> Node:
    """Build one branch: its columns, then its operators, and then its tags."""
    node = _select_columns(document, path, branch, named)
    entries = branch.get("ops") or []
    if isinstance(entries, list):
        by_path: dict[Path, Any] = {(*path, "ops", index): entry for index, entry in enumerate(entries)}
    else:
        by_path = {(*path, "ops"): entries}
    for where, entry in by_path.items():
        node = replace(node >> _build_operator(document, where, entry, around), origin=document.place(where))
    if branch.get("tags"):
        node = node >> AddMetadata(validate(Words, branch["tags"], "tags"))
    return node


def _select_columns(document: Document, path: Path, branch: dict[str, Any], named: dict[str, Node]) -> Node:
    """Make the node that a branch starts from: columns of the dataset, or of the branches named in `from`."""
    parents = validate(Words, branch.get("from") or [], "from")
    for parent in parents:
        if parent not in named:
            raise OptionError(f"no earlier branch is named '{parent}'. {suggest(parent, named)}", ("from",))
    tags = validate(Words, branch.get("tagged") or [], "tagged")
    is_selective = branch.get("columns") or tags
    if not parents and not is_selective:
        raise WorkflowError("a branch needs `columns`, `tagged` or `from`.")
    earlier = join((named[parent] for parent in parents), document.place((*path, "from")))
    if not is_selective:
        return earlier
    with document.at(*path, "columns"):
        groups = _parse_groups(branch.get("columns") or [])
    origin = document.place((*path, "columns"))
    if parents:
        return Node("pick", (earlier,), groups, tags=tags, origin=origin)
    return Node("columns", (), groups, tags=tags, origin=origin)


def _parse_groups(columns: Any) -> Groups:
    items = columns if isinstance(columns, list) else [columns]
    return as_groups([as_words(item) if isinstance(item, list) else as_words(item)[0] for item in items])


def _build_operator(document: Document, path: Path, entry: Any, around: Surroundings) -> Operator:
    """Build the operator of one item of `ops`."""
    if isinstance(entry, str):
        entry = {entry: None}
    if not isinstance(entry, dict) or len(entry) != 1:
        stray = [key for key in entry if key not in OPERATORS] if isinstance(entry, dict) else []
        hint = f" Indent '{stray[0]}' under its operator." if stray and len(stray) < len(entry) else ""
        raise document.error(path, f"each item of ops is one operator, as `- name` or `- name: {{options}}`.{hint}")
    [(key, options)] = entry.items()
    with document.at(*path, key):
        kind = imported(key, around.trust_code) if ":" in key else operator_named(key)
        if not (isinstance(kind, type) and issubclass(kind, Operator)):
            raise WorkflowError(f"{key} is not an operator. For a function, write `- lambda_op: {key}`.")
        options = option_mapping(kind, options)
        if isinstance(options, dict):
            options = {name: _resolve_option(kind, name, value, around) for name, value in options.items()}
        return kind.from_mapping(options, key)


def _resolve_option(kind: type[Operator], name: str, value: Any, around: Surroundings) -> Any:
    """Find the file or the function that an option names, if it names one. A Filter's text may be an expression."""
    if name in kind.path_options:
        return _resolve_paths(value, around, by_column=name == "vocabs")
    if name == "f" and isinstance(value, str) and (kind is not Filter or _IMPORT_PATH.fullmatch(value)):
        return imported(value, around.trust_code)
    return value


def _resolve_paths(value: Any, around: Surroundings, by_column: bool = False) -> Any:
    """Make the paths in an option's value start from the workflow file's folder."""
    if by_column and isinstance(value, dict):  # a list there holds values
        return {name: own if isinstance(own, list) else _resolve_paths(own, around) for name, own in value.items()}
    if isinstance(value, dict):
        return value | {"path": _resolve_paths(value["path"], around)} if is_path(value) else value
    if isinstance(value, list):
        return [around.resolve(path) for path in value] if is_path(value) else value
    return around.resolve(value) if isinstance(value, str) else value
