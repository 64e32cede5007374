"""The documented semantics in plain Python. It shares no code with the package."""

import hashlib
import math
import random
import statistics
import struct
from collections import Counter
from decimal import Context, Decimal
from fractions import Fraction

import mmh3

MASK = 2**64 - 1
GOLDEN = 0x9E3779B97F4A7C15


def float32(value):
    return struct.unpack("f", struct.pack("f", value))[0]


def nearest_float(text, dtype):
    if dtype == "float64":
        return float(text)
    exact = Fraction(text)
    unit = Fraction(2) ** max(-149, math.frexp(exact)[1] - 24)
    return float(round(exact / unit) * unit)


def hard_decimals(dtype, count=3000):
    """Texts at and beside the midpoints between floats: some of up to 19 digits, and then some of many more."""
    rng, short, long = random.Random(0), [], []
    bits, least, most = (24, -149, 103) if dtype == "float32" else (53, -1074, 970)
    for _ in range(count):
        exponent = rng.choice([least, rng.randint(least, most), rng.randint(-30, 30)])
        mantissa = (
            rng.getrandbits(rng.randint(1, bits)) if exponent == least else rng.randrange(2 ** (bits - 1), 2**bits)
        )
        middle = Fraction(2 * mantissa + 1, 2) * Fraction(2) ** exponent * rng.choice([1, -1])
        for texts, digits in [(short, rng.randint(1, 19)), (short, 19), (long, rng.choice([20, 25, 800]))]:
            texts.append(str(Context(prec=digits).divide(Decimal(middle.numerator), Decimal(middle.denominator))))
    return short, long


def murmur(value):
    return mmh3.hash(value.encode() if isinstance(value, str) else (value & MASK).to_bytes(8, "little"), signed=False)


def categorify(fitted, values, freq_threshold=0, max_size=0, num_buckets=1):
    counts = Counter(value for value in fitted if value is not None)
    ranked = sorted(counts, key=lambda value: (-counts[value], value.encode() if isinstance(value, str) else value))
    kept = [value for value in ranked if counts[value] >= freq_threshold]
    first = 2 + num_buckets
    ids = {value: first + rank for rank, value in enumerate(kept[: max_size - first] if max_size else kept)}
    return [1 if v is None else ids.get(v) or 2 + (num_buckets > 1 and murmur(v) % num_buckets) for v in values]


def normalize(fitted, values):
    """`statistics` works in exact fractions and rounds once."""
    present = [value for value in fitted if value is not None]
    mean = float(statistics.mean(present)) if present else 0.0
    std = (statistics.stdev(present) if len(present) > 1 else 0) or 1.0
    return [None if value is None else (float(value) - mean) / std for value in values]


def fill(values, value=0):
    return [value if v is None else v for v in values]


def nan_to_null(values):
    return [None if isinstance(v, float) and math.isnan(v) else v for v in values]


def absorb(state, word):
    x = (state + word + GOLDEN) & MASK
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 & MASK
    x = (x ^ x >> 27) * 0x94D049BB133111EB & MASK
    return x ^ x >> 31


def word_of(value):
    if value is None:
        return 0xA0761D6478BD642F
    if isinstance(value, float):
        return int.from_bytes(struct.pack("<d", value), "little")
    if isinstance(value, int):
        return value & MASK
    if isinstance(value, str):
        data = value.encode()
        length, words = len(data), [int.from_bytes(data[at : at + 8], "little") for at in range(0, len(data), 8)]
    else:
        length, words = len(value), map(word_of, value)
    state = absorb(0, length)
    for word in words:
        state = absorb(state, word)
    return state


def digests(types, rows):
    """The fingerprint and the order digest of rows, given each column's name and type."""
    text = "".join(f"{name}\0{dtype}\0" for name, dtype in types.items())
    hashes = []
    for row in rows:
        state = int.from_bytes(hashlib.sha256(text.encode()).digest()[:8], "little")
        for name in types:
            state = absorb(state, word_of(row[name]))
        hashes.append(state)
    ordered = sum(value * pow(GOLDEN, i, 2**64) for i, value in enumerate(hashes))
    return f"{sum(hashes) & MASK:016x}", f"{ordered & MASK:016x}"
