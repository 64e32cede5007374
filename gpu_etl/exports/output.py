"""An output folder as a whole, whichever format it holds."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from gpu_etl.core.errors import OutputError, WorkflowError
from gpu_etl.exports.base import Trainer
from gpu_etl.exports.writing import ROOT, WORKFLOW_FOLDER
from gpu_etl.storage.commit import JOURNAL, MANIFEST, REPORT, REPORT_PAGE, WORKFLOW, Destination, read_marker
from gpu_etl.storage.location import Location
from gpu_etl.storage.manifest import EXPORT_FORMAT

_NAME = re.compile(r"[^\W_][\w.-]*")


def check_folder_name(name: str) -> str:
    """Give a name back, or refuse it if it cannot be a folder of the output."""
    if not _NAME.fullmatch(str(name)) or name.casefold() in (WORKFLOW_FOLDER, REPORT, REPORT_PAGE):
        raise WorkflowError(f"an input's or a split's name becomes a folder of the output, and '{name}' cannot be one.")
    return name


def folder_of(out: Location, name: str) -> Location:
    return out if name == ROOT else out / name


def destination(out: Location, name: str, staging: Location | None = None) -> Destination:
    """Make the place where one folder of an output is committed."""
    marker = WORKFLOW if name == WORKFLOW_FOLDER else MANIFEST
    return Destination(folder_of(out, name), marker, staging, name != ROOT)


def check_layout(out: Location, folders: Sequence[str]) -> None:
    """Refuse to replace a trainer's export by plain Parquet, or the reverse: they own paths in different ways."""
    manifest = read_marker(out / MANIFEST) or {}
    if ROOT in folders:
        earlier = (read_marker(out / WORKFLOW_FOLDER / WORKFLOW) or {}).get("outputs", ())
        clashes = any(read_marker(out / name / MANIFEST) for name in earlier if name != ROOT)
    else:
        clashes = manifest.get("format") == EXPORT_FORMAT or bool(read_marker(out / JOURNAL))
    if clashes:
        raise OutputError(f"{out} holds an output in another format's layout. Choose another folder, or delete it.")


def check_names(out: Location, trainer: Trainer | None) -> None:
    """Refuse, before any work, others' files under the trainer's names, such as those of its own script."""
    if trainer is None:
        return
    listing = out.listing()
    paths = list(listing)
    for name, entry in listing.items():
        if entry["type"] != "file" and name[0] not in "_.":
            paths += [f"{name}/{child.name}" for child in (out / name).children()]
    destination(out, ROOT).check(True, {path for path in paths if re.fullmatch(trainer.paths, path)})


def summary_of(out: Location, manifests: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    """Summarize each split. A trainer's splits share their files, so each has the whole folder's count and size."""
    # A trainer's manifest lists its splits. That of a folder of Parquet describes the one split itself.
    return {
        name: {
            "path": str(folder_of(out, folder)),
            **{key: split[key] for key in ("rows", "fingerprint", "order_digest")},
            "table_sizes": manifest["table_sizes"],
            "files": len(manifest["files"]),
            "bytes": sum(entry["bytes"] for entry in manifest["files"]),
        }
        for folder, manifest in manifests.items()
        for name, split in manifest.get("splits", {folder: manifest}).items()
    }
