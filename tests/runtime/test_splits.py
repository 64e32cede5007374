"""Splits and the full shuffle: the same rows in the same order, however the work is cut."""

import json
import random
from bisect import insort
from collections import Counter, defaultdict
from datetime import datetime

import dask.dataframe as dd
import numpy as np
import pyarrow as pa
import pyarrow.csv as csv
import pyarrow.parquet as pq
import pytest

import gpu_etl as ge
from gpu_etl import ops
from tests import reference as ref
from tests.shortcuts import parts, written

pytestmark = pytest.mark.usefixtures("here")

RNG = random.Random(0)
ROWS = [
    {
        "n": n,
        "user": RNG.choice([None, f"u{int(200 ** RNG.random())}"] if n % 50 == 0 else [f"u{int(200 ** RNG.random())}"]),
        "ts": RNG.randrange(40),
    }
    for n in range(1500)
]
SHAPES = [("parquet", "1MB", None), ("text", 900, "30kB"), ("parquet", 2000, "30kB")]


@pytest.fixture(params=SHAPES, ids=lambda shape: f"{shape[0]}-{shape[1]}")
def dataset(request, engine):
    """Two files, of 1,000 rows and 500."""
    kind, part_size, memory = request.param
    for number, rows in enumerate([ROWS[:1000], ROWS[1000:]]):
        table = pa.Table.from_pylist(rows)
        pq.write_table(table, f"day_{number}", row_group_size=400) if kind == "parquet" else csv.write_csv(
            table, f"day_{number}"
        )
    with ge.cluster(engine=engine.name, workers=1 if memory else 2, memory_limit=memory, processes=False):
        yield ge.Dataset("day_*", part_size=part_size)


def numbers(split):
    return {name: part.to_arrow()["n"].to_pylist() for name, part in split.items()}


def grouped(part_of, names):
    return {name: [row["n"] for row in ROWS if part_of(row) == name] for name in names}


def row_hash(seed, n):
    return ref.absorb(ref.absorb(ref.absorb(0, seed), n // 1000), n % 1000)


def test_by_fraction(dataset):
    def part_of(row):
        share = row_hash(7 ^ 0x73706C6974, row["n"]) / 2**64
        return "train" if share < 0.7 else "valid" if share < 0.9 else "test"

    found = numbers(dataset.split({"train": 0.7, "valid": 0.2, "test": 0.1}, seed=7))
    assert found == grouped(part_of, found)
    assert [len(rows) for rows in found.values()] == pytest.approx([1050, 300, 150], abs=50)


def test_by_key(dataset):
    found = numbers(dataset.split({"train": 0.5, "test": 0.5}, key="ts", seed=1))
    assert found == grouped(
        lambda row: ["train", "test"][ref.absorb(1 ^ 0x73706C6974, ref.word_of(str(row["ts"]))) >> 63], found
    )


def test_a_key_keeps_its_part_whatever_its_type():
    keys = list(range(-50, 50))
    tables = [pa.table({"n": keys, "k": spelt}) for spelt in (keys, list(map(float, keys)), list(map(str, keys)))]
    first, *others = (numbers(ge.Dataset(table).split({"a": 0.5, "b": 0.5}, key="k")) for table in tables)
    assert others == [first, first]


@pytest.mark.parametrize("key", ["n", None])
def test_a_part_of_a_part_has_its_own_fractions(key):
    train = ge.Dataset(pa.table({"n": range(10_000)})).split({"train": 0.9, "test": 0.1}, key=key)["train"]
    assert train.split({"train": 0.85, "valid": 0.15}, key=key)["valid"].num_rows == pytest.approx(1350, abs=120)


def test_a_part_of_a_part_has_its_own_fractions_after_a_step():
    train = ge.Dataset(pa.table({"n": range(10_000)})).split({"train": 0.9, "test": 0.1}, key="n")["train"]
    valid = train.filter("n >= 0").split({"train": 0.85, "valid": 0.15}, key="n")["valid"]
    assert valid.num_rows == pytest.approx(10_000 * 0.9 * 0.15, abs=120)


def test_a_boundary_among_large_integers():
    found = ge.Dataset(pa.table({"n": [1, 2, 2**60 + 1]})).split(
        column="n", boundaries={"a": 1.5, "b": np.int64(2**60 + 1)}
    )
    assert numbers(found) == {"train": [1], "a": [2], "b": [2**60 + 1]}


@pytest.mark.twin_on_rapids
def test_by_boundary(dataset):
    found = numbers(dataset.split(column="ts", boundaries={"valid": 30, "test": 35.5}))
    assert found == grouped(lambda row: "train" if row["ts"] < 30 else "valid" if row["ts"] < 36 else "test", found)


@pytest.mark.twin_on_rapids
@pytest.mark.parametrize("column", ["ts", None])
def test_by_each_keys_last_rows(dataset, column):
    histories = defaultdict(list)
    for row in ROWS:
        insort(histories[row["user"]], (row[column or "n"], row["n"]))

    def part_of(row):
        history = histories[row["user"]]
        if row["user"] is None or len(history) <= 3:
            return "train"
        return {0: "test", 1: "valid", 2: "valid"}.get(history[::-1].index((row[column or "n"], row["n"])), "train")

    found = numbers(dataset.split(key="user", column=column, last={"valid": 2, "test": 1}))
    assert found == grouped(part_of, found)


@pytest.mark.twin_on_rapids
@pytest.mark.parametrize("files", [None, 7])
def test_the_full_shuffle(dataset, files):
    dataset.to_parquet("out", ge.Shuffle.FULL, seed=3, output_files=files)
    assert written("out").to_pylist() == sorted(ROWS, key=lambda row: row_hash(3, row["n"]))
    assert [len(part) for part in parts("out")] == ([215] * 2 + [214] * 5 if files else [1500])


def test_the_full_shuffle_is_uniform():
    ge.Dataset(pa.table({"n": range(100_000)}), part_size=80_000).to_parquet("out", "full")
    cells = Counter((place // 10_000, n // 10_000) for place, n in enumerate(written("out")["n"].to_pylist()))
    assert 45 < sum((count - 1000) ** 2 / 1000 for count in cells.values()) < 130  # chi-squared, 81 degrees of freedom


def test_lists_no_rows_and_dask_frames_are_shuffled_too():
    table = pa.table({"n": range(9), "l": [[str(n)] * (n % 3) if n else None for n in range(9)]})
    ge.Dataset(table, part_size=40).to_parquet("out", "full")
    assert written("out").sort_by("n").to_pylist() == table.to_pylist()
    assert ge.Dataset(table[:0]).to_parquet("none", "full")["rows"] == 0
    split = ge.Dataset(dd.from_pandas(table.select(["n"]).to_pandas(), 3)).split(column="n", boundaries={"test": 5})
    split["test"].to_parquet("test", "full")
    assert (sorted(written("test")["n"].to_pylist()), split["test"].head(2)["n"].tolist()) == ([5, 6, 7, 8], [5, 6])


def test_a_job_fits_on_the_training_part_alone(cli, here, scheduler):
    csv.write_csv(pa.Table.from_pylist(ROWS), "data")
    (here / "job.yaml").write_text(
        "inputs: {all: data}\nread: {part_size: 3000}\nsplit: {column: n, boundaries: {valid: 1000}}\n"
        "features: [{columns: [user], ops: [categorify]}, {columns: [ts], ops: [normalize]}]\noutput: out"
    )
    assert "Write train, valid to out" in cli("submit", "job.yaml", "--dry-run").stdout
    summary = json.loads(cli("submit", "job.yaml", "--json", "--scheduler", scheduler).stdout)
    users, times = [row["user"] for row in ROWS], [row["ts"] for row in ROWS]
    expected = {"user": ref.categorify(users[:1000], users[1000:]), "ts": ref.normalize(times[:1000], times[1000:])}
    assert (written("out/valid").to_pydict(), summary["outputs"]["train"]["rows"]) == (expected, 1000)
    (here / "job.yaml").write_text((here / "job.yaml").read_text().replace("1000}", "900}"))
    assert "different job" in cli("submit", "job.yaml").stderr


@pytest.mark.parametrize("boundary", ["2026-03-02", "2026-03-02T01:00+01:00", datetime(2026, 3, 2)])
@pytest.mark.parametrize("zone", [None, "UTC"])
def test_a_time_is_a_boundary(boundary, zone):
    times = pa.array([datetime(2026, 3, 1, 23, 59), datetime(2026, 3, 2)], pa.timestamp("us", zone))
    assert numbers(
        ge.Dataset(pa.table({"n": [0, 1], "t": times})).split(column="t", boundaries={"test": boundary})
    ) == {
        "train": [0],
        "test": [1],
    }


def test_errors_name_the_row_in_its_file(here):
    (here / "data").write_text("n,t\n1,1\n2,5\n0,5\n3,\n")
    with pytest.raises(ge.DataError, match=r"t is null \(data, row 4, line 5\), so the split"):
        numbers(ge.Dataset("data").split(column="t", boundaries={"test": 5}))
    (here / "data").write_text("n,t\n1,1\n2,5\n0,5\n")
    with pytest.raises(ge.DataError, match=r"holds 0 \(data, row 3, line 4\)"):
        ge.Workflow(["n"] >> ops.LogOp(offset=0)).transform(
            ge.Dataset("data").split(column="t", boundaries={"test": 5})["test"]
        ).to_arrow()
    with pytest.warns(ge.GpuEtlWarning, match="no rows for test"):
        numbers(ge.Dataset("data").split(column="t", boundaries={"test": 9}))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "exactly one of"),
        ({"fractions": {"a": 0.5, "b": 0.6}}, "add up to 1.1"),
        ({"last": {"test": 1}}, "needs `key`"),
        ({"last": {"train": 1}, "key": "user"}, "the rest of the rows"),
        ({"fractions": {"a": 1}, "key": "usr"}, "Did you mean 'user'"),
        ({"boundaries": {"a": 2, "b": 1}, "column": "ts"}, "after the one before"),
        ({"boundaries": {"a": "2026-03-02"}, "column": "ts"}, "cannot be compared"),
        ({"boundaries": {"a": None}, "column": "user"}, "cannot be compared"),
    ],
)
def test_a_wrong_split_is_refused(options, message):
    with pytest.raises(ge.WorkflowError, match=message):
        ge.Dataset(pa.Table.from_pylist(ROWS)).split(**options)
