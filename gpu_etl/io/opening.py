"""Choosing the source for what the user gave."""

import os

from gpu_etl.errors import DataError, OptionError, WorkflowError
from gpu_etl.io.files import foreign_output, is_parquet, list_files
from gpu_etl.io.frame_source import DaskSource, FrameSource, frame_kind
from gpu_etl.io.location import Location, at_once, storage_errors
from gpu_etl.io.parquet_source import ParquetSource
from gpu_etl.io.read_options import ReadOptions
from gpu_etl.io.source import Source
from gpu_etl.io.text_source import TextSource


def open_source(data: object, options: ReadOptions, output: Location | None = None) -> Source:
    """`output` is the folder that the job writes."""
    if kind := frame_kind(data):
        return DaskSource(data, options) if kind == "dask" else FrameSource(data, options)
    paths = list(data) if isinstance(data, list | tuple) else [data]
    if not paths or not all(isinstance(path, str | os.PathLike | Location) for path in paths):
        raise WorkflowError(f"A dataset is made from paths or from a pandas, Arrow or Dask frame, not {data!r:.80}.")
    with storage_errors():
        files = list_files([Location.of(path, options.storage_options) for path in paths], output)
        filled = [file for file in files if file.size]
        formats = list(zip(filled, at_once(is_parquet, filled, files[0].location), strict=True))
        parquet, other = [file for file, yes in formats if yes], [file for file, yes in formats if not yes]
        if parquet and other:
            raise DataError(f"{parquet[0].name} is Parquet, but {other[0].name} is not. Name only one kind of file.")
        if options.format and (other if options.format == "parquet" else parquet):
            found = f"{other[0].name} is not Parquet" if other else f"{parquet[0].name} is Parquet"
            raise OptionError(f"The format is given as {options.format}, but {found}.", ("format",))
        if not parquet:
            return TextSource(files, options)
        for file in files:
            if not file.size and "parq" in file.location.name:
                raise DataError(f"{file.name} has no bytes, so it was cut short. Write it again, or remove it.")
        source = ParquetSource(parquet, options)
        if folder := foreign_output(parquet):
            source.warnings = [f"{folder} is an output of gpu-etl, and is being read as input beside other files."]
        return source
