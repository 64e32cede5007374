"""The JSON Schema of a workflow file, from the classes that check it. `python -m` on this module rewrites the file."""

import inspect
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import ConfigDict, TypeAdapter
from pydantic.json_schema import GenerateJsonSchema

from gpu_etl.clusters.options import ClusterOptions
from gpu_etl.config.preparing import STEPS
from gpu_etl.config.workflow_file import VERSION, OutputOptions, Sections
from gpu_etl.execution.prepare.join import Join
from gpu_etl.execution.prepare.known_values import KCore
from gpu_etl.execution.splits.rules import SplitOptions
from gpu_etl.exports.formats import TRAINERS
from gpu_etl.ops.registry import OPERATORS
from gpu_etl.report.checks import Checks
from gpu_etl.sources.read_options import ALIASES, ReadOptions

SCHEMA_FILE = Path(__file__).with_name("workflow.schema.json")
Json = dict[str, Any]
_VARIABLE = {"type": "string", "pattern": r"\$\{\w+\}"}
_BOOLEAN = {"anyOf": [{"type": "boolean"}, _VARIABLE]}
_WORDS = {"type": ["array", "string", "integer"]}
_FIRST_OPTION = {"type": ["string", "array", "number"]}
_READ = {"$ref": "#/definitions/read"}
_PATHS = {
    "anyOf": [_WORDS, {"type": "object", "properties": {"path": _WORDS, "read": _READ}, "additionalProperties": False}]
}
_OPERATOR = {"$ref": "#/definitions/operator"}


class _YamlSchema(GenerateJsonSchema):
    """Describes options as a workflow file spells them, before `${NAME}` is filled in and our parsers have run."""

    def generate_inner(self, schema: Any) -> Json:
        described = super().generate_inner(schema)
        if schema["type"] in ("int", "float", "bool", "literal"):
            return {"anyOf": [described, _VARIABLE]}
        return described

    def function_before_schema(self, schema: Any) -> Json:
        """Let anything pass where a parser decides. An editor is still offered the choices behind the parser."""
        described = super().function_before_schema(schema)
        if not described and schema["schema"]["type"] == "function-before":
            return {"anyOf": [self.generate_inner(schema["schema"]), {}]}
        return described

    def handle_invalid_for_json_schema(self, schema: Any, error_info: str) -> Json:
        """Let anything pass for a function or a table, which a file gives by its path."""
        return {}

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def json_schema() -> Json:
    """Describe a whole workflow file."""
    read = _describe_options(ReadOptions)
    for alias, name in ALIASES.items():
        read["properties"][alias] = read["properties"][name]
    one_input = _describe_mapping({"path": _WORDS, "read": _READ, "out_of_fold": _BOOLEAN, "earlier": _PATHS})
    trainers = [_describe_options(trainer) for trainer in TRAINERS.values()]
    output = _describe_options(OutputOptions, options={"anyOf": trainers})
    sections = _describe_options(
        Sections,
        version={"const": VERSION},
        inputs={"type": "object", "additionalProperties": {"anyOf": [_WORDS, one_input]}},
        read=_READ,
        on_bad_rows=read["properties"]["on_bad_rows"],
        max_bad_share=read["properties"]["max_bad_share"],
        prepare={"type": "array", "items": _describe_step()},
        split=_describe_options(SplitOptions),
        features={"type": "array", "items": _describe_branch()},
        checks=_describe_options(Checks),
        output={"anyOf": [{"type": "string"}, output]},
        cluster=_describe_options(ClusterOptions),
    )
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "gpu-etl workflow file",
        **sections,
        "type": "object",
        "definitions": {"read": read, "operator": _describe_operator()},
    }


def _describe_step() -> Json:
    """Describe an item of `prepare`: a step's name, alone or with its options."""
    options_by_name = {}
    for name, kind in STEPS.items():
        options = _describe_options(kind, only=_WORDS, **({"table": _PATHS} if kind is Join else {}))
        if kind is KCore:  # its options are the columns' names
            options = {"type": "object"}
        options_by_name[name] = {"description": _summary_of(kind), "anyOf": [options, _FIRST_OPTION]}
    return {"anyOf": [{"enum": list(STEPS)}, _describe_mapping(options_by_name, minProperties=1, maxProperties=1)]}


def _summary_of(kind: type) -> str:
    return (inspect.getdoc(kind) or "").partition("\n\n")[0].replace("\n", " ")


def _describe_branch() -> Json:
    properties: Json = dict.fromkeys(("name", "from", "columns", "tagged", "tags"), _WORDS)
    properties["keep"] = _BOOLEAN
    properties["ops"] = {"anyOf": [{"type": "array", "items": _OPERATOR}, _OPERATOR]}
    return _describe_mapping(properties)


def _describe_operator() -> Json:
    """Describe an item of `ops`: an operator's key or import path, alone or with its options."""
    options_by_key = {}
    for key, kind in OPERATORS.items():
        options_by_key[key] = {"description": _summary_of(kind), "anyOf": [_describe_options(kind), _FIRST_OPTION]}
    with_options = _describe_mapping(options_by_key, patternProperties={":": {}}, minProperties=1, maxProperties=1)
    return {"anyOf": [{"enum": list(OPERATORS)}, {"type": "string", "pattern": ":"}, with_options]}


def _describe_options(kind: Any, **overrides: Json) -> Json:
    """Describe a class of options. `overrides` describe the fields whose annotations say too little."""
    # Pydantic takes a config for a union, and not for a bare dataclass.
    adapter = TypeAdapter(kind | None, config=ConfigDict(arbitrary_types_allowed=True))
    described = adapter.json_schema(schema_generator=_YamlSchema)["$defs"][kind.__name__]
    mapping = _describe_mapping(described["properties"] | overrides)
    if "required" in described:
        mapping["required"] = described["required"]
    return mapping


def _describe_mapping(properties: Mapping[str, Any], **keywords: Any) -> Json:
    """Describe a mapping that has no other keys than these, and may be left empty."""
    return {"type": ["object", "null"], "properties": dict(properties), "additionalProperties": False, **keywords}


if __name__ == "__main__":
    SCHEMA_FILE.write_text(json.dumps(json_schema()) + "\n")
