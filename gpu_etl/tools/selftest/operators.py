"""Every operator against stored results.

`operators.json` holds the cases of the test suite's operator battery, with the rows that the operators' definitions in
plain Python give. `python -m tests.selftest_reference` writes it.
"""

import json
from collections.abc import Mapping, Sequence
from functools import partial
from importlib import resources
from typing import Any

import pyarrow as pa

from gpu_etl import ops
from gpu_etl.api.dataset import Dataset
from gpu_etl.api.workflow import Workflow
from gpu_etl.clusters.cluster import cluster
from gpu_etl.tools.selftest.checks import Check, require

PARTITIONS = 3

Case = Mapping[str, Any]


def doubled(column: Any) -> Any:
    return column * 2


def is_large(frame: Any) -> Any:
    return frame["n"] > 2


class Plus(ops.UserOperator):
    """Adds the columns n and k, and an amount."""

    amount: int = 1

    def transform(self, frame: Any) -> Any:
        return {"total": frame["n"] + frame["k"] + self.amount}


# The cases of users' own code name these.
_OWN_CODE: dict[str, Any] = {code.__name__: code for code in (doubled, is_large, Plus)}


def stored_cases() -> list[Case]:
    """Read operators.json, with the functions and classes of this module in place of their names."""
    text = (resources.files("gpu_etl.tools.selftest") / "operators.json").read_text(encoding="utf-8")
    return json.loads(text, object_hook=lambda found: _OWN_CODE[found["$function"]] if "$function" in found else found)


def checks(engine: str) -> list[Check]:
    """List a check for each operator on this engine."""
    by_operator: dict[str, list[Case]] = {}
    for case in stored_cases():
        by_operator.setdefault(case["operator"], []).append(case)
    return [Check(engine, name, partial(check_operator, engine, cases)) for name, cases in by_operator.items()]


def check_operator(engine: str, cases: Sequence[Case]) -> None:
    """Run one operator's cases over a few partitions, and compare their rows with the stored ones."""
    with cluster(engine=engine, processes=False):
        for case in cases:
            kind = _OWN_CODE.get(case["operator"]) or getattr(ops, case["operator"])
            columns = case["columns"] >> getattr(ops, case["before"])() if case["before"] else case["columns"]
            table = pa.table(case["input"])
            dataset = Dataset(table, part_size=table.nbytes // PARTITIONS)
            found = Workflow(columns >> kind(**case["options"])).fit_transform(dataset).to_arrow().to_pylist()
            require(found == case["expected"], f"with {case['options']} it gave {found}, not {case['expected']}")
