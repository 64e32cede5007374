"""The `checks:` of a workflow file, which hold a report's figures to limits."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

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


class _Measurement(NamedTuple):
    """One figure of a report, with the check that may limit it."""

    check: str
    input: str
    column: str | None
    value: float | None


@dataclass(frozen=True)
class Checks(Options):
    """The limits that a job's data has to keep. None stands for no limit."""

    max_unknown_share: Share | None = None
    max_null_increase: Share | None = None
    max_psi: Annotated[float, Field(ge=0, allow_inf_nan=False)] | None = None
    min_rows: Count | None = None
    min_match_rate: Share | None = None
    ignore: Names = ()
    on_fail: Annotated[str, one_of("fail", "warn")] = "fail"

    @property
    def needs_baseline(self) -> bool:
        """Whether any limit is on drift, which is measured against the profile of the fitted data."""
        return self.max_null_increase is not None or self.max_psi is not None

    def results(self, report: Mapping[str, Any]) -> list[dict[str, Any]]:
        """Compare each figure that has a limit with it. Failures come first."""
        results = []
        for measured in self._measure(report):
            limit = getattr(self, measured.check)
            if limit is None or measured.value is None:
                continue
            is_minimum = measured.check.startswith("min_")
            is_passed = measured.value >= limit if is_minimum else measured.value <= limit + 1e-12
            results.append({**measured._asdict(), "limit": limit, "passed": is_passed})
        return sorted(results, key=lambda result: result["passed"])

    def _measure(self, report: Mapping[str, Any]) -> Iterator[_Measurement]:
        """List every figure of a report that a check could limit."""
        for name, figures in report["inputs"].items():
            yield _Measurement("min_rows", name, None, figures["rows"])
        for join in report.get("joins", ()):
            for name, figures in join["inputs"].items():
                yield _Measurement("min_match_rate", name, ", ".join(join["on"]), figures["match_rate"])
        for column, about in report["columns"].items():
            if column in self.ignore:
                continue
            for name, figures in about["inputs"].items():
                for check, figure in _FIGURES.items():
                    yield _Measurement(check, name, column, figures[figure])

    def unchecked(self, report: Mapping[str, Any]) -> list[str]:
        """Word a warning for each limit that had nothing to be held against."""
        inputs = report["inputs"]
        warnings = []
        if self != Checks() and self.min_rows is None:
            empty = [name for name, figures in inputs.items() if not figures["rows"]]
            warnings += [f"{name} has no rows to check. Set min_rows to make that a failure." for name in empty]
        if self.needs_baseline and all(figures["fitted"] for figures in inputs.values()):
            warnings.append("Drift is not checked: it takes an input that the workflow was not fitted on.")
        has_ids = any(column["table_size"] for column in report["columns"].values())
        if self.max_unknown_share is not None and not has_ids:
            warnings.append("max_unknown_share is not checked: it takes a Categorify.")
        for check in ("max_null_increase", "max_psi"):
            if getattr(self, check) is None:
                continue
            if unmeasured := self._find_unmeasured(report, check):
                warnings.append(
                    f"{check} could not be measured for {abbreviate(unmeasured)}: it takes values, a profile from the "
                    "fit, and for plain text at most 256 different ones. List such columns under `ignore`."
                )
        return warnings

    def _find_unmeasured(self, report: Mapping[str, Any], check: str) -> list[str]:
        """Name the columns that lack a check's figure in some input that has rows and was not fitted."""
        compared = [name for name, figures in report["inputs"].items() if figures["rows"] and not figures["fitted"]]
        unmeasured = []
        for name, column in report["columns"].items():
            if name in self.ignore or (column["is_time"] and check == "max_psi"):
                continue
            values = [figures[_FIGURES[check]] for key, figures in column["inputs"].items() if key in compared]
            if None in values:
                unmeasured.append(name)
        return unmeasured


def failures(report: Mapping[str, Any]) -> list[str]:
    """Word each failed check of a report."""
    return [_WORDS[result["check"]].format(**result) for result in report["checks"] if not result["passed"]]
