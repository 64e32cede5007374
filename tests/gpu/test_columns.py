"""What the GPU engine's columns cost to slice, send, count and sort. These run on the stand-in."""

import pickle
from collections import Counter

import pyarrow as pa
import pyarrow.compute as pc
import pytest
from dask.sizeof import sizeof

from gpu_etl.engines import gpu_engine
from gpu_etl.engines.text_layout import Dialect, TextColumn, TextLayout
from gpu_etl.tools.selftest.samples import COLLIDING
from tests import reference, stand_in

ROWS = 1000
# For each kind of column: its rows, and the device bytes of ten of them with their validity and eleven offsets.
KINDS = {
    "numbers": ([None, *range(1, ROWS)], 10 * 8 + 10),
    "strings": ([None, *(f"{n:0100}" for n in range(1, ROWS))], 10 * 100 + 10 + 11 * 8),
    "lists": ([None, *([n] * 50 for n in range(1, ROWS))], 10 * 50 * 8 + 10 + 11 * 8),
    "lists of strings": ([None, *([f"{n:0100}"] * 2 for n in range(1, ROWS))], 20 * 100 + 21 * 8 + 10 + 11 * 8),
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_slice_weighs_and_copies_only_its_own_rows_even_on_a_full_device(device, kind):
    """Were the whole parent copied, a partition that is retried in slices would take quadratic time."""
    values, own_bytes = KINDS[kind]
    part = gpu_engine().from_arrow(pa.array(values))[400:900][100:110]
    device.reset()
    assert part.to_arrow().to_pylist() == values[500:510]
    assert (device.bytes_to_host, sizeof(part), device.allocations) == (own_bytes, own_bytes, 0)

    sent = pickle.dumps(part)
    assert len(sent) < own_bytes + 1000
    assert pickle.loads(sent).to_arrow().to_pylist() == values[500:510]


def test_all_memory_comes_from_rmm(device):
    assert gpu_engine().pool_bytes() == 6 * 10**9
    assert device.allocator is stand_in.LIBRARIES["rmm"].allocators.cupy.rmm_cupy_allocator


def test_without_a_pool_the_free_memory_is_available(device, monkeypatch):
    monkeypatch.setattr(stand_in.rmm, "POOL_BYTES", 0)
    assert (gpu_engine().pool_bytes(), gpu_engine().available_bytes()) == (0, 2 * 10**9)


def test_bytes_under_a_null_are_not_uploaded(device):
    hidden = pc.if_else(pa.array([True, False]), None, pa.array(["hidden", "shown"]))
    assert hidden.buffers()[2].to_pybytes().startswith(b"hidden")
    column = gpu_engine().from_arrow(hidden)
    assert (column.to_arrow().to_pylist(), len(column.values)) == ([None, "shown"], len("shown"))


def counted(values):
    counter = gpu_engine().counter("string")
    counter.add(gpu_engine().from_arrow(pa.array(values)))
    distinct, counts = (column.to_arrow().to_pylist() for column in counter.result())
    return dict(zip(distinct, counts, strict=True))


def sorted_rows(values):
    column = gpu_engine().from_arrow(pa.array(values))
    return gpu_engine().sort_order([column], [False]).to_arrow().to_pylist()


def test_long_strings_take_no_more_passes_than_short_ones(device):
    costs = []
    for shared_prefix in "", "x" * 10_000:
        values = [f"{shared_prefix}{n * n % 37}" for n in range(100)]
        device.reset()
        assert counted(values) == Counter(values)
        assert sorted_rows(values) == sorted(range(100), key=values.__getitem__)
        costs.append((device.launches, device.allocations, device.syncs))
    assert costs[0] == costs[1]


def test_strings_that_share_a_hash_are_counted_apart(device):
    first, second = COLLIDING
    assert reference.word_of(first) == reference.word_of(second)
    assert counted([first, second, "other", first, second, first]) == {first: 3, second: 2, "other": 1}


def test_a_list_column_that_arrow_cannot_hold_is_refused(device, monkeypatch):
    monkeypatch.setattr("gpu_etl.engines.gpu.columns.MOST_ELEMENTS", 3)
    column = gpu_engine().from_arrow(pa.array([[1, 2], [3, 4]]))
    assert column[:1].to_arrow().to_pylist() == [[1, 2]]
    with pytest.raises(gpu_engine().out_of_memory, match="more than 3 rows or list elements"):
        column.to_arrow()


def test_a_parsed_column_keeps_only_its_own_memory(device):
    layout = TextLayout(Dialect(",", '"', 40), tuple(TextColumn(f"x{n}", n, "int64") for n in range(40)))
    before = device.used
    column = gpu_engine().parse_text((b"1," * 39 + b"\n") * ROWS, layout).frame["x39"]
    assert device.used - before == sizeof(column) == 9 * ROWS
