"""Dataset: rows that are read, and transformed, only when they are needed."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from gpu_etl.io.commit import MANIFEST, Destination, commit
from gpu_etl.io.files import refuse_reading_back
from gpu_etl.io.frame_source import to_pandas
from gpu_etl.io.location import Location, storage_errors
from gpu_etl.io.opening import open_source
from gpu_etl.io.read_options import ReadOptions
from gpu_etl.names import abbreviate, counted
from gpu_etl.plan.binding import schema_of
from gpu_etl.plan.fitted import FittedGraph
from gpu_etl.runtime import collect, passes
from gpu_etl.runtime.passes import View
from gpu_etl.runtime.projection import Projection
from gpu_etl.runtime.reporting import warn
from gpu_etl.runtime.runner import Runner
from gpu_etl.runtime.split_rules import SplitOptions
from gpu_etl.runtime.splits import Split
from gpu_etl.runtime.write import Shuffle, WriteOptions, write
from gpu_etl.schema import Schema
from gpu_etl.validation import Count, validate


class Dataset:
    """Paths, globs, folders or URLs of Parquet or delimited text; or a pandas, Arrow or Dask frame.

    `engine` is the file format ("parquet", "csv" or "tsv"), which is otherwise told from the content.
    docs/input.md lists the read options.

    >>> import pyarrow as pa
    >>> Dataset(pa.table({"C1": ["ff", None]}), dtypes={"C1": "hex"}).to_arrow().to_pydict()
    {'C1': [255, None]}
    """

    def __init__(
        self, source: Any, engine: str | None = None, *, part_size: int | float | str | None = None, **read_options: Any
    ) -> None:
        options = ReadOptions.from_mapping({"format": engine, "part_size": part_size, **read_options}, "Dataset")
        if isinstance(source, Dataset) and options == ReadOptions():
            self._view: View = source._view
        else:
            self._view = View(open_source(source, options))
            warn(*self._view.source.warnings)

    def _through(self, transform: FittedGraph) -> "Dataset":
        dataset = Dataset(self)
        dataset._view = replace(self._view, transforms=(*self._view.transforms, transform))
        dataset._view.columns()  # so that a wrong name or type is refused here, and not at the first read
        return dataset

    @property
    def schema(self) -> Schema:
        """The columns. A type that was guessed from a sample of text may still widen when the rest is read."""
        return schema_of(self._view.columns())

    @property
    def num_rows(self) -> int:
        """For text, this takes a pass unless one has already been made."""
        partitions = passes.restarting(
            self._view.source, Runner(), lambda runner: passes.measure(self._view, runner, {})
        )
        return sum(partition.rows or 0 for partition in partitions)

    def head(self, n: int = 5) -> Any:
        """The first rows as a pandas frame."""
        return to_pandas(collect.head(self._view, validate(Count, n, "n")))

    def to_arrow(self) -> Any:
        return collect.collect(self._view, Runner())

    def to_pandas(self) -> Any:
        """All rows, with Arrow-backed dtypes: integers with nulls stay integers."""
        return to_pandas(self.to_arrow())

    def to_ddf(self) -> Any:
        """A lazy Dask DataFrame."""
        return collect.to_dask_frame(self._view, Runner())

    def split(
        self,
        fractions: Mapping[str, float] | None = None,
        *,
        seed: int = 0,
        key: str | None = None,
        column: str | None = None,
        boundaries: Mapping[str, Any] | None = None,
        last: Mapping[str, int] | None = None,
    ) -> dict[str, "Dataset"]:
        """Lazy parts by name, which share no row. `key` and `column` name raw columns. See docs/splits.md.

        >>> import pyarrow as pa
        >>> parts = Dataset(pa.table({"day": [1, 2, 3]})).split(column="day", boundaries={"valid": 3})
        >>> {name: part.num_rows for name, part in parts.items()}
        {'train': 2, 'valid': 1}
        """
        given: list[Any] = [fractions, seed, key, column, boundaries, last]
        split = Split(self._view, SplitOptions(*given))
        parts = {name: Dataset(self) for name in split.options.parts}
        for name, part in parts.items():
            part._view = split.part(name)
        return parts

    def to_parquet(
        self,
        output_path: str | os.PathLike[str],
        shuffle: Shuffle | str | None = None,
        *,
        output_files: int | None = None,
        dtypes: Mapping[str, Any] | None = None,
        seed: int = 0,
        overwrite: bool = False,
        storage_options: Mapping[str, Any] | None = None,
    ) -> dict[str, Any]:
        """Write a folder of Parquet files, and return its manifest.

        With `output_files`, row counts differ by at most one; without it, each partition is a file (after a full
        shuffle, files are always equal).
        An earlier output is replaced only under `overwrite`, and only once the new one is complete.
        """
        given: dict[str, Any] = {
            "files": output_files or None,
            "shuffle": shuffle,
            "seed": seed,
            "dtypes": dtypes or {},
        }
        options = WriteOptions(**given)
        Projection.of(self._view, options.dtypes)
        destination = Destination(Location.of(output_path, storage_options), MANIFEST)
        with storage_errors():
            destination.check(overwrite)
            refuse_reading_back(self._view.source.files, destination.folder)
            with destination:
                contents = write(self._view, destination.staging, options, Runner(), {})
                commit({destination: contents})
        return dict(contents.document)

    def __repr__(self) -> str:
        source = self._view.source
        origin = counted(len(source.files), f"{source.format} file") if source.files else "a frame"
        state = ", transformed" if self._view.transforms else ""
        return f"Dataset({origin}{state}: {abbreviate(self.schema.column_names)})"
