"""What `doctor` and `selftest` found, as text that can be pasted into a bug ticket."""

from gpu_etl.cli.render import Document, table
from gpu_etl.sizes import format_size


def diagnosis(found: Document) -> str:
    lines = [line for machine in found["machines"] for line in (*_machine(machine), "")]
    if found["engine"] == "gpu":
        return "\n".join([*lines, "Jobs run on the GPU engine. `gpu-etl selftest` checks it against stored results."])
    outcome = "Jobs run on the CPU engine" if found["engine"] else "Jobs fail, since GPU_ETL_ENGINE is gpu"
    return "\n".join([*lines, f"{outcome}: {found['reason']}.", f"To use a GPU: {found['fix']}"])


def _machine(machine: Document) -> list[str]:
    versions = dict(machine["versions"])
    rows = [("system", versions.pop("system", ""))]
    rows += [("driver", f"{machine['driver']}, for CUDA up to {machine['cuda']}" if machine["driver"] else "none")]
    if machine["cuda_visible_devices"] is not None:
        rows += [("visible", f"CUDA_VISIBLE_DEVICES={machine['cuda_visible_devices']}")]
    for card in machine["cards"]:
        memory = f"{format_size(card['free'])} free of {format_size(card['total'])}"
        rows += [(f"GPU {card['index']}", f"{card['name']}, compute capability {card['capability']}, {memory}")]
    rows += [("versions", ", ".join(f"{name} {version}" for name, version in versions.items()))]
    rows += [("GPU engine", f"cannot run: {machine['reason']}" if machine["reason"] else "computed a trial correctly")]
    return [machine["name"], *table(rows), *(machine["traceback"] or "").splitlines()]


def selftest(found: Document) -> str:
    checks = found["checks"]
    rows = [(c["engine"], c["name"], "ok" if c["passed"] else "FAILED", c["detail"] or "") for c in checks]
    if not found["passed"]:
        outcome = f"FAILED: {sum(not c['passed'] for c in checks)} of {len(checks)} checks. Please send this report."
    elif found["gpu_tested"]:
        outcome = "Passed: both engines gave the stored results."
    else:
        outcome = "Passed on the CPU engine. The GPU engine was not tested."
    return "\n".join([diagnosis(found["doctor"]), "", *table(rows), "", outcome])
