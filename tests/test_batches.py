"""The loader's batches, as NumPy arrays. tests/test_torch.py has what needs PyTorch."""

import numpy as np
import pyarrow as pa
import pytest

import gpu_etl as ge
from gpu_etl import ops
from gpu_etl.exports.batches import Batches, BatchOptions

ROWS = 1001


def write_output(path="out", files=5):
    """Row n has the id n + 3, since every count is 1."""
    n = list(range(ROWS))
    table = pa.table(
        {"id": n, "x": n, "y": [v % 2 for v in n], "seen": [[v] * (v % 3) for v in n], "v": [[v, 0.5] for v in n]}
    )
    tagged = (["y"] >> ops.AddMetadata(tags=["target"])) + (["v"] >> ops.AddMetadata(tags=["embedding"]))
    workflow = ge.Workflow((["id"] >> ops.Categorify()) + ["x", "seen"] + tagged)
    workflow.fit_transform(ge.Dataset(table, part_size=3000)).to_parquet(path, output_files=files)


@pytest.fixture(autouse=True)
def output(here):
    write_output()


def batches(epoch=0, path="out", **options):
    return list(Batches(path, BatchOptions(**{"batch_size": 64, "window_rows": 150} | options)).epoch(epoch))


def order(found):
    return [int(n) for batch in found for n in batch.dense[:, 0]]


@pytest.mark.parametrize("shuffle", [False, True])
def test_every_member_of_a_batch_has_the_same_rows(shuffle):
    found = batches(shuffle=shuffle)
    assert ([len(batch.dense) for batch in found], order(found) == list(range(ROWS))) == ([64] * 15 + [41], not shuffle)
    for batch in found:
        n, (values, offsets) = order([batch]), batch.lists["seen"]
        assert (batch.sparse.tolist(), batch.labels.tolist()) == ([[v + 3] for v in n], [[v % 2] for v in n])
        assert [part.tolist() for part in np.split(values, offsets[1:-1])] == [[v] * (v % 3) for v in n]
        assert batch.vectors["v"].tolist() == [[v, 0.5] for v in n]
        assert [a.dtype for a in (*batch[:3], values, offsets)] == ["float32", "int64", "float32", "int64", "int64"]


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_each_row_comes_once_and_every_rank_has_as_many_batches(ranks, shuffle):
    found = [batches(rank=rank, world_size=ranks, shuffle=shuffle) for rank in range(ranks)]
    rows = [n for own in found for n in order(own)]
    assert len(rows) == len(set(rows)) == ROWS - ROWS % ranks
    assert (
        {len(own) for own in found}
        == {len(Batches("out", BatchOptions(64, world_size=ranks)))}
        == {-(-(ROWS // ranks) // 64)}
    )
    assert {len(order(batches(rank=rank, world_size=ranks, drop_last=True))) for rank in range(ranks)} == {
        ROWS // ranks // 64 * 64
    }


def test_a_folder_of_outputs_is_refused():
    write_output("both/valid")
    write_output("both/train")
    with pytest.raises(ge.WorkflowError, match="such as both/train"):
        batches(path="both")


def test_epochs_differ_and_repeat_and_leave_out_other_rows():
    def epoch(number, seed=0):
        return [
            n for rank in range(3) for n in order(batches(number, rank=rank, world_size=3, shuffle=True, seed=seed))
        ]

    assert epoch(0) == epoch(0) != epoch(0, seed=1)
    assert set(epoch(0)) != set(epoch(1))


@pytest.mark.parametrize("most", [100, 10**6])
def test_max_ind_range_is_applied_with_matching_sizes(most):
    assert [n for batch in batches(max_ind_range=most) for n in batch.sparse[:, 0]] == [
        (n + 3) % most for n in range(ROWS)
    ]
    assert Batches("out", BatchOptions(1, max_ind_range=most)).table_sizes == {"id": min(most, ROWS + 3)}


@pytest.mark.parametrize(
    ("values", "options", "message"),
    [
        ([1, None], {}, r"x is null.*\(part-00000.parquet, row 2\)"),
        ([1, 1e300], {}, r"not finite as a float32 \(part-00000.parquet, row 2\)"),
        ([[1], [1, 2]], {"vectors": "x"}, "changes its length"),
        ([1, 2], {"world_size": 3}, "make no batch"),
        ([0.5], {"sparse": "x"}, "does not suit `sparse`"),
    ],
)
def test_what_a_tensor_cannot_hold_is_an_error(values, options, message):
    ge.Dataset(pa.table({"x": values})).to_parquet("bad")
    with pytest.raises(ge.GpuEtlError, match=message):
        batches(path="bad", **options)


@pytest.mark.parametrize("options", [{}, {"dense": "continuous"}, {"shuffle": True}])
def test_weights_and_labels_of_every_kind_are_never_features(options):
    n = range(300)
    table = pa.table({"x": n, "w": [1 + v % 2 * 9 for v in n], "y": [v % 2 for v in n]})
    numbers = ["x", "w", "y"] >> ops.AddTags("continuous")
    graph = (
        numbers["x"] + (numbers["w"] >> ops.AddTags("weight")) + (numbers["y"] >> ops.AddTags("binary_classification"))
    )
    ge.Workflow(graph).fit_transform(ge.Dataset(table)).to_parquet("weighted", output_files=3)
    for batch in batches(path="weighted", **options):
        assert (batch.dense.shape[1], batch.weights.dtype) == (1, "float32")
        assert batch.weights.tolist() == [[1 + v % 2 * 9] for v in order([batch])]
        assert batch.labels.tolist() == [[v % 2] for v in order([batch])]
    with pytest.raises(ge.WorkflowError, match="weight is never a feature"):
        batches(path="weighted", dense=["x", "w"])
