"""What a new fit can keep of an earlier one: every statistic that would be made in the same way."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace

from gpu_etl.core.errors import WorkflowError
from gpu_etl.core.names import abbreviate
from gpu_etl.core.schema import Schema
from gpu_etl.ops.graph import Node
from gpu_etl.ops.ids import OFFSET
from gpu_etl.plan.binding import Plan
from gpu_etl.plan.columns import Given
from gpu_etl.plan.expressions import Read
from gpu_etl.plan.fitted import FittedGraph, KeptFit, record_node
from gpu_etl.plan.recipes import Recipes
from gpu_etl.plan.stages import Aggregation, StatisticKey
from gpu_etl.plan.trials import Types
from gpu_etl.stats.base import Fitted
from gpu_etl.stats.content import Content
from gpu_etl.stats.profile import Profile
from gpu_etl.stats.table import Table


@dataclass(frozen=True)
class Kept:
    """What a fit starts with, under the new graph's keys."""

    results: Mapping[StatisticKey, Fitted] = field(default_factory=dict)
    fits: tuple[KeptFit, ...] = ()
    dtypes: Mapping[str, str] = field(default_factory=dict)  # of the inputs that are read as the earlier fit read them
    unchanged: frozenset[str] = frozenset()  # the outputs that are as they were
    profile: Mapping[str, Profile] = field(default_factory=dict)  # of those


NOTHING_KEPT = Kept()


def find_kept(earlier: FittedGraph, graph: Node, given: Given, types: Types) -> Kept:
    """Compare a graph, which is about to be fitted on these columns, with an earlier fit."""
    fresh = Plan(graph, given, {}, types)
    before = earlier.plan()
    fitted_dtypes = {
        column.name: column.dtype
        for column in earlier.schema()
        if column.name in fresh.inputs and _origin(fresh, column.name) != "declared"
    }
    # A column's guessed or stored type may differ from one day to the next, and that must not cost it its ids.
    candidates = {_outline(item) for item in before.needed()}
    assumed = _sources(item for item in fresh.needed() if _outline(item) in candidates) & fitted_dtypes.keys()
    schema = Schema(
        replace(column, dtype=fitted_dtypes[column.name]) if column.name in assumed else column
        for column in fresh.input_schema
    )
    draft = FittedGraph(graph, schema, types={number: dict(trials) for number, trials in types.items()})
    plan, earlier_keys = _match_statistics(earlier, before, draft)

    kept_sources = _sources(plan.aggregations[key] for key in earlier_keys)
    to_fit = _sources(item for items in plan.passes() for item in items)
    dtypes = {}
    for name, dtype in fitted_dtypes.items():
        # A guess that the earlier fit has borne out takes no pass to check it again.
        is_borne_out = name not in to_fit and fresh.input_schema[name].dtype == dtype
        if name in kept_sources or is_borne_out:
            dtypes[name] = dtype
    unchanged = _unchanged_outputs(earlier, before, plan)
    profile = {name: own for name, own in earlier.profile.items() if name in unchanged}
    results, fits = _carry_over(earlier, earlier_keys)
    return Kept(results, fits, dtypes, unchanged, profile)


def _origin(plan: Plan, name: str) -> str:
    """Say where an input's type comes from. An earlier workflow's output counts as declared."""
    expression = plan.inputs[name].expression
    return expression.type.origin if isinstance(expression, Read) else "declared"


def _outline(item: Aggregation) -> tuple[str, str, frozenset[str]]:
    return item.operator, item.key.kind, item.sources


def _sources(items: Iterable[Aggregation]) -> frozenset[str]:
    return frozenset().union(*(item.sources for item in items))


def _tables(fitted: FittedGraph) -> set[Table]:
    return {result.table for result in fitted.results.values() if result.table}


def _match_statistics(
    earlier: FittedGraph, before: Plan, draft: FittedGraph
) -> tuple[Plan, dict[StatisticKey, StatisticKey]]:
    """Give the draft's plan with all that it can keep, and the earlier key of each such statistic.

    A statistic's recipe holds the results of those before it, so the graph is bound again until no more match.
    """
    tables = _tables(earlier)
    recipes = Recipes(before, tables)
    by_recipe = {recipes.of_statistic(item): item.key for item in before.needed() if item.key in earlier.results}
    earlier_keys: dict[StatisticKey, StatisticKey] = {}
    while True:
        plan = replace(draft, results={key: earlier.results[old] for key, old in earlier_keys.items()}).plan()
        recipes = Recipes(plan, tables)
        ready = [item for item in plan.needed() if item.key not in earlier_keys and item.needs <= plan.results.keys()]
        found = {item.key: by_recipe.get(recipes.of_statistic(item)) for item in ready}
        # A target encoding tells its fitted rows from others by one digest, so its sums must all be of those rows.
        digesting = {item.key.node for item in plan.needed() if isinstance(item.statistic, Content)}
        for node in digesting:
            olds = [found.get(item.key) for item in plan.needed() if item.key.node == node]
            if None in olds or len({old.node for old in olds if old}) > 1:
                found = {key: old for key, old in found.items() if key.node != node}
        matched = {key: old for key, old in found.items() if old}
        if not matched:
            return plan, earlier_keys
        earlier_keys |= matched


def _unchanged_outputs(earlier: FittedGraph, before: Plan, plan: Plan) -> frozenset[str]:
    tables = _tables(earlier)
    old, new = Recipes(before, tables), Recipes(plan, tables)
    complete = [name for name, column in plan.outputs.items() if name in before.outputs and not column.is_pending]
    return frozenset(
        name for name in complete if old.of_output(before.outputs[name]) == new.of_output(plan.outputs[name])
    )


def _carry_over(
    earlier: FittedGraph, earlier_keys: Mapping[StatisticKey, StatisticKey]
) -> tuple[dict[StatisticKey, Fitted], tuple[KeptFit, ...]]:
    """Give the kept results, with the digests of the data that each has absorbed, and the fits that they come from."""
    results = {}
    by_record: dict[int, set[StatisticKey]] = {}
    for key, old in earlier_keys.items():
        results[key] = earlier.results[old]
        if old.remainder in earlier.results:
            results[key.remainder] = earlier.results[old.remainder]
        by_record.setdefault(earlier.record_of(old), set()).add(key)
    fits = []
    for number, (node, keys) in enumerate(by_record.items()):
        fits.append(KeptFit(earlier.schema_of_record(node), frozenset(keys)))
        digests = {key: result for key, result in earlier.results.items() if key.node == node}
        results |= {key._replace(node=record_node(number)): result for key, result in digests.items()}
    return results, tuple(fits)


def summary(plan: Plan, kept: Collection[StatisticKey]) -> list[str]:
    """Say which statistics are kept and which are fitted, in a sentence for each."""
    to_fit = [item for items in plan.passes() for item in items]
    keeping = [item for item in plan.needed() if item.key in kept]
    return [f"Kept from the earlier fit: {_name_statistics(keeping)}.", f"Fitted afresh: {_name_statistics(to_fit)}."]


def _name_statistics(items: Iterable[Aggregation]) -> str:
    columns: dict[str, dict[str, None]] = {}
    for item in items:
        if not isinstance(item.statistic, Content):
            columns.setdefault(item.operator, {})[" + ".join(item.key.columns)] = None
    return "; ".join(f"{operator} of {abbreviate(names, 100)}" for operator, names in columns.items()) or "nothing"


def refuse_moved_ids(earlier: FittedGraph, fitted: FittedGraph) -> None:
    """Stop if a kept vocabulary's ids have moved all the same, since they come after a table of another size now."""
    before = earlier.plan().outputs
    for name, column in fitted.plan().outputs.items():
        old = before.get(name)
        if not (old and old.decoder and column.decoder and old.decoder.table is column.decoder.table):
            continue
        was, now = (own.schema.properties.get(OFFSET) for own in (old, column))
        if was is not None and now is not None and was != now:
            raise WorkflowError(
                f"The ids of {name} would all move by {now - was:+,}, though its vocabulary is kept: they are numbered "
                "after the tables before it, whose sizes have changed.\nPut new and changed columns last, or fit "
                "without `reuse`."
            )
