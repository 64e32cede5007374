"""Running an operation on a few rows in the calling thread, with no Dask and no scratch space."""

from collections.abc import Callable, Sequence
from typing import Any

from gpu_etl.clusters.cluster import Cluster
from gpu_etl.clusters.engine_choice import Choice
from gpu_etl.clusters.options import ClusterOptions
from gpu_etl.clusters.resources import Resources
from gpu_etl.engines import host_engine
from gpu_etl.engines.base import Engine
from gpu_etl.execution.runner import Runner
from gpu_etl.execution.signals import Channel
from gpu_etl.execution.tasks import Context, Held

_PLENTY = Resources(1, 1 << 40, 1 << 40)
_OPTIONS = ClusterOptions(engine="cpu", processes=False)


class _Here(Cluster):
    def _resources(self) -> Resources:
        return _PLENTY

    def _new_scratch(self) -> None:
        return None


class _Unheard(Channel):
    def advance(self, rows: int, estimated_bytes: int) -> None:
        pass

    def check(self) -> None:
        pass


class InlineRunner(Runner):
    """A runner that calls each task in turn, in this thread."""

    def __init__(self, engine: Engine | None = None) -> None:
        super().__init__(_Here(_OPTIONS, choice=Choice(engine or host_engine())))

    def _run(
        self,
        function: Callable[..., Any],
        shared: Sequence[Any],
        tasks: Sequence[tuple[Sequence[Any], Any]],
        title: str,
        estimated_bytes: int,
        hold: bool = False,
    ) -> tuple[list[Any], Held]:
        context = Context(self.engine, _Unheard("inline"))
        return [function(context, *shared, *own) for own, _ in tasks], Held(())
