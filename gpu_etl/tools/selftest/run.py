"""`gpu-etl selftest`: choosing the checks, running them one by one, and keeping the report."""

import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from dask.system import CPU_COUNT

from gpu_etl.clusters.local_workers import survey_for_workers
from gpu_etl.clusters.options import ClusterOptions
from gpu_etl.core.errors import ClusterError, WorkflowError
from gpu_etl.core.names import suggest
from gpu_etl.engines.gpu.survey import Problem
from gpu_etl.tools.doctor import diagnose
from gpu_etl.tools.selftest import criteo, exchanges, jobs, kernels, on_cluster, operators, with_cudf
from gpu_etl.tools.selftest.checks import Check, Outcome
from gpu_etl.tools.selftest.isolation import Isolation

SECTIONS = "kernels", "operators", "cluster", "cudf", "criteo"
QUICK_SECTIONS = "operators", "cluster", "criteo"
FULL_ROWS = 50_000_000
QUICK_ROWS = 4_000_000
LEAST_ROWS = 100

Report = dict[str, Any]


def selftest(
    full: bool = False, rows: int | None = None, only: Sequence[str] = (), timeout: int | None = None
) -> Iterator[Report]:
    """Run the checks, and yield the report so far: at the start, after each check, and at the end.

    With `full` or `only`, a GPU that cannot be used is an error, which follows the first report.
    docs/cli.md lists the report's keys.
    """
    rows = _checked_rows(rows, full)
    sections = _chosen_sections(full, only)
    problem = survey_for_workers(ClusterOptions()).problem
    diagnosis = diagnose()
    [machine] = diagnosis["machines"]
    obstacles = _obstacles(sections, problem, machine)
    report: Report = {"finished": False, "passed": False, "gpu_tested": problem is None, "cores": CPU_COUNT}
    report |= {"checks": [], "not_tested": list(obstacles.values()), "doctor": diagnosis}
    yield report

    if problem and (full or only):
        raise ClusterError(f"The GPU cannot be tested: {problem.reason}.\nTo fix it: {problem.fix}")
    if only and obstacles:
        raise ClusterError(f"{obstacles['cudf']}\nTo fix it: {machine['cudf_fix']}")
    sections = [section for section in sections if section not in obstacles]

    if problem is None:
        trial = Outcome(machine["reason"] is None, 0.0, machine["reason"])
        report["checks"].append(_entry("trial", "gpu", "start the engine", trial))
        yield report
    with tempfile.TemporaryDirectory(prefix="gpu-etl-selftest-") as folder:
        for section in sections:
            with closing(Isolation()) as isolation:
                for check in _checks(section, Path(folder, section), rows, has_gpu=problem is None):
                    outcome = isolation.run(replace(check, seconds=timeout or check.seconds))
                    report["checks"].append(_entry(section, check.engine, check.name, outcome))
                    yield report
    yield report | {"finished": True, "passed": all(check["passed"] for check in report["checks"])}


def _obstacles(sections: Sequence[str], problem: Problem | None, machine: Mapping[str, Any]) -> dict[str, str]:
    """Give the reason for each of these sections that cannot be run on this machine."""
    if problem:
        return {name: f"The {name} section was not run: {problem.reason}." for name in sections if name != "operators"}
    # With a traceback, cuDF is there and broken, which its checks report as failures.
    if "cudf" in sections and machine["cudf_reason"] and not machine["traceback"]:
        return {"cudf": f"cuDF's Parquet and frames were not tested: {machine['cudf_reason']}."}
    return {}


def _checked_rows(rows: int | None, full: bool) -> int:
    """Give the value of --rows, or its default."""
    if rows is None:
        return FULL_ROWS if full else QUICK_ROWS
    if rows < LEAST_ROWS:
        raise WorkflowError(f"--rows is {rows}, and must be at least {LEAST_ROWS}.")
    return rows


def _chosen_sections(full: bool, only: Sequence[str]) -> list[str]:
    """Give the sections that the flags ask for, in the order in which they run."""
    for name in only:
        if name not in SECTIONS:
            raise WorkflowError(f"--only names '{name}', which is not a section. {suggest(name, SECTIONS)}")
    wanted = only or (SECTIONS if full else QUICK_SECTIONS)
    return [section for section in SECTIONS if section in wanted]


def _checks(section: str, folder: Path, rows: int, has_gpu: bool) -> list[Check]:
    """List the checks of one section."""

    def whole_operators() -> list[Check]:
        engines = ["cpu", "gpu"] if has_gpu else ["cpu"]
        stored = [check for own in engines for check in operators.checks(own) + jobs.checks(own, folder / own)]
        return stored + exchanges.checks() if has_gpu else stored

    makers: dict[str, Callable[[], list[Check]]] = {
        "kernels": lambda: kernels.checks(min(rows, kernels.ROWS)),
        "operators": whole_operators,
        "cluster": lambda: on_cluster.checks(folder),
        "cudf": lambda: with_cudf.checks(folder, min(rows, with_cudf.ROWS)),
        "criteo": lambda: criteo.checks(folder, rows),
    }
    return makers[section]()


def _entry(section: str, engine: str, name: str, outcome: Outcome) -> dict[str, Any]:
    """Give one check's entry in the report."""
    return {"section": section, "engine": engine, "name": name, **asdict(outcome), "seconds": round(outcome.seconds, 2)}
