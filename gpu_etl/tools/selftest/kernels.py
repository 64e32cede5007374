"""Every primitive of the GPU engine, and so every kernel, against the CPU engine's."""

import io
import pickle
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from gpu_etl.core.schema import ColumnSchema, Schema
from gpu_etl.engines import host_engine, portable
from gpu_etl.engines.base import Column, Engine, IdRule
from gpu_etl.engines.formulas.evaluation import Formula
from gpu_etl.engines.steps import Cast, Clamp, Fill, Finite, Log, Round, Scale, Step, StepFault
from gpu_etl.engines.text_layout import Dialect, TextColumn, TextLayout
from gpu_etl.tools.selftest import keyed
from gpu_etl.tools.selftest.checks import Check, is_identical, require
from gpu_etl.tools.selftest.comparing import SLICE, Computation, compare, on_device, to_host, without_nulls
from gpu_etl.tools.selftest.samples import FLAT, INTEGERS, LISTS, NUMBERS, STRINGS, sample

ROWS = 5_000_000

_CHAINS: list[tuple[str, list[Step]]] = [
    ("bool", [Fill(1)]),
    ("int8", [Cast("int32")]),
    ("int32", [Fill(5), Clamp(0, 900), Scale(1.1, 0.7), Round("float32"), Finite("error")]),
    ("int32", [Clamp(-128, 127), Cast("int8")]),
    ("int32", [Clamp(0, 2**24), Cast("float32"), Cast("int64")]),
    ("uint32", [Cast("int64")]),
    ("int64", [Scale(3, 0.1)]),
    ("int64", [Scale(0.5, 3, origin=2**60 + 1)]),
    ("uint64", [Clamp(5, 2**63 + 1), Scale(0, 3)]),
    ("float32", [Cast("float64")]),
    ("float32", [Fill(0.1), Clamp(0, 0.5)]),
    ("float64", [Round("float32"), Finite("null")]),
    ("float64", [Scale(0, 1e-10), Finite("count")]),
    ("long strings", [Fill("?")]),
    ("lists of numbers", [Fill(5), Scale(0, 3)]),
]
_LOSSY_CASTS = [("int64", "int32"), ("int64", "float64"), ("float64", "float32"), ("float32", "int64")]


def checks(rows: int) -> list[Check]:
    """List a check for each primitive, on columns of so many rows."""

    def on_each(computation: Computation, kinds: Sequence[str]) -> Callable[[], None]:
        return partial(compare, [(kind, computation) for kind in kinds], rows)

    every_kind = *FLAT, *LISTS
    chains = [(kind, partial(_apply_steps, steps)) for kind, steps in _CHAINS]
    faults = [(kind, partial(_find_fault, Cast(dtype))) for kind, dtype in _LOSSY_CASTS]
    functions: dict[str, Callable[[], None]] = {
        "copy and slice": on_each(_copy, every_kind),
        "nulls": on_each(_find_nulls, every_kind),
        "take and concatenate": on_each(_take_and_concat, every_kind),
        "steps": partial(compare, chains, rows),
        "lossy casts": partial(compare, faults, rows),
        "logarithms": partial(check_logarithms, rows),
        "exact sums": on_each(_sum, NUMBERS),
        "histograms": on_each(_tally, [*NUMBERS, "times"]),
        "hashes": on_each(_hash, FLAT),
        "digests": on_each(_digest, every_kind),
        "shuffles": on_each(_shuffle, ["int64"]),
        "sort numbers": on_each(_sort, [*NUMBERS, "times"]),
        "sort strings": on_each(_sort, STRINGS[:2]),
        "count": on_each(_count, every_kind),
        "look up": on_each(_look_up, every_kind),
        "slice and pad lists": on_each(_slice_lists, LISTS),
        "parse text": partial(check_parsing, rows),
        "spell integers": on_each(_spell_integers, INTEGERS[1:]),
        "convert strings": on_each(_convert_strings, ["int64", "float32"]),
    }
    return [Check("gpu", name, function) for name, function in functions.items()] + keyed.checks(rows)


def _copy(engine: Engine, column: Column, described: ColumnSchema) -> Any:
    inner = column[len(column) // 3 : len(column) // 2]
    return to_host(engine, column, inner, column[:0], pickle.loads(pickle.dumps(inner)))


def _find_nulls(engine: Engine, column: Column, described: ColumnSchema) -> Any:
    flags = to_host(engine, engine.is_null(column), portable.complete_rows(engine, [column]))
    return [engine.count_nulls(column), *flags]


def _take_and_concat(engine: Engine, column: Column, described: ColumnSchema) -> Any:
    rows = engine.from_arrow(pa.array(np.random.default_rng(0).integers(len(column), size=len(column))))
    taken = engine.take(column, rows)
    joined = engine.concat([column[5:], column[:0], without_nulls(engine, column[:9]), taken[:7]])
    return to_host(engine, taken, engine.take(column, rows[:0]), joined)


def _apply_steps(steps: Sequence[Step], engine: Engine, column: Column, described: ColumnSchema) -> Any:
    result, counts = engine.apply_steps(column, described.dtype, steps)
    return [counts, *to_host(engine, result)]


def _find_fault(step: Step, engine: Engine, column: Column, described: ColumnSchema) -> int | None:
    try:
        engine.apply_steps(column, described.dtype, [step])
    except StepFault as fault:
        return fault.row
    return None


def _sum(engine: Engine, column: Column, described: ColumnSchema) -> Any:
    return [engine.exact_sums(column, described.dtype), portable.extremes(engine, column, described.dtype)]


def _tally(engine: Engine, column: Column, described: ColumnSchema) -> Any:
    histogram = engine.histogram(column, described.dtype)
    ranks = engine.count_ranks(column, 2, 5, 32) if described.dtype == "int8" else []
    return [histogram.shift, histogram.bins.tolist(), histogram.counts.tolist(), ranks]


def _hash(engine: Engine, column: Column, described: ColumnSchema) -> Any:
    order, edges = engine.hash_order(without_nulls(engine, column), 64)
    return [edges, *to_host(engine, order, portable.hash_buckets(engine, [column, column], 1_000_003))]


def _digest(engine: Engine, column: Column, described: ColumnSchema) -> Any:
    return engine.digests({described.name: column}, Schema([described]), [0, len(column) // 3, len(column)])


def _shuffle(engine: Engine, column: Column, described: ColumnSchema) -> Any:
    return to_host(engine, engine.random_order(2**64 - 1, 3, 2**40, len(column)))


def _sort(engine: Engine, column: Column, described: ColumnSchema) -> Any:
    keys = without_nulls(engine, column)
    thirds = engine.from_words(engine.words(engine.sequence(0, len(keys))) % 3, "int64")
    return to_host(engine, engine.sort_order([keys], [True]), engine.sort_order([thirds, keys], [True, False]))


def _count(engine: Engine, column: Column, described: ColumnSchema) -> Any:
    counter = engine.counter(described.dtype)
    half = len(column) // 2
    for part in column[:half], column[:0], column[half:]:
        counter.add(part)
    values, counts = to_host(engine, *counter.result())
    order = pc.sort_indices(values)
    return [values.take(order), counts.take(order)]


def _look_up(engine: Engine, column: Column, described: ColumnSchema) -> Any:
    """Look a column up in a table of the values of its first half, so that the second has some that are unknown."""
    counter = host_engine().counter(described.dtype)
    counter.add(engine.to_arrow(column[: len(column) // 2]))
    known = engine.from_arrow(host_engine().from_arrow(counter.result()[0]).sort())
    table = engine.build_lookup([(known, engine.sequence(9, len(known)))], len(known))
    return to_host(engine, table.probe(column, IdRule(null=1, unknown=2, buckets=7, dtype="int32")))


def _slice_lists(engine: Engine, column: Column, described: ColumnSchema) -> Any:
    last_two = portable.sliced_lists(engine, column, -2, None)
    padding = "" if described.dtype == "string" else 0
    return to_host(engine, last_two, portable.padded_lists(engine, last_two, described.dtype, 2, padding, on_left=True))


def _spell_integers(engine: Engine, column: Column, described: ColumnSchema) -> Any:
    return to_host(engine, engine.apply_steps(column, described.dtype, [Cast("string")])[0])


def _convert_strings(engine: Engine, column: Column, described: ColumnSchema) -> Any:
    text = engine.from_arrow(engine.to_arrow(column).cast("string"))
    return to_host(engine, engine.apply_steps(text[1:], "string", [Cast(described.dtype)])[0])


def check_logarithms(rows: int) -> None:
    """Compare the engines' logarithms and powers of e, whose libraries may differ in the last place."""

    def logarithm_step(engine: Engine) -> tuple[Any, int]:
        column = engine.from_arrow(sample("float64", rows))[SLICE]
        result, counts = engine.apply_steps(column, "float64", [Log(1), Finite("null")])
        return engine.to_arrow(result).to_numpy(zero_copy_only=False), counts[-1]

    def in_expression(name: str, engine: Engine) -> tuple[Any, int]:
        column = engine.from_arrow(sample("float64", rows))[SLICE]
        result = Formula(f"{name}(x / 1000)", ["x"], "Expression", "null")(engine, column)
        return engine.to_arrow(result.column).to_numpy(zero_copy_only=False), result.nonfinite

    _require_close(logarithm_step(host_engine()), on_device(logarithm_step))
    for name in "log", "log1p", "exp":
        _require_close(in_expression(name, host_engine()), on_device(partial(in_expression, name)))


def _require_close(on_cpu: tuple[Any, int], on_gpu: tuple[Any, int]) -> None:
    """Compare two results, each of which is an array of floats and the count of those that were made null."""
    expected, expected_count = on_cpu
    found, count = on_gpu
    require(count == expected_count, f"the GPU made {count} values null, and the CPU {expected_count}")
    is_close = np.abs(found - expected) <= 2 * np.abs(np.spacing(expected))
    require(np.all(is_close | (np.isnan(found) & np.isnan(expected))), "they differ by more than the last place")


def check_parsing(rows: int) -> None:
    """Compare how the engines parse a block of CSV that has every type, and some awkward rows."""
    quoted = pc.binary_join_element_wise('say "', sample("short strings", rows), '", twice', "")
    columns = {kind: sample(kind, rows) for kind in ("int64", "float32", "float64", "bool")}
    columns |= {"hex": sample("uint32", rows), "string": quoted}
    block = io.BytesIO()
    pyarrow.csv.write_csv(pa.table(columns), block, pyarrow.csv.WriteOptions(include_header=False))
    block.write(b'\r\n\n -7 ,NaN,"260.0",true,0x0A,\r\n1,2\n')  # blank lines, spaces, null words and a short row
    fields = tuple(TextColumn(dtype, number, dtype) for number, dtype in enumerate(columns))
    layout = TextLayout(Dialect(",", '"', len(fields)), fields)

    def on(engine: Engine) -> list[Any]:
        parsed = engine.parse_text(block.getvalue(), layout)
        counts = parsed.rows, parsed.short_rows, parsed.first_short_offset
        return [counts, list(parsed.frame), *to_host(engine, *parsed.frame.values())]

    require(is_identical(on(host_engine()), on_device(on)), "the GPU's values differ from the CPU's")
