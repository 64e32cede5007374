"""What must hold for every operator."""

import json
import math

import pyarrow as pa
import pytest

import gpu_etl as ge
from gpu_etl import ops
from gpu_etl.ops.registry import key_of
from tests import reference as ref
from tests.shortcuts import written

INTS = [3, None, 0, 7, 3, 12, None, 3, 7, 1]
FLOATS = [0.5, None, math.nan, 2.25, 0.5, 9.0, 0.0, None, 1e-3, 4.0]
WORDS = ["b", None, "é", "a", "b", "", "é", None, "zebra crossing", "b"]


def each(function):
    return lambda _, values: [None if v is None else function(v) for v in values]


def spread_in_two(fitted, values):
    half = (len(set(fitted) - {None}) + 1) // 2
    return [None if id < 3 else (id - 3) % 2 * half + (id - 3) // 2 for id in ref.categorify(fitted, values)]


# An operator, its options, the columns that it is tried on, and its definition as f(fitted values, values).
CASES = [
    (ops.Categorify, {}, [INTS, FLOATS, WORDS], ref.categorify),
    (
        ops.Categorify,
        {"max_size": 7, "num_buckets": 3, "dtype": "int32"},
        [INTS, WORDS],
        lambda fitted, values: ref.categorify(fitted, values, max_size=7, num_buckets=3),
    ),
    (ops.FillMissing, {"fill_val": -1}, [INTS, FLOATS], lambda _, values: ref.fill(values, -1)),
    (ops.FillMissing, {"fill_val": "?"}, [WORDS], lambda _, values: ref.fill(values, "?")),
    (ops.Clip, {"min_value": 1, "max_value": 7.5}, [INTS, FLOATS], each(lambda v: min(max(v, 1), 7.5))),
    (ops.LogOp, {"offset": 2}, [INTS, FLOATS], each(lambda v: ref.float32(math.log(v + 2)))),
    (ops.Normalize, {}, [INTS, FLOATS], ref.normalize),
    (ops.AddMetadata, {"tags": ["item"], "properties": {"unit": "s"}}, [INTS, WORDS], each(lambda v: v)),
    (ops.Rename, {"postfix": "_new"}, [FLOATS, WORDS], each(lambda v: v)),
    (ops.OffsetIds, {}, [WORDS], ref.categorify),
    (ops.SpreadIds, {"partitions": 2}, [INTS], spread_in_two),
]
ON_IDS = ops.OffsetIds, ops.SpreadIds  # a Categorify goes first


class Case:
    def __init__(self, kind, options, values, definition):
        self.kind, self.options, self.definition = kind, options, definition
        self.table, self.values = pa.table({"x": values}), ref.nan_to_null(values)
        self.expected = definition(self.values, self.values)

    def workflow(self):
        return ge.Workflow((["x"] >> ops.Categorify() if self.kind in ON_IDS else ["x"]) >> self.kind(**self.options))


ALL = [Case(kind, options, values, definition) for kind, options, columns, definition in CASES for values in columns]


@pytest.fixture(params=ALL, ids=lambda case: f"{case.kind.__name__}-{case.table['x'].type}")
def case(request, engine):
    return request.param


def test_every_operator_is_in_the_battery():
    assert {case.kind.__name__ for case in ALL} == set(ops.__all__)


@pytest.mark.parametrize("part_size", [1, 30, "1MB"])
def test_any_partitioning_gives_the_definition(case, part_size):
    result = case.workflow().fit_transform(ge.Dataset(case.table, part_size=part_size)).to_arrow()
    assert result[0].to_pylist() == case.expected


def test_the_schema_tells_the_truth(case):
    workflow = case.workflow().fit(case.table)
    [column], result = workflow.output_schema, workflow.transform(case.table)
    assert result.schema == pa.schema({column.name: column.dtype})


def test_one_row_and_no_rows(case):
    workflow = case.workflow().fit(case.table)
    assert [workflow.transform(case.table[n : n + 1])[0][0].as_py() for n in range(10)] == case.expected
    assert workflow.transform(case.table[:0]) == workflow.transform(case.table)[:0]


@pytest.mark.filterwarnings("ignore:.*found only nulls")
@pytest.mark.parametrize("rows", [0, 3])
def test_a_fit_on_nothing_but_nulls(case, rows):
    workflow = case.workflow().fit(pa.table({"x": pa.nulls(rows, case.table["x"].type)}))
    assert workflow.transform(case.table)[0].to_pylist() == case.definition([], case.values)


def test_lists_go_element_by_element(case):
    def nested(v):
        return [v[:3], None, [], v[3:]]

    table = pa.table({"x": nested(case.table["x"].to_pylist())})
    result = case.workflow().fit_transform(ge.Dataset(table, part_size=40)).to_arrow()
    assert result[0].to_pylist() == nested(case.expected)


def test_save_and_load(case, tmp_path):
    workflow = case.workflow().fit(case.table)
    workflow.save(tmp_path / "saved")
    loaded = ge.Workflow.load((tmp_path / "saved").rename(tmp_path / "moved"))
    assert loaded.transform(case.table)[0].to_pylist() == case.expected
    assert (loaded.input_schema, loaded.output_schema) == (workflow.input_schema, workflow.output_schema)


def test_the_workflow_file_says_the_same(case, here):
    ge.Dataset(case.table).to_parquet("data")
    features = [{"columns": ["x"], "ops": [*["categorify"] * (case.kind in ON_IDS), {key_of(case.kind): case.options}]}]
    (here / "job.yaml").write_text(json.dumps({"inputs": {"a": "data"}, "features": features, "output": "out"}))
    ge.submit("job.yaml")
    assert written("out/a")[0].to_pylist() == case.expected
