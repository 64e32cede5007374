"""Which run has an output folder, and how it is doing.

A run takes the folder by creating the next numbered file in `_work`, which only one can do, and rewrites that file at
every beat. It needs no clock in common with others, and no lock from the file system, so it works on object storage.
"""

import json
import os
import re
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from gpu_etl.core.errors import Cancelled, DataError, GpuEtlError, OutputError
from gpu_etl.core.redaction import redacted
from gpu_etl.storage.failures import storage_errors
from gpu_etl.storage.location import DRAFT, Location

WORK_FOLDER = "_work"
BEAT_SECONDS = 2.0
LEASE_SECONDS = 20.0  # without a beat, after which a run on another machine counts as dead
ATTEMPTS = 5
_RUN_FILE = re.compile(r"run-(\d+)\.json")
_ROOM = 4096  # the file is padded, so that even on a full disk there is room for the error


class Sighting(NamedTuple):
    """A run's file, as it was read at one moment."""

    number: int
    state: dict[str, Any]  # empty while the file is being made


def latest(out: Location) -> Sighting | None:
    """Read the run file with the highest number, or give None if there is none. Its run may have died since."""
    folder = out / WORK_FOLDER
    while True:
        matches = [_RUN_FILE.fullmatch(child.name) for child in folder.children()]
        number = max((int(match[1]) for match in matches if match), default=None)
        if number is None:
            return None
        try:
            return Sighting(number, dict(json.loads((folder / f"run-{number}.json").read())))
        except FileNotFoundError:  # it was removed after the listing
            continue
        except (ValueError, TypeError):
            return Sighting(number, {})


def probe_latest(out: Location, *, trusting: bool, waiting: Callable[[], None] = lambda: None) -> Sighting | None:
    """Give the latest run, with the state "dead" if it only claims to be running.

    Finding that out may take watching its file for a beat, and `waiting` is called before that. With `trusting`, a run
    that has just beaten counts as alive, although it may have been killed since.
    """
    seen = latest(out)
    if seen is None or seen.state.get("state", "running") != "running":
        return seen
    age = time.time() - seen.state.get("updated", time.time())
    is_alive = _is_process_alive(seen.state)
    if is_alive and abs(age) < LEASE_SECONDS:
        return seen
    has_just_beaten = bool(seen.state) and abs(age) < 2 * BEAT_SECONDS
    if is_alive is None and trusting and has_just_beaten:
        return seen
    if is_alive is not False:
        waiting()
        deadline = time.monotonic() + min(max(LEASE_SECONDS - age, 3 * BEAT_SECONDS), LEASE_SECONDS)
        while time.monotonic() < deadline:
            time.sleep(BEAT_SECONDS / 8)
            now = latest(out)
            if now != seen:
                return now if now is None or now.state else probe_latest(out, trusting=trusting)
    elif latest(out) != seen:  # it ended in good order just now
        return probe_latest(out, trusting=trusting)
    return Sighting(seen.number, seen.state | {"state": "dead"})


def request_cancel(out: Location, run: str) -> None:
    """Leave a file that tells this run to stop, which it finds at its next beat."""
    with suppress(FileNotFoundError):  # it has just finished
        (out / WORK_FOLDER / f"cancel-{run}").write(b"cancel\n", durable=False)


def _machine() -> str:
    """Give a name that is the same for two processes exactly when they mean the same by a process id."""
    with suppress(OSError):
        return f"{Path('/proc/sys/kernel/random/boot_id').read_text().strip()} {os.readlink('/proc/self/ns/pid')}"
    return socket.gethostname()


def _is_process_alive(state: dict[str, Any]) -> bool | None:
    """Tell whether a run's process is alive, or give None if this machine cannot tell."""
    if state.get("machine") != _machine():
        return None
    try:
        process = psutil.Process(state["pid"])
        if process.status() == psutil.STATUS_ZOMBIE:
            return False
        # Another start time is most likely a reused id; but setting the clock changes it too.
        return abs(process.create_time() - state["process_started"]) < 2 or None
    except psutil.NoSuchProcess:
        return False
    except psutil.Error:
        return None


class Lease:
    """A run's hold on an output folder, which a thread renews for as long as the `with` block lasts.

    A run that fails leaves its file, with the error, for `status` to find. A revived run, which Dask has started again,
    takes the folder only from its own earlier self.
    """

    def __init__(self, out: Location, run: str, note: Callable[[str], None], is_revived: bool = False) -> None:
        """Describe this run and its process. The lease is not taken until its `with` block is entered."""
        self._out = out
        self._folder = out / WORK_FOLDER
        self._note = note
        self._is_revived = is_revived
        self._over = threading.Event()
        self._lock = threading.RLock()
        self._heart = threading.Thread(target=self._beat, name="gpu-etl-lease", daemon=True)
        self._number = 0
        self._lost = False
        self._renewed = 0.0  # when the folder was last known to be ours
        self.interruption: BaseException | None = None
        self.on_interrupt: Callable[[BaseException], None] = lambda error: None
        self.state: dict[str, Any] = {
            "run": run,
            "state": "running",
            "phase": "starting",
            "host": socket.gethostname(),
            "machine": _machine(),
            "pid": os.getpid(),
            "process_started": psutil.Process().create_time(),
            "started": time.time(),
        }

    @property
    def _file(self) -> Location:
        return self._folder / f"run-{self._number}.json"

    def __enter__(self) -> "Lease":
        """Take the lease by creating the next numbered file, and start the heartbeat. A running job refuses it."""
        for _ in range(ATTEMPTS):
            seen = refuse_if_running(self._out, self._note)
            if self._is_revived and not (seen and seen.state.get("run") == self.state["run"]):
                raise OutputError(f"The job's driver was lost, and another run has had {self._out} since.")
            self._number = seen.number + 1 if seen else 0
            with suppress(FileNotFoundError):  # a run that has just finished may take the folder with it
                self._folder.make_folder()
                if self._file.create(self._encode_state()):
                    newest = latest(self._out)
                    if newest and newest.number == self._number:
                        break
        else:
            raise DataError(f"Nothing can be written in {self._out}. Check that its bucket or its disk is there.")
        self._remove_files(keep=(self._file.name, f"cancel-{self.state['run']}"))
        self._heart.start()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        """Stop the heartbeat. Remove the lease's files after a success, and otherwise record how the run ended."""
        self._over.set()
        self._heart.join()
        if error is None:
            with suppress(OutputError):  # the job is done, and the folder has become another run's
                self._check_owner()
                self._remove_files()
                self._folder.remove_if_empty()
            return
        if isinstance(error, Cancelled):
            ending = "cancelled"
        elif isinstance(error, Exception):
            ending = "failed"
        else:
            ending = "stopped"
        message = str(error) if isinstance(error, GpuEtlError) else redacted(f"{type(error).__name__}: {error}")
        self.state |= {"state": ending, "error": message[:2000] if ending == "failed" else None}
        with suppress(GpuEtlError), storage_errors():
            self._check_owner()
            try:
                self.publish()
            except OSError:
                with self._file.open("r+b" if self._file.is_local else "wb") as file:
                    file.write(self._encode_state())

    def check(self) -> None:
        """Raise if the folder is no longer this run's, or the run has been cancelled."""
        self._check_owner()
        if (self._folder / f"cancel-{self.state['run']}").exists():
            raise Cancelled("The job was cancelled. The same command resumes it.")

    def guard(self) -> None:
        """Raise if another run may have taken the folder. It is called before each change to the output.

        It costs nothing while the last beat is too recent for a takeover.
        """
        if self._lost or not 0 <= time.time() - self._renewed < 2 * BEAT_SECONDS:
            self.publish()

    def _check_owner(self) -> None:
        """Raise unless the latest run file is this run's. Once lost, the lease stays lost."""
        with self._lock:  # on HDFS the file is gone for a moment while a beat replaces it
            seen = latest(self._out)
        if self._lost or seen is None or (seen.number, seen.state.get("run")) != (self._number, self.state["run"]):
            self._lost = True
            raise OutputError(f"Another run has taken over {self._out}, or {self._folder} was deleted. This one stops.")

    def publish(self) -> None:
        """Renew the lease, by writing the current state to the run's file."""
        with self._lock:
            checked = time.time()
            self._check_owner()
            self._file.write(self._encode_state(), durable=False)
            self._renewed = checked

    def _beat(self) -> None:
        """Renew the lease at intervals, and interrupt the job if it is cancelled or taken over."""
        while not self._over.wait(BEAT_SECONDS) and not self._lost:
            with suppress(Exception):  # storage may falter, and the next beat tries again
                try:
                    self.check()
                except (Cancelled, OutputError) as error:
                    self.interruption = error
                    self.on_interrupt(error)
                self.publish()

    def _encode_state(self) -> bytes:
        return json.dumps(self.state | {"updated": time.time()}).encode().ljust(_ROOM)

    def _remove_files(self, keep: tuple[str, ...] = ()) -> None:
        """Remove the files of runs, their cancel requests and their drafts, except those named in `keep`."""
        ours = re.compile(rf"{_RUN_FILE.pattern}|cancel-[0-9a-f]{{32}}|{DRAFT.pattern}")
        for child in self._folder.children():
            if ours.fullmatch(child.name) and child.name not in keep:
                child.remove()


def refuse_if_running(out: Location, note: Callable[[str], None]) -> Sighting | None:
    """Raise if a live run has the folder. Otherwise give the latest run, if there was one."""
    seen = probe_latest(
        out, trusting=False, waiting=lambda: note(f"Another run has {out}. Watching whether it is alive.")
    )
    if seen and seen.state["state"] == "running":
        raise OutputError(
            f"A job is already running in {out} (process {seen.state['pid']} on {seen.state['host']}).\n"
            f"`gpu-etl status {out}` follows it, and `gpu-etl cancel {out}` stops it."
        )
    return seen
