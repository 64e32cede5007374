"""The types that a fitted workflow takes beyond those that its fit happened to see."""

from dataclasses import dataclass

from gpu_etl.core.dtypes import FLOATS, INTEGERS, common_type, is_supported
from gpu_etl.core.schema import ColumnSchema
from gpu_etl.plan.binding import Plan
from gpu_etl.plan.expressions import read_behind
from gpu_etl.sources.partition import ReadType
from gpu_etl.stats.vocabulary import Vocabulary


@dataclass(frozen=True)
class Widening:
    """Which input columns may be wider than in the fit. A value that the fitted type holds gives what it always did."""

    to_int64: frozenset[str]  # narrower integers
    to_float64: frozenset[str]  # integers that are only ever amounts, and reach no output as integers
    to_any: frozenset[str]  # columns that a vocabulary found nothing but nulls in

    @classmethod
    def of(cls, plan: Plan) -> "Widening":
        applications = plan.applications.values()
        exact = {name for application in applications for name in application.exact_inputs}
        whole = {name for application in applications for name in application.whole_inputs}
        whole |= {name for output in plan.outputs.values() for name in output.whole_sources}
        integers = {c.name: c.dtype for c in plan.input_schema if c.dtype in INTEGERS and c.name not in exact}
        narrow = {name for name, dtype in integers.items() if dtype not in ("int64", "uint64")}
        return cls(frozenset(narrow), frozenset(integers.keys() - whole), frozenset(_always_null(plan) - exact))

    def read_type(self, fitted: ColumnSchema, given: ReadType) -> ReadType:
        """Choose how to read a column, from the type that it was fitted with and the one that it has now."""
        if fitted.name in self.to_any and is_supported(given.dtype):
            return given
        if fitted.name in self.to_float64 and given.origin == "guessed" and given.dtype == "int64":
            return given  # it stays a guess, so that a fraction further on widens it
        if fitted.name in self.to_float64 and given.dtype in FLOATS:
            return ReadType("float64", "fitted")
        # Text may well be spelt so that a guess takes it for something else, as with 007.
        may_be_larger = given.origin == "guessed" or common_type(fitted.dtype, given.dtype) != fitted.dtype
        return ReadType("int64" if fitted.name in self.to_int64 and may_be_larger else fitted.dtype, "fitted")

    def widest(self, fitted: ColumnSchema) -> str:
        """Give the type that holds every value that the column may have."""
        widest = (self.to_any, "string"), (self.to_float64, "float64"), (self.to_int64, "int64")
        return next((dtype for names, dtype in widest if fitted.name in names), fitted.dtype)


def _always_null(plan: Plan) -> set[str]:
    """Name the input columns in which a vocabulary's fit found nothing but nulls."""
    names: set[str] = set()
    for key, item in plan.aggregations.items():
        result = plan.results.get(key)
        is_counted = isinstance(item.statistic, Vocabulary) and not (item.statistic.supplied or item.stages)
        if is_counted and result and not result.totals["values"]:
            names |= {read.name for read in map(read_behind, item.inputs) if read}
    return names & plan.inputs.keys()
