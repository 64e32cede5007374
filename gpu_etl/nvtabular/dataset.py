"""Dataset, with NVTabular's members and arguments."""

import copy
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, Self

import numpy as np

from gpu_etl.api import dataset
from gpu_etl.core import schema as core
from gpu_etl.core.dtypes import NUMBERS
from gpu_etl.core.errors import DataError, WorkflowError
from gpu_etl.core.validation import Names, Positive, validate
from gpu_etl.engines.keyed.windows import InOrder
from gpu_etl.execution import passes
from gpu_etl.execution.executor import prepare
from gpu_etl.execution.runner import Runner
from gpu_etl.execution.sinks.parquet import Demands, WriteOptions
from gpu_etl.nvtabular import folder
from gpu_etl.nvtabular.schema import Schema, as_core
from gpu_etl.nvtabular.schema_files import schema_beside
from gpu_etl.nvtabular.utils import set_dask_client
from gpu_etl.ops.base import Inputs, Operator, Output, Results, flatten, passed_on, require_single
from gpu_etl.ops.functions import with_lambda_ops
from gpu_etl.ops.graph import as_node
from gpu_etl.ops.row_work import Grouping
from gpu_etl.plan.fitted import FittedGraph
from gpu_etl.plan.projection import Projection
from gpu_etl.sources.frame_source import FrameSource
from gpu_etl.storage.failures import storage_errors
from gpu_etl.storage.location import Location
from gpu_etl.storage.manifest import schema_beside as own_schema_beside

_READER_TUNING = ("row_groups_per_part", "batch_size", "gather_statistics", "split_row_groups", "legacy")


class Shuffle(StrEnum):
    """NVTabular's shuffles, all seeded. PER_WORKER is a full one, so that the number of workers changes no order."""

    PER_PARTITION = "per_partition"
    PER_WORKER = "per_worker"
    FULL = "full"


@dataclass(frozen=True)
class _SortByKeys(Operator):
    """Brings each key's rows together, for `shuffle_by_keys`."""

    keys: Names

    def outputs(self, inputs: Inputs, results: Results) -> list[Output]:
        require_single(self, inputs.further(self.keys))
        work = Grouping("shuffle_by_keys", self.keys, len(self.keys), keeps_null_keys=True)
        return [Output(column, column.name, rows=work, gives=InOrder()) for column in flatten(inputs)]


@dataclass(frozen=True)
class _Describe(Operator):
    """Gives columns the tags, properties and table sizes of a schema that the user has set."""

    columns: Any

    def outputs(self, inputs: Inputs, results: Results) -> list[Output]:
        return passed_on(core.described(flatten(inputs), self.columns))


class Dataset(dataset.Dataset):
    """A dataset with NVTabular's arguments. `cpu` and `base_dataset` change nothing: the cluster has the engine."""

    def __init__(
        self,
        path_or_source: Any,
        engine: str | None = None,
        npartitions: int | None = None,
        part_size: int | float | str | None = None,
        part_mem_fraction: float | None = None,
        storage_options: Mapping[str, Any] | None = None,
        dtypes: Mapping[str, Any] | None = None,
        client: Any = "auto",
        cpu: bool | None = None,
        base_dataset: Any = None,
        schema: core.Schema | None = None,
        **reader_options: Any,
    ) -> None:
        if engine == "avro":
            raise WorkflowError("gpu-etl does not read Avro. Pass dask.bag.read_avro(paths).to_dataframe() instead.")
        if client not in ("auto", None):
            set_dask_client(client)
        options = {name: value for name, value in reader_options.items() if name not in _READER_TUNING}
        columns = options.pop("columns", None) or options.pop("usecols", None)
        dtypes = options.pop("dtype", dtypes)
        options |= {"storage_options": storage_options or None, "dtypes": dtypes}
        super().__init__(path_or_source, engine, part_size=part_size or part_mem_fraction, **options)
        source = self._view.source
        if npartitions and isinstance(source, FrameSource):
            source.count = validate(Positive, npartitions, "npartitions")
        with storage_errors():
            if schema is None and not isinstance(path_or_source, dataset.Dataset) and source.format == "parquet":
                schema = None if own_schema_beside(source.files) else schema_beside(source.files[0].location.parent)
        if schema is not None:
            self.schema = schema
        if columns:
            self._view = self._select(columns)._view

    def _select(self, columns: Any) -> Self:
        return self._through(FittedGraph(with_lambda_ops(as_node(columns))))

    @property
    def schema(self) -> Schema:
        return Schema(super().schema)

    @schema.setter
    def schema(self, given: core.Schema) -> None:
        """Give the columns their tags, properties and table sizes. Their types come from the data."""
        columns = {column.name: as_core(column) for column in given}
        if self._view.transforms:
            self._view = self._through(FittedGraph(as_node("*") >> _Describe(columns)))._view
        else:
            self._view.source.describe(columns)

    def infer_schema(self, n: int = 1) -> Schema:
        return self.schema

    @property
    def npartitions(self) -> int:
        def count(runner: Runner) -> int:
            return len(prepare(Projection.of(self._view), self._view, runner, quiet=True).partitions)

        return passes.restarting(self._view.source, Runner(), count)

    def to_ddf(self, columns: Any = None, shuffle: bool = False, seed: int | None = None) -> Any:
        """Give a lazy Dask DataFrame. `shuffle` orders the partitions, and not the rows within them."""
        frame = dataset.Dataset.to_ddf(self._select(columns) if columns else self)
        order = np.random.default_rng(seed or 0).permutation(frame.npartitions)
        return frame.partitions[order.tolist()] if shuffle else frame

    def to_iter(
        self, columns: Any = None, indices: Sequence[int] | None = None, shuffle: bool = False, seed: int | None = None
    ) -> Iterator[Any]:
        """Compute the partitions one by one, as pandas frames."""
        parts = self.to_ddf(columns, shuffle, seed).to_delayed()
        if indices is None:
            indices = range(len(parts))
        return (parts[index].compute() for index in indices)

    def compute(self) -> Any:
        return self.to_pandas()

    def tail(self, n: int = 5) -> Any:
        import pandas as pd

        parts = self.to_ddf().to_delayed()
        frames: list[Any] = []
        while parts and (not frames or sum(map(len, frames)) < n):
            frames.insert(0, parts.pop().compute())
        return pd.concat(frames).tail(n)

    def persist(self) -> Self:
        """Compute the rows, and hold them in this process's memory."""
        return type(self)(self.to_arrow(), schema=self.schema)

    def repartition(self, npartitions: int | None = None, partition_size: int | str | None = None) -> Self:
        frame = self.to_ddf().repartition(npartitions=npartitions, partition_size=partition_size)
        return type(self)(frame, schema=self.schema)

    def shuffle_by_keys(self, keys: Any, hive_data: bool | None = None, npartitions: int | None = None) -> Self:
        """Put each key's rows into one partition. Groupby and DifferenceLag do not need it."""
        return self._through(FittedGraph(as_node("*") >> _SortByKeys(keys)))

    @classmethod
    def merge(cls, left: Any, right: Any, **options: Any) -> Self:
        """Join two datasets by Dask's merge, whose order of rows is not fixed. JoinExternal keeps the order."""
        left, right = cls(left), cls(right)
        return cls(left.to_ddf().merge(right.to_ddf(), **options), schema=right.schema + left.schema)

    def to_cpu(self) -> Self:
        return copy.copy(self)

    to_gpu = to_cpu

    def to_npy(self, output_file: str | os.PathLike[str], append: bool = False) -> None:
        """Write one array, made in memory, with a column for each of the dataset's."""
        if append:
            raise WorkflowError(
                "to_npy cannot append. For arrays larger than memory, use ge.export(format='torchrec')."
            )
        table = self.to_arrow()
        for column in self.schema:
            if column.dtype not in NUMBERS or column.is_list or table[column.name].null_count:
                raise DataError(
                    f"to_npy needs one number in every row of {column.name}. Use FillMissing or Categorify."
                )
        array = np.stack([column.to_numpy() for column in table.columns], axis=1)
        for name, stored, column in zip(table.column_names, array.T, table.columns, strict=True):
            if not np.array_equal(stored.astype(column.to_numpy().dtype), column.to_numpy()):
                raise DataError(f"Column {name} does not fit {array.dtype}, the one type of the array. Use to_parquet.")
        np.save(output_file, array)

    def to_hugectr(self, *arguments: Any, **options: Any) -> None:
        raise WorkflowError("There is no to_hugectr. Use ge.export({'train': dataset}, path, format='hugectr').")

    def to_parquet(
        self,
        output_path: str | os.PathLike[str],
        shuffle: Any = None,
        preserve_files: bool = False,
        output_files: int | Sequence[str] | None = None,
        out_files_per_proc: int | None = None,
        row_group_size: int | None = None,
        num_threads: int = 0,
        dtypes: Mapping[str, Any] | None = None,
        cats: Sequence[str] | None = None,
        conts: Sequence[str] | None = None,
        labels: Sequence[str] | None = None,
        suffix: str | None = ".parquet",
        partition_on: str | Sequence[str] | None = None,
        method: str = "subgraph",
        write_hugectr_keyset: bool = False,
        *,
        partition_by: str | Sequence[str] = (),
        seed: int = 0,
        overwrite: bool = False,
        storage_options: Mapping[str, Any] | None = None,
    ) -> dict[str, Any]:
        """Write with NVTabular's file names and Merlin's schema files."""
        if isinstance(output_files, Mapping):
            raise WorkflowError("output_files cannot map names to partitions. Give a count or a list of names.")
        names = None if isinstance(output_files, int | None) else list(validate(Names, output_files, "output_files"))
        partition_on = validate(Names, partition_on or partition_by, "partition_on")
        files: Any = len(names) if names else output_files or None
        if out_files_per_proc and not files and not partition_on:
            files = validate(Positive, out_files_per_proc, "out_files_per_proc") * folder.worker_count()
        order: Any = "full" if shuffle is True or shuffle == Shuffle.PER_WORKER else shuffle
        options = WriteOptions(files, order, seed, dict(dtypes or {}), partition_on)
        if preserve_files:
            if files or options.shuffle == "full" or partition_on:
                raise WorkflowError("preserve_files cannot go with output_files, partition_on or a full shuffle.")
            names = folder.preserved_names(self._view)
        roles = {"cats": cats, "conts": conts, "labels": labels}
        layout = folder.Layout(
            Location.of(output_path, storage_options), names, suffix or "", roles, write_hugectr_keyset
        )
        layout.check(self.schema, options.partition_by)
        return self._write(layout.folder, options, overwrite, Demands(file_for_file=preserve_files), layout.finish)
