"""Columns that are in the names of folders, as Hive and Spark write them: `day=2026-03-02/`."""

import re
from abc import abstractmethod
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import compress

import pyarrow as pa

from gpu_etl.core.diagnostics import Diagnostics
from gpu_etl.core.schema import ColumnSchema
from gpu_etl.engines import host_engine
from gpu_etl.engines.base import Engine, Frame
from gpu_etl.engines.formulas.syntax import columns_in
from gpu_etl.engines.steps import Cast, StepFault
from gpu_etl.sources.decoded import Decoded
from gpu_etl.sources.partition import Batch, Partition, ReadType
from gpu_etl.sources.pruning import Bounds, may_match
from gpu_etl.sources.read_options import ReadOptions
from gpu_etl.storage.files import InputFile
from gpu_etl.storage.hive import Labels

_WHOLE = re.compile("0|-?[1-9][0-9]{0,17}")


def folder_columns(by_file: Iterable[Labels]) -> list[ColumnSchema]:
    """Give the folder columns that every file has: int64 if all their values are plain integers, and else text."""
    labels = list(map(dict, by_file))
    names = [name for name in (labels[0] if labels else ()) if all(name in own for own in labels)]
    is_whole = {name: all(own[name] is None or _WHOLE.fullmatch(own[name] or "") for own in labels) for name in names}
    return [ColumnSchema(name, "int64" if is_whole[name] else "string") for name in names]


class FolderPruning:
    """Chooses the files whose folders' columns may pass the `filter`, and keeps what it has found on the way."""

    def __init__(self, options: ReadOptions) -> None:
        self._options = options
        self.used_columns: set[str] = set()
        self.text_columns: dict[str, str] = {}  # the types of those that the chosen files alone would make integers

    def choose(self, by_file: Sequence[Labels]) -> list[bool]:
        """Mark the files to read. If none may pass, the first stays for its schema."""
        expression = str(self._options.filter)
        columns = folder_columns(by_file)
        bounds = {}
        for column in columns:
            if column.name in columns_in(expression) and column.name not in self._options.time_format:
                values = pa.array([dict(labels)[column.name] for labels in by_file], pa.string())
                with suppress(StepFault):
                    casts = [Cast(self._options.dtypes.get(column.name, column.dtype))]
                    bounds[column.name] = Bounds.of_values(host_engine().apply_steps(values, "string", casts)[0])
        is_wanted = may_match(expression, bounds, len(by_file)).tolist()
        is_wanted[0] |= not any(is_wanted)
        among_wanted = folder_columns(compress(by_file, is_wanted))
        self.used_columns = set(bounds)
        self.text_columns = {column.name: column.dtype for column in columns if column not in among_wanted}
        return is_wanted


@dataclass
class FilePartition(Partition):
    """A partition of a file. It adds the columns in the folders' names to those that a subclass reads."""

    decoded: Decoded | None = field(default=None, kw_only=True, repr=False, compare=False)

    @property
    def cache_key(self) -> Hashable:
        """The key of this partition in the cache of decoded columns, or None if it cannot be cached."""
        return None

    def columns_to_cache(self, frame: Frame) -> Iterable[str]:
        """Name the columns that are worth caching."""
        return frame

    @property
    @abstractmethod
    def input(self) -> InputFile: ...

    @abstractmethod
    def own_batches(self, engine: Engine, columns: Mapping[str, ReadType], diagnostics: Diagnostics) -> Iterator[Batch]:
        """Decode columns that the file itself stores."""

    @abstractmethod
    def has(self, name: str) -> bool:
        """Tell whether the file itself stores this column."""

    def batches(self, engine: Engine, columns: Mapping[str, ReadType], diagnostics: Diagnostics) -> Iterator[Batch]:
        for frame, rows in self.dictionary_batches(engine, columns, diagnostics):
            yield Batch({name: engine.decoded(column) for name, column in frame.items()}, rows)

    def dictionary_batches(
        self, engine: Engine, columns: Mapping[str, ReadType], diagnostics: Diagnostics
    ) -> Iterator[Batch]:
        labels = {name: value for name, value in self.input.labels if name in columns and not self.has(name)}
        stored = {name: kind for name, kind in columns.items() if name not in labels}
        if self.decoded:
            batches = self.decoded.batches(self, engine, stored, diagnostics)
        else:
            batches = self.own_batches(engine, stored, diagnostics)
        for frame, rows in batches:
            for name, value in labels.items():
                one = self.convert(host_engine(), pa.array([value], pa.string()), name, "string", columns[name], 0)
                frame[name] = engine.from_arrow(pa.repeat(one[0], rows))
            yield Batch(frame, rows)
