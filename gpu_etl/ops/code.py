"""Users' functions and classes, by their import paths. Importing one runs its module, so it takes trust."""

import hashlib
import inspect
import sys
from contextlib import suppress
from functools import reduce
from importlib import import_module
from typing import Any

from gpu_etl.core.errors import WorkflowError


def import_path(code: Any) -> str | None:
    """Give the `module:name` of a function or class, or None if importing that would not lead back to it."""
    module = getattr(code, "__module__", None)
    name = getattr(code, "__qualname__", None)
    if type(code).__name__ == "ufunc":
        module = "numpy"
        name = code.__name__
    with suppress(AttributeError, KeyError):
        if isinstance(name, str) and reduce(getattr, name.split("."), sys.modules[str(module)]) is code:
            return f"{module}:{name}"
    return None


def imported(path: str, is_trusted: bool) -> Any:
    """Import the function or class at `module:name`, if the user trusts the workflow."""
    if not is_trusted:
        raise WorkflowError(
            f"This workflow uses {path}, and importing that runs its code. If you trust it, pass trust_code=True, "
            "or --trust-code."
        )
    module, _, name = path.partition(":")
    try:
        return reduce(getattr, name.split("."), import_module(module))
    except Exception as error:
        raise WorkflowError(
            f"Cannot import {path} ({type(error).__name__}: {error}). Write it as module:name, and install the module "
            "or put its folder in PYTHONPATH, on the workers too."
        ) from error


def source_digest(code: Any) -> str:
    """Hash the file that defines a function or class, so that a job's id changes with it. It is "" if there is none."""
    with suppress(OSError, TypeError):
        return hashlib.sha256(inspect.getsource(sys.modules[code.__module__]).encode()).hexdigest()[:16]
    return ""
