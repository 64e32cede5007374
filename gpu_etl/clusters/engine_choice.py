"""Which engine runs. It follows from what the workers say, since the client may be a laptop."""

import asyncio
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from gpu_etl.clusters import preflight
from gpu_etl.core.errors import ClusterError, WorkflowError
from gpu_etl.core.names import suggest
from gpu_etl.engines import gpu_engine, host_engine
from gpu_etl.engines.base import Engine
from gpu_etl.engines.gpu import trial
from gpu_etl.engines.gpu.survey import Problem, Verdict

ENGINES = "auto", "gpu", "cpu"
HERE = "this machine"


@dataclass(frozen=True)
class Choice:
    """The engine that a cluster runs, and the evidence for choosing it."""

    engine: Engine
    fallback: Problem | None = None  # why `auto` did not choose the GPU
    verdicts: Mapping[str, Verdict] = field(default_factory=dict)  # by worker

    @property
    def reason(self) -> str | None:
        return self.fallback.reason if self.fallback else None

    @property
    def cudf_problem(self) -> Problem | None:
        """Why the GPU engine runs without cuDF, on the first worker where it does."""
        if self.fallback:
            return None
        problems = (verdict.cudf_problem for _, verdict in sorted(self.verdicts.items()))
        return next(filter(None, problems), None)


def wanted_engine(given: str | None) -> str:
    """Give the engine that was asked for: the given one, else GPU_ETL_ENGINE, else "auto"."""
    wanted = given or os.environ.get("GPU_ETL_ENGINE") or "auto"
    if wanted not in ENGINES:
        raise WorkflowError(f"GPU_ETL_ENGINE is wrong: '{wanted}' is not a valid choice. {suggest(wanted, ENGINES)}")
    return wanted


def choose(wanted: str, verdicts: Mapping[str, Verdict]) -> Choice:
    """Choose the engine from the workers' verdicts. Raises if "gpu" is wanted and cannot be had.

    One job has one engine, so a single worker without a usable GPU puts them all on the CPU.
    """
    unfit = {worker: verdict.problem for worker, verdict in sorted(verdicts.items()) if verdict.problem}
    if not unfit:
        return Choice(gpu_engine(), None, verdicts)
    worker, problem = next(iter(unfit.items()))
    if len(unfit) < len(verdicts) or len(set(unfit.values())) > 1:
        share = f"{len(unfit)} of {len(verdicts)} workers cannot use a GPU"
        problem = Problem(f"{share}; on {worker}, {problem.reason}", problem.fix)
    elif worker != HERE:
        problem = Problem(f"on the workers, {problem.reason}", problem.fix)
    if wanted == "gpu":
        raise ClusterError(f"The GPU engine cannot run: {problem.reason}.\nTo fix it: {problem.fix}")
    return Choice(host_engine(), problem, verdicts)


def ask_workers(client: Any) -> dict[str, Verdict]:
    """Have each worker try the GPU engine, and give their verdicts by address."""
    verdicts = preflight.ask(client, _worker_verdict, seconds=trial.TRIAL_SECONDS)
    for verdict in verdicts.values():
        if isinstance(verdict, Exception):
            raise verdict
    return verdicts


async def _worker_verdict() -> Verdict:
    """Try the GPU engine on a thread: that takes seconds, in which the worker must go on answering the scheduler."""
    return await asyncio.to_thread(trial.verdict_here)
