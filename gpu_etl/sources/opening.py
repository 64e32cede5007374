"""Choosing the source for what the user gave."""

import os
from collections.abc import Sequence

from gpu_etl.core.errors import DataError, OptionError, WorkflowError
from gpu_etl.sources.arrow_source import ArrowSource
from gpu_etl.sources.frame_source import DaskSource, FrameSource
from gpu_etl.sources.frames import frame_kind
from gpu_etl.sources.parquet_source import ParquetSource
from gpu_etl.sources.read_options import ReadOptions
from gpu_etl.sources.source import Source
from gpu_etl.sources.text.source import TextSource
from gpu_etl.storage.files import InputFile, format_of, list_files
from gpu_etl.storage.location import Location, at_once, storage_errors

_TITLES = {"parquet": "Parquet", "orc": "ORC", "arrow": "Arrow", "text": "text"}


def open_source(data: object, options: ReadOptions, output: Location | None = None) -> Source:
    """Open a frame or some paths as a source. `output` is the folder that the job writes, which is no input."""
    kind = frame_kind(data)
    if kind:
        return DaskSource(data, options) if kind == "dask" else FrameSource(data, options)
    paths = list(data) if isinstance(data, list | tuple) else [data]
    if not paths or not all(isinstance(path, str | os.PathLike | Location) for path in paths):
        hint = " Call its collect() first." if hasattr(data, "collect") else ""
        given = f"a {type(data).__name__}" if hint or "\n" in repr(data) else f"{data!r:.80}"
        raise WorkflowError(
            f"A dataset is made from paths, or from a frame such as pandas' or Arrow's, not {given}.{hint}"
        )
    with storage_errors():
        files = list_files([Location.of(path, options.storage_options) for path in paths], output, options.require)
        filled = [file for file in files if file.size]
        kind = _detect_format(filled, options.format)
        if kind == "text":
            return TextSource(files, options)
        for file in files:
            if not file.size and any(word in file.location.name for word in ("parq", ".orc", ".arrow", ".feather")):
                raise DataError(f"{file.name} has no bytes, so it was cut short. Write it again, or remove it.")
        if kind != "parquet":
            return ArrowSource(filled, kind, options)
        return ParquetSource(filled, options)


def _detect_format(files: Sequence[InputFile], given: str | None) -> str:
    """Tell the files' format. Raises if they have several, or if it is not the `given` one."""
    firsts: dict[str, InputFile] = {}  # the first file of each format
    if files:
        for file, kind in zip(files, at_once(format_of, files, files[0].location), strict=True):
            firsts.setdefault(kind, file)
    kind, *others = sorted(firsts, key=list(_TITLES).index) or ["text"]
    if others:
        raise DataError(
            f"{firsts[kind].name} is {_TITLES[kind]}, but {firsts[others[0]].name} is not. Name only one kind of file."
        )
    if files and given and kind != (given if given in _TITLES else "text"):
        found = f"is not {_TITLES[given]}" if given in _TITLES else f"is {_TITLES[kind]}"
        raise OptionError(f"The format is given as {given}, but {files[0].name} {found}.", ("format",))
    return kind
