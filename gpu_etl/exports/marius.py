"""Marius' edge lists. Nodes are numbered from 0 over all splits, round-robin over partitions so that hubs spread."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Annotated, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pydantic

from gpu_etl.core.errors import DataError
from gpu_etl.core.names import abbreviate
from gpu_etl.engines.arrow_types import normalize
from gpu_etl.engines.base import Engine, Frame
from gpu_etl.engines.cpu import buffers
from gpu_etl.engines.cpu.buffers import Array
from gpu_etl.engines.renumbering import partition_size, spread_in_turn
from gpu_etl.exports.base import TEST, TRAIN, VALID, Document, Layout, Trainer, Written
from gpu_etl.exports.columns import Field, pick_columns, probe_of, require_ids
from gpu_etl.exports.rows import Matrix
from gpu_etl.ops.base import Operator
from gpu_etl.ops.ids import SpreadIds
from gpu_etl.plan.columns import Columns
from gpu_etl.plan.expressions import Call
from gpu_etl.plan.physical import RowGrouping
from gpu_etl.stats.table import Probe, Table
from gpu_etl.storage.arrays import write_raw

NODE, RELATION = "node", "relation"
MAX_PARTITIONS = 10_000  # there is a bucket of edges for each pair of them
RESERVED = SpreadIds.reserved
_STEMS = {TRAIN: "train", VALID: "validation", TEST: "test"}
_SHARE = "Put them in one inner list, as in columns: [[src, dst]], with a plain Categorify as the last operator."


@dataclass(frozen=True, kw_only=True)
class Marius(Trainer):
    name = "marius"
    paths = r"dataset\.yaml|(edges|nodes)/\w+_(edges\.bin|partition_offsets\.txt|mapping\.txt)"

    source: str | None = None
    relation: str | None = None
    destination: str | None = None
    partitions: Annotated[int, pydantic.Field(ge=1, le=MAX_PARTITIONS)] = 1

    def fields(self, columns: Columns) -> list[Field]:
        source, destination = self._pick_ends(columns)
        ends = (source, destination)
        if self.relation:
            relation = pick_columns([self.relation], columns, "relation")
        else:
            relation = [name for name, column in columns.items() if name not in ends and probe_of(column)]
        if len(relation) > 1:
            raise self.refuse(f"takes one relation, and there are {abbreviate(relation)}. Name it in `relation`.")
        names = [source, *relation, destination]
        require_ids(names, columns)
        for name in names:
            last = columns[name].expression
            if not (isinstance(last, Call) and isinstance(last.function, Probe) and last.function.is_plain):
                raise self.refuse(
                    f"has no id for unknown values, so the last operator of {name} must be a Categorify with no "
                    "max_size, freq_threshold or num_buckets."
                )
        return [Field(name, name, "int32", NODE if name in ends else RELATION) for name in names]

    def _pick_ends(self, columns: Columns) -> list[str]:
        """Name the source and the destination: as the options say, or else the two that share a vocabulary."""
        ends = [pick_columns([name], columns, "An option")[0] for name in (self.source, self.destination) if name]
        if len(ends) == 1:
            raise self.refuse("needs both of the options source and destination, or neither.")
        if not ends:
            needs = [column.needs for column in columns.values()]
            ends = [name for name, column in columns.items() if column.needs and needs.count(column.needs) == 2]
        if len(set(ends)) != 2 or columns[ends[0]].needs != columns[ends[1]].needs:
            raise self.refuse(f"needs a source and a destination that share one vocabulary. {_SHARE}")
        return ends

    def renumbering(self, fields: Sequence[Field], columns: Columns) -> list[tuple[list[str], Operator]]:
        nodes = [field.source for field in fields if field.role == NODE]
        relations = [field.source for field in fields if field.role == RELATION]
        operators: list[tuple[list[str], Operator]] = [(nodes, SpreadIds(self.partitions))]
        if relations:
            operators.append((relations, SpreadIds()))
        return operators

    def final_fields(self, fields: Sequence[Field], columns: Columns) -> Sequence[Field]:
        """Leave out a relation that has one value, since Marius then reads two columns."""
        return [field for field in fields if field.role == NODE or (columns[field.source].schema.table_size or 0) > 1]

    def grouping(self, fields: Sequence[Field], columns: Columns) -> RowGrouping | None:
        size = partition_size(columns[fields[0].source].schema.table_size or 0, self.partitions)
        return _Buckets(fields[0].name, fields[-1].name, self.partitions, size) if self.partitions > 1 else None

    def lay_out(self, written: Written) -> Layout:
        nodes = written.table_sizes(NODE)[0]
        [relations] = written.table_sizes(RELATION) or [1]
        source, destination = written.names(NODE)
        layout = Layout(details={"sizes": [nodes, relations], "partitions": self.partitions})
        buckets = _Buckets(source, destination, self.partitions, partition_size(nodes, self.partitions))
        for split, rows in written.splits.items():
            edges = Matrix(rows, written.schema.column_names, "int32")
            path = f"edges/{_STEMS[split]}_edges.bin"
            layout.built[path] = partial(_write_edges, edges)
            block = {"rows": len(rows), "arrays": [edges.entry(path, dtype="int32")]}
            layout.contents.append({"splits": [split], "blocks": [block]})
            if self.partitions > 1:
                layout.built[f"edges/{_STEMS[split]}_partition_offsets.txt"] = partial(_write_sizes, edges, buckets)
        for role, path, partitions in ((NODE, "nodes/node", self.partitions), (RELATION, "edges/relation", 1)):
            for name in written.names(role)[:1]:
                probe = probe_of(written.columns[name])
                assert probe is not None and probe.table is not None
                layout.built[f"{path}_mapping.txt"] = partial(_write_mapping, probe.table, partitions)
        layout.texts["dataset.yaml"] = _describe_dataset(written, nodes, relations)
        return layout

    @staticmethod
    def flags(manifest: Document, folder: str) -> str:
        lines = ["storage:", "  dataset:", f"    dataset_dir: {json.dumps(folder + '/', ensure_ascii=False)}"]
        partitions = manifest["details"]["partitions"]
        if partitions > 1:
            lines += ["  embeddings:", "    type: PARTITION_BUFFER", f"    options: {{num_partitions: {partitions}}}"]
        return "\n".join(lines)


@dataclass(frozen=True)
class _Buckets:
    """Groups edges by the source's partition, and then the destination's. Each partition has `size` nodes."""

    source: str
    destination: str
    partitions: int
    size: int

    @property
    def groups(self) -> int:
        return self.partitions**2

    @property
    def skew(self) -> int:
        return self.partitions  # one hub may be an end of every edge

    def of(self, engine: Engine, frame: Frame) -> Array:
        return self.between(engine.words(frame[self.source]), engine.words(frame[self.destination]))

    def between(self, sources: Array, destinations: Array) -> Array:
        return sources.astype(np.int64) // self.size * self.partitions + destinations // self.size


def _describe_dataset(written: Written, nodes: int, relations: int) -> str:
    """Word `dataset.yaml`. It has no dataset_dir, so the user's own holds, and the folder can be moved."""
    rows_of = {split: len(rows) for split, rows in written.splits.items()}
    described = {"num_edges": rows_of[TRAIN], "num_nodes": nodes, "num_relations": relations}
    described |= {f"num_{split}": rows_of.get(split, -1) for split in _STEMS}
    described |= {"node_feature_dim": -1, "rel_feature_dim": -1, "num_classes": -1, "initialized": False}
    return "".join(f"{key}: {json.dumps(value)}\n" for key, value in described.items())


def _write_edges(edges: Matrix, file: BinaryIO) -> None:
    write_raw(file, edges.streamed())


def _write_sizes(edges: Matrix, buckets: _Buckets, file: BinaryIO) -> None:
    """Write the number of edges in each bucket. Marius calls the file offsets, although it holds sizes."""
    sizes = np.zeros(buckets.groups, np.int64)
    for block in edges.rows.blocks([buckets.source, buckets.destination]):
        sizes += np.bincount(buckets.between(*block.T), minlength=buckets.groups)
    file.write("".join(f"{size}\n" for size in sizes.tolist()).encode())


def _write_mapping(table: Table, partitions: int, file: BinaryIO) -> None:
    """Write each value with its id, one to a line, since Marius counts the lines and reads them as CSV."""
    for frame in table.frames():
        values = normalize(frame["value"]).cast(pa.string())
        row = pc.match_substring_regex(values, "[\r\n]").index(True).as_py()
        if row >= 0:
            raise DataError(f"{values[row].as_py()!r} has a line break, which Marius' mapping files cannot hold.")
        quoted = pc.binary_join_element_wise('"', pc.replace_substring(values, '"', '""'), '"', "")
        ranks = frame["id"].to_numpy() - RESERVED
        ids = pa.array(spread_in_turn(np, ranks, table.rows, partitions)).cast(pa.string())
        values = pc.if_else(pc.match_substring_regex(values, '[,"]'), quoted, values)
        offsets, text = buffers.text(pc.binary_join_element_wise(values, ",", ids, "\n", ""))
        file.write(text[offsets[0] : offsets[-1]].data)
