"""The `prepare:` of a workflow file, as a list of steps."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from gpu_etl.config.document import Document, Path
from gpu_etl.core.errors import OptionError, WorkflowError
from gpu_etl.core.names import suggest
from gpu_etl.core.validation import Words, as_words, validate
from gpu_etl.execution.prepare.duplicates import DropDuplicates
from gpu_etl.execution.prepare.join import Join
from gpu_etl.execution.prepare.known_values import KCore
from gpu_etl.execution.prepare.negatives import Negatives
from gpu_etl.execution.prepare.simple import Explode, FilterRows, Sample
from gpu_etl.execution.prepare.step import Step
from gpu_etl.sources.read_options import ReadOptions
from gpu_etl.sources.source import Source
from gpu_etl.storage.location import Location

_KINDS: list[type[Step]] = [FilterRows, Explode, Join, DropDuplicates, KCore, Sample, Negatives]
STEPS = {kind.name: kind for kind in _KINDS}


@dataclass(frozen=True)
class TableFiles:
    """A joined table's paths, and how to read them."""

    locations: tuple[Location | str, ...]
    read: ReadOptions


@dataclass(frozen=True)
class StepEntry:
    """One item of `prepare`. Its options are checked once any table has been opened."""

    path: Path  # of its options, in the document
    kind: type[Step]
    options: Mapping[str, Any]
    only: tuple[str, ...] | None  # the outputs that it applies to, unless it does to all
    table: TableFiles | None

    def build(self, table: Source | None) -> Step:
        options = self.options if table is None else {**self.options, "table": table}
        return self.kind.from_mapping(options, self.kind.name)


def read_steps(
    document: Document,
    entries: Any,
    outputs: Sequence[str],
    resolve: Callable[[str, ReadOptions], Location | str],
    shared: ReadOptions,
) -> list[StepEntry]:
    """Read each item of `prepare`. `shared` has the read options that every table starts from."""
    if not isinstance(entries, list):
        raise document.error(("prepare",), "prepare takes a list of steps, each as `- name: {options}`.")
    steps = []
    for index, entry in enumerate(entries):
        entry = {entry: None} if isinstance(entry, str) else entry
        if not isinstance(entry, dict) or len(entry) != 1:
            hint = " Put `only` among the step's options." if isinstance(entry, dict) and "only" in entry else ""
            raise document.error(
                ("prepare", index), f"each item of prepare is one step, as `- name: {{options}}`.{hint}"
            )
        [(name, given)] = entry.items()
        path = "prepare", index, name
        with document.at(*path):
            if name not in STEPS:
                raise WorkflowError(f"There is no step '{name}'. {suggest(name, STEPS)}")
            kind = STEPS[name]
            options = _spell_options(kind, given)
            only = _read_only(options.pop("only", None), outputs)
            table = _read_table(options.pop("table"), resolve, shared) if kind is Join and "table" in options else None
            if kind is KCore and "least" not in options:  # its columns stand directly under its name
                options = {"least": options}
            steps.append(StepEntry(path, kind, options, only, table))
    return steps


def _spell_options(kind: type[Step], given: Any) -> dict[str, Any]:
    """Spell out the short forms: no options at all, or a lone value for the first."""
    if given is None or isinstance(given, dict):
        return dict(given or {})
    return {fields(kind)[0].name: given}


def _read_only(given: Any, outputs: Sequence[str]) -> tuple[str, ...] | None:
    """Read a step's option `only`, which names the outputs that it applies to."""
    if given is None:
        return None
    names: tuple[str, ...] = validate(Words, given, "only")
    for name in names or [""]:
        if name not in outputs:
            raise OptionError(f"only names '{name}', which the job does not write. {suggest(name, outputs)}", ("only",))
    return names


def _read_table(given: Any, resolve: Callable[[str, ReadOptions], Location | str], shared: ReadOptions) -> TableFiles:
    """Read a join's `table`, which is its paths alone, or a mapping with `path` and `read`."""
    entry = given if isinstance(given, dict) else {"path": given}
    if "path" not in entry or not entry.keys() <= {"path", "read"}:
        raise OptionError("table takes paths, or a mapping with `path` and `read`.", ("table",))
    options = entry.get("read") or {}
    if isinstance(options, dict):  # anything else is refused below
        options = {"storage_options": shared.storage_options} | options
    read = ReadOptions.from_mapping(options, "read")
    return TableFiles(tuple(resolve(url, read) for url in as_words(entry["path"])), read)
