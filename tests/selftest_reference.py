"""What each selftest case must give, by the plain-Python reference. Run as a module, it renews `operators.json`."""

import json
from fractions import Fraction
from pathlib import Path

from gpu_etl.tools import selftest
from gpu_etl.tools.selftest.jobs import generated
from tests import reference as ref
from tests.ops.cases import CASES

OPERATORS_FILE = Path(selftest.__file__).with_name("operators.json")


def as_json(value):
    """The reference gives whole numbers as fractions too. Anything else that JSON lacks is a user's function."""
    if isinstance(value, Fraction):
        assert value.denominator == 1
        return int(value)
    return {"$function": value.__name__}


def operator_cases():
    """The text of `operators.json`, with one case of the battery on each line."""

    def line(case):
        stored = {
            "operator": case.kind.__name__,
            "options": case.options,
            "before": case.before and case.before.__name__,
            "columns": case.columns,
            "input": case.table.to_pydict(),
            "expected": case.expected,
        }
        return json.dumps(stored, default=as_json)

    return "[\n" + ",\n".join(map(line, CASES)) + "\n]\n"


def expected_digests():
    table = generated()
    c = {name: ref.nan_to_null(values) for name, values in table.drop_columns("when").to_pydict().items()}
    clipped = [max(value, 0) for value in ref.fill(c["n"])]
    scaled = list(map(ref.float32, ref.normalize(clipped, clipped)))
    keys = [None if value is None else value % 2**64 for value in c["id"]]
    elements = [item for items in c["items"] for item in items or ()]
    item_ids = iter(ref.categorify(elements, elements))
    order = sorted(range(len(table)), key=lambda row: ref.absorb(ref.absorb(ref.absorb(0, 7), 0), row))
    words = {name: ref.categorify(c["src"] + c["dst"], c[name], 9, num_buckets=3) for name in ("src", "dst")}
    shuffled = {"id": "int64", "src": "string", "items": "list<int32>", "tiny": "float32"}
    outputs = {
        "integer ids": {"id": ("int32", ref.categorify(c["id"], c["id"], max_size=200, num_buckets=7))},
        "string ids": {name: ("int64", ids) for name, ids in words.items()},
        "lists and float ids": {
            "items": ("list<int64>", [items and [next(item_ids) for _ in items] for items in c["items"]]),
            "tiny": ("int64", ref.categorify(c["tiny"], c["tiny"])),
        },
        "scaling": {"n": ("float32", scaled)} | {n: ("float64", ref.normalize(c[n], c[n])) for n in ("x", "tiny")},
        "text": {
            "key": ("int64", ref.categorify(keys, keys)),
            "src": ("int64", ref.categorify(c["src"], c["src"])),
            "n": ("float32", scaled),
            "x": ("float64", c["x"]),
        },
        "times and filled text": {
            "dst": ("string", ref.fill(c["dst"], "?")),
            "when": ("timestamp[us, tz=UTC]", table["when"].cast("int64").to_pylist()),
        },
        "shuffle": {name: (dtype, [c[name][row] for row in order]) for name, dtype in shuffled.items()},
    }
    return {
        case: ref.digests(
            {name: dtype for name, (dtype, _) in columns.items()},
            [{name: values[row] for name, (_, values) in columns.items()} for row in range(len(table))],
        )
        for case, columns in outputs.items()
    }


if __name__ == "__main__":
    OPERATORS_FILE.write_text(operator_cases())
