"""HugeCTR's Parquet reader. It adds each slot's offset itself, and finds columns by their position."""

import json
from dataclasses import dataclass

from gpu_etl.execution.limits import FileCount
from gpu_etl.exports.base import TEST, TRAIN, VALID, Document, Layout, Written
from gpu_etl.exports.clicks import ClickTrainer, click_fields
from gpu_etl.exports.columns import ANY, DENSE, LABEL, SPARSE, Field
from gpu_etl.plan.columns import Columns
from gpu_etl.storage.location import Location

FILE_LIST = "_file_list.txt"


@dataclass(frozen=True, kw_only=True)
class HugeCtr(ClickTrainer):
    name = "hugectr"
    paths = r"(train|valid|test)/(.*\.parquet|_metadata\.json|_file_list\.txt)"
    is_parquet = True

    gpus: FileCount = 8

    def fields(self, columns: Columns) -> list[Field]:
        roles = self.roles(columns)
        if not roles.sparse:
            raise self.refuse("needs at least one column of ids. Put a Categorify on one.")
        return click_fields(roles, ("float32", "float32", "int64"), ANY, ANY)

    @property
    def least_files(self) -> int:
        return self.gpus

    def lay_out(self, written: Written) -> Layout:
        positions = written.schema.column_names
        lists = {
            key: [{"col_name": name, "index": positions.index(name)} for name in written.names(role)]
            for key, role in {"cats": SPARSE, "conts": DENSE, "labels": LABEL}.items()
        }
        widths = {"label_dim": len(lists["labels"]), "dense_dim": len(lists["conts"])}
        layout = Layout(details={"sizes": written.table_sizes(SPARSE), **widths})
        for split, rows in written.splits.items():
            paths = layout.add_parquet(split, split, rows)
            files = [
                {"file_name": path.rpartition("/")[2], "num_rows": span.stop}
                for path, span in zip(paths, rows.spans, strict=True)
            ]
            layout.texts[f"{split}/_metadata.json"] = json.dumps({"file_stats": files, **lists}, indent=1) + "\n"
            listed = [str(len(paths)), *((written.out / path).full_name for path in paths)]
            layout.texts[f"{split}/{FILE_LIST}"] = "\n".join(listed) + "\n"
        return layout

    @staticmethod
    def problems(manifest: Document, folder: Location) -> list[str]:
        """Report a local folder that has been moved, since its file lists hold full paths."""
        problems = []
        for split in manifest["splits"]:
            file = folder / split / FILE_LIST
            if not file.is_local:
                continue
            first_path = file.read().decode().splitlines()[1]  # the first line is the count
            listed = Location.of(first_path).parent
            if listed.real() != file.parent.real():
                problems.append(f"{file} names files in {listed}, where this folder was written. Export it again.")
        return problems

    @staticmethod
    def flags(manifest: Document, folder: str) -> str:
        details = manifest["details"]
        rows = {name: split["rows"] for name, split in manifest["splits"].items()}
        held_out = next((name for name in (VALID, TEST) if name in rows), None)
        eval_source = "# Nothing was held out: add your own eval_source and eval_num_samples."
        eval_rows = ""
        if held_out:
            eval_source = f"eval_source={f'{folder}/{held_out}/{FILE_LIST}'!r},"
            eval_rows = f" eval_num_samples={rows[held_out]},"
        return (
            "# CreateSolver\ni64_input_key=True,\n"
            "# DataReaderParams\ndata_reader_type=hugectr.DataReaderType_t.Parquet,\n"
            f"source={[f'{folder}/{TRAIN}/{FILE_LIST}']}, {eval_source}\n"
            f"num_samples={rows[TRAIN]},{eval_rows} slot_size_array={details['sizes']},\n"
            f"# Input\nlabel_dim={details['label_dim']}, dense_dim={details['dense_dim']},"
        )
