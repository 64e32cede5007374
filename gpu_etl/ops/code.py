"""Users' functions and classes, by their import paths. Importing one runs its module, so it takes trust."""

import hashlib
import inspect
import pickle
import sys
import sysconfig
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property, partial, reduce
from importlib import import_module
from types import CodeType, ModuleType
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
    if isinstance(value, staticmethod | classmethod):
        return _describe(value.__func__, seen)
    if isinstance(value, property):
        return _describe(value.fget, seen)
    if isinstance(value, cached_property):
        return _describe(value.func, seen)
    if inspect.ismodule(value):
        return value.__name__
    if inspect.iscode(value):
        return _describe([value.co_code, value.co_consts, value.co_names], seen)
    if not (inspect.isfunction(value) or inspect.isclass(value)):
        return _describe_object(value, seen)
    if id(value) in seen or _is_installed(value):
        return value.__module__, value.__qualname__
    parts = _parts_of_function(value) if inspect.isfunction(value) else _parts_of_class(value)
    return _describe(parts, seen | {id(value)})


def _describe_object(value: Any, seen: set[int]) -> Any:
    """Describe an object by its class and its pickle, which is only hashed. One that has none goes by its class."""
    with suppress(Exception):
        return _describe(type(value), seen), hashlib.sha256(pickle.dumps(value, protocol=5)).hexdigest()
    return _describe(type(value), seen)


def _is_installed(code: Any) -> bool:
    """Tell whether a function or class has an import path in Python itself, or in an installed package."""
    return import_path(code) is not None and _is_library(sys.modules[code.__module__])


def _is_library(module: ModuleType) -> bool:
    """Tell whether a module belongs to Python itself or to an installed package, and so is not the user's own."""
    if module.__name__ == "__main__":
        return False
    # A folder without `__init__.py` has only a path, and a built-in module has neither.
    place = getattr(module, "__file__", None) or next(iter(vars(module).get("__path__", ())), None)
    return place is None or place.startswith(_LIBRARY_FOLDERS) or module.__name__.partition(".")[0] == "gpu_etl"


def _parts_of_function(function: Any) -> list[Any]:
    body = function.__code__
    if function.__name__ != "<lambda>":
        with suppress(OSError):
            body = inspect.getsource(body)  # unlike its bytecode, this stays the same from one Python to the next
    captured = []
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # the variable was never assigned
            captured.append(cell.cell_contents)
    names = _names_in(function.__code__)
    used = {name: function.__globals__[name] for name in names if name in function.__globals__}
    in_modules = _members_of_modules([*captured, *used.values()], names)
    return [body, function.__defaults__, function.__kwdefaults__, captured, used, in_modules]


def _members_of_modules(values: Sequence[Any], names: Sequence[str]) -> dict[str, Any]:
    """Find what these names stand for in any of the values that is a module of the user's, and in its own modules."""
    members = {}
    waiting = list(values)
    while waiting:
        module = waiting.pop()
        if not inspect.ismodule(module) or _is_library(module):
            continue
        for name in names:
            path = f"{module.__name__}.{name}"
            if name in vars(module) and path not in members:
                members[path] = vars(module)[name]
                waiting.append(members[path])
    return members


def _names_in(code: CodeType) -> list[str]:
    """List the global names and the attributes that some code uses, with any code that is nested in it."""
    nested = (name for constant in code.co_consts if inspect.iscode(constant) for name in _names_in(constant))
    return sorted({*code.co_names, *nested})


def _parts_of_class(kind: type) -> list[Any]:
    """Give a class's bases, methods and constants, without the members that Python adds to it."""
    members = {name: member for name, member in vars(kind).items() if name == "__call__" or not name.startswith("__")}
    return [kind.__bases__, members]
