import statistics
from fractions import Fraction

from hypothesis import given
from hypothesis import strategies as st

from gpu_etl.stats.moments import mean_and_std


@given(st.lists(st.floats(-1e300, 1e300) | st.floats(-1e-300, 1e-300) | st.floats(-10, 10), min_size=2))
def test_mean_and_std_are_correctly_rounded(values):
    exact = list(map(Fraction, values))
    totals = {"values": len(exact), "sum": sum(exact), "sum_of_squares": sum(v * v for v in exact)}
    assert mean_and_std(totals) == (statistics.mean(values), statistics.stdev(values) or 1.0)
