"""A small job that takes every kind of stage under a tight memory limit, and its output by the definitions."""

import gzip
import json
import random
from pathlib import Path

from tests import reference as ref

WORKFLOW = """\
inputs: {train: data, valid: data/day_1}
read: {part_size: 3000}
features:
  - {columns: [key], ops: [categorify]}
  - {columns: [n], ops: [normalize]}
output: out
"""
TIGHT = {"workers": 1, "memory_limit": "70kB"}


def make_job(folder=Path(), seed=0, rows=1200):
    """Returns the fingerprint and the order digest of `train`."""
    rng = random.Random(seed)
    keys, numbers = [rng.randrange(rows) for _ in range(2 * rows)], [rng.randrange(99) for _ in range(2 * rows)]
    lines = [f"{key},{n}\n" for key, n in zip(keys, numbers, strict=True)]
    (folder / "data").mkdir(exist_ok=True, parents=True)
    (folder / "data/day_0").write_bytes(gzip.compress("".join(["key,n\n", *lines[:rows]]).encode()))
    (folder / "data/day_1").write_text("".join(["key,n\n", *lines[rows:]]))
    (folder / "job.yaml").write_text(WORKFLOW)
    pairs = zip(ref.categorify(keys, keys), ref.normalize(numbers, numbers), strict=True)
    return ref.digests({"key": "int64", "n": "float64"}, [{"key": key, "n": n} for key, n in pairs])


def digests(out="out"):
    manifest = json.loads((Path(out) / "train/_manifest.json").read_text())
    return manifest["fingerprint"], manifest["order_digest"]
