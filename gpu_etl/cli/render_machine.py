"""What `doctor` and `selftest` found, as text that can be pasted into a bug ticket."""

from gpu_etl.cli.render import Document, table
from gpu_etl.core.sizes import format_size


def diagnosis(found: Document) -> str:
    """Word the result of `doctor`: each machine, and then the engine that jobs will run on."""
    lines = []
    for machine in found["machines"]:
        lines += [*_describe_machine(machine), ""]
    if found["engine"] == "gpu":
        lines.append("Jobs run on the GPU engine. `gpu-etl selftest --full` checks it against stored results.")
    else:
        outcome = "Jobs run on the CPU engine" if found["engine"] else "Jobs fail, since GPU_ETL_ENGINE is gpu"
        lines += [f"{outcome}: {found['reason']}.", f"To use a GPU: {found['fix']}"]
    return "\n".join(lines)


def _describe_machine(machine: Document) -> list[str]:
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
    if machine["cudf_reason"]:
        rows += [("Parquet", f"pyarrow reads and writes it on the host: {machine['cudf_reason']}")]
        rows += [("to use cuDF", machine["cudf_fix"])]
    elif not machine["reason"]:
        rows += [("Parquet", "cuDF reads and writes it on the card")]
    return [machine["name"], *table(rows), *(machine["traceback"] or "").splitlines()]


def selftest_news(report: Document) -> str:
    """Say what is new in a selftest's report: the machine at first, then the latest check, and at last the outcome."""
    if report["finished"]:
        return "\n".join(["", *report["not_tested"], _describe_outcome(report)])
    if not report["checks"]:
        return diagnosis(report["doctor"]) + "\n"
    check = report["checks"][-1]
    status = "ok" if check["passed"] else "FAILED"
    line = f"{status:<6} {check['seconds']:6.1f} s  {check['section']:<9} {check['engine']}  {check['name']}"
    if check["detail"]:
        line += f": {check['detail']}"
    return "\n".join([line, *(check["traceback"] or "").splitlines()])


def _describe_outcome(report: Document) -> str:
    checks = report["checks"]
    if failed := [f"{check['name']} ({check['engine']})" for check in checks if not check["passed"]]:
        return f"FAILED: {len(failed)} of {len(checks)} checks: {', '.join(failed)}."
    if report["gpu_tested"]:
        return f"Passed: all {len(checks)} checks, with a GPU."
    return "Passed on the CPU engine. The GPU engine was not tested."
