"""Work on Arrow arrays that the host does for either engine."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from gpu_etl.engines.base import Column, Counted, Engine
from gpu_etl.engines.notes import note


def on_host(engine: Engine, what: str, *columns: Column) -> list[Any]:
    """Give columns as Arrow arrays. If that takes them off a device, note that the host computes `what`."""
    if engine.name != "cpu":
        note(f"The host computes {what}.")
    return [engine.to_arrow(column) for column in columns]


@dataclass(frozen=True)
class OnHost:
    """A function of Arrow arrays, as a computation for any engine."""

    label: str
    function: Callable[..., Any]

    def __call__(self, engine: Engine, *columns: Column) -> Column:
        result = self.function(*on_host(engine, self.label, *columns))
        if isinstance(result, Counted):
            return Counted(engine.from_arrow(result.column), result.nonfinite)
        if isinstance(result, dict):
            return {name: engine.from_arrow(array) for name, array in result.items()}
        return engine.from_arrow(result)
