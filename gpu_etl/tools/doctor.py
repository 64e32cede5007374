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
    """docs/cli.md lists the keys."""
    if scheduler:
        with Cluster(ClusterOptions(engine="cpu", scheduler=scheduler, **tls)) as cluster:
            cluster._workers()
            verdicts, versions = ask_workers(cluster.client), cluster.client.run(_versions)
    else:
        verdict = survey_for_workers(ClusterOptions())
        verdicts, versions = {HERE: verdict if verdict.problem else trial.verdict_apart(verdict)}, {HERE: _versions()}
    choice, wanted = choose("auto", verdicts), wanted_engine(None)
    overruled = wanted == "cpu" and not choice.fallback
    return {
        "engine": "cpu" if overruled else None if wanted == "gpu" and choice.fallback else choice.engine.name,
        "reason": "GPU_ETL_ENGINE is cpu" if overruled else choice.reason,
        "fix": "unset GPU_ETL_ENGINE" if overruled else choice.fallback and choice.fallback.fix,
        "machines": [_machine(name, verdict, versions.get(name, {})) for name, verdict in sorted(verdicts.items())],
    }


def _versions() -> dict[str, str]:
    system = {"system": platform.platform(), "python": platform.python_version(), "gpu-etl": __version__}
    return system | {name: importlib.metadata.version(name) for name in _PACKAGES}


def _machine(name: str, verdict: Verdict, versions: dict[str, str]) -> dict[str, Any]:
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
