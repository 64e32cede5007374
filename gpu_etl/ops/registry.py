"""Operators by the key that workflow files and saved workflows use."""

import inspect
import re
from dataclasses import MISSING, fields
from typing import Any

from gpu_etl import ops
from gpu_etl.core.errors import OptionError
from gpu_etl.core.names import suggest
from gpu_etl.ops.base import Operator


def key_of(kind: type[Operator]) -> str:
    """Give an operator's key, which is its class's name in snake case."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", kind.__name__).lower()


_PUBLIC = [getattr(ops, name) for name in ops.__all__]
_CLASSES = [member for member in _PUBLIC if isinstance(member, type)]
OPERATORS: dict[str, type[Operator]] = {key_of(kind): kind for kind in _CLASSES if not inspect.isabstract(kind)}
OPERATORS["log"] = ops.LogOp


def operator_named(key: str) -> type[Operator]:
    """Find the operator's class for a key, or suggest the nearest key."""
    if key not in OPERATORS:
        raise OptionError(f"There is no operator '{key}'. {suggest(key, OPERATORS)}")
    return OPERATORS[key]


def option_mapping(kind: type[Operator], options: Any) -> Any:
    """Spell out a workflow file's short form, in which a lone value is the first option, as in `filter: x > 0`.

    A number counts only if that option is required. Any other value comes back as it is, for the caller to refuse.
    """
    if options is None or isinstance(options, dict):
        return dict(options or {})
    if not fields(kind):
        return options
    first = fields(kind)[0]
    is_short_form = isinstance(options, str | list) or first.default is MISSING
    return {first.name: options} if is_short_form and not first.kw_only else options
