import csv
import io
import math
import random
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
    """One field: in the first row, and again where the fast path takes it."""
    layout, found = TextLayout(Dialect(",", '"', 2), (TextColumn("x", 0, dtype, guessed),)), []
    for rows in (0, 1) if engine.name == "cpu" else (0,):
        padding = f",{'padding!' * 9}\n" * rows
        parsed = engine.parse_text(f"{padding}{text},padding!\n{padding}".encode(), layout)
        found.append(MISFIT if parsed.parse_errors else engine.to_arrow(parsed.frame["x"])[rows].as_py())
    assert found[0] == found[-1]
    return found[0]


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


@pytest.mark.twin_on_rapids
def test_the_hex_fast_path_knows_every_byte(engine):
    for code in set(range(1, 256)) - set(b',"\n\r '):
        for text in ("1234567" + chr(code), chr(code) + "abcdef0", "ABC" + chr(code) + "def"):
            expected = int(text, 16) if re.fullmatch("[0-9a-fA-F]+", text) else MISFIT
            assert parse(engine, text, "hex") == expected, text


@pytest.mark.twin_on_rapids
def test_the_integer_fast_path_knows_every_byte_and_length(engine):
    for code in set(range(1, 256)) - set(b',"\n\r .+'):
        for text in ("12" + chr(code) + "4", "1" + chr(code) + "3456789012"):
            assert parse(engine, text, "int64") == (int(text) if re.fullmatch("[0-9]+", text) else MISFIT), text
    for length in range(1, 20):
        for number in (10**length - 1, -(10 ** (length - 1)), int("1234567890123456789"[:length])):
            for dtype, bits in (("int8", 7), ("int32", 31), ("int64", 63)):
                assert parse(engine, str(number), dtype) == (number if -(2**bits) <= number < 2**bits else MISFIT)


@pytest.mark.parametrize("width", [1, 3, 70])
@pytest.mark.parametrize("odd_share", [0, 0.02])
def test_long_runs_of_plain_rows_among_odd_ones(engine, width, odd_share):
    rng, kinds = random.Random(width), [("int64", "hex", "string")[n % 3] for n in range(width)]
    draw = {
        "int64": lambda: (value := rng.randrange(-(limit := 10 ** rng.randrange(19)), limit), str(value)),
        "hex": lambda: (value := rng.getrandbits(rng.choice([32, 32, 32, 64])), f"{value:08x}"),
        "string": lambda: (value := "é" * rng.randrange(1, 9), value),
    }
    rows, lines = [], []
    for _ in range((3000 if engine.name == "cpu" else 200) // width + 9):
        values, texts = map(list, zip(*((None, "") if rng.random() < 0.2 else draw[k]() for k in kinds), strict=True))
        oddity = rng.choice(["quote", "short", "blank"]) if rng.random() < odd_share and width > 1 else None
        if oddity == "quote":
            values[2], texts[2] = "a,\nb", '"a,\nb"'
        if oddity == "short":
            values, texts = [5, *[None] * (width - 1)], ["5"]
        rows.append(values)
        lines.append("  \n" * (oddity == "blank") + ",".join(texts) + rng.choice(["\n", "\r\n"]))
    columns = tuple(TextColumn(str(n), n, kind) for n, kind in enumerate(kinds) if n != 4)
    frame = engine.parse_text("".join(lines).encode(), TextLayout(Dialect(",", '"', width, True), columns)).frame
    for column in columns:
        assert engine.to_arrow(frame[column.name]).to_pylist() == [row[column.field] for row in rows]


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
