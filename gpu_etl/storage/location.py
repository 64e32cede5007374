"""A file or folder on any storage that fsspec reaches."""

import errno
import hashlib
import json
import os
import posixpath
import random
import re
import shutil
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from fsspec.implementations.local import LocalFileSystem

from gpu_etl.core.errors import DataError, WorkflowError
from gpu_etl.core.redaction import redacted
from gpu_etl.core.validation import StorageOptions, validate
from gpu_etl.storage.file_state import FileState
from gpu_etl.storage.stores import has_folders, is_refusal, is_web, open_store, version_in

T = TypeVar("T")
U = TypeVar("U")

# What a remote file buffers. The libraries' own default is 50 MB, even for a read of eight bytes.
SEEKING_BYTES = 1 << 16
STREAMING_BYTES = 1 << 23
_UPLOAD_BYTES = 1 << 25
REQUESTS_AT_ONCE = 16
RETRY_SECONDS = 0.1, 0.3, 1.0, 3.0  # the pause before each further try of a request
COPY_SECONDS = 30.0  # how long a store may take over a copy of any size
SLOWEST_COPY = 1_000_000  # in bytes a second, which gives a large copy more time
CLAIM_SECONDS = 10.0  # after which a claim to a name was left by a process that died
DRAFT = re.compile(r"\.[0-9a-f]{32}\.(tmp|claim)")  # a file on its way to its name
_CANNOT_SYNC = errno.EINVAL, errno.ENOTSUP, errno.ENOSYS, errno.EROFS, errno.EBADF  # as some mounts answer


@dataclass(frozen=True)
class Location:
    """A path on an fsspec file system. It is absolute, so it means the same on every worker."""

    fs: Any = field(repr=False)  # holds any credentials
    path: str

    @classmethod
    def of(cls, url: object, storage_options: Mapping[str, Any] | None = None) -> "Location":
        """Make a location from a local path or a URL."""
        if isinstance(url, Location):
            return url
        if not isinstance(url, str | os.PathLike) or not str(url):
            raise WorkflowError(f"Expected a path or a URL, but got {url!r:.80}.")
        if "://" not in str(url):
            return cls(LocalFileSystem(), LocalFileSystem._strip_protocol(os.path.abspath(os.path.expanduser(url))))
        return cls(*open_store(str(url), validate(StorageOptions, storage_options, "storage_options") or {}))

    @property
    def is_local(self) -> bool:
        return isinstance(self.fs, LocalFileSystem)

    @property
    def _is_object(self) -> bool:
        """Whether the store has no real folders and no rename, as S3 has not."""
        return not has_folders(self.fs)

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def parent(self) -> "Location":
        return replace(self, path=posixpath.dirname(self.path))

    @property
    def parents(self) -> list["Location"]:
        """The folders above this one, nearest first, as far as the root, the bucket or the server."""
        parent = self.parent
        if parent.path in ("", self.path) or parent.path.endswith(":"):
            return []
        return [parent, *parent.parents]

    def __truediv__(self, name: str) -> "Location":
        return replace(self, path=posixpath.join(self.path, name))

    @property
    def full_name(self) -> str:
        """The absolute path, or the URL."""
        return self.path if self.is_local else redacted(self.fs.unstrip_protocol(self.path))

    def __str__(self) -> str:
        if not self.is_local:
            return self.full_name
        return self.path.removeprefix(LocalFileSystem._strip_protocol(os.getcwd()).rstrip("/") + "/")

    def __repr__(self) -> str:
        return f"Location({str(self)!r})"

    def holds(self, other: "Location") -> bool:
        """Tell whether `other` is this, or lies under it. Links are not followed."""
        return self.fs.protocol == other.fs.protocol and f"{other.path}/".startswith(self.path.rstrip("/") + "/")

    def real(self) -> "Location":
        """Resolve any links in a local path."""
        return Location.of(os.path.realpath(self.path)) if self.is_local else self

    def open(self, mode: str = "rb", ahead: int = SEEKING_BYTES) -> Any:
        """Open the file. `ahead` is how many bytes a remote file fetches at a time when it is read."""
        if self.is_local:
            return open(self.path, mode)
        return self.fs.open(self.path, mode, block_size=ahead if mode == "rb" else _UPLOAD_BYTES)

    def read(self, start: int = 0, stop: int | None = None) -> bytes:
        """Read the file, or a range of it, in one request where the store works by requests."""
        if self._is_object:
            return self.fs.cat_file(self.path, start=start or None, end=stop)
        with self.open() as file:
            file.seek(start)
            return file.read() if stop is None else file.read(stop - start)

    def write(self, data: bytes, *, durable: bool = True) -> None:
        """Write the file so that a reader sees the old one or the new one, and never a part.

        If it is `durable`, that holds after a power cut too.
        """
        if self._is_object:
            _retry(lambda: self.fs.pipe_file(self.path, data))
            return
        draft = self._draft()
        try:
            with draft.open("wb") as file:
                file.write(data)
            if durable:
                draft.sync()
            draft.move_to(self)
        except BaseException:
            draft.remove()
            raise

    def _draft(self, suffix: str = "tmp") -> "Location":
        """Give a fresh, hidden name in the same folder."""
        return self.parent / f".{uuid.uuid4().hex}.{suffix}"

    def sync(self) -> None:
        """Make a closed file's bytes, or a folder's names, outlast a power cut. Remote stores do so unasked."""
        is_windows = os.name == "nt"  # it syncs only what is open for writing, and so no folder
        if not self.is_local or (is_windows and self.is_folder()):
            return
        with suppress(PermissionError):  # a folder above the output need not be readable
            descriptor = os.open(self.path, os.O_RDWR if is_windows else os.O_RDONLY)
            try:
                os.fsync(descriptor)
            except OSError as error:
                if error.errno not in _CANNOT_SYNC:
                    raise
            finally:
                os.close(descriptor)

    def create(self, data: bytes) -> bool:
        """Write a file unless it exists. Of several who try at once, each with data of their own, one succeeds."""
        if self._is_object:
            return _retry(lambda: self._create_object(data))
        if not self.is_local:
            return self._create_by_claim(data)
        try:
            with self.open("xb") as file:
                file.write(data)
        except FileExistsError:
            return False
        return True

    def _create_object(self, data: bytes) -> bool:
        """Make a conditional write. If it fails, only the object's contents tell who won.

        Stores do not agree on the error. And a write whose answer was lost is sent again, and then meets itself.
        """
        try:
            self.fs.pipe_file(self.path, data, mode="create")
        except OSError:
            with suppress(FileNotFoundError):
                return self.read() == data
            raise
        return True

    def _create_by_claim(self, data: bytes) -> bool:
        """Create a file where the store has no exclusive write, as through Arrow or SFTP.

        Each rival writes a claim and then lists the folder, so of any two at least one sees the other. A claim that
        is alone becomes the file. Otherwise it is withdrawn, and made again after a pause.
        """
        first_seen: dict[str, float] = {}
        while not self.exists():
            claim = self._draft("claim")
            try:
                with claim.open("wb") as file:
                    file.write(data)
                listing = self.parent.listing()
                rivals = [name for name in listing if DRAFT.fullmatch(name) and name.endswith(".claim")]
                if rivals == [claim.name] and not self.exists():
                    claim.move_to(self)
                    return True
            finally:
                claim.remove()
            for name in rivals:
                if time.monotonic() - first_seen.setdefault(name, time.monotonic()) > CLAIM_SECONDS:
                    (self.parent / name).remove()
            time.sleep(random.uniform(0, 0.2))
        return False

    def exists(self) -> bool:
        return self.fs.exists(self.path)

    def is_folder(self) -> bool:
        return self.fs.isdir(self.path)

    def size(self) -> int | None:
        """Give the file's size in bytes, or None if it is not there."""
        try:
            return self.fs.size(self.path)
        except (FileNotFoundError, NotADirectoryError):
            return None

    def state(self, expected: FileState | None = None) -> FileState:
        """Return the file's size and version. A download that is the `expected` one spares asking its server."""
        if is_web(self.fs):
            return self.fs.state(self.path, expected)
        details = self.fs.info(self.path)
        if details.get("islink") and self.is_local:
            return self.real().state()
        if details["size"] is None and details["type"] == "file":
            raise OSError(f"the store does not tell the size of {self}")
        return FileState(details["size"] or 0, version_in(details))

    def listing(self) -> dict[str, dict[str, Any]]:
        """List this folder in one request: fsspec's details of each entry, by name. A missing folder is empty."""
        self.fs.invalidate_cache(self.path)
        try:
            found = {entry["name"].rstrip("/"): entry for entry in self.fs.ls(self.path, detail=True)}
        except (FileNotFoundError, NotADirectoryError):
            # A local listing also fails if a file goes while it runs.
            return self.listing() if self.is_local and os.path.isdir(self.path) else {}
        return {posixpath.basename(path): found[path] for path in sorted(found) if path != self.path}

    def children(self) -> list["Location"]:
        """List what is in this folder, in the order of the names. A missing folder is empty."""
        if self.is_local:
            with suppress(FileNotFoundError, NotADirectoryError):
                return [self / name for name in sorted(os.listdir(self.path))]
            return []
        return [replace(self, path=entry["name"].rstrip("/")) for entry in self.listing().values()]

    def make_folder(self) -> None:
        if not self._is_object:  # there it would make the bucket
            self.fs.makedirs(self.path, exist_ok=True)

    def copy_to(self, target: "Location") -> None:
        """Copy the file through this process, so that the target may be on another store."""
        with self.open(ahead=STREAMING_BYTES) as source, target.open("wb") as copy:
            shutil.copyfileobj(source, copy, STREAMING_BYTES)
        target.sync()

    def move_to(self, target: "Location") -> None:
        """Move the file within its store, replacing the target: by a rename where there is one, and else by a copy."""
        if self._is_object:
            self._copy_object(target)
            self.remove()
        elif not self.is_local:
            self.fs.mv(self.path, target.path)
        else:
            try:
                os.replace(self.path, target.path)
            except OSError as error:
                if error.errno != errno.EXDEV:  # the target's folder is a link to another disk
                    raise
                draft = target.parent / f".{target.name}.tmp"
                self.copy_to(draft)
                draft.move_to(target)
                target.parent.sync()
                self.remove()

    def _copy_object(self, target: "Location") -> None:
        """Have the store copy this, and wait until the copy is whole: Azure answers as soon as it has begun."""
        size = self.fs.size(self.path)
        is_size_proof = target.size() != size  # or else what is there now could pass for the copy
        _retry(lambda: self.fs.cp_file(self.path, target.path))
        deadline = time.monotonic() + COPY_SECONDS + size / SLOWEST_COPY
        while not (target.size() == size and (is_size_proof or target.sha256() == self.sha256())):
            if time.monotonic() > deadline:
                raise OSError(f"the store did not finish its copy to {target}. The original is kept, so run it again")
            time.sleep(0.2)

    def sha256(self) -> str:
        """Read the whole file, and give its SHA-256 in hex."""
        checksum = hashlib.sha256()
        with self.open(ahead=STREAMING_BYTES) as file:
            while data := file.read(1 << 22):
                checksum.update(data)
        return checksum.hexdigest()

    def remove(self, *, recursive: bool = False) -> None:
        """Remove a file; or with `recursive`, a folder that gpu-etl made and named for itself, and all in it."""
        with suppress(FileNotFoundError):
            if not (recursive and self.is_folder()):
                self.fs.rm_file(self.path)
            elif self.is_local:
                shutil.rmtree(self.path)
            else:
                self._remove_remote_tree()

    def _remove_remote_tree(self) -> None:
        """Remove each thing by its name, since fsspec's recursive `rm` would take the path for a pattern."""
        found = self.fs.find(self.path, withdirs=True, detail=True)
        folders = {self.path, *(path.rstrip("/") for path, entry in found.items() if entry["type"] == "directory")}
        at_once(lambda path: replace(self, path=path).remove(), found.keys() - folders, self)
        if not self._is_object:
            for folder in sorted(folders, reverse=True):
                with suppress(OSError):
                    self.fs.rmdir(folder)

    def remove_if_empty(self) -> None:
        """Remove a folder, unless anything is in it."""
        with suppress(OSError):
            if self.is_local:
                os.rmdir(self.path)
            elif not self._is_object and self.is_folder() and not self.children():
                # Arrow's `rmdir` takes a full folder too. Under a private name, nobody can fill it after our last look.
                aside = self._draft()
                self.move_to(aside)
                if aside.children():
                    aside.move_to(self)
                else:
                    self.fs.rmdir(aside.path)

    def read_json(self) -> Any:
        try:
            return json.loads(self.read())
        except ValueError as error:
            raise DataError(f"{self} is damaged: it is not valid JSON ({error}).") from None

    def write_json(self, document: object) -> None:
        self.write(_format_json(document).encode() + b"\n")


def _format_json(value: object, depth: int = 0) -> str:
    """Format JSON with a line for each key, and for each entry under one. Python's indenting is ten times as slow."""
    if depth == 2 or not value or not isinstance(value, dict | list):
        return json.dumps(value, ensure_ascii=False, allow_nan=False)
    if isinstance(value, list):
        ends = "[]"
        lines = [_format_json(item, depth + 1) for item in value]
    else:
        ends = "{}"
        lines = [f"{_format_json(str(key))}: {_format_json(item, depth + 1)}" for key, item in value.items()]
    margin = "\n" + " " * depth
    return ends[0] + ",".join(f"{margin} {line}" for line in lines) + margin + ends[1]


class Sizes:
    """A cache of file sizes. It makes a request for each of the first 100 files, and then lists whole folders."""

    def __init__(self) -> None:
        self._known: dict[str, int | None] = {}
        self._listed: set[str] = set()

    def of(self, file: Location) -> int | None:
        """Give a file's size, or None if it is not there. The file must not be changing."""
        if file.path not in self._known and len(self._known) >= 100 and file.parent.path not in self._listed:
            self._listed.add(file.parent.path)
            self._known |= {(file.parent / name).path: entry["size"] for name, entry in file.parent.listing().items()}
        if file.path not in self._known:
            self._known[file.path] = file.size()
        return self._known[file.path]


def at_once(request: Callable[[T], U], items: Iterable[T], where: Location) -> list[U]:
    """Map a small request over items, in order. If `where` is remote, several run together to hide the waiting."""
    if where.is_local:
        return [request(item) for item in items]
    with ThreadPoolExecutor(REQUESTS_AT_ONCE) as pool:
        return list(pool.map(request, items))


def _retry(request: Callable[[], T]) -> T:
    """Make a request that is safe to repeat, and again if the store answers that it is busy or has faltered."""
    for pause in RETRY_SECONDS:
        try:
            return request()
        except (FileNotFoundError, FileExistsError, PermissionError):
            raise
        except OSError:
            time.sleep(pause * random.uniform(0.5, 1))  # so that rivals fall out of step
    return request()


@contextmanager
def unless_refused() -> Iterator[None]:
    """Leave the block if the store refuses, for a look at something that the user did not name."""
    try:
        yield
    except Exception as error:
        if not is_refusal(error):
            raise
