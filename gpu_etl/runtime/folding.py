"""Telling the rows that a target encoding was fitted on from others, and giving each its fold."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

from gpu_etl.engines.base import Engine
from gpu_etl.engines.host.keyed_sums import folds_of
from gpu_etl.errors import DataError
from gpu_etl.findings import Findings
from gpu_etl.io.partition import Batch, Partition, ReadType
from gpu_etl.ops.row_work import Folding
from gpu_etl.plan.expressions import Evaluator, reads
from gpu_etl.plan.stages import Gathering, Product, Stage
from gpu_etl.runtime import passes
from gpu_etl.runtime.gather import gather
from gpu_etl.runtime.passes import View
from gpu_etl.runtime.reporting import reporter
from gpu_etl.runtime.runner import Runner
from gpu_etl.runtime.selected import Wrapper
from gpu_etl.stats.base import Fitted
from gpu_etl.stats.content import files_of, find_among


def folded(
    stage: Stage, wanted: Collection[str], partitions: Sequence[Partition], view: View, runner: Runner
) -> list[Partition]:
    work, products = stage.work, {name: product for name, product in stage.products.items() if name in wanted}
    assert isinstance(work, Folding)

    def results(items: Sequence[Gathering], name: str) -> list[Fitted]:
        inner = runner.within(name)
        return inner.remembered("outcome", lambda: gather(items, partitions, view, inner)).results(items, inner)

    sizes = dict.fromkeys((partition.file_index for partition in partitions), 0)
    for partition in passes.counted(partitions, runner, view.name):
        sizes[partition.file_index] += partition.rows or 0
    own_starts, total = dict(zip(sizes, accumulate(sizes.values(), initial=0), strict=False)), sum(sizes.values())
    ends = set(accumulate((file.rows for file in files_of(stage.known).values()), initial=0))
    starts, is_reordered = dict[int, int](), False
    if stage.content and any(end + rows in ends for rows in {total, *sizes.values()} - {0} for end in ends):
        starts, is_reordered = find_among(stage.known, results([stage.content], "content")[0].totals)
    if is_reordered and not work.out_of_fold:
        if sum(sizes[file] for file in starts) != total or total != max(ends):
            raise DataError(
                f"{view.name} has some of the rows that {work.label} was fitted on, in another order. So their folds "
                "are unknown, and each would see its own target. Keep their order, or set out_of_fold."
            )
        # The sums over all folds stay as they were.
        items = list({id(product.gathering): product.gathering for product in products.values()}.values())
        tables = dict(zip(map(id, items), results(list(filter(None, items)), "refit"), strict=True))
        for name, (gives, expression, item) in products.items():
            products[name] = Product(gives.refitted(tables[id(item)].table) if item else gives, expression)
    starts = own_starts if is_reordered else own_starts | starts if work.out_of_fold else starts
    rows = sum(sizes[file] for file in starts)
    how = "out of fold" if rows else "with the full statistics, since it is not the fitted data, or a file of it"
    if 0 < rows < total:
        how = f"out of fold in the {rows:,} rows that it was fitted on, and with the full statistics in the rest"
    may_leak = stage.content and rows < total  # it has targets, and a sample of the fitted rows would not be known
    (reporter().notify if may_leak else reporter().note)(f"{work.label} encodes {view.name} {how}.")
    products = {name: product._replace(gathering=None) for name, product in products.items()}
    return [_Folded.around(p, work, products, starts.get(p.file_index)) for p in partitions]


@dataclass
class _Folded(Wrapper):
    work: Folding
    products: Mapping[str, Product]
    file_start: int | None  # among the fitted rows

    def batches(self, engine: Engine, columns: Mapping[str, ReadType], findings: Findings) -> Iterator[Batch]:
        kept, start = {name: kind for name, kind in columns.items() if name not in self.products}, 0
        own = reads(product.expression for product in self.products.values())
        for frame, rows in self.inner.batches(engine, kept | own, findings):
            evaluator, folds = Evaluator(engine, frame), None
            if self.file_start is not None:
                position = self.file_start + (self.first_row or 0) + start
                folds = folds_of(self.work.seed, self.work.folds, position, rows)
            with self.locating(start):
                wanted = {name: product for name, product in self.products.items() if name in columns}
                more = {name: p.gives(engine, evaluator.column(p.expression), folds) for name, p in wanted.items()}
            yield Batch(frame | more, rows)
            start += rows
