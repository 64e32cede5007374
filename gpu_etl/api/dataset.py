"""Dataset: rows that are read, and transformed, only when they are needed."""

import copy
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self

from markupsafe import Markup

from gpu_etl.api.earlier import with_earlier
from gpu_etl.clusters.cluster import engine_here, own_memory
from gpu_etl.core.dtypes import is_supported
from gpu_etl.core.errors import WorkflowError
from gpu_etl.core.markup import tag
from gpu_etl.core.names import abbreviate, counted
from gpu_etl.core.reporting import warn
from gpu_etl.core.schema import ColumnSchema, Schema, schema_table
from gpu_etl.core.validation import Count, validate
from gpu_etl.engines.base import Frame
from gpu_etl.engines.host.functions import to_pandas
from gpu_etl.execution import passes
from gpu_etl.execution.derived import DerivedSource
from gpu_etl.execution.inline import InlineRunner
from gpu_etl.execution.prepare.duplicates import DropDuplicates
from gpu_etl.execution.prepare.join import Join
from gpu_etl.execution.prepare.known_values import KCore
from gpu_etl.execution.prepare.negatives import Negatives
from gpu_etl.execution.prepare.simple import Explode, FilterRows, Sample
from gpu_etl.execution.prepare.sources import as_source, prepared, with_read_filter
from gpu_etl.execution.prepare.step import Step
from gpu_etl.execution.quarantine import FIELDS
from gpu_etl.execution.runner import Runner
from gpu_etl.execution.sinks import frames
from gpu_etl.execution.sinks.parquet import NO_DEMANDS, Demands, Shuffle, WriteOptions, write
from gpu_etl.execution.sinks.partitioned import check_partition_columns
from gpu_etl.execution.splits.parts import Split
from gpu_etl.execution.splits.rules import SplitOptions
from gpu_etl.execution.tables import tables_of
from gpu_etl.plan.columns import Bound, rows_of, schema_of
from gpu_etl.plan.expressions import Read
from gpu_etl.plan.fitted import FittedGraph
from gpu_etl.plan.leaks import refuse_padding_as_data
from gpu_etl.plan.projection import Projection
from gpu_etl.plan.view import View
from gpu_etl.sources.frame_source import FrameSource
from gpu_etl.sources.frames import ARROW, as_kind_of, frame_kind, output_for, stays_on_device
from gpu_etl.sources.opening import open_source
from gpu_etl.sources.partition import ReadType
from gpu_etl.sources.read_options import ReadOptions
from gpu_etl.sources.whole import parse_given
from gpu_etl.storage.commit import MANIFEST, QUARANTINE, Contents, Destination, commit
from gpu_etl.storage.failures import storage_errors
from gpu_etl.storage.files import refuse_reading_back
from gpu_etl.storage.location import Location
from gpu_etl.storage.part_writer import write_file

SMALL_BYTES = 1 << 22  # a frame of up to this size is transformed in the calling thread
_ROW = "__gpu_etl_row__"


class Dataset:
    """Paths, globs, folders or URLs of Parquet, ORC, Arrow, JSON Lines or delimited text; or a frame.

    `engine` is the file format, which is otherwise told from the content.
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
            opened = open_source(source, options)
            warn(*opened.warnings)
            self._view = with_read_filter(View(opened))

    def _through(self, transform: FittedGraph) -> Self:
        """Give a lazy dataset of these rows as a workflow transforms them."""
        dataset = self._with_view(self._view.through(transform))
        dataset._view.columns()  # so that a wrong name or type is refused here, and not at the first read
        if transform.input_schema is None:
            refuse_padding_as_data(transform.plan_on(self._view.given())[0])
        return dataset

    def _with_view(self, view: View) -> Self:
        dataset = copy.copy(self)
        dataset._view = view
        return dataset

    @property
    def schema(self) -> Schema:
        """The columns. A type that was guessed from a sample of text may still widen when the rest is read."""
        return schema_of(self._view.columns())

    @property
    def num_rows(self) -> int:
        """The number of rows. It takes a pass if they are filtered or grouped, or are text that no pass has read."""
        return frames.count_rows(self._view, Runner())

    def head(self, n: int = 5) -> Any:
        """Give the first rows as a pandas frame."""
        return to_pandas(frames.head(self._view, validate(Count, n, "n")))

    def bad_rows(self) -> Any:
        """Give the rows that `on_bad_rows="quarantine"` sets aside, with places and reasons, as a pandas frame."""
        import pandas as pd

        passes.restarting(self._view.source, Runner(), lambda runner: passes.partitions_of(self._view, runner))
        set_aside = passes.set_aside_of(self._view)
        return pd.DataFrame(set_aside.rows() if set_aside else [], columns=list(FIELDS))

    def to_arrow(self) -> Any:
        """Collect all rows into an Arrow table."""
        return frames.collect(self._view, Runner())

    def _read_frames(self, names: Sequence[str] | None, consume: Callable[[Iterator[Frame]], Any]) -> Any:
        """Hand the rows to `consume` as host frames, for an operator that is given this dataset as its table."""
        return frames.stream(self._view, Runner(), names, consume)

    def to_pandas(self) -> Any:
        """Collect all rows into a pandas frame with Arrow-backed dtypes, so integers with nulls stay integers."""
        return to_pandas(self.to_arrow())

    def to_ddf(self) -> Any:
        """Give the rows as a lazy Dask DataFrame."""
        return frames.to_dask_frame(self._view, Runner())

    def _then(self, step: Step) -> Self:
        """Give a lazy dataset of these rows after a step. A step that does not suit their columns is refused now."""
        return self._with_view(prepared(self._view, step))

    def filter(self, expression: str | Callable[[Any], Any]) -> Self:
        """Keep the rows for which an expression holds, as `ops.Filter` does. docs/preparing.md describes each step.

        >>> import pyarrow as pa
        >>> Dataset(pa.table({"x": [1, 2, None]})).filter("x != 1").to_arrow().to_pydict()
        {'x': [2]}
        """
        return self._then(FilterRows(expression))

    def explode(self, columns: Any, *, position: str | None = None, keep_empty: bool = False) -> Self:
        """Give a row for each element of some lists. `position` names a new column, which counts them from 0.

        >>> import pyarrow as pa
        >>> Dataset(pa.table({"user": [1, 2], "item": [[7, 8], []]})).explode("item").to_arrow().to_pydict()
        {'user': [1, 1], 'item': [7, 8]}
        """
        return self._then(Explode(columns, position=position, keep_empty=keep_empty))

    def join(
        self,
        table: Any,
        on: Any,
        *,
        on_ext: Any = None,
        how: str = "left",
        columns: Any = None,
        fill: Mapping[str, Any] | None = None,
        many: bool = False,
        time: str | None = None,
        time_ext: str | None = None,
        tolerance: Any = None,
        unit: str | None = None,
        min_match_rate: float | None = None,
    ) -> Self:
        """Add the columns of a table of any size, by key. With `time`, take each key's row as of that time.

        >>> import pyarrow as pa
        >>> users = pa.table({"user": [1, 1], "day": [1, 5], "plan": ["free", "paid"]})
        >>> visits = Dataset(pa.table({"user": [1, 1], "day": [4, 5]}))
        >>> visits.join(users, "user", time="day").to_arrow()["plan"].to_pylist()
        ['free', 'paid']
        """
        options: dict[str, Any] = {"on_ext": on_ext, "how": how, "columns": columns, "fill": fill, "many": many}
        options |= {"time": time, "time_ext": time_ext, "tolerance": tolerance, "unit": unit}
        source = as_source(view_of(table))
        return self._then(Join(source, on, min_match_rate=min_match_rate, **options))

    def drop_duplicates(self, on: Any = None, *, keep: str = "first", order_by: Any = None) -> Self:
        """Keep one row for each key, or of each set of equal rows: the first or the last by `order_by`.

        >>> import pyarrow as pa
        >>> rows = Dataset(pa.table({"id": [1, 2, 1], "v": [3, 4, 5]}))
        >>> rows.drop_duplicates("id", keep="last").to_arrow().to_pydict()
        {'id': [2, 1], 'v': [4, 5]}
        """
        return self._then(DropDuplicates(on, keep=keep, order_by=order_by))

    def k_core(self, least: Mapping[str, int]) -> Self:
        """Drop rows until every value of each column has at least so many.

        >>> import pyarrow as pa
        >>> Dataset(pa.table({"user": [1, 1, 2], "item": [7, 8, 7]})).k_core({"user": 2}).to_arrow().to_pydict()
        {'user': [1, 1], 'item': [7, 8]}
        """
        return self._then(KCore(dict(least) if isinstance(least, Mapping) else least))

    def sample(self, fraction: float, *, where: str | None = None, weight: str | None = None, seed: int = 0) -> Self:
        """Keep a share of the rows that match `where`, and all others. `weight` names a column that makes up for it.

        >>> import pyarrow as pa
        >>> rows = Dataset(pa.table({"click": [1] + [0] * 99})).sample(0.25, where="click == 0", weight="w").to_arrow()
        >>> rows["w"][:2].to_pylist()
        [1.0, 4.0]
        """
        return self._then(Sample(fraction, where=where, weight=weight, seed=seed))

    def negatives(
        self, user: str, item: str, count: int, *, label: str, by: str = "uniform", copy: Any = (), seed: int = 0
    ) -> Self:
        """After each row, add `count` rows of distinct items that its user has nowhere in the whole input.

        >>> import pyarrow as pa
        >>> Dataset(pa.table({"u": [1, 2], "i": [7, 8]})).negatives("u", "i", 1, label="y").to_arrow().to_pydict()
        {'u': [1, 1, 2, 2], 'i': [7, 8, 8, 7], 'y': [1, 0, 1, 0]}
        """
        return self._then(Negatives(user, item, count, label=label, by=by, copy=copy, seed=seed))

    def split(
        self,
        fractions: Mapping[str, float] | None = None,
        *,
        seed: int = 0,
        key: str | None = None,
        column: str | None = None,
        boundaries: Mapping[str, Any] | None = None,
        last: Mapping[str, int | float] | None = None,
        drop_unseen: Any = None,
    ) -> dict[str, "Dataset"]:
        """Cut the rows into lazy parts that share none. `key` and `column` name raw columns. See docs/splits.md.

        >>> import pyarrow as pa
        >>> parts = Dataset(pa.table({"day": [1, 2, 3]})).split(column="day", boundaries={"valid": 3})
        >>> {name: part.num_rows for name, part in parts.items()}
        {'train': 2, 'valid': 1}
        """
        given: list[Any] = [fractions, seed, key, column, boundaries, last, drop_unseen]
        if late := [stage.work.label for stage in rows_of(self._view.columns()).stages if stage.needs_all_rows]:
            raise WorkflowError(
                f"A split cuts the raw rows, which would change what {late[0]} gives. Split first, and then transform."
            )
        split = Split(self._view, SplitOptions(*given))
        return {name: self._with_view(split.part(name)) for name in split.options.parts}

    def to_parquet(
        self,
        output_path: str | os.PathLike[str],
        shuffle: Shuffle | str | None = None,
        *,
        output_files: int | None = None,
        dtypes: Mapping[str, Any] | None = None,
        partition_by: str | Sequence[str] = (),
        seed: int = 0,
        overwrite: bool = False,
        storage_options: Mapping[str, Any] | None = None,
    ) -> dict[str, Any]:
        """Write a folder of Parquet files, and return its manifest.

        With `output_files`, row counts differ by at most one; without it, each partition is a file (after a full
        shuffle, files are always equal). `partition_by` makes a folder such as `day=3` for each value of its columns.
        An earlier output is replaced only under `overwrite`, and only once the new one is complete.
        """
        given: dict[str, Any] = {
            "files": output_files or None,
            "shuffle": shuffle,
            "seed": seed,
            "dtypes": dtypes or {},
            "partition_by": partition_by,
        }
        return self._write(Location.of(output_path, storage_options), WriteOptions(**given), overwrite)

    def _write(
        self,
        folder: Location,
        options: WriteOptions,
        overwrite: bool,
        demands: Demands = NO_DEMANDS,
        finish: Callable[[Contents, Location], Contents] = lambda contents, staging: contents,
    ) -> dict[str, Any]:
        """Stage the parts and commit them. `finish` may change what is staged before the commit."""
        # Wrong options are refused before the folder is touched.
        check_partition_columns(options.partition_by, Projection.of(self._view, options.dtypes).schema)
        destination = Destination(folder, MANIFEST)
        with storage_errors():
            destination.check(overwrite, is_partitioned=bool(options.partition_by))
            refuse_reading_back(self._view.source.files, destination.folder)
            with destination:
                written = write(self._view, destination.staging, options, Runner(), {}, demands)
                contents = finish(written, destination.staging)
                bad = passes.set_aside_of(self._view)
                if bad and bad.count:
                    contents = contents.with_sidecars({QUARANTINE: write_file(destination.staging, bad.write)})
                commit({destination: contents})
        return dict(contents.document)

    def _repr_html_(self) -> str:
        """Show the schema in a notebook, and the first rows if that takes no pass over the data."""
        schema = self.schema
        needs_pass = rows_of(self._view.columns()).stages or isinstance(self._view.source, DerivedSource)
        parts = [tag("p", tag("code", repr(self)))]
        if not needs_pass and all(is_supported(column.dtype) for column in schema):
            parts.append(Markup(self.head().to_html(max_cols=50, index=False)))
        parts.append(schema_table(schema))
        return str(tag("div", *parts))

    def __repr__(self) -> str:
        source = self._view.source
        origin = counted(len(source.files), f"{source.format} file") if source.files else "a frame"
        state = ", transformed" if self._view.transforms else ""
        return f"Dataset({origin}{state}: {abbreviate(self.schema.column_names)})"


def view_of(data: Any) -> View:
    """Open whatever a Dataset is made from, a dict of columns, or a mapping with `path` and `read`."""
    if isinstance(data, Mapping):
        given, options = parse_given(data)
        return with_read_filter(View(open_source(given, options)))
    return Dataset(data)._view


def dataset_with_earlier(data: Any, earlier: Any) -> Dataset:
    """Give some data as a Dataset that has these events before its own."""
    dataset = data if isinstance(data, Dataset) else Dataset(data)
    return dataset if earlier is None else dataset._with_view(with_earlier(dataset._view, earlier, view_of))


def apply_workflow(fitted: FittedGraph, data: Any, earlier: Any = None) -> Any:
    """Transform `data` into the same kind of thing. Rows keep their index, unless they are grouped."""
    kind = frame_kind(data)
    dataset = dataset_with_earlier(data, earlier)._through(fitted)
    view = dataset._view
    if kind is None:
        return dataset
    if not isinstance(view.source, FrameSource):
        return frames.to_dask_frame(view, Runner(), like=data)

    table_bytes = sum(table.nbytes for table in tables_of(fitted))
    is_small = _is_small(view) and table_bytes <= own_memory() // 4
    runner = InlineRunner(engine_here(stays_on_device(data))) if is_small else Runner()
    output = output_for(data) if runner.cluster._has_cudf else ARROW
    rows = rows_of(view.columns())
    if kind not in ("pandas", "cudf") or rows.grouping:
        return as_kind_of(data, frames.collect(view, runner, output))
    if not any(stage.changes_rows for stage in rows.stages):
        result = as_kind_of(data, frames.collect(view, runner, output))
        result.index = data.index
        return result

    # Rows are dropped or repeated, so each carries its number through the workflow, to find its index by.
    view.source.number_rows(_ROW)
    numbers = Bound(ColumnSchema(_ROW, "int64"), Read(_ROW, ReadType("int64", "stored")))
    result = as_kind_of(data, frames.collect(view, runner, output, lambda columns: columns | {_ROW: numbers}))
    result.index = data.index.take(result.pop(_ROW))
    return result


def _is_small(view: View) -> bool:
    """Tell whether a view's rows and events are all in small frames."""
    sources = [view.source, *(events.source for events in view.events_before)]
    sizes = [source.nbytes if isinstance(source, FrameSource) else math.inf for source in sources]
    return sum(sizes) <= SMALL_BYTES
