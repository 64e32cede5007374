"""The kernels of the open-addressing tables that count numbers and look them up.

A table is a flat array of slots (under 2 ** 32), probed linearly. A slot is a key and then a payload (a count, or an
id + 1), which is 0 while the slot is free. Both are int32 while they all fit, and else int64. A key is a value's word
less the table's `bias`. With the salt DIRECT, the table has a power of two of slots and its keys span no more, so a
key's lowest bits are its slot.

Rows go a block at a time. A first look at each row's home slot has no branch, so the processor overlaps the loads and
mispredicts nothing. Only the rows that it leaves are probed one by one.

`valid` and `weights` may be empty: no nulls, and a weight of 1.
"""

from numba import int64, uint64

from gpu_etl.engines.cpu.buffers import Array
from gpu_etl.engines.cpu.intrinsics import BLOCK, lowest_bit, prefetch, stack_words, wide_vectors, zeros_in
from gpu_etl.engines.jit import kernel, scalar

DIRECT = 0
AHEAD = 32  # how many rows before its turn a slot is prefetched


@scalar
def home(word: int, salt: int, size: int) -> int:
    """Hash a word to the first slot to try, of `size`. It multiplies only 32-bit numbers, which vectorizes well."""
    x = uint64(word ^ salt)
    half = uint64(32)
    low = uint64(0xFFFFFFFF)
    x = (x & low) * uint64(0x9E3779B1) + (x >> half) * uint64(0xC2B2AE3D)
    x = ((x ^ x >> half) & low) * uint64(0x85EBCA6B)
    return int64((x & low) * (uint64(size) & low) >> half)


@scalar
def _locate(slots: Array, salt: int, keys: Array, homes: Array) -> None:
    """Fill `homes` with the offset in `slots` of each key's home slot, and prefetch the first few."""
    wide_vectors()
    size = len(slots) // 2
    for i in range(len(keys)):
        homes[i] = 2 * (keys[i] & size - 1 if salt == DIRECT else home(keys[i], salt, size))
    for i in range(min(AHEAD, len(keys))):
        prefetch(slots, homes[i])


@scalar
def _home_of(slots: Array, homes: Array, row: int) -> int:
    """Give a row's home, and prefetch a later row's. That also keeps a loop from becoming slower vector gathers."""
    prefetch(slots, homes[row + AHEAD & BLOCK - 1])  # past the block's rows it is anywhere, and harmless
    return uint64(homes[row])


@scalar
def _keys_of(words: Array, bias: int, valid: Array, keys: Array) -> None:
    """Fill `keys` from words. Nulls all get the key 0, so that they wait for no memory."""
    wide_vectors()
    for i in range(len(words)):
        keys[i] = words[i] - bias
    for i in range(len(valid)):
        keys[i] &= -int64(valid[i] != 0)


@scalar
def find(slots: Array, start: int, key: int) -> int:
    """Probe from the offset `start`. Gives the offset of the key's slot, or of the free one that it would take."""
    at = uint64(start)
    last = uint64(len(slots) - 2)
    while (slots[at] != key) & (slots[at + uint64(1)] != 0):
        at = at + uint64(2) if at < last else uint64(0)
    return at


@scalar
def _add_block(slots: Array, salt: int, keys: Array, valid: Array, weights: Array) -> int:
    """Add up to BLOCK keys to a table that has room for them all, and return how many were new."""
    wide_vectors()
    homes = stack_words()
    amounts = stack_words()
    done = stack_words()
    _locate(slots, salt, keys, homes)
    for i in range(len(keys)):
        amounts[i] = weights[i] if len(weights) else 1
    for i in range(len(valid)):
        amounts[i] &= -int64(valid[i] != 0)
    for i in range(len(keys)):
        at = _home_of(slots, homes, i)
        amount = amounts[i]
        payload = slots[at + uint64(1)]
        added = amount & -int64((slots[at] == keys[i]) & (payload != 0))
        slots[at + uint64(1)], done[i] = payload + added, added == amount
    new = 0
    for first in range(0, len(keys), 64):
        left = zeros_in(done, first, len(keys))
        while left:
            row = uint64(first + lowest_bit(left))
            left = left & left - uint64(1)
            at = find(slots, homes[row], keys[row])
            new += slots[at + uint64(1)] == 0
            slots[at] = keys[row]
            slots[at + uint64(1)] += amounts[row]
    return new


@kernel
def add_numbers(
    slots: Array, salt: int, bias: int, room: int, words: Array, valid: Array, weights: Array, start: int
) -> tuple[int, int]:
    """Add rows from `start` until `room` new values have come. Returns the next row and the room left.

    The last block may overdraw the room.
    """
    keys = stack_words()
    while start < len(words) and room > 0:
        stop = min(start + (BLOCK if salt == DIRECT else min(BLOCK, len(slots) // 8)), len(words))
        _keys_of(words[start:stop], bias, valid[start:stop], keys)
        room -= _add_block(slots, salt, keys[: stop - start], valid[start:stop], weights[start:stop])
        start = stop
    return start, room


@kernel
def probe_numbers(
    slots: Array, salt: int, bias: int, words: Array, valid: Array, null: int, unknown: int, out: Array
) -> None:
    """Fill `out` with each word's id, or with `null` or `unknown`."""
    wide_vectors()
    keys = stack_words()
    homes = stack_words()
    found = stack_words()
    for start in range(0, len(words), BLOCK):
        ids = out[start : start + BLOCK]
        present = valid[start : start + BLOCK]
        _keys_of(words[start : start + BLOCK], bias, present, keys)
        _locate(slots, salt, keys[: len(ids)], homes)
        for i in range(len(ids)):
            at = _home_of(slots, homes, i)
            found[i] = slots[at + uint64(1)] & -int64(slots[at] == keys[i])
        for i in range(len(present)):
            found[i] = found[i] if present[i] else null + 1
        for first in range(0, 0 if salt == DIRECT else len(ids), 64):
            left = zeros_in(found, first, len(ids))
            while left:
                row = uint64(first + lowest_bit(left))
                left = left & left - uint64(1)
                found[row] = slots[find(slots, homes[row], keys[row]) + uint64(1)]
        for i in range(len(ids)):
            ids[i] = found[i] - 1 if found[i] else unknown


@kernel
def rehash(old: Array, slots: Array, salt: int) -> None:
    """Put every taken slot of `old` into the empty table `slots`."""
    keys = stack_words()
    payloads = stack_words()
    homes = stack_words()
    for start in range(0, len(old), 2 * (BLOCK - 1)):
        taken = list_slots(old[start : start + 2 * (BLOCK - 1)], 0, keys, payloads)
        _locate(slots, salt, keys[:taken], homes)
        for i in range(taken):
            at = find(slots, _home_of(slots, homes, i), keys[i])
            slots[at], slots[at + uint64(1)] = keys[i], payloads[i]


@scalar
def list_slots(slots: Array, bias: int, words: Array, payloads: Array) -> int:
    """Copy the taken slots into two arrays, which need one element to spare, and return how many there are."""
    taken = uint64(0)
    for slot in range(uint64(len(slots) // 2)):
        payload = slots[uint64(2) * slot + uint64(1)]
        words[taken], payloads[taken] = slots[uint64(2) * slot] + bias, payload
        taken += uint64(payload != 0)
    return int64(taken)


@kernel
def list_numbers(slots: Array, bias: int, words: Array, payloads: Array) -> None:
    """Call `list_slots` from Python: copy the taken slots into two arrays, which have one element to spare."""
    list_slots(slots, bias, words, payloads)


@kernel
def bounds(words: Array, valid: Array, bias: int, low: int, high: int) -> tuple[int, int]:
    """Widen `low` and `high` to take in `word - bias` for every word that is not null."""
    wide_vectors()
    if len(valid):
        for i in range(len(words)):
            key = words[i] - bias
            low, high = min(low, key if valid[i] else 2**63 - 1), max(high, key if valid[i] else -(2**63))
    else:
        for i in range(len(words)):
            low, high = min(low, words[i] - bias), max(high, words[i] - bias)
    return low, high


@kernel
def fold_pairs(keys: Array, tags: Array, amounts: Array, is_highest: Array, rows: Array, is_first: Array) -> None:
    """Leave in the first row of each key and tag the sum of their amounts, or the highest. `rows` is a table of -1."""
    n = len(keys)
    size = len(rows)
    for i in range(n):
        ahead = min(i + AHEAD, n - 1)
        prefetch(rows, home(keys[ahead], tags[ahead] * 0x2545F4914F6CDD1D, size))
        at = home(keys[i], tags[i] * 0x2545F4914F6CDD1D, size)
        while rows[at] >= 0 and (keys[rows[at]] != keys[i] or tags[rows[at]] != tags[i]):
            at = at + 1 if at + 1 < size else 0
        first = rows[at]
        is_first[i] = first < 0
        if first < 0:
            rows[at] = i
        else:
            amounts[first] = max(amounts[first], amounts[i]) if is_highest[i] else amounts[first] + amounts[i]
