"""Merlin's schema files. Both hold TensorFlow Metadata's `Schema` message: one as JSON, and one as protobuf text."""

import ast
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from gpu_etl.core import schema as core
from gpu_etl.core.dtypes import FLOATS, INTEGERS, width
from gpu_etl.core.errors import DataError
from gpu_etl.core.python_parser import PARSER_LOCK
from gpu_etl.core.schema import Tags
from gpu_etl.nvtabular.schema import UNKNOWN, ColumnSchema, Schema
from gpu_etl.storage.location import Location
from gpu_etl.storage.manifest import damage_in

JSON_FILE = ".merlin/schema.json"
TEXT_FILE = "schema.pbtxt"
_FEATURE_TYPES = dict.fromkeys(INTEGERS, "INT") | dict.fromkeys(FLOATS, "FLOAT") | {"string": "BYTES"}
_STRUCT = "[type.googleapis.com/google.protobuf.Struct]"
_TOKEN = re.compile(r"""\s*(?:#.*|("(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|\[[^\]]*\]|[{}]|[^\s{}:,#]+)|[:,])""")
_REPEATED = {"feature", "tag", "extraMetadata", "fields", "values"}
_SHAPE = {"_dims", "is_list", "is_ragged", "dtype_item_size"}


def _to_feature(column: core.ColumnSchema) -> dict[str, Any]:
    """Describe a column as a `Feature` message. Properties that have no field of their own go into its metadata."""
    feature: dict[str, Any] = {"name": column.name}
    extra = dict(column.properties)
    lengths = column.properties.get("value_count") or {}
    if extra.pop("value_count", None):
        feature["valueCount"] = {end: lengths.get(end) or 0 for end in ("min", "max")}
    if column.dtype in _FEATURE_TYPES:
        feature["type"] = _FEATURE_TYPES[column.dtype]
    domain = extra.pop("domain", None)
    if domain and column.dtype in INTEGERS:
        feature["intDomain"] = {**domain, "isCategorical": Tags.CATEGORICAL in column.tags}
    elif domain and column.dtype in FLOATS:
        feature["floatDomain"] = domain
    if column.dtype in INTEGERS + FLOATS:
        extra["dtype_item_size"] = 8 * width(column.dtype)
    inner = [[lengths.get("min") or 0, lengths.get("max") or None]] if column.is_list else []
    extra |= {"_dims": [[0, None], *inner], "is_list": column.is_list, "is_ragged": column.is_ragged}
    return feature | {"annotation": {"tag": sorted(column.tags), "extraMetadata": [extra]}}


def schema_texts(schema: core.Schema) -> dict[str, str]:
    """Give the text of both schema files, by their paths in a folder."""
    message = {"feature": list(map(_to_feature, Schema(schema)))}
    return {JSON_FILE: json.dumps(message), TEXT_FILE: "".join(f"{line}\n" for line in _format_message(message))}


def _format_message(message: Mapping[str, Any]) -> Iterator[str]:
    """Write a message as lines of protobuf text."""
    for key, given in message.items():
        name = key if key == _STRUCT else re.sub("[A-Z]", lambda letter: f"_{letter[0].lower()}", key)
        values = given if isinstance(given, list) else [given]
        for value in values:
            if key == "extraMetadata":
                value = {_STRUCT: _as_value(value)["structValue"]}
            if isinstance(value, dict):
                yield f"{name} {{"
                yield from (f"  {line}" for line in _format_message(value))
                yield "}"
            elif isinstance(value, str) and key not in ("type", "nullValue"):  # those two are enums, and take no quotes
                yield f'{name}: "{_escape(value)}"'
            elif value is not None:
                yield f"{name}: {str(value).lower() if isinstance(value, bool) else value}"


def _escape(text: str) -> str:
    """Write quotes, backslashes and every byte that is not printable ASCII in octal."""
    return "".join(
        chr(byte) if 32 <= byte < 127 and chr(byte) not in '"\\' else f"\\{byte:03o}" for byte in text.encode()
    )


def _as_value(value: Any) -> dict[str, Any]:
    """Turn a JSON value into protobuf's `Value` message."""
    if isinstance(value, Mapping):
        return {"structValue": {"fields": [{"key": key, "value": _as_value(item)} for key, item in value.items()]}}
    if isinstance(value, list | tuple):
        return {"listValue": {"values": list(map(_as_value, value))}}
    if value is None:
        return {"nullValue": "NULL_VALUE"}
    if isinstance(value, bool):
        return {"boolValue": value}
    return {"stringValue": value} if isinstance(value, str) else {"numberValue": value}


def _from_value(message: Mapping[str, Any]) -> Any:
    """Turn protobuf's `Value` message into a JSON value."""
    [(kind, value)] = message.items()
    if kind == "structValue":
        return {entry["key"]: _from_value(entry["value"]) for entry in value.get("fields", ())}
    if kind == "listValue":
        return list(map(_from_value, value.get("values", ())))
    if kind == "nullValue":
        return None
    return float(value) if kind == "numberValue" else value


def _parse_message(tokens: Iterator[str]) -> dict[str, Any]:
    """Read protobuf text up to its closing brace, into the form that the JSON file has."""
    message: dict[str, Any] = {}
    for name in tokens:
        if name == "}":
            break
        key = re.sub("_([a-z])", lambda letter: letter[1].upper(), name)
        token = next(tokens, "")
        value: Any = {"true": True, "false": False}.get(token, token)
        if token == "{":
            value = _parse_message(tokens)
        elif token[0] in "\"'":
            value = _unquote(token)
        if key == "extraMetadata":  # older files have it as bytes, which only repeat what the types show
            value = _from_value({"structValue": value.get(_STRUCT, {})})
        message[key] = [*message.get(key, ()), value] if key in _REPEATED else value
    return message


def _unquote(token: str) -> str:
    """Give the text of a quoted string, whose escapes are those of Python's bytes."""
    literal = "b" + token.encode().decode("ascii", "backslashreplace")
    with PARSER_LOCK:
        return ast.literal_eval(literal).decode(errors="replace")


def _restore_integers(value: Any) -> Any:
    """Turn whole floats into integers, since protobuf's JSON has only floats."""
    if isinstance(value, dict):
        return {key: _restore_integers(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_restore_integers, value))
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _from_feature(feature: Mapping[str, Any]) -> ColumnSchema:
    """Read a `Feature` message as a column."""
    annotation = feature.get("annotation", {})
    extra = _restore_integers(next(iter(annotation.get("extraMetadata", ())), {}))
    properties = {name: value for name, value in extra.items() if name not in _SHAPE}
    tags = list(annotation.get("tag", ()))
    if feature.get("intDomain", {}).get("isCategorical"):
        tags.append(Tags.CATEGORICAL)
    for key, name, number in (
        ("intDomain", "domain", int),
        ("floatDomain", "domain", float),
        ("valueCount", "value_count", int),
    ):
        ends = feature.get(key)
        if ends is not None:
            properties[name] = {end: number(ends.get(end, 0)) for end in ("min", "max")}
            properties[name] |= {"name": ends["name"]} if "name" in ends else {}
    bits = extra.get("dtype_item_size", 64)
    dtype = {"INT": f"int{bits}", "FLOAT": f"float{bits}", "BYTES": "string"}.get(feature.get("type", ""), UNKNOWN)
    return ColumnSchema(feature["name"], tags, properties, dtype, extra.get("is_list"))


def read_schema(file: Location) -> Schema:
    """Read a schema file of either form."""
    with damage_in(file):
        text = file.read().decode()
        try:
            is_json = text.lstrip().startswith("{")
            message = json.loads(text) if is_json else _parse_message(filter(None, _TOKEN.findall(text)))
        except (SyntaxError, RecursionError):
            raise DataError(f"{file} is not one of Merlin's schema files.") from None
        return Schema(map(_from_feature, message.get("feature", ())))


def schema_beside(folder: Location) -> Schema | None:
    """Read the schema file in a folder or in its parent, if there is one."""
    files = (place / name for name in (JSON_FILE, TEXT_FILE) for place in (folder, folder.parent))
    return next((read_schema(file) for file in files if file.exists()), None)
