"""Times keep their order, their unit and their zone, however they are spelt."""

import random
from datetime import UTC, date, datetime, timedelta, timezone
from pathlib import Path
from zoneinfo import ZoneInfo

import pandas as pd
import pyarrow as pa
import pytest

import gpu_etl as ge
from gpu_etl import ops
from tests.shortcuts import run

pytestmark = pytest.mark.usefixtures("here")

TOKYO = ZoneInfo("Asia/Tokyo")
# In the order of time, which is not their order as text.
RISING = [
    "2026-03-01T08:00+09:00",
    "2026-03-01",
    "2026-03-01T09:30Z",
    "2026-03-01 10:00:00 UTC",
    "2026-03-01 10:00:00.25",
]
AMERICAN = ["11/9/2019 9:05:58 AM", "11/9/2019 10:00:00 AM", "11/10/2019 8:00:00 AM"]
HISTORY = ["user", "item"] >> ops.Groupby("user", "ts")


def events(times, **options):
    """One user's events, stored last first. An item is its event's place among these times."""
    table = pa.table({"user": [1] * len(times), "ts": times[::-1], "item": list(range(len(times)))[::-1]})
    return ge.Dataset(table, **options)


def result(graph, data):
    return ge.Workflow(graph).fit_transform(ge.Dataset(data)).to_arrow().to_pydict()


def items(part):
    return sorted(part.to_arrow()["item"].to_pylist())


def test_iso_text_is_a_time_wherever_it_orders_rows(engine):
    data = events(RISING)
    assert result(HISTORY, data)["item_list"] == [[0, 1, 2, 3, 4]]
    assert result(["item"] >> ops.DifferenceLag("user", sort_cols="ts"), data)["item_difference_lag_1"] == [
        1,
        1,
        1,
        1,
        None,
    ]
    assert result(["item"] >> ops.Sessionize("user", "ts", "45m"), data)["session"] == [2, 2, 2, 1, 0]
    assert result(["item"] >> ops.Filter("ts >= '2026-03-01T10:00'"), data)["item"] == [4, 3]
    ends = result(["ts"] >> ops.Groupby("user", aggs=["min", "max"]), data)
    assert ends == {"ts_min": RISING[:1], "ts_max": RISING[-1:]}
    capped = result(["ts"] >> ops.Expression("min(ts, '2026-03-01T09:45')"), data)
    assert capped["ts"] == ["2026-03-01T09:45"] * 2 + RISING[2::-1]
    assert items(data.split(key="user", column="ts", last={"test": 2})["test"]) == [3, 4]
    for boundary in ("2026-03-01T00:00", date(2026, 3, 1)):
        assert items(data.split(column="ts", boundaries={"valid": boundary})["valid"]) == [1, 2, 3, 4]


def test_iso_text_sorts_as_python_sorts_its_times():
    chance, texts = random.Random(0), set()
    for _ in range(300):
        zone = timezone(timedelta(minutes=30 * chance.randrange(-20, 20)))
        moment = datetime(2026, 3, 1, tzinfo=UTC) + timedelta(microseconds=chance.randrange(10**11))
        texts.add(moment.astimezone(zone).isoformat(chance.choice("T "), chance.choice(["seconds", "microseconds"])))
    rising = sorted(texts, key=datetime.fromisoformat)
    assert result(HISTORY, events(rising, part_size=500))["item_list"] == [list(range(len(rising)))]


@pytest.mark.parametrize(
    "time",
    [
        AMERICAN[0],
        "09.11.2019",
        "2019-1-9",
        "2019-11-09 9:05",
        "Nov 9, 2019",
        "9-Nov-19",
        "09NOV2019:10:00",
        "11 9, 2019",
        "9:05",
    ],
)
@pytest.mark.parametrize(
    "order",
    [
        lambda data: result(HISTORY, data),
        lambda data: result(["ts"] >> ops.Groupby("user", aggs="max"), data),
        lambda data: result(["item"] >> ops.Sessionize("user", "ts", "30m"), data),
        lambda data: result(["item"] >> ops.Filter("ts > '2019-01-01'"), data),
        lambda data: items(data.split(key="user", column="ts", last={"test": 1})["test"]),
        lambda data: items(data.split(column="ts", boundaries={"valid": "2019-01-01"})["valid"]),
    ],
    ids=["history", "max", "sessions", "filter", "last", "boundary"],
)
def test_other_spellings_stop_and_name_time_format(order, time):
    with pytest.raises(ge.DataError, match="time_format"):
        order(events([time, time]))


def test_a_pattern_settles_another_spelling():
    pattern = "%m/%d/%Y %I:%M:%S %p"
    assert result(HISTORY, events(AMERICAN, time_format={"ts": pattern}))["item_list"] == [[0, 1, 2]]
    assert run(ops.DateParts("hour", format=pattern), AMERICAN, column="x_hour").to_pylist() == [9, 10, 8]
    assert run(ops.Cast("date", format="%Y%m%d"), [20220408, None]).to_pylist() == [date(2022, 4, 8), None]
    with pytest.raises(ge.DataError, match=r"ISO 8601.*`format`"):
        run(ops.DateParts("hour"), AMERICAN)
    with pytest.raises(ge.DataError, match=r"20221308 .*row 2"):
        run(ops.Cast("date", format="%Y%m%d"), [20220408, 20221308])


def test_text_that_is_no_time_sorts_as_text():
    assert result(HISTORY, events(["1.2.10", "1.2.9", "Marble 7", "a"]))["item_list"] == [[0, 1, 2, 3]]
    assert result(HISTORY, events(["10-11-12", "9-11-12"], dtypes={"ts": "string"}))["item_list"] == [[0, 1]]


def test_numbers_that_a_stray_word_made_text_order_no_rows():
    Path("log.csv").write_text("user,ts,item\n1,100,2\n1,9,0\n1,10,1\n1,1000,3\n1,soon,4\n")
    with pytest.warns(ge.GpuEtlWarning, match="read as text"):
        text = ge.Dataset("log.csv")
    for data in (text, ge.Dataset(pd.read_csv("log.csv"))):
        with pytest.raises(ge.DataError, match=r"(?s)'soon'.*`null_values`"):
            result(HISTORY, data)
        with pytest.raises(ge.DataError, match="'soon'"):
            data.split(key="user", column="ts", last={"test": 1})
    assert result(HISTORY, ge.Dataset("log.csv", null_values=["soon"]))["item_list"] == [[0, 1, 2, 3, 4]]


def test_numbers_that_are_stored_as_text_order_no_rows_until_they_have_a_type():
    seconds = ["999999999", "1000000000"]
    with pytest.raises(ge.DataError, match="'1000000000' beside '999999999'"):
        result(HISTORY, events(seconds))
    assert result(HISTORY, events(seconds, dtypes={"ts": "int64"}))["item_list"] == [[0, 1]]
    assert result(HISTORY, events(["007", "010"]))["item_list"] == [[0, 1]]


@pytest.mark.parametrize(("unit", "per_second"), [("ms", 10**3), ("us", 10**6), ("ns", 10**9)])
def test_numbers_in_another_unit_stop_until_it_is_given(unit, per_second):
    data = events([(1_649_408_076 + seconds) * per_second for seconds in (0, 10, 5000)])
    for op in (ops.Sessionize("user", "ts", "30m"), ops.DateParts()):
        with pytest.raises(ge.DataError, match="`unit`"):
            result(["ts"] >> op, data)
    for op in (ops.Sessionize("user", "ts", "30m", unit=unit), ops.Sessionize("user", "ts", 1800 * per_second)):
        assert result(["ts"] >> op, data)["session"] == [1, 0, 0]


@pytest.mark.parametrize(
    ("numbers", "pattern", "years"),
    [
        ([20220408, 20230501], "%Y%m%d", [2022, 2023]),
        ([28022026, 1032026], "%d%m%Y", [2026, 2026]),
        ([14102100, 14103023], "%y%m%d%H", [2014, 2014]),
        ([2022040812, 2022040900], "%Y%m%d%H", [2022, 2022]),
    ],
)
def test_numbers_that_spell_dates_stop_and_name_their_pattern(numbers, pattern, years):
    for op in (ops.DateParts("year"), ops.Sessionize("user", "ts", "1d")):
        with pytest.raises(ge.WorkflowError, match=f"'{pattern}'"):
            result(["ts"] >> op, events(numbers))
    assert run(ops.DateParts("year", format=pattern), numbers, column="x_year").to_pylist() == years
    as_seconds = [datetime.fromtimestamp(number, UTC).year for number in numbers]
    assert run(ops.DateParts("year", unit="s"), numbers, column="x_year").to_pylist() == as_seconds


@pytest.mark.parametrize("unknown", [-1, 0, 99999999])
def test_a_placeholder_does_not_hide_spelt_dates(unknown):
    with pytest.raises(ge.WorkflowError, match="spell dates"):
        run(ops.DateParts("year"), [20220408, unknown])


def test_numbers_that_count_days_do_not_all_fall_on_one_day():
    with pytest.raises(ge.WorkflowError, match="count days"):
        run(ops.DateParts("month"), [19_090, 19_113])


def test_text_with_no_offset_is_in_the_zone_of_its_column(engine):
    times = [datetime(2026, 3, 11, 23, tzinfo=TOKYO), datetime(2026, 3, 12, 1, tzinfo=TOKYO)]
    data = events(times)
    assert result(["ts"] >> ops.Cast("date"), data)["ts"] == [date(2026, 3, 12), date(2026, 3, 11)]
    assert result(["item"] >> ops.Filter("ts >= '2026-03-12'"), data)["item"] == [1]
    assert result(["item"] >> ops.Filter("ts >= '2026-03-12T00:00Z'"), data)["item"] == []
    for boundary in ("2026-03-12", date(2026, 3, 12), datetime(2026, 3, 12), datetime(2026, 3, 11, 15, tzinfo=UTC)):
        assert items(data.split(column="ts", boundaries={"valid": boundary})["valid"]) == [1]
    days = pa.table({"ts": times, "day": [date(2026, 3, 12)] * 2})
    assert result(["ts"] >> ops.Expression("ts - day if ts >= day else -1.0"), days)["ts"] == [-1, 3600]
    declared = events(["2026-03-11 23:00", "2026-03-11T16:00Z"], dtypes={"ts": "timestamp[s, tz=Asia/Tokyo]"})
    assert declared.to_arrow()["ts"].to_pylist() == times[::-1]


@pytest.mark.parametrize("zone", ["Europe/Oslo", "America/Sao_Paulo", "Australia/Lord_Howe"])
def test_summer_time_follows_zoneinfo_in_any_year(zone):
    starts = [int(datetime(year, 1, 1, tzinfo=UTC).timestamp()) for year in (1985, 2026, 2038, 2100)]
    seconds = [start + offset for start in starts for offset in range(0, 365 * 86400, 5 * 3600 + 60)]
    hours = run(ops.DateParts("hour", timezone=zone), seconds, column="x_hour").to_pylist()
    assert hours == [datetime.fromtimestamp(own, ZoneInfo(zone)).hour for own in seconds]


def test_a_span_from_nat_is_null():
    frame = pd.DataFrame({"a": pd.to_datetime(["2024-01-03", "2024-01-05"]), "b": pd.to_datetime(["2024-01-01", None])})
    assert result(["a", "b"] >> ops.Expression("a - b", "age"), frame) == {"age": [2 * 86400, None]}
