import random
from collections import Counter

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpu_etl.engines import host_engine
from gpu_etl.engines.base import IdRule
from tests import reference

KEYS = {
    "int64": lambda r: r.choice([0, -1, 2**63 - 1, -(2**63), r.randrange(60_000) << 32]),
    "uint64": lambda r: 2**64 - 1 - r.randrange(60_000),
    "int16": lambda r: r.randrange(-(2**15), 2**15),
    "string": lambda r: r.choice(["", "\0", "é", "12345678", "x" * 40]) + r.choice(["", str(r.randrange(30_000))]),
}


@pytest.mark.parametrize("dtype", KEYS)
def test_counts_and_look_ups_survive_growth(engine, dtype):
    rng = random.Random(0)
    values = [None if rng.random() < 0.1 else KEYS[dtype](rng) for _ in range(90_000)]
    column, counter = engine.from_arrow(pa.array(values, dtype)), engine.counter(dtype)
    for start in range(0, 60_000, 19_999):
        counter.add(column[start : min(start + 19_999, 60_000)])
    keys, counts = counter.result()
    found = dict(zip(engine.to_arrow(keys).to_pylist(), engine.to_arrow(counts).to_pylist(), strict=True))
    assert found == Counter(value for value in values[:60_000] if value is not None)

    ids = {key: 9 + n for n, key in enumerate(found)}
    numbers = engine.sequence(9, len(keys))
    batches = [(keys[:7], numbers[:7]), (keys[7:], numbers[7:])]
    probed = engine.build_lookup(batches, len(keys)).probe(column, IdRule(1, 2, 7, "int32"))
    expected = [1 if v is None else ids.get(v, 2 + reference.murmur(v) % 7) for v in values]
    assert engine.to_arrow(probed).to_pylist() == expected


def test_buckets_use_the_hash_that_cudf_documents(engine):
    nothing = engine.from_arrow(pa.array([], "int32"))
    table = engine.build_lookup([(nothing, engine.sequence(0, 0))], 0)
    hashes = table.probe(engine.from_arrow(pa.array([10, 120, 30], "int32")), IdRule(0, 0, 2**32, "int64"))
    assert engine.to_arrow(hashes).to_pylist() == [4004982076, 2063150778, 699010651]


@given(
    st.sampled_from(
        [
            ("int64", st.integers(-(2**63), 2**63 - 1)),
            ("uint64", st.integers(0, 2**64 - 1)),
            ("float64", st.floats(allow_nan=False)),
            ("string", st.text("a\0é", max_size=4)),
            ("string", st.text(max_size=12)),
        ]
    ).flatmap(lambda kind: st.tuples(st.just(kind[0]), st.lists(st.tuples(st.integers(0, 3), kind[1]))))
)
def test_sorting_is_stable_and_goes_by_utf8_bytes(engine, case):
    dtype, rows = case
    columns = [engine.from_arrow(pa.array([row[i] for row in rows], t)) for i, t in enumerate(["int64", dtype])]
    keys = [(-count, value.encode() if dtype == "string" else value) for count, value in rows]
    order = engine.to_arrow(engine.sort_order(columns, [True, False])).to_pylist()
    assert order == sorted(range(len(rows)), key=keys.__getitem__)


def counted(engine, counter):
    return dict(zip(*(engine.to_arrow(column).to_pylist() for column in counter.result()), strict=True))


@pytest.mark.parametrize(
    ("dtype", "centre"), [("int32", 0), ("int32", 2**31 - 1), ("uint32", 2**32 - 1), ("int64", 0), ("uint64", 2**63)]
)
def test_keys_that_begin_close_together_and_then_spread(engine, dtype, centre):
    """On the CPU the table is direct, then hashed, and then has wider slots."""
    rng, limits, counter, seen = random.Random(1), np.iinfo(dtype), engine.counter(dtype), Counter()

    def near(reach):
        return [min(max(centre + rng.randint(-reach, reach), limits.min), limits.max) for _ in range(700)]

    for reach in (0, 3, 100, 5000, 2**30, 2**33, 2**64):
        seen.update(values := near(reach))
        counter.add(engine.from_arrow(pa.array([None, *values], dtype)))
        assert counted(engine, counter) == seen
        keys = engine.from_arrow(pa.array(list(seen), dtype))
        table = engine.build_lookup([(keys, engine.sequence(3, len(seen)))], len(seen))
        # Among these are strangers that have a known key's lowest bits.
        asked = [*values, *near(2**64), *(v ^ 1 << bit for v in values[:9] for bit in range(limits.bits - 1))]
        found = table.probe(engine.from_arrow(pa.array(asked, dtype)), IdRule(1, 2, 1, "int64"))
        ids = {key: 3 + n for n, key in enumerate(seen)}
        assert engine.to_arrow(found).to_pylist() == [ids.get(value, 2) for value in asked]


def test_a_count_may_outgrow_32_bits(engine):
    counter, keys = engine.counter("int32"), engine.from_arrow(pa.array([7, 9], "int32"))
    counter.add(keys, engine.from_arrow(pa.array([2**31 - 4, 1])))
    for _ in range(5):
        counter.add(keys)
    assert counted(engine, counter) == {7: 2**31 + 1, 9: 6}


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize(
    ("dtype", "lowest"), [("int64", -40), ("int64", -(2**63)), ("uint64", 2**63 - 40), ("uint64", 2**64 - 90)]
)
def test_sorting_a_small_range_at_any_place(engine, dtype, lowest, reverse):
    rng = random.Random(2)
    rows = [(lowest + rng.randrange(90), lowest + rng.randrange(3)) for _ in range(500)]
    columns = [engine.from_arrow(pa.array(column, dtype)) for column in zip(*rows, strict=True)]
    order = engine.to_arrow(engine.sort_order(columns, [reverse, reverse])).to_pylist()
    assert order == sorted(range(500), key=rows.__getitem__, reverse=reverse)


SPREADS = {
    "even": lambda rng, rows: rng.integers(-(2**63), 2**63, rows),
    "skewed": lambda rng, rows: rng.zipf(1.1, rows),
    "few and far apart": lambda rng, rows: rng.choice([-(2**63), -5, 2**40, 2**63 - 1], rows),
    "in clumps": lambda rng, rows: (rng.integers(0, 1 + rows // 33, rows) << 30) + rng.integers(0, 4000, rows),
    "powers of two": lambda rng, rows: 1 << rng.integers(0, 63, rows),
    "falling": lambda rng, rows: np.arange(rows)[::-1] * 1001,
}


@pytest.mark.parametrize("spread", SPREADS)
@pytest.mark.parametrize("rows", [0, 1, 2, 32, 33, 2047, 70_000])
@pytest.mark.parametrize("is_zen", [False, True])
def test_sorting_agrees_with_numpy_however_the_keys_are_spread(monkeypatch, is_zen, spread, rows):
    monkeypatch.setattr("gpu_etl.engines.cpu.sorting.IS_ZEN", is_zen)
    rng = np.random.default_rng(rows)
    first, second = (SPREADS[spread](rng, rows) for _ in range(2))
    order = host_engine().sort_order([pa.array(first), pa.array(second)], [False, True])
    assert np.array_equal(order, np.lexsort([~second, first]))
