"""The `checks:` of a workflow file, which hold a report's figures to limits."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import Field

from gpu_etl.names import abbreviate
from gpu_etl.validation import Count, Names, Options, Share, one_of

_FIGURES = {"max_unknown_share": "unknown_share", "max_null_increase": "null_increase", "max_psi": "psi"}
_WORDS = {
    "max_unknown_share": "{value:.2%} of the values of {column} in {input} are unknown to the workflow",
    "max_null_increase": "The share of nulls of {column} in {input} is {value:.2%} above the fitted data's",
    "max_psi": "{column} in {input} has drifted from the fitted data, with a PSI of {value:.3g}",
    "min_rows": "{input} has {value:,} rows",
}


@dataclass(frozen=True)
class Checks(Options):
    max_unknown_share: Share | None = None
    max_null_increase: Share | None = None
    max_psi: Annotated[float, Field(ge=0, allow_inf_nan=False)] | None = None
    min_rows: Count | None = None
    ignore: Names = ()
    on_fail: Annotated[str, one_of("fail", "warn")] = "fail"

    @property
    def needs_baseline(self) -> bool:
        return self.max_null_increase is not None or self.max_psi is not None

    def results(self, report: Mapping[str, Any]) -> list[dict[str, Any]]:
        """One for each figure that has a limit, with the failures first."""
        found = []
        for check, name, column, value in self._measured(report):
            limit = getattr(self, check)
            if limit is not None and value is not None:
                is_passed = value >= limit if check == "min_rows" else value <= limit + 1e-12
                result = {"check": check, "input": name, "column": column, "value": value, "limit": limit}
                found.append(result | {"passed": is_passed})
        return sorted(found, key=lambda result: result["passed"])

    def _measured(self, report: Mapping[str, Any]) -> Iterator[tuple[str, str, str | None, float | None]]:
        for name, given in report["inputs"].items():
            yield "min_rows", name, None, given["rows"]
        for column, about in report["columns"].items():
            for name, own in about["inputs"].items() if column not in self.ignore else ():
                yield from ((check, name, column, own[figure]) for check, figure in _FIGURES.items())

    def unchecked(self, report: Mapping[str, Any]) -> list[str]:
        """Warnings of the limits that met no figure."""
        met = {result["check"] for result in self.results(report)}
        idle = [check for check in _FIGURES if getattr(self, check) is not None and check not in met]
        why = "Drift takes an input that the workflow was not fitted on, and unknown values take a Categorify."
        return [f"Nothing was measured for the check {abbreviate(idle)}. {why}"] if idle else []


def failures(report: Mapping[str, Any]) -> list[str]:
    return [
        f"{_WORDS[result['check']].format(**result)}, and {result['check']} is {result['limit']:,g}."
        if result["check"] != "min_rows"
        else f"{_WORDS['min_rows'].format(**result)}, and min_rows is {result['limit']:,}."
        for result in report["checks"]
        if not result["passed"]
    ]
