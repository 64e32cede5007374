"""Checking an export against its manifest, and a trainer's table sizes against an output."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import pyarrow as pa

from gpu_etl.core.errors import DataError
from gpu_etl.core.names import counted
from gpu_etl.core.schema import Schema
from gpu_etl.engines.digest import Digest
from gpu_etl.execution.runner import Runner
from gpu_etl.execution.tasks import Context
from gpu_etl.exports.base import Document
from gpu_etl.exports.formats import TRAINERS
from gpu_etl.storage.arrays import read_array
from gpu_etl.storage.checks import Examination, file_problem, parquet_batches
from gpu_etl.storage.location import Location


def export_problems(folder: Location, manifest: Document, schema: Schema, runner: Runner) -> list[str]:
    entries, listed = manifest["files"], {entry["path"] for entry in manifest["files"]}
    problems = [
        f"{name}/{child.name} is not in the manifest, yet the trainer would take it for data."
        for name in sorted({path.partition("/")[0] for path in listed if path.endswith(".parquet")})
        for child in (folder / name).children()
        if child.name.endswith(".parquet") and f"{name}/{child.name}" not in listed
    ]
    files = {entry["path"]: (entry,) for entry in entries}
    problems += filter(None, runner.map(_check_bytes, (folder,), files, "checksums", sum(e["bytes"] for e in entries)))
    for series in () if problems else manifest["contents"]:
        blocks = {number: (block,) for number, block in enumerate(series["blocks"])}
        names, rows = " + ".join(series["splits"]), sum(block["rows"] for block in series["blocks"])
        results = runner.map(_check_block, (folder, schema), blocks, f"verify {names}", rows)
        problems += (found := [problem for _, some in results for problem in some])
        expected = sum((_digest(manifest["splits"][name]) for name in series["splits"]), Digest())
        if not found and sum((digest for digest, _ in results), Digest()) != expected:
            problems.append(f"The rows of {names} are not those that the manifest's digests describe.")
    return problems or TRAINERS[manifest["trainer"]].problems(manifest, folder)


def _digest(split: Document) -> Digest:
    return Digest(split["rows"], int(split["fingerprint"], 16), int(split["order_digest"], 16))


def _check_bytes(context: Context, folder: Location, entry: Document) -> str | None:
    problem = file_problem(folder / entry["path"], entry)
    context.channel.advance(0, entry["bytes"])
    return problem


def _check_block(context: Context, folder: Location, schema: Schema, block: Document) -> tuple[Digest, list[str]]:
    name = block.get("parquet") or block["arrays"][0]["path"]
    examination = Examination(name, schema)
    try:
        for batch in (
            parquet_batches(folder / name, schema) if "parquet" in block else _array_batches(folder, block, schema)
        ):
            context.channel.advance(rows := examination.add(batch), rows)
    except DataError as error:
        return examination.digest, [str(error)]
    return examination.digest, list(examination.problems.values())


def _array_batches(folder: Location, block: Document, schema: Schema) -> Iterator[dict[str, pa.Array]]:
    with ExitStack() as stack:
        streams = []
        for entry in block["arrays"]:
            shape, dtype = (block["rows"], len(entry["columns"])), schema[entry["columns"][0]].dtype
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
    """One size stands for every table."""
    if len(given) not in (1, len(needed)):
        yield f"--table-sizes has {counted(len(given), 'size')}, and the data has {counted(len(needed), 'table')}."
        return
    for (name, size), offered in zip(needed.items(), list(given) * len(needed), strict=False):
        if offered < size:
            yield f"{name} needs a table of {size:,}, and is given {offered:,}: ids would merge or overrun."


def needed_sizes(manifest: Mapping[str, Any], schema: Schema) -> dict[str, int]:
    """In the order in which the trainer takes them. An offset is no part of a size."""
    sizes = {c.name: c.table_size - c.properties.get("id_offset", 0) for c in schema if c.table_size is not None}
    if manifest.get("trainer") == "marius":
        return dict(zip(("nodes", "relations"), manifest["details"]["sizes"], strict=True))
    return {name: size for name, size in sizes.items() if "target" not in schema[name].tags}
