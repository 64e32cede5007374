"""Look-up by binary search over sorted words. Unlike a join, it builds nothing for each partition."""

import cupy as cp

from gpu_etl.engines.base import IdRule
from gpu_etl.engines.gpu.columns import Array, FlatColumn, from_words, nothing
from gpu_etl.engines.gpu.kernels import fused, hashes
from gpu_etl.engines.gpu.kernels.launch import Kernel, cuda
from gpu_etl.engines.gpu.kernels.strings import same_text
from gpu_etl.engines.scalars.searching import first_at_least


class SortedTable:
    """A look-up table on the device, sorted by each value's word.

    A number is its own word. A string's word is a hash, so the table keeps the bytes to confirm a match.
    """

    def __init__(self, values: FlatColumn, ids: FlatColumn) -> None:
        words = hashes.words(fused.as_keys(values))
        order = cp.argsort(words)
        self._sorted = words[order], fused.words(ids)[order]
        self._text = nothing("int64"), nothing("int64"), nothing("uint8")
        if values.is_text:
            self._text = order, values.offsets, values.values

    def probe(self, column: FlatColumn, rule: IdRule) -> FlatColumn:
        """Give each value's id. Nulls and unknown values get theirs from the rule."""
        keys = fused.as_keys(column)
        out = cp.empty(len(column), "int64")
        rows = *hashes.murmur_arguments(keys, hashes.words(keys)), keys.valid
        _probe(*self._sorted, *self._text, *rows, rule.null, rule.unknown, rule.buckets, out)
        return from_words(out, rule.dtype)


@Kernel
def _probe(
    keys: Array,
    ids: Array,
    key_rows: Array,
    key_offsets: Array,
    key_data: Array,
    words: Array,
    is_float: bool,
    offsets: Array,
    data: Array,
    valid: Array,
    null: int,
    unknown: int,
    buckets: int,
    out: Array,
) -> None:
    """Fill `out` with each row's id, by a binary search of the rising `keys` for its word.

    For strings, `key_rows` gives each key's row in `key_offsets` and `key_data`, and the rows' own text is in `offsets`
    and `data`. For numbers, `offsets` is empty. `valid` is empty if there are no nulls.
    """
    for row in range(cuda.grid(1), len(out), cuda.gridsize(1)):
        if len(valid) and not valid[row]:
            out[row] = null
            continue
        at = first_at_least(keys, 0, len(keys), words[row])
        found = -1
        while found < 0 and at < len(keys) and keys[at] == words[row]:
            if len(offsets) == 0 or same_text(offsets, data, row, key_offsets, key_data, key_rows[at]):
                found = ids[at]
            at += 1
        if found < 0:
            found = unknown + (hashes.murmur(words, is_float, offsets, data, row) % buckets if buckets > 1 else 0)
        out[row] = found
