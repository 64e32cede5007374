"""The Python API: workflows, datasets and serving."""
