"""Opening a job's inputs, and checking the workflow against their headers before any pass."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace

from gpu_etl.config.workflow_file import Input, WorkflowFile
from gpu_etl.core.errors import OptionError, WorkflowError
from gpu_etl.core.names import suggest
from gpu_etl.core.reporting import warn
from gpu_etl.execution.fit import plan_fit
from gpu_etl.execution.reusing import plan_reuse
from gpu_etl.execution.sinks.partitioned import check_partition_columns
from gpu_etl.execution.update import to_update
from gpu_etl.exports.columns import LABEL
from gpu_etl.exports.writing import check_export
from gpu_etl.job.preparing import JobRows, prepare_inputs
from gpu_etl.ops.graph import named_columns
from gpu_etl.plan.binding import Plan
from gpu_etl.plan.columns import schema_of
from gpu_etl.plan.fitted import FittedGraph, Overrides
from gpu_etl.plan.leaks import refuse_label_statistics, refuse_saved_labels
from gpu_etl.plan.projection import Projection, with_dtypes
from gpu_etl.plan.reuse import NOTHING_KEPT, Kept
from gpu_etl.plan.stages import Aggregation
from gpu_etl.plan.trials import Types
from gpu_etl.plan.view import View, expecting_types
from gpu_etl.saved.graph import GraphWriter
from gpu_etl.sources.opening import open_source
from gpu_etl.sources.source import Source
from gpu_etl.storage.commit import WORKFLOW
from gpu_etl.storage.files import InputFile

END_BYTES = 1 << 16


@dataclass(frozen=True)
class Inputs:
    """A job's inputs, with the workflow bound to their columns."""

    opened: Mapping[str, View]  # by input
    earlier: Mapping[str, View]  # by the input that has any
    prepared: JobRows
    views: Mapping[str, View]  # by output, which a split makes differ
    fit_view: View
    plan: Plan  # before the fit
    passes: Sequence[Sequence[Aggregation]]  # what each pass of the fit computes
    checked: FittedGraph  # the workflow, with only the statistics that were fitted before
    labels: Sequence[str]  # the columns that a trainer's format takes as labels, tagged or not
    kept: Kept  # of the workflow that `reuse` names

    @property
    def sources(self) -> list[Source]:
        """All that the job reads: its inputs, the events from before them, and the tables of its steps."""
        opened = [view.source for view in (*self.opened.values(), *self.earlier.values())]
        return [*opened, *(table for step in self.prepared.steps for table in step.tables)]

    @property
    def files(self) -> list[InputFile]:
        return [file for source in self.sources for file in source.files]

    @property
    def versions(self) -> dict[str, int]:
        """The version of each Delta or Iceberg table for which the workflow file names none."""
        tables = (source.table_version for source in self.sources)
        return {own.table: own.version for own in tables if own and own.is_latest and own.version is not None}


def open_inputs(file: WorkflowFile) -> Inputs:
    """Open every input, and refuse all that can be found wrong with the workflow before reading their rows."""
    opened = {name: _open_input(file, name, given) for name, given in file.inputs.items()}
    earlier = {
        name: replace(_open_input(file, name, given.earlier, is_earlier=True), name=f"the events before {name}")
        for name, given in file.inputs.items()
        if given.earlier and given.earlier.locations
    }
    prepared = prepare_inputs(file, opened, earlier)
    fit_view = prepared.fit_view
    views = {name: replace(view, overrides=_overrides(file, name)) for name, view in prepared.views.items()}
    kept = plan_reuse(file.reused, file.graph, fit_view) if file.reused else NOTHING_KEPT
    if file.fitted:
        with file.document.at("update" if file.document.has("update") else "fitted"):
            plan, updated = to_update(file.fitted, fit_view, file.update)
        checked = file.fitted
        passes = plan.passes(again={item.key for item in updated})
    else:
        types = Types()
        plan = plan_fit(file.graph, fit_view, {}, types, kept)
        checked = FittedGraph(file.graph, plan.input_schema, kept.results, types, is_pending=True)
        passes = plan.passes()
    for name in file.checks.ignore:
        if name not in plan.outputs:
            raise file.document.error(
                ("checks", "ignore"), f"There is no output column '{name}'. {suggest(name, plan.outputs)}"
            )
    with file.document.at("output"):
        check_partition_columns(file.output.partition_by, schema_of(with_dtypes(plan.outputs, file.output.dtypes)))
    for name, view in views.items():
        with file.document.at("inputs", name):
            Projection.of(replace(view, transforms=(checked,)))
    labels = []
    if trainer := file.output.trainer:
        with file.document.at("output", "format"):
            fields = check_export(trainer, {name: replace(view, transforms=(checked,)) for name, view in views.items()})
        labels = [field.source for field in fields if field.role == LABEL]
    if not file.fitted:
        refuse_label_statistics(plan, labels)
    elif file.checks.min_match_rate is None:
        with file.document.at("fitted"):
            refuse_saved_labels(plan, labels)
    return Inputs(opened, earlier, prepared, views, fit_view, plan, passes, checked, labels, kept)


def _overrides(file: WorkflowFile, output: str) -> Overrides:
    """Give what the job's settings change in the workflow for one output.

    A job's own `min_match_rate` is held against its report, like its other checks, so no pass stops for it.
    """
    given = next(iter(file.inputs.values())) if file.split else file.inputs[output]
    return Overrides(given.out_of_fold, None if file.checks.min_match_rate is None else 0)


def _open_input(file: WorkflowFile, name: str, given: Input, is_earlier: bool = False) -> View:
    """Open one input, or the events from before it. An error in its options points at their line."""
    document = file.document
    # The shared `read:` may declare a column, such as the label, that only the fitted inputs have.
    is_only_transformed = file.fitted or (not file.split and name not in file.fit_on)
    lenient = is_earlier or (is_only_transformed and not document.has("inputs", name, "read", "dtypes"))
    read = given.read
    while True:
        try:
            source = open_source(given.locations, read, file.out, file.versions)
            break
        except OptionError as error:
            if lenient and error.path[0] in ("dtypes", "time_format"):
                read = read.without_column(str(error.path[1]))
                continue
            own = ("inputs", name, "read") if document.has("inputs", name, "read", error.path[0]) else ("read",)
            raise document.error((*own, *error.path), f"{error} (input {name})") from None
        except WorkflowError:
            with document.at("inputs", name):
                raise
    warn(*source.warnings)
    source.expect_names(named_columns(file.graph))
    saved = file.fitted or file.reused
    return View(expecting_types(source, saved) if saved else source, name)


def _hash_ends(file: InputFile) -> str:
    """Hash both ends of a local file, since a changed copy may keep its size and time.

    The end of Parquet or gzip depends on all that is in it.
    """
    if not file.location.is_local:
        return ""
    head = file.location.read(0, END_BYTES)
    tail = file.location.read(max(0, file.size - END_BYTES))
    return hashlib.sha256(head + tail).hexdigest()


def _describe_source(source: Source) -> dict[str, object]:
    """Describe a source's files and read options, for the job's id."""
    files = [(file.location.path, file.size, file.version, _hash_ends(file)) for file in source.files]
    table = {"columns": source.table_version.columns} if source.table_version else {}
    return {"files": files, "read": source.options.identity(), **table}


def job_id(file: WorkflowFile, inputs: Inputs) -> str:
    """Give an id that is the same for two runs exactly when they would write the same output."""
    output = asdict(replace(file.output, path=None, storage_options=None))
    if not file.output.merlin_schema:  # an option that is not used leaves the ids of earlier jobs as they are
        del output["merlin_schema"]
    described = {
        # These are lists, since the order of the inputs breaks ties between their events.
        "inputs": [(name, _describe_source(view.source)) for name, view in inputs.opened.items()],
        "earlier": [(name, _describe_source(view.source)) for name, view in inputs.earlier.items()],
        "prepare": [
            (repr(step.identity), entry.only, list(map(_describe_source, step.tables)))
            for entry, step in zip(file.steps, inputs.prepared.steps, strict=True)
        ],
        "split": file.split and repr(file.split),
        "fit_on": file.fit_on,
        "nodes": GraphWriter(file.graph, inputs.plan, {}, for_identity=True).nodes,
        "output": output,
    }
    folds = {name: given.out_of_fold for name, given in file.inputs.items() if given.out_of_fold is not None}
    if folds:
        described["out_of_fold"] = folds
    if file.fitted_from:
        described |= {"fitted": hashlib.sha256((file.fitted_from / WORKFLOW).read()).hexdigest(), "update": file.update}
    if file.reused_from:
        described["reuse"] = hashlib.sha256((file.reused_from / WORKFLOW).read()).hexdigest()
    return hashlib.sha256(json.dumps(described, sort_keys=True).encode()).hexdigest()[:32]
