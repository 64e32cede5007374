"""Running the cases on every engine that is present."""

import math
import tempfile
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq

from gpu_etl.dataset import Dataset
from gpu_etl.doctor import diagnose
from gpu_etl.errors import DataError, GpuEtlWarning
from gpu_etl.runtime.clusters import cluster
from gpu_etl.runtime.reporting import Reporter, reporter, reporting_to
from gpu_etl.selftest import on_gpu
from gpu_etl.selftest.cases import Case, cases
from gpu_etl.verification import verify_path
from gpu_etl.workflow import Workflow


class _Quiet(Reporter):
    def notify(self, message: str) -> None:
        """Some cases use the host's reader on purpose."""


def selftest() -> dict[str, Any]:
    """docs/cli.md lists the keys."""
    diagnosis, progress = diagnose(), reporter()
    has_gpu = diagnosis["machines"][0]["reason"] is None
    checks = []

    def check(engine: str, name: str, function: Callable[[], str | None]) -> None:
        try:
            passed, detail = True, function()
        except Exception as error:
            passed, detail = False, f"{type(error).__name__}: {error}"
        checks.append({"engine": engine, "name": name, "passed": passed, "detail": detail})
        progress.note(f"{engine}, {name}: {'ok' if passed else 'FAILED'}")

    with tempfile.TemporaryDirectory() as name, reporting_to(_Quiet()), warnings.catch_warnings():
        warnings.simplefilter("ignore", GpuEtlWarning)
        folder = Path(name)

        def run_cases(engine: str) -> None:
            spilling: dict[str, Any] = {"device_memory_limit": on_gpu.SPILL_LIMIT} if engine == "gpu" else {}
            with cluster(engine=engine, workers=1 if spilling else 2, **spilling) as running:
                for number, case in enumerate(cases()):
                    check(engine, case.name, partial(check_case, case, folder / f"{engine}-{number}"))
                if spilling:
                    check(engine, "spilling", partial(on_gpu.check_spilling, running.client))

        for engine in ["cpu", "gpu"] if has_gpu else ["cpu"]:
            check(engine, "start and stop", partial(run_cases, engine))
        if has_gpu:
            check("gpu", "speed", partial(on_gpu.compare_speed, folder))
    return {"passed": all(c["passed"] for c in checks), "gpu_tested": has_gpu, "checks": checks, "doctor": diagnosis}


def check_case(case: Case, folder: Path) -> None:
    folder.mkdir()
    if isinstance(case.data, str):
        (folder / "data").write_bytes(case.data.encode())
    else:
        pq.write_table(case.data, folder / "data", row_group_size=None if case.write else 400)
    try:
        result = Workflow(case.graph).fit_transform(Dataset(folder / "data", **case.read))
        manifest = result.to_parquet(folder / "out", **case.write)
    except DataError as error:
        if case.error and case.error in str(error):
            return
        raise
    _require(not case.error, f"expected the error '{case.error}'")
    # This reads the files back on the CPU, and so shows that they hold what the digests were taken of.
    problems = verify_path(str(folder / "out"))[0]["problems"]
    _require(not problems, " ".join(problems))
    digests = manifest["fingerprint"], manifest["order_digest"]
    _require(case.digests in (None, digests), f"the digests are {digests}, and should be {case.digests}")
    if case.near:
        values = pq.read_table(folder / "out")[0].to_pylist()
        for value, expected in zip(values, case.near, strict=True):
            close = value == expected or (
                None not in (value, expected) and math.isclose(value, expected or 0, rel_tol=2**-23)
            )
            _require(close, f"got {value}, and expected {expected}")


def _require(holds: bool, problem: str) -> None:
    if not holds:
        raise AssertionError(problem)
