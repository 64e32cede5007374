"""Rolling, History and TimeSince: against DuckDB, at their edges, and over a timeline that is cut up in any way."""

import math
from datetime import UTC, date, datetime, timedelta
from fractions import Fraction

import pyarrow as pa
import pyarrow.compute as pc
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gpu_etl as ge
from gpu_etl import ops
from gpu_etl.execution.nodes import ranges
from tests import reference as ref
from tests.events import DAY, KINDS, assert_same, generated, in_parts, ratings, sql

AGGREGATES = ["count", "sum", "mean", "min", "max"]
FEATURES = (
    (["rating"] >> ops.Rolling("user", "ts", ["1d", "all"], AGGREGATES, delay="1h"))
    + (["item"] >> ops.Rolling("user", "ts", "2d", ["count", "sum"], where="rating >= 3"))
    + (["item"] >> ops.History("user", "ts", 3, where="rating >= 3"))
    + (["rating"] >> ops.History(["user", "item"], "ts", 2, ties="order"))
    + (["ts"] >> ops.TimeSince("item"))
)
LAGS = ["rating"] >> ops.DifferenceLag("user", [1, -1, 2], sort_cols="ts")


def by_duckdb(table):
    """Compute FEATURES, with a row that has no key or no time as its own partition."""

    def window(start, end=1, key="user"):
        partition = f"partition by {key}, case when {key} is null or ts is null then n end"
        return f"over ({partition} order by ts range between {start or 'unbounded'} preceding and {end} preceding)"

    columns = []
    for how in AGGREGATES:
        for name, start in ("1d", DAY + 3600), ("all", None):
            value = f"{how}(rating) filter (ts is not null) {window(start, 3601)}"
            value = {"sum": f"coalesce({value}, 0)::float", "mean": f"({value})::float"}.get(how, value)
            columns.append(f"{value} as user_rating_{how}_{name}")
    liked = "filter (rating >= 3 and ts is not null)"
    columns += [
        f"count(item) {liked} {window(2 * DAY)} as user_item_count_2d",
        f"coalesce(sum(item) {liked} {window(2 * DAY)}, 0)::bigint as user_item_sum_2d",
        """(select coalesce(list(b.item order by b.ts, b.n), []) from (
            from rows b where b.user = a.user and b.ts < a.ts and b.rating >= 3 order by b.ts desc, b.n desc limit 3
        ) b) as item_history""",
        """coalesce(list(rating) over (
            partition by user, item, case when user is null or item is null or ts is null then n end
            order by ts, n rows between 2 preceding and 1 preceding
        ), []) as rating_history""",
        f"(ts - max(ts) {window(None, key='item')})::double as item_ts_since",
    ]
    return sql(f"select {', '.join(columns)} from rows a order by n", rows=table)


def transform(graph, data, **options):
    result = ge.Workflow(graph).transform(data, **options)
    return result.to_arrow() if isinstance(result, ge.Dataset) else result


def values(op, column="x", **columns):
    return transform([column] >> op, pa.table({"k": [1] * len(columns["t"]), **columns}))[0].to_pylist()


@pytest.mark.parametrize("kind", KINDS)
def test_they_agree_with_duckdb(kind):
    table = ratings(kind)
    assert_same(transform(FEATURES, in_parts(table)), by_duckdb(table))


@pytest.mark.twin_on_rapids
@pytest.mark.parametrize("memory_limit", [pytest.param("1kB", marks=pytest.mark.slow), "100kB", "1GB"])
def test_any_engine_and_memory_limit_give_one_answer_with_a_hot_key(engine, memory_limit):
    table = generated(150, users=2, items=3).append_column("n", pa.array(range(150)))
    expected = by_duckdb(table)
    with ge.cluster(engine=engine.name, processes=False, workers=1, memory_limit=memory_limit):
        assert_same(transform(FEATURES, in_parts(table)), expected)
        part = in_parts(table).split({"a": 0.5, "b": 0.5})["b"]
        assert_same(transform(FEATURES, part), expected.take(part.to_arrow()["n"]))


def test_workers_give_the_same(scheduler):
    table = ratings("generated")
    with ge.cluster(scheduler=scheduler):
        found = transform(FEATURES, in_parts(table[200:]), earlier=table[:200])
    assert_same(found, by_duckdb(table)[200:])


class TestEdges:
    def test_a_window_takes_its_start_and_not_its_end(self):
        times = [0, 1, 9, 10, 10, 11, 12]
        assert values(ops.Rolling("k", "t", 9, "sum", delay=1), t=times, x=[1, 2, 4, 8, 16, 32, 64]) == [
            0,
            0,
            3,
            3,
            3,
            6,
            28,
        ]

    @pytest.mark.parametrize(
        ("times", "options"),
        [
            ([0, 3600, 7200], {}),
            ([0.5, 3600.5, 7200.5], {}),
            ([0, 3_600_000, 7_200_000], {"unit": "ms"}),
            (pa.array([0, 3600, 7200], pa.uint64()), {}),
            (pa.array([0, 3600, 7200], pa.int16()), {}),
            (pa.array([0, 3600 * 10**9, 7200 * 10**9], pa.timestamp("ns", "Europe/Oslo")), {}),
            (["2026-03-01T00:00:00", "2026-03-01T02:00:00+01:00", "2026-03-01 02:00"], {}),
        ],
    )
    def test_every_kind_of_time(self, times, options):
        for window in "1h", timedelta(hours=1), "3600.4s":
            assert values(ops.Rolling("k", "t", window, "sum", **options), t=times, x=[1, 2, 4]) == [0, 1, 2]
        assert values(ops.TimeSince("k", **options), "t", t=times) == [None, 3600, 3600]

    def test_a_timedelta_is_named_in_its_largest_unit(self):
        windows = [timedelta(days=7), timedelta(minutes=90), timedelta(seconds=0.5)]
        found = transform(["t"] >> ops.Rolling("k", "t", windows), pa.table({"k": [1], "t": [0]}))
        assert found.column_names == ["k_t_count_7d", "k_t_count_90m", "k_t_count_0.5s"]

    def test_dates_count_whole_days(self):
        days = [date(2026, 3, day) for day in (1, 2, 3)]
        assert values(ops.Rolling("k", "t", "36h", "sum"), t=days, x=[1, 2, 4]) == [0, 1, 2]
        assert values(ops.Rolling("k", "t", "36h", "sum", delay="12h"), t=days, x=[1, 2, 4]) == [0, 1, 3]

    def test_times_at_the_ends_of_int64_do_not_wrap(self):
        times = [-(2**63), -(2**63) + 1, 2**63 - 1]
        assert values(ops.Rolling("k", "t", 5), t=times, x=[1, 1, 1]) == [0, 1, 0]

    def test_sums_do_not_drift(self):
        numbers = [1e30, 0.1, 0.2, -1e-30, 5e-324, 0.3, 0.0]
        expected = [ref.float32(float(sum(map(Fraction, numbers[max(0, n - 2) : n])))) for n in range(7)]
        assert values(ops.Rolling("k", "t", 2, "sum"), t=range(7), x=numbers) == expected

    def test_large_integers_are_summed_exactly(self):
        numbers = [2**62 + 1, 2**62 - 2, -(2**62), 0]
        assert values(ops.Rolling("k", "t", 2, "sum"), t=range(4), x=numbers) == [0, 2**62 + 1, 2**63 - 1, -2]
        with pytest.raises(ge.DataError, match=r"sum of column x overflows int64 \(the key 1\)"):
            values(ops.Rolling("k", "t", 2, "sum"), t=range(3), x=[2**62, 2**62, 0])
        assert values(ops.Rolling("k", "t", 2, "mean"), t=range(3), x=pa.array([2**63] * 3, pa.uint64()))[2] == 2.0**63

    @pytest.mark.filterwarnings("ignore:.*null")
    def test_an_infinity_spoils_only_its_windows(self):
        columns = {"t": range(4), "x": [math.inf, -math.inf, 2.0, 0.0]}
        with pytest.raises(ge.DataError, match="Rolling"):
            values(ops.Rolling("k", "t", 1, "sum"), **columns)
        assert values(ops.Rolling("k", "t", 1, "sum", on_nonfinite="null"), **columns) == [0, None, None, 2]

    @pytest.mark.parametrize(
        "column",
        [
            pa.array([-1.5, -2.5, 0.25], pa.float32()),
            pa.array([2**64 - 1, 2**63, 0], pa.uint64()),
            pa.array([True, False, True]),
            pa.array([datetime(2026, 1, day, tzinfo=UTC) for day in (2, 1, 3)]),
        ],
    )
    def test_the_lowest_and_the_highest_keep_their_type(self, column, engine):
        table = pa.table({"k": [1, 1, 1], "t": [0, 1, 2], "x": column})
        found = transform(["x"] >> ops.Rolling("k", "t", "all", ["min", "max"]), table)
        first, second, _ = column.to_pylist()
        assert [own.to_pylist() for own in found.columns] == [[None, first, second], [None, first, first]]
        assert set(found.schema.types) == {column.type}

    def test_a_key_is_a_value_only_when_it_is_alone(self):
        table = pa.table({"k": [1, 1], "t": [0, 1], "x": [5, 6]})
        assert transform(["k", "x"] >> ops.Rolling("k", "t", 9), table).column_names == ["k_x_count_9"]
        assert transform(["k"] >> ops.Rolling("k", "t", 9), table).to_pydict() == {"k_k_count_9": [0, 1]}

    def test_the_past_of_a_label_is_no_label(self):
        label = ["rating"] >> ops.AddTags("target")
        graph = label + (label >> ops.Rolling("user", "ts", 9, "max")) + (label >> ops.History("user", "ts", 2))
        assert ge.Workflow(graph).fit(generated()).output_schema.select_by_tag("target").column_names == ["rating"]

    def test_a_history_shares_a_vocabulary_with_its_items(self):
        table = pa.table({"k": [1, 1, 1], "t": [0, 1, 2], "item": ["a", "b", "b"]})
        seen = ["item"] >> ops.History("k", "t", 5)
        found = ge.Workflow((seen + "item")[[["item", "item_history"]]] >> ops.Categorify()).fit_transform(table)
        assert found.to_pydict() == {"item": [3, 4, 4], "item_history": [[], [3], [3, 4]]}


@pytest.mark.parametrize(
    ("op", "times", "message"),
    [
        (ops.Rolling("k", "t", "1d"), [1_700_000_000_000], "are times in ms. Set `unit` to ms"),
        (ops.Rolling("k", "t", "1d", unit="ms"), [1_700_000_000], "are times in s. Set `unit` to s"),
        (ops.Rolling("k", "t", "1d"), [*range(3000), 1_700_000_000_000], "past the year 3000"),
        (ops.Rolling("k", "t", "1d"), [20260301], "spell dates"),
        (ops.History("k", "t", 2, delay="1m"), [1_700_000_000_000], "Set `unit` to ms"),
        (ops.Rolling("k", "t", 1), ["soon"], "time_format"),
        (ops.Rolling("k", "t", 1), [True], "needs times"),
        (ops.Rolling("k", ["t", "x"], 1), [1], "one column of times"),
        (ops.Rolling("k", "t", 1, where="x + 1"), [1], "`where` needs true or false"),
        (ops.Rolling("k", "t", 1, where="y > 1"), [1], "needs a column 'y'"),
    ],
)
def test_a_time_that_cannot_be_right_is_refused(op, times, message):
    with pytest.raises(ge.GpuEtlError, match=message):
        values(op, t=times, x=[1] * len(times))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ops.Rolling("k", "t", "1 fortnight"), "expected a number or a time"),
        (lambda: ops.Rolling("k", "t", "1M"), "minutes or months"),
        (lambda: ops.Rolling("k", "t", "0d"), "holds no event"),
        (lambda: ops.Rolling("k", "t", []), "windows is empty"),
        (lambda: ops.Rolling("k", "t", 1, "median"), "not one of Rolling's aggregates"),
        (lambda: ops.Rolling("k", "t", 1, delay=-1), "delay"),
        (lambda: ops.History("k", "t", 2, ties="order", delay=1), "which `delay` leaves out"),
        (lambda: ops.History("k", "t", 10**6), "the most is 100,000"),
    ],
)
def test_wrong_options_are_refused(make, message):
    with pytest.raises(ge.WorkflowError, match=message):
        make()


class TestTimeline:
    TABLE = ratings("generated")

    @pytest.mark.parametrize("is_hot", [False, True])
    @pytest.mark.parametrize(
        "take",
        [
            lambda data: data.split({"train": 0.6, "valid": 0.4})["valid"],
            lambda data: data.filter("ts > 0 or ts is None").split(key="user", last={"test": 2})["test"],
            lambda data: data.sample(0.5).split({"a": 0.5, "b": 0.5})["a"].filter("rating > 2"),
        ],
    )
    def test_some_rows_keep_the_values_that_they_have_among_all(self, take, is_hot, monkeypatch):
        expected = transform(FEATURES + LAGS, self.TABLE)
        monkeypatch.setattr(ranges, "HOT_RANGE", 0 if is_hot else 2)
        part = take(in_parts(self.TABLE))
        assert_same(transform(FEATURES + LAGS, part), expected.take(part.to_arrow()["n"]))

    def test_a_filter_before_the_split_takes_events_away(self):
        kept = self.TABLE.filter(pc.field("rating") > 2)
        part = in_parts(self.TABLE).filter("rating > 2").split({"a": 0.5, "b": 0.5})["b"]
        rows = pc.index_in(part.to_arrow()["n"], kept["n"])
        assert_same(transform(FEATURES, part), by_duckdb(kept).take(rows))

    def test_events_go_through_the_operators_before(self):
        liked = ["item", "ts"] >> ops.Filter("rating > 2")
        pauses = liked["ts"] >> ops.TimeSince("user") >> ops.FillMissing(-1) >> ops.History("user", "ts", 2)
        sessions = liked["item"] >> ops.Sessionize("user", "ts", "5h") >> ops.History("session", "ts", 4)
        graph = pauses + sessions + "n"
        part = in_parts(self.TABLE).split({"a": 0.5, "b": 0.5})["b"]
        expected = transform(graph, self.TABLE)
        assert_same(transform(graph, part), expected.filter(pc.is_in(expected["n"], part.to_arrow()["n"])))

    def test_negatives_see_the_past_of_their_row_and_are_no_events(self):
        table = self.TABLE.drop_null()
        graph = (["item"] >> ops.History("user", "ts", 3, ties="order")) + (
            ["y"] >> ops.Rolling("user", "ts", "all", "sum")
        )
        rows = in_parts(table).negatives("user", "item", 2, label="y", copy=["ts"])
        expected = transform(graph, table.append_column("y", pa.array([1] * len(table))))
        assert_same(transform(graph, rows), expected.take([row // 3 for row in range(3 * len(table))]))

    def test_a_join_after_the_negatives_gives_the_events_its_columns(self):
        rows = ge.Dataset(pa.table({"user": [1, 1, 2], "item": [7, 8, 9], "ts": [0, 1, 0]}))
        rows = rows.negatives("user", "item", 1, label="y", copy="ts").join(
            {"item": [7, 8, 9], "brand": list("aba")}, "item"
        )
        found = transform((["y"] >> ops.Rolling(["user", "brand"], "ts", "all")) + "item", rows)
        assert found[:4].to_pydict() == {"user_brand_y_count_all": [0, 0, 0, 1], "item": [7, 9, 8, 9]}

    def test_negatives_with_no_time_are_refused(self):
        with pytest.raises(ge.WorkflowError, match="Add ts to the `copy` of negatives"):
            transform(FEATURES, ge.Dataset(self.TABLE).negatives("user", "item", 1, label="y"))

    def test_so_are_negatives_with_no_key(self):
        rows = ge.Dataset(self.TABLE).negatives("user", "item", 1, label="y", copy="ts")
        with pytest.raises(ge.WorkflowError, match="Add rating to the `copy`"):
            transform(["item"] >> ops.History("rating", "ts", 2), rows)

    def test_a_part_keeps_its_timeline_through_a_workflow_and_a_step(self):
        part = in_parts(self.TABLE).split({"a": 0.5, "b": 0.5})["b"]
        rows = ge.Workflow("*").transform(part).filter("rating > 2")
        assert_same(transform(FEATURES, rows), by_duckdb(self.TABLE).take(rows.to_arrow()["n"]))

    def test_the_order_of_rows_that_were_exploded_after_a_split_is_refused(self):
        rows = ge.Dataset(pa.table({"k": [1], "t": [0], "x": [[1, 2]]})).sample(1).explode("x")
        assert transform(["x"] >> ops.History("k", "t", 2), rows)[0].to_pylist() == [[], []]
        with pytest.raises(ge.WorkflowError, match="Put that step before any split"):
            transform(["x"] >> ops.History("k", "t", 2, ties="order"), rows)

    @pytest.mark.parametrize("op", [ops.Groupby("user", aggs={"ts": "max"}), ops.TargetEncoding("rating")])
    def test_results_that_hold_for_a_part_alone_are_refused(self, op):
        first = ["user"] >> op
        time = "ts_max" if isinstance(op, ops.Groupby) else "ts"
        with pytest.raises(ge.WorkflowError, match=f"follows {type(op).__name__}"):
            ge.Workflow(first >> ops.History("user", time, 2)).fit_transform(
                ge.Dataset(self.TABLE).sample(0.5)
            ).to_arrow()

    def test_a_lag_of_sessions_keeps_to_its_part(self):
        graph = ["rating"] >> ops.Sessionize("user", "ts", "1d") >> ops.DifferenceLag("session")
        part = in_parts(self.TABLE).split({"a": 0.5, "b": 0.5})["b"]
        assert_same(transform(graph, part), transform(graph, part.to_arrow()))


class TestEarlier:
    TABLE = pa.table({"user": [1, 1, 1], "ts": [0, 1, 2], "item": [7, 8, 9], "click": [1, 0, 1]})
    GRAPH = (
        (["click"] >> ops.Rolling("user", "ts", "all", "sum"))
        + (["item"] >> ops.History("user", "ts", 5))
        + (["click"] >> ops.AddTags("target"))
    )

    @pytest.fixture
    def workflow(self):
        return ge.Workflow(self.GRAPH).fit(self.TABLE)

    def test_serving_needs_it(self, workflow):
        row = {"user": 1, "ts": 9, "item": 3}
        for serve in lambda: workflow.transform_row(row), lambda: workflow.transform_rows([row]):
            with pytest.raises(ge.WorkflowError, match=r"Give the events as `earlier`, or `earlier=\[\]`"):
                serve()
        assert workflow.transform_row(row, earlier=[]) == {"user_click_sum_all": 0, "item_history": []}

    def test_it_takes_any_kind_of_data(self, workflow, here):
        ge.Dataset(self.TABLE).to_parquet("events")
        (here / "events.csv").write_text("user,ts,item,click\n1,0,7,1\n1,1,8,0\n1,2,9,1\n")
        table = self.TABLE
        kinds = [table, table.to_pandas(), table.to_pylist(), table.to_pydict(), [table[:1], ge.Dataset(table[1:])]]
        for earlier in *kinds, "events", ["events.csv"], ge.Workflow("*").transform(ge.Dataset(table)):
            found = workflow.transform_rows([{"user": 1, "ts": 9, "item": 3}], earlier=earlier)
            assert found == [{"user_click_sum_all": 2, "item_history": [7, 8, 9]}]

    def test_rows_that_lack_a_column_are_no_events_for_the_operator_that_needs_it(self, workflow):
        earlier = [{"user": 1, "ts": 0, "item": 7, "click": 1}, {"user": 1, "ts": 1, "item": 8}]
        found = workflow.transform(pa.table({"user": [1, 1], "ts": [5, 6], "item": [3, 4]}), earlier=earlier)
        assert found.to_pydict() == {"user_click_sum_all": [1, 1], "item_history": [[7, 8], [7, 8, 3]]}

    def test_data_with_no_events_at_all_is_refused(self, workflow):
        with pytest.raises(ge.WorkflowError, match="Rolling needs click of its events"):
            workflow.transform(self.TABLE.drop(["click"]))
        with pytest.raises(ge.WorkflowError, match="earlier lacks"):
            workflow.transform(self.TABLE, earlier=self.TABLE.rename_columns(list("abcd")))

    def test_no_event_counts_twice(self, workflow, here):
        for row in range(3):
            ge.Dataset(self.TABLE[row : row + 1]).to_parquet(f"day_{row}")
        expected = workflow.transform(self.TABLE)[2:]
        assert_same(
            workflow.transform(ge.Dataset("day_2"), earlier=[ge.Dataset("day_*"), ge.Dataset("day_0")]), expected
        )
        parts = ge.Dataset(self.TABLE).split(column="ts", boundaries={"valid": 2})
        assert_same(workflow.transform(parts["valid"], earlier=parts["train"]), expected)

    @pytest.mark.parametrize(
        "step",
        [lambda rows: rows.filter("item > 0"), lambda rows: rows.sample(1, weight="w"), ge.Workflow("*").transform],
    )
    def test_nor_does_one_that_went_through_the_same_step(self, workflow, step, here):
        for row in range(3):
            ge.Dataset(self.TABLE[row : row + 1]).to_parquet(f"day_{row}")
        found = workflow.transform(step(ge.Dataset("day_1")), earlier=step(ge.Dataset("day_*")))
        assert_same(found, workflow.transform(self.TABLE)[1:2])
        lags = transform(["ts"] >> ops.DifferenceLag("user", [1, -1]), ge.Dataset("day_1"), earlier="day_*")
        assert list(lags.to_pydict().values()) == [[1], [-1]]

    def test_rows_that_it_shares_with_a_frame(self, workflow):
        expected = workflow.transform(self.TABLE)
        assert_same(workflow.transform(self.TABLE, earlier=self.TABLE), expected)
        rows = ge.Dataset(self.TABLE)
        assert_same(workflow.transform(rows.filter("ts == 2"), earlier=rows.filter("ts < 2")), expected[2:])
        with pytest.raises(ge.WorkflowError, match="would count twice"):
            workflow.transform(rows.filter("ts == 2"), earlier=rows)

    def test_each_of_two_workflows_keeps_its_own(self, workflow):
        first = workflow.transform(ge.Dataset(self.TABLE[2:]), earlier=self.TABLE[:2])
        assert_same(ge.Workflow("*").transform(first, earlier=[]), workflow.transform(self.TABLE)[2:])

    def test_another_unit_or_another_name_for_the_key_is_refused(self, workflow):
        row = {"user": 1, "ts": 1_700_000_000, "item": 3, "click": 1}
        with pytest.raises(ge.DataError, match="holds s since 1970, but ms since 1970 in earlier"):
            workflow.transform_row(row, earlier=row | {"ts": 1_600_000_000_000})
        with pytest.raises(ge.WorkflowError, match=r"earlier lacks user, by which .* Did you mean 'users'"):
            workflow.transform_row(row, earlier={"users": 1, "ts": 0, "item": 3, "click": 1})

    def test_no_guess_merges_its_keys(self, here):
        (here / "new.csv").write_text("user,ts\n7,9\n")
        (here / "old.csv").write_text("user,ts\n7,1\n007,2\n")
        assert transform(["ts"] >> ops.History("user", "ts", 5), "new.csv", earlier="old.csv")[0].to_pylist() == [[1]]

    def test_a_weight_is_not_needed_for_serving(self):
        workflow = ge.Workflow(["item", "w"]).fit(ge.Dataset(self.TABLE).sample(1, weight="w"))
        assert workflow.transform_row({"item": 3}) == {"item": 3}

    def test_a_filter_on_an_absent_label_is_refused(self):
        clicked = ["item", "click"] >> ops.Filter("click == 1")
        graph = (clicked["item"] >> ops.History("user", "ts", 5)) + (["click"] >> ops.AddTags("target"))
        with pytest.raises(ge.WorkflowError, match="Choose its events with `where`"):
            ge.Workflow(graph).fit(self.TABLE).transform(self.TABLE.drop(["click"]), earlier=self.TABLE)


small = st.integers(0, 3) | st.none()
LOGS = st.lists(st.tuples(small, small, st.floats(-9, 9, width=32), st.integers(0, 6)), min_size=2, max_size=14)
LABELLED = (
    (["y"] >> ops.Rolling("user", "ts", [2, "all"], AGGREGATES))
    + (["y", "item"] >> ops.History("user", "ts", 3, where="y > 0"))
    + (["ts"] >> ops.TimeSince("item", where="y > 0"))
)


def as_table(rows):
    types = {"user": pa.int64(), "item": pa.int64(), "y": pa.float64(), "ts": pa.int64()}
    return pa.Table.from_pylist([dict(zip(types, row, strict=True)) for row in rows], pa.schema(types))


@settings(max_examples=40)
@given(LOGS, st.data())
def test_changing_a_label_changes_no_feature_at_or_before_its_time(rows, data):
    changed = data.draw(st.integers(0, len(rows) - 1))
    user, item, label, time = rows[changed]
    other = [*rows[:changed], (user, item, -label or 1.0, time), *rows[changed + 1 :]]
    not_later = pa.array([row[3] <= time for row in rows])
    first, second = (transform(LABELLED, as_table(own)).filter(not_later) for own in (rows, other))
    assert_same(first, second)


@settings(max_examples=20)
@given(LOGS)
def test_serving_with_earlier_gives_the_values_of_one_job(rows):
    table = as_table(rows)
    workflow = ge.Workflow(LABELLED).fit(table)
    expected = workflow.transform(table).to_pylist()
    for time in {row[3] for row in rows}:
        now = [number for number, row in enumerate(rows) if row[3] == time]
        candidates = table.take(now).drop(["y"]).to_pylist()
        served = workflow.transform_rows(candidates, earlier=table.filter(pc.field("ts") < time).to_pylist())
        assert served == [expected[number] for number in now]
