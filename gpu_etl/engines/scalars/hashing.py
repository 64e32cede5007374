"""Hashes that results depend on. Changing one changes users' ids, shuffles or digests."""

from typing import Any

import numpy as np
from numba import int64, uint64

from gpu_etl.engines.digest import NULL_WORD, ORDER_BASE
from gpu_etl.engines.jit import scalar
from gpu_etl.engines.scalars.arithmetic import TWO_63, is_whole


@scalar
def mix(word: int) -> int:
    """SplitMix64's finalizer."""
    x = uint64(word)
    x = (x ^ (x >> uint64(30))) * uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> uint64(27))) * uint64(0x94D049BB133111EB)
    return x ^ (x >> uint64(31))


@scalar
def absorb(state: int, word: int) -> int:
    """Fold one word into a running hash."""
    return mix(uint64(state) + uint64(word) + uint64(ORDER_BASE))


@scalar
def row_key_hash(seed: int, file: int, row: int) -> int:
    """Give a row's random number, which follows from the seed and the row key alone."""
    return absorb(absorb(absorb(uint64(0), seed), file), row)


@scalar
def text_word(data: Any, start: int, stop: int) -> int:
    """Hash a string into its word in a row hash: its length, then its bytes, eight at a time."""
    state = absorb(uint64(0), stop - start)
    for at in range(start, stop, 8):
        word = uint64(0)
        for i in range(min(8, stop - at)):
            word |= uint64(data[at + i]) << uint64(8 * i)
        state = absorb(state, word)
    return state


@scalar
def absorb_value(state: int, words: Any, valid: Any, row: int) -> int:
    """Fold one row's word, or the word for null, into a running hash. `valid` is empty if there are no nulls."""
    return absorb(state, uint64(words[row]) if len(valid) == 0 or valid[row] else uint64(NULL_WORD))


@scalar
def list_word(words: Any, valid: Any, start: int, stop: int) -> int:
    """Hash the list of elements from `start` to `stop` into one word: its length, then each element."""
    state = absorb(uint64(0), stop - start)
    for element in range(start, stop):
        state = absorb_value(state, words, valid, element)
    return state


# MurmurHash3 x86 32 with seed 0, as cuDF has it. numba widens 32-bit arithmetic, so each result is masked.


@scalar
def _low(word: int) -> int:
    return word & uint64(0xFFFFFFFF)


@scalar
def _scramble(block: int) -> int:
    """Mix a block of four bytes, before it enters the state."""
    k = _low(block * uint64(0xCC9E2D51))
    return _low(_low(k << uint64(15) | k >> uint64(17)) * uint64(0x1B873593))


@scalar
def _round(state: int, block: int) -> int:
    """Fold a whole block of four bytes into the state."""
    h = state ^ _scramble(block)
    return _low(_low(h << uint64(13) | h >> uint64(19)) * uint64(5) + uint64(0xE6546B64))


@scalar
def _finish(state: int, length: int) -> int:
    """Turn the state into the hash of `length` bytes."""
    h = state ^ uint64(length)
    h = _low((h ^ h >> uint64(16)) * uint64(0x85EBCA6B))
    h = _low((h ^ h >> uint64(13)) * uint64(0xC2B2AE35))
    return h ^ h >> uint64(16)


@scalar
def murmur_word(word: int) -> int:
    """Hash the eight bytes of a word, lowest first."""
    return _finish(_round(_round(uint64(0), _low(uint64(word))), uint64(word) >> uint64(32)), 8)


@scalar
def murmur_number(word: int, is_float: bool) -> int:
    """Hash a number's word, which for a float is its float64 bits. A whole float hashes as its integer does."""
    real = np.int64(word).view(np.float64)
    return murmur_word(int64(real) if is_float and is_whole(real, -TWO_63, TWO_63) else word)


@scalar
def murmur_bytes(data: Any, start: int, stop: int) -> int:
    """Hash `data[start:stop]`."""
    state = uint64(0)
    for at in range(start, stop, 4):
        block = uint64(0)
        for i in range(min(4, stop - at)):
            block |= uint64(data[at + i]) << uint64(8 * i)
        state = _round(state, block) if stop - at >= 4 else state ^ _scramble(block)
    return _finish(state, stop - start)
