"""`gpu-etl init`: writing a starter workflow file from a sample of the data."""

import json
import os
import re
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import yaml

from gpu_etl.config.json_schema import SCHEMA_FILE
from gpu_etl.core.errors import OutputError
from gpu_etl.core.names import abbreviate, counted, expand
from gpu_etl.core.reporting import warn
from gpu_etl.storage.failures import storage_errors
from gpu_etl.storage.location import Location
from gpu_etl.tools.init.guessing import Log, Sample, find_log, guess_columns, take_sample
from gpu_etl.tools.init.roles import Guess, Role


class _Branch(NamedTuple):
    """The branch for a role. In its operators, `<separator>` and `<unit>` stand for what was guessed of them."""

    comment: str
    operators: Sequence[str]
    tags: str = ""


_IDS = "categorify: {dtype: int32}"
_SCALED = "normalize: {out_dtype: float32}"
_SPLIT = "split: <separator>"
_PARTS = "date_parts: {parts: [month, weekday, hour]<unit>}"
_BRANCHES = {
    Role.ID: _Branch("Ids: each value gets a number. freq_threshold or max_size makes the tables smaller.", [_IDS]),
    Role.UNNAMED_ID: _Branch("Unsure: whole numbers that repeat as ids do. Move any that are amounts.", [_IDS]),
    Role.JOINED_IDS: _Branch("Lists of ids, in text.", [_SPLIT, _IDS]),
    Role.NUMBER: _Branch("Numbers: scaled, with nulls at the mean. Move any that are ids.", [_SCALED, "fill_missing"]),
    Role.COUNT: _Branch(
        "Counts with a long tail: ln(x + 1), scaled. Nulls and negative values count as 0.",
        ["fill_missing", "clip: {min_value: 0}", "log", _SCALED],
    ),
    Role.WITH_INFINITIES: _Branch(
        "Numbers with infinities, which count as nulls.",
        ['normalize: {out_dtype: float32, on_nonfinite: "null"}', "fill_missing"],
    ),
    Role.TIME: _Branch("Times: their parts, as ids.", [_PARTS, _IDS]),
    Role.UNNAMED_TIME: _Branch("Unsure: numbers that look like times since 1970. Their parts, as ids.", [_PARTS, _IDS]),
    Role.DATE: _Branch("Dates: their parts, as ids.", ["date_parts: {parts: [month, weekday]}", _IDS]),
    Role.VECTOR: _Branch("Lists of numbers, as they are.", [], "continuous"),
    Role.JOINED_NUMBERS: _Branch("Lists of numbers, in text.", [_SPLIT, "cast: float32"], "continuous"),
    Role.BINARY_LABEL: _Branch("The likely label.", [], "target, binary_classification"),
    Role.NUMBER_LABEL: _Branch("The likely label.", [], "target, regression"),
    Role.CLASS_LABEL: _Branch("The likely label, as ids.", [_IDS], "target, classification"),
}
_LABELS = {Role.BINARY_LABEL, Role.NUMBER_LABEL, Role.CLASS_LABEL}
_LEFT_OUT = {
    Role.OUTCOME: "as another outcome it would give the label away",
    Role.ROW_NUMBER: "it differs in every row",
    Role.FREE_TEXT: "it looks like free text",
    Role.BRACKETED: "it is a list in brackets, which has to be stored as a list, or without them",
    Role.AMBIGUOUS_DATE: "its days and months could be either way round; give its `time_format` under `read`",
    Role.EMPTY: "the sample has only nulls",
    Role.MAP: "it is a map, whose keys have to be named, as in `column.key`",
    Role.UNREADABLE: "gpu-etl cannot read its type, or take its name",
}
_CREDENTIALS = ("storage_options", "catalog")


def starter(data: str, read: Mapping[str, Any], target: str | None, overwrite: bool) -> str:
    """Give the text of a starter workflow file for this data. With a `target`, also write it there."""
    with storage_errors():
        file = Location.of(target) if target else None
        if file and file.exists() and not overwrite:
            raise OutputError(f"{file} exists. Choose another name, or pass --overwrite.")
        if read.get("catalog"):
            text = _compose(take_sample(data, read), data, read)
        else:
            location = Location.of(data, read.get("storage_options"))
            text = _compose(take_sample(location, read), _spell_path(location, file), read)
        if file:
            file.parent.make_folder()
            file.write(text.encode())
    return text


def _spell_path(data: Location, file: Location | None) -> str:
    """Spell the data's path for the workflow file: relative to its folder if it lies there, and else in full."""
    is_near = file and file.is_local and data.is_local and file.parent.holds(data)
    return os.path.relpath(data.path, file.parent.path) if file and is_near else data.full_name


def _compose(sample: Sample, path: str, read: Mapping[str, Any]) -> str:
    """Write the workflow file for the data at `path`. If it would leave out every column, they count as ids."""
    source, columns, layout = sample
    warn(*source.warnings)
    found = guess_columns(sample)
    if not any(guess.role in _BRANCHES for guess in found.values()):
        found |= dict.fromkeys(columns, Guess(Role.ID))
    log = find_log(sample, found)

    rows = counted(len(next(iter(columns.values()))), "row")
    guessed_from = f"{rows} of {layout.name}" if layout.name else rows
    lines = [
        f"# yaml-language-server: $schema={SCHEMA_FILE.as_uri()}",
        f"# Guessed from {guessed_from}. Check each branch, then run `gpu-etl submit`.",
        "version: 1",
        "inputs:  # the first is fitted, and all are transformed",
        f"  train: {_to_yaml(path)}",
    ]
    for remark in (*source.warnings, layout.doubt):
        lines += _comment(remark)
    if source.missing_hint:
        lines += _comment("The data has no header. `read: {names: [...]}` would name its columns.")
    lines += _read_lines(layout.read | dict(read), found)
    lines += [*_split_lines(log), "features:", *_feature_lines(found)]
    if log:
        lines += _history_lines(log, found)
    return "\n".join([*lines, "output:", "  path: out", "  # shuffle: full", ""])


def _read_lines(read: Mapping[str, Any], found: Mapping[str, Guess]) -> list[str]:
    """Write the read options, with the patterns of times and without what may hold credentials."""
    secret = [key for key in _CREDENTIALS if isinstance(read.get(key), Mapping)]
    lines = [line for key in secret for line in _comment(f"Add `{key}` under `read`.")]
    shown = {key: value for key, value in read.items() if key not in secret}
    if patterns := {name: guess.pattern for name, guess in found.items() if guess.pattern}:
        shown["time_format"] = patterns | shown.get("time_format", {})
    if shown:
        lines += ["read:", *(f"  {key}: {_to_yaml(value)}" for key, value in shown.items())]
    return lines


def _split_lines(log: Log | None) -> list[str]:
    if log is None:
        return ["# split: {fractions: {train: 0.9, valid: 0.1}}"]
    split = {"key": log.user, "column": log.time, "last": {"valid": 0.1}}
    return ["# A split by time, which holds out the latest tenth of each user's rows:", f"# split: {_to_yaml(split)}"]


def _history_lines(log: Log, found: Mapping[str, Guess]) -> list[str]:
    history = {"key": log.user, "time": log.time, "length": 20}
    if unit := found[log.time].unit:
        history["unit"] = unit
    return [
        "  # The last items that each user had before this row:",
        f"  # - columns: {_to_yaml([log.item])}",
        f"  #   ops: [history: {_to_yaml(history)}, {_IDS}]",
    ]


def _feature_lines(found: Mapping[str, Guess]) -> list[str]:
    """Write the lines under `features:`: a branch for each guess, and comments on the columns that are left out."""
    by_guess: dict[Guess, list[str]] = {}
    for name, guess in sorted(found.items(), key=lambda pair: pair[1].role.value):
        by_guess.setdefault(guess._replace(pattern=""), []).append(name)
    lines = []
    for guess, names in by_guess.items():
        if guess.role in _BRANCHES:
            lines += _branch_lines(guess, names)
        else:
            lines += _comment(f"Left out, since {_LEFT_OUT[guess.role]}: {abbreviate(names, 50)}.", "  ")
    if _LABELS.isdisjoint(guess.role for guess in by_guess):
        lines += _comment(
            "No column is named like a label. If one is, move it to a branch with `tags: [target]`.", "  "
        )
    return lines


def _branch_lines(guess: Guess, names: list[str]) -> list[str]:
    comment, operators, tags = _BRANCHES[guess.role]
    lines = [*_comment(comment, "  "), f"  - columns: {_to_yaml(_with_ranges(names))}"]
    if operators:
        lines.append("    ops:")
    unit = f", unit: {guess.unit}" if guess.unit else ""
    lines += [
        f"      - {own.replace('<separator>', _to_yaml(guess.separator)).replace('<unit>', unit)}" for own in operators
    ]
    if tags:
        lines.append(f"    tags: [{tags}]")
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
