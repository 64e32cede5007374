"""What scripts take from `nvtabular.io` and `merlin.io`."""

from gpu_etl.nvtabular.dataset import Dataset, Shuffle

__all__ = ["Dataset", "Shuffle"]
