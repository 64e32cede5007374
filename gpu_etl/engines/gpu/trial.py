"""Proving that the GPU engine works in a process. Its libraries import happily where they cannot compute."""

import os
import pickle
import subprocess
import sys
import tempfile
import threading
import traceback
from dataclasses import replace
from pathlib import Path
from typing import Any

from gpu_etl.core.errors import ClusterError
from gpu_etl.engines.gpu.survey import Problem, Verdict, install_command, survey

TRIAL_SECONDS = 300

_lock = threading.Lock()
_outcome: tuple[Verdict, Any] | None = None


def verdict_here() -> Verdict:
    """Give this process's verdict. The first call makes a CUDA context, if the survey finds nothing wrong."""
    return _tried()[0]


def loaded_engine() -> Any:
    """Give this process's GPU engine, and raise if it cannot run here."""
    verdict, engine = _tried()
    if verdict.problem:
        raise ClusterError(
            f"A worker that joined the GPU job cannot run it: {verdict.problem.reason}. Remove it from the cluster, "
            "or set the engine to cpu."
        )
    return engine


def _tried() -> tuple[Verdict, Any]:
    """Give the verdict and the engine, or None for the engine. The trial runs only once in a process."""
    global _outcome
    with _lock:
        if _outcome is None:
            verdict = survey(first_only=True)
            _outcome = (verdict, None) if verdict.problem else _try_engine(verdict)
        return _outcome


def _try_engine(verdict: Verdict) -> tuple[Verdict, Any]:
    """Make the engine, and have it compute something. Gives the verdict, and the engine if that worked."""
    try:
        from gpu_etl.engines.gpu.engine import GpuEngine

        engine = GpuEngine()
        _compute_something(engine)
        memory = min(engine.available_bytes(), verdict.cards[0].total)
    except Exception as error:  # a broken install can raise anything
        return _explain_failure(replace(verdict, traceback=traceback.format_exc()), _summary(error)), None
    return _try_cudf(replace(verdict, memory=memory), engine), engine


def _try_cudf(verdict: Verdict, engine: Any) -> Verdict:
    """Give the engine cuDF if that works too. The engine runs either way."""
    if verdict.cudf_problem:
        return verdict
    try:
        engine.use_cudf()
    except Exception as error:
        reason = f"cuDF is installed but does not work ({_summary(error)})"
        problem = Problem(reason, install_command(verdict, verdict.cards))
        return replace(verdict, cudf_problem=problem, traceback=traceback.format_exc())
    return verdict


def _summary(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line:.300}"


def _compute_something(engine: Any) -> None:
    """Use RMM, CuPy and a compiled kernel, since each can be broken alone."""
    import pyarrow as pa

    from gpu_etl.engines.steps import Fill, Scale

    scaled = engine.apply_steps(engine.from_arrow(pa.array([5, None, 3])), "int64", [Fill(9), Scale(1, 2)])[0]
    found = engine.to_arrow(engine.take(scaled, engine.sort_order([scaled], [False]))).to_pylist()
    if found != [1, 2, 4]:
        raise ArithmeticError(f"it gave {found} for [1, 2, 4]")


def _explain_failure(verdict: Verdict, error: str) -> Verdict:
    """Give a failed verdict, with the likeliest cause and fix for this error text."""
    text = error.lower().replace("_", " ")
    reinstall = install_command(verdict, verdict.cards)
    if "out of memory" in text or "memoryerror" in text:
        return verdict.failed(f"{verdict.cards[0]} is full ({error})", "stop what nvidia-smi shows to be using it")
    if "no kernel image" in text or "nokernelimage" in text:
        return verdict.failed(f"this CuPy was not built for {verdict.cards[0]} ({error})", reinstall)
    if any(sign in text for sign in ("insufficient", "ptx", "driver version", "nvjitlink")):
        return verdict.failed(f"CUDA mismatch ({error})", f"update the NVIDIA driver, or {reinstall}")
    return verdict.failed(f"the GPU libraries are installed but do not work ({error})", reinstall)


def verdict_apart(surveyed: Verdict) -> Verdict:
    """Try the first card in a process of its own, so that this one gets no context and cannot crash."""
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": surveyed.cards[0].uuid, "PYTHONPATH": os.pathsep.join(sys.path)}
    with tempfile.TemporaryDirectory() as folder:
        answer = Path(folder) / "verdict"
        try:
            command = [sys.executable, "-m", __name__, str(answer)]
            status = subprocess.run(command, env=environment, capture_output=True, timeout=TRIAL_SECONDS).returncode
        except subprocess.TimeoutExpired:
            return _explain_failure(surveyed, f"a trial gave no answer in {TRIAL_SECONDS} s")
        if not answer.exists():
            return _explain_failure(surveyed, f"a trial crashed with status {status}")
        tried = pickle.loads(answer.read_bytes())
    surveyed = replace(surveyed, traceback=tried.traceback)
    if tried.problem:
        return surveyed.failed(tried.problem.reason, tried.problem.fix)
    return replace(surveyed, cudf_problem=surveyed.cudf_problem or tried.cudf_problem)


if __name__ == "__main__":
    Path(sys.argv[1]).write_bytes(pickle.dumps(verdict_here()))
