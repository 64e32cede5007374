import datetime as dt
import operator

import numpy as np
import pyarrow as pa
import pytest

import gpu_etl as ge
from gpu_etl import ops

DAY = dt.datetime(2026, 3, 1)
TABLE = pa.table(
    {
        "a": [7, -7, None],
        "b": [2, 0, 3],
        "f": pa.array([0.1, 2.5, None], "float32"),
        "id": pa.array([2**64 - 1, 5, None], "uint64"),
        "user id": ["Oslo", "", None],
        "ts": pa.array([DAY, DAY + dt.timedelta(seconds=90.5), None]),
        "made": pa.array([DAY] * 3, pa.timestamp("s")),
        "l": [[1, 2], [], None],
    }
)


def computed(text, **options):
    return ge.Workflow(["a"] >> ops.Expression(text, **options)).transform(TABLE)[0].to_pylist()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a + b * 2 - -1", [12, -6, None]),
        ("a / 2", [3.5, -3.5, None]),
        ("a // 2 * 10 + a % 4", [33, -39, None]),
        ("-a ** 2", [-49, -49, None]),
        ("a / b if b != 0 else 0", [3.5, 0, None]),
        ("b != 0 and a // b > 1", [True, False, None]),
        ("(a > 0) | (b == 3)", [True, False, True]),
        ("not a > 0", [False, True, None]),
        ("-7 < a <= 7", [True, False, None]),
        ("a in [7, 8]", [True, False, None]),
        ("a not in (7,)", [False, True, None]),
        ("a is None", [False, False, True]),
        ("f == 0.1", [True, False, None]),
        ("id == 18446744073709551615", [True, False, None]),
        ("id > a", [True, True, None]),
        ("id % 10", [5, 5, None]),
        ("lower(`user id`) + '`!`'", ["oslo`!`", "`!`", None]),
        ("startswith(`user id`, 'Os')", [True, False, None]),
        ("len(l) + len(`user id`)", [6, 0, None]),
        ("ts - made", [0, 90.5, None]),
        ("ts > '2026-03-01 00:01'", [False, True, None]),
        ("coalesce(a, f, -1)", [7, -7, -1]),
        ("max(abs(a), b * 4)", [8, 7, None]),
        ("round(f) + sqrt(b * b)", [2, 2, None]),
        ("None if a < 0 else a", [7, None, None]),
        ("id if id < 10 else -1", [-1, 5, -1]),
        ("coalesce(a, 6 / b)", [7, -7, 2]),
        ("id if a < 0 else 0.5", [0.5, 5, 0.5]),
        ("coalesce(id * 1.0, 0.5)", [2.0**64, 5, 0.5]),
        ("coalesce(b, id)", [2, 0, 3]),
        ("0 < b < 6 / b", [True, False, False]),
    ],
)
def test_the_language(engine, text, expected):
    assert computed(text) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("__import__('os').getcwd()", "no function"),
        ("a.real", "needs a column 'a.real'"),
        ("(a + 1).real", "beyond the expression language"),
        ("[x for x in l]", "beyond the expression language"),
        ("a = 1", "Compare with =="),
        ("a == None", "is None"),
        ("a > 1 & b < 2", "not true or false"),
        ("a + `user id`", "needs numbers, and has a number and text"),
        ("a == '7'", "compares a number with text"),
        ("ts > 'March'", "not a time"),
        ("aa + 1", "Did you mean 'a'"),
        ("1 + 1", "names no column"),
        ("a ** b", "not part of"),
        ("a + 10 ** 99", "not part of"),
        ("a + 99999999999999999999999", "wrong type or size"),
        ("-" * 150 + "a", "nested more than"),
    ],
)
def test_what_it_lacks_is_refused_before_any_row(text, message):
    with pytest.raises(ge.WorkflowError, match=message):
        ge.Workflow(["a"] >> ops.Expression(text)).transform(ge.Dataset(TABLE))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a / b", r"a / b where a is -7, b is 0 \(the frame, row 2\): it is not finite"),
        ("a % b", "row 2.*not finite"),
        ("log(a)", "row 2.*not finite"),
        ("a * 9223372036854775807", "row 1.*int64 cannot hold"),
        ("id + 1", "row 1.*int64 cannot hold"),
        ("coalesce(id, f)", "row 1.*float64 cannot hold"),
        ("id if a > 0 else 0.5", "row 1.*float64 cannot hold"),
        ("max(id, 0.5)", "row 1.*float64 cannot hold"),
    ],
)
def test_damage_names_its_row(engine, text, message):
    with pytest.raises(ge.DataError, match=message):
        computed(text)


def test_nonfinite_results_can_be_made_null(engine):
    with pytest.warns(ge.GpuEtlWarning, match="Expression made 1 non-finite value null in column a"):
        assert computed("a // b", on_nonfinite="null") == [3, None, None]


@pytest.mark.parametrize("dtype", ["int64", "uint64"])
def test_integers_and_floats_compare_as_in_python(engine, dtype):
    limits = np.iinfo(dtype)
    edges = [0, 2**53, 2**60, 2**63, 2**64, -(2**53), -(2**63)]
    integers = [edge + step for edge in edges for step in (-1, 0, 1) if limits.min <= edge + step <= limits.max]
    pairs = [(integer, float(edge)) for integer in integers for edge in (*edges, -1.5, 0.5)]
    table = pa.table({"a": pa.array([a for a, _ in pairs], dtype), "b": [b for _, b in pairs]})
    for text, compare in {"a == b": operator.eq, "a < b": operator.lt, "b < a": operator.gt}.items():
        found = ge.Workflow(["a"] >> ops.Expression(text)).transform(table)[0]
        assert found.to_pylist() == [compare(a, b) for a, b in pairs]
    for constant in (2.0**53 - 1, 2.0**53, -(2.0**53)):
        found = ge.Workflow(["a"] >> ops.Expression(f"a == {constant}")).transform(table)[0]
        assert found.to_pylist() == [a == constant for a, _ in pairs]
