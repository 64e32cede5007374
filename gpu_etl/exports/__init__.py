"""Output formats: one file for each trainer. docs/trainers.md describes them."""

from gpu_etl.exports.api import export

__all__ = ["export"]
