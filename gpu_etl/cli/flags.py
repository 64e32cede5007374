"""The flags that several commands share, and the frame that each runs in."""

import json
import logging
import re
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated, Any, NamedTuple

import typer

from gpu_etl.cli import logs
from gpu_etl.core.errors import Cancelled, GpuEtlError, InputNotReady, WorkflowError
from gpu_etl.core.redaction import redacted

INTERRUPTED = 130


def _option(metavar: str, help: str, **more: Any) -> Any:
    return typer.Option(metavar=metavar, help=help, **more)


Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Debug = Annotated[bool, typer.Option("--debug", help="Show a traceback with an error.")]
LogFormat = Annotated[str, _option("F", "plain or json, for standard error.", envvar=logs.VARIABLE)]
Engine = Annotated[str | None, _option("E", "auto, gpu or cpu.")]
Timeout = Annotated[float | None, _option("SECONDS", "How long to wait for the cluster to be there.")]
TlsAuthority = Annotated[str | None, _option("FILE", "The authority that signed the cluster's certificates.")]
TlsCert = Annotated[str | None, _option("FILE", "This machine's certificate.")]
TlsKey = Annotated[str | None, _option("FILE", "Its key.")]
Out = Annotated[str, typer.Argument(metavar="OUT", help="A job's output folder or URL.")]
StorageOptions = Annotated[
    list[str] | None, _option("NAME=VALUE", "For fsspec, such as endpoint_url. May be repeated.")
]


def parse_pairs(flag: str, settings: Sequence[str] | None) -> dict[str, str]:
    """Read the values of a repeated NAME=VALUE flag."""
    if any("=" not in setting for setting in settings or ()):
        raise WorkflowError(f"{flag} takes NAME=VALUE, and one has no '='.")
    return dict(setting.split("=", 1) for setting in settings or ())


def parse_numbers(flag: str, text: str | None) -> list[int]:
    """Read whole numbers as trainers write them: between commas or dashes, perhaps in brackets."""
    if text is None:
        return []
    if not re.fullmatch(r"\[?\s*\d+((\s*[,-]\s*|\s+)\d+)*\s*]?", text.strip()):
        raise WorkflowError(f"{flag} takes whole numbers between commas, but got '{text}'.")
    return list(map(int, re.findall(r"\d+", text)))


def storage_options(settings: Sequence[str] | None) -> dict[str, Any]:
    """Read the values of --storage-option. True and false become booleans, and all else stays text."""
    booleans = {"true": True, "false": False}
    given = parse_pairs("--storage-option", settings)
    return {name: booleans.get(value.lower(), value) for name, value in given.items()}


def read_options(settings: Sequence[str] | None) -> dict[str, Any]:
    """Read the values of --read. Each is read as in YAML, unless it is only punctuation."""
    import yaml

    try:
        given = parse_pairs("--read", settings).items()
        return {name: yaml.safe_load(value) if re.search(r"\w", value) else value for name, value in given}
    except yaml.YAMLError:
        raise WorkflowError("--read takes NAME=VALUE, with a value as in YAML, such as 'names=[a, b]'.") from None


def print_failure(status: str, message: str, exit_status: int) -> None:
    """Print the JSON result of a command that failed, on one line."""
    print(json.dumps({"status": status, "error": redacted(message), "exit_status": exit_status}), flush=True)


@contextmanager
def running(
    debug: bool, as_json: bool = False, log_format: str = "plain", library_level: int = logging.CRITICAL
) -> Iterator[None]:
    """Show progress while the command runs, and a short message if it fails. A JSON result is printed even then."""
    logs_json = log_format == "json"
    try:
        from gpu_etl.cli.progress import terminal_progress

        if log_format not in ("plain", "json"):
            raise WorkflowError(f"--log-format is plain or json, and not '{log_format}'.")
        level = logging.WARNING if debug else library_level
        with logs.route_libraries(logs_json, level), terminal_progress(logs_json):
            yield
    except (KeyboardInterrupt, Exception) as error:
        status, message, exit_status = _describe_failure(error)
        if debug and isinstance(error, Exception):
            prefix = ""
            logged = "".join(traceback.format_exception(error))
        else:
            prefix = "" if exit_status == INTERRUPTED else "error: "
            logged = message
        print(logs.json_line("error", logged) if logs_json else prefix + redacted(logged), file=sys.stderr)
        if as_json or logs_json:
            print_failure(status, message, exit_status)
        raise typer.Exit(exit_status) from None


class _Failure(NamedTuple):
    status: str
    message: str
    exit_status: int


def _describe_failure(error: BaseException) -> _Failure:
    if isinstance(error, KeyboardInterrupt):
        return _Failure("stopped", "Interrupted.", INTERRUPTED)
    if not isinstance(error, GpuEtlError):
        return _Failure("failed", f"{type(error).__name__}: {error}\nThis is a bug. --debug shows where.", 1)
    statuses = {Cancelled: "cancelled", InputNotReady: "input not ready"}
    return _Failure(statuses.get(type(error), "failed"), str(error), error.exit_status)
