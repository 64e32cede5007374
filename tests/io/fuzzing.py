"""Mangled files through every parser of ours: `python -m tests.io.fuzzing SEED CASES`, with NUMBA_BOUNDSCHECK=1.

A file is read or refused, never anything else, and how it is cut makes no difference.
"""

import random
import sys
import tempfile
import warnings
from pathlib import Path

import gpu_etl as ge

STARTS = [
    b'a,b,c\n1,"x,""y",2.5\n-7,,1e-9\n007,"l\nm",NA\n',
    b"a\tb\tc\r\n18446744073709551615\tffffffffffffffff\t2026-03-02T10:00:00Z\r\n0\t1\t\r\n",
    "Title\na;b;c\n1;Köln;2,5\n;;\n2;x;-0,125\n".encode("cp1252"),
    b"1::a: b::3.5\n2::c::4\n",
    b'a, b, c\n1, "x, y", true\n',
    b'{"a": 1, "b": "x", "c": [1.5]}\n{"a": null, "b": "\\u00e9"}\n',
    "a,b,c\n1,é,3\n".encode("utf-16"),
    b"a\tb\tc\n" + b"-12\t68fd1e64\t1234567890123\n0\t\t7\r\n" * 5,  # long enough for the fast path
]
PIECES = [
    *(bytes([byte]) for byte in b',;\t|:"\r\n \0\xff\xc3-+.eE09f{}[]\\'),
    b"9" * 25,
    b"1e999",
    b"0" * 400,
    b"\r\n",
]
TYPES = ["int8", "int64", "uint64", "float32", "float64", "hex", "bool", "string", "timestamp", "date"]


def mangled(rng):
    data = bytearray(rng.choice(STARTS))
    for _ in range(rng.randrange(6)):
        at = rng.randrange(len(data) + 1)
        data[at : at + rng.choice([0, 0, 1, 1, 5, 99])] = rng.choice([*PIECES, b"", data[rng.randrange(at + 1) : at]])
    options = {"dtypes": {rng.choice("abc"): rng.choice(TYPES)}} if rng.random() < 0.4 else {}
    return bytes(data), options | ({"on_bad_rows": "quarantine", "max_bad_share": 1} if rng.random() < 0.4 else {})


def outcomes(data, options, file):
    file.write_bytes(data)
    for part_size in ("1MB", 11):
        try:
            with warnings.catch_warnings(action="ignore", category=ge.GpuEtlWarning):
                table = ge.Dataset(file, part_size=part_size, **options).to_arrow()
            table.validate(full=True)
            yield table
        except ge.GpuEtlError:
            yield None


def fuzz(seed, cases):
    """Returns how many were read."""
    rng, read = random.Random(seed), 0
    with tempfile.TemporaryDirectory() as folder, ge.cluster(engine="cpu", workers=1):
        for _ in range(cases):
            data, options = mangled(rng)
            try:
                whole, cut = outcomes(data, options, Path(folder, "data"))
                assert whole == cut
            except Exception as error:
                raise AssertionError((data, options)) from error
            read += whole is not None
    return read


if __name__ == "__main__":
    print(fuzz(*map(int, sys.argv[1:])))
