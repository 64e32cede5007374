"""Short ways to run a graph and to read what it wrote."""

import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

import gpu_etl as ge


def run(op, values, dtype=None, *, new=None, column="x"):
    """The operator's result for one column named x, fitted on `values` and applied to `new` (or to them)."""
    fitted = pa.table({"x": pa.array(values, dtype)})
    workflow = ge.Workflow(["x"] >> op).fit(fitted)
    return workflow.transform(fitted if new is None else pa.table({"x": pa.array(new, fitted["x"].type)}))[column]


def parts(folder):
    return [pq.read_table(file) for file in sorted(Path(folder).glob("*.parquet"))]


def written(folder):
    return pa.concat_tables(parts(folder))


def read_text(text, name="data.txt", **options):
    Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return ge.Dataset(name, **options).to_arrow()


def snapshot(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()}


def committed(out):
    """A job's folder, without its unfinished work, or its report, which has timings."""
    return {name: data for name, data in snapshot(out).items() if not name.startswith(("_work", "report."))}


def figures(out):
    report = json.loads((Path(out) / "report.json").read_text())
    return {key: report[key] for key in ("inputs", "columns", "checks")}
