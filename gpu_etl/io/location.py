"""A file or folder on any storage that fsspec reaches."""

import json
import os
import posixpath
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any

import fsspec
from fsspec.implementations.local import LocalFileSystem

from gpu_etl.errors import DataError, WorkflowError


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
        try:
            return cls(*fsspec.core.url_to_fs(str(url), **(storage_options or {})))
        except (ImportError, ValueError) as error:
            raise WorkflowError(f"Cannot use {str(url).partition('://')[0]}:// here: {error}") from None

    @property
    def is_local(self) -> bool:
        return isinstance(self.fs, LocalFileSystem)

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def parent(self) -> "Location":
        return replace(self, path=posixpath.dirname(self.path))

    def __truediv__(self, name: str) -> "Location":
        return replace(self, path=posixpath.join(self.path, name))

    def __str__(self) -> str:
        if not self.is_local:
            return self.fs.unstrip_protocol(self.path)
        return self.path.removeprefix(LocalFileSystem._strip_protocol(os.getcwd()).rstrip("/") + "/")

    def open(self, mode: str = "rb") -> Any:
        return open(self.path, mode) if self.is_local else self.fs.open(self.path, mode)

    def exists(self) -> bool:
        return self.fs.exists(self.path)

    def is_folder(self) -> bool:
        return self.fs.isdir(self.path)

    def size(self) -> int | None:
        try:
            return self.fs.size(self.path)
        except (FileNotFoundError, NotADirectoryError):
            return None

    def children(self) -> list["Location"]:
        self.fs.invalidate_cache(self.path)
        paths = self.fs.ls(self.path, detail=False) if self.is_folder() else []
        return [replace(self, path=path.rstrip("/")) for path in sorted(paths)]

    def make_folder(self) -> None:
        self.fs.makedirs(self.path, exist_ok=True)

    def move_to(self, target: "Location") -> None:
        if self.is_local:
            os.replace(self.path, target.path)
        else:
            self.fs.mv(self.path, target.path)

    def remove(self, *, recursive: bool = False) -> None:
        with suppress(FileNotFoundError):
            self.fs.rm(self.path, recursive=True) if recursive and self.is_folder() else self.fs.rm_file(self.path)

    def remove_if_empty(self) -> None:
        if self.is_local:
            with suppress(OSError):
                os.rmdir(self.path)

    def read_json(self) -> Any:
        with self.open() as file:
            try:
                return json.load(file)
            except ValueError as error:
                raise DataError(f"{self} is damaged: it is not valid JSON ({error}).") from None

    def write_json(self, document: object) -> None:
        with self.open("wb") as file:
            file.write(json.dumps(document, indent=1, ensure_ascii=False, allow_nan=False).encode() + b"\n")


@contextmanager
def storage_errors() -> Iterator[None]:
    """A full disk, a missing file or a refused permission is the user's to fix, not a crash."""
    try:
        yield
    except OSError as error:
        place = f" ({error.filename})" if error.filename else ""
        raise DataError(f"Storage failed: {error.strerror or error}{place}.") from error
