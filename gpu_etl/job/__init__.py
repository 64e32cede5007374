"""The whole job that a workflow file describes: fit, transform, write."""

from gpu_etl.job.following import cancel, status
from gpu_etl.job.run import submit

__all__ = ["cancel", "status", "submit"]
