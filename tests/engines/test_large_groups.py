"""Aggregates of a group that comes in slices do not depend on where it is cut."""

import pyarrow as pa
import pytest

from gpu_etl.core.errors import RowFault
from gpu_etl.engines.keyed.aggregates import Aggregate
from gpu_etl.engines.keyed.large_groups import aggregate_slices


def sum_in_slices(engine, slices, dtype):
    def read():
        return (engine.from_arrow(pa.array(values, dtype)) for values in slices)

    result = engine.to_arrow(aggregate_slices(engine, Aggregate("sum", "x"), read, read))
    assert result.type == pa.int64()
    return result.to_pylist()


@pytest.mark.parametrize(
    ("dtype", "slices", "total"),
    [
        ("int64", [[2**62, 2**62], [-(2**62), None, 5]], 2**62 + 5),  # the first slice alone overflows
        ("int64", [[-(2**63), -1], [1]], -(2**63)),
        ("uint64", [[2**63 - 2], [1]], 2**63 - 1),
        ("bool", [[True, False], [None, True]], 2),
        ("int32", [[7], [-7]], 0),
        ("int32", [[None], [None]], None),
    ],
)
def test_only_the_total_of_integers_has_to_fit_int64(engine, dtype, slices, total):
    assert sum_in_slices(engine, slices, dtype) == [total]


@pytest.mark.parametrize(("dtype", "slices"), [("int64", [[-(2**63)], [-1]]), ("uint64", [[2**63 - 1], [1]])])
def test_a_total_beyond_int64_is_refused(engine, dtype, slices):
    with pytest.raises(RowFault, match="sum of column x overflows int64"):
        sum_in_slices(engine, slices, dtype)
