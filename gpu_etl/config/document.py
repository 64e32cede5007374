"""A YAML file as plain values that remember their lines, with `${NAME}` filled in."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import yaml

from gpu_etl.core.errors import InputNotReady, OptionError, WorkflowError
from gpu_etl.core.names import expand, range_size, suggest
from gpu_etl.sources.text.recoding import encoding_of
from gpu_etl.storage.location import Location

Path = tuple[str | int, ...]

MAX_BYTES = 2_000_000
MAX_VALUES = 1_000_000  # with aliases spelt out
MAX_DEPTH = 50

# A variable is masked while YAML is parsed, so that it may stand inside {...} and its value cannot alter the structure.
_VARIABLE = re.compile(r"\$(\$?)\{(\w+)\}")
_MASKED = re.compile("\ue000(\\$?)(\\w+)\ue001")
# YAML 1.2's scalars: `no`, `007` and `2026-03-02` are text, and `1e7` is a number.
_WORDS = {"true": True, "false": False, "null": None, "~": None, "": None}
_INTEGER = re.compile(r"[-+]?(0|[1-9][0-9]{0,30}(_[0-9]+)*)")
_FLOAT = re.compile(r"[-+]?((0|[1-9][0-9]*)(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?")


class _Loader(yaml.SafeLoader):
    def fetch_flow_collection_start(self, kind: Any) -> None:
        """Refuse deep nesting early, since the scanner takes quadratic time over open brackets."""
        if self.flow_level > MAX_DEPTH:
            raise RecursionError
        super().fetch_flow_collection_start(kind)


def _count_values(node: yaml.Node, known: dict[int, int]) -> int:
    """Count the values that a node stands for, with aliases and ranges spelt out. `known` holds earlier counts."""
    if isinstance(node, yaml.ScalarNode):
        return range_size(node.value)
    if id(node) not in known:
        known[id(node)] = MAX_VALUES  # an alias of something that it lies within stands for endless values
        parts = node.value if isinstance(node, yaml.SequenceNode) else [part for pair in node.value for part in pair]
        known[id(node)] = 1 + sum(_count_values(part, known) for part in parts)
    return known[id(node)]


class Document:
    """A parsed YAML file. `root` holds its values, and errors find a value's line by its path of keys."""

    def __init__(self, location: Location, variables: Mapping[str, str]) -> None:
        self.name = str(location)
        self.used_variables: set[str] = set()
        self._variables = variables
        self._lines: dict[Path, int] = {(): 1}
        node = self._parse(_read(location))
        self.root = self._value(node, ()) if node else None

    def _parse(self, text: str) -> yaml.Node | None:
        """Parse the text into YAML's nodes, with its variables masked."""
        try:
            node = yaml.compose(_VARIABLE.sub("\ue000\\1\\2\ue001", text), _Loader)
            if node and _count_values(node, {}) > MAX_VALUES:
                raise WorkflowError(
                    f"{self.name} has more than {MAX_VALUES:,} values, with aliases and ranges spelt out."
                )
        except yaml.MarkedYAMLError as error:
            line = error.problem_mark.line + 1 if error.problem_mark else 1
            context = f" ({error.context}, from line {error.context_mark.line + 1})" if error.context_mark else ""
            raise WorkflowError(
                f"{self.name}, line {line}: this is not valid YAML: {error.problem}{context}."
            ) from None
        except RecursionError:
            raise WorkflowError(f"{self.name} has more than {MAX_DEPTH} levels.") from None
        except yaml.YAMLError as error:
            raise WorkflowError(f"{self.name} is not valid YAML: {error}") from None
        return node

    def place(self, path: Path) -> str:
        """Name the file and line of the value at `path`, or of the nearest one above it."""
        while path not in self._lines:
            path = path[:-1]
        return f"{self.name}, line {self._lines[path]}"

    def error(self, path: Path, message: str) -> WorkflowError:
        return WorkflowError(f"{self.place(path)}: {message}")

    @contextmanager
    def at(self, *path: str | int) -> Iterator[None]:
        """Give the line to any WorkflowError raised inside that does not have one."""
        try:
            yield
        except WorkflowError as error:
            if str(error).startswith(f"{self.name}, line "):
                raise
            if isinstance(error, InputNotReady):
                raise InputNotReady(f"{self.place(path)}: {error}") from None
            inner_path = error.path if isinstance(error, OptionError) else ()
            raise self.error((*path, *inner_path), str(error)) from None

    def has(self, *path: str | int) -> bool:
        return path in self._lines

    def _value(self, node: yaml.Node, path: Path) -> Any:
        """Turn a node into plain values, and note the line of each."""
        self._lines.setdefault(path, node.start_mark.line + 1)
        if len(path) > MAX_DEPTH:
            raise self.error(path, f"the file has more than {MAX_DEPTH} levels.")
        if not node.tag.startswith("tag:yaml.org,2002:") or "python" in node.tag:
            raise self.error(path, f"the tag {node.tag} has no meaning in a workflow file.")
        if isinstance(node, yaml.SequenceNode):
            return [self._value(item, (*path, index)) for index, item in enumerate(node.value)]
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, path)
        text = self._fill_variables(node, path)
        if getattr(node, "style", None):  # quoted
            return text
        if text.lower() in _WORDS:
            return _WORDS[text.lower()]
        if _INTEGER.fullmatch(text):
            return int(text)
        return float(text) if _FLOAT.fullmatch(text) else text

    def _mapping(self, node: yaml.MappingNode, path: Path) -> dict[str, Any]:
        """Turn a mapping into a dict. It refuses a repeated key, and takes defaults from the merge key `<<`."""
        mapping: dict[str, Any] = {}
        for key_node, value in node.value:
            line = key_node.start_mark.line + 1
            if not isinstance(key_node, yaml.ScalarNode):
                raise WorkflowError(f"{self.name}, line {line}: a key must be a plain name.")
            key = self._fill_variables(key_node, path)
            if key in mapping:
                raise WorkflowError(f"{self.name}, line {line}: the key '{key}' is given twice.")
            self._lines[(*path, key)] = line
            with self.at(*path, key):
                self._lines |= {(*path, name): line for name in expand([key])}
            mapping[key] = self._value(value, (*path, key))
        merged = mapping.pop("<<", [])
        if not isinstance(merged, list):
            merged = [merged]
        for defaults in merged:
            if not isinstance(defaults, dict):
                raise self.error((*path, "<<"), "<< takes a mapping.")
            mapping |= {key: value for key, value in defaults.items() if key not in mapping}
        return mapping

    def _fill_variables(self, node: yaml.Node, path: Path) -> str:
        """Give a scalar's text with each variable's value in its place. `$${NAME}` stands for `${NAME}` itself."""

        def value_of(match: re.Match[str]) -> str:
            escaped, name = match.groups()
            if escaped:
                return f"${{{name}}}"
            if name not in self._variables:
                near = suggest(name, self._variables) if self._variables else ""
                hint = f" {near}" if near.startswith("Did") else ""
                raise self.error(path, f"${{{name}}} has no value. Pass --var {name}=VALUE.{hint}")
            self.used_variables.add(name)
            return self._variables[name]

        return _MASKED.sub(value_of, node.value)


def _read(location: Location) -> str:
    try:
        with location.open() as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise WorkflowError(f"{location} is larger than {MAX_BYTES:,} bytes, so it is not a workflow file.")
        return data.decode(encoding_of(data, None)).removeprefix("\ufeff")
    except OSError as error:
        raise WorkflowError(f"Cannot read the workflow file {location}: {error.strerror or 'not found'}.") from None
    except UnicodeDecodeError:
        raise WorkflowError(f"{location} is not UTF-8 text, so it is not a workflow file.") from None
