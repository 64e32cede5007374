"""Computing a fitted workflow on the ONNX engine, from the model's inputs to its outputs."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import reduce
from operator import or_
from typing import NamedTuple

from gpu_etl.core.dtypes import NULL
from gpu_etl.core.errors import UnknownName, WorkflowError
from gpu_etl.core.names import abbreviate, repeated, suggest
from gpu_etl.engines.base import Column, Frame
from gpu_etl.onnx_export import arrays
from gpu_etl.onnx_export.engine import OnnxEngine
from gpu_etl.onnx_export.ports import FAULT, KEPT, Port, have_other_lengths, input_column, output_ports
from gpu_etl.onnx_export.size import require_room_for_vocabularies
from gpu_etl.onnx_export.steps import StepNotExportable
from gpu_etl.onnx_export.tensors import NotExportable, Tensor
from gpu_etl.ops.row_work import Selecting
from gpu_etl.plan.columns import Columns, Given
from gpu_etl.plan.expressions import Call, Chain, Evaluator, Expression, Read
from gpu_etl.plan.fitted import TRAINING_TAGS, FittedGraph, Overrides, placeholder
from gpu_etl.plan.projection import Projection
from gpu_etl.plan.stages import Stage


class Trace(NamedTuple):
    """A model's inputs, and its outputs, whose tensors lead back to those."""

    inputs: list[Port]
    outputs: list[Port]


class _Refusal(Exception):
    """An operator that an expression needs has no ONNX form. The message is from `_word_refusal`."""


def _word_refusal(operator: str, reason: object) -> str:
    return f"{operator} cannot be exported to ONNX, because {reason}."


def trace(fitted: FittedGraph, wanted: Sequence[str] | None, mark_filtered: bool) -> Trace:
    """Trace the wanted outputs, which by default are all but the labels and weights."""
    columns = _choose_columns(replace(fitted, overrides=Overrides(out_of_fold=False)), wanted)
    projection = Projection.of_columns(columns)
    selecting = [stage for stage in projection.stages if stage.changes_rows]
    for stage in selecting:
        _require_row_for_row(stage, mark_filtered)
    stage_inputs = [expression for stage in selecting for expression in stage.inputs.values()]
    require_room_for_vocabularies([*projection.computed, *stage_inputs])

    engine = OnnxEngine()
    frame: Frame = {}
    inputs: list[Port] = []
    for schema in fitted.schema():
        if schema.name in projection.source_reads:
            if schema.dtype == NULL:
                raise WorkflowError(f"Column {schema.name} had only nulls in the fit. Declare its type in `dtypes`.")
            frame[schema.name], ports = input_column(engine, schema)
            inputs += ports
    rows = engine.length(next(iter(frame.values())))
    is_faulty = arrays.full(rows, False, "bool") | have_other_lengths(inputs, rows)

    # Every row is computed to the end. As in a job, a fault counts only in a row that no earlier filter has dropped.
    is_kept = arrays.full(rows, True, "bool")
    for stage in selecting:
        is_faulty |= _take_faults(engine, is_kept)
        passes = arrays.tally(_chosen_rows(engine, frame, stage), rows) > 0
        is_faulty |= _take_faults(engine, is_kept)
        is_kept &= passes
    outputs = _trace_outputs(engine, frame, projection.expressions)
    is_faulty |= _take_faults(engine, is_kept)
    if mark_filtered:
        outputs.append(Port(KEPT, is_kept))
    outputs.append(Port(FAULT, is_faulty))
    if name := repeated(port.name for port in inputs + outputs):
        raise WorkflowError(f"Two of the model's inputs and outputs would be named '{name}'. Rename that column.")
    return Trace(inputs, outputs)


def _choose_columns(fitted: FittedGraph, wanted: Sequence[str] | None) -> Columns:
    """Bind the workflow as for rows that are only scored, without any input that only training has."""
    inputs = {column.name: placeholder(column) for column in fitted.schema()}
    columns = fitted.apply(Given(inputs))
    labels = [name for name, column in columns.items() if column.schema.tags & TRAINING_TAGS]
    names = [name for name in columns if name not in labels] if wanted is None else list(wanted)
    if not names:
        raise WorkflowError("There is no output to export. Labels and weights are left out unless they are chosen.")
    for name in names:
        if name not in columns:
            raise UnknownName(f"The workflow has no output '{name}'. {suggest(name, columns)}")

    for_training = set(fitted.schema().select_by_tag(TRAINING_TAGS).column_names)
    for_training.update(*(columns[name].sources for name in labels))
    for_training.difference_update(*(columns[name].sources for name in names))
    with suppress(WorkflowError):  # a filter cannot do without one of them, which then stays an input
        columns = fitted.apply(Given({name: own for name, own in inputs.items() if name not in for_training}))
    return {name: columns[name] for name in names}


def _require_row_for_row(stage: Stage, mark_filtered: bool) -> None:
    """Refuse a stage that changes the rows, unless it only drops some and the caller will take a mask for that."""
    work = stage.work
    if not isinstance(work, Selecting):
        raise WorkflowError(_word_refusal(work.label, "it makes one row of many"))
    if work.repeats_rows:
        refusal = _word_refusal(work.label, "its table repeats a key, so one row may become several")
        raise WorkflowError(f"{refusal}\nSet drop_duplicates_ext, or join on columns that tell its rows apart.")
    if not mark_filtered:
        raise WorkflowError(
            f"{work.label} drops rows, and an ONNX model gives a row for each that it gets.\nExport with "
            f"mark_filtered=True, or --mark-filtered: the output {KEPT} is then false for the rows that a job drops."
        )


def _take_faults(engine: OnnxEngine, is_kept: Tensor) -> Tensor:
    """Mark the kept rows in which the engine has found a fault since the last call."""
    faults = engine.faults
    engine.faults = []
    return is_kept & reduce(or_, faults, arrays.full(is_kept.size, False, "bool"))


def _chosen_rows(engine: OnnxEngine, frame: Frame, stage: Stage) -> Tensor:
    """Trace the ids of the rows that pass a filter or an inner join."""
    assert isinstance(stage.work, Selecting)
    evaluator = _NamingEvaluator(engine.as_engine, frame)
    try:
        inputs = {name: evaluator.column(expression) for name, expression in stage.inputs.items()}
        return engine.words(stage.work.choose(engine.as_engine, inputs)["rows"])
    except NotExportable as reason:
        raise WorkflowError(_word_refusal(stage.work.label, reason)) from None
    except _Refusal as refusal:
        raise WorkflowError(f"{refusal} A {stage.work.label} needs it.") from None


def _trace_outputs(engine: OnnxEngine, frame: Frame, expressions: Mapping[str, Expression]) -> list[Port]:
    """Trace each output. If any cannot be exported, the error names them all, and those that can."""
    evaluator = _NamingEvaluator(engine.as_engine, frame)
    ports: list[Port] = []
    exported = []
    refused: dict[str, list[str]] = {}
    for name, expression in expressions.items():
        try:
            ports += output_ports(name, evaluator.column(expression))
            exported.append(name)
        except _Refusal as refusal:
            refused.setdefault(str(refusal), []).append(name)
    if not refused:
        return ports
    lines = [f"{refusal} It gives {abbreviate(names)}." for refusal, names in refused.items()]
    if exported:
        lines.append(f"To leave those out, choose the others with `outputs`, or --outputs: {abbreviate(exported, 50)}")
    raise WorkflowError("\n".join(lines))


class _NamingEvaluator(Evaluator):
    """An Evaluator that names the operator behind any work that cannot be exported."""

    def column(self, expression: Expression, takes_dictionaries: bool = False) -> Column:
        if isinstance(expression, Read) and expression.added_by:
            raise _Refusal(_word_refusal(expression.added_by, "it looks at other rows than the one at hand"))
        try:
            return super().column(expression, takes_dictionaries)
        except NotExportable as reason:
            raise _Refusal(_word_refusal(_operator_behind(expression, reason), reason)) from None


def _operator_behind(expression: Expression, reason: NotExportable) -> str:
    if isinstance(expression, Chain) and isinstance(reason, StepNotExportable):
        return expression.blames[reason.step].operator or "A cast"
    assert isinstance(expression, Call)
    return expression.blame.operator if expression.blame else getattr(expression.function, "label", "An operator")
