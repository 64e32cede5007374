"""A cached property that takes no lock. Two threads that ask one object at once may both compute its value."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class unlocked_property(Generic[T]):
    """Computes a value on first use and keeps it, as `functools.cached_property` does.

    On Python 3.11 that one has a single lock for all instances, so threads would take turns at unrelated batches.
    """

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute = compute
        self.__doc__ = compute.__doc__

    def __get__(self, instance: object, owner: type | None = None) -> T:
        if instance is None:
            return self  # type: ignore[return-value]
        value = self._compute(instance)
        vars(instance)[self._compute.__name__] = value
        return value
