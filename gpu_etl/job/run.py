"""`gpu-etl submit`."""

import os
import time
import uuid
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from gpu_etl.clusters import cluster as clusters
from gpu_etl.config.workflow_file import read_workflow_file
from gpu_etl.core.errors import OutputError
from gpu_etl.core.reporting import collected_warnings, warn
from gpu_etl.job import detach as detaching
from gpu_etl.job.dry_run import describe_plan
from gpu_etl.job.execution import Job
from gpu_etl.storage.failures import storage_errors


def submit(
    file: str | os.PathLike[str],
    *,
    scheduler: str | None = None,
    engine: str | None = None,
    workers: int | None = None,
    memory_limit: int | float | str | None = None,
    timeout: float | None = None,
    tls_ca_file: str | os.PathLike[str] | None = None,
    tls_cert: str | os.PathLike[str] | None = None,
    tls_key: str | os.PathLike[str] | None = None,
    output: str | os.PathLike[str] | None = None,
    variables: Mapping[str, object] | None = None,
    overwrite: bool = False,
    dry_run: bool = False,
    detach: bool = False,
    trust_code: bool = False,
) -> dict[str, Any]:
    """Fit, transform and write as the workflow file says. The arguments are the flags of `gpu-etl submit`.

    Returns the summary that `--json` prints; docs/cli.md lists its keys.
    """
    started = time.monotonic()
    flags: dict[str, Any] = {"scheduler": scheduler, "engine": engine, "workers": workers, "memory_limit": memory_limit}
    flags |= {"timeout": timeout, "tls_ca_file": tls_ca_file, "tls_cert": tls_cert, "tls_key": tls_key}
    with collected_warnings() as warnings, storage_errors():
        values = {name: str(value) for name, value in (variables or {}).items()}
        config = read_workflow_file(file, values, output, trust_code)
        shape = replace(config.cluster, **{name: value for name, value in flags.items() if value is not None})
        job = Job.resuming(replace(config, cluster=shape))
        if dry_run:
            summary = _summarize_plan(job, overwrite)
        elif detach:
            summary = detaching.detach(job, overwrite)
        else:
            summary = job.run(overwrite, uuid.uuid4().hex, lambda: clusters.start(shape, None))
    return {**summary, "warnings": warnings, "seconds": round(time.monotonic() - started, 2)}


def _summarize_plan(job: Job, overwrite: bool) -> dict[str, Any]:
    """Give the summary of a dry run, with a warning if the real job would be refused."""
    try:
        job.check_output(overwrite)
    except OutputError as error:
        warn(f"The job would be refused. {error}")
    return {"status": "planned", "output": str(job.file.out), "plan": describe_plan(job.file, job.inputs)}
