"""The flags that several commands share, and the frame that each runs in."""

import logging
import re
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated, Any

import typer

from gpu_etl.cli import logs
from gpu_etl.errors import Cancelled, GpuEtlError, WorkflowError
from gpu_etl.redaction import redacted

INTERRUPTED = 130


def _text(metavar: str, help: str, **more: Any) -> Any:
    return typer.Option(metavar=metavar, help=help, **more)


Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Debug = Annotated[bool, typer.Option("--debug", help="Show a traceback with an error.")]
LogFormat = Annotated[str, _text("F", "plain or json, for standard error.", envvar=logs.VARIABLE)]
Engine = Annotated[str | None, _text("E", "auto, gpu or cpu.")]
Timeout = Annotated[float | None, _text("SECONDS", "How long to wait for the cluster to be there.")]
TlsAuthority = Annotated[str | None, _text("FILE", "The authority that signed the cluster's certificates.")]
TlsCert = Annotated[str | None, _text("FILE", "This machine's certificate.")]
TlsKey = Annotated[str | None, _text("FILE", "Its key.")]
Out = Annotated[str, typer.Argument(metavar="OUT", help="A job's output folder or URL.")]
StorageOptions = Annotated[list[str] | None, _text("NAME=VALUE", "For fsspec, such as endpoint_url. May be repeated.")]


def pairs(flag: str, settings: Sequence[str] | None) -> dict[str, str]:
    if any("=" not in setting for setting in settings or ()):
        raise WorkflowError(f"{flag} takes NAME=VALUE, and one has no '='.")
    return dict(setting.split("=", 1) for setting in settings or ())


def numbers(flag: str, text: str | None) -> list[int]:
    """As trainers write them: between commas or dashes, perhaps in brackets."""
    if text is None:
        return []
    if not re.fullmatch(r"\[?\s*\d+((\s*[,-]\s*|\s+)\d+)*\s*]?", text.strip()):
        raise WorkflowError(f"{flag} takes whole numbers between commas, but got '{text}'.")
    return list(map(int, re.findall(r"\d+", text)))


def storage_options(settings: Sequence[str] | None) -> dict[str, Any]:
    words = {"true": True, "false": False}
    return {name: words.get(value.lower(), value) for name, value in pairs("--storage-option", settings).items()}


def read_options(settings: Sequence[str] | None) -> dict[str, Any]:
    """A value is read as in YAML, unless it is only punctuation."""
    import yaml

    try:
        given = pairs("--read", settings).items()
        return {name: yaml.safe_load(value) if re.search(r"\w", value) else value for name, value in given}
    except yaml.YAMLError:
        raise WorkflowError("--read takes NAME=VALUE, with a value as in YAML, such as 'names=[a, b]'.") from None


@contextmanager
def running(debug: bool, log_format: str = "plain", library_level: int = logging.CRITICAL) -> Iterator[None]:
    """Progress while the command runs, and a short message if it fails."""
    as_json = log_format == "json"

    def say(message: str, prefix: str = "error: ") -> None:
        print(logs.json_line("error", message) if as_json else prefix + redacted(message), file=sys.stderr)

    try:
        from gpu_etl.cli.progress import terminal_progress

        if log_format not in ("plain", "json"):
            raise WorkflowError(f"--log-format is plain or json, and not '{log_format}'.")
        with logs.libraries_routed(as_json, logging.WARNING if debug else library_level), terminal_progress(as_json):
            yield
    except KeyboardInterrupt:
        say("Interrupted.", "")
        raise typer.Exit(INTERRUPTED) from None
    except Exception as error:
        if debug:
            say("".join(traceback.format_exception(error)), "")
        elif isinstance(error, GpuEtlError):
            say(str(error), "" if isinstance(error, Cancelled) else "error: ")
        else:
            say(f"{type(error).__name__}: {error}\nThis is a bug. --debug shows where.")
        raise typer.Exit(getattr(error, "exit_status", 1)) from None
