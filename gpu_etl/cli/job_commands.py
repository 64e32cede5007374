"""The commands that run jobs and clusters."""

import json
import logging
import os
import time
from typing import Annotated, Any

import typer

from gpu_etl.cli import flags, logs
from gpu_etl.cli.flags import Debug, Json, running

WATCH_SECONDS = 1


def submit(
    context: typer.Context,
    file: Annotated[str, typer.Argument(metavar="FILE", help="The workflow file.")],
    scheduler: Annotated[str | None, typer.Option(metavar="ADDR", help="Run on this Dask cluster.")] = None,
    engine: flags.Engine = None,
    workers: Annotated[int | None, typer.Option(metavar="N", help="Local workers. Default: one a core.")] = None,
    memory_limit: Annotated[str | None, typer.Option(metavar="SIZE", help="Memory of each local worker.")] = None,
    output: Annotated[str | None, typer.Option(metavar="DIR", help="Write here, not where the file says.")] = None,
    var: Annotated[list[str] | None, typer.Option(metavar="NAME=VALUE", help="Fill in ${NAME} in the file.")] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace another job's output.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Check the file and print the plan.")] = False,
    detach: Annotated[
        bool, typer.Option("--detach", help="Return once the job has begun, and leave it running.")
    ] = False,
    trust_code: Annotated[bool, typer.Option("--trust-code", help="Import the code that the workflow names.")] = False,
    timeout: flags.Timeout = None,
    tls_ca_file: flags.TlsAuthority = None,
    tls_cert: flags.TlsCert = None,
    tls_key: flags.TlsKey = None,
    log_format: flags.LogFormat = "plain",
    as_json: Json = False,
    debug: Debug = False,
) -> None:
    """Fit a workflow, transform its inputs and write them. Run again after a crash, it resumes."""
    with running(debug or context.obj, as_json, log_format):
        from gpu_etl import job
        from gpu_etl.cli import render

        summary = job.submit(
            file,
            scheduler=scheduler,
            engine=engine,
            workers=workers,
            memory_limit=memory_limit,
            timeout=timeout,
            tls_ca_file=tls_ca_file,
            tls_cert=tls_cert,
            tls_key=tls_key,
            output=output,
            variables=flags.parse_pairs("--var", var),
            overwrite=overwrite,
            dry_run=dry_run,
            detach=detach,
            trust_code=trust_code,
        )
    if as_json or log_format == "json":
        print(json.dumps(summary, indent=None if log_format == "json" else 1))
    else:
        print(render.plan(summary) if dry_run else render.summary(summary))


def status(
    context: typer.Context,
    out: flags.Out,
    watch: Annotated[bool, typer.Option("--watch", help="Print each change, until the job ends.")] = False,
    storage_option: flags.StorageOptions = None,
    as_json: Json = False,
    debug: Debug = False,
) -> None:
    """Say how a job is doing: its phase, its progress, or its error."""
    with running(debug or context.obj, as_json):
        from gpu_etl import job
        from gpu_etl.cli import render

        shown = None
        while True:
            found = job.status(out, storage_options=flags.storage_options(storage_option))
            text = render.status(found)
            if text != shown:
                shown = text
                print(json.dumps(found, indent=None if watch else 1) if as_json else text, flush=True)
            if not watch or found["state"] != "running":
                break
            time.sleep(WATCH_SECONDS)
    raise typer.Exit(int(found["state"] not in ("running", "done")))


def cancel(
    context: typer.Context,
    out: flags.Out,
    storage_option: flags.StorageOptions = None,
    as_json: Json = False,
    debug: Debug = False,
) -> None:
    """Stop a job. What it has finished is kept, so that it can resume."""
    with running(debug or context.obj, as_json):
        from gpu_etl import job
        from gpu_etl.cli import render

        found = job.cancel(out, storage_options=flags.storage_options(storage_option))
    print(json.dumps(found, indent=1) if as_json else render.status(found))


def cluster(
    context: typer.Context,
    scheduler: Annotated[str | None, typer.Option(metavar="ADDR", help="Join this scheduler, and start none.")] = None,
    host: Annotated[str | None, typer.Option(metavar="IP", help="Listen here. Default: 127.0.0.1.")] = None,
    port: Annotated[int, typer.Option(metavar="N", min=0, max=65535, help="The scheduler's. 0 takes any.")] = 8786,
    workers: Annotated[int | None, typer.Option(metavar="N", help="Processes. Default: one a GPU, or one.")] = None,
    threads: Annotated[int | None, typer.Option(metavar="N", min=1, help="Of each CPU worker.")] = None,
    memory_limit: Annotated[str | None, typer.Option(metavar="SIZE", help="Host memory of each worker.")] = None,
    engine: flags.Engine = None,
    devices: Annotated[str | None, typer.Option(metavar="LIST", help="The GPUs to use, such as 0,1.")] = None,
    rmm_pool_size: Annotated[str | None, typer.Option(metavar="SIZE", help="Default: 0.8 of the card.")] = None,
    device_memory_limit: Annotated[str | None, typer.Option(metavar="SIZE", help="Default: 0.7 of it.")] = None,
    local_directory: Annotated[str | None, typer.Option(metavar="DIR", help="Where workers spill.")] = None,
    http_address: Annotated[str | None, typer.Option(metavar="IP:PORT", help="For /health and /metrics.")] = None,
    name: Annotated[str | None, typer.Option("--name", metavar="NAME", help="The workers' name in Dask.")] = None,
    timeout: flags.Timeout = None,
    tls_ca_file: flags.TlsAuthority = None,
    tls_cert: flags.TlsCert = None,
    tls_key: flags.TlsKey = None,
    log_format: flags.LogFormat = "plain",
    as_json: Json = False,
    debug: Debug = False,
) -> None:
    """Start a scheduler and this machine's workers, or join a scheduler. It runs until it is stopped."""

    def print_ready(found: dict[str, Any]) -> None:
        from gpu_etl.cli import render

        print(json.dumps(found) if as_json or log_format == "json" else render.node(found), flush=True)

    with running(debug or context.obj, as_json, log_format, logging.WARNING):
        from gpu_etl.clusters.node import Node, serve
        from gpu_etl.clusters.options import ClusterOptions

        given: dict[str, Any] = {
            name: value for name, value in context.params.items() if name in ClusterOptions.__dataclass_fields__
        }
        given["workers"] = workers or None
        options = ClusterOptions(**given)
        os.environ[logs.VARIABLE] = log_format
        has_workers = workers != 0
        node = Node(options, host, port, has_workers, threads, http_address, name, [logs.__name__])
        serve(node, print_ready)
