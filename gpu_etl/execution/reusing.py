"""A fit that keeps what it can of an earlier one: what it tells the user, and its checks for leaks and moved ids."""

from collections.abc import Collection, Iterable

from gpu_etl.core.errors import WorkflowError
from gpu_etl.core.names import abbreviate
from gpu_etl.core.reporting import reporter, warn
from gpu_etl.execution.absorbed import only_files
from gpu_etl.execution.executor import with_restarts
from gpu_etl.execution.fit import plan_fit
from gpu_etl.execution.runner import Runner
from gpu_etl.execution.update import BEYOND_VOCABULARIES, digest_rows, plan_digests, record_key
from gpu_etl.ops.graph import Node
from gpu_etl.ops.ids import OFFSET
from gpu_etl.plan.fitted import FittedGraph
from gpu_etl.plan.recipes import Recipe, Recipes
from gpu_etl.plan.reuse import Kept, find_kept, fitted_tables, folding_nodes
from gpu_etl.plan.stages import Aggregation
from gpu_etl.plan.trials import Types
from gpu_etl.plan.view import View
from gpu_etl.stats.content import Content, files_of, find_among
from gpu_etl.stats.row_sample import Comparison, sample_of
from gpu_etl.stats.table import Table


def plan_reuse(earlier: FittedGraph, graph: Node, view: View, barred: Collection[int] = ()) -> Kept:
    """Find what a fit of this graph keeps of an earlier one, and log that and what it fits."""
    view.expect(graph)
    kept = find_kept(earlier, graph, view.given(), barred)
    plan = plan_fit(graph, view, {}, Types(), kept)
    keeping = [item for item in plan.needed() if item.key in kept.results]
    reporter().notify(f"Kept from the earlier fit: {_name_statistics(keeping)}.")
    reporter().notify(f"Fitted afresh: {_name_statistics(item for items in plan.passes() for item in items)}.")
    return kept


def _name_statistics(items: Iterable[Aggregation]) -> str:
    columns: dict[str, dict[str, None]] = {}
    for item in items:
        if not isinstance(item.statistic, Content):
            columns.setdefault(item.operator, {})[" + ".join(item.key.columns)] = None
    return "; ".join(f"{operator} of {abbreviate(names, 100)}" for operator, names in columns.items()) or "nothing"


def without_leaks(kept: Kept, earlier: FittedGraph, graph: Node, view: View, runner: Runner) -> Kept:
    """Give up any kept target encoding whose fitted rows may lie among new ones, where they would see their targets.

    It takes a pass if a target encoding is kept.
    """
    folding = folding_nodes(earlier.plan())
    records = {key.node: earlier.record_of(key) for key in kept.earlier_keys.values() if key.node in folding}
    unsafe = {record for record in set(records.values()) if _may_hide_fitted_rows(kept, earlier, record, view, runner)}
    if not unsafe:
        return kept
    reporter().notify("TargetEncoding is not kept after all: the data may have its fitted rows among new ones.")
    return plan_reuse(earlier, graph, view, [node for node, record in records.items() if record in unsafe])


def _may_hide_fitted_rows(kept: Kept, earlier: FittedGraph, record: int, view: View, runner: Runner) -> bool:
    """Tell whether any file is neither one that a record knows, nor shown by a sample to have none of its rows."""
    key = record_key(earlier, record)
    if key is None:
        return True
    known = earlier.results.get(key._replace(kind=BEYOND_VOCABULARIES), earlier.results[key]).totals

    def compare(view: View, runner: Runner) -> bool:
        digests = plan_digests(earlier.schema_of_record(record), key.columns, view.given(), kept.dtypes)
        if digests is None or digests.key.columns != key.columns:
            return True
        found = digest_rows(digests, view, runner.within("all"))
        known_files = find_among(known, found)[0]
        others = {number: digest for number, digest in files_of(found).items() if number not in known_files}
        if not others:
            return False
        if known_files:
            found = digest_rows(digests, only_files(view, others), runner.within("others"))
        samples = Comparison.of(sample_of(known), sample_of(found))
        return samples is None or not samples.absorbed or not samples.absorbed.isdisjoint(samples.given)

    return with_restarts(view, runner.within("fitted rows", record), compare)


def check_kept_ids(earlier: FittedGraph, fitted: FittedGraph) -> None:
    """Stop if a kept vocabulary's ids have moved all the same, since they come after a table of another size now.

    If they have moved because the user has added or removed the offsets, that gets a warning.
    """
    tables = fitted_tables(earlier)
    before = _offsets_by_vocabulary(earlier, tables)
    renumbered = []
    for vocabulary, columns in _offsets_by_vocabulary(fitted, tables).items():
        old_offsets = set(before.get(vocabulary, {}).values())
        if not old_offsets or {offset or 0 for offset in old_offsets} <= {offset or 0 for offset in columns.values()}:
            continue
        for name, offset in columns.items():
            if offset in old_offsets:
                continue
            if offset is None or None in old_offsets:
                renumbered.append(name)
                continue
            raise WorkflowError(
                f"The ids of {name} would all move, though its vocabulary is kept: they are numbered after the tables "
                "before it, whose sizes have changed.\nPut new and changed columns last, or fit without `reuse`."
            )
    if renumbered:
        warn(f"The ids of {abbreviate(renumbered)} move, since only one of the two workflows adds offsets to them.")


def _offsets_by_vocabulary(fitted: FittedGraph, tables: set[Table]) -> dict[Recipe, dict[str, int | None]]:
    """Give the output columns that have each vocabulary's ids, with any offset that is added to them."""
    plan = fitted.plan()
    recipes = Recipes(plan, tables)
    found: dict[Recipe, dict[str, int | None]] = {}
    fresh = fitted_tables(fitted) - tables
    for name, column in plan.outputs.items():
        if column.decoder and column.decoder.table not in fresh:
            found.setdefault(recipes.of_table(column.decoder.table), {})[name] = column.schema.properties.get(OFFSET)
    return found
