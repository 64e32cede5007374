"""Vocabularies that add up a value's counts over several updates."""

import random
from collections import Counter
from datetime import datetime
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import gpu_etl as ge
from gpu_etl import ops
from tests.jobs import TIGHT

pytestmark = [pytest.mark.usefixtures("here"), pytest.mark.filterwarnings("ignore:Some new values stay unknown")]


def night(values):
    return pa.table({"k": list(values)})


def entries(workflow):
    return workflow.vocabulary("k").values.tolist()


def rare_rows(workflow):
    workflow.save("saved", overwrite=True)
    files = sorted(Path("saved").glob("vocabulary_rare-*"))
    return [tuple(row.values()) for file in files for row in pq.read_table(file).to_pylist()]


def test_twice_a_night_reaches_three_on_the_second_night(engine):
    ge.Workflow(["k"] >> ops.Categorify(freq_threshold=3)).fit(night("aaabbc")).save("first")
    workflow = ge.Workflow.load("first")
    assert entries(workflow) == [["a", 3, 3]]
    with pytest.warns(ge.GpuEtlWarning, match=": 1 in k"):
        assert entries(workflow.partial_fit(night("bbd"))) == [["a", 3, 3], ["b", 4, 4]]
    assert rare_rows(workflow) == [("d", 1, 0), ("c", 1, 1)]
    assert rare_rows(workflow.partial_fit(night("bbd"))) == [("d", 1, 0), ("c", 1, 1)]  # those rows are known
    assert entries(workflow.partial_fit(night("ccdd")))[2:] == [["c", 5, 3], ["d", 6, 3]]
    assert rare_rows(workflow) == []


@pytest.mark.parametrize("options", [{"max_rare": 0}, {"max_size": 4}], ids=["when asked", "when no value can enter"])
def test_no_counts_are_kept(options):
    workflow = ge.Workflow(["k"] >> ops.Categorify(freq_threshold=3, **options)).fit(night("aaabb"))
    assert rare_rows(workflow) == []
    assert entries(workflow.partial_fit(night("bbc"))) == [["a", 3, 3]]


@pytest.mark.parametrize("value", [1.5, 2**63, datetime(2020, 1, 1)], ids=repr)
def test_counts_of_any_type_outlive_a_save(value):
    values = pa.array([value], {int: pa.uint64(), datetime: pa.timestamp("s")}.get(type(value)))
    ge.Workflow(["k"] >> ops.Categorify(freq_threshold=3)).fit(pa.table({"k": values})).save("first")
    assert entries(ge.Workflow.load("first").partial_fit(pa.table({"k": values.take([0, 0])}))) == [[value, 3, 3]]


@pytest.mark.parametrize("where", ["in one piece", "in shards", pytest.param("on a cluster", marks=pytest.mark.slow)])
def test_the_bound_drops_the_longest_unseen_first(where, request):
    threshold, bound = 4, 700
    rng = random.Random(0)
    settings = TIGHT if where == "in shards" else {}
    if where == "on a cluster":
        settings = {"scheduler": request.getfixturevalue("scheduler")}
    workflow = ge.Workflow(["k"] >> ops.Categorify(freq_threshold=threshold, max_rare=bound))
    vocabulary, rare = {}, []
    for size in 2500, 400, 1500:
        values = [rng.randrange(1500) for _ in range(size)]
        counts = Counter(values)
        totals = counts + Counter({value: count for value, count, _ in rare})
        ages = {value: age + 1 for value, _, age in rare if value not in counts}
        for value in sorted(totals, key=lambda value: (-totals[value], value)):
            if value in vocabulary or totals[value] >= threshold:
                vocabulary[value] = vocabulary.get(value, 0) + totals[value]
        rare = [(value, count, ages.get(value, 0)) for value, count in totals.items() if value not in vocabulary]
        rare = sorted(rare, key=lambda row: (row[2], -row[1], row[0]))[:bound]

        with ge.cluster(**settings):
            workflow.partial_fit(ge.Dataset(night(values), part_size=4000))
        assert entries(workflow) == [[value, id, count] for id, (value, count) in enumerate(vocabulary.items(), 3)]
        assert rare_rows(workflow) == rare
