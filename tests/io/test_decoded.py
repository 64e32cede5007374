"""A job parses its input once while it has room to keep the columns, and its output never depends on that."""

import errno
import gzip
import threading
from collections import Counter
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import gpu_etl as ge
from gpu_etl.clusters.resources import Resources
from gpu_etl.sources import decoded
from gpu_etl.sources.text.partition import TextPartition
from tests import reference as ref
from tests.shortcuts import written

# Each column is at the edge of a narrower type.
EDGES = {
    "a": [0, 255],
    "b": [-1, 255],
    "c": [-(2**15), 2**15],
    "d": [0, 2**32 - 1],
    "e": [-1, 2**31],
    "f": [2**64 - 1, 2**64 - 9],
    "g": [0, 2**64 - 1],
    "h": ["x", "é"],
}
COLUMNS = {name: [*values, None] * 40 for name, values in EDGES.items()} | {"row": list(range(120))}
IDS = {name: ref.categorify(values, values) for name, values in COLUMNS.items()}
JOB = """\
inputs: {train: data.csv}
read: {part_size: 2000, dtypes: {a: int64}}
features: [{columns: '*', ops: [categorify]}, {columns: '*', ops: [rename: {postfix: _raw}]}]
output: out
"""


@pytest.fixture
def parsed(here, monkeypatch):
    """How often each partition was parsed."""
    rows = [COLUMNS, *zip(*COLUMNS.values(), strict=True)]
    Path("data.csv").write_text("".join(",".join(map(str, row)).replace("None", "") + "\n" for row in rows))
    Path("job.yaml").write_text(JOB)
    counts, own_batches = Counter(), TextPartition.own_batches

    def counting(partition, *arguments):
        counts[partition.start, partition.stop] += partition.decoded is not None
        return own_batches(partition, *arguments)

    monkeypatch.setattr(TextPartition, "own_batches", counting)
    monkeypatch.setattr(decoded, "NARROWED_ROWS", 1)
    return counts


def check(parsed):
    """Returns the different numbers of times that partitions were parsed."""
    ge.submit("job.yaml")
    assert written("out/train").to_pydict() == IDS | {f"{name}_raw": values for name, values in COLUMNS.items()}
    assert not Path("out/_work").exists() and len(+parsed) > 2
    return set((+parsed).values())


def after_the_fit(monkeypatch, action):
    close = decoded.Decoded.close
    monkeypatch.setattr(decoded.Decoded, "close", lambda kept: (close(kept), action()))


def test_text_is_parsed_once(parsed):
    assert check(parsed) == {1}


def compress_the_input():
    Path("data.csv").write_bytes(gzip.compress(Path("data.csv").read_bytes(), 0))  # so that it stays large


@pytest.mark.parametrize(("on_bad_rows", "thread"), [("error", "gpu-etl-decode_"), ("quarantine", "gpu-etl_")])
def test_compressed_text_is_parsed_once_and_if_it_can_be_while_it_is_unpacked(parsed, monkeypatch, on_bad_rows, thread):
    threads, own_batches = {}, TextPartition.own_batches

    def noting_the_thread(partition, *arguments):
        if partition.stop - partition.start < 3000:  # and so not a sample
            threads.setdefault(partition.start, []).append(threading.current_thread().name)
        return own_batches(partition, *arguments)

    monkeypatch.setattr(TextPartition, "own_batches", noting_the_thread)
    compress_the_input()
    Path("job.yaml").write_text(JOB.replace("read: {", f"read: {{on_bad_rows: {on_bad_rows}, "))
    ge.submit("job.yaml", workers=2)
    assert written("out/train").to_pydict() == IDS | {f"{name}_raw": values for name, values in COLUMNS.items()}
    assert len(threads) > 2
    assert all(len(names) == 1 and names[0].startswith(thread) for names in threads.values())


def test_a_fault_that_is_met_while_unpacking_is_reported_by_the_fit(parsed):
    with open("data.csv", "a") as file:
        file.write("word,1,1,1,1,1,1,x,120\n")
    compress_the_input()
    with pytest.raises(ge.DataError, match=r"Column a holds 'word' \(data.csv, line 122\)"):
        ge.submit("job.yaml", workers=2)


def test_what_is_past_the_budget_is_parsed_again(parsed, monkeypatch):
    monkeypatch.setattr(Resources, "decoded_budget", 2000)
    assert check(parsed) == {1, 2}


@pytest.mark.parametrize("harm", [Path.unlink, lambda file: file.write_bytes(file.read_bytes()[:-200])])
def test_a_kept_file_that_is_gone_or_cut_short_is_not_missed(parsed, monkeypatch, harm):
    after_the_fit(monkeypatch, lambda: [harm(file) for file in Path("out").rglob("*decoded*") if file.is_file()])
    assert check(parsed) == {2}


def test_a_full_disk_ends_the_keeping_and_not_the_job(parsed, monkeypatch):
    def refuse(path, *arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(pa, "output_stream", refuse)
    assert check(parsed) == {2}


def test_an_input_that_changes_after_the_fit_is_still_noticed(parsed, monkeypatch):
    after_the_fit(monkeypatch, lambda: Path("data.csv").write_text(Path("data.csv").read_text() + "1\n"))
    with pytest.raises(ge.DataError, match="changed"):
        ge.submit("job.yaml")


def test_what_the_parser_noticed_reaches_the_manifest(parsed):
    Path("data.csv").write_text(Path("data.csv").read_text() + "1,2\n" * 3)
    with pytest.warns(ge.GpuEtlWarning, match="3 rows"):
        summary = ge.submit("job.yaml")
    assert "3 rows" in Path("out/train/_manifest.json").read_text(), summary
    assert set((+parsed).values()) == {1}


def test_one_inputs_declared_type_does_not_serve_another(here):
    pq.write_table(pa.table({"id": [7, 8, 10]}), "one.parquet")
    inputs = "{valid: one.parquet, train: {path: one.parquet, read: {dtypes: {id: string}}}}"
    Path("job.yaml").write_text(f"inputs: {inputs}\nfit_on: train\nfeatures: [{{columns: id, ops: [categorify]}}]")
    with pytest.raises(ge.DataError, match="its fitted type is string"):
        ge.submit("job.yaml", output="out")
