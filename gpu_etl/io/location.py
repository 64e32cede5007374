"""A file or folder on any storage that fsspec reaches."""

import errno
import json
import os
import posixpath
import re
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import fsspec
from fsspec.implementations.local import LocalFileSystem

from gpu_etl.errors import DataError, WorkflowError
from gpu_etl.redaction import redacted
from gpu_etl.validation import StorageOptions, validate

T = TypeVar("T")
U = TypeVar("U")

# They have no folders and no rename, and a file appears whole or not at all.
_OBJECT_STORES = {"s3", "s3a", "gs", "gcs", "abfs", "az", "memory"}
# What a remote file buffers. The libraries' own default is 50 MB, even for a read of eight bytes.
SEEKING_BYTES, STREAMING_BYTES, _UPLOAD_BYTES = 1 << 16, 1 << 23, 1 << 25
REQUESTS_AT_ONCE = 16


@dataclass(frozen=True)
class Location:
    """`path` is absolute, so it means the same on every worker."""

    fs: Any = field(repr=False)  # holds any credentials
    path: str

    @classmethod
    def of(cls, url: object, storage_options: Mapping[str, Any] | None = None) -> "Location":
        if isinstance(url, Location):
            return url
        if not isinstance(url, str | os.PathLike) or not str(url):
            raise WorkflowError(f"Expected a path or a URL, but got {url!r:.80}.")
        if "://" not in str(url):
            return cls(LocalFileSystem(), LocalFileSystem._strip_protocol(os.path.abspath(os.path.expanduser(url))))
        storage_options = validate(StorageOptions, storage_options, "storage_options")
        protocol = str(url).partition("://")[0]
        if protocol in _OBJECT_STORES and re.match(r"\w+://[^/]*:.*@", str(url)):
            raise WorkflowError(
                f"{protocol}:// takes credentials from the environment or storage_options, not the URL."
            )
        fresh = {"use_listings_cache": False} if protocol in _OBJECT_STORES else {}  # other machines write there too
        try:
            fs, path = fsspec.core.url_to_fs(str(url), **{**(storage_options or {}), **fresh})
        except (ImportError, ValueError, TypeError) as error:
            raise WorkflowError(f"Cannot use {protocol}:// here: {error}") from None
        return cls(fs, path.rstrip("/") if fresh else path)

    @property
    def is_local(self) -> bool:
        return isinstance(self.fs, LocalFileSystem)

    @property
    def _is_object(self) -> bool:
        protocols = self.fs.protocol
        return not _OBJECT_STORES.isdisjoint([protocols] if isinstance(protocols, str) else protocols)

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def parent(self) -> "Location":
        return replace(self, path=posixpath.dirname(self.path))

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
        """Whether `other` is this, or lies under it. Links are not followed."""
        return self.fs.protocol == other.fs.protocol and f"{other.path}/".startswith(self.path.rstrip("/") + "/")

    def real(self) -> "Location":
        return Location.of(os.path.realpath(self.path)) if self.is_local else self

    def open(self, mode: str = "rb", ahead: int = SEEKING_BYTES) -> Any:
        if self.is_local:
            return open(self.path, mode)
        return self.fs.open(self.path, mode, block_size=ahead if mode == "rb" else _UPLOAD_BYTES)

    def read(self, start: int = 0, stop: int | None = None) -> bytes:
        """In one request."""
        if not self.is_local:
            return self.fs.cat_file(self.path, start=start or None, end=stop)
        with self.open() as file:
            file.seek(start)
            return file.read(None if stop is None else stop - start)

    def write(self, data: bytes) -> None:
        """A reader sees the old file or the new one, and never a part."""
        if self._is_object:
            self.fs.pipe_file(self.path, data)
            return
        draft = self.parent / f".{uuid.uuid4().hex}.tmp"
        try:
            with draft.open("wb") as file:
                file.write(data)
            draft.move_to(self)
        except BaseException:
            draft.remove()
            raise

    def create(self, data: bytes) -> bool:
        """Write a file unless it exists. Of several who try at once, one succeeds."""
        try:
            if self.is_local:
                with self.open("xb") as file:
                    file.write(data)
            else:
                self.fs.pipe_file(self.path, data, mode="create")
        except OSError as error:  # object stores do not agree on the error
            if isinstance(error, FileExistsError) or (not self.is_local and self.exists()):
                return False
            raise
        return True

    def exists(self) -> bool:
        return self.fs.exists(self.path)

    def is_folder(self) -> bool:
        return self.fs.isdir(self.path)

    def size(self) -> int | None:
        try:
            return self.fs.size(self.path)
        except (FileNotFoundError, NotADirectoryError):
            return None

    def listing(self) -> dict[str, dict[str, Any]]:
        """fsspec's details of what this folder holds, by name, from one request."""
        self.fs.invalidate_cache(self.path)
        try:
            found = {entry["name"].rstrip("/"): entry for entry in self.fs.ls(self.path, detail=True)}
        except (FileNotFoundError, NotADirectoryError):
            # A local listing also fails if a file goes while it runs.
            return self.listing() if self.is_local and os.path.isdir(self.path) else {}
        return {posixpath.basename(path): found[path] for path in sorted(found) if path != self.path}

    def children(self) -> list["Location"]:
        if self.is_local:
            with suppress(FileNotFoundError, NotADirectoryError):
                return [self / name for name in sorted(os.listdir(self.path))]
            return []
        return [replace(self, path=entry["name"].rstrip("/")) for entry in self.listing().values()]

    def make_folder(self) -> None:
        if not self._is_object:  # there it would make the bucket
            self.fs.makedirs(self.path, exist_ok=True)

    def copy_to(self, target: "Location") -> None:
        with self.open(ahead=STREAMING_BYTES) as source, target.open("wb") as copy:
            shutil.copyfileobj(source, copy, STREAMING_BYTES)

    def move_to(self, target: "Location") -> None:
        if self._is_object:
            self.fs.cp_file(self.path, target.path)
            self.remove()
        elif not self.is_local:
            self.fs.mv(self.path, target.path)
        else:
            try:
                os.replace(self.path, target.path)
            except OSError as error:
                if error.errno != errno.EXDEV:  # the target's folder is a link to another disk
                    raise
                self.copy_to(draft := target.parent / f".{target.name}.tmp")
                draft.move_to(target)
                self.remove()

    def remove(self, *, recursive: bool = False) -> None:
        with suppress(FileNotFoundError):
            if not (recursive and self.is_folder()):
                self.fs.rm_file(self.path)
            elif self.is_local:
                shutil.rmtree(self.path)
            elif self._is_object:  # fsspec's recursive form would take the path for a pattern
                at_once(lambda path: replace(self, path=path).remove(), self.fs.find(self.path), self)
                self.remove_if_empty()
            else:
                self.fs.rm(self.path, recursive=True)

    def remove_if_empty(self) -> None:
        with suppress(OSError):
            if not self._is_object:
                self.fs.rmdir(self.path)

    def read_json(self) -> Any:
        try:
            return json.loads(self.read())
        except ValueError as error:
            raise DataError(f"{self} is damaged: it is not valid JSON ({error}).") from None

    def write_json(self, document: object) -> None:
        self.write(_laid_out(document).encode() + b"\n")


def _laid_out(value: object, depth: int = 0) -> str:
    """A line for each key, and for each column or file under one. Python's own indenting is ten times as slow."""
    if depth == 2 or not value or not isinstance(value, dict | list):
        return json.dumps(value, ensure_ascii=False, allow_nan=False)
    if isinstance(value, list):
        ends, lines = "[]", [_laid_out(item, depth + 1) for item in value]
    else:
        ends, lines = "{}", [f"{_laid_out(str(key))}: {_laid_out(item, depth + 1)}" for key, item in value.items()]
    margin = "\n" + " " * depth
    return ends[0] + ",".join(f"{margin} {line}" for line in lines) + margin + ends[1]


class Sizes:
    """The sizes of files that are not changing: a request for each of the first few, and then one for each folder."""

    def __init__(self) -> None:
        self._known: dict[str, int | None] = {}
        self._listed: set[str] = set()

    def of(self, file: Location) -> int | None:
        if file.path not in self._known and len(self._known) >= 100 and file.parent.path not in self._listed:
            self._listed.add(file.parent.path)
            self._known |= {(file.parent / name).path: entry["size"] for name, entry in file.parent.listing().items()}
        if file.path not in self._known:
            self._known[file.path] = file.size()
        return self._known[file.path]


def at_once(request: Callable[[T], U], items: Iterable[T], where: Location) -> list[U]:
    """Small requests to one storage. A remote one spends most of its time waiting, so several run together."""
    if where.is_local:
        return [request(item) for item in items]
    with ThreadPoolExecutor(REQUESTS_AT_ONCE) as pool:
        return list(pool.map(request, items))


@contextmanager
def storage_errors() -> Iterator[None]:
    """A full disk, a missing file or a refused permission is the user's to fix, not a crash."""
    try:
        yield
    except OSError as error:
        place = f" ({error.filename})" if error.filename else ""
        if error.errno in (errno.ENOSPC, errno.EDQUOT) or "No space left" in str(error):
            raise DataError(
                f"No space left on the disk{place}. Any earlier output is as it was.\n"
                "Free some space, or put the output or work_dir on a larger disk, and run the job again."
            ) from error
        advice = (
            " Check the credentials, and what they allow."
            if isinstance(error, PermissionError) and not error.errno
            else ""
        )
        raise DataError(f"Storage failed: {str(error.strerror or error).rstrip('.')}{place}.{advice}") from error
    except Exception as error:
        if isinstance(error, TypeError) and (
            option := re.search(r"Session\.__init__.* keyword argument (.*)", str(error))
        ):
            raise WorkflowError(f"storage_options: s3fs has no option {option[1]}.") from None
        if not type(error).__module__.startswith(("botocore.", "aiobotocore.", "aiohttp.")):
            raise
        raise DataError(f"Storage failed: {str(error).rstrip('.')}. Check the endpoint and the credentials.") from error
