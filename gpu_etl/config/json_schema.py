"""The JSON Schema of a workflow file, from the classes that check it. `python -m` on this module rewrites the file."""

import inspect
import json
from collections.abc import Mapping
from dataclasses import MISSING, fields
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

from pydantic import BeforeValidator

from gpu_etl.clusters.options import ClusterOptions
from gpu_etl.config.workflow_file import VERSION, OutputOptions, Sections
from gpu_etl.execution.splits.rules import SplitOptions
from gpu_etl.exports.formats import TRAINERS
from gpu_etl.ops.registry import OPERATORS
from gpu_etl.report.checks import Checks
from gpu_etl.sources.read_options import ALIASES, ReadOptions

SCHEMA_FILE = Path(__file__).with_name("workflow.schema.json")
Json = dict[str, Any]
_TYPES = {int: "integer", float: "number", bool: "boolean", str: "string", NoneType: "null", dict: "object"}
_VARIABLE, _READ = {"$ref": "#/definitions/variable"}, {"$ref": "#/definitions/read"}
_WORDS = {"type": ["array", "string", "integer"]}


def _of_type(kind: Any) -> Json:
    """Anything passes where one of our own parsers decides."""
    origin, parts = get_origin(kind), get_args(kind)
    if origin is Annotated:
        parsers = [part.func for part in parts[1:] if isinstance(part, BeforeValidator)]
        choices = next((parser.choices for parser in parsers if hasattr(parser, "choices")), None)
        if choices:
            return {"anyOf": [{"enum": list(map(str, choices))}, {} if parsers[1:] else _VARIABLE]}
        return {} if parsers else _of_type(parts[0])
    if origin in (Union, UnionType):
        return {"anyOf": members} if all(members := list(map(_of_type, parts))) else {}
    if origin is Literal:
        return {"anyOf": [{"enum": list(parts)}, _VARIABLE]}
    if (name := _TYPES.get(origin or kind)) is None:
        return {}
    return {"anyOf": [{"type": name}, _VARIABLE]} if kind in (int, float, bool) else {"type": name}


def _mapping(properties: Mapping[str, Any], **more: Any) -> Json:
    return {"type": ["object", "null"], "properties": dict(properties), "additionalProperties": False, **more}


def _of_options(kind: Any, **own: Json) -> Json:
    hints, properties = get_type_hints(kind, include_extras=True), {}
    for field in fields(kind):
        default = {"default": field.default} if isinstance(field.default, str | int | float) else {}
        properties[field.name] = _of_type(hints[field.name]) | default
    required = [field.name for field in fields(kind) if field.default is MISSING and field.default_factory is MISSING]
    return _mapping(properties | own, **({"required": required} if required else {}))


def _operator() -> Json:
    options = {}
    for key, kind in OPERATORS.items():
        own = _of_options(kind, **{name: {"deprecated": True} for name in kind.ignored})
        summary = (inspect.getdoc(kind) or "").partition("\n\n")[0].replace("\n", " ")
        options[key] = {"description": summary, "anyOf": [own, {"type": ["string", "array", "number"]}]}
    one = _mapping(options, patternProperties={":": {}}, minProperties=1, maxProperties=1)
    return {"anyOf": [{"enum": list(OPERATORS)}, {"type": "string", "pattern": ":"}, one]}


def json_schema() -> Json:
    operator = {"$ref": "#/definitions/operator"}
    branch = dict.fromkeys(("name", "from", "columns", "tagged", "tags"), _WORDS) | {"keep": _of_type(bool)}
    branch |= {"ops": {"anyOf": [{"type": "array", "items": operator}, operator]}}
    read = _of_options(ReadOptions)
    read["properties"] |= {alias: read["properties"][name] for alias, name in ALIASES.items()}
    trainers = {"anyOf": list(map(_of_options, TRAINERS.values()))}
    whole = _of_options(
        Sections,
        version={"const": VERSION},
        inputs={
            "type": "object",
            "additionalProperties": {
                "anyOf": [_WORDS, _mapping({"path": _WORDS, "read": _READ, "out_of_fold": _of_type(bool)})]
            },
        },
        read=_READ,
        on_bad_rows=read["properties"]["on_bad_rows"],
        max_bad_share=read["properties"]["max_bad_share"],
        split=_of_options(SplitOptions),
        features={"type": "array", "items": _mapping(branch)},
        checks=_of_options(Checks),
        output={"anyOf": [{"type": "string"}, _of_options(OutputOptions, options=trainers)]},
        cluster=_of_options(ClusterOptions),
    )
    definitions = {"variable": {"type": "string", "pattern": r"\$\{\w+\}"}, "read": read, "operator": _operator()}
    draft = "http://json-schema.org/draft-07/schema#"
    return {"$schema": draft, "title": "gpu-etl workflow file", **whole, "type": "object", "definitions": definitions}


if __name__ == "__main__":
    SCHEMA_FILE.write_text(json.dumps(json_schema()) + "\n")
