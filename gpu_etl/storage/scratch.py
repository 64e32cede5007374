"""Scratch space that the client and all workers see."""

import os
import re
import tempfile
import uuid
import weakref
from contextlib import suppress
from typing import Any

from gpu_etl.core.errors import DataError
from gpu_etl.storage.failures import storage_errors
from gpu_etl.storage.location import Location

SCRATCH_FOLDER = re.compile(r"gpu-etl-[0-9a-f]{32}")


class Scratch:
    """A folder of our own, made on first use."""

    def __init__(self, folder: Location, private: Location | None = None, keeper: object = None) -> None:
        self.folder = folder
        self._private = private  # this folder or one above it, which is to be closed to other users
        self._keeper = keeper  # the Scratch that this is a part of, which must outlive it

    @classmethod
    def temporary(cls, root: Location | None) -> "Scratch":
        """Make scratch space under `root`, which is removed once this process lets go of it and of all its parts."""
        folder = (root or Location.of(tempfile.gettempdir())) / f"gpu-etl-{uuid.uuid4().hex}"
        # The machine's temporary folder is open to all its users, and scratch files hold the data.
        scratch = cls(folder, None if root else folder)
        weakref.finalize(scratch, cls(folder).clear)
        return scratch

    def part(self, name: str) -> "Scratch":
        """Give a subfolder as scratch space that can be cleared by itself."""
        return Scratch(self.folder / name, self._private, self)

    def made(self) -> Location:
        """Make the folder if it is not there yet, and return it."""
        if self._private:
            os.makedirs(self._private.path, 0o700, exist_ok=True)
        self.folder.make_folder()
        return self.folder

    def new_file(self, kind: str) -> Location:
        """Give a fresh file name, so that a task that is run twice never writes where its twin does."""
        return self.made() / f"{kind}-{uuid.uuid4().hex}"

    def clear(self) -> None:
        """Remove the folder and all in it, as far as that is possible."""
        with suppress(DataError, RuntimeError), storage_errors():  # at exit, no thread can be started
            self.folder.remove(recursive=True)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_keeper": None}
