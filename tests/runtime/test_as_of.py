"""A join as of a time gives the same rows whether its table is held or exchanged."""

import random

import pyarrow as pa
import pytest

import gpu_etl as ge
from gpu_etl.execution.prepare import held_as_of

KEYS = {
    "integers": {"k": [0, 1, -(2**63), 2**62, None]},
    "floats": {"k": [0.0, -0.0, 1.5, 1e300, None]},
    "text": {"k": ["", "a", "a longer key than a word", "é", None]},
    "two columns": {"k": ["a", "b", None], "j": [True, False, None]},
}
TIMES = {
    "integers": [-(2**63), -3, 0, 1, 2, 3, 5, 8, 2**63 - 1, None],
    "floats": [-2.5, -0.0, 0.0, 0.5, 1.0, 2.5, 3.0, 9.0, None],
}


@pytest.fixture
def tables_held(monkeypatch):
    """Whether each join has held its table."""
    found = []
    hold = held_as_of.hold

    def watched(*arguments):
        table = hold(*arguments)
        found.append(table is not None)
        return table

    monkeypatch.setattr(held_as_of, "hold", watched)
    return found


def draw(choices, rows, seed):
    chooser = random.Random(seed)
    return {name: chooser.choices(values, k=rows) for name, values in choices.items()}


def latest(row, table, keys, tolerance):
    """Find a row's match by its definition."""
    if any(row[name] is None for name in (*keys, "t")):
        return None
    candidates = [
        other
        for other in table
        if all(other[name] == row[name] for name in keys)
        and other["t"] is not None
        and 0 <= row["t"] - other["t"] <= (float("inf") if tolerance is None else tolerance)
    ]
    return max(reversed(candidates), key=lambda other: other["t"], default=None)


@pytest.mark.parametrize("is_held", [True, False])
@pytest.mark.parametrize(("times", "tolerance"), [("integers", None), ("integers", 2), ("floats", 1.5)])
@pytest.mark.parametrize("keys", KEYS)
def test_each_row_gets_its_latest_match(keys, times, tolerance, is_held, engine, tables_held, monkeypatch):
    if not is_held:
        monkeypatch.setattr(held_as_of, "BUDGET_DIVISOR", 2**62)
    choices = KEYS[keys] | {"t": TIMES[times]}
    rows = pa.table(draw(choices, 80, seed=1))
    values = {"v": [str(number) if number % 5 else None for number in range(24)], "w": [[n] for n in range(24)]}
    table = pa.table(draw(choices, 24, seed=2) | values)

    joined = ge.Dataset(rows, part_size=600).join(table, list(KEYS[keys]), time="t", tolerance=tolerance).to_arrow()

    matches = [latest(row, table.to_pylist(), KEYS[keys], tolerance) for row in rows.to_pylist()]
    assert joined.select(["v", "w"]).to_pydict() == {name: [own and own[name] for own in matches] for name in "vw"}
    assert set(tables_held) == {is_held}


def test_wide_values_and_a_table_without_events_are_exchanged(tables_held):
    rows = ge.Dataset(pa.table({"k": [1, 2], "t": [5, 5]}))
    vector = [0.5] * 256
    assert rows.join({"k": [1], "t": [0], "v": [vector]}, "k", time="t").to_arrow()["v"].to_pylist() == [vector, None]
    no_events = {"k": [1, None], "t": [None, 0], "v": [7, 8]}
    assert rows.join(no_events, "k", time="t", min_match_rate=0).to_arrow()["v"].to_pylist() == [None, None]
    assert set(tables_held) == {False}


BEYOND_INT64 = pa.array([1, 2**63], pa.uint64())
ISO_DAYS = ["2024-01-01", "2024-01-02"]


@pytest.mark.parametrize(
    ("rows", "table", "time", "message"),
    [
        ({"k": BEYOND_INT64}, {"k": [1, 2]}, None, f"k: it holds {2**63} .*row 2.*one type"),
        ({"k": [1, 2**53 + 1]}, {"k": [1.0, 2.0]}, None, f"k: it holds {2**53 + 1} .*row 2.*one type"),
        ({"k": [1, 2], "t": [5, 5]}, {"k": BEYOND_INT64, "t": [1, 1]}, "t", f"k: it holds {2**63} .*one type"),
        ({"k": [1, 2], "t": BEYOND_INT64}, {"k": [1, 2], "t": [1, 1]}, "t", f"t: it holds {2**63} .*one type"),
        ({"k": [1, 2], "t": ISO_DAYS}, {"k": [1], "t": ["01/02/2023"]}, "t", "t: it holds '01/02/2023' .*time_format"),
    ],
)
def test_a_value_that_the_sides_cannot_be_compared_in_is_blamed_on_the_join(rows, table, time, message):
    joined = ge.Dataset(pa.table(rows)).join(ge.Dataset(pa.table(table)), on="k", time=time)
    with pytest.raises(ge.DataError, match=f"(?s)The join cannot compare column {message}"):
        joined.to_arrow()
