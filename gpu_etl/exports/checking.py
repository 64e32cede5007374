"""Checking an export against its manifest, and a trainer's table sizes against an output."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import pyarrow as pa

from gpu_etl.core.errors import DataError
from gpu_etl.core.names import counted
from gpu_etl.core.schema import Schema
from gpu_etl.engines.digest import Digest
from gpu_etl.execution.runner import Runner
from gpu_etl.execution.tasks import Context
from gpu_etl.exports.base import Document
from gpu_etl.exports.formats import TRAINERS
from gpu_etl.ops.ids import OFFSET
from gpu_etl.storage.arrays import read_array
from gpu_etl.storage.checks import Examination, file_problem, parquet_batches
from gpu_etl.storage.location import Location


class _BlockCheck(NamedTuple):
    """What reading one block of an export found."""

    digest: Digest
    problems: list[str]


def export_problems(folder: Location, manifest: Document, schema: Schema, runner: Runner) -> list[str]:
    """List what is wrong with an export. Its rows are read only if its files are whole."""
    entries = manifest["files"]
    problems = _find_unlisted_parts(folder, {entry["path"] for entry in entries})
    files = {entry["path"]: (entry,) for entry in entries}
    total_bytes = sum(entry["bytes"] for entry in entries)
    problems += filter(None, runner.map(_check_bytes, (folder,), files, "checksums", total_bytes))
    if problems:
        return problems
    for series in manifest["contents"]:
        problems += _check_series(folder, manifest, series, schema, runner)
    return problems or TRAINERS[manifest["trainer"]].problems(manifest, folder)


def _find_unlisted_parts(folder: Location, listed: set[str]) -> list[str]:
    """Report each Parquet file that lies among the export's own, and is not one of them."""
    problems = []
    for name in sorted({path.partition("/")[0] for path in listed if path.endswith(".parquet")}):
        for child in (folder / name).children():
            path = f"{name}/{child.name}"
            if path.endswith(".parquet") and path not in listed:
                problems.append(f"{path} is not in the manifest, yet the trainer would take it for data.")
    return problems


def _check_series(folder: Location, manifest: Document, series: Document, schema: Schema, runner: Runner) -> list[str]:
    """Read a series of blocks, and compare its rows with the digests of the splits that it holds."""
    blocks = {number: (block,) for number, block in enumerate(series["blocks"])}
    names = " + ".join(series["splits"])
    rows = sum(block["rows"] for block in series["blocks"])
    checks = runner.map(_check_block, (folder, schema), blocks, f"verify {names}", rows)
    problems = [problem for check in checks for problem in check.problems]
    expected = sum((_read_digest(manifest["splits"][name]) for name in series["splits"]), Digest())
    if not problems and sum((check.digest for check in checks), Digest()) != expected:
        problems.append(f"The rows of {names} are not those that the manifest's digests describe.")
    return problems


def _read_digest(split: Document) -> Digest:
    return Digest(split["rows"], int(split["fingerprint"], 16), int(split["order_digest"], 16))


def _check_bytes(context: Context, folder: Location, entry: Document) -> str | None:
    problem = file_problem(folder / entry["path"], entry)
    context.channel.advance(0, entry["bytes"])
    return problem


def _check_block(context: Context, folder: Location, schema: Schema, block: Document) -> _BlockCheck:
    """Read one block, which is a Parquet file or a set of arrays, and check its values."""
    name = block.get("parquet") or block["arrays"][0]["path"]
    examination = Examination(name, schema)
    try:
        is_parquet = "parquet" in block
        batches = parquet_batches(folder / name, schema) if is_parquet else _array_batches(folder, block, schema)
        for batch in batches:
            rows = examination.add(batch)
            context.channel.advance(rows, rows)
    except DataError as error:
        return _BlockCheck(examination.digest, [str(error)])
    return _BlockCheck(examination.digest, list(examination.problems.values()))


def _array_batches(folder: Location, block: Document, schema: Schema) -> Iterator[dict[str, pa.Array]]:
    """Read a block's arrays side by side, as batches of named columns."""
    with ExitStack() as stack:
        streams = []
        for entry in block["arrays"]:
            shape = (block["rows"], len(entry["columns"]))
            dtype = schema[entry["columns"][0]].dtype
            raw = (shape, entry["dtype"]) if "dtype" in entry else None
            array, _ = stack.enter_context(read_array(folder / entry["path"], entry.get("key"), raw))
            if array.dtype != dtype or (*array.shape, 1)[:2] != shape:
                raise DataError(f"{entry['path']} holds {array.dtype} {array.shape}, and not {dtype} {shape}.")
            streams.append(array.blocks)
        for pieces in zip(*streams, strict=True):
            yield {
                name: pa.array(piece.reshape(len(piece), -1)[:, n].copy())
                for entry, piece in zip(block["arrays"], pieces, strict=True)
                for n, name in enumerate(entry["columns"])
            }


def size_problems(needed: Mapping[str, int], given: Sequence[int]) -> Iterator[str]:
    """Report where a trainer's table sizes are too small. A single size stands for every table."""
    if len(given) not in (1, len(needed)):
        yield f"--table-sizes has {counted(len(given), 'size')}, and the data has {counted(len(needed), 'table')}."
        return
    for (name, size), offered in zip(needed.items(), list(given) * len(needed), strict=False):
        if offered < size:
            yield f"{name} needs a table of {size:,}, and --table-sizes gives {offered:,}: ids would merge or overrun."


def needed_sizes(manifest: Mapping[str, Any], schema: Schema) -> dict[str, int]:
    """Give the table sizes that an output needs, in the trainer's order. An offset is no part of a size."""
    sizes = {
        column.name: column.table_size - column.properties.get(OFFSET, 0)
        for column in schema
        if column.table_size is not None
    }
    if manifest.get("trainer") == "marius":
        return dict(zip(("nodes", "relations"), manifest["details"]["sizes"], strict=True))
    return {name: size for name, size in sizes.items() if "target" not in schema[name].tags}
