import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gpu_etl as ge
from gpu_etl import ops
from gpu_etl.plan import one_row

TABLE = pa.table(
    {
        "h": ["ff", "0a", "ff", "1"],
        "w": ["a", "b", None, "a"],
        "n": pa.array([1, 5, None, 40], "int32"),
        "f": pa.array([0.1, None, 7.5, 2.0], "float32"),
        "b": [True, None, False, True],
        "y": [0, 1, 0, 1],
    }
)
GRAPH = (
    (["h", "b"] >> ops.Categorify(num_buckets=3))
    + (["w"] >> ops.FillMissing("?") >> ops.Categorify())
    + (["n", "f"] >> ops.FillMissing(0.5) >> ops.Clip(min_value=-1) >> ops.LogOp() >> ops.Normalize("float32"))
    + (["n", "b"] >> ops.FillMissing(1) >> ops.Cast("int8") >> ops.Rename(postfix="8"))
    + (["b"] >> ops.FillMissing(1) >> ops.Rename(name="flag"))
    + (["y"] >> ops.AddTags(str(ge.Tags.BINARY_CLASSIFICATION)))
)
ROW = {"h": "FF", "w": None, "n": 5, "f": 0.1, "b": True}


@pytest.fixture(scope="module")
def workflow():
    with ge.cluster(engine="cpu"):
        return ge.Workflow(GRAPH).fit(ge.Dataset(TABLE, dtypes={"h": "hex"}))


def outcome(compute):
    try:
        return repr(compute())
    except ge.GpuEtlError:
        return "refused"


NUMBERS = st.none() | st.integers(-3, 200) | st.floats(-2, 1e39) | st.sampled_from(["7", "", "NA", "1.5", 2**31, 1e-9])


@pytest.mark.slow
@settings(max_examples=150)
@given(
    st.sampled_from(list(ROW)),
    NUMBERS | st.booleans() | st.text("0afFx_ -é", max_size=4) | st.sampled_from([float("nan"), np.float32(3), [1]]),
)
def test_a_row_gives_what_a_batch_gives(workflow, name, value):
    row = ROW | {name: value}
    table = pa.table({key: pa.array([own], from_pandas=True) for key, own in row.items()})
    assert outcome(lambda: workflow.transform_row(row)) == outcome(lambda: workflow.transform(table).to_pylist()[0])


def test_values_beyond_the_commonest_are_found(monkeypatch):
    monkeypatch.setattr(one_row, "COMMONEST", 2)
    workflow = ge.Workflow(["x"] >> ops.Categorify()).fit(pa.table({"x": list("abcd")}))
    assert [workflow.transform_row({"x": value})["x"] for value in "adz"] == [3, 6, 2]


def test_an_absent_key_is_an_error_unless_it_is_the_label(workflow):
    assert workflow.transform_row(ROW | {"y": 1, "other": object()}) == workflow.transform_row(ROW) | {"y": 1}
    with pytest.raises(ge.WorkflowError, match=r"no column 'n'.*Did you mean 'N'"):
        workflow.transform_row({"N" if key == "n" else key: value for key, value in ROW.items()})
    with pytest.raises(ge.DataError, match="Row 2 has no key 'y'"):
        workflow.transform_rows([ROW | {"y": 1}, ROW])


def test_threads_share_a_workflow():
    graph = (["w"] >> ops.Categorify()) + (["n"] >> ops.Filter("n % 2 == 0")) + (["w"] >> ops.TargetEncoding("y", 0, 1))
    workflow, rows = ge.Workflow(graph).fit(TABLE), [{"w": "b", "n": n} for n in range(200)]
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(workflow.transform_row, rows))
    assert results == [None if n % 2 else {"w": 4, "n": n, "TE_w_y": pytest.approx(1 / 21)} for n in range(200)]


@pytest.mark.slow
def test_serving_and_small_frames_never_load_dask(tmp_path):
    sessions = ["w"] >> ops.Categorify() >> ops.Groupby("y", "n") >> ops.ListSlice(-3, pad=True, pad_side="left")
    ge.Workflow(sessions).fit(TABLE).save(tmp_path)
    script = f"""
import sys, gpu_etl as ge, pyarrow as pa
workflow, rows = ge.Workflow.load({str(tmp_path)!r}), [dict(w="a", y=0, n=2), dict(w="b", y=0, n=1)]
print(workflow.transform_rows(rows), workflow.transform(pa.Table.from_pylist(rows)).to_pylist(), "dask" in sys.modules)
"""
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert printed == "[{'w_list': [0, 4, 3]}] [{'w_list': [0, 4, 3]}] False\n"
