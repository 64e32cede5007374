"""The physical plan has the exchanges that it needs, and no budget changes what it gives."""

import random

import pyarrow as pa
import pytest

import gpu_etl as ge
from gpu_etl import ops
from gpu_etl.clusters import resources
from gpu_etl.engines.host.functions import to_pandas
from gpu_etl.execution.nodes import fitted_rows, ranges, row_order
from gpu_etl.plan.lowering import Limits, lower
from gpu_etl.plan.physical import nodes_of
from gpu_etl.plan.projection import Projection

pytestmark = pytest.mark.usefixtures("here")

TINY = {"workers": 1, "memory_limit": "400kB", "processes": False}
AGGREGATES = ["first", "last", "min", "max", "count", "nunique", "sum", "mean", "median", "std", "var"]


def events(rows=3000):
    """Half of them have one key."""
    chance = random.Random(0)

    def sometimes(value):
        return None if chance.random() < 0.05 else value

    columns = {
        "user": [sometimes(40 if chance.random() < 0.5 else chance.randrange(80)) for _ in range(rows)],
        "item": [sometimes(chance.randrange(2000)) for _ in range(rows)],
        "ts": [sometimes(chance.randrange(9000)) for _ in range(rows)],
        "price": [sometimes(chance.gauss(0, 1e6)) for _ in range(rows)],
        "large": [sometimes(2**61 + chance.randrange(99)) for _ in range(rows)],
    }
    return pa.table(columns)


def lag(column, key="user", sort="ts", shift=1):
    return [column] >> ops.DifferenceLag(key, shift, sort_cols=sort)


def kinds_of_nodes(graph, **limits):
    view = ge.Workflow(graph).fit_transform(ge.Dataset(events(50)))._view
    return [type(node).__name__ for node in nodes_of(lower(Projection.of(view), Limits(**limits)))][::-1]


ONE_SORT = ["Exchange", "Window", "Restore"]
PLANS = {
    "four lags": (lag("price") + lag("item") + lag("ts") + lag("large"), ONE_SORT),
    "a lag and sessions": (lag("price") + (["item"] >> ops.Sessionize("user", "ts", 60)), ONE_SORT),
    "a lag of a lag": (lag("price") >> ops.DifferenceLag("user", sort_cols="ts"), ONE_SORT),
    "two orders": (lag("price") + lag("ts", sort="item"), ["Exchange", "Window", "Window", "Restore"]),
    "two keys, in turns": (lag("price") + lag("ts", "item") + lag("large"), ONE_SORT * 2),
    "a lag in groups": (lag("price") >> ops.Groupby("user", "ts", "max"), ["Exchange", "Window", "Aggregate"]),
    "a filter between": (
        lag("price") >> ops.Dropna() >> ops.DifferenceLag("user", sort_cols="ts"),
        [*ONE_SORT, "Filter", *ONE_SORT],
    ),
}


@pytest.mark.parametrize("case", PLANS)
def test_operators_on_one_key_share_an_exchange_and_a_sort(case):
    graph, expected = PLANS[case]
    assert kinds_of_nodes(graph) == ["Scan", *expected, "Project"]


def test_only_a_table_that_does_not_fit_is_joined_through_an_exchange():
    graph = ["item"] >> ops.Categorify()
    assert kinds_of_nodes(graph, table_bytes=10**6) == ["Scan", "Project"]
    assert kinds_of_nodes(graph, table_bytes=100) == ["Scan", "Join", "Project"]


def test_a_lag_of_a_lag_is_the_second_difference():
    squares = pa.table({"user": [1, 2] * 4, "ts": [3, 0, 1, 1, 0, 2, 2, 3], "price": [9, 0, 1, 1, 0, 8, 4, 27]})
    found = ge.Workflow(PLANS["a lag of a lag"][0]).transform(squares)
    assert found[0].to_pylist() == [2, None, None, None, None, 6, 2, 12]


HOT = {
    "lags": lag("price", shift=[1, -700]) + lag("large", sort=None),
    "sessions": (["item"] >> ops.Sessionize("user", "ts", 9)) + lag("price", shift=[3, -3]),
    "aggregates": ["user"] >> ops.Groupby("user", "ts", {"price": AGGREGATES, "item": "sum"}),
    "large integers": ["large"] >> ops.Groupby("user", aggs=["mean", "median", "std"]),
}
SHARED = ["a lag of a lag", "two orders", "two keys, in turns", "a lag in groups"]
OTHERS = {
    **{case: PLANS[case][0] for case in SHARED},
    "lists": ["item"] >> ops.Groupby("user", "ts") >> ops.ListSlice(-50, pad=True),
    "repeated keys": ["item"] >> ops.JoinExternal({"user": [40] * 9 + [1], "n": list(range(10))}, on="user"),
}
JOINED = {
    "figures": ["item"] >> ops.JoinGroupby("price", ["count", "sum", "std", "min"]),
    "encodings": [["item"], ["user", "item"]] >> ops.TargetEncoding("price", drop_folds=False),
    "encodings of ids": ["item"] >> ops.Categorify() >> ops.TargetEncoding("ts", kfold=1),
}


@pytest.mark.filterwarnings("ignore:Groupby dropped")
@pytest.mark.parametrize("case", [*HOT, *OTHERS])
def test_a_tiny_budget_changes_no_work_on_rows(case, monkeypatch):
    workflow, table = ge.Workflow((HOT | OTHERS)[case]), events(3000 if case in HOT else 1500)
    expected = workflow.fit_transform(table)
    sliced, sort = [], ranges.SortedSlices
    monkeypatch.setattr(ranges, "SortedSlices", lambda *arguments: sliced.append(1) or sort(*arguments))
    monkeypatch.setattr(row_order, "MOST_BLOCKS", 4)
    monkeypatch.setattr(resources, "LEAST_BATCH_BYTES", 0)
    with ge.cluster(**TINY):
        assert workflow.transform(ge.Dataset(table, part_size=12_000)).to_arrow() == expected
    assert sliced or case not in HOT


@pytest.mark.parametrize("case", JOINED)
def test_figures_by_key_that_do_not_fit_give_the_same(case, stages, monkeypatch):
    workflow, table = ge.Workflow(JOINED[case]), events(1000)
    expected = workflow.fit_transform(table)
    monkeypatch.setattr(row_order, "MOST_BLOCKS", 2)
    with ge.cluster(**TINY | {"memory_limit": "8MB"}):
        result = workflow.fit_transform(ge.Dataset(table, part_size=12_000))
        assert result.to_arrow() == expected
        assert {"probe_shard", "split_block"} <= {stage._function.__name__ for stage in stages}
        assert result.head(3).iloc[:, 0].tolist() == to_pandas(expected[:3]).iloc[:, 0].tolist()


def test_a_list_that_cannot_fit_is_refused_by_its_key(monkeypatch):
    monkeypatch.setattr(resources.Resources, "largest_group", 10_000)
    with ge.cluster(**TINY), pytest.raises(ge.DataError, match="the key 40 at once, to make a list"):
        ge.Workflow(["item"] >> ops.Groupby("user")).transform(ge.Dataset(events())).to_arrow()


def test_a_sample_of_the_keys_tells_fitted_rows_from_new_ones(monkeypatch):
    monkeypatch.setattr(fitted_rows, "MOST_COMPARED_ROWS", 2000)
    chance = random.Random(0)
    fitted, new = (
        pa.table({"k": chance.choices(range(4000), k=4000), "y": chance.choices([0, 1], k=4000)}) for _ in "ab"
    )
    workflow = ge.Workflow(["k"] >> ops.TargetEncoding("y")).fit(fitted)
    assert workflow.transform(new) == workflow.transform(new, out_of_fold=False)
    with pytest.raises(ge.DataError, match="out_of_fold"):
        workflow.transform(fitted[1:])
