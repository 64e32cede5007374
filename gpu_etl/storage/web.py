"""Files on a web server, which need give no length, no version and no ranges of bytes.

A file that has all three is read in ranges, like an object. Any other is downloaded whole, once for each process, and
its checksum is its version.
"""

import asyncio
import errno
import hashlib
import posixpath
import re
import tempfile
import uuid
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from http import HTTPStatus
from pathlib import Path
from typing import Any

import aiohttp
from fsspec.asyn import sync
from fsspec.implementations.http import HTTPFileSystem

from gpu_etl.storage.file_state import FileState

SILENCE_SECONDS = 300
_CHUNK_BYTES = 1 << 20
_NO_FILE = "?", "#", "mailto:", "javascript:"  # how the links begin that sort an index page, or are part of its frame


@dataclass(frozen=True)
class _Download:
    """A local copy of a file."""

    path: Path
    state: FileState
    validator: str | None  # the server's version of it, if the server is sure to give another after a change


class WebFileSystem(HTTPFileSystem):  # type: ignore[misc]
    """fsspec's HTTP file system, with files that can always be measured and sought in."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        # Lengths and ranges must count the file's own bytes.
        self.kwargs["headers"] = {"Accept-Encoding": "identity", **self.kwargs.get("headers", {})}
        self._downloads: dict[str, _Download] = {}
        self._download_locks = defaultdict[str, asyncio.Lock](asyncio.Lock)

    def state(self, url: str, expected: FileState | None = None) -> FileState:
        """Return the file's size and version. If the copy here is the `expected` one, the server is not asked."""
        download = self._downloads.get(url)
        if download and download.state == expected:
            return download.state
        details = self.info(url)
        if details["has_ranges"] and details["validator"]:
            self._discard(url)
            return FileState(details["size"], details["validator"])
        if download and download.validator and download.validator == details["validator"]:
            return download.state
        return sync(self.loop, self._download, url, download).state

    def cat_file(self, url: str, start: int | None = None, end: int | None = None) -> bytes:
        if start is None and end is None:
            return sync(self.loop, self._cat_file, url)
        with self.open(url, cache_type="none") as file:
            file.seek(start or 0)
            return file.read(-1 if end is None else end - file.tell())

    def _open(self, path: str, mode: str = "rb", **options: Any) -> Any:
        if mode != "rb":
            raise _read_only(path)
        download = self._downloads.get(path)
        if download is None:
            details = self.info(path)
            if details["has_ranges"]:
                return super()._open(path, size=details["size"], **options)
            download = sync(self.loop, self._download, path, None)
        return download.path.open("rb")

    async def _pipe_file(self, path: str, *arguments: Any, **options: Any) -> None:
        raise _read_only(path)

    async def _rm_file(self, path: str, **options: Any) -> None:
        raise _read_only(path)

    async def _info(self, url: str, **options: Any) -> dict[str, Any]:
        """Ask for the first byte. Only that shows whether ranges work, and a signed URL may refuse HEAD."""
        session = await self.set_session()
        request = self.kwargs | {"headers": self.kwargs["headers"] | {"Range": "bytes=0-0"}}
        async with session.get(self.encode_url(url), **request) as response:
            if response.status != HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:  # as an empty file is answered
                self._raise_not_found_for_status(response, url)
            size = _size_in(response)
            has_ranges = response.status == HTTPStatus.PARTIAL_CONTENT and bool(size)
            may_be_index = response.url.path.endswith("/") and response.content_type == "text/html"
            if may_be_index and not _is_page_of(self.encode_url(url), response):
                raise FileNotFoundError(url)
            validator = _validator_in(response)
        is_folder = may_be_index and bool(await self._ls_real(url))
        kind = "directory" if is_folder else "file"
        return {"name": url, "type": kind, "size": size, "has_ranges": has_ranges, "validator": validator}

    async def _exists(self, path: str, **options: Any) -> bool:
        return await self._kind(path) is not None

    async def _isfile(self, path: str, **options: Any) -> bool:
        return await self._kind(path) == "file"

    async def _isdir(self, path: str) -> bool:
        return await self._kind(path) == "directory"

    async def _kind(self, url: str) -> str | None:
        """Give "file" or "directory", or None if the server has nothing at this URL."""
        try:
            return (await self._info(url))["type"]
        except (FileNotFoundError, aiohttp.ClientResponseError):  # servers refuse unknown paths in many ways
            return None

    async def _ls_real(self, url: str, detail: bool = True, **options: Any) -> list[Any]:
        """List the links of an index page that lead to files and folders."""
        links = await super()._ls_real(url, detail=False, **options)
        names = [_with_plain_equals(link) for link in links if not link.rpartition("/")[2].startswith(_NO_FILE)]
        if not detail:
            return names
        return [{"name": name, "size": None, "type": "directory" if name.endswith("/") else "file"} for name in names]

    @cached_property
    def _folder(self) -> tempfile.TemporaryDirectory[str]:
        """The folder for downloads. It is closed to other users, and removed when the process ends."""
        return tempfile.TemporaryDirectory(prefix="gpu-etl-downloads-")

    async def _download(self, url: str, outdated: _Download | None) -> _Download:
        """Replace the `outdated` copy, unless another thread has done so meanwhile."""
        async with self._download_locks[url]:
            download = self._downloads.get(url)
            if download is None or download is outdated:
                download = await self._fetch(url, Path(self._folder.name) / uuid.uuid4().hex)
                self._discard(url)
                self._downloads[url] = download
            return download

    async def _fetch(self, url: str, path: Path) -> _Download:
        """Download a file to this path, taking its checksum on the way."""
        session = await self.set_session()
        checksum = hashlib.sha256()
        # By default aiohttp ends any request after five minutes, however well it is going.
        request = {"timeout": aiohttp.ClientTimeout(sock_read=SILENCE_SECONDS), **self.kwargs}
        async with session.get(self.encode_url(url), **request) as response:
            self._raise_not_found_for_status(response, url)
            with path.open("wb") as file:
                async for chunk in response.content.iter_chunked(_CHUNK_BYTES):
                    checksum.update(chunk)
                    file.write(chunk)
            # A file that was changed in this very second may change again, and keep its time.
            is_fresh = "ETag" not in response.headers and _validator_in(response) == response.headers.get("Date")
            validator = None if is_fresh else _validator_in(response)
        return _Download(path, FileState(path.stat().st_size, checksum.hexdigest()), validator)

    def _discard(self, url: str) -> None:
        """Remove the local copy of a file, if there is one."""
        if download := self._downloads.pop(url, None):
            download.path.unlink(missing_ok=True)


def _read_only(url: str) -> OSError:
    return PermissionError(errno.EROFS, "a web server can only be read", url)


def _is_page_of(asked: Any, response: Any) -> bool:
    """Tell whether a page is that of the folder asked for. Some servers send every unknown path to their home page."""
    asked_name = posixpath.basename(asked.path.rstrip("/"))
    answered_name = posixpath.basename(response.url.path.rstrip("/"))
    return asked_name == answered_name and not asked.query_string


def _with_plain_equals(link: str) -> str:
    """Spell a link's last name as a pattern would: servers list the folder `day=1` as `day%3D1`."""
    start = link.rstrip("/").rfind("/")
    return link[:start] + re.sub("%3[Dd]", "=", link[start:])


def _validator_in(response: Any) -> str | None:
    """Return the header that changes when the file does, if the server sends one."""
    return response.headers.get("ETag") or response.headers.get("Last-Modified")


def _size_in(response: Any) -> int | None:
    """Return the length of the whole file, if the answer to a request for a range tells it."""
    if response.headers.get("Content-Encoding", "identity") != "identity":
        return None
    if response.status == HTTPStatus.OK:
        return response.content_length
    total = response.headers.get("Content-Range", "").rpartition("/")[2]
    return int(total) if total.isdigit() else None
