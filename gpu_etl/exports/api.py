"""`ge.export`, which writes datasets from Python as a job would."""

import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from gpu_etl.api.dataset import Dataset
from gpu_etl.core.errors import OutputError, WorkflowError
from gpu_etl.core.reporting import collected_warnings
from gpu_etl.execution.fit import fit
from gpu_etl.execution.runner import Runner
from gpu_etl.exports.formats import ExportOptions
from gpu_etl.exports.output import check_folder_name, check_layout, check_names, destination, summary_of
from gpu_etl.exports.writing import WORKFLOW_FOLDER, check_export, folders_of, write_outputs
from gpu_etl.ops.graph import Node
from gpu_etl.plan.fitted import FittedGraph
from gpu_etl.plan.projection import with_dtypes
from gpu_etl.plan.view import View
from gpu_etl.saved.folder import warn_of_unsaved_code
from gpu_etl.storage.commit import MANIFEST, commit, read_marker
from gpu_etl.storage.failures import storage_errors
from gpu_etl.storage.files import refuse_reading_back
from gpu_etl.storage.location import Location


def export(
    datasets: Mapping[str, Any] | Any,
    path: str | os.PathLike[str],
    format: str = "parquet",
    *,
    shuffle: str | None = None,
    seed: int = 0,
    files: int | None = None,
    dtypes: Mapping[str, Any] | None = None,
    partition_by: str | Sequence[str] = (),
    overwrite: bool = False,
    storage_options: Mapping[str, Any] | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Write transformed datasets, by the name of their split, as a job would, with their workflow beside them.

    `options` are the format's own: see docs/trainers.md. Returns each split's rows, digests and table sizes.

    >>> import gpu_etl as ge, pyarrow as pa, tempfile
    >>> edges = ge.Dataset(pa.table({"src": ["a", "b"], "dst": ["b", "c"]}))
    >>> numbered = ge.Workflow([["src", "dst"]] >> ge.ops.Categorify()).fit_transform(edges)
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     ge.export({"train": numbered}, folder, "marius")["train"]["table_sizes"]
    {'src': 3, 'dst': 3}
    """
    given = {
        "format": format,
        "shuffle": shuffle,
        "seed": seed,
        "files": files,
        "dtypes": dtypes or {},
        "partition_by": partition_by,
    }
    nested_options = options.pop("options", {})
    settings = ExportOptions.with_default_shuffle(given | {"options": nested_options | options}, "export")
    named = datasets if isinstance(datasets, Mapping) else {"train": datasets}
    views = {check_folder_name(name): replace(Dataset(data)._view, name=name) for name, data in named.items()}
    if not views:
        raise WorkflowError("export needs at least one dataset.")
    out = Location.of(path, storage_options)
    folders = folders_of(settings, list(views))
    with storage_errors(), collected_warnings(), ExitStack() as stack:
        if settings.trainer:
            check_export(settings.trainer, views)
        with_dtypes(next(iter(views.values())).columns(), settings.dtypes)  # it refuses wrong ones
        destinations = {name: destination(out, name) for name in (*folders, WORKFLOW_FOLDER)}
        check_layout(out, folders)
        _refuse_stale_outputs(out, folders)
        _refuse_own_output(views, out)
        check_names(out, settings.trainer)
        for target in destinations.values():
            target.check(overwrite, is_partitioned=bool(settings.partition_by))
            refuse_reading_back([file for view in views.values() for file in view.source.files], target.folder)
        for target in destinations.values():
            stack.enter_context(target)
        runner = Runner()
        _require_one_fit(views)
        views, fitted = _separate_workflow(views, runner)
        contents = write_outputs(views, fitted, settings, out, lambda name: destinations[name].staging, runner, {})
        commit({destinations[name]: new for name, new in contents.items()})
    warn_of_unsaved_code(contents[WORKFLOW_FOLDER])
    return summary_of(out, {name: contents[name].document for name in folders})


def _earlier_outputs(out: Location) -> list[str]:
    """Name the folders that were written with the workflow that is now in `out`."""
    workflow = destination(out, WORKFLOW_FOLDER).existing() or {}
    return list(workflow.get("outputs", ()))


def _refuse_stale_outputs(out: Location, folders: list[str]) -> None:
    """Refuse to replace a workflow while an output that has its ids would stay."""
    for name in _earlier_outputs(out):
        if name not in folders and destination(out, name).existing():
            raise OutputError(f"{out / name} has the ids of the workflow that this would replace. Delete it first.")


def _refuse_own_output(views: Mapping[str, View], out: Location) -> None:
    """Refuse to export data that is read from the output in `out`."""
    folders = {file.location.parent.real() for view in views.values() for file in view.source.files}
    outputs = _earlier_outputs(out)
    written = {entry["path"].partition("/")[0] for entry in (read_marker(out / MANIFEST) or {}).get("files", ())}
    for folder in folders:
        if folder.parent == out.real() and folder.name in {*outputs, *written}:
            raise OutputError(
                f"{folder} is part of the output in {out}, whose workflow this would replace. Export elsewhere."
            )


def _fits_of(view: View) -> list[tuple[Node, int]]:
    """Identify the fits that a view has been through, whatever overrides each call had."""
    return [(fitted.graph, id(fitted.results)) for fitted in view.transforms]


def _require_one_fit(views: Mapping[str, View]) -> None:
    """Refuse datasets whose ids could disagree, or that no single saved workflow could give."""
    first, *others = views.values()
    if len(first.transforms) > 1:
        raise WorkflowError(
            f"{first.name} went through {len(first.transforms)} workflows, and an export saves one for serving. "
            "Chain their operators with >> in a single workflow."
        )
    for view in others:
        if _fits_of(view) != _fits_of(first):
            raise WorkflowError(
                f"{first.name} and {view.name} went through different fits, so their ids would disagree."
            )
        first_columns = first.columns()
        for name, column in view.columns().items():
            if name in first_columns and first_columns[name].schema.table_size != column.schema.table_size:
                raise WorkflowError(f"{first.name} and {view.name} have different table sizes, so their ids disagree.")


def _separate_workflow(views: Mapping[str, View], runner: Runner) -> tuple[dict[str, View], FittedGraph]:
    """Give the datasets as they were before their workflow, and that workflow, fitted.

    Datasets that have been through none get one that passes their columns on.
    """
    first = next(iter(views.values()))
    if not first.transforms:
        graph = Node("columns", groups=tuple((name,) for name in first.columns()))
        return dict(views), fit(graph, first, runner)
    raw = {name: replace(view, transforms=(), overrides=view.transforms[0].overrides) for name, view in views.items()}
    [workflow] = first.transforms
    if not workflow.input_schema:
        workflow = fit(workflow.graph, raw[first.name], runner)
    return raw, workflow
