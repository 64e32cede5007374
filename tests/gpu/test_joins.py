"""Joins run on the device, broadcast or sharded, and survive a failure to allocate. These run on the stand-in."""

import pyarrow as pa
import pytest

import gpu_etl as ge
from gpu_etl import ops
from gpu_etl.clusters.resources import Resources
from gpu_etl.core.reporting import Reporter, collected_warnings, reporting_to
from gpu_etl.engines import joining

DATA = pa.table({"k": ["b", None, "z", "a"], "shop": [1, 1, 1, 2]})
UNIQUE = {"k": ["a", None, "b"], "shop": [1, 1, 1], "v": [[1], [2, 2], []]}
REPEATED = {"k": ["b", None, "a", "b", None], "shop": [1, 1, 2, 1, 2], "v": [1, 2, 3, 4, 5]}
JOINS = {
    "left": (ops.JoinExternal(UNIQUE, on="k"), [[], [2, 2], None, [1]]),
    "inner, on two columns": (ops.JoinExternal(UNIQUE, on=["k", "shop"], how="inner"), [[], [2, 2]]),
    "left, with repeats": (ops.JoinExternal(REPEATED, on="k"), [1, 4, 2, 5, None, 3]),
    "inner, with repeats": (ops.JoinExternal(REPEATED, on=["k", "shop"], how="inner"), [1, 4, 2, 3]),
}


class Silent(Reporter):
    def warn(self, message):
        pass


@pytest.fixture(params=["broadcast", "sharded"], autouse=True)
def table_budget(request, monkeypatch):
    if request.param == "sharded":
        monkeypatch.setattr(Resources, "table_budget", 0)


def run(name):
    """Join two partitions. Gives the joined column, what was logged, and the warnings."""
    join = JOINS[name][0]
    join.df_ext._derived.clear()  # so that each run builds the index
    with reporting_to(reporter := Silent()), collected_warnings() as warnings:
        result = ge.Workflow(["k"] >> join).transform(ge.Dataset(DATA, part_size=DATA.nbytes // 2)).to_arrow()
    return result["v"].to_pylist(), reporter.notified, warnings


@pytest.mark.parametrize("name", JOINS)
def test_the_device_builds_and_probes_the_index(device, name, monkeypatch):
    engines = set()
    for index in joining.UniqueIndex, joining.RepeatedIndex:

        def find(self, *arguments, find=index.find):
            engines.add(self._engine.name)
            return find(self, *arguments)

        monkeypatch.setattr(index, "find", find)
    result, notes, warnings = run(name)
    assert result == JOINS[name][1]
    assert (engines, [note for note in notes if "host" in note], list(warnings)) == ({"gpu"}, [], [])


@pytest.mark.parametrize("name", JOINS)
def test_a_failure_at_any_one_step_changes_nothing(device, name):
    run(name)
    steps = range(1, device.allocations + 1, 17)
    noticed = 0
    for step in steps:
        device.reset()
        device.fail_at = {step}
        result, _, warnings = run(name)
        assert result == JOINS[name][1], step
        noticed += any("GPU memory" in message for message in warnings)
    assert noticed > len(steps) / 2
