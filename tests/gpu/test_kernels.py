"""Each CUDA kernel gives the CPU's values. `make test-rapids` runs this file in numba's simulator too."""

import importlib
import math
import os

import pyarrow as pa
import pytest

from gpu_etl.engines import gpu_engine, host_engine
from gpu_etl.engines.gpu.trial import verdict_here
from gpu_etl.engines.steps import Finite, Log
from gpu_etl.engines.text_layout import Dialect, TextColumn, TextLayout
from gpu_etl.tools.selftest import kernels
from tests import reference, stand_in
from tests.conftest import GPU

STAND_IN_ROWS = 20 if os.environ.get("NUMBA_ENABLE_CUDASIM") else 300
CHECKS = [check.name for check in kernels.checks(STAND_IN_ROWS)]


@pytest.fixture(params=["stand_in", GPU])
def rows(request):
    """Runs the test on the stand-in and on a card, and gives enough rows to make each of their threads loop."""
    if request.param == "stand_in":
        with stand_in.installed():
            yield STAND_IN_ROWS
    elif problem := verdict_here().problem:
        pytest.skip(f"no GPU run: {problem.reason}")
    else:
        yield kernels.ROWS


@pytest.fixture
def text(rows):
    """The module that launches the text kernels."""
    return importlib.import_module("gpu_etl.engines.gpu.kernels.text")


@pytest.mark.parametrize("name", CHECKS)
def test_a_primitive_gives_the_cpus_values(rows, name):
    [check] = [check for check in kernels.checks(rows) if check.name == name]
    assert check.function() is None  # it raises at a difference


def test_a_logarithm_is_within_one_unit_in_the_last_place(rows):
    values = [0, 1e-20, 1e-5, 0.3, 1, 1e300, -1, -2]
    column = gpu_engine().from_arrow(pa.array(values, "float64"))
    result, counts = gpu_engine().apply_steps(column, "float64", [Log(1), Finite("null")])
    *logs, at_pole, past_pole = result.to_arrow().to_pylist()
    assert (at_pole, past_pole, counts) == (None, None, [0, 2])
    assert all(abs(log - math.log1p(v)) <= 2 * math.ulp(log) for log, v in zip(logs, values, strict=False))


def layout_of(*dtypes):
    columns = tuple(TextColumn(str(n), n, dtype) for n, dtype in enumerate(dtypes) if dtype)
    return TextLayout(Dialect(",", '"', len(dtypes)), columns)


def test_text(text):
    lines = '-7, ff ,0.3,"a ""b"", é",true,skip\r\n\r\n\n,0x0A,NaN,,0,"x"\n"260.0",,-1e-40\n'.encode()
    block = lines * 20  # past a thread's chunk
    layout = layout_of("int16", "hex", "float32", "string", "bool", None)
    found = text.parse_block(block, layout)
    expected = host_engine().parse_text(block, layout)
    assert {name: column.to_arrow() for name, column in found.columns.items()} == expected.frame
    assert (found.rows, found.short_rows, found.first_short_offset) == (60, 20, lines.index(b'"260'))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_decimals(text, dtype):
    texts = reference.hard_decimals(dtype, 100)[0]
    converted = text.convert_strings(gpu_engine().from_arrow(pa.array([*texts, None, "NA"])), dtype)
    assert converted.to_arrow().to_pylist() == [*(reference.nearest_float(t, dtype) for t in texts), None, None]


def test_what_the_device_cannot_parse_is_left_to_the_host(text):
    for block in (b'1,"two\nlines"\n', b"1,2,3\n", b'1,"a"b\n'):
        with pytest.raises(text.NeedsHost):
            text.parse_block(block, layout_of("int64", "string"))
    hard = b"9007199254740993.00000000000000000001"
    block = b"1,x,\xed\xa0\x80,2026-03-02," + hard + b"\n"
    found = text.parse_block(block, layout_of("int64", "int64", "string", "date", "float64"))
    assert list(found.columns) == ["0"]
