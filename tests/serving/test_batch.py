"""transform_batch."""

import math
from concurrent.futures import ThreadPoolExecutor
from datetime import date
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import gpu_etl as ge
from gpu_etl import ops
from gpu_etl.api import routes
from tests.ops.cases import CASES


def fit(graph, **columns):
    return ge.Workflow(graph).fit(pa.table(columns))


def plain(value):
    return [plain(item) for item in value.tolist()] if isinstance(value, np.ndarray) else value


def lists_of(arrays):
    return {name: plain(array) for name, array in arrays.items()}


@pytest.mark.filterwarnings("ignore:Groupby dropped")
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.kind.__name__)
def test_the_battery(case):
    workflow = case.workflow().fit(case.table)
    expected = {name: [row[name] for row in case.expected] for name in case.expected[0]}
    assert lists_of(workflow.transform_batch(case.table.to_pydict(), earlier=[])) == expected
    assert lists_of(workflow.transform_batch(case.table[:0], earlier=[])) == {name: [] for name in expected}


@pytest.mark.parametrize(
    "values",
    [
        [2**60 + 1, None, 5],
        (2**60 + 1, math.nan, 5),
        np.ma.MaskedArray([2**60 + 1, 2**60, 5], [False, True, False]),
        np.array([2**60 + 1, None, 5], object),
        pa.array([0, 2**60 + 1, None, 5], pa.uint64())[1:],
        pa.chunked_array([[2**60 + 1], [None, 5]]),
        pa.array([2**60 + 1, None, 5]).dictionary_encode(),
        pa.array([Decimal(2**60 + 1), None, Decimal(5)], pa.decimal128(38, 0)),
        pd.Series([2**60 + 1, None, 5], dtype="Int64", index=[7, 8, 9]),
        [str(2**60 + 1), "", "5"],
    ],
    ids=lambda values: type(values).__name__,
)
def test_every_form_of_a_column_gives_the_same_ids(values):
    workflow = fit(["x"] >> ops.Categorify(), x=[2**60, 2**60 + 1])
    assert workflow.transform_batch({"x": values})["x"].tolist() == [4, 1, 2]


def test_numpy_text_and_strided_numbers():
    workflow = fit((["w"] >> ops.Categorify()) + ["n"], w=["a", "é"], n=[1.0, 2.0])
    columns = {"w": np.array(["é", "a\0b"]), "n": np.array([[1.0, 0], [math.nan, 0]])[:, 0]}
    assert lists_of(workflow.transform_batch(columns)) == {"w": [4, 2], "n": [1.0, None]}


def test_a_single_value_stands_for_every_row():
    graph = (["user", "item", "seen"] >> ops.Categorify()) + ["age", "day"]
    workflow = fit(graph, user=["ab"], item=[7], seen=[[1, 2]], age=[1.5], day=[date(2020, 1, 1)])
    request = {"user": "ab", "item": [7, 8], "seen": [2, 9], "age": None, "day": date(2021, 2, 3), "unused": [1]}
    expected = {"user": [3, 3], "item": [3, 2], "seen": [[4, 2]] * 2, "age": [None] * 2, "day": [date(2021, 2, 3)] * 2}
    assert lists_of(workflow.transform_batch(request)) == expected
    others = {"user": pa.scalar("ab"), "seen": np.array([2, 9]), "age": np.float32("nan")}
    assert lists_of(workflow.transform_batch(request | others)) == expected
    assert plain(workflow.transform_batch(request | {"seen": np.array([[1], [2]])})["seen"]) == [[3], [4]]
    assert plain(workflow.transform_batch(request | {"seen": []})["seen"]) == [[], []]
    assert workflow.transform_batch(request | {"item": np.array(7)})["item"].tolist() == [3]


def test_the_forms_of_lists_and_of_single_values():
    workflow = fit(["l", "n"] >> ops.Categorify(), l=[[1, 2]], n=[0])
    table = pa.table({"l": [None, [1, 2]], "n": [0, 0]})
    for lists in table["l"], table.to_pandas()["l"], table.to_pandas(types_mapper=pd.ArrowDtype)["l"]:
        assert lists_of(workflow.transform_batch({"l": lists, "n": np.ma.masked})) == {"l": [None, [3, 4]], "n": [1, 1]}
    for one_list in pa.array([2]), pd.Series([2]):
        assert plain(workflow.transform_batch({"l": one_list, "n": 0, "unused": [1, 2]})["l"]) == [[4], [4]]
    assert lists_of(workflow.transform_batch({"l": [1, 2], "n": []})) == {"l": [], "n": []}
    nested = pa.table({"geo": [{"city": "oslo"}]})
    assert ge.Workflow(["geo.city"] >> ops.Categorify()).fit(nested).transform_batch(nested)["geo.city"].tolist() == [3]


def test_outputs_have_the_schemas_types_and_are_the_callers_own():
    graph = (["l"] >> ops.ListSlice(2, pad=True)) + (["k"] >> ops.Categorify(dtype="int32")) + ["n", "b"]
    workflow = fit(graph, l=[[1]], k=[1], n=[1], b=[True])
    numbers = np.array([4, 5])
    found = workflow.transform_batch({"l": [[1], None], "k": 1, "n": numbers, "b": [True, None]})
    assert (found["l"].tolist(), found["k"].dtype, found["b"].dtype) == ([[1, 0], [0, 0]], np.int32, np.bool_)
    assert (type(found["n"]), found["b"].mask.tolist()) == (np.ndarray, [False, True])
    found["n"] += 1
    assert numbers.tolist() == [4, 5]


def test_usual_requests_make_no_plan_and_are_safe_across_threads(monkeypatch):
    graph = (["k"] >> ops.TargetEncoding("y", p_smooth=0)) + (["n"] >> ops.Filter("n >= 0") >> ops.Clip(max_value=50))
    workflow = fit(graph + (["y"] >> ops.AddTags("target")), k=["a", "b"], n=[1, 2], y=[0, 1])
    monkeypatch.setattr(routes, "execute", None)

    def request(n):
        return lists_of(workflow.transform_batch({"k": ["b", "a", "b"], "n": [n, 0, -1]}))

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(request, range(99))) == [{"TE_k_y": [1, 0], "n": [min(n, 50), 0]} for n in range(99)]


def test_wider_values_and_warnings_are_as_in_a_batch():
    workflow = fit(["n"] >> ops.LogOp(on_nonfinite="null"), n=[1])
    with pytest.warns(ge.GpuEtlWarning, match="LogOp made 1 non-finite value null"):
        assert workflow.transform_batch({"n": [0.5, -4]})["n"].tolist() == [np.float32(math.log(1.5)), None]


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"a": [1, -5], "b": 1}, r"LogOp would write NaN to column a: it holds -5 \(the given rows, row 2\)"),
        ({"a": [1, 2], "b": [1]}, "Column a has 2 values, and column b has 1"),
        ({"a": [1, "x"], "b": 1}, "Column a of the given rows does not have one type"),
        ({"a": ["1", "x"], "b": 1}, "Column a holds 'x'"),
        ({"a": [[1]], "b": 1}, "was fitted on one value"),
        ({"a": 1, "B": 1}, "no column 'b'.*Did you mean 'B'"),
        ([{"a": 1, "b": 1}], "use transform_rows"),
    ],
)
def test_bad_requests(columns, message):
    with pytest.raises(ge.GpuEtlError, match=message):
        fit(["a", "b"] >> ops.LogOp(), a=[1], b=[1]).transform_batch(columns)
