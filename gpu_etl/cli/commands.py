"""The commands and their flags. Each imports what it needs only when it runs, so that --help is quick."""

import gc
import json
import shlex
import sys
from importlib import resources
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from gpu_etl.cli import flags, job_commands
from gpu_etl.cli.flags import Debug, Json, running
from gpu_etl.clusters.termination import interrupt_on_sigterm
from gpu_etl.core.errors import WorkflowError
from gpu_etl.core.redaction import redacted
from gpu_etl.version import __version__


class _Commands(TyperGroup):
    """The group of commands. Under --json or --log-format json, it prints a JSON result for a wrong flag too."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        logs_json = "--log-format=json" in args or ("--log-format", "json") in pairwise(args)
        ctx.meta["as_json"] = "--json" in args or logs_json
        return super().parse_args(ctx, args)

    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except Exception as error:
            # Usage errors are click's or typer's own, by the version of typer.
            if ctx.meta["as_json"] and hasattr(error, "format_message"):
                flags.print_failure("failed", error.format_message(), WorkflowError.exit_status)
            raise


app = typer.Typer(
    cls=_Commands, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None
)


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


for _command in (job_commands.submit, job_commands.status, job_commands.cancel, job_commands.cluster):
    app.command()(_command)


@app.command()
def init(
    context: typer.Context,
    data: Annotated[str, typer.Argument(metavar="DATA", help="A file, glob, folder or URL.")],
    output: Annotated[str | None, typer.Option("--output", "-o", metavar="FILE", help="Default: print it.")] = None,
    read: Annotated[
        list[str] | None, typer.Option(metavar="NAME=VALUE", help="A read option. May be repeated.")
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the file.")] = False,
    storage_option: flags.StorageOptions = None,
    debug: Debug = False,
) -> None:
    """Write a commented workflow file that suits the data."""
    with running(debug or context.obj):
        from gpu_etl.tools.init.writing import starter

        storage = {"storage_options": flags.storage_options(storage_option)} if storage_option else {}
        text = starter(data, flags.read_options(read) | storage, output, overwrite)
    print(f"Wrote {output}. Check it, and run: gpu-etl submit {shlex.quote(output)}" if output else text.rstrip())


@app.command()
def schema() -> None:
    """Print the JSON Schema of workflow files, for an editor's completion."""
    file = resources.files("gpu_etl.config") / "workflow.schema.json"
    print(json.dumps(json.loads(file.read_text()), indent=1))


@app.command()
def inspect(
    context: typer.Context,
    path: Annotated[str, typer.Argument(metavar="PATH", help="A file, glob, folder or URL.")],
    storage_option: flags.StorageOptions = None,
    as_json: Json = False,
    debug: Debug = False,
) -> None:
    """Describe raw data, an output, a saved workflow, or .npy and .npz files."""
    with running(debug or context.obj, as_json):
        from gpu_etl.cli import render
        from gpu_etl.storage.location import Location
        from gpu_etl.tools.inspection import inspect_path

        found = inspect_path(Location.of(path, flags.storage_options(storage_option)))
    print(json.dumps(found, indent=1) if as_json else "\n\n".join(map(render.description, found)))


@app.command()
def verify(
    context: typer.Context,
    out: Annotated[str, typer.Argument(metavar="OUT", help="A job's folder, or one output in it.")],
    table_sizes: Annotated[str | None, typer.Option(metavar="N,N,...", help="A trainer's, to check too.")] = None,
    storage_option: flags.StorageOptions = None,
    as_json: Json = False,
    debug: Debug = False,
) -> None:
    """Check an output's files, rows, checksums, values and ids against its manifest."""
    with running(debug or context.obj, as_json):
        from gpu_etl.cli import render
        from gpu_etl.storage.location import Location
        from gpu_etl.tools.verification import verify_path

        sizes = flags.parse_numbers("--table-sizes", table_sizes)
        verdicts = verify_path(Location.of(out, flags.storage_options(storage_option)), sizes)
    print(json.dumps(verdicts, indent=1) if as_json else render.verdicts(verdicts))
    raise typer.Exit(int(any(verdict["problems"] for verdict in verdicts)))


@app.command()
def onnx(
    context: typer.Context,
    workflow: Annotated[str, typer.Argument(metavar="WORKFLOW", help="A saved workflow, such as OUT/workflow.")],
    output: Annotated[str | None, typer.Option("--output", "-o", metavar="FILE", help="Write the model here.")] = None,
    triton: Annotated[str | None, typer.Option(metavar="DIR", help="Write it into this model repository.")] = None,
    name: Annotated[str, typer.Option("--name", metavar="NAME", help="Its name in the repository.")] = "workflow",
    outputs: Annotated[
        str | None, typer.Option(metavar="A,B,...", help="The columns to export. Default: all but labels and weights.")
    ] = None,
    mark_filtered: Annotated[
        bool, typer.Option("--mark-filtered", help="Mark the rows that filters keep, in the output __kept.")
    ] = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the model.")] = False,
    trust_code: Annotated[bool, typer.Option("--trust-code", help="Import the workflow's own functions.")] = False,
    storage_option: flags.StorageOptions = None,
    debug: Debug = False,
) -> None:
    """Export a fitted workflow as an ONNX model, for ONNX Runtime or Triton."""
    with running(debug or context.obj):
        from gpu_etl.api.workflow import Workflow

        if not (output or triton):
            raise WorkflowError("Say where the model goes: -o FILE, or --triton DIR.")
        storage = flags.storage_options(storage_option)
        fitted = Workflow.load(workflow, storage_options=storage, trust_code=trust_code)
        options: dict[str, Any] = {
            "outputs": None if outputs is None else [column.strip() for column in outputs.split(",")],
            "mark_filtered": mark_filtered,
            "overwrite": overwrite,
            "storage_options": storage,
        }
        if output:
            fitted.to_onnx(output, **options)
            print(redacted(f"Wrote {output}."))
        if triton:
            fitted.to_triton(triton, name=name, **options)
            print(redacted(f"Wrote the model '{name}' into {triton}."))


@app.command()
def doctor(
    context: typer.Context,
    scheduler: Annotated[str | None, typer.Option(metavar="ADDR", help="Ask this cluster's workers.")] = None,
    tls_ca_file: flags.TlsAuthority = None,
    tls_cert: flags.TlsCert = None,
    tls_key: flags.TlsKey = None,
    as_json: Json = False,
    debug: Debug = False,
) -> None:
    """Say which engine will run here and why, and how to fix what is missing."""
    with running(debug or context.obj, as_json):
        from gpu_etl.cli import render_machine
        from gpu_etl.tools.doctor import diagnose

        found = diagnose(scheduler, tls_ca_file=tls_ca_file, tls_cert=tls_cert, tls_key=tls_key)
    print(json.dumps(found, indent=1) if as_json else render_machine.diagnosis(found))


@app.command()
def selftest(
    context: typer.Context,
    full: Annotated[bool, typer.Option("--full", help="Run every check. It needs a GPU.")] = False,
    rows: Annotated[
        int | None, typer.Option(metavar="N", help="The most rows for the Criteo job and the kernels.")
    ] = None,
    only: Annotated[
        list[str] | None,
        typer.Option(metavar="SECTION", help="kernels, operators, cluster, cudf or criteo, on a GPU. May be repeated."),
    ] = None,
    timeout: Annotated[int | None, typer.Option(metavar="SECONDS", min=1, help="After which a check has hung.")] = None,
    report: Annotated[Path | None, typer.Option(metavar="FILE", help="Keep the JSON here, check by check.")] = None,
    as_json: Json = False,
    debug: Debug = False,
) -> None:
    """Check every engine on this machine against stored results."""
    with running(debug or context.obj, as_json):
        from gpu_etl.cli import render_machine
        from gpu_etl.storage.failures import storage_errors
        from gpu_etl.tools.selftest import run

        for found in run.selftest(full, rows, only or (), timeout):
            if report:
                with storage_errors():
                    report.write_text(json.dumps(found, indent=1) + "\n")
            print(render_machine.selftest_news(found), file=sys.stderr if as_json else sys.stdout, flush=True)
    if as_json:
        print(json.dumps(found, indent=1))
    raise typer.Exit(int(not found["passed"]))


def main() -> None:
    """Run the command line."""
    interrupt_on_sigterm()
    gc.set_threshold(100_000)  # by default, a short run keeps searching its imports for garbage
    try:
        app(prog_name="gpu-etl")
    finally:
        gc.freeze()  # and so does the exit
