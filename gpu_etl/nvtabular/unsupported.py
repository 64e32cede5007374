"""Errors for the parts of NVTabular that have another form here."""

from collections.abc import Callable
from typing import Any

from gpu_etl.core.errors import WorkflowError


class Unsupported(WorkflowError, AttributeError):
    """A name of NVTabular's that has another form here. It is an AttributeError too, so that `hasattr` works."""


def refusing(module: str, **ways: str) -> Callable[[str], Any]:
    """Make a module's `__getattr__`, which says what to use in place of each name in `ways`."""

    def refuse(name: str) -> Any:
        if name in ways:
            raise Unsupported(f"{module} has no {name}. {ways[name]}")
        raise AttributeError(f"module {module!r} has no attribute {name!r}")

    return refuse
