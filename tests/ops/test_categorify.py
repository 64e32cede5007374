import numpy as np
import pyarrow as pa
import pytest

import gpu_etl as ge
from gpu_etl import ops
from tests import reference
from tests.shortcuts import run

pytestmark = pytest.mark.usefixtures("engine")


@pytest.mark.parametrize(
    ("values", "dtype", "ids"),
    [
        ([5, -1, 2**53 + 1, 2**53, 5, None], "int64", [3, 4, 6, 5, 3, 1]),
        ([2**64 - 1, 1, 2**63], "uint64", [5, 3, 4]),
        (["é", "z", "Z", "", "\U0001f600", "\uff5e"], "string", [6, 5, 4, 3, 8, 7]),
        ([0.0, -0.0, -1.5, 2.0], "float32", [3, 3, 4, 5]),
        ([True, False, None, True], "bool", [3, 4, 1, 3]),
        ([20, -10, 20], "timestamp[ms]", [3, 4, 3]),
    ],
)
def test_ids_go_by_falling_count_then_rising_value(values, dtype, ids):
    assert run(ops.Categorify(), values, dtype).to_pylist() == ids


def test_the_threshold_keeps_counts_at_or_above_it():
    assert run(ops.Categorify(2), list("aaabbc")).to_pylist() == [3, 3, 3, 4, 4, 2]


def test_max_size_counts_the_reserved_ids_and_cuts_a_tie_by_value():
    workflow = ge.Workflow(["x"] >> ops.Categorify(max_size=5, dtype=np.int32))
    assert workflow.fit_transform(pa.table({"x": list("dcbad")}))["x"] == pa.chunked_array([[3, 2, 2, 4, 3]], "int32")
    assert workflow.output_schema.table_sizes == {"x": 5}
    assert run(ops.Categorify(max_size=3), ["a"]).to_pylist() == [2]


def test_equal_values_share_a_bucket_whatever_their_type():
    expected = [2 + reference.murmur(n) % 50 for n in (-7, 100)]
    for dtype in ("int8", "int64", "float64"):
        assert run(ops.Categorify(num_buckets=50), [1], dtype, new=[-7, 100]).to_pylist() == expected


def test_a_group_shares_one_vocabulary_through_other_operators():
    table = pa.table({"src": pa.array([1, 1, None], "int8"), "dst": [2**40, 2**40, 2**40], "other": [9, 9, 1]})
    workflow = ge.Workflow([["src", "dst"], "other"] >> ops.FillMissing() >> ops.Categorify(max_size={"other": 4}))
    assert workflow.fit_transform(table).to_pydict() == {"src": [4, 4, 5], "dst": [3, 3, 3], "other": [3, 3, 2]}
    assert workflow.output_schema.table_sizes == {"src": 6, "dst": 6, "other": 4}


def test_two_nodes_on_one_column_keep_their_own_vocabularies(tmp_path):
    graph = (["x"] >> ops.Categorify()) + (["x"] >> ops.Categorify(2) >> ops.Rename(name="frequent"))
    table = pa.table({"x": list("aab")})
    ge.Workflow(graph).fit(table).save(tmp_path)
    assert ge.Workflow.load(tmp_path).transform(table).to_pydict() == {"x": [3, 3, 4], "frequent": [3, 3, 2]}


def test_a_table_too_large_for_its_dtype_is_refused():
    assert max(run(ops.Categorify(dtype="int8"), range(125)).to_pylist()) == 127
    with pytest.raises(ge.DataError, match=r"129 ids for x, more than int8"):
        run(ops.Categorify(dtype="int8"), range(126))


def test_an_all_null_column_fits_with_a_warning():
    with pytest.warns(ge.GpuEtlWarning, match="only nulls in x"):
        assert run(ops.Categorify(), [None], "string", new=["a", None]).to_pylist() == [2, 1]


@pytest.mark.parametrize(
    ("graph", "message"),
    [
        (lambda: ops.Categorify(max_size=5, num_buckets=4), "take 6 ids"),
        (lambda: ops.Categorify(dtype="float32"), "dtype"),
        (lambda: ops.Categorify(freq_threshold=-1), "greater than or equal to 0"),
        (lambda: ops.Categorify(maxsize=9), "Did you mean 'max_size'"),
        (lambda: ["word"] >> ops.Categorify(max_size={"wrd": 9}), "Did you mean 'word'"),
        (lambda: [["word", "n"]] >> ops.Categorify(), "cannot share a vocabulary"),
    ],
)
def test_wrong_options_are_refused(graph, message):
    with pytest.raises(ge.WorkflowError, match=message):
        ge.Workflow(graph()).fit(pa.table({"word": ["a"], "n": [1]}))
