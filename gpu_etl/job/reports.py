"""A job's report: made from its passes, held to its checks, and put beside its output once that is committed."""

import json
from collections.abc import Mapping, Sequence

from gpu_etl.config.workflow_file import WorkflowFile
from gpu_etl.core.dtypes import HEX
from gpu_etl.core.errors import CheckFailed, DataError, OutputError
from gpu_etl.core.reporting import warn
from gpu_etl.execution.quarantine import SetAside
from gpu_etl.execution.runner import Runner
from gpu_etl.execution.watchers import Watcher
from gpu_etl.job.inputs import Inputs
from gpu_etl.job.lease import WORK_FOLDER
from gpu_etl.plan.fitted import FittedGraph
from gpu_etl.report.checks import failures
from gpu_etl.report.figures import figures
from gpu_etl.report.page import START, page
from gpu_etl.storage.commit import QUARANTINE, REPORT, REPORT_PAGE, is_own_marker, read_marker
from gpu_etl.storage.location import Location

MOST_FAILURES = 10
_QUARANTINE_START = '{"input": '
_FILES = REPORT_PAGE, QUARANTINE, REPORT  # in the order in which they are moved


def stage(
    file: WorkflowFile,
    inputs: Inputs,
    fitted: FittedGraph,
    watcher: Watcher,
    runner: Runner,
    warnings: Sequence[str],
    job: str,
    staging: Location,
) -> None:
    """Make the report, hold it to the job's checks, and write it to `staging`.

    If a check fails, this raises CheckFailed and leaves the report in the work folder instead. `warnings` is the list
    that collects them, so it also gets those that are given here.
    """
    in_hex = {column.name for view in inputs.opened.values() for column in view.source.schema if column.dtype == HEX}
    profiles = {name: watcher.profiles[view.name] for name, view in inputs.views.items()}
    joins = {name: watcher.joins[view.name] for name, view in inputs.views.items()}
    steps = inputs.prepared.figures(runner)
    report = figures(fitted, profiles, joins, () if file.fitted else file.fit_on, (), runner.phases, in_hex)
    report["steps"] = steps
    # A bad row is in no part of a split, so the first part answers for it.
    set_aside = {name: watcher.set_aside[inputs.views[name].name] for name in file.outputs[: len(file.inputs)]}
    bad_rows = {name: found for name, found in set_aside.items() if found and found.count}
    for name, view in inputs.views.items():
        bad = bad_rows[name].count if name in bad_rows else 0
        good = watcher.rows[view.name]
        entry = report["inputs"][name]
        entry |= {"rows_read": good + bad, "rows_quarantined": bad, "rows_dropped": good - entry["rows"]}
    if not file.fitted and file.checks.min_rows is None and fitted.plan().needed():
        _refuse_empty_fit(report["inputs"])
    report["checks"] = file.checks.results(report)
    warn(*file.checks.unchecked(report))
    failed = failures(report)
    is_failed = bool(failed) and file.checks.on_fail == "fail"
    if not is_failed:
        warn(*failed)
    status = "failed" if is_failed else "done"
    report |= {"warnings": list(warnings), "job": job, "engine": runner.engine.name, "status": status}
    folder = file.out / WORK_FOLDER if is_failed else staging
    _write_quarantine(bad_rows, folder / QUARANTINE)
    (folder / REPORT_PAGE).write(page(report, fitted.graph).encode())
    (folder / REPORT).write(json.dumps(report, allow_nan=False).encode())
    if is_failed:
        raise _failure(failed, f"Nothing was committed. See {folder / REPORT_PAGE}")


def _refuse_empty_fit(inputs: Mapping[str, Mapping[str, int]]) -> None:
    """Raise if the fitted inputs have no rows and another has some.

    With nothing learnt, every id of the other inputs would be unknown, and no number would be scaled.
    """
    fitted_on = [name for name, own in inputs.items() if own["fitted"]]
    filled = [name for name, own in inputs.items() if own["rows"]]
    if filled and set(filled).isdisjoint(fitted_on):
        raise DataError(
            f"The workflow was fitted on {' + '.join(fitted_on)}, which has no rows, so it has learnt nothing for "
            f"{filled[0]}. Correct the input or the split, or name another in `fit_on`. "
            "To write the output all the same, set `min_rows: 0` in `checks`."
        )


def _write_quarantine(found: Mapping[str, SetAside], file: Location) -> None:
    """Write every input's bad rows to one file, or leave no file if there are none."""
    file.remove()
    if found:
        with file.open("wb") as stream:
            for name, bad in found.items():
                bad.write(stream, {"input": name})
        file.sync()


def _failure(failed: Sequence[str], end: str) -> CheckFailed:
    """Make the error that lists the first failed checks, and closes with the sentence `end`."""
    rest = [f"{len(failed) - MOST_FAILURES:,} more checks failed."] if failed[MOST_FAILURES:] else []
    return CheckFailed("\n".join(["The data failed its checks.", *failed[:MOST_FAILURES], *rest, end]))


def check_again(file: WorkflowFile, job: str) -> None:
    """Hold a finished job's report to the current limits. They are no part of its id, so they may have changed."""
    report = read_marker(file.out / REPORT) or {}
    if report.get("job") == job:
        failed = failures({"checks": file.checks.results(report)})
        if failed and file.checks.on_fail == "fail":
            raise _failure(failed, f"An earlier run committed it under other limits, and {file.out} is left as it is.")
        warn(*failed)


def check_room_for_bad_rows(file: WorkflowFile) -> None:
    """Refuse a job that sets bad rows aside, if the file for them is someone else's."""
    sets_aside = any(given.read.on_bad_rows == "quarantine" for given in file.inputs.values())
    if sets_aside and _is_foreign(file.out / QUARANTINE, _QUARANTINE_START):
        raise OutputError(f"{file.out / QUARANTINE} is not gpu-etl's, and this job's bad rows go there. Move it away.")


def publish(staging: Location, out: Location) -> None:
    """Move the staged report and bad rows beside the output, sparing others' files. It is safe to repeat."""
    if not (staging / REPORT).exists():
        return
    is_foreign = {
        REPORT: (out / REPORT).exists() and not is_own_marker(out / REPORT),
        REPORT_PAGE: _is_foreign(out / REPORT_PAGE, START),
        QUARANTINE: _is_foreign(out / QUARANTINE, _QUARANTINE_START),
    }
    if (staging / REPORT_PAGE).exists() and not (staging / QUARANTINE).exists() and not is_foreign[QUARANTINE]:
        (out / QUARANTINE).remove()
    for name in _FILES:
        (out / WORK_FOLDER / name).remove()
        if not (staging / name).exists():
            continue
        if is_foreign[name]:
            warn(f"{out / name} is not gpu-etl's, so it stays, and this job's is not written.")
        else:
            (staging / name).move_to(out / name)


def _is_foreign(file: Location, start: str) -> bool:
    """Tell whether a file is there that does not begin as ours do. A power cut may leave ours empty, or as zeros."""
    if not file.size():
        return False
    return file.read(0, len(start)) not in (start.encode(), bytes(len(start)))
