"""The loops of Parquet's encodings."""

from numba import int64, uint64

from gpu_etl.engines.cpu.buffers import Array
from gpu_etl.engines.cpu.intrinsics import GOLDEN, store_word
from gpu_etl.engines.jit import kernel

MOST_BITS = 16  # of a packed value, so that four fit in a word
_GROUP = 8  # values are packed in groups of so many, which fill whole bytes
_RUN = 63 * _GROUP  # the longest run with a header of one byte, which is as long as Arrow makes them


def packed_room(count: int, bits: int) -> int:
    """Give the bytes that `pack` may touch, for so many values."""
    return (count // _GROUP + 1) * bits + count // _RUN + 1 + 2 * _GROUP


@kernel
def pack(codes: Array, bits: int, out: Array) -> int:
    """Write uint16 codes as bit-packed runs of the hybrid encoding, and return the bytes written.

    The length of `codes` is a multiple of eight. Each group is two halves of four codes, and each half fits in a word.
    """
    width = uint64(bits)
    half_width = uint64(4) * width
    at = 0
    for start in range(0, len(codes), _RUN):
        run = codes[start : start + _RUN]
        groups = len(run) // _GROUP
        out[at] = (groups << 1) | 1  # the low bit marks a bit-packed run
        at += 1
        for first in range(0, len(run), _GROUP):
            low = uint64(0)
            high = uint64(0)
            for i in range(4):
                low |= uint64(run[uint64(first + i)]) << (uint64(i) * width)
                high |= uint64(run[uint64(first + 4 + i)]) << (uint64(i) * width)
            # This shift is in two steps, since a word cannot be shifted by all its 64 bits.
            high_shifted = (high << (half_width - uint64(1))) << uint64(1)
            store_word(out, at, low | high_shifted)
            store_word(out, at + 8, high >> (uint64(64) - half_width))
            at += bits
    return at


@kernel
def number_distinct(words: Array, slots: Array, slot_bits: int, distinct: Array, codes: Array) -> int:
    """Number the distinct words as they come. Returns how many there are, or -1 if `distinct` has no room for them.

    `slots` starts as 2 ** `slot_bits` zeros, at least twice as many as `distinct`. A taken one has its word's code + 1.
    """
    last = uint64(len(slots) - 1)
    shift = uint64(64 - slot_bits)
    count = 0
    for row in range(len(words)):
        word = words[row]
        at = (uint64(word) * uint64(GOLDEN)) >> shift
        while slots[at] and distinct[uint64(slots[at] - 1)] != word:
            at = (at + uint64(1)) & last
        if not slots[at]:
            if count == len(distinct):
                return -1
            distinct[count] = word
            count += 1
            slots[at] = count
        codes[row] = slots[at] - 1
    return count


@kernel
def list_levels(edges: Array, valid: Array, elements_valid: Array, repetitions: Array, definitions: Array) -> int:
    """Fill in the levels of some lists, and return how many there are. Either validity is empty if there are no nulls.

    A null list has one entry, of definition 0, and an empty one of 1. An element has 3, or 2 if it is null. The
    repetition is 0 at the start of a row, and else 1. Both outputs start with the values of an ordinary element.
    """
    at = 0
    for row in range(len(edges) - 1):
        start = edges[row]
        length = edges[row + 1] - start
        repetitions[at] = 0
        if length == 0:
            definitions[at] = int64(len(valid) == 0 or valid[row] != 0)
        if len(elements_valid):
            for i in range(length):
                definitions[at + i] = 2 + elements_valid[start + i]
        at += max(1, length)
    return at
