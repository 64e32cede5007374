"""The steps that prepare rows, as methods of Dataset: against DuckDB, and on any engine, partitioning and memory."""

from collections import Counter
from datetime import date, datetime

import dask.dataframe as dd
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest

import gpu_etl as ge
from gpu_etl import ops
from tests.events import DAY, KINDS, assert_same, generated, in_parts, ratings, sql

CORE = """
with recursive core(round, n, "user", item) as (
    select 0, n, "user", item from rows where "user" is not null and item is not null
    union all
    select round + 1, n, "user", item from core where round < 30
    qualify count(*) over (partition by "user") >= 4 and count(*) over (partition by item) >= 7
)
from rows where n in (select n from core where round = 30) order by n
"""
AS_OF = """
select rows.*, mood from rows asof left join (
    from moods where "user" is not null and since is not null qualify m = max(m) over (partition by "user", since)
) moods on rows.user = moods.user and rows.ts >= since order by n
"""
LATEST = """
select * exclude (following, size) from (
    select *, row_number() over (partition by "user" order by ts desc, n desc) - 1 as following,
        count(*) over (partition by "user") as size
    from rows where ts is not null
) where {} order by n
"""


def tables_for(rows):
    """Make the tables that the steps join, of which each lacks some keys and has a null one."""
    return {
        "items": sql(
            "select distinct item, 'b' || item % 7 as brand from rows where coalesce(item, 1) % 5 > 0", rows=rows
        ),
        "likes": sql("select user, item, n as m from rows where rating >= 4 and n % 2 = 0 order by n", rows=rows),
        "moods": sql("select user, ts + n % 2 as since, rating as mood, n as m from rows where n % 3 = 0", rows=rows),
        "lists": sql(
            "select user, list(item order by n) as item, list(n order by n) as n from rows group by 1", rows=rows
        ),
    }


# Each takes a Dataset of the ratings and the tables, and comes with its query.
STEPS = {
    "filter": (
        lambda rows, _: rows.filter("rating > 3 and item != 1"),
        "from rows where rating > 3 and item != 1 order by n",
    ),
    "explode": (
        lambda _, tables: in_parts(tables["lists"]).explode(["item", "n"], position="place"),
        """select user, unnest(item) as item, unnest(n) as n, generate_subscripts(n, 1) - 1 as place
        from (select *, row_number() over () as m from lists) order by m, place""",
    ),
    "left join": (
        lambda rows, tables: rows.join(tables["items"], "item", fill={"brand": "none"}),
        "select rows.*, coalesce(brand, 'none') as brand from rows left join items using (item) order by n",
    ),
    "inner join": (
        lambda rows, tables: rows.join(tables["items"], "item", how="inner"),
        "select rows.*, brand from rows join items using (item) order by n",
    ),
    "join of many": (
        lambda rows, tables: rows.join(in_parts(tables["likes"]), ["user", "item"], many=True),
        "select rows.*, m from rows left join likes using (user, item) order by n, m",
    ),
    "semi join": (
        lambda rows, tables: rows.join(tables["likes"], "user", how="semi"),
        "from rows semi join likes using (user) order by n",
    ),
    "anti join": (
        lambda rows, tables: rows.join(tables["likes"], "item", how="anti"),
        "from rows anti join likes using (item) order by n",
    ),
    "as of": (
        lambda rows, tables: rows.join(in_parts(tables["moods"]), "user", time="ts", time_ext="since", columns="mood"),
        AS_OF,
    ),
    "as of, within a day": (
        lambda rows, tables: rows.join(
            tables["moods"], "user", how="inner", time="ts", time_ext="since", tolerance="1d", columns="mood"
        ),
        AS_OF.replace("order by n", f"where ts - since <= {DAY} order by n"),
    ),
    "first duplicates": (
        lambda rows, _: rows.drop_duplicates(["user", "rating"]),
        "from rows qualify n = min(n) over (partition by user, rating) order by n",
    ),
    "last duplicates": (
        lambda rows, _: rows.drop_duplicates("item", keep="last", order_by="ts"),
        "from rows qualify row_number() over (partition by item order by ts desc nulls first, n desc) = 1 order by n",
    ),
    "k-core": (lambda rows, _: rows.k_core({"user": 4, "item": 7}), CORE),
    "latest share": (
        lambda rows, _: rows.filter("ts is not None").split(key="user", column="ts", last={"a": 0.2, "b": 0.1})["a"],
        LATEST.format("user is not null and following >= size // 10 and following < size // 10 + size // 5"),
    ),
    "drop_unseen": (
        lambda rows, _: rows.split(column="n", boundaries={"valid": 30}, drop_unseen="item")["valid"],
        "from rows where n >= 30 and item in (select item from rows where n < 30) order by n",
    ),
}


def check(name, table):
    step, query = STEPS[name]
    tables = tables_for(table)
    expected = sql(query, rows=table, **tables)
    assert len(expected)
    assert_same(step(in_parts(table), tables), expected)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", STEPS)
def test_a_step_agrees_with_duckdb(name, kind):
    check(name, ratings(kind))


@pytest.mark.twin_on_rapids
@pytest.mark.parametrize("name", STEPS)
def test_a_tiny_budget_gives_the_same_on_each_engine(name, engine):
    with ge.cluster(engine=engine.name, processes=False, workers=1, memory_limit="20kB"):
        check(name, ratings("generated")[:250])


def everything(rows):
    tables = tables_for(ratings("generated"))
    rows = rows.filter("user is not None").drop_duplicates(["user", "ts"]).k_core({"user": 3, "item": 2})
    rows = rows.join(tables["moods"], "user", time="ts", time_ext="since", columns="mood")
    rows = rows.sample(0.5, where="rating < 3", weight="w").negatives("user", "item", 2, label="y", by="popularity")
    return rows.join(tables["items"], "item").to_arrow()


@pytest.mark.twin_on_rapids
@pytest.mark.parametrize(("parts", "memory_limit"), [(1, "20kB"), (9, "1GB")])
def test_seeded_steps_give_one_answer(parts, memory_limit, engine):
    with ge.cluster(engine="cpu", processes=False):
        expected = everything(ge.Dataset(ratings("generated")))
    with ge.cluster(engine=engine.name, processes=False, workers=1, memory_limit=memory_limit):
        assert_same(everything(in_parts(ratings("generated"), parts)), expected)


def test_workers_and_dask_frames_give_it_too(scheduler):
    table = ratings("generated")
    expected = everything(ge.Dataset(table))
    frame = dd.from_pandas(ge.Dataset(table).to_pandas(), npartitions=3)
    with ge.cluster(scheduler=scheduler):
        assert_same(everything(ge.Dataset(frame)), expected)


def test_steps_are_lazy(stages):
    rows = ge.Dataset(ratings("generated")).k_core({"user": 2}).join({"item": [1], "brand": ["a"]}, "item")
    rows = rows.drop_duplicates().sample(0.5, weight="w").negatives("user", "item", 1, label="y")
    assert rows.schema.column_names == ["user", "item", "rating", "ts", "n", "brand", "w", "y"]
    assert stages == []


def test_a_step_follows_a_workflow():
    ids = ge.Workflow(["x"] >> ops.Categorify()).fit_transform(ge.Dataset(pa.table({"x": ["b", "a", "b"]})))
    rows = ids.drop_duplicates()
    assert (rows.to_arrow().to_pydict(), rows.schema.table_sizes) == ({"x": [3, 4]}, {"x": 5})
    assert rows.head(1).to_dict("list") == {"x": [3]}


def test_empty_lists_and_whole_rows():
    rows = ge.Dataset(pa.table({"k": [1, 2, 3, 1], "x": [["a", None], [], None, ["a", None]]}))
    assert rows.drop_duplicates().to_arrow()["k"].to_pylist() == [1, 2, 3]
    assert rows.drop_duplicates().explode("x", position="p", keep_empty=True).to_arrow().to_pydict() == {
        "k": [1, 1, 2, 3],
        "x": ["a", None, None, None],
        "p": [0, 1, None, None],
    }


def test_no_rows_stay_no_rows():
    rows = ge.Dataset(ratings("generated")).filter("n < 0").join({"item": [1], "brand": ["a"]}, "item")
    rows = rows.join({"user": [1], "ts": [0], "tags": [["a"]]}, "user", time="ts").drop_duplicates("user")
    found = rows.sample(0.5).negatives("user", "item", 1, label="y").to_arrow()
    assert (len(found), found.column_names[-3:]) == (0, ["brand", "tags", "y"])


class TestTypes:
    @pytest.mark.filterwarnings("ignore:Column . looked like")
    @pytest.mark.parametrize("time", [None, "t"])
    def test_text_whose_types_widen_late(self, here, time):
        early = "".join(f"{n},0,{n}\n" for n in range(120_000))
        (here / "rows.csv").write_text(f"k,t,x\n{early}7,0,late\n")
        (here / "table.csv").write_text(f"k,t,v\n{early}-1,0,0.5\n")
        found = ge.Dataset("rows.csv").join("table.csv", "k", columns="v", time=time).filter("k == 7").to_arrow()
        assert found.to_pydict() == {"k": [7, 7], "t": [0, 0], "x": ["7", "late"], "v": [7.0, 7.0]}

    def test_a_fitted_workflow_reads_a_steps_key_in_its_own_type(self, here):
        workflow = ge.Workflow(["k"] >> ops.Categorify()).fit(pa.table({"k": ["7", "7", "8", "x"]}))
        (here / "rows.csv").write_text("k\n8\n7\n8\n9\n")
        rows = ge.Dataset("rows.csv").drop_duplicates("k").filter("k < 9")
        assert workflow.transform(rows).to_arrow().to_pydict() == {"k": [4, 3]}

    def test_keys_of_different_widths_match(self):
        rows = ge.Dataset(pa.table({"k": pa.array([1, 2], pa.int8())}))
        for keys in [1, 2**40], [1.0, 2.5]:
            assert rows.join({"k": keys, "v": [5, 6]}, "k").to_arrow()["v"].to_pylist() == [5, None]

    @pytest.mark.parametrize(
        "since", [[date(2026, 3, 1), date(2026, 3, 2), date(9999, 12, 31)], ["2026-03-01", "2026-03-02", "2200-01-01"]]
    )
    def test_times_of_different_kinds_are_compared(self, since):
        times = pa.array([datetime(2026, 3, 1, 23), datetime(2026, 3, 2), datetime(2026, 3, 4)], pa.timestamp("ns"))
        table = {"k": [1, 1, 1], "t": since, "v": [[1], [2], [3]]}
        found = ge.Dataset(pa.table({"k": [1, 1, 1], "t": times})).join(table, "k", time="t", tolerance="1d")
        assert found.to_arrow()["v"].to_pylist() == [[1], [2], None]

    def test_times_that_are_floats(self):
        found = ge.Dataset(pa.table({"k": [1, 1], "t": [-0.5, 2.0]})).join(
            {"k": [1], "t": [2], "v": [9]}, "k", time="t"
        )
        assert found.to_arrow()["v"].to_pylist() == [None, 9]


ROWS = pa.table({"k": [1, 2], "t": [1_700_000_000] * 2, "a": [[1], [2]], "b": [[1], [2, 3]], "w": ["x", None]})


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda rows: rows.filter("kk > 1"), "filter's `expression`: there is no column 'kk'. Did you mean 'k'"),
        (lambda rows: rows.filter("k + 1"), "needs true or false"),
        (lambda rows: rows.explode("k"), "it takes a list a row"),
        (lambda rows: rows.explode("a", position="k"), "there is a column 'k' already"),
        (lambda rows: rows.join({"j": [1]}, "k"), "the table has no column 'k'"),
        (lambda rows: rows.join({"k": ["1"]}, "k"), "k is int64 in the data, but k is string in the table"),
        (lambda rows: rows.join({"k": [1], "w": [1]}, "k"), "there is a column 'w' already"),
        (lambda rows: rows.join({"k": [1], "v": [1]}, "k", fill={"u": 0}), "adds no column 'u'"),
        (lambda rows: rows.join({"k": [1], "v": [1]}, "k", fill={"v": "x"}), "cannot put 'x' into column v"),
        (lambda rows: rows.join({"k": [1]}, "k", how="semi", columns="k"), "only chooses rows"),
        (lambda rows: rows.join({"k": [1]}, "k", tolerance="1d"), "Name the rows' own time"),
        (
            lambda rows: rows.join({"k": [1], "t": [17 * 10**11]}, "k", time="t"),
            "holds s since 1970, but .* holds ms",
        ),
        (lambda rows: rows.join({"k": [1], "t": [date.today()]}, "k", time="t"), "Read both as times"),
        (lambda rows: rows.join({"k": [1], "t": [20250101]}, "k", time="t"), "holds dates that are spelt %Y%m%d"),
        (
            lambda rows: rows.explode("a").negatives("k", "a", 1, label="y").join(ROWS, "k", how="semi", time="t"),
            "`copy`",
        ),
        (lambda rows: rows.negatives("k", "t", 1, label="y").split(key="k", last={"a": 1}), "negatives alone"),
        (
            lambda rows: ge.Workflow(["k"] >> ops.TargetEncoding("t")).fit(rows.explode("a")),
            "its own target in its copies",
        ),
        (lambda rows: rows.drop_duplicates(order_by="a"), "it takes one value a row"),
        (lambda rows: rows.k_core({"user": 5}), "there is no column 'user'"),
        (lambda rows: rows.k_core({"k": 0}), "least"),
        (lambda rows: rows.sample(0), "fraction"),
        (lambda rows: rows.sample(0.5, where="k"), "needs true or false"),
        (lambda rows: rows.negatives("k", "t", 1, label="w"), "cannot hold a 0"),
        (lambda rows: rows.negatives("k", "t", 1, label="y", copy="t"), "cannot be copied"),
        (lambda rows: rows.split(key="k", last={"a": 0.5, "b": 1}), "numbers of rows, or else shares"),
        (lambda rows: rows.split({"a": 0.5, "b": 0.5}, drop_unseen="k"), "no part has that name"),
    ],
)
def test_a_mistake_is_refused_before_any_pass(step, message, stages):
    with pytest.raises(ge.WorkflowError, match=message):
        step(ge.Dataset(ROWS))
    assert stages == []


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda rows: rows.explode(["a", "b"]), r"1 elements in a and 2 in b \(the frame, row 2\)"),
        (lambda rows: rows.join({"k": [2, 2], "v": [1, 2]}, "k"), r"has 2 rows for k 2 \(the frame, row 2\)"),
        (lambda rows: rows.join({"k": [3], "v": [1]}, "k"), "matches no row of data"),
        (lambda rows: rows.join({"k": [1], "t": [1_800_000_000]}, "k", time="t"), "that its t is early enough"),
        (lambda rows: rows.join({"k": [1]}, "k", min_match_rate=0.9), "matches 50.0% of the rows"),
        (lambda rows: rows.k_core({"k": 2}), "k_core leaves no row of data: no k has 2 rows"),
        (lambda rows: rows.negatives("t", "k", 1, label="y"), r"finds 0 \(the key 1700000000\)"),
        (lambda rows: rows.negatives("w", "k", 1, label="y"), r"Column w is null \(the frame, row 2\)"),
    ],
)
def test_a_mistake_that_only_the_rows_show_stops_the_pass(step, message):
    with pytest.raises(ge.DataError, match=message):
        step(ge.Dataset(ROWS)).to_arrow()


def test_a_repeated_key_that_no_row_has_and_an_expected_miss_are_no_mistakes():
    assert ge.Dataset(ROWS).join({"k": [1, 3, 3], "v": [5, 6, 7]}, "k").to_arrow()["v"].to_pylist() == [5, None]
    assert ge.Dataset(ROWS).join({"k": [3], "v": [5]}, "k", min_match_rate=0).num_rows == 2


def is_likely(hits, tries, chance):
    """Tell whether a binomial count is within the range that all but one in a thousand are."""
    return abs(hits - tries * chance) < 3.29 * (tries * chance * (1 - chance)) ** 0.5


@pytest.mark.parametrize("kind", KINDS)
def test_a_sample_keeps_its_share_and_weighs_it(kind):
    table = ratings(kind)
    found = in_parts(table).sample(0.25, where="rating < 4", weight="w")
    kept = found.to_arrow()
    query = """select *, if(rating < 4, 4.0, 1.0)::double as w from rows
        where rating < 4 is not true or n in (select n from kept) order by n"""
    assert_same(kept, sql(query, rows=table, kept=kept))
    matching, sampled = (len(own.filter(pc.field("rating") < 4)) for own in (table, kept))
    assert is_likely(sampled, matching, 0.25)
    assert found.schema.select_by_tag("weight").column_names == ["w"]
    assert in_parts(table).sample(0.25, where="rating < 4", seed=1).to_arrow()["n"] != kept["n"]


def test_a_sample_of_a_sample_and_of_a_part_draws_afresh():
    rows = ge.Dataset(pa.table({"n": range(4000)}))
    for half in rows.sample(0.5), rows.split({"a": 0.5, "b": 0.5})["a"]:
        assert is_likely(half.sample(0.5).num_rows, half.num_rows, 0.5)


class TestNegatives:
    @pytest.mark.parametrize("by", ["uniform", "popularity"])
    @pytest.mark.parametrize("kind", KINDS)
    def test_each_row_gets_distinct_items_that_its_user_has_in_no_part(self, kind, by):
        table = ratings(kind).filter(pc.field("user").is_valid())
        part = in_parts(table).split({"train": 0.9, "test": 0.1})["test"]
        real = part.to_arrow().to_pylist()
        rows = part.negatives("user", "item", 4, label="y", by=by, copy=["ts"]).to_arrow().to_pylist()
        had = set(zip(table["user"].to_pylist(), table["item"].to_pylist(), strict=True))
        items = set(table["item"].drop_null().to_pylist())
        assert rows[::5] == [row | {"y": 1} for row in real]
        for number, row in enumerate(real):
            added = rows[5 * number + 1 : 5 * number + 5]
            drawn = {own.pop("item") for own in added}
            assert len(drawn) == 4 and drawn <= items and had.isdisjoint((row["user"], item) for item in drawn)
            assert added == [{"user": row["user"], "rating": None, "ts": row["ts"], "n": None, "y": 0}] * 4

    @pytest.mark.parametrize("by", ["uniform", "popularity"])
    def test_pairs_are_drawn_with_their_chances(self, by):
        counts = {"a": 1, "b": 9, "c": 3, "d": 5, "e": 2, "f": 4}
        others = [item for item, count in counts.items() for _ in range(count)]
        table = pa.table({"user": [0] * 6000 + list(range(1, 25)), "item": ["b", "e"] * 3000 + others})
        drawn = in_parts(table).negatives("user", "item", 2, label="y", by=by).to_arrow()["item"].to_pylist()
        pairs = Counter(zip(drawn[1:18000:3], drawn[2:18000:3], strict=True))
        weights = {item: count if by == "popularity" else 1 for item, count in counts.items() if item not in "be"}
        total = sum(weights.values())
        chances = {
            (first, second): weights[first] / total * weights[second] / (total - weights[first])
            for first in weights
            for second in weights.keys() - {first}
        }
        assert pairs.keys() == chances.keys()
        chi_square = sum((pairs[pair] - 6000 * chance) ** 2 / (6000 * chance) for pair, chance in chances.items())
        assert chi_square < 31.26  # with 11 degrees of freedom, one fair draw in a thousand is above it

    def test_a_user_can_be_given_every_item_that_is_left(self):
        table = pa.table({"user": [1, 2, 3], "item": [7, 8, 9], "y": [5.0, 4.0, 3.0]})
        found = ge.Dataset(table).negatives("user", "item", 2, label="y").to_arrow()
        assert found["y"].to_pylist() == [5, 0, 0, 4, 0, 0, 3, 0, 0]
        assert [set(found["item"][start : start + 3].to_pylist()) for start in (0, 3, 6)] == [{7, 8, 9}] * 3

    def test_after_drop_unseen_they_are_items_of_train(self):
        table = pa.table({"user": [1, 2, 3, 1, 2, 3], "item": [1, 2, 3, 2, 8, 9], "day": [0, 0, 0, 1, 1, 1]})
        valid = ge.Dataset(table).split(column="day", boundaries={"valid": 1}, drop_unseen="item")["valid"]
        assert valid.negatives("user", "item", 1, label="y").to_arrow()["item"].to_pylist() == [2, 3]
        with pytest.raises(ge.DataError, match="finds 1"):
            valid.negatives("user", "item", 2, label="y").to_arrow()

    def test_two_parts_draw_apart(self):
        table = pa.table({"user": [n // 3 for n in range(300)], "item": range(300)})
        parts = ge.Dataset(table).split(key="user", last={"valid": 1, "test": 1})
        valid, test = (parts[name].negatives("user", "item", 1, label="y").to_arrow() for name in ("valid", "test"))
        assert pc.equal(valid["item"], test["item"]).to_pylist().count(True) < 5


class TestTargetEncoding:
    TABLE = generated(3000).drop_null()
    GRAPH = (["item"] >> ops.TargetEncoding("rating")) + "n"

    def numbered(self):
        return in_parts(self.TABLE.append_column("n", pa.array(range(len(self.TABLE)))))

    @pytest.mark.parametrize(
        "take", [lambda rows: rows.sample(0.01), lambda rows: rows.filter("n % 9 == 0").drop_duplicates("ts")]
    )
    def test_fitted_rows_keep_their_folds_through_steps(self, take):
        rows = self.numbered()
        workflow = ge.Workflow(self.GRAPH).fit(rows)
        found = workflow.transform(take(rows)).to_arrow()
        assert_same(found, workflow.transform(rows).to_arrow().take(found["n"]))

    def test_a_held_out_part_is_known_beside_a_sampled_one(self):
        parts = self.numbered().split({"train": 0.5, "valid": 0.5}, drop_unseen="item")
        sampled = parts["train"].sample(0.9)
        workflow = ge.Workflow(self.GRAPH).fit(sampled)
        assert_same(
            workflow.transform(parts["valid"]), workflow.transform(parts["valid"], out_of_fold=False).to_arrow()
        )


@pytest.mark.parametrize("least", [{"a": 9}, {"a": 5, "b": 4}, {"a": 4, "b": 3, "c": 3}])
def test_the_core_of_any_number_of_columns(least):
    random = np.random.default_rng(3)
    columns = {name: pa.array(random.integers(0, 60, 400), mask=random.random(400) < 0.03) for name in "abc"}
    table = pa.table(columns)
    rows = table.to_pylist()
    for _ in range(100):
        counts = {name: Counter(row[name] for row in rows if row[name] is not None) for name in least}
        rows = [row for row in rows if all(counts[name][row[name]] >= least[name] for name in least)]
    assert 0 < len(rows) < 370
    assert ge.Dataset(table).k_core(least).to_arrow().to_pylist() == rows
