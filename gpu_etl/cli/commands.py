"""The commands and their flags. Each imports what it needs only when it runs, so that --help is quick."""

import json
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import typer

from gpu_etl.errors import GpuEtlError, WorkflowError
from gpu_etl.version import __version__

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)

INTERRUPTED = 130
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Debug = Annotated[bool, typer.Option("--debug", help="Show a traceback with an error.")]


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"gpu-etl {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
    debug: Debug = False,
) -> None:
    """Turn click logs and tables into training data for recommender models."""
    context.obj = debug


@contextmanager
def _running(debug: bool) -> Iterator[None]:
    try:
        from gpu_etl.cli.progress import terminal_progress

        with terminal_progress():
            yield
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        raise typer.Exit(INTERRUPTED) from None
    except Exception as error:
        if debug:
            sys.excepthook(type(error), error, error.__traceback__)
        elif isinstance(error, GpuEtlError):
            print(f"error: {error}", file=sys.stderr)
        else:
            print(f"error: {type(error).__name__}: {error}\nThis is a bug. --debug shows where.", file=sys.stderr)
        raise typer.Exit(getattr(error, "exit_status", 1)) from None


@app.command()
def submit(
    context: typer.Context,
    file: Annotated[str, typer.Argument(metavar="FILE", help="The workflow file.")],
    scheduler: Annotated[str | None, typer.Option(metavar="ADDR", help="Run on this Dask cluster.")] = None,
    engine: Annotated[str | None, typer.Option(metavar="E", help="auto, gpu or cpu.")] = None,
    workers: Annotated[int | None, typer.Option(metavar="N", help="Local workers. Default: one a core.")] = None,
    memory_limit: Annotated[str | None, typer.Option(metavar="SIZE", help="Memory of each local worker.")] = None,
    output: Annotated[str | None, typer.Option(metavar="DIR", help="Write here, not where the file says.")] = None,
    var: Annotated[list[str] | None, typer.Option(metavar="NAME=VALUE", help="Fill in ${NAME} in the file.")] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace another job's output.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Check the file and print the plan.")] = False,
    as_json: Json = False,
    debug: Debug = False,
) -> None:
    """Fit a workflow, transform its inputs and write them."""
    with _running(debug or context.obj):
        from gpu_etl import job
        from gpu_etl.cli import render

        for setting in var or ():
            if "=" not in setting:
                raise WorkflowError(f"--var takes NAME=VALUE, but got '{setting}'.")
        summary = job.submit(
            file,
            scheduler=scheduler,
            engine=engine,
            workers=workers,
            memory_limit=memory_limit,
            output=output,
            variables=dict(setting.split("=", 1) for setting in var or ()),
            overwrite=overwrite,
            dry_run=dry_run,
        )
    print(json.dumps(summary, indent=1) if as_json else render.plan(summary) if dry_run else render.summary(summary))


@app.command()
def inspect(
    context: typer.Context,
    path: Annotated[str, typer.Argument(metavar="PATH", help="A file, glob, folder or URL.")],
    as_json: Json = False,
    debug: Debug = False,
) -> None:
    """Describe raw data, an output or a saved workflow."""
    with _running(debug or context.obj):
        from gpu_etl.cli import render
        from gpu_etl.inspection import inspect_path

        found = inspect_path(path)
    print(json.dumps(found, indent=1) if as_json else "\n\n".join(map(render.description, found)))


@app.command()
def verify(
    context: typer.Context,
    out: Annotated[str, typer.Argument(metavar="OUT", help="A job's folder, or one output in it.")],
    as_json: Json = False,
    debug: Debug = False,
) -> None:
    """Check an output's files, rows, checksums, values and ids against its manifest."""
    with _running(debug or context.obj):
        from gpu_etl.cli import render
        from gpu_etl.verification import verify_path

        verdicts = verify_path(out)
    print(json.dumps(verdicts, indent=1) if as_json else render.verdicts(verdicts))
    raise typer.Exit(int(any(verdict["problems"] for verdict in verdicts)))


@app.command()
def doctor(
    context: typer.Context,
    scheduler: Annotated[str | None, typer.Option(metavar="ADDR", help="Ask this cluster's workers.")] = None,
    as_json: Json = False,
    debug: Debug = False,
) -> None:
    """Say which engine will run here and why, and how to fix what is missing."""
    with _running(debug or context.obj):
        from gpu_etl.cli import render_machine
        from gpu_etl.doctor import diagnose

        found = diagnose(scheduler)
    print(json.dumps(found, indent=1) if as_json else render_machine.diagnosis(found))


@app.command()
def selftest(context: typer.Context, as_json: Json = False, debug: Debug = False) -> None:
    """Check every engine on this machine against stored results."""
    with _running(debug or context.obj):
        from gpu_etl import selftest
        from gpu_etl.cli import render_machine

        found = selftest.selftest()
    print(json.dumps(found, indent=1) if as_json else render_machine.selftest(found))
    raise typer.Exit(int(not found["passed"]))


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # stop as cleanly as on Ctrl-C
    app(prog_name="gpu-etl")
