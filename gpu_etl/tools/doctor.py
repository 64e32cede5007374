"""Which engine would run, and why: on this machine, or on a cluster's workers."""

import importlib.metadata
import platform
from dataclasses import asdict
from typing import Any

from gpu_etl.clusters.cluster import Cluster
from gpu_etl.clusters.engine_choice import HERE, ask_workers, choose, wanted_engine
from gpu_etl.clusters.local_workers import survey_for_workers
from gpu_etl.clusters.options import ClusterOptions
from gpu_etl.engines.gpu import trial
from gpu_etl.engines.gpu.survey import Verdict
from gpu_etl.version import __version__

_PACKAGES = "dask", "distributed", "numba", "numpy", "pandas", "pyarrow"


def diagnose(scheduler: str | None = None, **tls: Any) -> dict[str, Any]:
    """Report which engine would run here or on a scheduler's workers, and why. docs/cli.md lists the keys."""
    if scheduler:
        with Cluster(ClusterOptions(engine="cpu", scheduler=scheduler, **tls)) as cluster:
            cluster._workers()
            verdicts = ask_workers(cluster.client)
            versions = cluster.client.run(_versions)
    else:
        verdict = survey_for_workers(ClusterOptions())
        verdicts = {HERE: verdict if verdict.problem else trial.verdict_apart(verdict)}
        versions = {HERE: _versions()}
    choice = choose("auto", verdicts)
    wanted = wanted_engine(None)
    engine: str | None = choice.engine.name
    reason = choice.reason
    fix = choice.fallback.fix if choice.fallback else None
    if wanted == "cpu" and not choice.fallback:
        engine = "cpu"
        reason = "GPU_ETL_ENGINE is cpu"
        fix = "unset GPU_ETL_ENGINE"
    elif wanted == "gpu" and choice.fallback:
        engine = None  # a job would be refused
    machines = [_machine(name, verdict, versions.get(name, {})) for name, verdict in sorted(verdicts.items())]
    return {"engine": engine, "reason": reason, "fix": fix, "machines": machines}


def _versions() -> dict[str, str]:
    """Give the versions of this process's system, Python and main packages."""
    system = {"system": platform.platform(), "python": platform.python_version(), "gpu-etl": __version__}
    return system | {name: importlib.metadata.version(name) for name in _PACKAGES}


def _machine(name: str, verdict: Verdict, versions: dict[str, str]) -> dict[str, Any]:
    """Describe one machine for the report: its cards, its versions, and what keeps it from using them."""
    hardware = verdict.hardware
    return {
        "name": name,
        "driver": hardware.driver,
        "cuda": "{}.{}".format(*hardware.cuda) if hardware.driver else None,
        "cuda_visible_devices": hardware.visible,
        "cards": [asdict(card) | {"capability": "{}.{}".format(*card.capability)} for card in hardware.cards],
        "versions": versions | dict(verdict.packages),
        "reason": verdict.problem and verdict.problem.reason,
        "fix": verdict.problem and verdict.problem.fix,
        "cudf_reason": verdict.cudf_problem and verdict.cudf_problem.reason,
        "cudf_fix": verdict.cudf_problem and verdict.cudf_problem.fix,
        "traceback": verdict.traceback,
    }
