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
    """`profiles` and `joins` go by input."""
    plan, columns = fitted.plan(), {}
    for name, column in plan.outputs.items():
        schema, baseline = column.schema, fitted.profile.get(name)
        own = {key: found[name] for key, found in profiles.items() if name in found}
        values = _first_values(column, is_hex) if any(profile.ids for profile in own.values()) else []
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
                key: _column(profile, None if key in fitted_on else baseline, values, is_time)
                for key, profile in own.items()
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
        "joins": _joins(plan, joins),
    }


def _joins(plan: Plan, counts: Mapping[str, JoinCounts]) -> list[Document]:
    found = []
    for node, application in plan.applications.items():
        for item in application.monitors:
            inputs = {name: _matches(own[item.key]) for name, own in counts.items() if item.key in own}
            found.append({"on": list(item.key.columns), "how": node.op.how, "inputs": inputs})
    return found


def _matches(totals: Totals) -> Document:
    return {
        "rows": totals["rows"],
        "rows_matched": totals["matched"],
        "match_rate": match_rate(totals),
        "rows_added": totals["added"],
    }


def _share(part: int, whole: int) -> float | None:
    return part / whole if whole else None


def _column(own: Profile, baseline: Profile | None, values: Sequence[str], is_time: bool) -> Document:
    """Times move on by nature, so they have no drift."""
    top = list(zip(values, own.ids[1:], strict=False) if own.ids else sorted((own.words or {}).items()))
    top.sort(key=lambda pair: -pair[1])
    shares = own.null_share, baseline.null_share if baseline else None
    return {
        "rows": own.rows,
        "nulls": own.nulls,
        "null_share": shares[0],
        "null_increase": None if shares[0] is None or shares[1] is None else shares[0] - shares[1],
        "unknown_share": _share(own.ids[0] + own.new_ids, sum(own.ids)) if own.ids else None,
        "psi": psi(baseline, own) if baseline and not is_time else None,
        "values": sum(own.ids or (own.words or {}).values()) or None,
        "top_values": [{"value": value, "count": count} for value, count in top[:TOP_VALUES] if count] or None,
        "histogram": _histogram(own.numbers),
        "written_histogram": _histogram(own.written),
    }


def _histogram(found: Histogram | None) -> Document | None:
    if found is None or not len(found.bins):
        return None
    low, high = found.edges()
    return {"low": low, "high": high, "counts": found.counts.tolist()}


def _first_values(column: Bound, is_hex: Collection[str]) -> list[str]:
    if column.decoder is None:
        return []
    in_hex = column.sources <= set(is_hex) or {kind.dtype for kind in reads([column.expression]).values()} == {HEX}
    members = [values.to_pylist() for values in column.decoder.first_values(TOP_IDS)]
    shown = (
        [f"{v:08x}" if in_hex and isinstance(v, int) else str(v) for v in row] for row in zip(*members, strict=True)
    )
    return [", ".join(row)[:WORD_LENGTH] for row in shown]
