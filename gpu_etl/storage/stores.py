"""What a store can do, told from its fsspec class and never from the name of its protocol.

| Kind | Such as | A file appears whole by |
|---|---|---|
| A file system | A disk, HDFS, SFTP | Being written under another name, and renamed |
| An object store | S3, Azure, GCS | Being uploaded. There are no folders, and a move is a copy |
| A web server | | It is only read: see `web.py` |
"""

import re
import sys
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any
from urllib.parse import unquote

import fsspec
from fsspec import AbstractFileSystem
from fsspec.implementations.local import LocalFileSystem

from gpu_etl.core.errors import WorkflowError

# The keys under which fsspec's file systems tell that a file has changed, the surest first.
_VERSION_KEYS = "ETag", "etag", "mtime", "created", "Last-Modified", "modificationTime", "modify", "CRC"
_REFUSALS = HTTPStatus.BAD_REQUEST, HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN
_URL_PASSWORD = re.compile(r"\w+://[^/:]*:(?!\d+/)(.*)@")


def open_store(url: str, storage_options: Mapping[str, Any]) -> tuple[Any, str]:
    """Return the file system that a URL names, and the path in it."""
    protocol = url.partition("://")[0]
    try:
        fs, path = _without_listings_cache(url, storage_options)
    except (ImportError, ValueError, TypeError) as error:
        raise WorkflowError(f"Cannot use {protocol}:// here: {error}") from None
    if type(fs) is LocalFileSystem:
        return LocalFileSystem(), path  # so that it equals the same path without `file://`
    if type(fs) is _class_if_imported("fsspec.implementations.http", "HTTPFileSystem"):
        from gpu_etl.storage.web import WebFileSystem  # it needs aiohttp, which is optional

        return WebFileSystem(**fs.storage_options), path
    if _ignores_password(fs, url):
        raise WorkflowError(f"{protocol}:// takes credentials from the environment or storage_options, not the URL.")
    return fs, path.rstrip("/") or path


def _without_listings_cache(url: str, storage_options: Mapping[str, Any]) -> tuple[Any, str]:
    """Open a store so that it keeps no listings, since other machines write there too."""
    try:
        return fsspec.core.url_to_fs(url, **{**storage_options, "use_listings_cache": False})
    except TypeError:  # one that keeps none may hand every option on to its client, as SFTP does
        return fsspec.core.url_to_fs(url, **storage_options)


def _ignores_password(fs: Any, url: str) -> bool:
    """Tell whether the URL has a password that the store has taken for part of a path."""
    match = _URL_PASSWORD.match(url)
    if match is None:
        return False
    taken_from_url = fs._get_kwargs_from_urls(url).values()
    return match[1] not in taken_from_url and unquote(match[1]) not in taken_from_url


def is_web(fs: Any) -> bool:
    """Tell whether this is a web server."""
    return type(fs) is _class_if_imported("gpu_etl.storage.web", "WebFileSystem")


def _class_if_imported(module: str, name: str) -> Any:
    """Return a class to compare with. There is no instance of one whose module has not been imported."""
    return getattr(sys.modules.get(module), name, None)


def has_folders(fs: Any) -> bool:
    """Tell whether this is a file system, with real folders and a rename.

    Such a one implements `mv`, where fsspec's default is to copy and delete. Some object stores do too, and they are
    known by signing URLs.
    """
    while isinstance(getattr(fs, "fs", None), AbstractFileSystem):  # a cache or a prefix around another store
        fs = fs.fs
    renames = _implements(fs, "mv") or _implements(fs, "_mv")
    return renames and not _implements(fs, "sign")


def _implements(fs: Any, method: str) -> bool:
    """Tell whether a file system overrides fsspec's default for this method."""
    return getattr(type(fs), method, None) is not getattr(AbstractFileSystem, method, None)


def version_in(details: Mapping[str, Any]) -> str:
    """Pick from fsspec's details of a file the one that changes when the file does."""
    return str(next((details[key] for key in _VERSION_KEYS if details.get(key)), None))


def is_refusal(error: BaseException) -> bool:
    """Tell whether a store refused the credentials or the path. Azure's and HTTP's clients raise no PermissionError."""
    statuses = getattr(error, "status", None), getattr(error, "status_code", None)
    return isinstance(error, PermissionError) or any(status in _REFUSALS for status in statuses)
