import csv
import io
import math
import re
from datetime import UTC, date, datetime

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from gpu_etl.engines.cpu.text import scan_rows
from gpu_etl.engines.text_layout import Dialect, TextColumn, TextFault, TextLayout
from tests import reference

MISFIT = object()


def parse(engine, text, dtype, guessed=False):
    """One field, followed by enough bytes for the fast paths to be tried."""
    layout = TextLayout(Dialect(",", '"', 2), (TextColumn("x", 0, dtype, guessed),))
    parsed = engine.parse_text(f"{text},padding!\n".encode(), layout)
    return MISFIT if parsed.misfits else engine.to_arrow(parsed.frame["x"])[0].as_py()


@pytest.mark.parametrize(
    ("dtype", "text", "declared", "guessed"),
    [
        ("int64", "-9223372036854775808", -(2**63), -(2**63)),
        ("int64", "9223372036854775808", MISFIT, MISFIT),
        ("uint64", "18446744073709551615", 2**64 - 1, 2**64 - 1),
        ("uint64", "18446744073709551616", MISFIT, MISFIT),
        ("uint64", "-1", MISFIT, MISFIT),
        ("int32", "2147483648", MISFIT, MISFIT),
        ("int64", "007", 7, MISFIT),
        ("int64", "260.0", 260, MISFIT),
        ("int64", "1.5", MISFIT, MISFIT),
        ("int64", "1e3", MISFIT, MISFIT),
        ("int64", "-", MISFIT, MISFIT),
        ("int64", " 12 ", 12, 12),
        ("int64", '"12"', 12, 12),
        ("int64", "N/A", None, None),
        ("float64", "0.3", 0.3, 0.3),
        ("float64", "+.5e-3", 0.0005, 0.0005),
        ("float64", "-inf", -math.inf, -math.inf),
        ("float64", "NAN", None, None),
        ("float64", "287130e0", 287130.0, MISFIT),
        ("float64", "9007199254740993", 9007199254740992.0, MISFIT),
        ("float64", "1e", MISFIT, MISFIT),
        ("float64", ".", MISFIT, MISFIT),
        ("float32", "0.1", reference.float32(0.1), reference.float32(0.1)),
        ("float64", "1e999", MISFIT, MISFIT),
        ("float32", "3.5e38", MISFIT, MISFIT),
        ("float64", "1e-99999999999999999999", 0.0, 0.0),
        ("bool", "TRUE", True, True),
        ("bool", "0", False, MISFIT),
        ("hex", "ffffffff", 4294967295, 4294967295),
        ("hex", "FFFFffffFFFFffff", 2**64 - 1, 2**64 - 1),
        ("hex", "1" * 17, MISFIT, MISFIT),
        ("string", "NA", "NA", "NA"),
        ("string", '"a ""b"", c"', 'a "b", c', 'a "b", c'),
        ("string", "", None, None),
    ],
)
def test_a_field_reads_as_documented(engine, dtype, text, declared, guessed):
    assert (parse(engine, text, dtype), parse(engine, text, dtype, guessed=True)) == (declared, guessed)


def test_times_are_iso_and_offsets_go_to_utc(engine):
    assert parse(engine, "9999-12-31 23:59:59.5", "timestamp[us]") == datetime(9999, 12, 31, 23, 59, 59, 500000)
    assert parse(engine, "2026-03-02", "timestamp[us]") == datetime(2026, 3, 2)
    assert parse(engine, "2026-03-02T01:00:00+02:00", "timestamp[s, tz=UTC]") == datetime(2026, 3, 1, 23, tzinfo=UTC)
    assert parse(engine, "2026-03-02", "date") == date(2026, 3, 2)
    assert parse(engine, "02/03/2026", "timestamp[us]") is MISFIT


def test_the_hex_fast_path_knows_every_byte(engine):
    for code in set(range(1, 256)) - set(b',"\n\r '):
        for text in ("1234567" + chr(code), chr(code) + "abcdef0", "ABC" + chr(code) + "def"):
            expected = int(text, 16) if re.fullmatch("[0-9a-fA-F]+", text) else MISFIT
            assert parse(engine, text, "hex") == expected, text


@given(st.floats(allow_nan=False), st.sampled_from(["{!r}", "{:.3f}", "{:.25e}"]))
def test_floats_are_rounded_once(engine, value, form):
    assert parse(engine, form.format(value), "float64") == float(form.format(value))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_hard_decimals_give_the_nearest_float(engine, dtype):
    for texts in reference.hard_decimals(dtype):
        layout = TextLayout(Dialect(",", '"', 1), (TextColumn("x", 0, dtype),))
        column = engine.parse_text("".join(f"{text}\n" for text in texts).encode(), layout).frame["x"]
        assert engine.to_arrow(column).to_pylist() == [reference.nearest_float(text, dtype) for text in texts]


@given(
    st.lists(st.lists(st.text('ab,"\n é', max_size=5), min_size=3, max_size=3), max_size=8),
    st.sampled_from(["\n", "\r\n"]),
)
def test_what_the_csv_module_writes_reads_back(engine, rows, newline):
    text = io.StringIO(newline="")
    csv.writer(text, lineterminator=newline).writerows(rows)
    layout = TextLayout(Dialect(",", '"', 3, True), tuple(TextColumn(str(i), i, "string") for i in range(3)))
    frame = engine.parse_text(text.getvalue().encode(), layout).frame
    assert [engine.to_arrow(c).to_pylist() for c in frame.values()] == [[r[i] or None for r in rows] for i in range(3)]


@given(st.text('1a,"\n\r', max_size=30), st.integers(1, 4))
@example("\r\n1\r\n\n", 1)
def test_counting_rows_agrees_with_parsing_them(engine, text, fields):
    block, dialect = text.encode() + b"\n", Dialect(",", '"', fields)
    try:
        rows = engine.parse_text(block, TextLayout(dialect, (TextColumn("x", 0, "int64"),))).rows
    except TextFault as fault:
        assert 0 <= fault.offset < len(block)
    else:
        assert scan_rows(block, dialect) == (rows, len(block))
