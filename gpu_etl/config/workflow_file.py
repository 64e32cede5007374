"""A workflow file, checked as far as it can be without the data."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Annotated, Any

from gpu_etl.clusters.options import PATHS, ClusterOptions
from gpu_etl.config.document import Document
from gpu_etl.config.features import Surroundings, build_graph
from gpu_etl.config.input_names import training_input
from gpu_etl.core.errors import OptionError, WorkflowError
from gpu_etl.core.names import repeated, suggest
from gpu_etl.core.reporting import warn
from gpu_etl.core.validation import Options, StorageOptions, Words, as_words, checked_by, one_of
from gpu_etl.execution.splits.rules import SplitOptions
from gpu_etl.execution.update import UPDATES
from gpu_etl.exports.formats import ExportOptions
from gpu_etl.exports.marius import Marius
from gpu_etl.exports.output import check_folder_name
from gpu_etl.ops.graph import Node
from gpu_etl.plan.fitted import FittedGraph
from gpu_etl.report.checks import Checks
from gpu_etl.saved import folder as saved
from gpu_etl.sources.read_options import ReadOptions
from gpu_etl.storage.location import Location

VERSION = 1
_Path = Annotated[str, checked_by(lambda value: str(value) if type(value) is int else value)]


@dataclass(frozen=True, kw_only=True)
class Sections(Options):
    version: int = VERSION
    inputs: dict[str, Any]
    fit_on: Words | None = None
    read: dict[str, Any] | None = None
    on_bad_rows: Any = None
    max_bad_share: Any = None
    split: dict[str, Any] | None = None
    features: Any = None
    fitted: _Path | None = None
    update: Annotated[str, one_of(*UPDATES), checked_by(lambda value: value or "none")] = "none"
    checks: dict[str, Any] | None = None
    output: Any = None
    cluster: dict[str, Any] | None = None
    work_dir: _Path | None = None


@dataclass(frozen=True)
class _InputEntry(Options):
    path: Words
    read: dict[str, Any] | None = None
    out_of_fold: bool | None = None


@dataclass(frozen=True)
class OutputOptions(ExportOptions):
    path: _Path | None = None
    storage_options: StorageOptions = field(default=None, repr=False)


@dataclass(frozen=True)
class Input:
    locations: tuple[Location, ...]
    read: ReadOptions
    out_of_fold: bool | None = None


@dataclass(frozen=True)
class WorkflowFile:
    document: Document
    inputs: Mapping[str, Input]
    fit_on: tuple[str, ...]
    graph: Node
    output: OutputOptions
    out: Location
    work_dir: Location | None
    cluster: ClusterOptions
    split: SplitOptions | None
    fitted: FittedGraph | None = None
    fitted_from: Location | None = None
    update: str = "none"
    checks: Checks = field(default_factory=Checks)

    @property
    def outputs(self) -> list[str]:
        return self.split.parts if self.split else list(self.inputs)


def read_workflow_file(
    path: object, variables: Mapping[str, str], output: object = None, trust_code: bool = False
) -> WorkflowFile:
    """`output` replaces the file's own path. Unlike the paths in the file, it starts from the current folder."""
    location = Location.of(path)
    document = Document(location, variables)
    for name in variables.keys() - document.used_variables:
        warn(f"{document.name} does not use ${{{name}}}.")

    def resolve(url: str, storage_options: Mapping[str, Any] | None) -> Location:
        is_relative = "://" not in url and not re.match(r"[/~\\]|[A-Za-z]:", url)
        if is_relative and not location.is_local:
            return location.parent / url
        return Location.of((location.parent / url).path if is_relative else url, storage_options)

    with document.at():
        root = document.root
        if isinstance(root, dict) and root.get("version", VERSION) != VERSION:
            raise OptionError(
                f"version is {root['version']!r}, and this gpu-etl reads version {VERSION}.", ("version",)
            )
        sections = Sections.from_mapping(root, "A workflow file")
        for_all = {key: getattr(sections, key) for key in ("on_bad_rows", "max_bad_share")}
        ReadOptions.from_mapping(for_all, "A workflow file")
    with document.at("read"):
        shared = ReadOptions.from_mapping(for_all := for_all | (sections.read or {}), "read")
    inputs = {}
    for name, given in sections.inputs.items():
        with document.at("inputs", name):
            check_folder_name(name)
            entry = _InputEntry.from_mapping(given if isinstance(given, dict) else {"path": as_words(given)}, name)
            with document.at("inputs", name, "read"):
                read = ReadOptions.from_mapping(for_all | (entry.read or {}), "read")
            locations = tuple(resolve(url, read.storage_options) for url in entry.path)
            inputs[name] = Input(locations, read, entry.out_of_fold)
    if not inputs or repeated(name.casefold() for name in inputs):
        raise document.error(("inputs",), "inputs needs at least one entry, and names that differ by more than case.")
    with document.at("split"):
        split = None if sections.split is None else SplitOptions.from_mapping(sections.split, "split")
        if split and len(inputs) > 1:
            raise WorkflowError("split cuts the one input, and there are several. List their paths under one name.")
        outputs = list(map(check_folder_name, split.parts)) if split else list(inputs)

    fitted_from = resolve(sections.fitted, shared.storage_options) if sections.fitted else None
    if fitted_from and document.has("features"):
        raise document.error(("fitted",), "give `features` to fit, or `fitted` to use a saved workflow, and not both.")
    if not fitted_from and not document.has("features"):
        raise document.error((), "A workflow file needs the key 'features', or else 'fitted'.")
    if not fitted_from and document.has("update"):
        raise document.error(("update",), "update needs `fitted`: the saved workflow to start from.")
    with document.at("fitted"):
        fitted = saved.load(fitted_from, None, trust_code) if fitted_from else None
        if fitted and fitted.input_schema is None:
            raise WorkflowError(f"{fitted_from} was saved before it was fitted.")
    around = Surroundings(lambda url: resolve(url, shared.storage_options), trust_code)
    graph = fitted.graph if fitted else build_graph(document, sections.features, around)
    with document.at("output"):
        given = {"path": sections.output} if isinstance(sections.output, str) else sections.output or {}
        options = OutputOptions.with_default_shuffle(given, "output")
        options = replace(options, storage_options=options.storage_options or shared.storage_options)
        if not (output or options.path):
            raise WorkflowError("output needs the key 'path'. Add it, or pass --output.")
    # Marius has no id for a node that the fit has not seen.
    is_graph = options.format == Marius.name
    fit_on = tuple(dict.fromkeys(sections.fit_on or (outputs if is_graph else [training_input(outputs)])))
    for name in fit_on:
        if name not in outputs:
            what = "a part of the split" if split else "an input"
            raise document.error(("fit_on",), f"fit_on names '{name}', which is not {what}. {suggest(name, outputs)}")
    if is_graph and fitted:
        raise document.error(("fitted",), "Marius numbers its nodes over all the splits, so it takes a fresh fit.")
    if is_graph and len(fit_on) < len(outputs):
        raise document.error(("fit_on",), "Marius numbers its nodes over all the splits, so leave out fit_on.")
    out = (
        Location.of(output, options.storage_options) if output else resolve(options.path or "", options.storage_options)
    )
    if fitted_from and out.real().holds(fitted_from.real()):
        raise document.error(("fitted",), f"{fitted_from} lies in the output, and is never modified. Write elsewhere.")
    with document.at("checks"):
        checks = Checks.from_mapping(sections.checks or {}, "checks")
        if fitted and checks.needs_baseline and not fitted.profile:
            raise WorkflowError(
                f"{fitted_from} has no profile of its data to measure drift against. Fit it again with `gpu-etl "
                "submit`, or leave out max_psi and max_null_increase."
            )
    with document.at("cluster"):
        cluster = ClusterOptions.from_mapping(sections.cluster or {}, "cluster")
    paths: dict[str, Any] = {name: resolve(url, None).path for name in PATHS if (url := getattr(cluster, name))}
    cluster = replace(cluster, **paths)
    work_dir = resolve(sections.work_dir, options.storage_options) if sections.work_dir else None
    return WorkflowFile(
        document,
        inputs,
        fit_on,
        graph,
        options,
        out,
        work_dir,
        cluster,
        split,
        fitted,
        fitted_from,
        sections.update,
        checks,
    )
