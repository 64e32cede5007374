"""`report.json`, from the profiles of a workflow's inputs. docs/report.md lists its keys."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from gpu_etl.core.dtypes import HEX, NUMBERS
from gpu_etl.core.schema import Tags, type_label
from gpu_etl.engines.histogram import Histogram
from gpu_etl.execution.match_rates import JoinCounts
from gpu_etl.plan.binding import Plan
from gpu_etl.plan.columns import Bound
from gpu_etl.plan.expressions import reads
from gpu_etl.plan.fitted import FittedGraph
from gpu_etl.plan.watching import watch_of
from gpu_etl.report.drift import psi
from gpu_etl.stats.base import Totals
from gpu_etl.stats.matches import match_rate
from gpu_etl.stats.profile import TOP_IDS, WORD_LENGTH, Profile
from gpu_etl.storage.manifest import header

FORMAT = "gpu-etl report"
FORMAT_VERSION = 1
TOP_VALUES = 10
Document = dict[str, Any]


def figures(
    fitted: FittedGraph,
    profiles: Mapping[str, Mapping[str, Profile]],
    joins: Mapping[str, JoinCounts],
    fitted_on: Collection[str],
    warnings: Sequence[str],
    phases: Sequence[Mapping[str, Any]],
    is_hex: Collection[str] = (),
) -> Document:
    """Build the report's document. `profiles` and `joins` are by input, and `is_hex` names the columns read as hex."""
    plan = fitted.plan()
    columns = {}
    for name, column in plan.outputs.items():
        schema = column.schema
        baseline = fitted.profile.get(name)
        by_input = {key: found[name] for key, found in profiles.items() if name in found}
        values = _first_values(column, is_hex) if any(profile.ids for profile in by_input.values()) else []
        dtype = watch_of(column).dtype
        is_time = Tags.TIME in schema.tags or dtype not in (*NUMBERS, "string", "")
        columns[name] = {
            "type": type_label(schema),
            "read_as": dtype or None,
            "is_time": is_time,
            "tags": sorted(schema.tags),
            "sources": sorted(column.sources),
            "table_size": schema.table_size,
            "inputs": {
                key: _describe_profile(profile, None if key in fitted_on else baseline, values, is_time)
                for key, profile in by_input.items()
            },
        }
    inputs = {
        name: {"fitted": name in fitted_on, "rows": max((profile.rows for profile in found.values()), default=0)}
        for name, found in profiles.items()
    }
    return {
        **header(FORMAT, FORMAT_VERSION),
        "warnings": list(warnings),
        "checks": [],
        "phases": list(phases),
        "inputs": inputs,
        "columns": columns,
        "steps": [],  # a job adds its own
        "joins": _describe_joins(plan, joins),
    }


def _describe_joins(plan: Plan, counts: Mapping[str, JoinCounts]) -> list[Document]:
    """Say for each join how many rows of each input it matched."""
    found = []
    for node, application in plan.applications.items():
        for item in application.monitors:
            inputs = {
                name: _describe_matches(totals[item.key]) for name, totals in counts.items() if item.key in totals
            }
            found.append({"on": list(item.key.columns), "how": node.op.how, "inputs": inputs})
    return found


def _describe_matches(totals: Totals) -> Document:
    return {
        "rows": totals["rows"],
        "rows_matched": totals["matched"],
        "match_rate": match_rate(totals),
        "rows_added": totals["added"],
    }


def _share(part: int, whole: int) -> float | None:
    return part / whole if whole else None


def _describe_profile(profile: Profile, baseline: Profile | None, values: Sequence[str], is_time: bool) -> Document:
    """Give the figures of one column in one input. `values` are those of the column's first ids."""
    words = profile.words or {}
    top = list(zip(values, profile.ids[1:], strict=False) if profile.ids else sorted(words.items()))
    top.sort(key=lambda pair: -pair[1])
    null_increase = None
    if baseline and baseline.null_share is not None and profile.null_share is not None:
        null_increase = profile.null_share - baseline.null_share
    return {
        "rows": profile.rows,
        "nulls": profile.nulls,
        "null_share": profile.null_share,
        "null_increase": null_increase,
        "unknown_share": _share(profile.ids[0] + profile.new_ids, sum(profile.ids)) if profile.ids else None,
        "psi": psi(baseline, profile) if baseline and not is_time else None,  # times move on by nature
        "values": sum(profile.ids or words.values()) or None,
        "top_values": [{"value": value, "count": count} for value, count in top[:TOP_VALUES] if count] or None,
        "histogram": _describe_histogram(profile.numbers),
        "written_histogram": _describe_histogram(profile.written),
    }


def _describe_histogram(found: Histogram | None) -> Document | None:
    if found is None or not len(found.bins):
        return None
    low, high = found.edges()
    return {"low": low, "high": high, "counts": found.counts.tolist()}


def _first_values(column: Bound, is_hex: Collection[str]) -> list[str]:
    """Spell the values behind a column's first ids, in hexadecimal if the input had them so."""
    if column.decoder is None:
        return []
    read_types = {kind.dtype for kind in reads([column.expression]).values()}
    in_hex = column.sources <= set(is_hex) or read_types == {HEX}

    def spell(value: object) -> str:
        return f"{value:08x}" if in_hex and isinstance(value, int) else str(value)

    members = [values.to_pylist() for values in column.decoder.first_values(TOP_IDS)]
    return [", ".join(map(spell, row))[:WORD_LENGTH] for row in zip(*members, strict=True)]
