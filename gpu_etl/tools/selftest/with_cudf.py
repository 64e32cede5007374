"""Checks of what cuDF does for the engine: Parquet on the card, and users' frames."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from gpu_etl import ops
from gpu_etl.api.dataset import Dataset
from gpu_etl.api.workflow import Workflow
from gpu_etl.clusters.cluster import cluster
from gpu_etl.core.reporting import Reporter, reporting_to
from gpu_etl.engines.gpu.trial import verdict_here
from gpu_etl.sources.frames import frame_kind
from gpu_etl.tools.selftest.checks import Check, is_identical, require
from gpu_etl.tools.selftest.samples import FLAT, LISTS, sample

ROWS = 300_000


def checks(folder: Path, rows: int) -> list[Check]:
    return [
        Check("gpu", "read Parquet", partial(check_reading, folder / "read", rows)),
        Check("gpu", "write Parquet", partial(check_writing, folder / "write", rows)),
        Check("gpu", "cuDF frames", partial(check_frames, rows)),
        Check("gpu", "dask-cudf frames", partial(check_dask_frames, rows)),
    ]


def _table(rows: int, with_times: bool = False) -> pa.Table:
    """Make a table with a sample column of each kind."""
    return pa.table({kind: sample(kind, rows) for kind in (*FLAT, *LISTS) if with_times or kind != "times"})


@contextmanager
def _on_the_card() -> Iterator[None]:
    """Run on the GPU engine in this process, which must leave nothing to the host."""
    problem = verdict_here().cudf_problem
    require(problem is None, problem.reason if problem else "")
    reporter = Reporter()
    with cluster(engine="gpu", processes=False), reporting_to(reporter):
        yield
    require(not reporter.notified, " ".join(sorted(reporter.notified)))


def _require_equal(found: pa.Table, expected: pa.Table) -> None:
    """Fail unless each expected column is found with exactly its values."""

    def is_equal(name: str) -> bool:
        own = found[name].cast(expected[name].type)
        wanted = expected[name]
        return is_identical(own.combine_chunks(), wanted.combine_chunks())

    differing = [name for name in expected.column_names if not is_equal(name)]
    require(not differing, f"these columns differ: {', '.join(differing)}")


def check_reading(folder: Path, rows: int) -> None:
    """Check that cuDF reads what pyarrow wrote, in batches; and what the CPU engine wrote, with its encodings."""
    folder.mkdir(parents=True)
    table = _table(rows)
    pq.write_table(table, folder / "pyarrow", row_group_size=rows // 2)
    with cluster(engine="cpu"):
        Dataset(table).to_parquet(folder / "cpu")
    with _on_the_card():
        _require_equal(Dataset(folder / "pyarrow", part_size=table.nbytes // 20).to_arrow(), table)
        _require_equal(Dataset(folder / "cpu").to_arrow(), table)


def check_writing(folder: Path, rows: int) -> None:
    """Check that pyarrow reads what cuDF wrote from slices of our columns."""
    table = _table(rows)
    with _on_the_card():
        Dataset(table).to_parquet(folder, output_files=3)
    _require_equal(pa.concat_tables(map(pq.read_table, sorted(folder.glob("*.parquet")))), table)


def _workflow(table: pa.Table) -> Workflow:
    """Make a workflow that encodes three of the table's columns, and passes all of them through."""
    ids = ["short strings", "lists of numbers", "category"] >> ops.Categorify() >> ops.Rename(postfix=" id")
    return Workflow(ids + table.column_names)


def _frame_table(rows: int) -> pa.Table:
    """Make a table of every kind of column that a user's frame may have, with times and a categorical."""
    table = _table(rows, with_times=True)
    return table.append_column("category", sample("int8", rows).cast("string").dictionary_encode())


def check_frames(rows: int) -> None:
    """Check that a sliced cuDF frame gives a cuDF frame, with the CPU's values."""
    from gpu_etl.engines.gpu.cudf_frames import frame_from_arrow

    table = _frame_table(rows)
    workflow = _workflow(table)
    with cluster(engine="cpu"):
        expected = workflow.fit_transform(table[3:])
    with _on_the_card():
        result = workflow.fit_transform(frame_from_arrow(table).iloc[3:])
    require(frame_kind(result) == "cudf", f"the result is a {type(result)}")
    _require_equal(result.to_arrow(preserve_index=False), expected)


def check_dask_frames(rows: int) -> None:
    """Check that a Dask frame of cuDF partitions gives cuDF partitions, with the CPU's values."""
    import dask
    import dask.dataframe as dd

    from gpu_etl.engines.gpu.cudf_frames import frame_from_arrow

    table = _frame_table(rows)
    workflow = _workflow(table)
    with cluster(engine="cpu"):
        expected = workflow.fit_transform(table)
    with _on_the_card():
        frame = frame_from_arrow(table)
        halves = [dask.delayed(half) for half in (frame.iloc[: rows // 2], frame.iloc[rows // 2 :])]
        result = workflow.fit_transform(dd.from_delayed(halves, frame.iloc[:0], verify_meta=False)).compute()
    require(frame_kind(result) == "cudf", f"the result is a {type(result)}")
    _require_equal(result.to_arrow(preserve_index=False), expected)
