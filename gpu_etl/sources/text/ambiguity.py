"""The one way to say that a file can be read in two ways, and that the user must choose."""

from gpu_etl.core.errors import DataError


def ambiguous(observation: str, *choices: str) -> DataError:
    """Make the error. Each choice completes a sentence that starts with "Set", such as "`header` to true if ..."."""
    return DataError(f"{observation}\nSet {'; or '.join(choices)}.")
