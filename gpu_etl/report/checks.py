"""The `checks:` of a workflow file, which hold a report's figures to limits."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import Field

from gpu_etl.core.names import abbreviate
from gpu_etl.core.validation import Count, Names, Options, Share, one_of

_FIGURES = {"max_unknown_share": "unknown_share", "max_null_increase": "null_increase", "max_psi": "psi"}
_WORDS = {
    "max_unknown_share": "{value:.2%} of {column} in {input} are unknown, and {check} allows {limit:.2%}.",
    "max_null_increase": "Nulls of {column} in {input} are up by {value:.2%}, and {check} allows {limit:.2%}.",
    "max_psi": "{column} in {input} has drifted, with a PSI of {value:.3g}, and {check} is {limit:g}.",
    "min_rows": "{input} has {value:,} rows, and {check} is {limit:,}.",
    "min_match_rate": "The join on {column} matches {value:.2%} of {input}, and {check} is {limit:.2%}.",
}


@dataclass(frozen=True)
class Checks(Options):
    max_unknown_share: Share | None = None
    max_null_increase: Share | None = None
    max_psi: Annotated[float, Field(ge=0, allow_inf_nan=False)] | None = None
    min_rows: Count | None = None
    min_match_rate: Share | None = None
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
                is_passed = value >= limit if check.startswith("min_") else value <= limit + 1e-12
                result = {"check": check, "input": name, "column": column, "value": value, "limit": limit}
                found.append(result | {"passed": is_passed})
        return sorted(found, key=lambda result: result["passed"])

    def _measured(self, report: Mapping[str, Any]) -> Iterator[tuple[str, str, str | None, float | None]]:
        for name, given in report["inputs"].items():
            yield "min_rows", name, None, given["rows"]
        for join in report.get("joins", ()):
            for name, own in join["inputs"].items():
                yield "min_match_rate", name, ", ".join(join["on"]), own["match_rate"]
        for column, about in report["columns"].items():
            for name, own in about["inputs"].items() if column not in self.ignore else ():
                yield from ((check, name, column, own[figure]) for check, figure in _FIGURES.items())

    def unchecked(self, report: Mapping[str, Any]) -> list[str]:
        """Warnings of what the limits could not be held against."""
        warnings, others = [], [name for name, own in report["inputs"].items() if own["rows"] and not own["fitted"]]
        if self != Checks() and self.min_rows is None:
            empty = [name for name, own in report["inputs"].items() if not own["rows"]]
            warnings += [f"{name} has no rows to check. Set min_rows to make that a failure." for name in empty]
        if self.needs_baseline and all(own["fitted"] for own in report["inputs"].values()):
            warnings.append("Drift is not checked: it takes an input that the workflow was not fitted on.")
        if self.max_unknown_share is not None and not any(own["table_size"] for own in report["columns"].values()):
            warnings.append("max_unknown_share is not checked: it takes a Categorify.")
        for check in (check for check in ("max_null_increase", "max_psi") if getattr(self, check) is not None):
            if unmeasured := [
                name
                for name, own in report["columns"].items()
                if name not in self.ignore and not (own["is_time"] and check == "max_psi")
                if any(own["inputs"][key][_FIGURES[check]] is None for key in others if key in own["inputs"])
            ]:
                warnings.append(
                    f"{check} could not be measured for {abbreviate(unmeasured)}: it takes values, a profile from the "
                    "fit, and for plain text at most 256 different ones. List such columns under `ignore`."
                )
        return warnings


def failures(report: Mapping[str, Any]) -> list[str]:
    return [_WORDS[result["check"]].format(**result) for result in report["checks"] if not result["passed"]]
