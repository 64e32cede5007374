"""Binds each call that the engine makes to the stand-in against the real library's signature, where it is installed."""

import ast
import importlib
import importlib.util
import inspect
import re
import sys
from enum import Enum
from functools import cache, wraps
from pathlib import Path
from types import FunctionType, SimpleNamespace

from tests.stand_in.unbound import UNBOUND

imitated = set()  # every name that the stand-in claims the real libraries have


class WrongCall(BaseException):
    """Not an Exception, so that none of the engine's fallbacks can swallow it."""


def is_installed(library):
    return importlib.machinery.PathFinder.find_spec(library) is not None


def resolve(name):
    library, *path = name.split(".")
    found = importlib.import_module(library)
    for part in path:
        found = getattr(found, part)
    return found


def _from_stub(owner, name):
    """Cython's classes have no signature, but RAPIDS ships stubs for them."""
    stub = Path(sys.modules[owner.__module__].__file__.split(".cpython")[0].removesuffix(".abi3.so") + ".pyi")
    text = stub.read_text() if stub.exists() else ""
    # Stubs may use syntax that this Python lacks, so only the one class is parsed.
    found = re.search(rf"^class {owner.__name__}[:(].*?(?=^[a-z@]|\Z)", text, re.MULTILINE | re.DOTALL)
    for node in ast.parse(found[0]).body[0].body if found else ():
        if getattr(node, "name", None) == name:
            given, kind = node.args.args, inspect.Parameter.POSITIONAL_OR_KEYWORD
            defaults = [inspect.Parameter.empty] * (len(given) - len(node.args.defaults)) + [None] * len(
                node.args.defaults
            )
            return inspect.Signature(
                [inspect.Parameter(a.arg, kind, default=d) for a, d in zip(given, defaults, strict=True)]
            )
    return None


@cache
def real_signature(name):
    """A method's includes `self`. None if there is none, or if it is only (*args, **kwargs)."""
    owner, _, member = name.rpartition(".")
    try:
        signature = inspect.signature(resolve(name))
    except (ValueError, TypeError):
        signature = None
    if signature and any(
        p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD) and n != "self" for n, p in signature.parameters.items()
    ):
        return signature
    if signature and all(p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in signature.parameters.values()):
        return signature
    return _from_stub(resolve(owner), member) if isinstance(resolve(owner), type) else None


@cache
def bind(name, positional, keywords):
    if not is_installed(name.split(".")[0]):
        return
    signature = real_signature(name)
    if signature is None:
        if name not in UNBOUND:
            raise WrongCall(f"{name} has no signature to check against. List it in unbound.py.")
        return
    try:
        signature.bind(*[None] * positional, **dict.fromkeys(keywords))
    except TypeError as error:
        raise WrongCall(f"{name}{signature}: {error}") from None
    if unnamed := set(keywords) - set(signature.parameters):  # **kwargs would take any spelling
        raise WrongCall(f"{name} does not name {unnamed}")


def _checked(name, function, skip=0):
    @wraps(function)
    def call(*arguments, **keywords):
        if sys._getframe(1).f_globals["__name__"].startswith("gpu_etl."):
            bind(name, len(arguments) - skip, tuple(keywords))
        return function(*arguments, **keywords)

    return call


def _check_methods(name, kind):
    if issubclass(kind, Enum):
        imitated.update(f"{name}.{member}" for member in kind.__members__)
        return
    for member, value in list(vars(kind).items()):
        path = f"{name}.{member}"
        if member.startswith("_") and member != "__init__":
            continue
        imitated.add(path)
        if isinstance(value, FunctionType):
            setattr(kind, member, _checked(path, value))
        elif isinstance(value, staticmethod):
            setattr(kind, member, staticmethod(_checked(path, value.__func__)))


def imitating(name, source):
    """The library, from a module's `__all__`. A class in lower case, but for `ndarray` and its like, is a submodule."""
    library = SimpleNamespace()
    for member in getattr(source, "__all__", None) or [member for member in vars(source) if not member.startswith("_")]:
        path, value = f"{name}.{member}", getattr(source, member)
        imitated.add(path)
        if (
            isinstance(value, type)
            and member.islower()
            and "__init__" not in vars(value)
            and value.__module__.startswith("tests")
        ):
            value = imitating(path, value)
        elif isinstance(value, type) and value.__module__.startswith("tests") and "_checked" not in vars(value):
            _check_methods(path, value)
            value._checked = True
        elif isinstance(value, FunctionType):
            value = _checked(path, value)
        setattr(library, member, value)
    return library
