"""The two digests of a run of rows, as docs/formats.md defines them."""

import hashlib
from dataclasses import dataclass

from gpu_etl.core.schema import Schema, type_label

MODULUS = 2**64
ORDER_BASE = 0x9E3779B97F4A7C15
NULL_WORD = 0xA0761D6478BD642F


@dataclass(frozen=True)
class Digest:
    """The hashes of some rows, without and with their order.

    `a + b` is the digest of a's rows followed by b's, so workers need not know where their rows lie.
    """

    rows: int = 0
    unordered: int = 0
    ordered: int = 0

    def __add__(self, later: "Digest") -> "Digest":
        ordered = self.ordered + pow(ORDER_BASE, self.rows, MODULUS) * later.ordered
        return Digest(self.rows + later.rows, (self.unordered + later.unordered) % MODULUS, ordered % MODULUS)

    def to_json(self) -> dict[str, int | str]:
        return {"rows": self.rows, "fingerprint": f"{self.unordered:016x}", "order_digest": f"{self.ordered:016x}"}


def row_seed(schema: Schema) -> int:
    """Give the state from which each row's hash starts, which makes the digests cover column names and types."""
    text = "".join(f"{column.name}\0{type_label(column)}\0" for column in schema)
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8], "little")
