"""Replacing a folder's contents so that it never looks finished unless it is.

A folder is finished when it has its marker: a JSON file, written last, whose `files` list is all that we own there.
New files wait in a staging folder. While they are moved in, a journal stands in for the marker and lists the old
and the new, so that after a crash we still know which files are ours to delete.

Object storage has no rename, so a commit takes time and may be cut short anywhere. Each step can be made again.

On a disk, staged files are synced as they are written, and the folder between the steps. A marker that is torn all the
same, as by a copy or a disk that ignores syncing, counts as a commit that did not finish.
"""

import json
import re
import uuid
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from gpu_etl.core.errors import DataError, InputNotReady, OutputError
from gpu_etl.storage import hive
from gpu_etl.storage.location import Location, Sizes, at_once, unless_refused
from gpu_etl.storage.table_formats import table_format_of

MANIFEST = "_manifest.json"
WORKFLOW = "workflow.json"
JOURNAL = "_unfinished.json"
QUARANTINE = "_quarantine.jsonl"
REPORT = "report.json"
REPORT_PAGE = "report.html"
_STAGING = re.compile(r"_staging-[0-9a-f]{32}")
Guard = Callable[[], None]  # raises if the folders have become someone else's
_FILE_NAME = re.compile(rf"(\.?[\w-]+/|{hive.FOLDERS})[\w-][\w.-]*")
_MARKER_START = b'{"format":"gpu-etl'  # without its spaces and line ends
_PART_NAME = rf"([\w-]+/|{hive.FOLDERS})(part-\d{{5,}}|part_\d+)\.parquet"
_TABLE_NAME = r"([\w-]+/)?(vocabulary|vocabulary_rare|sums|given)-\d{3,}-[\w-]*\.parquet"
# The names that we give to the files under each marker: the parts of an output, and the tables of a saved workflow.
_OUR_NAMES = {MANIFEST: _PART_NAME, WORKFLOW: _TABLE_NAME, JOURNAL: f"{_PART_NAME}|{_TABLE_NAME}"}


def refuse_unfinished(folder: Location) -> None:
    """Raise InputNotReady if a folder is an output whose commit has begun and not ended."""
    is_committing = (folder / JOURNAL).exists() and not (folder / MANIFEST).exists()
    if is_committing or (is_torn(folder / MANIFEST) and owned_files(folder / MANIFEST)):
        raise InputNotReady(
            f"{folder} is an unfinished output: its job is committing, or stopped while it did. Run that job again."
        )


def is_leftover(child: Location) -> bool:
    """Tell whether this is a trace of a write that is under way, or was cut short."""
    return child.name == JOURNAL or bool(_STAGING.fullmatch(child.name))


def read_marker(file: Location) -> dict[str, Any] | None:
    """Read a JSON document that gpu-etl wrote. Gives None if the file is missing, damaged or someone else's."""
    with suppress(DataError, FileNotFoundError, NotADirectoryError, IsADirectoryError):
        document = file.read_json()
        if isinstance(document, dict) and str(document.get("format")).startswith("gpu-etl "):
            return document
    return None


def is_torn(file: Location) -> bool:
    """Tell whether this is what a power cut leaves of a marker: nothing, zeros, or only its beginning."""
    data = None
    with suppress(FileNotFoundError, NotADirectoryError, IsADirectoryError), unless_refused():
        data = file.read()
    if data is None:
        return False
    start = b"".join(data[:100].partition(b"\0")[0].split())[: len(_MARKER_START)]
    is_blank = not data.strip(b"\0")
    if not is_blank and not (start and _MARKER_START.startswith(start)):
        return False
    try:
        json.loads(data)
    except ValueError:
        return True
    return False


def is_own_marker(file: Location) -> bool:
    """Tell whether gpu-etl wrote this, be it whole or torn."""
    return bool(read_marker(file)) or is_torn(file)


def owned_files(marker: Location, new: Collection[str] = ()) -> set[str]:
    """Name the files that are ours by this marker or journal.

    A torn one has lost its list, so then they go by their names: those that we give, and the `new` ones to be written.
    """
    if document := read_marker(marker):
        return set(listed_files(document, marker))
    if not is_torn(marker):
        return set()
    present = _list_contents(marker.parent, new).keys()
    parquet_folders = _parquet_folders(new) if new else {""}
    our_name = re.compile(_OUR_NAMES[marker.name])
    named_by_us = {name for name in present if our_name.fullmatch(name) and _folder_in(name) in parquet_folders}
    return named_by_us | (present & set(new))


def _parquet_folders(names: Collection[str]) -> set[str]:
    """Give the prefixes of the folders in which these names put Parquet files."""
    return {_folder_in(name) for name in names if name.endswith(".parquet")}


def _list_contents(folder: Location, names: Collection[str]) -> dict[str, Location]:
    """List what is in the folder, and in those of its own that these names lead into."""
    found = {child.name: child for child in folder.children()}
    for prefix in set(map(_folder_in, names)) - {""}:
        found |= {prefix + child.name: child for child in (folder / prefix.rstrip("/")).children()}
    return found


def _list_labelled(folder: Location) -> dict[str, Location]:
    """List what is in a folder's own folders of the form `day=1`, at any depth."""
    found: dict[str, Location] = {}
    for name, entry in folder.listing().items():
        if hive.is_labelled(name) and entry["type"] != "file":
            inner = {child.name: child for child in (folder / name).children()} | _list_labelled(folder / name)
            found |= {f"{name}/{path}": child for path, child in inner.items()}
    return found


def listed_files(document: Mapping[str, Any], where: Location) -> list[str]:
    """Give the file names in a marker. Raises if one could lead out of the folder."""
    files = document.get("files")
    sidecars = document.get("sidecars", [])
    names: list[Any] = [None]  # which fails the check below
    if isinstance(files, list) and isinstance(sidecars, list):
        names = [entry.get("path") if isinstance(entry, dict) else None for entry in files + sidecars]
    if not all(isinstance(name, str) and _FILE_NAME.fullmatch(name) for name in names):
        raise DataError(f"{where} is damaged: its list of files is not a list of plain file names.")
    return [str(name) for name in names]


def _folder_in(name: str) -> str:
    """Give the folder of a relative name, with its slash: "train/" for "train/a.npy", and "" for "a.npy"."""
    return name[: name.rfind("/") + 1]


def _folders_on_the_way(names: Collection[str]) -> list[str]:
    """Name every folder that these relative names lead through, each before the one that holds it."""
    return sorted({str(folder) for name in names for folder in PurePosixPath(name).parents[:-1]}, reverse=True)


class Contents(NamedTuple):
    """What a folder is to hold: its marker, and the staged file for each of its `files` and `sidecars`."""

    document: Mapping[str, Any]
    staged: Sequence[Location]

    def with_sidecars(self, parts: Mapping[str, Any]) -> "Contents":
        """Add files that hold no rows of the output. `parts` has the staged Part for each name."""
        entries = [{"path": path, "bytes": part.size, "sha256": part.sha256} for path, part in parts.items()]
        document = {**self.document, "sidecars": [*self.document.get("sidecars", ()), *entries]}
        return Contents(document, [*self.staged, *(part.staged for part in parts.values())])


class Destination:
    """One folder to write. As a context manager, it clears away what is not committed."""

    def __init__(self, folder: Location, marker: str, staging: Location | None = None, is_parquet: bool = True) -> None:
        self._is_parquet = is_parquet
        self.folder = folder
        self._marker = marker
        self.staging = staging or folder / f"_staging-{uuid.uuid4().hex}"
        self._made: list[Location] = []  # the folders that entering made, innermost first
        self._document: Mapping[str, Any] = {}
        self._moves: Mapping[str, Location] = {}  # the staged file for each name that is still to be moved in
        self._old: set[str] = set()  # the names to remove before that

    def existing(self) -> dict[str, Any] | None:
        """Read the marker of the output that is here now, if there is one."""
        return read_marker(self.folder / self._marker)

    def check(self, overwrite: bool, new: Collection[str] = (), is_partitioned: bool = False) -> None:
        """Refuse, before any work, to replace a finished output unasked, or to touch or mix with others' files."""
        if self.folder.exists() and not self.folder.is_folder():
            raise OutputError(f"{self.folder} is a file, and the output is a folder. Choose another path.")
        if table_format_of(self.folder):
            raise OutputError(
                f"{self.folder} has become a table, whose files only its own library may change. Choose another folder."
            )
        if self._is_parquet and "trainer" in (self.existing() or {}):
            raise OutputError(f"{self.folder} holds a trainer's format. Choose another folder, or delete it.")
        if self.existing() and not overwrite:
            raise OutputError(f"{self.folder} already holds an output. Choose another folder, or pass overwrite=True.")
        ours = self._owned(new) | {name for name in (self._marker, JOURNAL) if is_own_marker(self.folder / name)}
        # Readers take every Parquet file in a folder that has some, and trainers every file with one of their names.
        mixing = _parquet_folders(new) | ({""} if self._is_parquet else set())
        contents = _list_contents(self.folder, new)
        labelled = _list_labelled(self.folder) if is_partitioned else {}
        for name, child in (contents | labelled).items():
            is_marker = name in (MANIFEST, WORKFLOW, JOURNAL)
            would_mix = name.endswith(".parquet") and (_folder_in(name) in mixing or name in labelled)
            if name not in ours and (name in new or is_marker or would_mix):
                raise OutputError(
                    f"{child} is not part of an output that gpu-etl wrote here, so it will be neither deleted nor "
                    "mixed with a new one. Move it, or choose another folder."
                )

    def __enter__(self) -> "Destination":
        folder = self.folder
        while folder.is_local and not folder.exists():
            self._made.append(folder)
            folder = folder.parent
        self.staging.make_folder()
        return self

    def __exit__(self, *exception: object) -> None:
        with suppress(OSError):
            self.staging.remove(recursive=True)
        for folder in self._made:
            folder.remove_if_empty()

    def _prepare(self, contents: Contents) -> None:
        """Write all that the commit needs, so that on a disk it only has to rename, and cannot run out of space."""
        names = listed_files(contents.document, self.folder)
        self._document = contents.document
        self._moves = dict(zip(names, contents.staged, strict=True))
        self.staging.make_folder()
        self.folder.make_folder()
        old_and_new = sorted({*names, *self._owned(names)})
        journal = {"format": "gpu-etl journal", "files": [{"path": name} for name in old_and_new]}
        (self.staging / "marker").write_json(contents.document)
        (self.staging / "journal").write_json(journal)
        (self.staging / "cleared").write_json(journal | {"cleared_for": self.staging.name})

    def can_finish(self, contents: Contents) -> bool:
        """Tell whether every file of a commit that was cut short is still staged, or already in its place."""
        sizes = Sizes()
        has_begun = self._has_begun(contents.document)
        entries = [*contents.document["files"], *contents.document.get("sidecars", ())]
        for entry, staged in zip(entries, contents.staged, strict=True):
            if sizes.of(staged) == entry["bytes"]:
                continue
            is_in_place = has_begun and sizes.of(self.folder / entry["path"]) == entry["bytes"]
            if not is_in_place:
                return False
        return True

    def _has_begun(self, document: Mapping[str, Any]) -> bool:
        """Tell whether this commit has removed the old files, so that any that are here are new ones."""
        journal = read_marker(self.folder / JOURNAL) or {}
        return journal.get("cleared_for") == self.staging.name or self.existing() == json.loads(json.dumps(document))

    def _owned(self, new: Collection[str]) -> set[str]:
        """Name the files here that are ours to replace, by the marker and the journal."""
        journal = self.folder / JOURNAL
        if read_marker(journal) and not self.existing():  # it is exact, where a torn marker gives only a guess
            return owned_files(journal)
        return owned_files(self.folder / self._marker, new) | owned_files(journal, new)

    def _retract(self, guard: Guard) -> None:
        """Put the journal in the old marker's place, so that the folder no longer looks finished.

        Files that an earlier attempt at this commit has already moved in are left where they are.
        """
        waiting = {child.name for child in self.staging.children()}
        moved = {name for name, staged in self._moves.items() if staged.name not in waiting}
        if moved and not self._has_begun(self._document):
            raise DataError(f"Files have gone from {self.staging} while the job ran. Run it again.")
        self._moves = {name: staged for name, staged in self._moves.items() if name not in moved}
        self._old = self._owned(self._moves) - moved
        _move(guard, self.staging / ("cleared" if moved else "journal"), self.folder / JOURNAL)
        self.folder.sync()
        _remove(guard, self.folder / self._marker)

    def _move_in(self, guard: Guard) -> None:
        """Remove the old files, note that in the journal, and move the staged files in."""
        old = [child for name, child in _list_contents(self.folder, self._old).items() if name in self._old]
        if old:
            self.folder.sync()  # the old marker must not come back without its files
        at_once(partial(_remove, guard), old, self.folder)
        for folder in {child.parent for child in old}:
            folder.sync()
        for name in _folders_on_the_way(self._old):
            (self.folder / name).remove_if_empty()
        inner = [self.folder / name for name in _folders_on_the_way(self._moves)]
        for folder in inner:
            folder.make_folder()
        if (self.staging / "cleared").exists():
            _move(guard, self.staging / "cleared", self.folder / JOURNAL)
        at_once(lambda name: _move(guard, self._moves[name], self.folder / name), self._moves, self.folder)
        for folder in (*inner, self.folder):
            folder.sync()

    def _seal(self, guard: Guard) -> None:
        """Move the marker in, and see that the output can be found after a power cut: its folders may be new."""
        _move(guard, self.staging / "marker", self.folder / self._marker)
        for folder in (self.folder, *self.folder.parents):
            folder.sync()

    def tidy(self) -> None:
        """Remove the journal and all staging folders, and the folder itself if that leaves it empty."""
        (self.folder / JOURNAL).remove()
        for child in self.folder.children():
            if _STAGING.fullmatch(child.name):
                child.remove(recursive=True)
        self.folder.remove_if_empty()


def commit(
    contents: Mapping[Destination, Contents], retired: Sequence[Destination] = (), guard: Guard = lambda: None
) -> None:
    """Commit folders together, and empty the retired ones. No old marker outlives the first new one."""
    everything = {**contents, **dict.fromkeys(retired, Contents({"files": []}, []))}
    for destination, new in everything.items():
        destination.check(True, set(listed_files(new.document, destination.folder)), "partition_by" in new.document)
        guard()
        destination._prepare(new)
    for destination in reversed(everything):
        destination._retract(guard)
    for destination in everything:
        destination._move_in(guard)
    for destination in contents:
        destination._seal(guard)
    for destination in everything:
        guard()
        destination.tidy()


def _move(guard: Guard, file: Location, target: Location) -> None:
    guard()
    file.move_to(target)


def _remove(guard: Guard, file: Location) -> None:
    guard()
    file.remove()
