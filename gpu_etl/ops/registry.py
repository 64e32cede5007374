"""Operators by the key that workflow files and saved workflows use."""

import re
from typing import Any

from gpu_etl import ops
from gpu_etl.errors import OptionError
from gpu_etl.names import suggest
from gpu_etl.ops.base import Operator


def key_of(kind: type[Operator]) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", kind.__name__).lower()


OPERATORS: dict[str, type[Operator]] = {key_of(getattr(ops, name)): getattr(ops, name) for name in ops.__all__}
OPERATORS["log"] = ops.LogOp


def make_operator(key: str, options: Any) -> Operator:
    if key not in OPERATORS:
        raise OptionError(f"There is no operator '{key}'. {suggest(key, OPERATORS)}")
    return OPERATORS[key].from_mapping({} if options is None else options, key)
