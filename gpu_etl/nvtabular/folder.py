"""An output folder as NVTabular lays it out."""

import json
import posixpath
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import BinaryIO

import numpy as np

from gpu_etl.core import schema
from gpu_etl.core.errors import WorkflowError
from gpu_etl.core.names import repeated, suggest
from gpu_etl.execution import passes
from gpu_etl.execution.runner import Runner
from gpu_etl.nvtabular.schema_files import schema_texts
from gpu_etl.plan.columns import rows_of
from gpu_etl.plan.view import View
from gpu_etl.storage.commit import Contents
from gpu_etl.storage.location import Location
from gpu_etl.storage.part_writer import write_file, write_text

KEYSET_STEP = 1 << 22


def worker_count() -> int:
    cluster = Runner().cluster
    return 1 if cluster.client is None else len(cluster._workers())


def preserved_names(view: View) -> list[str]:
    """Name an output file after each input file that has rows, for `preserve_files`."""
    if not view.source.files or rows_of(view.columns()).grouping:
        raise WorkflowError("preserve_files needs rows that still belong to their input files.")
    partitions = passes.restarting(view.source, Runner(), partial(passes.partitions_of, view))
    used = {partition.file_index for partition in partitions}
    files = [file for file in view.source.files if file.index in used] or view.source.files[:1]
    return [re.sub(r"(\.[A-Za-z]\w*)+$", "", file.location.name) for file in files]


@dataclass(frozen=True)
class Layout:
    """The names of an output's files, and the side files that NVTabular's readers expect beside them."""

    folder: Location
    names: Sequence[str] | None
    suffix: str
    roles: Mapping[str, Sequence[str] | None]
    with_keyset: bool

    def check(self, columns: schema.Schema, partition_on: Sequence[str]) -> None:
        """Refuse unknown columns, and file names that clash or are not plain."""
        for option, names in {**self.roles, "partition_on": partition_on}.items():
            for name in names or ():
                if name not in columns:
                    raise WorkflowError(
                        f"{option} names '{name}', which is not a column. {suggest(name, columns.column_names)}"
                    )
        paths = self._paths(count=1)
        not_plain = (path for path in paths if not re.fullmatch(r"[^\W_][\w.-]*", path))
        if odd := repeated(paths) or next(not_plain, None):
            raise WorkflowError(f"The files need distinct, plain names, and one would be '{odd}'.")

    def _paths(self, count: int) -> list[str]:
        """Name the files: as the user did, or else `count` of them by number."""
        names = self.names or [f"part_{number}" for number in range(count)]
        return [name.removesuffix(self.suffix) + self.suffix for name in names]

    def finish(self, contents: Contents, staging: Location) -> Contents:
        """Rename the staged parts, and stage the side files."""
        manifest = contents.document
        columns = schema.schema_from_json(manifest["schema"])
        pairs = zip(manifest["files"], self._paths(len(manifest["files"])), strict=True)
        files = [entry | {"path": posixpath.join(posixpath.dirname(entry["path"]), path)} for entry, path in pairs]
        order = [name for name in columns.column_names if name not in manifest.get("partition_by", ())]
        metadata = {"file_stats": [{"file_name": entry["path"], "num_rows": entry["rows"]} for entry in files]}
        for role, names in self.roles.items():
            metadata[role] = [{"col_name": name, "index": order.index(name)} for name in names or () if name in order]
        listed = [str(len(files)), *((self.folder / entry["path"]).full_name for entry in files), ""]
        texts = {"_metadata.json": json.dumps(metadata), "_file_list.txt": "\n".join(listed)}
        parts = {path: write_text(staging, text) for path, text in texts.items()}
        if self.with_keyset:
            parts["_hugectr.keyset"] = write_file(staging, partial(_write_keyset, columns))
        renamed = Contents({**manifest, "files": files}, contents.staged)
        return with_schema_files(renamed, staging).with_sidecars(parts)


def with_schema_files(contents: Contents, staging: Location) -> Contents:
    """Stage Merlin's schema files for an output, to lie beside its parts."""
    texts = schema_texts(schema.schema_from_json(contents.document["schema"]))
    return contents.with_sidecars({path: write_text(staging, text) for path, text in texts.items()})


def _write_keyset(columns: schema.Schema, file: BinaryIO) -> None:
    """Write for each table the numbers from 0 to its size, as big-endian 32 bits, as NVTabular does."""
    for size in columns.table_sizes.values():
        for start in range(0, size + 1, KEYSET_STEP):
            file.write(np.arange(start, min(start + KEYSET_STEP, size + 1)).astype(">u4").tobytes())
