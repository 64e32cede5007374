"""Questions put to a cluster before work starts. None waits for long, and each failure names its cause."""

import asyncio
import pkgutil
import threading
import time
import uuid
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from typing import Any

from gpu_etl.core.errors import ClusterError, DataError
from gpu_etl.core.reporting import reporter
from gpu_etl.storage.failures import storage_errors
from gpu_etl.storage.files import InputFile
from gpu_etl.storage.location import Location
from gpu_etl.version import __version__

ANSWER_SECONDS = 15
STORAGE_SECONDS = 60
SAMPLED_FILES = 16

_checked: set[tuple[str, str]] = set()  # the workers known to have our version, each with its client's id


def bounded(client: Any, call: Callable[[], Any], seconds: float | None = None) -> Any:
    """Make a call of the client's and give its result, or raise TimeoutError if it takes too long."""

    async def answer() -> Any:
        return await call()

    return client.sync(answer, callback_timeout=seconds or ANSWER_SECONDS)


def reach(address: str, security: Any, seconds: float, role: str = "client") -> None:
    """Raise unless a Dask scheduler answers here. Dask itself waits for ever on a port that is open but silent."""
    from distributed import Security, rpc

    async def identify() -> Any:
        arguments = (security or Security()).get_connection_args(role)
        async with rpc(address, connection_args=arguments, timeout=seconds) as scheduler:
            return await asyncio.wait_for(scheduler.identity(), seconds + 1)

    try:
        kind = _run_on_thread(identify)["type"]
    except (OSError, ValueError, TypeError) as error:
        cause = str(error.__cause__ or error).rpartition(">: ")[2] or f"no reply in {seconds:g} s"
        hint = "the certificates" if security else "whether it needs TLS"
        raise ClusterError(
            f"No Dask scheduler answers at {address} ({cause}). Check the address, and {hint}."
        ) from None
    if kind != "Scheduler":
        raise ClusterError(f"{address} is a Dask {kind.lower()}. Give the scheduler's address.")


def _run_on_thread(question: Callable[[], Any]) -> Any:
    """Run a coroutine on a thread of its own, and wait for its result.

    In a notebook this thread has an event loop already, and it has to heed a cancel.
    """
    answer: Future[Any] = Future()

    def run() -> None:
        try:
            answer.set_result(asyncio.run(question()))
        except Exception as error:
            answer.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    while wait([answer], 0.1).not_done:
        reporter().check()
    return answer.result()


def is_lost_connection(error: BaseException) -> bool:
    """Tell whether an error of Dask's means that the scheduler can no longer be reached."""
    return isinstance(error, OSError) or "scheduler-connection-lost" in str(error)


def describe_workers(client: Any) -> dict[str, Any]:
    """Give the scheduler's description of each worker, by address."""
    try:
        if client.status != "running":
            raise ConnectionError
        return bounded(client, lambda: client.scheduler.identity(n_workers=-1))["workers"]
    except OSError:
        raise ClusterError("The scheduler stopped answering. Once it is back, run the same command again.") from None


def ask(client: Any, function: Callable[..., Any], *arguments: Any, seconds: float | None = None) -> dict[str, Any]:
    """Call a function on every worker, and give each one's answer or exception. One that has just died is left out."""
    try:
        answers = bounded(client, lambda: client.run(function, *arguments, on_error="return"), seconds)
    except OSError:
        workers = describe_workers(client)
        silent = min(workers, key=lambda address: workers[address]["last_seen"], default=None)
        raise ClusterError(
            f"Not every worker answered in {seconds or ANSWER_SECONDS} s; {silent} has been silent the longest. "
            "It may hang, or the scheduler may be unable to reach its address."
        ) from None
    lost = {worker for worker, answer in answers.items() if isinstance(answer, OSError)}
    if lost:
        unreachable = sorted(lost & describe_workers(client).keys())
        if unreachable:
            first = unreachable[0]
            raise ClusterError(f"The scheduler cannot reach the worker at {first}: {answers[first]}")
    return {worker: answer for worker, answer in answers.items() if worker not in lost}


def wait_for_workers(client: Any, seconds: float, demand: Callable[[], None]) -> dict[str, Any]:
    """Return the scheduler's description of each, once there is one and they all run our version.

    While there is none, `demand` is called to ask for one.
    """
    deadline = time.monotonic() + seconds
    while not (workers := describe_workers(client)):
        demand()
        if time.monotonic() > deadline:
            address = client.scheduler.address
            raise ClusterError(
                f"The scheduler at {address} has no workers. Start some with: gpu-etl cluster --scheduler {address}"
                + (", and the TLS flags" if address.startswith("tls:") else "")
                + f"\nIf it starts its own on demand, give it longer than {seconds:g} s with `timeout`."
            )
        reporter().check()
        time.sleep(0.1)
    new = {(client.id, address) for address in workers} - _checked
    if new:
        _check_versions(client)
        _checked.update(new)
    return workers


def _check_versions(client: Any) -> None:
    """Raise unless the scheduler and every worker have this version of gpu-etl."""
    question = pkgutil.resolve_name, "gpu_etl:__version__"  # it can be asked where gpu-etl is absent
    found = {f"The worker at {address}": answer for address, answer in sorted(ask(client, *question).items())}
    try:
        found["The scheduler"] = bounded(client, lambda: client.run_on_scheduler(*question))
    except ImportError as error:
        found["The scheduler"] = error
    for machine, version in found.items():
        if version != __version__:
            has = f"has gpu-etl {version}" if isinstance(version, str) else f"cannot import gpu-etl ({version})"
            raise ClusterError(f"{machine} {has}, and this is {__version__}. Install the same version everywhere.")


def check_inputs(client: Any, files: Sequence[InputFile]) -> None:
    """Raise unless every worker sees a sample of the input files just as this machine does."""
    sample = [*files[:: max(1, len(files) // SAMPLED_FILES)], *files[-1:]]
    for worker, problem in _collect_problems(client, _find_changed_file, sample).items():
        raise ClusterError(
            f"The worker at {worker} cannot see the input: {problem}\n"
            "Workers read for themselves, so the files need the same path or URL on every machine."
        )


def check_shared(client: Any, folder: Location, what: str) -> None:
    """Raise unless every worker can read and write this folder. `what` names it in the error."""
    if problems := unshared(client, folder):
        worker, problem = next(iter(problems.items()))
        raise ClusterError(
            f"The worker at {worker} does not share {what} with this machine: {problem}\n"
            "Use a folder or bucket that every machine can read and write, under one name."
        )


def unshared(client: Any, folder: Location) -> dict[str, str]:
    """Write a probe in the folder, and give the problem of each worker that cannot see it or write beside it."""
    folder.make_folder()
    probe = folder / f"probe-{uuid.uuid4().hex}"
    probe.write(b"?", durable=False)
    try:
        return _collect_problems(client, _cannot_share, probe)
    finally:
        probe.remove()


def all_see(client: Any, file: Location) -> bool:
    """Tell whether every worker finds this file."""
    return not _collect_problems(client, _cannot_see, file)


def _collect_problems(client: Any, check: Callable[[Any], str | None], argument: Any) -> dict[str, str]:
    """Run a check on every worker, and give the problems that it finds, by address."""
    answers = ask(client, _check_off_the_loop, check, argument, seconds=STORAGE_SECONDS)
    return {worker: str(answer) for worker, answer in sorted(answers.items()) if answer}


async def _check_off_the_loop(check: Callable[[Any], str | None], argument: Any) -> str | None:
    """Run a check on a thread, so that slow storage does not block the worker. A storage error is its answer."""
    try:
        with storage_errors():
            return await asyncio.to_thread(check, argument)
    except DataError as error:
        return str(error)


def _find_changed_file(files: Sequence[InputFile]) -> str | None:
    """Describe the first of these files that is not here as it was listed, if any is not."""
    for file in files:
        if difference := file.difference():
            return f"{file.location.full_name} {difference}"
    return None


def _cannot_see(file: Location) -> str | None:
    return None if file.exists() else "it is not there"


def _cannot_share(probe: Location) -> str | None:
    """Say so if this worker does not see the probe. Otherwise write beside it, which raises if that is refused."""
    if not probe.exists():
        return f"it does not see what is written in {probe.parent.full_name}."
    own = probe.parent / f"probe-{uuid.uuid4().hex}"
    own.write(b"!", durable=False)
    own.remove()
    return None
