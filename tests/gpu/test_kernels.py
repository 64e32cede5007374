"""Each CUDA kernel gives the CPU's values. On a card this needs CuPy and numba-cuda, and nothing of RAPIDS."""

import importlib
import math
import os
import random
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest

from gpu_etl.engines import host_engine
from gpu_etl.engines.arrow_types import arrow_type, column_schema
from gpu_etl.engines.base import IdRule
from gpu_etl.engines.cpu import buffers
from gpu_etl.engines.digest import row_seed
from gpu_etl.engines.steps import Cast, Clamp, Fill, Finite, Log, Round, Scale
from gpu_etl.engines.text_layout import Dialect, TextColumn, TextLayout
from gpu_etl.schema import Schema
from tests import reference, stand_in

MODULES = "flat", "fused", "hashes", "lookup", "sums", "text"
CPU = host_engine()


class Kernels(SimpleNamespace):
    def up(self, array):
        valid, dtype = self.cp.asarray(buffers.validity(array).copy()), column_schema("", array.type).dtype
        if dtype != "string":
            return self.flat.Flat(dtype, self.cp.asarray(buffers.values(array).copy()), valid)
        offsets, data = (self.cp.asarray(part.copy()) for part in buffers.text(array))
        return self.flat.Flat(dtype, data, valid, offsets)

    def down(self, flat):
        values, valid = self.cp.asnumpy(flat.values), self.cp.asnumpy(flat.valid) if len(flat.valid) else None
        if flat.is_text:
            return buffers.to_text(self.cp.asnumpy(flat.offsets), values, valid).cast("string")
        return buffers.to_array(values, arrow_type(flat.dtype), valid)


def imported(cp):
    return Kernels(cp=cp, **{name: importlib.import_module(f"gpu_etl.engines.gpu.kernels.{name}") for name in MODULES})


@pytest.fixture(params=["stand_in", pytest.param("card", marks=pytest.mark.gpu)])
def k(request):
    if request.param == "stand_in":
        with stand_in.installed():
            yield imported(stand_in.LIBRARIES["cupy"])
        return
    cp = pytest.importorskip("cupy", reason="no GPU run: CuPy is not installed")
    if not cp.cuda.runtime.driverGetVersion():
        pytest.skip("no GPU run: there is no NVIDIA driver")
    yield imported(cp)


def column(dtype, rows=60):
    rng = random.Random(0)
    draw = {
        "bool": lambda: rng.random() < 0.5,
        "int8": lambda: rng.randrange(-128, 128),
        "int32": lambda: rng.randrange(-3, 20),
        "uint32": lambda: 2**32 - 1 - rng.randrange(20),
        "int64": lambda: rng.choice([-(2**63), 2**63 - 1, 2**53 + 1, rng.randrange(9)]),
        "uint64": lambda: rng.choice([2**64 - 1, 2**63, rng.randrange(9)]),
        "float32": lambda: rng.choice([0.0, -0.0, 2.0**-149, 7.0, rng.random()]),
        "float64": lambda: rng.choice([-0.0, 5e-324, -1e300, 1e16, 3.0, rng.random()]),
        "string": lambda: rng.choice(["", "\0", "é", "12345678", "x" * 21]) + rng.choice(["", "1", "22"]),
    }[dtype]
    return pa.array([None if rng.random() < 0.2 else draw() for _ in range(rows)], dtype)


TYPES = ["bool", "int8", "int32", "uint32", "int64", "uint64", "float32", "float64", "string"]


@pytest.mark.parametrize(
    ("dtype", "steps"),
    [
        ("int32", [Fill(5), Clamp(0, 9), Scale(1.1, 0.7), Round("float32"), Finite("error")]),
        ("int32", [Cast("int8")]),
        ("int32", [Cast("float32"), Cast("int64")]),
        ("int8", [Cast("int32")]),
        ("bool", [Fill(1)]),
        ("uint32", [Cast("int64")]),
        ("int64", [Scale(3, 0.1)]),
        ("uint64", [Clamp(5, 2**63 + 1), Scale(0, 3)]),
        ("float32", [Cast("float64")]),
        ("float32", [Fill(0.1), Clamp(0, 0.5)]),
        ("float64", [Round("float32"), Finite("null")]),
        ("float64", [Scale(0, 1e-10), Finite("count")]),
    ],
)
def test_steps(k, dtype, steps):
    result, counts = k.fused.run_steps(k.up(column(dtype)), steps)
    expected, expected_counts = CPU.apply_steps(column(dtype), dtype, steps)
    assert (k.down(result), counts) == (expected, expected_counts)


def test_a_logarithm_is_within_one_unit_in_the_last_place(k):
    values = [0, 1e-20, 1e-5, 0.3, 1, 1e300, -1, -2]
    result, counts = k.fused.run_steps(k.up(pa.array(values, "float64")), [Log(1), Finite("null")])
    *logs, at_pole, past_pole = k.down(result).to_pylist()
    assert (at_pole, past_pole, counts) == (None, None, [0, 2])
    assert all(abs(log - math.log1p(v)) <= 2 * math.ulp(log) for log, v in zip(logs, values, strict=False))


@pytest.mark.parametrize(
    ("dtype", "step"),
    [("int64", Cast("int32")), ("int64", Cast("float64")), ("float64", Cast("float32")), ("float32", Cast("int64"))],
)
def test_a_fault_is_noticed(k, dtype, step):
    with pytest.raises(k.flat.NeedsHost):
        k.fused.run_steps(k.up(column(dtype)), [step])


@pytest.mark.parametrize("dtype", TYPES[:-1])
def test_sums(k, dtype):
    assert k.sums.exact_sums(k.up(column(dtype))) == CPU.exact_sums(column(dtype), dtype)


@pytest.mark.parametrize("dtype", TYPES)
def test_look_ups_and_buckets(k, dtype):
    values, rule = column(dtype), IdRule(1, 2, 7, "int32")
    counter = CPU.counter(dtype)
    counter.add(values[:9])
    known = CPU.from_arrow(counter.result()[0])
    ids = CPU.sequence(9, len(known))
    probed = k.lookup.SortedTable(k.up(known), k.up(ids)).probe(k.up(values), rule)
    assert k.down(probed) == CPU.build_lookup([(known, ids)], len(ids)).probe(values, rule)

    buckets = k.cp.asnumpy(k.hashes.hash_buckets(k.up(values.drop_null()), 5))
    assert np.argsort(buckets, kind="stable").tolist() == CPU.hash_order(values.drop_null(), 5)[0].to_pylist()


def test_digests_and_shuffles(k):
    frame = {dtype: column(dtype) for dtype in TYPES}
    offsets = np.minimum(np.arange(61) * 3 // 2, 60)
    frame["list"] = pa.ListArray.from_arrays(offsets.astype("int32"), frame["string"])
    schema = Schema(column_schema(name, array.type) for name, array in frame.items())
    rows = k.hashes.RowHashes(60, row_seed(schema))
    for flat in map(k.up, map(frame.get, TYPES)):
        rows.absorb(k.hashes.words(flat), flat.valid)
    rows.absorb(k.hashes.list_words(k.cp.asarray(offsets), k.up(frame["string"])), k.flat.nothing("uint8"))
    assert rows.digest() == CPU.digest(frame, schema)

    words = k.cp.asnumpy(k.hashes.random_words(2**64 - 1, 3, 2**40, 60))
    assert np.argsort(words).tolist() == CPU.random_order(2**64 - 1, 3, 2**40, 60).to_pylist()


def parse(k, text, *dtypes):
    columns = tuple(TextColumn(str(n), n, dtype) for n, dtype in enumerate(dtypes) if dtype)
    layout = TextLayout(Dialect(",", '"', len(dtypes)), columns)
    return k.text.parse_block(text, layout), layout


def test_text(k):
    lines = '-7, ff ,0.3,"a ""b"", é",true,skip\r\n\r\n\n,0x0A,NaN,,0,"x"\n"260.0",,-1e-40\n'
    text = lines.encode() * 20  # past a thread's chunk
    found, layout = parse(k, text, "int16", "hex", "float32", "string", "bool", None)
    expected = CPU.parse_text(text, layout)
    assert {name: k.down(flat) for name, flat in found.columns.items()} == expected.frame
    assert found[1:] == (60, 20, lines.encode().index(b'"260'))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_decimals(k, dtype):
    texts = reference.hard_decimals(dtype, 100)[0]
    converted = k.text.convert_strings(k.up(pa.array([*texts, None, "NA"])), dtype)
    assert k.down(converted).to_pylist() == [*(reference.nearest_float(t, dtype) for t in texts), None, None]


def test_what_the_device_cannot_parse_is_left_to_the_host(k):
    for text in (b'1,"two\nlines"\n', b"1,2,3\n", b'1,"a"b\n'):
        with pytest.raises(k.flat.NeedsHost):
            parse(k, text, "int64", "string")
    hard = b"9007199254740993.00000000000000000001"
    found, _ = parse(k, b"1,x,\xed\xa0\x80,2026-03-02," + hard + b"\n", "int64", "int64", "string", "date", "float64")
    assert list(found.columns) == ["0"]


def test_more_rows_than_threads(k):
    """On a card, each thread then takes several rows."""
    rows = 40 if os.environ.get("NUMBA_ENABLE_CUDASIM") else 600_000
    values = pa.array(np.random.default_rng(0).normal(size=rows))
    assert k.sums.exact_sums(k.up(values)) == CPU.exact_sums(values, "float64")
    assert (
        k.down(k.fused.run_steps(k.up(values), [Scale(0.1, 3)])[0])
        == CPU.apply_steps(values, "float64", [Scale(0.1, 3)])[0]
    )
