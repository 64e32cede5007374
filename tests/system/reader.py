"""A reader that keeps looking at an output while jobs crash, and trusts nothing but the manifest."""

import io
import json
import threading
from contextlib import contextmanager, suppress
from functools import lru_cache

import pyarrow.parquet as pq

from tests import reference


@lru_cache(maxsize=4)
def digests_of(files):
    """Give the digests of the rows in these files' bytes. The reference is slow, and most looks find the same bytes."""
    rows = [row for data in files for row in pq.read_table(io.BytesIO(data)).to_pylist()]
    return reference.digests({"key": "int64", "n": "float64"}, rows)


@contextmanager
def watching(fs, folder, allowed):
    """Fails if a manifest ever stands over files whose rows do not have one of the allowed digests."""
    over, faults, looks = threading.Event(), [], []

    def manifest():
        with suppress(FileNotFoundError):
            return fs.cat_file(f"{folder}/_manifest.json"), fs.ukey(f"{folder}/_manifest.json")

    def look():
        if not (before := manifest()):
            return
        try:
            paths = sorted(path for path in fs.ls(folder, detail=False) if path.endswith(".parquet"))
            found = digests_of(tuple(fs.cat_file(path) for path in paths))
        except Exception as error:
            found = error
        if manifest() == before:  # or else it was taken away first, as it should be
            document = json.loads(before[0])
            looks.append(found)
            if found not in allowed or found != (document["fingerprint"], document["order_digest"]):
                faults.append(found)

    def keep_looking():
        while not over.wait(0.1):
            look()

    (thread := threading.Thread(target=keep_looking)).start()
    try:
        yield look
    finally:
        over.set()
        thread.join()
    assert (faults, bool(looks)) == ([], True)
