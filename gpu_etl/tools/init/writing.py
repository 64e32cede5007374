"""`gpu-etl init`: writing a starter workflow file from a sample of the data."""

import json
import os
import re
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import pyarrow as pa
import yaml

from gpu_etl.config.json_schema import SCHEMA_FILE
from gpu_etl.core.dtypes import is_supported
from gpu_etl.core.errors import DataError, OutputError
from gpu_etl.core.names import abbreviate, counted, expand, folded, range_size
from gpu_etl.core.reporting import warn
from gpu_etl.core.schema import type_label
from gpu_etl.execution.sinks.frames import head
from gpu_etl.ops.graph import as_node
from gpu_etl.plan.fitted import FittedGraph
from gpu_etl.plan.view import View
from gpu_etl.sources.opening import open_source
from gpu_etl.sources.read_options import ReadOptions
from gpu_etl.sources.source import Source
from gpu_etl.sources.text.source import TextSource
from gpu_etl.storage.location import Location, storage_errors
from gpu_etl.tools.init.layouts import DENSE, known_layout
from gpu_etl.tools.init.roles import Role, roles

SAMPLE_VALUES = 2_000_000
_IDS = "categorify: {dtype: int32}"
_SCALED = "normalize: {out_dtype: float32}"
_PARTS = "date_parts: {parts: [month, weekday, hour]%s}"
# For each role: its comment, its operators and its tags.
_BRANCHES: dict[Role, tuple[str, Sequence[str], str]] = {
    Role.ID: ("Ids: each value gets a number. freq_threshold or max_size makes the tables smaller.", [_IDS], ""),
    Role.JOINED_IDS: ("Lists of ids, between bars.", ['split: "|"', _IDS], ""),
    Role.NUMBER: ("Numbers: scaled, with nulls at the mean. Move any that are ids.", [_SCALED, "fill_missing"], ""),
    Role.COUNT: (
        "Counts with a long tail: ln(x + 1), scaled. Nulls and negative values count as 0.",
        ["fill_missing", "clip: {min_value: 0}", "log", _SCALED],
        "",
    ),
    Role.WITH_INFINITIES: (
        "Numbers with infinities, which count as nulls.",
        ['normalize: {out_dtype: float32, on_nonfinite: "null"}', "fill_missing"],
        "",
    ),
    Role.TIME: ("Times: their parts, as ids.", [_PARTS % "", _IDS], ""),
    Role.MILLISECONDS: ("Times in milliseconds: their parts, as ids.", [_PARTS % ", unit: ms", _IDS], ""),
    Role.VECTOR: ("Lists of numbers, as they are.", [], "continuous"),
    Role.BINARY_LABEL: ("The likely label.", [], "target, binary_classification"),
    Role.NUMBER_LABEL: ("The likely label.", [], "target, regression"),
    Role.CLASS_LABEL: ("The likely label, as ids.", [_IDS], "target, classification"),
}
_LEFT_OUT = {
    Role.ROW_NUMBER: "it differs in every row",
    Role.FREE_TEXT: "it looks like free text",
    Role.EMPTY: "the sample has only nulls",
    Role.UNREADABLE: "gpu-etl cannot read its type, or take its name",
}


class _Sample(NamedTuple):
    source: Source
    columns: dict[str, pa.Array]  # the first rows of each column that can be read


def starter(data: str, read: Mapping[str, Any], target: str | None, overwrite: bool) -> str:
    """Give the text of a starter workflow file for this data. With a `target`, also write it there."""
    with storage_errors():
        file = Location.of(target) if target else None
        if file and file.exists() and not overwrite:
            raise OutputError(f"{file} exists. Choose another name, or pass --overwrite.")
        location = Location.of(data, read.get("storage_options"))
        text = _compose(location, _spell_path(location, file), read)
        if file:
            file.parent.make_folder()
            file.write(text.encode())
    return text


def _spell_path(data: Location, file: Location | None) -> str:
    """Spell the data's path for the workflow file: relative to its folder if it lies there, and else in full."""
    is_near = file and file.is_local and data.is_local and file.parent.holds(data)
    return os.path.relpath(data.path, file.parent.path) if file and is_near else data.full_name


def _read_sample(location: Location, read: Mapping[str, Any]) -> _Sample:
    """Open the data with these read options, and read its first rows."""
    source = open_source(location, ReadOptions.from_mapping(read, "--read"))
    names = [c.name for c in source.schema if is_supported(c.dtype) and c.name != "*" and range_size(c.name) == 1]
    if not names:
        kinds = abbreviate((f"{column.name} ({type_label(column):.40})" for column in source.schema), 3)
        raise DataError(
            f"{location} has no column of a type that gpu-etl reads: {kinds}. Store numbers, text or times."
        )
    rows = head(View(source, transforms=(FittedGraph(as_node(names)),)), min(50_000, SAMPLE_VALUES // len(names)))
    return _Sample(source, {name: rows[name].combine_chunks() for name in names})


def _compose(location: Location, path: str, read: Mapping[str, Any]) -> str:
    """Sample the data at `location`, and write the workflow file for it, in which its path is `path`."""
    source, sample = _read_sample(location, read)
    first = source.texts[0] if isinstance(source, TextSource) and source.texts else None
    layout = known_layout(sample, not source.missing_hint, first.recoding.separator if first else None)
    if layout.read:
        read = layout.read | dict(read)
        source, sample = _read_sample(location, read)
    warn(*source.warnings)
    found = _guess_roles(source, sample, layout.name)

    rows = counted(len(next(iter(sample.values()))), "row")
    guessed_from = f"{rows} of {layout.name}" if layout.name else rows
    lines = [
        f"# yaml-language-server: $schema={SCHEMA_FILE.as_uri()}",
        f"# Guessed from {guessed_from}. Check each branch, then run `gpu-etl submit`.",
        "version: 1",
        "inputs:  # the first is fitted, and all are transformed",
        f"  train: {_to_yaml(path)}",
    ]
    for warning in source.warnings:
        lines += _comment(warning)
    if source.missing_hint:
        lines += _comment("The data has no header. `read: {names: [...]}` would name its columns.")
    shown = {key: value for key, value in read.items() if key != "storage_options"}
    if len(shown) < len(read):
        lines += _comment("Add the storage options under `read`.")
    if shown:
        lines.append("read:")
        lines += [f"  {key}: {_to_yaml(value)}" for key, value in shown.items()]
    lines += ["# split: {fractions: {train: 0.9, valid: 0.1}}", "features:", *_feature_lines(found)]
    return "\n".join([*lines, "output:", "  path: out", "  # shuffle: full", ""])


def _guess_roles(source: Source, sample: Mapping[str, pa.Array], layout: str) -> dict[str, Role]:
    """Give a role to every column of the source. If that would leave out all of them, they count as ids."""
    has_floats = any(pa.types.is_floating(values.type) for values in sample.values())
    is_edge_list = bool(source.missing_hint) and len(sample) in (2, 3) and not has_floats
    found = dict.fromkeys(source.schema.column_names, Role.UNREADABLE) | roles(sample, is_edge_list)
    if layout == "Criteo":
        found |= {name: Role.COUNT for name in sample if folded(name).upper() in DENSE}
        found |= {name: Role.ID for name in sample if re.fullmatch(r"c\d+", folded(name))}
    if _BRANCHES.keys().isdisjoint(found.values()):
        found |= dict.fromkeys(sample, Role.ID)
    return found


def _feature_lines(found: Mapping[str, Role]) -> list[str]:
    """Write the lines under `features:`: a branch for each role, and comments on the columns that are left out."""
    by_role = {role: [name for name in found if found[name] == role] for role in Role}
    lines = []
    for role, (comment, operators, tags) in _BRANCHES.items():
        if not by_role[role]:
            continue
        lines += _comment(comment, "  ")
        lines.append(f"  - columns: {_to_yaml(_with_ranges(by_role[role]))}")
        if operators:
            lines.append("    ops:")
            lines += [f"      - {operator}" for operator in operators]
        if tags:
            lines.append(f"    tags: [{tags}]")
    for role, why in _LEFT_OUT.items():
        if by_role[role]:
            lines += _comment(f"Left out, since {why}: {abbreviate(by_role[role], 50)}.", "  ")
    return lines


def _with_ranges(names: list[str]) -> list[str]:
    """Shorten names to ranges such as C1..C26, if those expand to the same names again."""
    short = abbreviate(names, len(names)).split(", ")
    return short if expand(short) == names else names


def _comment(text: str, indent: str = "") -> list[str]:
    """Wrap text as YAML comments, in which nothing can be taken for a variable."""
    plain = "".join(letter if letter.isprintable() else " " for letter in text).replace("${", "$ {")
    return textwrap.wrap(
        plain, 110, initial_indent=f"{indent}# ", subsequent_indent=f"{indent}# ", break_on_hyphens=False
    )


def _to_yaml(value: Any) -> str:
    """Write a value as YAML on one line, with quotes only where it needs them."""
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{_to_yaml(key)}: {_to_yaml(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(_to_yaml, value))}]"
    if not isinstance(value, str):
        return json.dumps(value)
    if re.fullmatch(r"[A-Za-z_/][\w./*-]*", value) and yaml.safe_load(value) == value:
        return value
    quoted = yaml.safe_dump(value, default_style='"', allow_unicode=True, width=2**30).strip()
    return re.sub(r"\$\{(?=\w+\})", "$${", quoted)
