"""The errors that a user can cause, and the exit status that each gives the command."""

from gpu_etl.core.redaction import redacted


class GpuEtlError(Exception):
    """The base of every error that a user can cause."""

    exit_status = 1

    def __str__(self) -> str:
        return redacted(Exception.__str__(self))


class WorkflowError(GpuEtlError):
    """The call, the graph or the workflow file is wrong."""

    exit_status = 2


class DataError(GpuEtlError):
    """The data cannot be read, or would be damaged by the workflow."""


class InputNotReady(WorkflowError, DataError):
    """An input is not there, or not complete. Either its path is wrong, or the same call will work later."""

    exit_status = 75  # EX_TEMPFAIL in sysexits.h


class CheckFailed(DataError):
    """The data is beyond a limit in the workflow file's `checks`."""

    exit_status = 3


class OutputError(GpuEtlError):
    """Writing would replace or mix with something that is already there."""

    exit_status = 2


class ClusterError(GpuEtlError):
    """The cluster or engine that was asked for cannot run the job."""


class Cancelled(GpuEtlError):
    """Someone ran `gpu-etl cancel`."""

    exit_status = 130


class GpuEtlWarning(UserWarning):
    """The job goes on, but something about the data or the settings deserves a look."""


class UnknownName(WorkflowError, KeyError):
    """A look-up by a name that does not exist."""


class OptionError(WorkflowError):
    """One option is wrong. `path` leads to it, so that a workflow file can give the line."""

    def __init__(self, message: str, path: tuple[str | int, ...] = ()) -> None:
        super().__init__(message)
        self.path = path


class RowFault(Exception):
    """An error at a row of a batch. The place goes between `before` and `after`, once it is known."""

    def __init__(self, row: int, before: str, after: str) -> None:
        super().__init__(row, before, after)
        self.row = row
        self.before = before
        self.after = after

    def at(self, place: str) -> DataError:
        """Make the error that the user sees, now that the row's file and number are known."""
        return DataError(f"{self.before} ({place}){self.after}")
