"""OneFlow's DeepFM and DLRM: Parquet with fixed column names. All columns share one store, so ids get offsets."""

import math
import shlex
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from gpu_etl.core.errors import DataError
from gpu_etl.core.names import counted, expand
from gpu_etl.execution.limits import FileCount
from gpu_etl.exports.base import TEST, TRAIN, VALID, Document, Layout, Written, join_numbers
from gpu_etl.exports.clicks import CRITEO_DENSE, CRITEO_SPARSE, ClickTrainer, click_fields
from gpu_etl.exports.columns import DENSE, SPARSE, Field, require_counts, require_raw
from gpu_etl.ops.base import Operator
from gpu_etl.ops.ids import OFFSET, OffsetIds
from gpu_etl.plan.columns import Columns

_FEATURES = expand([f"I1..I{CRITEO_DENSE}", f"C1..C{CRITEO_SPARSE}"])
_FOLDERS = {TRAIN: "train", VALID: "val", TEST: "test"}
_ABOVE_MINUS_ONE = -1 + 2.0**-24  # also as a float32
DLRM_BATCH = 55_296  # that trainer's default


@dataclass(frozen=True, kw_only=True)
class OneFlow(ClickTrainer):
    name = "oneflow"
    paths = r"(train|val|test)/.*\.parquet"
    is_parquet = True

    ranks: FileCount = 8

    def fields(self, columns: Columns) -> list[Field]:
        roles = self.roles(columns)
        dense = CRITEO_DENSE if roles.dense else 0
        require_counts(self.name, roles, dense, len(_FEATURES) - dense)
        require_raw(self.name, roles.dense, columns)
        label, *features = click_fields(roles, ("float32", "float32", "int64"), (_ABOVE_MINUS_ONE, math.inf))
        if {field.source for field in features} == set(_FEATURES):  # they keep their names, in whatever order they come
            features.sort(key=lambda field: (field.role != DENSE, _FEATURES.index(field.source)))
        renamed = [field._replace(name=name) for field, name in zip(features, _FEATURES, strict=True)]
        return [label._replace(name="label"), *renamed]

    def check_splits(self, splits: Collection[str], fields: Sequence[Field]) -> None:
        needed = {TRAIN, TEST} if any(field.role == DENSE for field in fields) else {TRAIN, VALID, TEST}
        if missing := sorted(needed - set(splits)):
            raise self.refuse(f"needs a split or an input named {' and '.join(missing)}, which the trainer reads.")

    def renumbering(self, fields: Sequence[Field], columns: Columns) -> list[tuple[list[str], Operator]]:
        """Add an OffsetIds, unless the ids already have exactly the offsets that it would give."""
        ids = [field.source for field in fields if field.role == SPARSE]
        if any(OFFSET in columns[name].schema.properties for name in ids):
            starts = [columns[name].schema.properties.get(OFFSET) for name in ids]
            if None in starts or starts != [0, *(columns[name].schema.table_size or 0 for name in ids[:-1])]:
                raise self.refuse("gives ids their offsets itself. Leave OffsetIds out of the workflow.")
            return []
        return [(ids, OffsetIds())]

    @property
    def least_files(self) -> int:
        return self.ranks

    def lay_out(self, written: Written) -> Layout:
        ids = [written.schema[name] for name in written.names(SPARSE)]
        sizes = [column.table_size - column.properties[OFFSET] for column in ids]
        layout = Layout(details={"sizes": sizes})
        for split, rows in written.splits.items():
            if len(rows) < self.ranks:
                raise DataError(
                    f"{split} has {counted(len(rows), 'row')}, and each of {self.ranks} ranks needs a row group. "
                    "Lower the option `ranks`."
                )
            layout.add_parquet(split, _FOLDERS[split], rows)
        return layout

    @staticmethod
    def flags(manifest: Document, folder: str) -> str:
        rows = {name: split["rows"] for name, split in manifest["splits"].items()}
        sizes = manifest["details"]["sizes"]
        shared = f"--data_dir {shlex.quote(folder)} --table_size_array {join_numbers(sizes)}"
        counts = " ".join(f"--num_{_FOLDERS[name]}_samples {count}" for name, count in rows.items())
        if len(sizes) == len(_FEATURES):
            return f"{shared} {counts}"
        batch = min(DLRM_BATCH, rows[TRAIN], rows[TEST])
        batches = f"--train_batches {rows[TRAIN] // batch} --eval_batches {rows[TEST] // batch}"
        return (
            f"# DLRM, for one epoch\n{shared} --train_batch_size {batch} --eval_batch_size {batch} {batches}\n"
            f"# A DeepFM that takes raw dense values\n{shared} {counts}"
        )
