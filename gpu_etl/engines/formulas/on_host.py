"""The parts of an expression that the host computes for either engine: work on text, and changes of a time's type."""

import ast
from collections.abc import Sequence
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc

from gpu_etl.engines.host import OnHost
from gpu_etl.engines.host.text_order import TextOrder, is_iso_time
from gpu_etl.engines.times import PER_SECOND, from_clock

_TEXT = "expressions on text"

TEXT_FUNCTIONS = {"lower": OnHost(_TEXT, pc.utf8_lower), "upper": OnHost(_TEXT, pc.utf8_upper)}
TEXT_TESTS = {"startswith": pc.starts_with, "endswith": pc.ends_with, "contains": pc.match_substring}

concatenate_text = OnHost(_TEXT, lambda left, right: pc.binary_join_element_wise(left, right, ""))
count_characters = OnHost(_TEXT, lambda text: pc.utf8_length(text).cast(pa.int64()))
is_text_below = OnHost(_TEXT, pc.less)


def text_test(name: str, word: str) -> OnHost:
    """Give the computation that looks for a word in each string, in the way that one of TEXT_TESTS does."""
    return OnHost(_TEXT, partial(TEXT_TESTS[name], pattern=word))


def text_orders(nodes: Sequence[ast.expr]) -> list[OnHost]:
    """Give, for each of some texts that are compared with each other, the computation of what stands for it."""
    constants = [node.value for node in nodes if isinstance(node, ast.Constant)]
    are_times = any(isinstance(value, str) and is_iso_time(value) for value in constants)
    return [OnHost(_TEXT, TextOrder(ast.unparse(node), is_of_times=are_times)) for node in nodes]


def common_time_type(kinds: Sequence[pa.DataType]) -> pa.DataType | None:
    """Give the type with the finest unit of these times, or None if only some of the timestamps have a zone."""
    timestamps = [kind for kind in kinds if pa.types.is_timestamp(kind)]
    if len({kind.tz is None for kind in timestamps}) > 1:
        return None
    finest_unit = max((kind.unit for kind in timestamps), key=PER_SECOND.__getitem__)
    return pa.timestamp(finest_unit, timestamps[0].tz)


def time_conversion(kind: pa.DataType) -> OnHost:
    """Give the computation that brings times to this type. In a zone, a date stands for its midnight there."""

    def convert(times: pa.Array) -> pa.Array:
        if kind.tz and pa.types.is_date(times.type):
            times = from_clock(times.cast(pa.timestamp("s")), kind.tz)
        return times.cast(kind)

    return OnHost("expressions on times of several types", convert)
