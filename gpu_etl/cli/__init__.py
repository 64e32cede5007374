"""The `gpu-etl` command."""

from gpu_etl.cli.commands import main

__all__ = ["main"]
