"""An exported model in Node.js, with no Python in the process."""

import json
import os
import subprocess
from pathlib import Path

import pyarrow as pa
import pytest

import gpu_etl as ge
from gpu_etl import ops
from tests import reference as ref

pytestmark = pytest.mark.system


def test_node_gives_the_ids_and_values(here):
    graph = (
        (["user", "city"] >> ops.Categorify())
        + ([["user", "city"]] >> ops.Categorify(encode_type="combo"))
        + (["city"] >> ops.HashBucket(1000) >> ops.Rename(name="hash"))
        + (["price"] >> ops.FillMissing() >> ops.LogOp())
    )
    fitted = pa.table({"user": [2**60, 2**60 + 1, 2**60 + 1], "city": ["oslo", "åre", "åre"], "price": [1.0] * 3})
    ge.Workflow(graph).fit(fitted).to_onnx("model.onnx")
    cities = ["åre", "oslo", "lima"]
    inputs = {
        "user": {"type": "int64", "values": [str(2**60 + 1), str(2**60), str(2**60 + 2)]},
        "user__valid": {"type": "bool", "values": [True, True, True]},
        "city": {"type": "string", "values": cities},
        "city__valid": {"type": "bool", "values": [True, True, True]},
        "price": {"type": "float64", "values": [1.0, 7.0, -3.0]},
        "price__valid": {"type": "bool", "values": [True, False, True]},
    }
    Path("inputs.json").write_text(json.dumps(inputs))

    modules = Path(os.environ["GPU_ETL_TOOLS"], "onnx", "node_modules")
    command = ["node", Path(__file__).with_name("run_model.js"), "model.onnx", "inputs.json"]
    printed = subprocess.check_output(command, env=os.environ | {"NODE_PATH": str(modules)})
    outputs = json.loads(printed)
    assert outputs["user__out"] == outputs["city__out"] == outputs["user_city__out"] == ["3", "4", "2"]
    assert outputs["hash__out"] == [ref.murmur(city) % 1000 for city in cities]
    assert outputs["price__out"][:2] == [ref.float32(0.6931471805599453), 0]
    assert outputs["__fault"] == [0, 0, 1]
