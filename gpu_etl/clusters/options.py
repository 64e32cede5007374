"""The settings of `ge.cluster()`, and of `cluster:` in a workflow file."""

import os
from dataclasses import dataclass, fields
from typing import Annotated

from pydantic import Field

from gpu_etl.clusters.engine_choice import ENGINES
from gpu_etl.core.validation import Options, Positive, Size, as_words, checked_by, one_of


def _devices(value: object) -> list[str]:
    """Read the `devices` option, which is a list or one string with commas."""
    return [device.strip() for word in as_words(value) for device in word.split(",")]


_Path = Annotated[str, checked_by(lambda value: os.fspath(value) if isinstance(value, os.PathLike) else value)]
PATHS = "tls_ca_file", "tls_cert", "tls_key", "local_directory"


@dataclass(frozen=True)
class ClusterOptions(Options):
    engine: Annotated[str, one_of(*ENGINES)] | None = None
    scheduler: str | None = None
    timeout: Annotated[float, Field(gt=0)] | None = None
    tls_ca_file: _Path | None = None
    tls_cert: _Path | None = None
    tls_key: _Path | None = None
    # The rest shape a local cluster.
    workers: Positive | None = None
    memory_limit: Size | None = None
    processes: bool | None = None
    protocol: Annotated[str, one_of("tcp", "tls", "ucx")] | None = None
    local_directory: _Path | None = None
    devices: Annotated[tuple[str, ...], checked_by(_devices)] | None = None
    rmm_pool_size: Size | None = None
    device_memory_limit: Size | None = None

    @property
    def local_settings(self) -> list[str]:
        """The names of the given settings that shape a local cluster."""
        return [field.name for field in fields(self)[6:] if getattr(self, field.name) is not None]
