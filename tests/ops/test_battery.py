"""What must hold for every operator."""

import json

import pyarrow as pa
import pytest

import gpu_etl as ge
from gpu_etl import ops
from gpu_etl.engines.arrow_types import arrow_schema
from gpu_etl.ops.registry import OPERATORS, key_of
from gpu_etl.tools.verification import verify_path
from tests.ops.cases import CASES, TABLE
from tests.shortcuts import written

pytestmark = pytest.mark.filterwarnings("ignore:Groupby dropped")


def name_of(case):
    return f"{case.kind.__name__}-{CASES.index(case)}"


def problems_in(folder):
    return [problem for verdict in verify_path(str(folder)) for problem in verdict["problems"]]


@pytest.fixture(params=CASES, ids=name_of)
def case(request, engine):
    return request.param


def test_every_operator_is_in_the_battery():
    assert {case.kind for case in CASES} >= set(OPERATORS.values())


@pytest.mark.parametrize("rows", [4, *(pytest.param(rows, marks=pytest.mark.twin_on_rapids) for rows in (1, 100))])
def test_any_partitioning_gives_the_definition(case, rows):
    data = ge.Dataset(case.table, part_size=-(-rows * case.table.nbytes // len(case.table)))
    assert case.workflow().fit_transform(data).to_arrow().to_pylist() == case.expected


@pytest.mark.twin_on_rapids
def test_a_tiny_budget_gives_the_definition(case, engine):
    with ge.cluster(engine=engine.name, processes=False, workers=1, memory_limit="1kB"):
        result = case.workflow().fit_transform(ge.Dataset(case.table, part_size=case.table.nbytes // 2)).to_arrow()
    assert result.to_pylist() == case.expected


@pytest.mark.twin_on_rapids
def test_a_few_rows_and_none_have_the_schemas_types(case):
    workflow = case.workflow().fit(case.table)
    for rows in 0, 1, 3:
        result = workflow.transform(case.table[:rows])
        assert result.to_pylist() == case.definition(case.rows, case.rows[:rows])
        assert result.schema == arrow_schema(workflow.output_schema)


@pytest.mark.parametrize("case", CASES, ids=name_of)
def test_serving_gives_the_definition(case):
    workflow = case.workflow().fit(case.table)
    assert workflow.transform_rows(case.table.to_pylist(), earlier=[]) == case.expected
    for given, row in zip(case.table.to_pylist(), case.rows, strict=True) if case.by_row else ():
        assert workflow.transform_row(given, earlier=[]) == next(iter(case.definition(case.rows, [row])), None)


@pytest.mark.twin_on_rapids
@pytest.mark.filterwarnings("ignore:.*found only nulls")
@pytest.mark.parametrize("rows", [0, 3])
def test_nothing_but_nulls(case, rows):
    nulls = pa.table({field.name: pa.nulls(rows, field.type) for field in case.table.schema})
    workflow, blank = case.workflow().fit(nulls), nulls.to_pylist()
    assert workflow.transform(case.table).to_pylist() == case.definition(blank, case.rows)
    assert workflow.transform(nulls).to_pylist() == case.definition(blank, blank)


@pytest.mark.parametrize("case", [case for case in CASES if case.by_element], ids=name_of)
def test_lists_go_element_by_element(case, engine):
    def nested(v):
        return [v[:3], None, [], v[3:]]

    table = pa.table({"x": nested(case.table["x"].to_pylist())})
    result = case.workflow().fit_transform(ge.Dataset(table, part_size=40)).to_arrow()
    assert result[0].to_pylist() == nested([value for row in case.expected for value in row.values()])


@pytest.mark.parametrize("case", CASES, ids=name_of)
def test_save_and_load(case, tmp_path):
    workflow = case.workflow().fit(case.table)
    workflow.save(tmp_path / "saved")
    loaded = ge.Workflow.load((tmp_path / "saved").rename(tmp_path / "moved"), trust_code=True)
    assert loaded.transform(case.table).to_pylist() == case.expected
    assert (loaded.input_schema, loaded.output_schema) == (workflow.input_schema, workflow.output_schema)


@pytest.mark.parametrize("case", CASES, ids=name_of)
def test_verify_passes_an_output_of_nulls_and_one_of_no_rows(case, tmp_path):
    workflow = case.workflow().fit(case.table)
    for rows in 0, 3:
        nulls = pa.table({field.name: pa.nulls(rows, field.type) for field in case.table.schema})
        workflow.transform(ge.Dataset(nulls)).to_parquet(tmp_path / str(rows))
        assert problems_in(tmp_path / str(rows)) == []


OFFSET_IDS = ["w", "l"] >> ops.Categorify() >> ops.OffsetIds()


@pytest.mark.parametrize(
    "graph",
    [
        OFFSET_IDS["l"] >> ops.ListSlice(3, pad=True),
        OFFSET_IDS["l"] >> ops.ListSlice(3, pad=True, pad_value=None),
        OFFSET_IDS["l"] >> ops.ListSlice(3, pad=True, pad_value=-1),
        OFFSET_IDS >> ops.HashBucket(3),
        OFFSET_IDS >> ops.Categorify(),
        OFFSET_IDS >> ops.Cast("float32"),
        OFFSET_IDS >> ops.ReduceDtypeSize(),
        ["n", "x"] >> ops.Bucketize([1]) >> ops.Groupby("n", aggs=["list", "max", "sum"]),
        ["t"] >> ops.Expression("'2026-03-01' if t > 0 else None") >> ops.Cast("timestamp[s]"),
    ],
)
def test_verify_passes_what_operators_write_together(graph, tmp_path):
    ge.Workflow(graph).fit_transform(ge.Dataset(TABLE)).to_parquet(tmp_path)
    assert problems_in(tmp_path) == []


@pytest.mark.twin_on_rapids
def test_the_workflow_file_says_the_same(case, here):
    def path_of(code):
        return f"{code.__module__}:{code.__name__}"

    ge.Dataset(case.table).to_parquet("data")
    key = key_of(case.kind) if case.kind in OPERATORS.values() else path_of(case.kind)
    features = [{"columns": case.columns, "ops": [*["categorify"] * bool(case.before), {key: case.options}]}]
    document = {"inputs": {"a": "data"}, "features": features, "output": "out"}
    (here / "job.yaml").write_text(json.dumps(document, default=path_of, ensure_ascii=False))
    ge.submit("job.yaml", trust_code=True)
    assert written("out/a").to_pylist() == case.expected
    assert problems_in("out") == []
    assert ge.Workflow.load("out/workflow", trust_code=True).transform(case.table).to_pylist() == case.expected
