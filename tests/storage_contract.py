"""What every store must do. A test module subclasses a contract, and gives it a `store` fixture."""

import io
import json
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import gpu_etl as ge
from gpu_etl import ops
from gpu_etl.job import lease
from gpu_etl.storage.location import Location
from gpu_etl.tools.verification import verify_path
from tests import reference


@dataclass
class Store:
    """An empty folder, with a way to it that does not go through gpu-etl."""

    url: str
    fs: Any
    path: str
    options: dict = field(default_factory=dict)

    def put(self, name, data):
        self.fs.makedirs(os.path.dirname(f"{self.path}/{name}"), exist_ok=True)
        self.fs.pipe_file(f"{self.path}/{name}", data)

    def get(self, name):
        return self.fs.cat_file(f"{self.path}/{name}")

    def names(self, folder):
        self.fs.invalidate_cache()
        prefix = f"{self.path}/{folder}/"
        return sorted(path.removeprefix(prefix) for path in self.fs.find(prefix[:-1]) if path.startswith(prefix))

    def numbers(self, folder):
        parts = [name for name in self.names(folder) if name.endswith(".parquet")]
        return [n for name in parts for n in pq.read_table(io.BytesIO(self.get(f"{folder}/{name}")))["n"].to_pylist()]

    def location(self, name):
        return Location.of(f"{self.url}/{name}", self.options)

    def read(self, *names, **options):
        urls = [f"{self.url}/{name}" for name in names]
        return ge.Dataset(urls, storage_options=self.options, **options).to_arrow()["n"].to_pylist()

    def write(self, name, numbers, **options):
        ge.Dataset(pa.table({"n": numbers})).to_parquet(f"{self.url}/{name}", storage_options=self.options, **options)

    def submit(self, output, inputs=("train",), **options):
        """Run a job that copies `data/day.csv`."""
        job = {
            "inputs": dict.fromkeys(inputs, f"{self.url}/data/day.csv"),
            "read": {"storage_options": self.options},
            "features": [{"columns": ["n"]}],
            "output": {"path": output, "files": 2},
        }
        Path("job.yaml").write_text(json.dumps(job))
        return ge.submit("job.yaml", **options)


def csv_of(numbers):
    return "".join(f"{line}\n" for line in ["n", *numbers]).encode()


def parquet_of(numbers):
    pq.write_table(pa.table({"n": numbers}), file := io.BytesIO(), row_group_size=300)
    return file.getvalue()


@pytest.mark.usefixtures("here")
class ReadingContract:
    def test_a_folder_and_a_glob_are_listed_as_they_are_now(self, store):
        for name, number in {"day_10.csv": 10, "day_2.csv": 2, "inner/day_1.csv": 1, "_hidden.csv": 0}.items():
            store.put(f"data/{name}", csv_of([number]))
        store.put("data2/day_3.csv", csv_of([-1]))
        assert (store.read("data"), store.read("data/day_*.csv")) == ([2, 10, 1], [2, 10])
        store.put("data/day_3.csv", csv_of([3]))
        assert store.read("data") == [2, 3, 10, 1]

    @pytest.mark.parametrize("encoded", [csv_of, parquet_of])
    def test_files_are_read_whole_and_in_partitions(self, store, encoded):
        store.put("a", encoded(range(1000)))
        store.put("b", encoded(range(1000, 2000)))
        assert store.read("a", "b", part_size=2000) == list(range(2000))

    @pytest.mark.parametrize("name", ["data", "data/city=*/*.parquet"])
    def test_the_names_of_folders_give_columns(self, store, name):
        store.put("data/city=New York/a.parquet", parquet_of([1]))
        store.put("data/city=Oslo%2FNorth/a.parquet", parquet_of([2]))
        table = ge.Dataset(f"{store.url}/{name}", storage_options=store.options).to_arrow()
        assert table.to_pydict() == {"n": [1, 2], "city": ["New York", "Oslo/North"]}

    def test_missing_input_is_not_ready(self, store):
        store.put("data/day.csv", csv_of([1]))
        for name in ("data/night.csv", "data/night_*.csv", "other"):
            with pytest.raises(ge.InputNotReady, match="No file matches"):
                store.read(name)

    def test_a_changed_file_of_the_same_size_is_another_job(self, store):
        store.put("data/day.csv", csv_of([1, 2]))
        assert [store.submit("out")["status"] for _ in range(2)] == ["done", "already done"]
        store.put("data/day.csv", csv_of([3, 4]))
        with pytest.raises(ge.OutputError, match="a different job"):
            store.submit("out")
        store.submit("out", overwrite=True)
        assert pq.read_table("out/train")["n"].to_pylist() == [3, 4]

    def test_a_table_is_not_taken_for_its_files(self, store):
        store.put("table/_delta_log/00000000000000000000.json", b"{}")
        store.put("table/day=1/part-0.parquet", parquet_of([1]))
        with pytest.raises(ge.DataError, match="is a Delta table"):
            store.read("table/day=1")


class StorageContract(ReadingContract):
    def test_an_output_is_committed_and_overwritten(self, store):
        store.write("out", range(9), output_files=3)
        with pytest.raises(ge.OutputError, match="overwrite=True"):
            store.write("out", range(4))
        assert store.numbers("out") == list(range(9))
        store.write("out", range(4), output_files=2, overwrite=True)
        assert store.names("out") == ["_manifest.json", "part-00000.parquet", "part-00001.parquet"]
        assert store.numbers("out") == store.read("out") == [0, 1, 2, 3]

    def test_a_workflow_is_saved_and_loaded(self, store):
        table = pa.table({"x": list("abb")})
        ge.Workflow(["x"] >> ops.Categorify()).fit(table).save(f"{store.url}/saved", storage_options=store.options)
        loaded = ge.Workflow.load(f"{store.url}/saved", storage_options=store.options)
        assert loaded.transform(table)["x"].to_pylist() == [4, 3, 3]

    def test_a_strangers_files_are_left_alone(self, store):
        strangers = "notes.txt", "_quarantine.jsonl", "_work/notes", "train/_notes", "valid/_notes", "train2/a.parquet"
        for name in strangers:
            store.put(f"out/{name}", b"mine")
        store.put("data/day.csv", csv_of(range(5)))
        store.submit(f"{store.url}/out", ["train", "valid", "test"])
        with pytest.warns(ge.GpuEtlWarning, match="goes with the old job"):
            store.submit(f"{store.url}/out", overwrite=True)
        ours = "train/_manifest.json", "train/part-00000.parquet", "train/part-00001.parquet", "workflow/workflow.json"
        assert store.names("out") == sorted([*strangers, *ours, "report.html", "report.json"])
        assert {store.get(f"out/{name}") for name in strangers} == {b"mine"}
        assert not store.fs.exists(f"{store.path}/out/test")

    def test_a_commit_that_was_cut_short_resumes(self, store, monkeypatch):
        out, move = f"{store.url}/out", Location.move_to
        store.put("data/day.csv", csv_of(range(3)))
        store.submit(out)
        store.put("data/day.csv", csv_of(range(7)))

        def dying(self, target):
            if target.name == "part-00001.parquet":
                raise KeyboardInterrupt
            move(self, target)

        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(Location, "move_to", dying)
            store.submit(out, overwrite=True)
        with pytest.raises(ge.InputNotReady, match="unfinished"):
            store.read("out/train")
        monkeypatch.setattr("gpu_etl.job.execution.Job._produce", None)  # nothing is computed again
        fingerprint, _ = reference.digests({"n": "int64"}, [{"n": n} for n in range(7)])
        assert store.submit(out)["outputs"]["train"]["fingerprint"] == fingerprint
        assert store.numbers("out/train") == list(range(7))
        assert [verdict["problems"] for verdict in verify_path(store.location("out"))] == [[], []]
        assert store.names("out/_work") == []

    def test_of_many_at_once_one_gets_the_lease(self, store):
        start, over, holders = threading.Barrier(6), threading.Barrier(6, timeout=60), []

        def take(number):
            start.wait()
            with suppress(ge.OutputError), lease.Lease(store.location("out"), f"{number:032x}", print):
                holders.append(number)
                return over.wait()
            return over.wait()

        with ThreadPoolExecutor(6) as pool:
            list(pool.map(take, range(6)))
        assert (len(holders), store.names("out")) == (1, [])
