"""The output is the same for any partition size, worker count, memory limit and kind of cluster."""

import csv
import gzip
import io
import math
import random
import tempfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gpu_etl as ge
from gpu_etl import ops
from tests import reference as ref
from tests.shortcuts import written

SCHEMA = pa.schema({"id": "int64", "src": "string", "dst": "string", "n": "int64", "x": "float64"})
WORDS = ["é", "e", "日本語", "\U0001f600", "NA", "007", "a,b", 'say "hi"', "two\nlines", "longer than eight bytes"]
OUTPUT = {"id": "int32", "src": "int64", "dst": "int64", "n": "float32", "x": "float64", "raw": "int64"}
GRAPH = (
    (["id"] >> ops.Categorify(max_size=12, num_buckets=2, dtype="int32"))
    + ([["src", "dst"]] >> ops.Categorify(freq_threshold=3))
    + (["n"] >> ops.FillMissing() >> ops.Clip(min_value=0) >> ops.Normalize(out_dtype="float32"))
    + (["x"] >> ops.Normalize())
    + (["id"] >> ops.Rename(name="raw"))
)


def make_files(seed):
    """Rows of several files, among them an empty one and one of nothing but nulls."""
    rng = random.Random(seed)

    def row():
        values = {
            "id": rng.choice([2**53, -(2**62), 0]) + rng.randrange(6),
            "src": rng.choice(WORDS),
            "dst": rng.choice(WORDS) + rng.choice(["", "ß"]),
            "n": rng.choice([rng.randrange(-3, 9), 2**60 + rng.randrange(9)]),
            "x": rng.choice([math.nan, 1e16, -1e16, rng.random(), 1e-300]),  # a float sum would depend on the order
        }
        return {name: None if rng.random() < 0.2 else value for name, value in values.items()}

    files = [[row() for _ in range(rng.randrange(20, 60))] for _ in range(rng.randint(1, 3))]
    files += [[], [dict.fromkeys(SCHEMA.names)] * rng.randint(1, 20)]
    rng.shuffle(files)
    return files


def store(files, folder, kind, seed):
    for number, rows in enumerate(files):
        path = folder / f"day_{number * 4}"
        if kind == "parquet":
            pq.write_table(pa.Table.from_pylist(rows, SCHEMA), path, row_group_size=1 + seed % 25)
            continue
        text = io.StringIO(newline="")
        if rows:
            csv.writer(text, delimiter="\t" if seed % 2 else ",").writerows([SCHEMA.names, *(r.values() for r in rows)])
        path.write_bytes((gzip.compress if kind == "gzip" else bytes)(text.getvalue().encode()))


def expected_rows(files):
    c = {name: ref.nan_to_null([row[name] for rows in files for row in rows]) for name in SCHEMA.names}
    clipped = [max(value, 0) for value in ref.fill(c["n"])]
    columns = {
        "id": ref.categorify(c["id"], c["id"], max_size=12, num_buckets=2),
        "src": ref.categorify(c["src"] + c["dst"], c["src"], freq_threshold=3),
        "dst": ref.categorify(c["src"] + c["dst"], c["dst"], freq_threshold=3),
        "n": list(map(ref.float32, ref.normalize(clipped, clipped))),
        "x": ref.normalize(c["x"], c["x"]),
        "raw": c["id"],
    }
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def check(seed, kind, part_size, output_files):
    files = make_files(seed)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        store(files, folder, kind, seed)
        dataset = ge.Dataset(folder / "day_*", part_size=part_size, keep_empty_rows=True)
        manifest = ge.Workflow(GRAPH).fit_transform(dataset).to_parquet(folder / "out", output_files=output_files)
        expected = expected_rows(files)
        assert written(folder / "out").to_pylist() == expected
        assert (manifest["fingerprint"], manifest["order_digest"]) == ref.digests(OUTPUT, expected)


CASES = {
    "seed": st.integers(0, 10**6),
    "kind": st.sampled_from(["parquet", "text", "gzip"]),
    "part_size": st.integers(20, 400) | st.integers(400, 10_000),
    "output_files": st.none() | st.integers(1, 9),
}


def check_on_threads(engine, examples):
    """Check so many cases. Under a 10 kB limit, counters flush after every partition and every block goes to disk."""

    @settings(max_examples=examples)
    @given(workers=st.integers(1, 5), memory_limit=st.sampled_from([None, "10kB"]), **CASES)
    def holds(workers, memory_limit, seed, kind, part_size, output_files):
        with ge.cluster(engine=engine, workers=workers, memory_limit=memory_limit, processes=False):
            check(seed, kind, part_size, output_files)

    holds()


@pytest.mark.twin_on_rapids
def test_on_threads(engine):
    check_on_threads(engine.name, 8)


@pytest.mark.slow
def test_many_cases_on_threads():
    check_on_threads("cpu", 30)


@pytest.fixture
def two_processes(scheduler):
    with ge.cluster(scheduler=scheduler):
        yield


@pytest.mark.slow
@settings(max_examples=20)
@given(**CASES)
def test_on_two_processes(two_processes, seed, kind, part_size, output_files):
    check(seed, kind, part_size, output_files)
