"""facebookresearch/dlrm's CriteoDataset. Every id is below its entry of `counts`, so any --max-ind-range works."""

import math
import shlex
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, BinaryIO, NamedTuple

from gpu_etl.core.validation import one_of
from gpu_etl.exports.base import TEST, TRAIN, VALID, Document, Layout, Written
from gpu_etl.exports.clicks import CRITEO_DENSE, CRITEO_SPARSE, LastDayTrainer, click_fields
from gpu_etl.exports.columns import DENSE, LABEL, SPARSE, Field, require_counts, require_raw
from gpu_etl.exports.rows import Matrix, Rows
from gpu_etl.plan.columns import Columns
from gpu_etl.storage.arrays import Streamed, write_npz


class _DataSet(NamedTuple):
    """The number of days and the file names that the trainer expects of one of its data sets."""

    days: int
    raw_file: str  # it need not exist: the other names derive from it
    stem: str
    day_stem: str
    processed: str


_DATA_SETS = {
    "kaggle": _DataSet(7, "train.txt", "train", "train_day", "kaggleAdDisplayChallenge_processed.npz"),
    "terabyte": _DataSet(24, "day", "day", "day", "terabyte_processed.npz"),
}


@dataclass(frozen=True, kw_only=True)
class Dlrm(LastDayTrainer):
    name = "dlrm"
    paths = r"(train|day)_(day_count|fea_count|(day_)?\d+_reordered)\.npz|\w+_processed\.npz"
    shuffle = "full"  # under --memory-map, the trainer reads each day in order
    halves = TEST, VALID

    data_set: Annotated[str, one_of(*_DATA_SETS)] = "kaggle"
    memory_map: bool | None = None  # None: the files for both ways

    def fields(self, columns: Columns) -> list[Field]:
        roles = self.roles(columns)
        require_counts(self.name, roles, CRITEO_DENSE, CRITEO_SPARSE)
        require_raw(self.name, roles.dense, columns)
        return click_fields(roles, ("int32", "int32", "int32"), (0, math.inf))

    def check_splits(self, splits: Collection[str], fields: Sequence[Field]) -> None:
        if len(splits) == 1:
            raise self.refuse("keeps its last day for evaluation. Add a split, or an input named valid or test.")

    def lay_out(self, written: Written) -> Layout:
        names = _DATA_SETS[self.data_set]
        held_out, last = self.last_day(written)
        days = [*written.splits[TRAIN].split_into_days(names.days - 1), last]
        counts = written.table_sizes(SPARSE)
        layout = Layout(details={"data_set": self.data_set, "memory_map": self.memory_map, "sizes": counts})

        def add_block(path: str, rows: Rows, **constants: Sequence[int]) -> dict[str, Any]:
            """Add an .npz file of these rows to the layout, and describe it for the manifest."""
            matrices = {
                "X_int": Matrix(rows, written.names(DENSE), "int32"),
                "X_cat": Matrix(rows, written.names(SPARSE), "int32"),
                "y": Matrix(rows, written.names(LABEL), "int32", is_flat=True),
            }
            layout.built[path] = partial(_write, matrices, constants)
            return {"rows": len(rows), "arrays": [matrix.entry(path, key=key) for key, matrix in matrices.items()]}

        layout.built[f"{names.stem}_day_count.npz"] = partial(_write, {}, {"total_per_file": list(map(len, days))})
        layout.built[f"{names.stem}_fea_count.npz"] = partial(_write, {}, {"counts": counts})
        if not self.memory_map:
            whole = add_block(names.processed, sum(days, Rows()), counts=counts)
            layout.contents.append({"splits": [TRAIN, *held_out], "blocks": [whole]})
        if self.memory_map is not False:
            blocks = [add_block(f"{names.day_stem}_{n}_reordered.npz", rows) for n, rows in enumerate(days)]
            layout.contents.append({"splits": [TRAIN, *held_out], "blocks": blocks})
        return layout

    @staticmethod
    def flags(manifest: Document, folder: str) -> str:
        details = manifest["details"]
        names = _DATA_SETS[details["data_set"]]
        raw_file = shlex.quote(f"{folder}/{names.raw_file}")
        processed_file = shlex.quote(f"{folder}/{names.processed}")
        data = "--memory-map" if details["memory_map"] else f"--processed-data-file {processed_file}"
        return f"--data-generation dataset --data-set {details['data_set']} --raw-data-file {raw_file} {data}"


def _write(matrices: Mapping[str, Matrix], constants: Mapping[str, Sequence[int]], file: BinaryIO) -> None:
    arrays = {key: matrix.streamed() for key, matrix in matrices.items()}
    write_npz(file, arrays | {key: Streamed.of(values, "int64") for key, values in constants.items()})
