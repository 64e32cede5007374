"""Counting values into a few bins. Only the bins come to the host."""

import numpy as np

from gpu_etl.engines import host_engine
from gpu_etl.engines.base import Column, Engine, Integers
from gpu_etl.engines.cpu import buffers
from gpu_etl.engines.histogram import MAGNITUDE, Histogram, keys_of
from gpu_etl.engines.steps import Scale

SAMPLE_ROWS = 1 << 12


def _count_words(engine: Engine, words: Integers, valid: Integers) -> list[buffers.Array]:
    """Count distinct words on the device, and give them and their counts on the host."""
    counter = engine.counter("int64")
    counter.add(engine.from_words(words, "int64", valid))
    return np.split(buffers.words(engine.to_arrow(engine.concat(counter.result()))), 2)  # one wait, not two


def histogram(engine: Engine, column: Column, dtype: str) -> Histogram:
    """Make the histogram of a column of fixed width.

    It starts from the bins of a sample, since some of the values never need wider bins than all of them do.
    """
    shift = host_engine().histogram(engine.to_arrow(column[:SAMPLE_ROWS]), dtype).shift
    valid = engine.validity(column)
    if not dtype.startswith("float"):
        dtype = "uint64" if dtype == "uint64" else "int64"
        column = engine.apply_steps(engine.from_words(engine.words(column), dtype, valid), dtype, [Scale(0, 1)])[0]
    bits = engine.words(column)
    return Histogram.of(shift, *_count_words(engine, keys_of(bits * ((bits & MAGNITUDE) != 0)) >> shift, valid))


def count_ranks(engine: Engine, ids: Column, unknown: int, first: int, ranks: int) -> list[int]:
    """Count the ids from `unknown` to below `first`; then each of the `ranks` ids from there; then any higher."""
    words = engine.words(ids)
    where = engine.arrays.where
    places = where(words < first, 0, where(words < first + ranks, words - (first - 1), ranks + 1))
    found, counts = _count_words(engine, places, engine.validity(ids) & (words >= unknown))
    tally = np.zeros(ranks + 2, np.int64)
    tally[found] = counts
    return tally.tolist()
