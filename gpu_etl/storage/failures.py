"""Wording the failures of disks and stores for the user."""

import errno
import re
from collections.abc import Iterator
from contextlib import contextmanager

from gpu_etl.core.errors import DataError, WorkflowError

_CLIENT_LIBRARIES = "botocore.", "aiobotocore.", "aiohttp.", "azure.", "gcsfs."  # whose errors are no OSError


@contextmanager
def storage_errors() -> Iterator[None]:
    """Turn a storage failure, such as a full disk or a refused permission, into an error for the user to fix."""
    try:
        yield
    except OSError as error:
        place = f" ({error.filename})" if error.filename else ""
        if error.errno in (errno.ENOSPC, errno.EDQUOT) or "No space left" in str(error):
            raise DataError(
                f"No space left on the disk{place}. Any earlier output is as it was.\n"
                "Free some space, or put the output or work_dir on a larger disk, and run the job again."
            ) from error
        is_refused_by_store = isinstance(error, PermissionError) and not error.errno
        advice = " Check the credentials, and what they allow." if is_refused_by_store else ""
        raise DataError(f"Storage failed: {str(error.strerror or error).rstrip('.')}{place}.{advice}") from error
    except Exception as error:
        if isinstance(error, TypeError):
            option = re.search(r"Session\.__init__.* keyword argument (.*)", str(error))
            if option:
                raise WorkflowError(f"storage_options: s3fs has no option {option[1]}.") from None
        if not type(error).__module__.startswith(_CLIENT_LIBRARIES):
            raise
        raise DataError(f"Storage failed: {str(error).rstrip('.')}. Check the endpoint and the credentials.") from error
