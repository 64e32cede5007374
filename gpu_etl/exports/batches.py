"""An output's rows as batches of NumPy arrays, shared out among ranks. `gpu_etl.torch` makes them tensors.

An epoch puts the row groups in a seeded order, and gives each rank an equal stretch of the rows. A rank reads its
stretch a window at a time, and shuffles within the window.
"""

import copy
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpu_etl.core.dtypes import INTEGERS, NUMBERS
from gpu_etl.core.errors import DataError, WorkflowError
from gpu_etl.core.names import counted
from gpu_etl.core.schema import ColumnSchema, Schema, Tags
from gpu_etl.core.validation import Count, Names, Options, Positive, Seed
from gpu_etl.engines.arrow_types import elements, list_offsets, row_of_element
from gpu_etl.engines.cpu.buffers import Array
from gpu_etl.engines.cpu.parquet import open_parquet
from gpu_etl.exports.columns import is_label, pick_columns, pick_features
from gpu_etl.plan.fitted import source_columns
from gpu_etl.sources.opening import open_source
from gpu_etl.sources.read_options import ReadOptions
from gpu_etl.sources.source import Source
from gpu_etl.storage.commit import MANIFEST, read_marker
from gpu_etl.storage.failures import storage_errors
from gpu_etl.storage.files import InputFile
from gpu_etl.storage.location import Location

MATRICES = {"dense": "float32", "sparse": "int64", "labels": "float32", "weights": "float32"}


class Batch(NamedTuple):
    """Some rows for one training step, with their columns grouped by kind."""

    dense: Any  # float32 (rows, columns)
    sparse: Any  # int64 (rows, columns)
    labels: Any  # float32 (rows, columns)
    lists: dict[str, tuple[Any, Any]]  # values, and the rows + 1 offsets between which each row's lie
    vectors: dict[str, Any]  # float32 (rows, length)
    weights: Any  # float32 (rows, columns)


@dataclass(frozen=True)
class BatchOptions(Options):
    """The options of the loader. docs/loader.md describes them."""

    batch_size: Positive
    shuffle: bool = False
    seed: Seed = 0
    rank: Count = 0
    world_size: Positive = 1
    drop_last: bool = False
    max_ind_range: Positive | None = None
    window_rows: Positive = 1 << 19
    dense: Names | None = None
    sparse: Names | None = None
    labels: Names | None = None
    lists: Names | None = None
    vectors: Names | None = None
    weights: Names | None = None

    def check(self) -> None:
        if self.rank >= self.world_size:
            raise WorkflowError(f"rank is {self.rank}, and must be below world_size, which is {self.world_size}.")


class _Stretch(NamedTuple):
    """The rows from `start` to `stop` of one row group."""

    file: InputFile
    group: int
    first_row: int  # of the group, in its file
    start: int
    stop: int


class Batches:
    """Reads one rank's batches from Parquet files."""

    def __init__(self, path: Any, options: BatchOptions, storage_options: Any = None) -> None:
        if isinstance(path, str | os.PathLike):
            _refuse_several_outputs(Location.of(path, storage_options))
        source = open_source(path, ReadOptions("parquet", storage_options=storage_options))
        if source.format != "parquet" or source.table_version:
            raise WorkflowError("A loader reads plain Parquet files. Write the rows with to_parquet first.")
        self.options = options
        self.columns = _assign_columns(source, options)
        self._schema = Schema(source.schema[name] for names in self.columns.values() for name in names)
        source.check(self._schema.column_names)
        self._check_types()
        self._groups = [group for file in source.files for group in _list_row_groups(file)]
        self._all_rows = sum(group.stop for group in self._groups)
        self._require_a_batch()

    def _check_types(self) -> None:
        """Refuse a column that its member of the batch cannot hold."""
        for kind, names in self.columns.items():
            allowed = INTEGERS if kind == "sparse" else NUMBERS
            holds_lists = kind in ("lists", "vectors")
            for name in names:
                column = self._schema[name]
                if column.dtype not in allowed or column.is_list != holds_lists:
                    raise WorkflowError(f"Column {name} does not suit `{kind}`, by its type or by being a list.")

    def require_lists_of_ids(self) -> None:
        """Refuse a column of `lists` that does not hold ids, for a format that embeds every list."""
        for name in self.columns["lists"]:
            column = self._schema[name]
            is_named = self.options.lists is not None
            if column.dtype not in INTEGERS or not (is_named or Tags.CATEGORICAL in column.tags):
                raise WorkflowError(
                    f"TorchRec takes lists only of ids, and column {name} has other numbers. Leave it out of `lists`; "
                    "or, if its lists have one length, name it in `vectors`."
                )

    def _require_a_batch(self) -> None:
        if not len(self._schema) or not len(self):
            raise DataError(f"There are {counted(self.rows, 'row')} of numbers for each rank, which make no batch.")

    def for_rank(self, rank: int, world_size: int) -> "Batches":
        """Give the batches of the same files for this rank."""
        other = copy.copy(self)
        other.options = replace(self.options, rank=rank, world_size=world_size)
        other._require_a_batch()
        return other

    @property
    def rows(self) -> int:
        """The rows that each rank gets."""
        return self._all_rows // self.options.world_size

    @property
    def table_sizes(self) -> dict[str, int]:
        most = self.options.max_ind_range
        ids = (*self.columns["sparse"], *self.columns["lists"])
        return {name: min(size, most or size) for name in ids if (size := self._schema[name].table_size)}

    def __len__(self) -> int:
        size = self.options.batch_size
        return self.rows // size if self.options.drop_last else -(-self.rows // size)

    def epoch(self, number: int) -> Iterator[Batch]:
        """Give one epoch's batches. The rows of a window that fill no batch join the next window."""
        options = self.options
        left_over = None
        with storage_errors():
            for window_number, window in enumerate(self._windows(number)):
                rows = self._read_window(window, left_over)
                total = len(rows.dense)
                rng = np.random.default_rng([options.seed, number, options.rank, window_number])
                order = rng.permutation(total) if options.shuffle else np.arange(total)
                in_full_batches = total - total % options.batch_size
                for start in range(0, in_full_batches, options.batch_size):
                    yield _take_rows(rows, order[start : start + options.batch_size])
                left_over = _take_rows(rows, order[in_full_batches:])
        if left_over and len(left_over.dense) and not options.drop_last:
            yield left_over

    def _order_groups(self, epoch: int) -> list[_Stretch]:
        """Put the row groups in an epoch's order, which is the same on every rank."""
        if not self.options.shuffle:
            return self._groups
        rng = np.random.default_rng([self.options.seed, epoch])
        first, *rest = (self._groups[index] for index in rng.permutation(len(self._groups)))
        # Starting part of the way into a group changes which rows are left over, even if there is only the one.
        cut = int(rng.integers(first.stop))
        return [first._replace(start=cut), *rest, first._replace(stop=cut)]

    def _windows(self, epoch: int) -> Iterator[list[_Stretch]]:
        """Cut this rank's share of an epoch into windows of at least `window_rows` rows, but for the last."""
        rows_to_skip = self.options.rank * self.rows
        rows_wanted = self.rows
        window = []
        window_rows = 0
        for group in self._order_groups(epoch):
            start = min(group.stop, group.start + rows_to_skip)
            stop = min(group.stop, start + rows_wanted)
            rows_to_skip -= start - group.start
            rows_wanted -= stop - start
            window_rows += stop - start
            if start < stop:
                window.append(group._replace(start=start, stop=stop))
            if window and (window_rows >= self.options.window_rows or not rows_wanted):
                yield window
                window = []
                window_rows = 0

    def _read_window(self, window: Sequence[_Stretch], left_over: Batch | None) -> Batch:
        """Read a window's rows, and put them after those that the window before it left over."""
        parts = [left_over] if left_over else []
        parts += map(self._read, window)
        return _concatenate(parts)

    def _read(self, stretch: _Stretch) -> Batch:
        reader = _StretchReader(stretch, self._schema, self.options.max_ind_range)
        lists = {name: reader.ragged(name) for name in self.columns["lists"]}
        vectors = {name: reader.vectors(name) for name in self.columns["vectors"]}
        matrices = {kind: reader.matrix(self.columns[kind], dtype) for kind, dtype in MATRICES.items()}
        return Batch(**matrices, lists=lists, vectors=vectors)


class _StretchReader:
    """Reads a stretch, and turns its columns into NumPy arrays. It refuses values that a tensor cannot hold."""

    def __init__(self, stretch: _Stretch, schema: Schema, max_ind_range: int | None) -> None:
        self._stretch = stretch
        self._schema = schema
        self._max_ind_range = max_ind_range
        stretch.file.check_unchanged()
        with stretch.file.location.open() as file:
            table = open_parquet(file).read_row_group(stretch.group, schema.column_names, use_threads=False)
        rows = table[stretch.start : stretch.stop]
        while any(pa.types.is_struct(kind) for kind in rows.schema.types):
            rows = rows.flatten()
        self._arrays = {name: rows[name].combine_chunks() for name in rows.column_names}
        for name, text in stretch.file.labels:
            if name in schema and name not in self._arrays:
                self._arrays[name] = pa.repeat(pa.scalar(text, pa.string()).cast(schema[name].dtype), len(rows))

    def matrix(self, names: Sequence[str], dtype: str) -> Array:
        """Give these columns as one array of shape (rows, columns)."""
        columns = np.empty((len(names), self._stretch.stop - self._stretch.start), dtype)
        for number, name in enumerate(names):
            columns[number] = self._values(name, dtype)
        return columns.T

    def ragged(self, name: str) -> tuple[Array, Array]:
        """Give a column of lists as its values and its offsets."""
        values = self._values(name, "int64" if self._schema[name].dtype in INTEGERS else "float32")
        return values, list_offsets(self._arrays[name]).to_numpy().astype("int64")

    def vectors(self, name: str) -> Array:
        """Give a column of lists of one length as an array of shape (rows, length)."""
        lengths = pc.list_value_length(self._arrays[name]).fill_null(-1).to_numpy()
        is_odd = (lengths != lengths[0]) | (lengths < 0)
        if is_odd.any():
            raise self._error(name, int(is_odd.argmax()), "is null or changes its length, so name it in `lists`")
        return self._values(name, "float32").reshape(len(lengths), -1)

    def _values(self, name: str, dtype: str) -> Array:
        """Give a column's values, or all the elements of its lists. Ids are taken mod `max_ind_range`."""
        array = self._arrays[name]
        flat = elements(array)
        if flat.null_count:
            row = row_of_element(array, flat.is_null().index(True).as_py())
            raise self._error(name, row, "is null, which a tensor cannot hold: put a FillMissing on it")
        with np.errstate(over="ignore"):
            values = flat.to_numpy(zero_copy_only=False).astype(dtype, copy=False)
        if dtype == "float32":
            is_finite = np.isfinite(values)
            if not is_finite.all():
                raise self._error(name, row_of_element(array, int(is_finite.argmin())), "is not finite as a float32")
        column = self._schema[name]
        if dtype == "int64" and self._max_ind_range and _default_kind(column) != "labels":
            is_ids = not column.is_list or Tags.CATEGORICAL in column.tags
            return values % self._max_ind_range if is_ids else values
        return values

    def _error(self, name: str, row: int, problem: str) -> DataError:
        stretch = self._stretch
        place = f"{stretch.file.name}, row {stretch.first_row + stretch.start + row + 1:,}"
        return DataError(f"Column {name} {problem} ({place}).")


def _assign_columns(source: Source, options: BatchOptions) -> dict[str, list[str]]:
    """Name the columns of each member of a batch: as its option says, or else by the other columns' tags."""
    given = {}
    for kind in Batch._fields:
        words = getattr(options, kind)
        if words is not None:
            pick = pick_columns if kind in ("labels", "weights") else pick_features
            given[kind] = pick(words, source_columns(source), kind)
    taken = {name for names in given.values() for name in names}
    free = [column for column in source.schema if column.name not in taken]
    return {
        kind: given.get(kind, [column.name for column in free if _default_kind(column) == kind])
        for kind in Batch._fields
    }


def _refuse_several_outputs(folder: Location) -> None:
    """Refuse a job's whole folder, since its held-out rows would be trained on."""
    with storage_errors():
        inner = [name for name, entry in folder.listing().items() if entry["type"] != "file"]
        outputs = [name for name in inner if name == "train" or read_marker(folder / name / MANIFEST)]
    if outputs:
        example = folder / max(outputs, key="train".__eq__)
        raise WorkflowError(f"{folder} holds whole outputs. Load one of them, such as {example}.")


def _default_kind(column: ColumnSchema) -> str | None:
    """Name the member of a batch that a column's type and tags put it in, or None if it has no place."""
    if column.dtype not in NUMBERS:
        return None
    if Tags.WEIGHT in column.tags:
        return None if column.is_list else "weights"
    if column.is_list:
        return "vectors" if Tags.EMBEDDING in column.tags else "lists"
    if is_label(column):
        return "labels"
    return "sparse" if Tags.CATEGORICAL in column.tags else "dense"


def _list_row_groups(file: InputFile) -> Iterator[_Stretch]:
    with storage_errors(), file.location.open() as stream:
        metadata = open_parquet(stream).metadata
    first = 0
    for number in range(metadata.num_row_groups):
        if rows := metadata.row_group(number).num_rows:
            yield _Stretch(file, number, first, 0, rows)
        first += rows


def _concatenate(parts: Sequence[Batch]) -> Batch:
    """Put batches one after another, in C order, so that a row is one read of memory."""

    def stack(arrays: Sequence[Array]) -> Array:
        if len({array.shape[1] for array in arrays}) > 1:
            raise DataError("A vector's length differs between row groups. Name that column in `lists`.")
        return np.concatenate(arrays, out=np.empty((sum(map(len, arrays)), arrays[0].shape[1]), arrays[0].dtype))

    def ragged(name: str) -> tuple[Array, Array]:
        lengths = np.concatenate([[0], *(np.diff(part.lists[name][1]) for part in parts)])
        return np.concatenate([part.lists[name][0] for part in parts]), np.cumsum(lengths)

    matrices = {kind: stack([getattr(part, kind) for part in parts]) for kind in MATRICES}
    vectors = {name: stack([part.vectors[name] for part in parts]) for name in parts[0].vectors}
    return Batch(**matrices, lists={name: ragged(name) for name in parts[0].lists}, vectors=vectors)


def _take_rows(rows: Batch, order: Array) -> Batch:
    """Make a batch of the rows with these numbers."""

    def ragged(values: Array, offsets: Array) -> tuple[Array, Array]:
        lengths = offsets[order + 1] - offsets[order]
        edges = np.concatenate([[0], np.cumsum(lengths)])
        return values[np.repeat(offsets[order] - edges[:-1], lengths) + np.arange(edges[-1])], edges

    matrices = {kind: getattr(rows, kind).take(order, axis=0) for kind in MATRICES}
    lists = {name: ragged(*pair) for name, pair in rows.lists.items()}
    vectors = {name: matrix.take(order, axis=0) for name, matrix in rows.vectors.items()}
    return Batch(**matrices, lists=lists, vectors=vectors)
