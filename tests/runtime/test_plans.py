"""The physical plan has the exchanges that it needs, and no budget changes what it gives."""

import gc
import pickle
import random
from datetime import datetime
from pathlib import Path

import dask.dataframe as dd
import pyarrow as pa
import pytest
from pyarrow import feather

import gpu_etl as ge
from gpu_etl import ops
from gpu_etl.clusters import resources
from gpu_etl.engines.host.functions import to_pandas
from gpu_etl.execution.nodes import fitted_rows, ranges, row_order
from gpu_etl.plan import binding
from gpu_etl.plan.lowering import Limits, lower
from gpu_etl.plan.physical import nodes_of
from gpu_etl.plan.projection import Projection
from gpu_etl.sources import given_table, repeats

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
    return [type(node).__name__ for node in nodes_of(lower(Projection.of(view), view, Limits(**limits)))][::-1]


ONE_SORT = ["Exchange", "Window", "Restore"]
PLANS = {
    "four lags": (lag("price") + lag("item") + lag("ts") + lag("large"), ONE_SORT),
    "a lag and sessions": (lag("price") + (["item"] >> ops.Sessionize("user", "ts", 60)), ONE_SORT),
    "a lag of a lag": (lag("price") >> ops.DifferenceLag("user", sort_cols="ts"), ONE_SORT),
    "a window, a history and a lag": (
        (["price"] >> ops.Rolling("user", "ts", [9, "all"])) + (["item"] >> ops.History("user", "ts", 2)) + lag("ts"),
        ONE_SORT,
    ),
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


def items(rows=600, has_repeats=True):
    """With repeats, a third of the rows have one key, and some have none."""
    chance = random.Random(1)
    keys = [*chance.sample(range(2000), rows - 1), None]
    if has_repeats:
        keys = [chance.choice([7, key, chance.choice([None, 1, 2, 3])]) for key in keys]
    return [
        {
            "item": key,
            "user": chance.choice([40, 40, 3, None]),
            "name": chance.choice([None, "", "a", "b" * 40]),
            "tags": chance.choice([None, [], [1, None], list(range(30))]),
            "seen": datetime(2026, 1, 1 + chance.randrange(2)),
        }
        for key in keys
    ]


def as_table(rows):
    table = pa.Table.from_pylist(rows)
    return table.set_column(4, "seen", table["seen"].cast(pa.timestamp("s")))


def joined_in_python(data, table, on, how):
    no_match = [] if how == "inner" else [dict.fromkeys(table[0])]
    by_key = {}
    for row in table:
        by_key.setdefault(tuple(row[name] for name in on), []).append(row)
    return [match | row for row in data for match in by_key.get(tuple(row[name] for name in on), no_match)]


def keys_and_times(on, rows=400):
    data = events(rows).select([*on, "ts"]).to_pylist()
    for row in data[::100]:
        row["item"] = 7
    return data


@pytest.fixture
def tiny_tables(monkeypatch):
    """Tables go to files in several chunks, and results come back in several segments and by a second hop."""
    monkeypatch.setattr(given_table, "CHUNK_BYTES", 20_000)
    monkeypatch.setattr(given_table, "HELD_BYTES", 30_000)
    monkeypatch.setattr(repeats, "SHARD_BYTES", 3000)
    monkeypatch.setattr(resources, "LEAST_BATCH_BYTES", 0)
    monkeypatch.setattr(row_order, "MOST_BLOCKS", 4)


FOR_JOINS = TINY | {"memory_limit": "200kB"}


@pytest.mark.usefixtures("tiny_tables")
@pytest.mark.parametrize("how", ["left", "inner"])
@pytest.mark.parametrize("has_repeats", [False, True])
@pytest.mark.parametrize("on", [["item"], ["item", "user"]], ids="+".join)
def test_a_table_that_does_not_fit_is_joined_as_plain_python_would(on, has_repeats, how, stages):
    data, table = keys_and_times(on), items(has_repeats=has_repeats)
    feather.write_feather(as_table(table), "items.arrow")
    workflow = ge.Workflow([*on, "ts"] >> ops.JoinExternal("items.arrow", on=on, how=how))
    expected = joined_in_python(data, table, on, how)
    with ge.cluster(**FOR_JOINS):
        result = workflow.fit_transform(ge.Dataset(pa.Table.from_pylist(data), part_size=4000))
        found = result.to_arrow()
        assert result.head(3)["ts"].tolist() == to_pandas(found[:3])["ts"].tolist()
    assert "probe_shard" in {stage._function.__name__ for stage in stages}
    assert found.to_pylist() == expected
    assert found["seen"].type == pa.timestamp("s")
    assert workflow.transform(pa.Table.from_pylist(data)).to_pylist() == expected

    matched = len({number for number, row in enumerate(data) if joined_in_python([row], table, on, "inner")})
    [counts] = [join["inputs"]["fit"] for join in workflow.report().to_dict()["joins"]]
    assert counts["rows_matched"] == matched
    assert counts["rows_added"] == len(joined_in_python(data, table, on, "inner")) - matched


@pytest.mark.usefixtures("tiny_tables")
def test_a_large_table_loses_its_duplicates_and_is_saved_and_served():
    data, table = keys_and_times(["item"]), items()
    distinct = [row for number, row in enumerate(table) if row not in table[:number]]
    assert len(distinct) < len(table)
    feather.write_feather(as_table(table), "items.arrow")
    graph = ["item", "ts"] >> ops.JoinExternal("items.arrow", on="item", drop_duplicates_ext=True)
    Path("items.arrow").unlink()
    expected = joined_in_python(data, distinct, ["item"], "left")
    with ge.cluster(**FOR_JOINS):
        ge.Workflow(graph).fit(pa.Table.from_pylist(data)).save("saved")
        assert len(list(Path("saved").glob("given-*"))) > 1
        loaded = ge.Workflow.load("saved")
        found = loaded.transform(pa.Table.from_pylist(data))
        assert found.to_pylist() == expected
        assert found["seen"].type == pa.timestamp("s")
        assert loaded.transform_rows(data) == expected
    copy = pickle.dumps(ge.Workflow(graph))
    del graph
    gc.collect()
    assert pickle.loads(copy).transform(pa.Table.from_pylist(data)).to_pylist() == expected


@pytest.mark.usefixtures("tiny_tables")
def test_a_shuffle_within_partitions_is_the_same_whether_or_not_the_table_fits():
    graph = ["item", "ts"] >> ops.JoinExternal(as_table(items(has_repeats=False)), on="item")
    result = ge.Workflow(graph).transform(ge.Dataset(events(400), part_size=4000))
    result.to_parquet("broadcast", "per_partition")
    with ge.cluster(**FOR_JOINS):
        result.to_parquet("sharded", "per_partition")
    assert ge.Dataset("sharded").to_arrow() == ge.Dataset("broadcast").to_arrow()


def test_a_transformed_dataset_can_be_the_table():
    table = ge.Workflow(["k", "v"] >> ops.Filter("v > 5")).transform(ge.Dataset(pa.table({"k": [1, 2], "v": [5, 6]})))
    found = ge.Workflow(["k"] >> ops.JoinExternal(table, on="k")).transform(pa.table({"k": [2, 1]}))
    assert found.to_pydict() == {"k": [2, 1], "v": [6, None]}


def test_a_table_that_can_be_neither_held_nor_sharded_is_refused_by_its_key():
    frame = dd.from_pandas(to_pandas(events(50)), 2)
    workflow = ge.Workflow(["item"] >> ops.JoinExternal(as_table(items()), on="item"))
    with ge.cluster(**FOR_JOINS), pytest.raises(ge.DataError, match=r"JoinExternal on item would take .* to Parquet"):
        workflow.transform(frame)


def test_a_chain_of_statistics_binds_each_operator_a_few_times(monkeypatch):
    bound, bind = [], binding.Application
    monkeypatch.setattr(binding, "Application", lambda op, *rest: bound.append(op) or bind(op, *rest))
    graph = ["x"]
    for _ in range(30):
        graph = graph >> ops.Normalize()
    workflow = ge.Workflow(graph).fit(pa.table({"x": [2, 4, 6]}))
    assert len(bound) <= 5 * 30
    assert workflow.transform(pa.table({"x": [2, 4, 10]}))["x"].to_pylist() == [-1, 0, 3]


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
