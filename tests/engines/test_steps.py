import math
from fractions import Fraction

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpu_etl.engines.steps import Cast, Clamp, Fill, Finite, Log, Round, Scale, StepFault
from tests import reference

NUMBERS = ["int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64", "float32", "float64"]
EDGES = sorted(
    {sign * (2**n + d) for n in (0, 7, 8, 15, 24, 31, 32, 53, 63, 64) for d in (-1, 0, 1) for sign in (1, -1)}
)


def holds(dtype, value):
    if "int" in dtype:
        return math.isfinite(value) and value == int(value) and np.iinfo(dtype).min <= int(value) <= np.iinfo(dtype).max
    return float(np.dtype(dtype).type(value)) == value


def apply(engine, values, dtype, *steps):
    column, counts = engine.apply_steps(engine.from_arrow(pa.array(values, dtype)), dtype, steps)
    return engine.to_arrow(column), counts


@pytest.mark.twin_on_rapids
@pytest.mark.parametrize("source", NUMBERS)
def test_a_cast_keeps_the_value_or_fails(engine, source):
    values = [v for v in [*EDGES, 0.5, -2.25, math.inf] if holds(source, v)]
    for target in NUMBERS:
        if "float" in source and "float" in target:
            continue
        for value in map(float if "float" in source else int, values):
            if holds(target, value):
                result, _ = apply(engine, [None, value], source, Cast(target))
                assert (result.type, result.to_pylist()) == (pa.type_for_alias(target), [None, value])
            else:
                with pytest.raises(StepFault) as fault:
                    apply(engine, [None, value], source, Cast(target))
                assert (fault.value.row, fault.value.value) == (1, value)


def test_float32_rounds_but_does_not_overflow(engine):
    assert apply(engine, [0.1], "float64", Cast("float32"))[0].to_pylist() == [reference.float32(0.1)]
    with pytest.raises(StepFault):
        apply(engine, [1e39], "float64", Cast("float32"))


def test_a_chain_gives_what_its_steps_give_one_by_one(engine):
    values = [None if n % 7 == 0 else n % 113 - 20 for n in range(3000)]
    steps = Fill(5), Clamp(0, 80), Log(2), Round("float32"), Scale(1.5, 0.7), Round("float32"), Finite("error")
    logs = [reference.float32(math.log(min(max(v, 0), 80) + 2)) for v in reference.fill(values, 5)]
    assert apply(engine, values, "int32", *steps)[0].to_pylist() == [reference.float32((v - 1.5) / 0.7) for v in logs]


def test_the_fault_is_the_first_row_whichever_step_it_is_in(engine):
    values = [1.0] * 1500 + [300.0, 0.5]
    with pytest.raises(StepFault) as fault:
        apply(engine, values, "float64", Cast("int64"), Cast("int8"))
    assert (fault.value.step, fault.value.row) == (1, 1500)


def test_non_finite_values_are_counted(engine):
    result, counts = apply(engine, [-1, None, 0, -5], "int64", Log(1), Finite("null"))
    assert (result.to_pylist(), counts) == ([None, None, 0.0, None], [0, 2])


def test_uint64_is_compared_unsigned(engine):
    assert apply(engine, [1, 2**64 - 1], "uint64", Clamp(5, 2**63 + 1))[0].to_pylist() == [5, 2**63 + 1]


def test_a_slice_is_read_from_its_own_offset(engine):
    column = engine.from_arrow(pa.array([None, 1, 2, None, 4, 5, 6, 7, 8, None, 10]))[3:]
    assert engine.to_arrow(engine.apply_steps(column, "int64", [Fill(0)])[0]).to_pylist() == [0, 4, 5, 6, 7, 8, 0, 10]


@given(
    st.tuples(st.just("float64"), st.lists(st.none() | st.floats(allow_nan=False, allow_infinity=False)))
    | st.tuples(st.just("float32"), st.lists(st.floats(allow_nan=False, allow_infinity=False, width=32)))
    | st.tuples(st.just("int64"), st.lists(st.none() | st.integers(-(2**63), 2**63 - 1)))
    | st.tuples(st.just("uint64"), st.lists(st.integers(0, 2**64 - 1)))
)
def test_sums_are_exact(engine, case):
    dtype, values = case
    exact = [Fraction(value) for value in values if value is not None]
    sums = engine.exact_sums(engine.from_arrow(pa.array(values, dtype)), dtype)
    assert sums == (sum(exact), sum(value * value for value in exact))
