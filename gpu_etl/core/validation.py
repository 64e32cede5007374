"""Checking options with pydantic, and saying what is wrong in the user's words."""

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import MISSING, dataclass, fields
from functools import cache
from typing import Annotated, Any, Literal, Self, get_type_hints

from pydantic import BeforeValidator, ConfigDict, Field, TypeAdapter, ValidationError

from gpu_etl.core.dtypes import parse_dtype
from gpu_etl.core.errors import OptionError, WorkflowError
from gpu_etl.core.names import expand, expand_keys, suggest
from gpu_etl.core.sizes import parse_size

# Replacements in pydantic's messages, made in this order.
_REWORDINGS = {
    "Input should be": "expected",
    "a valid tuple": "a list",
    "dictionary": "mapping",
    "a valid integer": "a whole number",
    "a valid ": "a ",
}


def checked_by(parse: Callable[[Any], Any], accepts: Any = Any) -> BeforeValidator:
    """Make an annotation that passes an option through `parse`. The JSON Schema shows the type `accepts`."""

    def parse_option(value: Any) -> Any:
        try:
            return parse(value)
        except WorkflowError as error:
            raise ValueError(str(error)) from None

    return BeforeValidator(parse_option, json_schema_input_type=accepts)


def one_of(*choices: str) -> BeforeValidator:
    """Make an annotation that takes only these words, and suggests the nearest for any other."""

    def choose(value: Any) -> Any:
        if value not in choices:
            raise WorkflowError(f"'{value}' is not a valid choice. {suggest(str(value), choices)}")
        return value

    return checked_by(choose, accepts=Literal[tuple(map(str, choices))])


def as_list(value: Any) -> list[Any]:
    """Read an option that is a list, for which a lone value may stand."""
    return list(value) if isinstance(value, list | tuple) else [value]


def as_words(value: Any) -> list[str]:
    """Read a list of text, for which a lone word may stand. Numbers count, since YAML reads some names as those."""
    words = list(value) if isinstance(value, Iterable) and not isinstance(value, str | Mapping) else [value]
    if not all(isinstance(word, str | int | os.PathLike) and not isinstance(word, bool) for word in words):
        raise WorkflowError(f"expected text or a list of text, but got {value!r:.80}.")
    return [str(word) for word in words]


def _expand_column_keys(value: Any) -> Any:
    """Spell out the ranges among the keys of a mapping by column. Any other value passes unchanged."""
    return expand_keys({str(key): item for key, item in value.items()}) if isinstance(value, Mapping) else value


def _parse_dtypes(value: Any) -> Any:
    """Check a mapping of types before its ranges are spelt out, so that an error names the key as it was written."""
    if isinstance(value, Mapping):
        for key, spec in value.items():
            try:
                parse_dtype(spec)
            except WorkflowError as error:
                raise WorkflowError(f"{key}: {error}") from None
    return _expand_column_keys(value)


def as_storage_options(value: Any) -> Any:
    """Check storage options. The error quotes nothing, since a slip of the pen may have put a secret anywhere."""
    if value is not None and not (isinstance(value, Mapping) and all(str(key).isidentifier() for key in value)):
        raise WorkflowError("expected a mapping from plain names to values. In YAML, put a space after each colon.")
    return value


by_column = checked_by(_expand_column_keys)
Count = Annotated[int, Field(ge=0)]
Positive = Annotated[int, Field(ge=1)]
Share = Annotated[float, Field(ge=0, le=1)]
Seed = Annotated[int, Field(ge=0, lt=2**64)]
Size = Annotated[int | float, checked_by(parse_size)]
DType = Annotated[str, checked_by(parse_dtype)]
DTypes = Annotated[dict[str, DType], checked_by(_parse_dtypes)]
StorageOptions = Annotated[dict[str, Any] | None, checked_by(as_storage_options)]
Words = Annotated[tuple[str, ...], checked_by(as_words)]
Names = Annotated[tuple[str, ...], checked_by(lambda value: expand(as_words(value)))]


@dataclass(frozen=True)
class Options:
    """A frozen dataclass whose fields are checked against their annotations, from Python and from YAML alike."""

    def __post_init__(self) -> None:
        for name, kind in _annotations(type(self)).items():
            object.__setattr__(self, name, validate(kind, getattr(self, name), name))
        self.check()

    def check(self) -> None:
        """Refuse options that are valid one by one but not together."""

    @classmethod
    def from_mapping(cls, given: object, owner: str) -> Self:
        """Build the options from a mapping, and refuse unknown or missing keys. Errors call them `owner`'s."""
        if not isinstance(given, Mapping):
            raise OptionError(
                f"{owner} takes a mapping with the keys {', '.join(_annotations(cls))}; got {given!r:.80}."
            )
        refuse_unknown(given, _annotations(cls), owner)
        for field in fields(cls):
            if field.name not in given and field.default is MISSING and field.default_factory is MISSING:
                raise OptionError(f"{owner} needs the key '{field.name}'.")
        return cls(**given)


def _annotations(cls: Any) -> dict[str, Any]:
    """Give the annotation of each field of a dataclass."""
    hints = _type_hints(cls, include_extras=True)
    return {field.name: hints[field.name] for field in fields(cls)}


_type_hints = cache(get_type_hints)


def refuse_unknown(given: Iterable[Any], valid: Iterable[str], owner: str) -> None:
    """Refuse the first of the given keys that is not valid, and suggest the nearest that is."""
    valid = list(valid)
    for key in given:
        if key not in valid:
            raise OptionError(f"{owner} has no option '{key}'. {suggest(str(key), valid)}", (key,))


def validate(kind: Any, value: Any, name: str) -> Any:
    """Convert `value` to the type `kind`, or raise an OptionError that names the option."""
    try:
        return _adapter(kind).validate_python(_unwrap_numpy(value))
    except ValidationError as error:
        problem = max(error.errors(), key=_rank_problem)
        raise OptionError(f"{name}: {_word_problem(problem)}", (name, *problem["loc"])) from None


def _rank_problem(problem: Mapping[str, Any]) -> tuple[bool, int, bool]:
    """Rank the errors of a union's members: our parsers' first, then the deepest, and then a float's over an int's."""
    return problem["type"] == "value_error", len(problem["loc"]), "float" in problem["type"]


@cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind, config=ConfigDict(arbitrary_types_allowed=True))


def _unwrap_numpy(value: Any) -> Any:
    """Give NumPy's scalars as Python's, in a list too. Pydantic would take a NumPy integer for a float."""
    if type(value) in (list, tuple):
        return type(value)(map(_unwrap_numpy, value))
    if type(value) is dict:
        return {key: _unwrap_numpy(item) for key, item in value.items()}
    return value.item() if getattr(value, "shape", None) == () and hasattr(type(value), "item") else value


def _word_problem(problem: Mapping[str, Any]) -> str:
    """Put one of pydantic's errors into the words of a workflow file. Our own parsers' messages stay as they are."""
    if problem["type"] == "value_error":
        return str(problem["ctx"]["error"])
    expected = problem["msg"].split(", unable to")[0].split(", got")[0]
    for theirs, ours in _REWORDINGS.items():
        expected = expected.replace(theirs, ours)
    return f"{expected}, but got {problem['input']!r:.80}."
