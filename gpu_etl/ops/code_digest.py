"""Telling whether a user's code has changed, by a digest of it and of all that it refers to."""

import hashlib
import inspect
import pickle
import sys
import sysconfig
from collections.abc import Sequence
from contextlib import suppress
from functools import cache, cached_property, partial
from types import CodeType, ModuleType
from typing import Any

from gpu_etl.ops.code import import_path

_LIBRARY_FOLDERS = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_CACHED_FUNCTION: Any = type(cache(len))


def code_digest(value: Any) -> str:
    """Hash a user's function, class or object, alike in every process, so that a later fit can tell if it has changed.

    A function counts with the values and the helpers that it refers to. One of an installed package goes by its path.
    """
    return hashlib.sha256(repr(_Describer().describe(value)).encode()).hexdigest()[:16]


class _Describer:
    """Turns a value into plain data that follows from it. Values may refer to themselves, and share their parts."""

    def __init__(self) -> None:
        self._open: list[int] = []  # the ids of the values that are being described, the outermost first
        self._digests: dict[Any, str] = {}  # of the functions and classes that have been described

    def describe(self, value: Any) -> Any:
        """Describe any value. One that is met again inside itself is given by its depth on the way there."""
        if value is None or isinstance(value, int | float | str | bytes):
            return value
        if id(value) in self._open:
            return "refers back", self._open.index(id(value))
        self._open.append(id(value))
        try:
            return self._describe_parts(value)
        finally:
            self._open.pop()

    def _describe_parts(self, value: Any) -> Any:
        """Describe a container by its items, a wrapper by the function that it wraps, and a module by its name."""
        if isinstance(value, list | tuple):
            return [self.describe(item) for item in value]
        if isinstance(value, set | frozenset):
            return sorted(repr(self.describe(item)) for item in value)
        if isinstance(value, dict):
            return self.describe(list(value.items()))
        if isinstance(value, partial):
            return self.describe([value.func, value.args, value.keywords])
        if isinstance(value, staticmethod | classmethod | _CACHED_FUNCTION):
            return self.describe(value.__wrapped__)
        if isinstance(value, property):
            return self.describe(value.fget)
        if isinstance(value, cached_property):
            return self.describe(value.func)
        if inspect.ismodule(value):
            return value.__name__
        if inspect.iscode(value):
            return self.describe([value.co_code, value.co_consts, value.co_names])
        if inspect.isfunction(value) or inspect.isclass(value):
            return self._describe_code(value)
        return self._describe_object(value)

    def _describe_code(self, code: Any) -> Any:
        """Describe a function or a class, by its path if it is installed, and else by a digest of its parts."""
        if _is_installed(code):
            return code.__module__, code.__qualname__
        if code not in self._digests:
            parts = _parts_of_function(code) if inspect.isfunction(code) else _parts_of_class(code)
            self._digests[code] = hashlib.sha256(repr(self.describe(parts)).encode()).hexdigest()
        return self._digests[code]

    def _describe_object(self, value: Any) -> Any:
        """Describe an object by its class and its pickle, which is only hashed. One that has none goes by its class."""
        kind = self.describe(type(value))
        with suppress(Exception):
            return kind, hashlib.sha256(pickle.dumps(value, protocol=5)).hexdigest()
        return kind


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
    """Give a function's body, its defaults, and the values that it takes from closures, globals and modules."""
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
    """Give a class's bases, methods and constants, without the special members that Python generates."""
    members = {name: own for name, own in vars(kind).items() if not name.startswith("__") or _is_written_out(own)}
    return [kind.__bases__, members, vars(kind).get("__call__")]


def _is_written_out(member: Any) -> bool:
    """Tell whether a member is a function of the user's, unlike those that `dataclass` adds."""
    return inspect.isfunction(member) and not member.__code__.co_filename.startswith(("<string>", *_LIBRARY_FOLDERS))
