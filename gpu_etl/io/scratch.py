"""Scratch space that the client and all workers see."""

import os
import re
import tempfile
import uuid
import weakref
from contextlib import suppress
from typing import Any

from gpu_etl.io.location import Location

_FOLDER = re.compile(r"gpu-etl-[0-9a-f]{32}")


class Scratch:
    """A folder of our own under `root`, made on first use, and removed when its maker lets go of it."""

    def __init__(self, root: Location | None) -> None:
        # The machine's temporary folder is open to all its users, and scratch files hold the data.
        self._mode = 0o777 if root else 0o700
        self.folder = (root or Location.of(tempfile.gettempdir())) / f"gpu-etl-{uuid.uuid4().hex}"
        self.close = weakref.finalize(self, _remove, self.folder)

    def new_file(self, kind: str) -> Location:
        """A fresh name each time, so that a task that is run twice never writes where its twin does."""
        if self.folder.is_local:
            os.makedirs(self.folder.path, self._mode, exist_ok=True)
        return self.folder / f"{kind}-{uuid.uuid4().hex}"

    def __getstate__(self) -> dict[str, Any]:
        return {"folder": self.folder, "_mode": self._mode}


def _remove(folder: Location) -> None:
    with suppress(OSError):
        folder.remove(recursive=True)


def remove_leftovers(root: Location) -> None:
    """Remove the scratch folders that killed runs left in a root that is this job's alone."""
    for child in root.children():
        if _FOLDER.fullmatch(child.name):
            _remove(child)
    root.remove_if_empty()
