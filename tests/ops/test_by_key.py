import logging
import random
import statistics
from collections import defaultdict
from fractions import Fraction

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gpu_etl as ge
from gpu_etl import ops
from gpu_etl.engines.cpu import summing
from tests.ops.cases import target_encoding
from tests.reference import float32

TABLE = pa.table({"k": [n % 4 for n in range(40)], "y": [n * n % 7 % 2 for n in range(40)]})
ROWS = TABLE.to_pylist()
OUT_OF_FOLD, FULL = (target_encoding(["k"], folds)(ROWS, ROWS) for folds in (3, 1))


@pytest.fixture
def workflow(here):
    for day in range(2):
        pq.write_table(TABLE[20 * day :][:20], f"day_{day}.parquet")
    ge.Workflow(["k"] >> ops.TargetEncoding("y", p_smooth=2)).fit(ge.Dataset("day_*")).save("saved")
    return ge.Workflow.load("saved")


def encoded(workflow, data, **options):
    return workflow.transform(ge.Dataset(data, part_size=100), **options).to_arrow().to_pylist()


def test_the_fitted_rows_are_known_by_content(workflow, caplog):
    TABLE.to_pandas().to_csv("copy.csv", index=False)
    with caplog.at_level(logging.INFO, "gpu_etl"):
        assert encoded(workflow, "copy.csv") == encoded(workflow, TABLE) == OUT_OF_FOLD != FULL
    assert "TargetEncoding encodes data out of fold." in caplog.messages
    assert encoded(workflow, ["day_1.parquet", "day_0.parquet"]) == OUT_OF_FOLD[20:] + OUT_OF_FOLD[:20]


def test_other_rows_at_the_same_path_get_the_full_statistics(workflow, caplog):
    pq.write_table(pa.table({"k": TABLE["k"][20:], "y": [1] * 20}), "day_1.parquet")
    assert encoded(workflow, "day_*") == OUT_OF_FOLD[:20] + FULL[20:]
    with caplog.at_level(logging.INFO, "gpu_etl"):
        assert encoded(workflow, "day_1.parquet") == FULL[20:]
    assert "with the full statistics" in caplog.text
    assert encoded(workflow, TABLE.select(["k"])) == FULL


def test_the_choice_can_be_overridden(workflow):
    assert encoded(workflow, TABLE, out_of_fold=False) == FULL
    assert encoded(workflow, TABLE.select(["k"]), out_of_fold=True) == OUT_OF_FOLD
    own = ge.Workflow(["k"] >> ops.TargetEncoding("y", p_smooth=2, out_of_fold=False)).fit(TABLE)
    assert (encoded(own, TABLE), encoded(own, TABLE, out_of_fold=True)) == (FULL, OUT_OF_FOLD)


def test_the_fitted_rows_in_another_order_never_see_their_own_target(workflow):
    assert encoded(workflow, TABLE[::-1]) == target_encoding(["k"], 3)(ROWS[::-1], ROWS[::-1])
    with pytest.raises(ge.DataError, match="in another order"):
        encoded(workflow, TABLE[:20][::-1])


def test_the_target_may_be_a_node_and_the_result_may_be_fitted_on(tmp_path):
    target = ["y"] >> ops.Expression("1 - y") >> ops.Rename(name="miss")
    encoding = ["k"] >> ops.TargetEncoding(target, 0.5, 2, None, 0, "te", "float64", drop_folds=False)
    ge.Workflow(encoding + (encoding["te"] >> ops.NormalizeMinMax() >> ops.Rename(name="scaled"))).fit(
        table := pa.table({"k": [1, 1, 1, 2], "y": [0, 1, 1, 1]})
    ).save(tmp_path)
    assert ge.Workflow.load(tmp_path).transform(table).to_pydict() == {
        "te": [0, 0.5, 0, 0.5],
        "__fold__": [0, 1, 0, 1],
        "scaled": [0, 1, 0, 1],
    }


@settings(max_examples=25)
@given(
    st.lists(st.floats(-1e15, 1e15), min_size=2, max_size=12)
    | st.lists(st.integers(1700000000, 1700000009) | st.integers(-(2**58), 2**58), min_size=2, max_size=12)
)
def test_sums_by_key_are_exact(values):
    graph = ["k"] >> ops.JoinGroupby(["v"], ["sum", "std", "min"])
    data = ge.Dataset(pa.table({"k": [0] * len(values), "v": values}), part_size=48)
    total, spread, lowest = ge.Workflow(graph).fit(data).transform_row({"k": 0}).values()
    assert (total, lowest) == (type(values[0])(sum(map(Fraction, values))), min(values))
    assert spread == pytest.approx(float32(statistics.stdev(values)), 2e-7, 1e-44)


KEYS = {
    "int": lambda n: pa.array([None if k == 1 else k * 10**12 for k in n]),
    "small": lambda n: pa.array([None if k == 1 else k for k in n], "int32"),
    "float": lambda n: pa.array([None if k == 1 else k / 4 for k in n]),
    "bool": lambda n: pa.array([None if k == 1 else k % 2 == 1 for k in n]),
    "text": lambda n: pa.array([None if k == 1 else "key" * k for k in n]),
}


@pytest.mark.parametrize("kind", KEYS)
@pytest.mark.parametrize("cells", [24, 1 << 20])
def test_sums_by_key_as_keys_keep_coming_and_totals_are_drained(monkeypatch, kind, cells):
    for name, value in {"MOST_CELLS": cells, "STEP_ROWS": 16, "COMBINE_ROWS": 50}.items():
        monkeypatch.setattr(summing, name, value)
    rng = random.Random(0)
    keys = KEYS[kind]([rng.randrange(2 + row // 8) for row in range(600)])
    rare = [1e-30, -3e14, 0.0, None]
    values = [rng.choice(rare) if rng.random() < 0.1 else rng.uniform(-9, 9) for _ in keys]
    table, groups = pa.table({"k": keys, "v": values}), defaultdict(list)
    for key, value in zip(keys.to_pylist(), values, strict=True):
        groups[key].append(value)

    def figures(group):
        own = [value for value in group if value is not None]
        return [len(group), *([float(sum(map(Fraction, own))), min(own), max(own)] if own else [None] * 3)]

    found = ge.Workflow(["k"] >> ops.JoinGroupby(["v"], ["count", "sum", "min", "max"])).fit_transform(table)
    assert [list(row.values()) for row in found.to_pylist()] == [figures(groups[key]) for key in keys.to_pylist()]
    rows = (table := pa.table({"k": keys, "y": [rng.randrange(2) for _ in keys]})).to_pylist()
    found = ge.Workflow(["k"] >> ops.TargetEncoding("y", p_smooth=2)).fit_transform(table)
    assert found.to_pylist() == target_encoding(["k"], 3)(rows, rows)
