"""The exported model, in ONNX Runtime, against the batch path."""

import math
from datetime import date, datetime
from functools import reduce
from operator import add
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

import gpu_etl as ge
from gpu_etl import ops
from gpu_etl.core.dtypes import NUMBERS
from gpu_etl.onnx_export import size
from tests import reference as ref
from tests.onnx_models import Model, assert_same
from tests.ops.cases import CASES, Plus

pytestmark = pytest.mark.usefixtures("here")

NEED_OTHER_ROWS = {ops.Groupby, ops.DifferenceLag, ops.Sessionize, ops.Rolling, ops.History, ops.TimeSince}
RUN_ON_THE_HOST = {ops.LambdaOp, Plus, ops.Split, ops.DateParts, ops.ColumnSimilarity}
WHOLE = [0, 1, -1, 7, -7, 255, 2**24 + 1, 2**31, 2**53 + 1, 2**62, 2**63 - 1, -(2**63), None]
REAL = [0.0, -0.0, 0.1, -2.5, 3.0, 5e-324, -1e-310, 1e-5, 2.0**63, -(2.0**63), 1e39, 1e308, math.inf, -math.inf, None]
UNSIGNED = pa.array([0, 1, 9, 2**53 + 1, 2**63, 2**63 + 2**11, 2**64 - 1, None], pa.uint64())


def is_exportable(case):
    has_function = case.kind is ops.Filter and callable(case.options["f"])
    return case.by_row and not has_function and case.kind not in NEED_OTHER_ROWS | RUN_ON_THE_HOST


def name_of(case):
    return case.kind.__name__


def fit(graph, **columns):
    return ge.Workflow(graph).fit(pa.table(columns))


@pytest.mark.parametrize("case", list(filter(is_exportable, CASES)), ids=name_of)
def test_the_battery(case):
    workflow = case.workflow().fit(case.table[:7])
    found = assert_same(workflow, case.table, mark_filtered=True)
    assert found.column_names == workflow.output_schema.column_names
    assert Model(workflow, mark_filtered=True).transform(case.table[:0]).num_rows == 0
    if case.by_element:
        values = case.table["x"].to_pylist()
        lists = pa.table({"x": [values[:3], None, [], values[3:]]})
        assert_same(case.workflow().fit(lists[:3]), lists)


@pytest.mark.parametrize("case", [case for case in CASES if not is_exportable(case)], ids=name_of)
def test_the_rest_of_the_battery_is_refused_by_name(case):
    with pytest.raises(ge.WorkflowError, match=f"^{name_of(case)} cannot be exported to ONNX, because"):
        case.workflow().fit(case.table).to_onnx("model.onnx", mark_filtered=True)
    assert not list(Path().iterdir())


def assert_same_row_by_row(workflow, table, places=0):
    """A row is flagged exactly if the batch path stops at it, and otherwise has its value to within so many bits."""
    model = Model(workflow)
    for number, is_flagged in enumerate(model.faults(table)):
        row = table[number : number + 1]
        try:
            [expected] = workflow.transform_rows(row.to_pylist())[0].values()
        except ge.DataError:
            assert is_flagged, row.to_pylist()
            continue
        assert not is_flagged, row.to_pylist()
        found = model.transform(row)[0][0].as_py()
        assert found == expected or abs(found - expected) <= places * math.ulp(expected) > 0, row.to_pylist()


def without_fit(graph, table):
    return ge.Workflow(graph).fit(table[:0])


@pytest.mark.filterwarnings("ignore:Column x passes on")
@pytest.mark.parametrize("values", [WHOLE, REAL, UNSIGNED], ids=["int64", "float64", "uint64"])
def test_casts_flag_the_values_that_they_would_change(values):
    table = pa.table({"x": values})
    for dtype in NUMBERS:
        assert_same_row_by_row(without_fit(["x"] >> ops.Cast(dtype), table), table)


@pytest.mark.filterwarnings("ignore:.*non-finite")
@pytest.mark.parametrize("on_nonfinite", ["error", "null"])
def test_logarithms_differ_by_at_most_the_last_bit(on_nonfinite):
    table = pa.table({"x": [*REAL, -1.0, 1e-17, -3e-5, *np.random.default_rng(0).lognormal(-5, 6, 20)]})
    for offset in 1, 0.5:
        assert_same_row_by_row(without_fit(["x"] >> ops.LogOp(offset=offset, on_nonfinite=on_nonfinite), table), table)
    for function in "log", "log1p", "exp":
        graph = ["x"] >> ops.Expression(f"{function}(x)", on_nonfinite=on_nonfinite)
        assert_same_row_by_row(without_fit(graph, table), table, places=1)


@pytest.mark.parametrize("values", [WHOLE, REAL, UNSIGNED], ids=["int64", "float64", "uint64"])
def test_ids_hashes_and_buckets_are_exact_for_any_number(values):
    table = pa.table({"x": values, "y": values[::-1]})
    branches = {
        "id": ["x"] >> ops.Categorify(num_buckets=5),
        "hash": ["x"] >> ops.HashBucket(2**31),
        "bucket": ["x"] >> ops.Bucketize([-1e-320, 0, 0.1, 7, 2**53 + 2, 2**63, 1e300]),
        "clipped": ["x"] >> ops.Clip(min_value=1, max_value=2**62),
        "cross": ["x", "y"] >> ops.HashedCross(1_000_003),
        "combo": [["x", "y"]] >> ops.Categorify(encode_type="combo", num_buckets=3),
    }
    graph = reduce(add, (branch >> ops.Rename(name=name) for name, branch in branches.items()))
    workflow = ge.Workflow(graph).fit(table.take([0, 2, 3, 6]))
    assert_same(workflow, table)


def test_neighbouring_ids_above_2_53_stay_apart():
    ids = [2**60, 2**60 + 1, 2**60 + 1]
    graph = (["x"] >> ops.Categorify()) + (["x"] >> ops.Normalize() >> ops.Rename(name="z"))
    found = assert_same(fit(graph, x=ids), pa.table({"x": [2**60 + 1, 2**60, 2**60 + 2]}))
    assert found["x"].to_pylist() == [3, 4, 2]
    assert found["z"].to_pylist() == pytest.approx([3**-0.5, -2 * 3**-0.5, 4 * 3**-0.5])


EXPRESSIONS = [
    *("a + b", "a - b", "a * b", "a / b", "a // b", "a % b", "-a", "a ** 2", "abs(a)", "1 / a * b"),
    *("min(a, b)", "max(a, b, 3)", "coalesce(a, b, 0)", "floor(a)", "ceil(a)", "round(a)", "sqrt(a)"),
    *("a < b", "a >= 0.1", "a in [1, 7]", "a is None or not a != b", "a // b if b != 0 else None"),
]


@pytest.mark.filterwarnings("ignore:Column .* passes on")
@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_expressions(expression):
    few_whole = [0, -1, 7, -(2**63), None]
    for left, right in (WHOLE, few_whole), (REAL, [0.0, -0.3, 3.0, None]), (UNSIGNED, few_whole):
        pairs = np.indices((len(left), len(right))).reshape(2, -1)
        table = pa.table({"a": pa.array(left).take(pairs[0]), "b": pa.array(right).take(pairs[1])})
        assert_same_row_by_row(without_fit(["a"] >> ops.Expression(expression, name="c"), table), table)


@pytest.mark.parametrize("dtype", ["int64", "uint64"])
def test_integers_that_round_to_a_float_are_not_equal_to_it(dtype):
    table = pa.table({"a": pa.array([2**60 - 1, 2**60, 2**60 + 1], dtype), "b": [2.0**60] * 3})
    for expression in ("a == b", "a < b"):
        assert_same(without_fit(["a"] >> ops.Expression(expression, name="c"), table), table)


@pytest.mark.parametrize(
    "expression",
    [
        "t - u",
        "t > '2024-03-01'",
        "coalesce(t, u)",
        "d",
        "w == 'a'",
        "w if w != 'a' else 'b'",
        "len(l)",
        "l if w == 'a' else m",
        "l if w == 'a' else None",
    ],
)
def test_expressions_on_times_text_and_lists(expression):
    columns = {
        "t": [datetime(2024, 5, 1), None, datetime(1960, 1, 1)],
        "u": [datetime(2024, 1, 1, 0, 0, 1, 5)] * 3,
        "d": [date(2024, 1, 2), None, date(1900, 1, 1)],
        "w": ["a", None, "é"],
        "l": [[1, None], None, [3]],
        "m": [[4], [5, 6], None],
    }
    assert_same(fit(["t"] >> ops.Expression(expression, name="c"), **columns), pa.table(columns))


def test_hex_is_read_from_text_as_a_job_reads_it():
    Path("ids.csv").write_text("x\nff\n0a\n")
    workflow = ge.Workflow(["x"] >> ops.AddTags("id")).fit(ge.Dataset("ids.csv", dtypes={"x": "hex"}))
    good = {"0": 0, "fF": 255, " 0x1a ": 26, "0X0": 0, "f" * 16: 2**64 - 1, "0x8" + "0" * 15: 2**63}
    good |= {"": None, "  ": None, "NA": None, "\\N": None, None: None}
    assert Model(workflow).transform(pa.table({"x": list(good)}))["x"].to_pylist() == list(good.values())
    assert_same_row_by_row(workflow, pa.table({"x": [*good, "0x", "g", "1 2", "-1", "é", "1" * 17, "1\n", "\t1"]}))


def test_a_join_gives_lists_times_and_nulls_for_keys_of_several_columns():
    table = {
        "shop": ["a", "a", None],
        "day": [1, 2, 2],
        "vector": [[0.5, 1.5], None, [None, 2.0]],
        "opened": [date(2020, 1, 1), None, date(2021, 1, 1)],
        "is_big": [True, False, None],
    }
    rows = {"shop": ["a", "b", None, "a", "a"], "day": [2, 1, 2, 1, None]}
    found = assert_same(fit(["shop", "day"] >> ops.JoinExternal(table, on=["shop", "day"]), **rows), pa.table(rows))
    assert found["vector"].to_pylist() == [None, None, [None, 2.0], [0.5, 1.5], None]


def test_text_that_a_joined_key_would_escape_is_flagged():
    workflow = fit([["a", "b"]] >> ops.Categorify(encode_type="combo"), a=["x"], b=["y"])
    assert Model(workflow).faults(pa.table({"a": ["x", "x\0+y", "\n\1"], "b": ["y"] * 3})) == [False, True, True]


def test_a_bad_element_flags_its_row():
    workflow = fit(["x"] >> ops.Cast("int8"), x=[[1]])
    assert Model(workflow).faults(pa.table({"x": [[1], [], [2, 300], None, [400]]})) == [
        False,
        False,
        True,
        False,
        True,
    ]


def test_inputs_that_do_not_fit_together_are_flagged():
    model = Model(fit((["x"] >> ops.ListSlice(1)) + (["y"] >> ops.Clip(0)), x=[[1]], y=[1]))
    arrays = model.feed(pa.table({"x": [[1, 2], [3], [4]], "y": [1, 2, 3]}))

    def faults(**changes):
        return model.run(arrays | changes)["__fault"].tolist()

    assert faults(x__offsets=np.array([0, 3, 2, 9])) == [False, True, True]
    assert faults(y__valid=np.array([True])) == faults(x__elements_valid=np.array([True])) == [True] * 3
    with_null = model.run(arrays | {"x__valid": np.array([False, True, True])})
    assert (with_null["x__out"].tolist(), with_null["x__out__offsets"].tolist()) == ([3, 4], [0, 0, 1, 2])


def test_a_filter_is_refused_unless_its_rows_are_marked():
    workflow = fit(["x"] >> ops.Filter("10 // x > 0") >> ops.LogOp(), x=[1])
    with pytest.raises(ge.WorkflowError, match=r"(?s)Filter drops rows.*mark_filtered=True"):
        workflow.to_onnx("model.onnx")
    model = Model(workflow, mark_filtered=True)
    results = model.run(model.feed(pa.table({"x": [3, -5, 0, None]})))
    assert results["__kept"].tolist() == [True, False, False, False]
    assert results["__fault"].tolist() == [False, False, True, False]  # no job takes the logarithm of -5


def test_labels_and_weights_are_left_out_with_their_inputs():
    graph = (["ad"] >> ops.TargetEncoding("y")) + (["y"] >> ops.Dropna() >> ops.AddTags("target"))
    workflow = fit(graph + (["w"] >> ops.AddTags("weight")), ad=["a", "b"], y=[0, 1], w=[1.0, 2.0])
    model = Model(workflow)
    assert (model.inputs, model.outputs[0], model.outputs[-1]) == (["ad", "ad__valid"], "TE_ad_y__out", "__fault")
    assert model.transform(pa.table({"ad": ["b"]}))[0].to_pylist() == [ref.float32(11 / 21)]
    assert Model(workflow, outputs=["w"]).inputs == ["w", "w__valid"]


def test_what_is_refused_can_be_left_out():
    graph = (["t"] >> ops.DateParts(["year", "day"])) + (["w"] >> ops.Cast("int64")) + (["n1", "n2"] >> ops.Clip(0))
    workflow = fit(graph, t=[2e9], w=["1"], n1=[1], n2=[2])
    with pytest.raises(ge.WorkflowError) as error:
        workflow.to_onnx("model.onnx")
    dates, casts, advice = str(error.value).splitlines()
    assert dates.startswith("DateParts") and dates.endswith("It gives t_year, t_day.")
    assert casts.startswith("Cast") and advice.endswith("--outputs: n1, n2")
    assert Model(workflow, outputs=["n1..n2"]).inputs == ["n1", "n1__valid", "n2", "n2__valid"]
    with pytest.raises(ge.WorkflowError, match="no output 'n3'"):
        workflow.to_onnx("other.onnx", outputs="n3")


def test_names_that_would_collide_are_refused():
    with pytest.raises(ge.WorkflowError, match="would be named 'x__valid'"):
        fit(["x", "x__valid"] >> ops.Clip(0), x=[1], x__valid=[1]).to_onnx("model.onnx")


@pytest.mark.parametrize("op", [ops.Categorify(), ops.JoinGroupby()], ids=["before it is read", "once it is traced"])
def test_a_model_past_the_limit_is_refused_with_its_size(monkeypatch, op):
    monkeypatch.setattr(size, "MAX_MODEL_BYTES", 1_000_000)
    with pytest.raises(ge.WorkflowError, match=r"would take about (1\.6|2\.\d+) MB, and an ONNX file holds 1 MB"):
        fit(["x"] >> op, x=np.arange(100_000)).to_onnx("model.onnx")


def test_the_command_writes_a_file_and_a_triton_repository(cli):
    fit((["item"] >> ops.Categorify()) + (["seen"] >> ops.Cast("float32")), item=["a"], seen=[[1]]).save("saved")
    assert cli("onnx", "saved", "-o", "new/model.onnx", "--triton", "models", "--name", "ads").exit_code == 0
    assert Path("models/ads/1/model.onnx").read_bytes() == Path("new/model.onnx").read_bytes()
    config = Path("models/ads/config.pbtxt").read_text().splitlines()
    assert config[:3] == ['name: "ads"', 'backend: "onnxruntime"', "max_batch_size: 0"]
    assert 'input { name: "item" data_type: TYPE_STRING dims: -1 }' in config
    assert 'input { name: "seen__elements_valid" data_type: TYPE_BOOL dims: -1 optional: true }' in config
    assert 'output { name: "seen__out" data_type: TYPE_FP32 dims: -1 }' in config
    assert "--overwrite" in cli("onnx", "saved", "-o", "new/model.onnx").stderr
    assert cli("onnx", "saved", "-o", "new/model.onnx", "--overwrite", "--outputs", "item").exit_code == 0
    assert cli("onnx", "saved").exit_code == 2
