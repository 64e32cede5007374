import math

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import gpu_etl as ge
from gpu_etl import ops
from tests import reference
from tests.shortcuts import run, written

pytestmark = pytest.mark.usefixtures("engine")


def test_integers_with_nulls_are_never_floats_on_the_way(tmp_path):
    frame = pd.DataFrame({"n": pd.array([4, None, -2, 8], "Int64"), "id": pd.array([2**53 + 1, None, 2**53, 2**53])})
    dense = ["n"] >> ops.FillMissing() >> ops.Clip(min_value=0) >> ops.Normalize()
    graph = dense + (["id"] >> ops.Categorify(dtype="int32")) + (["id"] >> ops.Rename(name="raw"))
    ge.Workflow(graph).fit_transform(ge.Dataset(frame)).to_parquet(tmp_path, dtypes={"id": np.int64, "n": np.float32})
    result = written(tmp_path)
    assert result.schema.types == [pa.float32(), pa.int64(), pa.int64()]
    assert result.to_pydict() == {
        "n": [reference.float32((v - 3) / math.sqrt(44 / 3)) for v in (4, 0, 0, 8)],
        "id": [4, 1, 3, 3],
        "raw": [2**53 + 1, None, 2**53, 2**53],
    }


@pytest.mark.parametrize(
    ("op", "dtype", "result", "values"),
    [
        (ops.FillMissing(2.0), "int16", "int16", [1, 2]),
        (ops.FillMissing(0.5), "int16", "float64", [1.0, 0.5]),
        (ops.FillMissing(0.1), "float32", "float32", [1.0, reference.float32(0.1)]),
        (ops.Clip(min_value=1.5), "int16", "float64", [1.5, None]),
        (ops.Clip(-5, 1000), "uint8", "uint8", [1, None]),
    ],
)
def test_only_a_fraction_changes_the_type(op, dtype, result, values):
    assert run(op, [1, None], dtype) == pa.chunked_array([values], result)


def test_fill_keeps_booleans_and_adds_flags_after_the_columns():
    table = pa.table({"a": [True, None], "b": [math.nan, 1.0]})
    result = ge.Workflow(["a", "b"] >> ops.FillMissing(add_binary_cols=True)).transform(table)
    assert result == pa.table(
        {"a": [True, False], "b": [0.0, 1.0], "a_filled": [False, True], "b_filled": [True, False]}
    )


def test_normalize_is_exact_and_survives_no_spread():
    assert run(ops.Normalize(), [1700000001, 1700000002, 1700000003]).to_pylist() == [-1, 0, 1]
    assert run(ops.Normalize(), [5, 5], new=[5, 7]).to_pylist() == [0, 2]
    assert run(ops.Normalize(), [5], new=[4]).to_pylist() == [-1]


def test_log_keeps_tiny_values():
    assert run(ops.LogOp(), [1e-20]).to_pylist() == [reference.float32(1e-20)]


def test_a_statistic_may_depend_on_another():
    table = pa.table({"x": list("aaabbc")})
    workflow = ge.Workflow(["x"] >> ops.Categorify() >> ops.Normalize())
    assert workflow.fit_transform(table)["x"].to_pylist() == reference.normalize(*[[3, 3, 3, 4, 4, 5]] * 2)
    assert (workflow.output_schema["x"].tags, workflow.output_schema.table_sizes) == ({"continuous"}, {})


@pytest.mark.parametrize(
    ("op", "values", "new", "message"),
    [
        (ops.LogOp(offset=3), [0, -3], None, r"LogOp would write -inf to column x: it holds -3 \(the frame, row 2\)"),
        (ops.LogOp(), [[0], [], [1, -7]], None, r"would write NaN to column x: it holds -7 \(the frame, row 3\)"),
        (ops.Normalize(), [1, math.inf], None, "Normalize cannot be fitted to column x: it holds inf"),
        (ops.Normalize("float32"), [0.0, 1.0], [1e300], r"holds 1e\+300 .* overflows float32"),
        (ops.Clip(min_value=0), [math.inf], None, "Clip would write inf to column x"),
        (ops.FillMissing(), [-math.inf], None, "FillMissing would write -inf to column x"),
        (ops.FillMissing(0.5), [2**53 + 1], None, "9007199254740993 .* float64 cannot hold"),
    ],
)
def test_damage_fails_and_names_the_value(op, values, new, message):
    with pytest.raises(ge.DataError, match=message):
        run(op, values, new=new)


def test_the_value_named_is_the_one_that_reached_the_operator():
    with pytest.raises(ge.DataError, match="it holds -1 "):
        ge.Workflow(["x"] >> ops.FillMissing(-1) >> ops.LogOp()).transform(pa.table({"x": [1, None]}))


def test_an_infinity_may_be_clipped_later_in_the_chain():
    workflow = ge.Workflow(["x"] >> ops.FillMissing() >> ops.Clip(0, 9))
    assert workflow.transform(pa.table({"x": [math.inf, None]}))["x"].to_pylist() == [9, 0]


@pytest.mark.parametrize(
    ("op", "expected"),
    [
        (ops.LogOp(offset=0, on_nonfinite="null"), [0, None, reference.float32(math.log(3)), None]),
        (ops.Normalize(on_nonfinite="null"), [-1 / math.sqrt(2), None, 1 / math.sqrt(2), None]),
        (ops.Clip(max_value=2, on_nonfinite="null"), [1, None, 2, None]),
        (ops.FillMissing(on_nonfinite="null"), [1, 0, 3, 0]),
    ],
)
def test_non_finite_values_can_become_counted_nulls(op, expected):
    with pytest.warns(ge.GpuEtlWarning, match="made 2 non-finite values null in column x"):
        assert run(op, [1, -math.inf, 3, -math.inf]).to_pylist() == expected


def test_an_untouched_infinity_is_kept_with_a_warning():
    with pytest.warns(ge.GpuEtlWarning, match="x passes on 1 infinite value"):
        assert run(ops.AddMetadata(), [math.inf]).to_pylist() == [math.inf]


@pytest.mark.parametrize(
    ("op", "values", "message"),
    [
        (ops.FillMissing, ["a"], "which holds text"),
        (lambda: ops.FillMissing("a"), [1], "Give a number"),
        (lambda: ops.FillMissing(-1), np.array([1], "uint8"), "holds 0 to 255"),
        (lambda: ops.FillMissing(math.nan), [1.0], "finite"),
        (ops.Clip, [1], "min_value, max_value or both"),
        (lambda: ops.Clip(3, 1), [1], "is above"),
        (lambda: ops.Clip(300), np.array([1], "int8"), "outside"),
        (ops.LogOp, ["a"], "needs numbers"),
        (lambda: ops.LogOp(3), [1], "positional"),
        (lambda: ops.Normalize("int32"), [1], "out_dtype"),
    ],
)
def test_what_cannot_work_is_refused_as_a_wrong_workflow(op, values, message):
    with pytest.raises(ge.WorkflowError, match=message):
        run(op(), values)
