"""Runs that were recorded from NVTabular itself. They lie in `reference/`, beside the folder of samples."""

import json
import os
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pytest

import gpu_etl.nvtabular as nvt
from gpu_etl.core.schema import type_label

FILE = Path(os.environ.get("GPU_ETL_SAMPLES", "absent"), "../reference/nvtabular-cases.json")
CASES = json.loads(FILE.read_text()) if FILE.exists() else []


def table_of(columns, types):
    def kind(label):
        return pa.list_(kind(label[5:-1])) if label.startswith("list") else pa.type_for_alias(label)

    return pa.table({name: pa.array(values, kind(types[name])) for name, values in columns.items()})


def flat(values):
    return [item for value in values for item in ([len(value), *value] if isinstance(value, list) else [value])]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_we_give_what_nvtabular_gave(case):
    scope = {"ops": nvt.ops, **{name: pd.DataFrame(columns) for name, columns in case.get("tables", {}).items()}}
    fitted, new = (
        nvt.Dataset(table_of(case.get(k, case["fit"]), case["types"]), npartitions=2) for k in ("fit", "transform")
    )
    workflow = nvt.Workflow(eval(case["graph"], scope)).fit(fitted)
    result = workflow.transform(new).to_arrow()
    result = result.sort_by([(name, "ascending") for name in case["sort_by"]]) if "sort_by" in case else result
    assert {column.name: type_label(column) for column in workflow.output_schema} == case["expected_types"]
    for name, expected in case["expected"].items():
        tolerance = 1e-6 if "32" in case["expected_types"][name] else 1e-9
        is_float, values = "float" in case["expected_types"][name], flat(result[name].to_pylist())
        assert values == [pytest.approx(v, tolerance, tolerance) if v and is_float else v for v in flat(expected)], name
