"""Merlin's schema files. Both hold TensorFlow Metadata's `Schema` message: one as JSON, and one as protobuf text."""

import ast
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from gpu_etl.core import schema as core
from gpu_etl.core.dtypes import FLOATS, INTEGERS, width
from gpu_etl.core.errors import DataError
from gpu_etl.core.schema import Tags
from gpu_etl.nvtabular.schema import UNKNOWN, ColumnSchema, Schema
from gpu_etl.storage.location import Location
from gpu_etl.storage.manifest import damage_in

JSON_FILE, TEXT_FILE = ".merlin/schema.json", "schema.pbtxt"
_STRUCT = "[type.googleapis.com/google.protobuf.Struct]"
_TOKEN = re.compile(r"""\s*(?:#.*|("(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|\[[^\]]*\]|[{}]|[^\s{}:,#]+)|[:,])""")
_REPEATED = {"feature", "tag", "extraMetadata", "fields", "values"}
_SHAPE = {"_dims", "is_list", "is_ragged", "dtype_item_size"}


def _feature(column: core.ColumnSchema) -> dict[str, Any]:
    feature: dict[str, Any] = {"name": column.name}
    extra, lengths = dict(column.properties), column.properties.get("value_count") or {}
    if extra.pop("value_count", None):
        feature["valueCount"] = {end: lengths.get(end) or 0 for end in ("min", "max")}
    if column.dtype in (*INTEGERS, *FLOATS, "string"):
        feature["type"] = "INT" if column.dtype in INTEGERS else "FLOAT" if column.dtype in FLOATS else "BYTES"
    if (domain := extra.pop("domain", None)) and column.dtype in INTEGERS:
        feature["intDomain"] = {**domain, "isCategorical": Tags.CATEGORICAL in column.tags}
    elif domain and column.dtype in FLOATS:
        feature["floatDomain"] = domain
    if column.dtype in INTEGERS + FLOATS:
        extra["dtype_item_size"] = 8 * width(column.dtype)
    inner = [[lengths.get("min") or 0, lengths.get("max") or None]] if column.is_list else []
    extra |= {"_dims": [[0, None], *inner], "is_list": column.is_list, "is_ragged": column.is_ragged}
    return feature | {"annotation": {"tag": sorted(column.tags), "extraMetadata": [extra]}}


def schema_texts(schema: core.Schema) -> dict[str, str]:
    """By the files' paths in a folder."""
    message = {"feature": list(map(_feature, Schema(schema)))}
    return {JSON_FILE: json.dumps(message), TEXT_FILE: "".join(f"{line}\n" for line in _lines(message))}


def _lines(message: Mapping[str, Any]) -> Iterator[str]:
    for key, given in message.items():
        name = key if key == _STRUCT else re.sub("[A-Z]", lambda letter: f"_{letter[0].lower()}", key)
        for value in given if isinstance(given, list) else [given]:
            value = {_STRUCT: _as_value(value)["structValue"]} if key == "extraMetadata" else value
            if isinstance(value, dict):
                yield from (f"{name} {{", *(f"  {line}" for line in _lines(value)), "}")
            elif isinstance(value, str) and key not in ("type", "nullValue"):
                escaped = (chr(b) if 32 <= b < 127 and chr(b) not in '"\\' else f"\\{b:03o}" for b in value.encode())
                yield f'{name}: "{"".join(escaped)}"'
            elif value is not None:
                yield f"{name}: {str(value).lower() if isinstance(value, bool) else value}"


def _as_value(value: Any) -> dict[str, Any]:
    """JSON as protobuf's `Value` message."""
    if isinstance(value, Mapping):
        return {"structValue": {"fields": [{"key": key, "value": _as_value(item)} for key, item in value.items()]}}
    if isinstance(value, list | tuple):
        return {"listValue": {"values": list(map(_as_value, value))}}
    if value is None:
        return {"nullValue": "NULL_VALUE"}
    return {
        "boolValue" if isinstance(value, bool) else "stringValue" if isinstance(value, str) else "numberValue": value
    }


def _from_value(message: Mapping[str, Any]) -> Any:
    [(kind, value)] = message.items()
    if kind == "structValue":
        return {entry["key"]: _from_value(entry["value"]) for entry in value.get("fields", ())}
    if kind == "listValue":
        return list(map(_from_value, value.get("values", ())))
    return None if kind == "nullValue" else float(value) if kind == "numberValue" else value


def _message(tokens: Iterator[str]) -> dict[str, Any]:
    message: dict[str, Any] = {}
    for name in tokens:
        if name == "}":
            break
        key, token = re.sub("_([a-z])", lambda letter: letter[1].upper(), name), next(tokens, "")
        value: Any = {"true": True, "false": False}.get(token, token)
        if token == "{":
            value = _message(tokens)
        elif token[0] in "\"'":  # its escapes are those of bytes
            value = ast.literal_eval("b" + token.encode().decode("ascii", "backslashreplace")).decode(errors="replace")
        if key == "extraMetadata":  # older files have it as bytes, which only repeat what the types show
            value = _from_value({"structValue": value.get(_STRUCT, {})})
        message[key] = [*message.get(key, ()), value] if key in _REPEATED else value
    return message


def _whole(value: Any) -> Any:
    """Protobuf's JSON has only floats."""
    if isinstance(value, dict):
        return {key: _whole(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_whole, value))
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _column(feature: Mapping[str, Any]) -> ColumnSchema:
    annotation = feature.get("annotation", {})
    extra = _whole(next(iter(annotation.get("extraMetadata", ())), {}))
    properties = {name: value for name, value in extra.items() if name not in _SHAPE}
    tags = [*annotation.get("tag", ()), *[Tags.CATEGORICAL] * feature.get("intDomain", {}).get("isCategorical", False)]
    for key, name, number in (
        ("intDomain", "domain", int),
        ("floatDomain", "domain", float),
        ("valueCount", "value_count", int),
    ):
        if (ends := feature.get(key)) is not None:
            properties[name] = {end: number(ends.get(end, 0)) for end in ("min", "max")}
            properties[name] |= {"name": ends["name"]} if "name" in ends else {}
    bits = extra.get("dtype_item_size", 64)
    dtype = {"INT": f"int{bits}", "FLOAT": f"float{bits}", "BYTES": "string"}.get(feature.get("type", ""), UNKNOWN)
    return ColumnSchema(feature["name"], tags, properties, dtype, extra.get("is_list"))


def read_schema(file: Location) -> Schema:
    with damage_in(file):
        text = file.read().decode()
        try:
            is_json = text.lstrip().startswith("{")
            message = json.loads(text) if is_json else _message(filter(None, _TOKEN.findall(text)))
        except (SyntaxError, RecursionError):
            raise DataError(f"{file} is not one of Merlin's schema files.") from None
        return Schema(map(_column, message.get("feature", ())))


def schema_beside(folder: Location) -> Schema | None:
    files = (place / name for name in (JSON_FILE, TEXT_FILE) for place in (folder, folder.parent))
    return next((read_schema(file) for file in files if file.exists()), None)
