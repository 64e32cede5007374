"""A workflow file, checked as far as it can be without the data."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Annotated, Any

from gpu_etl.clusters.options import PATHS, ClusterOptions
from gpu_etl.config.document import Document
from gpu_etl.config.features import Surroundings, build_graph
from gpu_etl.config.input_names import training_input
from gpu_etl.config.preparing import StepEntry, read_steps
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
    """The top-level keys of a workflow file. Each section's own keys are checked afterwards."""

    version: int = VERSION
    inputs: dict[str, Any]
    fit_on: Words | None = None
    read: dict[str, Any] | None = None
    on_bad_rows: Any = None
    max_bad_share: Any = None
    prepare: Any = None
    split: dict[str, Any] | None = None
    features: Any = None
    reuse: _Path | None = None
    fitted: _Path | None = None
    update: Annotated[str, one_of(*UPDATES), checked_by(lambda value: value or "none")] = "none"
    checks: dict[str, Any] | None = None
    output: Any = None
    cluster: dict[str, Any] | None = None
    work_dir: _Path | None = None

    @property
    def top_level_read(self) -> dict[str, Any]:
        """The read options that may also stand outside `read`."""
        return {"on_bad_rows": self.on_bad_rows, "max_bad_share": self.max_bad_share}

    @property
    def shared_read(self) -> dict[str, Any]:
        """The read options that every input starts from."""
        return self.top_level_read | (self.read or {})


@dataclass(frozen=True)
class _InputEntry(Options):
    path: Words
    read: dict[str, Any] | None = None
    out_of_fold: bool | None = None
    earlier: Any = None


@dataclass(frozen=True)
class _EarlierEntry(Options):
    path: Words
    read: dict[str, Any] | None = None


@dataclass(frozen=True)
class OutputOptions(ExportOptions):
    path: _Path | None = None
    storage_options: StorageOptions = field(default=None, repr=False)
    merlin_schema: bool = False

    def check(self) -> None:
        super().check()
        if self.merlin_schema and self.trainer:
            raise OptionError(f"merlin_schema is for the parquet format, and not {self.format}.", ("merlin_schema",))


@dataclass(frozen=True)
class Input:
    """One entry of `inputs`, with its paths resolved and the shared read options filled in."""

    locations: tuple[Location | str, ...]  # text is a table's name in a catalog
    read: ReadOptions
    out_of_fold: bool | None = None
    earlier: "Input | None" = None  # the events from before it, which are prepared as it is


@dataclass(frozen=True)
class WorkflowFile:
    """Everything that a workflow file says about a job."""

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
    reused: FittedGraph | None = None
    reused_from: Location | None = None
    update: str = "none"
    checks: Checks = field(default_factory=Checks)
    steps: Sequence[StepEntry] = ()
    versions: Mapping[str, int] = field(default_factory=dict)  # of the tables that an unfinished run began with

    @property
    def outputs(self) -> list[str]:
        """The names of the datasets that the job writes."""
        return self.split.parts if self.split else list(self.inputs)


def read_workflow_file(
    path: object, variables: Mapping[str, str], output: object = None, trust_code: bool = False
) -> WorkflowFile:
    """Read and check a workflow file.

    `output` replaces the file's own path. Unlike the paths in the file, it starts from the current folder.
    """
    location = Location.of(path)
    document = Document(location, variables)
    for name in variables.keys() - document.used_variables:
        warn(f"{document.name} does not use ${{{name}}}.")

    sections = _read_sections(document)
    with document.at("read"):
        shared_read = ReadOptions.from_mapping(sections.shared_read, "read")
    storage_options = shared_read.storage_options
    resolve = partial(_resolve, location, storage_options=storage_options)
    inputs = _read_inputs(document, sections, location)
    split = _read_split(document, sections)
    outputs = split.parts if split else list(inputs)
    steps = read_steps(
        document,
        sections.prepare or [],
        outputs,
        partial(_locate, location),
        shared_read,
    )

    fitted_from = resolve(sections.fitted) if sections.fitted else None
    fitted = _load_fitted(document, fitted_from, trust_code)
    reused_from = resolve(sections.reuse) if sections.reuse else None
    reused = _load_saved(document, "reuse", reused_from, trust_code) if reused_from else None
    if fitted and all(given.earlier is None for given in inputs.values()):
        with document.at("inputs", next(iter(inputs))):
            fitted.require_earlier("beside the input's `path`; or `earlier: []` if there are none")
    graph = fitted.graph if fitted else build_graph(document, sections.features, Surroundings(resolve, trust_code))

    with document.at("output"):
        given = {"path": sections.output} if isinstance(sections.output, str) else sections.output or {}
        options = OutputOptions.with_default_shuffle(given, "output")
        options = replace(options, storage_options=options.storage_options or storage_options)
        if not (output or options.path):
            raise WorkflowError("output needs the key 'path'. Add it, or pass --output.")
    fit_on = _choose_fit_on(document, sections, split, is_marius=options.format == Marius.name)
    if output:
        out = Location.of(output, options.storage_options)
    else:
        out = _resolve(location, options.path or "", options.storage_options)
    for key, folder in {"fitted": fitted_from, "reuse": reused_from}.items():
        if folder and out.real().holds(folder.real()):
            raise document.error((key,), f"{folder} lies in the output, and is never modified. Write elsewhere.")

    with document.at("checks"):
        checks = Checks.from_mapping(sections.checks or {}, "checks")
        if fitted and checks.needs_baseline and not fitted.profile:
            raise WorkflowError(
                f"{fitted_from} has no profile of its data to measure drift against. Fit it again with `gpu-etl "
                "submit`, or leave out max_psi and max_null_increase."
            )
    cluster = _read_cluster(document, sections, location)
    work_dir = _resolve(location, sections.work_dir, options.storage_options) if sections.work_dir else None
    return WorkflowFile(
        document=document,
        inputs=inputs,
        fit_on=fit_on,
        graph=graph,
        output=options,
        out=out,
        work_dir=work_dir,
        cluster=cluster,
        split=split,
        fitted=fitted,
        fitted_from=fitted_from,
        reused=reused,
        reused_from=reused_from,
        update=sections.update,
        checks=checks,
        steps=steps,
    )


def _resolve(file: Location, url: str, storage_options: Mapping[str, Any] | None) -> Location:
    """Locate a path that a workflow file gives. A relative one starts from the file's folder."""
    is_absolute = "://" in url or re.match(r"[/~\\]|[A-Za-z]:", url)
    if is_absolute:
        return Location.of(url, storage_options)
    if file.is_local:
        return Location.of((file.parent / url).path, storage_options)
    return file.parent / url


def _read_sections(document: Document) -> Sections:
    """Check the file's version and its top-level keys."""
    with document.at():
        root = document.root
        if isinstance(root, dict) and root.get("version", VERSION) != VERSION:
            raise OptionError(
                f"version is {root['version']!r}, and this gpu-etl reads version {VERSION}.", ("version",)
            )
        sections = Sections.from_mapping(root, "A workflow file")
        ReadOptions.from_mapping(sections.top_level_read, "A workflow file")  # so that an error has their own line
    return sections


def _read_inputs(document: Document, sections: Sections, file: Location) -> dict[str, Input]:
    """Read each entry of `inputs`, which is its paths alone or a mapping."""
    inputs = {}
    for name, given in sections.inputs.items():
        with document.at("inputs", name):
            check_folder_name(name)
            entry = _InputEntry.from_mapping(given if isinstance(given, dict) else {"path": as_words(given)}, name)
            with document.at("inputs", name, "read"):
                read_keys = sections.shared_read | (entry.read or {})
                read = ReadOptions.from_mapping(read_keys, "read")
            with document.at("inputs", name, "earlier"):
                earlier = None if entry.earlier is None else _read_earlier(entry.earlier, read_keys, file)
            inputs[name] = Input(
                tuple(_locate(file, url, read) for url in entry.path), read, entry.out_of_fold, earlier
            )
    if not inputs or repeated(name.casefold() for name in inputs):
        raise document.error(("inputs",), "inputs needs at least one entry, and names that differ by more than case.")
    return inputs


def _read_earlier(given: Any, input_read: Mapping[str, Any], file: Location) -> Input:
    """Read an input's `earlier`, which is its paths alone, or a mapping whose `read` adds to the input's own."""
    entry = _EarlierEntry.from_mapping(given if isinstance(given, dict) else {"path": as_words(given)}, "earlier")
    own_read = entry.read or {}
    for option in ("filter", "version"):
        if entry.path and input_read.get(option) is not None and option not in own_read:
            raise WorkflowError(
                f"the input has a `{option}`, which may not be meant for its past. Give `earlier` as a mapping with "
                f"`path` and `read`, and there its own `{option}`, or null."
            )
    read = ReadOptions.from_mapping({**input_read, **own_read}, "read")
    return Input(tuple(_locate(file, url, read) for url in entry.path), read)


def _locate(file: Location, url: str, read: ReadOptions) -> Location | str:
    """Locate a path of some data. With a catalog it is a table's name, and stays as it is."""
    return url if read.catalog else _resolve(file, url, read.storage_options)


def _read_split(document: Document, sections: Sections) -> SplitOptions | None:
    if sections.split is None:
        return None
    with document.at("split"):
        split = SplitOptions.from_mapping(sections.split, "split")
        if len(sections.inputs) > 1:
            raise WorkflowError("split cuts the one input, and there are several. List their paths under one name.")
        for name in split.parts:
            check_folder_name(name)
    return split


def _load_fitted(document: Document, folder: Location | None, trust_code: bool) -> FittedGraph | None:
    """Load the saved workflow that `fitted` names, or give None for a file that has `features` in its place."""
    if folder is None:
        if not document.has("features"):
            raise document.error((), "A workflow file needs the key 'features', or else 'fitted'.")
        if document.has("update"):
            raise document.error(("update",), "update needs `fitted`: the saved workflow to start from.")
        return None
    if document.has("features"):
        raise document.error(("fitted",), "give `features` to fit, or `fitted` to use a saved workflow, and not both.")
    if document.has("reuse"):
        raise document.error(("reuse",), "reuse goes with `features`. Under `fitted`, the whole workflow is kept.")
    return _load_saved(document, "fitted", folder, trust_code)


def _load_saved(document: Document, key: str, folder: Location, trust_code: bool) -> FittedGraph:
    """Load the fitted workflow in the folder that a key names."""
    with document.at(key):
        fitted = saved.load(folder, None, trust_code)
        if fitted.input_schema is None:
            raise WorkflowError(f"{folder} was saved before it was fitted.")
    return fitted


def _choose_fit_on(
    document: Document, sections: Sections, split: SplitOptions | None, is_marius: bool
) -> tuple[str, ...]:
    """Name the inputs, or the parts of the split, that the workflow is fitted on."""
    outputs = list(split.parts if split else sections.inputs)
    # Marius has no id for a node that the fit has not seen.
    default = outputs if is_marius else [training_input(outputs)]
    fit_on = tuple(dict.fromkeys(sections.fit_on or default))
    for name in fit_on:
        if name not in outputs:
            what = "a part of the split" if split else "an input"
            raise document.error(("fit_on",), f"fit_on names '{name}', which is not {what}. {suggest(name, outputs)}")
    if is_marius and (sections.fitted or sections.reuse):
        key = "fitted" if sections.fitted else "reuse"
        raise document.error((key,), "Marius numbers its nodes over all the splits, so it takes a fresh fit.")
    if is_marius and len(fit_on) < len(outputs):
        raise document.error(("fit_on",), "Marius numbers its nodes over all the splits, so leave out fit_on.")
    return fit_on


def _read_cluster(document: Document, sections: Sections, file: Location) -> ClusterOptions:
    """Read `cluster`, and make its paths start from the file's folder."""
    with document.at("cluster"):
        cluster = ClusterOptions.from_mapping(sections.cluster or {}, "cluster")
    paths: dict[str, Any] = {}
    for name in PATHS:
        if url := getattr(cluster, name):
            paths[name] = _resolve(file, url, None).path
    return replace(cluster, **paths)
