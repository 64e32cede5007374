"""Users' functions and classes, by their import paths. Importing one runs its module, so it takes trust."""

import hashlib
import inspect
import pickle
import sys
import sysconfig
from contextlib import suppress
from functools import partial, reduce
from importlib import import_module
from types import CodeType
from typing import Any

from gpu_etl.core.errors import WorkflowError

_LIBRARY_FOLDERS = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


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


def code_digest(value: Any) -> str:
    """Hash a user's function, class or object, alike in every process, so that a later fit can tell if it has changed.

    A function counts with the values and the helpers that it refers to. One of an installed package goes by its path.
    """
    return hashlib.sha256(repr(_describe(value, set())).encode()).hexdigest()[:16]


def _describe(value: Any, seen: set[int]) -> Any:
    """Give plain data that follows from a value. `seen` has the code on the way here, which may refer to itself."""
    if value is None or isinstance(value, int | float | str | bytes):
        return value
    if isinstance(value, list | tuple):
        return [_describe(item, seen) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(repr(_describe(item, seen)) for item in value)
    if isinstance(value, dict):
        return _describe(list(value.items()), seen)
    if isinstance(value, partial):
        return _describe([value.func, value.args, value.keywords], seen)
    if inspect.ismodule(value):
        return value.__name__
    if inspect.iscode(value):
        return _describe([value.co_code, value.co_consts, value.co_names], seen)
    if not (inspect.isfunction(value) or inspect.isclass(value)):
        return _describe_object(value, seen)
    if id(value) in seen or _is_installed(value):
        return value.__module__, value.__qualname__
    parts = _parts_of_function(value) if inspect.isfunction(value) else _methods_of(value)
    return _describe(parts, seen | {id(value)})


def _describe_object(value: Any, seen: set[int]) -> Any:
    """Describe an object by its class and its pickle, which is only hashed. One that has none goes by its class."""
    with suppress(Exception):
        return _describe(type(value), seen), hashlib.sha256(pickle.dumps(value, protocol=5)).hexdigest()
    return _describe(type(value), seen)


def _is_installed(code: Any) -> bool:
    """Tell whether a function or class has an import path in Python itself, or in an installed package."""
    if import_path(code) is None or code.__module__ == "__main__":
        return False
    file = getattr(sys.modules[code.__module__], "__file__", None)
    return file is None or file.startswith(_LIBRARY_FOLDERS) or code.__module__.startswith("gpu_etl.")


def _parts_of_function(function: Any) -> list[Any]:
    body = function.__code__
    if function.__name__ != "<lambda>":
        with suppress(OSError):
            body = inspect.getsource(body)  # unlike its bytecode, this stays the same from one Python to the next
    captured = [cell.cell_contents for cell in function.__closure__ or ()]
    used = {name: function.__globals__[name] for name in _names_in(function.__code__) if name in function.__globals__}
    return [body, function.__defaults__, function.__kwdefaults__, captured, used]


def _names_in(code: CodeType) -> list[str]:
    """List the global names and the attributes that some code uses, with any code that is nested in it."""
    nested = (name for constant in code.co_consts if inspect.iscode(constant) for name in _names_in(constant))
    return sorted({*code.co_names, *nested})


def _methods_of(kind: type) -> list[Any]:
    methods = [member for name, member in vars(kind).items() if inspect.isfunction(member) and name[:2] != "__"]
    return [kind.__bases__, methods, vars(kind).get("__call__")]
