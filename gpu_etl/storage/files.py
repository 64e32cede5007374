"""Finding the files that paths, globs and folders name, and telling their format from their first bytes."""

import glob
import posixpath
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress
from urllib.parse import unquote

from gpu_etl.core.errors import DataError, InputNotReady, OutputError
from gpu_etl.core.names import natural_key
from gpu_etl.core.redaction import redacted
from gpu_etl.storage.commit import (
    JOURNAL,
    MANIFEST,
    REPORT,
    REPORT_PAGE,
    WORKFLOW,
    is_own_marker,
    owned_files,
    read_marker,
    refuse_unfinished,
)
from gpu_etl.storage.file_state import FileState
from gpu_etl.storage.hive import Labels, labels_in, possible_roots
from gpu_etl.storage.location import Location, at_once
from gpu_etl.storage.scratch import SCRATCH_FOLDER
from gpu_etl.storage.stores import is_web
from gpu_etl.storage.table_formats import refuse_tables

ARROW_STREAM = b"\xff" * 4
MERLIN_SCHEMA = "schema.pbtxt"  # it lies beside the data
# Names that start with . or _, but for a partition's folder such as `_day=1`; and Hadoop's markers of S3 folders.
_HIDDEN = re.compile(r"\..*|_[^=]*|.*_\$folder\$", re.DOTALL)
_FOREIGN = {b"\xd0\xcf\x11\xe0": "a spreadsheet", b"7z\xbc\xaf": "a 7z archive", b"Obj\x01": "Avro"}


@dataclass(frozen=True)
class InputFile:
    """One file of a dataset, as it was when the dataset was opened."""

    location: Location
    index: int  # the first half of its rows' keys
    name: str  # for messages: its path from the folder that all the dataset's files share
    size: int
    version: str  # changes when the file does
    searched: Location  # the folder in which it was found, or the file itself if it was named

    @cached_property
    def labels(self) -> Labels:
        """The columns in the names of the folders from `searched` down to the file, such as `day=1`, with values."""
        return _labels_of(self.location, self.searched)

    def head(self) -> bytes:
        """Read the first 8 bytes, which tell the format and the compression."""
        with self.location.open() as file:
            return file.read(8)

    def check_unchanged(self) -> None:
        """Raise if the file has changed or gone since it was listed."""
        if self.difference():
            raise DataError(f"{self.name} has changed or gone since the dataset was opened. Start again.")

    def difference(self) -> str | None:
        """Say how the file, as this machine sees it now, differs from the listed one; or give None.

        Times are compared in whole seconds, since a node's copy may keep no more.
        """
        try:
            size, version = self.location.state(FileState(self.size, self.version))
        except (FileNotFoundError, NotADirectoryError):
            return "is not there."
        if size != self.size:
            return f"has {size:,} bytes there, and {self.size:,} here."
        is_same = version.partition(".")[0] == self.version.partition(".")[0]
        return None if is_same else "has another modification time there. Copy it with its times, as rsync -a does."


def list_files(
    locations: Sequence[Location],
    output: Location | None = None,
    marker: str | None = None,
    choose: Callable[[Sequence[Labels]], Sequence[bool]] | None = None,
) -> list[InputFile]:
    """List the files that these paths name, in the order given, and those of a glob or folder in natural order.

    A search passes over the files that gpu-etl wrote in a job's `output`. Each file needs any `marker` in its folder,
    or in one above it that was searched. `choose` marks the files to keep, by the columns in their folders' names.
    """
    matches = [match for location in locations for match in _expand(location, output)]
    is_wanted = choose([_labels_of(*match) for match in matches]) if choose else [True] * len(matches)
    found = dict(compress(enumerate(matches), is_wanted))
    if marker:
        for folder, searched in dict.fromkeys((file.parent, searched) for file, searched in found.values()):
            _require_marker(folder, searched, marker)
    return describe_files(found)


def describe_files(found: Mapping[int, tuple[Location, Location]]) -> list[InputFile]:
    """Take the present state of some files. Each comes by its index, with the place where it was searched for."""
    files = [file for file, _ in found.values()]
    if not files:
        return []
    # Names leave out the folders that all the files share.
    skip = posixpath.commonprefix([posixpath.dirname(file.path) + "/" for file in files]).rfind("/") + 1
    states = at_once(Location.state, files, files[0])
    return [
        InputFile(file, index, redacted(file.path[skip:]), *state, searched)
        for (index, (file, searched)), state in zip(found.items(), states, strict=True)
    ]


def _labels_of(file: Location, searched: Location) -> Labels:
    folders = file.path[len(searched.path) :].split("/")[:-1]
    if is_web(file.fs):  # a URL escapes the name, which has Hive's own escapes in it
        folders = [unquote(folder) for folder in folders]
    return labels_in(folders)


def _require_marker(folder: Location, searched: Location, marker: str) -> None:
    """Raise InputNotReady unless the marker is in this folder, or in one above it as far as `searched`."""
    current = folder
    while not (current / marker).exists():
        if current == searched or not searched.holds(current):
            raise InputNotReady(
                f"{folder} has no {marker}, so it may not be complete yet. Run the job again once it is."
            )
        current = current.parent


def refuse_changed(files: Sequence[InputFile]) -> None:
    """Raise if any file has changed since it was listed. A job checks this before it commits."""
    states = at_once(Location.state, [file.location for file in files], files[0].location) if files else []
    for file, state in zip(files, states, strict=True):
        if state != (file.size, file.version):
            raise DataError(f"{file.name} changed while the job ran, so nothing was committed. Run it again.")


def refuse_reading_back(files: Sequence[InputFile], output: Location) -> None:
    """Raise if a search that began outside the output folder has taken in a file that lies inside it."""
    output = output.real()
    for file in files:
        if output.holds(file.location.parent.real()) and not output.holds(file.searched.real()):
            raise OutputError(
                f"The dataset took in {file.name}, which lies in the output folder, so rows would be doubled. "
                f"Write outside {file.searched}, or name the input with a pattern that leaves the output out."
            )


def _refuse_output_among_input(files: Sequence[Location], searched: Location) -> None:
    """Stop if one search has found an output of ours and other files too. It was most likely made from them."""
    folders = {file.parent for file in files}
    with_parts = dict.fromkeys(file.parent for file in files if file.name.startswith("part-"))
    roots = dict.fromkeys(root for folder in with_parts for root in possible_roots(folder))
    candidates = [folder for folder in roots if not folder.holds(searched)]
    manifests = at_once(lambda folder: read_marker(folder / MANIFEST), candidates, searched)
    outputs = [folder for folder, manifest in zip(candidates, manifests, strict=True) if manifest]
    if outputs and any(map(set(outputs).isdisjoint, map(possible_roots, folders))):
        raise DataError(
            f"{outputs[0]} is an output of gpu-etl, and lies among other files in {searched}, so rows may be doubled. "
            "Name the input with a pattern that leaves it out. To read it too, add its folder to a list of paths."
        )


def _expand(location: Location, output: Location | None) -> list[tuple[Location, Location]]:
    """Expand a path, folder or glob. Gives each file with the folder where the search began, or with itself."""
    fs = location.fs
    path = location.path
    fixed = location  # becomes the part of a glob before its first wildcard
    fs.invalidate_cache()
    without_query = path.partition("?")[0] if is_web(fs) else path
    if not glob.has_magic(without_query):
        location.size()  # it raises a refusal, which the questions below would take for a "no"
    if fs.isfile(path):
        return [(location, location)]
    while glob.has_magic(fixed.path) and not fixed.is_folder():
        fixed = fixed.parent
    paths = []
    if location.is_folder():
        refuse_unfinished(location)
        paths = _walk(location)
    elif pattern := path[len(fixed.path) :]:
        for match in fs.glob(glob.escape(fixed.path) + pattern):
            if _is_hidden(pattern) or not _is_hidden(match[len(fixed.path) :]):
                paths += _walk(replace(location, path=match))
    if output and paths:
        written = _written_in(output.real(), fixed.real())
        if written:
            paths = [path for path in paths if replace(location, path=path).real().path not in written]
    if not paths:
        raise InputNotReady(f"No file matches {location}. Check the path, or run the job again once the data is there.")
    files = [replace(location, path=path) for path in sorted(set(paths), key=natural_key)]
    folders = {file.parent for file in files}
    at_once(refuse_unfinished, {root for folder in folders for root in possible_roots(folder)}, location)
    refuse_tables(files)
    _refuse_output_among_input(files, fixed)
    return [(file, fixed) for file in files]


def _written_in(output: Location, searched: Location) -> set[str]:
    """Give the paths of the files that gpu-etl wrote in the output and its folders, by their markers.

    A folder in which the search starts is left out, since that search is meant for its files.
    """
    inner = [
        output / name for name, entry in output.listing().items() if entry["type"] != "file" or entry.get("islink")
    ]
    folders = [output, *(folder for folder in map(Location.real, inner) if not folder.holds(searched))]
    markers = [folder / name for folder in folders for name in (MANIFEST, WORKFLOW, JOURNAL)]
    written = {
        (marker.parent / name).path
        for marker, names in zip(markers, at_once(owned_files, markers, output), strict=True)
        if names or is_own_marker(marker)
        for name in (marker.name, *names)
    }
    if is_own_marker(output / REPORT):
        written |= {(output / name).path for name in (REPORT, REPORT_PAGE)}
    return written


def _walk(location: Location, is_folder: bool | None = None) -> list[str]:
    """List the data files at or under a location. `is_folder` saves a request, where it is already known."""
    if not (location.is_folder() if is_folder is None else is_folder):
        return [location.path]
    kinds = {"file": False, "directory": True}
    listing = location.listing()
    beside = {MERLIN_SCHEMA}
    if MANIFEST in listing:  # a workflow may have been saved among its output
        beside |= {n for n, e in listing.items() if e["type"] == "directory" and read_marker(location / n / WORKFLOW)}
    return [
        path
        for name, entry in listing.items()
        if not _is_hidden(name) and name not in beside
        for path in _walk(location / name, None if entry.get("islink") else kinds.get(entry["type"]))
    ]


def _is_hidden(relative: str) -> bool:
    """Tell whether a search skips this path: scratch space, and the names that Spark skips too."""
    return any(_HIDDEN.fullmatch(part) or SCRATCH_FOLDER.fullmatch(part) for part in relative.split("/"))


def format_of(file: InputFile) -> str:
    """Tell a file's format from its first bytes: "parquet", "arrow", "orc" or "text"."""
    head = file.head()
    for magic, what in _FOREIGN.items():
        if head.startswith(magic):
            raise DataError(f"{file.name} is {what}, which gpu-etl does not read. Save it as Parquet or CSV.")
    is_binary = any(byte < 32 and byte not in b"\t\r\n" for byte in head) or not head.isascii()  # so it is no header
    magics = {b"PAR1": "parquet", b"ARROW1": "arrow", ARROW_STREAM: "arrow", b"ORC": "orc"}
    kind = next((kind for magic, kind in magics.items() if head.startswith(magic)), "text")
    if is_binary:
        return kind
    is_orc = kind == "orc" and b"ORC" in file.location.read(max(3, file.size - 4))  # it ends with its name too
    return kind if is_orc else "text"
