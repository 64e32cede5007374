"""Writing splits in a format. A trainer's starts as Parquet parts, which tasks stream into its files."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, BinaryIO

from gpu_etl.core.errors import DataError, WorkflowError
from gpu_etl.core.reporting import collected_warnings
from gpu_etl.core.schema import schema_from_json
from gpu_etl.execution.passes import DerivedSource
from gpu_etl.execution.runner import Runner
from gpu_etl.execution.sinks.frames import count_rows
from gpu_etl.execution.sinks.parquet import Demands, write
from gpu_etl.execution.tables import broadcast_tables
from gpu_etl.execution.tasks import Context
from gpu_etl.execution.watchers import Watcher
from gpu_etl.exports.base import TEST, TRAIN, VALID, Trainer, Written
from gpu_etl.exports.columns import Field, shaped, warn_of_unused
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
from gpu_etl.storage.part_writer import Part, write_file

WORKFLOW_FOLDER = "workflow"
ROOT = "."  # the name of the output folder itself, among the folders in it
_SPLITS = {TRAIN: TRAIN, VALID: VALID, "val": VALID, "validation": VALID, TEST: TEST}


def folders_of(options: ExportOptions, names: Sequence[str]) -> list[str]:
    """Those that get a manifest."""
    return [ROOT] if options.trainer else list(names)


def check_export(trainer: Trainer, views: Mapping[str, View]) -> list[Field]:
    """From each split as it comes out of the workflow, fitted or not."""
    columns = {name: view.columns() for name, view in views.items()}
    roles = {_SPLITS.get(name): name for name in columns}
    if None in roles or TRAIN not in roles or len(roles) < len(columns):
        raise trainer.refuse(
            f"knows the splits train, valid and test, and needs train. There are: {', '.join(columns)}."
        )
    for name, view in views.items():
        if name != roles[TRAIN] and _overlap(view.source, views[roles[TRAIN]].source):
            raise WorkflowError(
                f"{name} has rows that train has too. Hold them out with a split, or give it other files."
            )
    fields = trainer.fields(columns[roles[TRAIN]])
    for name, own in columns.items():
        for field in fields:
            if field.source not in own:
                raise WorkflowError(
                    f"{name} has no column {field.source}, and the {trainer.name} trainer needs it there too."
                )
    trainer.check_splits([_SPLITS[name] for name in columns], fields)
    trainer.renumbering(fields, columns[roles[TRAIN]])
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
    """By folder, with the workflow first. The views are the data before `fitted`."""
    contents, trainer = {}, options.trainer
    if trainer:
        fields = check_export(trainer, {name: view.through(fitted) for name, view in views.items()})
        fitted = _renumbered(fitted, trainer, fields)
        contents[ROOT] = _export(trainer, fields, views, fitted, options, out, staging(ROOT), runner, details, watcher)
    for name, view in {} if trainer else views.items():
        present = (view := _through(view, fitted, watcher)).columns()  # a target may be absent
        own = replace(options, dtypes={column: dtype for column, dtype in options.dtypes.items() if column in present})
        contents[name] = write(view, staging(name), own, runner, details, watcher=watcher)
    if watcher and watcher.fitted_on:
        fitted = replace(fitted, profile=watcher.baseline)
    workflow = saved.save(fitted, staging(WORKFLOW_FOLDER), runner, {**details, "outputs": list(contents)})
    return {WORKFLOW_FOLDER: workflow, **contents}


def _overlap(one: Source, other: Source) -> bool:
    """The parts of a split share their files, and no row."""
    if one is other or isinstance(one, DerivedSource) or isinstance(other, DerivedSource):
        return one is other
    return not {file.location.path for file in one.files}.isdisjoint(file.location.path for file in other.files)


def _through(view: View, fitted: FittedGraph, watcher: Watcher | None) -> View:
    """The data that has just been fitted needs no check against the fitted types."""
    fitted = replace(fitted, overrides=view.overrides)
    return replace(view, transforms=(fitted,)) if watcher and view.name in watcher.fitted_on else view.through(fitted)


def _renumbered(fitted: FittedGraph, trainer: Trainer, fields: Sequence[Field]) -> FittedGraph:
    """The new nodes come after all the old, whose numbers the statistics go by."""
    columns, graph = fitted.plan().outputs, fitted.graph
    for names, op in trainer.renumbering(fields, columns):
        changed = _picked(graph, names) >> op
        graph = _picked(Node("join", (Node("drop", (graph, changed)), changed)), list(columns))
    return replace(fitted, graph=graph)


def _picked(graph: Node, names: Sequence[str]) -> Node:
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
    fitted = broadcast_tables(View(next(iter(views.values())).source, transforms=(fitted,)), runner).transforms[0]
    columns = fitted.plan().outputs
    fields = trainer.final_fields(fields, columns)
    demands = Demands(partial(shaped, fields, trainer.name), trainer.grouping(fields, columns), trainer.least_files)
    splits, entries, manifests = {}, dict[Location, Any](), {}
    with collected_warnings() as warnings:
        named = {_SPLITS[name]: view for name, view in views.items()}
        trainer.check_sizes(
            named.keys(),
            lambda split: count_rows(_through(named[split], fitted, watcher), runner.within("size", split)),
        )
        for name in sorted(views, key=lambda name: (TRAIN, VALID, TEST).index(_SPLITS[name])):
            manifest, parts = write(
                _through(views[name], fitted, watcher), staging, options, runner, {}, demands, watcher
            )
            if not manifest["rows"]:
                raise DataError(f"{name} has no rows, and the {trainer.name} trainer cannot read an empty split.")
            entries |= dict(zip(parts, manifest["files"], strict=True))
            splits[_SPLITS[name]] = Rows(tuple(Span(part, 0, entries[part]["rows"]) for part in parts))
            manifests[_SPLITS[name]] = manifest
        first = manifests[TRAIN]
        layout = trainer.lay_out(Written(splits, fields, schema_from_json(first["schema"]), columns, out))
    work = {path: (build,) for path, build in layout.built.items()}
    built = dict(
        zip(
            work,
            runner.within("lay out").map(_build, (staging,), work, f"lay out for {trainer.name}", len(work)),
            strict=True,
        )
    )
    built |= {path: write_file(staging, partial(_write_text, text)) for path, text in layout.texts.items()}
    files = {path: (part, entries[part] | {"path": path}) for path, part in layout.parts.items()}
    files |= {
        path: (part.staged, {"path": path, "bytes": part.size, "sha256": part.sha256}) for path, part in built.items()
    }
    document = {
        **header(EXPORT_FORMAT, EXPORT_VERSION),
        "trainer": trainer.name,
        "splits": {
            name: {key: m[key] for key in ("rows", "fingerprint", "order_digest")} for name, m in manifests.items()
        },
        **{key: first[key] for key in ("shuffle", "seed", "engine", "engine_reason", "table_sizes", "schema")},
        "warnings": warnings,
        **details,
        "details": layout.details,
        "contents": layout.contents,
        "files": [entry for _, entry in files.values()],
    }
    return Contents(document, [staged for staged, _ in files.values()])


def _build(context: Context, staging: Location, build: Callable[[BinaryIO], None]) -> Part:
    part = write_file(staging, build)
    context.channel.advance(0, 1)
    return part


def _write_text(text: str, file: BinaryIO) -> None:
    file.write(text.encode())
