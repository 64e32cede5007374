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
import pyarrow.compute as pc

from gpu_etl.core.dtypes import INTEGERS, NUMBERS
from gpu_etl.core.errors import DataError, WorkflowError
from gpu_etl.core.names import counted
from gpu_etl.core.schema import ColumnSchema, Schema, Tags
from gpu_etl.core.validation import Count, Names, Options, Positive, Seed
from gpu_etl.engines.arrow_types import elements, list_offsets, row_of_element
from gpu_etl.engines.cpu.buffers import Array
from gpu_etl.engines.cpu.parquet import open_parquet
from gpu_etl.exports.columns import is_label, picked, picked_features
from gpu_etl.plan.fitted import source_columns
from gpu_etl.sources.opening import open_source
from gpu_etl.sources.read_options import ReadOptions
from gpu_etl.storage.commit import MANIFEST, read_marker
from gpu_etl.storage.files import InputFile
from gpu_etl.storage.location import Location, storage_errors

MATRICES = {"dense": "float32", "sparse": "int64", "labels": "float32", "weights": "float32"}


class Batch(NamedTuple):
    dense: Any  # float32 (rows, columns)
    sparse: Any  # int64 (rows, columns)
    labels: Any  # float32 (rows, columns)
    lists: dict[str, tuple[Any, Any]]  # values, and the rows + 1 offsets between which each row's lie
    vectors: dict[str, Any]  # float32 (rows, length)
    weights: Any  # float32 (rows, columns)


@dataclass(frozen=True)
class BatchOptions(Options):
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
    file: InputFile
    group: int
    first_row: int  # of the group, in its file
    start: int
    stop: int


class Batches:
    def __init__(self, path: Any, options: BatchOptions, storage_options: Any = None) -> None:
        if isinstance(path, str | os.PathLike):
            _refuse_several_outputs(Location.of(path, storage_options))
        source, self.options = open_source(path, ReadOptions("parquet", storage_options=storage_options)), options
        if source.format != "parquet":
            raise WorkflowError("A loader reads Parquet files. Write the rows with to_parquet first.")
        given = {
            kind: (picked if kind in ("labels", "weights") else picked_features)(words, source_columns(source), kind)
            for kind in Batch._fields
            if (words := getattr(options, kind)) is not None
        }
        free = [column for column in source.schema if not any(column.name in names for names in given.values())]
        self.columns = {kind: given.get(kind, [c.name for c in free if _kind(c) == kind]) for kind in Batch._fields}
        self._schema = Schema(source.schema[name] for names in self.columns.values() for name in names)
        source.check(self._schema.column_names)
        for kind, names in self.columns.items():
            for column in map(self._schema.__getitem__, names):
                allowed = INTEGERS if kind == "sparse" else NUMBERS
                if column.dtype not in allowed or column.is_list != (kind in ("lists", "vectors")):
                    raise WorkflowError(f"Column {column.name} does not suit `{kind}`, by its type or by being a list.")
        self._groups = [group for file in source.files for group in _groups_of(file)]
        self._all_rows = sum(group.stop for group in self._groups)
        self._require_a_batch()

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
        options, left = self.options, None
        with storage_errors():
            for count, window in enumerate(self._windows(number)):
                rows = _joined([*([left] if left else []), *map(self._read, window)])
                total, rng = len(rows.dense), np.random.default_rng([options.seed, number, options.rank, count])
                order = rng.permutation(total) if options.shuffle else np.arange(total)
                whole = total - total % options.batch_size
                for start in range(0, whole, options.batch_size):
                    yield _taken(rows, order[start : start + options.batch_size])
                left = _taken(rows, order[whole:])
        if left and len(left.dense) and not options.drop_last:
            yield left

    def _windows(self, epoch: int) -> Iterator[list[_Stretch]]:
        options, groups, rng = self.options, self._groups, np.random.default_rng([self.options.seed, epoch])
        if options.shuffle:
            # Starting part of the way into a group changes which rows are left over, even if there is only the one.
            first, *rest = (groups[n] for n in rng.permutation(len(groups)))
            cut = int(rng.integers(first.stop))
            groups = [first._replace(start=cut), *rest, first._replace(stop=cut)]
        window, size, skip, wanted = [], 0, options.rank * self.rows, self.rows
        for group in groups:
            start = min(group.stop, group.start + skip)
            stop = min(group.stop, start + wanted)
            skip, wanted, size = skip - (start - group.start), wanted - (stop - start), size + stop - start
            window += [group._replace(start=start, stop=stop)] if start < stop else []
            if window and (size >= options.window_rows or not wanted):
                yield window
                window, size = [], 0

    def _read(self, stretch: _Stretch) -> Batch:
        stretch.file.check_unchanged()
        with stretch.file.location.open() as file:
            table = open_parquet(file).read_row_group(stretch.group, self._schema.column_names, use_threads=False)
        arrays = {name: table[name][stretch.start : stretch.stop].combine_chunks() for name in table.column_names}

        def fault(name: str, row: int, problem: str) -> DataError:
            place = f"{stretch.file.name}, row {stretch.first_row + stretch.start + row + 1:,}"
            return DataError(f"Column {name} {problem} ({place}).")

        def values(name: str, dtype: str) -> Array:
            flat = elements(arrays[name])
            if flat.null_count:
                row = row_of_element(arrays[name], flat.is_null().index(True).as_py())
                raise fault(name, row, "is null, which a tensor cannot hold: put a FillMissing on it")
            with np.errstate(over="ignore"):
                found = flat.to_numpy(zero_copy_only=False).astype(dtype, copy=False)
            if dtype == "float32" and not (finite := np.isfinite(found)).all():
                raise fault(name, row_of_element(arrays[name], int(finite.argmin())), "is not finite as a float32")
            if dtype == "int64" and self.options.max_ind_range and _kind(self._schema[name]) != "labels":
                is_ids = not self._schema[name].is_list or Tags.CATEGORICAL in self._schema[name].tags
                return found % self.options.max_ind_range if is_ids else found
            return found

        def matrix(kind: str, dtype: str) -> Array:
            columns = np.empty((len(self.columns[kind]), stretch.stop - stretch.start), dtype)
            for number, name in enumerate(self.columns[kind]):
                columns[number] = values(name, dtype)
            return columns.T

        def vector(name: str) -> Array:
            lengths = pc.list_value_length(arrays[name]).fill_null(-1).to_numpy()
            if (odd := (lengths != lengths[0]) | (lengths < 0)).any():
                raise fault(name, int(odd.argmax()), "is null or changes its length, so name it in `lists`")
            return values(name, "float32").reshape(len(lengths), -1)

        lists = {
            name: (
                values(name, "int64" if self._schema[name].dtype in INTEGERS else "float32"),
                list_offsets(arrays[name]).to_numpy().astype("int64"),
            )
            for name in self.columns["lists"]
        }
        vectors = {name: vector(name) for name in self.columns["vectors"]}
        matrices = {kind: matrix(kind, dtype) for kind, dtype in MATRICES.items()}
        return Batch(**matrices, lists=lists, vectors=vectors)


def _refuse_several_outputs(folder: Location) -> None:
    """Held-out rows would be trained on."""
    with storage_errors():
        inner = [name for name, entry in folder.listing().items() if entry["type"] != "file"]
        outputs = [name for name in inner if name == "train" or read_marker(folder / name / MANIFEST)]
    if outputs:
        example = folder / max(outputs, key="train".__eq__)
        raise WorkflowError(f"{folder} holds whole outputs. Load one of them, such as {example}.")


def _kind(column: ColumnSchema) -> str | None:
    if column.dtype not in NUMBERS:
        return None
    if Tags.WEIGHT in column.tags:
        return None if column.is_list else "weights"
    if column.is_list:
        return "vectors" if Tags.EMBEDDING in column.tags else "lists"
    if is_label(column):
        return "labels"
    return "sparse" if Tags.CATEGORICAL in column.tags else "dense"


def _groups_of(file: InputFile) -> Iterator[_Stretch]:
    with storage_errors(), file.location.open() as stream:
        metadata, first = open_parquet(stream).metadata, 0
    for number in range(metadata.num_row_groups):
        if rows := metadata.row_group(number).num_rows:
            yield _Stretch(file, number, first, 0, rows)
        first += rows


def _joined(parts: Sequence[Batch]) -> Batch:
    """In C order, so that a row is one read of memory."""

    def stacked(arrays: Sequence[Array]) -> Array:
        if len({array.shape[1] for array in arrays}) > 1:
            raise DataError("A vector's length differs between row groups. Name that column in `lists`.")
        return np.concatenate(arrays, out=np.empty((sum(map(len, arrays)), arrays[0].shape[1]), arrays[0].dtype))

    def ragged(name: str) -> tuple[Array, Array]:
        lengths = np.concatenate([[0], *(np.diff(part.lists[name][1]) for part in parts)])
        return np.concatenate([part.lists[name][0] for part in parts]), np.cumsum(lengths)

    matrices = {kind: stacked([getattr(part, kind) for part in parts]) for kind in MATRICES}
    vectors = {name: stacked([part.vectors[name] for part in parts]) for name in parts[0].vectors}
    return Batch(**matrices, lists={name: ragged(name) for name in parts[0].lists}, vectors=vectors)


def _taken(rows: Batch, order: Array) -> Batch:
    def ragged(values: Array, offsets: Array) -> tuple[Array, Array]:
        lengths = offsets[order + 1] - offsets[order]
        edges = np.concatenate([[0], np.cumsum(lengths)])
        return values[np.repeat(offsets[order] - edges[:-1], lengths) + np.arange(edges[-1])], edges

    matrices = {kind: getattr(rows, kind).take(order, axis=0) for kind in MATRICES}
    lists = {name: ragged(*pair) for name, pair in rows.lists.items()}
    vectors = {name: matrix.take(order, axis=0) for name, matrix in rows.vectors.items()}
    return Batch(**matrices, lists=lists, vectors=vectors)
