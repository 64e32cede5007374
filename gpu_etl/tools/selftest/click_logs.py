"""Generated Criteo-shaped click logs, for the selftest and the benchmarks.

The key spaces are the Kaggle set's table sizes, and keys are drawn from a power law.
"""

from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.csv as csv
import pyarrow.parquet as pq
from numpy.typing import NDArray

KEY_SPACES = [1460, 583, 10131227, 2202608, 305, 24, 12517, 633, 3, 93145, 5683, 8351593, 3194,
              27, 14992, 5461306, 10, 5652, 2173, 4, 7046547, 18, 15, 286181, 105, 142572]  # fmt: skip
KEY_NULLS = {3: 0.03, 4: 0.03, 6: 0.12, 12: 0.03, 16: 0.03, 19: 0.44,
             20: 0.44, 21: 0.03, 22: 0.76, 24: 0.03, 25: 0.44, 26: 0.44}  # fmt: skip
COUNT_NULLS = [0.45, 0, 0.21, 0.22, 0.03, 0.22, 0.04, 0, 0.04, 0.45, 0.04, 0.77, 0.22]
COUNT_SCALES = [0.3, 2.0, 1.9, 1.5, 7.5, 3.4, 1.3, 2.0, 3.6, -0.5, 0.4, -1.0, 1.5]
HEX = np.frombuffer(b"0123456789abcdef", np.uint8)


def draw_keys(rng: np.random.Generator, rows: int, space: int, column: int) -> NDArray[Any]:
    """Draw skewed 32-bit keys from about `space` distinct ones, which differ from column to column."""
    ranks = np.exp(rng.random(rows) ** 0.8 * np.log(space + 1)).astype(np.uint32)
    keys = (ranks + np.uint32(column << 24)) * np.uint32(0x9E3779B1)  # a bijection, so ranks stay distinct
    keys ^= keys >> 15
    return keys * np.uint32(0x85EBCA6B)


def as_hex(keys: NDArray[Any], missing: NDArray[Any]) -> pa.Array:
    """Spell 32-bit keys as eight hex digits, with nulls where they are `missing`."""
    digits = HEX[(keys[:, None] >> np.arange(28, -1, -4, dtype=np.uint32)) & 15]
    return pa.array(digits.view("S8").ravel(), pa.binary(), mask=missing).cast(pa.string())


def make_tables(rng: np.random.Generator, rows: int) -> tuple[pa.Table, pa.Table]:
    """Generate rows of logs, and give them twice: with integer keys, and with hex strings."""
    dense = {"label": pa.array((rng.random(rows) < 0.256).astype(np.int32))}
    for i, (nulls, scale) in enumerate(zip(COUNT_NULLS, COUNT_SCALES, strict=True), 1):
        counts = np.minimum(rng.lognormal(scale, 1.6, rows), 2e7).astype(np.int32)
        dense[f"I{i}"] = pa.array(counts - 3 if i == 2 else counts, mask=rng.random(rows) < nulls)
    numbers = dict(dense)
    strings = dict(dense)
    for i, space in enumerate(KEY_SPACES, 1):
        keys = draw_keys(rng, rows, space, i)
        missing = rng.random(rows) < KEY_NULLS.get(i, 0)
        numbers[f"C{i}"] = pa.array(keys.view(np.int32), mask=missing)
        strings[f"C{i}"] = as_hex(keys, missing)
    return pa.table(numbers), pa.table(strings)


def write_parquet(table: pa.Table, path: Path) -> None:
    pq.write_table(table, path, row_group_size=250_000)


def write_tsv(table: pa.Table, file: Path | BinaryIO) -> None:
    """Write the rows as Criteo does: between tabs, with no header and no quotes."""
    options = csv.WriteOptions(include_header=False, delimiter="\t", quoting_style="none", batch_size=1 << 14)
    csv.write_csv(table, file, options)
