"""The kernels of the open-addressing tables that count strings and look them up.

A table is a flat int64 array of `size` slots (under 2 ** 32), probed linearly. A slot is a word, a tag and a payload (a
count, or an id + 1), which is 0 while the slot is free.

A string of up to eight bytes is its own word and its tag is its length, so it is compared without leaving the slot.
A longer one has its hash as the word, and tag LONG + 16 * the offset in the arena where its length and bytes lie.

`valid` and `weights` may be empty: no nulls, and a weight of 1.
"""

from numba import int64, uint64

from gpu_etl.engines.cpu.buffers import Array
from gpu_etl.engines.cpu.intrinsics import GOLDEN, load_word, prefetch
from gpu_etl.engines.cpu.number_slots import AHEAD, home
from gpu_etl.engines.jit import kernel, scalar

LONG = 9


@kernel
def rehash(old: Array, slots: Array, salt: int, size: int) -> None:
    """Put every taken slot of `old` into the empty table `slots`."""
    for source in range(0, len(old), 3):
        if old[source + 2]:
            at = 3 * home(old[source], salt, size)
            while slots[at + 2]:
                at = at + 3 if at + 3 < len(slots) else 0
            slots[at], slots[at + 1], slots[at + 2] = old[source], old[source + 1], old[source + 2]


@kernel
def list_slots(slots: Array, out: Array) -> None:
    """Copy the taken slots into the columns of `out`, which has one to spare."""
    n = 0
    for at in range(0, len(slots), 3):
        out[0, n], out[1, n], out[2, n] = slots[at], slots[at + 1], slots[at + 2]
        n += slots[at + 2] != 0


@kernel
def string_words(offsets: Array, data: Array, out: Array) -> None:
    """Fill `out` with each string's word: its own bytes if it has up to eight, and else a hash of them."""
    for i in range(len(out)):
        start, stop = offsets[i], offsets[i + 1]
        word = uint64(0)
        if stop - start > 8:
            word = uint64(stop - start)
            for at in range(start, stop, 8):
                word = (word ^ load_word(data, min(at, stop - 8))) * uint64(GOLDEN)
                word ^= word >> uint64(29)
        elif start < stop and start + 8 <= len(data):
            unused = uint64(64 - 8 * (stop - start))
            word = load_word(data, start) << unused >> unused
        else:
            for at in range(start, stop):
                word |= uint64(data[at]) << uint64(8 * (at - start))
        out[i] = word


@scalar
def _same_text(arena: Array, place: int, data: Array, start: int, length: int) -> bool:
    """Tell whether the long string at offset `place` of the arena is the `length` bytes from `data[start]`."""
    if int64(load_word(arena, place)) != length:
        return False
    for k in range(0, length, 8):
        at = min(k, length - 8)
        if load_word(arena, place + 8 + at) != load_word(data, start + at):
            return False
    return True


@scalar
def _find_string(slots: Array, arena: Array, at: int, word: int, data: Array, start: int, length: int) -> int:
    """Probe from the offset `at`. Gives the offset of the string's slot, or of the free one that it would take."""
    while slots[at + 2] != 0:
        if slots[at] == word:
            tag = slots[at + 1]
            if tag == length if length < LONG else tag >= LONG and _same_text(arena, tag >> 4, data, start, length):
                break
        at = at + 3 if at + 3 < len(slots) else 0
    return at


@kernel
def add_strings(
    slots: Array,
    salt: int,
    size: int,
    room: int,
    words: Array,
    valid: Array,
    weights: Array,
    start: int,
    offsets: Array,
    data: Array,
    arena: Array,
    used: int,
) -> tuple[int, int, int]:
    """Add rows from `start` until `room` new values have come, or the arena is full.

    Returns the next row, the room left, and how much of the arena is used.
    """
    n = len(words)
    for i in range(start, n):
        prefetch(slots, 3 * home(words[min(i + AHEAD, n - 1)], salt, size))
        if (len(valid) and not valid[i]) or (len(weights) and not weights[i]):
            continue
        first = offsets[i]
        length = offsets[i + 1] - offsets[i]
        at = _find_string(slots, arena, 3 * home(words[i], salt, size), words[i], data, first, length)
        if slots[at + 2] == 0:
            if room == 0 or (length >= LONG and used + 8 + length > len(arena)):
                return i, room, used
            room -= 1
            slots[at] = words[i]
            slots[at + 1] = length if length < LONG else LONG + 16 * used
            if length >= LONG:
                for k in range(8):
                    arena[used + k] = length >> 8 * k
                for k in range(length):
                    arena[used + 8 + k] = data[first + k]
                used += 8 + length
        slots[at + 2] += weights[i] if len(weights) else 1
    return n, room, used


@kernel
def probe_strings(
    slots: Array,
    salt: int,
    size: int,
    words: Array,
    valid: Array,
    null: int,
    unknown: int,
    out: Array,
    offsets: Array,
    data: Array,
    arena: Array,
) -> None:
    """Fill `out` with each string's id, or with `null` or `unknown`. `words` come from `string_words`."""
    n = len(words)
    for i in range(n):
        prefetch(slots, 3 * home(words[min(i + AHEAD, n - 1)], salt, size))
        if len(valid) == 0 or valid[i]:
            at = 3 * home(words[i], salt, size)
            length = offsets[i + 1] - offsets[i]
            payload = slots[_find_string(slots, arena, at, words[i], data, offsets[i], length) + 2]
            out[i] = payload - 1 if payload else unknown
        else:
            out[i] = null


@kernel
def spell_strings(words: Array, tags: Array, arena: Array, offsets: Array, data: Array) -> None:
    """Turn the words and tags of listed slots back into strings, filling `offsets` and `data`."""
    end = offsets[0] = 0
    for i in range(len(words)):
        place = tags[i] >> 4
        length = tags[i] if tags[i] < LONG else int64(load_word(arena, place))
        for k in range(length):
            data[end + k] = words[i] >> 8 * k if length < LONG else int64(arena[place + 8 + k])
        end += length
        offsets[i + 1] = end
