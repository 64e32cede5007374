"""Writing splits in a format. A trainer's starts as Parquet parts, which tasks stream into its files."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, BinaryIO, NamedTuple

from gpu_etl.core.errors import DataError, WorkflowError
from gpu_etl.core.reporting import collected_warnings
from gpu_etl.core.schema import schema_from_json
from gpu_etl.execution.derived import DerivedSource
from gpu_etl.execution.runner import Runner
from gpu_etl.execution.sinks.frames import count_rows
from gpu_etl.execution.sinks.parquet import Demands, write
from gpu_etl.execution.tables import broadcast_tables
from gpu_etl.execution.tasks import Context
from gpu_etl.execution.watchers import Watcher
from gpu_etl.exports.base import TEST, TRAIN, VALID, Layout, Trainer, Written
from gpu_etl.exports.columns import Field, shape_columns, warn_of_unused
from gpu_etl.exports.formats import ExportOptions
from gpu_etl.exports.rows import Rows, Span
from gpu_etl.ops.graph import Node
from gpu_etl.plan.fitted import FittedGraph
from gpu_etl.plan.view import View
from gpu_etl.saved import folder as saved
from gpu_etl.sources.source import Source
from gpu_etl.storage.commit import Contents
from gpu_etl.storage.location import Location
from gpu_etl.storage.manifest import EXPORT_FORMAT, EXPORT_VERSION, header
from gpu_etl.storage.part_writer import Part, write_file, write_text

WORKFLOW_FOLDER = "workflow"
ROOT = "."  # the name of the output folder itself, among the folders in it
_SPLITS = {TRAIN: TRAIN, VALID: VALID, "val": VALID, "validation": VALID, TEST: TEST}


def folders_of(options: ExportOptions, names: Sequence[str]) -> list[str]:
    """Name the folders of an output that get a manifest."""
    return [ROOT] if options.trainer else list(names)


def check_export(trainer: Trainer, views: Mapping[str, View]) -> list[Field]:
    """Refuse splits that the trainer cannot use, and give its columns. The views' workflow need not be fitted yet."""
    columns = {name: view.columns() for name, view in views.items()}
    roles = {_SPLITS.get(name): name for name in columns}  # the user's name for each of TRAIN, VALID and TEST
    if None in roles or TRAIN not in roles or len(roles) < len(columns):
        raise trainer.refuse(
            f"knows the splits train, valid and test, and needs train. There are: {', '.join(columns)}."
        )
    for name, view in views.items():
        if name != roles[TRAIN] and _share_rows(view.source, views[roles[TRAIN]].source):
            raise WorkflowError(
                f"{name} has rows that train has too. Hold them out with a split, or give it other files."
            )
    fields = trainer.fields(columns[roles[TRAIN]])
    for name, present in columns.items():
        for field in fields:
            if field.source not in present:
                raise WorkflowError(
                    f"{name} has no column {field.source}, and the {trainer.name} trainer needs it there too."
                )
    trainer.check_splits([_SPLITS[name] for name in columns], fields)
    trainer.renumbering(fields, columns[roles[TRAIN]])  # it refuses ids that cannot be renumbered
    warn_of_unused(fields, columns[roles[TRAIN]])
    return fields


def write_outputs(
    views: Mapping[str, View],
    fitted: FittedGraph,
    options: ExportOptions,
    out: Location,
    staging: Callable[[str], Location],
    runner: Runner,
    details: Mapping[str, Any],
    watcher: Watcher | None = None,
) -> dict[str, Contents]:
    """Transform the views by `fitted` and stage them. Give the contents to commit by folder, the workflow's first."""
    contents = {}
    trainer = options.trainer
    if trainer:
        fields = check_export(trainer, {name: view.through(fitted) for name, view in views.items()})
        fitted = _add_renumbering(fitted, trainer, fields)
        contents[ROOT] = _export(trainer, fields, views, fitted, options, out, staging(ROOT), runner, details, watcher)
    else:
        for name, view in views.items():
            transformed = _apply_workflow(view, fitted, watcher)
            present = transformed.columns()  # a target may be absent
            dtypes = {column: dtype for column, dtype in options.dtypes.items() if column in present}
            present_options = replace(options, dtypes=dtypes)
            contents[name] = write(transformed, staging(name), present_options, runner, details, watcher=watcher)
    if watcher and watcher.fitted_on:
        fitted = replace(fitted, profile=watcher.baseline)
    workflow = saved.save(fitted, staging(WORKFLOW_FOLDER), runner, {**details, "outputs": list(contents)})
    return {WORKFLOW_FOLDER: workflow, **contents}


def _share_rows(one: Source, other: Source) -> bool:
    """Tell whether two sources share rows. The parts of a split share their files, and no row."""
    if one is other or isinstance(one, DerivedSource) or isinstance(other, DerivedSource):
        return one is other
    return not {file.location.path for file in one.files}.isdisjoint(file.location.path for file in other.files)


def _apply_workflow(view: View, fitted: FittedGraph, watcher: Watcher | None) -> View:
    """Apply a workflow to a view. Data that has just been fitted needs no check against the fitted types."""
    fitted = replace(fitted, overrides=view.overrides)
    return replace(view, transforms=(fitted,)) if watcher and view.name in watcher.fitted_on else view.through(fitted)


def as_exported(fitted: FittedGraph, options: ExportOptions) -> FittedGraph:
    """Give a workflow as an export saves it, with any renumbering that its trainer needs."""
    trainer = options.trainer
    return _add_renumbering(fitted, trainer, trainer.fields(fitted.plan().outputs)) if trainer else fitted


def _add_renumbering(fitted: FittedGraph, trainer: Trainer, fields: Sequence[Field]) -> FittedGraph:
    """Add a trainer's renumbering to a workflow. The new nodes come last, since statistics go by nodes' numbers."""
    columns = fitted.plan().outputs
    graph = fitted.graph
    for names, op in trainer.renumbering(fields, columns):
        changed = _pick(graph, names) >> op
        unchanged = Node("drop", (graph, changed))
        graph = _pick(Node("join", (unchanged, changed)), list(columns))
    return replace(fitted, graph=graph)


def _pick(graph: Node, names: Sequence[str]) -> Node:
    return Node("pick", (graph,), tuple((name,) for name in names))


def _export(
    trainer: Trainer,
    fields: Sequence[Field],
    views: Mapping[str, View],
    fitted: FittedGraph,
    options: ExportOptions,
    out: Location,
    staging: Location,
    runner: Runner,
    details: Mapping[str, Any],
    watcher: Watcher | None,
) -> Contents:
    """Write each split as Parquet parts, make the trainer's files from those, and give the contents to commit."""
    any_source = next(iter(views.values())).source
    fitted = broadcast_tables(View(any_source, transforms=(fitted,)), runner).transforms[0]
    columns = fitted.plan().outputs
    fields = trainer.final_fields(fields, columns)
    shape = partial(shape_columns, fields, trainer.name)
    demands = Demands(shape, trainer.grouping(fields, columns), trainer.least_files)
    names = {_SPLITS[name]: name for name in views}

    def transform(split: str) -> View:
        return _apply_workflow(views[names[split]], fitted, watcher)

    splits = {}
    manifests = {}
    part_entries: dict[Location, Any] = {}
    with collected_warnings() as warnings:
        trainer.check_sizes(names.keys(), lambda split: count_rows(transform(split), runner.within("size", split)))
        for split in sorted(names, key=(TRAIN, VALID, TEST).index):
            manifest, parts = write(transform(split), staging, options, runner, {}, demands, watcher)
            if not manifest["rows"]:
                raise DataError(
                    f"{names[split]} has no rows, and the {trainer.name} trainer cannot read an empty split."
                )
            part_entries |= dict(zip(parts, manifest["files"], strict=True))
            splits[split] = Rows(tuple(Span(part, 0, part_entries[part]["rows"]) for part in parts))
            manifests[split] = manifest
        train = manifests[TRAIN]
        layout = trainer.lay_out(Written(splits, fields, schema_from_json(train["schema"]), columns, out))

    files = {path: _StagedFile(part, part_entries[part] | {"path": path}) for path, part in layout.parts.items()}
    files |= _build_files(layout, trainer, staging, runner)
    document = {
        **header(EXPORT_FORMAT, EXPORT_VERSION),
        "trainer": trainer.name,
        "splits": {
            split: {key: manifest[key] for key in ("rows", "fingerprint", "order_digest")}
            for split, manifest in manifests.items()
        },
        **{key: train[key] for key in ("shuffle", "seed", "engine", "engine_reason", "table_sizes", "schema")},
        "warnings": warnings,
        **details,
        "details": layout.details,
        "contents": layout.contents,
        "files": [file.entry for file in files.values()],
    }
    return Contents(document, [file.location for file in files.values()])


class _StagedFile(NamedTuple):
    location: Location
    entry: dict[str, Any]  # for the manifest


def _build_files(layout: Layout, trainer: Trainer, staging: Location, runner: Runner) -> dict[str, _StagedFile]:
    """Write a layout's files other than its Parquet parts: the large ones in tasks, and the texts here."""
    work = {path: (build,) for path, build in layout.built.items()}
    built = runner.within("lay out").map(_build, (staging,), work, f"lay out for {trainer.name}", len(work))
    parts = dict(zip(work, built, strict=True))
    parts |= {path: write_text(staging, text) for path, text in layout.texts.items()}
    return {
        path: _StagedFile(part.staged, {"path": path, "bytes": part.size, "sha256": part.sha256})
        for path, part in parts.items()
    }


def _build(context: Context, staging: Location, build: Callable[[BinaryIO], None]) -> Part:
    part = write_file(staging, build)
    context.channel.advance(0, 1)
    return part
