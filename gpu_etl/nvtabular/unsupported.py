"""Errors for the parts of NVTabular that have another form here."""

from collections.abc import Callable
from typing import Any

from gpu_etl.core.errors import WorkflowError


class Unsupported(WorkflowError, AttributeError):
    """It is an AttributeError too, so that `hasattr` works."""


def refusing(module: str, **ways: str) -> Callable[[str], Any]:
    """A module's `__getattr__`."""

    def refuse(name: str) -> Any:
        if name in ways:
            raise Unsupported(f"{module} has no {name}. {ways[name]}")
        raise AttributeError(f"module {module!r} has no attribute {name!r}")

    return refuse
