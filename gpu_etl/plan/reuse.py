"""What a new fit can keep of an earlier one: every statistic that would be made in the same way."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace

from gpu_etl.core.errors import WorkflowError
from gpu_etl.core.schema import Schema
from gpu_etl.engines.base import slice_frame
from gpu_etl.ops.graph import Node, in_order
from gpu_etl.plan.binding import Plan
from gpu_etl.plan.columns import Given
from gpu_etl.plan.expressions import Read
from gpu_etl.plan.fitted import FittedGraph, KeptFit, record_node, with_fitted_types
from gpu_etl.plan.recipes import Recipe, Recipes, code_digests, users_code
from gpu_etl.plan.stages import Aggregation, StatisticKey
from gpu_etl.plan.trials import Types
from gpu_etl.stats.base import Fitted, KeyedStatistic
from gpu_etl.stats.content import Content
from gpu_etl.stats.profile import Profile
from gpu_etl.stats.table import Table, held_table

EarlierKeys = Mapping[StatisticKey, StatisticKey]  # for each kept statistic, its key in the earlier fit


@dataclass(frozen=True)
class Kept:
    """What a fit starts with, under the new graph's keys."""

    earlier_keys: EarlierKeys = field(default_factory=dict)
    results: Mapping[StatisticKey, Fitted] = field(default_factory=dict)
    fits: tuple[KeptFit, ...] = ()
    dtypes: Mapping[str, str] = field(default_factory=dict)  # of the inputs that are read as the earlier fit read them
    unchanged: frozenset[str] = frozenset()  # the outputs that are as they were
    profile: Mapping[str, Profile] = field(default_factory=dict)  # of those


NOTHING_KEPT = Kept()


def find_kept(earlier: FittedGraph, graph: Node, given: Given, barred: Collection[int] = ()) -> Kept:
    """Compare a graph, which is about to be fitted on these columns, with an earlier fit.

    Nothing is kept of the earlier graph's nodes whose numbers are `barred`.
    """
    old_plan = earlier.plan()
    tables = fitted_tables(earlier)
    old_recipes = Recipes(old_plan, tables, _edited_code(earlier))
    available = [item for item in old_plan.needed() if item.key in earlier.results and item.key.node not in barred]
    by_recipe = {old_recipes.of_statistic(item): item.key for item in available}

    fitted_dtypes = {column.name: column.dtype for column in earlier.schema() if _is_undeclared(given, column.name)}
    draft = _draft(graph, given, fitted_dtypes, available)
    plan, earlier_keys = _match_statistics(draft, earlier, by_recipe)

    recipes = Recipes(plan, tables)
    unchanged = frozenset(
        name
        for name, column in plan.outputs.items()
        if name in old_plan.outputs
        and not column.is_pending
        and recipes.of_output(column) == old_recipes.of_output(old_plan.outputs[name])
    )
    profile = {name: own for name, own in earlier.profile.items() if name in unchanged}
    records, fits = _carry_records(earlier, earlier_keys)
    results = _carry_results(earlier, plan, earlier_keys) | records
    dtypes = _dtypes_to_keep(plan, given, earlier_keys, fitted_dtypes)
    return Kept(earlier_keys, results, fits, dtypes, unchanged, profile)


def fitted_tables(fitted: FittedGraph) -> set[Table]:
    return {result.table for result in fitted.results.values() if result.table}


def _edited_code(earlier: FittedGraph) -> list[object]:
    """List the user's code that has changed since the fit: in its file, or by a value that it refers to."""
    nodes = in_order(earlier.graph)
    now = code_digests(earlier.graph)
    edited = [nodes[number] for number, digest in earlier.code.items() if now.get(number, digest) != digest]
    return [code for node in edited for code in users_code(node.op)]


def _is_undeclared(given: Given, name: str) -> bool:
    """Tell whether the data has a column of a guessed or stored type. An earlier workflow's output is declared."""
    column = given.find(name)
    return bool(column and isinstance(column.expression, Read) and column.expression.type.origin != "declared")


def _sources(items: Iterable[Aggregation]) -> frozenset[str]:
    return frozenset().union(*(item.sources for item in items))


def _draft(graph: Node, given: Given, fitted_dtypes: Mapping[str, str], old: Iterable[Aggregation]) -> FittedGraph:
    """Give the graph with the input types to compare it under.

    A guessed or stored type may differ from one day to the next, which must not cost a column its ids. So wherever
    the same kind of statistic takes the same columns as before, they are taken to have their earlier types.
    """
    types = Types()
    try:
        plan = Plan(graph, given, {}, types)
    except WorkflowError:  # one bad value may have made a column of numbers seem to be text
        types = Types()
        plan = Plan(graph, with_fitted_types(given, fitted_dtypes), {}, types)
    kinds = {(item.operator, item.sources) for item in old}
    alike = _sources(item for item in plan.needed() if (item.operator, item.sources) in kinds)
    schema = Schema(
        replace(column, dtype=fitted_dtypes.get(column.name, column.dtype)) if column.name in alike else column
        for column in plan.input_schema
    )
    return FittedGraph(graph, schema, types=types)


def _match_statistics(
    draft: FittedGraph, earlier: FittedGraph, by_recipe: Mapping[Recipe, StatisticKey]
) -> tuple[Plan, EarlierKeys]:
    """Give the draft's plan with all that it can keep, and the earlier key of each such statistic.

    A statistic's recipe holds the results of those before it, so the graph is bound again until no more match.
    """
    tables = fitted_tables(earlier)
    earlier_keys: dict[StatisticKey, StatisticKey] = {}
    while True:
        plan = replace(draft, results={key: earlier.results[old] for key, old in earlier_keys.items()}).plan()
        recipes = Recipes(plan, tables)
        ready = [item for item in plan.needed() if item.key not in earlier_keys and item.needs <= plan.results.keys()]
        found = {item.key: by_recipe.get(recipes.of_statistic(item)) for item in ready}
        matched = _without_partial_encodings(plan, {key: old for key, old in found.items() if old})
        if not matched:
            return plan, earlier_keys
        earlier_keys |= matched


def folding_nodes(plan: Plan) -> set[int]:
    """Give the nodes of the target encodings that keep a digest, by which to tell their fitted rows from others."""
    return {item.key.node for item in plan.needed() if isinstance(item.statistic, Content)}


def _without_partial_encodings(plan: Plan, matched: EarlierKeys) -> dict[StatisticKey, StatisticKey]:
    """Drop the matches of a target encoding unless they are all of one earlier one. Its digest must fit its sums."""
    partial = set()
    for node in folding_nodes(plan):
        keys = [item.key for item in plan.needed() if item.key.node == node]
        if not all(key in matched for key in keys) or len({matched[key].node for key in keys}) > 1:
            partial.add(node)
    return {key: old for key, old in matched.items() if key.node not in partial}


def _dtypes_to_keep(
    plan: Plan, given: Given, earlier_keys: EarlierKeys, fitted_dtypes: Mapping[str, str]
) -> dict[str, str]:
    """Choose the inputs to read in their earlier types: those of kept statistics, and any that need no other pass."""
    kept_sources = _sources(plan.aggregations[key] for key in earlier_keys)
    read_anyway = _sources(item for items in plan.passes() for item in items)
    dtypes = {}
    for name in fitted_dtypes.keys() & plan.inputs.keys():
        found = given.find(name)
        assert found is not None
        is_guessed_as_before = found.schema.dtype == fitted_dtypes[name]
        if name in kept_sources or (is_guessed_as_before and name not in read_anyway):
            dtypes[name] = fitted_dtypes[name]
    return dtypes


def _carry_results(earlier: FittedGraph, plan: Plan, earlier_keys: EarlierKeys) -> dict[StatisticKey, Fitted]:
    """Give the kept results, with as many of a vocabulary's rare values as the new workflow allows."""
    results = {}
    for key, old_key in earlier_keys.items():
        results[key] = earlier.results[old_key]
        statistic = plan.aggregations[key].statistic
        layout = statistic.remainder if isinstance(statistic, KeyedStatistic) else None
        remainder = earlier.results.get(old_key.remainder)
        if layout and remainder and remainder.table:
            if layout.most_rows is not None and remainder.table.rows > layout.most_rows:
                remainder = Fitted({}, held_table(slice_frame(remainder.table.whole(), 0, layout.most_rows)))
            results[key.remainder] = remainder
    return results


def _carry_records(
    earlier: FittedGraph, earlier_keys: EarlierKeys
) -> tuple[dict[StatisticKey, Fitted], tuple[KeptFit, ...]]:
    """Give the records of the data that the kept statistics have absorbed, under new nodes, and the fit of each."""
    by_record: dict[int, set[StatisticKey]] = {}
    for new_key, old_key in earlier_keys.items():
        by_record.setdefault(earlier.record_of(old_key), set()).add(new_key)
    records = {}
    fits = []
    for number, old_node in enumerate(sorted(by_record, reverse=True)):
        fits.append(KeptFit(earlier.schema_of_record(old_node), frozenset(by_record[old_node])))
        for key, digests in earlier.results.items():
            if key.node == old_node:
                records[key._replace(node=record_node(number))] = digests
    return records, tuple(fits)
