"""TorchRec's Criteo reader, as torchrec_dlrm uses it: three .npy files a day."""

import shlex
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Annotated, BinaryIO

from gpu_etl.core.validation import one_of
from gpu_etl.exports.base import TEST, TRAIN, VALID, Document, Layout, Written, join_numbers
from gpu_etl.exports.clicks import CRITEO_DENSE, CRITEO_SPARSE, LastDayTrainer, click_fields
from gpu_etl.exports.columns import ANY, DENSE, LABEL, SPARSE, Field, require_counts
from gpu_etl.exports.rows import Matrix
from gpu_etl.plan.columns import Columns
from gpu_etl.storage.arrays import write_npy

DAYS = 24
_FILES = {"dense": DENSE, "sparse": SPARSE, "labels": LABEL}


@dataclass(frozen=True, kw_only=True)
class TorchRec(LastDayTrainer):
    name = "torchrec"
    paths = r"(day_\d+|train)_(dense|sparse|labels)\.npy"
    halves = VALID, TEST

    dataset_name: Annotated[str, one_of("criteo_1t", "criteo_kaggle")] | None = None

    def fields(self, columns: Columns) -> list[Field]:
        roles = self.roles(columns)
        require_counts(self.name, roles, CRITEO_DENSE, CRITEO_SPARSE)
        is_wide = any((columns[name].schema.table_size or 0) >= 2**31 for name in roles.sparse)
        return click_fields(roles, ("int32", "float32", "int64" if is_wide else "int32"), ANY)

    def check_splits(self, splits: Collection[str], fields: Sequence[Field]) -> None:
        if self.dataset_name == "criteo_kaggle" and len(splits) > 1:
            raise self.refuse("has one file as criteo_kaggle, and would train on the held-out rows. Use criteo_1t.")
        if self.dataset_name == "criteo_1t" and len(splits) == 1:
            raise self.refuse("keeps day 23 of criteo_1t for evaluation. Add a split, or an input named valid.")
        if self.dataset_name is None and len(splits) == 1:
            raise self.refuse(
                "has no held-out rows here, so the trainer would evaluate on rows that it trains on. Add a split, or "
                "an input named valid; or ask for that, with the format's option dataset_name: criteo_kaggle."
            )

    def lay_out(self, written: Written) -> Layout:
        train = written.splits[TRAIN]
        held_out, last = self.last_day(written)
        if held_out:
            days = {f"day_{number}": rows for number, rows in enumerate([*train.split_into_days(DAYS - 1), last])}
        else:
            days = {"train": train}
        layout = Layout()
        blocks = []
        for stem, rows in days.items():
            matrices = {
                f"{stem}_{suffix}.npy": Matrix(rows, written.names(role), written.schema[written.names(role)[0]].dtype)
                for suffix, role in _FILES.items()
            }
            layout.built |= {path: partial(_write, matrix) for path, matrix in matrices.items()}
            blocks.append({"rows": len(rows), "arrays": [matrix.entry(path) for path, matrix in matrices.items()]})
        layout.contents = [{"splits": [TRAIN, *held_out], "blocks": blocks}]
        layout.details = {
            "dataset_name": "criteo_1t" if held_out else "criteo_kaggle",
            "sizes": written.table_sizes(SPARSE),
        }
        return layout

    @staticmethod
    def flags(manifest: Document, folder: str) -> str:
        details = manifest["details"]
        return (
            f"--in_memory_binary_criteo_path {shlex.quote(folder)} --dataset_name {details['dataset_name']} "
            f"--num_embeddings_per_feature {join_numbers(details['sizes'])}"
        )


def _write(matrix: Matrix, file: BinaryIO) -> None:
    write_npy(file, matrix.streamed())
