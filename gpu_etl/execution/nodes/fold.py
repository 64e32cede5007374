"""Giving each row that a target encoding was fitted on its fold, so that no row sees its own target."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import pyarrow as pa

from gpu_etl.core.diagnostics import Diagnostics
from gpu_etl.core.errors import DataError
from gpu_etl.core.names import internal_name
from gpu_etl.core.reporting import reporter
from gpu_etl.engines.base import Column, Engine
from gpu_etl.engines.keyed.sums import folds_of
from gpu_etl.execution import passes
from gpu_etl.execution.context import Execution
from gpu_etl.execution.nodes import fitted_rows, lineage
from gpu_etl.execution.nodes.columns import WithColumns
from gpu_etl.execution.nodes.join import with_joins
from gpu_etl.execution.nodes.lineage import Offsets
from gpu_etl.execution.nodes.wrapper import Wrapper
from gpu_etl.ops.row_work import Folding
from gpu_etl.plan import physical
from gpu_etl.plan.expressions import Call, Read
from gpu_etl.plan.projection import Projection
from gpu_etl.plan.stages import Product, Stage
from gpu_etl.sources.frame_source import FrameSource
from gpu_etl.sources.partition import Batch, Partition, ReadType

REQUEST_ROWS = 1000  # a frame with fewer, and no targets, is being scored
_FOLDS = Read(internal_name("folds"), ReadType("int64", "stored"))  # null in a row that was not fitted


@dataclass(frozen=True)
class _Position:
    """Where a partition's rows lie among the fitted rows: from `start` on, in a run or at the `offsets` given."""

    start: int
    offsets: Offsets | None = None


def run_fold(node: physical.Fold, partitions: Sequence[Partition], execution: Execution) -> list[Partition]:
    """Add the stage's encodings to the partitions: out of fold for fitted rows, and in full for any others."""
    products = {name: product for name, product in node.stage.products.items() if name in node.schema}
    passes.counted(partitions, execution.runner, execution.view.name)
    return _Folder(node.stage, products, partitions, execution).run()


class _Folder:
    """Decides on the folds of one dataset."""

    def __init__(
        self, stage: Stage, products: Mapping[str, Product], partitions: Sequence[Partition], execution: Execution
    ) -> None:
        assert isinstance(stage.work, Folding)
        self._stage = stage
        self._work = stage.work
        self._products = products
        self._partitions = partitions
        self._execution = execution
        self._view = execution.view
        self._runner = execution.runner
        self._sizes = fitted_rows.rows_by_file(partitions)
        self._rows = sum(self._sizes.values())

    def run(self) -> list[Partition]:
        """Find which rows were fitted, and encode them out of fold. It refuses fitted rows whose folds are unknown."""
        stage = self._stage
        is_forced = self._work.out_of_fold
        recognised = fitted_rows.recognise(stage, self._partitions, self._view, self._runner)
        if recognised.is_reordered:
            known_rows = sum(self._sizes[file] for file in recognised.starts)
            if not (is_forced or known_rows == self._rows == fitted_rows.count_fitted_rows(stage)):
                raise self._refusal("has some of the rows that it was fitted on, in another order")
            return self._refitted()
        positions = self._in_runs(recognised.starts)
        if self._unplaced(positions):
            positions |= self._traced()
        unplaced = self._unplaced(positions)
        if self._may_be_trained_on(unplaced):
            found = fitted_rows.compare_keys(
                stage, self._products.values(), unplaced, self._view, self._runner.within("keys")
            )
            if found.overlaps and not self._is_held_out():
                if is_forced and stage.content:
                    return self._refitted()
                if not (is_forced and found.has_fitted_folds):
                    raise self._refusal("seems, by the counts of its keys, to have rows that it was fitted on")
        if is_forced:
            positions = self._in_own_order() | positions
        return self._encoded(self._products, positions)

    def _in_runs(self, starts: Mapping[int, int]) -> dict[int, _Position]:
        """Give positions, by the number of the partition, from where each file starts."""
        return {
            number: _Position(starts[partition.file_index] + (partition.first_row or 0))
            for number, partition in enumerate(self._partitions)
            if partition.file_index in starts
        }

    def _in_own_order(self) -> dict[int, _Position]:
        return self._in_runs(dict(zip(self._sizes, accumulate(self._sizes.values(), initial=0), strict=False)))

    def _unplaced(self, positions: Mapping[int, _Position]) -> list[Partition]:
        return [
            partition for number, partition in enumerate(self._partitions) if partition.rows and number not in positions
        ]

    def _traced(self) -> dict[int, _Position]:
        """Give the positions of rows that a split or a filter took from the fitted data."""
        own = lineage.selection_at(self._stage, self._view, self._runner)
        ancestors = lineage.ancestors(own, self._stage.inherited) if own else ()
        traced = fitted_rows.trace(self._stage, ancestors, self._runner.within("ancestors"))
        if own is None or traced is None:
            return {}
        pairs = zip(self._partitions, own.offsets_among(traced.selection, traced.runner), strict=True)
        return {
            number: _Position(traced.starts[partition.file_index] + offsets.first_row, offsets)
            for number, (partition, offsets) in enumerate(pairs)
            if partition.rows and partition.file_index in traced.starts
        }

    def _is_held_out(self) -> bool:
        """Tell whether the fit was on another part of the same split, whose keys may well be much like these."""
        own = lineage.selection_at(self._stage, self._view, self._runner)
        siblings = lineage.siblings(own) if own else ()
        return fitted_rows.trace(self._stage, siblings, self._runner.within("siblings")) is not None

    def _may_be_trained_on(self, partitions: Sequence[Partition]) -> bool:
        all_fitted = fitted_rows.count_fitted_rows(self._stage)
        if not (partitions and all_fitted and self._view.for_training):
            return False
        is_small_frame = isinstance(self._view.source, FrameSource) and self._rows < min(REQUEST_ROWS, all_fitted / 2)
        return self._stage.content is not None or not is_small_frame

    def _refitted(self) -> list[Partition]:
        """Encode the rows from one another, in new folds. If they are all the fitted rows, no total changes."""
        items = {
            product.aggregation.key: product.aggregation for product in self._products.values() if product.aggregation
        }
        results = fitted_rows.gather_results(
            list(items.values()), self._partitions, self._view, self._runner.within("refit")
        )
        tables = {key: result.table for key, result in zip(items, results, strict=True)}
        products = dict(self._products)
        for name, (gives, expression, item) in self._products.items():
            if item:
                products[name] = Product(gives.refitted(tables[item.key]), expression)
        return self._encoded(products, self._in_own_order())

    def _encoded(self, products: Mapping[str, Product], positions: Mapping[int, _Position]) -> list[Partition]:
        """Add the encodings to the partitions. Those with a position get their folds, and the rest none."""
        rows = sum(self._partitions[number].rows or 0 for number in positions)
        if rows == 0:
            how = "with the full statistics, as new data"
        elif rows < self._rows:
            how = f"out of fold in the {rows:,} rows that it was fitted on, and with the full statistics in the rest"
        else:
            how = "out of fold"
        reporter().note(f"{self._work.label} encodes {self._view.name} {how}.")
        numbered = [
            _WithFolds.around(partition, self._work, positions.get(number))
            for number, partition in enumerate(self._partitions)
        ]
        encodings = {name: Call(product.expression, product.gives, (_FOLDS,)) for name, product in products.items()}
        projection, joined = with_joins(Projection(encodings), numbered, self._execution)
        return [WithColumns.around(partition, projection) for partition in joined]

    def _refusal(self, finding: str) -> DataError:
        """Make the error for fitted rows whose folds are unknown. `finding` says how they showed."""
        if self._stage.content:
            for_training = (
                "set out_of_fold=True to encode these rows from one another, unless they hold copies of a row: "
                "bootstrap or oversample only after the transform"
            )
        else:
            for_training = (
                "keep the target column, or set out_of_fold=True if these are all the fitted rows in their order"
            )
        return DataError(
            f"{self._work.label} finds that {self._view.name} {finding}. Their folds are unknown, so each would see "
            f"its own target.\nTo train on them, transform the fitted data itself, or a split or a filter of it; or "
            f"{for_training}. If they are new, or only to be scored, set out_of_fold=False. "
            "That is an argument of transform(), and a key of an input in a workflow file."
        )


@dataclass
class _WithFolds(Wrapper):
    """Adds each row's fold."""

    work: Folding
    position: _Position | None  # None for rows that were not fitted

    def batches(self, engine: Engine, columns: Mapping[str, ReadType], diagnostics: Diagnostics) -> Iterator[Batch]:
        kept = {name: kind for name, kind in columns.items() if name != _FOLDS.name}
        start = 0
        if _FOLDS.name not in columns:
            yield from self.inner.batches(engine, kept, diagnostics)
            return
        offsets = self.position.offsets.read() if self.position and self.position.offsets else None
        for frame, rows in self.inner.batches(engine, kept, diagnostics):
            yield Batch(frame | {_FOLDS.name: self._folds(engine, offsets, start, rows)}, rows)
            start += rows

    def _folds(self, engine: Engine, offsets: np.ndarray | None, start: int, rows: int) -> Column:
        """Give the folds of the batch that begins at this row, or nulls if its rows were not fitted."""
        if self.position is None:
            return engine.repeat(pa.scalar(None, pa.int64()), rows)
        first_position = self.position.start

        def folds_from(row: int, count: int) -> Column:
            folds = folds_of(engine, self.work.seed, self.work.folds, first_position + row, count)
            return engine.from_words(folds, "int64")

        if offsets is None or rows == 0:
            return folds_from(start, rows)
        own = offsets[start : start + rows]
        first = int(own[0])
        return engine.take(folds_from(first, int(own[-1]) - first + 1), engine.from_arrow(pa.array(own - first)))
